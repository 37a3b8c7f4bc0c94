"""GEMM and convolution by cp.async, ldmatrix and mma.sync: tensor cores on cards without wgmma.

On Hopper it is a candidate only for grouped convolutions, whose tiles are too small for wgmma.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from warploom import ir, isa
from warploom.errors import Error
from warploom.ir.dtypes import DType, f32
from warploom.lang import Array
from warploom.library import Config, Gpu
from warploom.library.launching import Argument, Contiguous, Sized, has_dependent_launch, step
from warploom.library.plan import Plan, Strided, vector_length
from warploom.library.repack import repack_us
from warploom.library.roofline import ROUND_TRIP_US, launch_us, memory_us
from warploom.library.settings import as_config, read_settings
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels.canonical import (
    CanonicalForm,
    canonical_form,
    set_conv_outputs,
)
from warploom.operators.matmul.kernels.loops import ProductLoops
from warploom.operators.matmul.kernels.products import (
    ImplicitGemm,
    ProductSizes,
    accumulation_of,
    block_scales_of,
    epilogue_of,
    epilogue_operands,
)
from warploom.operators.matmul.kernels.split_k_reduction import (
    add_slices,
    block_count,
    reduction_us,
    split_counts,
)
from warploom.operators.matmul.problem import Matmul
from warploom.schedule import Schedule
from warploom.schedule.auto.warps import onto_mma
from warploom.tile.epilogue import Epilogue, EpilogueOperands
from warploom.tile.mainloop import BlockScales
from warploom.tile.spec import Accumulation
from warploom.tile.vectors import VECTOR_BYTES

_LINE_BYTES = 128  # a panel's depth, and the span of its swizzle
_SIDES = (16, 32, 64, 128, 256)
_SIZES = ("parts", "batches", "M", "N")


@dataclass(frozen=True, slots=True)
class Settings:
    """A block computes `rows` x `columns` outputs, and each warp `warp_rows` x `warp_columns`."""

    rows: int = 128
    columns: int = 64
    warp_rows: int = 32
    warp_columns: int = 32
    stages: int = 3
    split_k: int = 1


_SHAPES = (
    Settings(128, 256, 64, 64),
    Settings(128, 128, 64, 64),
    Settings(128, 128, 64, 32),
    Settings(128, 64, 64, 32),
    Settings(128, 64, 32, 32),
    Settings(64, 64, 32, 32, stages=4),
    Settings(128, 32, 32, 32),
    Settings(64, 16, 16, 16, stages=2),
    Settings(32, 64, 32, 16, stages=5),
    Settings(16, 64, 16, 16, stages=6),
)


def candidates(problem: Matmul | Conv2d, gpu: Gpu, split_k: int) -> list[Config]:
    grouped = isinstance(problem, Conv2d) and problem.groups > 1
    if gpu.capability == (9, 0) and not grouped:
        return []
    found = []
    for s in _SHAPES:
        tile = s.rows, s.columns, _shape(problem, s).depth
        counts = [split_k] if split_k else split_counts(ProductSizes.of(problem), tile, gpu, (1, 2))
        found += [as_config("mma", replace(s, split_k=count)) for count in counts]
    return found


def estimate(problem: Matmul | Conv2d, config: Config, gpu: Gpu) -> float:
    served, shape, splits = _served(problem, config, gpu)
    sizes, size = ProductSizes.of(served), shape.dtype.size_bytes
    panels = math.ceil(sizes.k / (shape.depth * splits))
    per_sm = math.ceil(block_count(sizes, shape.rows, shape.columns, splits) / gpu.sms)
    resident = max(1, min(gpu.shared_bytes // shape.shared_bytes, 512 // shape.threads, per_sm))
    # Small warp tiles wait for ldmatrix, and on Hopper mma.sync has 0.6 of wgmma's rate.
    fed = min(0.85, 0.033 / (1 / shape.warp_rows + 1 / shape.warp_columns))
    rate = gpu.flops_per_us / gpu.sms * fed * (0.6 if gpu.capability == (9, 0) else 2 / size)
    multiplying = 2 * shape.rows * shape.columns * shape.depth / rate
    pieces = (shape.rows + shape.columns) * _LINE_BYTES / _piece_bytes(served)
    staging = pieces * (30 if isinstance(served, Conv2d) else 14) / 150e3
    finishing = shape.rows * shape.columns * 25 / 150e3
    computing = per_sm * (panels * math.hypot(multiplying, staging) + finishing)
    waiting = math.ceil(per_sm / resident) * math.ceil(panels / (shape.stages - 1)) * ROUND_TRIP_US
    main = launch_us(computing, waiting, memory_us(served.bytes_moved, gpu))
    return main + reduction_us(sizes, splits, gpu) + _repacking_us(served, gpu)


def plan(
    problem: Matmul | Conv2d, config: Config, operands: Mapping[str, Strided], gpu: Gpu
) -> Plan:
    served, shape, splits = _served(problem, config, gpu)
    epilogue = epilogue_of(served)
    if isinstance(served, Conv2d):
        form, inputs = _image_inputs(served, operands)
    else:
        form = canonical_form(served, operands)
        inputs = _matrix_inputs(form, epilogue.gated and splits == 1)
    if scales := block_scales_of(served, form.outputs):
        inputs["scales"] = BlockScales(
            Sized(scales.a, ("batches", "M", "blocks")),
            Sized(scales.b, ("batches", "blocks", "columns")),
        )

    out, last = epilogue_operands(served, form.outputs), []
    if splits > 1:
        batches, m, n, _ = ProductSizes.of(served)
        padded = form.scratch("partial", f32, splits, batches, m, n + -n % 4)
        slices = replace(padded, shape=(splits, batches, m, n))
        last.append(add_slices(slices, epilogue, out, gpu))
        epilogue, out = Epilogue(f32), EpilogueOperands(slices)
    kernel = _Kernel(epilogue, accumulation_of(served), shape, has_dependent_launch(gpu))
    return form.around([step(kernel, **inputs, out=_sized(out, epilogue.gated)), *last], gpu)


def _sized(out: EpilogueOperands, gated: bool) -> EpilogueOperands:
    """With names for their sizes. A gated epilogue's vectors are not as long as a row of D."""
    sizes = _SIZES[-len(out.d.shape) :]
    wide = out.d.vector_bytes() == VECTOR_BYTES
    out = out._replace(
        d=Sized(out.d, sizes, len(sizes) - 1 if wide else None),
        c=out.c and Sized(out.c, sizes, 2 if out.c.strides[2] == 1 else None),
    )
    if gated:
        return out
    return out._replace(
        biases=tuple(Sized(bias, ("batches", "N")) for bias in out.biases),
        scale_a=out.scale_a and Sized(out.scale_a, ("batches", "M", 1)),
        scale_b=out.scale_b and Sized(out.scale_b, ("batches", 1, "N")),
    )


