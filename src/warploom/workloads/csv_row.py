"""One row of the plain CSV, to and from a problem. Sizes are row-major."""

# ruff: noqa: SIM905
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16, f32
from warploom.library import ACTIVATIONS, Problem
from warploom.library.problem import SCALE_MODES, TRAINING_PASSES, spell_pair, usual_output
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.workloads import fields
from warploom.workloads.fields import Unsupported, quote
from warploom.workloads.workload import Entry, Finding, Skipped, spell_sizes

# Each of these may be a column of its own, or a word of `extra`.
_OPTIONS = {
    "matmul": """batch out_dtype b_dtype bias activation residual scale scale_a scale_b
        fast_accumulate unaligned training""".split(),
    "dot": "out_dtype b_dtype scale scale_a scale_b unaligned".split(),
    "conv2d": "batch out_dtype dilation groups bias activation residual extra_padding".split(),
}
_OWN_COLUMNS = {
    "matmul": "m n k layout epilogue".split(),
    "dot": "m k".split(),
    "conv2d": "size in_channels out_channels filter stride padding layout epilogue".split(),
}
_COMMON = ("name", "group", "op", "dtype", "extra", "count")
COLUMNS = frozenset(_COMMON).union(*_OPTIONS.values(), *_OWN_COLUMNS.values())
_SWITCHES = ("bias", "residual", "fast_accumulate")
_NOTHING = ("none", "n/a", "na", "nan", "null")
_OPS = {
    **dict.fromkeys(("matmul", "gemm", "linear"), "matmul"),
    "dot": "dot",
    **dict.fromkeys(("conv2d", "conv"), "conv2d"),
}
_LAYOUTS = {a + b: (a == "t", b == "t") for a in "nt" for b in "nt"}
_ACTIVATIONS = {"none": None} | {name: name for name in (*ACTIVATIONS, "swiglu")}
_SCALES = {name: name for name in SCALE_MODES}
_TRAINING = {"none": None} | {name: name for name in TRAINING_PASSES}
_UNALIGNED = {"none": ""} | {name: name for name in ("a", "b", "d", "ab", "ad", "bd", "abd")}


class _Row:
    """A row's cells that are not empty, with the words of `extra` among them."""

    def __init__(self, cells: Mapping[str, str]) -> None:
        self.cells = dict(cells)
        self.notes: list[str] = []
        self.obstacle: str | None = None
        inferred = "conv2d" if "in_channels" in cells else "matmul"
        self.op = fields.choice("op", cells.get("op", inferred), _OPS)
        for word in re.split(r"[+,;|\s]+", re.sub(r"\s?=\s?", "=", cells.get("extra", ""))):
            if word.lower() not in ("", *_NOTHING):
                self._add_extra(word)
        allowed = {*_COMMON, *_OPTIONS[self.op], *_OWN_COLUMNS[self.op]}
        for name, text in self.cells.items():
            if name not in allowed and not self._is_harmless(name, text.lower()):
                raise Error(f"{name} is {quote(text)}, and a {self.op} row has no {name}.")

    def _is_harmless(self, name: str, text: str) -> bool:
        """Whether a cell of another operator's column only says that it is unused."""
        unused = ("1",) if name in ("n", "batch", "groups", "dilation") else ()
        return text in (*unused, "0", "false", "no", *_NOTHING)

    def _add_extra(self, word: str) -> None:
        name, has_value, value = word.lower().partition("=")
        if not has_value and name in _ACTIVATIONS:
            name, value = "activation", name
        elif not has_value and name in _SWITCHES:
            value = "true"
        elif not value or not any(name in options for options in _OPTIONS.values()):
            known = [*ACTIVATIONS, "swiglu"]
            known += [key if key in _SWITCHES else f"{key}=" for key in _OPTIONS[self.op]]
            raise Error(f"extra holds {quote(word)}, which is not one of: {', '.join(known)}.")
        if self.cells.setdefault(name, value).lower() != value:
            raise Error(f"{name} is given twice, as {quote(self.cells[name])} and {quote(value)}.")

    def integer(self, name: str, default: int | None = None, least: int = 0) -> int:
        if name not in self.cells and default is not None:
            return default
        return fields.integer(name, self.cells.get(name, ""), least)

    def pair(self, name: str, default: int | None = None, least: int = 1) -> tuple[int, int]:
        """A height and a width, written `3x5`, or one number for both."""
        text = self.cells.get(name, "" if default is None else str(default))
        first, *rest = re.split("[xX\xd7]", text, maxsplit=1)
        height, width = (fields.integer(name, part, least) for part in (first, *(rest or [first])))
        return height, width

    def switch(self, name: str) -> bool:
        return fields.switch(name, self.cells.get(name, "false"))

    def choice(self, name: str, default: str, choices: Mapping[str, Any]) -> Any:
        return fields.choice(name, self.cells.get(name, default), choices)

    def dtype(self, name: str, default: DType) -> DType:
        """The type in a column. One that we cannot run is noted, so the rest is still checked."""
        if name not in self.cells:
            return default
        try:
            return fields.runnable(fields.element(name, self.cells[name], self.notes))
        except Unsupported as reason:
            self.obstacle = self.obstacle or str(reason)
            return default

    def operands(self) -> dict[str, Any]:
        """What a product and a dot have in common."""
        a, both = self.dtype("dtype", bf16), self.cells.get("scale", "none")
        return {
            "a": a,
            "b": self.dtype("b_dtype", a),
            "out": self.dtype("out_dtype", f32 if self.op == "dot" else usual_output(a)),
            "scale_a": self.choice(
                "scale_a" if "scale_a" in self.cells else "scale", both, _SCALES
            ),
            "scale_b": self.choice(
                "scale_b" if "scale_b" in self.cells else "scale", both, _SCALES
            ),
            "unaligned": self.choice("unaligned", "", _UNALIGNED | {"": None}),
        }

    def epilogue(self) -> dict[str, Any]:
        return {
            "bias": self.switch("bias"),
            "activation": self.choice("activation", "none", _ACTIVATIONS),
            "residual": self.switch("residual"),
            "epilogue": self.cells.get("epilogue"),
        }


