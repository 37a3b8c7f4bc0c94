"""Random programs under random schedule steps, with the simulator as the judge.

    python -m benchmarks.correctness.random_schedules --sequences 10000

Each step must be refused, or leave every array as the unscheduled program leaves it. Values are
small integers, so sums are exact in any order. The report counts the accepted steps, since refusing
everything would pass too, and sets apart those that left the program as it was.
`--first N --sequences 1` repeats a sequence that failed.
"""

import argparse
import collections
import multiprocessing
import os
import random
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import warploom as wl
from warploom import ir, isa
from warploom.ir import walk

STEPS_PER_SEQUENCE = 12
KINDS = ["block.x", "block.x", "block.y", "thread.x", "thread.x", "thread.y", "warp", "warpgroup"]
SPACES = ["local", "shared", "fragment"]
# The verifier may object to an operand's space. For anything else, the step built a broken program.
BROKEN = re.compile(r"cannot apply \w+\(.*?\): (?!isa\.|add_pair|.* an mbarrier)")
# Only lowering knows an operand's layout, and where barriers go.
UNFIT = re.compile(r"isa\.|cannot place a barrier")


@isa.instruction(
    "{ .reg .f32 a, b; ld.global.f32 a, [$terms]; ld.global.f32 b, [$terms + 4];\n"
    "add.f32 $total, $total, a; add.f32 $total, $total, b; }"
)
def add_pair(total: isa.operand(wl.f32), terms: isa.operand(wl.f32, 2, space="global")):
    for k in wl.loops(k=2):
        total[()] += terms[k]


