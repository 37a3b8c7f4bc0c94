"""Peers compute the problem. Without a GPU, cuBLASLt is a model of its documented interface."""

import ctypes
import itertools

import numpy as np
import pytest

from warploom.ir.dtypes import bf16, e4m3, e5m2, f16, f32
from warploom.library.reference import reference
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul import cublaslt
from warploom.operators.matmul.baselines import baselines as matmul_baselines
from warploom.operators.matmul.problem import Matmul
from warploom.tuning import baselines
from warploom.tuning.baselines import find_baselines
from warploom.tuning.operands import rotating_operands

torch = pytest.importorskip("torch")

FP8 = {"a": e4m3, "b": e4m3}
PRODUCTS = [
    *(
        Matmul(24, 40, 56, trans_a=trans_a, trans_b=trans_b)
        for trans_a, trans_b in itertools.product([False, True], repeat=2)
    ),
    Matmul(1, 40, 56, bias=True),
    Matmul(17, 25, 33),
    Matmul(24, 40, 56, 3, f16, f16, f16),
    Matmul(24, 40, 56, 1, f32, f32, f32, trans_b=False),
    Matmul(24, 40, 56, bias=True, activation="gelu"),
    Matmul(24, 40, 56, bias=True, residual=True),
    Matmul(24, 48, 56, activation="swiglu"),
    Matmul(24, 40, 56, bias=True, activation="gelu_tanh", training="forward"),
    Matmul(24, 40, 56, 2, activation="gelu_tanh", training="backward"),
    Matmul(24, 40, 56, activation="silu", training="backward"),
    Matmul(32, 48, 64, **FP8, fast_accumulate=True),
    Matmul(32, 48, 64, a=e4m3, b=e5m2, scale_a="tensor", scale_b="tensor", bias=True),
    Matmul(32, 48, 64, **FP8, scale_a="row", scale_b="row"),
]
BLOCK_SCALED = Matmul(128, 256, 512, **FP8, scale_a="block", scale_b="block")
OTHERS = [
    Conv2d(2, (9, 8), 8, 16, (3, 3), (2, 2), (1, 1)),
    Conv2d(2, (9, 8), 8, 8, (3, 3), groups=8, channels_last=False, bias=True),
    Conv2d(2, (9, 8), 8, 16, (1, 1), bias=True, activation="relu", residual=True),
    Conv2d(1, (6, 6), 8, 8, (2, 2), extra_padding=(1, 1), dtype=f32, out=f32),
    Dot(9, 100, f16, f16, scale_a="row"),
]


@pytest.mark.parametrize("problem", PRODUCTS + OTHERS, ids=str)
def test_pytorchs_call_computes_the_problem(problem):
    found = find_baselines(problem, rotating_operands(problem, "cpu"), iterations=1)

    assert found.notes == []
    assert list(found.laps) == ["vecdot" if isinstance(problem, Dot) else "torch"]


def test_bmm_stands_beside_vecdot_and_an_fp8_dot_has_no_peer():
    half, eighth = (
        find_baselines(problem, rotating_operands(problem, "cpu"), iterations=1)
        for problem in (Dot(4, 64), Dot(4, 64, e4m3, e4m3))
    )

    assert list(half.beside) == ["bmm"]
    assert (eighth.laps, eighth.notes) == ({}, ["PyTorch has no FP8 dot"])


def test_a_peer_that_fails_or_disagrees_is_a_note(monkeypatch):
    problem = Dot(4, 64)
    monkeypatch.setattr(
        "warploom.operators.dot.baselines._vecdot", lambda operands: operands["a"][:, 0]
    )
    monkeypatch.setattr(
        "warploom.operators.dot.baselines._bmm_dot", lambda operands: operands["a"] @ operands["b"]
    )

    found = find_baselines(problem, rotating_operands(problem, "cpu"), iterations=1)

    assert found.laps == found.beside == {}
    assert found.notes[0].startswith("vecdot is left out: its relative error is")
    assert found.notes[1].startswith("bmm is left out: mat1 and mat2 shapes")
    assert not torch.backends.cudnn.benchmark


