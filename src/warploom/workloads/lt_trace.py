"""The traces of cuBLASLt (`CUBLASLT_LOG_LEVEL=2`) and hipBLASLt (`HIPBLASLT_LOG_MASK=2`).

A line holds `key=value` fields, and a descriptor holds one more level of them in brackets.
"""

import re
from dataclasses import dataclass

from warploom.errors import Error
from warploom.workloads import fields
from warploom.workloads.bench_options import OUTPUT_SCALES
from warploom.workloads.blas import Gemm, Matrix
from warploom.workloads.fields import quote
from warploom.workloads.workload import Finding

# `Api` lines and heuristic queries print descriptors too, but are no calls.
_CALL = re.compile(r"\[Trace\]\s?\[(?:cublasLt[A-Z]{0,9}Matmul|rocblaslt_matmul)\]", re.IGNORECASE)
# Of a pointer only this matters: whether it is null.
_POINTER = re.compile(r"=0[xX]0*[1-9a-fA-F][0-9a-fA-F]*")
_ALPHA = re.compile(r" alpha=\S+")
_FIELD = re.compile(r"\b(\w+)=(?:\[([^\[\]]*)\]|(\S*))")
_PAST_BETA = re.compile(r" beta=\S{1,99} | stream=", re.IGNORECASE)
_NULL = re.compile(r"0|0x0+|\(nil\)|null(?:ptr)?|", re.IGNORECASE)

# Both libraries' GELU is the tanh approximation.
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu_tanh", "swish": "silu"}
_SCALE_MODES = {
    "scalar_32f": "tensor",
    "outer_vec_32f": "row",
    "vec128_32f": "1x128",
    "blk128x128_32f": "128x128",
}


@dataclass(frozen=True, slots=True)
class _Stored:
    """A matrix descriptor. `rows` and `columns` are those before transposing."""

    matrix: Matrix
    rows: int
    columns: int
    batch: int
    order: str
    is_pointer_array: bool


def find(line: str) -> str | None:
    """The call's fields, without what differs from one call of a problem to the next."""
    match = _CALL.search(line)
    return match and _ALPHA.sub("", _POINTER.sub("=1", line[match.end() :]))


def parse(text: str) -> list[Finding]:
    call, notes = _fields(text), list[str]()
    a, b, d = (_stored(call, name, notes) for name in ("Adesc", "Bdesc", "Ddesc"))
    compute = _fields(_required(call, "computeDesc", "the call"))
    for stored, letter in ((a, "a"), (b, "b")):
        stored.matrix.transposed = fields.transpose(
            f"trans{letter}", compute.get(f"trans{letter}", "N")
        )
        stored.matrix.scale = _scale(compute, letter)
    k = _agreed_depth(a, b, d)

    # A matrix stored by rows is its transpose stored by columns.
    for stored in (a, b):
        stored.matrix.transposed ^= (stored.order == "row") != (d.order == "row")
    if d.order == "row":
        gemm = Gemm(d.columns, d.rows, k, b.matrix, a.matrix, d.matrix, row_major=True)
    else:
        gemm = Gemm(d.rows, d.columns, k, a.matrix, b.matrix, d.matrix)
    gemm.batch, gemm.notes = d.batch, notes
    for stored in (a, b, d):
        if stored.order not in ("col", "row"):
            gemm.obstacles.append(f"the order {quote(stored.order.upper())} is not supported.")
        if stored.is_pointer_array:
            gemm.obstacles.append("batches given as arrays of pointers are not supported.")

    # A beta in device memory is logged as "?", and then C is read unless there is none.
    beta = call.get("beta") or "0"
    gemm.residual = _is_set(call, "c") if beta == "?" else _is_nonzero(beta)
    _set_computation(gemm, compute)
    return gemm.findings()


def is_cut(line: str, earlier: str) -> bool:
    """Whether a line with no end stops before the last field that matters is over."""
    return _PAST_BETA.search(line) is None


