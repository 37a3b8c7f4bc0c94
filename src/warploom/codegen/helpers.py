"""The small device functions that a kernel calls: one for each piece of PTX that it uses."""

import functools
import string
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from warploom.codegen.spelling import quoted
from warploom.ir.walk import fresh_name

_CONSTRAINTS = {"float": "f", "int": "r", "u32": "r", "i64": "l", "u64": "l", "u16": "h"}


def _unary(result: str, argument: str, ptx: str) -> str:
    out, given = _CONSTRAINTS[result], _CONSTRAINTS[argument]
    body = f'  {result} y;\n  asm("{ptx}" : "={out}"(y) : "{given}"(x));\n  return y;'
    return f"{result} $({argument} x) {{\n{body}\n}}"


def _on_words(ptx: str, count: int, argument: str = "u32") -> str:
    names = "abc"[:count]
    parameters = ", ".join(f"{argument} {name}" for name in names)
    inputs = ", ".join(f'"{_CONSTRAINTS[argument]}"({name})' for name in names)
    return (
        f'u32 $({parameters}) {{\n  u32 y;\n  asm("{ptx}" : "=r"(y) : {inputs});\n  return y;\n}}'
    )


def _pairs(kind: str, one: int) -> dict[str, str]:
    """Sums and products are fmas, since cards before Hopper have no other bf16 arithmetic."""

    def fma(operands: str, constant: int) -> str:
        text = (
            f"{{ .reg .b32 k; mov.b32 k, {constant * 0x10001:#x}; fma.rn.{kind} %0, {operands}; }}"
        )
        return _on_words(text, 2)

    return {
        f"{kind}_pack": _on_words(f"cvt.rn.{kind}.f32 %0, %2, %1;", 2, "float"),
        f"{kind}_add": fma("%1, k, %2", one),
        f"{kind}_sub": fma("%2, k, %1", one | 0x8000),
        f"{kind}_mul": fma("%1, %2, k", 0x8000),  # adding -0 keeps a zero's sign
        f"{kind}_fma": _on_words(f"fma.rn.{kind} %0, %1, %2, %3;", 3),
        f"{kind}_minimum": _on_words(f"min.NaN.{kind} %0, %1, %2;", 2),
        f"{kind}_maximum": _on_words(f"max.NaN.{kind} %0, %1, %2;", 2),
    }


def _extreme(kind: str) -> str:
    ptx = f'"{kind}.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y)'
    return f"float $(float x, float y) {{\n  asm({ptx});\n  return x;\n}}"


def _floor_division(kind: str) -> dict[str, str]:
    inexact = "x % y != 0 && (x < 0) != (y < 0)"
    head = f"{kind} $({kind} x, {kind} y)"
    return {
        f"floordiv_{kind}": f"{head} {{ return x / y - ({inexact}); }}",
        f"mod_{kind}": f"{head} {{ return x % y + ({inexact} ? y : 0); }}",
    }


def _fp8(name: str) -> dict[str, str]:
    widen = f"cvt.rn.f16x2.{name}x2 pair, %1; mov.b32 {{low, high}}, pair; cvt.f32.f16 %0, low;"
    return {
        f"to_{name}": _unary("u16", "float", f"cvt.rn.satfinite.{name}x2.f32 %0, 0.0, %1;"),
        f"from_{name}": _unary(
            "float", "u16", f"{{ .reg .b32 pair; .reg .b16 low, high; {widen} }}"
        ),
    }


