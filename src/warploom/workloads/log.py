"""Files that hold one call a line, in any mix of formats, among any other lines.

A long log repeats a few calls. Each format's `find` cuts a line down to the part that states the
problem, and only a part not seen before is parsed.
"""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from warploom.errors import Error
from warploom.workloads import (
    bench_command,
    bench_profile,
    bench_table,
    lt_trace,
    miopen,
    rocblas,
    tunableop,
)
from warploom.workloads.fields import LocatedError
from warploom.workloads.text import MAX_LINE_CHARACTERS, Lines, cut_note
from warploom.workloads.workload import Finding, Tally, TooMany, Workload

MAX_CALL_CHARACTERS = 1 << 16
# Calls of one problem can still differ, in their strides for one. This many are remembered.
_REMEMBERED = 1024
_REMEMBERED_PER_PROBLEM = 4

# `sort | uniq -c` puts a count before each line, right-aligned in seven columns.
_UNIQ_COUNT = re.compile(r"(?=[ \d]{6}\d )( +\d+) (?=\S)")
_LEADING_NUMBER = re.compile(r"\s{0,9}\d{1,9}[ \t]{1,2}\S{0,200}(?:-bench|MIOpenDriver)\s")
_NUMBER_IGNORED = "a number before a command is not read as its count, unless `uniq -c` wrote it."
_PROGRAMS = ("hipblaslt-bench", "rocblas-bench", "miopendriver")
# Calls in forms that we do not read, and what to pass instead.
_UNREAD = {
    "rocblas_": (r"\brocblas_\w{0,9}gemm\w{0,30},[NTC],", "rocBLAS's trace", "ROCBLAS_LAYER=2"),
    "hipblas-bench": (r"hipblas-bench\s+-", "a hipblas-bench command", "ROCBLAS_LAYER=2"),
    "cublasstatus_t": (r"cublas\w{0,9}gemm", "cuBLAS's own log", "CUBLASLT_LOG_LEVEL=2"),
}


@dataclass(frozen=True, slots=True)
class _Format:
    marker: str  # lower-case text that each of its lines holds
    find: Callable[[str], Hashable | None]
    parse: Callable[[Any], list[Finding]]
    view: str = ""  # see `Tally`; the fuller a form, the earlier its name sorts
    # For a line that parses but has no line end, given the format's whole line before it.
    is_cut: Callable[[str, str], bool] = lambda line, earlier: False


@dataclass(slots=True)
class _Call:
    findings: list[Finding]
    view: str
    repeats: int = 0


def _formats() -> list[_Format]:
    return [
        _Format(
            "hipblaslt-bench",
            bench_command.find,
            bench_command.parse,
            "1 command",
            bench_command.is_cut,
        ),
        _Format("rocblas-bench", rocblas.find, rocblas.parse, "1 command", rocblas.is_cut),
        _Format("[cublaslt", lt_trace.find, lt_trace.parse, is_cut=lt_trace.is_cut),
        _Format("[rocblaslt_matmul]", lt_trace.find, lt_trace.parse, "4 trace", lt_trace.is_cut),
        _Format("miopendriver", miopen.find, miopen.parse, is_cut=miopen.is_cut),
        # Before the profile, since a TunableOp line may end in something like its items.
        _Format("tunableop_", tunableop.find, tunableop.parse, is_cut=tunableop.is_cut),
        _Format("{", bench_profile.find, bench_profile.parse, "2 profile"),
        *(_unread(marker, *details) for marker, details in _UNREAD.items()),
        _Format("", bench_table.RowFinder().find, bench_table.parse, "3 table"),
    ]


def _unread(marker: str, pattern: str, name: str, setting: str) -> _Format:
    note = f"{name} is not read. Run the program with {setting}, and pass that log."
    call = re.compile(pattern, re.IGNORECASE)
    return _Format(marker, lambda line: call.search(line) and note, lambda text: [text])


def recognises(line: str) -> bool:
    """Whether the line can only belong to one of these formats."""
    *stateless, _ = _formats()
    lowered = line.lower()
    is_call = any(kind.marker in lowered and kind.find(line) for kind in stateless)
    return is_call or bench_table.header(line) is not None


