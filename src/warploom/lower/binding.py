"""Makes a sequential program explicit."""

import dataclasses

from warploom.ir import Const, Grid, Proc


def bind_loops(proc: Proc) -> Proc:
    """One thread runs every loop in order."""
    return dataclasses.replace(proc, grid=Grid((Const(1),), 1))
