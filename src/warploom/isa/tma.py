"""The tensor memory accelerator: boxes between global and shared memory.

The compiler derives each tensor map from the two views, and cuts a tile that is too large for
one box into several.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from warploom import ir, lang
from warploom.errors import Error, TargetError
from warploom.ir.dtypes import bf16, f16, f32, i32, u16, u32, u64
from warploom.ir.instr import AssemblyOperand
from warploom.isa import encoding
from warploom.isa.barriers import HOPPER, barrier_port
from warploom.isa.declare import (
    Instruction,
    Selection,
    control,
    copy_semantics,
    every_index,
    require_views,
    semantics,
)

MAX_BOX = 256
MAX_IM2COL_PIXELS = 1024
_SHARED_ALIGNMENT_BYTES = 128
_LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global{}.mbarrier::complete_tx::bytes"
_OPTIONS = {
    "multicast": (ir.Port("multicast", u16, keyword=True), ".multicast::cluster"),
    "policy": (ir.Port("policy", u64, keyword=True), ".L2::cache_hint"),
}
_ADDABLE = (f32, f16, bf16, i32, u32, u64)
_STEPS = ("stride_y", "stride_x", "padding_y", "padding_x")
_GEOMETRY = ("pixel", "channel", "dy", "dx", "height", "width", *_STEPS)


@Instruction
def tma_load(
    dst: Any, src: Any, barrier: Any, multicast: Any = None, policy: Any = None
) -> Selection:
    """Starts to copy a box of global memory to shared; its bytes complete on `barrier`.

    Elements past the array's edge arrive as zeros, and count. `multicast` is a mask of the
    cluster's blocks, each of which gets the box and the bytes at its own `dst` and `barrier`.
    """
    require_views("tma_load", dst=dst, src=src)
    given = _given(multicast=multicast, policy=policy)
    return _load(dst.dtype, dst.extents, tuple(given)), (dst, src, barrier, *given.values())


@functools.cache
def _load(dtype: ir.DType, shape: tuple[int, ...], options: tuple[str, ...]) -> ir.Instr:
    ports = (
        _tile_port("dst", dtype, shape, writes=True),
        ir.Port("src", dtype, ("global",), shape, clips=True, alignment_bytes=16),
        barrier_port(),
        *(_OPTIONS[name][0] for name in options),
    )

    def encode(site: ir.Site) -> Iterator[ir.Assembly]:
        suffix, tail = _option_text(options)
        for rank, place, operands in _boxes(site.views["dst"], site.views["src"], site.facts):
            operands |= {"barrier": encoding.address(site.views["barrier"]), **site.scalars}
            text = f"{_LOAD.format(rank, '')}{suffix}\n[$tile], {place}, [$barrier]{tail};"
            yield ir.Assembly(text, operands)

    return _asynchronous("tma_load", ports, encode, copy_semantics(ports), "mbarrier")


@Instruction
def tma_store(dst: Any, src: Any, policy: Any = None, add: bool = False) -> Selection:
    """Starts to copy a shared tile to global memory, in this thread's next bulk group.

    Elements past the array's edge are dropped, in whole 16 bytes: so the array's contiguous
    dimension must be a multiple of 16 bytes long. With `add`, each element is added to the
    array's, as by a relaxed `wl.atomic_add`.
    """
    require_views("tma_store", dst=dst, src=src)
    given = _given(policy=policy)
    if add and src.dtype not in _ADDABLE:
        raise Error(f"TMA adds {', '.join(map(str, _ADDABLE))}, and this tile is {src.dtype}.")
    return _store(src.dtype, src.extents, tuple(given), bool(add)), (dst, src, *given.values())


@functools.cache
def _store(
    dtype: ir.DType, shape: tuple[int, ...], options: tuple[str, ...], add: bool
) -> ir.Instr:
    ports = (
        ir.Port("dst", dtype, ("global",), shape, add, True, clips=True, alignment_bytes=16),
        _tile_port("src", dtype, shape, writes=False),
        *(_OPTIONS[name][0] for name in options),
    )

    def encode(site: ir.Site) -> Iterator[ir.Assembly]:
        suffix, tail = _option_text(options)
        for rank, place, operands in _boxes(site.views["src"], site.views["dst"], site.facts):
            box = f"async.bulk.tensor.{rank}d.global.shared::cta"
            opcode = f"cp{'.reduce' * add}.{box}{'.add' * add}.bulk_group{suffix}"
            yield ir.Assembly(f"{opcode}\n{place}, [$tile]{tail};", {**operands, **site.scalars})

    if not add:
        return _asynchronous("tma_store", ports, encode, copy_semantics(ports), "bulk_group")
    adding = _asynchronous("tma_store", ports, encode, semantics(_add, ports), "bulk_group")
    return dataclasses.replace(adding, options={"add": True}, scope="device")


def _add(dst: lang.Array, src: lang.Array) -> None:
    for index in every_index(dst):
        dst[index] += src[index]


@Instruction
def tma_prefetch(like: Any, src: Any) -> Selection:
    """Starts to fetch into L2 what `tma_load(like, src, ...)` would read. `like` is not touched.

    L2 is coherent, so a prefetch is safe even before `wait_for_previous_kernel`.
    """
    require_views("tma_prefetch", like=like, src=src)
    return _prefetch(like.dtype, like.extents), (like, src)


@functools.cache
def _prefetch(dtype: ir.DType, shape: tuple[int, ...]) -> ir.Instr:
    ports = (
        ir.Port("like", dtype, ("shared",), shape, reads=False),
        ir.Port("src", dtype, ("global",), shape, reads=False, clips=True, alignment_bytes=16),
    )

    def encode(site: ir.Site) -> list[ir.Assembly]:
        return [
            ir.Assembly(f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global {place};", operands)
            for rank, place, operands in _boxes(site.views["like"], site.views["src"], site.facts)
        ]

    return ir.Instr("isa.tma_prefetch", ports, encode, effect="prefetch", needs=HOPPER)


@Instruction
def tma_load_im2col(
    dst: Any, image: Any, barrier: Any, multicast: Any = None, policy: Any = None, **geometry: Any
) -> Selection:
    """Like `tma_load`, for one filter tap of a convolution over a whole NHWC `image`.

    Row `i` of `dst` is output pixel `pixel + i`, counted through images of `height` x `width`
    outputs, and its columns are the channels from `channel`. Output (y, x) reads the input at
    `(y * stride_y - padding_y + dy, x * stride_x - padding_x + dx)`, or zero outside the image.
    All ten are passed by name, and all but the first four are known at the launch.
    """
    require_views("tma_load_im2col", dst=dst, image=image)
    if set(geometry) != set(_GEOMETRY):
        raise Error(f"tma_load_im2col takes each of {', '.join(_GEOMETRY)} by name.")
    if len(dst.shape) != 2 or image != ir.View.whole(image.buffer) or len(image.shape) != 4:
        raise Error("tma_load_im2col fills a tile of pixels by channels from a whole NHWC array.")
    given = _given(multicast=multicast, policy=policy)
    numbers = [geometry[name] for name in _GEOMETRY]
    return _im2col(dst.dtype, dst.extents, tuple(given)), (
        dst,
        image,
        barrier,
        *numbers,
        *given.values(),
    )


@functools.cache
def _im2col(dtype: ir.DType, shape: tuple[int, ...], options: tuple[str, ...]) -> ir.Instr:
    ports = (
        _tile_port("dst", dtype, shape, writes=True),
        ir.Port("image", dtype, ("global",), None, clips=True, alignment_bytes=16),
        barrier_port(),
        *(ir.Port(name, i32, keyword=True) for name in _GEOMETRY),
        *(_OPTIONS[name][0] for name in options),
    )

    def encode(site: ir.Site) -> Iterator[ir.Assembly]:
        tile, image, at = site.views["dst"], site.views["image"].buffer, site.scalars
        pixels, channels = _box_extents(tile, [1, 0], site.facts, MAX_IM2COL_PIXELS)
        if _contiguous_dim(image) != 3 or pixels != shape[0]:
            raise Error("im2col needs contiguous channels, and a tile stored pixel by pixel.")
        lower = (0 - at["padding_x"], 0 - at["padding_y"])
        # The walk ends at the last window's corner, which is given from the image's last pixel.
        upper = (
            lower[0] + (at["width"] - 1) * at["stride_x"] - (image.shape[2] - 1),
            lower[1] + (at["height"] - 1) * at["stride_y"] - (image.shape[1] - 1),
        )
        walk = ir.Im2col(lower, upper, (at["stride_x"], at["stride_y"]))
        swizzle = encoding.layout_of(tile.buffer).swizzle_bytes
        suffix, tail = _option_text(options)
        for start in range(0, shape[1], channels):
            operands: dict[str, AssemblyOperand] = {
                **{name: at[name] for name in options},
                "tile": encoding.tile_address(encoding.box(tile, (0, start), (pixels, channels))),
                "map": ir.TensorMap(image, (3, 2, 1, 0), (channels, pixels), swizzle, walk),
                "barrier": encoding.address(site.views["barrier"]),
                "c": at["channel"] + start,
                "x": at["pixel"] % at["width"] * at["stride_x"] + lower[0],
                "y": at["pixel"] // at["width"] % at["height"] * at["stride_y"] + lower[1],
                "n": at["pixel"] // at["width"] // at["height"],
                "dx": ir.cast(at["dx"], u16),
                "dy": ir.cast(at["dy"], u16),
            }
            text = "[$tile], [$map, {$c, $x, $y, $n}], [$barrier], {$dx, $dy}"
            yield ir.Assembly(f"{_LOAD.format(4, '.im2col')}{suffix}\n{text}{tail};", operands)

    return _asynchronous("tma_load_im2col", ports, encode, semantics(_gather, ports), "mbarrier")


def _gather(  # one parameter for each port of tma_load_im2col
    dst: Any, image: Any, pixel: Any, channel: Any, dy: Any, dx: Any, height: Any, width: Any,
    stride_y: Any, stride_x: Any, padding_y: Any, padding_x: Any,
) -> None:  # fmt: skip
    for i, j in lang.loops(i=dst.shape[0], j=dst.shape[1]):
        n, c = (pixel + i) // width // height, channel + j
        y = (pixel + i) // width % height * stride_y - padding_y + dy
        x = (pixel + i) % width * stride_x - padding_x + dx
        inside = (n < image.shape[0]) & (c < image.shape[3])
        inside &= (y >= 0) & (y < image.shape[1]) & (x >= 0) & (x < image.shape[2])
        dst[i, j] = lang.select(inside, image[n, y, x, c], 0)


@Instruction
def bulk_commit() -> Selection:
    """Closes this thread's bulk group, of the stores that it has started since the last."""
    return _BULK_COMMIT, ()


