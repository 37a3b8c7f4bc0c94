"""Products whose B is up to four separate weights side by side, such as a layer's Q, K and V.

The problem is that of the total width. The operands "b", "b1", "b2" and "b3" hold the weights, and
"bias", "bias1" and so on their biases. With a gated activation there are two weights of one width.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from warploom.ir.dtypes import f32
from warploom.library.plan import Plan, Step, Strided
from warploom.library.problem import TMA_ALIGNMENT_BYTES
from warploom.operators.matmul.problem import Matmul

T = TypeVar("T")

WEIGHTS = ("b", "b1", "b2", "b3")
BIASES = ("bias", "bias1", "bias2", "bias3")


def parts(named: Mapping[str, T], names: Sequence[str]) -> dict[str, T]:
    """Those of `names` that are present, in order."""
    return {name: named[name] for name in names if name in named}


def widths(operands: Mapping[str, Strided]) -> tuple[int, ...]:
    """The columns of each weight, or nothing if B is one array."""
    weights = parts(operands, WEIGHTS).values()
    return tuple(weight.shape[2] for weight in weights) if len(weights) > 1 else ()


def is_regular(problem: Matmul, operands: Mapping[str, Strided], multiple: int) -> bool:
    """Whether the weights are aligned, contiguous along K, and meet at multiples of `multiple`."""
    aligned = problem.trans_b and "b" not in (problem.unaligned or "")
    one_type = len({bias.dtype for bias in parts(operands, BIASES).values()}) <= 1
    even = all(width % multiple == 0 for width in widths(operands)[:-1])
    return aligned and one_type and even and 0 not in widths(operands)


def plan_apart(
    problem: Matmul,
    operands: Mapping[str, Strided],
    plan: Callable[[Matmul, Mapping[str, Strided]], Plan],
    gate: Callable[[Strided], Step],
) -> Plan:
    """A product for each weight, where no kernel takes them together.

    A gated problem's products write float32 scratch, and `gate(sums)` makes the output from that.
    """
    gated, whole = problem.activation == "swiglu", operands["d"]
    scratch_bytes: dict[str, int] = {}
    if gated:
        whole = Strided.packed("gate and value", f32, problem.batch, problem.m, problem.n)
        scratch_bytes[whole.base] = problem.batch * whole.strides[0] * f32.size_bytes
        problem = replace(problem, activation=None, epilogue=None, out=f32)

    steps: list[Step] = []
    start = 0
    for weight, bias, width in zip(WEIGHTS, BIASES, widths(operands), strict=False):
        d = replace(whole, shape=(*whole.shape[:2], width), offset=whole.offset + start)
        own = {"a": operands["a"], "b": operands[weight], "d": d}
        own |= {"bias": operands[bias]} if bias in operands else {}
        unaligned = (problem.unaligned or "").replace("d", "")
        unaligned += "d" * (d.vector_bytes() < TMA_ALIGNMENT_BYTES)
        part = plan(replace(problem, n=width, unaligned=unaligned), own)
        steps += part.steps
        for name, size in part.scratch_bytes.items():  # each product is done with it in its turn
            scratch_bytes[name] = max(size, scratch_bytes.get(name, 0))
        start += width
    return Plan((*steps, gate(whole)) if gated else tuple(steps), scratch_bytes)
