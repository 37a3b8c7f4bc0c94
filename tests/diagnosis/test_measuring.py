"""Timing, against a fake card whose launches take a set time, and on a real one."""

import ctypes
import struct
from pathlib import Path

import fake_driver
import numpy as np
import pytest
from cuda.bindings import driver as cu
from fake_driver import OK

import warploom as wl
from warploom.diagnosis import measuring, programs
from warploom.library import H100
from warploom.operators.moe.problem import GroupedMatmul, Moe

KERNELS = Path(__file__).with_name("kernels.cu")
COUNT = 1 << 22
ARRAY = wl.tensor(wl.f32, COUNT)
LAUNCH = {"grid": 1024, "block": 256}


class Clockwork:
    """Gives the fake driver streams, events and graphs. It moves 2 TB/s."""

    def __init__(self, fake):
        self.fake, self.now_us, self.kernel_us = fake, 0.0, 20.0
        self.live, self.copies, self.pointers, self.seen = 0, [], [], 0
        self.allocate, self.attribute = fake.cuMemAlloc, fake.cuDeviceGetAttribute
        for name in dir(self):
            if name.startswith("cu"):
                setattr(fake, name, getattr(self, name))

    def _made(self, thing):
        self.live += 1
        return OK, thing

    def _freed(self, thing):
        self.live -= 1
        return (OK,)

    cuMemFree = cuStreamDestroy = cuEventDestroy = cuGraphDestroy = cuGraphExecDestroy = _freed

    def _clock(self):
        self.now_us += 1.5 * (len(self.fake.launches) - self.seen)
        self.seen = len(self.fake.launches)
        return self.now_us

    def cuDeviceGetAttribute(self, which, device):
        return (OK, 1980000) if "CLOCK" in which.name else self.attribute(which, device)

    def cuMemAlloc(self, size_bytes):
        return self._made(self.allocate(size_bytes)[1])

    def cuStreamCreate(self, flags):
        return self._made(7)

    def cuEventCreate(self, flags):
        return self._made([None])

    def cuEventRecord(self, event, stream):
        event[0] = self._clock()
        return (OK,)

    def cuEventQuery(self, event):
        return (cu.CUresult.CUDA_SUCCESS,)

    cuEventSynchronize = cuEventQuery

    def cuEventElapsedTime(self, start, end):
        return OK, (end[0] - start[0]) / 1000

    def cuMemcpyDtoDAsync(self, target, source, size_bytes, stream):
        self.copies.append((target, source, size_bytes))
        self.now_us += 2 * size_bytes / 2e6
        return (OK,)

    cuMemcpyHtoDAsync = cuMemcpyDtoDAsync

    def cuLaunchKernel(self, function, *rest):
        *_, table, _ = rest
        cells = struct.unpack("2P", ctypes.string_at(table, 16))
        self.pointers.append([ctypes.c_uint64.from_address(cell).value for cell in cells])
        self.now_us += self.kernel_us
        return (OK,)

    def cuStreamBeginCapture(self, stream, mode):
        self.began_us = self._clock()
        return (OK,)

    def cuStreamEndCapture(self, stream):
        return self._made(self._clock() - self.began_us)

    def cuGraphInstantiate(self, graph, flags):
        return self._made(graph)

    def cuGraphLaunch(self, graph, stream):
        self.now_us += graph
        return (OK,)


@pytest.fixture
def card():
    measuring.card_limits.cache_clear()
    with fake_driver.installed() as fake:
        yield Clockwork(fake)
    measuring.card_limits.cache_clear()


def test_the_time_stands_beside_the_measured_limits(card):
    found = wl.explain(f"{KERNELS}:grid_stride", ARRAY, ARRAY, COUNT, **LAUNCH)
    assert found.measured_us == pytest.approx(20)
    text = " ".join(str(found).split())
    assert "2 TB/s and 1.5 us a launch, measured" in text
    assert "1.68 TB/s (84% of the card's)" in text
    assert card.live == 0


