"""A problem as a user would put it: a call of the public operator."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from warploom import calls, dispatch
from warploom.library import Config, Gpu, Problem, operator_of
from warploom.library.reference import Operands
from warploom.tuning.timing import Call


def public_call(problem: Problem, operands: Operands, **options: Any) -> Call:
    """`options` are further keywords of the operator, or replace ours."""
    return operator_of(problem).part("call")(problem, operands, **options)


def keeping_results(problem: Problem, call: Call, operands: Operands) -> Call:
    """The call, which then puts any output that the operator allocated itself into `operands`."""
    names = [name for name in problem.outputs if name in operands]

    def call_and_keep() -> None:
        results: Any = call()
        for name, result in zip(
            names, results if isinstance(results, tuple) else [results], strict=False
        ):
            if result.data_ptr() != operands[name].data_ptr():
                operands[name] = result.view(operands[name].shape)

    return call_and_keep


@contextlib.contextmanager
def tuned_by(folders: Sequence[Path]) -> Iterator[None]:
    """Inside, the operators follow these tuning folders instead of WARPLOOM_TUNING's."""
    before = dispatch.tuning_folders()
    _follow(folders)
    try:
        yield
    finally:
        _follow(before)


def precompile(problem: Problem, gpu: Gpu, folders: Sequence[Path] = ()) -> Config:
    """Puts the kernels that the public call will use into the disk cache. Needs no GPU."""

    def build(config: Config) -> Config:
        calls.precompile(problem, config, gpu)
        return config

    with tuned_by(folders):
        return dispatch.serve(problem, gpu, build)


def _follow(folders: Sequence[Path]) -> None:
    if tuple(folders) != dispatch.tuning_folders():
        os.environ["WARPLOOM_TUNING"] = os.pathsep.join(map(str, folders))
        calls.forget()
