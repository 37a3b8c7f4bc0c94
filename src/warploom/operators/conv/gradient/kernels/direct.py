"""The weight gradient with a thread for each element: for narrow groups, and as the last resort."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from warploom import isa, lang
from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.lang import Array
from warploom.library import Config, Gpu, Plan, Strided, roofline
from warploom.library.launching import has_dependent_launch, step
from warploom.library.repack import Copy
from warploom.library.settings import as_config, read_settings
from warploom.operators.conv.gradient.problem import WeightGradient
from warploom.operators.matmul.kernels.canonical import CanonicalForm
from warploom.operators.matmul.kernels.split_k_reduction import add_slices
from warploom.tile.epilogue import Epilogue, EpilogueOperands
from warploom.tile.indexing import Box
from warploom.tile.pipeline import wait_and_launch_dependents

_THREADS, _MOST_SLICES = 128, 4096
_PRODUCTS_PER_CYCLE = 10  # on one SM: each takes two loads


@dataclass(frozen=True, slots=True)
class Settings:
    split_k: int = 1  # the output's rows are dealt out to so many slices


@dataclass(frozen=True, slots=True)
class _Kernel:
    """Neighbouring threads take neighbouring filters, which read neighbouring elements of `dy`."""

    name = "direct_weight_gradient"

    dependent: bool

    def __call__(
        self, x: Array, dy: Array, slices: Array, blocks: Any, box: Box, geometry: Any
    ) -> None:
        """`x` and `dy` are [image, y, x, group, channel], and `slices` is [slice, *box]."""
        (stride, padding, dilation), (images, height, *_) = geometry, dy.shape
        isa.launch(blocks, slices.shape[0], threads=_THREADS, dependent=self.dependent)
        exists, (r, s, c, group, k) = box.point(isa.block_index(), _THREADS, isa.thread_index())
        wait_and_launch_dependents(self.dependent)
        own, count, total = isa.block_index("y"), slices.shape[0], lang.alloc(f32)
        total[()] = 0
        with lang.when(exists):
            for turn in lang.loops(turn=lang.ceil_div(images * height - own, count)):
                image, p = divmod(lang.let(turn * count + own), height)
                row = lang.let(p * stride[0] + r * dilation[0] - padding[0])
                with lang.when((row >= 0) & (row < x.shape[1])):
                    first = s * dilation[1] - padding[1]
                    total[()] += _row_sum(
                        x[image, row, :, group, c], dy[image, p, :, group, k], first, stride[1]
                    )
            slices[own, r, s, c, group, k] = total[()]


def _row_sum(x: Array, dy: Array, first: Any, stride: Any) -> Any:
    """The sum of `dy[q] * x[first + q * stride]`, over the `q` for which both exist."""
    start = lang.let(lang.ceil_div(lang.maximum(-first, 0), stride))
    stop = lang.minimum(lang.ceil_div(lang.maximum(x.shape[0] - first, 0), stride), dy.shape[0])
    total = lang.alloc(f32)
    total[()] = 0
    for q in lang.loops(q=stop - start):
        total[()] += lang.cast(dy[start + q], f32) * x[first + (start + q) * stride]
    return total[()]


def candidates(problem: WeightGradient, gpu: Gpu, split_k: int) -> list[Config]:
    rows = problem.batch * problem.out_size[0]
    counts = {max(1, min(n * gpu.sms // _blocks(problem), rows, _MOST_SLICES)) for n in (16, 64)}
    return [as_config("direct", Settings(count)) for count in ([split_k] if split_k else counts)]


def estimate(problem: WeightGradient, config: Config, gpu: Gpu) -> float:
    slices = _settings(config).split_k
    if (outputs := _outputs(problem)) * slices >= 2**30:
        raise Error(f"{slices} slices of {outputs} sums are too many.")
    busy = min(1.0, _blocks(problem) * slices / (12 * gpu.sms))
    cycles = problem.flops / 2 / (_PRODUCTS_PER_CYCLE * gpu.sms * busy)
    memory_us = roofline.memory_us(problem.bytes_moved + 8 * slices * outputs, gpu)
    return 2 * roofline.LAUNCH_US + roofline.launch_us(cycles / roofline.CYCLES_PER_US, memory_us)


def plan(
    problem: WeightGradient, config: Config, operands: Mapping[str, Strided], gpu: Gpu
) -> Plan:
    form, dw, groups = CanonicalForm(), operands["dw"], problem.groups
    x, dy = (operands[name] for name in ("x", "dy"))
    if problem.flops:
        x, dy = (array if array.strides[3] == 1 else form.copied(array) for array in (x, dy))
    extents = (*dw.shape[1:], groups, dw.shape[0] // groups)
    slices = form.scratch("slices", f32, _settings(config).split_k, *extents)
    sums = form.scratch("dw by tap", dw.dtype, *dw.shape[1:], dw.shape[0])
    form.after.append(Copy(sums.permuted(3, 0, 1, 2), dw))
    multiply = step(
        _Kernel(has_dependent_launch(gpu)), x=x.cut(3, groups), dy=dy.cut(3, groups), slices=slices,
        blocks=_blocks(problem), box=Box.of(extents),
        geometry=(problem.stride, problem.padding, problem.dilation),
    )  # fmt: skip
    out = EpilogueOperands(form.merged(sums, 3, 1).with_axis(0, 1))
    add = add_slices(form.merged(slices, 1, 3, 2).with_axis(1, 1), Epilogue(dw.dtype), out, gpu)
    return form.around([multiply, add], gpu)


def _settings(config: Config) -> Settings:
    return read_settings(Settings, config, split_k=range(1, _MOST_SLICES + 1))


def _outputs(problem: WeightGradient) -> int:
    return problem.out_channels * problem.gemm_sizes[2]


def _blocks(problem: WeightGradient) -> int:
    return -(-_outputs(problem) // _THREADS)
