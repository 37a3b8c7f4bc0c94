"""What the readers find, and the tally that merges it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from warploom.errors import Error
from warploom.library import Problem
from warploom.operators.matmul.problem import Matmul

MAX_DISTINCT = 250_000


class TooMany(Error):
    """The workload is past `MAX_DISTINCT`, whatever its last line holds."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A problem that we can run, and how often the workload calls it."""

    problem: Problem
    count: int = 1
    spelled: str = ""  # the sizes as the file had them, such as "TN M=768 N=48 K=320"
    name: str = ""
    group: str = ""
    source: str = ""  # "file:line" of its first appearance
    column_major: bool = False  # `spelled` follows BLAS, so its M is the problem's n
    split_k: tuple[int, ...] = (0,)  # the splits to try; 0 is our own choice


@dataclass(frozen=True, slots=True)
class Skipped:
    """A call that is well formed, but that no operator can run."""

    spelled: str
    reason: str
    count: int = 1
    source: str = ""

    def __str__(self) -> str:
        calls = f" ({self.count} calls)" if self.count > 1 else ""
        return f"{self.source}: skipped {self.spelled}{calls}: {self.reason}"


@dataclass(frozen=True, slots=True)
class TemplateOptions:
    """Which stages a template runs and how it times them. None leaves the choice to the tuner."""

    bench: bool = True
    create_logic: bool = True
    update_grid: bool = True
    cold_iterations: int | None = None
    iterations: int | None = None
    rotating_mib: int | None = None  # 0 turns rotation off
    algo_method: Literal["all", "heuristic"] | None = None
    requested_solutions: int | None = None
    device: int | None = None


@dataclass(frozen=True, slots=True)
class Workload:
    """Distinct problems in the order of their first appearance, and all that was left out."""

    entries: tuple[Entry, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    notes: tuple[str, ...] = ()
    settings: TemplateOptions | None = None

    def warnings(self) -> list[str]:
        """What the user should be told, one line each."""
        return [*self.notes, *map(str, self.skipped)]


# A reader turns one line or row into findings. A string is a note for the user.
Finding = Entry | Skipped | str


class Tally:
    """Merges findings as they come, in memory that follows the distinct ones.

    hipBLASLt can log one call in several forms. Each form is a `view`, and for each size and
    type only the view that saw the most calls is kept; of equals, the first by name.
    """

    def __init__(self) -> None:
        self._first: dict[tuple[str, Hashable], Entry | Skipped] = {}
        self._counts: Counter[tuple[str, Hashable]] = Counter()
        self._notes: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._first) + len(self._notes)

    def add(
        self, findings: Iterable[Finding], source: str = "", times: int = 1, view: str = ""
    ) -> None:
        for finding in findings:
            if isinstance(finding, str):
                self._notes.setdefault(finding, source)
                continue
            key = view, _identity(finding)
            first = self._first.get(key)
            if first is None:
                self._first[key] = replace(finding, source=source) if source else finding
            elif isinstance(first, Entry) and isinstance(finding, Entry):
                self._first[key] = _combined(first, finding)
            self._counts[key] += finding.count * times
        if len(self) > MAX_DISTINCT:
            raise TooMany(
                f"the workload has more than {MAX_DISTINCT:,} distinct problems, which is the "
                "limit. Split it into parts."
            )

    def workload(self, settings: TemplateOptions | None = None) -> Workload:
        calls: defaultdict[Hashable, Counter[str]] = defaultdict(Counter)
        for key, first in self._first.items():
            if view := key[0]:
                calls[_outline(first)][view] += self._counts[key]
        kept = {size: max(sorted(views), key=views.__getitem__) for size, views in calls.items()}
        merged = self
        if kept:
            merged = Tally()
            for key, first in self._first.items():
                if key[0] in ("", kept.get(_outline(first))):
                    merged.add([replace(first, count=self._counts[key])])
        found = [replace(first, count=merged._counts[key]) for key, first in merged._first.items()]
        return Workload(
            tuple(item for item in found if isinstance(item, Entry)),
            tuple(item for item in found if isinstance(item, Skipped)),
            tuple(f"{source}: {note}" if source else note for note, source in self._notes.items()),
            settings,
        )


def merge(workloads: Iterable[Workload]) -> Workload:
    """One workload that holds them all. The first that has settings gives them."""
    tally, settings = Tally(), None
    for workload in workloads:
        tally.add([*workload.entries, *workload.skipped, *workload.notes])
        settings = settings or workload.settings
    return tally.workload(settings)


def _identity(finding: Entry | Skipped) -> Hashable:
    return finding.problem if isinstance(finding, Entry) else (finding.spelled, finding.reason)


def _outline(finding: Entry | Skipped) -> Hashable:
    """What all of hipBLASLt's forms agree on. Some leave out the epilogue or the strides."""
    if isinstance(finding, Entry) and isinstance(finding.problem, Matmul):
        return finding.spelled, finding.problem.a, finding.problem.b, finding.problem.out
    return finding.spelled


def _combined(first: Entry, later: Entry) -> Entry:
    if (first.name, first.group, first.split_k) == (later.name, later.group, later.split_k):
        return first
    return replace(
        first,
        name=first.name or later.name,
        group=first.group or later.group,
        split_k=tuple(sorted({*first.split_k, *later.split_k})),
    )
