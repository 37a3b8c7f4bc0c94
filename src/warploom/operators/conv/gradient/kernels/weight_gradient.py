"""The families of the weight gradient."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from warploom.errors import Error
from warploom.library import Config, Gpu, Plan, Strided
from warploom.operators.conv import kernels
from warploom.operators.conv.gradient.kernels import direct, window_gemm
from warploom.operators.conv.gradient.kernels.composing import Composition, convolution
from warploom.operators.conv.gradient.problem import WeightGradient


@dataclass(frozen=True)
class Exchanged:
    """A forward family, on the convolution of `x` by `dy` with images and channels exchanged."""

    forward: Any

    def candidates(self, problem: WeightGradient, gpu: Gpu, split_k: int) -> list[Config]:
        try:
            (part,) = _exchanged(problem, problem.operands()).convolutions
        except Error:
            return []
        return self.forward.candidates(part.problem, gpu, split_k)

    def estimate(self, problem: WeightGradient, config: Config, gpu: Gpu) -> float:
        whole = _exchanged(problem, problem.operands())
        return whole.copies_us(gpu) + self.forward.estimate(
            whole.convolutions[0].problem, config, gpu
        )

    def plan(
        self, problem: WeightGradient, config: Config, operands: Mapping[str, Strided], gpu: Gpu
    ) -> Plan:
        whole = _exchanged(problem, operands)
        return whole.plan(
            lambda part: self.forward.plan(part.problem, config, part.operands, gpu), gpu
        )


def _exchanged(problem: WeightGradient, operands: Mapping[str, Strided]) -> Composition:
    if problem.groups > 1 or not problem.flops:
        raise Error("images and channels are exchanged only with one group, and some images.")
    whole = Composition()
    x, w, d = (operands[name].permuted(3, 1, 2, 0) for name in ("x", "dy", "dw"))
    origin = [-pad for pad in problem.padding]
    copied = whole.copies.copied
    part = convolution(
        copied(x), copied(w), d, origin, stride=problem.dilation, dilation=problem.stride
    )
    if part is None:
        raise Error("no window lies over the image.")
    whole.convolutions.append(part)
    return whole


FAMILIES = {
    "wgmma": window_gemm,
    "mma": Exchanged(kernels.FAMILIES["mma"]),
    "plain": Exchanged(kernels.FAMILIES["plain"]),
    "direct": direct,
}
