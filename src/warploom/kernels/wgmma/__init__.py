"""The wgmma family: every GEMM and convolution that runs on Hopper's tensor cores."""

import dataclasses
import functools
from collections.abc import Mapping

from warploom.errors import Error
from warploom.kernels.operands import packed_operands
from warploom.kernels.plan import Plan, Strided
from warploom.kernels.wgmma.cost import time_us
from warploom.kernels.wgmma.forms import Form, form_of
from warploom.kernels.wgmma.launches import Settings, launch_of, plan_of, settings_of
from warploom.kernels.wgmma.space import settings_for
from warploom.problems import Config, Conv2d, Dot, Gpu, Matmul, Problem

_DEFAULTS = dataclasses.asdict(Settings())
_ALWAYS_NAMED = ("tile_m", "tile_n", "stages")


def candidates(problem: Problem, gpu: Gpu, split_k: int) -> list[Config]:
    try:
        served, form = _packed_form(problem, gpu)
    except Error:
        return []
    return [config_of(settings) for settings in settings_for(served, form, gpu, split_k)]


def estimate(problem: Problem, config: Config, gpu: Gpu) -> float:
    served, form = _packed_form(problem, gpu)
    return time_us(served, form, launch_of(served, form, settings_of(config), gpu), gpu)


def plan(problem: Problem, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    served, _ = _packed_form(problem, gpu)
    form = form_of(served, operands)
    return plan_of(served, operands, form, launch_of(served, form, settings_of(config), gpu), gpu)


def config_of(settings: Settings) -> Config:
    values = {name: getattr(settings, name) for name in _DEFAULTS}
    named = {k: v for k, v in values.items() if v != _DEFAULTS[k] or k in _ALWAYS_NAMED}
    return Config.of("wgmma", **named)


@functools.lru_cache(256)
def _packed_form(problem: Problem, gpu: Gpu) -> tuple[Matmul | Conv2d, Form]:
    if isinstance(problem, Dot):
        raise Error("the wgmma family serves GEMMs and convolutions.")
    if gpu.capability != (9, 0):
        raise Error(f"wgmma needs Hopper, and the {gpu.name} is {gpu.target}.")
    if problem.flops == 0:
        raise Error("there is nothing to multiply.")
    return problem, form_of(problem, packed_operands(problem))
