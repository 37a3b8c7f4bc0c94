"""Compiling a .cu file as people write it, with a compiler that knows only device code.

NVRTC has no standard library and refuses host functions. So a file that it refuses for those
reasons is compiled again with its host code blanked out, which leaves every line where it was.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from warploom.errors import Error
from warploom.runtime import toolchain

# These stand in for the headers that device code often names, and NVRTC lacks or refuses.
_INTEGERS = "#include <cuda/std/cstdint>\n" + "".join(
    f"using cuda::std::{name};\n"
    for name in (
        *(f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *("intptr_t", "uintptr_t"),
    )
)
_MATHS = (
    "#ifndef INFINITY\n#define INFINITY __int_as_float(0x7f800000)\n#endif\n"
    "#ifndef NAN\n#define NAN __int_as_float(0x7fffffff)\n#endif\n"
    "#ifndef M_PI\n#define M_PI 3.14159265358979323846\n#endif\n"
)
_CUB_PARTS = (
    *(f"block/block_{part}" for part in ("reduce", "scan", "load", "store", "radix_sort")),
    *("warp/warp_reduce", "warp/warp_scan"),
)
_STAND_INS = {
    "cub/cub.cuh": "".join(f"#include <cub/{part}.cuh>\n" for part in _CUB_PARTS),
    **dict.fromkeys(("stdint.h", "cstdint"), _INTEGERS),
    **dict.fromkeys(("float.h", "cfloat"), "#include <cuda/std/cfloat>\n"),
    **dict.fromkeys(("limits.h", "climits"), "#include <cuda/std/climits>\n"),
    **dict.fromkeys(("math.h", "cmath"), _MATHS),
    **dict.fromkeys(("stdio.h", "cstdio", "stddef.h", "cstddef", "stdlib.h", "cstdlib"), ""),
    **dict.fromkeys(("assert.h", "cassert", "cuda.h"), ""),
}
# What nvcc, through the host's headers, gives a file that never asked for it.
_IMPLIED = f"{_INTEGERS}{_MATHS}#line 1\n"

_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*<([^>\n]+)>", re.MULTILINE)
_NOT_CODE = re.compile(
    r"//(?:\\\r?\n|.)*|/\*(?s:.*?)\*/|R\"(\w*)\((?s:.*?)\)\1\"|\"(?:\\.|[^\"\\\n])*\""
    r"|(?<![0-9])'(?:\\.|[^'\\\n])+'"
)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\r?\n|.)*", re.MULTILINE)
_OPENS_SCOPE = re.compile(r"\s*(?:(?:inline\s+)?namespace\b[\w\s:]*|extern\s*)")
_OF_THE_DEVICE = r"\b__(?:global|device|constant|shared|managed)__\b"
_OF_THE_HOST = re.compile(r"(?<!cuda::)\b(?:std|torch|at|c10|thrust)\b\s*(?:::|;)|\bcuda[A-Z]")
_NEUTRAL = re.compile(
    r"\s*(?:typedef|using|namespace|static_assert|enum)\b|[^(=]*\bconstexpr\b"
    r"|\s*(?:static\s+)?const\b[^(*]*[={]|[^(]*\b(?:struct|class|union)\b[^(]*$"
)
_INSTANTIATION = re.compile(r"\s*template\s+[^<\s]")
_NEEDS_A_HOST = re.compile(
    r"host (function|variable)|open source file \"|identifier \"(u?int\d+_t|INFINITY|NAN|M_PI)\""
)


def compile_source(
    path: Path, text: str, chip: str, options: Sequence[str], instance: str | None
) -> toolchain.Binary:
    """`instance`, such as "scale<float, 4>", becomes the file's only instance of that template."""
    if instance:
        text = _blanked(text, [span for span, code in _declarations(text) if _instantiates(code)])
        text += f'\nextern "C" __device__ void* warploom_instance() {{ return (void*){instance}; }}'
    flags = [f"-I{path.parent}", *options]

    def compiled(source: str, *more: str) -> toolchain.Binary:
        return toolchain.compile_cuda(
            source, chip, name=path.name, headers=True, options=[*flags, *more]
        )

    try:
        return compiled(_with_stand_ins(text))
    except Error as error:
        if not _NEEDS_A_HOST.search(str(error)):
            raise
    folders = [*(flag[2:] for flag in flags if flag.startswith("-I")), *toolchain.include_folders()]
    absent = [
        include
        for include in _INCLUDE.finditer(text)
        if include[1] not in _STAND_INS and not _is_for_the_device(include[1], folders)
    ]
    bare = _blanked(_device_code(text), [include.span() for include in absent])
    try:
        return compiled(_IMPLIED + _with_stand_ins(bare), "-default-device")
    except Error as error:
        left_out = ", ".join(["host code", *(f"<{include[1]}>" for include in absent)])
        raise Error(
            f"{error}\n\nOnly device code compiles here, so this was left out: {left_out}. Name "
            "any folder of headers with -I, or explain the output of `nvcc -cubin -lineinfo`."
        ) from None


