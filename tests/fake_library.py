"""Kernel families and a card that the tuner's tests script.

A fake configuration says how it behaves: `guess` is its estimate, `us` its true time,
`gap_us` what it takes more with a kernel between calls, and `does`
one of "trap", "segfault", "hang", "cheat", "cheat when replayed", "spill" or "miscompute".
"""

import contextlib
import copy
import os
import signal
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from warploom.errors import Error
from warploom.library import H100, Config, Gpu
from warploom.library.reference import reference
from warploom.operators.matmul.problem import Matmul
from warploom.tuning import compilers, gpu_process
from warploom.tuning.library import Library
from warploom.tuning.operands import host_operands
from warploom.tuning.results import Limits, split_of

VENDOR_US = 150.0


def fake(guess, us=None, **others):
    return Config.of("fake", guess=guess, us=us or guess, **others)


@dataclass
class FakeLibrary(Library):
    configs: list[Config] = field(default_factory=lambda: [fake(100, 120), fake(110, 100)])
    card: Gpu | None = H100
    drift: float = 0.0  # each lap is slower than the one before by this fraction
    log: Path | None = None
    release: str = "1"
    _dead: bool = False
    _slowdown: float = 1.0

    def candidates(self, problem, gpu, split_k=0):
        fitting = [config for config in self.configs if _fits(problem, config)]
        chosen = [config for config in fitting if split_k in (0, split_of(config))]
        return sorted(chosen, key=lambda config: self.estimate(problem, config, gpu))

    def estimate(self, problem, config, gpu):
        if config.family != "fake" or not _fits(problem, config):
            raise Error(f"{config} cannot serve it.")
        settings = config.as_dict()
        return settings["guess"] * (1 + settings.get("per_row", 0) * _rows(problem))

    def kernel_keys(self, problem, config, gpu):
        return config

    def compile(self, problem, config, gpu, constant_weights=False):
        self.note(f"compile {config}")
        if _does(config) == "spill":
            raise Error("it spills 64 bytes.")

    def simulate(self, problem, config, gpu):
        self.note(f"simulate {problem.m}x{problem.n}x{problem.k}")
        if _does(config) == "miscompute":
            raise Error("wrong answer: 1 element is wrong")

    def version(self):
        return self.release

    def gpu(self, device):
        return self.card

    def turn(self, device):
        return contextlib.nullcontext()

    def preload(self):
        pass

    def attach(self, device):
        self.note(f"attach {device} {os.getpid()}")

    def synchronize(self):
        if self._dead:
            raise RuntimeError("CUDA error: an illegal instruction was encountered")

    def limits(self):
        return Limits(700.0, 3.0, "a fake card, healthy")

    def open(self, problem, gpu, method, estimate_us):
        self.note(f"open {_rows(problem)} {os.getppid()}")
        if _rows(problem) > 1 << 20:
            raise RuntimeError("CUDA out of memory.")
        return FakeRunner(self, problem)

    def note(self, line):
        if self.log:
            with self.log.open("a") as file:
                file.write(line + "\n")

    def noted(self, word):
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        return [line.partition(" ")[2] for line in lines if line.startswith(word)]


class FakeRunner:
    """The check is the real one, on a small product."""

    def __init__(self, library, problem):
        self.library, self.problem = library, problem
        operands = host_operands(Matmul(4, 8, 8))
        self.expected, self.out = reference(Matmul(4, 8, 8), operands), operands["d"]

    def check(self, config, lap):
        return self.expected.check(lap or partial(self._run, config, False), {"d": self.out}).fault

    def lap(self, config, spacing):
        def lap():
            self._run(config, True)
            settings = config.as_dict()
            self.library.note(f"lap {settings['us']}")
            slower = _rows(self.problem) > settings.get("quick_to", 1 << 31)
            extra_us = {"chained": 0, "mixed": 0.5, "apart": 1}[spacing] * settings.get("gap_us", 0)
            extra_us += (spacing == "chained") * settings.get("crowding_us", 0)
            return self._clock(settings["us"] * (1 + slower) + extra_us)

        return lap

    def vendors(self):
        return {"cublaslt": partial(self._clock, VENDOR_US), "torch": partial(self._clock, 200.0)}

    def _clock(self, time_us):
        self.library._slowdown *= 1 + self.library.drift
        return time_us * self.library._slowdown

    def _run(self, config, replayed):
        does = _does(config)
        if does == "trap" or self.library._dead:
            self.library._dead = True  # as on a card, every later launch fails too
            raise Error("cuLaunchKernelEx failed with CUDA_ERROR_ILLEGAL_INSTRUCTION.")
        if does == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if does == "hang":
            self.library.note("hanging")
            time.sleep(3600)
        rows = 2 if does == "cheat" or (does == "cheat when replayed" and replayed) else 4
        self.out[:, :rows] = np.asarray(self.expected["d"].values[:, :rows], self.out.dtype)


class _Unisolated:
    def __init__(self, resident, niceness=0):
        self.resident = copy.deepcopy(resident)

    def call(self, method, *arguments, limit_s):
        return getattr(self.resident, method)(*arguments)

    def start(self):
        pass

    stop = interrupt = start


def without_children(monkeypatch):
    """For tests in which nothing crashes: a child process takes time to start."""
    for module in compilers, gpu_process:
        monkeypatch.setattr(module, "Child", _Unisolated)


def _does(config):
    return config.as_dict().get("does")


def _fits(problem, config):
    return _rows(problem) <= config.as_dict().get("most_m", 1 << 31)


def _rows(problem):
    return getattr(problem, "m", 0)
