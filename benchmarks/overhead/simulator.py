"""The simulator's time and memory for the library's 512x512x512 GEMM, and for ten times the work.

    python -m benchmarks.overhead.simulator

Every check is on. Each size runs in a fresh process with one thread, on the configuration that the
smallest gets. Time is CPU time from the call, tracing included, and memory is the process's peak.
"""

import json
import os
import resource
import subprocess
import sys
import time

from benchmarks.verdicts import at_most, finish
from warploom import calls
from warploom.library import H100, families
from warploom.library.reference import reference
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.operands import host_operands

BASE = 512, 512, 512
TENFOLD = {"ten times the depth": (512, 512, 5120), "ten times the rows": (5120, 512, 512)}


def cost(m: int, n: int, k: int) -> tuple[float, float]:
    """Seconds and megabytes."""
    problem, config = Matmul(m, n, k), families.candidates(Matmul(*BASE), H100)[0]
    operands = host_operands(problem)
    start = time.process_time()
    calls.run(problem, config, operands, H100)
    seconds = time.process_time() - start
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    if fault := reference(problem, operands)["d"].compare(operands["d"]).fault:
        sys.exit(f"wrong answer: {fault}")
    return seconds, megabytes


def in_fresh_process(sizes: tuple[int, ...]) -> tuple[float, float]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", __spec__.name, *map(str, sizes)]
    seconds, megabytes = json.loads(subprocess.check_output(command, env=environment))
    print(f"{'x'.join(map(str, sizes))}: {seconds:.2f} s, {megabytes:.0f} MB")
    return seconds, megabytes


def main() -> None:
    seconds, megabytes = in_fresh_process(BASE)
    met = [at_most("seconds", seconds, 10), at_most("megabytes", megabytes, 1000)]
    for name, sizes in TENFOLD.items():
        longer, larger = in_fresh_process(sizes)
        met.append(at_most(f"{name}, growth of time", longer / seconds, 10))
        met.append(at_most(f"{name}, growth of memory", larger / megabytes, 10))
    finish(met)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(cost(*map(int, sys.argv[1:]))))
    else:
        main()
