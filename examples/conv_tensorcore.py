"""The convolution of TVM's tensor-core tutorial, scheduled step by step onto wmma.

Batch 256, 14x14 images, 256 to 512 channels, a 3x3 filter with padding 1; float16 in and float32
out. The batch and the channels are blocked by 16 (NHWCnc), so that the last two dimensions of each
array are one wmma tile.

This checks a reduced size in the simulator and compiles the full one. With a GPU and PyTorch it
also runs the full size, checks it and times it.
"""

import argparse
import importlib.util

import numpy as np

import warploom as wl
from warploom import isa


@wl.kernel
def conv(a, w, out, *, stride=1, padding=1, dilation=1):
    batch, height, width, channels = a.shape[:4]
    for n, y, x, o in wl.loops(n=batch, y=out.shape[1], x=out.shape[2], o=out.shape[3]):
        for nn, oo in wl.loops(nn=16, oo=16):
            out[n, y, x, o, nn, oo] = 0
            for ic, kh, kw, ii in wl.loops(ic=channels, kh=w.shape[0], kw=w.shape[1], ii=16):
                row = y * stride + kh * dilation - padding
                column = x * stride + kw * dilation - padding
                inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
                pixel = wl.select(inside, a[n, row, column, ic, nn, ii], 0)
                weight = w[kh, kw, ic, o, ii, oo]
                out[n, y, x, o, nn, oo] += wl.cast(pixel, wl.f32) * wl.cast(weight, wl.f32)


def schedule(proc, warps=(2, 2), tiles=(4, 4), chunk=2):
    """A block has `warps` along the batch and the output channels, and each warp `tiles`."""
    s = wl.Schedule(proc)

    # A block makes one pixel, of some images and some output channels.
    s = s.split("n", warps[0] * tiles[0], into=("nb", "ni"))
    s = s.split("o", warps[1] * tiles[1], into=("ob", "oi"))
    s = s.reorder("y", "x", "nb", "ob", "ni", "oi").fuse("y", "x", into="pixel")

    # Its sums stay in fragments, and each warp has its own.
    s = s.cache_write("out", "fragment", at="ob", name="sums", into=("sn", "so", "sr", "sc"))
    s = s.split("ni", tiles[0], into=("nw", "nt")).split("oi", tiles[1], into=("ow", "ot"))
    s = s.split("sn", tiles[0], into=("snw", "snt")).split("so", tiles[1], into=("sow", "sot"))
    s = s.reorder("nw", "ow", "nt", "ot").reorder("snw", "sow", "snt", "sot")
    s = s.decompose_reduction("sums", at="nw").split("ic", chunk, into=("co", "ci"))
    s = s.reorder("co", "kh", "nw", "ow", "ci", "kw", "nt", "ot", "nn", "oo", "ii")

    # The operands go through shared memory, a row of the filter at a time, and then fragments.
    # Shared memory holds zeros for the padding, so `pad` can drop the select and any guards.
    s = s.cache_read("a", "shared", at="kh", into=("an", "ax", "ac", "ar", "ai"))
    s = s.cache_read("w", "shared", at="kh", into=("wx", "wc", "wo", "wi", "wr"))
    s = s.pad("ob")
    s = s.set_layout("a_shared", row_padding=8).set_layout("w_shared", row_padding=8)  # for banks
    s = s.cache_read("a_shared", "fragment", at="kw", name="a_tile", into=("at", "atr", "atc"))
    s = s.cache_read("w_shared", "fragment", at="kw", name="w_tile", into=("wt", "wtr", "wtc"))

    # All the threads share each copy, 16 bytes each at a time.
    threads = 32 * warps[0] * warps[1]
    for name, loops in [
        ("a", ("an", "ax", "ac", "ar", "ai")),
        ("w", ("wx", "wc", "wo", "wi", "wr")),
    ]:
        turn, thread, lanes = (f"{name}_{part}" for part in ("turn", "thread", "lanes"))
        s = s.split(loops[-1], 8, into=(loops[-1], lanes)).fuse(*loops, into=turn)
        s = s.split(turn, threads, into=(turn, thread))
        s = s.unroll(turn).bind(thread, "thread.x").vectorize(lanes)

    s = s.bind("ob", "block.x").bind("nb", "block.y").bind("pixel", "block.z")
    for loop in ("nw_init", "ow_init", "nw", "ow", "snw", "sow"):
        s = s.bind(loop, "warp")
    s = s.unroll("ci").unroll("kw")

    # Each innermost 16x16 nest becomes a block, and each block an instruction.
    for loop, instruction in [
        ("nn_init", isa.wmma_fill),
        ("atr", isa.wmma_load_a),
        ("wtr", isa.wmma_load_b),
        ("nn", isa.wmma_mma),
        ("sr", isa.wmma_store),
    ]:
        s = s.blockize(loop).tensorize(loop, instruction)
    return s


