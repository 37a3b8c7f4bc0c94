"""`warploom problems`: the distinct problems in workload files."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warploom.cli.terminal import counted

if TYPE_CHECKING:
    from warploom.workloads import Entry, Workload


def problems(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Workload files; the format is found from content."),
    ],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one object a line, with row-major sizes.")
    ] = False,
) -> None:
    """List the distinct problems in workload files."""
    from warploom import workloads

    workload = workloads.read(files)
    for warning in workload.warnings():
        print(f"warning: {warning}", file=sys.stderr)
    for line in map(_as_json, workload.entries) if as_json else _table(workload.entries):
        print(line)
    print(_summary(workload), file=sys.stderr)


def _as_json(entry: "Entry") -> str:
    from warploom.library import to_record

    labels = {"count": entry.count, "name": entry.name, "group": entry.group}
    return json.dumps(to_record(entry.problem) | labels | {"spelled": entry.spelled})


def _table(entries: "tuple[Entry, ...]") -> list[str]:
    from warploom.library import spell

    columns = {
        "count": [str(entry.count) for entry in entries],
        "problem (row-major)": [spell(entry.problem) for entry in entries],
        "in the file": [entry.spelled if entry.column_major else "" for entry in entries],
        "group": [_printable(entry.group) for entry in entries],
        "name": [_printable(entry.name) for entry in entries],
    }
    padded = []
    for title, cells in columns.items():
        if any(cells):
            width = max(map(len, (title, *cells)))
            pad = str.rjust if title == "count" else str.ljust
            padded.append([pad(cell, width) for cell in (title, *cells)])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _printable(text: str) -> str:
    """The text with escapes for whatever a terminal would act on or cannot show."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def _summary(workload: "Workload") -> str:
    calls = counted(sum(entry.count for entry in workload.entries), "call")
    skipped = f"; {len(workload.skipped):,} skipped" if workload.skipped else ""
    return f"{counted(len(workload.entries), 'problem')} in {calls}{skipped}"
