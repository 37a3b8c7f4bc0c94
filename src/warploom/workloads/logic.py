"""Tensile's logic files, as a list or a mapping. Their kernels are AMD's; we read the sizes."""

# ruff: noqa: SIM905
from dataclasses import replace

from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.workloads import fields
from warploom.workloads.blas import CONVERTED, Gemm, Matrix
from warploom.workloads.fields import Element, LocatedError, located, quote
from warploom.workloads.workload import Tally, Workload
from warploom.workloads.yaml_tree import Node, Section

_POSITIONS = {"ProblemType": 4, "ExactLogic": 7, "LibraryType": 11}
# Tensile's type codes, by position. A pair is A's type and then B's. Codes 11 to 14 are the fnuz
# types of the cards that these files were tuned for; the standard ones follow.
_CODES = "s d c z h 4xi8 i b i8 i64 x f8n b8n f8n,b8n b8n,f8n f8 b8 f8,b8 b8,f8".split()
_PAIRS = {"f8b8": "f8,b8", "b8f8": "b8,f8", "f8b8n": "f8n,b8n", "b8f8n": "b8n,f8n"}
_TF32_CODE = "10"
_SCALES = {"": "none", "false": "none", "true": "tensor", "scalar": "tensor", "vector": "row"}
_UNSUPPORTED = {
    "GroupedGemm": "grouped GEMMs are not supported.",
    "Gradient": "gradient epilogues are not supported.",
    "Sparse": "sparse operands are not supported.",
}


def read(root: Node) -> Workload:
    parts = _parts(root)
    if not parts["ProblemType"]:
        raise LocatedError(f"{root.source}: the logic file has no ProblemType.")
    library = parts["LibraryType"].text("LibraryType")
    if library.lower() in ("freesize", "range", "prediction"):
        raise LocatedError(
            f"{parts['LibraryType'].source}: a logic file of type {quote(library)} lists no "
            "sizes. Use an Equality or a GridBased one."
        )
    kind, tally = _problem_type(parts["ProblemType"].section("ProblemType")), Tally()
    points = parts["ExactLogic"].items("ExactLogic")
    if not points:
        tally.add(["the logic file lists no sizes."], root.source)
    for point in points:
        with located(point.source):
            tally.add(_sized(kind, point).findings(), point.source)
    return tally.workload()


def _parts(root: Node) -> dict[str, Node]:
    if not isinstance(root.value, list):
        section = root.section("the logic file")
        return {name: section[name] for name in _POSITIONS}
    if len(root.value) <= _POSITIONS["ExactLogic"]:
        raise LocatedError(
            f"{root.source}: a logic file is a list of 12 items, with the sizes in the eighth, "
            f"and this one has {len(root.value)}. Was it cut short?"
        )
    items = root.value + [Node(None, root.path, root.line)] * 4
    return {name: items[position] for name, position in _POSITIONS.items()}


def _problem_type(section: Section) -> Gemm:
    """The file's GEMM, with no sizes yet."""
    notes: list[str] = []
    if not section["DataType"]:
        raise LocatedError(f"{section.node.source}: ProblemType has no DataType.")
    multiplied = section["DataType"].parsed("DataType", _elements, notes)
    a = section.get("DataTypeA", multiplied, _elements, notes)[0]
    b = section.get("DataTypeB", multiplied, _elements, notes)[1]
    d = section.get("DestDataType", multiplied, _elements, notes)[0]
    if (a, b) != multiplied:
        notes.append(CONVERTED)
    if a == f32 and section["F32XdlMathOp"].text("F32XdlMathOp") == _TF32_CODE:
        notes.append(fields.TF32)
    scale = section.get("UseScaleAB", "none", fields.choice, _SCALES)
    # `Activation` says only that the kernels could apply one, so it is no part of the problem.
    return Gemm(
        0,
        0,
        0,
        Matrix(a, section.get("TransposeA", False, fields.transpose), scale=scale),
        Matrix(b, section.get("TransposeB", False, fields.transpose), scale=scale),
        Matrix(d),
        bias=section.get("UseBias", False, _is_used),
        notes=notes,
        obstacles=[why for key, why in _UNSUPPORTED.items() if section.get(key, False, _is_used)],
    )


def _elements(name: str, text: str, notes: list[str]) -> tuple[Element, Element]:
    """The types of A and B that a code or a letter stands for."""
    if text.isdecimal():
        code = fields.integer(name, text)
        if code >= len(_CODES):
            return f"the type code {code}", f"the type code {code}"
        text = _CODES[code]
    first, _, second = _PAIRS.get(text.lower(), text).partition(",")
    return fields.element(name, first, notes), fields.element(name, second or first, notes)


def _is_used(name: str, text: str) -> bool:
    """A switch that newer files write as a mode, where 0 is off."""
    return fields.integer(name, text) != 0 if text.isdecimal() else fields.switch(name, text)


def _sized(kind: Gemm, point: Node) -> Gemm:
    size = point.value[0].value if isinstance(point.value, list) and point.value else None
    if not isinstance(size, list) or len(size) < 4:
        raise Error("an entry of ExactLogic should be [[M, N, batch, K], [solution, speed]].")
    # Leading dimensions may follow. Files disagree on their order, and look-up ignores them.
    pairs = zip(("M", "N", "batch", "K"), size, strict=False)
    m, n, batch, k = (item.parsed(name, fields.integer) for name, item in pairs)
    return replace(kind, m=m, n=n, k=k, batch=batch)
