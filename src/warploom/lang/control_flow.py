"""Finds Python that would silently mean something else when it is traced.

The body of a traced loop or branch runs exactly once. So a Python variable cannot carry a number, a
view or a tile to the next iteration or out of a branch, and a jump out of a branch is taken
whatever the condition.
"""

import ast
import functools
import inspect
import linecache
import numbers
import re
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from warploom.errors import Error
from warploom.ir import Source, located
from warploom.lang.builder import bytecode
from warploom.lang.values import Array, Broadcast, Value

_ACCESS = re.compile(r"(LOAD|STORE)_(?:FAST(?!_AND_CLEAR)|DEREF)")
_JUMP = re.compile(r"\b(return|break|continue)\b")


def watch_loop(frame: FrameType | None) -> Callable[[], None]:
    """Call before the body of the `for` that `frame` is at, and call the result after it."""
    watched = []
    while frame is not None:
        names = _carried(frame.f_code, frame.f_lasti)
        watched.append((frame, names, dict(frame.f_locals), _listed_tiles(frame)))
        # A generator that yields from a traced loop lends that loop to its caller's `for`.
        frame = frame.f_back if frame.f_code.co_flags & inspect.CO_GENERATOR else None

    def check() -> None:
        for frame, names, before, tiles in watched:
            now = _listed_tiles(frame) if tiles else {}
            replaced = (name for name, old in tiles.items() if _differ(old, now.get(name)))
            for name in (*_changed(frame, names, before), *replaced):
                raise Error(
                    f"`{name}` is carried from one iteration to the next. A traced loop's body "
                    "runs once in Python: keep the value in a buffer from wl.alloc (a tile is "
                    f"updated by `{name}[...] = ...`), slice a view by the loop's index, or give "
                    "the new value another name."
                )

    return check


def watch_branch(frame: FrameType) -> Callable[[], None]:
    """Call on entering the `with` that `frame` is at, and call the result on leaving it."""
    code, start, before = frame.f_code, frame.f_lasti, dict(frame.f_locals)
    if line := _jump_out(code, frame.f_lineno):
        message = (
            "a traced branch cannot be left by `break`, `continue` or `return`: Python would jump "
            "whatever the condition. Put the rest under `with wl.otherwise():`."
        )
        raise Error(located(message, Source(code.co_filename, line)))

    def check() -> None:
        for name in _changed(frame, _escaping(code, start, frame.f_lasti), before):
            raise Error(
                f"`{name}` is changed in a traced branch and used after it. Python runs the branch "
                "whatever the condition: choose with wl.select, or keep the value in a buffer from "
                "wl.alloc."
            )

    return check


def _changed(frame: FrameType, names: tuple[str, ...], before: dict[str, Any]) -> Iterator[str]:
    for name in names:
        if _differ(before.get(name), frame.f_locals.get(name)):
            yield name


def _differ(old: Any, new: Any) -> bool:
    """Whether both are numbers, views or tiles, or sequences of them, and not the same."""
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        return any(map(_differ, old, new))
    if not all(isinstance(x, Array | Broadcast | Value | numbers.Real) for x in (old, new)):
        return False
    return _content(old) != _content(new)


def _content(value: Any) -> Any:
    if isinstance(value, Array):
        return value.view
    return value.tile if isinstance(value, Broadcast) else getattr(value, "expr", value)


def _listed_tiles(frame: FrameType) -> dict[str, Array]:
    """The fragments in the frame's lists and dictionaries, under names such as `sums[0]`."""
    found = {}
    for name, held in frame.f_locals.items():
        if isinstance(held, list | dict):
            items = held.items() if isinstance(held, dict) else enumerate(held)
            for key, item in items:
                if isinstance(item, Array) and item.view.buffer.space == "fragment":
                    found[f"{name}[{key!r}]"] = item
    return found


def _accesses(code: CodeType, start: float, stop: float) -> Iterator[tuple[str, str]]:
    """("LOAD", name) and ("STORE", name), between two offsets."""
    for step in bytecode(code):
        if start < step.offset < stop and (kinds := _ACCESS.findall(step.opname)):
            names = [step.argval] if isinstance(step.argval, str) else step.argval
            yield from zip(kinds, names, strict=False)


def _stored_and_read(
    code: CodeType, stores: tuple[int, int], reads: tuple[int, float]
) -> list[str]:
    """The names that one range assigns, and that another reads before it assigns them."""
    first: dict[str, str] = {}
    for kind, name in _accesses(code, *reads):
        first.setdefault(name, kind)
    stored = (name for kind, name in _accesses(code, *stores) if kind == "STORE")
    return [name for name in dict.fromkeys(stored) if first.get(name) == "LOAD"]


@functools.lru_cache(maxsize=1024)
def _carried(code: CodeType, offset: int) -> tuple[str, ...]:
    ends = [s.argval for s in bytecode(code) if s.offset == offset and s.opname == "FOR_ITER"]
    return tuple(_stored_and_read(code, (offset, ends[0]), (offset, ends[0]))) if ends else ()


@functools.lru_cache(maxsize=1024)
def _escaping(code: CodeType, start: int, stop: int) -> tuple[str, ...]:
    return tuple(_stored_and_read(code, (start, stop), (stop, float("inf"))))


@functools.lru_cache(maxsize=1024)
def _jump_out(code: CodeType, line: int) -> int | None:
    """The line of a jump that skips what follows the `with` at `line`, if the source is at hand."""
    lines = linecache.getlines(code.co_filename)
    last = max(number or 0 for _, _, number in code.co_lines())
    if not _JUMP.search("".join(lines[line - 1 : last])):
        return None
    for parent, block in _with_statements("".join(lines)):
        if block.lineno <= line <= (block.items[-1].context_expr.end_lineno or 0):
            ends_parent = getattr(parent, "body", [None])[-1] is block
            harmless = {ast.FunctionDef: ast.Return, ast.For: ast.Continue}.get(type(parent))
            for jump in _jumps(block, in_loop=False):
                if not (ends_parent and type(jump) is harmless):
                    return jump.lineno
    return None


@functools.lru_cache(maxsize=16)
def _with_statements(source: str) -> list[tuple[ast.AST, ast.With]]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # a notebook's cell, or a file that has changed since it was imported
        return []
    return [(n, c) for n in nodes for c in ast.iter_child_nodes(n) if isinstance(c, ast.With)]


def _jumps(node: ast.AST, in_loop: bool) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return | ast.Break | ast.Continue):
            if isinstance(child, ast.Return) or not in_loop:
                yield child
        elif not isinstance(child, ast.FunctionDef):
            yield from _jumps(child, in_loop or isinstance(child, ast.For | ast.While))
