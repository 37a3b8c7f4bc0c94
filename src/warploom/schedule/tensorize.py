"""Steps that make a nest one call: blockize outlines it, and tensorize finds an instruction."""

import dataclasses
import inspect
import itertools
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from warploom import analysis, ir
from warploom.analysis import Access
from warploom.errors import Error, ScheduleError
from warploom.ir import walk
from warploom.ir.dtypes import i64, mbarrier
from warploom.isa.declare import Instruction
from warploom.schedule import matching, tree
from warploom.schedule.tree import refuse

Operand = ir.View | ir.Expr
_MAX_CANDIDATES = 2000


def blockize(proc: ir.Proc, loop: str, name: str | None = None) -> ir.Proc:
    old, around = tree.find_loop(proc, loop)
    for inner in tree.loops_of(walk.statements((old,))):
        if inner.kind not in ("serial", "unroll"):
            refuse(
                f"blockize `{loop}`: `{inner.var.name}` is a {inner.kind} loop",
                inner,
                "Blockize the loops inside those that are bound.",
            )
    names, simplify = tree.Names(proc), tree.simplifier(proc)
    callee = names.claim(name, f"{loop}_block")
    depth, inner_vars = len(tree.loops_of(around)), tree.bound_variables((old,))
    condition, body = _hoisted((old,))
    uses = [a for a in tree.within(analysis.accesses(proc.body), (old,)) if a.scope <= depth]
    params: list[ir.Buffer | ir.Var] = []
    args: list[Operand] = []
    for buffer in dict.fromkeys(a.buffer for a in sorted(uses, key=lambda a: not a.writes)):
        box = analysis.box_of([a for a in uses if a.buffer == buffer], depth, inner_vars)
        view = _view(buffer, box, box.moving)
        if not all(isinstance(extent, ir.Const) for extent in view.shape):
            refuse(
                f"blockize `{loop}`: the size of {ir.print_view(view)} is not fixed",
                old,
                "Split the loop of that extent, and blockize its inner half.",
            )

        def cell(at: tuple[ir.Expr, ...], box: analysis.BoundingBox = box) -> tuple[ir.Expr, ...]:
            return tuple(simplify(at[dim] - box.origin[dim]) for dim in box.moving)

        params.append(param := ir.Buffer(buffer.name, buffer.dtype, view.shape, buffer.space))
        args.append(view)
        body = tree.reindexed(body, buffer.name, param, cell, box.moving)
    exprs = [expr for stmt in walk.statements(body) for expr in walk.own_exprs(stmt)]
    free = [
        n for e in exprs for n in walk.subexprs(e) if isinstance(n, ir.Var) and n not in inner_vars
    ]
    scalars = list(dict.fromkeys(free))
    outlined = ir.Proc(callee, (*params, *scalars), body)
    ir.verify(outlined)
    call = ir.Call(outlined, (*args, *scalars), source=old.source)
    return tree.replaced(proc, old, tree.guarded(condition, (call,)))


def tensorize(proc: ir.Proc, loop: str, instruction: Instruction, **options: Any) -> ir.Proc:
    if not isinstance(instruction, Instruction):
        raise ScheduleError(
            f"tensorize takes an instruction, such as wl.isa.wgmma, not {instruction!r}."
        )
    if "multicast" in options:
        raise ScheduleError(
            "a multicast writes other blocks' memory, which no nest means. Use the steps "
            "multicast and pipeline."
        )
    nest = MatchableNest(proc, loop)
    parameters = inspect.signature(instruction).parameters
    name = inspect.unwrap(instruction).__name__
    extra: ir.Block = ()
    if "barrier" in parameters and "barrier" not in options:
        barrier = ir.Buffer(tree.Names(proc).fresh(f"{loop}_barrier"), mbarrier, (), "shared")
        options["barrier"] = ir.View.whole(barrier)
        extra = (ir.Alloc(barrier, source=nest.stmt.source),)
    taken = {*options, "multicast"}
    free = [p for p in parameters.values() if p.name not in taken and p.kind != p.VAR_KEYWORD]
    unknown = set(options) - set(parameters)
    if unknown and all(p.kind != p.VAR_KEYWORD for p in parameters.values()):
        raise ScheduleError(
            f"{name} has no option `{min(unknown)}`. It takes ({', '.join(parameters)})."
        )
    failures = []
    for operands in itertools.islice(nest.candidates(free), _MAX_CANDIDATES):
        try:
            call = instruction.select(**operands, **options)
        except Error as error:
            failures.append(_Failure(-1, str(error), operands))
            continue
        if not (difference := nest.difference(call)):
            return nest.replaced_by(call, extra)
        failures.append(_Failure(difference.progress, difference.text, operands, call))
    wanted = ", ".join(p.name for p in free if p.default is p.empty)
    counted = _Failure(-2, f"it takes ({wanted}), and the nest uses {nest.buffers()}.", {})
    closest = max([counted, *failures], key=lambda failure: failure.progress)
    raise nest.mismatch(name, closest.text, _semantics(instruction, closest, nest, options))


