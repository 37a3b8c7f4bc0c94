"""One value of a user's file: a number, a switch, a choice or an element type.

Each function takes the field's name and its text, and raises `Error` with the cause. `located`
adds the file and the line.
"""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16, e4m3, e5m2, f16, f32
from warploom.library.problem import MAX_SIZE

T = TypeVar("T")

MAX_INTEGER = 2**63 - 1
_SHOWN_CHARACTERS = 60


class Unsupported(Exception):
    """The call is well formed, but no operator can run it. The message is the reason."""


class LocatedError(Error):
    """A refusal that already names its file."""


@contextmanager
def located(source: str) -> Iterator[None]:
    """Put `source` in front of a refusal that has no place yet."""
    try:
        yield
    except LocatedError:
        raise
    except Error as error:
        raise LocatedError(f"{source}: {error}") from None


def quote(text: str) -> str:
    """A user's text, short and with no control characters, for a message."""
    return repr(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known word, or nothing."""
    spellings = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:_SHOWN_CHARACTERS].lower(), spellings, 1, 0.75)
    return f" Did you mean {spellings[close[0]]}?" if close else ""


_WHOLE = re.compile(r"([+-]?\d{1,30})(?:[.,](?:0{1,2}|0{4,})?)?")
_SCIENTIFIC = re.compile(r"([1-9])[.,]?([0-9]{0,30})[eE]\+?([0-9]{1,2})")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([,.'\u2019_ \xa0\u202f])[0-9]{3}(?:\1[0-9]{3}){0,8}")
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2}(?:\.[0-9]{3}|,000)")


def integer(name: str, text: str, least: int = 0, most: int = MAX_SIZE) -> int:
    """A whole number, also as spreadsheets write one: `4096.0`, `4,096` or `4 096`."""
    text = text.strip()
    if whole := _WHOLE.fullmatch(text):
        value = int(whole[1])
    elif _AMBIGUOUS.fullmatch(text):
        raise Error(
            f"{name} is {quote(text)}, whose mark may set off decimals or thousands. "
            "Write the digits alone."
        )
    elif grouped := _GROUPED.fullmatch(text):
        value = int(text.replace(grouped[1], ""))
    elif scientific := _SCIENTIFIC.fullmatch(text):
        digits, places = scientific[1] + scientific[2], int(scientific[3]) + 1
        # A spreadsheet shows 128256 as 1.28E+05, and saves what it shows.
        if len(digits) < places or digits[places:].strip("0"):
            raise Error(f"{name} is {quote(text)}, which may be rounded. Write all its digits.")
        value = int(digits[:places])
    elif not text:
        raise Error(f"{name} is empty, and needs a whole number.")
    else:
        raise Error(f"{name} is {quote(text)}, which is not a whole number in plain digits.")
    if not least <= value <= most:
        raise Error(f"{name} is {value}, outside the range {least} to {most}.")
    return value


def number(name: str, text: str) -> float:
    """A real number, with a decimal point or a decimal comma."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise Error(f"{name} is {quote(text)}, which is not a number.") from None


def choice(name: str, text: str, choices: Mapping[str, T]) -> T:
    """What `text` stands for, in any letter case. The keys of `choices` are lower case."""
    try:
        return choices[unicodedata.normalize("NFKC", text).strip().lower()]
    except KeyError:
        listed = ", ".join(word for word in choices if word)
        raise Error(f"{name} is {quote(text)}, which is not one of: {listed}.") from None


_SWITCHES = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}
# The conjugate transpose of a real matrix is its transpose.
_TRANSPOSES = {"n": False, "t": True, "c": True} | _SWITCHES


def switch(name: str, text: str) -> bool:
    return choice(name, text.removesuffix(".0"), _SWITCHES)


def transpose(name: str, text: str) -> bool:
    return choice(name, text.upper().removeprefix("OP_") if "_" in text else text, _TRANSPOSES)


# A type that no operator takes is its name, for the reason that we give.
Element = DType | str

_ELEMENTS: dict[Element, str] = {
    f32: "f32 fp32 float32 float single s f32_r r_32f",
    f16: "f16 fp16 float16 half h f16_r r_16f",
    bf16: "bf16 bfloat16 b bf16_r r_16bf",
    e4m3: "e4m3 e4m3fn fp8 f8 f8_r float8_e4m3fn r_8f_e4m3",
    e5m2: "e5m2 bf8 b8 bf8_r float8_e5m2 r_8f_e5m2",
    "float64": "f64 fp64 float64 double d f64_r r_64f",
    "int8": "i8 int8 i8_r r_8i 4xi8",
    "uint8": "u8 uint8 r_8u",
    "int4": "i4 int4 i4_r r_4i",
    "int32": "i i32 int32 i32_r r_32i",
    "int64": "i64 int64",
    "FP4": "f4 fp4 f4_r e2m1 float4_e2m1fn_x2 r_4f_e2m1",
    "FP6": "f6 fp6 f6_r bf6_r r_6f_e2m3 r_6f_e3m2",
    "complex": "c z f16_c f32_c f64_c c_16f c_16bf c_32f c_64f complex64 complex128 "
    "c10::complex<float> c10::complex<double>",
}
_FNUZ = "NVIDIA cards have no fnuz FP8; it is read as the standard e4m3 or e5m2."
TF32 = "TF32 is never used: these products are tuned at full float32 accuracy."
_STAND_INS = {
    (e4m3, _FNUZ): "fp8n f8n e4m3fnuz f8_fnuz_r float8_e4m3fnuz r_8f_e4m3_fnuz",
    (e5m2, _FNUZ): "bf8n b8n e5m2fnuz bf8_fnuz_r float8_e5m2fnuz r_8f_e5m2_fnuz",
    (f32, TF32): "x tf32 xf32 xf32_r",
}
ELEMENT_SPELLINGS: dict[str, tuple[Element, str | None]] = {
    word: (element, None) for element, words in _ELEMENTS.items() for word in words.split()
} | {word: meaning for meaning, words in _STAND_INS.items() for word in words.split()}


def element(name: str, text: str, notes: list[str]) -> Element:
    """The type that any of the formats spells this way. A stand-in adds to `notes`."""
    word = text.strip().lower().removeprefix("torch.")
    if word not in ELEMENT_SPELLINGS:
        raise Error(
            f"{name} is {quote(text)}, which is not an element type. "
            "Use bf16, f16, f32, e4m3 or e5m2."
        )
    found, note = ELEMENT_SPELLINGS[word]
    if note:
        notes.append(note)
    return found


def runnable(found: Element) -> DType:
    """The type itself, if the operators take it."""
    if isinstance(found, str):
        raise Unsupported(f"{found} is not supported.")
    return found