class Stages:
    """Each method writes one nest that sets `out` from `x` and `y`, all of `rows` x `columns`."""

    def __init__(self, rng: random.Random, rows: Any, columns: int, picks: Any) -> None:
        self.rng, self.rows, self.columns, self.picks = rng, rows, columns, picks

    def cells(self) -> Any:
        return wl.loops(i=self.rows, j=self.columns)

    def near(self, x: Any, i: Any, j: Any, fill: float = 0) -> Any:
        inside = (i >= 0) & (i < self.rows) & (j >= 0) & (j < self.columns)
        return wl.select(inside, x[i, j], fill)

    def offset(self) -> int:
        return self.rng.randint(-1, 1)

    def elementwise(self, out: Any, x: Any, y: Any) -> None:
        for i, j in self.cells():
            out[i, j] = x[i, j] * 2 + y[i, j]

    def shifted(self, out: Any, x: Any, y: Any) -> None:
        for i, j in self.cells():
            moved = self.near(x, i + self.offset(), j + self.offset())
            out[i, j] = moved - y[i, self.columns - 1 - j] + self.near(x, i, j + self.offset())

    def window(self, out: Any, x: Any, y: Any) -> None:
        stride, dilation, largest = (
            self.rng.randint(1, 2),
            self.rng.randint(1, 2),
            self.offset() > 0,
        )
        for i, j in self.cells():
            out[i, j] = y[i, j]
            for r, s in wl.loops(r=self.rng.randint(1, 3), s=self.rng.randint(1, 2)):
                value = self.near(x, i + r * dilation - 1, j * stride + s, -9 if largest else 0)
                out[i, j] = wl.maximum(out[i, j], value) if largest else out[i, j] + value

    def product(self, out: Any, x: Any, y: Any) -> None:
        for i, j in self.cells():
            out[i, j] = 0
            for k in wl.loops(k=self.columns):
                out[i, j] += x[i, k] * y[0, k]

    def summed(self, out: Any, x: Any, y: Any) -> None:
        for i, j in self.cells():
            total = wl.alloc(wl.f32)
            total[()] = 1
            for k in wl.loops(k=self.columns):
                total[()] += x[i, k]
            out[i, j] = wl.maximum(total[()], y[i, j])

    def triangle(self, out: Any, x: Any, y: Any) -> None:
        for i, j in self.cells():
            out[i, j] = y[i, j]
            for k in wl.loops(k=j + 1):
                out[i, j] += x[i, k]

    def branching(self, out: Any, x: Any, y: Any) -> None:
        for i in wl.loops(i=self.rows):
            with wl.when(x[i, 0] > 0 if self.offset() else i % 2 == 0):
                for j in wl.loops(j=self.columns):
                    out[i, j] = x[i, j]
            with wl.otherwise():
                for j in wl.loops(j=self.columns):
                    out[i, j] = y[i, j] + 1

    def gathered(self, out: Any, x: Any, y: Any) -> None:
        for i in wl.loops(i=self.rows):
            first = wl.let(y[i, 0])
            for j in wl.loops(j=self.columns):
                out[i, j] = x[i, self.picks[j]] + first

    def counted(self, out: Any, x: Any, y: Any) -> None:
        for i, j in self.cells():
            out[i, j] = 1
            for k in wl.loops(k=self.picks[j]):
                out[i, j] += x[i, k] + y[i, j]

    def recurrence(self, out: Any, x: Any, y: Any) -> None:
        """Updates `out` in place, like those that follow."""
        for i, j in self.cells():
            out[i, j] = self.near(out, i + self.offset(), j + self.offset()) + x[i, j]

    def wavefront(self, out: Any, x: Any, y: Any) -> None:
        for i, j in self.cells():
            out[i, j] = self.near(out, i + self.rng.choice([-1, 1]), j + 1) - x[i, j]

    def repeated(self, out: Any, x: Any, y: Any) -> None:
        for turn, i, j in wl.loops(turn=2, i=self.rows, j=self.columns):
            out[i, j] += self.near(out if self.offset() else x, i, j + turn - 1)

    def cleared(self, out: Any, x: Any, y: Any) -> None:
        for i in wl.loops(i=self.rows):
            with wl.when(out[i, 0] > 0):
                for j in wl.loops(j=self.columns):
                    out[i, j] = x[i, j] - 3

    def scattered(self, out: Any, x: Any, y: Any) -> None:
        for i, j in self.cells():
            if self.offset():
                out[i, self.picks[j]] += x[i, j]
            else:
                out[i // 2, j // 2] = x[i, j]

    def swapped(self, out: Any, x: Any, y: Any) -> None:
        for i, j in wl.loops(i=self.rows, j=self.columns // 2):
            other = self.columns - 1 - j if self.offset() else j + 1
            out[i, j], out[i, other] = out[i, other], out[i, j]

    def strided(self, out: Any, x: Any, y: Any) -> None:
        for i, j in wl.loops(i=self.rows, j=(self.columns + 1) // 2):
            with wl.when(j <= i + 1):
                out[i, j * 2] = y[i, j]


SETTERS = ["elementwise", "shifted", "window", "product", "summed", "triangle"]
SETTERS += ["branching", "gathered", "counted"]
UPDATERS = ["recurrence", "wavefront", "repeated", "cleared", "scattered", "swapped", "strided"]


def random_program(rng: random.Random) -> tuple[wl.Proc, list[np.ndarray]]:
    """Up to three nests that feed each other, and arrays to run them on."""
    rows, columns = rng.randint(1, 7), rng.choice([1, 2, 3, 4, 4, 5, 6, 8, 8])
    symbolic, count = rng.random() < 0.25, rng.choice([1, 1, 2, 2, 3])

    @wl.kernel
    def program(a, b, picks, p, q):  # type: ignore[no-untyped-def]
        stages, known = Stages(rng, a.shape[0], columns, picks), [b, a]
        for number in range(count):
            if number < count - 1 and rng.random() < 0.6:
                out = wl.alloc(wl.f32, rows, columns, space=rng.choice(SPACES[:2]), name="t")
                name = rng.choice(SETTERS)
            else:
                out = rng.choice([p, q])
                name = rng.choice(SETTERS * 2 + UPDATERS)
            y = rng.choice(known[:2] if name == "product" else known)
            getattr(stages, name)(out, known[-1], y)
            known.append(out)

    tile = wl.tensor(wl.f32, "M" if symbolic else rows, columns)
    proc = program.trace(tile, tile, wl.tensor(wl.i32, columns), tile, tile)
    numbers = np.random.default_rng(rng.getrandbits(32))
    a, b, p, q = (x.astype(np.float32) for x in numbers.integers(-3, 4, (4, rows, columns)))
    picks = numbers.integers(0, columns, columns).astype(np.int32)
    return proc, [a, b, picks, p, q]


def reads(stmts: list[ir.Stmt]) -> list[str]:
    nodes = [n for stmt in stmts for e in walk.own_exprs(stmt) for n in walk.subexprs(e)]
    return [node.buffer.name for node in nodes if isinstance(node, ir.Load)]


def likely_instruction(loop: ir.For) -> tuple[Any, float]:
    """An instruction between the spaces that the nest uses, and how much it is worth a try."""
    inside = list(walk.statements(loop.body))
    stores = [stmt for stmt in inside if isinstance(stmt, ir.Store)]
    if len(stores) != 1:
        return add_pair, 0.1
    loads = [node for node in walk.subexprs(stores[0].value) if isinstance(node, ir.Load)]
    short = len(inside) <= 2 and loop.extent in (ir.Const(2), ir.Const(4))
    match stores[0].buffer.space, *(load.buffer.space for load in loads):
        case "local", "global" if short and stores[0].reduce:
            return add_pair, 20
        case "shared", "global":
            return isa.cp_async if short else isa.tma_load, 20
        case "global", "shared":
            return isa.tma_store, 20
        case ("local", "global" | "shared") | ("global" | "shared", "local") if short:
            return isa.copy, 20
    return isa.copy, 0.1


def random_step(
    rng: random.Random, s: wl.Schedule, known: set[str]
) -> tuple[str, Callable[[], wl.Schedule]] | None:
    """A step on names that exist, and that often stand where it needs them; None with no loops."""
    stmts = list(walk.statements(s.proc.body))
    loops = [stmt for stmt in stmts if isinstance(stmt, ir.For)]
    if not loops:
        return None
    # A loop that the last step made is the likeliest to be worked on next.
    fresh = [loop for loop in loops if loop.var.name not in known]
    pool = fresh if fresh and rng.random() < 0.4 else loops
    (loop,) = rng.choices(pool, [3 if loop.kind == "serial" else 1 for loop in pool])
    plain = 1 if loop.kind == "serial" else 0.1
    name, inside = loop.var.name, list(walk.statements(loop.body))
    inner = [stmt.var.name for stmt in inside if isinstance(stmt, ir.For)] or [name]
    read = rng.choice(reads(inside) or ["a"])
    stored = rng.choice(sorted(buffer.name for buffer in walk.written(loop.body)) or ["p"])
    own = rng.choice([stmt.buffer.name for stmt in stmts if isinstance(stmt, ir.Alloc)] or ["p"])
    outside = walk.rewrite(s.proc.body, lambda stmt: () if stmt == loop else (stmt,))
    feeds = [b.name for b in walk.written(outside) if b.name in reads(inside)]
    fed = [
        stmt.buffer.name
        for stmt in walk.statements(outside)
        if isinstance(stmt, ir.Store) and stored in reads([stmt])
    ]
    reduces = any(isinstance(stmt, ir.Store) and stmt.reduce for stmt in inside)
    guarded = any(isinstance(stmt, ir.If) for stmt in inside)
    private = 0.2 if own == "p" else 1
    instruction, chance = likely_instruction(loop)
    order = rng.sample(inner, min(len(inner), rng.randint(1, 2)))
    order.insert(rng.randint(1, len(order)), name)
    options = {"by": tuple(inner[: rng.randint(1, 2)])} if rng.random() < 0.2 else {}
    space, last = rng.choice(SPACES), rng.choice([name, inner[-1]])
    choices: list[tuple[float, str, tuple[Any, ...], dict[str, Any]]] = [
        (5 * plain, "split", (name, rng.randint(1, 5)), {}),
        (3 if inner != [name] else 0.3, "fuse", (name, inner[0]), {}),
        (2 if loop.extent == ir.Const(1) else 0.1, "squeeze", (name,), {}),
        (8 if inner != [name] else 0.1, "reorder", tuple(order), {}),
        (7 * plain, "bind", (name, rng.choice(KINDS)), {}),
        (plain, "unroll", (name,), {}),
        (2, "vectorize", (inner[-1],), {}),
        (3, "cache_read", (read, space, name), options),
        (3, "cache_write", (stored, space, name), options),
        (8 if feeds else 0.3, "compute_at", (rng.choice(sorted(feeds) or [read]), name), {}),
        (8 if fed else 0.3, "reverse_compute_at", (rng.choice(fed or [own]), name), {}),
        (2 * private, "inline", (own,), {}),
        (3 if reduces else 0.2, "decompose_reduction", (stored, name), {}),
        (4 if reduces else 0.2, "rfactor", (last,), {}),
        (3 if reduces and stored not in "pq" else 0.1, "subtotal", (stored, name), {}),
        (6 if guarded and own != "p" else 0.5, "pad", (name,), {}),
        (private, "set_space", (own, space), {}),
        (private, "set_layout", (own,), {"row_padding": rng.randint(0, 4)}),
        (private, "transpose", (own,), {}),
        (1.5, "blockize", (name,), {}),
        (chance, "tensorize", (name, instruction), {}),
    ]
    _, step, args, options = rng.choices(choices, [weight for weight, *_ in choices])[0]
    return step, lambda: getattr(s, step)(*args, **options)


@dataclass
class Tally:
    accepted: collections.Counter[str] = field(default_factory=collections.Counter)
    idle: collections.Counter[str] = field(default_factory=collections.Counter)
    refused: collections.Counter[str] = field(default_factory=collections.Counter)
    unfit: int = 0  # accepted, and then refused by lowering
    faults: list[str] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        self.accepted += other.accepted
        self.idle += other.idle
        self.refused += other.refused
        self.unfit += other.unfit
        self.faults += other.faults

    def __str__(self) -> str:
        counters = self.accepted, self.idle, self.refused
        rows: list[tuple[Any, ...]] = [("step", "accepted", "no change", "refused")]
        rows += [(step, *(c[step] for c in counters)) for step in sorted(set().union(*counters))]
        rows.append(("all", *(counter.total() for counter in counters)))
        table = "\n".join("{:20}{:>10}{:>11}{:>10}".format(*row) for row in rows)
        return f"{table}\n{self.unfit} more did not fit the hardware. {len(self.faults)} faults."


def simulated(proc: wl.Proc, arrays: list[np.ndarray]) -> list[np.ndarray]:
    copies = [array.copy() for array in arrays]
    wl.simulate(proc, *copies)
    return copies


def run_sequence(seed: int, second_judge: Callable[..., None] | None = None) -> Tally:
    """`second_judge(proc, *arrays)` runs the last program in place, as `wl.simulate` does."""
    rng, tally = random.Random(seed), Tally()
    proc, arrays = random_program(rng)
    s = wl.Schedule(proc)
    before, step = s, "nothing"
    try:
        expected = simulated(proc, arrays)
        for _ in range(STEPS_PER_SEQUENCE):
            if not (chosen := random_step(rng, s, walk.names(before.proc))):
                break
            before, (step, apply) = s, chosen
            try:
                s = apply()
            except wl.ScheduleError as error:
                if BROKEN.match(str(error)):
                    raise
                tally.refused[step] += 1
                continue
            if s.proc == before.proc:
                tally.idle[step] += 1
                continue
            try:
                results = simulated(s.proc, arrays)
            except wl.Error as error:
                if not isinstance(error, wl.TargetError) and not UNFIT.match(str(error)):
                    raise
                s, tally.unfit = before, tally.unfit + 1
                continue
            np.testing.assert_equal(results, expected)
            tally.accepted[step] += 1
        if second_judge:
            before, step = s, "the end"
            second_judge(s.proc, *arrays)
            np.testing.assert_equal(arrays, expected)
    except Exception:
        shown = f"{before.proc}\nbecame\n\n{s}" if s is not before else str(s)
        tally.faults.append(f"Sequence {seed}, at {step}:\n{shown}\n{traceback.format_exc(-6)}")
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sequences", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first sequence's seed")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    total, seeds = Tally(), range(args.first, args.first + args.sequences)
    with multiprocessing.Pool(args.jobs) as pool:
        for done, tally in enumerate(pool.imap(run_sequence, seeds, chunksize=10), 1):
            total.add(tally)
            for fault in tally.faults:
                print(fault if len(total.faults) <= 5 else fault.splitlines()[0], file=sys.stderr)
            if done % 500 == 0:
                print(f"{done} sequences, {len(total.faults)} faults", file=sys.stderr)
    print(f"{args.sequences} sequences of {STEPS_PER_SEQUENCE} steps\n{total}")
    return bool(total.faults)


if __name__ == "__main__":
    sys.exit(main())
