"""The launches of a backward pass, and their scratch memory."""

import math
from collections.abc import Mapping
from dataclasses import replace

from warploom.ir.dtypes import DType, f32, i32
from warploom.lang import ceil_div
from warploom.library import Gpu, Plan, Step, Strided
from warploom.library.launching import Contiguous, Sized, step
from warploom.operators.attention.gradient.kernels.backward import Backward, Scratch
from warploom.operators.attention.gradient.kernels.consumers import Gradients
from warploom.operators.attention.gradient.kernels.finish import TEAM_ROWS, SumSinks, SumTeams
from warploom.operators.attention.gradient.kernels.prepare import Prepare, RaiseOffsets, SinkParts
from warploom.operators.attention.gradient.kernels.query_sums import slot_shape
from warploom.operators.attention.gradient.kernels.spec import Spec
from warploom.operators.attention.gradient.kernels.weights import statistic_count
from warploom.operators.attention.gradient.kernels.work import Order, Slots
from warploom.operators.attention.gradient.problem import AttentionGradient
from warploom.operators.attention.kernels.operands import (
    Staging,
    output_rows,
    scoring_of,
)
from warploom.operators.attention.kernels.sequences import Sequences, Window
from warploom.tile.indexing import Box


class Planner:
    def __init__(
        self, problem: AttentionGradient, spec: Spec, operands: Mapping[str, Strided]
    ) -> None:
        self.problem, self.spec, self.operands = problem, spec, operands
        self.staging = Staging(operands)
        self.batch = operands["q"].shape[0]
        self.slots = Slots(problem.heads, _tiles(problem, problem.queries, spec.tile_queries))
        self.slot_count = self.batch * math.prod(self.slots)
        self.sequences, self.window = Sequences.of(problem, operands), Window.of(problem)
        self.scoring = scoring_of(problem, operands)
        rows = statistic_count(problem.mask == "additive"), spec.tile_queries
        self.scratch = Scratch(
            Contiguous(self.new("statistics", f32, self.slot_count, *rows)),
            self.new("turns", i32, self.slot_count),
            self.new("tickets", i32, 1),
        )
        self.steps: list[Step] = []

    def new(self, name: str, dtype: DType, *shape: int) -> Strided:
        return self.staging.scratch(name, Strided.packed(name, dtype), *shape)

    def plan(self, splits: int, section_teams: int, gpu: Gpu) -> Plan:
        if self.problem.packed_queries:
            self.raise_offsets()
        self.prepare()
        if self.problem.keys:
            self.backward(splits, section_teams)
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
            **{name: _rows(name, operands[name]) for name in ("o", "do", "dq")},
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

    def backward(self, splits: int, section_teams: int) -> None:
        problem, spec = self.problem, self.spec
        dq, *totals = (self.operands[name] for name in ("dq", "dk", "dv"))
        parts = totals
        if splits > 1:
            shape = self.batch, problem.kv_heads * splits, problem.keys
            parts = [self.new(f"{x.base} parts", f32, *shape, x.shape[-1]) for x in totals]
        sums = self.new(
            "sums", f32, self.slot_count, *slot_shape(spec.part_width // 2, spec.staged)
        )
        launch = step(
            Backward(spec),
            **{name: self.staging.for_tma(name) for name in ("q", "k", "v", "do")},
            gradients=Gradients(*map(_rows, Gradients._fields, (dq, *parts))),
            sums=Sized(sums, ("slots", *sums.shape[1:]), packed=True),
            scratch=self.scratch,
            order=Order.of(
                problem, _tiles(problem, problem.keys, spec.tile_keys), splits, section_teams
            ),
            slots=self.slots,
            sequences=self.sequences,
            window=self.window,
            scoring=self.scoring,
        )
        # With every register in use, some options spill a few addresses of the rare paths.
        self.steps.append(replace(launch, recipe=replace(launch.recipe, may_spill=True)))
        if splits > 1:
            launch = step(
                SumTeams((spec.width, spec.value_width)),
                parts=tuple(map(_rows, ("dk_parts", "dv_parts"), parts)),
                totals=tuple(map(_rows, ("dk", "dv"), totals)),
                blocks=Box.of((self.batch, problem.kv_heads, ceil_div(problem.keys, TEAM_ROWS))),
            )
            self.steps.append(launch)


def _rows(name: str, array: Strided) -> Sized:
    rows = output_rows(name, array)
    return replace(rows, aligned=rows.axis is not None and array.vector_bytes() == 16)


def _tiles(problem: AttentionGradient, tokens: int, rows: int) -> int:
    """How many numbers the tiles of one head take, as `Sequences.find_tile` deals them."""
    return tokens // rows + problem.batch + 2 if problem.packed_queries else ceil_div(tokens, rows)
