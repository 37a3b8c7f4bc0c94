"""Evaluates an instruction's semantics whole, for all the threads or warps that issue it at once.

Each loop whose iterations are independent, or only sum into an element, becomes an axis of NumPy
arrays, and a sum of products becomes a matrix product. Other loops run in Python. Axis 0 of every
array counts the issuers.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from warploom import ir
from warploom.errors import SimulationError
from warploom.ir import walk
from warploom.ir.exprs import arithmetic_type
from warploom.ir.simplify import linear
from warploom.lower.inline import inline_calls
from warploom.sim.pycode import Writer, as_tuple, stored_value

Axes = tuple[int, ...]
# Above this many multiply-adds BLAS wakes its threads, which costs more than a tile does.
_LARGEST_PRODUCT = 2**18
_REDUCERS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}


class OperandAccess(Protocol):
    """An operand where it lives. Its values have the shape (issuers, *shape)."""

    shape: tuple[int, ...]

    def read(self, mask: np.ndarray | None = None) -> np.ndarray: ...
    def gather(self, indices: Sequence[Any], mask: Any) -> np.ndarray: ...
    def write(self, values: np.ndarray, mask: np.ndarray | None) -> None: ...


class OperandValues:
    """A buffer of the semantics. Its operand is read only if its old values are needed."""

    def __init__(
        self, tile: OperandAccess | None, shape: Sequence[int], dtype: ir.DType, count: int
    ):
        self._tile, self._shape, self._kind = tile, (count, *shape), dtype.numpy
        self._values: Any = None if tile else np.zeros(self._shape, self._kind)
        self._changed: Any = False  # True for all elements, or a mask
        self._complete = tile is None

    def _current(self) -> np.ndarray:
        if not self._complete:
            assert self._tile is not None
            if self._values is None:
                self._values = self._tile.read()
            else:
                rest = ~self._changed
                self._values[rest] = self._tile.read(rest)[rest]
            self._complete = True
        return self._values

    def _key(self, indices: Sequence[Any], rank: int) -> tuple[Any, ...]:
        return (np.arange(self._shape[0]).reshape(-1, *[1] * rank), *indices)

    def _spread(self, axes: Axes, rank: int) -> list[int]:
        shape = [self._shape[0], *[1] * rank]
        for axis, extent in zip(axes, self._shape[1:], strict=True):
            shape[axis] = extent
        return shape

    def load_all(self, axes: Axes, order: Axes, rank: int) -> np.ndarray:
        """Each dimension runs along one of `axes`; `order` sorts them."""
        return self._current().transpose(order).reshape(self._spread(axes, rank))

    def store_all(self, axes: Axes, order: Axes, rank: int, values: Any) -> None:
        self._values = np.empty(self._shape, self._kind)
        spread = np.broadcast_to(values, self._spread(axes, rank))
        target = self._values.transpose(order)
        target[...] = spread.reshape(target.shape)
        self._changed = self._complete = True

    def load(self, indices: Sequence[Any], mask: Any, rank: int) -> np.ndarray:
        if self._tile is not None and self._values is None:
            return self._tile.gather(self._key(indices, rank), mask)
        return self._current()[self._key([np.where(mask, i, 0) for i in indices], rank)]

    def store(self, indices: Sequence[Any], mask: Any, rank: int, values: Any) -> None:
        *key, values, mask = np.broadcast_arrays(*self._key(indices, rank), values, mask)
        chosen = tuple(part[mask] for part in key)
        if self._changed is False:
            self._changed = np.zeros(self._shape, bool)
        fresh = self._values is None
        self._values = np.zeros(self._shape, self._kind) if fresh else self._values.copy()
        self._values[chosen] = values[mask]
        if self._changed is not True:
            self._changed[chosen] = True

    def finish(self) -> None:
        if self._tile is not None and self._changed is not False:
            self._tile.write(self._values, None if self._changed is True else self._changed)


class Semantics:
    """An instruction's loops, compiled to NumPy.

    `evaluate(count, *arguments)` takes an `OperandValues` or a number for each parameter of `proc`.
    """

    def __init__(self, proc: ir.Proc) -> None:
        self.proc = inline_calls(proc)
        writer = _SemanticsWriter(self.proc)
        self.rank = writer.rank
        self.evaluate: Callable[..., None] = writer.compiled("semantics")


@functools.lru_cache(maxsize=4096)
def semantics_of(instr: ir.Instr) -> Semantics:
    assert instr.semantics is not None
    return Semantics(instr.semantics())


class _SemanticsWriter(Writer):
    def __init__(self, proc: ir.Proc) -> None:
        super().__init__()
        self.name, self.facts, self.rank = proc.name, ir.Facts.of(proc), _depth(proc.body)
        self.axes: dict[ir.Var, tuple[int, int]] = {}  # a loop's axis and extent
        self.mask = "True"
        names = [self.bind(item.name) for item in (*proc.params, *proc.sizes)]
        with self.nested(f"def semantics(count, {', '.join(names)})"):
            self.block(proc.body)

    def block(self, block: ir.Block) -> None:
        for stmt in block:
            match stmt:
                case ir.For():
                    self.loop(stmt)
                case ir.If(condition, body, otherwise):
                    holds = self.fresh()
                    self.line(f"{holds} = {self.expr(condition)}")
                    for test, branch in ((holds, body), (f"({holds} ^ True)", otherwise)):
                        if branch:
                            self.guarded(test, branch)
                case ir.Let(var, value):
                    self.bind(var.name, self.expr(value))
                case ir.Alloc(buffer):
                    made = self.call(
                        OperandValues,
                        "None",
                        f"{buffer.extents}",
                        self.refer(buffer.dtype),
                        "count",
                    )
                    self.bind(buffer.name, made)
                case ir.Store():
                    self.store(stmt)
                case _:
                    message = f"the semantics of `{self.name}` must be plain loops."
                    raise SimulationError(ir.located(message, stmt.source))

    def guarded(self, condition: str, body: ir.Block) -> None:
        mask = self.fresh()
        self.line(f"{mask} = {self.mask} & {condition}")
        with self.nested(f"if {self.call(np.count_nonzero, mask)}"), self.masked(mask):
            self.block(body)

    @contextlib.contextmanager
    def masked(self, mask: str) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer

    def loop(self, loop: ir.For) -> None:
        if isinstance(loop.extent, ir.Const) and (_sums(loop) or self.is_parallel(loop)):
            axis, extent = len(self.axes) + 1, loop.extent.value
            shape = [-1 if other == axis else 1 for other in range(self.rank + 1)]
            self.bind(loop.var.name, self.refer(np.arange(extent, dtype=np.int32).reshape(shape)))
            self.axes[loop.var] = axis, extent
            self.block(loop.body if extent > 0 else ())
            del self.axes[loop.var]
            return
        index, count = self.bind(loop.var.name), self.expr(loop.extent)
        with self.nested(f"for {index} in range({self.call(np.max, count)})"):
            if isinstance(loop.extent, ir.Const):
                self.block(loop.body)
            else:
                self.guarded(f"({index} < {count})", loop.body)

    def is_parallel(self, loop: ir.For) -> bool:
        """Whether, in each buffer that it writes, one index tells its iterations apart."""
        stmts = list(walk.statements(loop.body))
        if any(isinstance(stmt, ir.Alloc) for stmt in stmts):
            return False
        nodes = [n for stmt in stmts for e in walk.own_exprs(stmt) for n in walk.subexprs(e)]
        accesses = [node for node in (*stmts, *nodes) if isinstance(node, ir.Store | ir.Load)]
        for buffer in walk.written(loop.body):
            places = [access.indices for access in accesses if access.buffer == buffer]
            dims = [set(map(self.facts.expand, dim)) for dim in zip(*places, strict=True)]
            if not any(len(dim) == 1 and self.determines(dim.pop(), loop.var) for dim in dims):
                return False
        return True

    def determines(self, index: ir.Expr, var: ir.Var) -> bool:
        terms, reach = linear(index)[0], 0.0
        for term, scale in sorted(terms.items(), key=lambda pair: abs(pair[1])):
            if not isinstance(term, ir.Var) or abs(scale) <= reach:
                return False
            low, high = self.facts.bounds(term)
            reach += abs(scale) * (high - low)
        return var in terms

    def whole(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> str | None:
        """The arguments of `load_all`, if the indices are loops that sweep the buffer."""
        found = [self.axes.get(index) if isinstance(index, ir.Var) else None for index in indices]
        axes = tuple(
            f[0] for f, n in zip(found, buffer.shape, strict=True) if f and ir.Const(f[1]) == n
        )
        if len(set(axes)) < len(indices):
            return None
        order = (0, *sorted(range(1, len(axes) + 1), key=lambda dim: axes[dim - 1]))
        return f"{axes}, {order}, {self.rank}"

    def access(self, verb: str, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], *more: str) -> str:
        slot, rest = self.variables[buffer.name], "".join(f", {text}" for text in more)
        some = f"{slot}.{verb}({self.tuple_of(indices)}, {self.mask}, {self.rank}{rest})"
        if (whole := self.whole(buffer, indices)) is None:
            return some
        every = f"{slot}.{verb}_all({whole}{rest})"
        return every if self.mask == "True" else f"({every} if {self.mask} is True else {some})"

    def store(self, store: ir.Store) -> None:
        used = {var for index in store.indices for var in walk.variables(self.facts.expand(index))}
        summed = [pair for var, pair in self.axes.items() if var not in used]
        if summed:
            assert store.reduce is not None
            total = ir.Var(self.fresh("total"), store.value.dtype)
            self.bind(total.name, self.reduction(store.reduce, store.value, summed))
            store = ir.Store(store.buffer, store.indices, total, store.reduce)
        value = self.fresh()
        self.line(f"{value} = {self.expr(stored_value(store))}")
        self.line(self.access("store", store.buffer, store.indices, value))

    def reduction(self, kind: str, value: ir.Expr, summed: list[tuple[int, int]]) -> str:
        shape = tuple(dict(summed).get(axis, 1) for axis in range(self.rank + 1))
        axes = as_tuple([str(axis) for axis, _ in summed])
        match value:
            case ir.Op("mul", (a, b)) if kind == "add" and value.dtype.is_float:
                return self.call(_contracted, self.expr(a), self.expr(b), axes, f"{shape}")
        terms = (self.refer(value.dtype.numpy), self.expr(value))
        return self.call(_reduced, self.refer(_REDUCERS[kind]), *terms, axes, f"{shape}")

    def expr(self, expr: ir.Expr) -> str:
        match expr:
            case ir.Load(buffer, indices):
                return self.access("load", buffer, indices)
            case ir.Op("select", (condition, yes, no), dtype):
                holds = self.fresh()
                args = [f"({holds} := {self.expr(condition)})"]
                for test, branch in ((holds, yes), (f"({holds} ^ True)", no)):
                    with self.masked(f"({self.mask} & {test})"):
                        args.append(self.expr(branch))
                return self.operation("select", dtype, dtype, args)
        return super().expr(expr)


def _depth(block: ir.Block) -> int:
    inner = (isinstance(s, ir.For) + _depth(body) for s in block for body in walk.blocks(s))
    return max(inner, default=0)


def _sums(loop: ir.For) -> bool:
    """Whether a nest of fixed loops only reduces, into elements that this loop does not choose."""
    stmt: ir.Stmt = loop
    inner = set()
    while isinstance(stmt, ir.For) and len(stmt.body) == 1 and isinstance(stmt.extent, ir.Const):
        inner.add(stmt.var)
        stmt = stmt.body[0]
    if not isinstance(stmt, ir.Store) or not stmt.reduce:
        return False
    nodes = [node for expr in walk.own_exprs(stmt) for node in walk.subexprs(expr)]
    chosen = {var for index in stmt.indices for var in walk.variables(index)}
    return (
        loop.var not in chosen
        and chosen & inner <= set(stmt.indices)
        and stmt.buffer.dtype == arithmetic_type(stmt.buffer.dtype)
        and not any(isinstance(node, ir.Load) and node.buffer == stmt.buffer for node in nodes)
    )


def _reduced(how: np.ufunc, kind: np.dtype, terms: Any, axes: Axes, shape: Axes) -> np.ndarray:
    spread = np.broadcast_to(terms, np.broadcast_shapes(np.shape(terms), shape))
    return how.reduce(spread, axes, kind, keepdims=True)


def _contracted(a: Any, b: Any, axes: Axes, shape: Axes) -> np.ndarray:
    """The sum of `a * b` along `axes`."""
    if any(np.ndim(x) == 0 or any(x.shape[n] != shape[n] for n in axes) for x in (a, b)):
        return _reduced(np.add, a.dtype, a * b, axes, shape)
    free = [n for n in range(len(shape)) if n not in axes]
    batch = [n for n in free if a.shape[n] == b.shape[n]]
    rows = [n for n in free if a.shape[n] > b.shape[n]]
    columns = [n for n in free if a.shape[n] < b.shape[n]]
    sizes = [1 if n in axes else max(a.shape[n], b.shape[n]) for n in range(len(shape))]
    count, m, n = (math.prod(sizes[axis] for axis in group) for group in (batch, rows, columns))
    left = a.transpose(*batch, *rows, *axes, *columns).reshape(count, m, -1)
    right = b.transpose(*batch, *axes, *columns, *rows).reshape(count, 1, -1, n)
    while m % 2 == 0 and m * right[0].size > _LARGEST_PRODUCT:
        m //= 2
    product = left.reshape(count, -1, m, left.shape[-1]) @ right
    order = [*batch, *rows, *columns, *axes]
    return product.reshape([sizes[axis] for axis in order]).transpose(np.argsort(order))
