"""Causal attention in tiles, in the manner of FlashAttention-3: a chapter of docs/tutorial.md."""

import math

import numpy as np

import warploom as wl
from warploom import isa

TILE, WIDTH, STAGES = 128, 128, 2
LOG2_SCALE = math.log2(math.e) / math.sqrt(WIDTH)
Heads = wl.tensor(wl.bf16, "batch", "heads", "tokens", WIDTH)


@wl.kernel
def attention(q: Heads, k: Heads, v: Heads, o: Heads):
    isa.launch(tiles := wl.ceil_div(q.shape[2], TILE), q.shape[1], q.shape[0], threads=384)
    diagonal = tiles - 1 - isa.block_index("x")  # the longest rows start first
    m, head, warp = diagonal * TILE, (isa.block_index("z"), isa.block_index("y")), isa.warp_index()
    Q = wl.alloc(q.dtype, TILE, WIDTH, space="shared")
    K, V = (wl.alloc(q.dtype, STAGES, TILE, WIDTH, space="shared") for _ in "KV")
    queries, keys, values = (isa.Ring(n, releases=2).cursor() for n in (1, STAGES, STAGES))
    with wl.when(isa.thread_index() == 0):
        isa.prefetch_tensor_maps()
        for slot in queries, keys, values:
            slot.ring.init()
    isa.sync_threads()

    with isa.role("producer", range(8, 12), registers=24), wl.when(warp == 8), wl.when(isa.elect()):
        wl.copy(Q, q[*head, m : m + TILE], queries)
        for step in wl.loops(step=diagonal + 1):
            n = m - step * TILE
            for slot, stages, array in (keys, K, k), (values, V, v):
                wl.copy(stages[slot.stage], array[*head, n : n + TILE], slot)
                slot.advance()

    with isa.role("consumer", range(8), registers=240):
        top = warp // 4 * 64
        S, P = (wl.alloc(dtype, 64, TILE, space="fragment") for dtype in (wl.f32, q.dtype))
        out, peak, total = wl.full((64, WIDTH), 0.0), wl.full(64, -math.inf), wl.full(64, 0.0)

        def start(slot, d, a, b, accumulate):
            slot.wait()
            isa.wgmma_fence()
            isa.wgmma(d, a, b, accumulate=accumulate)
            isa.wgmma_commit()

        def finish(slot, pending):
            isa.wgmma_wait(pending)
            with wl.when(isa.thread_index() % 128 == 0):
                slot.ring.release(slot.stage)
            slot.advance()

        def softmax():
            new_peak = wl.maximum(peak, wl.max(S, axis=1) * LOG2_SCALE)
            factor = isa.fast_exp2(peak - new_peak)
            S[...] = isa.fast_exp2(S * LOG2_SCALE - new_peak[:, None])
            peak[...], total[...] = new_peak, total * factor + wl.sum(S, axis=1)
            return factor

        queries.wait()
        start(keys, S, Q[top : top + 64], K[keys.stage].T, False)
        finish(keys, pending=0)
        row, column = wl.indices(S)
        S[...] = wl.where(column <= top + row, S, -math.inf)
        softmax()
        P[...] = S
        for _ in wl.loops(step=diagonal):
            start(keys, S, Q[top : top + 64], K[keys.stage].T, False)
            start(values, out, P, V[values.stage], True)
            finish(keys, pending=1)
            factor = softmax()  # while the tensor cores multiply the last step's P by V
            finish(values, pending=0)
            P[...] = S
            out *= factor[:, None]
        start(values, out, P, V[values.stage], True)
        finish(values, pending=0)
        wl.copy(Q[top : top + 64], out * isa.fast_reciprocal(total)[:, None])  # Q is done with
        isa.fence_proxy_async()
        isa.barrier_sync(1 + warp // 4, 128)
        with wl.when(isa.thread_index() % 128 == 0):
            isa.tma_store(o[*head, m + top : m + top + 64], Q[top : top + 64])
            isa.bulk_commit()
            isa.bulk_wait(0, read=True)


def reference(q, k, v):
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    scores = np.where(np.tri(q.shape[2]), q @ k.swapaxes(2, 3) / math.sqrt(WIDTH), -np.inf)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    return weights / weights.sum(axis=3, keepdims=True) @ v


if __name__ == "__main__":
    from tma_load import torch_with_hopper

    random = np.random.default_rng(0)
    q, k, v = random.standard_normal((3, 1, 2, 300, WIDTH)).astype(wl.bf16.numpy)
    o = np.full_like(q, np.nan)
    wl.simulate(attention.trace(), q, k, v, o)
    np.testing.assert_allclose(o.astype(np.float32), reference(q, k, v), atol=0.02)
    kernel = wl.compile(attention.trace(), target="sm_90a")
    print(f"The simulator agrees with NumPy, and finds no race.\n{kernel}")
    if torch := torch_with_hopper():
        arrays = [torch.tensor(x.astype(np.float32)).bfloat16().cuda() for x in (q, k, v, q)]
        kernel(*arrays)
        np.testing.assert_allclose(arrays[3].float().cpu(), reference(q, k, v), atol=0.02)
        print("So does the GPU.")
