"""Adds each step's part of dQ to those of other blocks, in a fixed order.

A tile of dQ has a slot of float32 sums, and a counter of the parts in it. The first part is
stored, so nothing is zeroed beforehand. The last is added in registers and written to `dq`, so
nothing is converted afterwards. Sums lie in the order of the registers that hold them.

A turn is several round trips to L2, which take longer than a step. So two writer warps wait for
the turns and pass them on, and take alternate steps.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import f32, i32
from warploom.isa.copying import copy
from warploom.lang import Array, Value
from warploom.operators.attention.gradient.kernels.work import QueryTile

WRITERS = 2
THREADS = 256  # of the consumers
COLUMNS = 256  # of a slot: as many as a TMA box may have
_VECTOR = 4
_LINE = 32  # floats in a line of L2


@isa.instruction(
    "red.relaxed.gpu.global.add.v4.f32 [$total], $part;", chip="sm_90", ptx_version=(8, 1)
)
def add_vector(
    total: isa.operand(f32, _VECTOR, space="global", alignment_bytes=16),  # type: ignore[valid-type]
    part: isa.operand(f32, _VECTOR),  # type: ignore[valid-type]
) -> None:
    for n in range(_VECTOR):
        total[n] += part[n]


class QuerySums:
    """`sums` is [slots, registers, COLUMNS], for so many `registers` of each consumer thread.

    If `staged`, parts pass through shared memory and TMA. If not, the consumers add their own.
    """

    def __init__(
        self, sums: Array, turns: Array, registers: int, staged: bool, discards: bool
    ) -> None:
        self.sums, self.turns, self.registers, self.discards = sums, turns, registers, discards
        # A writer fills its stage to admit the consumers, who release it when they have delivered.
        self.ring = isa.Ring(WRITERS, releases=THREADS // 32)
        self.staging = None
        if staged:
            self.staging = lang.alloc(f32, registers, COLUMNS, space="shared", name="staging")
            self.drained = lang.alloc(isa.mbarrier, WRITERS, space="shared")

    def init(self) -> None:
        self.ring.init()
        if self.staging is not None:
            for writer in range(WRITERS):
                isa.mbarrier_init(self.drained[writer], 1)

    def write(self, writer: Value, steps: Iterable[QueryTile]) -> None:
        """The whole life of a writer warp."""
        count = lang.alloc(i32)
        count[()] = 0
        for step in steps:
            with lang.when(count[()] % WRITERS == writer), lang.when(isa.elect()):
                serve = self._admit if self.staging is None else self._move
                serve(step, writer, lang.let(count[()]))
            count[()] = (count[()] + 1) % (2 * WRITERS)

    def _admit(self, step: QueryTile, writer: Value, count: Value) -> None:
        self._await_turn(step)
        isa.mbarrier_arrive(self.ring.full[writer])
        isa.mbarrier_wait(self.ring.empty[writer], count // WRITERS)
        with lang.when(~step.is_last):
            self._pass_turn(step)

    def _move(self, step: QueryTile, writer: Value, count: Value) -> None:
        slot = self.sums[step.slot, 0 : self.registers, 0:COLUMNS]
        full, delivered = self.ring.full[writer], self.ring.empty[writer]
        before = (count + 2 * WRITERS - 1) % (2 * WRITERS)
        with lang.when(step.is_last):
            self._await_turn(step)
        isa.mbarrier_wait(self.drained[before % WRITERS], before // WRITERS)
        with lang.when(step.is_last & (step.turn > 0)):
            copy(self.staging, slot, full)
        with lang.otherwise():
            isa.mbarrier_arrive(full)
            self._await_turn(step)
        isa.mbarrier_wait(delivered, count // WRITERS)
        with lang.when(~step.is_last):
            with lang.when(step.turn == 0):
                isa.tma_store(slot, self.staging)
            with lang.otherwise():
                isa.tma_store(slot, self.staging, add=True)
            isa.bulk_commit()
            isa.bulk_wait(0, read=True)
        isa.mbarrier_arrive(self.drained[writer])
        with lang.when(~step.is_last):
            isa.bulk_wait(0)
            self._pass_turn(step)

    def _await_turn(self, step: QueryTile) -> None:
        with lang.when(step.turn > 0):
            isa.flag_wait(self.turns[step.slot, ...], step.turn)

    def _pass_turn(self, step: QueryTile) -> None:
        isa.flag_set(self.turns[step.slot, ...], step.turn + 1)

    def open(self) -> None:
        """The consumers run this once, before their steps."""
        self.cursor = self.ring.cursor()

    def deliver(self, part: Array, step: QueryTile, dq: Array, scale: Value) -> None:
        """`part` is this warpgroup's fragment, and `dq` the place of its total."""
        registers = lang.alloc(f32, self.registers, over=part)
        self.cursor.wait()
        with lang.when(step.is_last):
            with lang.when(step.turn > 0):
                self._add_earlier_parts(registers, step)
            self._release()
            copy(dq, part * scale)
        with lang.otherwise():
            self._send(registers, step)
            self._release()
        self.cursor.advance()

    def _add_earlier_parts(self, registers: Array, step: QueryTile) -> None:
        for own, place in self._vectors(registers, step):
            earlier = lang.alloc(f32, _VECTOR)
            isa.copy(earlier, place)
            for n in range(_VECTOR):
                own[n] += earlier[n]
        if self.discards:  # so that L2 need not write them to memory
            for first in range(0, self.registers * COLUMNS, THREADS * _LINE):
                row, line = divmod(first // _LINE + isa.thread_index(), COLUMNS // _LINE)
                with lang.when(row < self.registers):
                    isa.discard(self.sums[step.slot, row, line * _LINE : (line + 1) * _LINE])

    def _send(self, registers: Array, step: QueryTile) -> None:
        with lang.when(step.turn == 0 if self.staging is None else True):
            for own, place in self._vectors(registers, step):
                isa.copy(place, own)
        if self.staging is None:
            with lang.otherwise():
                for own, place in self._vectors(registers, step):
                    add_vector(place, own)
        else:
            isa.fence_proxy_async()

    def _vectors(self, registers: Array, step: QueryTile) -> Iterator[tuple[Array, Any]]:
        """Each four of this thread's registers, and their place in the staging or in the slot."""
        memory = self.sums[step.slot] if self.staging is None else self.staging
        row, place = divmod(isa.thread_index(), COLUMNS // _VECTOR)
        columns = slice(place * _VECTOR, (place + 1) * _VECTOR)
        for first in range(0, self.registers, _VECTOR):
            yield registers[first : first + _VECTOR], memory[first + row, columns]

    def _release(self) -> None:
        isa.sync_warp()
        with lang.when(isa.elect()):
            self.ring.release(self.cursor.stage)
