"""How much the simulator will do, and the estimate by which it refuses more at once.

A step is one statement for one group of threads. Memory accesses and instructions count as
several, in rough proportion to the time that they take here.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from warploom import ir
from warploom.errors import SimulationError
from warploom.ir import walk
from warploom.ir.exprs import INTEGER_OPERATORS
from warploom.lower.memory import span
from warploom.sim.lanes import WARP, Lanes
from warploom.sim.program_info import ProgramInfo, elements

MAX_STEPS = 30_000_000
MAX_BYTES = 2**28
_ITERATION_STEPS, _ACCESS_STEPS, _CALL_STEPS, _BLOCK_STEPS = 2, 4, 16, 64
_ELEMENTS_A_STEP = 128


def own_steps(block: ir.Block) -> int:
    """Of one pass over a loop's body, less the loops inside it."""
    return _ITERATION_STEPS + _Estimate({}, None).block(block)


def check(
    info: ProgramInfo,
    arguments: Sequence[Any],
    values: Mapping[str, int],
    grid: Sequence[int],
    max_steps: int,
) -> None:
    arrays = [
        a for p, a in zip(info.proc.params, arguments, strict=True) if isinstance(p, ir.Buffer)
    ]
    if (total := sum(high - low for low, high in map(span, arrays))) > MAX_BYTES:
        raise SimulationError(
            f"too large to simulate: the arrays span {total / 2**20:,.0f} MiB, and the limit is "
            f"{MAX_BYTES // 2**20} MiB. Check the kernel at a smaller size, or run it on a GPU."
        )
    known = {**values, **{f" grid_size_{a}": n for a, n in zip("xyz", grid, strict=True)}}
    each = sum(_Estimate(known, group).block(info.proc.body) for group in info.groups())
    if (steps := math.prod(grid) * (each + _BLOCK_STEPS)) > max_steps:
        raise SimulationError(
            f"too large to simulate: `{info.proc.name}` would take about {steps:,} steps, and the "
            f"limit is {max_steps:,}. Check the kernel at a smaller size, or run it on a GPU; "
            "wl.simulate also takes a larger max_steps."
        )


class _Estimate:
    """Follows the first thread of `group` in the first block. With no group, skips loops.

    A loop whose extent depends on data counts once, and a `when` as its costlier side.
    """

    def __init__(self, values: Mapping[str, Any], group: Lanes | None) -> None:
        self.values, self.group = dict(values), group

    def block(self, block: ir.Block) -> int:
        return sum(map(self.statement, block))

    def statement(self, stmt: ir.Stmt) -> int:
        nodes = [stmt, *(node for expr in walk.own_exprs(stmt) for node in walk.subexprs(expr))]
        accesses = [node for node in nodes if isinstance(node, (ir.Load, ir.Store))]
        steps = 1 + _ACCESS_STEPS * sum(a.buffer.space in ("global", "shared") for a in accesses)
        match stmt:
            case ir.For(var, extent, body) if self.group:
                count = self.value(extent)
                self.values[var.name] = 0
                steps += max(1 if count is None else count, 0) * (
                    _ITERATION_STEPS + self.block(body)
                )
            case ir.While(_, body) if self.group:
                steps += _ITERATION_STEPS + self.block(body)
            case ir.If(_, body, otherwise):
                steps += max(self.block(body), self.block(otherwise))
            case ir.Role(_, warps, body) if self.group and self.group.first // WARP in warps:
                steps += self.block(body)
            case ir.Let(var, value):
                self.values[var.name] = self.value(value)
            case ir.Call():
                steps += _CALL_STEPS + sum(map(elements, walk.views(stmt))) // _ELEMENTS_A_STEP
        return steps

    def value(self, expr: ir.Expr) -> Any:
        match expr:
            case ir.Const(value) if not expr.dtype.is_float:
                return value
            case ir.Var(name):
                return self.values.get(name)
            case ir.Op(kind, ()):
                return self.values.get(f" {kind}", 0)
            case ir.Op(kind, args) if not expr.dtype.is_float:
                values = [self.value(arg) for arg in args]
                if None in values or (kind in ("floordiv", "mod") and not values[1]):
                    return None
                if kind in ("cast", "select"):
                    return values[-1 if not values[0] else min(1, len(values) - 1)]
                if kind in INTEGER_OPERATORS and (kind[:2] != "sh" or 0 <= values[1] < 64):
                    return INTEGER_OPERATORS[kind](*values)
        return None
