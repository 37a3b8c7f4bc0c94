"""The weight gradient on wgmma: `dw[k, (tap, c)]` sums `dy[pixel, k] * x[pixel + tap, c]`.

K runs over the output's pixels, so both factors are read transposed. B's lines come in boxes of 64
channels of one tap, and im2col loads each box.

With few filters, that product is thin, and waits for its loads. `stack=True` squares it: the
filter's rows move to A's side, as shifts of `dy`. Then `dw[(r, k), (s, c)]` sums
`dy[y - r, x, k] * x[y, x + s, c]`, and a 3x3 filter loads 6 boxes for each 9 products, not 10.
"""

import contextlib
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from warploom import isa, lang
from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.lang import Array
from warploom.library import Config, Gpu, Plan, Strided
from warploom.library.repack import Copy
from warploom.operators.conv.gradient.kernels.composing import sliced, split_option, with_option
from warploom.operators.conv.gradient.problem import WeightGradient
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels import canonical, wgmma
from warploom.operators.matmul.kernels.canonical import CanonicalForm, Im2colGeometry
from warploom.operators.matmul.kernels.wgmma.cost import time_us
from warploom.operators.matmul.kernels.wgmma.demands import demands_of
from warploom.operators.matmul.kernels.wgmma.kernel import WgmmaKernel, factor_argument
from warploom.operators.matmul.kernels.wgmma.launches import (
    GemmLaunch,
    launch_of,
    plan_of,
    settings_of,
)
from warploom.operators.matmul.kernels.wgmma.producers import load_pixels
from warploom.operators.matmul.kernels.wgmma.space import settings_for
from warploom.tile.producer import TmaProducer
from warploom.tile.scheduler import WorkTile
from warploom.tile.spec import GemmSpec, Operand

BOX = 64  # channels: one swizzled row of shared memory
_FEW_CHANNELS, _MOST_STACKED_FILTERS = 32, 128


class Windows(NamedTuple):
    """A kernel parameter. A group has so many `channels`, and each tap so many `boxes` of them.

    The boxes of a `narrow` image have half as many channels.
    """

    geometry: Im2colGeometry
    channels: Any
    boxes: Any
    lines: Any
    narrow: bool

    @staticmethod
    def of(conv: Conv2d) -> "Windows":
        pairs = conv.out_size, conv.stride, conv.padding, conv.dilation
        channels = conv.in_channels // conv.groups
        box = BOX // 2 if channels <= _FEW_CHANNELS else BOX
        boxes, geometry = lang.ceil_div(channels, box), Im2colGeometry(conv.filter[1], *pairs)
        return Windows(geometry, channels, boxes, math.prod(conv.filter) * boxes * box, box < BOX)

    @property
    def box(self) -> int:
        return BOX // 2 if self.narrow else BOX


