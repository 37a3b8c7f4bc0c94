"""Atomic operations on one element of global or shared memory.

Each takes the element as a view, `x[i, ...]`. `order` and `scope` are those of PTX. A release
publishes what this thread has done or knows of to whoever later acquires the element, and
"relaxed" orders nothing. The scope names the threads that may use the element at the same time.
"""

import functools
from typing import Any

from warploom import ir, lang
from warploom.errors import Error
from warploom.ir.dtypes import bf16, f16, f32, i32, i64, u32, u64
from warploom.ir.instr import Scope
from warploom.isa.barriers import in_cluster
from warploom.isa.declare import Instruction, Selection, control, require_views

_WORDS = (i32, u32, i64, u64, f32)
_SCOPES = {"block": "cta", "cluster": "cluster", "device": "gpu"}
_ORDERS = {"load": ("acquire", "relaxed"), "store": ("release", "relaxed")}
_UPDATE_ORDERS = ("acq_rel", "acquire", "release", "relaxed")
_INPUTS = {
    "load": (),
    "cas": ("expected", "value"),
    **dict.fromkeys(("store", "add", "max", "min", "exchange"), ("value",)),
}
# The NaN that beats every number, when floats are compared by their bits.
WINNING_NAN = {"max": 0x7FFFFFFF, "min": 0xFFFFFFFF}


def atomic_add(element: Any, value: Any, order: str = "acq_rel", scope: str | None = None) -> Any:
    """Adds `value`, and returns what the element held. A float sum depends on the order."""
    return _fetch("add", element, order, scope, value=value)


def atomic_max(element: Any, value: Any, order: str = "acq_rel", scope: str | None = None) -> Any:
    """Keeps the larger, and returns what the element held. A `value` that is NaN wins."""
    return _fetch("max", element, order, scope, value=value)


def atomic_min(element: Any, value: Any, order: str = "acq_rel", scope: str | None = None) -> Any:
    """Keeps the smaller, and returns what the element held. A `value` that is NaN wins."""
    return _fetch("min", element, order, scope, value=value)


def atomic_exchange(
    element: Any, value: Any, order: str = "acq_rel", scope: str | None = None
) -> Any:
    """Stores `value`, and returns what the element held."""
    return _fetch("exchange", element, order, scope, value=value)


def atomic_cas(
    element: Any, expected: Any, value: Any, order: str = "acq_rel", scope: str | None = None
) -> Any:
    """Stores `value` if the element has the bits of `expected`. Returns what it held."""
    return _fetch("cas", element, order, scope, expected=expected, value=value)


def atomic_load(element: Any, order: str = "acquire", scope: str | None = None) -> Any:
    """Reads an element that other threads may be updating."""
    return _fetch("load", element, order, scope)


def atomic_store(
    element: Any, value: Any, order: str = "release", scope: str | None = None
) -> None:
    """Writes an element that other threads may be reading or updating atomically."""
    atomic(element, value=value, operation="store", order=order, scope=scope)


def _fetch(operation: str, element: Any, order: str, scope: str | None, **inputs: Any) -> Any:
    require_views(f"atomic_{operation}", element=getattr(element, "view", element))
    shape = _result_shape(element.dtype)
    old = lang.alloc(element.dtype, *shape, name="old")
    atomic(element, **inputs, old=old, operation=operation, order=order, scope=scope)
    return old[(0,) * len(shape)]


def _result_shape(dtype: ir.DType) -> tuple[int, ...]:
    """An instruction writes whole registers, so a 16-bit result comes twice."""
    return (2,) if dtype.size_bytes == 2 else ()


