"""One run of the tuner as a terminal sees it: the stages in order, their progress, a summary."""

import contextlib
import dataclasses
import os
import shlex
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from warploom import dispatch, workloads
from warploom.cli.terminal import counted, err, gpu_named, in_groups, out, print_columns, warn
from warploom.dispatch.tables import BENCH_FOLDER
from warploom.errors import Error, printable
from warploom.tuning import summary, workflow
from warploom.tuning.cluster import DaskExecutor
from warploom.tuning.compilers import usable_cores
from warploom.tuning.folder import Folder
from warploom.tuning.library import Library
from warploom.tuning.local import Executor, LocalExecutor
from warploom.tuning.precompile import precompile
from warploom.tuning.report import write_report
from warploom.tuning.results import Result, Score, Task

FAILED = 1
INTERRUPTED = 130


@dataclass(frozen=True, slots=True)
class Options:
    gpu: str | None = None
    budget_s: float | None = None
    jobs: int | None = None
    device: int | None = None
    exhaustive: bool = False
    vendor: bool = True
    grid: bool = True
    again: bool = False
    time_limit_s: float = 10.0
    precompile_rows: int | None = None
    scheduler: str | None = None
    groups: tuple[str, ...] = ()


def run(
    files: Sequence[Path], output: Path, options: Options, library: Library | None = None
) -> int:
    """Returns the exit status."""
    library = library or Library()
    workload = workloads.read(files)
    warn(*workload.warnings())
    settings = workload.settings
    method = workflow.method_of(settings)
    method = dataclasses.replace(
        method,
        exhaustive=method.exhaustive or options.exhaustive,
        vendor=options.vendor,
        time_limit_s=options.time_limit_s,
    )
    tasks = workflow.tasks_of(in_groups(workload.entries, options.groups), method)
    create_logic = settings is None or settings.create_logic
    update_grid = options.grid and (settings is None or settings.update_grid)
    if os.pathsep in str(output):
        raise Error(
            f"WARPLOOM_TUNING could not name {output}, since {os.pathsep!r} separates its folders. "
            "Choose another name."
        )
    folder = Folder(output)
    if settings and not settings.bench and not tasks and not folder.results:
        raise Error(
            f"the template has no Bench stage, and {output / BENCH_FOLDER} has no earlier results. "
            "Add Bench, or name the folder of an earlier run."
        )
    if not tasks and not folder.results:
        err.print(f"There is nothing to tune, so {output} was not written.")
        return 0
    device = options.device if options.device is not None else settings and settings.device
    began, status = time.monotonic(), 0
    with (
        _termination_interrupts(),
        contextlib.closing(_executor(library, device or 0, options)) as executor,
    ):
        folder.create()
        results: list[Result] = []
        try:
            _bench(tasks, folder, executor, library, options, results)
        except KeyboardInterrupt:
            err.print(
                "Interrupted. Finished problems are kept; the same command goes on from them."
            )
            status = INTERRUPTED
        finally:
            if create_logic:
                workflow.create_logic(folder)
            report = write_report(folder)
        if update_grid and not status:
            if any(worker.measures for worker in executor.workers):
                left_s = options.budget_s and options.budget_s - (time.monotonic() - began)
                changed = workflow.update_grid(folder, executor, library, method, left_s)
                err.print(f"UpdateGrid changed {counted(changed, 'point')}.")
            elif settings:
                err.print("UpdateGrid changed nothing: a prediction never replaces a measurement.")
    if options.precompile_rows and not status:
        _precompile(tasks, folder, executor, library, options)
    dispatch.Lookup([output], library)  # raises if the operators would refuse the folder
    _summarise(results if tasks else list(folder.results.values()), len(tasks))
    out.print(f"Report: {report}")
    if create_logic:
        named = output if os.pathsep in str(output.resolve()) else output.resolve()
        out.print(f"To use the winners: export WARPLOOM_TUNING={shlex.quote(str(named))}")
    return status or (FAILED if any(result.winner is None for result in results) else 0)


