"""A process that builds and compiles a model, then replays its CUDA graphs when it is asked to."""

import argparse
import collections
import contextlib
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
import torch
from model_steps import CASES

from warploom import ops
from warploom.tuning.calls import tuned_by

LAP_US = 30_000
KERNELS_SHOWN = 24
ANSWER_S = 30


@dataclass(frozen=True)
class Ready:
    """A worker's first message: each side's result, and the count of each problem of ours."""

    results: dict[str, np.ndarray]
    counts: dict


class Worker:
    """Serves some `sides` of one case: "eager", "compile" or "warploom"."""

    def __init__(self, case: str, sides: tuple[str, ...], settings: argparse.Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        self.case, self.sides = case, sides
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, case, sides, settings))
        self._process.start()
        theirs.close()

    def answer(self):
        if not self.pipe.poll(ANSWER_S):
            raise RuntimeError("its process stopped answering")
        try:
            reply = self.pipe.recv()
        except (EOFError, OSError):
            raise RuntimeError("its process died") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def ask(self, request: str, side: str):
        """`request` is "lap", for microseconds a step, "result", or "profile", for the slowest
        kernels. Our worker captures the side "tuned" when it is first asked about it."""
        with contextlib.suppress(OSError):  # `answer` then says what became of it
            self.pipe.send((request, side))
        return self.answer()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _signal(self, number: int) -> None:
        if self._process.is_alive():
            os.kill(self._process.pid, number)


class _Replay:
    """One CUDA graph of a whole step."""

    def __init__(self, step: Callable[[], torch.Tensor]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
            self._result = step()
        self._replays = 0

    def result(self) -> np.ndarray:
        self._graph.replay()
        return self._result.float().cpu().numpy()

    def lap(self) -> float:
        self._replays = self._replays or max(1, int(LAP_US / self._time_us(1)))
        return self._time_us(self._replays)

    def profile(self) -> str:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._graph.replay()
            torch.cuda.synchronize()
        events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
        lines = [f"{e.device_time_total:12.1f} us {e.count:4} x {e.key[:110]}" for e in events]
        return "\n".join(lines[:KERNELS_SHOWN])

    def _time_us(self, replays: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()  # the card has just come from another process
        start.record()
        for _ in range(replays):
            self._graph.replay()
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end) / replays


def _serve(
    pipe: Connection, case: str, sides: tuple[str, ...], settings: argparse.Namespace
) -> None:
    try:
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        model, step = CASES[case].build(settings.layers)
        replays, counts = {}, collections.Counter()
        for side in sides:
            call = partial(step, _compiled(model, side, settings))
            call()
            with _counting(counts) if side == "warploom" else contextlib.nullcontext():
                call()
            replays[side] = _Replay(call)
        pipe.send(Ready({side: replay.result() for side, replay in replays.items()}, counts))
        while True:
            request, side = pipe.recv()
            if side not in replays:
                with tuned_by([settings.tune]):
                    call()
                    replays[side] = _Replay(call)
            pipe.send(getattr(replays[side], request)())
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()[-4000:]))


def _compiled(model, side: str, settings: argparse.Namespace):
    if side == "eager":
        return model
    if side == "compile":
        return torch.compile(model, dynamic=False)
    import warploom.torch

    return warploom.torch.compile(model, dynamic=False, constant_weights=settings.constant_weights)


@contextlib.contextmanager
def _counting(counts: collections.Counter) -> Iterator[None]:
    """Unlike `warploom.torch.record`, this leaves out the products that stayed with PyTorch."""
    ops.watchers.append(lambda problem, times: counts.update({problem: times}))
    yield
    ops.watchers.pop()
