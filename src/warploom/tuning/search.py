"""The search of one problem, on a GPU or by prediction.

A search is a generator. It yields the compiles that it must wait for, so that other problems can
use the GPU meanwhile, and returns its `Result`.
"""

import dataclasses
import hashlib
import time
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from warploom import dispatch
from warploom.dispatch.tables import CardKind
from warploom.errors import Error
from warploom.library import Config, Gpu
from warploom.tuning import picking
from warploom.tuning.compilers import Compilers, fault_of
from warploom.tuning.gpu_process import GpuProcess, Setup, SetupFailed
from warploom.tuning.library import Library
from warploom.tuning.results import Limits, Result, Score, Task, Trial, split_of
from warploom.tuning.selection import SCREEN_SIZE, Outcome, Selection

OPENING = 12
OPENING_PER_SPLIT = 5
RELATIVES = 6
REFINEMENTS = 2
PREDICTED = 3
MOST_PREDICTED = 12
# A crash costs seconds, so kernels that have crashed this often are tried no more in a run.
MOST_CRASHES = 2

_NO_BUILD = "did not compile"

Waits = list[Future[Any]]


@dataclass(slots=True)
class SearchContext:
    """What the searches on one card share. With no GPU process they predict."""

    library: Library
    gpu: Gpu
    compilers: Compilers
    gpu_process: GpuProcess | None
    untuned: dispatch.Lookup
    deadline: float = float("inf")  # by time.monotonic
    crashes: Counter[object] = field(default_factory=Counter)

    @property
    def late(self) -> bool:
        return time.monotonic() > self.deadline


def stamp(task: Task, library: Library) -> str:
    """Stands for all that would make a new search of the problem differ from the last."""
    method = dataclasses.replace(task.method, time_limit_s=0.0)
    text = repr((method, sorted(task.splits), library.version()))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def planned_candidates(task: Task, library: Library, gpu: Gpu) -> int:
    """About how many candidates the search takes if no budget cuts it short."""
    if task.method.exhaustive:
        return sum(len(library.candidates(task.problem, gpu, split)) for split in task.splits)
    if task.method.requested:
        return task.method.requested * len(task.splits)
    return sum(map(_opening_size, task.splits)) + REFINEMENTS * RELATIVES


def _opening_size(split: int) -> int:
    return OPENING_PER_SPLIT if split else OPENING


