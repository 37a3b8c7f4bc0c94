"""The launch path against the real driver, with kernels that are too small to be at fault."""

import ctypes
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from warploom import l2, runtime
from warploom.errors import Error
from warploom.ir.dtypes import f16, f32, i32
from warploom.lower.launch import Launch, MapRecipe, Parameter
from warploom.runtime import driver

pytestmark = pytest.mark.gpu

MIB = 1 << 20
VECTOR = Parameter("x", f32, ("N",), (1,))
ADD = Launch(
    entry="add",
    parameters=(VECTOR, Parameter("alpha", f32), Parameter("y", f32, ("N",), (1,), written=True)),
    sizes=(("N", i32),),
    maps=(),
    blocks=(("floordiv", ("add", "N", 127), 128),),
    threads=128,
    shared_bytes=100_000,
    cluster=2,
    persistent=True,
    dependent=True,
)
ADD_BODY = """
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
  for (int i = blockIdx.x * 128 + threadIdx.x; i < N; i += gridDim.x * 128) y[i] += alpha * x[i];
"""


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def add(handmade):
    """y += alpha * x, as a persistent, dependent launch in clusters."""
    return handmade(ADD, ADD_BODY)


def ones_and_zeros(torch, size=100_003):
    return torch.ones(size, device="cuda"), torch.zeros(size, device="cuda")


def test_each_of_many_queued_launches_keeps_its_own_arguments(torch, add):
    x, y = ones_and_zeros(torch)

    for alpha in range(2000):
        add(x, alpha, y)

    assert y.unique().tolist() == [sum(range(2000))]


def test_a_launch_follows_the_callers_stream(torch, add):
    x, y = ones_and_zeros(torch)
    add(x, 1, y)
    torch.cuda.synchronize()

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a launch on any other stream would overtake the fill
        x.fill_(5)
        add(x, 1, y)
        assert y.unique().tolist() == [6]


def test_a_kernel_first_used_under_capture_replays_with_the_captured_arguments(torch, handmade):
    fresh = handmade(dataclasses.replace(ADD, entry="captured"), ADD_BODY)
    (x, y), (_, other) = ones_and_zeros(torch), ones_and_zeros(torch)
    graph = torch.cuda.CUDAGraph()

    with torch.cuda.graph(graph):
        fresh(x, 1, y)
        fresh(x, 2, y)
    fresh(x, 7, other)
    for _ in range(100):
        graph.replay()

    assert (y.unique().tolist(), other.unique().tolist()) == ([300], [7])


def test_threads_launch_on_their_own_streams_at_once(torch, add):
    x, _ = ones_and_zeros(torch)
    bound = add.bind(x.get_device(), [runtime.describe(x), runtime.PER_CALL, runtime.describe(x)])
    outputs = [torch.zeros_like(x) for _ in range(4)]
    streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(3))]
    calls = [
        (stream.cuda_stream, x.data_ptr(), float(number), y.data_ptr())
        for number, (stream, y) in enumerate(zip(streams, outputs, strict=True), 1)
    ]
    torch.cuda.synchronize()

    def work(call):  # the launch is this thread's first CUDA call
        for _ in range(200):
            bound.launch(*call)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, calls))
    torch.cuda.synchronize()

    assert [y.unique().tolist() for y in outputs] == [[200], [400], [600], [800]]


def test_a_context_of_the_callers_own_stays_current(torch, add):
    x, y = ones_and_zeros(torch)
    bound = add.bind(x.get_device(), [runtime.describe(x), 3.0, runtime.describe(y)])
    addresses = x.data_ptr(), y.data_ptr()
    own = driver.call("cuCtxCreate", None, 0, x.get_device())
    try:
        bound.launch(0, *addresses)
        current = int(driver.call("cuCtxGetCurrent"))
        expected = int(own)
    finally:
        driver.call("cuCtxDestroy", own)

    assert current == expected
    assert y.unique().tolist() == [3]


def test_cupy_arrays_run_on_cupys_stream(add):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray([1.0] * 1000, cupy.float32)
        place = runtime.locate([runtime.describe(x)])
        y = place.empty((1000,), f32)
        y.set(x.get())
        add(x, 2, y)

        assert place.stream == cupy.cuda.get_current_stream().ptr != 0
        assert set(y.get().tolist()) == {3}