class WindowProducer(TmaProducer):
    """An NHWC image. A line is a channel of a tap, and K counts output pixels."""

    def __init__(
        self, spec: GemmSpec, side: int, image: Array, windows: Windows, *timing: Any
    ) -> None:
        super().__init__(spec, side, image, *timing)
        self.windows = windows
        if windows.narrow:  # a TMA box is as wide as its swizzle
            dtype, shape = self.stages.dtype, self.stages.shape
            layout = isa.Layout.swizzled(shape, dtype.size_bytes, windows.box * dtype.size_bytes)
            self.stages = lang.alloc(dtype, *shape, space="shared", layout=layout, over=self.stages)

    def array_lines(self) -> Any:
        return self.windows.lines

    def prefetch(self, tile: WorkTile) -> None:
        """There is no prefetch in im2col mode."""

    def positions(self, tile: WorkTile, steps: Any) -> Any:
        windows, self.places = self.windows, []
        for offset in range(0, self.part_lines, windows.box):
            line = lang.select(
                self.first_line + offset < windows.lines, self.first_line + offset, 0
            )
            tap, box = divmod(line // windows.box, windows.boxes)
            channel = tile.batch * windows.channels + box * windows.box
            self.places.append(
                [*map(lang.let, (channel, *divmod(tap, windows.geometry.filter_width)))]
            )
        return super().positions(tile, steps)

    def load(self, stage: Any, tile: WorkTile, k: Any, barrier: Array, **options: Any) -> None:
        pixels = self.stages[stage, 0, self.share_start : self.share_start + self.share_size]
        first, width = lang.let(k + self.share_start, "pixel"), self.windows.box
        for number, place in enumerate(self.places):
            box = pixels[:, number * width : number * width + width]
            load_pixels(box, self.array, barrier, self.windows.geometry, first, *place, **options)


class WindowKernel(WgmmaKernel):
    """Its `geometry` has A's windows, if it has any, and B's."""

    name = "conv_weight_gradient"

    def _producer(self, side: int, a: Array, b: Any, geometry: Any, *timing: Any) -> TmaProducer:
        array, windows = (a, geometry[0]) if side == self.spec.a_side else (b[0], geometry[1])
        if windows is None:
            return TmaProducer(self.spec, side, array, *timing)
        return WindowProducer(self.spec, side, array, windows, *timing)


@dataclass
class _Form:
    """A factor that has `windows` is read from its image, and `gemm` only describes the result."""

    gemm: CanonicalForm
    images: tuple[Strided, ...] = ()
    windows: tuple[Windows | None, Windows | None] = None, None


def candidates(problem: WeightGradient, gpu: Gpu, split_k: int) -> list[Config]:
    found = []
    for stack in (False, True) if problem.out_channels <= _MOST_STACKED_FILTERS else (False,):
        with contextlib.suppress(Error):
            settings = settings_for(problem, _packed_form(problem, gpu, stack).gemm, gpu, split_k)
            found += [with_option(wgmma.config_of(each), "stack", stack) for each in settings]
    return found


def estimate(problem: WeightGradient, config: Config, gpu: Gpu) -> float:
    stack, config = split_option(config, "stack")
    form = _packed_form(problem, gpu, stack)
    return time_us(demands_of(problem, form.gemm, _launch(problem, form, config, gpu), gpu))


def variants(problem: WeightGradient, config: Config, gpu: Gpu) -> list[Config]:
    stack, config = split_option(config, "stack")
    found = wgmma.variants(problem, config, gpu, _packed_form(problem, gpu, stack).gemm)
    return [with_option(each, "stack", stack) for each in found]


def plan(
    problem: WeightGradient, config: Config, operands: Mapping[str, Strided], gpu: Gpu
) -> Plan:
    stack, config = split_option(config, "stack")
    form = (_stacked_form if stack else _form)(problem, operands)
    launch = _launch(problem, form, config, gpu)
    if not form.images:
        return plan_of(problem, operands, form.gemm, launch, gpu)
    dy, x = form.images
    a, b = factor_argument("a", dy, launch.spec.a), factor_argument("b", x, launch.spec.b)
    if stack:  # the two images' sizes differ
        a = replace(a, sizes=tuple(f"dy_{size}" for size in a.sizes))
    arguments: dict[str, Any] = {"a": a, "b": (b,), "geometry": form.windows}
    return plan_of(problem, operands, form.gemm, launch, gpu, WindowKernel, **arguments)


def _launch(problem: WeightGradient, form: _Form, config: Config, gpu: Gpu) -> GemmLaunch:
    launch = launch_of(problem, form.gemm, settings_of(config), gpu)
    spec = launch.spec
    for windows, side in zip(form.windows, (spec.a_side, spec.b_side), strict=True):
        if windows and (spec.outputs[side] % windows.box or spec.tiling.tile_k > 256):
            raise Error(f"a tile takes channels in {windows.box}s, and at most 256 pixels a step.")
    return launch


@functools.lru_cache(256)
def _packed_form(problem: WeightGradient, gpu: Gpu, stack: bool) -> _Form:
    wgmma.require_hopper(gpu)
    if problem.dtype == f32 or not problem.flops:
        raise Error("wgmma serves the gradients of 16-bit convolutions that are not empty.")
    return (_stacked_form if stack else _form)(problem, problem.operands())


def _form(problem: WeightGradient, operands: Mapping[str, Strided]) -> _Form:
    gemm, groups = CanonicalForm(), problem.groups
    dy = gemm.merged(operands["dy"], 3, 1).cut(1, groups).permuted(1, 2, 0)
    gemm.a, a_layout = canonical.as_factor(gemm, dy, flipped=True)
    conv: Conv2d = problem
    x, dw, channels = operands["x"], operands["dw"], problem.in_channels // groups
    pixel = channels  # how far apart two taps' channels lie, within a wide pixel
    if canonical.is_narrow(problem):
        conv, x, pixel = canonical.fold_image(gemm, problem, x)
    own = conv.in_channels // groups
    if canonical.suits_im2col(conv) and (groups == 1 or own % 8 == 0):
        windows, x = Windows.of(conv), gemm.for_tma(x)
        padded, form = windows.boxes * windows.box, _Form(gemm, (gemm.a, x), (None, windows))
        gemm.b, b_layout = _as_factor(conv, x, windows)
        gemm.line_multiple = windows.box
    else:
        padded, form = own, _Form(gemm)
        gemm.b, b_layout = canonical.as_factor(
            gemm, canonical.windows(gemm, conv, x).permuted(0, 2, 1), True
        )
    gemm.layouts = a_layout, b_layout

    sums = canonical.merged_view(dw, (1, 3)) if padded == channels and conv is problem else None
    if sums is None:
        stored = gemm.scratch("dw by tap", dw.dtype, dw.shape[0], *conv.filter, padded)
        across = padded if conv is problem else pixel
        gemm.after.append(
            Copy(replace(stored, shape=dw.shape, strides=(*stored.strides[:2], across, 1)), dw)
        )
        sums = gemm.merged(stored, 1, 3)
    gemm.outputs["d"] = sums.cut(0, groups)
    canonical.check_copies(gemm, problem.bytes_moved)
    return form


def _stacked_form(problem: WeightGradient, operands: Mapping[str, Strided]) -> _Form:
    """K runs over the input's rows and the output's columns. A's taps run up the filter."""
    (rows, columns), (below, right) = problem.filter, problem.extra_padding
    above = (rows - 1) * problem.dilation[0] - problem.padding[0]
    if (
        problem.groups > 1
        or problem.stride[0] > 1
        or 1 in problem.filter
        or not 0 <= below <= above
    ):
        raise Error(
            "rows are stacked with one group, no stride down, and a window of several rows."
        )
    down = replace(
        problem, size=problem.out_size, in_channels=problem.out_channels, filter=(rows, 1),
        stride=(1, 1), padding=(above, 0), extra_padding=(-below, 0),
    )  # fmt: skip
    across = replace(
        problem, filter=(1, columns), padding=(0, problem.padding[1]), extra_padding=(0, right)
    )
    if not (canonical.suits_im2col(down) and canonical.suits_im2col(across)):
        raise Error("these windows are past the limits of im2col.")
    gemm, dw = CanonicalForm(), operands["dw"]
    dy, x = (gemm.for_tma(operands[name]) for name in ("dy", "x"))
    windows = Windows.of(down), Windows.of(across)
    gemm.a, a_layout = _as_factor(down, dy, windows[0])
    gemm.b, b_layout = _as_factor(across, x, windows[1])
    gemm.layouts, gemm.line_multiple = (a_layout, b_layout), windows[1].box
    stored = gemm.scratch("dw by tap", dw.dtype, windows[0].lines, windows[1].lines)
    by_tap = sliced(stored.cut(1, columns).cut(0, rows), 0, range(rows)[::-1]).permuted(1, 0, 2, 3)
    gemm.after.append(Copy(replace(by_tap, shape=dw.shape), dw))
    gemm.outputs["d"] = stored.with_axis(0, 1)
    canonical.check_copies(gemm, problem.bytes_moved)
    return _Form(gemm, (dy, x), windows)


def _as_factor(conv: Conv2d, image: Strided, windows: Windows) -> tuple[Strided, Operand]:
    """The sizes of the matrix that im2col gives."""
    shape = conv.groups, 1, windows.lines, conv.gemm_sizes[0]
    matrix = replace(image, shape=shape, strides=(0, 0, 1, image.strides[2]))
    return matrix, Operand(image.dtype, transposed=True, image=True)
