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
from torch.utils._pytree import tree_leaves

from warploom import dispatch, ops, workloads
from warploom.errors import Error
from warploom.ir.dtypes import as_dtype
from warploom.ops import operators
from warploom.problems import Problem
from warploom.runtime import Array
from warploom.torch import aten

_OPERATORS = {
    each.name: each
    for each in (operators.MATMUL, operators.LINEAR, operators.CONV2D, operators.DOT)
}
_PRODUCTS = {
    "mm", "bmm", "mv", "addmm", "baddbmm", "addmv", "dot", "convolution", "_scaled_mm",
    # These hold products too, and are always skipped.
    "addbmm", "_addmm_activation", "_int_mm", "_grouped_mm", "_scaled_mm_v2", "_trilinear",
    "convolution_backward", "_native_multi_head_attention", "_transformer_encoder_layer_fwd",
    "_cudnn_rnn", "mkldnn_rnn_layer",
}  # fmt: skip
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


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
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # the wrapper goes first, and we see what it does to its parts
        # Under inference_mode, operators such as linear arrive whole.
        if not types and _is_made_of_others(op, args):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        result = op(*args, **kwargs)
        try:
            if call := _call_of(op, args, kwargs):
                self._recording._add(*_problem_of(*call))
        except Error as error:
            self._recording._skip(f"{op.overloadpacket}: {error}")
        return result


def _is_made_of_others(op: Any, args: Any) -> bool:
    """The operator's own method for this counts Python's kernels too, which `_op_dk` cannot run."""
    return (
        op.namespace == "aten"
        and torch._C._dispatch_has_kernel(op.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)
        and all(_is_dense(x) for x in tree_leaves(args) if isinstance(x, torch.Tensor))
    )


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _call_of(op: Any, args: Any, kwargs: Any) -> aten.Call | None:
    name = op._opname.removesuffix("_")
    if op.namespace == "warploom" and name in _OPERATORS and args[0].is_meta:
        given = aten.named(op, args, kwargs)  # on any other device, the call reports itself
        return name, given if given.get("beta") else given | {"c": None}
    if op.namespace != "aten" or name not in _PRODUCTS:
        return None
    if op._overloadname in ("default", "out"):  # Inductor calls the forms that take `out`
        op = getattr(torch.ops.aten, name).default
    if call := aten.translate(op, args, {k: v for k, v in kwargs.items() if k != "out"}):
        return call
    raise Error("none of our operators does this.")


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
    if not _is_dense(tensor):
        raise Error("sparse, nested and quantized tensors are not supported.")
    dtype, shape = as_dtype(tensor.dtype), tuple(tensor.shape)
    address = tensor.storage_offset() * dtype.size_bytes
    return Array(name, dtype, shape, tensor.stride(), address, None, False, None, None)  # type: ignore[arg-type]
