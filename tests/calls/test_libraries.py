"""Arrays of NumPy, CuPy and libraries that are known only through DLPack."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import warploom as wl


def integers(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_numpy_arrays_may_be_reversed_or_read_only(dtype):
    a = integers(9, 20, dtype=dtype)[::-1, ::-2]
    b = np.broadcast_to(integers(10, 1, dtype=dtype), (10, 7))
    out = np.zeros((9, 7), dtype)[::-1]
    expected = a.astype(float) @ b.astype(float)

    fresh = wl.matmul(a, b)

    assert type(fresh) is np.ndarray and fresh.dtype == dtype
    assert wl.matmul(a, b, out=out) is out
    for result in fresh, out:
        np.testing.assert_array_equal(result.astype(float), expected)
    np.testing.assert_array_equal(wl.dot(a, a), (a.astype(float) ** 2).sum(-1))


def test_a_dlpack_array_gets_a_dlpack_result(device):
    a, b = (torch.from_numpy(integers(*shape)).to(device) for shape in [(9, 10), (10, 7)])
    assert torch.equal(torch.from_dlpack(wl.matmul(Foreign(a), Foreign(b))), a @ b)
    assert torch.equal(wl.matmul(a, Foreign(b)), a @ b)


def test_the_operators_do_not_load_pytorch():
    script = (
        "import sys, numpy as np, warploom as wl; x = np.ones(4, np.float32);"
        "assert wl.dot(x, x) == 4 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_cupy_arrays_run_on_cupys_stream_and_in_its_graphs():
    cupy = pytest.importorskip("cupy")
    a, b = integers(300, 131), integers(131, 257)
    expected = a.astype(np.float32) @ b.astype(np.float32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        on_gpu = cupy.asarray(a), cupy.asarray(b)
        out = wl.matmul(*on_gpu)
        assert type(out) is cupy.ndarray
        np.testing.assert_array_equal(out.get(), expected)

        stream.begin_capture()
        wl.matmul(*on_gpu, out=out)
        graph = stream.end_capture()
        bystanders = [cupy.zeros(1 << size, np.uint8) for size in range(12, 20)]
        out.data.memset_async(0, out.nbytes, stream)
        graph.launch(stream)
        np.testing.assert_array_equal(out.get(), expected)
        assert not any(bystander.get().any() for bystander in bystanders)


@pytest.mark.gpu
def test_mixed_libraries_are_captured_on_one_stream_and_refused_on_two():
    cupy = pytest.importorskip("cupy")
    a, b = torch.from_numpy(integers(64, 128)).cuda(), cupy.asarray(integers(128, 64))
    expected = a @ torch.from_dlpack(b)
    foreign, graph = Foreign(expected), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for refused in (a, b), (b, a), (foreign, a):
            with pytest.raises(wl.Error, match="a graph is being captured"):
                wl.matmul(*refused)
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            result = wl.matmul(a, b)
    a.neg_()
    graph.replay()
    assert torch.equal(result, -expected)
