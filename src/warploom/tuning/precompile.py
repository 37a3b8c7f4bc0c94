"""Compiling every kernel that a workload can reach as M varies, so that serving never compiles."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from warploom import dispatch
from warploom.library import Gpu, Problem
from warploom.library.problem import LINE_ROWS, bucket_top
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
    """Fills the kernel cache, and returns how many distinct sets of kernels that took.

    A workload's file does not say whether its calls promise constant weights, so both forms are
    compiled.
    """
    calls = [
        (problem, constant)
        for problem in _reachable(problems, most_rows, lookup, gpu)
        for constant in ([False, True] if problem.weights else [False])
    ]
    compilers = Compilers(library, jobs)

    def submit(problem: Problem, constant: bool, choice: dispatch.Choice) -> Future[Any]:
        keys = library.kernel_keys(problem, choice.config, gpu), constant
        return compilers.submit(keys, 0, "compile", problem, choice.config, gpu, constant)

    def build(problem: Problem, constant: bool, choice: dispatch.Choice) -> Future[Any]:
        future = submit(problem, constant, choice)
        future.result()
        return future

    def for_each(step: Callable[..., Future[Any]]) -> list[Future[Any]]:
        futures = (
            dispatch.first_built(lookup, problem, gpu, functools.partial(step, problem, constant))
            for problem, constant in calls
        )
        return list(dict.fromkeys(futures))

    try:
        first_choices = for_each(submit)
        for done, future in enumerate(first_choices, 1):
            fault_of(future)
            progress(done, len(first_choices))
        # Where a first choice failed, this goes on to the one that serving would fall back on.
        return len(for_each(build))
    finally:
        compilers.close()


def _reachable(
    problems: Iterable[Problem], most_rows: int, lookup: dispatch.Lookup, gpu: Gpu
) -> Iterator[Problem]:
    """One problem for each choice of kernels, as its dynamic size varies."""
    problems = list(problems)
    yield from problems
    tuned = (entry.problem for entry in lookup.entries(gpu))
    exact = {getattr(problem, problem.dynamic) for problem in tuned if problem.dynamic}
    rows = sorted({*_bucket_samples(most_rows), *(m for m in exact if m <= most_rows)})
    for kind in dict.fromkeys(p.with_dynamic_size(1) for p in problems if p.dynamic):
        yield from map(kind.with_dynamic_size, rows)


def _bucket_samples(most_rows: int) -> Iterator[int]:
    """Each bucket's two ends, and its last M with each alignment that M can have."""
    low = 1
    while low <= most_rows:
        top = min(bucket_top(low), most_rows)
        aligned = {math.gcd(m, LINE_ROWS): m for m in range(max(low, top - LINE_ROWS), top)}
        yield from (low, *aligned.values(), top)
        low = top + 1