def read(path: str, lines: Lines) -> Workload:
    log = _Log(path)
    for number, line in _commands(lines):
        try:
            log.add(number, line)
        except LocatedError:
            raise
        except Error as error:
            if line.endswith("\n") or not log.has_calls or isinstance(error, TooMany):
                raise LocatedError(f"{path}:{number}: {error}") from None
            log.note(number, cut_note(line, str(error)))
    return log.workload()


class _Log:
    """The calls in the lines so far."""

    def __init__(self, path: str) -> None:
        self._path, self._formats, self._tally = path, _formats(), Tally()
        self._seen: dict[tuple[str, Hashable], _Call] = {}
        self._latest: dict[str, str] = {}  # each format's latest line, by its marker

    @property
    def has_calls(self) -> bool:
        return bool(self._latest)

    def note(self, number: int, text: str) -> None:
        self._tally.add([text], f"{self._path}:{number}")

    def add(self, number: int, line: str) -> None:
        lowered, is_ended = line.lower(), line.endswith("\n")
        if not is_ended and self._begins_a_call(line):
            self.note(number, cut_note(line))
            return
        for kind in self._formats:
            if kind.marker in lowered and (text := kind.find(line)):
                break
        else:
            if not is_ended and any(marker in lowered for marker in self._latest if marker[1:]):
                self.note(number, cut_note(line))
            return
        if not is_ended and kind.is_cut(line, self._latest.get(kind.marker, "")):
            self.note(number, cut_note(line))
            return
        if kind.marker in _PROGRAMS and sum(name in lowered for name in _PROGRAMS) > 1:
            self._note_other_programs(number, line, kind)
        times = self._times(number, line, kind)
        if call := self._seen.get((kind.marker, text)):
            call.repeats += times
        else:
            self._parse(number, kind, text, times)
        self._latest[kind.marker] = line

    def workload(self) -> Workload:
        self._count_repeats()
        workload = self._tally.workload()
        notes = [
            f"{entry.source}: {entry.spelled} is searched for and never called; it counts once."
            for entry in workload.entries
            if not entry.count
        ]
        entries = tuple(replace(entry, count=entry.count or 1) for entry in workload.entries)
        return replace(workload, entries=entries, notes=(*workload.notes, *notes))

    def _begins_a_call(self, line: str) -> bool:
        """Whether the line is only the start of a call's line above it."""
        start = line.strip()
        wholes = (earlier.strip() for earlier in self._latest.values())
        return bool(start) and any(whole != start and whole.startswith(start) for whole in wholes)

    def _note_other_programs(self, number: int, line: str, read: _Format) -> None:
        for kind in self._formats:
            if kind is not read and kind.marker in _PROGRAMS and kind.find(line):
                self.note(number, f"the {kind.marker} command is not read. Give it its own line.")

    def _times(self, number: int, line: str, kind: _Format) -> int:
        """How many calls the line stands for."""
        if kind.marker == "miopendriver" and miopen.is_search(line):
            return 0
        if kind.marker and (counted := _UNIQ_COUNT.match(line)):
            return int(counted[1])
        if _LEADING_NUMBER.match(line):
            self.note(number, _NUMBER_IGNORED)
        return 1

    def _parse(self, number: int, kind: _Format, text: Hashable, times: int) -> None:
        if isinstance(text, str) and len(text) > MAX_CALL_CHARACTERS:
            raise Error(f"the call is longer than the limit of {MAX_CALL_CHARACTERS} characters.")
        if len(self._seen) > _REMEMBERED + _REMEMBERED_PER_PROBLEM * len(self._tally):
            self._count_repeats()
        call = self._seen[kind.marker, text] = _Call(kind.parse(text), kind.view)
        self._tally.add(call.findings, f"{self._path}:{number}", times, kind.view)

    def _count_repeats(self) -> None:
        for call in self._seen.values():
            if call.repeats:
                self._tally.add(call.findings, times=call.repeats, view=call.view)
        self._seen.clear()


def _commands(lines: Lines) -> Lines:
    """The lines as a shell would see them: with no comments, and joined where one ends in `\\`."""
    for number, line in lines:
        if line.lstrip(" \t").startswith("#"):
            continue
        if line.rstrip().endswith("\\"):
            parts, length = [], 0
            while line.rstrip().endswith("\\") and length < MAX_LINE_CHARACTERS:
                parts.append(line.rstrip()[:-1])
                length += len(line)
                line = next(lines, (0, ""))[1]
            line = " ".join([*parts, line])
        yield number, line
