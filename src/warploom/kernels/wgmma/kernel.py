"""The kernel: persistent and warp-specialised, with a ring of stages that TMA fills.

    warps 0 to 3, and 4 to 7    consumers: wgmma, then the epilogue and the stores
    the next two warps          producers: one thread of each loads one operand

Every size and stride is symbolic, so one binary serves all problems of its kind.
"""

import inspect
from collections.abc import Sequence
from typing import Any

from warploom import isa, lang
from warploom.ir import DType, Proc
from warploom.ir.dtypes import f32, i32
from warploom.kernels.wgmma.feed import GEOMETRY, Feed, Window
from warploom.kernels.wgmma.products import Multiplier
from warploom.kernels.wgmma.spec import Source, Spec
from warploom.kernels.wgmma.splits import ClusterSplit, StreamSplit
from warploom.kernels.wgmma.stores import Stores
from warploom.kernels.wgmma.team import Consumer
from warploom.kernels.wgmma.terms import Terms
from warploom.kernels.wgmma.work import Item, Place, Work


@lang.kernel
def wgmma_gemm(
    a: Any, b: Any, d: Any, c: Any, bias: Any, scale_a: Any, scale_b: Any, partials: Any,
    flags: Any, alpha: Any, beta: Any, clusters: Any, slices: Any, group: Any, prefetch: Any,
    filter_w: Any, out_h: Any, out_w: Any, stride_y: Any, stride_x: Any, pad_y: Any,
    pad_x: Any, dilation_y: Any, dilation_x: Any, *, spec: Spec,
) -> None:  # fmt: skip
    t = spec.tiling
    first_producer = 4 * t.consumers
    warps = first_producer + (4 if spec.registers else 2)
    isa.launch(
        clusters * t.cluster,
        threads=32 * warps,
        cluster=t.cluster,
        persistent=t.cluster_k == 1,
        dependent=True,
        blocks_per_sm=spec.blocks_per_sm,
    )
    window, steps = None, lang.ceil_div(b.shape[3], t.tile_k)
    if spec.a.image:
        pairs = (out_h, out_w), (stride_y, stride_x), (pad_y, pad_x), (dilation_y, dilation_x)
        window, steps = Window(*pairs, filter_w, b.shape[3]), steps * b.shape[1]
    if t.swap:
        a, b, d, c = b, a, d.permute(0, 2, 1), c and c.permute(0, 2, 1)

    place = Place(spec)
    feeds = Feed(spec, 0, a, place, window), Feed(spec, 1, b, place, window)
    ring = isa.Ring(t.stages, 4 * t.team * (t.cluster_m + t.cluster_n - 1), producers=2)
    terms = Terms(spec, {"bias": bias, "scale_a": scale_a, "scale_b": scale_b}, alpha, beta)
    stores = Stores(spec, terms, d, c)
    split: ClusterSplit | StreamSplit | None = None
    if t.cluster_k > 1:
        split = ClusterSplit(spec, place, feeds[t.tile_n > t.tile_m].stages)
    elif t.stream_k:
        split = StreamSplit(spec, partials, flags)

    with lang.when(isa.thread_index() == 32):
        isa.prefetch_tensor_maps()
    with lang.when(isa.thread_index() == 0):
        ring.init()
        stores.init()
        if isinstance(split, ClusterSplit):
            split.init()
        isa.fence_mbarrier_init()
    isa.sync_threads()
    if t.cluster > 1:
        isa.cluster_sync(relaxed=True)

    budgets = spec.registers or (None, None)
    with isa.role("producer", range(first_producer, warps), budgets[0]):
        work = Work(spec, place, d.shape, steps, slices, group)
        for feed in feeds:
            with lang.when(isa.warp_index() == first_producer + feed.side):
                with lang.when(isa.elect()):
                    feed.produce(ring, work, prefetch)
    with isa.role("consumer", range(first_producer), budgets[1]):
        consumer, work = Consumer(t), Work(spec, place, d.shape, steps, slices, group)
        multiplier = Multiplier(spec, ring, feeds, place, consumer.member, (scale_a, scale_b))
        _consume(consumer, multiplier, work, stores, split)