@dataclass(frozen=True, slots=True)
class _Shape:
    dtype: DType
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    stages: int

    @property
    def depth(self) -> int:
        return _LINE_BYTES // self.dtype.size_bytes

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @property
    def shared_bytes(self) -> int:
        staged = self.threads // 32 * 16 * _LINE_BYTES  # it lies over A's stages
        lines = self.stages * _LINE_BYTES
        return max(lines * self.rows, staged) + lines * self.columns


@dataclass(frozen=True, slots=True)
class _Kernel:
    name: ClassVar[str] = "mma_tiles"

    epilogue: Epilogue
    accumulation: Accumulation
    shape: _Shape
    dependent: bool

    def __call__(
        self,
        a: Array,
        b: Array,
        out: EpilogueOperands,
        values: Array | None = None,
        scales: BlockScales | None = None,
        conv: ImplicitGemm | None = None,
    ) -> None:
        depth = self.shape.depth
        ProductLoops(
            self.epilogue, depth, self.accumulation, a, b, out, values, scales, conv
        ).trace()

    def scheduled(self, proc: ir.Proc) -> ir.Proc:
        shape, gated = self.shape, self.epilogue.gated
        is_conv = any(param.name.startswith("conv_") for param in proc.params)
        # A gated tile is half gates and half values: two products that share A.
        products = [("k", "b"), ("value_k", "values")][: 1 + gated]
        columns, warp_columns = shape.columns // len(products), shape.warp_columns // len(products)

        s = Schedule(proc).split("i", shape.rows).split("j", columns)
        # Neighbouring groups of an image share its lines, so they run together.
        outer = ("io", "batch") if is_conv else ("batch", "io")
        s = s.reorder(*outer, "jo", "panel", "ii", "ji")
        s = s.cache_read("a", "shared", at="panel", by=None if gated else ("ii", "k"))
        for k, factor in products:
            s = s.cache_read(factor, "shared", at="panel", by=(k, "ji"))
        s = s.pad("jo")
        for total in ("sums", "value_sums")[: 1 + gated]:
            s = s.set_space(total, "fragment")
        for k, factor in products:
            s = onto_mma(s, k, ("a_shared", f"{factor}_shared"), shape.warp_rows, warp_columns)
        caches = ["a_shared", *(f"{factor}_shared" for _, factor in products)]
        proc = (
            s.bind("jo", "block.x").pipeline("panel", caches, shape.stages, stores=["out_d"]).proc
        )
        return _dependent(proc) if self.dependent else proc


def _dependent(proc: ir.Proc) -> ir.Proc:
    """`pipeline` knows no target, and only Hopper has dependent launch."""
    assert proc.grid is not None
    turn = isa.wait_for_previous_kernel.select(), isa.let_next_kernel_start.select()
    return replace(proc, body=(*turn, *proc.body), grid=replace(proc.grid, dependent=True))


