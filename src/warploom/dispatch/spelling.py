"""A problem in a few words, for messages and tables."""

from warploom.library import Problem
from warploom.library.problem import spell_pair
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul


def spell(problem: Problem) -> str:
    """For instance "matmul 48x768x320 bf16 nt bias". A product's sizes are row-major MxNxK."""
    match problem:
        case Matmul() as p:
            words = [
                f"{p.m}x{p.n}x{p.k}",
                p.batch != 1 and f"batch={p.batch}",
                p.a if p.a == p.b else f"{p.a}*{p.b}",
                p.out != p.a and f"out={p.out}",
                "nt"[p.trans_a] + "nt"[p.trans_b],
                *_scales(p),
                p.fast_accumulate and "fast_accumulate",
                *_tail(p),
                p.training and f"training={p.training}",
                p.unaligned and f"unaligned={p.unaligned}",
            ]
        case Conv2d() as p:
            words = [
                f"{p.batch}x{p.size[0]}x{p.size[1]}x{p.in_channels}",
                f"to {p.out_channels}",
                f"filter={p.filter[0]}x{p.filter[1]}",
                p.stride != (1, 1) and f"stride={spell_pair(p.stride)}",
                p.padding != (0, 0) and f"padding={spell_pair(p.padding)}",
                p.extra_padding != (0, 0) and f"extra_padding={spell_pair(p.extra_padding)}",
                p.dilation != (1, 1) and f"dilation={spell_pair(p.dilation)}",
                p.groups != 1 and f"groups={p.groups}",
                p.dtype,
                p.out != p.dtype and f"out={p.out}",
                not p.channels_last and "nchw",
                *_tail(p),
            ]
        case Dot() as p:
            words = [
                f"{p.m}x{p.k}",
                p.a if p.a == p.b else f"{p.a}*{p.b}",
                p.out.name != "f32" and f"out={p.out}",
                *_scales(p),
                p.unaligned and f"unaligned={p.unaligned}",
            ]
    return " ".join(str(word) for word in (problem.op, *words) if word)


def _scales(problem: Matmul | Dot) -> list[object]:
    if problem.scale_a != problem.scale_b:
        return [f"scale={problem.scale_a},{problem.scale_b}"]
    return [problem.scale_a != "none" and f"scale={problem.scale_a}"]


def _tail(problem: Matmul | Conv2d) -> list[object]:
    return [
        problem.bias and "bias",
        problem.residual and "residual",
        problem.activation,
        problem.epilogue and "epilogue",
    ]