class Search:
    """`rank` orders this search's compiles among the others'."""

    def __init__(self, task: Task, context: SearchContext, rank: int) -> None:
        self._task, self._context, self._rank = task, context, rank
        self._notes: list[str] = []
        self._tried: dict[Config, None] = {}
        self._faults: dict[Config, str] = {}
        self._estimates: dict[Config, float] = {}
        self._by_split: dict[int, list[Config]] = {}
        self._eligible: set[Config] = set()
        self._untuned: Config | None = None
        self._untuned_is_measured = False

    def run(self) -> Generator[Waits, None, Result]:
        try:
            self._list_candidates()
        except Error as error:
            self._notes.append(str(error))
            return self._result(Outcome(), {})
        if self._context.gpu_process is None:
            return (yield from self._predict())
        return (yield from self._measure(self._context.gpu_process))

    def _list_candidates(self) -> None:
        problem, library, gpu = self._task.problem, self._context.library, self._context.gpu
        if self._task.only:
            self._by_split = {0: list(self._task.only)}
            self._untuned = self._task.only[0]
        else:
            for split in self._task.splits:
                if configs := library.candidates(problem, gpu, split):
                    self._by_split[split] = configs
                elif split:
                    self._notes.append(f"no kernel can run it with SplitK {split}")
            self._by_split = self._by_split or {0: library.candidates(problem, gpu)}
            choice = dispatch.first_built(
                self._context.untuned, problem, gpu, lambda choice: choice
            )
            self._untuned, self._untuned_is_measured = choice.config, not choice.predicted
        self._eligible = {config for configs in self._by_split.values() for config in configs}
        if 0 in self._by_split or split_of(self._untuned) in self._by_split:
            self._eligible.add(self._untuned)
        for config in _in_turn([*self._by_split.values(), [self._untuned]]):
            self._estimates[config] = library.estimate(problem, config, gpu)

    def _measure(self, gpu_process: GpuProcess) -> Generator[Waits, None, Result]:
        task, context = self._task, self._context
        setup = Setup(task.problem, context.gpu, task.method, min(self._estimates.values()))
        selection = Selection(gpu_process, setup)
        try:
            yield from self._screen(selection, self._opening())
            yield from self._follow_serving(selection)
            fixed = task.method.exhaustive or task.method.requested or task.only
            for _ in range(0 if fixed else REFINEMENTS):
                leader = selection.ranking[:1]
                pool = {
                    config: estimate
                    for config, estimate in self._estimates.items()
                    if config in self._eligible
                    and (config in selection.times or config not in self._tried)
                }
                yield from self._screen(
                    selection, picking.relatives(pool, selection.times, RELATIVES)
                )
                if leader and selection.ranking[:1] == leader:
                    break
            if not (task.method.requested or task.only):
                yield from self._try_variants(selection)
            outcome = selection.finish(self._eligible, self._untuned)
        except SetupFailed as error:
            self._notes.append(str(error))
            outcome = Outcome()
        for contender, fault in selection.faults.items():
            if isinstance(contender, Config):
                self._faults[contender] = fault
            else:
                self._notes.append(f"{contender} was not timed: {fault}")
        return self._result(outcome, selection.times)

    def _try_variants(self, selection: Selection) -> Generator[Waits, None, None]:
        """A cache policy, a prefetch or a tile order can lose as well as win, so each is timed."""
        ours = (config for config in selection.ranking if config in self._eligible)
        if leader := next(ours, None):
            variants = self._context.library.variants(self._task.problem, leader, self._context.gpu)
            self._estimates |= dict.fromkeys(variants, self._estimates[leader])
            self._eligible.update(variants)
            yield from self._screen(
                selection, [variant for variant in variants if variant not in self._tried]
            )

    def _follow_serving(self, selection: Selection) -> Generator[Waits, None, None]:
        """Serving passes over a choice that does not build, so the baseline does too."""
        task, context = self._task, self._context
        if task.only or self._untuned not in self._faults:
            return
        for choice in context.untuned.choices(task.problem, context.gpu):
            if choice.config in self._estimates and choice.config not in self._tried:
                yield from self._screen(selection, [choice.config])
            if choice.config in self._estimates and choice.config not in self._faults:
                self._untuned = choice.config
                return

    def _opening(self) -> list[Config]:
        assert self._untuned is not None
        method, lists = self._task.method, list[list[Config]]()
        for split, configs in self._by_split.items():
            if method.exhaustive or method.requested or self._task.only:
                lists.append(configs[: None if method.exhaustive else method.requested])
            else:
                estimates = {config: self._estimates[config] for config in configs}
                lists.append(picking.opening(estimates, _opening_size(split)))
        return _in_turn([[self._untuned], *lists])

    def _screen(self, selection: Selection, configs: list[Config]) -> Generator[Waits, None, None]:
        if self._task.most_candidates is not None:
            # However small the budget, each split that was asked for is tried.
            most = max(self._task.most_candidates, 1 + len(self._by_split))
            configs = configs[: max(0, most - len(self._tried))]
        if self._context.late and selection.times:
            return
        futures = list(self._compile(configs).items())
        for start in range(0, len(futures), SCREEN_SIZE):
            if self._context.late and selection.times:
                return
            screen = yield from self._passing(dict(futures[start : start + SCREEN_SIZE]), _NO_BUILD)
            self._tried |= dict.fromkeys(screen)
            for config in screen:
                if self._context.crashes[self._keys(config)] >= MOST_CRASHES:
                    self._faults[config] = "not run: its kernels crashed on earlier problems"
            selection.screen([config for config in screen if config not in self._faults])
            self._context.crashes.update(self._keys(c) for c in screen if c in selection.crashed)

    def _predict(self) -> Generator[Waits, None, Result]:
        assert self._untuned is not None
        ranked = sorted((c for c in self._estimates if c in self._eligible), key=self._predicted_us)
        each_split = [configs[0] for configs in self._by_split.values()]
        wanted = list(dict.fromkeys([*ranked[:PREDICTED], *each_split]))
        while wanted:
            compiled = yield from self._passing(self._compile(wanted), _NO_BUILD)
            sound = yield from self._simulate(compiled)
            if sound:
                winner = min(sound, key=self._predicted_us)
                ours = {winner, self._untuned} - self._faults.keys()
                return self._result(
                    Outcome(winner, {c: Score(self._estimates[c]) for c in ours}), {}
                )
            left = 0 if self._context.late else min(PREDICTED, MOST_PREDICTED - len(self._tried))
            wanted = [config for config in ranked if config not in self._tried][: max(left, 0)]
        return self._result(Outcome(), {})

    def _predicted_us(self, config: Config) -> float:
        """A prediction never displaces a choice that a measurement stands behind."""
        backed = config == self._untuned and self._untuned_is_measured
        return 0.0 if backed else self._estimates[config]

    def _simulate(self, configs: list[Config]) -> Generator[Waits, None, list[Config]]:
        library, gpu, futures = self._context.library, self._context.gpu, {}
        for config in configs:
            job = "simulate", library.reduced(self._task.problem, config, gpu), config, gpu
            futures[config] = self._context.compilers.submit(job, self._rank, *job)
        self._tried |= dict.fromkeys(configs)
        return (yield from self._passing(futures, "failed in the simulator"))

    def _compile(self, configs: Iterable[Config]) -> dict[Config, Future[Any]]:
        futures = {}
        for config in configs:
            try:
                keys = self._keys(config)
            except Error as error:
                self._fail(config, f"{_NO_BUILD}: {error}")
                continue
            job = "compile", self._task.problem, config, self._context.gpu
            futures[config] = self._context.compilers.submit(keys, self._rank, *job)
        return futures

    def _passing(
        self, futures: dict[Config, Future[Any]], failure: str
    ) -> Generator[Waits, None, list[Config]]:
        """Those whose job succeeded."""
        if futures:
            yield list(futures.values())
        passing = []
        for config, future in futures.items():
            if fault := fault_of(future):
                self._fail(config, f"{failure}: {fault}")
            else:
                passing.append(config)
        return passing

    def _fail(self, config: Config, fault: str) -> None:
        self._tried[config] = None
        self._faults[config] = fault

    def _keys(self, config: Config) -> object:
        return self._context.library.kernel_keys(self._task.problem, config, self._context.gpu)

    def _result(self, outcome: Outcome, times: dict[Config, float]) -> Result:
        task, context, scores = self._task, self._context, outcome.scores
        vendors = [name for name in scores if isinstance(name, str)]
        vendor = min(vendors, key=lambda name: scores[name].time_us, default=None)
        trials = [
            Trial(config, self._estimates[config], times.get(config), self._faults.get(config))
            for config in self._tried
        ]
        trials.sort(key=lambda trial: (bool(trial.fault), trial.time_us or trial.estimate_us))
        nominal = Limits(context.gpu.flops_per_us / 1e6, context.gpu.bytes_per_us / 1e6)
        return Result(
            task.problem,
            CardKind.of(context.gpu),
            measured=context.gpu_process is not None,
            limits=context.gpu_process.limits() if context.gpu_process else nominal,
            count=task.count,
            spelled=task.spelled,
            name=task.name,
            stamp=stamp(task, context.library),
            winner=outcome.winner,
            score=scores[outcome.winner] if outcome.winner else None,
            untuned=self._untuned,
            untuned_score=scores.get(self._untuned) if self._untuned else None,
            vendor=vendor,
            vendor_score=scores[vendor] if vendor else None,
            trials=tuple(trials),
            notes=tuple(self._notes),
        )


def _in_turn(lists: Sequence[Sequence[Config]]) -> list[Config]:
    """Each list's first, then each list's second, and so on, with no repeats."""
    longest = max(map(len, lists))
    turns = (configs[i] for i in range(longest) for configs in lists if i < len(configs))
    return list(dict.fromkeys(turns))
