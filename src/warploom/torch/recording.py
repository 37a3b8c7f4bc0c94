"""Capturing the problems of a running model, as a workload for `warploom tune`."""

import contextlib
import os
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from warploom import calls, workloads
from warploom.calls.torch_ops import DEFINED, Arguments
from warploom.errors import Error
from warploom.files import check_writable
from warploom.library import Problem, spell
from warploom.library.request import Request
from warploom.operators.attention.torch_op import ATTENTION, ATTENTION_AND_LSE, ATTENTION_GRADIENT
from warploom.torch import aten, conv_gradients

_FUSED_ATTENTION = tuple(f"_scaled_dot_product_{kind}" for kind in ("flash", "efficient", "cudnn"))
_SDPA = torch.ops.aten.scaled_dot_product_attention.default


class Recording:
    """`counts` maps each problem to its calls, and `skipped` each reason for leaving some out."""

    def __init__(self) -> None:
        self.counts: Counter[Problem] = Counter()
        self.skipped: Counter[str] = Counter()
        self._lock = threading.Lock()  # autograd calls from threads of its own

    def __str__(self) -> str:
        lines = [f"{count:8} {spell(p)}" for p, count in self.counts.most_common()]
        lines += [f"{count:8} skipped: {reason}" for reason, count in self.skipped.items()]
        return "\n".join(lines) or "no products were recorded"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the problems as a CSV file that `warploom tune` reads.

        With no problems, a file that is already there is kept.
        """
        if not self.counts and os.path.exists(path):
            warnings.warn(f"no products were recorded, so {path} is left as it was.", stacklevel=2)
            return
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

    With a `path`, they are saved there however the block ends. A model on the "meta" device is
    recorded without any memory or GPU. The replay of a CUDA graph makes no calls, and is not seen.
    """
    target = None if path is None else Path(path).absolute()  # the block may change directory
    if target:
        check_writable(target)
    recording = Recording()
    calls.watchers.append(recording._add)
    try:
        with fused_attention_on_meta, _Watcher(recording):
            yield recording
    except Exception as error:
        # Unlike Ctrl-C, a crash was not meant, and the earlier recording may be the better one.
        if target and recording.counts and target.exists():
            target = target.with_suffix(f".partial{target.suffix}")
            error.add_note(f"What was recorded until then is in {target}.")
        raise
    finally:
        calls.watchers.remove(recording._add)
        if target:
            recording.save(target)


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
        if op is _SDPA and args[0].is_meta:
            with self:
                return _attention_on_meta(*args, **kwargs)
        if not types and aten.is_made_of_others(op, args):
            with self:
                return op._op_dk(aten.COMPOSITE, *args, **kwargs)
        result = op(*args, **kwargs)
        try:
            gradients = conv_gradients.translate(op, args).values()
            requests = [ours.request(**given) for ours, given in gradients]
            for request in filter(None, requests or [_request_of(op, args, kwargs)]):
                self._recording._add(request.problem, request.repeats)
        except Error as error:
            self._recording._skip(f"{op.overloadpacket}: {error}")
        return result


def _request_of(op: Any, args: Any, kwargs: Any) -> Request | None:
    name = op._opname.removesuffix("_")
    # On any device but meta, a call of ours reports itself.
    if op in DEFINED and any(isinstance(x, torch.Tensor) and x.is_meta for x in args):
        return DEFINED[op].request(*args, **kwargs)
    if op.namespace == "aten" and name.startswith(_FUSED_ATTENTION):
        return _attention_request(op, aten.named(op, args, kwargs))
    if op.namespace != "aten" or name not in aten.PRODUCTS:
        return None
    if op._overloadname in ("default", "out"):  # Inductor calls the forms that take `out`
        op = getattr(torch.ops.aten, name).default
    if call := aten.translate(op, args, {k: v for k, v in kwargs.items() if k != "out"}):
        name, given = call
        if name == "grouped_gradient":  # PyTorch's form has the groups along the columns of `a`
            given["a"] = given["a"].T
        return DEFINED[getattr(torch.ops.warploom, name).default].request(**given)
    raise Error("none of our operators does this.")


def _attention_request(op: Any, given: Arguments) -> Request | None:
    """For either pass of any of PyTorch's fused attentions, whose arguments have common names."""
    if given.get("dropout_p"):
        raise Error("our attention has no dropout.")
    q, k, v = (given[name] for name in ("query", "key", "value"))
    mask, causal = given.get("attn_bias", given.get("attn_mask")), given["is_causal"]
    if causal and q.shape[2] < k.shape[2]:  # PyTorch lines up the first query with the first key
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    options = {"q": q, "k": k, "v": v, "mask": mask, "causal": causal}
    if "out" in given:
        lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
        return ATTENTION_GRADIENT.request(given["out"], lse, given["out"], None, **options)
    tracked = any(x.requires_grad for x in (q, k, v))
    return (ATTENTION_AND_LSE if tracked else ATTENTION).request(**options)


def _attention_on_meta(*args: Any, **kwargs: Any) -> Tensor:
    """Attention as a GPU runs it. PyTorch's own choice for "meta" is plain float32 products."""
    given = aten.named(_SDPA, args, kwargs)
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    cuda = torch.backends.cuda
    allowed = cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled()
    if not (allowed or cuda.cudnn_sdp_enabled()) or {query.ndim, key.ndim, value.ndim} != {4}:
        return _SDPA._op_dk(aten.COMPOSITE, *args, **kwargs)
    options = given["dropout_p"], given["is_causal"]
    if mask is None:
        return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, *options)[0]
    bias = mask.to(query.dtype).expand(*query.shape[:-1], key.shape[2])
    if bias.requires_grad:  # only this kernel gives a mask a gradient, and it takes no groups
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        efficient = torch.ops.aten._scaled_dot_product_efficient_attention
        return efficient(query, key, value, bias, True, *options)[0]
    return torch.ops.aten._scaled_dot_product_cudnn_attention(
        query, key, value, bias, True, *options
    )[0]


class _FusedAttentionOnMeta:
    """Installs `_attention_on_meta` for as long as any recording runs.

    Autograd takes attention apart before a dispatch mode can see it, so this must be a kernel.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._library = torch.library.Library("aten", "IMPL")
                self._library.impl(_SDPA, _attention_on_meta, "AutogradMeta")
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._library._destroy()


fused_attention_on_meta = _FusedAttentionOnMeta()
