"""An instruction, declared once for matching, simulation and emission."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from warploom.errors import Error
from warploom.ir.dtypes import DType
from warploom.ir.exprs import Buffer, Expr, Space
from warploom.ir.layout import Layout
from warploom.ir.simplify import Facts
from warploom.ir.stmts import Proc, View

Unit = Literal["thread", "warp", "warpgroup"]
Completion = Literal["immediate", "mbarrier", "bulk_group", "wgmma_group", "cp_async_group"]
Scope = Literal["block", "cluster", "device"]
UNIT_THREADS = {"thread": 1, "warp": 32, "warpgroup": 128}


@dataclass(frozen=True, slots=True)
class Needs:
    """The oldest chip that has an instruction, and the PTX version that introduced it."""

    chip: str = "sm_80"
    ptx: tuple[int, int] = (7, 0)


@dataclass(frozen=True, slots=True)
class Port:
    """One operand: a view in one of `spaces`, or a scalar if there are none.

    `dictate` gives the layout that the instruction wants for a view's whole buffer. A port that
    `clips` may pass its buffer's edge, where it reads zero and drops writes. The view starts on a
    multiple of `alignment_bytes`: the launch demands that, unless the kernel has `tested` it. A
    `keyword` port is passed by name.
    """

    name: str
    dtype: DType
    spaces: tuple[Space, ...] = ()
    shape: tuple[int, ...] | None = ()  # None admits any
    reads: bool = True
    writes: bool = False
    dictate: Callable[[View], Layout] | None = None
    alignment_bytes: int = 1
    clips: bool = False
    remote: bool = False  # may lie in another block of the cluster
    keyword: bool = False
    tested: bool = False


@dataclass(frozen=True, slots=True)
class Registers:
    """32-bit registers of a local buffer or fragment, by number. 64-bit types take one each."""

    buffer: Buffer
    words: tuple[Expr, ...]
    reads: bool = True
    writes: bool = False


@dataclass(frozen=True, slots=True)
class Im2col:
    """How TMA walks an NHWC image. Pairs are (width, height), as the hardware orders them."""

    lower_corner: tuple[Expr, Expr]
    upper_corner: tuple[Expr, Expr]
    steps: tuple[Expr, Expr]


@dataclass(frozen=True, slots=True)
class TensorMap:
    """A TMA descriptor of `buffer`, whose dimensions `dims` and `box` list innermost first.

    With `im2col`, the box is (channels, pixels).
    """

    buffer: Buffer
    dims: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int
    im2col: Im2col | None = None


AssemblyOperand = Expr | Registers | TensorMap


@dataclass(frozen=True, slots=True)
class Assembly:
    """PTX in which `$name` stands for an operand. Several registers become a braced list."""

    template: str
    operands: Mapping[str, AssemblyOperand] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Site:
    """One call, as its encoder sees it: every buffer has its layout by now."""

    views: Mapping[str, View]
    scalars: Mapping[str, Expr]
    facts: Facts


@dataclass(frozen=True, eq=False, repr=False)
class Instr:
    """`name` and `options` spell a call in source: `name(ports..., option=value)`.

    `semantics` returns what it does to data, as loops whose parameters are named after ports.
    `effect` names what it does to barriers, groups and ordering, which loops cannot say.
    All threads of the `unit` issue it together. `encode` checks the operands' layouts, raising
    `Error`, and returns the PTX. With a `scope`, it accesses its first operand atomically, as
    the threads of that scope see it.
    """

    name: str
    ports: tuple[Port, ...]
    encode: Callable[[Site], Sequence[Assembly]]
    semantics: Callable[[], Proc] | None = None
    effect: str | None = None
    options: Mapping[str, object] = field(default_factory=dict)
    unit: Unit = "thread"
    completion: Completion = "immediate"
    proxy: Literal["generic", "async"] = "generic"
    needs: Needs = Needs()
    predicated: bool = False  # it stands alone in a branch, whose condition becomes its predicate
    scope: Scope | None = None

    def __repr__(self) -> str:
        return f"<instruction {self.name}>"

    def named(self, args: Sequence[View | Expr]) -> dict[str, View | Expr]:
        return {port.name: arg for port, arg in zip(self.ports, args, strict=True)}

    def check(self, args: Sequence[View | Expr]) -> None:
        """Refuses arguments of the wrong kind, space, type or shape."""
        if len(args) != len(self.ports):
            wanted = ", ".join(port.name for port in self.ports)
            raise Error(
                f"{self.name} takes {len(self.ports)} operands ({wanted}), not {len(args)}."
            )
        for port, arg in zip(self.ports, args, strict=True):
            if fault := _fault(port, arg):
                raise Error(f"{self.name}: `{port.name}` must be {fault}.")


def _fault(port: Port, arg: View | Expr) -> str | None:
    if not isinstance(arg, View):
        if port.spaces:
            return "a slice of a buffer, and it is a number"
        return None if arg.dtype == port.dtype else f"{port.dtype}, and it is {arg.dtype}"
    name = arg.buffer.name
    if not port.spaces:
        return f"a number, and it is a slice of `{name}`"
    if arg.buffer.space not in port.spaces:
        return f"in {' or '.join(port.spaces)} memory, and `{name}` is {arg.buffer.space}"
    if arg.dtype != port.dtype:
        return f"{port.dtype}, and `{name}` is {arg.dtype}"
    if port.shape is not None and arg.extents != port.shape:
        return f"of shape {port.shape}, and this slice of `{name}` is {arg.extents}"
    if arg.rank is not None and not port.remote:
        return "in this block's own shared memory"
    return None
