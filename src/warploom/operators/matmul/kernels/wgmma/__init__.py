"""The wgmma family: every GEMM and convolution that runs on Hopper's tensor cores."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.library import Config, Gpu
from warploom.library.plan import Plan, Strided
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels import joined
from warploom.operators.matmul.kernels.canonical import CanonicalForm, canonical_form
from warploom.operators.matmul.kernels.wgmma import scheduled
from warploom.operators.matmul.kernels.wgmma.cost import time_us
from warploom.operators.matmul.kernels.wgmma.demands import Demands, demands_of
from warploom.operators.matmul.kernels.wgmma.launches import (
    MAX_GROUP,
    GemmLaunch,
    Settings,
    launch_of,
    plan_of,
    settings_of,
)
from warploom.operators.matmul.kernels.wgmma.space import realignments, settings_for
from warploom.operators.matmul.problem import Matmul

_DEFAULTS = dataclasses.asdict(Settings())
_ALWAYS_NAMED = ("tile_m", "tile_n", "stages")


def candidates(problem: Matmul | Conv2d, gpu: Gpu, split_k: int) -> list[Config]:
    try:
        form = _packed_form(problem, gpu, "")
    except Error:
        return []
    return [
        config_of(dataclasses.replace(settings, realign=realign) if realign else settings)
        for realign in realignments(problem, form)
        for settings in settings_for(problem, _packed_form(problem, gpu, realign), gpu, split_k)
    ]


def estimate(problem: Matmul | Conv2d, config: Config, gpu: Gpu) -> float:
    return time_us(demands(problem, config, gpu))


def demands(problem: Matmul | Conv2d, config: Config, gpu: Gpu) -> Demands:
    settings = settings_of(config)
    form = _packed_form(problem, gpu, settings.realign)
    return demands_of(problem, form, launch_of(problem, form, settings, gpu), gpu)


def joins(problem: Matmul, config: Config, operands: Mapping[str, Strided]) -> bool:
    """A tile may span several weights, if they meet between two of its groups of 8 lines."""
    return problem.b != f32 and joined.is_regular(problem, operands, 8)


def plan(
    problem: Matmul | Conv2d, config: Config, operands: Mapping[str, Strided], gpu: Gpu
) -> Plan:
    settings = settings_of(config)
    form = canonical_form(problem, operands, settings.realign)
    return plan_of(problem, operands, form, nearest_launch(problem, form, settings, gpu), gpu)


def notes(
    problem: Matmul | Conv2d,
    config: Config,
    gpu: Gpu,
    operands: Mapping[str, Strided] | None = None,
) -> list[str]:
    """Where the launch differs from what the configuration says."""
    s = settings_of(config)
    form = canonical_form(problem, operands or problem.operands(), s.realign)
    launch, found = nearest_launch(problem, form, s, gpu), []
    if launch.settings.tile_n != s.tile_n:
        found.append(
            f"tile_n={s.tile_n} is shrunk to {launch.settings.tile_n}: the way C or the output is "
            "stored leaves fewer registers."
        )
    if s.scheduled and not scheduled.fits(launch.spec, form):
        found.append("scheduled=True is ignored: that kernel takes only plain 16-bit products.")
    return found


def variants(
    problem: Matmul | Conv2d, config: Config, gpu: Gpu, form: CanonicalForm | None = None
) -> list[Config]:
    """None uses evict_last: its lines outlive the kernel, at a cost that no benchmark would see."""
    s = settings_of(config)
    form = form or _packed_form(problem, gpu, s.realign)
    launch = launch_of(problem, form, s, gpu)
    changes: list[dict[str, Any]] = [{"prefetch": int(not s.prefetch)}]
    if launch.tiles > launch.resident and s.per_sm == s.split_k == 1:
        changes += [{"pingpong": not s.pingpong, "consumers": 0}]
        # At the power cap these two often beat tiles with a better estimate.
        plain = {"tile_m": 128, "tile_k": 0, "stages": 4, "consumers": 0, "stream_k": False}
        plain |= {"cluster_m": 2, "cluster_n": 1, "group": 8}
        changes += [plain | {"tile_n": n, "pingpong": n == 192} for n in (192, 256)]
    if s.tile_m == 128 and not s.pingpong:
        changes += [{"consumers": 0 if s.consumers else 1}]
    if scheduled.fits(launch.spec, form):
        changes += [{"scheduled": not s.scheduled}]
    if launch.spec.blocks_per_sm > s.per_sm:
        changes += [{"lead": 0, "prefetch": 1}]
        changes += [{"lead": s.stages, "prefetch": n} for n in (1, s.stages // 2)]
    if launch.tiles > launch.resident and min(launch.grid) > 1:
        changes += [{"group": n} for n in (max(1, s.group // 2), min(2 * s.group, MAX_GROUP))]
    # An SM reads through its own half of L2, so what all of them share is held twice.
    if problem.bytes_moved > gpu.l2_bytes // 4:
        first = "evict_first"
        changes += [{"policy_a": a, "policy_b": b} for a, b in (("", ""), (first, ""), ("", first))]
    return [config_of(dataclasses.replace(s, **change)) for change in changes]


def config_of(settings: Settings) -> Config:
    values = {name: getattr(settings, name) for name in _DEFAULTS}
    named = {k: v for k, v in values.items() if v != _DEFAULTS[k] or k in _ALWAYS_NAMED}
    return Config.of("wgmma", **named)


def nearest_launch(
    problem: Matmul | Conv2d, form: CanonicalForm, s: Settings, gpu: Gpu
) -> GemmLaunch:
    """The launch for these settings, or for a narrower tile.

    A problem does not give C's type, nor how C and the output are stored. Unusual ones rule out
    `whole_rows`, and leave fewer registers for the accumulator.
    """
    with contextlib.suppress(Error):
        return launch_of(problem, form, s, gpu)
    s = dataclasses.replace(s, whole_rows=False, per_sm=1)
    for tile_n in range(s.tile_n, 0, -8):
        with contextlib.suppress(Error):
            return launch_of(problem, form, dataclasses.replace(s, tile_n=tile_n), gpu)
    return launch_of(problem, form, s, gpu)


def require_hopper(gpu: Gpu) -> None:
    if gpu.capability != (9, 0):
        raise Error(f"wgmma needs Hopper, and the {gpu.name} is {gpu.target}.")


@functools.lru_cache(256)
def _packed_form(problem: Matmul | Conv2d, gpu: Gpu, realign: str) -> CanonicalForm:
    require_hopper(gpu)
    if problem.flops == 0:
        raise Error("there is nothing to multiply.")
    return canonical_form(problem, problem.operands(), realign)
