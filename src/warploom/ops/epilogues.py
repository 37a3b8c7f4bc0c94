"""Remembering a user's epilogue, so that it is traced once and yet is never stale."""

import math
from collections.abc import Hashable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from warploom.problems.epilogues import trace_epilogue

_MOST_FORMULAS = 1024

_formulas: dict[Hashable, "Formula"] = {}


class Formula(str):
    """An epilogue that has been traced already, as its text."""

    __slots__ = ()


def formula_of(epilogue: Any) -> Formula:
    """A function that reads anything that could change unseen is traced anew at each call."""
    if isinstance(epilogue, Formula):
        return epilogue
    key = _fingerprint(epilogue)
    if key is None:
        return Formula(trace_epilogue(epilogue))
    if (formula := _formulas.get(key)) is None:
        if len(_formulas) >= _MOST_FORMULAS:
            _formulas.clear()
        formula = _formulas[key] = Formula(trace_epilogue(epilogue))
    return formula


def is_self_contained(function: Any) -> bool:
    """Whether the function reads no variable, and so will always trace to the same formula."""
    read = _values_read(function)
    return read is not None and all(map(_is_fixed, read))


def _fingerprint(function: Any) -> Hashable | None:
    """The function's code with the values of all that it reads, if those are immutable."""
    if (read := _values_read(function)) is None:
        return None
    key: list[Hashable] = [function.__code__]
    for value in read:
        if type(value) in (int, float, bool, str):
            key.append(repr(value))  # 0.0 equals -0.0, and 1 equals 1.0
        elif _is_fixed(value):
            key.append(value)
        else:
            return None
    return tuple(key)


def _values_read(function: Any) -> list[Any] | None:
    """Those of its closure, its defaults and the globals that it names. None if we cannot tell."""
    if type(function) is not FunctionType or function.__kwdefaults__:
        return None
    code = function.__code__
    if CodeType in map(type, code.co_consts):  # inner functions read names of their own
        return None
    try:
        read = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        return None
    # A name that is no global is a builtin's, or an attribute's.
    return [*read, *(function.__defaults__ or ()), *map(function.__globals__.get, code.co_names)]


def _is_fixed(value: Any) -> bool:
    if isinstance(value, ModuleType):
        home = value.__name__
    elif isinstance(value, FunctionType | BuiltinFunctionType):
        home = value.__module__ or ""
    else:
        return value is None
    return home.partition(".")[0] in ("warploom", math.__name__)