@Instruction
def atomic(
    element: Any, *, operation: str, order: str, scope: Any = None, **operands: Any
) -> Selection:
    """The instruction behind `wl.atomic_add` and the rest, which writes to a local `old`."""
    if operation not in _INPUTS:
        raise Error(f"an atomic operation is one of {', '.join(_INPUTS)}, not {operation!r}.")
    name = f"atomic_{operation}"
    require_views(name, element=element)
    space, remote = element.buffer.space, element.rank is not None
    if element.dims or space not in ("global", "shared"):
        raise Error(f"{name} takes one element of global or shared memory, as x[i, ...].")
    types = (*_WORDS, f16, bf16) if operation == "add" else _WORDS
    if element.dtype not in types:
        raise Error(f"{name} takes {', '.join(map(str, types))}, and this is {element.dtype}.")
    orders = _ORDERS.get(operation, _UPDATE_ORDERS)
    if order not in orders:
        raise Error(f"the order of {name} is one of {', '.join(orders)}, not {order!r}.")
    if scope is None:
        scope = "device" if space == "global" else "cluster" if remote else "block"
    if scope not in _SCOPES:
        raise Error(f"the scope of {name} is one of {', '.join(_SCOPES)}, not {scope!r}.")
    instr = _atomic(operation, element.dtype, space, remote, order, scope)
    names = [port.name for port in instr.ports[1:]]
    if set(operands) != set(names):
        raise Error(f"{name} takes {' and '.join(names)} by name.")
    return instr, (element, *(operands[name] for name in names))


@functools.cache
def _atomic(
    operation: str, dtype: ir.DType, space: ir.Space, remote: bool, order: str, scope: Scope
) -> ir.Instr:
    reads, writes = operation != "store", operation != "load"
    ports = [
        ir.Port("element", dtype, (space,), (), reads, writes, remote=remote),
        *(ir.Port(name, dtype, keyword=True) for name in _INPUTS[operation]),
    ]
    if reads:
        shape = _result_shape(dtype)
        ports.append(ir.Port("old", dtype, ("local",), shape, False, True, keyword=True))
    qualifiers = f"{order}.{_SCOPES[scope]}.{space}{'::cluster' * remote}"
    text = _ptx(operation, dtype, qualifiers, "[element]" if remote else "[$element]")
    needs_hopper = remote or scope == "cluster" or dtype == bf16
    return control(
        "atomic",
        f"{{ {in_cluster('element')}\n{text} }}" if remote else text,
        *ports,
        options={"operation": operation, "order": order, "scope": scope},
        scope=scope,
        needs=ir.Needs("sm_90", (7, 8)) if needs_hopper else ir.Needs(),
    )


def _ptx(operation: str, dtype: ir.DType, qualifiers: str, place: str) -> str:
    bits, atom = 8 * dtype.size_bytes, f"atom.{qualifiers}"
    match operation:
        case "load":
            return f"ld.{qualifiers}.b{bits} $old, {place};"
        case "store":
            return f"st.{qualifiers}.b{bits} {place}, $value;"
        case "exchange":
            return f"{atom}.exch.b{bits} $old, {place}, $value;"
        case "cas":
            return f"{atom}.cas.b{bits} $old, {place}, $expected, $value;"
        case "add" if bits == 16:
            return (
                f"{{ .reg .b16 held; {atom}.add.noftz.{dtype} held, {place}, $value;\n"
                "mov.b32 $old, {held, held}; }"
            )
        case "add":
            return f"{atom}.add.{'f' if dtype.is_float else 'u'}{bits} $old, {place}, $value;"
        case _ if dtype.is_integer:
            sign = "s" if dtype.kind == "int" else "u"
            return f"{atom}.{operation}.{sign}{bits} $old, {place}, $value;"
    # The hardware has no float maximum. Positive floats order as signed integers do, and negative
    # ones as unsigned integers in reverse.
    reverse = "min" if operation == "max" else "max"
    return (
        "{ .reg .pred is_nan, negative; .reg .b32 bits, held;\n"
        "mov.b32 bits, $value; testp.notanumber.f32 is_nan, $value;\n"
        f"selp.b32 bits, {WINNING_NAN[operation]:#x}, bits, is_nan;\n"
        "setp.lt.s32 negative, bits, 0;\n"
        f"@!negative {atom}.{operation}.s32 held, {place}, bits;\n"
        f"@negative {atom}.{reverse}.u32 held, {place}, bits;\n"
        "mov.b32 $old, held; }"
    )
