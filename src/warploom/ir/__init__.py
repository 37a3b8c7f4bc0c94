"""The one intermediate representation: frozen nodes, and functions over them."""

from warploom.ir.dtypes import DType
from warploom.ir.exprs import (
    Address,
    Buffer,
    Const,
    Expr,
    Load,
    Op,
    Space,
    Var,
    as_expr,
    cast,
    ceil_div,
    const,
    op,
)
from warploom.ir.inlining import in_bounds
from warploom.ir.instr import Assembly, Im2col, Instr, Needs, Port, Registers, Site, TensorMap
from warploom.ir.layout import Digit, Layout
from warploom.ir.printer import print_block, print_expr, print_proc, print_view
from warploom.ir.simplify import Facts
from warploom.ir.stmts import (
    Alloc,
    Block,
    Bound,
    Call,
    Elements,
    For,
    Grid,
    If,
    Let,
    LoopKind,
    Proc,
    Role,
    Source,
    Stmt,
    Store,
    View,
    While,
    located,
)
from warploom.ir.verify import verify

__all__ = [
    "Address", "Alloc", "Assembly", "Block", "Bound", "Buffer", "Call", "Const", "DType", "Digit",
    "Elements", "Expr", "Facts", "For", "Grid", "If", "Im2col", "Instr", "Layout", "Let", "Load",
    "LoopKind", "Needs", "Op", "Port", "Proc", "Registers", "Role", "Site", "Source", "Space",
    "Stmt", "Store", "TensorMap", "Var", "View", "While", "as_expr", "cast", "ceil_div", "const",
    "in_bounds", "located", "op", "print_block", "print_expr", "print_proc", "print_view", "verify",
]  # fmt: skip
