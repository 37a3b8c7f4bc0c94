"""The call path of every operator, and the tuner's way to run a configuration that it chose."""

from warploom.calls.configured import precompile, run
from warploom.calls.performing import forget, perform, request_of, watchers

__all__ = ["forget", "perform", "precompile", "request_of", "run", "watchers"]
