"""Each wait, arrival, fence, count and phase of the library's GEMM is deleted or altered in turn.

The simulator must report every such mutant, unless `HARMLESS` says why it is still correct.
`pytest -s` shows the counts.
"""

import functools
import re
from dataclasses import replace

import numpy as np
import pytest
from mutants import mutants, schema
from plans import filled

import warploom as wl
from warploom.isa.targets import parse_target
from warploom.library import H100, Config, Scalar, Strided, families
from warploom.lower import lower
from warploom.operators.matmul.problem import Matmul
from warploom.sim.launching import run
from warploom.sim.limits import MAX_STEPS

SMALL = {"tile_m": 64, "tile_n": 16, "tile_k": 16, "stages": 2}
WIDE = {"tile_n": 192, "tile_k": 64, "stages": 3}  # three chunks, and room for two slots
# One cluster is resident, or two for stream-K. It takes several tiles, and its ring wraps in each.
CASES = {
    "bias": (Matmul(64, 144, 48, bias=True), {"tile_n": 48}),
    "one stage": (Matmul(64, 48, 48), {"stages": 1}),
    "cluster": (Matmul(256, 48, 48), {"tile_m": 128, "cluster_m": 2}),
    "square cluster": (Matmul(128, 96, 48), {"cluster_m": 2, "cluster_n": 2}),
    "ping-pong": (Matmul(64, 80, 48), {"pingpong": True}),
    "split-K": (Matmul(64, 32, 96), {"tile_n": 32, "split_k": 2}),
    "split-K over the stages": (Matmul(64, 192, 192), {"tile_n": 192, "split_k": 4}),
    "stream-K": (Matmul(64, 48, 64), {"stream_k": True}),
    "C by TMA": (Matmul(64, 48, 48, residual=True), {}),
    "slots reused": (Matmul(64, 384, 256), WIDE),
    "slots reused for C": (Matmul(64, 384, 256, residual=True), WIDE),
    "unaligned output": (Matmul(64, 70, 48), {"tile_n": 24}),
    "direct": (Matmul(64, 48, 48, bias=True), {"direct": True}),
    "scheduled": (
        Matmul(256, 512, 320),
        WIDE | {"tile_m": 128, "tile_n": 256, "cluster_m": 2, "scheduled": True},
    ),
    "FP8": (Matmul(64, 48, 96, a=wl.e4m3, b=wl.e4m3), {"tile_k": 32}),
}

# A pattern for the mutant, the tilings of which it is true, and why the mutant is still correct.
HARMLESS = [
    (
        "fence_mbarrier_init: deleted",
        lambda t: t.cluster == 1,
        "with no cluster, the block's own barriers publish them",
    ),
    (
        "sync_threads: deleted",
        lambda t: t.cluster > 1,
        "the fence and the cluster's barrier publish them",
    ),
    (
        "barrier_sync: deleted, .* and cluster_wait",
        None,
        "the same: the block's barriers are for the tables of other schedulers",
    ),
    (
        "cluster_wait: deleted, .* and first parity",
        lambda t: t.cluster_m * t.cluster_n > 1,
        "a consumer first reaches another block after a load, which its producers' wait precedes",
    ),
    (
        "cluster_wait: deleted, .* and first parity",
        lambda t: t.cluster == t.cluster_k,
        "only consumers reach another block, after their own wait and a load that follows another",
    ),
    (
        "wait_for_previous_kernel: deleted, .* and (mbarrier_wait.full|barrier_sync)",
        None,
        "a consumer that reads no bias first touches global memory after its producers' wait",
    ),
    (
        "wait_for_previous_kernel: deleted, at producer",
        lambda t: t.stream_k,
        "the thread that draws the ticket has waited, before the first barrier",
    ),
    (
        r"mbarrier_wait\(empty\): deleted, .* and next parity",
        lambda t: t.cluster_m * t.cluster_n > 1,
        "both producers wait for the neighbours' last releases, and one is enough",
    ),
    (
        r"mbarrier_arrive\(empty\): (deleted|doubled), .* and (store_async|mbarrier_arrive)",
        lambda t: t.cluster_k > 1,
        "a block of a split has one tile, so nothing waits for its last release",
    ),
    (
        "wgmma_wait: .* between next parity",
        lambda t: t.stages == 1,
        "with one stage, each step has waited for its own product",
    ),
    (
        r"mbarrier_wait\(delivered\): block scope",
        None,
        "bytes that complete on a barrier are seen by every waiter, as a multicast's are",
    ),
    (
        r"mbarrier_wait\(c_loaded\): parity fixed, .* between mbarrier_arrive\(empty",
        lambda t: t.tile_n == WIDE["tile_n"],
        "the first slot is used twice in each tile, so its first use always has parity 0",
    ),
    (
        r"bulk_commit: deleted, .* and (stmatrix|mbarrier_wait\(c_loaded)",
        None,
        "the store joins the next one's group, before any wait that needs it",
    ),
    (
        "sync_warp: deleted, .* between ldmatrix and stmatrix",
        None,
        "a warp runs each of the two as one, on its own rows",
    ),
    (
        "sync_warp: deleted, .* between barrier_sync and",
        None,
        "it orders nothing, and only keeps a loop from being unrolled",
    ),
]


