"""rocBLAS's calls: rocblas-bench commands, as `ROCBLAS_LAYER=2` logs them, and a profile's items.

Its options are hipblaslt-bench's, but the default type is f32, and a profile may give the type
only as a letter in the function's name.
"""

# ruff: noqa: SIM905
import re
from collections.abc import Mapping

from warploom.errors import Error
from warploom.workloads import bench_options, fields, shell
from warploom.workloads.fields import quote
from warploom.workloads.workload import Finding, Skipped

_COMMAND = re.compile(r"rocblas-bench(?:\.exe)?[\"']?\s+(?=[-\u2010-\u2014])", re.IGNORECASE)
_GEMM = re.compile(r"(?P<type>[hsdcz]?)gemm(?P<batching>(?:_strided)?_batched)?(?:_ex3?)?(?:_64)?")
_SHORT = {"f": "function", "r": "precision", "batch": "batch_count"}
_PROBLEM = frozenset(
    """m n k lda ldb ldc ldd stride_a stride_b stride_c stride_d batch_count transa transb beta
    precision a_type b_type c_type d_type compute_type call_count""".split()
)
_SWITCHES = frozenset(
    """--atomics_allowed --atomics_not_allowed --outofplace --any_stride --fortran
    --log_function_name --log_datatype --function_filter""".split()
)
# These change neither the problem nor its count.
_OTHER = frozenset(
    """function rocblas_function alpha alphai betai algo solution_index flags atomics_mode i iters j
    cold_iters v verify t unit_check norm_check device initialization workspace workspace_size api
    math_mode composite_compute_type flush_batch_count flush_memory_size use_hipblaslt""".split()
) | {switch.removeprefix("--") for switch in _SWITCHES}


def find(line: str) -> str | None:
    """The flags, if the line holds a command."""
    match = _COMMAND.search(line)
    return match and line[match.end() :]


def parse(text: str) -> list[Finding]:
    findings: list[Finding] = []
    for arguments in shell.commands(text, _COMMAND):
        options = _options(arguments)
        if path := options.get("yaml"):
            findings.append(f"the problems of --yaml {quote(path)} are not read. Pass that file.")
        elif "function" in options:
            findings += _describe(options["function"], options)
        elif _PROBLEM & options.keys():
            raise Error("the rocblas-bench command names no function. Add -f gemm.")
    return findings


def is_cut(line: str, earlier: str) -> bool:
    """Whether a line with no end lacks flags, given the whole command before it, if any."""
    own = shell.flag_names(line)
    if not {"-m", "-n", "-k"}.issubset(own):
        return "gemm" in line or "--alpha" in earlier or shell.stops_early(line, earlier)
    if "--alpha" not in own:
        return "--alpha" in earlier or shell.stops_early(line, earlier)
    # The library writes --alpha after the sizes, and these last of what states the problem.
    last = "--compute_type" if "_ex " in line else "--batch_count" if "batched" in line else "--ldc"
    return last not in own or own[-1] == "--batch_count" or shell.ends_inside_type(line)


def describe_profiled(options: Mapping[str, str]) -> list[Finding]:
    """The call that one item of a profile states."""
    function = options["rocblas_function"].lower().removeprefix("rocblas_")
    gemm = _GEMM.fullmatch(function)
    if gemm and (missing := [name.upper() for name in "mnk" if name not in options]):
        raise Error(f"the call has no {missing[0]}.")
    findings = _describe(function, options)
    if gemm and not gemm["type"] and not {"a_type", "precision"} & options.keys():
        findings.append("the call has no a_type: rocblas-bench's f32 applies.")
    return findings


def _options(arguments: list[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for flag, value in shell.flags(arguments, _SWITCHES):
        if flag is None:
            raise Error(f"{quote(value or '')} is neither a flag nor a flag's value.")
        name = bench_options.option_name(flag.lstrip("-"))
        name = _SHORT.get(name, name)
        if value is None and name in (*_PROBLEM, "function"):
            raise Error(f"{flag} needs a value.")
        value = value or "1"
        if options.setdefault(name, value) != value and name in _PROBLEM:
            raise Error(f"{flag} is given twice, as {quote(options[name])} and {quote(value)}.")
    return options


def _describe(function: str, options: Mapping[str, str]) -> list[Finding]:
    gemm = _GEMM.fullmatch(function.lower())
    if gemm is None:
        count = fields.integer("call_count", options.get("call_count", "1"), 0, fields.MAX_INTEGER)
        return [Skipped(f"rocBLAS's {quote(function)}", "only GEMMs are read.", count)]
    stated = {name: value for name, value in options.items() if name in _PROBLEM}
    precision = stated.setdefault("precision", gemm["type"] or "f32_r")
    if "_ex" not in gemm[0] and precision.lower() in ("h", "f16_r"):
        stated["compute_type"] = "f16_r"  # hgemm adds in float16
    if options.get("math_mode", "0") == "1":
        stated["compute_type"] = "xf32_r"
    if gemm["batching"] == "_batched":
        stated["batch_mode"] = "1"
    notes = [
        f"the unknown option {quote(name)} is ignored.{fields.suggestion(name, _PROBLEM)}"
        for name in options
        if name not in _PROBLEM and name not in _OTHER
    ]
    return [*bench_options.describe(stated), *notes]
