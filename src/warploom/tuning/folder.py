"""A tuning folder. Every file is written whole or not at all, so a killed run loses no result."""

import contextlib
import hashlib
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock

from warploom.dispatch.tables import (
    BENCH_FOLDER,
    EQUALITY_FOLDER,
    GRID_FOLDER,
    RESULT_FILES,
    CardKind,
    LaterFormat,
    Table,
    TableEntry,
    Unreadable,
    is_foreign,
    list_files,
    render_table,
    short_record,
)
from warploom.errors import Error
from warploom.files import check_writable, write_whole
from warploom.library import Problem, spell
from warploom.tuning.records import read_result, render_result
from warploom.tuning.results import Result

Key = tuple[CardKind, Problem]


class Folder:
    """`results` holds what `0_Bench` had at the last `refresh`, and what has been saved since.

    Several tuners may share a folder, so each write looks at the disk again, under the lock.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results: dict[Key, Result] = {}
        self._files: dict[Key, Path] = {}
        self._damaged: set[Path] = set()
        self._lock = FileLock(path / ".warploom.lock")
        self.refresh()

    def refresh(self) -> None:
        """Takes in what other tuners have saved."""
        self.results, self._files = {}, {}
        for file in list_files(self.path / BENCH_FOLDER, RESULT_FILES):
            if result := self._read(file):
                key = result.card, result.problem
                if _standing(result) >= _standing(self.results.get(key)):
                    self.results[key], self._files[key] = result, file

    @contextlib.contextmanager
    def current_results(self) -> Iterator[list[Result]]:
        """Every tuner's results. None can be saved until the block ends."""
        with self._lock:
            self.refresh()
            yield list(self.results.values())

    def create(self) -> None:
        """Makes the folder, or checks that what it holds will let it serve."""
        try:
            for name in (BENCH_FOLDER, EQUALITY_FOLDER, GRID_FOLDER):
                (self.path / name).mkdir(parents=True, exist_ok=True)
            self.set_damaged_aside()
        except OSError as error:
            raise Error(
                f"cannot write a tuning folder at {self.path}: {error.strerror}. Choose another."
            ) from None
        for name in (BENCH_FOLDER, EQUALITY_FOLDER, GRID_FOLDER):
            check_writable(self.path / name / ".probe")

    def save(self, result: Result) -> Result:
        """Returns the result that now stands: no failure or prediction displaces a measurement."""
        key = result.card, result.problem
        name = f"result_{_file_name(spell(result.problem))}_{_digest(*key)}.json"
        file = self._files.setdefault(key, self.path / BENCH_FOLDER / name)
        with self._lock:
            old = self._read(file) if file.exists() else None
            if old and _standing(old) > _standing(result):
                result = old
            else:
                write_whole(file, render_result(result))
        self.results[key] = result
        return result

    def merge(self, table_folder: str, card: CardKind, entries: Iterable[TableEntry]) -> Path:
        """Puts entries in the card's table. A prediction never replaces a measurement."""
        path = self.path / table_folder / table_name(card)
        with self._lock:
            merged = {entry.problem: entry for entry in _entries_in(path)}
            for entry in entries:
                if entry.measured or not merged.get(entry.problem, entry).measured:
                    merged[entry.problem] = entry
            write_whole(path, render_table(card, merged.values()))
        return path

    def set_damaged_aside(self) -> None:
        """Renames each table, of any card, that would stop the folder from serving."""
        with self._lock:
            for table_folder in (EQUALITY_FOLDER, GRID_FOLDER):
                for path in list_files(self.path / table_folder, "*.yaml"):
                    if not is_foreign(path):
                        _entries_in(path)

    def _read(self, file: Path) -> Result | None:
        try:
            return read_result(file)
        except (LaterFormat, Unreadable):
            raise
        except Error as error:
            if file not in self._damaged:
                self._damaged.add(file)
                warnings.warn(str(error), RuntimeWarning, stacklevel=2)
            return None


def table_name(card: CardKind) -> str:
    major, minor = card.capability
    return f"{_file_name(card.name)}_sm{major}{minor}_{card.sms}sms.yaml"


def _entries_in(path: Path) -> list[TableEntry]:
    """A damaged table is renamed, so that it stops no look-up and its text is not lost."""
    if not path.exists():
        return []
    try:
        return list(Table(path))
    except (LaterFormat, Unreadable):
        raise
    except Error:
        names = (path.with_suffix(f".damaged{number or ''}") for number in itertools.count())
        aside = path.replace(next(name for name in names if not name.exists()))
        message = f"{path} was damaged. It is now {aside.name}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return []


def _standing(result: Result | None) -> tuple[bool, ...]:
    return (result.winner is not None, result.measured) if result else ()


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:100]


def _digest(card: CardKind, problem: Problem) -> str:
    text = json.dumps([card.name, card.capability, card.sms, short_record(problem)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:10]
