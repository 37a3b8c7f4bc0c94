"""Compiling every kernel that a workload can reach as M varies, so that serving never compiles."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator

from warploom import dispatch
from warploom.dispatch.grid import bucket_top
from warploom.problems import Conv2d, Dot, Gpu, Matmul, Problem
from warploom.problems.values import TMA_ALIGNMENT_BYTES
from warploom.tuning.compilers import Compilers, fault_of
from warploom.tuning.library import Library


def precompile(
    problems: Iterable[Problem],
    most_rows: int,
    lookup: dispatch.Lookup,
    library: Library,
    gpu: Gpu,
    jobs: int,
    progress: Callable[[int, int], None],
) -> int:
    """Fills the kernel cache, and returns how many distinct sets of kernels that took."""
    reached = list(_reachable(problems, most_rows, lookup, gpu))
    compilers = Compilers(library, jobs)
    try:
        futures = {}
        for problem in reached:
            config = dispatch.first_built(lookup, problem, gpu, lambda choice: choice.config)
            keys = library.kernel_keys(problem, config, gpu)
            futures[keys] = compilers.submit(keys, 0, "compile", problem, config, gpu)
        for done, future in enumerate(futures.values(), 1):
            fault_of(future)
            progress(done, len(futures))

        def build(problem: Problem, choice: dispatch.Choice) -> Hashable:
            keys = library.kernel_keys(problem, choice.config, gpu)
            compilers.submit(keys, 0, "compile", problem, choice.config, gpu).result()
            return keys

        # Where a first choice failed, this goes on to the one that serving would fall back on.
        return len(
            {
                dispatch.first_built(lookup, problem, gpu, functools.partial(build, problem))
                for problem in reached
            }
        )
    finally:
        compilers.close()


def _reachable(
    problems: Iterable[Problem], most_rows: int, lookup: dispatch.Lookup, gpu: Gpu
) -> Iterator[Problem]:
    """One problem for each choice of kernels. A convolution's geometry is fixed, so it has one."""
    problems = list(problems)
    yield from problems
    exact = {
        entry.problem.m for entry in lookup.entries(gpu) if not isinstance(entry.problem, Conv2d)
    }
    rows = sorted({*_bucket_samples(most_rows), *(m for m in exact if m <= most_rows)})
    for kind in dict.fromkeys(_with_rows(p, 1) for p in problems if not isinstance(p, Conv2d)):
        yield from (_with_rows(kind, m) for m in rows)


def _bucket_samples(most_rows: int) -> Iterator[int]:
    """Each bucket's two ends, and one M between them for each alignment that M can have."""
    low = 1
    while low <= most_rows:
        top = min(bucket_top(low), most_rows)
        aligned = (-(-low // unit) * unit for unit in (1, 2, 4, 8, TMA_ALIGNMENT_BYTES))
        yield from (m for m in (*aligned, top - 1, top) if low <= m <= top)
        low = top + 1


def _with_rows(problem: Matmul | Dot, rows: int) -> Matmul | Dot:
    if isinstance(problem, Matmul) and problem.trans_a:
        return problem.resized(m=rows)  # here M is the length of A's rows, so alignment follows it
    return dataclasses.replace(problem, m=rows)