_BULK_COMMIT = control("bulk_commit", "cp.async.bulk.commit_group;", needs=HOPPER)


@Instruction
def bulk_wait(pending: int = 0, read: bool = False) -> Selection:
    """Waits until at most `pending` of this thread's bulk groups are unfinished.

    With `read`, only until they have read their sources, which may then be reused.
    """
    if not isinstance(pending, int) or pending < 0:
        raise Error(f"bulk_wait takes a fixed count of groups, not {pending!r}.")
    return _bulk_wait(pending, bool(read)), ()


@functools.cache
def _bulk_wait(pending: int, read: bool) -> ir.Instr:
    template = f"cp.async.bulk.wait_group{'.read' * read} {pending};"
    return control("bulk_wait", template, options={"pending": pending, "read": read}, needs=HOPPER)


@Instruction
def prefetch_tensor_maps() -> Selection:
    """Fetches the descriptors of all the kernel's TMA calls, to shorten the first of each."""
    return _PREFETCH_MAPS, ()


# Lowering repeats the template for each map, once it has seen them all.
_PREFETCH_MAPS = control("prefetch_tensor_maps", "prefetch.tensormap [$map];", needs=HOPPER)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _option_text(options: tuple[str, ...]) -> tuple[str, str]:
    return "".join(_OPTIONS[name][1] for name in options), "".join(f", ${n}" for n in options)