# `$` stands for the function's name.
_LIBRARY = {
    "to_f16": _unary("u16", "float", "cvt.rn.f16.f32 %0, %1;"),
    "to_bf16": _unary("u16", "float", "cvt.rn.bf16.f32 %0, %1;"),
    "unchanged": _unary("float", "float", "add.rn.f32 %0, %1, 0f80000000;"),  # x + -0 is x
    "from_f16": _unary("float", "u16", "cvt.f32.f16 %0, %1;"),
    "from_bf16": "float $(u16 x) { return __uint_as_float(u32(x) << 16); }",
    **_fp8("e4m3"),
    **_fp8("e5m2"),
    "fast_exp2": _unary("float", "float", "ex2.approx.ftz.f32 %0, %1;"),
    "fast_log2": _unary("float", "float", "lg2.approx.ftz.f32 %0, %1;"),
    **{
        f"fast_{name}": _unary("float", "float", f"{name}.approx.ftz.f32 %0, %1;")
        for name in ("sqrt", "rsqrt", "sin", "cos")
    },
    "fast_tanh": _unary("float", "float", "tanh.approx.f32 %0, %1;"),
    "fast_reciprocal": _unary("float", "float", "rcp.approx.ftz.f32 %0, %1;"),
    "minimum": _extreme("min"),
    "maximum": _extreme("max"),
    **_pairs("f16x2", one=0x3C00),
    **_pairs("bf16x2", one=0x3F80),
    "popcount": "int $(u32 x) { return __popc(x); }",
    "prmt": _on_words("prmt.b32 %0, %1, %2, %3;", 3),
    **_floor_division("int"),
    **_floor_division("i64"),
    "rank_in_cluster": (
        'int $() {\n  int rank;\n  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));\n'
        "  return rank;\n}"
    ),
    "elect": (
        "bool $() {\n  int chosen;\n"
        '  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"\n'
        '               : "=r"(chosen));\n  return chosen;\n}'
    ),
    "with_u16": (
        "u32 $(u32 word, int place, u16 x) {\n"
        "  return place ? (word & 0xffff) | u32(x) << 16 : (word & 0xffff0000) | x;\n}"
    ),
    "with_u8": (
        "u32 $(u32 word, int place, u8 x) {\n"
        "  return (word & ~(0xffu << 8 * place)) | u32(x) << 8 * place;\n}"
    ),
}


@dataclass(frozen=True, slots=True)
class AsmOperand:
    """An operand of inline PTX: a value of a C type, or with `words`, registers of an array."""

    name: str
    c_type: str
    words: tuple[int, ...] | None = None
    reads: bool = True
    writes: bool = False


class Helpers:
    """Collects the functions as they are asked for."""

    def __init__(self) -> None:
        self._taken = set(_LIBRARY)
        self._names: dict[str, str] = {}

    def library(self, name: str) -> str:
        return f"wl::{self._names.setdefault(_LIBRARY[name], name)}"

    def lop3(self, table: int) -> str:
        text = _on_words(f"lop3.b32 %0, %1, %2, %3, {table:#x};", 3)
        return f"wl::{self._names.setdefault(text, f'lop3_{table:02x}')}"

    def assembly(
        self, hint: str, template: str, slots: Sequence[AsmOperand], qualifier: str
    ) -> str:
        """A function with a parameter for each slot.

        The `qualifier` is "pure" for arithmetic, "volatile" for what must stay in its place, and
        "memory" for what also orders loads and stores.
        """
        text = _assembly(template, tuple(slots), qualifier)
        if text not in self._names:
            self._names[text] = fresh_name(hint, self._taken)
        return f"wl::{self._names[text]}"

    def definitions(self) -> list[str]:
        return [
            f"static __device__ __forceinline__ {text.replace('$', name, 1)}"
            for text, name in self._names.items()
        ]


@functools.lru_cache(maxsize=1024)
def _assembly(template: str, slots: tuple[AsmOperand, ...], qualifier: str) -> str:
    outputs: list[str] = []
    inputs: list[str] = []
    places: dict[str, str] = {}
    for number, slot in sorted(enumerate(slots), key=lambda pair: not pair[1].writes):
        values = [f"x{number}[{w}]" for w in slot.words] if slot.words else [f"x{number}"]
        first = len(outputs) + len(inputs)
        listed = ", ".join(f"%{first + n}" for n in range(len(values)))
        places[slot.name] = f"{{{listed}}}" if len(values) > 1 else listed
        access = "" if not slot.writes else "+" if slot.reads else "="
        bound = [f'"{access}{_CONSTRAINTS[slot.c_type]}"({value})' for value in values]
        (outputs if slot.writes else inputs).extend(bound)

    ptx = string.Template(template.replace("%", "%%")).substitute(places)
    pieces = [
        quoted(piece)
        for line in ptx.splitlines(keepends=True)
        for piece in textwrap.wrap(
            line, 90, replace_whitespace=False, drop_whitespace=False, break_long_words=False
        )
    ]
    sections = [", ".join(outputs), ", ".join(inputs), '"memory"' * (qualifier == "memory")]
    while len(sections) > 1 and not sections[-1]:
        sections.pop()
    lines = pieces or ['""']
    for section in sections:
        lines += textwrap.wrap(f": {section}", 92, subsequent_indent="  ", break_long_words=False)
    keyword = "asm" if qualifier == "pure" else "asm volatile"
    parameters = [f"{s.c_type}{'*' * bool(s.words)} x{n}" for n, s in enumerate(slots)]
    body = "\n      ".join(lines)
    return f"void $({', '.join(parameters)}) {{\n  {keyword}(\n      {body});\n}}"