def _device_code(text: str) -> str:
    """The text with its host functions and variables, and whatever needs the host, as blanks."""
    definitions = [
        found
        for directive in _DIRECTIVE.findall(text)
        if (found := re.match(r"\s*#\s*define\s+(\w+)(?s:(.*))", directive))
    ]
    marks = _OF_THE_DEVICE
    for definition in definitions:  # as in `#define KERNEL extern "C" __global__ void`
        if re.search(marks, definition[2]):
            marks += rf"|\b{definition[1]}\b"

    def is_kept(code: str) -> bool:
        if re.search(marks, code) or _instantiates(code) or not code.strip(" \t\r\n;"):
            return True
        head = code.partition("{")[0] + "{" * ("{" in code)
        return bool(_NEUTRAL.match(head)) and not _OF_THE_HOST.search(code)

    hosts = [span for span, code in _declarations(text) if not is_kept(code)]
    directives = [directive.span() for directive in _DIRECTIVE.finditer(_without_words(text))]
    letters = list(_blanked(text, hosts))
    for start, end in directives:  # an #if may begin inside a function and end outside it
        letters[start:end] = text[start:end]
    return "".join(letters)


def _declarations(text: str) -> Iterator[tuple[tuple[int, int], str]]:
    """The place and the code of each declaration that is inside nothing but namespaces."""
    code = _DIRECTIVE.sub(_blank, _without_words(text))
    start = depth = 0
    for found in re.finditer(r"[{}();]", code):
        mark, end = found[0], found.end()
        if (
            not depth
            and mark in "{}"
            and (mark == "}" or _OPENS_SCOPE.fullmatch(code, start, end - 1))
        ):
            start = end
            continue
        depth = max(depth + (mark in "{(") - (mark in "})"), 0)
        if not depth and (mark == ";" or (mark == "}" and _has_ended(code[start:end]))):
            yield (start, end), code[start:end]
            start = end


def _has_ended(code: str) -> bool:
    """A function ends with its brace. A class or an initialiser goes on to a semicolon."""
    head = re.sub(r"\b(?:alignas|__align__|__attribute__)\s*\(.*?\)+", "", code.partition("{")[0])
    return "(" in head and not head.rstrip().endswith("=")


def _instantiates(code: str) -> bool:
    return bool(_INSTANTIATION.match(code)) and "__global__" in code


def _is_for_the_device(header: str, folders: Sequence[str]) -> bool:
    found = any(Path(folder, header).is_file() for folder in folders)
    return found and not header.startswith("thrust/")


def _with_stand_ins(text: str) -> str:
    def stand_in(include: re.Match[str]) -> str:
        if include[1] not in _STAND_INS:
            return include[0]
        return f"{_STAND_INS[include[1]]}#line {text.count(chr(10), 0, include.start()) + 1}\n"

    return _INCLUDE.sub(stand_in, text)


def _without_words(text: str) -> str:
    """With blanks for comments, strings and characters."""
    return _NOT_CODE.sub(_blank, text)


def _blanked(text: str, spans: Sequence[tuple[int, int]]) -> str:
    pieces: list[str] = []
    at = 0
    for start, end in spans:
        pieces += text[at:start], re.sub(r"[^\n]", " ", text[start:end])
        at = end
    return "".join([*pieces, text[at:]])


def _blank(found: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", found[0])
