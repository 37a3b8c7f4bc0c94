"""MIOpenDriver commands, as `MIOPEN_ENABLE_LOGGING_CMD=1` logs them."""

# ruff: noqa: SIM905
import re

from warploom.errors import Error
from warploom.ir.dtypes import bf16, e4m3, e5m2, f16, f32
from warploom.operators.conv.gradient.problem import InputGradient, WeightGradient
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.factors import usual_output
from warploom.workloads import fields, shell
from warploom.workloads.fields import Element, Unsupported, quote
from warploom.workloads.workload import Entry, Finding, Skipped

_COMMAND = re.compile(r"MIOpenDriver(?:\.exe)?[\"']?\s+(?=\w{1,40}\s+-)", re.IGNORECASE)
_TYPES: dict[str, Element] = {
    "conv": f32,
    "convfp16": f16,
    "convbfp16": bf16,
    "convfp8": e4m3,
    "convbfp8": e5m2,
    "convint8": "int8",
}
# The long flag of each short one, and its default.
_FLAGS = {
    "n": ("batchsize", "100"),
    "c": ("in_channels", "3"),
    "H": ("in_h", "32"),
    "W": ("in_w", "32"),
    "k": ("out_channels", "32"),
    "y": ("fil_h", "3"),
    "x": ("fil_w", "3"),
    "p": ("pad_h", "0"),
    "q": ("pad_w", "0"),
    "u": ("conv_stride_h", "1"),
    "v": ("conv_stride_w", "1"),
    "l": ("dilation_h", "1"),
    "j": ("dilation_w", "1"),
    "g": ("group_count", "1"),
    "b": ("bias", "0"),
    "m": ("mode", "conv"),
    "z": ("pad_mode", "default"),
    "I": ("in_layout", ""),
    "f": ("fil_layout", ""),
    "O": ("out_layout", ""),
    "F": ("forw", "0"),
    "_": ("spatial_dim", "2"),
    "r": ("pad_val", "0"),
    "Z": ("tensor_vect", "0"),
}
_DEFAULTS = dict(_FLAGS.values())
# Depths, which count only in three dimensions, and what controls the run.
_IGNORED = frozenset(
    """! @ $ # ^ % Y X i t V w s S P G o C d e a D L U T R in_d fil_d pad_d conv_stride_d dilation_d
    trans_output_pad_d trans_output_pad_h trans_output_pad_w iter time verify wall search solution
    printconv gpualloc dump_output verification_cache in_data weights in_bias dout_data
    vector_length in_cast_type out_cast_type wei_cast_type""".split()
)
_PASSES = {1: Conv2d, 2: InputGradient, 4: WeightGradient}
_SUFFIXES: dict[type, str] = {InputGradient: " data gradient", WeightGradient: " weight gradient"}

Pair = tuple[int, int]


def find(line: str) -> str | None:
    """The operation and its flags, if the line holds a command."""
    match = _COMMAND.search(line)
    return match and line[match.end() :]


def parse(text: str) -> list[Finding]:
    return [found for words in shell.commands(text, _COMMAND) if words for found in _run(*words)]


def is_search(line: str) -> bool:
    """Whether MIOpen logged the command while it looked for an algorithm, and not for a call."""
    return "[logcmdfind" in line.lower()


def is_cut(line: str, earlier: str) -> bool:
    """Whether a line with no end lacks flags, given the whole command before it, if any."""

    def names_passes(command: str) -> bool:
        return not {"-F", "--forw"}.isdisjoint(shell.flag_names(command))

    # MIOpen itself writes the passes last of all that states the problem.
    if "command [" in line.lower() or names_passes(earlier):
        return not names_passes(line)
    return shell.stops_early(line, earlier)


