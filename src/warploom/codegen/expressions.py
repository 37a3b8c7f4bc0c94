"""Prints expressions, and the elements of buffers.

A thread's buffers are arrays of whole registers, so elements narrower than 32 bits are packed.
"""

from collections.abc import Collection, Mapping, Sequence

from warploom import ir
from warploom.codegen.helpers import Helpers
from warploom.codegen.spelling import Identifiers, c_type, literal
from warploom.ir import walk
from warploom.ir.dtypes import boolean, f32, i32, i64, u32
from warploom.ir.exprs import APPROXIMATIONS, COLLECTIVES, FLOAT_FUNCTIONS, ON_WORDS
from warploom.isa.encoding import layout_of
from warploom.lower import Lowered
from warploom.lower.fragments import register_index

# Each operator's symbol, and how tightly it binds.
_INFIX = {
    "or": ("|", 3),
    "xor": ("^", 4),
    "and": ("&", 5),
    "eq": ("==", 6),
    "ne": ("!=", 6),
    "lt": ("<", 7),
    "le": ("<=", 7),
    "shl": ("<<", 8),
    "shr": (">>", 8),
    "add": ("+", 9),
    "sub": ("-", 9),
    "mul": ("*", 10),
    "div": ("/", 10),
    "floordiv": ("/", 10),
    "mod": ("%", 10),
}
_UNARY = 11
_TRUNCATIONS = {"i64": "__float2ll_rz", "u64": "__float2ull_rz", "u32": "__float2uint_rz"}
_BUILT_IN_POSITIONS = {"block_index": "blockIdx", "grid_size": "gridDim"}