def _matrix_inputs(form: CanonicalForm, gated: bool) -> dict[str, Argument]:
    batches = form.outputs["d"].shape[0]
    inputs: dict[str, Argument] = {}

    def add(name: str, array: Strided, lines: str, transposed: bool) -> None:
        stride = array.strides[0] if array.shape[0] == batches else 0
        array = replace(
            array, shape=(batches, *array.shape[2:]), strides=(stride, *array.strides[2:])
        )
        inputs[name] = Sized(array, ("batches", lines, "K"), 1 if transposed else 2)

    add("a", form.a, "M", form.layouts[0].transposed)
    lines = form.b.shape[2] // (1 + gated)
    half = replace(form.b, shape=(*form.b.shape[:2], lines, form.b.shape[3]))
    for number, name in enumerate(("b", "values")[: 1 + gated]):
        offset = half.offset + number * lines * half.strides[2]
        add(name, replace(half, offset=offset), "N", form.layouts[1].transposed)
    return inputs


def _image_inputs(
    problem: Conv2d, operands: Mapping[str, Strided]
) -> tuple[CanonicalForm, dict[str, Argument]]:
    """Channels become last, and whole runs: as many as one cp.async moves."""
    form, run = CanonicalForm(), _piece_bytes(problem) // problem.dtype.size_bytes
    set_conv_outputs(form, problem, operands)
    padding = -problem.in_channels % run

    def in_runs(array: Strided) -> Strided:
        if padding or vector_length(array) < run:
            return form.copied(array, (*array.shape[:3], array.shape[3] + padding))
        return array

    x, w = in_runs(operands["x"]), in_runs(operands["w"])
    filters = form.merged(w, 1, 3).cut(0, problem.groups)
    filters = filters.cut(2, filters.shape[2] // run)
    inputs: dict[str, Argument] = {
        "a": Contiguous(x),
        "b": Sized(filters, ("batches", "N", "runs", run), 3),
        "conv": ImplicitGemm.of(problem, w.shape[3]),
    }
    return form, inputs


def _piece_bytes(problem: Matmul | Conv2d) -> int:
    """What one cp.async moves. It must not straddle two groups, and those are not padded."""
    if isinstance(problem, Matmul) or problem.groups == 1:
        return VECTOR_BYTES
    return math.gcd(VECTOR_BYTES, problem.in_channels // problem.groups * problem.dtype.size_bytes)


def _repacking_us(problem: Matmul | Conv2d, gpu: Gpu) -> float:
    if isinstance(problem, Conv2d):
        size = problem.dtype.size_bytes
        awkward = not problem.channels_last or problem.in_channels * size % _piece_bytes(problem)
        moved = problem.batch * math.prod(problem.size) * problem.in_channels * size * bool(awkward)
        outputs = problem.batch * math.prod(problem.out_size) * problem.out_channels
        moved += outputs * problem.out.size_bytes * (not problem.channels_last)
    else:
        turned = {"a": problem.trans_a, "b": not problem.trans_b}
        moved = sum(
            problem.batch * extent * problem.k * problem.a.size_bytes
            for name, extent in (("a", problem.m), ("b", problem.n))
            if name in (problem.unaligned or "") or (problem.a.is_fp8 and turned[name])
        )
    return repack_us(2 * moved, gpu) if moved else 0.0


def _shape(problem: Matmul | Conv2d, settings: Settings) -> _Shape:
    dtype, s = problem.dtype if isinstance(problem, Conv2d) else problem.a, settings
    return _Shape(dtype, s.rows, s.columns, s.warp_rows, s.warp_columns, s.stages)


def _served(
    problem: Matmul | Conv2d, config: Config, gpu: Gpu
) -> tuple[Matmul | Conv2d, _Shape, int]:
    allowed: dict[str, Any] = dict.fromkeys(("rows", "columns"), _SIDES)
    allowed |= dict.fromkeys(("warp_rows", "warp_columns"), _SIDES[:3])
    settings = read_settings(
        Settings, config, stages=range(2, 9), split_k=range(1, 1025), **allowed
    )
    shape = _shape(problem, settings)
    if shape.dtype == f32:
        raise Error("mma.sync has no float32 operands.")
    if _piece_bytes(problem) < 4:
        raise Error(
            "cp.async moves at least 4 bytes, and a group's channels are no multiple of that."
        )
    if not 32 <= shape.threads <= 256:
        raise Error(f"{config} does not make a block of 1 to 8 warps.")
    if accumulation_of(problem) != "running" and shape.warp_rows * shape.warp_columns > 32 * 32:
        raise Error(f"{config} has no registers left to promote FP8 sums in.")
    if isinstance(problem, Conv2d) and (shape.rows + shape.columns) * _LINE_BYTES > (
        16 * shape.threads * _piece_bytes(problem)
    ):
        raise Error(f"{config} gives each thread more of the image to gather than it can track.")
    if shape.shared_bytes > gpu.shared_bytes:
        raise Error(f"{config} needs more shared memory than the {gpu.name} has.")
    return problem, shape, settings.split_k
