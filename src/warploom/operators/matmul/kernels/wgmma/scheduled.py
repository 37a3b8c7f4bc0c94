"""The plain product of 16-bit matrices in large tiles, as loops and a schedule.

It has the explicit kernel's main loop. That kernel serves whatever a schedule cannot say: splits of
K, ping-pong, swapped operands, and terms that are fetched while the tensor cores work.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from warploom import ir
from warploom.library.epilogue import Epilogue
from warploom.library.launching import Sized, step
from warploom.library.plan import Scalar, Step, Strided
from warploom.operators.matmul.kernels.loops import ProductLoops
from warploom.operators.matmul.kernels.wgmma.forms import Form
from warploom.operators.matmul.kernels.wgmma.spec import (
    BLOCK_SHARED_BYTES,
    Sink,
    Source,
    Spec,
    Tiling,
)
from warploom.schedule import Schedule
from warploom.schedule.auto.warps import onto_wgmma

_STAGING_BYTES = 8 * 4096 + 1024  # for each warp of the consumers, and the barriers


def fits(spec: Spec, form: Form) -> bool:
    t, d, out = spec.tiling, form.outputs["d"], spec.sink.epilogue.out
    simple = Tiling(
        t.tile_m, t.tile_n, 64, t.stages, 2, cluster_m=t.cluster_m, cluster_n=t.cluster_n
    )
    large = spec.registers is not None and t.tile_n % 64 == 0 and max(spec.sharers) <= 2
    roomy = t.stages * sum(spec.stage_bytes) + _STAGING_BYTES <= BLOCK_SHARED_BYTES
    plain = spec.sums == "running" and spec.sink == Sink(Epilogue(out))
    narrow = spec.a.dtype.size_bytes == out.size_bytes == 2
    matrices = all(each == Source(each.dtype, each.transposed) for each in spec.sources)
    steps = zip(d.shape, d.strides, Strided.packed("d", out, *d.shape).strides, strict=True)
    whole = all(size == 1 or stride == packed for size, stride, packed in steps)
    batched = form.a.shape[0] == form.b.shape[0] == d.shape[0]
    return all((t == simple, large, roomy, plain, narrow, matrices, whole, batched))


def main_step(spec: Spec, form: Form, alpha: Scalar | float, group: int) -> Step:
    """The launch for a `spec` that `fits`. An `alpha` that no call can change is 1."""

    def factor(array: Strided, source: Source, lines: str) -> Sized:
        shape, strides = ((sizes[0], *sizes[2:]) for sizes in (array.shape, array.strides))
        matrices = replace(array, shape=shape, strides=strides)
        return Sized(matrices, ("batches", lines, "K"), 1 if source.transposed else 2)

    return step(
        _Kernel(spec.tiling, group),
        a=factor(form.a, spec.a, "M"),
        b=factor(form.b, spec.b, "N"),
        d=Sized(form.outputs["d"], ("batches", "M", "N"), packed=True),
        alpha=alpha if isinstance(alpha, Scalar) else None,
    )


@dataclass(frozen=True, slots=True)
class _Kernel:
    name: ClassVar[str] = "scheduled_gemm"

    tiling: Tiling
    group: int

    def __call__(self, **given: Any) -> None:
        ProductLoops(Epilogue(given["d"].dtype), self.tiling.tile_k)(given)

    def scheduled(self, proc: ir.Proc) -> ir.Proc:
        t = self.tiling
        s = Schedule(proc).split("i", t.tile_m).split("j", t.tile_n)
        s = s.reorder("io", "jo", "panel", "ii", "ji")
        s = s.cache_read("a", "shared", at="panel", by=("ii", "k"))
        s = s.cache_read("b", "shared", at="panel", by=("k", "ji"))
        s = onto_wgmma(s.pad("jo").set_space("sums", "fragment"), "k", t.tile_m // 2)
        s = s.bind("io", "block.y").bind("jo", "block.x")
        for cache, across, blocks in (
            ("b_shared", "io", t.cluster_m),
            ("a_shared", "jo", t.cluster_n),
        ):
            s = s.multicast(cache, across, blocks) if blocks > 1 else s
        s = s.persistent("io", "jo", group=self.group * t.cluster_m)
        roles = ("producer", "consumer")
        return s.pipeline("panel", ("a_shared", "b_shared"), t.stages, roles, stores=["d"]).proc
