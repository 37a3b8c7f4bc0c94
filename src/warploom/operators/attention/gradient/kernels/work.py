"""The backward kernel's work: a block keeps one tile of keys, and steps through its queries.

Several tiles of keys add to each tile of dQ, and do so in the order of their numbers. Blocks draw
tiles by ticket, in that same order, so a block waits only for tiles that have been started.

All of them go through the queries from the last to the first. Under a causal mask the longest
tiles then start first, and each follows the tile before at a steady distance. Tickets alternate
among the heads of a section, which makes that distance longer than a turn takes.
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

    The steps of a head of keys are dealt in turn to `splits` teams, and a ticket is one tile of
    keys for one team. The first section is the short one, so that the last can even out the blocks.
    """

    total: Any
    teams: Divisor  # of one sequence
    splits: Divisor
    group: Divisor
    missing: Any  # the tickets that the first section lacks
    section_tickets: Divisor
    section_teams: Divisor
    first_section_teams: Divisor

    @staticmethod
    def of(problem: Attention, tiles: int, splits: int, section_teams: int) -> "Order":
        teams = problem.kv_heads * splits
        every = teams * (1 if problem.packed_keys else problem.batch)
        each = min(every, section_teams)
        missing = -every % each
        return Order(
            total=every * tiles,
            teams=Divisor.of(teams),
            splits=Divisor.of(splits),
            group=Divisor.of(problem.group),
            missing=missing * tiles,
            section_tickets=Divisor.of(each * tiles),
            section_teams=Divisor.of(each),
            first_section_teams=Divisor.of(each - missing),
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
    """A sequence's keys from `key`. Its `steps` go down from number `last_step`.

    A step's number is its tile of queries times the group, plus its head's place in the group.
    `first_slot` is the number of the sequence's first tile of queries, among those of its head.
    """

    steps: Any
    batch: Any
    team: Any
    kv_head: Any
    key: Any
    last_step: Any
    key_start: Any
    keys: Any
    query_start: Any
    queries: Any
    first_slot: Any


class QueryTile(NamedTuple):
    """One step: the queries of one head from `row` of their sequence.

    `turn` tiles of keys add to its dQ before this one, and none after if this `is_last`. It
    `has_edge` if a query does not see every one of the keys.
    """

    slot: Any
    turn: Any
    is_last: Any
    has_edge: Any
    head: Any
    row: Any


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

    def has_edge(self, row: Any, key: Any, queries: Any, keys: Any) -> Any:
        place = row + keys - queries
        passes_end = key + self.tile_keys > self.window.end_key(place, keys)
        return passes_end | (key < self.window.first_key(place + self.tile_queries - 1))


class Scheduler(NamedTuple):
    """The loops of the warp that draws tickets."""

    order: Order
    slots: Slots
    sequences: Sequences
    tiling: Tiling

    def my_tiles(self, tickets: Array) -> Iterator[KeyTile]:
        """No ticket is drawn before the steps of the last one have been handed out."""
        ticket = lang.alloc(i32)

        def draw() -> None:
            with lang.when(isa.lane_index() == 0):
                ticket[()] = atomic_add(tickets, 1, order="relaxed")
            ticket[()] = isa.shuffle(ticket[()], 0)

        ticket[()] = 0
        draw()
        for _ in lang.while_(lambda: ticket[()] < self.order.total):
            tile = self._key_tile(lang.let(ticket[()]))
            with lang.when(tile.key < tile.keys):
                yield tile
            draw()

    def steps(self, tile: KeyTile) -> Iterator[QueryTile]:
        tiling, group = self.tiling, self.order.group
        for done in lang.loops(done=lang.let(tile.steps)):
            number, member = group.divmod(lang.let(tile.last_step - done * self.order.splits.value))
            row, head = lang.let(number * tiling.tile_queries), tile.kv_head * group.value + member
            first_key, end_key = tiling.seen_keys(row, tile.queries, tile.keys)
            yield QueryTile(
                slot=self.slots.number(tile.batch, head, tile.first_slot + number),
                turn=tile.key // tiling.tile_keys - first_key // tiling.tile_keys,
                is_last=end_key <= tile.key + tiling.tile_keys,
                has_edge=tiling.has_edge(row, tile.key, tile.queries, tile.keys),
                head=head,
                row=row,
            )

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
        key = lang.let(number * tiling.tile_keys)
        first, end = tiling.seeing_rows(key, queries.length, keys.length)
        splits, group = self.order.splits, self.order.group.value
        kv_head, own = splits.divmod(team)

        def own_steps_before(tile: Any) -> Value:
            return splits.divmod(lang.let(tile * group + splits.value - 1 - own))[0]

        skipped = own_steps_before(first // tiling.tile_queries)
        reached = own_steps_before(lang.ceil_div(lang.maximum(end, 0), tiling.tile_queries))
        steps = lang.let(lang.select(end > first, reached - skipped, 0))
        last_step = lang.let((reached - 1) * splits.value + own)
        return KeyTile(steps, batch, team, kv_head, key, last_step, *keys, *queries, first_slot)
