"""Time the reading of long logs, and measure the memory that it takes.

    python -m benchmarks.overhead.read_log [--lines 1000000] [--problems 1000]

The target is a million lines in under 30 s, in memory that follows the distinct problems and not
the length. Each log is read in a fresh process, at a tenth of its length and then whole. No two
lines are alike: time stamps, pointers and solution indices change, as they do in real logs.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from warploom import workloads

TARGET_SECONDS_PER_MILLION = 30


def bench_command(call: int, n: int) -> str:
    return (
        f"[rank0 {call}] hipblaslt-bench --api_method c -m 768 -n {n} -k 320 --lda 320 --ldb 320 "
        "--ldc 768 --ldd 768  --stride_a 0 --stride_b 0 --stride_c 0 --stride_d 0  --alpha "
        "1.000000 --beta 0.000000 --transA T --transB N --batch_count 1 --scaleA 0 --scaleB 0 "
        "--bias_vector --bias_source d --a_type bf16_r --b_type bf16_r --c_type bf16_r --d_type "
        "bf16_r --scale_type f32_r --bias_type bf16_r   --compute_type f32_r --algo_method index "
        f"--solution_index {call} --activation_type none --any_stride --rotating 0 --iters 0"
    )


def cublaslt_trace(call: int, n: int) -> str:
    address = f"0X{0x7F0000000000 + 256 * call:X}"
    output = f"[type=R_16BF rows=768 cols={n} ld=768]"
    return (
        f"[2025-01-02 03:04:{call % 60:02}][cublasLt][77][Trace][cublasLtMatmul] A={address} "
        f"Adesc=[type=R_16BF rows=320 cols=768 ld=320] B={address} "
        f"Bdesc=[type=R_16BF rows=320 cols={n} ld=320] C={address} Cdesc={output} D={address} "
        f"Ddesc={output} computeDesc=[computeType=COMPUTE_32F scaleType=R_32F transa=OP_T "
        f"epilogue=EPILOGUE_BIAS biasPointer={address}] algo=[algoId=21 tile=MATMUL_TILE_64x64] "
        f"workSpace={address} workSpaceSizeInBytes=1048576 beta=0 outOfPlace=0 stream=0X0"
    )


def miopen_command(call: int, n: int) -> str:
    return (
        f"{call} MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convbfp16 -n {n} "
        "-c 24 -H 40 -W 30 -k 48 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -l 1 -j 1 -m conv -g 1 -F 1 -t 1"
    )


def tunableop_result(call: int, n: int) -> str:
    return f"GemmTunableOp_Half_TN,tn_768_{n}_320_ld_320_320_768,Gemm_Rocblas_{call},0.0123"


LOGS: dict[str, Callable[[int, int], str]] = {
    "hipblaslt-bench": bench_command,
    "cuBLASLt": cublaslt_trace,
    "MIOpenDriver": miopen_command,
    "TunableOp": tunableop_result,
}


def measure(path: Path) -> tuple[int, int, float, float]:
    """The problems and calls found, the seconds taken, and the process's peak memory in MiB."""
    start = time.perf_counter()
    entries = workloads.read(path).entries
    seconds = time.perf_counter() - start
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return len(entries), sum(entry.count for entry in entries), seconds, peak_mib


def main() -> int:
    parser = argparse.ArgumentParser(description="Time the reading of long logs.")
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--problems", type=int, default=1000)
    arguments = parser.parse_args()
    missed = False
    print(f"{'log':16}{'lines':>10}{'MiB':>6}{'problems':>10}{'seconds':>9}{'peak MiB':>10}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "calls.log")
        for name, spell in LOGS.items():
            for lines in (arguments.lines // 10, arguments.lines):
                with path.open("w") as file:
                    for call in range(lines):
                        print(spell(call, 1 + call % arguments.problems), file=file)
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    problems, calls, seconds, peak_mib = pool.apply(measure, (path,))
                if (problems, calls) != (min(arguments.problems, lines), lines):
                    sys.exit(f"{name}: read {problems} problems in {calls} calls, which is wrong")
                size_mib = path.stat().st_size >> 20
                print(f"{name:16}{lines:10}{size_mib:6}{problems:10}{seconds:9.1f}{peak_mib:10.0f}")
            missed |= seconds > TARGET_SECONDS_PER_MILLION * max(arguments.lines / 1e6, 1)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
