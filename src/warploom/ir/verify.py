"""The rules that every `Proc` obeys, whoever built it."""

from warploom.errors import Error
from warploom.ir.dtypes import boolean, i32
from warploom.ir.exprs import Buffer, Const, Expr, Load, Op, Var, arithmetic_type
from warploom.ir.stmts import (
    Alloc,
    Block,
    Call,
    Elements,
    For,
    Grid,
    If,
    Let,
    Proc,
    Role,
    Stmt,
    Store,
    View,
    While,
    located,
)
from warploom.ir.walk import blocks, bound_names, inputs, own_exprs, statements, views

Scope = dict[str, Buffer | Var]
ESCAPED = (
    "is used outside the loop or block that made it. A traced loop's body runs once in Python, so "
    "a Python variable cannot carry a value out of it: keep the value in a buffer from wl.alloc."
)


def verify(proc: Proc) -> None:
    """Raises `Error`, with the source line, at the first rule that `proc` breaks."""
    outer = (*proc.params, *proc.sizes)
    scope: Scope = {param.name: param for param in outer}
    if len(scope) < len(outer):
        names = [param.name for param in outer]
        twice = next(name for name in names if names.count(name) > 1)
        raise Error(f"`{twice}` names two different parameters or sizes of `{proc.name}`.")
    if proc.grid:
        _check_grid(proc.grid, scope)
    _Checker(proc, set(scope)).block(proc.body, scope, inside=None)


def _check_spaces(call: Call, passed: dict[str, Buffer]) -> None:
    """A procedure takes slices of any space, unless it hands them on to an instruction."""
    callee = call.callee
    slots = callee.params if isinstance(callee, Proc) else callee.ports
    given = {
        slot.name: passed.get(arg.buffer.name, arg.buffer)
        for slot, arg in zip(slots, call.args, strict=True)
        if isinstance(arg, View)
    }
    if isinstance(callee, Proc):
        for stmt in statements(callee.body):
            if isinstance(stmt, Call):
                _check_spaces(stmt, given)
        return
    for port in callee.ports:
        if (buffer := given.get(port.name)) and buffer.space not in port.spaces:
            raise Error(
                f"{callee.name}: `{port.name}` must be in {' or '.join(port.spaces)} memory, and "
                f"`{buffer.name}` is {buffer.space}."
            )


def _check_grid(grid: Grid, scope: Scope) -> None:
    if not 1 <= len(grid.blocks) <= 3:
        raise Error(f"a grid has one, two or three dimensions, not {len(grid.blocks)}.")
    if min(grid.threads, grid.cluster, grid.blocks_per_sm) < 1:
        raise Error("threads, cluster and blocks_per_sm must each be at least 1.")
    if grid.persistent and len(grid.blocks) > 1:
        raise Error("a persistent grid has one dimension.")
    for extent in grid.blocks:
        if not all(
            isinstance(node, Var) and node.name in scope and not node.dtype.is_float
            for node in inputs(extent)
        ):
            raise Error("the host computes the grid, from sizes and integer parameters alone.")


