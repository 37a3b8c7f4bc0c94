"""Capturing the problems of a running model, as a workload for `warploom tune`."""

import contextlib
import inspect
import os
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from warploom import dispatch, ops, workloads
from warploom.errors import Error
from warploom.ir.dtypes import as_dtype
from warploom.ops import operators
from warploom.problems import Problem
from warploom.runtime import Array
from warploom.torch import aten

_OPERATORS = {each.name: each for each in (operators.MATMUL, operators.CONV2D, operators.DOT)}


class Recording:
    """`counts` maps each problem to its calls, and `skipped` each reason for leaving some out."""

    def __init__(self) -> None:
        self.counts: Counter[Problem] = Counter()
        self.skipped: Counter[str] = Counter()
        self._lock = threading.Lock()  # autograd calls from threads of its own

    def __str__(self) -> str:
        lines = [f"{count:8} {dispatch.spell(p)}" for p, count in self.counts.most_common()]
        lines += [f"{count:8} skipped: {reason}" for reason, count in self.skipped.items()]
        return "\n".join(lines) or "no products were recorded"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the problems as a CSV file that `warploom tune` reads."""
        workloads.write_csv(path, (workloads.Entry(*item) for item in self.counts.items()))

    def _add(self, problem: Problem, times: int) -> None:
        if problem.flops:
            with self._lock:
                self.counts[problem] += times

    def _skip(self, reason: str) -> None:
        with self._lock:
            self.skipped[reason] += 1


@contextlib.contextmanager
def record(path: str | os.PathLike[str] | None = None) -> Iterator[Recording]:
    """Count the products inside the block, PyTorch's and ours, forward and backward.

    With a `path`, they are saved there when the block ends. A model on the "meta" device is
    recorded without any memory or GPU. The replay of a CUDA graph makes no calls, and is not seen.
    """
    recording = Recording()
    ops.watchers.append(recording._add)
    try:
        with _Watcher(recording):
            yield recording
    finally:
        ops.watchers.remove(recording._add)
    if path is not None:
        recording.save(path)


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled model stays compiled, so its fused problems are the ones seen

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "aten":
            return op(*args, **kwargs)
        # Under inference_mode, operators such as linear arrive whole.
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = op(*args, **kwargs)
        # Inductor calls the forms that take `out`.
        plain = op.overloadpacket.default if op._overloadname == "out" and _is_product(op) else op
        if call := aten.translate(plain, args, {k: v for k, v in kwargs.items() if k != "out"}):
            try:
                self._recording._add(*_problem_of(*call))
            except Error as error:
                self._recording._skip(f"{op.overloadpacket}: {error}")
        return result


def _is_product(op: Any) -> bool:
    return op.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm", "_scaled_mm")


def _problem_of(name: str, keywords: dict[str, Any]) -> tuple[Problem, int]:
    operator = _OPERATORS[name]
    parameters = inspect.signature(getattr(ops, name)).parameters
    arrays = {
        role: _facts(keyword, keywords[keyword])
        for role, keyword in operator.keywords.items()
        if keywords.get(keyword) is not None
    }
    options = [
        keywords.get(option, parameters[option].default if option in parameters else False)
        for option in operator.options
    ]
    request = operator.request(arrays, *options)
    return request.problem, request.repeats


def _facts(name: str, tensor: torch.Tensor) -> Array:
    """The tensor as it would lie on a GPU, whose allocations are aligned."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Error("sparse and nested tensors are not supported.")
    dtype, shape = as_dtype(tensor.dtype), tuple(tensor.shape)
    address = tensor.storage_offset() * dtype.size_bytes
    return Array(name, dtype, shape, tensor.stride(), address, None, False, None, None)  # type: ignore[arg-type]
