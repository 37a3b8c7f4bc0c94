"""The Ampere pipeline: every thread starts `cp.async` copies for later iterations, and computes."""

from collections.abc import Sequence

from warploom import ir, isa, lang
from warploom.schedule.pipelining import copies, wgmma_groups
from warploom.schedule.pipelining.compute import Compute, emit, opened
from warploom.schedule.pipelining.fills import Fill
from warploom.schedule.pipelining.nests import ZERO, refuse
from warploom.schedule.pipelining.parts import Parts
from warploom.schedule.pipelining.slots import StageBuffers
from warploom.schedule.pipelining.tiles import Mark, TileWalk


def build(
    parts: Parts, depth: int, stores: Sequence[ir.Buffer], marks: Sequence[Mark]
) -> list[str]:
    """Traces the kernel, and returns notes on what fell short of the fastest path."""
    compute, tiles = Compute(parts), TileWalk(parts.tile_loops, marks, parts.facts)
    if tiles.cluster > 1:
        refuse('a multicast needs TMA, and so a producer: pass roles=("producer", "consumer").')
    threads, facts = compute.team.threads, parts.facts
    fills = [Fill.of(stmt, tile) for tile, stmt in parts.loads.items()]
    rings = [(f, StageBuffers.allocate(f.tile, depth, f.along_memory(), parts.body)) for f in fills]
    gathered = [f.tile.name for f, slots in rings if not copies.vector_elements(f, slots, facts)]
    tiles.launch(threads, dependent=False)
    ends = tiles.order is None and len(parts.path) == 1  # the ring is used once
    compute.allocate(stores, tma=False, spare=rings[0][1].buffer if ends else None)

    def pipelined(loop: ir.For) -> None:
        def start(iteration: ir.Expr, stage: ir.Expr) -> None:
            values = {loop.var: iteration}
            with lang.when(ir.op("lt", iteration, loop.extent)):
                for fill, slots in rings:
                    if fill.tile.name in gathered:
                        copies.gather(fill, slots, stage, values, ir.op("thread_index"), threads)
                    else:
                        copies.copy_async(fill, slots, stage, values, threads, facts)
            isa.cp_async_commit()  # an empty group too, so that the count of groups stays right

        if depth > 1:
            for early in lang.loops("unroll", early=depth - 1):
                start(early.expr, early.expr)
        with opened(loop):
            if depth == 1:
                isa.sync_threads()
                start(loop.var, ZERO)
            isa.cp_async_wait(max(0, depth - 2))
            if compute.team.kind == "warpgroup":
                isa.fence_proxy_async()
            # Past this barrier the tile is whole, and all have left the slot that is refilled.
            isa.sync_threads()
            if depth > 1:
                ahead = loop.var + (depth - 1)
                start(ahead, lang.let(ahead % depth, "free_slot").expr)
            stage, body = lang.let(loop.var % depth, "slot"), loop.body
            for _, slots in rings:
                body = slots.redirected(body, stage.expr)
            emit(wgmma_groups.completed(body))
        if stores or not ends:
            isa.sync_threads()

    compute.begin()
    for tile in tiles.tiles():
        compute.tile(tile, pipelined)
    compute.finish()
    return compute.notes + [
        f"threads load `{name}` an element at a time, and wait for it: cp.async needs a plain copy "
        "of contiguous rows that start on multiples of 4 bytes."
        for name in gathered
    ]
