"""`d = a @ b.T` in bf16, on warploom.isa alone: the last step of docs/tutorial.md."""

import numpy as np

import warploom as wl
from warploom import isa

A, B, D = (wl.tensor(wl.bf16, *shape) for shape in ("MK", "NK", "MN"))
BM, BN, BK, STAGES = 128, 256, 64, 4


@wl.kernel
def gemm(a: A, b: B, d: D):
    # A cluster is two blocks, one above the other, so they share each tile of b.
    rows, columns = wl.ceil_div(a.shape[0], 2 * BM), wl.ceil_div(b.shape[0], BN)
    steps = wl.ceil_div(a.shape[1], BK)
    isa.launch(2 * rows * columns, threads=384, cluster=2, persistent=True, dependent=True)
    rank, warp, lane = isa.cluster_rank(), isa.warp_index(), isa.lane_index()
    a_tiles = wl.alloc(wl.bf16, STAGES, BM, BK, space="shared")
    b_tiles = wl.alloc(wl.bf16, STAGES, BN, BK, space="shared")
    outgoing = wl.alloc(wl.bf16, 8, 2, 16, 64, space="shared")  # two buffers for each warp
    ring = isa.Ring(STAGES, releases=16)  # 8 warps in each of 2 blocks
    with wl.when(isa.thread_index() == 0):
        isa.prefetch_tensor_maps()
        ring.init()
        isa.fence_mbarrier_init()
    isa.cluster_sync()
    isa.wait_for_previous_kernel()
    isa.let_next_kernel_start()

    def my_tiles():
        first, clusters = isa.block_index() // 2, isa.grid_size() // 2
        for turn in wl.loops(turn=wl.ceil_div(rows * columns - first, clusters)):
            row, column = isa.grouped_tile(first + turn * clusters, rows, columns, group=8)
            yield (2 * row + rank) * BM, column * BN

    with isa.role("producer", warps=range(8, 12), registers=40):
        with wl.when(warp == 8), wl.when(isa.elect()):
            slot, half = ring.cursor(), rank * (BN // 2)
            for m, n in my_tiles():
                for k in wl.loops(k=steps):
                    full = slot.acquire(expect_bytes=(BM + BN) * BK * 2)
                    depth = slice(k * BK, k * BK + BK)
                    isa.tma_load(a_tiles[slot.stage], a[m : m + BM, depth], full)
                    mine = b_tiles[slot.stage, half : half + BN // 2]
                    isa.tma_load(mine, b[n + half : n + half + BN // 2, depth], full, multicast=3)
                    slot.advance()

    with isa.role("consumer", warps=range(8), registers=232):
        acc = wl.alloc(wl.f32, 64, BN, space="fragment")
        slot, previous = ring.cursor(), wl.alloc(wl.i32, name="previous")
        top, own = warp // 4 * 64, warp % 4 * 16
        for m, n in my_tiles():
            for i, j in isa.elements(acc):
                acc[i, j] = 0
            for k in wl.loops(k=steps):
                slot.wait()
                isa.wgmma_fence()
                isa.wgmma(acc, a_tiles[slot.stage, top : top + 64], b_tiles[slot.stage].T)
                isa.wgmma_commit()
                isa.wgmma_wait(1)  # this step runs on; the one before has read its slot
                with wl.when((k > 0) & (lane < 2)):
                    ring.release(previous[()], rank=lane)
                previous[()] = slot.stage
                slot.advance()
            isa.wgmma_wait(0)
            with wl.when((steps > 0) & (lane < 2)):
                ring.release(previous[()], rank=lane)
            for part in wl.loops("unroll", part=BN // 64):
                buffer, y, x = outgoing[warp, part % 2], m + top + own, n + part * 64
                with wl.when(lane == 0):
                    isa.bulk_wait(1, read=True)  # the store before last has left this buffer
                isa.sync_warp()
                isa.stmatrix(buffer, acc[own : own + 16, part * 64 : part * 64 + 64])
                isa.fence_proxy_async()
                isa.sync_warp()
                with wl.when(lane == 0):
                    isa.tma_store(d[y : y + 16, x : x + 64], buffer)
                    isa.bulk_commit()
        with wl.when(lane == 0):
            isa.bulk_wait(0)
    isa.cluster_sync()  # a block's barriers must outlive its neighbour's last arrival


if __name__ == "__main__":
    from tma_load import torch_with_hopper

    random, bf16 = np.random.default_rng(0), wl.bf16.numpy
    a, b = (random.integers(-2, 3, (n, 328)).astype(np.float32) for n in (300, 520))
    d = np.full((300, 520), np.nan, bf16)
    wl.simulate(gemm.trace(), a.astype(bf16), b.astype(bf16), d)
    np.testing.assert_array_equal(d, (a @ b.T).astype(bf16))
    kernel = wl.compile(gemm.trace(), target="sm_90a")
    print(f"The simulator gives the exact product, and finds no race.\n{kernel}")
    if torch := torch_with_hopper():
        arrays = [torch.tensor(x, dtype=torch.bfloat16).cuda() for x in (a, b, np.ones(d.shape))]
        kernel(*arrays)
        np.testing.assert_array_equal(arrays[2].float().cpu(), d.astype(np.float32))
        print("The GPU gives the same bits.")