class Expressions:
    def __init__(self, lowered: Lowered, names: Identifiers, helpers: Helpers) -> None:
        self.names, self.helpers, self.target = names, helpers, lowered.target
        self.facts = ir.Facts.of(lowered.proc)
        self.positions: set[str] = set()  # those that the kernel has to define
        self.raw: Collection[str] = ()  # fragments whose wgmma results this statement may read
        allocs = (s.buffer for s in walk.statements(lowered.proc.body) if isinstance(s, ir.Alloc))
        self._buffers: Mapping[str, ir.Buffer] = {buffer.name: buffer for buffer in allocs}

    def text(self, expr: ir.Expr, binding: int = 0) -> str:
        return self._print(self.facts.simplify(expr), binding)

    def storage(self, buffer: ir.Buffer) -> tuple[str, ir.DType]:
        """The array that holds a local buffer or a fragment, and the type of its entries."""
        while buffer.over:
            buffer = self._buffers[buffer.over]
        return self.names.of(buffer.name), u32 if _per_word(buffer.dtype) > 1 else buffer.dtype

    def assignment(self, buffer: ir.Buffer, indices: Sequence[ir.Expr], value: ir.Expr) -> str:
        text, packed = self.text(value), _per_word(buffer.dtype)
        if buffer.space in ("global", "shared"):
            return f"{self._in_memory(buffer, indices)} = {text};"
        word, place = self._in_registers(buffer, indices)
        held = self.storage(buffer)[1]
        if packed == 1:
            return f"{word} = {_reinterpreted(text, buffer.dtype, held)};"
        insert = self.helpers.library(f"with_u{32 // packed}")
        merged = f"{insert}({_reinterpreted(word, held, u32)}, {self.text(place)}, {text})"
        return f"{word} = {_reinterpreted(merged, u32, held)};"

    def _in_memory(self, buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> str:
        if buffer.space == "global":
            pairs = zip(indices, buffer.element_strides, strict=True)
            offset = ir.as_expr(sum(ir.cast(index, i64) * stride for index, stride in pairs))
        else:
            layout, size = layout_of(buffer), buffer.dtype.size_bytes
            offset = ir.as_expr(layout.position(indices, "memory"))
            if layout.swizzle_bytes:
                line, within = offset // (128 // size), offset % (128 // size)
                key = line % (layout.swizzle_bytes // 16) * (16 // size)
                offset = line * (128 // size) + (within ^ key)
        return f"{self.names.of(buffer.name)}[{self.text(offset)}]"

    def _in_registers(self, buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> tuple[str, ir.Expr]:
        """The register, and the element's place in it."""
        if buffer.space == "fragment":
            index = register_index(buffer, indices, self.facts)
        else:
            index = ir.as_expr(layout_of(buffer).position(indices, "memory"))
        packed = _per_word(buffer.dtype)
        return f"{self.storage(buffer)[0]}[{self.text(index // packed)}]", index % packed

    def _load(self, buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> str:
        if buffer.space in ("global", "shared"):
            return self._in_memory(buffer, indices)
        word, place = self._in_registers(buffer, indices)
        held, packed = self.storage(buffer)[1], _per_word(buffer.dtype)
        if packed == 1:
            return _reinterpreted(word, held, buffer.dtype)
        shift = self.text(place * (32 // packed), _UNARY)
        return f"{c_type(buffer.dtype)}({_reinterpreted(word, held, u32)} >> {shift})"

    def _print(self, expr: ir.Expr, binding: int = 0) -> str:
        match expr:
            case ir.Const():
                text = literal(expr)
                return f"({text})" if text[0] == "-" and binding >= _UNARY else text
            case ir.Var(name):
                return self.names.of(name)
            case ir.Load(buffer, indices):
                return self._load(buffer, indices)
            case ir.Address(buffer) if buffer.space == "global":
                return f"i64({self.names.of(buffer.name)})"
            case ir.Address(buffer):
                return self.names.of(f"{buffer.name} address")
        assert isinstance(expr, ir.Op)
        text, level = self._operator(expr) or (self._function(expr), _UNARY + 1)
        return f"({text})" if level < binding else text

    def _operator(self, expr: ir.Op) -> tuple[str, int] | None:
        match expr:
            case ir.Op("select", (condition, yes, no)):
                parts = (self._print(part, 1) for part in (condition, yes, no))
                return "{} ? {} : {}".format(*parts), 0
            case ir.Op("neg" | "not" as kind, (value,), dtype):
                symbol = "-" if kind == "neg" else "!" if dtype is boolean else "~"
                return symbol + self._print(value, _UNARY + 1), _UNARY
            case ir.Op("and" | "or" as kind, (a, b), dtype) if dtype is boolean and _is_lazy(b):
                return self._infix(a, _INFIX[kind][0] * 2, b, 1 + (kind == "and"))
            case ir.Op("floordiv" | "mod" as kind, (a, b), dtype) if dtype.kind == "int":
                if not (isinstance(b, ir.Const) and b.value > 0 and b.value.bit_count() == 1):
                    return None
                if kind == "mod":
                    return self._infix(a, "&", b - 1, _INFIX["and"][1])
                return self._infix(a, ">>", ir.Const(b.value.bit_length() - 1), _INFIX["shr"][1])
            case ir.Op(kind, (a, b)) if kind in _INFIX:
                return self._infix(a, _INFIX[kind][0], b, _INFIX[kind][1])
        return None

    def _infix(self, a: ir.Expr, symbol: str, b: ir.Expr, level: int) -> tuple[str, int]:
        # Parenthesise the operands of shifts and bitwise operators, for the reader's sake.
        left, right = (_UNARY, _UNARY) if level in (3, 4, 5, 8) else (level, level + 1)
        return f"{self._print(a, left)} {symbol} {self._print(b, right)}", level

    def _function(self, expr: ir.Op) -> str:
        kind, dtype = expr.kind, expr.dtype
        if not expr.args:
            return self._position(kind)
        if kind == "cast":
            return self._converted(expr.args[0], dtype)
        if kind == "bitcast":
            return _reinterpreted(self._print(expr.args[0]), expr.args[0].dtype, dtype)
        args = [self._print(arg) for arg in expr.args]
        if kind in ("floordiv", "mod"):
            if all(self.facts.bounds(arg)[0] >= 0 for arg in expr.args):
                # Neither side is negative, and unsigned division takes fewer instructions.
                unsigned = f"u{8 * dtype.size_bytes}"
                both = f" {_INFIX[kind][0]} ".join(f"{unsigned}({arg})" for arg in args)
                return f"{c_type(dtype)}({both})"
            name = self.helpers.library(f"{kind}_{c_type(dtype)}")
        elif kind in ("min", "max"):
            name = self.helpers.library(f"{kind}imum") if dtype.is_float else kind
        elif kind == "abs":
            name = {f32: "fabsf", i32: "abs", i64: "llabs"}.get(dtype, "")
        elif kind in FLOAT_FUNCTIONS:
            name = "rintf" if kind == "round" else f"{kind}f"  # roundf takes ties away from 0
        elif kind == "lop3":
            table = expr.args[3]
            assert isinstance(table, ir.Const)
            name, args = self.helpers.lop3(table.value), args[:3]
        elif kind in APPROXIMATIONS + ON_WORDS:
            name = self.helpers.library(kind.replace(".", "_"))
        else:
            assert kind in COLLECTIVES, kind
            name, args = f"__{kind.replace('shuffle', 'shfl')}_sync", ["~0u", *args]
        return f"{name}({', '.join(args)})"

    def _position(self, kind: str) -> str:
        if kind[:-2] in _BUILT_IN_POSITIONS:
            return f"int({_BUILT_IN_POSITIONS[kind[:-2]]}.{kind[-1]})"
        if kind == "elect":
            if self.target.lack(ir.Needs("sm_90", (8, 0))):
                return f"({self._position('lane_index')} == 0)"
            return f"{self.helpers.library(kind)}()"
        self.positions.add(kind)
        return kind

    def _converted(self, value: ir.Expr, dtype: ir.DType) -> str:
        text, source = self._print(value), value.dtype
        if source.is_float and source != f32:
            return f"{self.helpers.library(f'from_{source}')}({text})"
        if dtype.is_float and dtype != f32:
            if isinstance(value, ir.Load) and value.buffer.name in self.raw:
                # ptxas moves a bare conversion up to the wgmma, and then serialises it (C7514).
                text = f"{self.helpers.library('unchanged')}({text})"
            text = f"{self.helpers.library(f'to_{dtype}')}({text})"
            return f"{dtype}({text})" if dtype.is_fp8 else text
        if source.is_float and dtype.is_integer:  # these saturate, where C++ leaves it undefined
            text = f"{_TRUNCATIONS.get(dtype.name, '__float2int_rz')}({text})"
        return f"{c_type(dtype)}({text})"


def _per_word(dtype: ir.DType) -> int:
    return 1 if dtype is boolean else max(1, 4 // dtype.size_bytes)


def _reinterpreted(text: str, source: ir.DType, dtype: ir.DType) -> str:
    if source == dtype:
        return text
    if dtype == f32:
        return f"__uint_as_float({text})"
    return f"{c_type(dtype)}({f'__float_as_uint({text})' if source == f32 else text})"


def _is_lazy(expr: ir.Expr) -> bool:
    """Whether some lanes may skip `expr`."""
    return not any(isinstance(n, ir.Op) and n.kind in COLLECTIVES for n in walk.subexprs(expr))
