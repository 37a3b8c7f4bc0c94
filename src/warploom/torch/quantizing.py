"""Swapping a model's linear layers and experts for 4-bit ones, in place."""

import fnmatch
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from warploom.errors import Error, a_type
from warploom.library.problem import check_choice
from warploom.operators.quantized.packing import ROW_MULTIPLE, Format, check_depth
from warploom.operators.quantized.torch_storage import KERNEL_TYPES, PackedWeight
from warploom.operators.quantized.weight import QuantizedWeight, checked_group_size
from warploom.torch.accelerating import Report, weight_sizes
from warploom.torch.layers import WarploomLinear
from warploom.torch.quantized_layers import QuantizedExperts, QuantizedLinear, QuantizedModule

_ANY_DEPTH = 1 << 16  # a K that every group size divides


def quantize(
    model: nn.Module,
    format: Format = "int4",
    group_size: int | None = 128,
    *,
    zero_points: bool = False,
    ignore: Collection[str] | None = None,
    weights: Mapping[str, QuantizedWeight] | None = None,
) -> Report:
    """Rounds the weights of the model's linear layers and experts as `wl.quantize` does.

    Each layer keeps its place, hooks and bias. Adapters, routers and small heads are left. So are
    the names that match a pattern in `ignore`, such as "*.down_proj", or with no `ignore` a
    language model's output layer. Given `weights`, exactly the layers that it names are swapped,
    each for its weight from a checkpoint.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"quantize takes a torch.nn.Module, not {a_type(model)}.")
    check_choice("format", format, ("int4", "mxfp4"))
    checked_group_size(format, group_size, zero_points, _ANY_DEPTH)
    ignore = [ignore] if isinstance(ignore, str) else ignore and list(ignore)
    if ignore and not all(isinstance(pattern, str) for pattern in ignore):
        raise Error("`ignore` holds patterns of layers' names, such as '*.router'.")
    layers = {
        name: each
        for name, each in model.named_modules()
        if isinstance(each, nn.Linear | QuantizedExperts) or _is_experts(each)
    }
    if weights is not None:
        return _install(model, layers, weights)
    owners = Counter(id(x) for each in model.modules() for x in each.parameters(recurse=False))
    elements, sensitive = weight_sizes(model), dict(_sensitive(model))
    left: dict[str, str] = {}
    for name, layer in layers.items():
        why = _why_ignored(model, name, layer, ignore) or _why_not(layer, owners)
        why = why or sensitive.get(layer)
        floats = [] if why else _weights_of(layer)
        try:
            sizes = [_group_size(each, format, group_size, zero_points) for each in floats]
        except Error as error:
            why = str(error)
        if why:
            left[name] = why
            continue
        pairs = zip(floats, sizes, strict=True)
        _swap(layer, *(PackedWeight.rounded(x, format, size, zero_points) for x, size in pairs))
    _describe_in_config(model)
    return Report.of([name for name in layers if name not in left], left, elements)


def _install(
    model: nn.Module, layers: Mapping[str, nn.Module], weights: Mapping[str, QuantizedWeight]
) -> Report:
    packed, elements = {}, weight_sizes(model)
    for name, weight in weights.items():
        if name not in layers or type(layers[name]) not in (nn.Linear, WarploomLinear):
            raise Error(f"`weights` names {name!r}, which is no plain linear layer of the model.")
        own = layers[name].weight
        if not isinstance(weight, QuantizedWeight) or weight.shape != own.shape:
            raise Error(
                f"{name} needs a QuantizedWeight of shape {tuple(own.shape)}, not {weight!r}."
            )
        packed[name] = PackedWeight(weight, own.dtype)
    for name, each in packed.items():
        _swap(layers[name], each)
    _describe_in_config(model)
    left = {name: "`weights` has none" for name in layers if name not in packed}
    return Report.of(list(packed), left, elements)


def _is_experts(module: nn.Module) -> bool:
    """transformers keeps a layer's experts as stacks, in a module that says how they lie."""
    return hasattr(module, "is_concatenated") and hasattr(module, "down_proj")


def _weights_of(layer: Any) -> list[Tensor]:
    """Each as [N, K], or [E, N, K]."""
    if isinstance(layer, nn.Linear):
        return [layer.weight]
    return [x.mT if layer.is_transposed else x for x in (layer.gate_up_proj, layer.down_proj)]


def _swap(layer: Any, *packed: PackedWeight) -> None:
    if isinstance(layer, nn.Linear):
        del layer.weight
        layer.__class__, (layer.packed,) = QuantizedLinear, packed
    else:
        del layer.gate_up_proj, layer.down_proj
        layer.__class__, (layer.gate_up, layer.down) = QuantizedExperts, packed


