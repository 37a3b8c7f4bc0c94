"""Layouts made from other layouts, and the walk over the elements that one thread holds."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from warploom import ir, lang
from warploom.lower.fragments import thread_digit

Digits = Sequence[ir.Digit]
# Strides for a new register digit, which `packed` puts below or above those that exist.
INNERMOST, OUTERMOST = 0, 2**31


def packed(dims: Sequence[Digits], replicas: Digits) -> ir.Layout:
    """The layout with these digits, whose registers keep their order and close their gaps."""
    places = [(d, p) for d, dim in enumerate(dims) for p in range(len(dim))][::-1]
    result, stride = [list(dim) for dim in dims], 1
    for d, p in sorted(places, key=lambda at: dims[at[0]][at[1]].stride):
        if (digit := dims[d][p]).axis == "register":
            result[d][p] = digit._replace(stride=stride)
            stride *= digit.extent
    return ir.Layout(result, sorted(replicas, key=lambda digit: -digit.stride))


def reduced(layout: ir.Layout, axes: Collection[int]) -> ir.Layout:
    """The layout of a reduction's result: each thread that held part of a line has a copy."""
    kept = [dim for axis, dim in enumerate(layout.dims) if axis not in axes]
    dropped = on_threads([digit for axis in axes for digit in layout.dims[axis]])
    return packed(kept or [()], [*layout.replicas, *dropped])


def on_threads(digits: Digits) -> list[ir.Digit]:
    return [digit for digit in digits if digit.axis == "thread"]


def count(digits: Digits) -> int:
    return math.prod(digit.extent for digit in digits)


def thread_number(digits: Digits) -> lang.Value:
    """This thread's value of the number that these thread digits spell."""
    number: ir.Expr = ir.Const(0)
    for digit in digits:
        number = number * digit.extent + thread_digit(digit)
    return lang.Value(number)


def registers_of(fragment: ir.Buffer, dtype: ir.DType | None = None) -> lang.Array:
    """This thread's part of a fragment, as a local buffer indexed by register position."""
    assert fragment.layout is not None
    dtype = dtype or fragment.dtype
    length = fragment.layout.span("register") * fragment.dtype.size_bytes // dtype.size_bytes
    whole = lang.Array(ir.View.whole(fragment))
    return lang.alloc(dtype, length, over=whole, name=f"{fragment.name}_registers")


def first_indices(dims: Sequence[Digits]) -> list[lang.Value]:
    """Those of the element in this thread's first register."""
    firsts = []
    for dim in dims:
        index: ir.Expr = ir.Const(0)
        for digit in dim:
            index = index * digit.extent + (thread_digit(digit) if digit.axis == "thread" else 0)
        firsts.append(lang.Value(index))
    return firsts


def held_registers(
    dims: Sequence[Digits], axis: int = 0, step: int = 1
) -> Iterator[tuple[lang.Value, list[lang.Value]]]:
    """An unrolled loop over a thread's elements: each one's register, and offsets from the first.

    It takes `step` at a time along `axis`, whose last digit must be of registers if that is not 1.
    """
    steps = {(axis, len(dims[axis]) - 1): step} if dims else {}
    extents = {
        f"part_{d}_{p}": digit.extent // steps.get((d, p), 1)
        for d, dim in enumerate(dims)
        for p, digit in enumerate(dim)
        if digit.axis == "register"
    }
    for counters in lang.loops("unroll", **(extents or {"part": 1})):
        values: Any = iter(counters if isinstance(counters, tuple) else [counters])
        register, offsets = lang.Value(ir.Const(0)), []
        for d, dim in enumerate(dims):
            offset = lang.Value(ir.Const(0))
            for p, digit in enumerate(dim):
                value = next(values) * steps.get((d, p), 1) if digit.axis == "register" else 0
                register += value * digit.stride
                offset = offset * digit.extent + value
            offsets.append(offset)
        yield register, offsets


def held_elements(dims: Sequence[Digits]) -> Iterator[tuple[lang.Value, list[lang.Value]]]:
    """Like `held_registers`, with each element's indices."""
    for register, offsets in held_registers(dims):
        yield register, [a + b for a, b in zip(first_indices(dims), offsets, strict=True)]


def within(view: ir.View, indices: dict[int, Any]) -> lang.Value:
    """Whether these indices, by axis, miss the padding that lowering gave the fragment."""
    inside = lang.Value(ir.as_expr(True))
    for axis, index in indices.items():
        if view.extents[axis] < view.buffer.extents[axis]:
            inside &= index < view.extents[axis]
    return inside
