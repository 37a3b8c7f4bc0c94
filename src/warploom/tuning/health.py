"""A card's state and measured limits. Timings from a throttled card are worthless."""

import statistics
from dataclasses import dataclass
from functools import partial
from typing import Any

from warploom.ir.dtypes import f32
from warploom.library import Problem
from warploom.tuning.probes import probe
from warploom.tuning.timing import prepare

# NVML's clock event reasons.
_REASONS = {
    0x1: "idle",
    0x2: "application clocks",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x10: "sync boost",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
    0x100: "display clocks",
}
_HARMLESS = ("idle", "power cap")  # a sound card sits at its power cap in a large product
# A healthy H100 SXM sustains about 5.3 TFLOP/s an SM, and the PCIe card about 3.5.
_LEAST_HOPPER_TFLOPS_PER_SM = 3.0
_FLOAT32_PRODUCTS = 6  # bf16 products in one of float32 accuracy
_PROBE_SIZE = 8192


@dataclass(frozen=True, slots=True)
class Health:
    """What the card did just now. NVML's readings are taken under load; None if it gave none."""

    name: str
    capability: tuple[int, int]
    sms: int
    tflops: float  # of a large bf16 product through PyTorch
    terabytes_per_s: float  # read plus written, by a large copy
    launch_us: float  # between one empty kernel of a graph and the next
    sm_mhz: int | None = None
    temperature_c: int | None = None
    throttle_reasons: tuple[str, ...] | None = None

    @property
    def faults(self) -> list[str]:
        """Reasons to distrust timings from this card."""
        faults = [reason for reason in self.throttle_reasons or () if reason not in _HARMLESS]
        least = _LEAST_HOPPER_TFLOPS_PER_SM * self.sms
        # The H20 is a Hopper whose tensor cores are slow by design.
        if self.capability == (9, 0) and "H20" not in self.name.split() and self.tflops < least:
            faults.append(f"under {least:.0f} TFLOP/s")
        return faults

    def floor_us(self, problem: Problem) -> float:
        """The least time that the measured limits allow: arithmetic, memory, or one launch."""
        dtype = problem.dtypes[0]
        products = _FLOAT32_PRODUCTS if dtype == f32 else 0.5 if dtype.is_fp8 else 1
        arithmetic_us = products * problem.flops / self.tflops / 1e6
        return max(arithmetic_us, problem.bytes_moved / self.terabytes_per_s / 1e6, self.launch_us)

    def __str__(self) -> str:
        clock = f" at {self.sm_mhz} MHz and {self.temperature_c} C" if self.sm_mhz else ""
        reasons = self.throttle_reasons
        throttle = "unknown" if reasons is None else ", ".join(reasons) or "none"
        verdict = f"UNHEALTHY ({', '.join(self.faults)})" if self.faults else "healthy"
        return (
            f"{self.name}, {verdict}: {self.tflops:.0f} TFLOP/s{clock}, "
            f"{self.terabytes_per_s:.2f} TB/s, {self.launch_us:.2f} us a launch, "
            f"throttling: {throttle}"
        )


def measure_health(seconds: float = 0.6) -> Health:
    """Loads the current device for about `seconds`, and reads its state. Changes no setting."""
    import torch

    card = torch.cuda.get_device_properties()
    bytes_per_us, launch_us = probe(torch.cuda.current_device())
    matrices = torch.empty(3, _PROBE_SIZE, _PROBE_SIZE, dtype=torch.bfloat16, device="cuda")
    a, b, d = matrices.normal_(std=_PROBE_SIZE**-0.25, generator=torch.Generator("cuda"))
    product = partial(torch.mm, a, b.T, out=d)
    lap, samples = prepare([product], iterations=10), list[float]()
    while 10 * sum(samples) < 1e6 * seconds or len(samples) < 2:
        samples.append(lap())
    for _ in range(30):
        product()
    state = _nvml_state(f"GPU-{card.uuid}")
    torch.cuda.synchronize()
    # The first half runs at boost clocks, before the power cap takes hold.
    sustained_us = statistics.median(samples[len(samples) // 2 :])
    return Health(
        card.name,
        (card.major, card.minor),
        card.multi_processor_count,
        tflops=2 * _PROBE_SIZE**3 / sustained_us / 1e6,
        terabytes_per_s=bytes_per_us / 1e6,
        launch_us=launch_us,
        **state,
    )


def _nvml_state(uuid: str) -> dict[str, Any]:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            bits = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(card)
            return {
                "sm_mhz": pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM),
                "temperature_c": pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU),
                "throttle_reasons": tuple(name for bit, name in _REASONS.items() if bits & bit),
            }
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return {}  # some containers and MIG slices have no NVML
