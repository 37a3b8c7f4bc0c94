"""A YAML list of calls with their counts: `HIPBLASLT_LOG_MASK=64` or 128, or `ROCBLAS_LAYER=4`.

A line is split by hand, since real profiles hold empty pairs that no YAML parser accepts.
"""

import re

from warploom.errors import Error
from warploom.workloads import bench_command, bench_options, fields, rocblas
from warploom.workloads.fields import located
from warploom.workloads.workload import Finding, Tally, Workload
from warploom.workloads.yaml_tree import Node

_ITEM = re.compile(r"-\s{0,8}\{")
_SIZE = re.compile(r"[{,]\s{0,8}[\"']?([MNK])[\"']?\s{0,8}:", re.IGNORECASE)
_FUNCTION = re.compile(r"function[\"']?:\s*[\"']?(?:matmul|rocblas_)", re.IGNORECASE)
_KEYS = bench_command.KNOWN | {"call_count", "solution_name", "kernel_name"}


def find(line: str) -> str | None:
    """What follows the opening brace, if the line holds a call."""
    match = _ITEM.search(line)
    if match and (_FUNCTION.search(line) or len({*_SIZE.findall(line)}) == 3):
        return line[match.end() :]
    return None


def parse(text: str) -> list[Finding]:
    pairs, closed, _ = text.partition("}")
    if not closed:
        raise Error("the call has no closing brace.")
    options = {}
    for pair in pairs.split(","):
        name, _, value = (part.strip().strip("\"'") for part in pair.partition(":"))
        if name and value:
            options[bench_options.option_name(name)] = value
    return _describe(options)


def read(root: Node) -> Workload:
    """A profile that some YAML tool has written again, with a call spread over several lines."""
    tally = Tally()
    for call in root.items("the profile"):
        pairs = call.mapping("a call").items()
        options = {bench_options.option_name(key): node.text(key) for key, node in pairs if node}
        with located(call.source):
            tally.add(_describe(options), call.source)
    return tally.workload()


def _describe(options: dict[str, str]) -> list[Finding]:
    if "rocblas_function" in options:
        return rocblas.describe_profiled(options)
    if missing := [name.upper() for name in "mnk" if name not in options]:
        raise Error(f"the call has no {missing[0]}.")
    notes = bench_options.untyped_note(options, "the call")
    for key in options:
        if key not in _KEYS:
            hint = fields.suggestion(key, _KEYS)
            notes.append(f"the unknown key {fields.quote(key)} is ignored.{hint}")
    return [*bench_options.describe(options), *notes]
