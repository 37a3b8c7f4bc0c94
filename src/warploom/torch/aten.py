"""PyTorch's own products, read as calls of ours. The recorder and the Inductor pass share this."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from warploom.calls import torch_checks
from warploom.calls.programs import refuse_if_large
from warploom.calls.torch_ops import PLAIN_TYPES, Arguments
from warploom.errors import Error, SimulationError
from warploom.operators.matmul.torch_op import beta_of
from warploom.torch.patterns import same_shape

aten = torch.ops.aten

Call = tuple[str, Arguments]  # the name of one of our operators, and its keywords

PRODUCTS = {
    "mm", "bmm", "mv", "addmm", "baddbmm", "addmv", "dot", "convolution", "_scaled_mm",
    # These hold products too, and are always skipped.
    "addbmm", "_addmm_activation", "_int_mm", "_grouped_mm", "_scaled_mm_v2", "_trilinear",
    "convolution_backward", "_native_multi_head_attention", "_transformer_encoder_layer_fwd",
    "_cudnn_rnn", "mkldnn_rnn_layer",
}  # fmt: skip
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
BESIDE_A_GPU = "it is on the CPU, in a graph that has work for a GPU"
TOO_LARGE = "it is too large for the simulator"

_PLAIN = (aten.mm.default, aten.bmm.default, aten.mv.default)
_ADDING = (aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
_SERVED_TYPES = (
    torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2,
)  # fmt: skip


def named(op: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """A call's arguments by their names in the schema, in its order, with defaults filled in."""
    entries = op._schema.arguments
    given = dict(zip((entry.name for entry in entries), args, strict=False)) | kwargs
    return {entry.name: given.get(entry.name, entry.default_value) for entry in entries}


def with_beta(given: Arguments) -> Arguments:
    """A call of ours with `beta` as a number, and no `c` if that number is 0."""
    if "beta" not in given:
        return given
    beta = beta_of(given)
    return given | {"beta": beta, "c": given["c"] if beta else None}


def translate(
    op: Any, args: tuple[Any, ...], kwargs: Arguments, tensor: Callable[[Any], Any] = lambda x: x
) -> Call | None:
    """None if the call is no product that we have. `tensor` gives an argument's tensor."""
    if op in _PLAIN:
        return "matmul", {"a": args[0], "b": args[1], "out_dtype": tensor(args[0]).dtype}
    if op in _ADDING:
        given = named(op, args, kwargs)
        addend, a, b, beta, alpha = given.values()
        if not all(isinstance(number, int | float) for number in (alpha, beta)):
            return None
        call = {"a": a, "b": b, "alpha": float(alpha), "out_dtype": tensor(a).dtype}
        if beta == 1 and tensor(addend).ndim == 1 and tensor(b).ndim > 1:
            return "matmul", call | {"bias": addend}
        return "matmul", call | ({"c": addend, "beta": float(beta)} if beta else {})
    if op is aten.dot.default:
        return "dot", {"x": args[0], "y": args[1], "out_dtype": tensor(args[0]).dtype}
    if op is aten.convolution.default:
        x, weight, bias, stride, padding, dilation, transposed, _, groups = args
        numbers = [*stride, *padding, *dilation, groups]
        if transposed or tensor(weight).ndim != 4 or not all(type(n) is int for n in numbers):
            return None
        steps = {"stride": stride, "padding": padding, "dilation": dilation}
        geometry = {name: [values[0], values[-1]] for name, values in steps.items()}
        return "conv2d", {"x": x, "weight": weight, "bias": bias, "groups": groups} | geometry
    if op is aten._grouped_mm.default:
        given = named(op, args, kwargs)
        a, b, offsets = given["self"], given["mat2"], given["offs"]
        plain = given["bias"] is None and given["out_dtype"] in (None, tensor(a).dtype)
        if plain and offsets is not None and tensor(a).ndim == 2:
            name = "grouped_matmul" if tensor(b).ndim == 3 else "grouped_gradient"
            return name, {"a": a, "b": b, "offsets": offsets}
    if op is aten._scaled_mm.default:
        given = named(op, args, kwargs)
        scales = {name: given[name] for name in ("scale_a", "scale_b")}
        fakes = [tensor(given[name]) for name in ("self", "mat2", *scales)]
        if given["scale_result"] is not None or not (
            _are_simple(*fakes[2:]) or _are_blocks(*fakes)
        ):
            return None
        return "matmul", scales | {
            "a": given["self"],
            "b": given["mat2"],
            "bias": given["bias"],
            "fast_accumulate": given["use_fast_accum"],
            "out_dtype": given["out_dtype"] or tensor(given["self"]).dtype,
        }
    return None