def substitute_call(proc: ir.Proc, loop: str, call: ir.Call) -> ir.Proc:
    """Replaces a nest with this very call, if their semantics agree."""
    nest = MatchableNest(proc, loop)
    if difference := nest.difference(call):
        raise nest.mismatch(call.callee.name, difference.text, _text(call))
    return nest.replaced_by(call, ())


@dataclasses.dataclass(frozen=True, slots=True)
class _Failure:
    progress: int
    text: str
    operands: Mapping[str, Operand]
    call: ir.Call | None = None


def _text(call: ir.Call) -> str:
    return f"# {ir.print_block((call,))}\n{ir.print_block(analysis.inlined(call, '_'))}"


def _semantics(
    instruction: Instruction, failure: _Failure, nest: "MatchableNest", options: dict
) -> str:
    """The loops of the member that came closest, or failing that the family's description."""
    if failure.call:
        return _text(failure.call)
    names = inspect.signature(instruction).parameters
    views = itertools.cycle(nest.views(nest.groups[0], keep_units=False))
    required = {
        name: next(views)
        for name, p in names.items()
        if p.default is p.empty and p.kind != p.VAR_KEYWORD
    }
    try:
        instr, _ = inspect.unwrap(instruction, stop=lambda f: f is not instruction)(
            **(required | dict(failure.operands) | options)
        )
    except (Error, TypeError):
        instr = None
    if instr and instr.semantics:
        return ir.print_block(instr.semantics().body)
    return inspect.getdoc(instruction) or "(semantics that depend on its operands)"


