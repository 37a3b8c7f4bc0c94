"""Times the public operators beside their baselines. docs/benchmarking.md gives the method."""

import concurrent.futures
import contextlib
import importlib.util
import math
import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from warploom import dispatch, runtime
from warploom.errors import Error
from warploom.library import Config, Gpu, Problem
from warploom.library.reference import Operands, Reference, reference
from warploom.tuning.baselines import find_baselines
from warploom.tuning.calls import keeping_results, precompile, public_call, tuned_by
from warploom.tuning.child import Child
from warploom.tuning.compilers import Compilers, usable_cores
from warploom.tuning.health import Health, measure_health
from warploom.tuning.operands import rotating_operands
from warploom.tuning.scores import Row
from warploom.tuning.timing import (
    ROUNDS,
    Lap,
    Spacing,
    clock_for,
    fastest,
    interleave,
    prepare,
    release_spare_memory,
    wait_for_device,
)
from warploom.tuning.turns import card_turn

Results = Generator[Row | Health, None, None]

SPAN_US = 4000.0
# Loading the weights early hides a launch's latency, which only a product of few rows notices.
CONSTANT_WEIGHTS_ROWS = 64
_START_LIMIT_S = 180.0
_SLOWEST_FLOPS_PER_S = 5e11  # a kernel that is slower than this is taken to hang


@dataclass(frozen=True, slots=True)
class BenchOptions:
    """`iterations` and `cover_bytes` left as None follow the problem's time and the card's L2."""

    folders: tuple[Path, ...] = ()
    device: int = 0
    rounds: int = ROUNDS
    warmup: int = 1
    iterations: int | None = None
    cover_bytes: int | None = None
    quick: bool = False
    limit_s: float = 90.0


def bench(rows: Sequence[Row], settings: BenchOptions) -> Results:
    """The card's health, each row with its measurements filled in, and the health again.

    Kernels compile in a pool while earlier rows are timed. A row that crashes or hangs comes back
    with a fault, and the next starts on a clean context.
    """
    gpu = usable_gpu(settings.device)
    with tuned_by(settings.folders):
        dispatch.current()  # a damaged folder is refused once, and not by every row
    return _results(rows, gpu, settings)


def _results(rows: Sequence[Row], gpu: Gpu, settings: BenchOptions) -> Results:
    worker, variants = _Worker(gpu, settings), dict.fromkeys([(), settings.folders])
    child, pool = Child(worker), Compilers(worker, max(1, usable_cores() - 1), beside_timing=True)
    with contextlib.closing(pool), contextlib.ExitStack() as cleanup:
        cleanup.callback(child.stop)
        child.start()
        builds = [
            [pool.submit((row.problem, v), rank, "compile", row.problem, v) for v in variants]
            for rank, row in enumerate(rows)
        ]

        def in_turn(method: str, *arguments: object, limit_s: float = _START_LIMIT_S) -> Any:
            child.call("start", limit_s=_START_LIMIT_S)  # its imports need no turn
            with card_turn(settings.device):
                return child.call(method, *arguments, limit_s=limit_s)

        health = in_turn("health")
        yield health
        for row, own_builds in zip(rows, builds, strict=True):
            # A build that failed fails again in the child, which reports it.
            concurrent.futures.wait(own_builds)
            row = replace(row, floor_us=health.floor_us(row.problem))
            try:
                row = in_turn("measure", row, limit_s=settings.limit_s)
            except Error as error:
                row = replace(row, faults=[str(error)])
            yield row
        yield in_turn("health")


def usable_gpu(device: int) -> Gpu:
    """The card to time on. Raises `Error` if there is none, or no PyTorch to be the peer."""
    if not runtime.device_count():
        raise Error(
            "timing needs an NVIDIA GPU and its driver, and this machine has none that works. "
            "`warploom doctor` says what is missing; `warploom which` predicts without a GPU."
        )
    if importlib.util.find_spec("torch") is None:
        raise Error(
            "timing needs PyTorch's CUDA build, which brings the vendor's libraries. "
            "Run `pip install 'warploom[torch]'`."
        )
    return dispatch.gpu_at(device)


