"""From a configuration and a form to the kernel that runs them, and to the whole plan."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from warploom.errors import Error
from warploom.ir.dtypes import f32, i32
from warploom.library import Config, Gpu
from warploom.library.epilogue import Epilogue
from warploom.library.plan import Plan, Recipe, Scalar, Step, Strided
from warploom.library.repack import Copy, repack_all
from warploom.library.settings import POLICIES, read_settings
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels import fma, joined, pieces, sums
from warploom.operators.matmul.kernels.wgmma import kernel, scheduled
from warploom.operators.matmul.kernels.wgmma.forms import Form, follows, halve, vector
from warploom.operators.matmul.kernels.wgmma.spec import MAX_CLUSTER, Sink, Spec, Sums, Tiling
from warploom.operators.matmul.kernels.wgmma.work import work_arguments
from warploom.operators.matmul.operands import SCALE_BLOCK
from warploom.operators.matmul.problem import Matmul

MAX_SPLIT, MAX_GROUP = 1024, 128
# Clusters cannot span GPCs, so larger ones leave more SMs out. These are an H200's, of 132.
_USABLE_SMS = {1: 132, 2: 132, 3: 117, 4: 120, 5: 110, 6: 102, 7: 105, 8: 120}


@dataclass(frozen=True, slots=True)
class Settings:
    """The family's parameters. Those of `Tiling` mean the same here, and 0 is the usual value.

    `split_k` is the whole split of K: `cluster_k` ways inside a cluster, and the rest in slices
    that a second kernel adds up. `group` rows of tiles are walked together. `per_sm` blocks share
    an SM. `prefetch` steps are brought to L2 while the kernel before is ending, and the next
    kernel may start when `lead` steps are left to load. `direct` stores from registers, which is
    quickest for a few outputs. `realign` names operands to copy first, so that their rows start on
    lines of L2. `whole_rows` stores each row of a tile uncut. `scheduled` takes the kernel that is
    loops and a schedule, for the operands that it fits.
    """

    tile_m: int = 128
    tile_n: int = 128
    tile_k: int = 0
    stages: int = 4
    consumers: int = 0
    pingpong: bool = False
    swap: bool = False
    cluster_m: int = 1
    cluster_n: int = 1
    cluster_k: int = 0
    split_k: int = 1
    stream_k: bool = False
    group: int = 8
    per_sm: int = 1
    prefetch: int = 0
    lead: int = 0
    direct: bool = False
    whole_rows: bool = False
    realign: str = ""
    scheduled: bool = False
    policy_a: str = ""
    policy_b: str = ""
    policy_d: str = ""


def settings_of(config: Config) -> Settings:
    sizes = dict.fromkeys(("cluster_m", "cluster_n"), range(1, MAX_CLUSTER + 1))
    return read_settings(
        Settings, config, tile_m=range(64, 257, 64), tile_n=range(8, 257, 8), tile_k=range(1025),
        stages=range(1, 33), consumers=range(4), cluster_k=range(MAX_CLUSTER + 1), **sizes,
        split_k=range(1, MAX_SPLIT + 1), group=range(1, MAX_GROUP + 1), per_sm=(1, 2),
        prefetch=range(257), lead=range(257),
        policy_a=POLICIES, policy_b=POLICIES, policy_d=POLICIES,
        realign=("", "a", "b", "ab"),
    )  # fmt: skip


@dataclass(frozen=True, slots=True)
class Launch:
    """The main kernel's launch. `tiles` counts a cluster's tiles, over all batches and slices."""

    spec: Spec
    settings: Settings
    slices: int
    fused: bool  # else it writes float32 sums, and a second kernel finishes them
    steps: int
    grid: tuple[int, int]  # rows and columns of a cluster's tiles
    tiles: int
    clusters: int
    resident: int  # how many clusters run at once


def sums_of(problem: Matmul | Conv2d) -> Sums:
    if isinstance(problem, Conv2d):
        return "promoted" if problem.dtype.is_fp8 else "running"
    if problem.a == f32:
        return "pieces"
    if problem.scale_a == "block":
        return "scaled"
    return "promoted" if problem.a.is_fp8 and not problem.fast_accumulate else "running"


def usual_depth(problem: Matmul | Conv2d, form: Form) -> int:
    """128 bytes, or less where that would be mostly zeros or three pieces would not fit."""
    size, kind = form.b.dtype.size_bytes, sums_of(problem)
    if kind in ("scaled", "pieces"):
        return SCALE_BLOCK if kind == "scaled" else 32
    depths = [n // size for n in (128, 64, 32) if not form.depths or n // size in form.depths]
    return min(depths, key=lambda depth: form.steps(depth) * (depth * size + 24))


def resident_clusters(blocks: int, gpu: Gpu) -> int:
    """How many clusters of so many blocks run at once, with an SM for each block."""
    return max(1, _USABLE_SMS[blocks] * gpu.sms // _USABLE_SMS[1] // blocks)


def launch_of(problem: Matmul | Conv2d, form: Form, settings: Settings, gpu: Gpu) -> Launch:
    """Raises `Error` if the settings cannot serve."""
    s, kind, epilogue = settings, sums_of(problem), Epilogue.of(problem)
    room = max(1, MAX_CLUSTER // (s.cluster_m * s.cluster_n))
    cluster_k = s.cluster_k or max(n for n in range(1, room + 1) if s.split_k % n == 0)
    tiling = Tiling(
        s.tile_m, s.tile_n, s.tile_k or usual_depth(problem, form), s.stages,
        s.consumers or (2 if s.pingpong or s.tile_m == 256 else s.tile_m // 64), s.pingpong, s.swap,
        s.cluster_m, s.cluster_n, cluster_k, s.stream_k,
    )  # fmt: skip
    slices, steps = s.split_k // cluster_k, form.steps(tiling.tile_k)
    if s.split_k % cluster_k or s.split_k > steps:
        raise Error(f"{steps} steps of K cannot be split {s.split_k} ways, {cluster_k} a cluster.")
    if slices > 1 and (s.pingpong or s.stream_k):
        raise Error("split_k does not mix with ping-pong or stream-K.")
    if form.depths and tiling.tile_k not in form.depths:
        raise Error(f"a step of {tiling.tile_k} channels would mix two groups.")
    if s.stream_k and steps * gpu.sms >= 2**28:
        raise Error("K is too deep for stream-K's 32-bit counts.")

    fused = slices == 1 and not (epilogue.gated and kind in ("scaled", "pieces"))
    sink = _sink(problem, form.outputs, s.direct) if fused else _partial_sink(s.direct)
    a, b = form.sources
    if s.policy_a or s.policy_b:
        a, b = replace(a, policy=s.policy_a), replace(b, policy=s.policy_b)
    if s.policy_d or s.whole_rows:
        sink = replace(sink, policy=s.policy_d, whole_rows=s.whole_rows)
    spec = _spec(tiling, a, b, kind, sink)

    batches, m, n = form.outputs["d"].shape
    extents = (m, n * (1 + epilogue.gated - sink.epilogue.gated))[:: -1 if s.swap else 1]
    rows = -(-extents[0] // (spec.outputs[0] * s.cluster_m))
    columns = -(-extents[1] // (spec.outputs[1] * s.cluster_n))
    tiles = slices * batches * rows * columns
    if max(tiles * tiling.cluster, s.group * columns) >= 2**31 - 2**16:
        raise Error(f"{tiles} tiles are too many to count in 32 bits.")
    if s.per_sm > spec.blocks_per_sm:
        raise Error("two blocks of this size do not fit on one SM.")
    resident = resident_clusters(tiling.cluster, gpu) * s.per_sm
    clusters = tiles
    if s.stream_k:
        clusters = resident
    elif cluster_k == 1 and tiles:  # no more than finish in as many rounds
        clusters = -(-tiles // -(-tiles // resident))
    return Launch(spec, s, slices, fused, steps, (rows, columns), tiles, clusters, resident)


_spec = functools.lru_cache(4096)(Spec)


def _sink(problem: Matmul | Conv2d, outputs: Mapping[str, Strided], direct: bool) -> Sink:
    d, c, bias = outputs["d"], outputs.get("c"), outputs.get("bias")
    minor = 1 if d.strides[1] == 1 and d.strides[2] != 1 and d.shape[1] > 1 else 2
    # A TMA store writes whole 16 bytes, even past the end of a row.
    by_tma = follows(d, minor) and d.shape[minor] * d.dtype.size_bytes % 16 == 0
    by_tma &= follows(outputs.get("z", d), minor)
    modes = (getattr(problem, name, "none") for name in ("scale_a", "scale_b"))
    scale_a, scale_b = ("none" if mode == "block" else mode for mode in modes)
    return Sink(
        Epilogue.of(problem),
        "direct" if direct else "tma" if by_tma else "staged",
        minor == 1,
        bias.dtype if bias else None,
        c.dtype if c else None,
        c is not None and c.dtype == d.dtype and follows(c, minor),
        scale_a,
        scale_b,
    )


def _partial_sink(direct: bool) -> Sink:
    return Sink(Epilogue(f32), "direct" if direct else "tma")


def plan_of(
    problem: Matmul | Conv2d, operands: Mapping[str, Strided], form: Form, launch: Launch, gpu: Gpu
) -> Plan:
    spec, outputs = launch.spec, form.outputs
    if spec.sink.epilogue.gated and not spec.b.widths:
        halve(form)
    scalars: dict[str, Scalar | float] = {"alpha": 1.0, "beta": 1.0}
    if isinstance(problem, Matmul):
        scalars = {name: Scalar(name) for name in scalars}
    s, batches = launch.settings, outputs["d"].shape[0]
    walk = work_arguments(batches, launch.slices, launch.grid, s.group, launch.steps, s.split_k)
    arguments: dict[str, Any] = {
        "a": form.a, "b": form.b, **form.later_weights,
        **_epilogue_arguments(outputs, spec), **scalars, **form.geometry,
        **{name: getattr(value, "value", value) for name, value in walk.items()},
        "clusters": launch.clusters,
        "prefetch": s.prefetch, "lead": s.lead,
    }  # fmt: skip

    first: list[Step] = []
    last: list[Step] = []
    if spec.tiling.stream_k:
        t, blocks = spec.tiling, launch.clusters * spec.tiling.cluster
        arguments["partials"] = form.scratch("partials", f32, blocks, *t.partials_shape)
        arguments["flags"] = flags = form.scratch("flags", i32, blocks, t.consumers)
        form.before[0].append(Copy(replace(flags, shape=(0, 0)), flags))
    if not launch.fused:
        batches, m, n = outputs["d"].shape
        n *= 1 + Epilogue.of(problem).gated
        whole = form.scratch("sums", f32, launch.slices * batches, m, n + -n % 4)
        arguments |= {"d": whole, "alpha": 1.0}
        partials = Strided(
            "sums",
            f32,
            (launch.slices, batches, m, n),
            (batches * whole.strides[0], *whole.strides),
        )
        given = {k: v for k, v in outputs.items() if spec.sums != "scaled" or "scale" not in k}
        alpha, beta = (s if isinstance(s, Scalar) else None for s in scalars.values())
        beta = beta if "c" in outputs else None
        last.append(sums.finish(partials, Epilogue.of(problem), given, alpha, beta, gpu))
    if form.splits:
        assert isinstance(problem, Matmul)
        first, guard = _guarded_splits(problem, operands, form, gpu)
        last.append(guard)

    main = Step(Recipe(kernel.build, (spec,)), tuple(arguments[n] for n in _parameter_names(spec)))
    if s.scheduled and scheduled.fits(spec, form):
        main = scheduled.main_step(spec, form, scalars["alpha"], s.group)
    copies = [step for group in form.before for step in repack_all(group, gpu)]
    return Plan((*copies, *first, main, *last, *repack_all(form.after, gpu)), form.scratch_bytes)


def _epilogue_arguments(outputs: Mapping[str, Strided], spec: Spec) -> dict[str, Strided]:
    arguments = dict(outputs)
    if spec.sums == "scaled":
        return arguments | ({"bias": vector(outputs["bias"], 1)} if "bias" in outputs else {})
    if spec.b.widths:
        biases = joined.parts(outputs, joined.BIASES)
        return arguments | {name: vector(bias, 1) for name, bias in biases.items()}
    for name, unit_axis in (("bias", None), ("scale_a", 2), ("scale_b", 1)):
        if array := outputs.get(name):
            kept = [axis for axis in range(len(array.shape)) if axis != unit_axis]
            halves = 1 if name == "scale_a" else math.prod(spec.halves)
            arguments[name] = vector(array.permuted(*kept), halves)
    return arguments


def _guarded_splits(
    problem: Matmul, operands: Mapping[str, Strided], form: Form, gpu: Gpu
) -> tuple[list[Step], Step]:
    """Splits float32 into pieces. If they cannot carry some value, FMAs do the product again."""
    counts = [pieces.flag_count(dst, gpu) for _, dst in form.splits]
    flags = form.scratch("unfit", i32, sum(counts))
    steps = [
        pieces.split(src, dst, replace(flags, shape=(counts[n],), offset=sum(counts[:n])), gpu)
        for n, (src, dst) in enumerate(form.splits)
    ]
    if "c" in operands:  # it may be the output, which is written by then
        operands = {**operands, "c": form.copied(operands["c"])}
    return steps, fma.guarded(problem, operands, flags, gpu)


@functools.lru_cache(1024)
def _parameter_names(spec: Spec) -> tuple[str, ...]:
    return tuple(kernel.parameters(spec))
