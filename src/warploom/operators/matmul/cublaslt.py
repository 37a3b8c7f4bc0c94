"""Every algorithm that cuBLASLt offers for a problem, so that the best of them can be the peer.

cuBLASLt is column-major, so it computes our D = A B as D' = B' A': its first operand is our B.
The library comes with PyTorch's CUDA build, and no operator of ours calls it.
"""

import ctypes
import functools
import weakref
from typing import Any

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16, e4m3, e5m2, f16, f32
from warploom.library.reference import Array, Operands
from warploom.operators.matmul.problem import Matmul

WORKSPACE_BYTES = 64 << 20

# These are the values of library_types.h and cublasLt.h.
_TYPES = {f32: 0, f16: 2, bf16: 14, e4m3: 28, e5m2: 29}
_COMPUTE_32F = 68
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _FAST_ACCUMULATE = 3, 4, 7, 25
_POINTERS = {"bias": 8, "z": 11, "scale_b": 17, "scale_a": 18}
_Z_PITCH, _Z_BATCH_STRIDE = 12, 13
_SCALE_MODE_A, _SCALE_MODE_B = 31, 32
_SCALE_MODES = {"row": (3, 3), "block": (5, 4)}  # outer vectors; 128x128 on our B, 1x128 on our A
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MOST_WORKSPACE = 1
_ALIGNMENTS = {"b": 5, "a": 6, "c": 7, "d": 8}
_NO_EPILOGUE, _BIAS = 1, 4
# cuBLASLt's only GELU is the tanh form. It stands for both, which favours the peer.
_ACTIVATIONS = {None: 0, "relu": 2, "gelu": 32, "gelu_tanh": 32}
_GELU_IN_TRAINING = {"forward": 160, "backward": 192}
_STATUSES = {3: "out of memory", 7: "invalid value", 13: "launch failed", 15: "not supported"}


class _Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", ctypes.c_uint64 * 8),
        ("workspace_bytes", ctypes.c_size_t),
        ("status", ctypes.c_int),
        ("waves", ctypes.c_float),
        ("reserved", ctypes.c_int * 4),
    )


def fuses(problem: Matmul) -> bool:
    """Whether cuBLASLt has an epilogue for the problem's activation."""
    return problem.activation in _ACTIVATIONS and not (
        problem.training == "backward" and (problem.bias or problem.activation == "relu")
    )


