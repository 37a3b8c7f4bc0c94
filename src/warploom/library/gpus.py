"""What the families and the cost model need to know of a card."""

from dataclasses import dataclass

from warploom.isa.targets import chip_for_card


@dataclass(frozen=True, slots=True)
class Gpu:
    """A kind of card. The rates are sustained ones, which only the cost model uses."""

    name: str
    capability: tuple[int, int]
    sms: int
    l2_bytes: int
    shared_bytes: int  # the most that one block may have
    bytes_per_us: float
    flops_per_us: float  # dense, with 16-bit operands

    @property
    def target(self) -> str:
        """The target that the library compiles for on this card."""
        return chip_for_card(self.capability)


H100 = Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 50 << 20, 232448, 3.0e6, 720e6)
H200 = Gpu("NVIDIA H200", (9, 0), 132, 60 << 20, 232448, 4.3e6, 720e6)
# The rates of the rest are four fifths of their data sheets' figures. The B200's own tensor
# instructions are not used, so it is given an H100's rate for each SM.
A100 = Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 40 << 20, 166912, 1.6e6, 250e6)
L40S = Gpu("NVIDIA L40S", (8, 9), 142, 96 << 20, 101376, 0.7e6, 290e6)
B200 = Gpu("NVIDIA B200", (10, 0), 148, 126 << 20, 232448, 6.4e6, 800e6)
RTX5090 = Gpu("NVIDIA GeForce RTX 5090", (12, 0), 170, 96 << 20, 101376, 1.4e6, 170e6)

GPUS = {"H100": H100, "H200": H200, "A100": A100, "L40S": L40S, "B200": B200, "RTX5090": RTX5090}
