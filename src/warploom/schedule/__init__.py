"""Steps that change how a sequential program runs, and never what it computes."""

from warploom.schedule.schedule import AppliedStep, Schedule

__all__ = ["AppliedStep", "Schedule"]