class MatchableNest:
    """A loop, or the call that blockize made of one, and the operands that it might have."""

    def __init__(self, proc: ir.Proc, name: str) -> None:
        self.proc, self.name = proc, name
        self.stmt, around = _find(proc, name)
        self.loops = tree.loops_of(around)
        body: ir.Block = (self.stmt,)
        if isinstance(self.stmt, ir.Call):
            assert isinstance(self.stmt.callee, ir.Proc)
            own = {n for s in walk.statements(self.stmt.callee.body) for n in walk.bound_names(s)}
            body = analysis.inlined(self.stmt, "__" if own & walk.names(proc) else "")
        for loop in tree.loops_of(walk.statements(body)):
            if loop.kind not in ("serial", "unroll", "vector"):
                refuse(
                    f"tensorize `{name}`: `{loop.var.name}` is a {loop.kind} loop",
                    loop,
                    "An instruction spreads its own work. Tensorize the loops inside.",
                )
        self.condition, self.body = _hoisted(body)
        trial = tree.replaced(proc, self.stmt, self.body)
        self.every = tree.within(analysis.accesses(trial.body), self.body)
        uses = sorted(self.every, key=lambda access: not access.writes)
        uses = [use for use in uses if use.scope <= len(self.loops)]
        if not any(use.writes for use in uses):
            refuse(f"tensorize `{name}`: it writes nothing", self.stmt, "Name another loop.")
        self.inner = tree.bound_variables(self.body)
        self.written = {use.buffer for use in uses if use.writes}
        guards = [
            _taken(branch, inner) for branch, inner in itertools.pairwise((*around, self.stmt))
        ]
        self.context = matching.Context(
            tuple(self.loops), (*guards, self.condition), uses[0].loaded, ir.Facts.of(trial)
        )
        # Two ways to group the accesses into operands: by buffer and indices, or by buffer alone.
        self.groups = [
            _grouped(uses, [(use.buffer, use.indices) for use in uses]),
            _grouped(uses, [use.buffer for use in uses]),
        ]

    def buffers(self) -> str:
        return ", ".join(f"`{group[0].buffer.name}`" for group in self.groups[0])

    def views(self, groups: list[list[Access]], keep_units: bool) -> list[ir.View]:
        result = []
        for group in groups:
            box = analysis.box_of(group, len(self.loops), self.inner)
            dims = [dim for dim in box.moving if keep_units or box.shape[dim] != ir.Const(1)]
            result.append(_view(group[0].buffer, box, dims))
        return result

    def candidates(self, free: Sequence[inspect.Parameter]) -> Iterator[dict[str, Operand]]:
        """Ways to fill the parameters, the likeliest first."""
        choices = [self.views(groups, keep) for groups in self.groups for keep in (False, True)]
        plain = choices[0]
        choices.append([view for view in plain if view.dims or view.buffer in self.written])
        choices.append([v if v.buffer in self.written else ir.View.whole(v.buffer) for v in plain])
        least = sum(parameter.default is parameter.empty for parameter in free)
        scalars = self.scalars()
        for views in dict.fromkeys(map(tuple, choices)):
            for count in range(max(least - len(views), 0), len(free) - len(views) + 1):
                for numbers in itertools.combinations(scalars, count):
                    for order in itertools.permutations((*views, *numbers)):
                        for operands in itertools.product(*map(_turned, order)):
                            yield {p.name: o for p, o in zip(free, operands, strict=False)}

    def scalars(self) -> list[ir.Expr]:
        """The largest parts of the stored values that are the same throughout the nest."""
        found: list[ir.Expr] = []

        def steady(expr: ir.Expr) -> bool:
            changed = any(load.buffer in self.written for load in tree.loads(expr))
            return not changed and not walk.variables(expr) & self.inner

        def visit(expr: ir.Expr, chosen: bool) -> None:
            if steady(expr) and not (chosen and tree.loads(expr)):
                found.append(expr)
            elif isinstance(expr, ir.Op) and expr.kind == "select":
                found.append(tree.conjunction(filter(steady, tree.conjuncts(expr.args[0]))))
                for arm in expr.args[1:]:
                    visit(arm, True)
            elif isinstance(expr, ir.Op):
                for arg in expr.args:
                    visit(arg, chosen)

        for access in self.every:
            if access.writes and isinstance(access.stmt, ir.Store):
                visit(access.stmt.value, len(access.guards) > len(self.context.guards))
        return list(dict.fromkeys(found))

    def difference(self, call: ir.Call) -> matching.Difference | None:
        if isinstance(call.callee, ir.Instr) and call.callee.semantics is None:
            return matching.Difference(0, "the instruction moves no data, so no loops match it.")
        return matching.difference(self.body, analysis.inlined(call, "_"), self.context, self.every)

    def replaced_by(self, call: ir.Call, before: ir.Block) -> ir.Proc:
        views = [arg for arg in call.args if isinstance(arg, ir.View)]
        for buffer in self.written:
            if sum(view.buffer == buffer for view in views) > 1:
                self._require_apart([a for a in self.every if a.buffer == buffer], call)
        if isinstance(call.callee, ir.Instr):
            for port, arg in zip(call.callee.ports, call.args, strict=True):
                if isinstance(arg, ir.View) and arg.buffer.space == "global":
                    self._require_aligned(arg, port.alignment_bytes, call)
                if isinstance(arg, ir.View) and port.clips and port.writes:
                    self._require_clean_edges(arg, call)
                    for view in views:
                        self._require_set(view, call)
        placed = dataclasses.replace(call, source=self.every[-1].stmt.source)
        return tree.replaced(
            self.proc, self.stmt, (*before, *tree.guarded(self.condition, (placed,)))
        )

    def _require_aligned(self, view: ir.View, alignment_bytes: int, call: ir.Call) -> None:
        """The launch checks the array's address and its symbolic strides; the rest is known now."""
        pairs = zip(view.origin, view.buffer.element_strides, strict=True)
        starts = [start * stride for start, stride in pairs if isinstance(stride, ir.Const)]
        offset = sum(starts, ir.as_expr(0))
        if (
            math.gcd(*self.context.facts.congruence(offset))
            * view.dtype.size_bytes
            % alignment_bytes
        ):
            refuse(
                f"tensorize `{self.name}` with {call.callee.name}: {ir.print_view(view)} may not "
                f"start on a multiple of {alignment_bytes} bytes",
                self.every[-1].stmt,
                "Choose tiles and rows of whole multiples, or leave the nest as loops.",
            )

    def _require_clean_edges(self, view: ir.View, call: ir.Call) -> None:
        """A TMA store clips in whole 16 bytes, and only at the far edge."""
        what, array = f"tensorize `{self.name}` with {call.callee.name}", view.buffer
        dims = [d for d in view.dims if array.element_strides[d] == ir.Const(1, i64)]
        inner = max(dims, key=lambda dim: (array.shape[dim] != ir.Const(1), dim), default=None)
        if inner is not None:
            multiple = math.gcd(*self.context.facts.congruence(array.shape[inner]))
            if multiple * view.dtype.size_bytes % 16:
                refuse(
                    f"{what}: the rows of `{array.name}` may not end on a multiple of 16 bytes, "
                    "and it would overwrite what follows them",
                    self.every[-1].stmt,
                    "Leave the store as loops, and vectorize it.",
                )
        if not all(self.context.always(ir.op("le", 0, start)) for start in view.origin):
            refuse(
                f"{what}: {ir.print_view(view)} may start at a negative index",
                self.every[-1].stmt,
                "Tile the output from 0, or leave the store as loops.",
            )

    def _require_set(self, view: ir.View, call: ir.Call) -> None:
        """A store that clips reads all of its tile, even what lies past the edge."""
        reads = [a for a in self.every if a.buffer == view.buffer and not a.writes]
        names = tree.Names(self.proc)
        cell = [ir.Var(names.fresh("cell")) for _ in view.shape]
        read = ir.Let(
            ir.Var(names.fresh("x"), view.dtype), ir.Load(view.buffer, view.indices(cell))
        )
        sweep = tree.nest(cell, view.shape, (read,), None)
        trial = tree.replaced(self.proc, self.stmt, (ir.If(self.condition, sweep),))
        if reads and (element := tree.unset_read(trial, sweep, reads, len(self.loops))):
            refuse(
                f"tensorize `{self.name}` with {call.callee.name}: it reads the whole tile, and "
                f"{element} may not be set",
                self.every[-1].stmt,
                f"Apply pad first, to a loop around what writes `{view.buffer.name}`.",
            )

    def _require_apart(self, uses: list[Access], call: ir.Call) -> None:
        """Hardware reads and writes its operands in no stated order."""
        for a, b in analysis.conflicting(uses, uses, len(self.loops)):
            if a is not b and (found := analysis.precedes(a, b, len(self.loops))):
                refuse(
                    f"tensorize `{self.name}` with {call.callee.name}: its operands overlap",
                    found,
                    "Copy the input first, with cache_read.",
                )

    def mismatch(self, instruction: str, difference: str, semantics: str) -> ScheduleError:
        source = self.every[-1].stmt.source
        parts = [
            f"cannot tensorize `{self.name}` with {instruction}: their bodies differ.",
            *([source.quoted()] if source else []),
            f"  The nest:\n{textwrap.indent(ir.print_block(self.body), '    ')}",
            f"  The instruction:\n{textwrap.indent(semantics, '    ')}",
            f"  First difference: {difference}",
        ]
        return ScheduleError("\n\n".join(parts))


