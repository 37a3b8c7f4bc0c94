"""The Hopper pipeline: producer warps fill a ring with TMA while the others compute from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warploom import ir, isa, lang
from warploom.ir import walk
from warploom.isa.encoding import box
from warploom.isa.ring import Cursor
from warploom.schedule import tree
from warploom.schedule.pipelining import copies, nests, wgmma_groups
from warploom.schedule.pipelining.compute import Compute, emit, opened
from warploom.schedule.pipelining.fills import Fill, as_tiled_load
from warploom.schedule.pipelining.im2col import as_im2col_load
from warploom.schedule.pipelining.nests import ZERO, refuse
from warploom.schedule.pipelining.parts import Parts
from warploom.schedule.pipelining.slots import StageBuffers, fp8_depth
from warploom.schedule.pipelining.tiles import Mark, Multicast, TileIteration, TileWalk
from warploom.tile.pipeline import DeferredRelease, initialize_barriers, producer_tail

_REGISTER_FILE = 65536
_PRODUCER_BARRIER = 1
# Registers of the producer and of the consumers, by the number of consumer warps.
_BUDGETS = {8: (40, 232), 12: (32, 160), 16: (24, 112)}
_GATHERING_BUDGETS = {8: (72, 216), 12: (56, 152), 16: (64, 104)}


@dataclass(frozen=True, slots=True)
class _Load:
    """A TMA call in the tile's own coordinates, or the nest that threads must run instead."""

    slots: StageBuffers
    how: ir.Call | Fill
    multicast: Multicast | None


def find_tma(parts: Parts, tile: ir.Buffer) -> ir.Call | Fill:
    """The TMA call that loads `tile`, or its nest if there is none."""
    stmt = parts.loads[tile]
    if isinstance(stmt, ir.Call):
        if not nests.is_call(stmt, "tma_load", "tma_load_im2col"):
            refuse(f"a producer cannot load `{tile.name}` with `{stmt.callee.name}`.", stmt.source)
        return stmt
    fill = Fill.of(stmt, tile)
    if fp8_depth(tile, parts.body) not in (None, fill.along_memory()):
        return fill
    call = as_tiled_load(fill, parts.facts)
    return call or as_im2col_load(fill, parts.proc, parts.tile_loops, parts.facts) or fill


def build(
    parts: Parts,
    found: Mapping[ir.Buffer, ir.Call | Fill],
    depth: int,
    roles: Mapping[str, int | None],
    stores: Sequence[ir.Buffer],
    marks: Sequence[Mark],
) -> list[str]:
    """Traces the kernel, and returns notes on what fell short of the fastest path.

    `found` has what `find_tma` gave for each tile.
    """
    compute, tiles = Compute(parts), TileWalk(parts.tile_loops, marks, parts.facts)
    loads = [_load(parts, tile, how, depth, marks) for tile, how in found.items()]
    gathered = [load.slots.tile.name for load in loads if isinstance(load.how, Fill)]
    warps = compute.team.threads // 32
    (producer, consumer), registers = roles, _registers(roles, warps, bool(gathered))
    helpers = 4 if gathered or any(registers) else 1
    tiles.launch((warps + helpers) * 32, dependent=True)
    compute.allocate(stores, tma=True)
    ring = isa.Ring(depth, releases=warps * tiles.senders)

    initialize_barriers(tiles.cluster, ring)

    with lang.role(consumer, range(warps), registers[1]):
        cursor = ring.cursor()
        compute.begin()
        isa.wait_for_previous_kernel()
        for tile in tiles.tiles():
            compute.tile(tile, lambda loop: _consume(loop, loads, cursor, tiles))
        compute.finish()
    with lang.role(producer, range(warps, warps + helpers), registers[0]):
        if gathered:
            _produce(parts, loads, ring, tiles, (ir.op("thread_index") - warps * 32) % 128)
        else:
            with lang.when(isa.warp_index() == warps), lang.when(isa.elect()):
                _produce(parts, loads, ring, tiles, None)
    return compute.notes + [
        f"threads load `{name}`, several times slower than TMA would: it is not a box of an array "
        "or a tap of an NHWC image, with contiguous rows that start on multiples of 16 bytes."
        for name in gathered
    ]


def _load(
    parts: Parts, tile: ir.Buffer, how: ir.Call | Fill, depth: int, marks: Sequence[Mark]
) -> _Load:
    share = next((m for m in marks if isinstance(m, Multicast) and m.buffer == tile.name), None)
    if isinstance(how, Fill):
        if share is not None:
            refuse(f"only TMA can multicast, and it cannot load `{tile.name}`.", how.nest.source)
        return _Load(StageBuffers.allocate(tile, depth, how.along_memory(), parts.body), how, None)
    innermost = nests.operands(how)["dst"].dims[_inner_axis(how)]
    return _Load(StageBuffers.allocate(tile, depth, innermost, parts.body), how, share)


def _inner_axis(call: ir.Call) -> int:
    """The axis of a TMA call's tile that is contiguous in global memory."""
    source = nests.operands(call).get("src")
    inner = source and source.buffer.contiguous_dim
    return source.dims.index(inner) if source and inner in source.dims else -1


