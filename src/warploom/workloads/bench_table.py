"""hipblaslt-bench's tables: its tuning file and its standard output.

Each row stands under a header of its own. Columns differ between versions, so they go by name.
"""

# ruff: noqa: SIM905
import re

from warploom.errors import Error
from warploom.workloads import bench_options
from warploom.workloads.text import TOTALS, split_line
from warploom.workloads.workload import Finding

# The columns of a tuning file whose headers were removed.
_CLASSIC = """transa transb grouped_gemm batch_count m n k alpha lda stride_a beta ldb stride_b ldc
    stride_c ldd stride_d a_type b_type c_type d_type compute_type scalea scaleb scalec scaled amaxd
    activation_type bias_vector bias_type rotating_buffer hipblaslt-gflops hipblaslt-gb/s us
    solution_index gcnarchname cus""".split()
_REQUIRED = frozenset(("transa", "transb", "m", "n", "k"))
# What people call these columns when they write such a table themselves.
_ALIASES = {
    **dict.fromkeys(("dtype", "type", "data_type", "input_type"), "precision"),
    **dict.fromkeys(("out_dtype", "output_type"), "d_type"),
    **dict.fromkeys(("batch", "batch_size"), "batch_count"),
    **dict.fromkeys(("count", "calls"), "call_count"),
    "activation": "activation_type",
    "bias": "bias_vector",
}
_ROCBLAS_COLUMN = "rocblas-gflops"
# A row's `splitK` is what AMD's winner used, and no request.
_USED = (
    bench_options.PROBLEM_VALUES
    | bench_options.PROBLEM_SWITCHES
    | bench_options.SCALES
    | {"call_count", _ROCBLAS_COLUMN}
) - {"splitk"}
_ROW = re.compile(r"\b[NTC]\"? ?([,;\t]) ?\"?[NTC]\"? ?\1 ?\"?\d+\"? ?\1", re.IGNORECASE)
_CANDIDATE = re.compile(r"\[\d+\]:\s*[a-z]", re.IGNORECASE)

Row = tuple[tuple[str, str], ...]


def header(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the columns, if the line is a header."""
    lower = line.lower()
    if "transb" in lower or "trans b" in lower:
        for delimiter in ",;\t":
            names = [_column(cell) for cell in _cells(line, delimiter)]
            if _REQUIRED.issubset(names):
                return delimiter, [_ALIASES.get(name, name) for name in names]
    return None


def _column(cell: str) -> str:
    """The option that a header's cell names, also in words, as in "Trans A" or "Batch Count"."""
    name = bench_options.option_name(cell)
    joined = (name.replace(" ", glue) for glue in ("_", ""))
    return next((word for word in joined if word in _USED or word in _ALIASES), _last_word(name))


class RowFinder:
    """Follows the headers of one file, and finds the rows under them."""

    def __init__(self) -> None:
        self._delimiter = ""
        self._columns: list[str] = []
        self._header_line = ""
        self._row_is_due = False
        self._lists_candidates = False
        self._previous: Row | None = None

    def find(self, line: str) -> Row | None:
        """The options that the line states, if it is the row of a new run."""
        if line != self._header_line and (found := header(line)):
            self._delimiter, self._columns = found
            self._header_line = line
            self._lists_candidates = _CANDIDATE.search(line) is not None
        if line == self._header_line:
            self._row_is_due = True
            return None
        cells = self._row(line)
        if cells is None:
            return None
        columns = self._columns or _CLASSIC
        first = columns.index("transa")
        cells[first] = _last_word(cells[first])
        pairs = zip(columns, cells, strict=False)
        row = tuple(
            (name, cell) for name, cell in pairs if name in _USED and (cell or name in _REQUIRED)
        )
        # One run prints a row for each candidate, and then its winner's again.
        is_repeat = self._lists_candidates and row == self._previous
        self._previous, self._row_is_due = row, False
        return None if is_repeat else row

    def _row(self, line: str) -> list[str] | None:
        match = _ROW.search(line)
        if not self._columns:
            if not match or len(cells := _cells(line[match.start() :], match[1])) < 20:
                return None
            if len(cells) != len(_CLASSIC):
                raise Error(
                    f"the row has {len(cells)} fields and no header above it. Only the layout "
                    f"of {len(_CLASSIC)} fields can be read without one; put the header back."
                )
            return cells
        count = len(self._columns)
        if not match and line.count(self._delimiter) < (1 if self._row_is_due else count // 2):
            return None
        cells = _cells(line, self._delimiter)
        is_units = not match and "-" in cells and not any(map(str.isdecimal, cells))
        if not cells or is_units or TOTALS.fullmatch(cells[0]):
            return None
        if len(cells) > count or line.count(self._delimiter) < count - 1:
            raise Error(f"the row has {len(cells)} fields, and the header above it has {count}.")
        return cells + [""] * (count - len(cells))


def parse(row: Row) -> list[Finding]:
    options = dict(row)
    untyped = bench_options.untyped_note(options, "the table")
    if untyped and _ROCBLAS_COLUMN in options:
        return ["rocblas-bench's tables state no types, so their rows are not read."]
    return [*bench_options.describe(options), *untyped]


def _cells(line: str, delimiter: str) -> list[str]:
    cells = split_line(line, delimiter)
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _last_word(cell: str) -> str:
    """A first cell without what stands before it: a log's prefix, or a candidate's `[3]:`."""
    return cell.rpartition(" ")[2].rpartition(":")[2]
