"""A consumer's outputs on their way to global memory, a chunk at a time."""

import math
from collections.abc import Callable
from typing import Any

from warploom import isa, lang
from warploom.lang import Array
from warploom.operators.matmul.kernels.wgmma.products import fragment
from warploom.operators.matmul.kernels.wgmma.spec import ROWS, Chunk, Spec
from warploom.operators.matmul.kernels.wgmma.team import Consumer
from warploom.operators.matmul.kernels.wgmma.terms import Terms
from warploom.operators.matmul.kernels.wgmma.work import Item


class Stores:
    """`d`, and `c` and `z` if there are any, are [batch, left, right]."""

    def __init__(self, spec: Spec, terms: Terms, d: Array, c: Any, z: Any) -> None:
        self.spec, self.terms, self.d, self.c, self.z = spec, terms, d, c, z
        slots = (spec.tiling.consumers, spec.slots)
        if spec.slots:
            shape = (*slots, *(ROWS, spec.chunk_width)[:: -1 if spec.stores_transposed else 1])
            layout = isa.Layout.swizzled(shape, d.dtype.size_bytes)
            # FP8 leaves a byte at a time, and the compiler would keep each swizzled address.
            if spec.sink.whole_rows or d.dtype.is_fp8:
                layout = isa.Layout.row_major(shape)
            self.staging = self.narrow = lang.alloc(d.dtype, *shape, space="shared", layout=layout)
            if (last := spec.chunks[-1].width) < spec.chunk_width and not spec.stores_transposed:
                # A box is as wide as its swizzle, so a row's last chunk needs narrower strips.
                span = math.gcd(last * d.dtype.size_bytes, 128)
                layout = isa.Layout.swizzled(shape, d.dtype.size_bytes, span)
                self.narrow = lang.alloc(
                    d.dtype, *shape, space="shared", layout=layout, over=self.staging
                )
        if spec.stages_c:
            self.c_loaded = lang.alloc(isa.mbarrier, *slots, space="shared")

    def init(self) -> None:
        if self.spec.stages_c:
            for owner, slot in lang.loops(
                "unroll", owner=self.c_loaded.shape[0], slot=self.spec.slots
            ):
                isa.mbarrier_init(self.c_loaded[owner, slot], 1)

    def begin(self, consumer: Consumer, item: Item) -> None:
        """Before an item's main loop."""
        rows = self.spec.outputs[0] // self.spec.tiling.team
        self.consumer, self.item = consumer, item
        self.origin = (item.origin[0] + consumer.member * rows, item.origin[1])
        self.terms.fetch(consumer, item, self.origin)

    def fetch_c(self) -> None:
        """Fills the slots with C, and brings the rest of it to L2."""
        with lang.when(self.consumer.leads):
            isa.bulk_wait(0, read=True)
            for number, chunk in enumerate(self.spec.chunks):
                if number < self.spec.slots:
                    self._load_c(number)
                else:
                    isa.tma_prefetch(self._slot(number, chunk), self._region(self.c, chunk))

    def store(self, sums: Array, owns: Callable[[int], Any] | None = None) -> None:
        """Stores the chunks that `owns` picks by their number, or all."""
        spec, consumer = self.spec, self.consumer
        if spec.route == "tma" and not spec.stages_c and not owns:
            with lang.when(consumer.leads):
                isa.bulk_wait(0, read=True)
        if self.terms.vectors and spec.route == "direct":
            consumer.sync()
        self.terms.share(consumer)
        if self.terms.vectors or (spec.slots and not spec.stages_c and not owns):
            consumer.sync()
        for number, chunk in enumerate(spec.chunks):
            if owns is None:
                self._store_chunk(sums, chunk, number)
                continue
            with lang.when(owns(number)):
                self._store_chunk(sums, chunk, number // spec.tiling.cluster_k)

    def drain(self, consumer: Consumer) -> None:
        """Shared memory must outlive the stores that read it."""
        if self.spec.route == "tma":
            with lang.when(consumer.leads):
                isa.bulk_wait(0, read=True)

    def _store_chunk(self, sums: Array, chunk: Chunk, turn: int) -> None:
        spec, consumer = self.spec, self.consumer
        c = self._staged_c(chunk, turn) if spec.stages_c else spec.sink.c and self._global_c(chunk)
        outputs = self.terms.apply(consumer, sums, chunk, c)
        if spec.sink.epilogue.keeps:
            self._send(outputs, self.z, chunk, 2 * turn)
            self.terms.activate(outputs)
            turn = 2 * turn + 1
        self._send(outputs, self.d, chunk, turn)

    def _send(self, outputs: Array, array: Array, chunk: Chunk, turn: int) -> None:
        """`turn` counts what this consumer has sent of the tile."""
        spec, consumer = self.spec, self.consumer
        if spec.route == "direct":
            for i, j in isa.elements(outputs):
                self._put(array, chunk, i, j, outputs[i, j])
            return
        slot = self._slot(turn, chunk)
        if spec.stages_c:
            isa.sync_warp()  # its lanes have read the C that they now overwrite
        elif turn >= spec.slots:
            if spec.route == "tma":
                with lang.when(consumer.leads):
                    isa.bulk_wait(spec.slots - 1, read=True)
            consumer.sync()
        if slot.dtype.size_bytes == 2:
            isa.stmatrix(_warp_rows(slot), _warp_rows(outputs))
        else:
            for i, j in isa.elements(outputs):
                slot[i, j] = outputs[i, j]
        if spec.route == "staged":
            consumer.sync()
            self._copy_out(slot, array, chunk)
            return
        isa.fence_proxy_async()
        consumer.sync()
        with lang.when(consumer.leads):
            policy = isa.cache_policy(spec.sink.policy) if spec.sink.policy else None
            isa.tma_store(self._region(array, chunk), slot, policy)
            isa.bulk_commit()
            if spec.stages_c and turn + spec.slots < len(spec.chunks):
                isa.bulk_wait(0, read=True)
                self._load_c(turn + spec.slots)

    def _copy_out(self, slot: Array, array: Array, chunk: Chunk) -> None:
        """Neighbouring threads store neighbouring elements."""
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
                self._put(array, chunk, *place(turn, lap), held[lap])
            isa.sync_warp()  # which keeps the loop from being unrolled, at a cost in registers

    def _put(self, array: Array, chunk: Chunk, i: Any, j: Any, value: Any) -> None:
        top, left = self.origin[0] + chunk.row, self.origin[1] + chunk.column
        with lang.when((top + i < array.shape[1]) & (left + j < array.shape[2])):
            array[self.item.out_batch, top + i, left + j] = value

    def _global_c(self, chunk: Chunk) -> Callable[[Any, Any], Any]:
        top, left = self.origin[0] + chunk.row, self.origin[1] + chunk.column

        def element(i: Any, j: Any) -> Any:
            inside = (top + i < self.c.shape[1]) & (left + j < self.c.shape[2])
            return lang.select(inside, self.c[self.item.out_batch, top + i, left + j], 0)

        return element

    def _staged_c(self, chunk: Chunk, number: int) -> Callable[[Any, Any], Any]:
        spec, slot = self.spec, self._slot(number, chunk)
        uses = len(spec.chunks[number % spec.slots :: spec.slots])
        tiles = self.item.number // (2 if spec.tiling.pingpong else 1)
        isa.mbarrier_wait(self._c_barrier(number), (tiles * uses + number // spec.slots) % 2)
        if slot.dtype.size_bytes != 2:
            return lambda i, j: slot[i, j]
        held = fragment(slot.dtype, ROWS, chunk.width, "c_held")
        isa.ldmatrix(_warp_rows(held), _warp_rows(slot))
        return lambda i, j: held[i, j]

    def _load_c(self, number: int) -> None:
        chunk, barrier = self.spec.chunks[number], self._c_barrier(number)
        isa.mbarrier_arrive(barrier, expect_bytes=ROWS * chunk.width * self.c.dtype.size_bytes)
        isa.tma_load(self._slot(number, chunk), self._region(self.c, chunk), barrier)

    def _c_barrier(self, number: int) -> Array:
        return self.c_loaded[self.consumer.index, number % self.spec.slots]

    def _slot(self, turn: int, chunk: Chunk) -> Array:
        staging = self.staging if chunk.width == self.spec.chunk_width else self.narrow
        stored = staging[self.consumer.index, turn % self.spec.slots]
        return (stored.T if self.spec.stores_transposed else stored)[:, : chunk.width]

    def _region(self, array: Array, chunk: Chunk) -> Array:
        top, left = self.origin[0] + chunk.row, self.origin[1] + chunk.column
        return array[self.item.out_batch, top : top + ROWS, left : left + chunk.width]


def _warp_rows(tile: Array) -> Array:
    top = isa.warp_index() % 4 * 16
    return tile[top : top + 16]
