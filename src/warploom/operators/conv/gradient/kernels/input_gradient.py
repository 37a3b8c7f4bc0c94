"""The families of the input gradient: convolution's, on the phases that `phases.py` describes."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from warploom.errors import Error
from warploom.library import Config, Gpu, Plan, Strided
from warploom.operators.conv import kernels
from warploom.operators.conv.gradient.kernels import phase_gemm, phases
from warploom.operators.conv.gradient.kernels.composing import (
    Composition,
    Convolution,
    split_option,
    with_option,
)
from warploom.operators.conv.gradient.problem import InputGradient
from warploom.operators.matmul.kernels import wgmma
from warploom.operators.matmul.kernels.canonical import CanonicalForm, canonical_form
from warploom.operators.matmul.kernels.wgmma.cost import time_us
from warploom.operators.matmul.kernels.wgmma.demands import demands_of
from warploom.operators.matmul.kernels.wgmma.launches import launch_of, plan_of, settings_of
from warploom.operators.matmul.kernels.wgmma.space import settings_for

_FEW_CHANNELS, _MANY_PHASES = 32, 16


@dataclass(frozen=True)
class Phased:
    """A configuration is `forward`'s, and serves every phase. `merge=True` merges the phases."""

    forward: Any

    def candidates(self, problem: InputGradient, gpu: Gpu, split_k: int) -> list[Config]:
        found = []
        for merge in (False, True) if _may_merge(problem) else (False,):
            with contextlib.suppress(Error):
                parts = sorted(_packed(problem, merge).convolutions, key=lambda p: p.problem.flops)
                for part in parts[:1] + parts[1:][-1:]:  # the shortest and the longest
                    configs = self._candidates(part, gpu, split_k)
                    found += [with_option(config, "merge", merge) for config in configs]
        return list(dict.fromkeys(found)) or [Config("plain")] * (self is FAMILIES["plain"])

    def estimate(self, problem: InputGradient, config: Config, gpu: Gpu) -> float:
        merge, inner = split_option(config, "merge")
        whole = _packed(problem, merge)
        return whole.copies_us(gpu) + sum(self._estimate(p, inner, gpu) for p in whole.convolutions)

    def plan(
        self, problem: InputGradient, config: Config, operands: Mapping[str, Strided], gpu: Gpu
    ) -> Plan:
        merge, inner = split_option(config, "merge")
        whole = (phases.merged if merge else phases.by_phase)(problem, operands)
        return whole.plan(lambda part: self._plan(part, inner, gpu), gpu)

    def _candidates(self, part: Convolution, gpu: Gpu, split_k: int) -> list[Config]:
        return self.forward.candidates(part.problem, gpu, split_k)

    def _estimate(self, part: Convolution, config: Config, gpu: Gpu) -> float:
        return self.forward.estimate(part.problem, config, gpu)

    def _plan(self, part: Convolution, config: Config, gpu: Gpu) -> Plan:
        self._estimate(part, config, gpu)
        return self.forward.plan(part.problem, config, part.operands, gpu)


class PhasedWgmma(Phased):
    """It reads the filters where they lie, and writes each phase straight to its pixels.

    With `one_launch=True` the phases share a launch, if the operands are stored to suit.
    """

    def candidates(self, problem: InputGradient, gpu: Gpu, split_k: int) -> list[Config]:
        found = super().candidates(problem, gpu, split_k)
        with contextlib.suppress(Error):
            found += [with_option(c, "one_launch") for c in phase_gemm.candidates(problem, gpu)]
        return found

    def estimate(self, problem: InputGradient, config: Config, gpu: Gpu) -> float:
        one_launch, inner = split_option(config, "one_launch")
        return (phase_gemm.estimate if one_launch else super().estimate)(problem, inner, gpu)

    def variants(self, problem: InputGradient, config: Config, gpu: Gpu) -> list[Config]:
        one_launch, inner = split_option(config, "one_launch")
        if one_launch:
            return [with_option(c, "one_launch") for c in phase_gemm.variants(problem, inner, gpu)]
        merge, inner = split_option(config, "merge")
        return [
            with_option(each, "merge", merge)
            for part in _packed(problem, merge).convolutions[-1:]
            for each in wgmma.variants(part.problem, inner, gpu, _form(part, gpu))
        ]

    def plan(
        self, problem: InputGradient, config: Config, operands: Mapping[str, Strided], gpu: Gpu
    ) -> Plan:
        one_launch, inner = split_option(config, "one_launch")
        if one_launch:
            with contextlib.suppress(Error):
                return phase_gemm.plan(problem, inner, operands, gpu)
        return super().plan(problem, inner, operands, gpu)

    def _candidates(self, part: Convolution, gpu: Gpu, split_k: int) -> list[Config]:
        return list(
            map(wgmma.config_of, settings_for(part.problem, _form(part, gpu), gpu, split_k))
        )

    def _estimate(self, part: Convolution, config: Config, gpu: Gpu) -> float:
        form = _form(part, gpu)
        launch = launch_of(part.problem, form, settings_of(config), gpu)
        return time_us(demands_of(part.problem, form, launch, gpu))

    def _plan(self, part: Convolution, config: Config, gpu: Gpu) -> Plan:
        form = canonical_form(*part, as_stored=True)
        launch = wgmma.nearest_launch(part.problem, form, settings_of(config), gpu)
        return plan_of(*part, form, launch, gpu)


def _form(part: Convolution, gpu: Gpu) -> CanonicalForm:
    wgmma.require_hopper(gpu)
    return _stored_form(part.problem, tuple(part.operands.items()))


@functools.lru_cache(256)
def _stored_form(problem: Any, operands: tuple[tuple[str, Strided], ...]) -> CanonicalForm:
    return canonical_form(problem, dict(operands), as_stored=True)


@functools.lru_cache(256)
def _packed(problem: InputGradient, merge: bool) -> Composition:
    return (phases.merged if merge else phases.by_phase)(problem, problem.operands())


def _may_merge(problem: InputGradient) -> bool:
    narrow = problem.in_channels // problem.groups <= _FEW_CHANNELS
    many = problem.stride[0] * problem.stride[1] > _MANY_PHASES
    return narrow or many or problem.filter == problem.stride


FAMILIES = {
    name: (PhasedWgmma if family is wgmma else Phased)(family)
    for name, family in kernels.FAMILIES.items()
}
