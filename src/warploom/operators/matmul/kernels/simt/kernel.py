"""The SIMT kernel: a block for each tile of each split of K."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from warploom import isa, lang
from warploom.ir.dtypes import f32, i32
from warploom.lang import Array, Value
from warploom.library import Gpu
from warploom.library.launching import contiguous_if, has_dependent_launch, step
from warploom.library.plan import Plan, Strided, vector_length
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels.products import (
    Factor,
    Factors,
    ImplicitGemm,
    ProductSizes,
    block_scales_of,
    epilogue_of,
    epilogue_operands,
    output_place,
)
from warploom.operators.matmul.kernels.simt.mainloop import (
    QUAD,
    BlockTile,
    Panel,
    SimtMainLoop,
    ThreadTiling,
    nearer,
)
from warploom.operators.matmul.kernels.split_k_reduction import add_slices
from warploom.operators.matmul.problem import Matmul
from warploom.tile.epilogue import Epilogue, EpilogueOperands
from warploom.tile.indexing import Box
from warploom.tile.pipeline import wait_and_launch_dependents
from warploom.tile.vectors import all_reduce


def simt_plan(
    problem: Matmul | Conv2d,
    tiling: ThreadTiling,
    operands: Mapping[str, Strided],
    gpu: Gpu,
    asynchronous: bool,
    guard: Strided | None = None,
) -> Plan:
    """With `asynchronous`, a float32 GEMM's panels come by cp.async.

    With a `guard`, a vector of i32 flags, the kernel does nothing unless one of them is set.
    """
    factors, a, b = _factors(problem, operands, asynchronous)
    sizes, splits = ProductSizes.of(problem), tiling.split_k
    epilogue, out = epilogue_of(problem), epilogue_operands(problem, operands)
    loop = SimtMainLoop(replace(tiling, split_k=1), a, b)  # the splits are an argument, not code
    along_rows = splits > 1 or nearer(operands["d"], -1, -2)
    down, across = lang.ceil_div(sizes.m, tiling.rows), lang.ceil_div(sizes.n, tiling.columns)
    extents = (sizes.batches, splits, down, across)
    slices = Strided.packed("partial", f32, splits, *sizes[:3])
    main = step(
        _Kernel(loop, epilogue, along_rows, has_dependent_launch(gpu)),
        blocks=math.prod(extents),
        tiles=Box.of(extents),
        factors=factors,
        sizes=sizes,
        out=out,
        guard=guard,
        slices=slices if splits > 1 else None,
    )
    if splits == 1:
        return Plan((main,))
    assert guard is None, "the kernel that adds the slices has no guard"
    steps = main, add_slices(slices, epilogue, out, gpu, factors.conv)
    return Plan(steps, {slices.base: math.prod(slices.shape) * f32.size_bytes})


def _factors(
    problem: Matmul | Conv2d, operands: Mapping[str, Strided], asynchronous: bool
) -> tuple[Factors, Panel, Panel]:
    if isinstance(problem, Conv2d):
        x, w = operands["x"], operands["w"]
        factors = Factors(x, w, conv=ImplicitGemm.of(problem, w.shape[3]))
        return factors, Panel("a", nearer(x, 3, 2)), Panel("b", along_k=True)

    def staged(name: Factor, array: Strided, first_value: int) -> tuple[Any, Panel]:
        along_k = nearer(array, 2, 1)
        if not asynchronous:
            return array, Panel(name, along_k)
        axis = 2 if along_k else 1
        wide = vector_length(array, axis, 0 if along_k else first_value) == QUAD
        return contiguous_if(wide, array, axis), Panel(name, along_k, QUAD if wide else 1)

    a, panel_a = staged("a", operands["a"], 0)
    b, panel_b = staged("b", operands["b"].permuted(0, 2, 1), problem.n - problem.out_columns)
    return Factors(a, b, block_scales_of(problem, operands)), panel_a, panel_b


@dataclass(frozen=True, slots=True)
class _Kernel:
    name: ClassVar[str] = "fma_tiles"

    loop: SimtMainLoop
    epilogue: Epilogue
    along_rows: bool  # neighbouring threads store neighbouring columns
    dependent: bool

    def __call__(
        self,
        blocks: Value,
        tiles: Box,
        factors: Factors,
        sizes: ProductSizes,
        out: EpilogueOperands,
        guard: Array | None = None,
        slices: Array | None = None,
    ) -> None:
        t, gated = self.loop.tiling, self.epilogue.gated

        def compute(number: Value) -> None:
            _, (batch, split, down, across) = tiles.point(number)
            first, count = _panels(lang.ceil_div(sizes.k, t.depth), split, slices)
            corner = down * t.rows, across * (t.columns // (1 + gated))
            tile = BlockTile(factors, sizes, batch, *corner, first, lang.let(count), gated)
            for row, column, sums in self.loop.outputs(tile, self.along_rows):
                if slices:
                    for half, total in enumerate(sums):
                        slices[split, batch, row, half * (sizes.n // 2) + column] = total
                else:
                    place = output_place(factors.conv, batch, row, column)
                    out.d[place] = out.output(self.epilogue, place, sums)

        isa.launch(blocks, threads=t.threads, persistent=bool(guard), dependent=self.dependent)
        wait_and_launch_dependents(self.dependent)
        if guard is None:
            compute(isa.block_index())
            return
        with lang.when(_any_set(guard, t.threads)):
            for turn in lang.loops(turn=lang.ceil_div(blocks - isa.block_index(), isa.grid_size())):
                compute(turn * isa.grid_size() + isa.block_index())
                isa.sync_threads()


def _panels(panels: Value, split: Value, slices: Array | None) -> tuple[Any, Value]:
    """A split's first panel, and their number. One past the last has none, and sums to zero."""
    if slices is None:
        return 0, panels
    share = lang.let(lang.ceil_div(panels, slices.shape[0]))
    return split * share, lang.maximum(lang.minimum(share, panels - split * share), 0)


def _any_set(flags: Array, threads: int) -> Value:
    seen = lang.alloc(i32)
    seen[()] = 0
    for turn in lang.loops(turn=lang.ceil_div(flags.shape[0], threads)):
        i = turn * threads + isa.thread_index()
        seen[()] |= lang.select(i < flags.shape[0], flags[i], 0)
    return all_reduce(seen[()], lambda x, y: x | y, threads, threads) != 0