class _Checker:
    def __init__(self, proc: Proc, taken: set[str]) -> None:
        self.grid, self.taken = proc.grid, taken

    def block(self, block: Block, outer: Scope, inside: Stmt | None) -> None:
        scope = dict(outer)
        for stmt in block:
            try:
                self.statement(stmt, scope, inside)
            except Error as error:
                raise Error(located(str(error), stmt.source)) from None
            inner = dict(scope) if blocks(stmt) else scope
            match stmt:
                case For(var) | Let(var):
                    inner[var.name] = var
                case Elements(indices):
                    inner.update((var.name, var) for var in indices)
                case Alloc(buffer):
                    inner[buffer.name] = buffer
            for body in blocks(stmt):
                self.block(body, inner, stmt)

    def statement(self, stmt: Stmt, scope: Scope, inside: Stmt | None) -> None:
        for name in bound_names(stmt):
            _require(name not in self.taken, f"the name `{name}` is bound twice.")
            self.taken.add(name)
        for expr in own_exprs(stmt):
            self.expr(expr, scope)
        for view in views(stmt):
            _check_access(view.buffer, view.origin, scope)
        match stmt:
            case For(_, extent, _, kind):
                _require(extent.dtype == i32, f"a loop's extent is i32, not {extent.dtype}.")
                if kind in ("unroll", "vector"):
                    _require(
                        isinstance(extent, Const), f"a loop of kind {kind} has a fixed extent."
                    )
                elif kind != "serial":
                    _require(not self.grid, f"a kernel with isa.launch binds no loop to {kind}.")
            case If(condition):
                _require(condition.dtype is boolean, "wl.when takes a comparison, not a number.")
            case While(condition):
                _require(condition.dtype is boolean, "wl.while_ takes a comparison, not a number.")
            case Let(var, value):
                _require(var.dtype == value.dtype, f"`{var.name}` is not of its value's type.")
            case Elements(_, view):
                _require(view.buffer.space == "fragment", "isa.elements takes a fragment.")
            case Role():
                self.role(stmt, inside)
            case Alloc(buffer):
                _check_alloc(buffer, scope)
            case Store(buffer, indices, value, reduce):
                _check_access(buffer, indices, scope)
                _require(not buffer.constant, f"`{buffer.name}` is declared constant.")
                wanted = arithmetic_type(buffer.dtype) if reduce else buffer.dtype
                _require(value.dtype == wanted, f"a {value.dtype} is stored where {wanted} goes.")
            case Call(Proc() as callee, args):
                _require(len(args) == len(callee.params), f"wrong arguments for `{callee.name}`.")
                _check_spaces(stmt, {})
            case Call(callee, args) if not isinstance(callee, Proc):
                callee.check(args)
                for port, arg in zip(callee.ports, args, strict=True):
                    if port.writes and isinstance(arg, View):
                        _require(
                            not arg.buffer.constant, f"`{arg.buffer.name}` is declared constant."
                        )

    def expr(self, expr: Expr, scope: Scope) -> None:
        for node in inputs(expr):
            match node:
                case Var() if scope.get(node.name) is not node:
                    raise Error(f"`{node.name}` {ESCAPED}")
                case Load():
                    _check_access(node.buffer, node.indices, scope)
                case Op() if not self.grid:
                    raise Error(f"{node.kind} needs a grid: call isa.launch first.")

    def role(self, role: Role, inside: Stmt | None) -> None:
        if self.grid is None:
            raise Error("a role needs a grid: call isa.launch first.")
        warps, total = role.warps, self.grid.threads // 32
        _require(inside is None, "a role stands at the top level of its kernel.")
        _require(
            warps.step == 1 and 0 <= warps.start < warps.stop <= total,
            f"the role {role.name!r} takes {warps}, and the block has warps 0 to {total - 1}.",
        )
        _require(
            role.registers is None or warps.start % 4 == warps.stop % 4 == 0,
            f"registers are set for whole warpgroups of 4 warps, and {role.name!r} takes {warps}.",
        )


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise Error(message)


def _check_access(buffer: Buffer, indices: tuple[Expr, ...], scope: Scope) -> None:
    known = scope.get(buffer.name)
    if known is not buffer and known != buffer:
        raise Error(f"`{buffer.name}` is used outside the block that allocated it.")
    if len(indices) != len(buffer.shape):
        raise Error(f"`{buffer.name}` takes {len(buffer.shape)} indices, not {len(indices)}.")
    for index in indices:
        if not index.dtype.is_integer:
            raise Error(f"an index of `{buffer.name}` is {index.dtype}, not an integer.")


def _check_alloc(buffer: Buffer, scope: Scope) -> None:
    name, layout = buffer.name, buffer.layout
    sizes = [extent.value for extent in buffer.shape if isinstance(extent, Const)]
    _require(all(size > 0 for size in sizes), f"`{name}` needs positive sizes.")
    if buffer.dtype.kind == "barrier":
        _require(buffer.space == "shared", f"`{name}`: an mbarrier lives in shared memory.")
    if buffer.over is not None:
        under = scope.get(buffer.over)
        spaces = (buffer.space, getattr(under, "space", None))
        _require(
            spaces in (("shared", "shared"), ("local", "local"), ("local", "fragment")),
            f"`{name}` is {spaces[0]}, and cannot lie over a {spaces[1]} buffer.",
        )
    if layout is not None:
        _require(layout.shape == buffer.extents, f"`{name}` has a layout of {layout.shape}.")
        axes = {digit.axis for dim in (*layout.dims, layout.replicas) for digit in dim}
        allowed = {"thread", "register"} if buffer.space == "fragment" else {"memory"}
        _require(axes <= allowed, f"a {buffer.space} layout has only {sorted(allowed)} digits.")
        _require(layout.is_one_to_one(), f"the layout of `{name}` puts two elements in one place.")
