"""`wl.tune`: the library's search and selection, for the parameters of a user's own schedule."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from warploom import runtime, sim
from warploom.errors import Error, a_type
from warploom.ir import Proc
from warploom.library import H100, Config
from warploom.tuning import picking
from warploom.tuning.compilers import usable_cores
from warploom.tuning.custom_runner import (
    CustomProblem,
    KernelCall,
    KernelLibrary,
    Snapshot,
    mismatch,
)
from warploom.tuning.gpu_process import GpuProcess, Setup
from warploom.tuning.results import Method
from warploom.tuning.selection import SCREEN_SIZE, Selection

MOST_POINTS = 100_000
_RELATIVES = 8


@dataclass(frozen=True, slots=True)
class Attempt:
    """One choice of parameters, with its measured time or why it lost."""

    parameters: dict[str, Any]
    time_us: float | None = None
    fault: str | None = None

    def __str__(self) -> str:
        outcome = self.fault or (f"{self.time_us:.2f} us" if self.time_us else "not timed")
        return f"{_spelled(self.parameters)}: {outcome}"


@dataclass(frozen=True, slots=True)
class Tuned:
    """What `wl.tune` found. With no GPU nothing is timed, and `time_us` is None."""

    parameters: dict[str, Any]
    kernel: runtime.Kernel
    time_us: float | None
    trials: tuple[Attempt, ...] = field(repr=False)

    def __str__(self) -> str:
        return "\n".join(map(str, self.trials))


def tune(
    schedule: Callable[..., Any],
    *arguments: Any,
    space: Mapping[str, Iterable[Any]],
    expected: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    most: int = 48,
    target: str | None = None,
    time_limit_s: float = 10.0,
) -> Tuned:
    """Finds the parameters for which `schedule(**parameters)` is fastest on these arguments.

    `schedule` returns a `Schedule` or a `Proc`, or raises `wl.Error` for parameters that it cannot
    serve. `space` lists each parameter's values; at most `most` combinations are compiled. They
    run on copies of the arguments, in a child process, so a trap or a hang costs only its own.

    `expected` holds the right value of each array that the kernel writes, by name. Without it, all
    candidates must agree. `tolerance` is relative to each element plus the array's typical size.

    With no GPU, the answer is the first candidate that compiles and passes in the simulator.
    """
    if not isinstance(most, int) or most < 1:
        raise Error(f"most is how many candidates to compile, 1 or more, not {most!r}.")
    if not 0 < time_limit_s < math.inf or not 0 <= (tolerance or 0) < math.inf:
        raise Error("time_limit_s must be a number above 0, and tolerance one of 0 or more.")
    points = _points(space)
    call = KernelCall.of(arguments, {} if expected is None else expected, tolerance)
    if not runtime.device_count():
        return _Search(schedule, points, call, target or H100.target, most).simulate()
    library = KernelLibrary()
    gpu = library.gpu(call.device)
    assert gpu is not None
    search = _Search(schedule, points, call, target or gpu.target, most)
    with contextlib.closing(GpuProcess(library, call.device)) as gpu_process:
        method = Method(vendor=False, time_limit_s=time_limit_s)
        return search.measure(gpu_process, Setup(CustomProblem(call), gpu, method, 0.0))


def _points(space: Mapping[str, Iterable[Any]]) -> dict[Config, dict[str, Any]]:
    """Each combination, under a name made of its values' positions: they may be any objects."""
    if not isinstance(space, Mapping):
        raise Error('space maps each parameter to its values, as in {"tile": [64, 128]}.')
    axes = {}
    for name, values in space.items():
        listed = isinstance(values, Iterable) and not isinstance(values, str)
        axes[name] = list(itertools.islice(values, MOST_POINTS + 1)) if listed else []
        if not isinstance(name, str) or not axes[name]:
            raise Error(f"space[{name!r}] must list one or more values, and it is {values!r}.")
    if math.prod(map(len, axes.values())) > MOST_POINTS:
        raise Error(f"the space has more than {MOST_POINTS} combinations. List fewer values.")
    return {
        Config("schedule", tuple(zip(axes, places, strict=True))): {
            name: axes[name][place] for name, place in zip(axes, places, strict=True)
        }
        for places in itertools.product(*(range(len(values)) for values in axes.values()))
    }


