"""A process that builds and compiles a model, then times its step when it is asked to."""

import argparse
import collections
import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
import torch

from benchmarks.models.cases import CASES

LAP_US = 30_000
KERNELS_SHOWN = 16
ANSWER_S = 30


@dataclass(frozen=True)
class Ready:
    """A worker's first message: each side's result and peak memory, and our problems' counts."""

    results: dict[str, np.ndarray]
    peak_bytes: dict[str, int]
    counts: dict


class Worker:
    """Serves some `sides` of one case: "eager", "compile", "warploom" or "accelerate"."""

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
        """`request` names a method of `_Side`. The side "tuned" is made when first asked about."""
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


class _Side:
    """A whole step, as plain calls and as one CUDA graph."""

    def __init__(self, step: Callable[[], torch.Tensor]) -> None:
        self._step, self._graph = step, torch.cuda.CUDAGraph()
        torch.cuda.reset_peak_memory_stats()
        step()
        self.peak_bytes = torch.cuda.max_memory_allocated()
        with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
            self._result = step()
        self._replays = self._calls = 0

    def result(self) -> np.ndarray:
        self._graph.replay()
        return self._result.float().cpu().numpy()

    def graph_us(self) -> float:
        self._replays = self._replays or max(1, int(LAP_US / self._time_us(1)))
        return self._time_us(self._replays)

    def plain_us(self) -> float:
        self._calls = self._calls or max(2, int(LAP_US / self._wall_us(1)))
        return self._wall_us(self._calls)

    def profile(self) -> str:
        """The slowest kernels. A dependent launch's time includes its wait for the one before."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._graph.replay()
            torch.cuda.synchronize()
        events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
        lines = [f"{e.device_time_total:12.1f} us {e.count:4} x {e.key[:110]}" for e in events]
        return "\n".join([*lines[:KERNELS_SHOWN], f"{sum(e.count for e in events)} kernels in all"])

    def _wall_us(self, calls: int) -> float:
        self._step()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            self._step()
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start) / calls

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
        model, step = CASES[case].build(min(CASES[case].layers, settings.layers))
        if CASES[case].four_bit:
            _round_weights(model, keep_packed="warploom" in sides)
        made, counts = {}, collections.Counter()
        for side in sides:
            call = partial(step, _prepared(model, side, settings))
            call()
            if side == "warploom" and settings.tune:
                with _counting(counts):
                    call()
            made[side] = _Side(call)
        results = {name: side.result() for name, side in made.items()}
        pipe.send(Ready(results, {name: side.peak_bytes for name, side in made.items()}, counts))
        while True:
            request, side = pipe.recv()
            if side not in made:
                from warploom.tuning.calls import tuned_by

                with tuned_by([settings.tune]):
                    made[side] = _Side(call)
            pipe.send(getattr(made[side], request)())
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()[-4000:]))


def _round_weights(model: torch.nn.Module, keep_packed: bool) -> None:
    """To 4 bits, in groups of 128. The output layer stays as it is, as in published checkpoints."""
    import warploom as wl
    import warploom.torch as wt

    if keep_packed:
        wt.quantize(model)
        return
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = wl.quantize(layer.weight.data).dequantize().to(layer.weight.dtype)


def _prepared(model, side: str, settings: argparse.Namespace):
    if side == "eager":
        return model
    if side == "compile":
        return torch.compile(model, dynamic=False)
    import warploom.torch

    if side == "accelerate":
        warploom.torch.accelerate(model)
        return model
    return warploom.torch.compile(model, dynamic=False, constant_weights=settings.constant_weights)


@contextlib.contextmanager
def _counting(counts: collections.Counter) -> Iterator[None]:
    """Unlike `warploom.torch.record`, this leaves out the products that stayed with PyTorch."""
    from warploom.calls.performing import watchers

    watchers.append(lambda problem, times: counts.update({problem: times}))
    yield
    watchers.pop()