class ModelOfCublasLt:
    """Column-major D = epilogue(op(A) op(B) + beta C), read from and written to host memory."""

    TYPES = ((0, f32), (2, f16), (14, bf16), (28, e4m3), (29, e5m2))

    def __init__(self):
        self.objects = {}

    def __call__(self, name, *arguments):
        if name.endswith("Create"):
            handle, *fields = arguments
            handle._obj.value = len(self.objects) + 1
            self.objects[handle._obj.value] = {"fields": [getattr(f, "value", f) for f in fields]}
        elif name.endswith("SetAttribute"):
            handle, attribute, value, _ = arguments
            self.objects[handle.value][attribute] = value._obj.value
        elif name == "MatmulAlgoGetHeuristic":
            arguments[-1]._obj.value = 2
        elif name == "Matmul":
            self.multiply(*arguments[1:12])

    def matrix(self, address, layout):
        layout = self.objects[layout.value]
        code, rows, columns, pitch = layout["fields"]
        shape, strides = (layout.get(5, 1), rows, columns), (layout.get(6, 0), 1, pitch)
        return self.array(address.value, dict(self.TYPES)[code], shape, strides)

    def array(self, address, dtype, shape, strides):
        strides = [step * dtype.size_bytes for step in strides]
        size = sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        memory = (ctypes.c_char * (size + dtype.size_bytes)).from_address(address)
        return np.ndarray(shape, dtype.numpy, memory, 0, strides)

    def scale(self, address, mode, outer, k):
        blocks = -(-k // 128)
        if address is None:
            return 1
        if mode == 4:
            return self.array(address, f32, (outer, blocks), (1, outer)).repeat(128, 1)[:, :k]
        if mode == 5:
            tiles = self.array(address, f32, (-(-outer // 128), blocks), (-(-blocks // 4) * 4, 1))
            return tiles.repeat(128, 0).repeat(128, 1)[:outer, :k]
        return self.array(address, f32, (outer, 1), (mode == 3, 0))

    def multiply(self, description, alpha, a, of_a, b, of_b, beta, c, of_c, d, of_d):
        set_to = self.objects[description.value].get
        a, b, d = self.matrix(a, of_a), self.matrix(b, of_b), self.matrix(d, of_d)
        a, b = (
            x.astype(float).mT if set_to(flag) else x.astype(float) for x, flag in ((a, 3), (b, 4))
        )
        a = a * self.scale(set_to(17), set_to(31), *a.shape[1:])
        b = (b.mT * self.scale(set_to(18), set_to(32), *b.mT.shape[1:])).mT
        result = alpha._obj.value * a @ b
        if beta._obj.value:
            result += beta._obj.value * self.matrix(c, of_c).astype(float)
        if set_to(7) & 4:
            result += self.array(set_to(8), bf16, (d.shape[1], 1), (1, 0)).astype(float)
        if set_to(7) & 128:
            z = self.array(set_to(11), bf16, d.shape, (set_to(13), 1, set_to(12)))
            if set_to(7) & 64:
                given = map(torch.from_numpy, (result, z.astype(float)))
                result = torch.ops.aten.gelu_backward(*given, approximate="tanh").numpy()
            else:
                z[...] = result
        if set_to(7) & 32:
            result = torch.nn.functional.gelu(torch.from_numpy(result), approximate="tanh").numpy()
        d[...] = result


@pytest.mark.parametrize(
    "problem",
    [
        *PRODUCTS,
        BLOCK_SCALED,
        BLOCK_SCALED.resized(k=640),
        Matmul(32, 48, 64, **FP8, scale_a="tensor", scale_b="row"),
    ],
    ids=str,
)
def test_cublaslt_is_given_the_transposed_problem(problem, monkeypatch):
    monkeypatch.setattr(cublaslt, "_call", ModelOfCublasLt())
    monkeypatch.setattr(cublaslt, "_context", lambda device: (None, torch.empty(1)))
    monkeypatch.setattr(cublaslt, "_current_stream", lambda: 0)
    sets = rotating_operands(problem, "cpu", cover_bytes=2 * problem.bytes_moved)
    baseline = matmul_baselines(problem, on_gpu=True)["cublaslt"]
    arranged = [baseline.arrange(operands) for operands in sets]

    best = baselines._run_of(problem, baseline, arranged, quick=True)

    for operands, given in zip(sets, arranged, strict=True):
        assert baselines._checked(problem, best, given, reference(problem, operands)) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("problem", [*PRODUCTS, BLOCK_SCALED, *OTHERS], ids=str)
def test_every_vendor_call_computes_the_problem_on_the_gpu(problem):
    found = find_baselines(
        problem, rotating_operands(problem, most_sets=2), quick=True, iterations=2
    )

    assert found.notes == []
    assert not isinstance(problem, Matmul) or list(found.laps) == ["torch", "cublaslt"]