class _Search:
    def __init__(
        self,
        schedule: Callable[..., Any],
        points: dict[Config, dict[str, Any]],
        call: KernelCall,
        target: str,
        most: int,
    ) -> None:
        self._schedule, self._points, self._call = schedule, points, call
        self._target, self._most = target, most
        self._kernels: dict[Config, runtime.Kernel] = {}
        self._faults: dict[Config, str] = {}

    def measure(self, gpu_process: GpuProcess, setup: Setup) -> Tuned:
        selection, work = Selection(gpu_process, setup), setup.problem
        while batch := self._next(selection.times):
            kernels = self._compile(batch)
            work.add(kernels)
            gpu_process.forget()
            if kernels and not work.call.expected:
                self._take_first_answer(selection, gpu_process, setup, list(kernels))
            selection.screen([config for config in kernels if config not in selection.faults])
        outcome = selection.finish(self._kernels, None)
        self._faults |= {c: fault for c, fault in selection.faults.items() if isinstance(c, Config)}
        if not self._call.expected and selection.wrong:
            odd = Attempt(self._points[selection.wrong[0]], fault=self._faults[selection.wrong[0]])
            raise Error(
                f"the candidates disagree, and without `expected` there is no telling which is "
                f"right. Against the first that ran, {odd}"
            )
        if outcome.winner is None:
            raise self._no_winner()
        return self._answer(outcome.winner, selection.times, outcome.scores[outcome.winner].time_us)

    def simulate(self) -> Tuned:
        for config in self._points:
            if len(self._kernels) == self._most:
                break
            procs = self._trace([config])
            if self._compile_traced(procs):
                try:
                    self._simulate(procs[config], self._kernels[config])
                except Error as error:
                    self._faults[config] = f"failed in the simulator: {error}"
                else:
                    return self._answer(config, {}, None)
        raise self._no_winner()

    def _simulate(self, proc: Proc, kernel: runtime.Kernel) -> None:
        values = [a.on_host() if isinstance(a, Snapshot) else a for a in self._call.arguments]
        sim.simulate(proc, *values, target=self._target)
        for parameter, value in zip(kernel.launch.parameters, values, strict=True):
            if wanted := self._call.expected.get(parameter.name):
                found, right = (x.astype(np.float64) for x in (value, wanted.on_host()))
                if fault := mismatch(parameter, found, right, self._call.tolerance):
                    raise Error(f"wrong answer: {fault}")

    def _take_first_answer(
        self, selection: Selection, gpu_process: GpuProcess, setup: Setup, configs: Sequence[Config]
    ) -> None:
        """Makes what the first sound candidate writes the answer that the others must give."""

        def take(config: Config) -> None:
            setup.problem.expect(gpu_process.ask(setup, "outputs", config))

        for config in configs:
            with gpu_process.turn():
                if selection.attempt(config, functools.partial(take, config)):
                    gpu_process.forget()
                    return

    def _next(self, times: Mapping[Config, float]) -> list[Config]:
        """A varied opening, then the relatives of the fastest so far."""
        left = self._most - len(self._kernels)
        tried = self._kernels.keys() | self._faults.keys()
        pool = {config: 1.0 for config in self._points if config in times or config not in tried}
        if len(self._kernels) < self._most // 2 or not times:
            fresh = {config: 1.0 for config in pool if config not in times}
            return picking.opening(fresh, min(left, SCREEN_SIZE))
        return picking.relatives(pool, times, min(left, _RELATIVES))

    def _compile(self, configs: Sequence[Config]) -> dict[Config, runtime.Kernel]:
        return self._compile_traced(self._trace(configs))

    def _trace(self, configs: Sequence[Config]) -> dict[Config, Proc]:
        procs = {}
        for config in configs:
            try:
                made = self._schedule(**self._points[config])
            except Error as error:
                self._faults[config] = f"refused: {error}"
                continue
            procs[config] = getattr(made, "proc", made)
            if not isinstance(procs[config], Proc):
                raise Error(
                    f"the function to tune returned {a_type(made)}. "
                    "It must return a Schedule or a Proc."
                )
        return procs

    def _compile_traced(self, procs: Mapping[Config, Proc]) -> dict[Config, runtime.Kernel]:
        # A user's function need not survive pickling, so these are threads. NVRTC frees the GIL.
        with ThreadPoolExecutor(usable_cores()) as pool:
            builds = {c: pool.submit(runtime.compile, p, self._target) for c, p in procs.items()}
        kernels = {}
        for config, build in builds.items():
            try:
                kernels[config] = build.result()
            except Error as error:
                self._faults[config] = f"did not compile: {error}"
            else:
                self._call.check_against(kernels[config].launch)
        self._kernels |= kernels
        return kernels

    def _trials(self, times: Mapping[Config, float]) -> list[Attempt]:
        tried = dict.fromkeys(
            [*sorted(times, key=times.__getitem__), *self._kernels, *self._faults]
        )
        trials = [Attempt(self._points[c], times.get(c), self._faults.get(c)) for c in tried]
        return sorted(trials, key=lambda trial: bool(trial.fault))

    def _answer(
        self, winner: Config, times: Mapping[Config, float], time_us: float | None
    ) -> Tuned:
        trials = tuple(self._trials(times))
        return Tuned(self._points[winner], self._kernels[winner], time_us, trials)

    def _no_winner(self) -> Error:
        trials = self._trials({})
        return Error(f"none of the {len(trials)} candidates tried can run. The first, {trials[0]}")


def _spelled(parameters: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in parameters.items())
