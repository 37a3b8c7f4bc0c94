"""The process that owns the GPU, and the tuner's handle on it.

One child serves problem after problem, since starting PyTorch takes longer than tuning one. Each
request names one candidate, so the blame for a trap or a hang is never in doubt.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from warploom.errors import Error
from warploom.library import Config, Gpu
from warploom.tuning.child import Child, ChildDied
from warploom.tuning.library import Library
from warploom.tuning.results import Limits, Method
from warploom.tuning.runner import Runner
from warploom.tuning.timing import Lap, Spacing

Contender = Config | str  # one of ours, or a vendor's by name

SETUP_LIMIT_S = 300.0
# A sound candidate may be this many times slower than the best estimate.
_SLOWEST = 100


class SetupFailed(Error):
    """The problem itself cannot be set up, whatever the candidate."""


class WrongOutput(Error):
    """A candidate ran, and its output is not the reference's."""


class NoCard(Error):
    """The card cannot be used at all."""


@dataclass(frozen=True, slots=True)
class Setup:
    """What a runner is made from."""

    problem: Any
    gpu: Gpu
    method: Method
    estimate_us: float

    @property
    def limit_s(self) -> float:
        calls = (self.method.cold_iterations or 1) + 2 * (self.method.iterations or 2)
        return self.method.time_limit_s + _SLOWEST * calls * self.estimate_us / 1e6


class GpuProcess:
    """Checks and times candidates in a child. Each method raises `Error` if its candidate fails."""

    def __init__(self, library: Library, device: int) -> None:
        self._host = _Host(library, device)
        self._child = self._new_child()
        self._spare: Child | None = None
        self._attached = False
        self._setup: Setup | None = None
        self._limits: Limits | None = None

    def turn(self) -> AbstractContextManager[None]:
        """Keeps other runs off the card. Hold it from a benchmark's first check to its last lap."""
        self._attach()  # the child's imports need no card
        return self._host.library.turn(self._host.device)

    def limits(self) -> Limits:
        """The card's health, measured once."""
        if self._limits is None:
            turn = self.turn()
            try:
                with turn:
                    self._limits = self._child.call("limits", limit_s=SETUP_LIMIT_S)
            except Error as error:
                raise NoCard(f"cannot measure GPU {self._host.device}: {error}") from None
        return self._limits

    def check(self, setup: Setup, config: Config, replayed: bool = False) -> None:
        """Checks one call's output, or if `replayed` the output of the graph that was timed."""
        if fault := self._call(setup, "check", config, replayed):
            self.forget()  # it may have written over the operands too
            raise WrongOutput(f"wrong answer: {fault}")

    def lap(
        self, setup: Setup, contender: Contender, spacing: Spacing, timed: bool = True
    ) -> float:
        """Microseconds a call. If not `timed`, this only captures the contender's graph."""
        limit_s = SETUP_LIMIT_S if isinstance(contender, str) else None
        return self._call(setup, "lap", contender, spacing, timed, limit_s=limit_s)

    def keep(self, setup: Setup, contenders: list[Contender]) -> None:
        """Frees the graphs of all other contenders."""
        self._call(setup, "keep", contenders)

    def vendors(self, setup: Setup) -> list[str]:
        return self._call(setup, "vendors", limit_s=SETUP_LIMIT_S)

    def ask(self, setup: Setup, method: str, config: Config) -> Any:
        """What another of the runner's methods says of a candidate."""
        return self._call(setup, "ask", method, config)

    def forget(self) -> None:
        """Makes the next request set up its runner afresh."""
        self._setup = None

    def close(self) -> None:
        self._child.stop()
        if self._spare:
            self._spare.stop()

    def _call(
        self, setup: Setup, method: str, *arguments: object, limit_s: float | None = None
    ) -> Any:
        self._open(setup)
        try:
            return self._child.call(method, *arguments, limit_s=limit_s or setup.limit_s)
        except ChildDied:
            self._replace_child()
            raise

    def _open(self, setup: Setup) -> None:
        if self._setup is setup:
            return
        self._attach()
        self._setup = None
        try:
            self._child.call("open", setup, limit_s=SETUP_LIMIT_S)
        except Error as error:
            if isinstance(error, ChildDied):
                self._replace_child()
            raise SetupFailed(f"cannot set up its operands and reference: {error}") from None
        self._setup = setup

    def _attach(self) -> None:
        if not self._attached:
            try:
                self._child.call("attach", limit_s=SETUP_LIMIT_S)
            except Error as error:
                raise NoCard(f"cannot use GPU {self._host.device}: {error}") from None
            self._attached = True

    def _replace_child(self) -> None:
        # Faults come in groups, so from the first one on a spare has its imports done.
        self._child = self._spare or self._new_child()
        self._spare = self._new_child()
        self._attached, self._setup = False, None

    def _new_child(self) -> Child:
        child = Child(self._host)
        child.start()
        return child


class _Host:
    """The child's side."""

    _runner: Runner

    def __init__(self, library: Library, device: int) -> None:
        self.library, self.device = library, device
        self._laps: dict[tuple[Contender, Spacing], Lap] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.library.preload()  # on arrival, so that a spare is ready before it is needed

    def attach(self) -> None:
        self.library.attach(self.device)

    def limits(self) -> Limits:
        return self.library.limits()

    def open(self, setup: Setup) -> None:
        self._laps.clear()
        vars(self).pop("_runner", None)  # free the last problem's memory first
        self._runner = self.library.open(setup.problem, setup.gpu, setup.method, setup.estimate_us)
        self.library.synchronize()

    def check(self, config: Config, replayed: bool) -> str | None:
        return self.ask("check", config, self._lap(config, "chained") if replayed else None)

    def ask(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._runner, method)(*arguments)
        finally:
            # The driver reports a trap as an `Error`. This makes it end the process.
            self.library.synchronize()

    def lap(self, contender: Contender, spacing: Spacing, timed: bool) -> float:
        try:
            lap = self._lap(contender, spacing)
            return lap() if timed else 0.0
        except Error:
            self.library.synchronize()
            raise

    def keep(self, contenders: list[Contender]) -> None:
        self._laps = {key: lap for key, lap in self._laps.items() if key[0] in contenders}

    def vendors(self) -> list[str]:
        laps = self._runner.vendors()
        self._laps.update(((name, "chained"), lap) for name, lap in laps.items())
        self.library.synchronize()
        return list(laps)

    def _lap(self, contender: Contender, spacing: Spacing) -> Lap:
        if (contender, spacing) not in self._laps:
            if isinstance(contender, Config):
                self._laps[contender, spacing] = self._runner.lap(contender, spacing)
            elif contender not in self.vendors():
                raise Error(f"{contender} is no longer offered")
        return self._laps[contender, spacing]
