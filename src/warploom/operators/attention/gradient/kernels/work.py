"""The backward kernel's work: a block keeps one tile of keys, and steps through its queries.

Several tiles of keys add to each tile of dQ, and do so in the order of their numbers. Blocks draw
tiles by ticket, in that same order, so a block waits only for tiles that have been started.

All of them go through the queries from the last to the first. Under a causal mask the longest
tiles then start first, and each is one step behind the tile before, which it never overtakes.
Tickets alternate among the heads of a section, to put time between a tile and the one it follows.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from warploom import isa, lang
from warploom.ir.dtypes import i32
from warploom.isa.atomics import atomic_add
from warploom.lang import Array, Value
from warploom.operators.attention.kernels.sequences import Sequences, Span, Window
from warploom.operators.attention.problem import Attention
from warploom.tile.indexing import Divisor


class Slots(NamedTuple):
    """A kernel parameter. Each tile of queries of each head has a slot in the scratch arrays."""

    heads: Any
    tiles: Any  # of one head

    def number(self, batch: Any, head: Any, tile: Any) -> Value:
        return lang.let((batch * self.heads + head) * self.tiles + tile, "slot")


class Order(NamedTuple):
    """A kernel parameter: what each ticket stands for.

    The query heads that share keys are cut into `splits` teams, and a ticket is one tile of keys
    for one team. The first section is the short one, so that the last can even out the blocks.
    """

    total: Any
    teams: Divisor  # of one sequence
    splits: Divisor
    team_heads: Divisor
    missing: Any  # the tickets that the first section lacks
    section_tickets: Divisor
    section_teams: Divisor
    first_section_teams: Divisor

    @staticmethod
    def of(problem: Attention, tiles: int, splits: int, section_tickets: int) -> "Order":
        teams = problem.kv_heads * splits
        every = teams * (1 if problem.packed_keys else problem.batch)
        each = min(every, lang.ceil_div(section_tickets, tiles))
        missing = -every % each
        return Order(
            every * tiles,
            *map(Divisor.of, (teams, splits, problem.group // splits)),
            missing * tiles,
            *map(Divisor.of, (each * tiles, each, each - missing)),
        )

    def locate(self, ticket: Value) -> tuple[Value, Value, Value]:
        """The batch, the team and the tile."""
        section, rest = self.section_tickets.divmod(lang.let(ticket + self.missing))
        is_first = section == 0
        pairs = zip(self.first_section_teams, self.section_teams, strict=True)
        teams = Divisor(*(lang.select(is_first, *pair) for pair in pairs))
        tile, team = teams.divmod(lang.let(lang.select(is_first, ticket, rest)))
        before = (section - 1) * self.section_teams.value + self.first_section_teams.value
        return *self.teams.divmod(lang.let(lang.select(is_first, 0, before) + team)), tile


class KeyTile(NamedTuple):
    """Tile `number` of a sequence's keys, which `query_tiles` tiles up to `last_tile` may see.

    `first_slot` is the number of the sequence's first tile of queries, among those of its head.
    """

    batch: Any
    team: Any
    kv_head: Any
    number: Any
    last_tile: Any
    query_tiles: Any
    key_start: Any
    keys: Any
    query_start: Any
    queries: Any
    first_slot: Any

    @property
    def key_span(self) -> Span:
        return Span(self.key_start, self.keys)

    @property
    def query_span(self) -> Span:
        return Span(self.query_start, self.queries)


class QueryTile(NamedTuple):
    """One step: the queries of one head from `row` of their sequence.

    `turn` tiles of keys add to its dQ before this one, and none after if this `is_last`.
    """

    head: Any
    row: Any
    slot: Any
    turn: Any
    is_last: Any


class Tiling(NamedTuple):
    window: Window
    tile_queries: int
    tile_keys: int

    def seen_keys(self, row: Any, queries: Any, keys: Any) -> tuple[Any, Any]:
        """The first key that the tile of queries at `row` sees, and the one after the last."""
        last_row = lang.minimum(row + self.tile_queries, queries) - 1
        first = self.window.first_key(row + keys - queries)
        end = self.window.end_key(last_row + keys - queries, keys)
        return first if self.window.left is None else lang.maximum(first, 0), end

    def seeing_rows(self, key: Any, queries: Any, keys: Any) -> tuple[Any, Any]:
        """The first query that sees the tile of keys at `key`, and the one after the last."""
        left, right = self.window
        end_key = lang.minimum(key + self.tile_keys, keys)
        first = 0 if right is None else lang.maximum(key + queries - keys - right, 0)
        end = queries if left is None else lang.minimum(end_key + queries - keys + left, queries)
        return first, end


class WorkQueue:
    """One warp draws tickets, and hands each `KeyTile` to the block's `readers` other warps."""

    def __init__(
        self, order: Order, slots: Slots, sequences: Sequences, tiling: Tiling, readers: int
    ) -> None:
        self.order, self.slots, self.sequences, self.tiling = order, slots, sequences, tiling
        self.ring = isa.Ring(2, releases=readers)
        self.posted = lang.alloc(i32, 2, len(KeyTile._fields), space="shared", name="work")
        # What all dense sequences have in common stays in the kernel's parameters.
        self.fixed: dict[str, Any] = {}
        if sequences.cu_seqlens_q is None:
            self.fixed = dict.fromkeys(("key_start", "query_start", "first_slot"), 0)
            self.fixed |= {"keys": sequences.keys, "queries": sequences.queries}

    def init(self) -> None:
        self.ring.init()

    def draw(self, tickets: Array) -> Iterator[KeyTile]:
        """A traced loop of one warp. It draws no ticket before it is done with the last."""
        cursor, ticket = self.ring.cursor(), lang.alloc(i32)

        def draw_next() -> None:
            with lang.when(isa.lane_index() == 0):
                ticket[()] = atomic_add(tickets, 1, order="relaxed")
            ticket[()] = isa.shuffle(ticket[()], 0)

        def post(tile: KeyTile) -> None:
            cursor.wait_until_empty()
            with lang.when(isa.elect()):
                for field, (name, value) in enumerate(tile._asdict().items()):
                    if name not in self.fixed:
                        self.posted[cursor.stage, field] = value
                isa.mbarrier_arrive(self.ring.full[cursor.stage])
            cursor.advance()

        ticket[()] = 0
        draw_next()
        for _ in lang.while_(lambda: ticket[()] < self.order.total):
            tile = self._key_tile(lang.let(ticket[()]))
            with lang.when(tile.number * self.tiling.tile_keys < tile.keys):
                post(tile)
                yield tile
            draw_next()
        post(KeyTile(*[-1] * len(KeyTile._fields)))

    def take(self) -> Iterator[KeyTile]:
        """A traced loop of one warp, over the tiles that `draw` posts."""
        cursor = self.ring.cursor()

        def read(name: str) -> Any:
            # A shuffle tells the assembler that the lanes agree, so that its branches are uniform.
            return isa.shuffle(self.posted[cursor.stage, KeyTile._fields.index(name)], 0)

        cursor.wait()
        for _ in lang.while_(lambda: self.posted[cursor.stage, 0] >= 0):
            varying = {name: read(name) for name in KeyTile._fields if name not in self.fixed}
            isa.sync_warp()
            with lang.when(isa.elect()):
                self.ring.release(cursor.stage)
            cursor.advance()
            yield KeyTile(**varying, **self.fixed)
            cursor.wait()

    def steps(self, tile: KeyTile) -> Iterator[QueryTile]:
        """A traced loop over the queries that see `tile`."""
        tiling, heads = self.tiling, self.order.team_heads
        for step in lang.loops(step=tile.query_tiles * heads.value):
            done, member = heads.divmod(step)
            number = lang.let(tile.last_tile - done)
            row = lang.let(number * tiling.tile_queries)
            first_key, end_key = tiling.seen_keys(row, tile.queries, tile.keys)
            turn = tile.number - first_key // tiling.tile_keys
            is_last = end_key <= (tile.number + 1) * tiling.tile_keys
            head = tile.team * heads.value + member
            slot = self.slots.number(tile.batch, head, tile.first_slot + number)
            yield QueryTile(head, row, slot, turn, is_last)

    def _key_tile(self, ticket: Value) -> KeyTile:
        batch, team, number = self.order.locate(ticket)
        sequences, tiling, first_slot = self.sequences, self.tiling, 0
        keys, queries = Span(0, sequences.keys), Span(0, sequences.queries)
        if sequences.cu_seqlens_q is not None:
            # With the roles exchanged, keys outside the offsets get tiles too, and so zeros.
            swapped = Sequences(
                sequences.count,
                sequences.keys,
                sequences.queries,
                sequences.cu_seqlens_k,
                sequences.cu_seqlens_q,
                None,
            )
            sequence, number = swapped.find_tile(number, tiling.tile_keys)
            keys, queries = swapped.query_span(sequence), swapped.key_span(sequence)
            first_slot = queries.start // tiling.tile_queries + sequence + 1
        first, end = tiling.seeing_rows(number * tiling.tile_keys, queries.length, keys.length)
        last_tile = lang.let(lang.maximum(end - 1, 0) // tiling.tile_queries)
        count = lang.let(lang.select(end > first, last_tile - first // tiling.tile_queries + 1, 0))
        kv_head = self.order.splits.divmod(team)[0]
        return KeyTile(batch, team, kv_head, number, last_tile, count, *keys, *queries, first_slot)
