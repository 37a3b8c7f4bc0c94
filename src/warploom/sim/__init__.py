"""Runs a lowered program on the CPU, and reports its races, deadlocks and bad accesses."""

from warploom.sim.host import HostArray, Scratch
from warploom.sim.launching import check_size, run, simulate
from warploom.sim.limits import MAX_BYTES, MAX_STEPS

__all__ = ["MAX_BYTES", "MAX_STEPS", "HostArray", "Scratch", "check_size", "run", "simulate"]
