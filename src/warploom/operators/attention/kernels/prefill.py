"""The family of the forward kernel: its configurations, their estimates and its plan."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from warploom.errors import Error, TargetError
from warploom.lang import ceil_div
from warploom.library import Config, Gpu, Plan, Strided, roofline
from warploom.library.launching import step
from warploom.library.settings import as_config, read_settings
from warploom.operators.attention.kernels.forward import ROWS, Forward
from warploom.operators.attention.kernels.operands import (
    Staging,
    output_rows,
    scoring_of,
    suits_tma,
    tile_width,
)
from warploom.operators.attention.kernels.sequences import Sequences, Window
from warploom.operators.attention.kernels.work import Order
from warploom.operators.attention.problem import Attention

FAMILY = "prefill"
_TILE_KEYS = range(32, 257, 16)
_TILE_REGISTERS = {1: 216, 2: 200, 3: 132}  # what a consumer can spare for its fragments
_BARRIER_BYTES = 1024


@dataclass(frozen=True, slots=True)
class Settings:
    consumers: int = 2  # warpgroups of 64 queries
    tile_keys: int = 128
    stages: int = 2  # of keys, and of values
    query_stages: int = 1
    holds_queries: bool = False  # in registers
    takes_turns: bool = True  # the consumers issue their products in a fixed order
    lazy: bool = True  # a row's peak moves only when a score passes it by far
    pinned: bool = True  # the exponentials stay ahead of the wait for the sums
    cluster: int = 1  # blocks that share each load of keys and values
    tma_stores: bool = False  # the output leaves through shared memory, where TMA can write it
    section_mib: int = 16  # of keys and values that the tiles in flight read


def candidates(problem: Attention, gpu: Gpu, split_k: int) -> list[Config]:
    found = []
    for consumers, keys, holds in itertools.product((1, 2, 3), _TILE_KEYS, (False, True)):
        settings = Settings(consumers, keys, holds_queries=holds, takes_turns=consumers > 1)
        if _fragment_registers(problem, settings) <= _TILE_REGISTERS[consumers]:
            found.append(as_config(FAMILY, _deepened(problem, settings, gpu)))
    return found


def variants(problem: Attention, config: Config, gpu: Gpu) -> list[Config]:
    s = _settings(config)
    changes = [
        replace(s, cluster=3 - s.cluster),
        replace(s, pinned=not s.pinned),
        replace(s, takes_turns=not s.takes_turns),
        replace(s, lazy=not s.lazy),
        replace(s, section_mib=s.section_mib // 4 or 16),
    ]
    return [as_config(FAMILY, changed) for changed in changes]


def estimate(problem: Attention, config: Config, gpu: Gpu) -> float:
    s = _settings(config)
    _require_fit(problem, s, gpu)
    (queries, keys), rows = problem.mean_lengths, ROWS * s.consumers
    tiles = problem.batch * problem.heads * ceil_div(queries, rows)
    longest = mean = ceil_div(max(keys, 1), s.tile_keys)
    edges = sum(side is not None for side in problem.window)
    if edges:
        seen = problem.visible_pairs / max(queries, 1)
        mean = min(
            longest, max(1, (seen + edges * (min(rows, queries) + s.tile_keys) / 2) / s.tile_keys)
        )
    width, value_width = _tile_widths(problem, s)
    scores = s.consumers * ROWS * s.tile_keys
    products = scores * (width + value_width) / 2048
    softmax = scores * (1.3 + 0.8 * problem.softcap + 0.9 * bool(problem.mask)) / 16
    step_cycles = roofline.slowest(products, softmax, sharpness=(1.2, 4, 6)[s.consumers - 1]) + 150
    tile_cycles = mean * step_cycles + 2 * value_width
    turns = ceil_div(tiles, gpu.sms)
    cycles = turns * tile_cycles
    if problem.window[0] is None and edges and tiles > gpu.sms:  # short tiles fill the gaps
        cycles = max((tiles / gpu.sms + 0.2) * tile_cycles, longest * step_cycles)
    work_us = (cycles + step_cycles) / roofline.CYCLES_PER_US * (0.99 if s.holds_queries else 1)
    return roofline.launch_us(work_us, roofline.memory_us(problem.bytes_moved, gpu))


def plan(problem: Attention, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    s, staging = _settings(config), Staging(operands)
    kernel = Forward(
        *_tile_widths(problem, s),
        s.consumers,
        s.tile_keys,
        s.stages,
        s.query_stages,
        s.holds_queries,
        s.takes_turns,
        s.lazy,
        s.pinned,
        s.cluster,
        s.tma_stores and not problem.packed_queries and suits_tma(operands["o"]),
        _page_box_rows(problem, s),
        clears_tail=problem.has_ragged_keys,
    )
    launch = step(
        kernel,
        **{name: staging.for_tma(name) for name in "qkv"},
        o=output_rows("o", operands["o"]),
        order=Order.of(problem, ROWS * s.consumers, s.cluster, s.section_mib << 20),
        sequences=Sequences.of(problem, operands),
        window=Window.of(problem),
        scoring=scoring_of(problem, operands),
        **{name: operands.get(name) for name in ("page_table", "sinks", "lse")},
    )
    return staging.plan([launch], gpu)


def _settings(config: Config) -> Settings:
    return read_settings(
        Settings,
        config,
        consumers=(1, 2, 3),
        tile_keys=_TILE_KEYS,
        stages=range(1, 9),
        query_stages=(1, 2),
        cluster=(1, 2),
        section_mib=range(1025),
    )


def _require_fit(problem: Attention, s: Settings, gpu: Gpu) -> None:
    if gpu.capability != (9, 0):
        raise TargetError(f"attention needs Hopper's wgmma, and the {gpu.name} is {gpu.target}.")
    if (needed := _shared_bytes(problem, s)) > gpu.shared_bytes:
        raise Error(f"its tiles take {needed} bytes of shared memory, of {gpu.shared_bytes}.")
    if (needed := _fragment_registers(problem, s)) > _TILE_REGISTERS[s.consumers] + 16:
        raise Error(f"its fragments take {needed} registers of each thread, which is too many.")
    if s.takes_turns and s.consumers == 1:
        raise Error("one consumer has none to take turns with.")
    if s.cluster > 1 and (problem.has_ragged_keys or problem.packed_queries):
        raise Error("a cluster shares only keys whose count the host knows.")


def _deepened(problem: Attention, s: Settings, gpu: Gpu) -> Settings:
    """With as many stages as fit and are of use."""
    query_stages = (1,) if s.holds_queries else (2, 1)
    choices = [replace(s, query_stages=q, stages=n) for q in query_stages for n in (4, 3, 2)]
    fitting = (c for c in choices if _shared_bytes(problem, c) <= gpu.shared_bytes)
    return next(fitting, s)


def _page_box_rows(problem: Attention, s: Settings) -> int:
    return math.gcd(problem.page_size, s.tile_keys) if problem.page_size else 0


def _tile_widths(problem: Attention, s: Settings) -> tuple[int, int]:
    """A box of one row must start on 128 bytes, as a strip of 64 elements does."""
    multiple = 64 if _page_box_rows(problem, s) == 1 else 32
    return tile_width(problem.width, multiple), tile_width(problem.v_width, multiple)


def _shared_bytes(problem: Attention, s: Settings) -> int:
    width, value_width = _tile_widths(problem, s)
    queries = s.query_stages * s.consumers * ROWS * width
    outgoing = s.tma_stores * s.consumers * ROWS * value_width
    return (
        2 * (queries + outgoing + s.stages * s.tile_keys * (width + value_width)) + _BARRIER_BYTES
    )


def _fragment_registers(problem: Attention, s: Settings) -> int:
    width, value_width = _tile_widths(problem, s)
    held = width // 4 if s.holds_queries else 0
    return value_width // 2 + s.tile_keys * 3 // 4 + held + 16 * bool(problem.mask)
