"""A loop whose condition is known only when the kernel runs."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from warploom import ir
from warploom.errors import Error
from warploom.ir import walk
from warploom.ir.dtypes import boolean
from warploom.lang.builder import current, here
from warploom.lang.constructs import alloc
from warploom.lang.control_flow import watch_loop
from warploom.lang.values import unwrap


def while_(condition: Callable[[], Any]) -> Iterator[None]:
    """`for _ in while_(lambda: count[()] < n):` repeats its body while the condition holds.

    Each thread tests it before each iteration. It may use atomics and shuffles.
    """
    if not callable(condition):
        raise Error(
            "wl.while_ tests its condition again and again, so it takes a function: "
            "`for _ in wl.while_(lambda: count[()] < n):`."
        )
    builder, source = current(), here()
    depth = builder.open_block(source)
    test = _traced(condition)
    steps = builder.close_block(depth)

    loads = [step for step in steps if isinstance(step, ir.Let) and step.var in builder.snapshots]
    going = None
    if len(loads) == len(steps):
        for load in reversed(loads):
            test = walk.substitute_expr(test, {load.var: load.value})
    else:  # the condition has statements of its own, which run before the loop and end its body
        builder.statements.extend(steps)
        going = alloc(boolean, name="going").view.buffer
        builder.statements.append(ir.Store(going, (), test, source=source))
        test = ir.Load(going, ())

    depth, check = builder.open_block(source), watch_loop(sys._getframe(1))
    yield
    check()
    if going is not None:
        again = _traced(condition)
        builder.statements.append(ir.Store(going, (), again, source=source))
    body = builder.close_block(depth)
    builder.statements.append(ir.While(test, body, source=source))


def _traced(condition: Callable[[], Any]) -> ir.Expr:
    test = ir.as_expr(unwrap(condition()))
    if test.dtype is not boolean:
        raise Error(f"the condition of wl.while_ is a comparison, and this one is {test.dtype}.")
    if test == ir.as_expr(True):
        raise Error("this wl.while_ never ends: its condition is true whatever the kernel does.")
    return test
