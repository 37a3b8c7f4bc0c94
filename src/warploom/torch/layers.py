"""Swapping a model's Linear and Conv2d layers for ours, in place."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_or_true
from torch.nn.utils import parametrize

from warploom.calls import torch_checks
from warploom.errors import Error, a_type
from warploom.operators.conv.torch_op import conv2d
from warploom.operators.matmul.torch_op import linear
from warploom.torch import aten
from warploom.tuning import timing

_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_PLAIN_TYPES = (torch.Tensor, nn.Parameter)
_SLOWER = 1.02  # a smaller loss is within the noise of so short a measurement

_Input = tuple[Hashable, Tensor, torch.dtype | None]  # a layer's kind, input and autocast type


class WarploomLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not torch.jit.is_scripting() and _suits(input, weight, bias, []):
            return linear(input, weight, bias)
        return F.linear(input, weight, bias)


class WarploomConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias, margins = self.weight, self.bias, self._reversed_padding_repeated_twice
        zeros = self.padding_mode == "zeros"
        if not torch.jit.is_scripting() and zeros and _suits(input, weight, bias, margins):
            geometry = self.stride, self.padding, self.dilation, self.groups
            return conv2d(input, weight, bias, *geometry)
        return self._conv_forward(input, weight, bias)


_OURS: dict[Any, Any] = {nn.Linear: WarploomLinear, nn.Conv2d: WarploomConv2d}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}


@dataclass
class Report:
    """The names of the layers that now run on Warploom, and why each other one does not."""

    taken: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"Warploom took {len(self.taken)} of {len(self.taken) + len(self.left)} layers."]
        lines += [f"  took {name or 'the model'}" for name in self.taken]
        lines += [f"  left {name or 'the model'}: {why}" for name, why in self.left.items()]
        return "\n".join(lines)


def accelerate(model: nn.Module, /, *example: Any, **keywords: Any) -> Report:
    """Run the model's Linear and Conv2d layers on Warploom. `restore` undoes it.

    Only each layer's class changes, so its parameters, hooks and `state_dict` keys stay. Given
    example arguments, the model is called on them once, each layer is timed on the inputs that it
    got, and those that are slower on our kernels are left to PyTorch.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"accelerate takes a torch.nn.Module, not {a_type(model)}.")
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    }
    left = {name: why for name, layer in layers.items() if (why := _why_not(layer))}
    if example or keywords:
        candidates = {name: layer for name, layer in layers.items() if name not in left}
        left |= _losers(candidates, _inputs(model, candidates, example, keywords))
    for name, layer in layers.items():
        theirs = _THEIRS.get(type(layer), type(layer))
        layer.__class__ = theirs if name in left else _OURS[theirs]
    return Report([name for name in layers if name not in left], left)


def restore(model: nn.Module) -> None:
    """Undo what `accelerate` did to the model."""
    if not isinstance(model, nn.Module):
        raise Error(f"restore takes a torch.nn.Module, not {a_type(model)}.")
    for layer in model.modules():
        kind = type(layer)
        if kind in _THEIRS:
            layer.__class__ = _THEIRS[kind]
        elif parametrize.is_parametrized(layer) and kind.__base__ in _THEIRS:
            kind.__bases__ = (_THEIRS[kind.__base__],)  # PyTorch made this class for the layer


@torch.jit.unused
def _suits(x: Tensor, weight: Tensor, bias: Tensor | None, margins: list[int]) -> bool:
    """A layer may get what we cannot serve at any time: its model may be cast, or sharded.

    `margins` is a convolution's padding on each of its four sides, and empty for a linear layer.
    """
    return (
        _is_served(x)
        and _is_served(weight)
        and weight.ndim == (4 if margins else 2)
        and weight.numel() > 0
        and (bias is None or (_is_served(bias) and _is_one_for_each_row(bias, weight)))
        and (x.is_cuda or (x.is_cpu and _fits_simulator(x, weight, margins)))
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
    )


def _is_served(x: Tensor) -> bool:
    # Dynamo shows a tensor's own type, and torch.export runs the model on stand-ins.
    plain = type(x) in _PLAIN_TYPES or (
        torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    )
    return plain and x.dtype in _TYPES and x.layout is torch.strided and not x.is_nested


def _is_one_for_each_row(bias: Tensor, weight: Tensor) -> bool:
    return bias.ndim == 1 and bias.shape[0] == weight.shape[0]


