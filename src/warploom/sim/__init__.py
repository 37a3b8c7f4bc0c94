"""Runs a lowered program on the CPU, and reports its races, deadlocks and bad accesses."""

from warploom.sim.launching import simulate

__all__ = ["simulate"]