def _run(operation: str, *arguments: str) -> list[Finding]:
    if operation.lower() not in _TYPES:
        return [Skipped(f"MIOpenDriver {operation}", "only convolutions are read.")]
    options, findings = _options(arguments)

    def shown(*names: str) -> str:
        return "x".join(str(fields.integer(f"--{name}", options[name])) for name in names)

    spelled = (
        f"n={shown('batchsize')} c={shown('in_channels')} HxW={shown('in_h', 'in_w')} "
        f"k={shown('out_channels')} filter={shown('fil_h', 'fil_w')} "
        f"stride={shown('conv_stride_h', 'conv_stride_w')}"
    )
    passes = fields.integer("--forw", options["forw"], 0, 7) or 7
    for bit, kind in _PASSES.items():
        if passes & bit:
            try:
                problem = _problem(kind, _TYPES[operation.lower()], options)
                findings.append(Entry(problem, spelled=spelled + _SUFFIXES.get(kind, "")))
            except Unsupported as reason:
                findings.append(Skipped(spelled, str(reason)))
    return findings


def _options(arguments: tuple[str, ...]) -> tuple[dict[str, str], list[Finding]]:
    given: dict[str, str] = {}
    notes: list[Finding] = []
    for flag, value in shell.flags(arguments):
        if flag is None:
            raise Error(f"{quote(value or '')} is neither a flag nor a flag's value.")
        if value is None:
            raise Error(f"{quote(flag)} needs a value.")
        name = flag[2:].lower() if flag.startswith("--") else flag[1:]
        name = _FLAGS[name][0] if name in _FLAGS else name
        if name in _DEFAULTS and given.setdefault(name, value) != value:
            raise Error(f"--{name} is given twice, as {quote(given[name])} and {quote(value)}.")
        if name not in _DEFAULTS and name not in _IGNORED:
            hint = fields.suggestion(flag, (f"--{known}" for known in _DEFAULTS))
            notes.append(f"the unknown flag {quote(flag)} is ignored with its value.{hint}")
    return _DEFAULTS | given, notes


def _problem(kind: type[Conv2d], element: Element, options: dict[str, str]) -> Conv2d:
    def value(name: str, least: int = 1) -> int:
        return fields.integer(f"--{name}", options[name], least)

    def pair(name: str, least: int = 1) -> Pair:
        return value(f"{name}_h", least), value(f"{name}_w", least)

    dtype = fields.runnable(element)
    if dtype.is_fp8 and kind is not Conv2d:
        raise Unsupported("the gradients of an FP8 convolution are not supported.")
    if (dimensions := value("spatial_dim")) != 2:
        raise Unsupported(f"{dimensions}-D convolutions are not supported.")
    if fields.choice("--mode", options["mode"], {"conv": False, "trans": True}):
        raise Unsupported("transposed convolutions are not supported.")
    if fields.number("--pad_val", options["pad_val"]):
        raise Unsupported("padding with anything but zero is not supported.")
    layout = (options["in_layout"] or "NCHW").upper()
    if layout not in ("NCHW", "NHWC") or value("tensor_vect", 0):
        raise Unsupported(f"the layout {quote(layout)} is supported only as plain NCHW or NHWC.")
    if (options["out_layout"] or layout).upper() != layout:
        raise Unsupported("an output laid out differently from the input is not supported.")
    if not value("batchsize", 0):
        raise Unsupported("it is empty, so there is nothing to tune.")

    size, window, stride, dilation = map(pair, ("in", "fil", "conv_stride", "dilation"))
    paddings = {
        "default": (pair("pad", 0), (0, 0)),
        "valid": ((0, 0), (0, 0)),
        "same": _same_padding(size, window, stride, dilation),
    }
    padding, extra_padding = fields.choice("--pad_mode", options["pad_mode"], paddings)
    return kind(
        value("batchsize"),
        size,
        value("in_channels"),
        value("out_channels"),
        window,
        stride,
        padding,
        dilation,
        value("group_count"),
        dtype=dtype,
        out=usual_output(dtype),
        channels_last=layout == "NHWC",
        bias=bool(value("bias", 0)) and kind is Conv2d,
        extra_padding=extra_padding,
    )


def _same_padding(size: Pair, window: Pair, stride: Pair, dilation: Pair) -> tuple[Pair, Pair]:
    """The padding of each side, and the odd rest, that give ceil(size / stride) outputs."""
    height, width = (
        max(0, (n - 1) // step * step + spread * (taps - 1) + 1 - n)
        for n, taps, step, spread in zip(size, window, stride, dilation, strict=True)
    )
    return (height // 2, width // 2), (height % 2, width % 2)
