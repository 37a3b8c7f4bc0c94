"""A file's lines, whatever its encoding and line ends. Pipes work too: nothing is read twice."""

import codecs
import csv
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from warploom.workloads.fields import LocatedError

MAX_FILE_BYTES = 64 << 30
MAX_LINE_CHARACTERS = 16 << 20

Lines = Iterator[tuple[int, str]]  # each with its number, and with "\n" if it had an end

# The first cell of a row that a spreadsheet's user adds below a table.
TOTALS = re.compile(r"(?:grand |sub)?totals?:?", re.IGNORECASE)

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# A terminal's colours, and the zeros that pad a fixed-width export or a rotated log.
_NOISE = re.compile(r"\x1b\[[0-9;]{0,40}[mK]|\x00+")
_NOT_TEXT = {
    b"\x1f\x8b": "is compressed with gzip. Unpack it, or pass <(zcat FILE).",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it, or pass <(zstdcat FILE).",
    b"\xfd7zXZ": "is compressed with xz. Unpack it, or pass <(xzcat FILE).",
    b"PK\x03\x04": "is a spreadsheet or a zip archive. Save the table as CSV.",
    b"\xd0\xcf\x11\xe0": "is an Office document. Save the table as CSV.",
}


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# Bytes that are not UTF-8 can only be in names and comments, most likely written by Excel.
codecs.register_error("warploom.windows-1252", _as_windows_1252)


@contextmanager
def open_lines(path: str) -> Iterator[Lines]:
    try:
        with open(path, "rb") as binary:
            if os.fstat(binary.fileno()).st_size > MAX_FILE_BYTES:
                raise LocatedError(
                    f"{path}: the file is larger than the limit of {MAX_FILE_BYTES >> 30} GiB."
                )
            start = binary.peek(4096)
            for magic, advice in _NOT_TEXT.items():
                if start.startswith(magic):
                    raise LocatedError(f"{path}: the file {advice}")
            encoding = _encoding(start)
            errors = "warploom.windows-1252" if encoding == "utf-8" else "replace"
            with io.TextIOWrapper(binary, encoding, errors) as text:
                yield _numbered(path, text)
    except IsADirectoryError:
        raise LocatedError(f"{path}: this is a folder. Name the workload files in it.") from None
    except OSError as error:
        raise LocatedError(f"{path}: {error.strerror or error}.") from None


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
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    # With no mark, ASCII in UTF-16 still has a zero in every other byte.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) // 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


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
