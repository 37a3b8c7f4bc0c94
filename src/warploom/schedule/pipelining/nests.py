"""Reading plain nests: their loops, their guards, and what their indices are made of."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from warploom import ir, isa
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.ir.simplify import from_linear, linear
from warploom.schedule import tree

ZERO = ir.Const(0)


@dataclass(frozen=True, slots=True)
class Nest:
    """Loops that each hold only the next, and the body of the last."""

    loops: tuple[ir.For, ...]
    body: ir.Block

    @staticmethod
    def of(stmt: ir.Stmt) -> "Nest":
        if not isinstance(stmt, ir.For):
            return Nest((), (stmt,))
        loops = tree.perfect_nest(stmt)
        return Nest(tuple(loops), loops[-1].body)


def refuse(reason: str, source: ir.Source | None = None) -> NoReturn:
    raise ScheduleError(ir.located(f"cannot pipeline: {reason}", source))


def unguarded(stmt: ir.Stmt) -> tuple[list[ir.Expr], ir.Stmt]:
    """The conditions around a lone statement that read no memory, and that statement."""
    guards = []
    while isinstance(stmt, ir.If) and len(stmt.body) == 1 and not stmt.otherwise:
        if tree.loads(stmt.condition):
            break
        guards += tree.conjuncts(stmt.condition)
        stmt = stmt.body[0]
    return guards, stmt


def is_zero(expr: ir.Expr) -> bool:
    """Whether all its bits are zero, as those of -0.0 are not."""
    return isinstance(expr, ir.Const) and repr(float(expr.value)) == "0.0"


def elements_touched(block: ir.Block) -> Iterator[ir.Load]:
    """Each element that a plain statement reads or writes."""
    for stmt in walk.statements(block):
        if isinstance(stmt, ir.Store):
            yield ir.Load(stmt.buffer, stmt.indices)
        for expr in walk.own_exprs(stmt):
            yield from tree.loads(expr)


def buffers_in(block: ir.Block) -> set[ir.Buffer]:
    viewed = {view.buffer for stmt in walk.statements(block) for view in walk.views(stmt)}
    return viewed | {element.buffer for element in elements_touched(block)}


def variables_in(block: ir.Block) -> set[ir.Var]:
    exprs = (expr for stmt in walk.statements(block) for expr in walk.own_exprs(stmt))
    return {var for expr in exprs for var in walk.variables(expr)}


def calls_in(block: ir.Block) -> list[ir.Call]:
    return [stmt for stmt in walk.statements(block) if isinstance(stmt, ir.Call)]


def is_call(stmt: ir.Stmt, *names: str) -> bool:
    return isinstance(stmt, ir.Call) and stmt.callee.name in (f"isa.{name}" for name in names)


def operands(call: ir.Call) -> dict[str, Any]:
    assert isinstance(call.callee, ir.Instr)
    return call.callee.named(call.args)


def reselected(call: ir.Call, **changes: Any) -> ir.Call:
    """A call of the same family of our instructions, with some operands changed or added."""
    family = getattr(isa, call.callee.name.removeprefix("isa."))
    return walk.replace(family.select(**(operands(call) | changes)), source=call.source)


def steps_of(index: ir.Expr, along: Collection[ir.Var]) -> tuple[ir.Expr, dict[ir.Var, int]] | None:
    """`index` as a start and a step for each variable that it uses; None if it is not linear."""
    terms, constant = linear(index)
    steps = {term: n for term, n in terms.items() if isinstance(term, ir.Var) and term in along}
    rest = {term: n for term, n in terms.items() if term not in steps}
    if any(var in along for term in rest for var in walk.variables(term)):
        return None
    return from_linear(rest, constant, index.dtype), steps


def holds_in_bounds(condition: ir.Expr, element: ir.Load, facts: ir.Facts) -> bool:
    """Whether `condition` is true wherever the element exists, so that clipping can stand in."""
    match condition:
        case ir.Op("lt" | "le" as kind, (low, high)) if low.dtype.kind == "int":
            margin = high - low - int(kind == "lt")
        case _:
            return False
    edges: list[ir.Expr] = [ZERO]
    for index, extent in zip(element.indices, element.buffer.shape, strict=True):
        edges += [index, extent - 1 - index]
    return any(facts.bounds(facts.simplify(margin - edge))[0] >= 0 for edge in edges)


def rows_align(array: ir.Buffer, alignment_bytes: int) -> bool:
    """Whether every row starts on such a multiple. A launch checks the symbolic strides."""
    inner = array.contiguous_dim
    strides = [
        stride.value * array.dtype.size_bytes
        for dim, stride in enumerate(array.element_strides)
        if dim != inner and array.shape[dim] != ir.Const(1) and isinstance(stride, ir.Const)
    ]
    return inner is not None and all(stride % alignment_bytes == 0 for stride in strides)


def at_only_index(array: ir.Buffer, indices: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
    """With 0 for each dimension of extent 1, whose stride may be unaligned."""
    pairs = zip(indices, array.shape, strict=True)
    return tuple(ZERO if extent == ir.Const(1) else index for index, extent in pairs)


def tma_can_address(array: ir.Buffer) -> bool:
    pairs = zip(array.shape, array.element_strides, strict=True)
    broadcast = any(extent != ir.Const(1) and is_zero(stride) for extent, stride in pairs)
    fits = len(array.shape) <= 5 and ZERO not in array.shape
    return array.space == "global" and fits and rows_align(array, 16) and not broadcast


def digits(index: ir.Expr, extents: Sequence[Any]) -> list[ir.Expr]:
    """`index` in mixed radix, most significant first. The first digit is not reduced."""
    result = []
    for extent in extents[:0:-1]:
        result.append(index % extent)
        index = index // extent
    return [index, *result[::-1]][: len(extents)]
