"""Which block computes which tile: clusters, persistent blocks and the order of tiles.

None of this can be said in a sequential program, so `multicast` and `persistent` check their
loops and leave a mark, which `pipeline` turns into a `TileWalk`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warploom import ir, isa, lang
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.lang.builder import current
from warploom.schedule import tree
from warploom.schedule.pipelining.nests import ZERO, digits, variables_in
from warploom.tile.spec import MAX_CLUSTER


@dataclass(frozen=True, slots=True)
class Multicast:
    buffer: str
    across: str
    blocks: int


@dataclass(frozen=True, slots=True)
class Persistent:
    loops: tuple[str, ...]
    group: int | None = None


Mark = Multicast | Persistent


def check_marks(proc: ir.Proc, marks: Sequence[Mark]) -> None:
    """Raises `ScheduleError` unless the marks fit the program and one another."""
    shares = [mark for mark in marks if isinstance(mark, Multicast)]
    walks = [mark for mark in marks if isinstance(mark, Persistent)]
    for share in shares:
        _check_multicast(proc, share)
    for order in walks:
        _check_persistent(proc, order)
    sizes = {share.across: share.blocks for share in shares}
    if len(walks) > 1 or len({share.buffer for share in shares}) < len(shares):
        raise ScheduleError("a kernel is made persistent once, and a buffer is multicast once.")
    if any(sizes[share.across] != share.blocks for share in shares):
        raise ScheduleError("buffers multicast across one loop go to the same number of blocks.")
    if (total := math.prod(sizes.values())) > MAX_CLUSTER:
        raise ScheduleError(f"a cluster has at most {MAX_CLUSTER} blocks, and this has {total}.")


def _check_multicast(proc: ir.Proc, mark: Multicast) -> None:
    buffer, loop = tree.find_buffer(proc, mark.buffer), _block_loop(proc, mark.across)
    if type(mark.blocks) is not int or mark.blocks < 2:
        raise ScheduleError(f"a multicast goes to 2 blocks or more, not {mark.blocks!r}.")
    if buffer.space != "shared":
        raise ScheduleError(
            f"cannot multicast `{buffer.name}`: it is {buffer.space}. Name the shared cache of it."
        )
    for stmt in walk.statements(loop.body):
        written = {each for each in walk.written((stmt,)) if each.dtype != isa.mbarrier}
        if written == {buffer} and loop.var in variables_in((stmt,)):
            message = (
                f"cannot multicast `{buffer.name}` across `{mark.across}`: iterations 0 and 1 "
                "load different tiles. Multicast it across a loop that does not index it."
            )
            raise ScheduleError(ir.located(message, stmt.source))


def _check_persistent(proc: ir.Proc, mark: Persistent) -> None:
    for name in mark.loops:
        _block_loop(proc, name)
    if not 1 <= len(set(mark.loops)) == len(mark.loops):
        raise ScheduleError("persistent takes the loops over tiles, each once.")
    if mark.group is not None and (type(mark.group) is not int or not 1 <= mark.group <= 1024):
        raise ScheduleError(f"a group is from 1 to 1024 rows of tiles, not {mark.group!r}.")
    if mark.group is not None and len(mark.loops) < 2:
        raise ScheduleError("a grouped order takes two loops: the tiles' rows and their columns.")


def _block_loop(proc: ir.Proc, name: str) -> ir.For:
    loop = tree.find_loop(proc, name)[0]
    if not loop.kind.startswith("block"):
        message = f'loop `{name}` does not run on blocks. First use bind("{name}", "block.x").'
        raise ScheduleError(ir.located(message, loop.source))
    return loop


@dataclass(frozen=True, slots=True)
class TileIteration:
    """Each tile loop's index, and whether the tile exists: a cluster may overhang the last."""

    indices: Mapping[ir.Var, ir.Expr]
    exists: ir.Expr
    is_first: ir.Expr  # of this block's