class Product:
    """A problem as cuBLASLt describes it, for operands with the strides of `example`.

    The problem must be one that it `fuses`. Scales are as `baselines` arranges them.
    """

    def __init__(self, problem: Matmul, example: Operands) -> None:
        if not problem.a.is_fp8 and (problem.scale_a, problem.scale_b) != ("none", "none"):
            raise Error("cuBLASLt scales only FP8 operands.")
        self._backward = problem.training == "backward"
        self._example = example = self._renamed(example)
        self._alpha, self._beta = ctypes.c_float(1), ctypes.c_float(problem.residual)
        self._description = self._create("MatmulDesc", _COMPUTE_32F, _TYPES[f32])
        self._describe(_TRANSPOSE_A, ctypes.c_int(problem.trans_b))
        self._describe(_TRANSPOSE_B, ctypes.c_int(problem.trans_a))
        epilogue = _ACTIVATIONS[problem.activation]
        if problem.training:
            epilogue, z = _GELU_IN_TRAINING[problem.training], example["z"]
            self._describe(_Z_PITCH, ctypes.c_int64(z.stride(-2)))
            self._describe(_Z_BATCH_STRIDE, ctypes.c_int64(z.stride(0) * (z.dim() == 3)))
        self._describe(_EPILOGUE, ctypes.c_uint32(epilogue | _BIAS * problem.bias or _NO_EPILOGUE))
        if problem.a.is_fp8:
            self._describe(_FAST_ACCUMULATE, ctypes.c_int8(problem.fast_accumulate))
        if modes := _SCALE_MODES.get(problem.scale_a) or _SCALE_MODES.get(problem.scale_b):
            self._describe(_SCALE_MODE_A, ctypes.c_int(modes[0]))
            self._describe(_SCALE_MODE_B, ctypes.c_int(modes[1]))
        c_dtype = bf16 if problem.out.is_fp8 else problem.out
        self._layouts = {
            "b": self._layout(problem.b, example["b"], problem.trans_b),
            "a": self._layout(problem.a, example["a"], problem.trans_a),
            "c": self._layout(c_dtype, example.get("c", example["d"]), False),
            "d": self._layout(problem.out, example["d"], False),
        }
        self._unread_c = None if problem.out.is_fp8 else "d"

    def algorithms(self, most: int) -> list[_Heuristic]:
        """In the order of cuBLASLt's own preference. Raises `Error` if there are none."""
        preference = self._create("MatmulPreference")
        _set("MatmulPreference", preference, _MOST_WORKSPACE, ctypes.c_uint64(WORKSPACE_BYTES))
        for name, attribute in _ALIGNMENTS.items():
            address = self._example[name if name in self._example else "d"].data_ptr() | 256
            _set("MatmulPreference", preference, attribute, ctypes.c_uint32(address & -address))
        self._point_at(self._example)  # the choice depends on their presence and alignment
        found, count = (_Heuristic * most)(), ctypes.c_int()
        handle, _ = _context(self._example["d"].device)
        _call(
            "MatmulAlgoGetHeuristic",
            *(handle, self._description, *self._layouts.values()),
            *(preference, most, found, ctypes.byref(count)),
        )
        usable = [result for result in found[: count.value] if not result.status]
        if not usable:
            raise Error("cuBLASLt has no algorithm for this problem.")
        return usable

    def run(self, algorithm: _Heuristic, operands: Operands) -> Array:
        """Computes `operands["d"]` on the current stream, and returns it."""
        handle, workspace = _context(operands["d"].device)
        operands = self._renamed(operands)
        self._point_at(operands)
        c = "c" if "c" in operands else self._unread_c
        a_at, b_at, d_at = (_address(operands[name]) for name in "abd")
        c_at, layouts = _address(operands[c]) if c else None, self._layouts
        _call(
            "Matmul",
            *(handle, self._description),
            *(ctypes.byref(self._alpha), b_at, layouts["b"], a_at, layouts["a"]),
            *(ctypes.byref(self._beta), c_at, layouts["c"], d_at, layouts["d"]),
            *(ctypes.byref(algorithm), _address(workspace), ctypes.c_size_t(WORKSPACE_BYTES)),
            ctypes.c_void_p(_current_stream()),
        )
        return operands["d"]

    def _renamed(self, operands: Operands) -> Operands:
        """cuBLASLt has the activation's argument in one place for both passes of training."""
        return {"z" if self._backward and n == "c" else n: x for n, x in operands.items()}

    def _point_at(self, operands: Operands) -> None:
        for name, attribute in _POINTERS.items():
            if name in operands:
                self._describe(attribute, _address(operands[name]))

    def _describe(self, attribute: int, value: Any) -> None:
        _set("MatmulDesc", self._description, attribute, value)

    def _layout(self, dtype: DType, matrix: Array, column_major: bool) -> ctypes.c_void_p:
        inner, outer = (-2, -1) if column_major else (-1, -2)
        sizes = (ctypes.c_uint64(matrix.shape[axis]) for axis in (inner, outer))
        pitch = ctypes.c_int64(matrix.stride(outer))
        layout = self._create("MatrixLayout", _TYPES[dtype], *sizes, pitch)
        if matrix.dim() == 3:
            _set("MatrixLayout", layout, _BATCH_COUNT, ctypes.c_int(len(matrix)))
            _set("MatrixLayout", layout, _BATCH_STRIDE, ctypes.c_int64(matrix.stride(0)))
        return layout

    def _create(self, kind: str, *arguments: Any) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        _call(f"{kind}Create", ctypes.byref(handle), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", handle)
        return handle


def _address(tensor: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def _set(kind: str, handle: ctypes.c_void_p, attribute: int, value: Any) -> None:
    size = ctypes.c_size_t(ctypes.sizeof(value))
    _call(f"{kind}SetAttribute", handle, attribute, ctypes.byref(value), size)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise Error(f"cublasLt{name}: {_STATUSES.get(status, f'status {status}')}.")


def _current_stream() -> int:
    import torch

    return torch.cuda.current_stream().cuda_stream


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)


@functools.cache
def _context(device: Any) -> tuple[ctypes.c_void_p, Array]:
    """A handle and a workspace for the device, which must be the current one."""
    import torch

    handle = ctypes.c_void_p()
    _call("Create", ctypes.byref(handle))
    return handle, torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
