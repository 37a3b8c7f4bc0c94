"""C++'s spelling of types, names, numbers and strings."""

import functools
import math
import re

import numpy as np

from warploom.ir import Const, DType
from warploom.ir.walk import fresh_name

# Narrow floats are their bits. Each conversion is one PTX instruction, so no header is needed.
TYPEDEFS = {
    "signed char": ("i8",),
    "unsigned char": ("u8", "e4m3", "e5m2"),
    "unsigned short": ("u16", "f16", "bf16"),
    "unsigned": ("u32",),
    "long long": ("i64",),
    "unsigned long long": ("u64",),
}
_BUILT_IN = {"f32": "float", "i32": "int", "boolean": "bool", "mbarrier": "u64"}
_SUFFIXES = {"u32": "u", "i64": "ll", "u64": "ull"}
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class compl concept const const_cast consteval constexpr constinit continue decltype
    default delete do double dynamic_cast else enum explicit export extern false float for friend
    goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq
    private protected public register reinterpret_cast requires return short signed sizeof static
    static_assert static_cast struct switch template this thread_local throw true try typedef
    typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq
"""
# What the emitter itself prints, and the macros that the compiler defines in lower case.
_USED = """
    wl TensorMap threadIdx blockIdx gridDim min max abs llabs fabsf fmaf expf logf sqrtf tanhf erff
    exp2f log2f rsqrtf sinf cosf floorf rintf
    printf shared_memory shared_base thread_index warp_index lane_index cluster_rank linux unix
    assert offsetof va_start va_end va_arg va_copy
"""


class Identifiers:
    """Distinct C++ identifiers, as near to the program's own names as is safe."""

    def __init__(self) -> None:
        self._taken = {*_KEYWORDS.split(), *_USED.split()}
        self._taken.update(name for names in TYPEDEFS.values() for name in names)
        self._known: dict[str, str] = {}

    def of(self, name: str) -> str:
        if name not in self._known:
            self._known[name] = self.fresh(name)
        return self._known[name]

    def fresh(self, hint: str) -> str:
        plain = "_".join(re.findall("[A-Za-z0-9]+", hint))
        if not plain[:1].isalpha() or plain.startswith("cuda"):
            plain = f"v{plain}"
        if len(plain) > 2 and plain.isupper():  # it might be a macro
            plain = plain.lower()
        return fresh_name(plain, self._taken)


def c_type(dtype: DType) -> str:
    return _BUILT_IN.get(dtype.name, dtype.name)


def literal(constant: Const) -> str:
    value, dtype = constant.value, constant.dtype
    if dtype.kind == "bool":
        return "true" if value else "false"
    if dtype.is_float:
        bits = int(np.array(value, dtype.numpy).view(f"u{dtype.size_bytes}"))
        if dtype.size_bytes < 4:
            return f"{dtype.name}({bits:#x})"
        return f"{np.float32(value)!s}f" if math.isfinite(value) else f"__uint_as_float({bits:#x})"
    suffix = _SUFFIXES.get(dtype.name, "")
    # C++ reads -2147483648 as the negation of a literal that is too large for the type.
    if value == -(2 ** (8 * dtype.size_bytes - 1)):
        return f"({value + 1}{suffix} - 1)"
    return f"{value}{suffix}" if dtype.size_bytes >= 4 else f"{dtype.name}({value})"


@functools.lru_cache(maxsize=1024)
def quoted(text: str) -> str:
    """A string literal that holds exactly `text`, in UTF-8."""

    def character(byte: int) -> str:
        if chr(byte) in '"\\?':
            return f"\\{chr(byte)}"
        return chr(byte) if 32 <= byte < 127 else "\\n" if byte == 10 else f"\\{byte:03o}"

    return '"' + "".join(map(character, text.encode(errors="replace"))) + '"'
