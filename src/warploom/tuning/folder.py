"""A tuning folder. Every file is written whole or not at all, so a killed run loses no result."""

import hashlib
import json
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from warploom import dispatch
from warploom.dispatch.tables import (
    EQUALITY_FOLDER,
    GRID_FOLDER,
    Card,
    Entry,
    LaterFormat,
    Table,
    render_table,
    short_record,
)
from warploom.errors import Error
from warploom.files import write_whole
from warploom.library import Problem
from warploom.tuning.records import read_result, render_result
from warploom.tuning.results import Result

BENCH_FOLDER = "0_Bench"
REPORT = "report.html"

Key = tuple[Card, Problem]


class Folder:
    """`results` holds what was in `0_Bench` at the start, and what has been saved since."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results: dict[Key, Result] = {}
        for file in sorted((path / BENCH_FOLDER).glob("result_*.json")):
            try:
                result = read_result(file)
            except LaterFormat:
                raise
            except Error as error:
                warnings.warn(str(error), RuntimeWarning, stacklevel=2)
            else:
                self.results[result.card, result.problem] = result

    def create(self) -> None:
        try:
            for name in (BENCH_FOLDER, EQUALITY_FOLDER, GRID_FOLDER):
                (self.path / name).mkdir(parents=True, exist_ok=True)
            with self._lock():
                pass
        except OSError as error:
            raise Error(
                f"cannot write a tuning folder at {self.path}: {error.strerror}. Choose another."
            ) from None

    def save(self, result: Result) -> Result:
        """Returns the result that now stands: no failure or prediction displaces a measurement."""
        key = result.card, result.problem
        old = self.results.get(key)
        if old and _standing(old) > _standing(result):
            return old
        name = f"result_{_file_name(dispatch.spell(result.problem))}_{_digest(*key)}.json"
        write_whole(self.path / BENCH_FOLDER / name, render_result(result))
        self.results[key] = result
        return result

    def merge(self, table_folder: str, card: Card, entries: Iterable[Entry]) -> Path:
        """Puts entries in the card's table. A prediction never replaces a measurement."""
        path = self.path / table_folder / table_name(card)
        with self._lock():
            merged = {entry.problem: entry for entry in _entries_in(path)}
            for entry in entries:
                if entry.measured or not merged.get(entry.problem, entry).measured:
                    merged[entry.problem] = entry
            write_whole(path, render_table(card, merged.values()))
        return path

    def set_aside_if_damaged(self, table_folder: str, card: Card) -> None:
        with self._lock():
            _entries_in(self.path / table_folder / table_name(card))

    def _lock(self) -> FileLock:
        return FileLock(self.path / ".lock")


def table_name(card: Card) -> str:
    major, minor = card.capability
    return f"{_file_name(card.name)}_sm{major}{minor}_{card.sms}sms.yaml"


def _entries_in(path: Path) -> list[Entry]:
    """A damaged table is renamed, so that it stops no look-up and its text is not lost."""
    if not path.exists():
        return []
    try:
        return list(Table(path))
    except LaterFormat:
        raise
    except Error:
        aside = path.replace(path.with_suffix(".damaged"))
        message = f"{path} was damaged. It is now {aside.name}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return []


def _standing(result: Result) -> tuple[bool, bool]:
    return result.winner is not None, result.measured


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:100]


def _digest(card: Card, problem: Problem) -> str:
    text = json.dumps([card.name, card.capability, card.sms, short_record(problem)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:10]
