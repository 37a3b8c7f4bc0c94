"""Which queries and heads a block computes."""

from typing import Any

from warploom import lang
from warploom.lang import Value
from warploom.operators.attention.kernels.decode.settings import Shape
from warploom.operators.attention.kernels.sequences import Span


class QueryRows:
    """A tile of the rows that share a head of keys, in one sequence.

    A row is a query and a head, and the heads are the faster axis. Each head of keys has `tiles`
    sections, a block for each. A packed sequence with more rows than they hold takes more laps.
    """

    def __init__(
        self, shape: Shape, section: Value, tiles: Value, batch: Any, queries: Span, lap: Any = 0
    ) -> None:
        self.shape, self.batch, self.queries = shape, batch, queries
        self.kv_head = lang.let(section // tiles)
        self.first = lang.let((section + (lap - self.kv_head) * tiles) * shape.rows)

    def query(self, row: Any) -> Any:
        """Counted within the sequence."""
        return (self.first + row) // self.shape.group

    def place(self, row: Any) -> tuple[Any, Any, Any]:
        """A row's indices in `q` and in the outputs."""
        head = self.kv_head * self.shape.group + (self.first + row) % self.shape.group
        return self.batch, head, self.queries.start + self.query(row)

    def exists(self, row: Any) -> Any:
        return (row < self.shape.rows) & (self.query(row) < self.queries.length)
