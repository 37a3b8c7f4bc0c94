"""The kernel families of matmul. Convolution uses some of them too."""

from warploom.errors import Error
from warploom.library import Config, Gpu, Problem, families
from warploom.operators.matmul.kernels import mma, simt, skinny, wgmma
from warploom.operators.matmul.kernels.joining import Joining

_LARGE_FLOPS = 1 << 30  # from here on, the plain kernel costs the caller tens of microseconds

FAMILIES = {
    "wgmma": Joining(wgmma),
    "thin": Joining(skinny),
    "fma": Joining(simt.FMA),
    "mma": Joining(mma),
    "plain": Joining(simt.PLAIN),
}


def warning(problem: Problem, config: Config, gpu: Gpu) -> str | None:
    """Why a large problem has fallen to the plain family, if it has."""
    if config.family != "plain" or problem.flops < _LARGE_FLOPS:
        return None
    reason = "the plain kernel was judged faster than the tensor-core ones."
    try:
        families.estimate(problem, Config("wgmma" if gpu.capability == (9, 0) else "mma"), gpu)
    except Error as error:
        reason = str(error)
    return f"runs on the plain kernel, without tensor cores: {reason}"
