"""One problem's operands on the GPU, and its candidates' checks and graphs. Runs in the child."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Mapping
from typing import Protocol

from warploom import calls
from warploom.errors import Error
from warploom.library import Config, Gpu, Problem
from warploom.library.reference import reference
from warploom.tuning import timing
from warploom.tuning.baselines import find_baselines
from warploom.tuning.health import measure_health
from warploom.tuning.operands import rotating_operands
from warploom.tuning.results import Limits, Method

# Each lap starts with a cleared L2, so this many sets stay cold even if they would fit in it.
MOST_SETS = 64
SPAN_US = 1000.0


class Runner(Protocol):
    """Where one problem's candidates are checked and timed."""

    def check(self, config: Config, lap: timing.Lap | None) -> str | None:
        """What is wrong with the output of one call, or of `lap` if it is given."""

    def lap(self, config: Config, spacing: timing.Spacing) -> timing.Lap: ...

    def vendors(self) -> Mapping[str, timing.Lap]: ...


class ProblemRunner:
    def __init__(self, problem: Problem, gpu: Gpu, method: Method, estimate_us: float) -> None:
        self._problem, self._gpu = problem, gpu
        self._warmup = method.cold_iterations or 1
        most_sets = max(self._warmup, method.iterations) if method.iterations else MOST_SETS
        self._sets = rotating_operands(
            problem, cover_bytes=method.rotating_bytes, most_sets=most_sets
        )
        passes = min(int(SPAN_US / max(estimate_us, 1.0)), MOST_SETS) // len(self._sets)
        self._iterations = method.iterations or max(passes, 1) * len(self._sets)
        self._reference = reference(problem, self._sets[0])
        timing.release_spare_memory()

    def check(self, config: Config, lap: timing.Lap | None) -> str | None:
        first = self._sets[0]
        run = lap or functools.partial(calls.run, self._problem, config, first, self._gpu)
        return self._reference.check(run, first).fault

    def lap(self, config: Config, spacing: timing.Spacing = "chained") -> timing.Lap:
        run = functools.partial(calls.run, self._problem, config)
        runs = [functools.partial(run, operands, self._gpu) for operands in self._sets]
        clock = functools.partial(timing.graph_clock, spacing=spacing)
        return timing.prepare(runs, warmup=self._warmup, iterations=self._iterations, clock=clock)

    def vendors(self) -> Mapping[str, timing.Lap]:
        return find_baselines(
            self._problem,
            self._sets,
            quick=True,
            expected=self._reference,
            warmup=self._warmup,
            iterations=self._iterations,
        ).laps


def preload() -> None:
    """Do the slow imports, without touching the card."""
    with contextlib.suppress(ImportError):
        importlib.import_module("torch")


def attach(device: int) -> None:
    """Make the card current in this process."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_available():
        raise Error(
            "timing on a GPU needs a CUDA build of PyTorch: pip install 'warploom[torch]'. "
            "To predict instead, name the card with --gpu."
        )
    torch.cuda.set_device(device)


def synchronize() -> None:
    """Wait for the card. Raises if a kernel has faulted, which ends the context for good."""
    import torch

    torch.cuda.synchronize()


def measure_limits() -> Limits:
    health = measure_health(seconds=0.3)
    return Limits(health.tflops, health.terabytes_per_s, str(health), tuple(health.faults))
