"""2,000 random problems agree with a float64 reference, through the public operators.

    python -m benchmarks.correctness.random_problems [--count N] [--seed S] [--simulate]
        [--batch NUMBER]

Every core compiles and checks a batch at a time, on a CUDA context of its own, so a trap or a hang
costs one batch. A failure's line begins with the number that `--batch` takes to run it again.
"""

import argparse
import concurrent.futures
import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks.correctness.random_cases import BATCH, Checker, draw_batch
from benchmarks.verdicts import at_least, finish
from warploom.errors import Error
from warploom.tuning.bench import usable_gpu
from warploom.tuning.compilers import Compilers, usable_cores


def main(description: str, count: int, draw: Callable[..., Any], checker: type) -> None:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch", type=int, action="append", help="run only this batch")
    parser.add_argument("--jobs", type=int, default=min(usable_cores(), 16))
    parser.add_argument("--seconds", type=float, help="stop after this long, and report so far")
    parser.add_argument("--simulate", action="store_true", help="small sizes, with no GPU")
    options = parser.parse_args()
    print("the simulator" if options.simulate else usable_gpu(0).name)
    device, largest = ("cpu", 160) if options.simulate else ("cuda", 4096)
    numbers = options.batch or range(-(-options.count // BATCH))
    batches = {number: draw(options.seed, number, largest) for number in numbers}
    start, checked, right = time.monotonic(), 0, 0
    with contextlib.closing(Compilers(checker(device), options.jobs)) as pool:
        futures = {pool.submit(n, n, "check_batch", cases): n for n, cases in batches.items()}
        with contextlib.suppress(TimeoutError):
            for future in concurrent.futures.as_completed(futures, options.seconds):
                number = futures[future]
                try:
                    faults = future.result()
                except Error as lost:
                    faults = BATCH * [f"{batches[number][0]}, or a neighbour: {lost}"]
                checked, right = checked + BATCH, right + BATCH - len(faults)
                if faults:
                    print(f"{number} ({len(faults)} of {BATCH}): {faults[0]}", flush=True)
                if checked % (25 * BATCH) == 0:
                    print(f"{checked} checked, {time.monotonic() - start:.0f} s", file=sys.stderr)
    print(
        f"{checked} problems in {checked // BATCH} batches were checked, with seed {options.seed}"
    )
    finish([at_least("problems that agree", right, BATCH * len(batches))])


if __name__ == "__main__":
    main(__doc__, 2000, draw_batch, Checker)