def measure(row: Row, gpu: Gpu, settings: BenchOptions, device: Any) -> Row:
    """Checks and times one row in this process. On "cpu", ours is the simulator."""
    problem = row.problem
    if not problem.flops:
        return replace(row, notes=["an empty problem is not timed"])
    sets = rotating_operands(problem, device, cover_bytes=settings.cover_bytes)
    expected = reference(problem, sets[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = _Ours(problem, gpu, settings, sets, expected)
        untuned = ours.enter("untuned", ())
        tuned = ours.enter("tuned", settings.folders) if settings.folders else None
        constant = None
        rows = getattr(problem, problem.dynamic) if problem.dynamic else math.inf
        if problem.weights and rows <= CONSTANT_WEIGHTS_ROWS:
            constant = ours.enter("constant", settings.folders, constant_weights=True)
    baselines = find_baselines(
        problem,
        sets,
        settings.quick,
        expected=expected,
        warmup=settings.warmup,
        iterations=settings.iterations,
        span_us=SPAN_US,
        apart=True,
    )
    others = baselines.laps | baselines.beside
    timings = interleave(ours.laps | others, settings.rounds)
    times = {name: timing.median_us for name, timing in timings.items()}
    peer = fastest({name: timings[name] for name in baselines.laps}) if baselines.laps else ""
    spaced = interleave(ours.apart | baselines.apart, settings.rounds)
    apart = {name: timing.median_us for name, timing in spaced.items()}
    return replace(
        row,
        tuned_apart_us=apart.get(tuned or ""),
        untuned_apart_us=apart.get(untuned),
        peer_apart_us=min((apart[name] for name in baselines.laps), default=None),
        others_apart_us={name: apart[name] for name in others},
        beside=list(baselines.beside),
        tuned_us=times.get(tuned or ""),
        untuned_us=times.get(untuned),
        constant_us=times.get(constant or ""),
        peer_us=times.get(peer),
        peer=peer or None,
        spread=max((timings[n].spread for n in (*ours.laps, peer) if n), default=None),
        error=max(ours.errors, default=None),
        peer_error=baselines.errors.get(peer),
        tuned_config=ours.configs.get("tuned"),
        untuned_config=ours.configs.get("untuned"),
        others_us={name: times[name] for name in others},
        faults=ours.faults,
        notes=[*dict.fromkeys(str(warning.message) for warning in caught), *baselines.notes],
    )


class _Ours:
    """The laps of our variants of one problem: only those that gave the right answer."""

    def __init__(
        self,
        problem: Problem,
        gpu: Gpu,
        settings: BenchOptions,
        sets: Sequence[Operands],
        expected: Reference,
    ) -> None:
        self._problem, self._gpu, self._settings = problem, gpu, settings
        self._sets, self._expected = sets, expected
        self._seen: dict[tuple[Config, tuple[str, ...]], str] = {}
        self.laps: dict[str, Lap] = {}
        self.apart: dict[str, Lap] = {}
        self.configs: dict[str, str] = {}
        self.errors: list[float] = []
        self.faults: list[str] = []

    def enter(self, name: str, folders: Sequence[Path], **options: Any) -> str:
        """The name of the variant's lap. Variants that run the same kernels share one."""
        self.configs[name] = "none"
        try:
            config = precompile(self._problem, self._gpu, folders)
            self.configs[name] = str(config)
            first = self._seen.setdefault((config, tuple(options)), name)
            if first == name:
                with tuned_by(folders):
                    lap = self._checked_lap(options, "chained")
                    if not options:
                        self.apart[name] = self._checked_lap(options, "apart")
                    self.laps[name] = lap
        except Error as error:
            self.faults.append(f"{name}, {self.configs[name]}: {error}")
            return name
        return first

    def _checked_lap(self, options: dict[str, Any], spacing: Spacing) -> Lap:
        calls = [public_call(self._problem, operands, **options) for operands in self._sets]
        first, settings = dict(self._sets[0]), self._settings
        calls[0], out = (
            keeping_results(self._problem, calls[0], first),
            first[self._problem.first_output],
        )
        if out.is_cuda:
            calls[0]()
            wait_for_device(2 + self._problem.flops / _SLOWEST_FLOPS_PER_S)
        lap = prepare(
            calls,
            warmup=settings.warmup,
            iterations=settings.iterations,
            span_us=SPAN_US,
            clock=clock_for(out, spacing),
        )
        # What is checked is the very graph that is timed, so a launch that escaped it shows.
        verdict = self._expected.check(lap, first)
        if math.isfinite(verdict.error):
            self.errors.append(verdict.error)
        if not verdict.ok:
            raise Error(f"wrong result: {verdict.fault}.")
        return lap


@dataclass(frozen=True, slots=True)
class _Worker:
    """What the child processes run."""

    gpu: Gpu
    settings: BenchOptions

    def compile(self, problem: Problem, folders: Sequence[Path]) -> None:
        precompile(problem, self.gpu, folders)

    def health(self) -> Health:
        return measure_health()

    def measure(self, row: Row) -> Row:
        measured = measure(row, self.gpu, self.settings, f"cuda:{self.settings.device}")
        wait_for_device(self.settings.limit_s)  # a spoilt context must fail this row, not the next
        release_spare_memory()
        return measured

    def start(self) -> None:
        import torch

        if not torch.cuda.is_available():
            raise Error(f"PyTorch {torch.__version__} cannot use the GPU. Install its CUDA build.")
        torch.cuda.set_device(self.settings.device)
