"""`Schedule`: a program and the steps that led to it.

A step is a function from a `Proc` to a `Proc` that raises `ScheduleError` where it might change
the meaning. Each method here gives one step its public spelling and its contract.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from warploom import ir, isa
from warploom.errors import Error, ScheduleError, a_type
from warploom.isa.declare import Instruction
from warploom.schedule import (
    auto,
    caches,
    layouts,
    loops,
    motion,
    padding,
    parallel,
    pipelining,
    policies,
    reductions,
    subtotals,
    tensorize,
    tree,
    unit_loops,
    windows,
)


@dataclass(frozen=True, slots=True)
class AppliedStep:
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

    __slots__ = ("_marks", "_notes", "_proc", "_steps")

    def __init__(self, proc: ir.Proc) -> None:
        if not isinstance(proc, ir.Proc):
            raise ScheduleError(
                f"a schedule starts from a traced program, not {a_type(proc)}. "
                "Write wl.Schedule(kernel.trace(...))."
            )
        tree.refuse_while_loops(proc)
        self._proc = proc
        self._steps: tuple[AppliedStep, ...] = ()
        self._marks: tuple[pipelining.Mark, ...] = ()
        self._notes: tuple[str, ...] = ()

    @property
    def proc(self) -> ir.Proc:
        """The program as it stands, for `wl.simulate` and `wl.compile`."""
        return self._proc

    @property
    def steps(self) -> tuple[AppliedStep, ...]:
        return self._steps

    @property
    def notes(self) -> tuple[str, ...]:
        """Where `auto` or `pipeline` fell short of the fastest path, and why."""
        waiting = "multicast and persistent take effect in `pipeline`, which is still to come."
        return (*self._notes, *[waiting] * bool(self._marks))

    def __str__(self) -> str:
        steps = "".join(f"# s = s.{step}\n" for step in self._steps)
        steps += "".join(f"# Note: {line}\n" for n in self.notes for line in n.splitlines()[:1])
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

    def squeeze(self, *names: str) -> Schedule:
        """Replaces loops that run once with their bodies."""
        return self._apply(unit_loops.squeeze, *names)

    def vectorize(self, loop: str) -> Schedule:
        """Makes the contiguous accesses of an innermost loop up to 16 bytes wide, where aligned."""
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
        element that each iteration reads: it gathers strided, dilated and im2col reads. Reads that
        other loops index are left as they are. An index may itself be read from an input.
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
        """Replaces each read of a temporary, or of a `wl.let`, with the expression put in it."""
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

    def subtotal(self, buffer: str, at: str, *, name: str | None = None) -> Schedule:
        """Sums each iteration of `at` from zero in a twin of a temporary, then adds the twin to it.

        The twin is `name` or `{buffer}_subtotal`. FP8 products need one to keep their low bits.
        """
        return self._apply(subtotals.subtotal, buffer, at, name=name)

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
        finds_geometry = instruction is isa.tma_load_im2col and "pixel" not in options
        step = windows.tensorize if finds_geometry else tensorize.tensorize
        return self._apply(step, loop, instruction, **options)

    def multicast(self, buffer: str, across: str, blocks: int = 2) -> Schedule:
        """Has `pipeline` load a shared tile once for `blocks` neighbouring iterations of `across`.

        Those blocks form a cluster, and each loads a part of the tile for all of them.
        """
        step = AppliedStep("multicast", (buffer,), {"across": across, "blocks": blocks})
        return self._marked(step, pipelining.Multicast(buffer, across, blocks))

    def persistent(self, *names: str, group: int | None = None) -> Schedule:
        """Has `pipeline` launch only the blocks that fit on the card, each taking tile after tile.

        Tiles go in the order of these loops, the last fastest, inside any other block loops. With
        `group`, the last two are walked `group` rows at a time, so that tiles share operands in L2.
        """
        step = AppliedStep("persistent", names, {} if group is None else {"group": group})
        return self._marked(step, pipelining.Persistent(names, group))

    def pipeline(
        self,
        loop: str,
        buffers: Sequence[str],
        depth: int,
        roles: pipelining.Roles | None = None,
        *,
        stores: Sequence[str] = (),
    ) -> Schedule:
        """Loads the shared `buffers` of `loop` ahead of their use, in a ring of `depth` stages.

        With `roles`, two names or a mapping of them to registers, the first role loads by TMA and
        the second computes. With none, every thread does both, and loads by `cp.async`. The arrays
        in `stores` leave through shared memory, in whole rows.

        The result is explicit: it has its launch, and every barrier, fence and wait that it needs.
        """
        options = {"roles": roles, "stores": stores or None}
        given = {name: value for name, value in options.items() if value is not None}
        notes: list[str] = []

        def pipeline(proc: ir.Proc, *args: Any, **options: Any) -> ir.Proc:
            return pipelining.pipeline(proc, *args, **options, marks=self._marks, notes=notes)

        result = self._apply(pipeline, loop, buffers, depth=depth, **given)
        result._marks, result._notes = (), (*self._notes, *notes)
        return result

    def cache_policy(self, buffer: str, priority: str, fraction: float = 1.0) -> Schedule:
        """Gives the instructions that move an array a priority of eviction from L2.

        It is "evict_first", "evict_last" or "evict_normal", for `fraction` of the lines. This step
        alone may follow `pipeline`. Measure it: a policy can lose as well as win.
        """
        step = AppliedStep(
            "cache_policy", (buffer, priority), {} if fraction == 1 else {"fraction": fraction}
        )
        return self._then(step, policies.cache_policy(self._proc, buffer, priority, fraction))

    def auto(self, target: str = "sm_90a") -> Schedule:
        """Schedules plain loops for the target, by ordinary steps, which `print` shows.

        Contractions and convolutions go to the tensor cores. Anything else is spread over threads
        so that its accesses coalesce, and `notes` says why.
        """
        result, notes = auto.schedule(self, target)
        result = copy.copy(result)
        result._notes = (*notes, *result._notes)
        return result

    def _marked(self, step: AppliedStep, mark: pipelining.Mark) -> Schedule:
        def check(proc: ir.Proc) -> ir.Proc:
            pipelining.check_marks(proc, (*self._marks, mark))
            return proc

        check.__name__ = step.name
        result = self._then(step, self._apply(check).proc)
        result._marks = (*self._marks, mark)
        return result

    def _apply(self, step: Callable[..., ir.Proc], /, *args: Any, **options: Any) -> Schedule:
        """Runs `step(proc, *args, **options)`, less the options that are None, and records it."""
        given = {name: value for name, value in options.items() if value is not None}
        record = AppliedStep(step.__name__, args, given)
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

    def _then(self, step: AppliedStep, proc: ir.Proc) -> Schedule:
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