def why_not(operand: torch.Tensor, convolution: bool) -> str | None:
    """Why products of operands like this one are better left to PyTorch, if they are."""
    if operand.dtype not in _SERVED_TYPES:
        return f"{operand.dtype} is not supported"
    if not operand.is_cuda:
        return None if operand.is_cpu or operand.is_meta else f"it is on {operand.device}"
    if not _is_hopper(operand.device.index):
        return f"{operand.device} is not a Hopper GPU"
    setting = torch.backends.cudnn.conv if convolution else torch.backends.cuda.matmul
    if operand.dtype == torch.float32 and setting.fp32_precision == "tf32":
        return "PyTorch is allowed TF32 here, which is faster than our full float32"
    return None


def serves_halves(x: Tensor) -> bool:
    """Whether attention and experts take operands like this one, once autocast has cast them."""
    where = x.device.type
    if where not in ("cuda", "cpu") or type(x) not in PLAIN_TYPES:
        return False
    is_cast = torch.is_autocast_enabled(where) and x.dtype == torch.float32
    is_half = is_cast or x.dtype in (torch.float16, torch.bfloat16)
    return is_half and (where == "cpu" or _is_hopper(x.device.index))


@torch.compiler.assume_constant_result
def _is_hopper(device: int) -> bool:
    return _capability(device) == (9, 0)


@functools.cache
def _capability(device: int) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def why_refused(call: Callable[..., Any], on_gpu: bool, **tensors: Tensor | None) -> str | None:
    """Why a compiled graph should not make this call of a plain operator, on fake tensors.

    `on_gpu` says that the graph has work for a GPU. Otherwise its calls go to the simulator.
    """
    first = next(x for x in tensors.values() if x is not None)
    if reason := why_not(first, convolution=False):
        return reason
    if first.is_cuda != on_gpu:
        return BESIDE_A_GPU

    def by_name(*values: Any) -> Any:
        return call(**dict(zip(tensors, values, strict=True)))

    try:
        request = torch_checks.request_of(by_name, list(tensors), *tensors.values())
        if request is None:
            return "a size depends on data"
        if first.is_cpu:
            refuse_if_large(request)
    except SimulationError:
        return TOO_LARGE
    except Error as error:
        return str(error).rstrip(".")
    return None


def is_made_of_others(op: Any, args: Any) -> bool:
    """Whether C++ defines the operator by others. Python's definitions cannot be run by key."""
    return (
        op.namespace == "aten"
        and torch._C._dispatch_has_kernel(op.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), COMPOSITE)
        and all(torch_checks.is_dense(x) for x in tree_leaves(args) if isinstance(x, Tensor))
    )


def leave(node: Node, reason: str) -> None:
    """Notes why a node stays with PyTorch. Annotations pass to the nodes that are made from it."""
    node.meta["custom"] = node.meta.get("custom", {}) | {"warploom_left": reason}


def why_left(node: Node) -> str | None:
    return node.meta.get("custom", {}).get("warploom_left")


def _are_simple(scale_a: torch.Tensor, scale_b: torch.Tensor) -> bool:
    """For each tensor, or each row and column."""
    return all(
        scale.dtype == torch.float32
        and (scale.numel() == 1 or (scale.ndim == 2 and scale.shape[axis] == 1))
        for scale, axis in [(scale_a, 1), (scale_b, 0)]
    ) and (scale_a.numel() == 1) == (scale_b.numel() == 1)


def _are_blocks(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> bool:
    """One scale for each 128 of a row of `a`, and one for each 128 by 128 of `b`."""
    depth, columns = (-(-size // 128) for size in b.shape)
    wanted = [(scale_a, (a.shape[0], depth)), (scale_b, (depth, columns))]
    return all(x.dtype == torch.float32 and same_shape(x.shape, shape) for x, shape in wanted)
