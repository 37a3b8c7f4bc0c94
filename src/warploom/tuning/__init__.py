"""Searching, timing and reporting: the tuner and the benchmark."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warploom.tuning.custom import tune

__all__ = ["tune"]


def __getattr__(name: str) -> Any:
    # Every child process imports this package, and few need the search.
    if name != "tune":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from warploom.tuning.custom import tune

    return tune
