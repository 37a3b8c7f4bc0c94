"""Running a model's `generate` method on its compiled forward pass.

torch.compile hands `generate` to the model itself, which then calls its own eager `forward`. Here
the method runs on a stand-in: a shallow copy of the model, whose `forward` is the compiled one. The
model keeps its own `forward`, so other threads may go on using it.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

from warploom.torch.aten import serves_halves

# Prompt or step, masked or not, and fixed or varying sizes soon pass Dynamo's usual limit of 8.
_MOST_COMPILATIONS = 64

Keywords = dict[str, Any]  # those of torch.compile
Attributes = dict[str, Any]
Forward = Callable[..., Any]


class _Compiler:
    """Keeps what torch.compile returns, since even setting that up takes milliseconds."""

    def __init__(self, keywords: Keywords) -> None:
        self.keywords = keywords
        self._made: dict[Hashable, Forward] = {}

    def __call__(
        self, forward: Forward, captured: bool = False, wrap: Callable[..., Any] | None = None
    ) -> Forward:
        if (key := (forward, captured, wrap)) not in self._made:
            options = self.keywords["options"] | {"triton.cudagraphs": captured}
            function = wrap(forward) if wrap else forward
            self._made[key] = torch.compile(function, **self.keywords | {"options": options})
        return self._made[key]


class CompiledGenerator(OptimizedModule):
    """What torch.compile returns for a module, with a `generate` of its own."""

    def generate(self, *arguments: Any, **keywords: Any) -> Any:
        limit = max(torch._dynamo.config.recompile_limit, _MOST_COMPILATIONS)
        stand_ins = _StandIns()
        generate = _stand_in(self._orig_mod, self._compiler, stand_ins).generate
        with torch._dynamo.config.patch(recompile_limit=limit):
            return stand_ins.in_step(generate)(*arguments, **keywords)

    def __reduce__(self) -> Any:
        return compile_with_generate, (self._orig_mod, self._compiler.keywords)


def compile_with_generate(model: nn.Module, keywords: Keywords) -> Any:
    if isinstance(model, OptimizedModule):
        model = model._orig_mod
    compiled = torch.compile(model, **keywords)
    if not isinstance(compiled, OptimizedModule):  # compiling is disabled
        return compiled
    # Its own way of setting an attribute would set the model's.
    object.__setattr__(compiled, "__class__", CompiledGenerator)
    object.__setattr__(compiled, "_compiler", _Compiler(keywords))
    return compiled


class _StandIns:
    """Shallow copies of modules, with some attributes changed and the others kept in step.

    `generate` runs on a copy and `forward` on the module, and each must see what the other sets,
    as by `self.eval()` or `self.cache = None`.
    """

    def __init__(self) -> None:
        # A copy's attributes, its module's, those that they last agreed on, and the changed names.
        self._states: list[tuple[Attributes, Attributes, Attributes, set[str]]] = []

    def add(self, model: nn.Module, changes: Attributes) -> nn.Module:
        copy, changed = _copy(model, changes), {*changes, "_compiled_call_impl"}
        self._states.append((vars(copy), vars(model), _without(vars(model), changed), changed))
        return copy

    def in_step(self, function: Forward) -> Forward:
        @functools.wraps(function, updated=())
        def call(*arguments: Any, **keywords: Any) -> Any:
            self._exchange()
            try:
                return function(*arguments, **keywords)
            finally:
                self._exchange()

        return call

    def _exchange(self) -> None:
        for copy, model, agreed, changed in self._states:
            for source, target in (copy, model), (model, copy):
                news = _without(source, changed)
                for name in agreed.keys() - news.keys():
                    del agreed[name]
                    target.pop(name, None)
                for name, value in news.items():
                    if name not in agreed or agreed[name] is not value:
                        agreed[name] = target[name] = value


def _without(attributes: Attributes, names: set[str]) -> Attributes:
    return {name: value for name, value in attributes.copy().items() if name not in names}


def _stand_in(model: nn.Module, compiler: _Compiler, stand_ins: _StandIns) -> nn.Module:
    """A wrapper, such as PEFT's, leaves generating to the model inside it."""
    inner = {
        name: _stand_in(child, compiler, stand_ins)
        for name, child in model.named_children()
        if callable(getattr(child, "generate", None))
    }
    changes: Attributes = {"_modules": model._modules | inner} if inner else {}
    if hasattr(type(model), "get_compiled_call"):
        changes |= _changes_for_transformers(model, compiler, stand_ins)
    else:
        changes["forward"] = stand_ins.in_step(compiler(model.forward))
    return stand_ins.add(model, changes)


def _changes_for_transformers(
    model: nn.Module, compiler: _Compiler, stand_ins: _StandIns
) -> Attributes:
    from warploom.torch.huggingface import decoding

    def forward(captured: bool) -> Forward:
        return stand_ins.in_step(compiler(model.forward, captured, decoding.building_masks))

    def get_compiled_call(config: Any) -> Callable[..., Any]:
        """What transformers calls for each step on a static cache."""
        mode = config.mode if config else "reduce-overhead"
        captured = torch._inductor.list_mode_options(mode).get("triton.cudagraphs", False)
        step = _copy(model, {"forward": forward(captured)})
        return decoding.with_static_cache(step)

    def get_encoder(*arguments: Any, **given: Any) -> nn.Module:
        encoder = model.get_encoder(*arguments, **given)
        return _copy(encoder, {"forward": compiler(encoder.forward)})

    # A prompt's sizes, and a dynamic cache's, are new each time, so no CUDA graph would repay.
    changes: Attributes = {"forward": forward(captured=False)}
    changes["get_compiled_call"] = get_compiled_call
    if model.config.is_encoder_decoder:
        changes["get_encoder"] = get_encoder
    if decoding.can_defer_masks(model):
        changes["create_masks_for_generate"] = decoding.create_masks_for_generate
    if all(serves_halves(weight) for weight in model.parameters() if weight.ndim == 3):
        # Release 5.17 would leave its grouped products for copies of the experts' weights.
        changes["_optimize_model_for_decode"] = contextlib.nullcontext
    return changes


def _copy(model: nn.Module, changes: Attributes) -> nn.Module:
    copy = object.__new__(type(model))
    vars(copy).update(vars(model) | changes | {"_compiled_call_impl": None})
    return copy
