"""Untuned speed on random GEMMs, convolutions and attention that no table or fit has seen.

    python -m benchmarks.speed.untuned [--json FILE] [--list] [--group GROUP] [--seed S]

Never tune these problems, nor fit the cost model to their times. If that happens, change SEED.
"""

import argparse
import math
import random
import sys
from pathlib import Path

from benchmarks.verdicts import at_least, at_most, finish
from warploom.cli.bench import run_and_print
from warploom.ir.dtypes import bf16, f16
from warploom.library import spell
from warploom.operators.attention.problem import Attention
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.bench import BenchOptions
from warploom.tuning.scores import Ratios, Row

SEED = 20261227
# The mean and the worst row. Those of GEMMs are for calls with a kernel between them.
TARGETS = {"gemm": (1.10, 0.88), "conv": (1.0, 0.80), "attention": (1.05, 0.90)}
LOSS, MOST_GEMM_LOSSES = 0.98, 15

# Input size, input channels, output channels, filter, stride, groups; padding is half the filter.
# Layers that ResNet-50 also has are left out, as are those with unaligned channel counts.
LAYERS = {
    "VGG-16": [
        (224, 64, 64, 3, 1, 1),
        (112, 64, 128, 3, 1, 1),
        (112, 128, 128, 3, 1, 1),
        (56, 128, 256, 3, 1, 1),
        (56, 256, 256, 3, 1, 1),
        (28, 256, 512, 3, 1, 1),
        (28, 512, 512, 3, 1, 1),
        (14, 512, 512, 3, 1, 1),
    ],
    "AlexNet": [(27, 64, 192, 5, 1, 1), (13, 192, 384, 3, 1, 1), (13, 384, 256, 3, 1, 1)],
    "ResNet-18": [(56, 64, 128, 3, 2, 1), (28, 128, 256, 3, 2, 1), (14, 256, 512, 3, 2, 1)],
    "ResNeXt-101 32x8d": [(14, 1024, 1024, 3, 1, 32), (14, 1024, 1024, 1, 1, 1)],
    "DenseNet-121": [
        (56, 128, 32, 3, 1, 1),
        (56, 160, 128, 1, 1, 1),
        (28, 352, 128, 1, 1, 1),
        (14, 128, 32, 3, 1, 1),
        (14, 736, 128, 1, 1, 1),
        (7, 992, 128, 1, 1, 1),
    ],
    "Inception-v3": [
        (35, 48, 64, 5, 1, 1),
        (35, 64, 96, 3, 1, 1),
        (35, 288, 64, 1, 1, 1),
        (17, 768, 192, 1, 1, 1),
        (8, 448, 384, 3, 1, 1),
        (8, 2048, 320, 1, 1, 1),
    ],
    "MobileNetV2": [
        (112, 16, 96, 1, 1, 1),
        (56, 144, 144, 3, 1, 144),
        (28, 192, 32, 1, 1, 1),
        (14, 96, 576, 1, 1, 1),
        (14, 576, 576, 3, 2, 576),
        (7, 320, 1280, 1, 1, 1),
    ],
    "Darknet-53": [
        (208, 32, 64, 3, 1, 1),
        (104, 128, 256, 3, 2, 1),
        (52, 128, 256, 3, 1, 1),
        (26, 512, 256, 1, 1, 1),
        (13, 512, 1024, 3, 1, 1),
    ],
    "Stable Diffusion's U-Net": [
        (64, 320, 320, 3, 1, 1),
        (64, 320, 320, 3, 2, 1),
        (32, 640, 640, 3, 1, 1),
        (32, 1280, 640, 1, 1, 1),
        (16, 1280, 1280, 3, 1, 1),
        (8, 2560, 1280, 3, 1, 1),
    ],
}


def draw_rows(seed: int = SEED) -> list[Row]:
    draw = random.Random(seed)
    layers = draw.sample([layer for network in LAYERS.values() for layer in network], 30)
    problems = [("gemm", draw_gemm(draw)) for _ in range(100)]
    problems += [("conv", draw_conv(draw, *layer)) for layer in layers]
    problems += [("attention", draw_attention(draw)) for _ in range(30)]
    return [Row(problem, spell(problem), group) for group, problem in problems]


def draw_gemm(draw: random.Random) -> Matmul:
    def size(least: int, unit: int) -> int:
        return unit * max(1, round(least * math.pow(32768 / least, draw.random()) / unit))

    dtype, layout = draw.choice([bf16, f16]), draw.choice(["nt", "nt", "nn", "tn"])
    m, n, k = size(1, 8 if layout == "tn" else 1), size(64, 8), size(64, 8)
    return Matmul(m, n, k, 1, dtype, dtype, dtype, layout[0] == "t", layout[1] == "t")


def draw_conv(
    draw: random.Random, size: int, inputs: int, outputs: int, taps: int, stride: int, groups: int
) -> Conv2d:
    dtype, batch = draw.choice([bf16, f16]), draw.choice([1, 4, 16, 32, 64, 128])
    geometry = (taps, taps), (stride, stride), (taps // 2, taps // 2)
    return Conv2d(
        batch, (size, size), inputs, outputs, *geometry, groups=groups, dtype=dtype, out=dtype
    )


def draw_attention(draw: random.Random) -> Attention:
    """Self-attention, cross-attention or a decoding step, of at most 32,768 queries in all."""

    def tokens(least: int, most: int) -> int:
        return round(least * math.pow(most / least, draw.random()))

    kind = draw.choice(["causal", "causal", "full", "cross", "decoding"])
    queries = 1 if kind == "decoding" else tokens(128, 12288)
    keys = queries if kind in ("causal", "full") else tokens(77, 16384 if queries == 1 else 4096)
    batch = tokens(1, max(1, min(64, 32768 // queries, 2**17 // keys)))
    kv_heads, group = draw.choice([(8, 4), (4, 7), (8, 8), (12, 1), (16, 1), (24, 1)])
    width = draw.choice([64, 64, 80, 96, 128, 128, 128, 256])
    sizes = batch, kv_heads * group, kv_heads, queries, keys, width
    return Attention(*sizes, draw.choice([bf16, f16]), causal=kind == "causal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="write each row there, as `warploom bench` does")
    parser.add_argument("--list", action="store_true", help="print the problems, and time nothing")
    parser.add_argument("--group", action="append", choices=list(TARGETS), help="only this one")
    parser.add_argument("--seed", type=int, default=SEED, help="draws other problems")
    options = parser.parse_args()
    groups = options.group or list(TARGETS)
    drawn = [row for row in draw_rows(options.seed) if row.group in groups]
    if options.list:
        print("\n".join(row.name for row in drawn))
        return
    rows = run_and_print(drawn, BenchOptions(), " ".join(["python", *sys.argv]), options.json)
    met = [at_least("rows with a right answer", sum(not row.faults for row in rows), len(rows))]
    for group in groups:
        mean, worst = TARGETS[group]
        own = [row for row in rows if row.group == group]
        ratios = [row.untuned_apart_ratio if group == "gemm" else row.untuned_ratio for row in own]
        score = Ratios.of(ratios) or Ratios(0, 0)
        met += [at_least(f"{group} mean", score.mean, mean)]
        met += [at_least(f"{group} worst", score.worst, worst)]
        if group == "gemm":
            losses = sum((ratio or 0) < LOSS for ratio in ratios)
            met += [at_most(f"{group} rows below {LOSS}", losses, MOST_GEMM_LOSSES)]
    finish(met)


if __name__ == "__main__":
    main()