def _group_size(weight: Tensor, format: Format, group_size: int | None, zero_points: bool) -> int:
    check_depth(weight.shape[-1])
    return checked_group_size(format, group_size, zero_points, weight.shape[-1])


def _why_ignored(
    model: Any, name: str, layer: nn.Module, ignore: Collection[str] | None
) -> str | None:
    if ignore is None:
        output = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        return (
            "it is the output layer, which `ignore` holds by default" if layer is output else None
        )
    return "`ignore` holds it" if any(fnmatch.fnmatchcase(name, each) for each in ignore) else None


def _sensitive(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Layers too small to save memory on, whose rounding would cost the model much."""
    for parent in model.modules():
        # A router scores each expert, and lies beside them.
        most = max([0, *(_count_of_experts(*named) for named in parent.named_children())])
        adapters = getattr(parent, "adapter_layer_names", ())  # as PEFT declares them
        if isinstance(parent, nn.Linear) and parent.out_features < ROW_MULTIPLE:
            yield parent, f"it has fewer than {ROW_MULTIPLE} outputs, as a head or a gate does"
        for name, child in parent.named_children():
            if name in adapters:
                yield from ((each, "it is an adapter, to be trained") for each in child.modules())
            elif most and not _count_of_experts(name, child):
                linears = (each for each in child.modules() if isinstance(each, nn.Linear))
                yield from ((x, "it routes to experts") for x in linears if x.out_features <= most)


def _count_of_experts(name: str, module: nn.Module) -> int:
    if isinstance(module, QuantizedExperts):
        return module.down.shape[0]
    if _is_experts(module):
        return len(module.down_proj)
    return len(list(module.children())) if name == "experts" else 0


def _why_not(layer: nn.Module, owners: Counter[int]) -> str | None:
    if isinstance(layer, QuantizedModule):
        return "it is quantised already"
    if "forward" in vars(layer):
        return "its forward method has been replaced"
    if _is_experts(layer):
        return _why_not_experts(layer, owners)
    if type(layer) not in (nn.Linear, WarploomLinear):
        return f"its class, {type(layer).__name__}, may compute something else"
    return _why_not_weight(layer.weight, owners)


def _why_not_experts(layer: Any, owners: Counter[int]) -> str | None:
    has_usual_gate = layer.has_gate and layer._apply_gate.__name__ == "_default_apply_gate"
    is_silu = type(getattr(layer, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation")
    if not (has_usual_gate and is_silu and layer.is_concatenated) or layer.has_bias:
        return "its experts are not plain SwiGLU ones with no bias"
    if getattr(layer, "has_post_expert_norm", False):
        return "a norm follows each of its experts"
    return _why_not_weight(layer.gate_up_proj, owners) or _why_not_weight(layer.down_proj, owners)


def _why_not_weight(weight: Tensor, owners: Counter[int]) -> str | None:
    if type(weight) is not nn.Parameter or weight.layout is not torch.strided or not weight.numel():
        return "its weight is not a plain, dense parameter"
    if weight.dtype not in KERNEL_TYPES:
        return f"its weight is {weight.dtype}"
    return "another module shares its weight" if owners[id(weight)] > 1 else None


def _describe_in_config(model: nn.Module) -> None:
    """So that what `save_pretrained` writes says that it is quantised, and loads as such."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return
    groups: dict[tuple[Format, int | None, bool, bool], list[str]] = {}
    for name, module in model.named_modules():
        for weight, experts in module.stored_parts() if isinstance(module, QuantizedModule) else ():
            whole_rows = weight.group_size >= weight.shape[-1] and weight.format == "int4"
            size, ordered = None if whole_rows else weight.group_size, weight.order is not None
            names = groups.setdefault((weight.format, size, weight.zeros is None, ordered), [])
            names += [f"{name}.{part[0]}".rstrip(".") for parts in experts for part in parts]
    if not groups:
        return
    schemes = [_scheme(*kind, names) for kind, names in groups.items()]
    formats = {scheme["format"] for scheme in schemes}
    model.config.quantization_config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": scheme for number, scheme in enumerate(schemes)},
        "ignore": [],
    }


def _scheme(
    format: Format, group_size: int | None, symmetric: bool, ordered: bool, names: list[str]
) -> dict[str, Any]:
    is_int = format == "int4"
    rule = {
        "num_bits": 4,
        "type": "int" if is_int else "float",
        "symmetric": symmetric,
        "strategy": "group" if group_size else "channel",
        "group_size": group_size,
        "actorder": "group" if ordered else None,
        "scale_dtype": None if is_int else "torch.uint8",
    }
    stored = "pack-quantized" if is_int else "mxfp4-pack-quantized"
    return {"targets": names, "weights": rule, "format": stored}
