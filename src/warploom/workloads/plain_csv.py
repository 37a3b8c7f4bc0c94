"""The plain CSV: a header, then one problem a row. `csv_row` gives the columns their meaning."""

import csv
import functools
import io
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from warploom.errors import Error
from warploom.files import write_whole
from warploom.workloads import csv_row, fields
from warploom.workloads.fields import LocatedError, located, quote
from warploom.workloads.text import TOTALS, Lines, cut_note, split_line
from warploom.workloads.workload import Entry, Finding, Tally, Workload

_DELIMITERS = ",;\t|"
_ALIASES = {
    "type": "dtype",
    "data_type": "dtype",
    "precision": "dtype",
    "out": "out_dtype",
    "batch_size": "batch",
    "batch_count": "batch",
    "calls": "count",
    "call_count": "count",
    "in_ch": "in_channels",
    "out_ch": "out_channels",
    "kernel_size": "filter",
}
# Unless an operator has such a column, m, n and k beside it may be column-major. We cannot tell.
_TRANSPOSES = frozenset(("a_t", "b_t", "trans_a", "trans_b", "transa", "transb"))
_EMPTY_LAST_CELL = "the file ends in an empty cell, which takes its default. Was it cut short?"
_SHORT_ONLY_ROW = "the only row is shorter than the header and has no line end. Was it cut short?"
_ROWS_IN_A_CELL = "a quoted cell holds lines that look like rows, and they are not read as rows."
_REMEMBERED_ROWS = 4096


@dataclass(frozen=True)
class Header:
    delimiter: str
    spellings: tuple[str, ...]
    columns: tuple[str, ...]

    @functools.cached_property
    def known(self) -> set[str]:
        """The columns of the operators that it can state, or nothing if it can state none."""
        kinds = csv_row.stated(self.columns)
        return csv_row.columns(kinds) if kinds else set()


def header(line: str) -> Header | None:
    """The line as a header, complete or not, if it names at least two of our columns."""
    for delimiter in _DELIMITERS:
        if delimiter in line and (found := _header(split_line(line, delimiter), delimiter)):
            return found
    return None


def _header(cells: list[str], delimiter: str) -> Header | None:
    names = [re.sub(r"[\s-]+", "_", cell.lstrip("#").strip().lower()) for cell in cells]
    present = set(names)
    columns = tuple(
        name if _ALIASES.get(name) in present else _ALIASES.get(name, name) for name in names
    )
    if len(csv_row.columns().intersection(columns)) < 2:
        return None
    return Header(delimiter, tuple(cell.strip() for cell in cells), columns)


def read(path: str, lines: Lines, first: Header, number: int) -> Workload:
    """The table whose header was line `number`. `lines` holds what follows it."""
    tally, current = Tally(), first
    parsed: dict[tuple[str, ...], list[Finding]] = {}
    with located(f"{path}:{number}"):
        tally.add(_check(first), f"{path}:{number}")
    above: tuple[str, ...] = ()
    for source, cells, is_ended in _rows(path, lines, first.delimiter):
        with located(source):
            is_data = not cells[0].startswith("#")
            if is_data and not is_ended and _is_cut(cells, above):
                tally.add([cut_note(first.delimiter.join(cells))], source)
                continue
            if is_data and not is_ended and not cells[-1] and any(above[len(cells) - 1 :]):
                tally.add([_EMPTY_LAST_CELL], source)
            may_be_cut = is_data and not is_ended and cells[-1].isdecimal()
            if may_be_cut and not above and current.known & set(current.columns[len(cells) :]):
                tally.add([_SHORT_ONLY_ROW], source)
            above = cells if is_data else above
            if (findings := parsed.get(cells)) is None:
                # Tables that were joined end to end each keep their header.
                if (again := _header(list(cells), first.delimiter)) and again.known:
                    current, parsed, above = again, {}, ()
                    tally.add(_check(again), source)
                    continue
                if len(parsed) > _REMEMBERED_ROWS:
                    parsed.clear()
                findings = parsed[cells] = _parse(current, cells)
            tally.add(findings, source)
    workload = tally.workload()
    if not workload.entries and not workload.skipped:
        tally.add(["the table has no rows."], f"{path}:{number}")
    return tally.workload()


def _check(found: Header) -> list[Finding]:
    """Refuse a header that cannot be read, and note the columns that are left out."""
    if not found.known:
        kind = csv_row.likeliest(found.columns)
        missing = next(name for name in kind.required() if name not in found.columns)
        raise Error(
            f"the header has no column {missing}. A row of {kind.op} needs "
            f"{', '.join(kind.required())}. This line was taken for the header: "
            f"{quote(found.delimiter.join(found.spellings))}."
        )
    notes: list[Finding] = []
    for spelling, name in zip(found.spellings, found.columns, strict=True):
        if name in _TRANSPOSES and name not in found.known:
            raise Error(
                f"the column {quote(spelling)} leaves open whether sizes are row-major. For "
                "row-major sizes use a layout column (nt, nn, tn, tt); for BLAS's, name the "
                "columns transA and transB."
            )
        if name in found.known and found.columns.count(name) > 1:
            raise Error(f"the header has the column {name} twice.")
        if name and name not in found.known:
            hint = fields.suggestion(name, found.known)
            notes.append(f"the unknown column {quote(spelling)} is ignored.{hint}")
    return notes


