"""What the problems that sum products have in common: matmul, convolution and dot."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16, f32
from warploom.library import FLOATS, Distribution, Normal, Problem, Strided, Uniform
from warploom.library.problem import (
    check_choice,
)

SCALE_MODES = ("none", "tensor", "row", "block")
# The depths and widths that problems are cut to for the simulator, smallest first.
REDUCED_SIZES = [
    (depth, width) for depth in (384, 1024, 4096, 16384, 65536) for width in (144, 528)
]

_UNALIGNED = Literal["none", "a", "b", "d", "ab", "ad", "bd", "abd"]
_COLUMN_OF = {"a": "dtype", "b": "b_dtype", "out": "out_dtype"}


def usual_output(inputs: DType) -> DType:
    """The type of a product's or a convolution's result, where none is asked for."""
    return bf16 if inputs.is_fp8 else inputs


def check_types(a: DType, b: DType, out: DType) -> None:
    for dtype in (a, b, out):
        check_choice("dtype", dtype, FLOATS)
    if a != b and not (a.is_fp8 and b.is_fp8):
        raise Error(
            f"the operands have different types, {a.long_name} and {b.long_name}. "
            "Only the two FP8 types mix; convert one operand."
        )


def draw_terms(depth: int, dtype: DType, factors: str) -> dict[str, Distribution | np.ndarray]:
    """Makes the product, the bias and C of like size, so that none can go missing unnoticed."""
    deviation = max(depth, 1) ** -0.25  # gives sums near 1, where the activations bend
    if dtype.is_fp8:
        deviation = max(deviation, 0.25)  # any smaller, and much of e4m3 would be subnormal
    addend, scale = Normal(deviation**2 * math.sqrt(max(depth, 1))), Uniform(0.5, 1.5)
    others: dict[str, Distribution] = {
        "bias": addend,
        "c": addend,
        "scale_a": scale,
        "scale_b": scale,
    }
    return {**dict.fromkeys(factors, Normal(deviation)), **others}


def epilogue_words(problem: Any) -> list[object]:
    return [
        problem.bias and "bias",
        problem.residual and "residual",
        problem.activation,
        problem.epilogue and "epilogue",
    ]


@dataclass(frozen=True)
class TwoFactors(Problem):
    """A problem with the fields `a`, `b`, `out`, `scale_a`, `scale_b` and `unaligned`."""

    outputs = ("d", "z")
    dynamic = "m"

    @staticmethod
    def default_output(inputs: DType) -> DType:
        return usual_output(inputs)

    def scale_operands(self, shape_a: tuple[int, ...], shape_b: tuple[int, ...]) -> list[Strided]:
        """A scale of the whole tensor is one element, expanded to the shape of a row's scales."""
        shapes = {"scale_a": shape_a, "scale_b": shape_b}
        return [
            Strided.packed(name, f32, *shape)
            if getattr(self, name) == "row"
            else Strided(name, f32, shape, (0,) * len(shape))
            for name, shape in shapes.items()
            if getattr(self, name) != "none"
        ]

    def scale_word(self) -> object:
        a, b = self.fields()["scale_a"], self.fields()["scale_b"]
        return f"scale={a},{b}" if a != b else a != "none" and f"scale={a}"

    @classmethod
    def columns(cls) -> dict[str, Any]:
        renamed = {_COLUMN_OF.get(name, name): kind for name, kind in super().columns().items()}
        return renamed | {"scale": str, "unaligned": _UNALIGNED}

    @classmethod
    def from_cells(cls, cells: dict[str, Any]) -> Self:
        a, scale = cells.pop("dtype", bf16), cells.pop("scale", "none")
        b, out = cells.pop("b_dtype", a), cells.pop("out_dtype", cls.default_output(a))
        if cells.get("unaligned") == "none":
            cells["unaligned"] = ""
        return cls(**{"a": a, "b": b, "out": out, "scale_a": scale, "scale_b": scale} | cells)

    def cells(self) -> dict[str, Any]:
        own = self.fields()
        implied = {
            "b": own["a"],
            "out": self.default_output(own["a"]),
            "unaligned": type(self)(**own | {"unaligned": None}).fields()["unaligned"],
        }
        cells = {name: v for name, v in self.changed_fields().items() if name not in implied}
        cells |= {name: own[name] or "none" for name, v in implied.items() if own[name] != v}
        if own["scale_a"] == own["scale_b"] != "none":
            cells["scale"] = cells.pop("scale_a")
            del cells["scale_b"]
        return {_COLUMN_OF.get(name, name): v for name, v in {"a": own["a"], **cells}.items()}
