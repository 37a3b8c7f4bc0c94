"""Having a convolution add up its own result for the batch norm after it, in training.

That saves the norm one of its two passes over the result. The other stays with Inductor.
"""

import operator
from typing import Any

import torch
from torch.fx import Node, map_arg

from warploom.calls.torch_checks import hint
from warploom.errors import Error
from warploom.operators.conv.torch_op import CONV2D_MOMENTS
from warploom.operators.matmul.kernels.canonical import suits_im2col
from warploom.torch import targets
from warploom.torch.aten import why_not
from warploom.torch.inductor.editing import Editor, arguments, aten, value
from warploom.torch.patterns import Call

LEAST_OUTPUTS = 1 << 20  # fewer need a split of K to fill the card, which leaves no whole sums


def fold_moments(editor: Editor) -> None:
    for norm in editor.graph.find_nodes(op="call_function", target=aten.var_mean.correction):
        conv = _convolution_before(norm)
        if conv is None or not editor.free_layouts or editor.region(conv) != editor.region(norm):
            continue
        given = arguments(conv)
        extras = (given[name] for name in ("residual", "activation", "epilogue"))
        if any(extras) or given["groups"] != 1 or value(conv).dtype != value(given["x"]).dtype:
            continue
        operands = [given[name] for name in CONV2D_MOMENTS.names]
        if not _has_kernel(*map_arg(operands, value)):
            continue
        results = editor.add(conv, CONV2D_MOMENTS.op, *operands)
        d, mean, variance = (editor.add(conv, operator.getitem, results, n) for n in range(3))
        for reader in list(norm.users):
            editor.replace(reader, (variance, mean)[reader.args[1]])
        if not conv._erased:
            editor.replace(conv, d)


def _has_kernel(x: torch.Tensor, *operands: Any) -> bool:
    """Only wgmma takes moments, and it refuses to copy out windows once the batch is large."""
    try:
        request = CONV2D_MOMENTS.request(x, *operands)
    except Error:
        return False
    if request is None or why_not(x, convolution=True):
        return False
    conv: Any = request.problem
    return suits_im2col(conv) or (conv.filter == conv.stride == (1, 1) and conv.padding == (0, 0))


def _convolution_before(norm: Node) -> Node | None:
    """If this is the float32 variance of each channel of a large convolution's result."""
    match Call(norm):
        case Call("var_mean", [Call("to", [conv, torch.float32]), [0, 2, 3]]):
            pass
        case _:
            return None
    if conv.node.target is not targets.CONV2D or norm.kwargs.get("correction") != 0:
        return None
    large = (hint(conv.fake.numel()) or 0) >= LEAST_OUTPUTS
    by_parts = all(user.target is operator.getitem for user in norm.users)
    return conv.node if large and by_parts else None