def test_arrays_of_an_unknown_library_go_in_and_come_out_through_dlpack(torch, add):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    x, _ = ones_and_zeros(torch)
    place = runtime.locate([runtime.describe(Foreign(x))])
    result = place.empty(x.shape, f32)
    y = torch.from_dlpack(result).zero_()

    add(Foreign(x), 2, result)

    assert y.unique().tolist() == [2]


def test_tma_reads_through_the_map_of_each_address(torch, handmade):
    matrix = Parameter("x", f16, ("M", 40), (40, 1), alignment_bytes=16)
    tile = Parameter("y", f16, (8, 64), (64, 1), written=True)
    recipe = MapRecipe(0, dims=(1, 0), box=(64, 8), swizzle_bytes=0)
    body = r"""
      __shared__ alignas(128) short tile[512];
      __shared__ long long barrier;
      unsigned to = __cvta_generic_to_shared(tile), full = __cvta_generic_to_shared(&barrier);
      asm volatile(
        "{ .reg .pred done;"
        "  mbarrier.init.shared::cta.b64 [%1], 1;"
        "  fence.proxy.async;"
        "  mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], 1024;"
        "  cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        "    [%0], [%2, {%3, %3}], [%1];"
        "  WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0;"
        "  @!done bra WAIT; }" :: "r"(to), "r"(full), "l"(&map0), "r"(0) : "memory");
      for (int i = 0; i < 512; ++i) y[i] = tile[i];
    """
    load = handmade(Launch("load", (matrix, tile), (("M", i32),), (recipe,), (1,), 1, 0), body)
    inputs = torch.randn(16, 5, 40, dtype=torch.float16, device="cuda")
    outputs = torch.full((16, 8, 64), torch.nan, dtype=torch.float16, device="cuda")

    for x, y in zip(inputs, outputs, strict=True):
        load(x, y)

    padded = torch.nn.functional.pad(inputs, (0, 24, 0, 3))
    torch.testing.assert_close(outputs, padded, rtol=0, atol=0)


def set_aside_bytes():
    return driver.call("cuCtxGetLimit", driver.api().CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE)


@pytest.mark.parametrize("asked", [None, 0, 1, 5_000_001, 1 << 30])
def test_l2_scopes_nest_report_their_grants_and_restore_the_limit(torch, add, asked):
    x, y = ones_and_zeros(torch, 3 * MIB)
    most, before = runtime.card(x.get_device()).persisting_l2_bytes, set_aside_bytes()

    with pytest.raises(KeyError), l2.persist(x) as outer:
        during = set_aside_bytes()
        with l2.persist(y, set_aside_bytes=asked) as inner:
            add(x, 1, y)
            assert inner.granted_bytes <= inner.requested_bytes
            assert outer.granted_bytes + inner.granted_bytes <= set_aside_bytes() <= most
        assert set_aside_bytes() == during
        add(x, 1, y)
        raise KeyError

    assert (outer.granted_bytes, outer.hit_ratio) == (12 * MIB, 1)
    assert set_aside_bytes() == before
    assert y.unique().tolist() == [2]


def test_a_graph_is_captured_inside_an_l2_scope_and_not_round_one(torch, add):
    x, y = l2.pack(*ones_and_zeros(torch))
    graph = torch.cuda.CUDAGraph()

    with l2.persist(x, y):
        with torch.cuda.graph(graph):
            add(x, 1, y)
            with pytest.raises(Error, match="Enter the scope first"), l2.persist(x):
                pass
        for _ in range(10):
            graph.replay()

    assert y.unique().tolist() == [10]


def test_a_created_stream_has_the_window_only_inside_the_scope(torch):
    x, side = torch.ones(MIB, device="cuda"), torch.cuda.Stream()

    def window():
        value = (ctypes.c_uint64 * 8)()
        get = driver.entry_point("cuStreamGetAttribute")
        assert get(driver.pointer(side.cuda_stream), 1, value) == 0
        return value[0], value[1]

    with l2.persist(x, stream=side):
        assert window() == (x.data_ptr(), 4 * MIB)
    assert window()[1] == 0
