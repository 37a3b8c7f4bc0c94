"""From a lowered program to a launch: the toolchain, the cache, the driver and users' arrays."""

from warploom.runtime import driver, toolchain
from warploom.runtime.arrays import Array, Place, describe, locate
from warploom.runtime.driver import Card, card, device_count, on_device

__all__ = [
    "Array",
    "Card",
    "Place",
    "card",
    "describe",
    "device_count",
    "driver",
    "locate",
    "on_device",
    "toolchain",
]
