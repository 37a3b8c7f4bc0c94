"""Brings any product to the canonical form of the tensor-core kernels, by copies if need be."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16, f32
from warploom.isa.policies import LINE_BYTES
from warploom.library import Gpu
from warploom.library.launching import Contiguous
from warploom.library.plan import Plan, Step, Strided
from warploom.library.problem import MAX_SIZE, TMA_ALIGNMENT_BYTES
from warploom.library.repack import Copy, repack_all
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels import joined
from warploom.operators.matmul.problem import Matmul
from warploom.tile.indexing import Divisor
from warploom.tile.scatter import PixelScatter
from warploom.tile.spec import PIECES, Operand

_MAX_STRIDE, _MAX_CORNER, _MAX_TAP_OFFSET = 8, 127, 255  # of im2col
# A convolution's copies may take this much, or this many times its operands if that is more.
_FREE_SCRATCH_BYTES, _MAX_GROWTH = 1 << 30, 64


class Im2colGeometry(NamedTuple):
    """A kernel parameter. Pairs are (height, width).

    Where the filter's taps are not B's parts in order, `tap_order` has the first one's part, and
    the steps to the tap below and to the tap beside.
    """

    filter_width: Any
    out_size: tuple[Any, Any]
    stride: tuple[Any, Any]
    padding: tuple[Any, Any]
    dilation: tuple[Any, Any]
    tap_order: tuple[Any, Any, Any] | None = None


@dataclass
class CanonicalForm:
    """`a` and `b` are as a `TmaProducer` takes them, and `later_weights` are joined to `b`.
    `outputs` has d, c, z, the bias and the scales, as a Matmul has them, with groups as batches.

    Each list in `before` is one launch of copies, and so is `after`. `bf16x3` pairs float32 arrays
    with their pieces. `depths` lists the steps of K that keep groups apart, if that matters.
    """

    a: Strided = field(init=False)
    b: Strided = field(init=False)
    layouts: tuple[Operand, Operand] = field(init=False)
    later_weights: list[Strided] = field(default_factory=list)
    outputs: dict[str, Strided] = field(default_factory=dict)
    geometry: Im2colGeometry | None = None
    taps: int = 1
    line_multiple: int = 8  # of the lines of B in one tile
    scatter: PixelScatter | None = None
    depths: tuple[int, ...] = ()
    before: tuple[list[Copy], ...] = field(default_factory=lambda: ([], [], [], []))
    after: list[Copy] = field(default_factory=list)
    bf16x3: list[tuple[Strided, Strided]] = field(default_factory=list)
    scratch_bytes: dict[str, int] = field(default_factory=dict)

    def scratch(self, name: str, dtype: DType, *shape: int) -> Strided:
        self.scratch_bytes[name] = math.prod(shape) * dtype.size_bytes
        return Strided.packed(name, dtype, *shape)

    def copied(
        self, array: Strided, shape: Sequence[int] = (), offset: Sequence[int] = ()
    ) -> Strided:
        """A dense copy of `shape`, with `array` at `offset` and zeros around it."""
        launch = 1 + max(
            (n for n, copies in enumerate(self.before) for c in copies if c.dst.base == array.base),
            default=-1,
        )
        copy = self.scratch(f"{array.base} copy", array.dtype, *(shape or array.shape))
        self.before[launch].append(Copy(array, copy, tuple(offset)))
        return copy

    def for_tma(self, array: Strided, minor: int = -1, copies: bool = False) -> Strided:
        """The array, or a copy of it, contiguous along `minor` and with aligned rows."""
        if suits_tma(array, minor) and not copies:
            return array
        order = _minor_last(len(array.shape), minor)
        *outer, length = array.permuted(*order).shape
        # Rows that start on a line of L2 take the fewest requests.
        padded = _padded(
            length, array.dtype, LINE_BYTES if length >= 256 or copies else TMA_ALIGNMENT_BYTES
        )
        copy = self.copied(array.permuted(*order), (*outer, padded))
        return replace(copy.permuted(*order), shape=array.shape)

    def merged(self, array: Strided, *counts: int) -> Strided:
        """The array, or a copy of it, with each run of so many axes made one."""
        view = merged_view(array, counts) or merged_view(self.copied(array), counts)
        assert view is not None
        return view

    def around(self, steps: Sequence[Step], gpu: Gpu) -> Plan:
        """The plan of these launches, between the copies."""
        first = [each for copies in self.before for each in repack_all(copies, gpu)]
        return Plan((*first, *steps, *repack_all(self.after, gpu)), self.scratch_bytes)

    @property
    def pitches(self) -> list[int]:
        """The bytes from one of A's contiguous runs to the next, and of B's."""
        pairs = zip((self.a, self.b), self.layouts, strict=True)
        return [x.strides[3 if each.transposed else 2] * x.dtype.size_bytes for x, each in pairs]

    def steps(self, tile_k: int) -> int:
        return -(-self.b.shape[3] // tile_k) * self.taps


def suits_tma(array: Strided, minor: int) -> bool:
    """Whether TMA can follow the array, reading along `minor`."""
    steps = [stride for stride, n in zip(array.strides, array.shape, strict=True) if n > 1]
    reach = 2**40 // array.dtype.size_bytes
    return array.vector_bytes(minor) == TMA_ALIGNMENT_BYTES and all(
        0 < step < reach for step in steps
    )


def canonical_form(
    problem: Matmul | Conv2d,
    operands: Mapping[str, Strided],
    realign: str = "",
    as_stored: bool = False,
) -> CanonicalForm:
    """`realign` names a GEMM's operands that are copied even if TMA could follow them.

    With `as_stored`, a convolution reads filters that are contiguous across output channels with
    their taps in any order, and writes pixels that lie apart, as an input gradient has them.
    """
    form = CanonicalForm()
    if isinstance(problem, Matmul):
        factors = ("a", *joined.WEIGHTS)
        form.outputs = {name: array for name, array in operands.items() if name not in factors}
        for name, bias in joined.parts(operands, joined.BIASES).items():
            form.outputs[name] = bias.with_axis(0, problem.batch)
        a, b = operands["a"], operands["b"].permuted(0, 2, 1)
        # TMA must be able to follow a transposed gate and value apart.
        halves_apart = problem.activation != "swiglu" or problem.n % 16 == 0
        _set_matrices(form, a, b, (problem.trans_a, not problem.trans_b and halves_apart), realign)
        for weight in joined.parts(operands, joined.WEIGHTS[1:]).values():
            lines = weight.permuted(0, 2, 1)
            form.later_weights.append(as_factor(form, lines, False, "b" in realign)[0])
        form.layouts = form.layouts[0], replace(form.layouts[1], widths=joined.widths(operands))
        return form
    if problem.dtype == f32:
        raise Error("a float32 convolution does not run on tensor cores.")
    if _set_planes(form, problem, operands):
        return form
    if not (as_stored and _set_scattered_output(form, problem, operands)):
        set_conv_outputs(form, problem, operands)
    x, w = operands["x"], operands["w"]
    operand_bytes = problem.bytes_moved
    if is_narrow(problem):
        problem, x, w = _folded(form, problem, x, w)
    flipped = as_stored and problem.groups == 1 and w.strides[0] == 1 != w.strides[3]
    if suits_im2col(problem):
        _set_image(form, problem, x, w, flipped)
    else:
        filters = form.merged(w.cut(0, problem.groups), 1, 1, 3)
        _set_matrices(form, windows(form, problem, x), filters, (False, flipped))
    check_copies(form, operand_bytes)
    return form


def check_copies(form: CanonicalForm, operand_bytes: int) -> None:
    """Padding and windows can make a copy any size, however small the operands are."""
    arrays = (form.a, form.b, *(copy.dst for copies in form.before for copy in copies))
    if (longest := max(max(array.shape) for array in arrays)) > MAX_SIZE:
        raise Error(f"a copy for TMA would be {longest} long, and the limit is {MAX_SIZE}.")
    if (size := sum(form.scratch_bytes.values())) > max(
        _FREE_SCRATCH_BYTES, _MAX_GROWTH * operand_bytes
    ):
        raise Error(
            f"copies for TMA would take {size} bytes, over {_MAX_GROWTH} times the operands."
        )


def _set_matrices(
    form: CanonicalForm, a: Strided, b: Strided, transposed: tuple[bool, bool], realign: str = ""
) -> None:
    """Both are [batch, line, k]."""
    form.a, operand_a = as_factor(form, a, transposed[0], "a" in realign)
    form.b, operand_b = as_factor(form, b, transposed[1], "b" in realign)
    form.layouts = operand_a, operand_b


def as_factor(
    form: CanonicalForm, array: Strided, flipped: bool, copies: bool = False
) -> tuple[Strided, Operand]:
    """A [batch, line, k] array as a `TmaProducer` takes it. It is read along K unless `flipped`."""
    if array.strides[0] == 0:
        array = replace(array, shape=(1, *array.shape[1:]))
    flipped &= not array.dtype.is_fp8  # wgmma reads FP8 only along K
    if array.dtype == f32:
        array = _pieces(form, array, flipped)
    else:
        array = form.for_tma(array, 1 if flipped else 2, copies).with_axis(1, 1)
    return array, Operand(array.dtype, flipped, constant=array.constant)


def _pieces(form: CanonicalForm, array: Strided, flipped: bool) -> Strided:
    stored = array.permuted(0, 2, 1) if flipped else array
    *outer, length = stored.shape
    padded = _padded(length, bf16, LINE_BYTES if length >= 256 else TMA_ALIGNMENT_BYTES)
    pieces = form.scratch(f"{array.base} pieces", bf16, PIECES, *outer, padded)
    form.bf16x3.append((stored, pieces))
    order = (1, 0, 3, 2) if flipped else (1, 0, 2, 3)
    return replace(pieces, shape=(PIECES, *stored.shape)).permuted(*order)


def halve(form: CanonicalForm) -> None:
    """B's parts become its gate and its value."""
    batches, _, lines, depth = form.b.shape
    strides = (form.b.strides[0], form.b.strides[2] * lines // 2, *form.b.strides[2:])
    form.b = replace(form.b, shape=(batches, 2, lines // 2, depth), strides=strides)


def set_conv_outputs(form: CanonicalForm, problem: Conv2d, operands: Mapping[str, Strided]) -> None:
    d = operands["d"]
    if merged_view(d, (3, 1)) is None:
        d = form.scratch("d copy", d.dtype, *d.shape)
        form.after.append(Copy(d, operands["d"]))
    for name, array in (("d", d), ("c", operands.get("c"))):
        if array:
            form.outputs[name] = form.merged(array, 3, 1).cut(1, problem.groups).permuted(1, 0, 2)
    if "bias" in operands:
        form.outputs["bias"] = operands["bias"].cut(0, problem.groups)


def _set_scattered_output(
    form: CanonicalForm, problem: Conv2d, operands: Mapping[str, Strided]
) -> bool:
    d, length = operands["d"], TMA_ALIGNMENT_BYTES // problem.out.size_bytes
    in_vectors = suits_tma(d, 3) and problem.out_channels // problem.groups % length == 0
    if merged_view(d, (3, 1)) or "c" in operands or not in_vectors:
        return False
    image = d.cut(3, problem.groups)
    form.scatter = PixelScatter(Contiguous(image), Divisor.of(d.shape[1]), Divisor.of(d.shape[2]))
    shape = problem.groups, math.prod(d.shape[:3]), image.shape[4]
    form.outputs["d"] = replace(d, shape=shape, strides=(0, 0, 1))
    if "bias" in operands:
        form.outputs["bias"] = operands["bias"].cut(0, problem.groups)
    return True


def _set_planes(form: CanonicalForm, problem: Conv2d, operands: Mapping[str, Strided]) -> bool:
    """A 1x1 convolution on channels-first images is a batch of products, and needs no copies."""
    plain = problem.filter == problem.stride == (1, 1) and problem.out_size == problem.size
    if problem.channels_last or not plain or problem.groups > 1 or problem.dtype.is_fp8:
        return False
    images = {name: operands[name] for name in ("x", "d", "c") if name in operands}
    planes = {name: view for name, x in images.items() if (view := merged_view(x, (1, 2, 1)))}
    if len(planes) < len(images) or not suits_tma(planes["x"], 1):
        return False
    form.outputs = {name: view for name, view in planes.items() if name != "x"}
    if "bias" in operands:
        form.outputs["bias"] = operands["bias"].with_axis(0, problem.batch)
    filters = form.merged(operands["w"], 1, 3).with_axis(0, 1)
    _set_matrices(form, planes["x"], filters, (True, False))
    return True


def is_narrow(problem: Conv2d) -> bool:
    """Whether a pixel is too small to be a step of K."""
    single = problem.groups == problem.dilation[1] == 1
    return single and problem.filter[1] > 1 and problem.in_channels * problem.dtype.size_bytes < 32


def _folded(
    form: CanonicalForm, problem: Conv2d, x: Strided, w: Strided
) -> tuple[Conv2d, Strided, Strided]:
    folded, x, pixel = fold_image(form, problem, x)
    vector = TMA_ALIGNMENT_BYTES // problem.dtype.size_bytes
    w = form.copied(
        w, (*w.shape[:2], _rounded(problem.filter[1], vector // math.gcd(vector, pixel)), pixel)
    )
    return folded, x, replace(w, shape=(*w.shape[:2], 1, folded.in_channels))


def fold_image(form: CanonicalForm, problem: Conv2d, x: Strided) -> tuple[Conv2d, Strided, int]:
    """Takes each row of a window as one wide pixel. Those pixels overlap.

    Returns that problem, its image, and the padded channels of one pixel of the original.
    """
    vector = TMA_ALIGNMENT_BYTES // problem.dtype.size_bytes
    (height, width), across, taps = problem.size, problem.stride[1], problem.filter[1]
    pixel = _rounded(problem.in_channels, vector // math.gcd(vector, across))
    run, columns = vector // math.gcd(vector, pixel), problem.out_size[1]
    width = _rounded(max(width + problem.padding[1], (columns - 1) * across + taps), run)
    x = form.copied(x, (problem.batch, height, width, pixel), (0, 0, problem.padding[1], 0))
    wide = taps * pixel
    x = replace(x, shape=(*x.shape[:2], columns, wide), strides=(*x.strides[:2], across * pixel, 1))
    x = replace(x, overlapping=wide > across * pixel)
    folded = replace(
        problem,
        size=(height, columns),
        in_channels=wide,
        filter=(problem.filter[0], 1),
        stride=(problem.stride[0], 1),
        padding=(problem.padding[0], 0),
        extra_padding=(problem.extra_padding[0], 0),
    )
    return folded, x, pixel


def suits_im2col(problem: Conv2d) -> bool:
    if problem.filter == problem.stride == (1, 1) and problem.out_size == problem.size:
        return False  # it is a matrix already

    def fits(axis: int) -> bool:
        last = (problem.out_size[axis] - 1) * problem.stride[axis] - problem.padding[axis]
        corners = (problem.padding[axis], last - (problem.size[axis] - 1))
        reach = (problem.filter[axis] - 1) * problem.dilation[axis]
        near = max(map(abs, corners)) <= _MAX_CORNER and reach <= _MAX_TAP_OFFSET
        return near and problem.stride[axis] <= _MAX_STRIDE

    return fits(0) and fits(1)


def _set_image(form: CanonicalForm, problem: Conv2d, x: Strided, w: Strided, flipped: bool) -> None:
    if problem.groups > 1:
        # A step may not reach into the next group, whose infinities would spoil our sums.
        channels = _padded(w.shape[3], w.dtype, 32)
        if channels != w.shape[3]:
            groups = form.copied(x.cut(3, problem.groups), (*x.shape[:3], problem.groups, channels))
            x, w = form.merged(groups, 1, 1, 1, 2), form.copied(w, (*w.shape[:3], channels))
        depths = (size // w.dtype.size_bytes for size in (32, 64, 128, 256))
        form.depths = tuple(depth for depth in depths if channels % depth == 0)
    form.a = form.for_tma(x)
    order, stored = _taps_as_stored(w)
    if flipped and suits_tma(stored, 2):
        form.b = stored
    else:
        flipped, order = False, None
        form.b = form.for_tma(form.merged(w, 1, 2, 1)).cut(0, problem.groups).permuted(0, 2, 1, 3)
    form.layouts = Operand(x.dtype, image=True), Operand(w.dtype, flipped, constant=form.b.constant)
    pairs = problem.out_size, problem.stride, problem.padding, problem.dilation
    form.geometry, form.taps = (
        Im2colGeometry(problem.filter[1], *pairs, order),
        math.prod(problem.filter),
    )


def _taps_as_stored(w: Strided) -> tuple[Any, Strided]:
    """The taps' order in memory, and the filters as [1, part, line, k] with parts in that order."""
    steps = [step * (size > 1) for size, step in zip(w.shape[1:3], w.strides[1:3], strict=True)]
    unit = math.gcd(*steps) or 1
    reaches = [step // unit * (size - 1) for size, step in zip(w.shape[1:3], steps, strict=True)]
    first = -sum(reach for reach in reaches if reach < 0)
    shape = (1, 1 + sum(map(abs, reaches)), w.shape[0], w.shape[3])
    strides = (0, unit, w.strides[0], w.strides[3])
    stored = replace(w, shape=shape, strides=strides, offset=w.offset - first * unit)
    return (first, steps[0] // unit, steps[1] // unit), stored


def windows(form: CanonicalForm, problem: Conv2d, x: Strided) -> Strided:
    """The image as [group, output pixel, window], by a copy unless a window is one pixel."""
    channels = problem.in_channels // problem.groups
    if any((*problem.padding, *problem.extra_padding)):
        sizes = [
            problem.size[i] + 2 * problem.padding[i] + problem.extra_padding[i] for i in (0, 1)
        ]
        x = form.copied(x, (x.shape[0], *sizes, x.shape[3]), (0, *problem.padding, 0))
    image, *pixel, channel = x.strides
    steps = [
        n * s
        for pair in (problem.stride, problem.dilation)
        for n, s in zip(pair, pixel, strict=True)
    ]
    view = replace(
        x,
        shape=(problem.groups, problem.batch, *problem.out_size, *problem.filter, channels),
        strides=(channels * channel, image, *steps, channel),
    )
    return form.merged(view, 1, 3, 3)


def merged_view(array: Strided, counts: Sequence[int]) -> Strided | None:
    shape, strides = [], []
    axes = iter(zip(array.shape, array.strides, strict=True))
    for count in counts:
        run = [axis for axis in (next(axes) for _ in range(count)) if axis[0] != 1] or [(1, 1)]
        if any(outer[1] != n * stride for outer, (n, stride) in itertools.pairwise(run)):
            return None
        shape.append(math.prod(n for n, _ in run))
        strides.append(run[-1][1])
    return replace(array, shape=tuple(shape), strides=tuple(strides))


def _minor_last(rank: int, minor: int) -> list[int]:
    """An order of the axes that is its own inverse."""
    order = list(range(rank))
    order[minor], order[-1] = order[-1], order[minor]
    return order


def _padded(length: int, dtype: DType, multiple_bytes: int) -> int:
    return _rounded(length, multiple_bytes // dtype.size_bytes)


def _rounded(count: int, multiple: int) -> int:
    return count + -count % multiple
