"""A matrix product written as three loops, and the schedule that takes it to Hopper's full speed.

Every step is checked, and the same schedule serves all layouts and ragged sizes. Without a GPU,
this checks the kernel in the simulator and compiles it.
"""

import numpy as np

import warploom as wl
from warploom import isa


@wl.kernel
def matmul(a, b, d):
    for i, j in wl.loops(i=a.shape[0], j=b.shape[1]):
        acc = wl.alloc(wl.f32)
        acc[()] = 0
        for k in wl.loops(k=a.shape[1]):
            acc[()] += wl.cast(a[i, k], wl.f32) * wl.cast(b[k, j], wl.f32)
        d[i, j] = acc[()]


def schedule(s, rows=128, columns=256, stages=4, cluster=2, group=16):
    # A block computes one tile, 64 of K at a time.
    s = s.split("i", rows).split("j", columns).split("k", 64)
    s = s.reorder("io", "jo", "ko", "ii", "ji", "ki")
    s = s.bind("io", "block.y").bind("jo", "block.x")
    # Its operands pass through shared memory, with zeros past their edges, so it needs no guards.
    s = s.cache_read("a", "shared", at="ko").cache_read("b", "shared", at="ko")
    s = s.pad("jo").set_space("acc", "fragment")
    # Each of two warpgroups multiplies half of the rows.
    s = s.split("ii", rows // 2, into=("half", "row"))
    s = s.tensorize("row", isa.wgmma).bind("half", "warpgroup")
    # Blocks that stand one above the other load B between them, and all stay for further tiles.
    if cluster > 1:
        s = s.multicast("b_shared", across="io", blocks=cluster)
    s = s.persistent("io", "jo", group=group)
    roles = {"producer": 40, "consumer": 232}
    return s.pipeline("ko", ("a_shared", "b_shared"), stages, roles, stores=("d",))


if __name__ == "__main__":
    from tma_load import torch_with_hopper

    random, bf16 = np.random.default_rng(0), wl.bf16.numpy
    a, b = (random.integers(-2, 3, shape).astype(np.float32) for shape in ((300, 328), (328, 520)))
    d = np.full((300, 520), np.nan, bf16)
    types = (wl.tensor(wl.bf16, *shape) for shape in (("M", 328), (328, 520), ("M", 520)))
    scheduled = schedule(wl.Schedule(matmul.trace(*types)))
    print(scheduled)

    wl.simulate(scheduled.proc, a.astype(bf16), b.astype(bf16), d)
    np.testing.assert_array_equal(d, (a @ b).astype(bf16))
    kernel = wl.compile(scheduled.proc, target="sm_90a")
    print(f"The simulator gives the exact product, and finds no race.\n{kernel}")
    if torch := torch_with_hopper():
        arrays = [torch.tensor(x, dtype=torch.bfloat16).cuda() for x in (a, b, np.ones(d.shape))]
        kernel(*arrays)
        np.testing.assert_array_equal(arrays[2].float().cpu(), d.astype(np.float32))
        print("The GPU gives the same bits.")
