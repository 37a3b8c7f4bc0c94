"""Finding a file's format from its content, and reading it."""

import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import replace

from warploom.workloads import bench_profile, log, logic, plain_csv, template, tuned, yaml_tree
from warploom.workloads.fields import LocatedError, quote, suggestion
from warploom.workloads.text import Lines, open_lines
from warploom.workloads.workload import Workload, merge

# A table's header, or the first key of a YAML file, must come this early. A log may start anywhere.
_HEAD_LINES = 1000
_HEAD_CHARACTERS = 1 << 20

_LOGIC_KEYS = ("MinimumRequiredVersion", "ScheduleName", "ArchitectureName", "ExactLogic")
_TEMPLATE_KEYS = (*template.STAGES, *template.BENCH_KEYS)
# A template's keys hold no plain values, which tells them from a log's "Bench: started".
_YAML_KEY = re.compile(
    rf"""[\s\-\[{{"']*(?:
        (?:{"|".join(_LOGIC_KEYS)}) ["']? \s* :
      | (?:{"|".join(_TEMPLATE_KEYS)}) ["']? \s* : \s* (?: $ | [\[{{\#&*~] | null )
    )""",
    re.IGNORECASE | re.VERBOSE,
)
# A profile's call that does not end on the line where it starts.
_SPREAD_CALL = re.compile(
    r"-\s+\{[^}]*,\s*$|[\s-]*[\"']?function[\"']?:\s+[\"']?matmul[\"']?,?\s*$"
    r"|[\s-]*[\"']?rocblas_function[\"']?:\s+[\"']?\w+[\"']?,?\s*$"
)
_TEST_SUITE = re.compile(r"include:\s+\S+\.yaml|Tests:\s*$")

_FORMATS = (
    "a CSV with a header such as m,n,k; hipBLASLt's template.yaml, logic, log or tuning file; "
    "a rocBLAS log; a TunableOp file; a cuBLASLt log; or MIOpenDriver commands"
)


def read(paths: Iterable[str | os.PathLike[str]] | str | os.PathLike[str]) -> Workload:
    """The distinct problems of all the files. A file that is wrong or ambiguous raises `Error`."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    workloads: list[Workload] = []
    settings = None
    for path in map(os.fsdecode, paths):
        with open_lines(path) as lines:
            workload = _read(path, lines)
        settings = settings or workload.settings
        if workload.settings not in (None, settings):
            note = f"{path}: its stages and TestConfig are ignored; the first template's apply."
            workload = replace(workload, notes=(*workload.notes, note))
        workloads.append(workload)
    return workloads[0] if len(workloads) == 1 else merge(workloads)


def _read(path: str, lines: Lines) -> Workload:
    head = _head(lines)
    if tuned.MARK.search("".join(line for _, line in head)):
        return tuned.read(path, itertools.chain(head, lines))
    doubtful = None  # a header that is incomplete, or behind a #
    for number, line in head:
        is_comment = line.lstrip().startswith("#")
        if _TEST_SUITE.match(line):
            raise LocatedError(
                f"{path}:{number}: this is hipBLASLt's test-suite YAML, which needs the files "
                "that it includes. Run it with HIPBLASLT_LOG_MASK=64 and pass that log."
            )
        if _YAML_KEY.match(line) or _SPREAD_CALL.match(line):
            return _read_yaml(yaml_tree.load(path, itertools.chain(head, lines)))
        if not is_comment and log.recognises(line):
            doubtful = None
            break
        if header := plain_csv.header(line):
            if not is_comment and header.known:
                return plain_csv.read(path, itertools.chain(head[number:], lines), header, number)
            doubtful = doubtful or (header, number)

    if doubtful and doubtful[0].known:
        return plain_csv.read(path, itertools.chain(head[doubtful[1] :], lines), *doubtful)
    workload = log.read(path, itertools.chain(head, lines))
    if workload.entries or workload.skipped:
        return workload
    if doubtful:
        return plain_csv.read(path, iter(()), *doubtful)  # which names the missing column
    first = next(((number, line.strip()) for number, line in head if line.strip()), None)
    if first is None:
        raise LocatedError(f"{path}: the file is empty.")
    reasons = "".join(f" {note}" for note in workload.notes[:1])
    raise LocatedError(
        f"{path}:{first[0]}: found no problems in this file, which starts {quote(first[1])}. "
        f"It should be {_FORMATS}.{reasons}"
    )


def _head(lines: Lines) -> list[tuple[int, str]]:
    head, length = [], 0
    for numbered in lines:
        head.append(numbered)
        length += len(numbered[1])
        if len(head) == _HEAD_LINES or length > _HEAD_CHARACTERS:
            break
    return head


def _read_yaml(root: yaml_tree.Node) -> Workload:
    if isinstance(root.value, list):
        first = root.value[0] if root.value else root
        is_call = isinstance(first.value, dict) and any(
            key in first.section("a call") for key in ("M", "rocblas_function")
        )
        return bench_profile.read(root) if is_call else logic.read(root)
    top = root.section("the file")
    if any(key in top for key in (*_LOGIC_KEYS, "Solutions")):
        return logic.read(root)
    if any(key in top for key in _TEMPLATE_KEYS):
        return template.read(root)
    keys = quote(", ".join(top.keys.values()))
    raise LocatedError(
        f"{root.source}: the top-level keys are {keys}. A template has Bench, CreateLogic or "
        f"UpdateGrid there.{suggestion(next(iter(top.keys), ''), template.STAGES)}"
    )
