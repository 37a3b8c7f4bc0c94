"""Rereading a hot buffer beside a stream: 1.4 times as fast with policies, 1.2 with a window.

    python benchmarks/l2_reread.py

One kernel reads the hot buffer, then 32 MiB that it never reads again, 16 times over. It is
launched on the default stream. Each part of the hot buffer is reread either by the same SM, whose
L1 then keeps some of it, or by another each time. Each target is judged on the row that suits it
best, and every row is printed. With no GPU, the kernels are checked in the simulator.
"""

import contextlib
import functools
import itertools

import numpy as np
from verdicts import at_least, finish

import warploom as wl
from warploom import isa, runtime
from warploom.tuning.timing import Lap, interleave
from warploom.tuning.turns import card_turn

MIB = 1 << 20
HOT_MIB = (8, 12, 16, 20, 24, 28)
READERS = {"same": 0, "other": 37}  # how many blocks further on each turn's reader is
STREAM_MIB, ROUNDS, CALLS = 32, 16, 4
THREADS, WORDS, LOADS = 1024, 4, 2  # each thread has LOADS loads of WORDS words in flight
CHUNK = THREADS * WORDS * LOADS

# The priorities of the hot buffer and of the stream.
POLICIES = {
    "no policy": (None, None),
    "stream first": (None, "evict_first"),
    "hot last": ("evict_last", None),
    "both": ("evict_last", "evict_first"),
}
# The set-aside, as a multiple of the hot buffer. The target is judged on the scope's own choice.
WINDOWS = {"window": None, "1x": 1, "1.5x": 1.5, "2x": 2, "3x": 3}


@wl.kernel
def reread(hot, stream, sums, shift, *, priorities):
    """Each thread's sum of the words that it reads. Arrays are whole chunks."""
    isa.launch(sums.shape[0], threads=THREADS, blocks_per_sm=2)
    block, blocks, thread = isa.block_index(), sums.shape[0], isa.thread_index()
    hot_policy, stream_policy = (name and isa.cache_policy(name) for name in priorities)
    total = wl.alloc(wl.i32)
    total[()] = 0

    def read(chunks, first, policy):
        for step in wl.loops(step=wl.ceil_div(chunks.shape[0] - first, blocks)):
            words = wl.alloc(wl.i32, LOADS, WORDS)
            for i in wl.loops("unroll", i=LOADS):
                at = (i * THREADS + thread) * WORDS
                isa.copy(words[i, :], chunks[step * blocks + first, at : at + WORDS], policy)
            for i, j in wl.loops("unroll", i=LOADS, j=WORDS):
                total[()] += words[i, j]

    for turn in wl.loops(turn=stream.shape[0]):
        read(hot, (block + turn * shift) % blocks, hot_policy)
        read(stream[turn, :, :], block, stream_policy)
    sums[block, thread] = total[()]


def traced(priorities: tuple[str | None, str | None]) -> wl.Proc:
    shapes = ("Hot", CHUNK), ("Rounds", "Cold", CHUNK), ("Blocks", THREADS)
    arrays = (wl.tensor(wl.i32, *shape) for shape in shapes)
    return reread.trace(*arrays, wl.i32, priorities=priorities)


def check(name: str, hot, stream, sums) -> None:
    if int(sums.sum()) != len(stream) * int(hot.sum()) + int(stream.sum()):
        raise SystemExit(f"{name}: the sum is wrong.")


def simulate() -> None:
    random = np.random.default_rng(0)
    hot, stream = (random.integers(9, size=(*n, CHUNK), dtype=np.int32) for n in ((3,), (2, 1)))
    for name, priorities in POLICIES.items():
        sums = np.zeros((2, THREADS), np.int32)
        wl.simulate(traced(priorities), hot, stream, sums, READERS["other"])
        check(name, hot, stream, sums)
        hinted = wl.compile(traced(priorities)).ptx.count("L2::cache_hint")
        print(f"{name}: right in the simulator, with {hinted} hinted loads")
    print("There is no GPU, so nothing was timed.")


def scope(name: str, hot) -> contextlib.AbstractContextManager:
    if name not in WINDOWS:
        return contextlib.nullcontext()
    multiple = WINDOWS[name]
    return wl.l2.persist(hot, set_aside_bytes=multiple and int(multiple * hot.nbytes))


def measure() -> None:
    import torch

    def words(*shape: int) -> torch.Tensor:
        return torch.randint(1 << 16, shape, dtype=torch.int32, device="cuda")

    def lap(name: str, hot: torch.Tensor, shift: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call = functools.partial(kernels.get(name, kernels["no policy"]), hot, stream, sums, shift)
        # Lines that the last contender marked evict_last would take this one's room.
        torch.cuda.synchronize()
        runtime.driver.call("cuCtxResetPersistingL2Cache")
        with scope(name, hot):
            sums.zero_()
            call()  # keeps the card busy while the timed calls are queued
            start.record()
            for _ in range(CALLS):
                call()
            end.record()
        check(name, hot, stream, sums)
        return 1000 * start.elapsed_time(end) / CALLS

    card, chunks_per_mib = runtime.card(0), MIB // 4 // CHUNK
    kernels = {name: wl.compile(traced(priorities)) for name, priorities in POLICIES.items()}
    stream, sums = words(ROUNDS, STREAM_MIB * chunks_per_mib, CHUNK), words(2 * card.sms, THREADS)
    gains: dict[str, list[float]] = {name: [] for name in (*POLICIES, *WINDOWS)}
    sizes = f"{card.l2_bytes / MIB:g} MiB of L2, {card.persisting_l2_bytes / MIB:g} to set aside"
    print(f"{card.name}, {sizes}: microseconds with no policy, and the gains over that")
    print(f"{'SM':6}{'hot MiB':>8}{'time':>6}" + "".join(f"  {name:>6}" for name in gains))
    for (reader, shift), mib in itertools.product(READERS.items(), HOT_MIB):
        hot = words(mib * chunks_per_mib, CHUNK)
        laps: dict[str, Lap] = {name: functools.partial(lap, name, hot, shift) for name in gains}
        with card_turn(0):
            times = {name: timing.median_us for name, timing in interleave(laps).items()}
        for name, time_us in times.items():
            gains[name].append(times["no policy"] / time_us)
        cells = (f"  {gains[name][-1]:{max(len(name), 6)}.2f}" for name in gains)
        print(f"{reader:6}{mib:8}{times['no policy']:6.0f}{''.join(cells)}", flush=True)
    in_kernel = max(max(gains[name]) for name in POLICIES)
    finish(
        [
            at_least("gain from policies inside the kernel", in_kernel, 1.4),
            at_least("gain from a window on the default stream", max(gains["window"]), 1.2),
        ]
    )


if __name__ == "__main__":
    measure() if runtime.device_count() else simulate()
