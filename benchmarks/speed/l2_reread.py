"""Rereading a hot buffer beside a stream: 1.4 times as fast with policies, 1.2 with a window.

    python -m benchmarks.speed.l2_reread

One kernel reads the hot buffer, then a part of the stream that it never reads again, 16 times over,
on the default stream. In the last rows it writes the stream back too. Every gain is over the kernel
with plain loads and no policy. Each target is judged on the row that suits it best, and every row
is printed. With no GPU, the kernels are checked in the simulator.
"""

import contextlib
import functools
from typing import NamedTuple

import numpy as np

import warploom as wl
from benchmarks.verdicts import at_least, finish
from warploom import isa, runtime
from warploom.tuning.timing import Lap, interleave
from warploom.tuning.turns import card_turn

MIB = 1 << 20
ROUNDS, CALLS = 16, 4
THREADS, WORDS, LOADS = 1024, 4, 2  # each thread has LOADS loads of WORDS words in flight
CHUNK = THREADS * WORDS * LOADS

# MiB of the hot buffer and of each part of the stream, and whether the stream is written.
ROWS = [
    *((hot, 32, False) for hot in (8, 16, 24, 28)),
    *((16, 16, False), (24, 24, False), (30, 24, False)),
    *((16, 32, True), (30, 24, True)),
]


class Hints(NamedTuple):
    """The priorities of the two buffers, and whether loads take no room in L1."""

    hot: str | None = None
    stream: str | None = None
    once: bool = False


POLICIES = {
    "plain": Hints(),
    "stream first": Hints(stream="evict_first"),
    "hot last": Hints(hot="evict_last"),
    "both": Hints("evict_last", "evict_first"),
    "once": Hints(once=True),
    "once, hot last": Hints(hot="evict_last", once=True),
}
WINDOWS = {"window": "plain", "once, window": "once"}  # the kernel that each is put around


@wl.kernel
def reread(hot, stream, sums, *, hints, writes):
    """Each thread's sum of the words that it reads. Arrays are whole chunks."""
    isa.launch(sums.shape[0], threads=THREADS, blocks_per_sm=2)
    block, blocks, thread = isa.block_index(), sums.shape[0], isa.thread_index()
    hot_policy, stream_policy = (name and isa.cache_policy(name) for name in hints[:2])
    total = wl.alloc(wl.i32)
    total[()] = 0

    def read(chunks, policy, writes):
        for step in wl.loops(step=wl.ceil_div(chunks.shape[0] - block, blocks)):
            words = wl.alloc(wl.i32, LOADS, WORDS)
            starts = ((i * THREADS + thread) * WORDS for i in range(LOADS))
            places = [chunks[step * blocks + block, at : at + WORDS] for at in starts]
            for i, place in enumerate(places):
                isa.copy(words[i, :], place, policy, once=hints.once)
            for i, j in wl.loops("unroll", i=LOADS, j=WORDS):
                total[()] += words[i, j]
            for i, place in enumerate(places if writes else ()):
                isa.copy(place, words[LOADS - 1 - i, :], policy)  # a swap, which keeps the sum

    for turn in wl.loops(turn=stream.shape[0]):
        read(hot, hot_policy, writes=False)
        read(stream[turn, :, :], stream_policy, writes)
    sums[block, thread] = total[()]


def traced(hints: Hints, writes: bool) -> wl.Proc:
    shapes = ("Hot", CHUNK), ("Rounds", "Cold", CHUNK), ("Blocks", THREADS)
    arrays = (wl.tensor(wl.i32, *shape) for shape in shapes)
    return reread.trace(*arrays, hints=hints, writes=writes)


def check(name: str, hot, stream, sums) -> None:
    if int(sums.sum()) != len(stream) * int(hot.sum()) + int(stream.sum()):
        raise SystemExit(f"{name}: the sum is wrong.")


def simulate() -> None:
    random = np.random.default_rng(0)
    hot, stream = (random.integers(9, size=(*n, CHUNK), dtype=np.int32) for n in ((3,), (2, 1)))
    for name, hints in POLICIES.items():
        for writes in False, True:
            sums = np.zeros((2, THREADS), np.int32)
            wl.simulate(traced(hints, writes), hot, stream, sums)
            check(name, hot, stream, sums)
        hinted = wl.compile(traced(hints, writes)).ptx.count("L2::cache_hint")
        print(f"{name}: right in the simulator, with {hinted} hinted accesses")
    print("There is no GPU, so nothing was timed.")


def measure() -> None:
    import torch

    def words(*shape: int) -> torch.Tensor:
        return torch.randint(1 << 16, shape, dtype=torch.int32, device="cuda")

    @functools.cache
    def compiled(name: str, writes: bool) -> runtime.Kernel:
        return wl.compile(traced(POLICIES[WINDOWS.get(name, name)], writes))

    def lap(name: str, kernel: runtime.Kernel, hot: torch.Tensor, stream: torch.Tensor) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Lines that the last contender marked evict_last would take this one's room.
        torch.cuda.synchronize()
        runtime.driver.call("cuCtxResetPersistingL2Cache")
        with wl.l2.persist(hot) if name in WINDOWS else contextlib.nullcontext():
            sums.zero_()
            kernel(hot, stream, sums)  # keeps the card busy while the timed calls are queued
            start.record()
            for _ in range(CALLS):
                kernel(hot, stream, sums)
            end.record()
        check(name, hot, stream, sums)
        return 1000 * start.elapsed_time(end) / CALLS

    card, chunks_per_mib = runtime.card(0), MIB // 4 // CHUNK
    sums = words(2 * card.sms, THREADS)
    gains: dict[str, list[float]] = {name: [] for name in (*POLICIES, *WINDOWS)}
    print(f"{card.name}, {card.l2_bytes / MIB:g} MiB of L2: sizes in MiB, and gains over plain")
    print("hot  stream      plain, us" + "".join(f"  {name}" for name in gains))
    for hot_mib, stream_mib, writes in ROWS:
        hot = words(hot_mib * chunks_per_mib, CHUNK)
        stream = words(ROUNDS, stream_mib * chunks_per_mib, CHUNK)
        laps: dict[str, Lap] = {
            name: functools.partial(lap, name, compiled(name, writes), hot, stream)
            for name in gains
        }
        with card_turn(0):
            times = {name: timing.median_us for name, timing in interleave(laps).items()}
        for name, time_us in times.items():
            gains[name].append(times["plain"] / time_us)
        cells = "".join(f"  {gains[name][-1]:{len(name)}.2f}" for name in gains)
        use = "written" if writes else "read"
        print(f"{hot_mib:3}{stream_mib:4} {use:8}{times['plain']:10.0f}{cells}", flush=True)
    in_kernel, windowed = (max(max(gains[name]) for name in kind) for kind in (POLICIES, WINDOWS))
    finish(
        [
            at_least("gain from policies inside the kernel", in_kernel, 1.4),
            at_least("gain from a window on the default stream", windowed, 1.2),
        ]
    )


if __name__ == "__main__":
    measure() if runtime.device_count() else simulate()
