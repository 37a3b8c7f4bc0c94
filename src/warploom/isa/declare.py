"""How instructions are declared, ours and users' alike."""

import dataclasses
import functools
import inspect
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from warploom import ir, lang
from warploom.errors import Error
from warploom.ir.dtypes import as_dtype
from warploom.ir.instr import UNIT_THREADS, AssemblyOperand, Unit
from warploom.ir.walk import own_exprs, statements, subexprs, written
from warploom.isa import encoding, fragments
from warploom.isa.targets import parse_target
from warploom.lang.constructs import call
from warploom.lang.values import unwrap

Selection = tuple[ir.Instr, Sequence[Any]]
_IMAGE = ("N", "H", "W", "C")  # the shape, in the semantics, of a port that takes a whole image


class Instruction:
    """What a kernel calls. Its operands' types and shapes select one `ir.Instr` of a family."""

    def __init__(self, select: Callable[..., Selection]) -> None:
        self._select = select
        functools.update_wrapper(self, select)

    def __repr__(self) -> str:
        return f"<instruction {self._select.__name__}>"

    def select(self, *args: Any, **options: Any) -> ir.Call:
        """The call for these views and expressions. Raises `Error` if no member takes them."""
        try:
            inspect.signature(self._select).bind(*args, **options)
        except TypeError as error:
            raise Error(f"{self._select.__name__}: {error}.") from None
        instr, operands = self._select(*args, **options)
        typed = tuple(map(_typed, operands, instr.ports))
        instr.check(typed)
        return ir.Call(instr, typed)

    def __call__(self, *args: Any, **options: Any) -> None:
        chosen = self.select(*map(_lowered, args), **{k: _lowered(v) for k, v in options.items()})
        call(chosen.callee, chosen.args)


def _lowered(value: Any) -> Any:
    return value.view if isinstance(value, lang.Array) else unwrap(value)


def _typed(operand: Any, port: ir.Port) -> ir.View | ir.Expr:
    if isinstance(operand, ir.View):
        return operand
    if isinstance(operand, str):
        advice = " Make one with isa.cache_policy." * (port.name == "policy")
        raise Error(f"`{port.name}` cannot be the text {operand!r}.{advice}")
    expr = ir.as_expr(operand)
    if port.spaces or (expr.dtype.is_float and not port.dtype.is_float):
        return expr  # the port's check refuses it
    return ir.cast(expr, port.dtype)


def require_views(instruction: str, **operands: Any) -> None:
    for name, operand in operands.items():
        if not isinstance(operand, ir.View):
            raise Error(
                f"{instruction}: `{name}` must be a slice of a buffer, and it is a number. "
                "Write x[i, ...] to pass one element."
            )


def semantics(function: Callable[..., None], ports: Sequence[ir.Port]) -> Callable[[], ir.Proc]:
    """Traces `function`, when first asked, with a parameter for each port that it names."""

    @functools.cache
    def trace() -> ir.Proc:
        named = {port.name: port for port in ports}
        used = [named[name] for name in inspect.signature(function).parameters]
        return lang.kernel(function).trace(*map(_parameter_type, used))

    return trace


def _parameter_type(port: ir.Port) -> lang.Tensor | ir.DType:
    if not port.spaces:
        return port.dtype
    return lang.Tensor(
        port.dtype, _IMAGE if port.shape is None else port.shape, space=port.spaces[0]
    )


def copy_semantics(ports: Sequence[ir.Port]) -> Callable[[], ir.Proc]:
    """The semantics of an instruction that moves the port `src` to the port `dst`."""

    def copy(dst: lang.Array, src: lang.Array) -> None:
        for index in every_index(dst):
            dst[index] = src[index]

    return semantics(copy, ports)


def every_index(array: lang.Array) -> Iterable[Any]:
    """Traced loops over all of an array, which may be one element."""
    extents = {f"i{dim}": extent for dim, extent in enumerate(array.shape)}
    return lang.loops("serial", **extents) if extents else [()]


def spelled(
    template: str, ports: Sequence[ir.Port], tiles: Mapping[str, ir.Layout] | None = None
) -> Callable[[ir.Site], list[ir.Assembly]]:
    """The encoder of PTX whose operands are plain: numbers, registers and contiguous memory.

    `$name` is a port, and `$name_rank` the block that a remote view lies in.
    """

    def encode(site: ir.Site) -> list[ir.Assembly]:
        operands: dict[str, AssemblyOperand] = dict(site.scalars)
        for port in ports:
            view = site.views.get(port.name)
            if view is None:
                continue
            if view.buffer.space in ("local", "fragment"):
                tile = (tiles or {}).get(port.name)
                operands[port.name] = encoding.registers(
                    view, site.facts, tile, port.reads, port.writes
                )
                continue
            encoding.require_contiguous(view, site.facts)
            encoding.require_aligned(view, site.facts, port.alignment_bytes)
            operands[port.name] = encoding.address(view)
            if view.rank is not None:
                operands[f"{port.name}_rank"] = view.rank
        return [ir.Assembly(template, operands)]

    return encode


