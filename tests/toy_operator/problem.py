from dataclasses import dataclass

from warploom.ir.dtypes import DType, bf16, f32, i32
from warploom.library import Problem, Strided
from warploom.library.problem import check_sizes


@dataclass(frozen=True)
class Pick(Problem):
    op = "pick"
    sizes = ("picks", "length", "rows")
    outputs = ("picked", "sums")
    dynamic = "picks"

    picks: int
    length: int
    rows: int
    dtype: DType = bf16

    def __post_init__(self):
        check_sizes(1, length=self.length, rows=self.rows)

    @property
    def flops(self):
        return self.picks * self.length

    def operands(self):
        return {
            "table": Strided.packed("table", self.dtype, self.rows, self.length),
            "index": Strided.packed("index", i32, self.picks),
            "picked": Strided.packed("picked", self.dtype, self.picks, self.length),
            "sums": Strided.packed("sums", f32, self.picks),
        }

    def draw(self, random):
        return {"index": random.integers(0, self.rows, self.picks)}