def shapes(batch, size, channels, filters, kernel=3, stride=1, padding=1, dilation=1):
    """Of the images, the weights and the result."""
    reach = (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
    return (
        (batch // 16, size, size, channels // 16, 16, 16),
        (kernel, kernel, channels // 16, filters // 16, 16, 16),
        (batch // 16, reach, reach, filters // 16, 16, 16),
    )


def reference(a, w, reach, stride=1, padding=1, dilation=1):
    edge = (padding, padding)
    padded = np.pad(a.astype(np.float32), [(0, 0), edge, edge, (0, 0), (0, 0), (0, 0)])
    total = 0
    for kh, kw in np.ndindex(w.shape[:2]):
        tap = padded[:, kh * dilation :: stride, kw * dilation :: stride][:, :reach, :reach]
        total += np.einsum("nyxcri,cois->nyxors", tap, w[kh, kw].astype(np.float32))
    return total


def check_in_simulator():
    a_shape, w_shape, out_shape = shapes(batch=32, size=3, channels=32, filters=32)
    rng = np.random.default_rng(0)
    # Small integers sum exactly, so the results must be equal.
    a, w = (rng.integers(-2, 3, shape).astype(np.float16) for shape in (a_shape, w_shape))
    out = np.full(out_shape, np.nan, np.float32)
    wl.simulate(schedule(conv.trace(a, w, out), warps=(2, 1), tiles=(1, 2)).proc, a, w, out)
    np.testing.assert_array_equal(out, reference(a, w, out_shape[1]))
    print("Batch 32, 3x3 images, 32 to 32 channels: exact in the simulator.")


def run_on_gpu(kernel, a_shape, w_shape, out_shape):
    import torch

    a, w = (torch.randint(-2, 3, shape, device="cuda").half() for shape in (a_shape, w_shape))
    out = torch.full(out_shape, torch.nan, device="cuda")
    kernel(a, w, out)
    padded = torch.nn.functional.pad(a.double(), (0, 0, 0, 0, 0, 0, 1, 1, 1, 1))
    expected = sum(
        torch.einsum("nyxcri,cois->nyxors", padded[:, y : y + 14, x : x + 14], w[y, x].double())
        for y, x in np.ndindex(3, 3)
    )
    torch.testing.assert_close(out, expected.float(), rtol=0, atol=0)

    times_ms = []
    for _ in range(7):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(20):
            kernel(a, w, out)
        stop.record()
        stop.synchronize()
        times_ms.append(start.elapsed_time(stop) / 20)
    time_ms, operations = np.median(times_ms), 2 * out.numel() * 3 * 3 * 256
    print(
        f"Full size: exact on {torch.cuda.get_device_name()}, in {time_ms:.3f} ms "
        f"({operations / time_ms / 1e9:.0f} TFLOP/s)."
    )


def has_gpu():
    return (
        importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--show", action="store_true", help="print the scheduled program")
    show = parser.parse_args().show

    check_in_simulator()
    full = shapes(batch=256, size=14, channels=256, filters=512)
    pairs = zip((wl.f16, wl.f16, wl.f32), full, strict=True)
    types = [wl.tensor(dtype, *shape, aligned=True) for dtype, shape in pairs]
    s = schedule(conv.trace(*types))
    if show:
        print(s)
    kernel = wl.compile(s.proc, target="sm_90a")
    print(f"Full size: {len(s.steps)} steps, compiled to {kernel.ptx.count('wmma.mma')} wmma.mma.")
    if has_gpu():
        run_on_gpu(kernel, *full)


if __name__ == "__main__":
    main()
