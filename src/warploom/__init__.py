"""Warploom: a compiler, tuner and library for tensor-core kernels on NVIDIA GPUs."""

# ruff: noqa: F401

import importlib
from typing import TYPE_CHECKING, Any

from warploom.errors import Error, ScheduleError, SimulationError, TargetError

if TYPE_CHECKING:
    from warploom import isa, l2
    from warploom.diagnosis import explain
    from warploom.ir import Proc
    from warploom.ir.dtypes import (
        bf16,
        boolean,
        e4m3,
        e5m2,
        f16,
        f32,
        i8,
        i32,
        i64,
        u8,
        u16,
        u32,
        u64,
    )
    from warploom.isa.atomics import (
        atomic_add,
        atomic_cas,
        atomic_exchange,
        atomic_load,
        atomic_max,
        atomic_min,
        atomic_store,
    )
    from warploom.isa.copying import copy
    from warploom.isa.printing import fail, printf
    from warploom.lang import (
        alloc,
        bitcast,
        cast,
        ceil_div,
        cos,
        erf,
        exp,
        exp2,
        floor,
        fma,
        full,
        indices,
        kernel,
        let,
        log,
        log2,
        loops,
        max,
        maximum,
        min,
        minimum,
        otherwise,
        round,
        rsqrt,
        select,
        sin,
        sqrt,
        sum,
        tanh,
        tensor,
        when,
        where,
        while_,
    )  # fmt: skip
    from warploom.operators.attention.api import attention
    from warploom.operators.conv.api import conv2d
    from warploom.operators.conv.gradient.api import conv_transpose2d
    from warploom.operators.dot.api import dot
    from warploom.operators.matmul.api import linear, matmul
    from warploom.operators.moe.api import grouped_matmul, moe
    from warploom.operators.norm.api import layer_norm, rms_norm, softmax
    from warploom.operators.quantized.weight import QuantizedWeight, quantize
    from warploom.runtime import compile
    from warploom.schedule import Schedule
    from warploom.sim import simulate
    from warploom.tuning import tune

# Each name loads on first use, since NumPy and ml_dtypes alone can take half a second.
_HOMES = {
    name: home
    for home, names in {
        "diagnosis": "explain",
        "ir": "Proc",
        "ir.dtypes": "bf16 boolean e4m3 e5m2 f16 f32 i8 i32 i64 u8 u16 u32 u64",
        "isa": "isa",
        "isa.atomics": "atomic_add atomic_cas atomic_exchange atomic_load atomic_max atomic_min "
        "atomic_store",
        "isa.copying": "copy",
        "isa.printing": "fail printf",
        "l2": "l2",
        "lang": "alloc bitcast cast ceil_div cos erf exp exp2 floor fma kernel let log log2 loops "
        "maximum minimum otherwise round rsqrt select sin sqrt tanh tensor when "
        "full indices max min sum where while_",
        "operators.attention.api": "attention",
        "operators.conv.api": "conv2d",
        "operators.conv.gradient.api": "conv_transpose2d",
        "operators.dot.api": "dot",
        "operators.matmul.api": "linear matmul",
        "operators.moe.api": "grouped_matmul moe",
        "operators.norm.api": "layer_norm rms_norm softmax",
        "operators.quantized.weight": "QuantizedWeight quantize",
        "runtime": "compile",
        "schedule": "Schedule",
        "sim": "simulate",
        "tuning": "tune",
    }.items()
    for name in names.split()
}

__all__ = sorted(["Error", "ScheduleError", "SimulationError", "TargetError", *_HOMES])


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'warploom' has no attribute {name!r}")
    home = importlib.import_module(f"warploom.{_HOMES[name]}")
    globals()[name] = value = home if name == _HOMES[name] else getattr(home, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
