"""Two TMA loads on one mbarrier: MLIR's TMA integration test, in Warploom.

Run it as a script, or check its PTX against the comments below:

    warploom compile examples/tma_load.py:tma_load --emit ptx \\
        --target "features=+ptx80 chip=sm_90 O=3" | filecheck examples/tma_load.py
"""

# CHECK: .version 8.0
# CHECK: mbarrier.init
# CHECK: mbarrier.arrive.expect_tx
# CHECK: cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
# CHECK: cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
# CHECK: mbarrier.arrive.expect_tx
# CHECK: mbarrier.try_wait.parity

import sys

import numpy as np

import warploom as wl
from warploom import isa

THREADS = 128


@wl.kernel
def tma_load(lhs: wl.tensor(wl.f32, 64, 8), rhs: wl.tensor(wl.f32, 8, 128)):
    isa.launch(1, threads=THREADS)
    thread = isa.thread_index()
    lhs_tile = wl.alloc(wl.f32, 64, 8, space="shared")
    rhs_tile = wl.alloc(wl.f32, 8, 128, space="shared")
    loaded = wl.alloc(isa.mbarrier, space="shared")

    def report(moment):
        wl.printf(f"[GPU] TMA {moment} lhs[45][7] %f\n", lhs_tile[45, 7])
        wl.printf(f"[GPU] TMA {moment} rhs[7][0] %f\n", rhs_tile[7, 0])

    with wl.when(thread == 0):
        isa.mbarrier_init(loaded, THREADS)
    for i in wl.loops(i=4):
        lhs_tile[i * 16 + thread // 8, thread % 8] = 0
    for j in wl.loops(j=8):
        rhs_tile[j, thread] = 0
    isa.fence_proxy_async()  # or TMA, which is another proxy, could land before the zeros
    isa.sync_threads()

    with wl.when(thread == 0):
        isa.mbarrier_arrive(loaded, expect_bytes=6144)
        report("BEFORE")
        isa.tma_load(lhs_tile, lhs, loaded)
        isa.tma_load(rhs_tile, rhs, loaded)
    with wl.when(thread > 0):
        isa.mbarrier_arrive(loaded, expect_bytes=0)
    isa.mbarrier_wait(loaded, 0)
    with wl.when(thread == 0):
        report("LOADED")


def torch_with_hopper():
    try:
        import torch
    except ImportError:
        return None
    hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    return torch if hopper else None


if __name__ == "__main__":
    lhs = np.tile(np.arange(8, dtype=np.float32), (64, 1))
    rhs = np.full((8, 128), 3, np.float32)
    if torch := torch_with_hopper():
        kernel = wl.compile(tma_load.trace(), target="sm_90")
        kernel(torch.from_numpy(lhs).cuda(), torch.from_numpy(rhs).cuda())
        torch.cuda.synchronize()
    else:
        print("No PyTorch with a Hopper GPU, so this is the simulator.", file=sys.stderr)
        wl.simulate(tma_load.trace(), lhs, rhs)
