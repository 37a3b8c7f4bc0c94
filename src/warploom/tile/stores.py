"""A consumer's outputs on their way to global memory, a chunk at a time."""

import math
from collections.abc import Callable
from typing import Any

from warploom import isa, lang
from warploom.lang import Array
from warploom.tile.cluster import Consumer
from warploom.tile.epilogue import EpilogueOperands
from warploom.tile.fusion import ElementOf, FusedEpilogue
from warploom.tile.mainloop import fragment
from warploom.tile.pairs import store_pairs
from warploom.tile.scheduler import WorkTile
from warploom.tile.spec import ROWS, Chunk, GemmSpec


class Stores:
    """The operands' `d`, `z` and `c` are [batch, m, n]. Here they are [batch, left, right]."""

    def __init__(self, spec: GemmSpec, operands: EpilogueOperands) -> None:
        self.spec, self.epilogue = spec, FusedEpilogue(spec, operands)
        order = (0, 2, 1) if spec.tiling.swap else (0, 1, 2)
        self.d, self.z, self.c = (
            array and array.permute(*order) for array in (operands.d, operands.z, operands.c)
        )
        if spec.slots:
            self._allocate_staging()
        if spec.stages_c:
            self.c_loaded = lang.alloc(isa.mbarrier, *self.staging.shape[:2], space="shared")

    def init(self) -> None:
        if self.spec.stages_c:
            owners, slots = self.c_loaded.shape
            for owner, slot in lang.loops("unroll", owner=owners, slot=slots):
                isa.mbarrier_init(self.c_loaded[owner, slot], 1)

    def begin(self, consumer: Consumer, tile: WorkTile) -> None:
        """Before a tile's main loop."""
        self.consumer, self.tile = consumer, tile
        top, left = tile.origin
        self.origin = (top + consumer.member * self.spec.consumer_rows, left)
        self.epilogue.fetch(consumer, tile.batch, self.origin)

    def c_of(self, number: int) -> Array:
        """The array from which TMA brings a chunk's C."""
        return self.c

    def fetch_c(self) -> None:
        """Fills the slots with C, and brings the rest of it to L2."""
        with lang.when(self.consumer.is_leader):
            isa.bulk_wait(0, read=True)
            for number, chunk in enumerate(self.spec.chunks):
                if number < self.spec.slots:
                    self._load_c(number)
                else:
                    isa.tma_prefetch(
                        self._slot(number, chunk), self._region(self.c_of(number), chunk)
                    )

    def store(self, accumulator: Array, owns: Callable[[int], Any] | None = None) -> None:
        """Stores the chunks that `owns` picks by their number, or all."""
        spec, consumer = self.spec, self.consumer
        # A block that splits K has only one tile, and `fetch_c` has waited for the slots already.
        slots_in_use = spec.slots > 0 and not spec.stages_c and not owns
        if slots_in_use and spec.route == "tma":
            with lang.when(consumer.is_leader):
                isa.bulk_wait(0, read=True)
        if self.epilogue.vectors and spec.route == "direct":
            consumer.sync()
        self.epilogue.share(consumer)
        if self.epilogue.vectors or slots_in_use:
            consumer.sync()
        for number, chunk in enumerate(spec.chunks):
            if owns is None:
                self.store_chunk(accumulator, chunk, number)
                continue
            with lang.when(owns(number)):
                self.store_chunk(accumulator, chunk, number // spec.tiling.cluster_k)

    def drain(self, consumer: Consumer) -> None:
        """After the last tile. Shared memory must outlive the stores that read it."""
        if self.spec.route == "tma":
            with lang.when(consumer.is_leader):
                isa.bulk_wait(0, read=True)

    def store_chunk(self, accumulator: Array, chunk: Chunk, turn: int) -> None:
        """`turn` counts the chunks that this consumer has stored of the tile."""
        c: ElementOf | None = None
        if self.c:
            c = self._staged_c(chunk, turn) if self.spec.stages_c else self._global_c(chunk)
        outputs = self.epilogue.apply(self.consumer, accumulator, chunk, c)
        if self.spec.output.epilogue.keeps:
            self._send(outputs, self.z, chunk, 2 * turn)
            self.epilogue.activate(outputs)
            turn = 2 * turn + 1
        self._send(outputs, self.d, chunk, turn)

    def corner(self, chunk: Chunk) -> tuple[Any, Any]:
        """The chunk's first output."""
        return self.origin[0] + chunk.row, self.origin[1] + chunk.column

    def copy_out(self, slot: Array, array: Array, chunk: Chunk) -> None:
        """The "staged" route. Neighbouring threads store neighbouring elements."""
        transposed, thread = self.spec.stores_transposed, self.consumer.thread
        run = ROWS if transposed else chunk.width
        laps = ROWS * chunk.width // 128
        at_once = math.gcd(laps, 8)

        def place(turn: Any, lap: Any) -> tuple[Any, Any]:
            line = (turn * at_once + lap) * (128 // run) + thread // run
            return (thread % run, line) if transposed else (line, thread % run)

        for turn in lang.loops(turn=laps // at_once):
            held = lang.alloc(slot.dtype, at_once)
            for lap in lang.loops("unroll", lap=at_once):
                held[lap] = slot[place(turn, lap)]
            for lap in lang.loops("unroll", lap=at_once):
                self.put(array, chunk, *place(turn, lap), held[lap])
            isa.sync_warp()  # stops the compiler from unrolling the loop, which costs registers

    def put(self, array: Array, chunk: Chunk, i: Any, j: Any, value: Any) -> None:
        """Stores one element of a chunk, unless it is past the edge."""
        top, left = self.corner(chunk)
        with lang.when((top + i < array.shape[1]) & (left + j < array.shape[2])):
            array[self.tile.out_batch, top + i, left + j] = value

    def _allocate_staging(self) -> None:
        spec, dtype = self.spec, self.d.dtype
        slot = (spec.chunk_width, ROWS) if spec.stores_transposed else (ROWS, spec.chunk_width)
        shape = (spec.tiling.consumers, spec.slots, *slot)
        layout = isa.Layout.swizzled(shape, dtype.size_bytes)
        # Where bytes are written one by one, the compiler would keep each swizzled address.
        if spec.output.whole_rows or (dtype.is_fp8 and not spec.stores_pairs):
            layout = isa.Layout.row_major(shape)
        self.staging = self.narrow = lang.alloc(dtype, *shape, space="shared", layout=layout)
        if (last := spec.chunks[-1].width) < spec.chunk_width and not spec.stores_transposed:
            # A TMA box is as wide as its swizzle, so a narrow last chunk needs a narrower one.
            span = math.gcd(last * dtype.size_bytes, 128)
            layout = isa.Layout.swizzled(shape, dtype.size_bytes, span)
            self.narrow = lang.alloc(
                dtype, *shape, space="shared", layout=layout, over=self.staging
            )

    def _send(self, outputs: Array, array: Array, chunk: Chunk, turn: int) -> None:
        spec, consumer = self.spec, self.consumer
        if spec.route == "direct":
            for i, j in isa.elements(outputs):
                self.put(array, chunk, i, j, outputs[i, j])
            return
        slot = self._slot(turn, chunk)
        self._wait_for_slot(turn)
        if slot.dtype.size_bytes == 2:
            isa.stmatrix(_warp_rows(slot), _warp_rows(outputs))
        elif spec.stores_pairs:
            store_pairs(slot, outputs)
        else:
            for i, j in isa.elements(outputs):
                slot[i, j] = outputs[i, j]
        if spec.route == "staged":
            consumer.sync()
            self.copy_out(slot, array, chunk)
            return
        isa.fence_proxy_async()
        consumer.sync()
        with lang.when(consumer.is_leader):
            policy = isa.cache_policy(spec.output.policy) if spec.output.policy else None
            isa.tma_store(self._region(array, chunk), slot, policy)
            isa.bulk_commit()
            if spec.stages_c and turn + spec.slots < len(spec.chunks):
                isa.bulk_wait(0, read=True)
                self._load_c(turn + spec.slots)

    def _wait_for_slot(self, turn: int) -> None:
        spec = self.spec
        if spec.stages_c:
            isa.sync_warp()  # its lanes have read the C that they now overwrite
        elif turn >= spec.slots:
            if spec.route == "tma":
                with lang.when(self.consumer.is_leader):
                    isa.bulk_wait(spec.slots - 1, read=True)
            self.consumer.sync()

    def _global_c(self, chunk: Chunk) -> ElementOf:
        top, left = self.corner(chunk)

        def element(i: Any, j: Any) -> lang.Value:
            inside = (top + i < self.c.shape[1]) & (left + j < self.c.shape[2])
            return lang.select(inside, self.c[self.tile.out_batch, top + i, left + j], 0)

        return element

    def _wait_for_c(self, number: int) -> None:
        spec = self.spec
        phases_per_tile = len(spec.chunks[number % spec.slots :: spec.slots])
        tiles_done = self.tile.number // (2 if spec.tiling.pingpong else 1)
        phase = tiles_done * phases_per_tile + number // spec.slots
        isa.mbarrier_wait(self._c_barrier(number), phase % 2)

    def _staged_c(self, chunk: Chunk, number: int) -> ElementOf:
        self._wait_for_c(number)
        slot = self._slot(number, chunk)
        if slot.dtype.size_bytes != 2:
            return lambda i, j: slot[i, j]
        held = fragment(slot.dtype, ROWS, chunk.width, "c_held")
        isa.ldmatrix(_warp_rows(held), _warp_rows(slot))
        return lambda i, j: held[i, j]

    def _load_c(self, number: int, priority: str | None = None) -> None:
        chunk, barrier = self.spec.chunks[number], self._c_barrier(number)
        isa.mbarrier_arrive(barrier, expect_bytes=ROWS * chunk.width * self.c.dtype.size_bytes)
        region = self._region(self.c_of(number), chunk)
        policy = isa.cache_policy(priority) if priority else None
        isa.tma_load(self._slot(number, chunk), region, barrier, policy=policy)

    def _c_barrier(self, number: int) -> Array:
        return self.c_loaded[self.consumer.index, number % self.spec.slots]

    def _slot(self, turn: int, chunk: Chunk) -> Array:
        staging = self.staging if chunk.width == self.spec.chunk_width else self.narrow
        stored = staging[self.consumer.index, turn % self.spec.slots]
        return (stored.T if self.spec.stores_transposed else stored)[:, : chunk.width]

    def _region(self, array: Array, chunk: Chunk) -> Array:
        top, left = self.corner(chunk)
        return array[self.tile.out_batch, top : top + ROWS, left : left + chunk.width]


def _warp_rows(tile: Array) -> Array:
    top = isa.warp_index() % 4 * 16
    return tile[top : top + 16]