def _fields(text: str) -> dict[str, str]:
    return {name.lower(): inner or plain for name, inner, plain in _FIELD.findall(text)}


def _required(found: dict[str, str], name: str, owner: str) -> str:
    value = found.get(name.lower())
    if not value or value.startswith("["):
        raise Error(f"{owner} has no whole {name}.")
    return value


def _is_set(found: dict[str, str], pointer: str) -> bool:
    return not _NULL.fullmatch(found.get(pointer, ""))


def _is_nonzero(beta: str) -> bool:
    # A complex beta is a pair in parentheses; its types will be the reason to skip the call.
    return beta.startswith("(") or fields.number("beta", beta) != 0


def _stored(call: dict[str, str], name: str, notes: list[str]) -> _Stored:
    found = _fields(_required(call, name, "the call"))

    def size(key: str) -> int:
        return fields.integer(f"{name}'s {key}", _required(found, key, name))

    def optional(default: str, *keys: str) -> int:
        text = next((found[key] for key in keys if key in found), default)
        most = fields.MAX_INTEGER
        return abs(fields.integer(f"{name}'s {keys[0]}", text, -most, most))

    kind = _required(found, "type", name)
    # The libraries keep adding types, and one that they print is no mistake of the user's.
    is_known = kind.lower() in fields.ELEMENT_SPELLINGS
    matrix = Matrix(
        fields.element(f"{name}'s type", kind, notes) if is_known else f"the type {quote(kind)}",
        ld=optional("0", "ld"),
        batch_stride=optional("0", "stridedbatchoffset", "batch_stride"),
    )
    return _Stored(
        matrix,
        size("rows"),
        size("cols"),
        optional("1", "batchcount", "batch_count"),
        found.get("order", "col").lower().removeprefix("order_"),
        "pointer" in found.get("batchmode", "").lower() or found.get("batchmode") == "1",
    )


def _agreed_depth(a: _Stored, b: _Stored, d: _Stored) -> int:
    (m, k), (depth, n) = (
        (x.columns, x.rows) if x.matrix.transposed else (x.rows, x.columns) for x in (a, b)
    )
    if (m, k, n) != (d.rows, depth, d.columns):
        raise Error(
            f"the sizes do not agree: op(A) is {m}x{k}, op(B) is {depth}x{n} "
            f"and D is {d.rows}x{d.columns}."
        )
    return k


def _scale(compute: dict[str, str], letter: str) -> str:
    mode = compute.get(f"{letter}scalemode")
    if mode is None:
        is_scaled = _is_set(compute, f"{letter}scalepointer")
        return "tensor" if is_scaled else "none"
    known = (ours for theirs, ours in _SCALE_MODES.items() if mode.lower().endswith(theirs))
    return next(known, quote(mode))


def _set_computation(gemm: Gemm, compute: dict[str, str]) -> None:
    gemm.set_compute_type("computeType", compute.get("computetype", "32F"))
    fast = compute.get("fastaccumulationflag", "0")
    gemm.fast_accumulate = fields.switch("fastAccumulationFlag", fast)
    if _is_set(compute, "cscalepointer") or _is_set(compute, "dscalepointer"):
        gemm.notes.append(OUTPUT_SCALES)
    if _is_set(compute, "amaxdpointer"):
        gemm.obstacles.append("an amax output is not supported.")

    epilogue = compute.get("epilogue", "default")
    parts = set(epilogue.lower().split("_")) - {"epilogue", "default", "ext"}
    gemm.bias = "bias" in parts
    gemm.activation = next((ours for word, ours in _ACTIVATIONS.items() if word in parts), None)
    if parts - {"bias", *_ACTIVATIONS}:
        gemm.obstacles.append(f"the epilogue {quote(epilogue)} is not supported.")
    if gemm.bias and gemm.row_major:
        gemm.obstacles.append("a bias for each row of a row-major D is not supported.")
