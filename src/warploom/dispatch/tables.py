"""Tables of tuned configurations, and their files.

A file holds one card's entries. It is written as JSON, one entry a line: that is YAML too, and
loads a hundred times faster. A file that someone has saved again as block YAML reads the same.
"""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warploom.errors import Error
from warploom.library import Config, Gpu, Problem, from_record, to_record

FORMAT = 1
EQUALITY_FOLDER = "1_LogicYaml"
GRID_FOLDER = "2_GridYaml"
BENCH_FOLDER = "0_Bench"
RESULT_FILES = "result_*.json"
MAX_FILE_BYTES = 64 << 20
MAX_YAML_DEPTH = 16

_TABLE_NAME = re.compile(r".*_sm\d+_\d+sms\.yaml")
_FORMAT_KEY = re.compile(rb"""\bformat["']?\s*:""")


class LaterFormat(Error):
    """A later version of Warploom wrote the file, so it must be neither read nor replaced."""


class Unreadable(Error):
    """The system refused to read the file. It may be whole, so it must not be replaced."""


@dataclass(frozen=True, slots=True)
class CardKind:
    """What identifies a kind of card. Results from different kinds stay apart."""

    name: str
    capability: tuple[int, int]
    sms: int

    @staticmethod
    def of(gpu: Gpu) -> "CardKind":
        return CardKind(gpu.name, gpu.capability, gpu.sms)


@dataclass(frozen=True, slots=True)
class TableEntry:
    """The best configuration found for one problem. `time_us` is a prediction unless `measured`."""

    problem: Problem
    config: Config
    time_us: float
    measured: bool


class Table:
    """One file's entries. Each is decoded when it is first wanted, so loading is quick."""

    def __init__(self, path: Path) -> None:
        self.path = path
        document = read_document(path)
        check_format(path, document)
        try:
            card = document["card"]
            major, minor = card["capability"]
            self.card = CardKind(
                _typed(card["name"], str), (major, minor), _typed(card["sms"], int)
            )
            self._rows: list[Mapping[str, Any]] = _typed(document["entries"], list)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise damaged(path, error) from None
        self._entries: dict[int, TableEntry] = {}
        self.coordinates = functools.cache(self._coordinates)

    def __iter__(self) -> Iterator[TableEntry]:
        return map(self.entry, range(len(self._rows)))

    def _coordinates(self, kind: type[Problem]) -> list[tuple[int, tuple[int, ...]]]:
        """The index and the sizes of each entry of one operator, without decoding any."""
        records = enumerate(row["problem"] for row in self._rows)
        try:
            return [(index, kind.coordinates(r)) for index, r in records if r["op"] == kind.op]
        except (AttributeError, KeyError, TypeError) as error:
            raise damaged(self.path, error) from None

    def find(self, problem: Problem) -> TableEntry | None:
        """The entry for exactly this problem."""
        wanted = problem.coordinates(problem.fields())
        for index, sizes in self.coordinates(type(problem)):
            if sizes == wanted and self.entry(index).problem == problem:
                return self.entry(index)
        return None

    def entry(self, index: int) -> TableEntry:
        if index not in self._entries:
            row = self._rows[index]
            try:
                self._entries[index] = TableEntry(
                    from_record(row["problem"]),
                    config_from_record(row["config"]),
                    _time(row["time_us"]),
                    _typed(row["measured"], bool),
                )
            except (Error, KeyError, OverflowError, TypeError) as error:
                raise damaged(self.path, error, f"entry {index + 1}: ") from None
        return self._entries[index]


def read_tables(folder: Path) -> list[Table]:
    """The tables in one of a tuning folder's two table folders; none if it is missing."""
    return [Table(path) for path in list_files(folder, "*.yaml") if not is_foreign(path)]


def list_files(folder: Path, pattern: str) -> list[Path]:
    """The matching files but hidden ones, such as macOS's `._NAME`; none if there is no folder."""
    try:
        paths = sorted(folder.iterdir())  # `glob` would take a locked folder for an empty one
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise Unreadable(f"cannot read {folder}: {error.strerror}.") from None
    return [path for path in paths if path.match(pattern) and not path.name.startswith(".")]


