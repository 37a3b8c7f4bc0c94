"""What is compiled into the backward kernel, and the sizes that follow from it."""

from dataclasses import dataclass

from warploom.lang import ceil_div

ROWS = 64  # of one product
QUERY_STAGES = 2  # a third is slower


@dataclass(frozen=True, slots=True)
class Spec:
    """The widths are those of the tiles, which TMA pads with zeros. `Settings` has the rest."""

    width: int
    value_width: int
    tile_queries: int
    tile_keys: int
    key_stages: int
    exchange_stages: int
    staged: bool

    @property
    def splits_keys(self) -> bool:
        """Whether each consumer has keys of its own. If not, each has products of its own."""
        return self.tile_keys > ROWS

    @property
    def splits_queries(self) -> bool:
        """Whether each consumer finds half of the rows of dQ. If not, half of the columns."""
        return self.tile_queries > ROWS

    @property
    def part_width(self) -> int:
        """Of a consumer's part of dQ. Half a row is whole strips of the tile of keys."""
        return self.width if self.splits_queries else ceil_div(self.width, 64) * 32

    @property
    def key_width(self) -> int:
        return self.width if self.splits_queries else 2 * self.part_width

    def shared_bytes(self, statistics: int) -> int:
        """Without the barriers."""
        keys = self.key_stages * self.tile_keys * (self.key_width + self.value_width)
        queries = (
            QUERY_STAGES * self.tile_queries * (self.width + self.value_width + 2 * statistics)
        )
        exchange = self.exchange_stages * self.tile_keys * self.tile_queries
        slopes = 0 if self.splits_keys else ROWS * self.tile_queries
        staging = 2 * ROWS * self.part_width if self.staged else 0
        return 2 * (keys + queries + exchange) + 4 * (slopes + staging)

    @property
    def fragment_registers(self) -> int:
        """The most that a consumer's thread holds at once."""
        if not self.splits_keys:
            kept = max(self.width, self.value_width) // 2
            return kept + max(self.tile_queries, self.tile_queries // 4 + self.part_width // 2)
        kept = (self.width + self.value_width) // 2
        return kept + max(self.tile_queries, (self.tile_queries + self.part_width) // 2)