def _is_cut(last: tuple[str, ...], above: tuple[str, ...]) -> bool:
    """Whether a row with no line end stops before the last cell that the row above fills."""
    return any(above[len(last) :])


def _rows(path: str, lines: Lines, delimiter: str) -> Iterator[tuple[str, tuple[str, ...], bool]]:
    """Each row that holds anything: where it starts, its cells, and whether it has a line end."""
    taken: list[str] = []  # the lines of the present row; a quoted cell may hold several

    def row_lines() -> Iterator[str]:
        yield taken[0]
        for _, line in lines:
            taken.append(line)
            yield line

    for number, line in lines:
        source, taken[:] = f"{path}:{number}", [line]
        # Only a strict reader notices a quote that was never closed, and has swallowed later rows.
        reader = csv.reader(row_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            # A quote in a comment opens nothing.
            row = line.split(delimiter) if line.lstrip().startswith("#") else next(reader, [])
        except csv.Error as error:
            # It also refuses text after a closing quote, which within one line is harmless.
            is_harmless = len(taken) == 1 and line.count('"') % 2 == 0
            row = split_line(line, delimiter) if is_harmless else []
            if not row:
                raise LocatedError(
                    f"{source}: the row is not valid CSV ({error}). Check its quotes."
                ) from None
        cells = tuple(cell.strip() for cell in row)
        # A rule, like the one under a Markdown header, is as good as a blank row.
        if any(cell.strip("-=:") for cell in cells):
            yield source, cells, taken[-1].endswith("\n")


def _parse(found: Header, cells: tuple[str, ...]) -> list[Finding]:
    width = len(found.columns)
    if cells[0].startswith("#"):
        # It might be a row after all, with a name like "#1" or a spreadsheet's "#REF!".
        is_full = len(cells) >= width
        return ["rows that start with # are comments, and are left out."] if is_full else []
    if TOTALS.fullmatch(next(filter(None, cells))):
        return ["a row that starts with Total is left out."]
    if surplus := [cell for cell in cells[width:] if cell]:
        raise Error(
            f"the row has more cells than the header's {width}, from {quote(surplus[0])} on. "
            f"Put quotes around a cell that holds {found.delimiter!r}."
        )
    named = {}
    for name, cell in zip(found.columns, cells, strict=False):
        if name in csv_row.TEXT and cell:
            is_marked = cell.startswith("'") and _needs_apostrophe(cell)
            named[name] = unicodedata.normalize("NFC", cell[1:] if is_marked else cell)
        elif name in found.known and cell not in ("", "-"):
            named[name] = cell
    if named.keys() <= {*csv_row.TEXT} or sum(map(bool, cells)) == 1:
        shown = quote(found.delimiter.join(filter(None, cells)))
        raise Error(
            f"the row {shown} has no sizes. Cells are split at {found.delimiter!r}, as in the "
            "header; start a comment with #."
        )
    is_garbled = any("\ufffd" in named.get(name, "") for name in csv_row.TEXT)
    notes = ["a label has bytes outside the file's encoding. Save it as UTF-8."] * is_garbled
    later_lines = (line for cell in cells for line in cell.split("\n")[1:])
    if any(line.count(found.delimiter) >= width - 1 for line in later_lines):
        notes.append(_ROWS_IN_A_CELL)
    return [*csv_row.parse(named), *notes]


def _needs_apostrophe(text: str) -> bool:
    """Whether a spreadsheet would run the text as a formula, or we would pass over its row."""
    bare = text.lstrip("'")
    return bare.startswith((*"=+-@#", "```")) or bare[:1].isspace() or bool(TOTALS.fullmatch(bare))


def write_csv(path: str | os.PathLike[str], entries: Iterable[Entry]) -> None:
    """Write the entries as a plain CSV that `read` gives back. It appears whole or not at all."""
    rows = []
    for entry in entries:
        row = csv_row.cells_of(entry.problem)
        row |= {"name": entry.name, "group": entry.group, "count": entry.count}
        for name in csv_row.TEXT:
            if _needs_apostrophe(text := str(row.get(name, ""))):
                row[name] = f"'{text}"
        rows.append({name: cell for name, cell in row.items() if cell != ""})
    used = {"op", "count"}.union(*rows) if rows else {"m", "n", "k"}
    # Text is always quoted where a spreadsheet might split it at another delimiter.
    risky = any(
        re.search("[;\t\r]", str(row.get(name, ""))) for row in rows for name in csv_row.TEXT
    )
    table = io.StringIO()
    writer = csv.DictWriter(
        table,
        [name for name in csv_row.written_order() if name in used],
        lineterminator="\n",
        quoting=csv.QUOTE_NONNUMERIC if risky else csv.QUOTE_MINIMAL,
    )
    writer.writeheader()
    writer.writerows(rows)
    try:
        write_whole(path, table.getvalue())
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}.") from None
