"""The backward pass of an attention call, as a value."""

import math
from dataclasses import dataclass, replace

import numpy as np

from warploom.errors import Error
from warploom.library import Distribution, Normal, Strided
from warploom.operators.attention.problem import MAX_TOKENS, Attention

# From here on, float32 has no room in a log-sum-exp for the logarithm of a row's total. Only an
# additive mask that hides a whole row with a finite number gets there.
SATURATED_LSE = 2.0**29


@dataclass(frozen=True)
class AttentionGradient(Attention):
    """From the forward pass's operands and `do`, to `dq`, `dk`, `dv` and `dsinks`.

    The log-sum-exp is always an input. With `lse` it has a gradient too, `dlse`.
    """

    op = "attention_gradient"
    outputs = ("dq", "dk", "dv", "dsinks")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lengths or self.page_size or self.packed_queries != self.packed_keys:
            raise Error(
                "attention has no gradient for a cache. Leave out `cache_seqlens` and "
                "`page_table`, and pack both the queries and the keys, or neither."
            )
        if self.batch * self.heads * math.ceil(self.keys / 64) > MAX_TOKENS:
            raise Error(f"attention's gradient takes at most {MAX_TOKENS} tiles of 64 keys.")

    @property
    def forward(self) -> Attention:
        """The call that this follows."""
        return replace(Attention(**vars(self)), lse=True)

    @property
    def flops(self) -> int:
        """Five products, as the scores are found again."""
        pairs = self.batch * self.heads * self.visible_pairs
        return 2 * pairs * (3 * self.width + 2 * self.v_width)

    def operands(self) -> dict[str, Strided]:
        operands = self.forward.operands()
        names = ["o", *["lse"] * self.lse, "q", "k", "v", *["sinks"] * self.sinks]
        return operands | {f"d{name}": replace(operands[name], base=f"d{name}") for name in names}

    def draw(self, random: np.random.Generator) -> dict[str, Distribution | np.ndarray]:
        """`o` and `lse` are of the sizes that a forward pass gives, and are taken as they are."""
        keys = max(self.mean_lengths[1], 1)
        results = {"o": Normal(keys**-0.5), "lse": Normal(0.1, math.log(keys) + 0.5)}
        return super().draw(random) | results