def control(name: str, template: str, *ports: ir.Port, **fields: Any) -> ir.Instr:
    """An instruction that orders and signals. Its effect is its name unless one is given."""
    fields.setdefault("effect", name)
    return ir.Instr(f"isa.{name}", ports, spelled(template, ports), **fields)


def operand(
    dtype: Any,
    *shape: int,
    space: ir.Space = "local",
    layout: ir.Layout | None = None,
    alignment_bytes: int | None = None,
) -> "OperandType":
    """An array operand of a user's instruction.

    A "local" operand or a "fragment", which needs its `layout`, reaches the PTX as registers. A
    "shared" or "global" one is contiguous, and reaches it as an address.
    """
    kind = as_dtype(dtype)
    if (space == "fragment") != (layout is not None) or (layout and layout.shape != shape):
        raise Error("a fragment operand, and no other, takes a layout of its own shape.")
    return OperandType(kind, shape, space, layout, alignment_bytes or kind.size_bytes)


class OperandType:
    def __init__(
        self,
        dtype: ir.DType,
        shape: tuple[int, ...],
        space: ir.Space,
        layout: ir.Layout | None,
        alignment_bytes: int,
    ) -> None:
        self.type = lang.tensor(dtype, *shape, space=space)
        self.layout, self.alignment_bytes = layout, alignment_bytes

    def port(self, buffer: ir.Buffer, reads: bool, writes: bool) -> ir.Port:
        dictate = fragments.repeated(self.layout) if self.layout else None
        return ir.Port(
            buffer.name, buffer.dtype, (buffer.space,), buffer.extents, reads, writes, dictate,
            self.alignment_bytes,
        )  # fmt: skip


def instruction(
    ptx: str, *, unit: Unit = "thread", chip: str = "sm_80", ptx_version: tuple[int, int] = (7, 0)
) -> Callable[[Callable[..., None]], Instruction]:
    """Declares an instruction that completes at once. The decorated function gives its semantics.

    Each parameter is annotated with an `isa.operand` or a dtype, and is `$name` in the `ptx`.
    All threads of the `unit` issue it together. The simulator runs the semantics, `tensorize`
    matches it, and the compiler emits the PTX for targets with the `chip` and `ptx_version`.
    """
    if unit not in UNIT_THREADS:
        raise Error(f"an instruction's unit is one of {tuple(UNIT_THREADS)}, not {unit!r}.")
    if not isinstance(ptx, str):
        raise Error('give an instruction its PTX: @isa.instruction("popc.b32 $out, $x;").')
    if not isinstance(ptx_version, tuple) or list(map(type, ptx_version)) != [int, int]:
        raise Error(f"a PTX version is a pair such as (8, 0), not {ptx_version!r}.")
    needs = ir.Needs(parse_target(chip).chip, ptx_version)

    def declare(function: Callable[..., None]) -> Instruction:
        notes = inspect.get_annotations(function, eval_str=True)
        kinds = {name: notes.get(name) for name in inspect.signature(function).parameters}
        for name, kind in kinds.items():
            if not isinstance(kind, OperandType | ir.DType):
                raise Error(f"annotate `{name}` with isa.operand(...) or a dtype.")
        text = string.Template(ptx)
        if not text.is_valid() or not set(text.get_identifiers()) <= set(kinds):
            raise Error(f"each $name in the PTX must be one of the parameters {tuple(kinds)}.")
        proc = lang.kernel(function).trace(*(getattr(k, "type", k) for k in kinds.values()))
        ports = tuple(_port(proc, p, k) for p, k in zip(proc.params, kinds.values(), strict=True))
        tiles = {n: k.layout for n, k in kinds.items() if isinstance(k, OperandType) and k.layout}
        # The PTX may write only some registers, or only sometimes, so the rest must be kept.
        encode = spelled(ptx, [dataclasses.replace(port, reads=True) for port in ports], tiles)
        instr = ir.Instr(proc.name, ports, encode, lambda: proc, unit=unit, needs=needs)

        @functools.wraps(function)
        def select(*args: Any, **named: Any) -> Selection:
            return instr, inspect.signature(function).bind(*args, **named).args

        return Instruction(select)

    return declare


def _port(proc: ir.Proc, param: ir.Buffer | ir.Var, kind: Any) -> ir.Port:
    if isinstance(param, ir.Var):
        return ir.Port(param.name, param.dtype)
    stmts = list(statements(proc.body))
    loads = [node for stmt in stmts for expr in own_exprs(stmt) for node in subexprs(expr)]
    reads = any(isinstance(node, ir.Load) and node.buffer == param for node in loads) or any(
        isinstance(stmt, ir.Store) and stmt.buffer == param and stmt.reduce for stmt in stmts
    )
    return kind.port(param, reads, param in written(proc.body))
