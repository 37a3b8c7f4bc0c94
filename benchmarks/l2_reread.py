"""Rereading a hot buffer beside a stream: 1.4 times as fast with policies, 1.2 with a window.

    python benchmarks/l2_reread.py

One kernel reads the hot buffer, then 32 MiB that it never reads again, 16 times over. It is
launched on the default stream. Each target is judged at the hot size that suits it best, and every
size is printed. With no GPU, the kernels are checked in the simulator.
"""

import contextlib
import functools

import numpy as np
from verdicts import at_least, finish

import warploom as wl
from warploom import isa, runtime
from warploom.tuning.timing import Lap, interleave
from warploom.tuning.turns import card_turn

MIB = 1 << 20
HOT_MIB = (8, 16, 24)
STREAM_MIB, ROUNDS, CALLS = 32, 16, 4
THREADS, WORDS, LOADS = 1024, 4, 2  # each thread has LOADS loads of WORDS words in flight
CHUNK = THREADS * WORDS * LOADS

# The priorities of the hot buffer and of the stream.
POLICIES = {
    "no policy": (None, None),
    "stream evict_first": (None, "evict_first"),
    "hot evict_last": ("evict_last", None),
    "both": ("evict_last", "evict_first"),
}


@wl.kernel
def reread(hot, stream, sums, *, priorities):
    """Each thread's sum of the words that it reads. Arrays are whole chunks."""
    isa.launch(sums.shape[0], threads=THREADS, blocks_per_sm=2)
    block, blocks, thread = isa.block_index(), sums.shape[0], isa.thread_index()
    hot_policy, stream_policy = (name and isa.cache_policy(name) for name in priorities)
    total = wl.alloc(wl.i32)
    total[()] = 0

    def read(chunks, policy):
        for step in wl.loops(step=wl.ceil_div(chunks.shape[0] - block, blocks)):
            words = wl.alloc(wl.i32, LOADS, WORDS)
            for i in wl.loops("unroll", i=LOADS):
                at = (i * THREADS + thread) * WORDS
                isa.copy(words[i, :], chunks[step * blocks + block, at : at + WORDS], policy)
            for i, j in wl.loops("unroll", i=LOADS, j=WORDS):
                total[()] += words[i, j]

    for turn in wl.loops(turn=stream.shape[0]):
        read(hot, hot_policy)
        read(stream[turn, :, :], stream_policy)
    sums[block, thread] = total[()]


def traced(priorities: tuple[str | None, str | None]) -> wl.Proc:
    shapes = ("Hot", CHUNK), ("Rounds", "Cold", CHUNK), ("Blocks", THREADS)
    return reread.trace(*(wl.tensor(wl.i32, *shape) for shape in shapes), priorities=priorities)


def check(name: str, hot, stream, sums) -> None:
    if int(sums.sum()) != len(stream) * int(hot.sum()) + int(stream.sum()):
        raise SystemExit(f"{name}: the sum is wrong.")


def simulate() -> None:
    random = np.random.default_rng(0)
    hot, stream = (random.integers(9, size=(*n, CHUNK), dtype=np.int32) for n in ((3,), (2, 1)))
    for name, priorities in POLICIES.items():
        sums = np.zeros((2, THREADS), np.int32)
        wl.simulate(traced(priorities), hot, stream, sums)
        check(name, hot, stream, sums)
        hinted = wl.compile(traced(priorities)).ptx.count("L2::cache_hint")
        print(f"{name}: right in the simulator, with {hinted} hinted loads")
    print("There is no GPU, so nothing was timed.")


def measure() -> None:
    import torch

    def words(*shape: int) -> torch.Tensor:
        return torch.randint(1 << 16, shape, dtype=torch.int32, device="cuda")

    def lap(name: str, kernel: runtime.Kernel, hot: torch.Tensor, window: bool) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Lines that the last contender marked evict_last would take this one's room.
        torch.cuda.synchronize()
        runtime.driver.call("cuCtxResetPersistingL2Cache")
        with wl.l2.persist(hot) if window else contextlib.nullcontext():
            sums.zero_()
            kernel(hot, stream, sums)  # keeps the card busy while the timed calls are queued
            start.record()
            for _ in range(CALLS):
                kernel(hot, stream, sums)
            end.record()
        check(name, hot, stream, sums)
        return 1000 * start.elapsed_time(end) / CALLS

    card, chunks_per_mib = runtime.card(0), MIB // 4 // CHUNK
    kernels = {name: wl.compile(traced(priorities)) for name, priorities in POLICIES.items()}
    kernels["window"] = kernels["no policy"]
    stream, sums = words(ROUNDS, STREAM_MIB * chunks_per_mib, CHUNK), words(2 * card.sms, THREADS)
    print(f"{card.name}: microseconds, and the gain over no policy")
    gains: dict[str, list[float]] = {name: [] for name in kernels}
    for mib in HOT_MIB:
        hot = words(mib * chunks_per_mib, CHUNK)
        laps: dict[str, Lap] = {
            name: functools.partial(lap, name, kernel, hot, name == "window")
            for name, kernel in kernels.items()
        }
        with card_turn(0):
            times = {name: timing.median_us for name, timing in interleave(laps).items()}
        for name, time_us in times.items():
            gains[name].append(times["no policy"] / time_us)
        cells = (f"{name} {times[name]:.0f} ({gains[name][-1]:.2f})" for name in times)
        print(f"hot {mib} MiB: {', '.join(cells)}")
    in_kernel = max(max(gains[name]) for name in POLICIES)
    finish(
        [
            at_least("gain from policies inside the kernel", in_kernel, 1.4),
            at_least("gain from a window on the default stream", max(gains["window"]), 1.2),
        ]
    )


if __name__ == "__main__":
    measure() if runtime.device_count() else simulate()
