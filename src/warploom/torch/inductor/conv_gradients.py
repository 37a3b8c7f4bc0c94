"""Routing a convolution's gradients, and transposed convolutions, to our kernels."""

import math
import operator

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_or_true

from warploom.calls import torch_checks
from warploom.calls.torch_ops import Arguments, TorchOp
from warploom.errors import Error
from warploom.torch.aten import leave, why_not
from warploom.torch.conv_gradients import translate
from warploom.torch.inductor.editing import Editor, value
from warploom.torch.inductor.routing import channels_last

aten = torch.ops.aten

_LEAST_GROUP = 32  # channels: narrower groups leave most of a tensor core's tile empty


def route_conv_gradients(editor: Editor) -> None:
    for node in list(editor.graph.nodes):
        if node.op != "call_function" or not (calls := translate(node.target, node.args, value)):
            continue
        reasons = (_why_left(editor, node, op, given) for op, given in calls.values())
        if reason := next(filter(None, reasons), None):
            leave(node, reason)
            continue
        turned: dict[Node, Node] = {}
        results = {n: _add(editor, node, *call, turned) for n, call in calls.items()}
        if node.target is aten.convolution.default:
            editor.replace(node, results[0])
            continue
        readers = [user for user in node.users if user.target is operator.getitem]
        if any(reader.args[1] == 2 for reader in readers):
            results[2] = editor.add(node, aten.sum.dim_IntList, node.args[0], [0, 2, 3])
        node.update_arg(10, [wanted and n not in results for n, wanted in enumerate(node.args[10])])
        for reader in readers:
            if reader.args[1] in results:
                editor.replace(reader, results[reader.args[1]])


def _add(
    editor: Editor, before: Node, op: TorchOp, given: Arguments, turned: dict[Node, Node]
) -> Node:
    """`turned` holds the channels-last copies so far, which both gradients share."""
    for name in given.keys() & {"x", "dy", "weight"}:
        if given[name] not in turned:
            turned[given[name]] = channels_last(editor, before, given[name])
        given[name] = turned[given[name]]
    node = editor.add(before, op.op, **given)
    node.meta["eager_input_vals"] = map_arg((node.args, node.kwargs), value)  # for exact strides
    return node


def _why_left(editor: Editor, node: Node, op: TorchOp, given: Arguments) -> str | None:
    fakes = dict(map_arg(given, value))
    images = [x for x in map(value, node.all_input_nodes) if isinstance(x, torch.Tensor)]
    weight = value(node.args[1 if node.target is aten.convolution.default else 2])
    if reason := why_not(weight, convolution=True):
        return reason
    if not editor.free_layouts:
        return "its graph counts on fixed layouts, and our result's might differ"
    if weight.is_cuda and weight.dtype == torch.float32:
        return "our float32 convolutions use no tensor cores"
    if weight.is_cuda and given["groups"] > 1 and weight.shape[1] < _LEAST_GROUP:
        return "cuDNN is faster on the gradients of narrow groups"
    if weight.is_cpu:
        if any(getattr(each.meta.get("val"), "is_cuda", False) for each in editor.graph.nodes):
            return "it is on the CPU, in a graph that has work for a GPU"
        products, elements = (
            images[0].numel() * math.prod(weight.shape[1:]),
            sum(x.numel() for x in images),
        )
        elements *= 1 + given["stride"][0] * given["stride"][1]  # with room for the result
        if not guard_or_true(torch_checks.fits_simulator(products, elements, weight.dtype)):
            return "it is too large for the simulator"
    try:
        op.request(**fakes)
    except Error as error:
        return str(error)
    return None