def is_foreign(path: Path) -> bool:
    """Whether the file has neither a table's name nor a format version, as AMD's logic files."""
    if _TABLE_NAME.fullmatch(path.name):
        return False
    # Dropping zeros lets the search see through UTF-16.
    return _FORMAT_KEY.search(_read_bytes(path).replace(b"\0", b"")) is None


def foreign_note(path: Path) -> str:
    return (
        f"{path} was not written by `warploom tune`: it has no format version. "
        "To tune the problems in a hipBLASLt logic file, pass it to `warploom tune`."
    )


def render_table(card: CardKind, entries: Iterable[TableEntry]) -> str:
    """The text of a table's file."""

    def line(entry: TableEntry) -> str:
        assert math.isfinite(entry.time_us)
        row = {
            "problem": short_record(entry.problem),
            "config": config_record(entry.config),
            "time_us": round(entry.time_us, 3),
            "measured": entry.measured,
        }
        return "  " + json.dumps(row)

    head = f'{{"format": {FORMAT},\n "card": {json.dumps(dataclasses.asdict(card))},\n'
    return head + ' "entries": [\n' + ",\n".join(map(line, entries)) + "\n]}\n"


def short_record(problem: Problem) -> dict[str, Any]:
    """The problem's record without the fields that have their defaults."""
    kept = {"op", *problem.changed_fields()}
    return {name: value for name, value in to_record(problem).items() if name in kept}


def config_record(config: Config) -> dict[str, Any]:
    return {"family": config.family} | config.as_dict()


def config_from_record(record: object) -> Config:
    parameters = dict(_typed(record, dict))
    for name, value in parameters.items():
        _typed(name, str)
        _typed(value, int | str)
    return Config.of(_typed(parameters.pop("family"), str), **parameters)


def check_format(path: Path, document: object) -> None:
    """Refuse a document that is not one of a tuning folder's, or is of a later version."""
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise Error(foreign_note(path))
    if version > FORMAT:
        raise LaterFormat(
            f"{path} has format {version}, and this version of Warploom reads up to {FORMAT}. "
            "Upgrade Warploom, or tune again."
        )


def _typed(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{str(value)[:40]!r} is not of type {getattr(kind, '__name__', kind)}")
    return value


def _time(value: object) -> float:
    if not 0 <= (time_us := float(_typed(value, int | float))) < math.inf:
        raise TypeError(f"{time_us} is not a time")
    return time_us


def damaged(path: Path, error: Exception, where: str = "") -> Error:
    cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
    return Error(f"{path} is damaged: {where}{cause}. Run `warploom tune` again to rewrite it.")


def read_document(path: Path) -> Any:
    """The plain data in one of a tuning folder's files."""
    data = _read_bytes(path)
    if len(data) > MAX_FILE_BYTES:
        raise Error(f"{path} is larger than a tuning file may be, {MAX_FILE_BYTES >> 20} MiB.")
    return parse_document(path, data)


def parse_document(path: Path, data: bytes) -> Any:
    try:
        return json.loads(data)
    except (RecursionError, ValueError):
        return _parse_yaml(path, data)


def _read_bytes(path: Path) -> bytes:
    """The file, or enough of it to show that it is too large."""
    try:
        with path.open("rb") as file:
            return file.read(min(path.stat().st_size, MAX_FILE_BYTES) + 1)
    except OSError as error:
        raise Unreadable(f"cannot read {path}: {error.strerror}.") from None


def _parse_yaml(path: Path, data: bytes) -> Any:
    import yaml

    if b"MinimumRequiredVersion" in data[:1024]:  # how AMD's files start; they are slow to parse
        raise Error(foreign_note(path))
    try:
        depth = 0
        for event in yaml.parse(data, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.AliasEvent) or depth > MAX_YAML_DEPTH:
                raise ValueError(f"a table has no aliases, and at most {MAX_YAML_DEPTH} levels")
        return yaml.safe_load(data)
    except (yaml.YAMLError, ValueError) as error:
        raise damaged(path, ValueError(" ".join(str(error).split()))) from None