def _tile_port(name: str, dtype: ir.DType, shape: tuple[int, ...], writes: bool) -> ir.Port:
    alignment = _SHARED_ALIGNMENT_BYTES
    return ir.Port(name, dtype, ("shared",), shape, not writes, writes, alignment_bytes=alignment)


def _asynchronous(name: str, ports: Any, encode: Any, loops: Any, completion: Any) -> ir.Instr:
    return ir.Instr(
        f"isa.{name}", ports, lambda site: list(encode(site)), loops,
        completion=completion, proxy="async", needs=HOPPER,
    )  # fmt: skip


def _contiguous_dim(buffer: ir.Buffer) -> int:
    if (dim := buffer.contiguous_dim) is None:
        raise TargetError(f"TMA needs a dimension of `{buffer.name}` whose stride is fixed at 1.")
    return dim


def _boxes(
    tile: ir.View, region: ir.View, facts: ir.Facts
) -> Iterator[tuple[int, str, dict[str, AssemblyOperand]]]:
    """For each box: the map's rank, the PTX of its place in global memory, and their operands."""
    array, inner = region.buffer, _contiguous_dim(region.buffer)
    if len(array.shape) > 5:
        raise TargetError(f"a tensor map has at most 5 dimensions; `{array.name}` has more.")
    if inner not in region.dims:
        raise Error(f"a TMA box must extend along the contiguous dimension of `{array.name}`.")
    encoding.require_aligned(region, facts, 16)
    places = encoding.offsets(tile, facts)

    def step(axis: int) -> float:
        if region.dims[axis] == inner:
            return 0
        return _line(places, axis)[1] if places.shape[axis] > 1 else np.inf

    order = sorted(range(places.ndim), key=step)
    extents = _box_extents(tile, order, facts, MAX_BOX)
    others = [dim for dim in reversed(range(len(array.shape))) if dim not in region.dims]
    dims = (*(region.dims[axis] for axis in order), *others)
    sizes = (*(extents[axis] for axis in order), *[1] * len(others))
    tensor_map = ir.TensorMap(array, dims, sizes, encoding.layout_of(tile.buffer).swizzle_bytes)
    place = "[$map, {" + ", ".join(f"$at{n}" for n in range(len(dims))) + "}]"
    for start in itertools.product(*map(range, [0] * places.ndim, places.shape, extents)):
        origin = region.indices(start)
        operands: dict[str, AssemblyOperand] = {
            "tile": encoding.tile_address(encoding.box(tile, start, extents)),
            "map": tensor_map,
            **{f"at{n}": ir.cast(origin[dim], i32) for n, dim in enumerate(dims)},
        }
        yield len(dims), place, operands