def _fits_simulator(x: Tensor, weight: Tensor, margins: list[int]) -> bool:
    if torch.compiler.is_exporting():  # a guard on the sizes would bind the exported program
        return True
    rows = x.numel() // weight.shape[1]
    if margins and x.ndim > 2:  # a convolution has at most one result for each padded pixel
        images = math.prod(x.shape[:-3])
        rows = images * (x.shape[-1] + sum(margins[:2])) * (x.shape[-2] + sum(margins[2:]))
    elements = x.numel() + weight.numel() + rows * weight.shape[0]
    return guard_or_true(torch_checks.fits_simulator(rows * weight.numel(), elements, x.dtype))


def _why_not(layer: nn.Module) -> str | None:
    if type(layer) not in (*_OURS, *_THEIRS):
        return f"its class, {type(layer).__name__}, may compute something else"
    if "forward" in vars(layer):
        return "its forward method has been replaced"
    if type(layer.weight) not in _PLAIN_TYPES:
        return f"its weight is {a_type(layer.weight)}"
    if layer.weight.layout is not torch.strided:
        return "its weight is sparse"
    if getattr(layer, "padding_mode", "zeros") != "zeros":
        return f"padding_mode={layer.padding_mode!r} is not supported"
    if layer.weight.dtype.itemsize == 1:
        return "an FP8 layer needs scales: call warploom.torch.linear"
    reason = aten.why_not(layer.weight, isinstance(layer, nn.Conv2d))
    # Under autocast a float32 layer multiplies 16-bit copies, so TF32 does not come into it.
    return None if reason and "TF32" in reason and torch.is_autocast_enabled() else reason


def _inputs(
    model: nn.Module, layers: Mapping[str, nn.Module], example: Any, keywords: Any
) -> dict[str, _Input]:
    """Each layer's kind and first input. Layers of one kind share the tensor, to save memory."""
    kinds: dict[Hashable, Tensor] = {}
    found: dict[str, _Input] = {}

    def note(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        x, weight = (args[0] if args else kwargs["input"]), layer.weight
        margins = getattr(layer, "_reversed_padding_repeated_twice", [])
        if name not in found and _suits(x, weight, layer.bias, margins):
            where = x.device.type
            cast = torch.get_autocast_dtype(where) if torch.is_autocast_enabled(where) else None
            facts = ((each.shape, each.stride(), each.dtype, each.device) for each in (x, weight))
            kind = layer.extra_repr(), cast, *facts
            found[name] = kind, kinds.setdefault(kind, x), cast

    with contextlib.ExitStack() as stack, torch.no_grad(), _evaluating(model):
        for name, layer in layers.items():
            stack.enter_context(
                layer.register_forward_pre_hook(partial(note, name), with_kwargs=True)
            )
        model(*example, **keywords)
    return found


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """So that the example moves no running statistics."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _losers(layers: Mapping[str, nn.Module], inputs: Mapping[str, _Input]) -> dict[str, str]:
    verdicts: dict[Hashable, str | None] = {}
    losers = {}
    for name, (kind, x, cast) in inputs.items():
        if kind not in verdicts:
            verdicts[kind] = _verdict(layers[name], x, cast)
        if why := verdicts[kind]:
            losers[name] = why
    return losers


def _verdict(layer: nn.Module, x: Tensor, cast: torch.dtype | None) -> str | None:
    theirs = _THEIRS.get(type(layer), type(layer))
    try:
        # With its cache, autocast would spare PyTorch's layer a cast that each step must make.
        with torch.no_grad(), torch.autocast(x.device.type, cast, bool(cast), cache_enabled=False):
            times = _time(
                {kind: partial(kind.forward, layer, x) for kind in (_OURS[theirs], theirs)}, x
            )
    except Error as error:
        return str(error)
    if times and times[0] > _SLOWER * times[1]:
        return f"it measured {times[0]:.1f} us, and PyTorch's {times[1]:.1f} us"
    return None


def _time(calls: Mapping[type, timing.Call], x: Tensor) -> list[float]:
    """The GPU's time for each call, ours first. The simulator's says nothing, so ours only runs."""
    if not x.is_cuda:
        next(iter(calls.values()))()
        return []
    with torch.cuda.device(x.device):
        timings = timing.race({kind: [call] for kind, call in calls.items()}, span_us=500.0)
    return [each.median_us for each in timings.values()]
