"""Remembering a user's epilogue, so that it is traced once and yet is never stale."""

import builtins
import dis
import functools
import sys
from collections.abc import Hashable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from warploom.ir import DType
from warploom.tile.formulas import trace_epilogue

_MOST_FORMULAS = 1024
_NUMBERS = (int, float, bool, str, type(None))
_PURE_BUILTINS = (abs, float, int, max, min, pow, round)
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")

_formulas: dict[Hashable, "Formula"] = {}


class Formula(str):
    """An epilogue that has been traced already, as its text."""

    __slots__ = ()


def formula_of(epilogue: Any) -> Formula:
    """A function that reads anything that could change unseen is traced anew at each call."""
    if isinstance(epilogue, Formula):
        return epilogue
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        return epilogue  # the PyTorch binding decides whether the graph may keep its text
    if (read := _values_read(epilogue)) is None:
        return Formula(trace_epilogue(epilogue))
    # Numbers are spelled out, since 0.0 equals -0.0, and 1 equals 1.0.
    key = epilogue.__code__, *(repr(v) if type(v) in _NUMBERS else v for v in read.values())
    if (formula := _formulas.get(key)) is None:
        if len(_formulas) >= _MOST_FORMULAS:
            _formulas.clear()
        formula = _formulas[key] = Formula(trace_epilogue(epilogue))
    return formula


def is_self_contained(function: Any) -> bool:
    """Whether the function reads no variable, and so will always trace to the same formula."""
    read = _values_read(function)
    return read is not None and all(
        len(path) > 1 or path[0] == getattr(value, "__name__", getattr(value, "name", None))
        for path, value in read.items()
    )


def _values_read(function: Any) -> dict[tuple[str, ...], Any] | None:
    """All that the function reads, by dotted name. None unless each is a number or is pure."""
    if type(function) is not FunctionType or function.__kwdefaults__:
        return None
    code = function.__code__
    if (paths := _paths_read(code)) is None:
        return None
    read: dict[tuple[str, ...], Any]
    read = {(f"default {n}",): value for n, value in enumerate(function.__defaults__ or ())}
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    try:
        for path in paths:
            if path[0] in cells:
                value = cells[path[0]].cell_contents
            else:
                names = function.__globals__ if path[0] in function.__globals__ else vars(builtins)
                value = names[path[0]]
            for attribute in path[1:]:
                if not _is_ours_or_math(value, ModuleType, "__name__"):
                    return None
                value = getattr(value, attribute)
            read[path] = value
    except (AttributeError, KeyError, ValueError):  # tracing will say what is missing
        return None
    return read if all(map(_is_pure, read.values())) else None


@functools.lru_cache(_MOST_FORMULAS)
def _paths_read(code: CodeType) -> list[tuple[str, ...]] | None:
    """The dotted names in the code. None if it reaches state in any other way, as by an import."""
    if CodeType in map(type, code.co_consts):  # inner functions read names of their own
        return None
    paths: list[tuple[str, ...]] = []
    in_path = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in _LOADS:
            paths.append((instruction.argval,))
        elif instruction.opname in _ATTRIBUTES and in_path and not instruction.is_jump_target:
            paths[-1] += (instruction.argval,)
        elif instruction.opcode in dis.hasname or instruction.opcode in dis.hasfree:
            return None
        in_path = instruction.opname in (*_LOADS, *_ATTRIBUTES)
    return paths


def _is_pure(value: Any) -> bool:
    if type(value) in _NUMBERS or isinstance(value, DType):
        return True
    if any(value is builtin for builtin in _PURE_BUILTINS):
        return True
    return _is_ours_or_math(value, FunctionType | BuiltinFunctionType, "__module__")


def _is_ours_or_math(value: Any, kind: Any, home: str) -> bool:
    package = isinstance(value, kind) and str(getattr(value, home)).partition(".")[0]
    return package in ("warploom", "math")
