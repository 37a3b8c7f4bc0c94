"""Turning PyTorch's products into ours."""

import math
from typing import Any

import torch
from torch._inductor import inductor_prims
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_or_true

from warploom.calls import torch_checks
from warploom.calls.torch_ops import DEFINED
from warploom.errors import Error
from warploom.operators.moe import api as moe
from warploom.torch import targets
from warploom.torch.aten import (
    BESIDE_A_GPU,
    TOO_LARGE,
    Arguments,
    leave,
    translate,
    why_not,
    why_refused,
    with_beta,
)
from warploom.torch.inductor.editing import (
    CONVERSIONS,
    Editor,
    arguments,
    aten,
    keeps_values,
    value,
    viewed,
    writes,
)
from warploom.torch.patterns import same_shape

_OPS = {"matmul": targets.MATMUL, "conv2d": targets.CONV2D, "dot": targets.DOT}
_GROUPED = {"grouped_matmul": targets.GROUPED_MATMUL, "grouped_gradient": targets.GROUPED_GRADIENT}
_FIXED_LAYOUTS = "its graph counts on fixed layouts, and our result's might differ"
_FACTORS = {"matmul": ("a", "b"), "conv2d": ("x", "weight"), "dot": ("x", "y")}


def resolve_negations(editor: Editor) -> None:
    """Copy each input that is negated lazily, as `z.conj().imag` is.

    Inductor's kernels and views would read its memory, and so lose the sign.
    """
    for node in editor.graph.find_nodes(op="placeholder"):
        if isinstance(fake := node.meta.get("val"), torch.Tensor) and fake.is_neg():
            readers = [user for user in node.users if user.op != "output" and not writes(user)]
            if readers:
                resolved = editor.add(min(readers), targets.RESOLVE_NEG, node)
                node.replace_all_uses_with(resolved, readers.__contains__)


def accept_present_strides(editor: Editor) -> None:
    """Let attention read its operands as they now lie, such as in a joined layer's result.

    Inductor would otherwise copy them to the strides that they were traced with.
    """
    for node in editor.graph.nodes:
        if node.target in targets.ATTENTIONS and editor.free_layouts:
            node.meta["eager_input_vals"] = map_arg((node.args, node.kwargs), value)


def route(editor: Editor) -> None:
    """CPU products go to the simulator, unless the graph has work for a GPU."""
    tensors = [node.meta.get("val") for node in editor.graph.nodes]
    on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in tensors)
    for node in list(editor.graph.nodes):
        if node.target in (targets.MATMUL, targets.CONV2D):
            name, given = node.target._opname, with_beta(arguments(node))
        elif node.target is targets.LINEAR and value(node.args[1]).ndim == 2:
            name, given = "matmul", _as_matmul(editor, node)
        elif node.op == "call_function" and (
            call := translate(node.target, node.args, node.kwargs, value)
        ):
            name, given = call
            if name in _GROUPED:
                _route_grouped(editor, node, name, given, on_gpu)
                continue
            if _is_outer_product(node):  # Inductor then fuses it with its neighbours
                editor.replace(node, editor.add(node, aten.mul.Tensor, *node.args))
                continue
            if reason := _why_left(name, dict(map_arg(given, value)), value(node), on_gpu):
                leave(node, reason)
                continue
            bias: Any = given.get("bias")
            converted = bias and bias.target in CONVERSIONS and keeps_values(bias)
            if converted and editor.region(bias) == editor.region(node):
                given["bias"] = bias.args[0]  # we read any type, which saves autocast's kernel
        else:
            continue
        if name == "conv2d" and editor.free_layouts:
            x, weight = (channels_last(editor, node, given[role]) for role in ("x", "weight"))
            if weight is not given["weight"]:  # the caller's promise does not cover our copy
                given["constant_weights"] = False
            given |= {"x": x, "weight": weight}
        elif name == "conv2d" and node.target is aten.convolution.default:
            leave(node, _FIXED_LAYOUTS)
            continue
        if name == "matmul":
            given |= {role: _with_fixed_order(editor, node, given[role]) for role in "ab"}
        editor.replace(node, editor.add(node, _OPS[name], **given))


def _is_outer_product(node: Node) -> bool:
    is_plain = node.target in (aten.mm.default, aten.bmm.default) and value(node).element_size() > 1
    return (
        is_plain and same_shape(value(node.args[0]).shape[-1:], [1]) and value(node).is_contiguous()
    )


def _route_grouped(editor: Editor, node: Node, name: str, given: Arguments, on_gpu: bool) -> None:
    op = _GROUPED[name]
    if name == "grouped_gradient":  # PyTorch's form has the groups along the columns of `a`
        given["a"] = editor.add(node, aten.permute.default, given["a"], [1, 0])
    reason = why_refused(getattr(moe, name), on_gpu, **map_arg(given, value))
    if reason or not (editor.free_layouts or value(node).is_contiguous()):
        leave(node, reason or _FIXED_LAYOUTS)
    else:
        editor.replace(node, editor.add(node, op, **given))


def _why_left(name: str, given: Arguments, result: torch.Tensor, on_gpu: bool) -> str | None:
    """Why PyTorch keeps this product of its own, if it does. `given` holds fake tensors."""
    first, second = (given[role] for role in _FACTORS[name])
    if reason := why_not(first, name == "conv2d"):
        return reason
    if first.is_cuda != on_gpu:
        return BESIDE_A_GPU
    try:
        DEFINED[_OPS[name]].request(**given)
    except Error as error:
        return str(error)
    if first.is_cpu:
        depth = math.prod(second.shape[1:]) if name == "conv2d" else first.shape[-1]
        elements = first.numel() + second.numel() + result.numel()
        if not guard_or_true(
            torch_checks.fits_simulator(result.numel() * depth, elements, first.dtype)
        ):
            return TOO_LARGE
    return None


def _as_matmul(editor: Editor, node: Node) -> Arguments:
    given = with_beta(arguments(node))
    given["a"] = given.pop("x")
    given["b"] = editor.add(node, aten.permute.default, given.pop("weight"), [1, 0])
    scale, one_row = given["scale_b"], (1, value(given["b"]).shape[1])
    if scale is not None and value(scale).ndim == 2 and value(scale).shape != one_row:
        given["scale_b"] = editor.add(node, aten.permute.default, scale, [1, 0])
    return given


def channels_last(editor: Editor, before: Node, images: Node) -> Node:
    """Inductor folds the change of layout into whatever makes the tensor."""
    fake = value(images)
    if fake.ndim != 4 or fake.is_contiguous(memory_format=torch.channels_last):
        return images
    return editor.add(before, aten.clone.default, images, memory_format=torch.channels_last)


def _with_fixed_order(editor: Editor, before: Node, matrix: Node) -> Node:
    """FP8 is read only along K, so Inductor must not drop a transposing copy of it."""
    fake, computed = value(matrix), viewed(matrix).op == "call_function"
    if fake.element_size() > 1 or not computed or any(type(s) is not int for s in fake.stride()):
        return matrix
    return editor.add(before, inductor_prims.force_stride_order, matrix, fake.stride())
