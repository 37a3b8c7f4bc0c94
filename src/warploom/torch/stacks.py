"""Linear layers that share their input, such as Q, K and V, as one product.

That takes weights that lie end to end in memory. `stack_weights` puts likely ones so, and each
call checks, so a wrong guess or a later move of the model costs only speed.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from warploom import ops
from warploom.problems.values import TMA_ALIGNMENT_BYTES

MOST_LAYERS = 4  # more siblings than this are a list of layers, not one block's projections
_STACKED = "_warploom_stacked"


def stacked_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], swiglu: bool, constant_weights: bool
) -> Tensor:
    """The layers' results side by side, or with `swiglu` the first one's gating the second."""
    with torch.no_grad():
        weight, bias = _as_one(weights), _as_one(biases) if biases else None
        if weight is not None and (bias is not None or not biases):
            activation = "swiglu" if swiglu else None
            return ops.linear(
                x, weight, bias, activation=activation, constant_weights=constant_weights
            )
        layers = list(zip(weights, biases or [None] * len(weights), strict=True))
        if swiglu:
            gate = ops.linear(x, *layers[0], activation="silu", constant_weights=constant_weights)
            return gate.mul_(ops.linear(x, *layers[1], constant_weights=constant_weights))
        widths = [weight.shape[0] for weight in weights]
        result = x.new_empty((*x.shape[:-1], sum(widths)))
        for layer, part in zip(layers, result.split(widths, dim=-1), strict=True):
            ops.linear(x, *layer, constant_weights=constant_weights, out=part)
        return result


def stack_weights(model: torch.nn.Module) -> None:
    """Move the parameters of sibling layers with inputs of one width into one block of memory."""
    for parent in model.modules():
        if isinstance(parent, torch.nn.Sequential | torch.nn.ModuleList):
            continue
        groups = defaultdict(list)
        for layer in parent.children():
            if isinstance(layer, torch.nn.Linear) and _owns_its_memory(layer):
                weight = layer.weight
                kind = weight.shape[1], weight.dtype, weight.device, layer.bias is None
                groups[kind].append(layer)
        for layers in groups.values():
            if 1 < len(layers) <= MOST_LAYERS:
                _stack([layer.weight for layer in layers])
                if layers[0].bias is not None:
                    _stack([layer.bias for layer in layers])


def unstack_weights(model: torch.nn.Module) -> None:
    """Give each parameter that `stack_weights` moved memory of its own again."""
    for parameter in model.parameters():
        if vars(parameter).pop(_STACKED, False):
            with torch.inference_mode(False):
                parameter.data = parameter.data.clone()


def _owns_its_memory(layer: torch.nn.Linear) -> bool:
    """A view of something else, such as a sharded model's flat buffer, must stay where it is."""
    own = [layer._parameters.get("weight"), *([] if layer.bias is None else [layer.bias])]
    return all(
        type(x) is torch.nn.Parameter
        and x.dtype == layer.weight.dtype
        and x.layout is torch.strided
        and x.is_contiguous()
        and not (x.is_meta or x.is_inference() or (x.is_cpu and x.is_shared()))
        and x.untyped_storage().nbytes() == x.nbytes
        and torch._C._storage_Use_Count(x.untyped_storage()._cdata) <= 2  # `x`, and this handle
        for x in own
    )


def _stack(parameters: Sequence[Tensor]) -> None:
    if len(set(map(id, parameters))) < len(parameters):
        return
    # Compiled code counts on a parameter's alignment, and does not check it again.
    if any(parameter.nbytes % TMA_ALIGNMENT_BYTES for parameter in parameters[:-1]):
        return
    with torch.inference_mode(False):
        whole = torch.cat([parameter.data for parameter in parameters])
    for parameter, part in zip(parameters, whole.split([len(p) for p in parameters]), strict=True):
        parameter.data = part
        setattr(parameter, _STACKED, True)


def _as_one(parts: Sequence[Tensor]) -> Tensor | None:
    first = parts[0]
    for before, after in pairwise(parts):
        if not (
            (before.is_contiguous() and after.is_contiguous())
            and (before.dtype, before.shape[1:]) == (after.dtype, after.shape[1:])
            and before.data_ptr() + before.nbytes == after.data_ptr()
            and before.untyped_storage().data_ptr() == after.untyped_storage().data_ptr()
        ):
            return None
    shape = sum(part.shape[0] for part in parts), *first.shape[1:]
    return first.as_strided(shape, (*first.shape[1:], 1))
