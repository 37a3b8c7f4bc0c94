"""The time of a launch from its limits: what the cost models that are set by hand share."""

from warploom.library import Gpu

LAUNCH_US = 2.0  # of an empty kernel in a stream
ROUND_TRIP_US = 0.6  # of a load that misses L2
CYCLES_PER_US = 1700


def memory_us(size_bytes: float, gpu: Gpu, efficiency: float = 0.9) -> float:
    return size_bytes / (efficiency * gpu.bytes_per_us)


def slowest(*times: float, sharpness: float = 3) -> float:
    """A little more than the largest, since parts that are nearly full delay each other.

    The times may be arrays, as they are when rates are fitted.
    """
    total = sum(times) + 1e-12  # dividing by it keeps the powers from overflowing
    return total * sum((time / total) ** sharpness for time in times) ** (1 / sharpness)


def launch_us(*limits_us: float, sharpness: float = 3) -> float:
    """A launch whose arithmetic, memory traffic and waits would each take so long alone."""
    return LAUNCH_US + slowest(*limits_us, sharpness=sharpness)
