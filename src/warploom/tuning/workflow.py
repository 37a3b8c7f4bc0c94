"""The three stages of hipBLASLt's find_exact: Bench, CreateLogic and UpdateGrid."""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from warploom import dispatch, workloads
from warploom.dispatch.tables import EQUALITY_FOLDER, GRID_FOLDER, CardKind, TableEntry
from warploom.library import spell
from warploom.tuning import regrid
from warploom.tuning.budget import prioritise
from warploom.tuning.folder import Folder
from warploom.tuning.library import Library
from warploom.tuning.local import Executor
from warploom.tuning.results import Method, Result, Task
from warploom.tuning.search import stamp


def method_of(settings: workloads.TemplateOptions | None) -> Method:
    """What a template's TestConfig asks for."""
    if settings is None:
        return Method()
    return Method(
        exhaustive=settings.algo_method == "all",
        requested=settings.requested_solutions,
        cold_iterations=settings.cold_iterations,
        iterations=settings.iterations,
        rotating_bytes=None if settings.rotating_mib is None else settings.rotating_mib << 20,
    )


def tasks_of(entries: Sequence[workloads.Entry], method: Method) -> list[Task]:
    """A task for each entry that can be timed, and a warning for each of the others."""
    tasks = []
    for entry in entries:
        spelled = entry.spelled or spell(entry.problem)
        if getattr(entry.problem, "epilogue", None):
            message = f"not tuning {spelled}: a file cannot hold its epilogue function."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        else:
            name = " ".join(word for word in (entry.group, entry.name) if word)
            tasks.append(Task(entry.problem, entry.count, spelled, name, entry.split_k, method))
    return tasks


def split_finished(
    tasks: Sequence[Task], folder: Folder, executor: Executor, library: Library
) -> tuple[list[Result], list[Task]]:
    """The earlier results that still stand, given today's counts and names, and the other tasks."""
    finished, unfinished = [], []
    folder.refresh()
    for task in tasks:
        standing = [
            old
            for worker in executor.workers
            if (old := folder.results.get((CardKind.of(worker.gpu), task.problem))) and old.winner
            if old.measured > worker.measures
            or (old.measured == worker.measures and old.stamp == stamp(task, library))
        ]
        if not standing:
            unfinished.append(task)
            continue
        old = standing[0]
        new = dataclasses.replace(old, count=task.count, spelled=task.spelled, name=task.name)
        finished.append(old if new == old else folder.save(new))
    return finished, unfinished


def bench(
    tasks: Sequence[Task],
    folder: Folder,
    executor: Executor,
    library: Library,
    budget_s: float | None = None,
) -> Iterator[Result]:
    """Searches each problem, and yields its result once that is on disk."""
    for result in executor.run(prioritise(tasks, library, executor.workers, budget_s), budget_s):
        folder.save(result)
        yield result


def create_logic(folder: Folder) -> list[Path]:
    """Turns every winner in `0_Bench`, from earlier runs too, into an equality entry."""
    winners: dict[CardKind, list[TableEntry]] = defaultdict(list)
    with folder.current_results() as results:
        for result in results:
            if result.entry:
                winners[result.card].append(result.entry)
        return [folder.merge(EQUALITY_FOLDER, card, entries) for card, entries in winners.items()]


def update_grid(
    folder: Folder,
    executor: Executor,
    library: Library,
    method: Method,
    budget_s: float | None = None,
) -> int:
    """Offers each measured winner to its grid point. Returns how many points changed."""
    changed = 0
    for gpu in dict.fromkeys(worker.gpu for worker in executor.workers if worker.measures):
        card = CardKind.of(gpu)
        lookup = dispatch.Lookup([folder.path], library)
        own = [result for result in folder.results.values() if result.card == card]
        own.sort(key=lambda result: -result.count * (result.score.time_us if result.score else 0))
        tasks, points = regrid.challenges(
            own, lookup, gpu, dataclasses.replace(method, vendor=False)
        )
        if budget_s is None or budget_s > 0:
            points += regrid.victories(r for r in executor.run(tasks, budget_s) if r.card == card)
        if points:
            folder.merge(GRID_FOLDER, card, points)
        changed += len(points)
    return changed
