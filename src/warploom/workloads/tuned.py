"""The files of a tuning folder, so that its problems can be tuned again on another card."""

import re
from pathlib import Path
from typing import Any

from warploom.errors import Error
from warploom.library import from_record
from warploom.workloads import fields
from warploom.workloads.fields import LocatedError, located
from warploom.workloads.text import Lines
from warploom.workloads.workload import Entry, Tally, Workload

# As we write it, or as a JSON or YAML tool saves it again, with the keys in any order.
MARK = re.compile(
    r"""\A\s*\{\s*"(?:format|trials|entries)"\s*:
      | ^[ {]{0,9}"?card"?:\s{1,9}\{?\s{0,9}"?(?:name|capability|sms)"?:""",
    re.MULTILINE | re.VERBOSE,
)


def read(path: str, lines: Lines) -> Workload:
    """A table's problems, once each, or a result's problem with its count and its name."""
    from warploom.dispatch import tables  # which loads the runtime

    parts, length = [], 0
    for _, line in lines:
        parts.append(line)
        if (length := length + len(line)) > tables.MAX_FILE_BYTES:
            limit = tables.MAX_FILE_BYTES >> 20
            raise LocatedError(f"{path}: a tuning folder's file is at most {limit} MiB.")
    tally = Tally()
    try:
        document = tables.parse_document(Path(path), "".join(parts).encode())
        tables.check_format(Path(path), document)
        with located(path):
            tally.add(map(_entry, document.get("entries", [document])), path)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise tables.damaged(Path(path), error) from None
    return tally.workload()


def _entry(row: dict[str, Any]) -> Entry:
    problem, name = from_record(row["problem"]), row.get("name", "")
    count = fields.integer("count", str(row.get("count", 1)), 1, fields.MAX_INTEGER)
    if not isinstance(name, str):
        raise Error("its name is not text.")
    return Entry(problem, count, problem.spell_sizes(), name)
