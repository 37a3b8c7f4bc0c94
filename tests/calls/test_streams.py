"""Streams, graphs and threads on a GPU. Ragged and deep problems use scratch memory."""

import concurrent.futures

import pytest
import torch
from exact import F32, assert_exact, integers, product

import warploom as wl
from warploom import calls
from warploom.runtime import driver

pytestmark = pytest.mark.gpu

SIZES = [(64, 128, 16384), (300, 257, 1031)]
_BUSY_CYCLES = 20_000_000


def operands(m, n, k):
    return integers("cuda", m, k), integers("cuda", n, k)


def linear(x, weight):
    return wl.linear(x, weight, out_dtype=F32)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_a_call_is_ordered_with_the_current_stream(sizes):
    x, weight = operands(*sizes)
    late = torch.zeros_like(x)
    linear(late, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(_BUSY_CYCLES)
        late.copy_(x)
        assert_exact(linear(late, weight), product(x, weight.T))


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_two_streams_at_once_share_no_scratch(sizes):
    work = [(torch.cuda.Stream(), *operands(*sizes), []) for _ in range(2)]
    linear(*work[0][1:3])
    torch.cuda.synchronize()
    for turn in range(50):
        for stream, x, weight, results in work:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(0 if turn else _BUSY_CYCLES)  # so that both queues fill
                results.append(linear(x, weight))
    torch.cuda.synchronize()
    for _, x, weight, results in work:
        assert_exact(torch.stack(results), product(x, weight.T).expand(50, -1, -1))


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("warm", [True, False], ids=["warm", "cold"])
def test_a_graph_outlives_larger_calls_and_an_emptied_allocator(sizes, warm):
    m, n, k = sizes
    x, weight = operands(m - (not warm), n, k)
    if warm:
        linear(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = linear(x, weight)
    linear(*operands(m, n, 2 * k + k % 2))
    torch.cuda.empty_cache()
    bystander = torch.zeros(64 << 20, dtype=torch.uint8, device="cuda")
    for _ in range(100):
        x.copy_(integers("cuda", *x.shape))
        graph.replay()
        assert_exact(out, product(x, weight.T))
    assert not bystander.any()


def test_threads_that_have_never_used_cuda_call_at_once():
    cases = [operands(*SIZES[0]) for _ in range(4)]

    def repeat(case):
        return [linear(*case) for _ in range(50)]

    with concurrent.futures.ThreadPoolExecutor(len(cases)) as threads:
        for (x, weight), results in zip(cases, threads.map(repeat, cases), strict=True):
            assert_exact(torch.stack(results), product(x, weight.T).expand(50, -1, -1))


def test_a_chain_of_calls_waits_for_each_result():
    x = integers("cuda", 16, 1024)
    shuffle = torch.eye(1024, device="cuda", dtype=x.dtype).roll(1, 0)
    y = x
    for _ in range(200):
        y = wl.linear(y, shuffle, constant_weights=True)
    assert torch.equal(y, x.roll(200, 1))


def test_a_call_is_ordered_with_a_green_contexts_default_stream(monkeypatch):
    monkeypatch.setattr(driver, "device_count", lambda: 2)  # launches then check the context
    calls.forget()
    x, weight = operands(256, 256, 512)
    late = torch.zeros_like(x)
    linear(late, weight)
    torch.cuda.synchronize()

    cu, card = driver.api(), driver.call("cuDeviceGet", 0)
    sms = driver.call("cuDeviceGetDevResource", card, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    _, groups, *_ = cu.cuDevSmResourceSplitByCount(1, sms, 0, 32)
    resources = driver.call("cuDevResourceGenerateDesc", groups, 1)
    flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = driver.call("cuGreenCtxCreate", resources, card, flags)
    driver.call("cuCtxPushCurrent", driver.call("cuCtxFromGreenCtx", green))
    try:
        torch.cuda._sleep(_BUSY_CYCLES)
        late.copy_(x)
        result = linear(late, weight)
        torch.cuda.synchronize()
    finally:
        driver.call("cuCtxPopCurrent")
        calls.forget()
    torch.cuda.synchronize()
    assert_exact(result, product(x, weight.T))
