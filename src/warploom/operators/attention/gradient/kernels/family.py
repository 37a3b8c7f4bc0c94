"""The family of the backward kernel: its configurations, their estimates and its plan."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from warploom.errors import Error, TargetError
from warploom.ir.dtypes import DType, f32, i32
from warploom.lang import ceil_div
from warploom.library import Config, Gpu, Plan, Step, Strided, roofline
from warploom.library.launching import Contiguous, Sized, step
from warploom.library.repack import repack_all, zeroing
from warploom.library.settings import as_config, read_settings
from warploom.operators.attention.gradient.kernels.backward import Backward, Scratch
from warploom.operators.attention.gradient.kernels.consumers import Gradients
from warploom.operators.attention.gradient.kernels.finish import TEAM_ROWS, SumSinks, SumTeams
from warploom.operators.attention.gradient.kernels.prepare import Prepare, RaiseOffsets, SinkParts
from warploom.operators.attention.gradient.kernels.query_sums import COLUMNS
from warploom.operators.attention.gradient.kernels.spec import Spec
from warploom.operators.attention.gradient.kernels.weights import statistic_count
from warploom.operators.attention.gradient.kernels.work import Order, Slots
from warploom.operators.attention.gradient.problem import AttentionGradient
from warploom.operators.attention.kernels.operands import (
    Staging,
    scoring_of,
    tile_width,
    with_vectors,
)
from warploom.operators.attention.kernels.sequences import Sequences, Window
from warploom.tile.indexing import Box

FAMILY = "backward"
_BARRIER_BYTES = 384


@dataclass(frozen=True, slots=True)
class Settings:
    tile_queries: int = 64
    tile_keys: int = 128
    stages: int = 2  # of queries
    key_stages: int = 1
    exchange_stages: int = 1  # of the gradient of the scores
    holds: int = 0  # in registers: 1 is the values, and 2 the keys as well
    early_values: bool = False
    late_keys: bool = False
    takes_turns: bool = False
    staged: bool = True
    discards: bool = False
    pinned: bool = True
    registers: int = 240
    splits: int = 1  # teams, among the query heads that share keys
    section: int = 256  # tickets whose heads alternate


def candidates(problem: AttentionGradient, gpu: Gpu, split_k: int) -> list[Config]:
    if problem.width + problem.v_width > 256:
        return [as_config(FAMILY, Settings(tile_keys=64, staged=False))]
    narrow = max(problem.width, problem.v_width) <= 64
    return [as_config(FAMILY, Settings(tile_queries=128 if narrow else 64))]


def estimate(problem: AttentionGradient, config: Config, gpu: Gpu) -> float:
    _require_fit(problem, _settings(config), gpu)
    return roofline.launch_us(problem.flops / 6e8)


def plan(
    problem: AttentionGradient, config: Config, operands: Mapping[str, Strided], gpu: Gpu
) -> Plan:
    if 0 in operands["q"].shape:
        outputs = [operands[name] for name in problem.outputs if name in operands]
        return Plan(repack_all([zeroing(array) for array in outputs], gpu))
    return _Planner(problem, _settings(config), operands).plan(gpu)


class _Planner:
    def __init__(
        self, problem: AttentionGradient, settings: Settings, operands: Mapping[str, Strided]
    ) -> None:
        self.problem, self.settings, self.operands = problem, settings, operands
        self.spec, self.staging = _spec(problem, settings), Staging(operands)
        self.batch = operands["q"].shape[0]
        self.slots = Slots(problem.heads, _tiles(problem, problem.queries, settings.tile_queries))
        self.slot_count = self.batch * math.prod(self.slots)
        self.sequences, self.window = Sequences.of(problem, operands), Window.of(problem)
        self.scoring = scoring_of(problem, operands)
        rows = statistic_count(problem.mask == "additive"), settings.tile_queries
        self.scratch = Scratch(
            Contiguous(self.new("statistics", f32, self.slot_count, *rows)),
            self.new("turns", i32, self.slot_count),
            self.new("tickets", i32, 1),
        )
        self.steps: list[Step] = []

    def new(self, name: str, dtype: DType, *shape: int) -> Strided:
        return self.staging.scratch(name, Strided.packed(name, dtype), *shape)

    def plan(self, gpu: Gpu) -> Plan:
        if self.problem.packed_queries:
            self.raise_offsets()
        self.prepare()
        if self.problem.keys:
            self.backward()
        if self.problem.sinks:
            parts = Strided.packed("sink parts", f32, self.batch, *self.slots)
            self.steps.append(step(SumSinks(), parts=parts, dsinks=self.operands["dsinks"]))
        return self.staging.plan(self.steps, gpu)

    def raise_offsets(self) -> None:
        count = self.problem.batch + 1
        raised = self.new("offsets", i32, 2, count)
        self.steps.append(step(RaiseOffsets(), sequences=self.sequences, raised=raised))
        of_queries = Strided.packed(raised.base, i32, count)
        self.sequences = self.sequences._replace(
            cu_seqlens_q=of_queries, cu_seqlens_k=replace(of_queries, offset=count)
        )

    def prepare(self) -> None:
        problem, operands, spec, sinks = self.problem, self.operands, self.spec, None
        if problem.sinks:
            sinks = SinkParts(operands["sinks"], self.new("sink parts", f32, self.slot_count))
        launch = step(
            Prepare(spec.width, spec.value_width, spec.tile_queries),
            **{name: with_vectors(operands[name]) for name in ("o", "do", "dq")},
            **{name: operands.get(name) for name in ("lse", "dlse")},
            scratch=self.scratch,
            blocks=Box.of((self.batch, self.slots.tiles, problem.heads)),
            slots=self.slots,
            sequences=self.sequences,
            window=self.window,
            additive_mask=self.scoring.mask if problem.mask == "additive" else None,
            sinks=sinks,
        )
        self.steps.append(launch)

    def backward(self) -> None:
        problem, s, spec = self.problem, self.settings, self.spec
        dq, *totals = (self.operands[name] for name in ("dq", "dk", "dv"))
        parts = totals
        if s.splits > 1:
            shape = self.batch, problem.kv_heads * s.splits, problem.keys
            parts = [self.new(f"{x.base} parts", f32, *shape, x.shape[-1]) for x in totals]
        sums = self.new("sums", f32, self.slot_count, spec.part_width // 2, COLUMNS)
        launch = step(
            Backward(spec),
            **{name: self.staging.for_tma(name) for name in ("q", "k", "v", "do")},
            gradients=Gradients(*map(with_vectors, (dq, *parts))),
            sums=Sized(sums, ("slots", *sums.shape[1:]), packed=True),
            scratch=self.scratch,
            order=Order.of(
                problem, _tiles(problem, problem.keys, s.tile_keys), s.splits, s.section
            ),
            slots=self.slots,
            sequences=self.sequences,
            window=self.window,
            scoring=self.scoring,
        )
        self.steps.append(launch)
        if s.splits > 1:
            launch = step(
                SumTeams((spec.width, spec.value_width)),
                parts=tuple(map(Contiguous, parts)),
                totals=tuple(map(with_vectors, totals)),
                blocks=Box.of((self.batch, problem.kv_heads, ceil_div(problem.keys, TEAM_ROWS))),
            )
            self.steps.append(launch)


def _tiles(problem: AttentionGradient, tokens: int, rows: int) -> int:
    """How many numbers the tiles of one head take, as `Sequences.find_tile` deals them."""
    return tokens // rows + problem.batch + 2 if problem.packed_queries else ceil_div(tokens, rows)


def _spec(problem: AttentionGradient, s: Settings) -> Spec:
    compiled = {f.name: getattr(s, f.name) for f in fields(Spec) if hasattr(s, f.name)}
    return Spec(tile_width(problem.width), tile_width(problem.v_width), **compiled)


def _settings(config: Config) -> Settings:
    return read_settings(
        Settings,
        config,
        tile_queries=(64, 128),
        tile_keys=(64, 128),
        stages=range(1, 9),
        key_stages=(1, 2),
        exchange_stages=(1, 2),
        holds=(0, 1, 2),
        registers=(232, 240),
        splits=range(1, 1025),
        section=range(1, 1 << 20),
    )


def _require_fit(problem: AttentionGradient, s: Settings, gpu: Gpu) -> None:
    if gpu.capability != (9, 0):
        raise TargetError(f"attention needs Hopper's wgmma, and the {gpu.name} is {gpu.target}.")
    spec = _spec(problem, s)
    needed = spec.shared_bytes(statistic_count(problem.mask == "additive")) + _BARRIER_BYTES
    if needed > gpu.shared_bytes:
        raise Error(f"its tiles take {needed} bytes of shared memory, of {gpu.shared_bytes}.")
    if (needed := spec.fragment_registers) > s.registers - 16:
        raise Error(f"its fragments take {needed} registers of each thread, which is too many.")
    if problem.group % s.splits:
        raise Error(f"{problem.group} query heads share keys, and do not make {s.splits} teams.")
