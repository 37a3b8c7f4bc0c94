"""hipBLASLt's profile, `HIPBLASLT_LOG_MASK=64` or 128: a YAML list of calls with their counts.

A line is split by hand, since real profiles hold empty pairs that no YAML parser accepts.
"""

import re

from warploom.errors import Error
from warploom.workloads import bench_options
from warploom.workloads.fields import located
from warploom.workloads.workload import Finding, Tally, Workload
from warploom.workloads.yaml_tree import Node

_ITEM = re.compile(r"-\s{0,8}\{")
_SIZE = re.compile(r"[{,]\s{0,8}[\"']?([MNK])[\"']?\s{0,8}:", re.IGNORECASE)
_FUNCTION = re.compile(r"function[\"']?:\s*[\"']?matmul", re.IGNORECASE)


def find(line: str) -> str | None:
    """What follows the opening brace, if the line holds a call."""
    match = _ITEM.search(line)
    if match and (_FUNCTION.search(line) or len({*_SIZE.findall(line)}) == 3):
        return line[match.end() :]
    return None


def parse(text: str) -> list[Finding]:
    pairs, closed, _ = text.partition("}")
    if not closed:
        raise Error("the call has no closing brace. Was the log cut short? Delete the line.")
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
    if missing := [name.upper() for name in "mnk" if name not in options]:
        raise Error(f"the call has no {missing[0]}.")
    return bench_options.describe(options)
