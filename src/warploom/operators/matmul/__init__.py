"""Products of matrices: `wl.matmul` and `wl.linear`."""

from warploom.library import Operator, register
from warploom.operators.matmul.problem import Matmul

register(
    Operator(
        Matmul,
        examples=(Matmul(40, 72, 96, bias=True, activation="gelu"),),
        warning=".kernels:warning",
        aliases=("gemm", "linear"),
        probe=Matmul(4096, 4096, 4096),
    )
)
