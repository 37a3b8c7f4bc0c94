"""A problem as a user would put it: a call of the public operator."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from warploom import dispatch, ops
from warploom.library import Config, Gpu, Problem
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.operands import Array, Operands
from warploom.tuning.timing import Call


def public_call(problem: Problem, operands: Operands, **options: Any) -> Call:
    """The call that writes `operands["d"]`. `options` are further keywords, or replace ours."""
    match problem:
        case Matmul():
            return _matmul(problem, operands, options)
        case Conv2d():
            return _conv2d(problem, operands, options)
        case Dot():
            given = {
                "scale_x": _scale(problem.scale_a, operands.get("scale_a")),
                "scale_y": _scale(problem.scale_b, operands.get("scale_b")),
                "out": operands["d"],
            }
            return partial(ops.dot, operands["a"], operands["b"], **given | options)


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
        ops.precompile(problem, config, gpu)
        return config

    with tuned_by(folders):
        return dispatch.serve(problem, gpu, build)


def _follow(folders: Sequence[Path]) -> None:
    if tuple(folders) != dispatch.tuning_folders():
        os.environ["WARPLOOM_TUNING"] = os.pathsep.join(map(str, folders))
        ops.forget()


def _matmul(problem: Matmul, operands: Operands, options: dict[str, Any]) -> Call:
    if problem.batch == 1:
        operands = {name: x[0] if x.ndim == 3 else x for name, x in operands.items()}
    given = {
        "bias": operands.get("bias"),
        "activation": problem.activation,
        "scale_a": _scale(problem.scale_a, operands.get("scale_a")),
        "scale_b": _scale(problem.scale_b, operands.get("scale_b")),
        "fast_accumulate": problem.fast_accumulate,
        "out": operands["d"],
    }
    factors = operands["a"], operands["b"]
    if problem.training:
        z = operands["c" if problem.reads_c else "z"]
        given["training"] = problem.training
        return partial(ops.matmul_in_training, *factors, z, **given | options)
    given |= {"c": operands.get("c"), "beta": float(problem.residual)}
    return partial(ops.matmul, *factors, **given | options)


def _conv2d(problem: Conv2d, operands: Operands, options: dict[str, Any]) -> Call:
    images = {name: _channels_second(x) for name, x in operands.items() if x.ndim == 4}
    given = {
        "stride": problem.stride,
        "padding": "same" if any(problem.extra_padding) else problem.padding,
        "dilation": problem.dilation,
        "groups": problem.groups,
        "activation": problem.activation,
        "out": images["d"],
    }
    if problem.residual:
        given["residual"] = images["c"]
    return partial(ops.conv2d, images["x"], images["w"], operands.get("bias"), **given | options)


def _channels_second(image: Array) -> Array:
    order = (0, 3, 1, 2)
    return image.transpose(order) if isinstance(image, np.ndarray) else image.permute(order)


def _scale(mode: str, scale: Any) -> Array:
    if mode != "tensor":
        return scale
    # An empty problem has no element to take, and no result that a scale could change.
    return scale[(0,) * scale.ndim + (...,)] if all(scale.shape) else None
