"""From a lowered program to a launch: the toolchain, the cache, the driver and users' arrays."""

from warploom.runtime import driver, toolchain
from warploom.runtime.arrays import Array, Place, describe, locate, to_host
from warploom.runtime.compiling import compile, compile_count, load
from warploom.runtime.driver import Card, card, device_count, on_device
from warploom.runtime.kernel import PER_CALL, BoundKernel, Kernel

__all__ = [
    "PER_CALL", "Array", "BoundKernel", "Card", "Kernel", "Place", "card", "compile",
    "compile_count", "describe", "device_count", "driver", "load", "locate", "on_device", "to_host",
    "toolchain",
]  # fmt: skip
