"""The wgmma kernel. Every size and stride is symbolic, so one binary serves all of its kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from warploom.lang import Array, Value
from warploom.library.launching import Sized
from warploom.library.plan import Strided
from warploom.operators.matmul.kernels.canonical import Im2colGeometry
from warploom.operators.matmul.kernels.wgmma.producers import (
    FilterProducer,
    GatedProducer,
    ImageProducer,
    JoinedProducer,
)
from warploom.tile import gemm
from warploom.tile.epilogue import EpilogueOperands
from warploom.tile.mainloop import BlockScales, MainLoop
from warploom.tile.prefetch import SharedPrefetch
from warploom.tile.producer import TmaProducer
from warploom.tile.scatter import PixelScatter, ScatteredStores
from warploom.tile.scheduler import PersistentScheduler, StreamKScheduler, TileGrid
from warploom.tile.spec import GemmSpec, Operand
from warploom.tile.split_k import ClusterReduction, StreamKReduction, StreamKWorkspace
from warploom.tile.stores import Stores


@dataclass(frozen=True, slots=True)
class WgmmaKernel:
    name: ClassVar[str] = "wgmma_gemm"
    main_loop: ClassVar[Any] = MainLoop
    scheduler: ClassVar[Any] = PersistentScheduler
    stores: ClassVar[Any] = Stores

    spec: GemmSpec

    def __call__(
        self,
        a: Array,
        b: Sequence[Array],
        out: EpilogueOperands,
        clusters: Value,
        prefetch: Value | SharedPrefetch,
        lead: Value,
        grid: TileGrid,
        block_scales: BlockScales | None = None,
        workspace: StreamKWorkspace | None = None,
        geometry: Any = None,
        scatter: PixelScatter | None = None,
    ) -> None:
        spec, t = self.spec, self.spec.tiling
        gemm.launch(spec, clusters)
        by_tma = None if isinstance(prefetch, SharedPrefetch) else prefetch
        left, right = (self._producer(side, a, b, geometry, by_tma, lead) for side in (0, 1))
        loop = self.main_loop(spec, (left, right), block_scales)
        stores = ScatteredStores(spec, out, scatter) if scatter else self.stores(spec, out)
        if workspace:
            stream_k = StreamKScheduler(spec, grid, workspace.take_ticket(t.cluster))
            gemm.run(stream_k, loop, stores, StreamKReduction(stream_k, workspace))
            return
        larger = right if t.tile_n > t.tile_m else left
        reduction = ClusterReduction(spec, larger.stages) if t.cluster_k > 1 else None
        scheduler = self.scheduler(spec, grid)

        def prefetch_first_tile() -> None:
            if isinstance(prefetch, SharedPrefetch):
                tile = scheduler.first_tile()
                for producer in left, right:
                    if not producer.operand.constant:
                        prefetch.run(producer, tile)

        gemm.run(scheduler, loop, stores, reduction, prefetch_first_tile)

    def _producer(
        self, side: int, a: Array, b: Sequence[Array], geometry: Im2colGeometry | None, *timing: Any
    ) -> TmaProducer:
        spec, is_a = self.spec, side == self.spec.a_side
        array = a if is_a else b[0]
        if geometry:
            kind = ImageProducer if is_a else FilterProducer
            return kind(spec, side, array, geometry, b[0].shape[3], *timing)
        if is_a or len(b) == 1:
            return TmaProducer(spec, side, array, *timing)
        separate = GatedProducer if spec.output.epilogue.gated else JoinedProducer
        return separate(spec, side, b, *timing)


def factor_argument(name: str, array: Strided, operand: Operand) -> Sized:
    """A or B, as a `TmaProducer` takes it."""
    if operand.image:
        return Sized(array, ("images", "height", "width", "channels"), 3)
    sizes = (f"{name}_batches", f"{name}_parts", f"{name}_lines", "K")
    return Sized(array, sizes, 2 if operand.transposed else 3, constant=operand.constant)


def output_arguments(out: EpilogueOperands, spec: GemmSpec) -> EpilogueOperands:
    """The operands, from [batch, n] biases and a Matmul's scales, as `Stores` takes them."""
    minor = 1 if spec.output.column_major else 2
    halves = 2 if spec.output.epilogue.gated and len(out.biases) < 2 else 1

    def matrix(array: Strided | None, by_tma: bool) -> Sized | None:
        sizes = "out_batches", "M", "N"
        return Sized(array, sizes, minor if by_tma else None) if array else None

    return out._replace(
        d=matrix(out.d, spec.route == "tma"),
        z=matrix(out.z, spec.route == "tma"),
        c=matrix(out.c, spec.stages_c),
        biases=tuple(bias.cut(1, halves) for bias in out.biases),
        scale_a=out.scale_a and out.scale_a.permuted(0, 1).cut(1, 1),
        scale_b=out.scale_b and out.scale_b.permuted(0, 2).cut(1, halves),
    )
