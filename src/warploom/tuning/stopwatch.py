"""The process that owns the GPU, and the tuner's handle on it.

One child serves problem after problem, since starting PyTorch takes longer than tuning one. Each
request names one candidate, so the blame for a trap or a hang is never in doubt.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from warploom.errors import Error
from warploom.library import Config, Gpu
from warploom.tuning.arena import Arena
from warploom.tuning.child import Child, Lost
from warploom.tuning.library import Library
from warploom.tuning.results import Limits, Method
from warploom.tuning.timing import Lap

Contender = Config | str  # one of ours, or a vendor's by name

SETUP_LIMIT_S = 300.0
# A sound candidate may be this many times slower than the best estimate.
_SLOWEST = 100


class Unfit(Error):
    """The problem itself cannot be set up, whatever the candidate."""


class Wrong(Error):
    """A candidate ran, and its output is not the reference's."""


class NoCard(Error):
    """The card cannot be used at all."""


@dataclass(frozen=True, slots=True)
class Subject:
    """What an arena is made from."""

    problem: Any
    gpu: Gpu
    method: Method
    estimate_us: float

    @property
    def limit_s(self) -> float:
        calls = (self.method.cold_iterations or 1) + 2 * (self.method.iterations or 2)
        return self.method.time_limit_s + _SLOWEST * calls * self.estimate_us / 1e6


class Stopwatch:
    """Checks and times candidates in a child. Each method raises `Error` if its candidate fails."""

    def __init__(self, library: Library, device: int) -> None:
        self._host = _Host(library, device)
        self._child = self._new_child()
        self._spare: Child | None = None
        self._attached = False
        self._subject: Subject | None = None
        self._limits: Limits | None = None

    def turn(self) -> AbstractContextManager[None]:
        """Keeps other runs off the card. Hold it from a race's first check to its last lap."""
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

    def check(self, subject: Subject, config: Config, replayed: bool = False) -> None:
        """Checks one call's output, or if `replayed` the output of the graph that was timed."""
        if fault := self._call(subject, "check", config, replayed):
            self.forget()  # it may have written over the operands too
            raise Wrong(f"wrong answer: {fault}")

    def lap(self, subject: Subject, contender: Contender, timed: bool = True) -> float:
        """Microseconds a call. If not `timed`, this only captures the contender's graph."""
        limit_s = SETUP_LIMIT_S if isinstance(contender, str) else None
        return self._call(subject, "lap", contender, timed, limit_s=limit_s)

    def keep(self, subject: Subject, contenders: list[Contender]) -> None:
        """Frees the graphs of all other contenders."""
        self._call(subject, "keep", contenders)

    def vendors(self, subject: Subject) -> list[str]:
        return self._call(subject, "vendors", limit_s=SETUP_LIMIT_S)

    def ask(self, subject: Subject, method: str, config: Config) -> Any:
        """What another of the arena's methods says of a candidate."""
        return self._call(subject, "ask", method, config)

    def forget(self) -> None:
        """Makes the next request set up its arena afresh."""
        self._subject = None

    def close(self) -> None:
        self._child.stop()
        if self._spare:
            self._spare.stop()

    def _call(
        self, subject: Subject, method: str, *arguments: object, limit_s: float | None = None
    ) -> Any:
        self._open(subject)
        try:
            return self._child.call(method, *arguments, limit_s=limit_s or subject.limit_s)
        except Lost:
            self._replace_child()
            raise

    def _open(self, subject: Subject) -> None:
        if self._subject is subject:
            return
        self._attach()
        self._subject = None
        try:
            self._child.call("open", subject, limit_s=SETUP_LIMIT_S)
        except Error as error:
            if isinstance(error, Lost):
                self._replace_child()
            raise Unfit(f"cannot set up its operands and reference: {error}") from None
        self._subject = subject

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
        self._attached, self._subject = False, None

    def _new_child(self) -> Child:
        child = Child(self._host)
        child.start()
        return child


class _Host:
    """The child's side."""

    _arena: Arena

    def __init__(self, library: Library, device: int) -> None:
        self.library, self.device = library, device
        self._laps: dict[Contender, Lap] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.library.preload()  # on arrival, so that a spare is ready before it is needed

    def attach(self) -> None:
        self.library.attach(self.device)

    def limits(self) -> Limits:
        return self.library.limits()

    def open(self, subject: Subject) -> None:
        self._laps.clear()
        vars(self).pop("_arena", None)  # free the last problem's memory first
        self._arena = self.library.open(
            subject.problem, subject.gpu, subject.method, subject.estimate_us
        )
        self.library.synchronize()

    def check(self, config: Config, replayed: bool) -> str | None:
        return self.ask("check", config, self._lap(config) if replayed else None)

    def ask(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._arena, method)(*arguments)
        finally:
            # The driver reports a trap as an `Error`. This makes it end the process.
            self.library.synchronize()

    def lap(self, contender: Contender, timed: bool) -> float:
        try:
            lap = self._lap(contender)
            return lap() if timed else 0.0
        except Error:
            self.library.synchronize()
            raise

    def keep(self, contenders: list[Contender]) -> None:
        self._laps = {name: lap for name, lap in self._laps.items() if name in contenders}

    def vendors(self) -> list[str]:
        laps = self._arena.vendors()
        self._laps.update(laps.items())
        self.library.synchronize()
        return list(laps)

    def _lap(self, contender: Contender) -> Lap:
        if contender not in self._laps:
            if isinstance(contender, Config):
                self._laps[contender] = self._arena.lap(contender)
            elif contender not in self.vendors():
                raise Error(f"{contender} is no longer offered")
        return self._laps[contender]
