"""What an operator declares, and the registry that the rest of Warploom finds it in."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from warploom.errors import Error
from warploom.ir.dtypes import DType, as_dtype
from warploom.library.problem import Problem, check_choice

_registered: dict[str, "Operator"] = {}


@dataclass(frozen=True, eq=False)
class Operator:
    """A problem type, and where its other parts are. `part` imports each when it is first wanted.

    A place is "module:name", and a leading dot stands for the problem type's package.

    families    the `Family` of each name that a `Config` may have
    reference   `(problem, inputs, **numbers)`: an `Expected` for each output, from float64 inputs
    call        `(problem, operands, **options)`: a function that calls the public operator on them
    baselines   `(problem, on_gpu)`: each `Baseline` by name. Raises `Error` if there is none
    warning     `(problem, config, gpu)`: why a caller should know of this choice, or None
    """

    problem: type[Problem]
    examples: tuple[Problem, ...]  # small ones, which the tests vary and simulate
    families: str = ".kernels:FAMILIES"
    reference: str = ".reference:reference"
    call: str = ".api:public_call"
    baselines: str = ".baselines:baselines"
    warning: str | None = None
    aliases: tuple[str, ...] = ()  # further spellings of its name in a CSV file
    probe: Problem | None = None  # one that shows the tensor cores' best rate

    @property
    def package(self) -> str:
        return self.problem.__module__.rpartition(".")[0]

    def part(self, name: str) -> Any:
        return _resolve(self.package, getattr(self, name))


@functools.cache
def _resolve(package: str, place: str) -> Any:
    return pkgutil.resolve_name(package + place if place.startswith(".") else place)


def register(operator: Operator) -> None:
    assert operator.problem.op not in _registered, "two operators have one name"
    _registered[operator.problem.op] = operator


def operators() -> Mapping[str, Operator]:
    """Every operator by name, in the order of registration."""
    importlib.import_module("warploom.operators")
    return _registered


def operator_of(problem: Problem) -> Operator:
    return _registered[problem.op]  # importing its type ran its package's `register`


def to_record(problem: Problem) -> dict[str, Any]:
    """The problem as plain data, as `problems --json` and tuning folders spell it."""

    def plain(value: object) -> object:
        if isinstance(value, DType):
            return value.name
        return list(value) if isinstance(value, tuple) else value

    return {"op": problem.op} | {name: plain(value) for name, value in problem.fields().items()}


def from_record(record: Mapping[str, Any]) -> Problem:
    """The inverse of `to_record`. A field left out takes its default."""
    values = {**record}
    check_choice("op", values.get("op"), tuple(operators()))
    kind = _registered[values.pop("op")].problem
    for name, value in values.items():
        if name not in kind.__dataclass_fields__:
            raise Error(f"a {kind.op} problem has no field {name!r}.")
        if value is not None and kind.__dataclass_fields__[name].type in (DType, DType | None):
            values[name] = as_dtype(value)
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise Error(f"not a {kind.op} problem: {error}.") from None