class Run:
    """One size of a case: its arrays, and what the true kernel leaves in them."""

    def __init__(self, problem, settings):
        operands = problem.operands()
        plan = families.plan(problem, Config.of("wgmma", **settings), operands, H100)
        memory, (*earlier, step) = filled(problem, operands, plan), plan.steps
        memory.run(earlier, "sim")
        self.fresh = [(buffer, buffer.copy()) for buffer in memory.buffers.values()]
        self.arguments = [
            memory[a] if isinstance(a, Strided) else 0.5 if isinstance(a, Scalar) else a
            for a in step.arguments
        ]
        self.output, self.recipe = memory[operands["d"]], step.recipe
        kernel = step.recipe.arguments[0]
        self.tiling = getattr(kernel, "spec", kernel).tiling
        self.wanted = self.result(lowered(step.recipe))

    def result(self, program, *mutant):
        for buffer, fresh in self.fresh:
            buffer[:] = fresh
        sms = self.tiling.cluster * (1 + self.tiling.stream_k)
        run(program, [*self.arguments, *mutant], True, sms, MAX_STEPS)
        return self.output.astype(np.float32)

    def reports(self, program, mutant):
        try:
            got = self.result(program, mutant)
        except wl.SimulationError:
            return True
        np.testing.assert_array_equal(got, self.wanted)
        return False


@functools.cache
def lowered(recipe):
    return lower(recipe.build(*recipe.arguments), parse_target("sm_90a"))


@pytest.mark.parametrize("name", CASES)
def test_every_mutant_of_the_gemm_is_reported_or_still_correct(name):
    problem, settings = CASES[name][0], SMALL | CASES[name][1]
    # A long K wraps the ring. That orders much by itself, so a single step is run as well.
    shallow = replace(problem, k=settings["tile_k"] * settings.get("split_k", 1))
    runs = Run(problem, settings), Run(shallow, settings)
    assert runs[0].recipe == runs[1].recipe
    true, tiling = lowered(runs[0].recipe), runs[0].tiling
    every = list(mutants(true.proc))
    program = schema(true, every)

    def is_reported(number):
        return any(each.reports(program, number) for each in runs)

    def is_harmless(mutant):
        patterns = [text for text, holds, _ in HARMLESS if holds is None or holds(tiling)]
        return any(re.match(pattern, str(mutant)) for pattern in patterns)

    survivors = [mutant for n, mutant in enumerate(every) if not is_reported(n)]

    print(f"{name}: {len(every) - len(survivors)} of {len(every)} mutants are reported")
    assert not is_reported(-1) and len(every) > 40
    assert [str(mutant) for mutant in survivors if not is_harmless(mutant)] == []
