"""One kernel keeps B in L2 while A streams past, releases B, then does the same with C.

Each block is one expert of a mixture: it multiplies a long run of tokens by its own weights, which
it rereads for each tile of them. On a GPU this times no policy, a window from the host, and
policies inside the kernel. Without one it checks the results and shows the instructions.
"""

import contextlib
import re
import statistics

import numpy as np
from tma_load import torch_with_hopper

import warploom as wl
from warploom import isa

ROWS, WIDTH, DEPTH, STAGES = 128, 64, 64, 6


@wl.kernel
def two_phase(a, b, c, d, *, policies):
    """`d[0] = a @ b.T` and `d[1] = a @ c.T`, for each expert."""
    isa.launch(a.shape[0], threads=160)
    expert, tiles, steps = isa.block_index(), a.shape[1] // ROWS, a.shape[2] // DEPTH
    a_tiles = wl.alloc(wl.bf16, STAGES, ROWS, DEPTH, space="shared")
    weight_tiles = wl.alloc(wl.bf16, STAGES, WIDTH, DEPTH, space="shared")
    ring = isa.Ring(STAGES, releases=4)
    with wl.when(isa.thread_index() == 0):
        ring.init()
    isa.sync_threads()

    with isa.role("producer", warps=range(4, 5)), wl.when(isa.elect()):
        keep = isa.cache_policy("evict_last") if policies else None
        stream = isa.cache_policy("evict_first") if policies else None
        slot = ring.cursor()
        for weights in b, c:
            for tile, k in wl.loops(tile=tiles, k=steps):
                full = slot.acquire(expect_bytes=(ROWS + WIDTH) * DEPTH * 2)
                rows, depth = (
                    slice(tile * ROWS, (tile + 1) * ROWS),
                    slice(k * DEPTH, (k + 1) * DEPTH),
                )
                isa.tma_load(a_tiles[slot.stage], a[expert, rows, depth], full, policy=stream)
                isa.tma_load(weight_tiles[slot.stage], weights[expert, :, depth], full, policy=keep)
                slot.advance()

    with isa.role("consumer", warps=range(4)):
        acc, slot = wl.alloc(wl.f32, ROWS, WIDTH, space="fragment"), ring.cursor()
        for phase, weights in enumerate((b, c)):
            for tile in wl.loops(tile=tiles):
                for k in wl.loops(k=steps):
                    slot.wait()
                    isa.wgmma_fence()
                    isa.wgmma(
                        acc, a_tiles[slot.stage], weight_tiles[slot.stage].T, accumulate=k > 0
                    )
                    isa.wgmma_commit()
                    isa.wgmma_wait()
                    with wl.when(isa.lane_index() == 0):
                        ring.release(slot.stage)
                    slot.advance()
                for i, j in isa.elements(acc):
                    d[phase, expert, tile * ROWS + i, j] = acc[i, j]
            if policies:  # the phase is over, so its weights give up their place
                thread = isa.thread_index()
                for line in wl.loops(line=steps):
                    with wl.when(thread < WIDTH):
                        isa.apply_priority(weights[expert, thread, line * 64 : line * 64 + 64])


def check_in_simulator():
    random, bf16 = np.random.default_rng(0), wl.bf16.numpy
    a, b, c = (random.integers(-2, 3, (2, n, 256)) for n in (2 * ROWS, WIDTH, WIDTH))
    for policies in False, True:
        arrays = [*(x.astype(bf16) for x in (a, b, c)), np.full((2, 2, 2 * ROWS, WIDTH), -1, bf16)]
        proc = two_phase.trace(*arrays, policies=policies)
        wl.simulate(proc, *arrays)
        np.testing.assert_array_equal(arrays[3], np.stack([a @ b.mT, a @ c.mT]).astype(bf16))
    print("Both kernels are exact in the simulator. The one with policies uses:")
    for opcode in dict.fromkeys(re.findall(r"\S*\.L2::\S*", wl.compile(proc).ptx)):
        print(f"  {opcode}")
    print("There is no PyTorch with a Hopper GPU, so nothing was timed.")


def time_on_gpu(torch):
    experts = torch.cuda.get_device_properties(0).multi_processor_count
    sizes = 16 * ROWS, WIDTH, WIDTH
    a, b, c = (torch.randint(-2, 3, (experts, n, 1024), device="cuda").bfloat16() for n in sizes)
    b, c = wl.l2.pack(b, c)
    wanted = torch.stack([a.float() @ weights.float().mT for weights in (b, c)]).bfloat16()
    d = torch.empty_like(wanted)
    plain, hinted = (wl.compile(two_phase.trace(a, b, c, d, policies=p)) for p in (False, True))
    contenders = {
        "no policy": (plain, contextlib.nullcontext),
        "a window from the host": (plain, lambda: wl.l2.persist(b, c)),
        "policies in the kernel": (hinted, contextlib.nullcontext),
    }
    samples = {name: [] for name in contenders}
    for _ in range(7):  # they take turns, and so share any drift of the clock
        for name, (kernel, scope) in contenders.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            d.fill_(float("nan"))
            with scope():
                kernel(a, b, c, d)
                start.record()
                for _ in range(4):
                    kernel(a, b, c, d)
                end.record()
            torch.testing.assert_close(d, wanted, rtol=0, atol=0)
            samples[name].append(1000 * start.elapsed_time(end) / 4)
    times = {name: statistics.median(values) for name, values in samples.items()}
    print(f"{torch.cuda.get_device_name()}: B and C are {b.nbytes / 2**20:.1f} MiB each.")
    for name, time_us in times.items():
        print(f"  {name:24}{time_us:7.0f} us  {times['no policy'] / time_us:.2f}x")
    print(f"The winner is {min(times, key=times.get)}.")


if __name__ == "__main__":
    if torch := torch_with_hopper():
        time_on_gpu(torch)
    else:
        check_in_simulator()
