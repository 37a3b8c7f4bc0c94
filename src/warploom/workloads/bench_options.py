"""hipblaslt-bench's named options, which its command lines, profiles and tables all share."""

# ruff: noqa: SIM905
from collections.abc import Mapping

from warploom.workloads import fields
from warploom.workloads.blas import CONVERTED, Gemm, Matrix, split_counts
from warploom.workloads.workload import Finding

# Names are lower case here, as they are after reading.
PROBLEM_VALUES = frozenset(
    """m n k lda ldb ldc ldd stride_a stride_b stride_c stride_d batch_count batch_mode transa
    transb beta precision a_type b_type c_type d_type compute_type compute_input_typea
    compute_input_typeb bias_source activation_type function splitk""".split()
)
SCALES = frozenset(("scalea", "scaleb", "scalec", "scaled"))
_UNSUPPORTED_SWITCHES = {
    "grouped_gemm": "grouped GEMMs are not supported.",
    "gradient": "gradient epilogues are not supported.",
    "use_e": "an auxiliary output is not supported.",
    "amaxd": "an amax output is not supported.",
    "amaxscalea": "scales taken from an amax are not supported.",
    "amaxscaleb": "scales taken from an amax are not supported.",
    "swizzlea": "AMD's swizzled operands are not supported.",
    "swizzleb": "AMD's swizzled operands are not supported.",
}
PROBLEM_SWITCHES = frozenset(("bias_vector", "scalealpha_vector", *_UNSUPPORTED_SWITCHES))
_ALIASES = {
    "swizzle_a": "swizzlea",
    "swizzle_b": "swizzleb",
    "transposea": "transa",
    "transposeb": "transb",
    "sizem": "m",
    "sizen": "n",
    "sizek": "k",
}

# hipBLASLt's GELU is the tanh approximation.
_ACTIVATIONS = {"none": None, "relu": "relu", "gelu": "gelu_tanh", "swish": "silu", "silu": "silu"}
_OTHER_ACTIVATIONS = {"clamp": None, "sigmoid": None}
_SCALE_MODES = {
    **dict.fromkeys(("0", "false", "none"), "none"),
    **dict.fromkeys(("1", "true", "s", "scalar"), "tensor"),
    **dict.fromkeys(("2", "v", "vector"), "row"),
}
OUTPUT_SCALES = "scales on C and D are left out; the product is tuned without them."


def option_name(spelling: str) -> str:
    name = spelling.strip().lower()
    return _ALIASES.get(name, name)


def untyped_note(options: Mapping[str, str], owner: str) -> list[str]:
    """A note if a row or a profile's call leaves types to the default. Logs never do."""
    stated = options.keys() | (["d_type"] if "c_type" in options else [])
    missing = [name for name in ("a_type", "b_type", "d_type") if name not in stated]
    if not missing or "precision" in options:
        return []
    return [f"{owner} has no {' or '.join(missing)}: hipblaslt-bench's f16 applies."]


def describe(options: Mapping[str, str]) -> list[Finding]:
    """The call that the options state. Each that is missing has hipblaslt-bench's default."""
    notes: list[str] = []

    def size(name: str, default: int) -> int:
        return fields.integer(name, options[name]) if name in options else default

    def step(name: str) -> int:
        # hipblaslt-bench raises any value that is too small, and so does `Matrix`.
        text = options.get(name, "0")
        return max(0, fields.integer(name, text, -1, fields.MAX_INTEGER))

    def is_on(name: str) -> bool:
        return name in options and fields.switch(name, options[name])

    def matrix(letter: str, *type_names: str) -> Matrix:
        name = next((name for name in type_names if name in options), "precision")
        return Matrix(
            fields.element(name, options.get(name, "f16_r"), notes),
            fields.transpose(f"trans{letter.upper()}", options.get(f"trans{letter}", "N")),
            step(f"ld{letter}"),
            step(f"stride_{letter}"),
            _scale(f"scale{letter.upper()}", options.get(f"scale{letter}", "0")),
        )

    gemm = Gemm(
        size("m", 128),
        size("n", 128),
        size("k", 128),
        matrix("a", "a_type"),
        matrix("b", "b_type"),
        matrix("d", "d_type", "c_type"),
        batch=size("batch_count", 1),
        bias=is_on("bias_vector"),
        residual=fields.number("beta", options.get("beta", "0")) != 0,
        count=fields.integer("call_count", options.get("call_count", "1"), 0, fields.MAX_INTEGER),
        split_k=split_counts("splitk", options.get("splitk", "").split()),
        notes=notes,
    )
    gemm.d.transposed = False
    gemm.set_compute_type("compute_type", options.get("compute_type", "f32_r"))
    for letter, operand in (("a", gemm.a), ("b", gemm.b)):
        spelling = options.get(f"compute_input_type{letter}", "").lower()
        multiplied, _ = fields.ELEMENT_SPELLINGS.get(spelling, (operand.element, None))
        if multiplied != operand.element:
            notes.append(CONVERTED)
    gemm.obstacles += [reason for name, reason in _UNSUPPORTED_SWITCHES.items() if is_on(name)]
    if (function := options.get("function", "matmul")).lower() != "matmul":
        gemm.obstacles.append(f"the function {fields.quote(function)} is not supported.")
    if size("batch_mode", 0):
        gemm.obstacles.append("batches given as arrays of pointers are not supported.")
    if is_on("scalealpha_vector") and gemm.a.scale in ("none", "tensor"):
        gemm.a.scale = "row"  # both are one factor for each row of D
    if gemm.d.scale != "none" or _scale("scaleC", options.get("scalec", "0")) != "none":
        notes.append(OUTPUT_SCALES)
    _set_epilogue(gemm, options)
    return gemm.findings()


def _set_epilogue(gemm: Gemm, options: Mapping[str, str]) -> None:
    word = options.get("activation_type", "none")
    gemm.activation = fields.choice("activation_type", word, _ACTIVATIONS | _OTHER_ACTIVATIONS)
    if (word := word.strip().lower()) in _OTHER_ACTIVATIONS:
        gemm.obstacles.append(f"the activation {word} is not supported.")
    along_n = {"a": False, "b": True, "d": False}
    if gemm.bias and fields.choice("bias_source", options.get("bias_source", "d"), along_n):
        gemm.obstacles.append("a bias of length N is not supported.")


def _scale(name: str, text: str) -> str:
    if text.strip().lower() in _SCALE_MODES:
        return _SCALE_MODES[text.strip().lower()]
    mode = fields.integer(name, text)
    return _SCALE_MODES.get(str(mode), f"microscaling mode {mode}")
