"""What `warploom bench` finds: a row for each problem, each group's score, and their files."""

import contextlib
import csv
import dataclasses
import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TextIO

from warploom.errors import Error
from warploom.files import check_writable
from warploom.library import Problem, from_record, to_record
from warploom.tuning.health import Health

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Row:
    """One problem's times. A result that was wrong has a fault, and no time."""

    problem: Problem
    name: str  # as the user's file spelled it
    group: str = ""
    count: int = 1
    tuned_us: float | None = None
    untuned_us: float | None = None
    constant_us: float | None = None  # with the caller's promise that the weights are constant
    peer_us: float | None = None
    peer: str | None = None
    floor_us: float | None = None  # the least that the card's measured limits allow
    spread: float | None = None  # of the noisiest of our timings and the peer's
    error: float | None = None  # the largest of ours; relative to the reference, by norm
    peer_error: float | None = None
    tuned_config: str | None = None
    untuned_config: str | None = None
    others_us: dict[str, float] = field(default_factory=dict)  # every vendor call that was timed
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The times above are of chained calls. These have a small PyTorch kernel between calls.
    tuned_apart_us: float | None = None
    untuned_apart_us: float | None = None
    peer_apart_us: float | None = None
    others_apart_us: dict[str, float] = field(default_factory=dict)
    beside: list[str] = field(default_factory=list)  # those of the others that never compete

    @property
    def ours_us(self) -> float | None:
        """The tuned time, if the run had tuning folders."""
        return self.tuned_us if self.tuned_config else self.untuned_us

    @property
    def tuned_ratio(self) -> float | None:
        return _over(self.peer_us, self.tuned_us)

    @property
    def untuned_ratio(self) -> float | None:
        return _over(self.peer_us, self.untuned_us)

    @property
    def tuned_apart_ratio(self) -> float | None:
        return _over(self.peer_apart_us, self.tuned_apart_us)

    @property
    def untuned_apart_ratio(self) -> float | None:
        return _over(self.peer_apart_us, self.untuned_apart_us)

    @property
    def constant_ratio(self) -> float | None:
        return _over(self.peer_us, self.constant_us)

    @property
    def of_limit(self) -> float | None:
        return _over(self.floor_us, self.ours_us)


_DERIVED = (
    *("tuned_ratio", "untuned_ratio", "constant_ratio", "of_limit"),
    *("tuned_apart_ratio", "untuned_apart_ratio"),
)
_STORED = tuple(field.name for field in dataclasses.fields(Row))
# Columns that were added later come last, so that the others keep their places in a CSV file.
_COLUMNS = sorted(_STORED + _DERIVED, key=lambda name: "apart" in name or name == "beside")


@dataclass(frozen=True, slots=True)
class Ratios:
    """The geometric mean and the least of some rows' ratios."""

    mean: float
    worst: float

    @staticmethod
    def of(ratios: Iterable[float | None]) -> "Ratios | None":
        known = [ratio for ratio in ratios if ratio is not None]
        return Ratios(statistics.geometric_mean(known), min(known)) if known else None


@dataclass(frozen=True, slots=True)
class Group:
    name: str
    rows: int
    failed: int
    tuned: Ratios | None
    untuned: Ratios | None
    constant: Ratios | None
    of_limit: Ratios | None
    tuned_apart: Ratios | None
    untuned_apart: Ratios | None


def summarise(rows: Sequence[Row]) -> list[Group]:
    """Groups, in the order that they first appear. Every row has the same weight."""
    groups = []
    for name in dict.fromkeys(row.group for row in rows):
        own = [row for row in rows if row.group == name]
        scores = (Ratios.of(getattr(row, ratio) for row in own) for ratio in _DERIVED)
        groups.append(Group(name, len(own), sum(bool(row.faults) for row in own), *scores))
    return groups


class Recorder:
    """Writes each result as it comes, so that a run that is cut short keeps what it measured.

    The files are opened at the first result: a run that is refused leaves earlier ones whole.
    """

    def __init__(self, json_path: Path | None, csv_path: Path | None, command: str) -> None:
        self._paths, self._command = {"json": json_path, "csv": csv_path}, command
        self._files: dict[str, TextIO] = {}
        self._open = contextlib.ExitStack()
        for path in filter(None, self._paths.values()):
            check_writable(path)
        if json_path and csv_path and json_path.resolve() == csv_path.resolve():
            raise Error(f"--json and --csv both name {json_path}. Give each a file of its own.")

    def add(self, result: Row | Health) -> None:
        if not self._files:
            self._begin()
        if isinstance(result, Health):
            self._json({"kind": "health"} | dataclasses.asdict(result))
            return
        record = {name: getattr(result, name) for name in _COLUMNS}
        self._json({"kind": "row"} | record | {"problem": to_record(result.problem)})
        self._csv(_cell(value) for name, value in record.items() if name != "problem")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def _begin(self) -> None:
        for kind, path in self._paths.items():
            if path:
                file = path.open("w", buffering=1, encoding="utf-8", newline="")
                self._files[kind] = self._open.enter_context(file)
        self._json({"kind": "run", "format": FORMAT, "command": self._command})
        self._csv(name for name in _COLUMNS if name != "problem")

    def _json(self, record: dict[str, Any]) -> None:
        if "json" in self._files:
            self._files["json"].write(json.dumps(record, allow_nan=False) + "\n")

    def _csv(self, cells: Iterable[object]) -> None:
        if "csv" in self._files:
            csv.writer(self._files["csv"]).writerow(cells)


@dataclass(frozen=True, slots=True)
class BenchRun:
    command: str
    health: list[Health]  # before the rows and, if the run ended, after them
    rows: list[Row]


def read_run(path: Path) -> BenchRun:
    """Reads what `--json` wrote. A last line that was cut short is left out."""
    whole_lines = path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]
    try:
        head, *records = map(json.loads, whole_lines)
        if head["format"] != FORMAT:
            raise Error(f"{path} has format {head['format']!r}, and this version reads {FORMAT}.")
        health = [_health(record) for record in records if record["kind"] == "health"]
        return BenchRun(head["command"], health, [_row(r) for r in records if r["kind"] == "row"])
    except (ValueError, KeyError, TypeError):
        raise Error(f"{path} is not a file that `warploom bench --json` wrote.") from None


def _health(record: dict[str, Any]) -> Health:
    values = (record[field.name] for field in dataclasses.fields(Health))
    return Health(*(tuple(v) if isinstance(v, list) else v for v in values))  # type: ignore[arg-type]


def _row(record: dict[str, Any]) -> Row:
    values = {name: record[name] for name in record.keys() & _STORED if name != "problem"}
    return Row(from_record(record["problem"]), **values)


def _cell(value: object) -> object:
    if isinstance(value, dict):
        value = [f"{name}={time_us:.5g}" for name, time_us in value.items()]
    if isinstance(value, list):
        value = "; ".join(value)
    if isinstance(value, float):
        return f"{value:.5g}"
    # A spreadsheet would run such a cell as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith((*"=+-@\t\r",)) else value


def _over(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None
