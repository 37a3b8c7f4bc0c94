"""The tutorial's last step, examples/hopper_gemm.py, reaches 0.90 of cuBLASLt at 4096 cubed.

python -m benchmarks.speed.tutorial_gemm
"""

import functools
import runpy
import sys
from pathlib import Path

import warploom as wl
from benchmarks.verdicts import at_least, finish
from warploom import runtime
from warploom.library.reference import reference
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.baselines import find_baselines
from warploom.tuning.operands import rotating_operands
from warploom.tuning.timing import interleave, prepare
from warploom.tuning.turns import card_turn

SIZE = 4096
ROUNDS = 15


def main() -> None:
    if not runtime.device_count():
        sys.exit("This benchmark needs a Hopper GPU and PyTorch.")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "hopper_gemm.py"))
    kernel = wl.compile(example["gemm"].trace())
    problem = Matmul(SIZE, SIZE, SIZE)
    sets = rotating_operands(problem)
    calls = [functools.partial(kernel, s["a"][0], s["b"][0].T, s["d"][0]) for s in sets]
    expected = reference(problem, sets[0])
    calls[0]()
    error = expected["d"].compare(sets[0]["d"]).error
    if not error < 2**-8:
        sys.exit(f"The product is wrong: its relative error is {error:.2g}.")
    with card_turn(0):
        baselines = find_baselines(problem, sets, expected=expected)
        timings = interleave({"tutorial": prepare(calls), **baselines.laps}, ROUNDS)
    print(runtime.card(0).name, *baselines.notes, sep="\n")
    for name, timing in timings.items():
        speed = problem.flops / timing.median_us / 1e6
        print(
            f"{name:10}{timing.median_us:7.1f} us{speed:6.0f} TFLOP/s  spread {timing.spread:.1%}"
        )
    ratio = timings["cublaslt"].median_us / timings["tutorial"].median_us
    finish([at_least("speed against cuBLASLt's best algorithm", ratio, 0.90)])


if __name__ == "__main__":
    main()
