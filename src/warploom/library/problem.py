"""A problem is a value: all that decides which kernel is right and which is fastest.

Sizes are row-major, as in PyTorch. Constructing a problem that no family can run raises `Error`.
"""

import dataclasses
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from warploom.errors import Error
from warploom.ir.dtypes import DType, as_dtype, bf16, e4m3, e5m2, f16, f32

FLOATS = (f32, f16, bf16, e4m3, e5m2)
SMOOTH_ACTIVATIONS = ("gelu", "gelu_tanh", "silu")
ACTIVATIONS = ("relu", *SMOOTH_ACTIVATIONS)
TRAINING_PASSES = ("forward", "backward")
SCALE_MODES = ("none", "tensor", "row", "block")
# Indices are 32-bit; the margin lets a kernel round a size up to whole tiles.
MAX_SIZE = 2**31 - 2**16
TMA_ALIGNMENT_BYTES = 16


_KINDS: dict[str, type["Problem"]] = {}


@dataclass(frozen=True, slots=True)
class Problem:
    op: ClassVar[str]

    def __init_subclass__(cls) -> None:
        _KINDS[cls.op] = cls


def to_record(problem: Problem) -> dict[str, Any]:
    """The problem as plain data, as `problems --json` and tuning folders spell it."""

    def plain(value: object) -> object:
        if isinstance(value, DType):
            return value.name
        return list(value) if isinstance(value, tuple) else value

    fields = dataclasses.fields(problem)
    return {"op": problem.op} | {f.name: plain(getattr(problem, f.name)) for f in fields}


def from_record(record: Mapping[str, Any]) -> Problem:
    """The inverse of `to_record`. A field left out takes its default."""
    importlib.import_module("warploom.library.families")
    check_choice("op", record.get("op"), tuple(_KINDS))
    kind = _KINDS[record["op"]]
    types = {field.name: field.type for field in dataclasses.fields(kind)}
    values: dict[str, Any] = {}
    for name, value in record.items():
        if name == "op":
            continue
        if name not in types:
            raise Error(f"a {kind.op} problem has no field {name!r}.")
        if types[name] is DType:
            value = as_dtype(value)
        elif types[name] == tuple[int, int]:
            if not isinstance(value, list | tuple) or [type(item) for item in value] != [int, int]:
                raise Error(f"{name} must be a pair of integers, not {value!r}.")
            value = tuple(value)
        elif not isinstance(value, types[name]):  # type: ignore[arg-type]
            raise Error(f"{value!r} is no value for a {kind.op} problem's {name}.")
        values[name] = value
    try:
        return kind(**values)
    except TypeError as error:
        raise Error(f"incomplete {kind.op} problem: {error}") from None


def usual_output(inputs: DType) -> DType:
    """The type of a product's or a convolution's result, where none is asked for."""
    return bf16 if inputs.is_fp8 else inputs


def spell_pair(pair: tuple[int, int]) -> str:
    return str(pair[0]) if pair[0] == pair[1] else f"{pair[0]}x{pair[1]}"


def check_sizes(least: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if not least <= size <= MAX_SIZE:
            raise Error(f"{name}={size} is outside the supported range, {least} to {MAX_SIZE}.")


def check_types(a: DType, b: DType, out: DType) -> None:
    for dtype in (a, b, out):
        if not dtype.is_float:
            raise Error(
                f"{dtype.long_name} is not supported: the operators take float32, float16, "
                "bfloat16, float8_e4m3fn and float8_e5m2."
            )
    if a != b and not (a.is_fp8 and b.is_fp8):
        raise Error(
            f"the operands have different types, {a.long_name} and {b.long_name}. "
            "Only the two FP8 types mix; convert one operand."
        )


def check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise Error(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}.")
