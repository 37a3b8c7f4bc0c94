"""Awkward layouts reach at least half of PyTorch's speed, with their repacking counted.

python -m benchmarks.speed.cliffs [--json FILE]
"""

import argparse
import sys
from pathlib import Path

from benchmarks.verdicts import at_least, finish
from warploom.cli.bench import run_and_print
from warploom.ir.dtypes import e4m3
from warploom.library import spell
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.bench import BenchOptions
from warploom.tuning.scores import Row

LEAST = 0.5


def conv(
    batch: int, size: int, inputs: int, outputs: int, taps: int, stride: int = 1, **rest
) -> Conv2d:
    geometry = (taps, taps), (stride, stride), (taps // 2, taps // 2)
    return Conv2d(batch, (size, size), inputs, outputs, *geometry, **rest)


def row_major_fp8(m: int, n: int, k: int) -> Matmul:
    return Matmul(m, n, k, a=e4m3, b=e4m3, trans_b=False, scale_a="tensor", scale_b="tensor")


GROUPS = {
    "nchw": [
        conv(64, 224, 3, 64, 7, 2, channels_last=False),
        conv(64, 56, 64, 64, 3, channels_last=False),
        conv(64, 28, 512, 128, 1, channels_last=False),
        conv(64, 7, 512, 512, 3, channels_last=False),
        conv(1, 14, 256, 256, 3, channels_last=False),
    ],
    "depthwise": [
        conv(64, 112, 32, 32, 3, groups=32),
        conv(64, 56, 144, 144, 3, 2, groups=144),
        conv(64, 14, 384, 384, 7, groups=384),
        conv(64, 28, 240, 240, 5, groups=240, channels_last=False),
        conv(1, 14, 576, 576, 3, groups=576),
    ],
    "row-major fp8 b": [
        row_major_fp8(4096, 4096, 4096),
        row_major_fp8(512, 7168, 2048),
        row_major_fp8(16, 4096, 4096),
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="write each row there, as `warploom bench` does")
    json_path = parser.parse_args().json
    rows = [Row(p, spell(p), group) for group, problems in GROUPS.items() for p in problems]
    rows = run_and_print(rows, BenchOptions(), " ".join(["python", *sys.argv]), json_path)
    worst = {g: min(row.untuned_ratio or 0 for row in rows if row.group == g) for g in GROUPS}
    finish([at_least(f"{group}, worst row", ratio, LEAST) for group, ratio in worst.items()])


if __name__ == "__main__":
    main()