def _registers(
    roles: Mapping[str, int | None], warps: int, gathers: bool
) -> tuple[int | None, int | None]:
    if warps + 4 > 32:
        refuse(f"{warps} computing warps leave no room in a block for a producer.")
    producer, consumer = roles.values()
    if producer is None or consumer is None:
        return (_GATHERING_BUDGETS if gathers else _BUDGETS).get(warps, (None, None))
    if not all(type(n) is int and n in range(24, 257, 8) for n in (producer, consumer)):
        refuse(f"a role has 24 to 256 registers, in steps of 8, not {dict(roles)}.")
    initial = min(_REGISTER_FILE // ((warps + 4) * 32) // 8 * 8, 248)
    if warps % 4 or 4 * producer + warps * consumer > (warps + 4) * initial:
        refuse(
            f"{warps + 4} warps start with {initial} registers a thread, which whole warpgroups "
            f"can only trade: {producer} for 4 warps and {consumer} for {warps} are too many."
        )
    return producer, consumer


def _produce(
    parts: Parts, loads: Sequence[_Load], ring: isa.Ring, tiles: TileWalk, thread: ir.Expr | None
) -> None:
    """With `thread`, a whole warpgroup runs this, and gathers the tiles that TMA cannot load."""
    cursor = ring.cursor()

    def iterations(
        path: Sequence[ir.For], tile: TileIteration, values: dict[ir.Var, ir.Expr]
    ) -> None:
        if path:
            for index in lang.loops(**{path[0].var.name: path[0].extent}):
                iterations(path[1:], tile, values | {path[0].var: index.expr})
            return
        # This late, the first tile's place is worked out while the kernel before is ending.
        starts = (ir.op("eq", values[loop.var], 0) for loop in parts.path)
        with lang.when(tree.conjunction([tile.is_first, *starts])):
            isa.wait_for_previous_kernel()
        stage = lang.let(cursor.stage, "slot").expr
        if thread is None:
            _start_tma(loads, cursor, stage, tiles, values)
        else:
            cursor.wait_until_empty()
            for load in loads:
                if isinstance(load.how, Fill):
                    fill = walk.replace(
                        load.how, value=ir.op("select", tile.exists, load.how.value, 0)
                    )
                    copies.gather(fill, load.slots, stage, values, thread, 128)
            isa.fence_proxy_async()
            isa.barrier_sync(_PRODUCER_BARRIER, 128)
            with lang.when(ir.op("eq", thread, 0)):
                _start_tma(loads, cursor, stage, tiles, values)
        cursor.advance()

    for tile in tiles.tiles():
        iterations(parts.path, tile, dict(tile.indices))
    isa.let_next_kernel_start()
    if tiles.cluster > 1:
        producer_tail(cursor)


def _start_tma(
    loads: Sequence[_Load],
    cursor: Cursor,
    stage: ir.Expr,
    tiles: TileWalk,
    values: Mapping[ir.Var, ir.Expr],
) -> None:
    calls = [(load, load.how) for load in loads if isinstance(load.how, ir.Call)]
    boxes = [nests.operands(call)["dst"] for _, call in calls]
    cursor.acquire(sum(math.prod(b.extents) * b.dtype.size_bytes for b in boxes) or None)
    full = cursor.ring.full[lang.Value(stage)].view
    for load, call in calls:
        changes: dict[str, Any] = {"dst": nests.operands(call)["dst"]}
        if load.multicast is not None:
            changes = _own_part(call, load.multicast, tiles)
        changes |= {"dst": load.slots.view(stage, changes["dst"]), "barrier": full}
        emit(walk.substitute((nests.reselected(call, **changes),), values))


def _own_part(call: ir.Call, share: Multicast, tiles: TileWalk) -> dict[str, Any]:
    """The operands with which this block loads its part of a tile, for all who share it."""
    named = nests.operands(call)
    dst, inner = named["dst"], _inner_axis(call) % len(named["dst"].dims)
    # A part is whole strips of 128 bytes, or else whole groups of the swizzle's 8 rows.
    strip = 128 // dst.dtype.size_bytes
    for axis in sorted(range(len(dst.dims)), key=lambda axis: axis != inner):
        if dst.extents[axis] % (share.blocks * (strip if axis == inner else 8)) == 0:
            break
    else:
        refuse(
            f"`{share.buffer}`, {dst.extents}, does not cut into {share.blocks} parts "
            "of whole groups of 8 rows.",
            call.source,
        )
    extents = [n // share.blocks if each == axis else n for each, n in enumerate(dst.extents)]
    offset = tiles.place(share.across) * extents[axis]
    starts = [offset if each == axis else ZERO for each in range(len(extents))]
    changes = {"dst": box(dst, starts, extents), "multicast": tiles.mask(share.across)}
    if "src" in named:
        return changes | {"src": box(named["src"], starts, extents)}
    return changes | {"pixel": named["pixel"] + starts[0], "channel": named["channel"] + starts[1]}


def _consume(loop: ir.For, loads: Sequence[_Load], cursor: Cursor, tiles: TileWalk) -> None:
    """Leaves one group of wgmmas in flight where it can, so the tensor cores never drain."""
    overlaps = cursor.ring.stages > 1 and wgmma_groups.is_wgmma_only(loop.body)

    def release(stage: Any, condition: Any = True) -> None:
        lane = isa.lane_index()
        with lang.when(lang.Value(tiles.sends_here(lane.expr)) & condition):
            cursor.ring.release(stage, lane if tiles.cluster > 1 else None)

    deferred = DeferredRelease(release) if overlaps else None
    with opened(loop):
        cursor.wait()
        stage, body = lang.let(cursor.stage, "slot"), loop.body
        for load in loads:
            body = load.slots.redirected(body, stage.expr)
        if deferred:
            emit(wgmma_groups.in_group(body, pending=1))
            deferred.exchange(stage, lang.Value(loop.var) > 0)
        else:
            emit(wgmma_groups.completed(body))
            isa.sync_warp()
            release(stage)
        cursor.advance()
    if deferred:
        deferred.finish(lang.Value(loop.extent) > 0)