@contextlib.contextmanager
def _termination_interrupts() -> Iterator[None]:
    """A job scheduler ends a run with SIGTERM. Like Ctrl-C, that still leaves tables to serve."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # `timeout` sends it twice
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _executor(library: Library, device: int, options: Options) -> Executor:
    gpu = gpu_named(options.gpu) if options.gpu else None
    if options.scheduler is None:
        return LocalExecutor(library, device, gpu, options.jobs)
    return DaskExecutor(options.scheduler, library, device, gpu, options.jobs)


def _bench(
    tasks: list[Task],
    folder: Folder,
    executor: Executor,
    library: Library,
    options: Options,
    results: list[Result],
) -> None:
    """Appends to `results` as they come, so that an interruption leaves them there."""
    todo = tasks
    if not options.again:
        finished, todo = workflow.split_finished(tasks, folder, executor, library)
        results += finished
    if results:
        err.print(f"Keeping {counted(len(results), 'finished problem')}; --again searches afresh.")
    for worker in dict.fromkeys(executor.workers if todo else ()):
        if worker.measures:
            err.print(f"Timing {counted(len(todo), 'problem')} on {worker.gpu.name}.")
        else:
            why = "As --gpu asks" if options.gpu else "There is no GPU"
            err.print(
                f"{why}, so nothing is timed: results are predicted for {worker.gpu.name} by the "
                "cost model, compiled, and checked in the simulator at a reduced size."
            )
    began, healths = time.monotonic(), {""}
    titles = dict(zip((task.problem for task in tasks), summary.titles(tasks), strict=True))
    for result in workflow.bench(todo, folder, executor, library, options.budget_s):
        results.append(result)
        if result.limits.health not in healths:
            healths.add(result.limits.health)
            err.print(result.limits.health)
            if result.limits.faults:
                warn("this card is unhealthy, so its timings may mislead.")
        place = f"[{len(results)}/{len(tasks)}, {time.monotonic() - began:.0f} s]"
        err.print(f"{place} {titles[result.problem]}: {_outcome(result)}")
        for note in result.notes if result.winner else ():
            warn(f"{titles[result.problem]}: {note}")
    if left := len(tasks) - len(results):
        warn(f"{counted(left, 'problem')} left untuned. The same command goes on with the rest.")


def _outcome(result: Result) -> str:
    if result.score is None:
        return f"FAILED: {summary.why_no_winner(result)}"
    failed = f", {len(result.failures)} failed" if result.failures else ""
    mark = "" if result.measured else " predicted"
    return (
        f"{summary.duration(result.score.time_us)}{mark} "
        f"({counted(len(result.trials), 'candidate')}{failed})"
    )


def _precompile(
    tasks: list[Task], folder: Folder, executor: Executor, library: Library, options: Options
) -> None:
    assert options.precompile_rows is not None
    problems = [task.problem for task in tasks] or [problem for _, problem in folder.results]
    lookup, jobs = dispatch.Lookup([folder.path], library), options.jobs or usable_cores()

    def progress(done: int, of: int) -> None:
        if done % 10 == 0:
            err.print(f"[{done}/{of}] precompiling")

    for gpu in dict.fromkeys(worker.gpu for worker in executor.workers):
        count = precompile(problems, options.precompile_rows, lookup, library, gpu, jobs, progress)
        err.print(
            f"Compiled {counted(count, 'configuration')} for {gpu.name}: "
            f"all that M up to {options.precompile_rows} can reach."
        )


def _summarise(results: list[Result], asked: int) -> None:
    def gain(result: Result, score: Score | None) -> str:
        return f"{ratio:.2f}x" if (ratio := result.gain_over(score)) else "-"

    groups: dict[tuple[str, bool], list[Result]] = {}
    for result in sorted(results, key=summary.weight_us, reverse=True):
        groups.setdefault((result.card.name, result.measured), []).append(result)
    for (card, measured), group in groups.items():
        how = "measured" if measured else "predicted"
        rows = [("problem", "count", f"{how} time", "over untuned", "over vendor", "kernel")]
        rows += [
            (
                title,
                str(result.count),
                summary.duration(result.score.time_us) if result.score else "failed",
                gain(result, result.untuned_score),
                gain(result, result.vendor_score),
                printable(str(result.winner or "-")),
            )
            for title, result in zip(summary.titles(group), group, strict=True)
        ]
        print_columns(rows)
        if whole := summary.total(group, lambda result: result.untuned_score):
            of = max(asked, len(group))
            part = (
                "Whole workload" if whole.problems == of else f"{whole.problems} of {of} problems"
            )
            out.print(
                f"{part}, {how} on {printable(card)}: "
                f"{summary.duration(whole.other_us)} untuned, "
                f"{summary.duration(whole.tuned_us)} tuned ({whole.gain:.2f}x)."
            )
        if whole := summary.total(group, lambda result: result.vendor_score):
            out.print(
                f"The vendor's time over ours: {whole.gain:.2f}x in all, and "
                f"{whole.mean_gain:.2f}x on the mean of {counted(whole.problems, 'problem')}."
            )
