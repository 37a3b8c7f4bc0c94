"""The skinny GEMM, with its norm."""

from collections.abc import Mapping

from warploom.errors import Error
from warploom.library import Config, Gpu, Plan, Scalar, Strided
from warploom.library.launching import Contiguous
from warploom.operators.decoding.normed.problem import NormedLinear
from warploom.operators.matmul.kernels import joined, skinny


class _Skinny:
    def candidates(self, problem: NormedLinear, gpu: Gpu, split_k: int) -> list[Config]:
        return skinny.candidates(problem.product, gpu, split_k)

    def variants(self, problem: NormedLinear, config: Config, gpu: Gpu) -> list[Config]:
        return skinny.variants(problem.product, config, gpu)

    def estimate(self, problem: NormedLinear, config: Config, gpu: Gpu) -> float:
        if gpu.capability < (9, 0):
            raise Error("this card cannot multiply pairs of bf16.")
        return skinny.time_us(skinny.demands(problem.product, config, gpu, normed=True))

    def plan(
        self, problem: NormedLinear, config: Config, operands: Mapping[str, Strided], gpu: Gpu
    ) -> Plan:
        if joined.widths(operands) and not skinny.joins(problem.product, config, operands):
            raise Error("a block of this configuration would read columns of two weights.")
        norm = skinny.RowNorm(Contiguous(operands["gain"]), Scalar("eps"))
        return skinny.plan(problem.product, config, operands, gpu, norm)


FAMILIES = {"thin": _Skinny()}