def _find(proc: ir.Proc, name: str) -> tuple[ir.Stmt, tree.Path]:
    for stmt, around in tree.paths(proc.body):
        if isinstance(stmt, ir.Call) and isinstance(stmt.callee, ir.Proc):
            tops = [loop.var.name for loop in tree.loops_of(stmt.callee.body)]
            if name in (stmt.callee.name, *tops) and name not in walk.names(proc):
                return stmt, around
    return tree.find_loop(proc, name)


def _taken(branch: ir.Stmt, inner: ir.Stmt) -> ir.Expr:
    """The condition under which `inner`, a statement of `branch`, runs."""
    if not isinstance(branch, ir.If):
        return tree.TRUE
    first = any(stmt is inner for stmt in branch.body)
    return branch.condition if first else ir.op("not", branch.condition)


def _grouped(uses: list[Access], keys: list[Any]) -> list[list[Access]]:
    return [[u for u, k in zip(uses, keys, strict=True) if k == key] for key in dict.fromkeys(keys)]


def _view(buffer: ir.Buffer, box: analysis.BoundingBox, dims: Sequence[int]) -> ir.View:
    return ir.View(buffer, box.origin, tuple(box.shape[dim] for dim in dims), tuple(dims))


def _turned(operand: Operand) -> list[Operand]:
    """A slice of memory may be passed with its dimensions in any order; registers may not."""
    if (
        not isinstance(operand, ir.View)
        or operand.buffer.space == "fragment"
        or len(operand.dims) > 3
    ):
        return [operand]
    orders = itertools.permutations(zip(operand.shape, operand.dims, strict=True))
    return [
        dataclasses.replace(operand, shape=tuple(n for n, _ in o), dims=tuple(d for _, d in o))
        for o in orders
    ]


def _hoisted(block: ir.Block) -> tuple[ir.Expr, ir.Block]:
    """The tests that guard all of a nest and none of its loops can change, and the nest without."""
    inner = tree.bound_variables(block)
    writes = [access for access in analysis.accesses(block) if access.writes]
    common = [test for test in tree.common_guards(writes) if not walk.variables(test) & inner]

    def rule(stmt: ir.Stmt) -> ir.Block:
        if not isinstance(stmt, ir.If) or stmt.otherwise:
            return (stmt,)
        rest = [test for test in tree.conjuncts(stmt.condition) if test not in common]
        return (dataclasses.replace(stmt, condition=tree.conjunction(rest)),) if rest else stmt.body

    return tree.conjunction(common), walk.rewrite(block, rule)
