"""Making an operator a PyTorch custom operator, with autograd, autocast and fake tensors.

Each operator's `torch_op.py` does this once. An eager call on plain tensors skips PyTorch's
dispatcher, which costs more than the launch.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from warploom.calls import torch_checks
from warploom.errors import Error
from warploom.ir.dtypes import as_dtype
from warploom.library.request import Request
from warploom.lower.memory import is_tracing

Arguments = dict[str, Any]
Gradients = dict[str, Tensor]

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
DEFINED: dict[Any, "TorchOp"] = {}  # by the `torch.ops` overload

_AUTOCAST_KEYS = {"cuda": "AutocastCUDA", "cpu": "AutocastCPU"}
_CONSTANTS = (bool, int, float, str)  # for which `isinstance(x, Tensor)` is slow, and needless

_is_batched = torch._C._functorch.is_legacy_batchedtensor
_library = torch.library.Library("warploom", "DEF")


@dataclass(frozen=True)
class Gradient:
    """An operator's derivative. `wanted` holds the names of the arguments that need a gradient.

    `keep(arguments, result, wanted)` names all that the backward pass will need. `backward(kept,
    wanted, *grads)` gets that and a gradient for each result, which is None for an unused one of
    several. It returns gradients by name, and autograd reduces each to its argument's shape and
    type.
    """

    keep: Callable[[Arguments, Any, set[str]], Arguments]
    backward: Callable[..., Gradients]


class TorchOp:
    """`torch.ops.warploom.NAME`, for a schema such as "NAME(Tensor x, float eps=0.1) -> Tensor".

    `kernel` and `fake` take every argument, by position. The kernel makes one call of a plain
    operator and does nothing else to its tensors. That lets `request` check a call on fake
    tensors, and compiled code launch it directly. One that does more must say `one_call=False`,
    and one that only looks at its tensors first, `checked=False`.

    Autocast casts the arguments that `autocast` names. `flops` counts operations for
    `FlopCounterMode`, from the arguments and `out_shape`, with each tensor given as its shape.
    `exact_strides` is for an operator whose result's layout follows from its operands'.
    """

    def __init__(
        self,
        schema: str,
        kernel: Callable[..., Any],
        fake: Callable[..., Any],
        *,
        gradient: Gradient | None = None,
        autocast: Collection[str] = (),
        flops: Callable[..., int] | None = None,
        exact_strides: bool = False,
        one_call: bool = True,
        checked: bool = True,
    ) -> None:
        self.kernel, self.gradient, self.one_call = kernel, gradient, one_call
        self._fake, self._autocast_names, self._checked = fake, autocast, checked and one_call
        # Held to exact strides, Inductor computes an operand twice if anything else reads it too.
        layout = torch.Tag.needs_exact_strides if exact_strides else torch.Tag.flexible_layout
        self.name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag, layout])
        self.op = getattr(torch.ops.warploom, self.name).default
        self.defaults = {each.name: each.default_value for each in self.op._schema.arguments}
        self.names, self._defaults = tuple(self.defaults), tuple(self.defaults.values())

        _library.impl(self.name, self.run, "CompositeExplicitAutograd")
        _library.impl(self.name, self._track, "Autograd", with_keyset=True)
        torch.library.register_fake(self.op, self._checked_fake, lib=_library)
        if autocast:
            for device_type, key in _AUTOCAST_KEYS.items():
                _library.impl(self.name, functools.partial(self._autocast, device_type), key)
        if flops:
            register_flop_formula(self.op.overloadpacket)(
                lambda *shapes, out_shape: flops(*self._filled(shapes), out_shape=out_shape)
            )
        DEFINED[self.op] = self

    def __repr__(self) -> str:
        return f"warploom.{self.name}"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not _skips_dispatcher((*arguments, *keywords.values())):
            return self.op(*arguments, **keywords)
        arguments = self.bind(*arguments, **keywords)
        if _needs_gradient(arguments):
            return self._apply(self.kernel, arguments)
        return self.kernel(*arguments)

    def bind(self, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        """Every argument, in the schema's order."""
        if not keywords:
            return self._filled(arguments)
        rest = self.names[len(arguments) :]
        bound = *arguments, *[keywords.pop(name, self.defaults[name]) for name in rest]
        if keywords:
            raise TypeError(f"{self.name}() got an unexpected argument {next(iter(keywords))!r}")
        return bound

    def request(self, *arguments: Any, **keywords: Any) -> Request | None:
        """What a call would compute, if that can be known. It raises what the call would."""
        if not self._checked:
            return None
        return torch_checks.request_of(self.kernel, self.names, *self.bind(*arguments, **keywords))

    def _filled(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The dispatcher leaves out the last arguments if they have their defaults."""
        return *arguments, *self._defaults[len(arguments) :]

    def run(self, *arguments: Any) -> Any:
        """The kernel, for a caller that has already dealt with gradients."""
        with torch.no_grad():
            return self.kernel(*self._filled(arguments))

    def _checked_fake(self, *arguments: Any) -> Any:
        self.request(*arguments)
        return self._fake(*self._filled(arguments))

    def _track(self, keyset: Any, *arguments: Any) -> Any:
        """The kernel for autograd. The one that PyTorch would make drops tangents."""

        def below_autograd(*arguments: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self.op.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)

        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            raise Error(f"{self.name} has no forward-mode derivative. Use PyTorch's here.")
        if _needs_gradient(arguments):
            return self._apply(below_autograd, self._filled(arguments))
        return below_autograd(*arguments)

    def _apply(self, compute: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if self.gradient is None:
            raise Error(f"{self.name} has no gradient. Call it under torch.no_grad().")
        return _Tracked.apply(self, compute, *arguments)

    def _autocast(self, device_type: str, *arguments: Any) -> Any:
        dtype = torch.get_autocast_dtype(device_type)
        given = dict(zip(self.names, arguments, strict=False))
        for position, name in enumerate(self._autocast_names):
            x = given.get(name)
            if x is not None and x.is_floating_point() and x.dtype.itemsize in (2, 4):
                given[name] = x.to(dtype)
                if position and given[name] is not x and "constant_weights" in given:
                    given["constant_weights"] = False  # the promise does not cover our copy
        key = getattr(torch._C.DispatchKey, _AUTOCAST_KEYS[device_type])
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            return self.op(*given.values())


def is_direct(arguments: Sequence[Any]) -> bool:
    """Whether the plain operator can take a call with these arguments as it is."""
    return _skips_dispatcher(arguments) and not _needs_gradient(arguments)


def _skips_dispatcher(arguments: Iterable[Any]) -> bool:
    """Whether the dispatcher would do nothing to a call but track its gradient."""
    if (
        torch.compiler.is_compiling()
        or forward_ad._current_level >= 0
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or (torch._C._is_torch_function_mode_enabled() and is_tracing(torch))
    ):
        return False
    for x in arguments:
        if type(x) in PLAIN_TYPES:
            # Such a tensor's memory is not its value. The dispatcher makes a plain copy of it.
            if x.is_neg() or x._is_zerotensor() or x.is_meta or _is_batched(x):
                return False
        elif x is not None and type(x) not in _CONSTANTS and isinstance(x, Tensor):
            return False
    return True


def is_vectorized(grad: Tensor) -> bool:
    """Whether vmap runs this backward pass. It can loop over no operator that returns a list."""
    return _is_batched(grad) or torch._C._are_functorch_transforms_active()


def refuse_out(options: Arguments) -> None:
    if "out" in options:
        raise Error("the operators of warploom.torch take no `out`. Those of warploom do.")


def torch_dtype(dtype: Any) -> torch.dtype | None:
    """An `out_dtype` in the type that a schema has."""
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    return getattr(torch, as_dtype(dtype).long_name)


def _needs_gradient(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def _has_tangent(x: Any) -> bool:
    return isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Any, compute: Callable[..., Any], *arguments: Any) -> Any:
        result = compute(*arguments)
        needs = zip(op.names, ctx.needs_input_grad[2:], strict=True)
        ctx.op, ctx.wanted = op, {name for name, needed in needs if needed}
        given = dict(zip(op.names, arguments, strict=True))
        ctx.ranks = {name: given[name].ndim for name in ctx.wanted}
        kept = op.gradient.keep(given, result, ctx.wanted)
        ctx.saved_names = [name for name, value in kept.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*[kept.pop(name) for name in ctx.saved_names])
        ctx.options = kept
        ctx.set_materialize_grads(False)
        return tuple(result) if isinstance(result, list) else result  # autograd ignores a list

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found: Gradients = {}
        if any(grad is not None for grad in grads):
            kept = ctx.options | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
            dense = [g if g is None or g.layout is torch.strided else g.to_dense() for g in grads]
            found = ctx.op.gradient.backward(kept, ctx.wanted, *dense)
        for name, rank in ctx.ranks.items():  # autograd drops leading axes, but adds none
            if (grad := found.get(name)) is not None and grad.ndim < rank:
                found[name] = grad[(None,) * (rank - grad.ndim)]
        return None, None, *[found.get(n) if n in ctx.wanted else None for n in ctx.op.names]
