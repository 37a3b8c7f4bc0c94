"""Whole models on Warploom, beside the faster of eager PyTorch and torch.compile.

    python -m benchmarks.models [CASE...] [--tune DIR] [--layers N] [--together] [--profile]

The baselines of a case compile in one process and our side in another. As soon as both are ready,
all other processes are paused, and the sides take turns: first to replay one CUDA graph of the
whole step, then to make plain calls. With `--tune`, our side's problems are first tuned into that
folder, and its graph is timed with that too.

This needs the transformers and torchvision packages. `--together` holds two copies of every model
at once, so name a few cases, or cut them with `--layers`.
"""

import argparse
import contextlib
import os
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np

from benchmarks.models.cases import CASES
from benchmarks.models.worker import Ready, Worker
from benchmarks.verdicts import at_least, at_most, finish
from warploom import cli, workloads
from warploom.tuning.bench import usable_gpu
from warploom.tuning.compilers import usable_cores
from warploom.tuning.timing import interleave
from warploom.tuning.turns import card_turn

BASELINES = ("compile", "eager")
ROUNDS = 7
LEAST_TOLERANCE = 2**-6  # a few units in bf16's last place


def processes(case: str) -> list[tuple[str, ...]]:
    """The sides that each of the case's processes serves."""
    return [BASELINES, ("warploom",), *[("accelerate",)] * bool(CASES[case].accelerated)]


def run(cases: list[str], settings: argparse.Namespace) -> list[bool]:
    met = dict.fromkeys(cases, False)
    workers = [Worker(case, sides, settings) for case in cases for sides in processes(case)]
    try:
        for case, ready in as_ready(workers, settings.time_limit):
            try:
                with contextlib.ExitStack() as stack:
                    for other in (worker for worker in workers if worker.case != case):
                        stack.enter_context(other.paused())
                    if settings.tune:
                        tune(case, ready, settings.tune)
                    met[case] = judge(case, ready)
                if settings.profile:
                    for worker in ready:
                        side = worker.sides[0]
                        print(f"{case}, {side}:\n{worker.ask('profile', side)}", flush=True)
            except RuntimeError as error:
                print(f"{case}: {error}", flush=True)
            for worker in ready:
                worker.stop()
    finally:
        for worker in workers:
            worker.stop()
    return list(met.values())


def as_ready(workers: list[Worker], limit_s: float) -> Iterator[tuple[str, dict[Worker, Ready]]]:
    """Each case with those of its workers that got ready, once it waits for no other."""
    start, waiting = time.monotonic(), {worker.pipe: worker for worker in workers}
    ready: dict[str, dict[Worker, Ready]] = {worker.case: {} for worker in workers}
    while waiting:
        pipes = wait(list(waiting), max(start + limit_s - time.monotonic(), 0))
        worker = waiting.pop(pipes[0] if pipes else next(iter(waiting)))
        name = f"{worker.case}, {' and '.join(worker.sides)}"
        try:
            if not pipes:
                raise RuntimeError("not ready within the time limit")
            ready[worker.case][worker] = worker.answer()
            print(f"{name}: ready after {time.monotonic() - start:.0f} s", flush=True)
        except RuntimeError as error:
            worker.stop()
            print(f"{name}: {error}", flush=True)
        if all(other.case != worker.case for other in waiting.values()):
            yield worker.case, ready[worker.case]


def tune(case: str, ready: dict[Worker, Ready], folder: Path) -> None:
    """Gives our worker one more side."""
    for worker, each in ready.items():
        if each.counts:
            folder.mkdir(parents=True, exist_ok=True)
            workload = folder / f"{case}.csv"
            workloads.write_csv(workload, [workloads.Entry(*item) for item in each.counts.items()])
            if cli.main(["tune", str(workload), "-o", str(folder), "--no-vendor", "--no-grid"]):
                raise RuntimeError("tuning failed")
            each.results["tuned"] = worker.ask("result", "tuned")


def measure(case: str, ready: dict[Worker, Ready], request: str) -> dict[str, float]:
    """Each side's microseconds a step, as a graph or in plain calls."""
    laps = {
        side: partial(worker.ask, request, side)
        for worker, each in ready.items()
        for side in each.results
        if (side, request) != ("tuned", "plain_us")  # only its graph keeps the tuned kernels
    }
    with card_turn(0):
        interleave(laps, 1)  # meanwhile, what the others had queued drains
        timings = interleave(laps, ROUNDS)
    figures = (f"{side} {t.median_us:.1f} us ± {t.spread:.1%}" for side, t in timings.items())
    way = request.removesuffix("_us")
    print(f"{case}, {way}: {', '.join(figures) or 'nothing to time'}", flush=True)
    return {side: timing.median_us for side, timing in timings.items()}


def judge(name: str, ready: dict[Worker, Ready]) -> bool:
    case = CASES[name]
    graph, plain = (measure(name, ready, request) for request in ("graph_us", "plain_us"))
    if len(ready) < len(processes(name)):
        return False
    results = {side: result for each in ready.values() for side, result in each.results.items()}
    peaks = {side: size for each in ready.values() for side, size in each.peak_bytes.items()}

    def distance(side: str) -> float:
        eager = results["eager"]
        return float(np.linalg.norm(results[side] - eager) / np.linalg.norm(eager))

    def speed(times: dict[str, float], side: str) -> float:
        return min(times[baseline] for baseline in BASELINES) / times[side]

    # Twice torch.compile's own distance, since rounding errors grow with the depth.
    bound, met = max(2 * distance("compile"), LEAST_TOLERANCE), []
    for side in (side for side in results if side not in BASELINES):
        label = f"{name}, {side}"
        met.append(at_most(f"{label}, distance from eager's result", distance(side), bound))
        if side == "accelerate":
            ratio = plain["eager"] / plain[side]
            met.append(at_least(f"{label}, speed against eager's", ratio, case.accelerated))
        else:
            met.append(at_least(f"{label}, speed as a graph", speed(graph, side), case.target))
    met.append(at_least(f"{name}, speed in plain calls", speed(plain, "warploom"), 1.0))
    if case.memory:
        share = peaks["warploom"] / peaks["compile"]
        met.append(at_most(f"{name}, peak memory over torch.compile's", share, case.memory))
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--layers", type=int, default=32, help="cut language models to this many")
    parser.add_argument("--together", action="store_true", help="compile every case at once")
    parser.add_argument("--time-limit", type=float, default=900, help="seconds to get ready")
    parser.add_argument("--constant-weights", action="store_true", help="make that promise")
    parser.add_argument("--profile", action="store_true", help="list each side's slowest kernels")
    parser.add_argument("--tune", metavar="DIR", type=Path, help="also time our side once tuned")
    settings = parser.parse_args()
    if unknown := set(settings.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")
    cases = list(dict.fromkeys(settings.cases or CASES))
    batches = [cases] if settings.together else [[case] for case in cases]
    # Inductor would start a pool of compilers as large as the machine in every process.
    threads = 3 * usable_cores() // (2 * len(batches[0]))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(threads, 1)))
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    print(
        f"{usable_gpu(0).name}; at most {settings.layers} layers; "
        f"constant_weights={settings.constant_weights}",
        flush=True,
    )
    finish([verdict for batch in batches for verdict in run(batch, settings)])


if __name__ == "__main__":
    main()
