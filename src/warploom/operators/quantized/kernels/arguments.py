"""What both families do with a call's operands before their own launch."""

from collections.abc import Mapping
from dataclasses import replace

from warploom.ir.dtypes import u32
from warploom.library import Gpu, Plan, Scalar, Step, Strided
from warploom.library.launching import has_dependent_launch, step
from warploom.library.repack import repack, repack_us
from warploom.operators.quantized.kernels.conversions import GatherColumns
from warploom.operators.quantized.packing import Packed
from warploom.operators.quantized.problem import QuantizedLinear
from warploom.tile.epilogue import Epilogue, EpilogueOperands


def epilogue_of(problem: QuantizedLinear) -> Epilogue:
    return Epilogue(problem.out, problem.activation, problem.epilogue)


def weight_of(operands: Mapping[str, Strided], prefix: str = "") -> Packed:
    codes, scales, zeros = (operands.get(prefix + name) for name in Packed._fields)
    assert codes is not None
    return Packed(replace(codes, dtype=u32), scales, zeros)


def epilogue_operands(operands: Mapping[str, Strided]) -> EpilogueOperands:
    """In the shapes that a batch of one matmul has."""
    c, bias, scale_a, scale_b = map(operands.get, ("c", "bias", "scale_a", "scale_b"))
    return EpilogueOperands(
        d=operands["d"].with_axis(0, 1),
        c=c and c.with_axis(0, 1),
        biases=(bias.with_axis(0, 1),) if bias else (),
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
