"""What both families do with a call's operands before their own launch."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from warploom.ir.dtypes import u32
from warploom.library import Gpu, Plan, Scalar, Step, Strided
from warploom.library.launching import has_dependent_launch, step
from warploom.library.repack import repack, repack_us
from warploom.operators.matmul.kernels.joined import BIASES, parts
from warploom.operators.quantized.kernels.conversions import GatherColumns
from warploom.operators.quantized.packing import PARTS, Packed
from warploom.operators.quantized.problem import QuantizedLinear
from warploom.tile.epilogue import Epilogue, EpilogueOperands


def epilogue_of(problem: QuantizedLinear) -> Epilogue:
    return Epilogue(problem.out, problem.activation, problem.epilogue)


def weight_of(operands: Mapping[str, Strided], prefix: str = "") -> Packed:
    codes, scales, zeros = (operands.get(prefix + name) for name in Packed._fields)
    assert codes is not None
    return Packed(replace(codes, dtype=u32), scales, zeros)


def weights_of(operands: Mapping[str, Strided]) -> tuple[Packed, ...]:
    """One weight, or several that are joined."""
    return tuple(weight_of(operands, prefix) for prefix in PARTS if f"{prefix}codes" in operands)


def straddles(problem: QuantizedLinear, operands: Mapping[str, Strided], outputs: int) -> bool:
    """Whether a block of so many `outputs` would need two joined weights, side by side."""
    widths = [weight.codes.shape[2] for weight in weights_of(operands)]
    return problem.activation != "swiglu" and any(width % outputs for width in widths[:-1])


def plan_apart(
    problem: QuantizedLinear,
    operands: Mapping[str, Strided],
    plan: Callable[[QuantizedLinear, Mapping[str, Strided]], Plan],
) -> Plan:
    """A product for each of the joined weights."""
    plans, start, d = [], 0, operands["d"]
    for weight, bias in zip(weights_of(operands), BIASES, strict=False):
        n = weight.codes.shape[2]
        columns = replace(d, shape=(problem.m, n), offset=d.offset + start * d.strides[1])
        own = {"x": operands["x"], "d": columns, "bias": operands.get(bias)} | weight._asdict()
        plans.append(plan(replace(problem, n=n), {name: x for name, x in own.items() if x}))
        start += n
    return Plan(tuple(step for each in plans for step in each.steps), plans[0].scratch_bytes)


def epilogue_operands(operands: Mapping[str, Strided]) -> EpilogueOperands:
    """In the shapes that a batch of one matmul has."""
    c, scale_a, scale_b = map(operands.get, ("c", "scale_a", "scale_b"))
    return EpilogueOperands(
        d=operands["d"].with_axis(0, 1),
        c=c and c.with_axis(0, 1),
        biases=tuple(bias.with_axis(0, 1) for bias in parts(operands, BIASES).values()),
        scale_a=scale_a and scale_a.with_axis(0, 1).with_axis(2, 1),
        scale_b=scale_b and scale_b.with_axis(0, 1).with_axis(0, 1),
        alpha=Scalar("alpha"),
        beta=c and Scalar("beta"),
    )


def copies_tokens(problem: QuantizedLinear) -> bool:
    return problem.k > 0 and (problem.act_order or problem.unaligned)


def copy_us(problem: QuantizedLinear, gpu: Gpu) -> float:
    return repack_us(4 * problem.m * problem.k, gpu) if copies_tokens(problem) else 0.0


def tokens_of(problem: QuantizedLinear, operands: Mapping[str, Strided]) -> Strided:
    """X as the main kernel reads it: in aligned rows, and in the weight's order."""
    if copies_tokens(problem) or not problem.k:
        return Strided.packed("tokens" if problem.k else "x", problem.dtype, problem.m, problem.k)
    return operands["x"]


def plan_with(
    main: tuple[Step, ...], problem: QuantizedLinear, operands: Mapping[str, Strided], gpu: Gpu
) -> Plan:
    """The main launches, after the copy that `tokens_of` may stand for."""
    if not copies_tokens(problem):
        return Plan(main)
    x, tokens = operands["x"], tokens_of(problem, operands)
    if problem.act_order:
        gather = GatherColumns(has_dependent_launch(gpu))
        copy = step(gather, x=x, order=operands["order"], out=tokens)
    else:
        copy = repack(x, tokens, gpu)
    return Plan((copy, *main), {"tokens": problem.m * problem.k * problem.dtype.size_bytes})
