"""`Schedule`: a program and the steps that led to it.

A step is a function from a `Proc` to a `Proc` that raises `ScheduleError` where it might change
the meaning. Each method here gives one step its public spelling and its contract.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from warploom import ir
from warploom.errors import Error, ScheduleError
from warploom.isa.declare import Instruction
from warploom.schedule import (
    caches,
    layouts,
    loops,
    motion,
    padding,
    parallel,
    reductions,
    tensorize,
    tree,
)


@dataclass(frozen=True, slots=True)
class Step:
    """One call of a step. It prints as that call."""

    name: str
    args: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        options = [f"{name}={_spelled(value)}" for name, value in self.options.items()]
        return f"{self.name}({', '.join([*map(_spelled, self.args), *options])})"


class Schedule:
    """Immutable: each step returns a new schedule, or raises `ScheduleError` and changes nothing.

    Loops and buffers go by the names that `print(schedule)` shows.
    """

    __slots__ = ("_proc", "_steps")

    def __init__(self, proc: ir.Proc) -> None:
        if not isinstance(proc, ir.Proc):
            raise ScheduleError(
                f"a schedule starts from a traced program, not a {type(proc).__name__}. "
                "Write wl.Schedule(kernel.trace(...))."
            )
        self._proc = proc
        self._steps: tuple[Step, ...] = ()

    @property
    def proc(self) -> ir.Proc:
        """The program as it stands, for `wl.simulate` and `wl.compile`."""
        return self._proc

    @property
    def steps(self) -> tuple[Step, ...]:
        return self._steps

    def __str__(self) -> str:
        steps = "".join(f"# s = s.{step}\n" for step in self._steps)
        return f"{self._proc}\n{steps}" if steps else str(self._proc)

    def __repr__(self) -> str:
        return f"<schedule of {self._proc.name}, after {len(self._steps)} steps>"

    def split(self, loop: str, factor: int, into: Sequence[str] | None = None) -> Schedule:
        """Makes an outer loop, and an inner one of `factor` iterations.

        They are named `into`, or `{loop}o` and `{loop}i`. Where `factor` may not divide the
        extent, each statement inside gets a guard.
        """
        return self._apply(loops.split, loop, factor, into=into)

    def fuse(self, *names: str, into: str | None = None) -> Schedule:
        """Makes one loop of directly nested ones. All but the outermost have fixed extents."""
        return self._apply(loops.fuse, *names, into=into)

    def reorder(self, *names: str) -> Schedule:
        """Puts loops of one nest in this order, outermost first. The others keep their places.

        Statements that stand between them move out, into copies of the loops that are named
        `{loop}_init` before the nest and `{loop}_tail` after it. A buffer that is allocated there
        gains a leading dimension for each loop that it leaves.
        """
        return self._apply(loops.reorder, *names)

    def bind(self, loop: str, to: str) -> Schedule:
        """Runs the iterations at once, on blocks, warpgroups, warps or threads.

        `to` is "block.x", "block.y", "block.z", "warpgroup", "warp", "thread.x", "thread.y" or
        "thread.z". The launch, the barriers and each thread's share of a buffer follow from it.
        """
        return self._apply(parallel.bind, loop, to)

    def unroll(self, loop: str) -> Schedule:
        """Has the compiler unroll a loop of fixed extent."""
        return self._apply(loops.unroll, loop)

    def vectorize(self, loop: str) -> Schedule:
        """Makes the contiguous, aligned accesses of an innermost loop up to 16 bytes wide."""
        return self._apply(parallel.vectorize, loop)

    def cache_read(
        self,
        buffer: str,
        space: str,
        at: str | None = None,
        *,
        name: str | None = None,
        into: Sequence[str] | None = None,
        by: Sequence[str] | None = None,
    ) -> Schedule:
        """In each iteration of `at`, copies what it reads of `buffer` to `space`, and reads that.

        The cache, `name` or `{buffer}_{space}`, is the box around the reads, less the dimensions
        that no loop inside `at` indexes. Elements past the buffer's edge are zero. The loops of the
        copy are named `into`, or `{name}_0`, `{name}_1` and so on.

        With `by`, the cache has one dimension for each of those loops instead, and holds the
        element that each iteration reads: it gathers strided, dilated and im2col reads.
        """
        return self._apply(caches.cache_read, buffer, space, at=at, name=name, into=into, by=by)

    def cache_write(
        self,
        buffer: str,
        space: str,
        at: str | None = None,
        *,
        name: str | None = None,
        into: Sequence[str] | None = None,
        by: Sequence[str] | None = None,
    ) -> Schedule:
        """In each iteration of `at`, works on a copy of `buffer` in `space`, then stores it.

        The cache and the loops of the store are shaped and named as by `cache_read`. The store is
        guarded at the buffer's edge. If old values are needed, loops `{name}_in_0`... load them.
        """
        return self._apply(caches.cache_write, buffer, space, at=at, name=name, into=into, by=by)

    def compute_at(self, producer: str, at: str) -> Schedule:
        """Moves the nest that writes `producer` into loop `at`, to compute what is read there."""
        return self._apply(motion.compute_at, producer, at)

    def reverse_compute_at(self, consumer: str, at: str) -> Schedule:
        """Moves the nest that writes `consumer` into loop `at`, to use what is written there."""
        return self._apply(motion.reverse_compute_at, consumer, at)

    def inline(self, buffer: str) -> Schedule:
        """Replaces each read of a temporary with the expression that was stored in it."""
        return self._apply(motion.inline, buffer)

    def decompose_reduction(self, buffer: str, at: str) -> Schedule:
        """Moves the initial store of a reduction in front of loop `at`, in loops `{loop}_init`."""
        return self._apply(reductions.decompose_reduction, buffer, at)

    def rfactor(self, loop: str, *, name: str | None = None) -> Schedule:
        """Gives each iteration of a reduction loop its own partial result, so it can be bound.

        The results, `name` or `{buffer}_partial`, are set in `{loop}_init` and combined in
        `{loop}_tail`.
        """
        return self._apply(reductions.rfactor, loop, name=name)

    def pad(self, loop: str) -> Schedule:
        """Has the statements in `loop` that write caches compute whole tiles, with no guards.

        Each added iteration must write an element that nothing uses, or add a product of zeros.
        A `wl.select` that yields the zero which its cache already holds goes too.
        """
        return self._apply(padding.pad, loop)

    def set_space(self, buffer: str, space: str) -> Schedule:
        """Moves a temporary to "local", "shared" or "fragment"."""
        return self._apply(layouts.set_space, buffer, space)

    def set_layout(
        self, buffer: str, layout: ir.Layout | str = "row_major", *, row_padding: int = 0
    ) -> Schedule:
        """Stores a temporary as "row_major", with `row_padding`, "swizzled", or an `isa.Layout`."""
        return self._apply(layouts.set_layout, buffer, layout, row_padding=row_padding or None)

    def transpose(self, buffer: str, *order: int) -> Schedule:
        """Puts a temporary's dimensions in this order; with none, reverses them."""
        return self._apply(layouts.transpose, buffer, *order)

    def blockize(self, loop: str, *, name: str | None = None) -> Schedule:
        """Outlines a nest as a procedure over slices. `tensorize` still knows it as `loop`."""
        return self._apply(tensorize.blockize, loop, name=name)

    def tensorize(self, loop: str, instruction: Instruction, **options: Any) -> Schedule:
        """Replaces a nest with an instruction that has the same meaning.

        The operands are found from the nest, and `options` are passed on to the instruction.
        """
        return self._apply(tensorize.tensorize, loop, instruction, **options)

    def _apply(self, step: Callable[..., ir.Proc], /, *args: Any, **options: Any) -> Schedule:
        """Runs `step(proc, *args, **options)`, less the options that are None, and records it."""
        given = {name: value for name, value in options.items() if value is not None}
        record = Step(step.__name__, args, given)
        if self._proc.grid is not None:
            raise ScheduleError(
                f"cannot apply {record}: `{self._proc.name}` is explicit, with its own launch and "
                "barriers. Steps apply to plain loops, so they come before `pipeline`."
            )
        try:
            proc = step(tree.without_index_lets(self._proc), *args, **given)
            ir.verify(proc)
            if proc.grid is None:
                parallel.check(proc, record.name)
        except ScheduleError:
            raise
        except Error as error:
            raise ScheduleError(f"cannot apply {record}: {error}") from None
        return self._then(record, proc)

    def _then(self, step: Step, proc: ir.Proc) -> Schedule:
        result = copy.copy(self)
        result._proc, result._steps = proc, (*self._steps, step)
        return result


def _spelled(value: Any) -> str:
    match value:
        case str():
            return f'"{value}"'
        case tuple() | list():
            return f"({', '.join(map(_spelled, value))}{',' * (len(value) == 1)})"
        case Instruction():
            name = getattr(value, "__name__", "instruction")
            return f"isa.{name}" if value.__module__.startswith("warploom.isa") else name
        case ir.Layout():
            return f"isa.{value}"
        case ir.Const() | ir.Var() | ir.Op():
            return ir.print_expr(value)
    return repr(value)
