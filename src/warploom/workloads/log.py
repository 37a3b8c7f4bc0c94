"""Files that hold one call a line, in any mix of formats, among any other lines.

A long log repeats a few calls. Each format's `find` cuts a line down to the part that states the
problem, and only a part not seen before is parsed.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from warploom.errors import Error
from warploom.workloads import (
    bench_command,
    bench_profile,
    bench_table,
    lt_trace,
    miopen,
    tunableop,
)
from warploom.workloads.fields import LocatedError
from warploom.workloads.text import MAX_LINE_CHARACTERS, Lines
from warploom.workloads.workload import Finding, Tally, Workload

MAX_CALL_CHARACTERS = 1 << 16
# Calls of one problem can still differ, in their strides for one. This many are remembered.
_REMEMBERED = 1024
_REMEMBERED_PER_PROBLEM = 4


@dataclass(frozen=True, slots=True)
class _Format:
    marker: str  # lower-case text that each of its lines holds
    find: Callable[[str], Hashable | None]
    parse: Callable[[Any], list[Finding]]
    view: str = ""  # see `Tally`; the fuller a form, the earlier its name sorts


@dataclass(slots=True)
class _Call:
    findings: list[Finding]
    view: str
    repeats: int = 0


def _formats() -> list[_Format]:
    return [
        _Format("hipblaslt-bench", bench_command.find, bench_command.parse, "1 command"),
        _Format("[cublaslt", lt_trace.find, lt_trace.parse),
        _Format("[rocblaslt_matmul]", lt_trace.find, lt_trace.parse, "4 trace"),
        _Format("miopendriver", miopen.find, miopen.parse),
        # Before the profile, since a TunableOp line may end in something like its items.
        _Format("tunableop_", tunableop.find, tunableop.parse),
        _Format("{", bench_profile.find, bench_profile.parse, "2 profile"),
        _Format("", bench_table.Table().find, bench_table.parse, "3 table"),
    ]


def recognises(line: str) -> bool:
    """Whether the line can only belong to one of these formats."""
    *stateless, _ = _formats()
    lowered = line.lower()
    is_call = any(kind.marker in lowered and kind.find(line) for kind in stateless)
    return is_call or bench_table.header(line) is not None


def read(path: str, lines: Lines) -> Workload:
    formats, tally = _formats(), Tally()
    seen: dict[tuple[str, Hashable], _Call] = {}

    def count_repeats() -> None:
        for call in seen.values():
            if call.repeats:
                tally.add(call.findings, times=call.repeats, view=call.view)
        seen.clear()

    number = 0
    try:
        for number, line in _commands(lines):
            lowered = line.lower()
            for kind in formats:
                if kind.marker in lowered and (text := kind.find(line)):
                    break
            else:
                continue
            if call := seen.get((kind.marker, text)):
                call.repeats += 1
                continue
            if isinstance(text, str) and len(text) > MAX_CALL_CHARACTERS:
                raise Error(
                    f"the call is longer than the limit of {MAX_CALL_CHARACTERS} characters."
                )
            if len(seen) > _REMEMBERED + _REMEMBERED_PER_PROBLEM * len(tally):
                count_repeats()
            call = seen[kind.marker, text] = _Call(kind.parse(text), kind.view)
            tally.add(call.findings, f"{path}:{number}", view=kind.view)
    except LocatedError:
        raise
    except Error as error:
        raise LocatedError(f"{path}:{number}: {error}") from None
    count_repeats()
    return tally.workload()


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