def _consume(
    consumer: Consumer,
    multiplier: Multiplier,
    work: Work,
    stores: Stores,
    split: ClusterSplit | StreamSplit | None,
) -> None:
    spec = multiplier.spec
    pingpong = spec.tiling.pingpong

    def run(item: Item) -> None:
        with lang.when(item.number < 2):
            isa.wait_for_previous_kernel()
        stores.begin(consumer, item)
        consumer.take_turn(item.number)
        meanwhile = stores.fetch_c if spec.stages_c else None
        sums = multiplier.multiply(
            item, meanwhile, lambda: consumer.pass_turn(item.number, work.count)
        )
        if isinstance(split, ClusterSplit):
            split.exchange(consumer, sums)
            stores.store(sums, lambda chunk: split.owns(consumer, chunk))
        elif isinstance(split, StreamSplit):
            with lang.when(item.last):
                split.collect(consumer, sums, item)
                stores.store(sums)
            with lang.otherwise():
                split.hand_on(consumer, sums)
        else:
            stores.store(sums)

    if pingpong:
        multiplier.cursor.advance(consumer.index * work.steps)
    for item in work.items(consumer.index, 2) if pingpong else work.items():
        run(item)
        if pingpong:
            multiplier.cursor.advance(work.steps)
    stores.drain(consumer)


def parameters(spec: Spec) -> dict[str, lang.Tensor | DType]:
    """The parameters that this kernel has, in order."""
    t, sink = spec.tiling, spec.sink
    minor = 1 if sink.column_major else 2
    outputs = ("out_batches", "M", "N")
    types: dict[str, Any] = {
        "a": _operand("a", spec.a),
        "b": _operand("b", spec.b),
        "d": _array("d", sink.epilogue.out, outputs, minor if spec.route == "tma" else None),
        "c": sink.c and _array("c", sink.c, outputs, minor if spec.stages_c else None),
    }
    vectors = {"bias": sink.bias}
    for name, mode in (("scale_a", sink.scale_a), ("scale_b", sink.scale_b)):
        vectors[name] = f32 if mode != "none" or spec.sums == "scaled" else None
    for name, dtype in vectors.items():
        types[name] = dtype and _array(name, dtype, [f"{name}_size_{n}" for n in range(3)])
    if t.stream_k:
        quads = (t.row_blocks, t.tile_n // 8, 128, 4)
        types["partials"] = lang.tensor(f32, "blocks", t.consumers, *quads)
        types["flags"] = lang.tensor(i32, "blocks", t.consumers)
    types |= {"alpha": f32, "beta": sink.c and f32}
    types |= dict.fromkeys(("clusters", "slices", "group", "prefetch"), i32)
    if spec.a.image:
        types |= dict.fromkeys(GEOMETRY, i32)
    return {name: kind for name, kind in types.items() if kind}


def build(spec: Spec) -> Proc:
    absent = dict.fromkeys(inspect.signature(wgmma_gemm.function).parameters)
    return wgmma_gemm.trace(**absent | parameters(spec) | {"spec": spec})


def _operand(name: str, source: Source) -> lang.Tensor:
    if source.image:
        return _array(name, source.dtype, ("images", "height", "width", "channels"), 3)
    shape = (f"{name}_batches", f"{name}_parts", f"{name}_lines", "K")
    return _array(name, source.dtype, shape, 2 if source.transposed else 3, source.constant)


def _array(
    name: str, dtype: DType, shape: Sequence[str], minor: int | None = None, constant: bool = False
) -> lang.Tensor:
    strides = [1 if dim == minor else f"{name}_stride_{dim}" for dim in range(len(shape))]
    return lang.tensor(dtype, *shape, strides=strides, constant=constant)
