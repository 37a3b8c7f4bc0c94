"""Attention by cuDNN and by PyTorch's FlashAttention, both through SDPA."""

from functools import partial

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from warploom.errors import Error
from warploom.library.baseline import Baseline
from warploom.library.reference import Array, Operands
from warploom.operators.attention.problem import Attention


def baselines(problem: Attention, on_gpu: bool) -> dict[str, Baseline]:
    """SDPA under each of its kernels that may serve the problem."""
    require_sdpa(problem)
    backends = {"torch": SDPBackend.MATH}
    if on_gpu:
        backends = {"cudnn": SDPBackend.CUDNN_ATTENTION}
        backends |= {} if problem.mask else {"flash": SDPBackend.FLASH_ATTENTION}

    def under(backend: SDPBackend, operands: Operands) -> object:
        with sdpa_kernel(backend):
            return _sdpa(problem, operands)

    arrange = partial(_unpaged, problem)
    return {name: Baseline(partial(under, b), arrange=arrange) for name, b in backends.items()}


def require_sdpa(problem: Attention) -> None:
    lacking = {
        "a window": problem.window not in ((None, None), (None, 0)),
        "a softcap": problem.softcap,
        "sinks": problem.sinks,
        "packed sequences": problem.packed_queries,
        "a causal mask that is not square": is_causal(problem) and problem.queries != problem.keys,
        "a causal mask beside another": is_causal(problem) and problem.mask is not None,
    }
    for what, is_wanted in lacking.items():
        if is_wanted:
            raise Error(f"SDPA does not take {what}")


def _sdpa(problem: Attention, operands: Operands) -> Array:
    q, k, v = (operands[name] for name in "qkv")
    return scaled_dot_product_attention(
        q, k, v, operands.get("mask"), is_causal=is_causal(problem), enable_gqa=problem.group > 1
    )


def is_causal(problem: Attention) -> bool:
    """One query is the last, and sees every key."""
    return problem.window[1] == 0 and problem.queries > 1


def _unpaged(problem: Attention, operands: Operands) -> Operands:
    """SDPA takes no pages, so it gets the same keys in one piece. The caches are full."""
    if not problem.page_size:
        return operands
    pages = {name: operands[name].transpose(1, 2)[operands["page_table"].long()] for name in "kv"}
    return operands | {name: x.flatten(1, 2).transpose(1, 2) for name, x in pages.items()}
