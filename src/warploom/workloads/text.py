"""A file's lines, whatever its encoding and line ends. Pipes work too: nothing is read twice."""

import csv
import io
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import charset_normalizer

from warploom.workloads.fields import LocatedError, quote

MAX_FILE_BYTES = 64 << 30
MAX_LINE_CHARACTERS = 16 << 20
SAMPLE_BYTES = 1 << 20  # the encoding is found from this much of a file

Lines = Iterator[tuple[int, str]]  # each with its number, and with "\n" if it had an end

# The first cell of a row that a spreadsheet's user adds below a table.
TOTALS = re.compile(r"(?:grand |sub)?totals?:?", re.IGNORECASE)

_ENCODINGS = ["utf_8", "cp1252", "latin_1"]
_ENCODINGS += [f"utf_{bits}{order}" for bits in (16, 32) for order in ("", "_le", "_be")]
# A terminal's colours, and the zeros that pad a fixed-width export or a rotated log.
_NOISE = re.compile(r"\x1b\[[0-9;]{0,40}[mK]|\x00+")
_NOT_ASCII = re.compile(r"[^\x01-\x7f]")
_NOT_TEXT = {
    b"\x1f\x8b": "is compressed with gzip. Unpack it, or pass <(zcat FILE).",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it, or pass <(zstdcat FILE).",
    b"\xfd7zXZ": "is compressed with xz. Unpack it, or pass <(xzcat FILE).",
    b"PK\x03\x04": "is a spreadsheet or a zip archive. Save the table as CSV.",
    b"\xd0\xcf\x11\xe0": "is an Office document. Save the table as CSV.",
}


@contextmanager
def open_lines(path: str) -> Iterator[Lines]:
    try:
        with io.BufferedReader(io.FileIO(path), SAMPLE_BYTES) as binary:
            if os.fstat(binary.fileno()).st_size > MAX_FILE_BYTES:
                raise LocatedError(
                    f"{path}: the file is larger than the limit of {MAX_FILE_BYTES >> 30} GiB."
                )
            start = binary.peek(SAMPLE_BYTES)
            for magic, advice in _NOT_TEXT.items():
                if start.startswith(magic):
                    raise LocatedError(f"{path}: the file {advice}")
            with io.TextIOWrapper(binary, _encoding(start), "replace") as text:
                yield _numbered(path, text)
    except IsADirectoryError:
        raise LocatedError(f"{path}: this is a folder. Name the workload files in it.") from None
    except OSError as error:
        raise LocatedError(f"{path}: {error.strerror or error}.") from None


def cut_note(line: str, cause: str = "") -> str:
    """What to tell the user about a last line that is not taken."""
    return (
        f"the last line, {quote(line.strip())}, has no line end and seems cut short, so it is "
        f"left out{f': {cause}' if cause else '.'} If it is whole, end it with a line break."
    )


def split_line(line: str, delimiter: str) -> list[str]:
    """The cells of one line of CSV, or none if it cannot be one."""
    try:
        return [
            cell.strip()
            for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
    except csv.Error:
        return []


def _encoding(start: bytes) -> str:
    if len(start) == SAMPLE_BYTES:
        start = start.rstrip(bytes(range(128, 256)))  # half a character would rule UTF-8 out
    matches = charset_normalizer.from_bytes(
        start.replace(bytes(8), b""), threshold=math.inf, cp_isolation=_ENCODINGS
    )
    # The library ranks its readings as prose. These files are ASCII, but for labels and comments.
    return min(matches, key=lambda match: len(_NOT_ASCII.findall(str(match)))).encoding


def _numbered(path: str, text: io.TextIOWrapper) -> Lines:
    number = 0
    while line := text.readline(MAX_LINE_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_LINE_CHARACTERS:
            raise LocatedError(
                f"{path}:{number}: the line is longer than the limit of "
                f"{MAX_LINE_CHARACTERS:,} characters. Is this a text file?"
            )
        if "\x1b" in line or "\x00" in line:
            line = _NOISE.sub("", line)
        if line.startswith("```"):  # the fence of an example copied from Markdown
            line = "\n"
        # Joined files have a byte-order mark at each seam, and DOS ends a file with Ctrl-Z.
        yield number, line.strip("\ufeff\x1a")
