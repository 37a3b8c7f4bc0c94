"""The family of the backward kernel: its configurations and their estimates."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from warploom.errors import Error, TargetError
from warploom.lang import ceil_div
from warploom.library import Config, Gpu, Plan, Strided, roofline
from warploom.library.repack import repack_all, zeroing
from warploom.library.settings import as_config, read_settings
from warploom.operators.attention.gradient.kernels.launches import Planner
from warploom.operators.attention.gradient.kernels.spec import ROWS, Spec
from warploom.operators.attention.gradient.kernels.weights import statistic_count
from warploom.operators.attention.gradient.problem import AttentionGradient
from warploom.operators.attention.kernels.operands import tile_width

FAMILY = "backward"
_TILES = (128, 128), (64, 128), (64, 64)  # of queries and keys
_BUFFERS = (2, 2, True), (1, 2, True), (1, 1, True), (1, 1, False)  # best first
_SPLITS = (1, 2, 4, 8, 16)
_FRAGMENT_REGISTERS = {64: 208, 128: 200}  # what a consumer can spare, by the keys of a tile
_BARRIER_BYTES = 768
_TILE_US = 2.0  # to start on a tile of keys, and to store its gradients
_TURN_US = 2.3  # from one block's sum into dQ to the next one's
_SUM_BYTES_PER_US = 19e3  # that one SM adds into L2 while all do


@dataclass(frozen=True, slots=True)
class Settings:
    tile_queries: int = 64
    tile_keys: int = 128  # with 64, the consumers share out the products and not the keys
    key_stages: int = 1
    exchange_stages: int = 1  # of dS
    staged: bool = True  # dQ leaves through shared memory
    splits: int = 1  # blocks that share the steps of a tile of keys, when tiles are few
    section_waves: int = 4  # of tiles whose heads alternate


def candidates(problem: AttentionGradient, gpu: Gpu, split_k: int) -> list[Config]:
    found = []
    for tile, splits in itertools.product(_TILES, _SPLITS):
        choices = [Settings(*tile, keys, ds, staged, splits) for keys, ds, staged in _BUFFERS]
        fitting = [s for s in choices if _shared_bytes(problem, s) <= gpu.shared_bytes]
        tiles = problem.batch * problem.kv_heads * ceil_div(problem.mean_lengths[1], tile[1])
        if splits == 1 or (
            tiles * splits <= 3 * gpu.sms and splits <= _most_steps(problem, tile[0])
        ):
            found += [as_config(FAMILY, s) for s in fitting[:1]]
    return found


def variants(problem: AttentionGradient, config: Config, gpu: Gpu) -> list[Config]:
    return [as_config(FAMILY, replace(_settings(config), section_waves=n)) for n in (2, 4, 16)]


def estimate(problem: AttentionGradient, config: Config, gpu: Gpu) -> float:
    s = _settings(config)
    _require_fit(problem, s, gpu)
    queries, keys = problem.mean_lengths
    key_tiles = ceil_div(max(keys, 1), s.tile_keys)
    tiles = problem.batch * problem.kv_heads * s.splits * key_tiles
    edges = sum(side is not None for side in problem.window)
    seen = problem.visible_pairs / max(keys, 1) + edges * (s.tile_keys + s.tile_queries) / 2
    longest = ceil_div(_most_steps(problem, s.tile_queries), s.splits)
    mean = min(longest, seen / s.tile_queries * problem.group / s.splits)
    step_us = _step_us(_spec(problem, s))
    tile_us = mean * step_us + _TILE_US
    work_us = ceil_div(tiles, gpu.sms) * tile_us
    if edges == 1:  # short tiles fill the gaps
        work_us = max(tiles / gpu.sms * tile_us, longest * step_us + _TILE_US)
    work_us += _TURN_US * min(key_tiles - 1, gpu.sms / _section_teams(problem, s, gpu))
    # The passes before and after it.
    size_bytes = 4 * problem.batch * problem.heads * queries * problem.v_width
    if s.splits > 1:
        size_bytes += 8 * tiles * s.tile_keys * (problem.width + problem.v_width)
    return (2 + (s.splits > 1)) * roofline.LAUNCH_US + work_us + roofline.memory_us(size_bytes, gpu)


def plan(
    problem: AttentionGradient, config: Config, operands: Mapping[str, Strided], gpu: Gpu
) -> Plan:
    if 0 in operands["q"].shape:
        outputs = [operands[name] for name in problem.outputs if name in operands]
        return Plan(repack_all([zeroing(array) for array in outputs], gpu))
    s = _settings(config)
    if problem.mask and problem.queries > 1 and operands["mask"].strides[2]:
        s = replace(s, tile_queries=ROWS)  # a mask for each query needs registers too
    planner = Planner(problem, _spec(problem, s), operands)
    return planner.plan(s.splits, _section_teams(problem, s, gpu), gpu)


def _settings(config: Config) -> Settings:
    return read_settings(
        Settings,
        config,
        tile_queries=(64, 128),
        tile_keys=(64, 128),
        key_stages=(1, 2),
        exchange_stages=(1, 2),
        splits=range(1, max(_SPLITS) + 1),
        section_waves=range(65),
    )


def _spec(problem: AttentionGradient, s: Settings) -> Spec:
    widths = tile_width(problem.width), tile_width(problem.v_width)
    return Spec(*widths, s.tile_queries, s.tile_keys, s.key_stages, s.exchange_stages, s.staged)


def _require_fit(problem: AttentionGradient, s: Settings, gpu: Gpu) -> None:
    if gpu.capability != (9, 0):
        raise TargetError(f"attention needs Hopper's wgmma, and the {gpu.name} is {gpu.target}.")
    if (needed := _shared_bytes(problem, s)) > gpu.shared_bytes:
        raise Error(f"its tiles take {needed} bytes of shared memory, of {gpu.shared_bytes}.")
    if (needed := _spec(problem, s).fragment_registers) > _FRAGMENT_REGISTERS[s.tile_keys]:
        raise Error(f"its fragments take {needed} registers of each thread, which is too many.")


def _shared_bytes(problem: AttentionGradient, s: Settings) -> int:
    statistics = statistic_count(problem.mask == "additive")
    return _spec(problem, s).shared_bytes(statistics) + _BARRIER_BYTES


def _most_steps(problem: AttentionGradient, tile_queries: int) -> int:
    return ceil_div(problem.mean_lengths[0], tile_queries) * problem.group


def _step_us(spec: Spec) -> float:
    """Fitted to five kinds of tile on an H200."""
    scores = spec.tile_queries * spec.tile_keys
    depth = 2 * (spec.width + spec.value_width) + spec.key_width
    products_us = scores * depth / 2048 / roofline.CYCLES_PER_US / 0.8 + 0.55
    sums_us = 8 * ROWS * spec.part_width / _SUM_BYTES_PER_US
    return roofline.slowest(products_us, sums_us, sharpness=6)


def _section_teams(problem: AttentionGradient, s: Settings, gpu: Gpu) -> int:
    """With more, blocks wait less for their turns. With fewer, they share more in L2."""
    team_bytes = problem.queries * problem.group * (6 * problem.width + 2 * problem.v_width)
    fitting = 0.8 * gpu.l2_bytes * s.splits / max(team_bytes, 1)
    wanted = s.section_waves * gpu.sms / ceil_div(max(problem.keys, 1), s.tile_keys)
    return round(min(max(wanted, 2 * s.section_waves, 1), max(fitting, gpu.sms / 3)))
