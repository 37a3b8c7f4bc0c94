"""Adds up the slices of a split K in a fixed order, and applies the epilogue."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from warploom import isa, lang
from warploom.ir.dtypes import f32, i64
from warploom.kernels.epilogue import Epilogue
from warploom.kernels.launching import Typed, launches_early, step, take_turn
from warploom.kernels.plan import Scalar, Step, Strided
from warploom.problems import Gpu

_THREADS = 256


def finish(
    partials: Strided,
    epilogue: Epilogue,
    operands: Mapping[str, Strided],
    alpha: Scalar | None,
    beta: Scalar | None,
    gpu: Gpu,
) -> Step:
    """`partials` is float32 [slice, batch, m, n]. A scalar that is None is 1.

    `operands` has d, and may have c, a bias of [batch, n], and scales as a Matmul has them.
    """
    outputs, slices = math.prod(operands["d"].shape), partials.shape[0]
    idle = gpu.sms * 1024 // outputs  # threads for each output
    ways = max(ways for ways in (1, 4, 32) if ways == 1 or ways <= min(idle, slices // 2))
    kernel = _Finish(epilogue, ways, launches_early(gpu))
    count = Typed(outputs, i64)
    return step(kernel, partials=partials, count=count, alpha=alpha, beta=beta, **operands)


@dataclass(frozen=True, slots=True)
class _Finish:
    """`ways` threads share an output, each adding every `ways`-th slice."""

    name: ClassVar[str] = "finish_sums"

    epilogue: Epilogue
    ways: int
    dependent: bool

    def __call__(self, partials: lang.Array, count: Any, d: lang.Array, **terms: Any) -> None:
        width, halves = _THREADS // self.ways, 1 + self.epilogue.gated
        isa.launch(lang.ceil_div(count, width), threads=_THREADS, dependent=self.dependent)
        place, way = isa.thread_index() % width, isa.thread_index() // width
        flat = lang.let(lang.cast(isa.block_index(), i64) * width + place)
        index = lang.let(lang.minimum(flat, count - 1))
        row = lang.let(index // d.shape[2])
        j, batch = lang.let(index % d.shape[2], "j"), lang.let(row // d.shape[1], "batch")
        i = lang.let(row % d.shape[1])
        columns = [j + half * d.shape[2] for half in range(halves)]
        take_turn(self.dependent)

        totals = lang.alloc(f32, halves)
        for half, column in enumerate(columns):
            totals[half] = 0.0
            for turn in lang.loops(turn=lang.ceil_div(partials.shape[0] - way, self.ways)):
                totals[half] += partials[turn * self.ways + way, batch, i, column]
        if self.ways > 1:
            shares = lang.alloc(f32, halves, self.ways, width, space="shared")
            for half in range(halves):
                shares[half, way, place] = totals[half]
            isa.sync_threads()
            with lang.when(way == 0):
                for half, other in lang.loops("unroll", half=halves, other=self.ways - 1):
                    totals[half] += shares[half, other + 1, place]
        with lang.when((way == 0) & (flat < count)):
            sums = [_affine(totals[n], batch, i, column, terms) for n, column in enumerate(columns)]
            d[batch, i, j] = self.epilogue.swiglu(*sums) if halves > 1 else self.epilogue(*sums)


def _affine(total: lang.Value, batch: Any, i: Any, j: Any, terms: Mapping[str, Any]) -> lang.Value:
    total = total * terms.get("alpha", 1.0)
    if "scale_a" in terms:
        total = total * terms["scale_a"][batch, i, 0]
    if "scale_b" in terms:
        total = total * terms["scale_b"][batch, 0, j]
    if "bias" in terms:
        total = total + terms["bias"][batch, j]
    return total + terms["c"][batch, i, j] * terms.get("beta", 1.0) if "c" in terms else total
