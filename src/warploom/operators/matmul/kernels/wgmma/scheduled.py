"""The plain product of 16-bit matrices in large tiles, as loops and a schedule.

It has the explicit kernel's main loop. That kernel serves whatever a schedule cannot say: splits of
K, ping-pong, swapped operands, and terms that are fetched while the tensor cores work.
"""

from dataclasses import dataclass
from typing import ClassVar

from warploom import ir
from warploom.lang import Array
from warploom.library.launching import Sized, step
from warploom.library.plan import Scalar, Step, Strided
from warploom.operators.matmul.kernels.canonical import CanonicalForm
from warploom.operators.matmul.kernels.loops import ProductLoops
from warploom.schedule import Schedule
from warploom.schedule.auto.warps import onto_wgmma
from warploom.tile.epilogue import Epilogue, EpilogueOperands
from warploom.tile.spec import BLOCK_SHARED_BYTES, GemmSpec, Operand, Output, Tiling

_STAGING_BYTES = 8 * 4096 + 1024  # for each warp of the consumers, and the barriers


def fits(spec: GemmSpec, form: CanonicalForm) -> bool:
    t, d, out = spec.tiling, form.outputs["d"], spec.output.epilogue.out
    simple = Tiling(
        t.tile_m, t.tile_n, 64, t.stages, 2, cluster_m=t.cluster_m, cluster_n=t.cluster_n
    )
    large = spec.registers is not None and t.tile_n % 64 == 0 and max(spec.sharers) <= 2
    roomy = t.stages * sum(spec.stage_bytes) + _STAGING_BYTES <= BLOCK_SHARED_BYTES
    plain = spec.accumulation == "running" and spec.output == Output(Epilogue(out))
    narrow = spec.a.dtype.size_bytes == out.size_bytes == 2
    matrices = all(each == Operand(each.dtype, each.transposed) for each in spec.operands)
    steps = zip(d.shape, d.strides, Strided.packed("d", out, *d.shape).strides, strict=True)
    whole = all(size == 1 or stride == packed for size, stride, packed in steps)
    batched = form.a.shape[0] == form.b.shape[0] == d.shape[0]
    return all((t == simple, large, roomy, plain, narrow, matrices, whole, batched))


def main_step(spec: GemmSpec, form: CanonicalForm, alpha: Scalar | None, group: int) -> Step:
    """The launch for a `spec` that `fits`."""

    def factor(array: Strided, operand: Operand, lines: str) -> Sized:
        matrices = array.permuted(0, 2, 3)
        return Sized(matrices, ("batches", lines, "K"), 1 if operand.transposed else 2)

    return step(
        _Kernel(spec.tiling, group),
        a=factor(form.a, spec.a, "M"),
        b=factor(form.b, spec.b, "N"),
        out=EpilogueOperands(
            Sized(form.outputs["d"], ("batches", "M", "N"), packed=True), alpha=alpha
        ),
    )


@dataclass(frozen=True, slots=True)
class _Kernel:
    name: ClassVar[str] = "scheduled_gemm"

    tiling: Tiling
    group: int

    def __call__(self, a: Array, b: Array, out: EpilogueOperands) -> None:
        ProductLoops(Epilogue(out.d.dtype), self.tiling.tile_k, "running", a, b, out).trace()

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
        return s.pipeline("panel", ("a_shared", "b_shared"), t.stages, roles, stores=["out_d"]).proc
