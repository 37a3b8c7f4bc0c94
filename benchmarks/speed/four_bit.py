"""The suite's 4-bit rows, beside the other 4-bit kernels: PyTorch's, and humming-kernels'.

    python -m benchmarks.speed.four_bit [--rounds N]

Install `humming-kernels` first. Each figure is that contender's time over ours, chained, and the
operator follows WARPLOOM_TUNING. `warploom bench` measures the same rows against cuBLAS.
"""

import argparse
import copy
import statistics
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from benchmarks.verdicts import at_least, finish
from warploom import workloads
from warploom.library import spell
from warploom.library.reference import Operands, reference
from warploom.operators.quantized.baselines import baselines
from warploom.operators.quantized.problem import QuantizedLinear
from warploom.tuning import timing
from warploom.tuning.calls import public_call
from warploom.tuning.operands import rotating_operands
from warploom.tuning.turns import card_turn

SUITE = Path(__file__).parents[1] / "suite" / "four_bit.csv"
ROUNDING_ERROR = 0.2  # rounding normal weights to 4 bits loses about a tenth


def humming_calls(problem: QuantizedLinear, sets: list[Operands]) -> list[timing.Call]:
    """It rounds a weight itself, and runs the kernel that its own heuristic picks."""
    weight = torch.randn(problem.n, problem.k, dtype=torch.bfloat16, device="cuda") / 10
    encoding = {"dtype": "int4", "group_size": problem.group_size}
    layer = HummingLayer(problem.n, problem.k, encoding, torch_dtype=weight.dtype).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    config = get_heuristics_config(layer.humming_config, shape_m=problem.m)
    calls = [partial(copy.deepcopy(layer), s["x"], s["d"], tuning_config=config) for s in sets]
    expected = sets[0]["x"].float() @ weight.float().T
    if not (calls[0]() - expected).norm() < ROUNDING_ERROR * expected.norm():
        raise SystemExit(f"humming is wrong on {spell(problem)}.")
    return calls


def contenders(problem: QuantizedLinear) -> dict[str, list[timing.Call]]:
    sets, int4 = rotating_operands(problem), baselines(problem, on_gpu=True)["torch int4"]
    ours = [public_call(problem, operands) for operands in sets]
    if fault := reference(problem, sets[0]).check(ours[0], sets[0]).fault:
        raise SystemExit(f"{spell(problem)}: {fault}")
    return {
        "ours": ours,
        "torch int4": [partial(int4.run, int4.arrange(operands)) for operands in sets],
        "humming": humming_calls(problem, sets),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS)
    rounds, ratios = parser.parse_args().rounds, defaultdict(list)
    print(torch.cuda.get_device_name())
    for entry in workloads.read([SUITE]).entries:
        with card_turn(0):
            times = timing.benchmark(contenders(entry.problem), rounds=rounds)
        ours_us, figures = times.pop("ours").median_us, []
        for name, found in times.items():
            ratios[entry.group, name].append(found.median_us / ours_us)
            figures.append(f"{name} {found.median_us / ours_us:.2f}")
        print(f"{spell(entry.problem):56} {ours_us:7.1f} us", *figures, sep="  ", flush=True)
    finish([
        at_least(f"{group}, {name}, worst row {min(each):.2f}", statistics.geometric_mean(each), 1)
        for (group, name), each in ratios.items()
    ])  # fmt: skip


if __name__ == "__main__":
    main()