class TileWalk:
    """The tile loops as one grid. A cluster takes neighbouring iterations of its loops."""

    def __init__(self, loops: Sequence[ir.For], marks: Sequence[Mark], facts: ir.Facts) -> None:
        self.order = next((mark for mark in marks if isinstance(mark, Persistent)), None)
        named = self.order.loops if self.order else ()
        places = {name: place for place, name in enumerate(named)}
        self.loops = sorted(loops, key=lambda loop: places.get(loop.var.name, -1))
        self.sizes = {mark.across: mark.blocks for mark in marks if isinstance(mark, Multicast)}
        self.cluster = math.prod(self.sizes.values())
        counts = (ir.ceil_div(x.extent, self.sizes.get(x.var.name, 1)) for x in self.loops)
        self._counts = [facts.simplify(ir.op("max", count, 0)) for count in counts]
        self._walked = False
        self._total: Any = math.prod(self._counts, start=ir.Const(1))

    def launch(self, threads: int, dependent: bool) -> None:
        lang.launch(
            self._total * self.cluster,
            threads=threads,
            cluster=self.cluster,
            persistent=self.order is not None,
            dependent=dependent,
        )

    def tiles(self) -> Iterator[TileIteration]:
        """Traces the loop over this block's tiles. The first such loop keeps the indices' names."""
        first = ir.op("block_index_x") // self.cluster
        if self.order is None:
            yield self._tile(first, tree.TRUE)
            return
        # Saying that neither is negative makes the division an unsigned one.
        clusters = ir.op("max", ir.op("grid_size_x") // self.cluster, 1)
        left = ir.op("max", self._total - first + clusters - 1, 0)
        for turn in lang.loops(turn=left // clusters):
            index = lang.let(first + turn.expr * clusters, "tile").expr
            yield self._tile(index, ir.op("eq", turn.expr, 0))

    def place(self, name: str, rank: ir.Expr | None = None) -> ir.Expr:
        """Where a block of the cluster, by default this one, stands along loop `name`."""
        if name not in self.sizes:
            return ZERO
        rank = ir.op("cluster_rank") if rank is None else rank
        return rank // self._stride(name) % self.sizes[name]

    def mask(self, name: str) -> ir.Expr:
        """The blocks of the cluster that differ from this one along loop `name` alone."""
        stride, size = self._stride(name), self.sizes[name]
        line = ir.Const(sum(1 << place * stride for place in range(size)))
        if size == self.cluster:
            return line
        return line << ir.op("cluster_rank") - self.place(name) * stride

    @property
    def senders(self) -> int:
        """How many blocks write into each block's slots, itself included."""
        return 1 + sum(size - 1 for size in self.sizes.values())

    def sends_here(self, rank: ir.Expr) -> ir.Expr:
        """Whether block `rank` is one of them."""
        exists = ir.op("lt", rank, self.cluster)
        if self.senders == self.cluster:
            return exists
        apart = sum(ir.op("ne", self.place(n, rank), self.place(n)) + ZERO for n in self.sizes)
        return exists & ir.op("le", apart, 1)

    def _stride(self, name: str) -> int:
        return math.prod(list(self.sizes.values())[: list(self.sizes).index(name)])

    def _tile(self, index: ir.Expr, is_first: ir.Expr) -> TileIteration:
        if self.order and self.order.group:
            *outer, rows, columns = (ir.op("max", count, 1) for count in self._counts)
            *places, within = digits(index, [*outer, rows * columns])
            group = max(1, self.order.group // self.sizes.get(self.loops[-2].var.name, 1))
            pair = isa.grouped_tile(
                lang.Value(within), lang.Value(rows), lang.Value(columns), group
            )
            # Neither is ever negative. Saying so makes the divisions of fused indices cheaper.
            places += [ir.op("max", value.expr, 0) for value in pair]
        else:
            places = digits(index, [ir.op("max", count, 1) for count in self._counts])
        indices, overhangs = {}, []
        for loop, place in zip(self.loops, places, strict=True):
            name, size = loop.var.name, self.sizes.get(loop.var.name, 1)
            indices[loop.var] = ir.Var(current().name(name)) if self._walked else loop.var
            own = ir.Let(indices[loop.var], place * size + self.place(name), source=loop.source)
            current().statements.append(own)
            if loop.extent % size != ZERO:
                overhangs.append(ir.op("lt", indices[loop.var], loop.extent))
        self._walked = True
        return TileIteration(indices, tree.conjunction(overhangs), is_first)
