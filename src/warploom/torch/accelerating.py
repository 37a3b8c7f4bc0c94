"""Swapping a model's Linear and Conv2d layers for ours, in place."""

import contextlib
import sys
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from warploom.calls import torch_checks
from warploom.calls.torch_ops import PLAIN_TYPES
from warploom.errors import Error, a_type
from warploom.torch import aten
from warploom.torch.layers import WarploomConv2d, WarploomLinear
from warploom.tuning import timing

_SLOWER = 1.02  # a smaller loss is within the noise of so short a measurement

_Input = tuple[Hashable, Tensor, torch.dtype | None]  # a layer's kind, input and autocast type


_NO_PRODUCTS = (
    nn.Embedding,
    nn.EmbeddingBag,
    nn.LayerNorm,
    nn.RMSNorm,
    parametrize.ParametrizationList,
)


@dataclass
class Report:
    """The names of the layers that now run on Warploom, and why each other one does not.

    A layer is any module that holds a weight of two or more dimensions, but for embeddings and
    norms. `share` is the part of those weights that the taken layers hold.
    """

    taken: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    share: float = 0.0
    note: str = ""

    @classmethod
    def of(cls, taken: list[str], left: dict[str, str], sizes: Mapping[str, int]) -> "Report":
        """`sizes` is what `weight_sizes` gave before any layer was swapped."""
        whole = sum(sizes.values())
        return cls(taken, left, sum(sizes[name] for name in taken) / whole if whole else 0.0)

    def __str__(self) -> str:
        lines = [
            f"Warploom took {len(self.taken)} of {len(self.taken) + len(self.left)} layers. "
            f"They hold {self.share:.0%} of the weights.",
            *filter(None, [self.note]),
        ]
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
    swaps = _swaps()
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, tuple(swaps)) or _weights_of(layer)
    }
    bypassed = _bypassed(model)
    left = {
        name: why
        for name, layer in layers.items()
        if (why := bypassed.get(layer) or _why_not(layer))
    }
    if example or keywords:
        candidates = {name: layer for name, layer in layers.items() if name not in left}
        left |= _losers(candidates, _inputs(model, candidates, example, keywords))
    for name, layer in layers.items():
        if (theirs := _their_class(layer)) in swaps:
            layer.__class__ = theirs if name in left else swaps[theirs]
    report = Report.of([name for name in layers if name not in left], left, weight_sizes(model))
    report.note = "Under autograd or autocast on a GPU, they leave all but large calls to PyTorch."
    return report


def restore(model: nn.Module) -> None:
    """Undo what `accelerate` did to the model."""
    if not isinstance(model, nn.Module):
        raise Error(f"restore takes a torch.nn.Module, not {a_type(model)}.")
    ours = _swaps().values()
    for layer in model.modules():
        kind: Any = type(layer)
        if kind in ours:
            layer.__class__ = _their_class(layer)
        elif parametrize.is_parametrized(layer) and kind.__base__ in ours:
            kind.__bases__ = kind.__base__.__bases__  # PyTorch made this class for the layer


def _swaps() -> dict[Any, Any]:
    """Our class for each of theirs."""
    swaps: dict[Any, Any] = {nn.Linear: WarploomLinear, nn.Conv2d: WarploomConv2d}
    if "transformers.pytorch_utils" in sys.modules:  # else no model can hold its layer
        from warploom.torch.huggingface.conv1d import Conv1D, WarploomConv1D

        swaps[Conv1D] = WarploomConv1D
    return swaps


def _their_class(layer: nn.Module) -> Any:
    return type(layer).__base__ if type(layer) in _swaps().values() else type(layer)


def _weights_of(layer: nn.Module) -> list[Tensor]:
    if isinstance(layer, _NO_PRODUCTS):
        return []
    own = [
        *layer.parameters(recurse=False),
        *getattr(layer, "parametrizations", nn.Module()).parameters(),
    ]
    return [each for each in own if not nn.parameter.is_lazy(each) and each.ndim > 1]


def weight_sizes(model: nn.Module) -> dict[str, int]:
    return {name: sum(x.numel() for x in _weights_of(each)) for name, each in model.named_modules()}


def _bypassed(model: nn.Module) -> dict[nn.Module, str]:
    """The layers whose parent may read their weights itself, and never call them."""
    reason = "nn.TransformerEncoderLayer's fast path bypasses it"
    return {
        layer: reason
        for parent in model.modules()
        if isinstance(parent, nn.TransformerEncoderLayer)
        and torch.backends.mha.get_fastpath_enabled()
        and parent.self_attn.batch_first
        and parent.activation_relu_or_gelu
        for layer in (parent.linear1, parent.linear2)
    }


def _why_not(layer: Any) -> str | None:
    if not issubclass(type(layer), tuple(_swaps())):
        return f"no layer of ours stands for its class, {type(layer).__name__}. Use compile"
    if _their_class(layer) not in _swaps():
        return f"its class, {type(layer).__name__}, may compute something else"
    if "forward" in vars(layer):
        return "its forward method has been replaced"
    if type(layer.weight) not in PLAIN_TYPES:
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
        x, weight = next(iter(args or kwargs.values())), layer.weight
        if name not in found and type(x) in PLAIN_TYPES and torch_checks.is_dense(x):
            where = x.device.type
            cast = torch.get_autocast_dtype(where) if torch.is_autocast_enabled(where) else None
            facts = ((each.shape, each.stride(), each.dtype, each.device) for each in (x, weight))
            kind: Any = type(layer), layer.extra_repr(), cast, *facts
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
    theirs = _their_class(layer)
    try:
        # With its cache, autocast would spare PyTorch's layer a cast that each step must make.
        with torch.no_grad(), torch.autocast(x.device.type, cast, bool(cast), cache_enabled=False):
            times = _time(
                {kind: partial(kind.forward, layer, x) for kind in (_swaps()[theirs], theirs)}, x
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
        timings = timing.benchmark({kind: [call] for kind, call in calls.items()}, span_us=500.0)
    return [each.median_us for each in timings.values()]