def parse(cells: Mapping[str, str]) -> list[Finding]:
    """What a row states. `cells` has those of `COLUMNS` that are not empty."""
    row = _Row(cells)
    problem = _matmul(row) if row.op == "matmul" else _dot(row) if row.op == "dot" else _conv2d(row)
    count = fields.integer("count", cells.get("count", "1"), 0, fields.MAX_INTEGER)
    if not problem.flops or not count:
        row.obstacle = "it is empty, so there is nothing to tune."
    if row.obstacle:
        return [Skipped(spell_sizes(problem), row.obstacle, count)]
    name, group = cells.get("name", ""), cells.get("group", "")
    return [Entry(problem, count, spell_sizes(problem), name, group), *row.notes]


def _matmul(row: _Row) -> Matmul:
    trans_a, trans_b = row.choice("layout", "nt", _LAYOUTS)
    return Matmul(
        row.integer("m"),
        row.integer("n"),
        row.integer("k"),
        row.integer("batch", 1),
        trans_a=trans_a,
        trans_b=trans_b,
        fast_accumulate=row.switch("fast_accumulate"),
        training=row.choice("training", "none", _TRAINING),
        **row.operands(),
        **row.epilogue(),
    )


def _dot(row: _Row) -> Dot:
    return Dot(row.integer("m"), row.integer("k"), **row.operands())


def _conv2d(row: _Row) -> Conv2d:
    dtype = row.dtype("dtype", bf16)
    return Conv2d(
        row.integer("batch"),
        row.pair("size"),
        row.integer("in_channels", least=1),
        row.integer("out_channels", least=1),
        row.pair("filter"),
        row.pair("stride", 1),
        row.pair("padding", 0, least=0),
        row.pair("dilation", 1),
        row.integer("groups", 1, least=1),
        dtype=dtype,
        out=row.dtype("out_dtype", usual_output(dtype)),
        channels_last=row.choice("layout", "nhwc", {"nhwc": True, "nchw": False}),
        extra_padding=row.pair("extra_padding", 0, least=0),
        **row.epilogue(),
    )


def cells_of(problem: Problem) -> dict[str, object]:
    """The cells from which `parse` makes this problem again."""
    cells: dict[str, object] = {"op": problem.op}
    # Each option with its value and its default.
    options: dict[str, tuple[object, object]] = {}
    if isinstance(problem, Conv2d):
        cells |= {
            "dtype": problem.dtype,
            "batch": problem.batch,
            "size": spell_pair(problem.size),
            "in_channels": problem.in_channels,
            "out_channels": problem.out_channels,
            "filter": spell_pair(problem.filter),
            "stride": spell_pair(problem.stride),
            "padding": spell_pair(problem.padding),
            "layout": "nhwc" if problem.channels_last else "nchw",
        }
        options |= {
            "dilation": (spell_pair(problem.dilation), "1"),
            "groups": (problem.groups, 1),
            "extra_padding": (spell_pair(problem.extra_padding), "0"),
            "out_dtype": (problem.out, usual_output(problem.dtype)),
        }
    else:
        cells |= {"dtype": problem.a, "m": problem.m, "k": problem.k}
        packed = replace(problem, unaligned=None).unaligned
        scale = problem.scale_a if problem.scale_a == problem.scale_b else "none"
        usual = f32 if isinstance(problem, Dot) else usual_output(problem.a)
        options |= {
            "b_dtype": (problem.b, problem.a),
            "out_dtype": (problem.out, usual),
            "scale": (scale, "none"),
            "scale_a": (problem.scale_a, scale),
            "scale_b": (problem.scale_b, scale),
            "unaligned": (problem.unaligned or "none", packed or "none"),
        }
    words: list[str | None] = []
    if isinstance(problem, Matmul):
        cells |= {"n": problem.n, "layout": "nt"[problem.trans_a] + "nt"[problem.trans_b]}
        options |= {"batch": (problem.batch, 1), "training": (problem.training, None)}
    if not isinstance(problem, Dot):
        cells["epilogue"] = problem.epilogue or ""
        words += [name for name in _SWITCHES if getattr(problem, name, False)]
        words.append(problem.activation)
    words += [f"{name}={value}" for name, (value, default) in options.items() if value != default]
    return cells | {"extra": "+".join(filter(None, words))}
