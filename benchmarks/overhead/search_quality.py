"""A model's log tunes in under 3 minutes cold, to within 2% of an exhaustive search on the mean.

    python -m benchmarks.overhead.search_quality LOG DIR

The first run is `warploom tune LOG` with an empty kernel cache, timed from start to exit. The
second times every candidate. Where their winners differ, a third race sets the two side by side.
The runs' folders are DIR/default and DIR/exhaustive.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.verdicts import at_most, finish
from warploom.library import Problem, spell
from warploom.tuning.bench import usable_gpu
from warploom.tuning.folder import Folder
from warploom.tuning.library import Library
from warploom.tuning.local import LocalExecutor
from warploom.tuning.results import Method, Result, Task


def tune(log: Path, folder: Path, *options: str) -> dict[Problem, Result]:
    command = [sys.executable, "-m", "warploom", "tune", log, "-o", folder, "--again", *options]
    subprocess.run(command, check=True)
    return {result.problem: result for result in Folder(folder).results.values()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("log", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    print(usable_gpu(0).name, flush=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["WARPLOOM_CACHE"] = cache
        start = time.monotonic()
        default = tune(options.log, options.folder / "default")
        met = [at_most("seconds to tune from a cold cache", time.monotonic() - start, 180)]
        flags = "--exhaustive", "--no-vendor", "--no-grid"
        exhaustive = tune(options.log, options.folder / "exhaustive", *flags)
        tasks = [
            Task(problem, method=Method(vendor=False), only=(result.winner, best))
            for problem, result in default.items()
            if (best := exhaustive[problem].winner) != result.winner
        ]
        with contextlib.closing(LocalExecutor(Library())) as executor:
            losses = {r.problem: r.gain_over(r.untuned_score) for r in executor.run(tasks)}
    for problem, result in default.items():
        counts = f"{len(result.trials)} of {len(exhaustive[problem].trials)} candidates"
        print(f"{spell(problem)}: {losses.get(problem, 1):.3f} with {counts}")
    mean = statistics.geometric_mean(losses.get(problem, 1) for problem in default)
    finish([*met, at_most("the default winner's time over the exhaustive one's", mean, 1.02)])


if __name__ == "__main__":
    main()
