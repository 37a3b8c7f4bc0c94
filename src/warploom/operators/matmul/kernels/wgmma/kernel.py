"""The kernel: persistent and warp-specialised, with a ring of stages that TMA fills.

    one to three warpgroups    consumers: wgmma, then the epilogue and the stores
    the next two warps         producers: one thread of each loads one operand

Every size and stride is symbolic, so one binary serves all problems of its kind.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from warploom import isa, lang
from warploom.ir import DType, Proc
from warploom.ir.dtypes import f32, i32
from warploom.library import launching
from warploom.operators.matmul.kernels import joined
from warploom.operators.matmul.kernels.wgmma.feed import GEOMETRY, Feed, Window
from warploom.operators.matmul.kernels.wgmma.products import Multiplier
from warploom.operators.matmul.kernels.wgmma.spec import Source, Spec
from warploom.operators.matmul.kernels.wgmma.splits import ClusterSplit, StreamSplit
from warploom.operators.matmul.kernels.wgmma.stores import Stores
from warploom.operators.matmul.kernels.wgmma.team import Consumer
from warploom.operators.matmul.kernels.wgmma.terms import Terms
from warploom.operators.matmul.kernels.wgmma.work import Item, Place, Work, work_arguments

_COUNTS = ("clusters", "prefetch", "lead")


@dataclass(frozen=True, slots=True)
class _Kernel:
    name: ClassVar[str] = "wgmma_gemm"

    spec: Spec

    def __call__(self, **given: Any) -> None:
        _trace(self.spec, given)


def _trace(spec: Spec, given: Mapping[str, Any]) -> None:
    t = spec.tiling
    first_producer = 4 * t.consumers
    warps = first_producer + (4 if spec.registers else 2)
    isa.launch(
        given["clusters"] * t.cluster,
        threads=32 * warps,
        cluster=t.cluster,
        persistent=t.cluster_k == 1,
        dependent=True,
        blocks_per_sm=spec.blocks_per_sm,
    )
    a, b = [given["a"]], list(joined.parts(given, joined.WEIGHTS).values())
    d, c, z = given["d"], given.get("c"), given.get("z")
    window = Window.of(given, channels=b[0].shape[3]) if spec.a.image else None
    if t.swap:
        a, b, (d, c, z) = b, a, (x and x.permute(0, 2, 1) for x in (d, c, z))

    place = Place(spec)
    work = Work(spec, place, given)
    feeds = Feed(spec, 0, a, place, window), Feed(spec, 1, b, place, window)
    ring = isa.Ring(t.stages, 4 * t.team * (t.cluster_m + t.cluster_n - 1), producers=2)
    terms = Terms(spec, given)
    stores = Stores(spec, terms, d, c, z)
    split: ClusterSplit | StreamSplit | None = None
    if t.cluster_k > 1:
        split = ClusterSplit(spec, place, feeds[t.tile_n > t.tile_m].stages)
    elif t.stream_k:
        split = StreamSplit(spec, given["partials"], given["flags"])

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
        for feed in feeds:
            with lang.when(isa.warp_index() == first_producer + feed.side):
                with lang.when(isa.elect()):
                    feed.produce(ring, work, given["prefetch"], given["lead"])
    with isa.role("consumer", range(first_producer), budgets[1]):
        consumer, scales = Consumer(t), (given.get("scale_a"), given.get("scale_b"))
        multiplier = Multiplier(spec, ring, feeds, place, consumer.member, scales)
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
                split.collect(consumer, sums, work.helpers(item))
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
    outputs, stored = ("out_batches", "M", "N"), minor if spec.route == "tma" else None
    count = max(1, len(spec.b.widths))
    types: dict[str, Any] = {
        "a": _operand("a", spec.a),
        **{name: _operand(name, spec.b) for name in joined.WEIGHTS[:count]},
        "d": _array("d", sink.epilogue.out, outputs, stored),
        "z": sink.epilogue.keeps and _array("z", sink.epilogue.out, outputs, stored),
        "c": sink.c and _array("c", sink.c, outputs, minor if spec.stages_c else None),
    }
    vectors = dict.fromkeys(joined.BIASES[:count], sink.bias)
    for name, mode in (("scale_a", sink.scale_a), ("scale_b", sink.scale_b)):
        vectors[name] = f32 if mode != "none" or spec.sums == "scaled" else None
    for name, dtype in vectors.items():
        types[name] = dtype and _array(name, dtype, [f"{name}_size_{n}" for n in range(3)])
    if t.stream_k:
        types["partials"] = lang.tensor(f32, "blocks", *t.partials_shape)
        types["flags"] = lang.tensor(i32, "blocks", t.consumers)
    types |= {"alpha": f32, "beta": sink.c and f32}
    types |= dict.fromkeys(_COUNTS, i32)
    for name, value in work_arguments(1, 1, (1, 1), 1, 1, 1).items():
        types[name] = value.dtype if isinstance(value, launching.Typed) else i32
    if spec.a.image:
        types |= dict.fromkeys(GEOMETRY, i32)
    return {name: kind for name, kind in types.items() if kind}


def build(spec: Spec) -> Proc:
    return launching.build(_Kernel(spec), tuple(parameters(spec).items()))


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