def test_the_kernel_runs_on_rotating_copies_and_never_on_the_originals(card):
    x = fake_driver.array(wl.f32, (COUNT,), offset_bytes=4)
    wl.explain(f"{KERNELS}:grid_stride", x, np.zeros(COUNT, np.float32), COUNT, **LAUNCH)
    inputs = {pointers[0] for pointers in card.pointers}
    assert x.address not in inputs
    assert {address % 256 for address in inputs} == {4}
    assert len(inputs) * 8 * COUNT > 100 << 20
    assert (min(inputs), x.address, 4 * COUNT) in card.copies


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ARRAY, wl.tensor(wl.f32, COUNT // 2), COUNT), "of argument 2, which has"),
        ((ARRAY, 0, COUNT), "none of its arrays"),
    ],
)
def test_a_launch_that_would_leave_its_arrays_is_not_run(card, arguments, message):
    found = wl.explain(f"{KERNELS}:grid_stride", *arguments, **LAUNCH)
    assert found.measured_us is None
    assert message in " ".join(str(found).split())
    with pytest.raises(wl.Error, match=message):
        wl.explain(f"{KERNELS}:grid_stride", *arguments, **LAUNCH, measure=True)
    assert not card.pointers


@pytest.mark.parametrize("options", [{"measure": False}, {"gpu": "H200"}])
def test_the_card_can_be_left_alone(card, options):
    found = wl.explain(f"{KERNELS}:grid_stride", ARRAY, ARRAY, COUNT, **LAUNCH, **options)
    assert (found.measured_us, card.now_us, card.fake.modules) == (None, 0, [])


def test_an_operator_is_timed_through_its_own_launch(card):
    x = wl.tensor(wl.e4m3, 4096, 4096)
    assert wl.explain(wl.dot, x, x).measured_us == pytest.approx(1.5)


def test_a_grouped_product_is_timed_with_rows_in_its_groups():
    problem = GroupedMatmul(4, 64, 128, 128)
    blocks, _ = measuring._lay_out(programs.problem_subjects(problem, H100))

    offsets = blocks["offsets"]
    stored = ctypes.string_at(offsets.contents.address, offsets.span_bytes)
    assert np.frombuffer(stored, offsets.dtype.numpy)[-1] == problem.m


def test_an_expert_layer_is_explained_by_a_product_and_not_by_its_sort():
    assert "grouped" in wl.explain(Moe(8, 16, 2, 1024, 512), gpu="H100").name.split()[-1]


def test_the_launches_of_one_call_are_timed_together_and_share_their_scratch(card):
    x = wl.tensor(wl.bf16, 1, 1 << 24)
    found = wl.explain(wl.dot, x, x)
    assert "also launched" in str(found)
    partials, sums = (set(launch.params) for launch in card.fake.launches[-2:])
    assert max(partials & sums) > 1 << 40


@pytest.mark.gpu
def test_timing_leaves_the_callers_tensors_as_they_were():
    import torch

    x, out = torch.ones(COUNT, device="cuda"), torch.zeros(COUNT, device="cuda")
    found = wl.explain(f"{KERNELS}:grid_stride", x, out, COUNT, **LAUNCH, measure=True)
    assert found.measured_us > 0
    assert not out.any()


@pytest.mark.gpu
def test_a_product_is_timed():
    a = wl.tensor(wl.bf16, 1024, 1024)
    assert wl.explain(wl.linear, a, a, measure=True).measured_us > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("threads", "shared_bytes"), [(32, 0), (96, 9000), (1024, 0), (256, 50000)]
)
def test_occupancy_is_the_drivers(threads, shared_bytes):
    from warploom.diagnosis import files
    from warploom.runtime.functions import load_function

    found = wl.explain(f"{KERNELS}:banks", block=threads, shared_bytes=shared_bytes)
    cubin = files.read_module(KERNELS, "sm_90a").cubin
    resident = load_function(0, cubin, "banks", threads, 1, shared_bytes).resident_clusters
    assert found._model.work.occupancy.blocks * found._model.limits.gpu.sms == resident
