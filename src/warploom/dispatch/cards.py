"""From a card in this machine to the description that the families and tables use."""

import functools

from warploom import runtime
from warploom.library import GPUS, H100, Gpu


@functools.cache
def gpu_at(device: int) -> Gpu:
    """The card's own sizes, with the rates of the most similar known card, scaled by its SMs."""
    card = runtime.card(device)
    kin = [gpu for gpu in GPUS.values() if gpu.capability == card.capability]
    named = [gpu for name, gpu in GPUS.items() if name in card.name and gpu in kin]
    generation = [gpu for gpu in GPUS.values() if gpu.capability[0] == card.capability[0]]
    like = [*named, *kin, *generation, H100][0]
    share = card.sms / like.sms
    return Gpu(
        card.name,
        card.capability,
        card.sms,
        card.l2_bytes,
        card.shared_bytes,
        like.bytes_per_us * share,
        like.flops_per_us * share,
    )
