"""torch.compile, with our pass among Inductor's."""

from functools import partial
from typing import Any

import torch

from warploom.errors import Error


def compile(
    model: Any = None,
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    constant_weights: bool = False,
    **keywords: Any,
) -> Any:
    """`torch.compile(model, ...)`, with products and what follows them on Warploom's kernels.

    `mode` and `options` are Inductor's, and may be given together. `constant_weights` promises
    that nothing on the GPU is still writing the model's weights when it is called.
    """
    from warploom.torch.inductor import WarploomPass  # which loads Inductor, in seconds

    if keywords.get("backend", "inductor") != "inductor":
        raise Error(f"our pass runs with Inductor, and not with backend={keywords['backend']!r}.")
    if model is None:  # as a decorator with arguments
        keywords |= {"mode": mode, "options": options, "constant_weights": constant_weights}
        return partial(compile, **keywords)
    settings = {
        # Padding is decided by timing cuBLAS, which will not run these products.
        "shape_padding": False,
        **torch._inductor.list_mode_options(mode or "default", keywords.get("dynamic")),
        **(options or {}),
    }
    earlier = settings.get(_HOOK, getattr(torch._inductor.config, _HOOK))
    hooks = (*earlier,) if isinstance(earlier, list | tuple) else (earlier,) * bool(earlier)
    settings[_HOOK] = WarploomPass(constant_weights, hooks)
    return torch.compile(model, options=settings, **keywords)


_HOOK = "post_grad_custom_pre_pass"
