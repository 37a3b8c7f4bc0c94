"""YAML as a tree of text that knows its lines.

The tree is built from the parser's events, so no tag constructs an object, the limits hold while
the file is still being read, and YAML's own guesses (`N` is false, `010` is 8) never apply.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import yaml

from warploom.workloads.fields import LocatedError, located, quote
from warploom.workloads.text import Lines

T = TypeVar("T")

MAX_CHARACTERS = 128 << 20
MAX_DEPTH = 32
MAX_VALUES = 10_000_000  # with each alias counted as all that it stands for

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(slots=True)
class Node:
    """A scalar, a list, a mapping or nothing. Only nothing is false."""

    value: "str | list[Node] | dict[str, Node] | None"
    path: str
    line: int

    def __bool__(self) -> bool:
        return self.value is not None

    @property
    def source(self) -> str:
        return f"{self.path}:{self.line}"

    def text(self, name: str) -> str:
        if isinstance(self.value, list | dict):
            raise self._mismatch(name, "a single value")
        return self.value or ""

    def parsed(self, name: str, parse: Callable[..., T], *arguments: Any) -> T:
        """The scalar, read by one of the functions in `fields`."""
        with located(self.source):
            return parse(name, self.text(name), *arguments)

    def items(self, name: str) -> list["Node"]:
        if isinstance(self.value, str | dict):
            raise self._mismatch(name, "a list")
        return self.value or []

    def mapping(self, name: str) -> dict[str, "Node"]:
        if isinstance(self.value, str | list):
            raise self._mismatch(name, "a mapping of keys to values")
        return self.value or {}

    def section(self, name: str) -> "Section":
        return Section(self, name)

    def _mismatch(self, name: str, wanted: str) -> LocatedError:
        kinds: dict[type, str] = {list: "a list", dict: "a mapping"}
        found = quote(self.value) if isinstance(self.value, str) else kinds[type(self.value)]
        return LocatedError(f"{self.source}: {name} is {found}, and should be {wanted}.")


class Section:
    """A mapping whose keys match in any letter case. A missing key gives an empty node."""

    def __init__(self, node: Node, name: str) -> None:
        self.node = node
        self.keys = {key.lower(): key for key in node.mapping(name)}
        self._nodes = {key.lower(): value for key, value in node.mapping(name).items()}

    def __contains__(self, key: str) -> bool:
        return key.lower() in self._nodes

    def __getitem__(self, key: str) -> Node:
        return self._nodes.get(key.lower(), Node(None, self.node.path, self.node.line))

    def get(self, key: str, default: T, parse: Callable[..., T], *arguments: Any) -> T:
        node = self[key]
        return node.parsed(key, parse, *arguments) if node else default


def load(path: str, lines: Lines) -> Node:
    """The file's one document."""
    parts, length, hint = [], 0, ""
    for number, line in lines:
        length += len(line)
        if length > MAX_CHARACTERS:
            raise LocatedError(
                f"{path}: the file is larger than the limit for YAML, {MAX_CHARACTERS >> 20} MiB."
            )
        if not hint and line.lstrip(" ").startswith("\t") and line.strip():
            hint = f" Line {number} is indented with a tab; use spaces."
        # Editors and web pages bring in tabs and no-break spaces, which YAML forbids as indents.
        parts.append(line.expandtabs().replace("\xa0", " "))
    text = "".join(parts)
    try:
        return _Builder(path, yaml.parse(text, _Loader)).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        number = min(mark.line + 1 if mark else 1, len(parts))
        opened = error.context_mark
        context = f" ({error.context} from line {opened.line + 1})" if opened else ""
        shown = quote(parts[number - 1].strip())
        raise LocatedError(
            f"{path}:{number}: {shown} is not valid YAML: {error.problem}{context}.{hint}"
        ) from None
    except yaml.reader.ReaderError as error:
        character = chr(error.character) if isinstance(error.character, int) else error.character
        number = text.count("\n", 0, max(0, text.find(character))) + 1
        raise LocatedError(
            f"{path}:{number}: YAML does not allow the character {quote(character)}."
        ) from None


class _Builder:
    def __init__(self, path: str, events: Iterator[Any]) -> None:
        self._path = path
        self._events = events
        self._anchors: dict[str, tuple[Node, int]] = {}  # with how many values each stands for
        self._values = 0

    def document(self) -> Node:
        root = Node(None, self._path, 1)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (node := self._node(event, 0)):
                if root:
                    raise self._refusal(
                        event, "a second YAML document starts here. Use a file each."
                    )
                root = node
        return root

    def _node(self, event: Any, depth: int) -> Node:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                alias = quote(f"*{event.anchor}")
                raise self._refusal(event, f"the alias {alias} names no finished anchor above it.")
            node, values = self._anchors[event.anchor]
            self._count(event, values)
            return node
        if depth > MAX_DEPTH:
            raise self._refusal(event, f"the nesting is deeper than the limit of {MAX_DEPTH}.")
        before = self._values
        self._count(event, 1)
        node = Node(None, self._path, event.start_mark.line + 1)
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in _NULLS
            node.value = None if is_null else sys.intern(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node.value = list(self._children(depth))
        else:
            node.value = self._mapping(depth)
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - before
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        seen: dict[str, int] = {}
        children = self._children(depth)
        for key, value in zip(children, children, strict=True):
            name = key.text("a key")
            if name == "<<":
                for base in value.value if isinstance(value.value, list) else [value]:
                    for other, node in base.mapping("what << merges").items():
                        inherited.setdefault(other, node)
                continue
            # YAML loaders keep the last of two equal keys, and lose the first in silence.
            if name and name.lower() in seen:
                raise LocatedError(
                    f"{key.source}: the key {quote(name)} is already on line "
                    f"{seen[name.lower()]}. Keep one of the two."
                )
            seen[name.lower()] = key.line
            own[name] = value
        return inherited | own

    def _count(self, event: Any, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise self._refusal(
                event,
                f"with its aliases expanded, the file is past the limit of {MAX_VALUES:,} values.",
            )

    def _refusal(self, event: Any, cause: str) -> LocatedError:
        return LocatedError(f"{self._path}:{event.start_mark.line + 1}: {cause}")
