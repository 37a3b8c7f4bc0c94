"""The state of one trace: the open blocks, the names taken, and where the user's code is."""

import contextlib
import contextvars
import dataclasses
import dis
import functools
import itertools
import keyword
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType

from warploom.errors import Error
from warploom.ir import Block, Buffer, Expr, Grid, Let, Proc, Source, Stmt, Var, located
from warploom.ir.walk import fresh_name

_PACKAGE = Path(__file__).parent.parent
_OURS = (*(f"{_PACKAGE / name}{os.sep}" for name in ("ir", "lang", "isa")), contextlib.__file__)
# Printed programs use these names themselves.
RESERVED = frozenset({*keyword.kwlist, "wl", "isa", "abs", "float", "range", "_"})
_active: contextvars.ContextVar["Builder"] = contextvars.ContextVar("builder")


class Builder:
    def __init__(self) -> None:
        self.taken = set(RESERVED)
        self.grid: Grid | None = None
        self.snapshots: set[Var] = set()
        self.unentered: dict[object, Source] = {}  # the blocks that no `with` has opened yet
        self.parameters: set[str] = set()
        self.storage: dict[str, str] = {}  # for a buffer that reuses storage, whose it is
        self.temporaries: set[str] = set()  # the fragments that hold tile expressions' results
        self.tile_loops: set[tuple[Var, ...]] = set()  # their loops, by index
        outer = _active.get(None)
        self._caller_is_explicit = outer is not None and outer.is_explicit
        self._callees: dict[str, Proc] = outer._callees if outer else {}
        self._open: list[tuple[list[Stmt], Source | None]] = [([], None)]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    @property
    def is_explicit(self) -> bool:
        """Whether threads run this code: the kernel, or one that calls it, has a launch."""
        return self.grid is not None or self._caller_is_explicit

    @property
    def statements(self) -> list[Stmt]:
        """Those of the innermost open block."""
        return self._open[-1][0]

    def name(self, hint: str) -> str:
        return fresh_name(checked_name(hint), self.taken)

    def storage_of(self, buffer: Buffer) -> str:
        """Two buffers may overlap only if this is the same for both."""
        return self.storage.get(buffer.name, buffer.name)

    def open_block(self, source: Source | None) -> int:
        """Returns the depth, which `close_block` wants back."""
        self._open.append(([], source))
        return len(self._open)

    def close_block(self, depth: int) -> Block:
        if len(self._open) > depth:
            message = (
                "a traced loop was left by `break` or `return`. Its body runs once in Python and "
                "stands for every iteration: skip iterations with `with wl.when(condition):`."
            )
            raise Error(located(message, self._open[-1][1]))
        return tuple(self._open.pop()[0])

    def snapshot(self, value: Expr, name: str) -> Var:
        """The value that an expression of loads has now, whatever is stored later."""
        var = Var(f"{name} {len(self.snapshots)}", value.dtype)
        self.snapshots.add(var)
        self.statements.append(Let(var, value, source=here()))
        return var

    def callee(self, proc: Proc) -> Proc:
        """`proc`, renamed if a different procedure of this program has its name."""
        names = itertools.chain([proc.name], (f"{proc.name}_{n}" for n in itertools.count(1)))
        named = (dataclasses.replace(proc, name=name) for name in names)
        return next(p for p in named if self._callees.setdefault(p.name, p) == p)


def current() -> Builder:
    builder = _active.get(None)
    if builder is None:
        raise Error("this can be used only while a function marked @wl.kernel is being traced.")
    return builder


def is_tracing() -> bool:
    return _active.get(None) is not None


def checked_name(name: object) -> str:
    """Names reach generated code, so they are plain identifiers."""
    if not isinstance(name, str) or not name.isidentifier():
        raise Error(f"{name!r} cannot be a name: use letters, digits and underscores.")
    return name


def here() -> Source:
    """The innermost line outside the language and the instruction set."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno)


def assigned_names() -> tuple[str, ...]:
    """What the caller's caller assigns the result to: ("i", "j") in `for i, j in caller():`."""
    frame = sys._getframe(2)
    return _targets(frame.f_code, frame.f_lasti)


def users_line(error: Error) -> Source | None:
    """The innermost line of the error's traceback that is not ours."""
    lines = [Source(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
    return next((line for line in reversed(lines) if not line.file.startswith(_OURS)), None)


@functools.lru_cache(maxsize=1024)
def bytecode(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.lru_cache(maxsize=1024)
def _targets(code: CodeType, offset: int) -> tuple[str, ...]:
    steps = [step for step in bytecode(code) if step.offset > offset]
    names: list[str] = []
    wanted = 1
    for step in steps:
        if step.opname == "UNPACK_SEQUENCE":
            wanted = step.argval
        elif step.opname.startswith("STORE_") and step.argval is not None:
            names += [step.argval] if isinstance(step.argval, str) else step.argval
        elif step.opname not in ("GET_ITER", "FOR_ITER", "EXTENDED_ARG") and step.argval != "self":
            break
        if len(names) >= wanted:
            return tuple(names[:wanted])
    return _target_among_several(steps)


def _target_among_several(steps: list[dis.Instruction]) -> tuple[str, ...]:
    """Follows a value down the stack, to find `a` in `a, b = value, other`."""
    above = 0
    for step, following in itertools.pairwise(steps):
        kind, arg = step.opname, step.argval
        if kind == "SWAP":
            above = {0: arg - 1, arg - 1: 0}.get(above, above)
        elif kind == "BUILD_TUPLE" and following.opname == "UNPACK_SEQUENCE" and above < arg:
            above = arg - 1 - above
        elif kind.startswith("STORE_") and arg is not None:
            stored = [arg] if isinstance(arg, str) else arg[: kind.count("STORE")]
            above -= kind == "STORE_ATTR"  # its owner is on top
            if 0 <= above < len(stored):
                return (stored[above],)
            above += ("LOAD" in kind) - len(stored)
        elif kind not in ("UNPACK_SEQUENCE", "EXTENDED_ARG"):
            above += dis.stack_effect(step.opcode, step.arg)
            if above <= 0 or "JUMP" in kind:  # something has used the value
                break
    return ()
