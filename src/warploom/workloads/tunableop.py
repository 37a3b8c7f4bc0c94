"""PyTorch TunableOp's files, untuned or with results. Their sizes are already column-major."""

import re

from warploom.errors import Error
from warploom.workloads import fields
from warploom.workloads.blas import Gemm, Matrix
from warploom.workloads.fields import Element, quote
from warploom.workloads.workload import Finding, Skipped

_LINE = re.compile(
    r"\b([a-z]{1,40}TunableOp_[\w:<>]{1,200})\"?\s*[,;\t]\s*\"?([^,;\s\"]*)", re.IGNORECASE
)
_PARAMETERS = re.compile(
    r"(?P<layout>[nt]{2})_(?P<M>[^_]+)_(?P<N>[^_]+)_(?P<K>[^_]+)(?:_B_(?P<batch>[^_]+))?"
    r"(?:_ld_(?P<lda>[^_]+)_(?P<ldb>[^_]+)_(?P<ldc>[^_]+))?"
    r"(?:_rw_(?P<rw>[01]))?(?:_bias_(?P<bias>\w+))?",
    re.IGNORECASE,
)
# How many types each operation names.
_OPERATIONS = {"gemm": 1, "gemmandbias": 1, "gemmstridedbatched": 1, "scaledgemm": 3}
_BIAS_TYPES = ("none", "float", "half", "bfloat16")
_TYPE = re.compile(r"float8_[^_]+|float4_[^_]+_x2|[^_]+", re.IGNORECASE)


def find(line: str) -> str | None:
    """The operation and its parameters, without the solution and what follows it."""
    match = _LINE.search(line)
    return match and f"{match[1]},{match[2]}"


def parse(text: str) -> list[Finding]:
    signature, parameters = text.split(",")
    name, _, rest = signature.partition("_")
    operation = name.lower().removesuffix("tunableop")
    if operation not in _OPERATIONS:
        return [Skipped(quote(parameters), f"{name} is not supported.")]
    match = _PARAMETERS.fullmatch(parameters)
    if match is None:
        raise Error(
            f"the parameters {quote(parameters)} are not of the form tn_M_N_K_ld_lda_ldb_ldc."
        )
    types, _, layout = rest.rpartition("_")
    if layout.lower() != match["layout"].lower():
        raise Error(f"{quote(signature)} and {quote(parameters)} name different transposes.")
    if operation == "gemmstridedbatched" and not match["batch"]:
        raise Error(f"the parameters {quote(parameters)} of a batched GEMM have no _B_ part.")

    def value(group: str, default: int = 0, most: int = fields.MAX_SIZE) -> int:
        return fields.integer(group, match[group], 0, most) if match[group] else default

    notes: list[str] = []
    a, b, d = _elements(types, _OPERATIONS[operation], notes)
    lda, ldb, ldc = (value(name, most=fields.MAX_INTEGER) for name in ("lda", "ldb", "ldc"))
    scale = "none" if operation != "scaledgemm" else "row" if match["rw"] == "1" else "tensor"
    gemm = Gemm(
        value("M"),
        value("N"),
        value("K"),
        Matrix(a, layout[0] in "tT", lda, scale=scale),
        Matrix(b, layout[1] in "tT", ldb, scale=scale),
        Matrix(d, ld=ldc),
        batch=value("batch", 1),
        bias=operation == "gemmandbias" or (match["bias"] or "none").lower() != "none",
        notes=notes,
    )
    return gemm.findings()


def is_cut(line: str, earlier: str) -> bool:
    """Whether a line with no end stops inside its parameters, given the whole line before it."""
    own, before = _LINE.search(line), _LINE.search(earlier)
    if own is None or line[own.end() :].strip():
        return False
    parameters = own[2].lower()
    if before and earlier[before.end() :].strip():
        return True  # in this file a solution follows the parameters
    if before and "_ld_" in before[2].lower() and "_ld_" not in parameters:
        return True
    if own[1].lower().startswith("scaledgemm") and ("_ld_" in parameters or "_rw_" in parameters):
        return parameters.partition("_bias_")[2] not in _BIAS_TYPES
    return False


def _elements(types: str, count: int, notes: list[str]) -> list[Element]:
    """The types of A, B and D."""
    words = _TYPE.findall(types)
    if len(words) != count:
        raise Error(f"the operation names the types {quote(types)}, and should name {count}.")
    return [fields.element("the type", word, notes) for word in words] * (3 // count)
