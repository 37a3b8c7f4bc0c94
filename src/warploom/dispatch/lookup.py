"""Look-up: the user's equality entries, the shipped ones, the grid, then the cost model."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from warploom.dispatch import tables
from warploom.dispatch.grid import TunedPoints, distance
from warploom.dispatch.tables import (
    BENCH_FOLDER,
    EQUALITY_FOLDER,
    GRID_FOLDER,
    RESULT_FILES,
    CardKind,
    Table,
    TableEntry,
    read_tables,
)
from warploom.errors import Error
from warploom.library import Config, Gpu, Problem, spell

SHIPPED = Path(__file__).parent / "shipped"

# A point's configuration is kept unless the cost model likes it this much less at the problem's
# size than at the point's. That happens when the tiles stop filling the card's last wave. The
# further the point, the less of the model's error there is taken to hold here.
MAX_REGRET = 1.03
POINTS_TRIED = 3

Source = Literal["user", "shipped", "grid", "model"]


class Model(Protocol):
    """The families' candidates and estimates. The module `library.families` is the real one."""

    def candidates(self, problem: Problem, gpu: Gpu, split_k: int = 0) -> list[Config]: ...

    def estimate(self, problem: Problem, config: Config, gpu: Gpu) -> float: ...


@dataclass(frozen=True, slots=True)
class Choice:
    """A configuration and why it was chosen. `predicted`: no measurement stands behind it."""

    config: Config
    source: Source
    reason: str
    predicted: bool
    table: Path | None = None


class Lookup:
    """The choices that some tuning folders, the shipped tables and a cost model give."""

    def __init__(
        self,
        folders: Sequence[Path],
        model: Model,
        shipped: Path = SHIPPED,
        ranked: Callable[[Problem, Gpu], list[Config]] | None = None,
    ) -> None:
        """`ranked` is a quicker way to the model's candidates."""
        self.model = model
        self._equality: list[tuple[Source, Table]] = []
        self._grid_tables: list[Table] = []
        for folder in folders:
            _check_folder(folder)
            self._equality += [("user", table) for table in _whole(folder / EQUALITY_FOLDER)]
            self._grid_tables += _whole(folder / GRID_FOLDER)
        self._equality += [("shipped", table) for table in read_tables(shipped / EQUALITY_FOLDER)]
        self._grid_tables += read_tables(shipped / GRID_FOLDER)
        self._grid = functools.cache(lambda card: TunedPoints(self._grid_tables, card))
        self._ranked = functools.lru_cache(1024)(ranked or model.candidates)
        self._from_grid = functools.lru_cache(1024)(self._ask_grid)

    def choices(self, problem: Problem, gpu: Gpu) -> Iterator[Choice]:
        """Every answer, best first. An equality entry is given even if it has gone stale."""
        card = CardKind.of(gpu)
        entries = [
            (entry, source, table)
            for source, table in self._equality
            if table.card == card and (entry := table.find(problem))
        ]
        yield from (_equal(*found) for found in entries if found[0].measured)
        for table in self._grid_tables:
            if table.card == card and (entry := table.find(problem)) and entry.measured:
                yield _equal(entry, "grid", table)
        yield from (_equal(*found) for found in entries if not found[0].measured)

        bucket = problem.bucket()
        near = self._from_grid(bucket, gpu)
        if near and self.refusal(problem, near.config, gpu) is None:
            yield near
        for sized in dict.fromkeys((bucket, problem)):
            for config in self._ranked(sized, gpu):
                if self.refusal(problem, config, gpu) is None:
                    yield Choice(config, "model", "the cost model's best estimate", predicted=True)

    @property
    def user_tables(self) -> list[Table]:
        return [table for source, table in self._equality if source == "user"]

    def refusal(self, problem: Problem, config: Config, gpu: Gpu) -> Error | None:
        """Why the configuration cannot serve the problem, if it cannot."""
        try:
            self.model.estimate(problem, config, gpu)
        except Error as error:
            return error
        return None

    def grid_point(self, problem: Problem, gpu: Gpu) -> TableEntry | None:
        """The grid's nearest point to the problem."""
        points = self._grid(CardKind.of(gpu)).near(problem.bucket())
        return next((entry for entry, _ in points), None)

    def entries(self, gpu: Gpu) -> Iterator[TableEntry]:
        """Every entry that can be an exact hit on this card."""
        for table in [*(table for _, table in self._equality), *self._grid_tables]:
            if table.card == CardKind.of(gpu):
                yield from table

    def _ask_grid(self, problem: Problem, gpu: Gpu) -> Choice | None:
        seen: set[Problem] = set()
        for entry, table in self._grid(CardKind.of(gpu)).near(problem):
            if entry.problem in seen:
                continue
            if len(seen) == POINTS_TRIED:
                break
            seen.add(entry.problem)
            if self._carries_over(entry, problem, gpu):
                how = "measured" if entry.measured else "predicted"
                reason = f"{how} best at a nearby grid point, {spell(entry.problem)}"
                reason += f", on {table.card.name}"
                return Choice(entry.config, "grid", reason, not entry.measured, table.path)
        return None

    def _carries_over(self, point: TableEntry, problem: Problem, gpu: Gpu) -> bool:
        def regret(at: Problem) -> float:
            best = self.model.estimate(at, self._ranked(at, gpu)[0], gpu)
            return self.model.estimate(at, point.config, gpu) / max(best, 1e-9)

        trust = 1 / max(1.0, distance(point.problem, problem))
        try:
            here = regret(problem)
            return here <= MAX_REGRET or here <= MAX_REGRET * regret(point.problem) ** trust
        except Error:
            return False


def _check_folder(folder: Path) -> None:
    """Refuse a folder that `tune` never wrote to, and name other programs' files in one it did."""
    parts = [folder / EQUALITY_FOLDER, folder / GRID_FOLDER]
    paths = [path for part in parts for path in tables.list_files(part, "*.yaml")]
    if not any(part.is_dir() for part in parts):
        raise Error(
            f"{folder} is not a tuning folder: it has no {EQUALITY_FOLDER}. Name the "
            "folder that was given to `warploom tune -o`, or unset WARPLOOM_TUNING."
        )
    if foreign := list(filter(tables.is_foreign, paths)):
        if foreign == paths and not tables.list_files(folder / BENCH_FOLDER, RESULT_FILES):
            Table(foreign[0])  # raises, with the reason why it is no table
        note = f"{tables.foreign_note(foreign[0])} It is left out."
        warnings.warn(note, RuntimeWarning, stacklevel=2)


def _whole(folder: Path) -> list[Table]:
    """A user's tables with every entry decoded, so that damage shows at once."""
    found = read_tables(folder)
    for table in found:
        list(table)
    return found


def _equal(entry: TableEntry, source: Source, table: Table) -> Choice:
    how = "measured" if entry.measured else "predicted"
    reason = f"an entry for exactly this problem: {entry.time_us:.2f} us {how} on {table.card.name}"
    return Choice(entry.config, source, reason, not entry.measured, table.path)
