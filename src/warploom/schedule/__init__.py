"""Steps that change how a sequential program runs, and never what it computes."""

from warploom.schedule.schedule import Schedule, Step

__all__ = ["Schedule", "Step"]