def _line(places: np.ndarray, axis: int) -> np.ndarray:
    return places[tuple(slice(None) if other == axis else 0 for other in range(places.ndim))]


def _box_extents(tile: ir.View, order: list[int], facts: ir.Facts, limit: int) -> list[int]:
    """The largest box that TMA, writing the axes densely in `order`, lays out as the tile is."""
    places, size = encoding.offsets(tile, facts), tile.dtype.size_bytes
    layout = encoding.layout_of(tile.buffer)
    extents, volume = [1] * places.ndim, 1
    for axis in order:
        line = _line(places, axis)
        most = limit if volume > 1 else min(MAX_BOX, layout.swizzle_bytes // size or MAX_BOX)
        for extent in range(min(len(line), most), 0, -1):
            if len(line) % extent == 0:
                runs = line.reshape(-1, extent)
                dense = (runs - runs[:, :1] == np.arange(extent) * volume).all()
                if dense and (axis != order[-1] or not (runs[:, 0] * size % 128).any()):
                    extents[axis] = extent
                    break
        volume *= extents[axis]
    row_bytes = extents[order[0]] * size
    if row_bytes % 16 or layout.swizzle_bytes not in (0, row_bytes):
        raise TargetError(
            f"TMA cannot lay out {ir.print_view(tile)}, whose buffer has {layout}. A box's rows "
            f"run along the array's contiguous dimension, and must be a multiple of 16 bytes, or "
            f"as wide as the swizzle; here they are {row_bytes} bytes."
        )
    encoding.require_aligned(tile, facts, _SHARED_ALIGNMENT_BYTES)
    if (
        places[tuple(slice(None, None, n) for n in extents)] * size % _SHARED_ALIGNMENT_BYTES
    ).any():
        raise TargetError(
            f"{ir.print_view(tile)} takes several TMA boxes of {tuple(extents)}, and each must "
            f"start on a multiple of {_SHARED_ALIGNMENT_BYTES} bytes."
        )
    return extents
