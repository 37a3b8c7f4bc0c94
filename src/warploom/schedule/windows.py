"""Tensorizing onto im2col TMA, whose geometry is read off the nest."""

import itertools
from typing import Any

from warploom import ir, isa
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.isa.declare import Instruction
from warploom.schedule import tensorize as general
from warploom.schedule import tree
from warploom.schedule.pipelining import im2col
from warploom.schedule.pipelining.fills import Fill


def tensorize(proc: ir.Proc, loop: str, instruction: Instruction, **options: Any) -> ir.Proc:
    nest = general.MatchableNest(proc, loop)
    if (call := _window_load(nest)) is None:
        raise nest.mismatch(
            "tma_load_im2col",
            "the nest is no tile of output pixels by channels of an NHWC image, with strides of "
            f"at most {im2col.MAX_STRIDE}. Fuse the batch, rows and columns of the output, split "
            "that loop, and use cache_read(..., by=(pixels, channels)) inside the filter's loops.",
            "dst[i, j] = image[n, y * stride_y - padding_y + dy, x * stride_x - padding_x + dx, "
            "channel + j]\n# or zero outside the image, where (n, y, x) is output `pixel + i`",
        )
    assert isinstance(call.callee, ir.Instr)
    named = call.callee.named(call.args)
    geometry = {port.name: named[port.name] for port in call.callee.ports if port.keyword}
    return general.tensorize(proc, loop, isa.tma_load_im2col, **(geometry | options))


def _window_load(nest: general.MatchableNest) -> ir.Call | None:
    """Of the loops around the nest, some count pixels and the rest taps. Each choice is tried."""
    try:
        fill = Fill.of(nest.body[0], next(iter(nest.written)))
    except ScheduleError:
        return None
    used = {
        v for load in tree.loads(fill.value) for i in load.indices[:3] for v in walk.variables(i)
    }
    outer = [loop for loop in nest.loops if loop.var in used]
    for count in range(len(outer) + 1):
        for pixels in itertools.combinations(outer, count):
            if call := im2col.as_im2col_load(fill, nest.proc, pixels, nest.context.facts):
                return call
    return None
