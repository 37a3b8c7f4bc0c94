import gc

import fake_driver
import ml_dtypes
import numpy as np
import pytest

from warploom import runtime
from warploom.errors import Error
from warploom.ir.dtypes import bf16, e4m3, e5m2, f16, f32, i32

DTYPES = [f32, f16, bf16, e4m3, e5m2, i32]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class Foreign:
    """An array of a library that offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("wrap", [lambda x: x, Foreign], ids=["torch", "dlpack"])
def test_a_tensor_is_read_in_place_whatever_its_strides(torch, dtype, wrap):
    whole = (torch.arange(48).reshape(6, 8) % 7).to(getattr(torch, dtype.long_name))
    view = whole[1:, 2::2].T

    array = runtime.describe(wrap(view))

    assert (array.dtype, array.shape, array.strides) == (dtype, (3, 5), (2, 8))
    assert (array.address, array.device) == (view.data_ptr(), None)
    np.testing.assert_array_equal(array.numpy().astype(np.float32), view.float().numpy())
    array.numpy()[2, 4] = 8
    assert whole[5, 6].float() == 8


def test_the_span_of_a_reversed_array_covers_all_of_it():
    whole = np.zeros((4, 8), ml_dtypes.bfloat16)

    array = runtime.describe(whole[::-1, ::-1])

    assert array.strides == (-8, -1)
    assert array.span() == (whole.ctypes.data, whole.ctypes.data + 64)


def test_a_read_only_array_is_known_as_such():
    frozen = np.zeros(4, np.float32)
    frozen.flags.writeable = False

    assert not runtime.describe(frozen).writable
    assert not runtime.describe(Foreign(frozen)).writable


def test_a_view_keeps_borrowed_memory_alive():
    view = runtime.describe(Foreign(np.full(1 << 18, 7, np.float32))).numpy()
    gc.collect()
    np.zeros(1 << 18, np.float32)

    assert (view == 7).all()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1.0], "`a` is a list, not an array"),
        (np.zeros(2), "`a`: the element type float64 is not supported"),
        (np.zeros(2, ">f4"), "not supported"),
        (Foreign(np.zeros(2, np.complex64)), "element type of 64 bits"),
        (np.ma.zeros(2, np.float32), "masked"),
        (np.zeros(4, "f4,u1")["f0"], "not whole elements"),
        (np.zeros(9, np.uint8)[1:].view(np.float32), "no multiple of its 4-byte elements"),
    ],
)
def test_what_cannot_be_read_as_an_array_is_refused(value, message):
    with pytest.raises(Error, match=message):
        runtime.describe(value, "a")


def test_tensors_without_plain_memory_are_refused(torch):
    for tensor, message in [
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.empty(2, device="meta"), "on meta"),
        (torch.tensor([1j], dtype=torch.complex64).conj().imag, "negated lazily"),
    ]:
        with pytest.raises(Error, match=message):
            runtime.describe(tensor)


def test_a_result_is_of_the_first_operands_library(torch):
    tensor, ndarray = torch.zeros(2), np.zeros(2, np.float32)
    for first, second in (tensor, ndarray), (ndarray, tensor):
        place = runtime.locate([runtime.describe(first), runtime.describe(second)])

        result = place.convert(place.empty((3, 5), bf16, strides=(1, 8)))

        assert type(result) is type(first)
        array = runtime.describe(result)
        assert (array.dtype, array.shape, array.strides) == (bf16, (3, 5), (1, 8))


def test_a_result_for_an_unknown_library_is_offered_through_dlpack(torch):
    place = runtime.locate([runtime.describe(Foreign(torch.zeros(2)))])
    result = place.empty((2, 3), bf16)
    runtime.describe(result).numpy()[...] = 5

    taken = torch.from_dlpack(place.convert(result))

    assert torch.equal(taken, torch.full((2, 3), 5, dtype=torch.bfloat16))


@pytest.mark.parametrize("asked", [{"copy": True}, {"dl_device": (2, 0)}])
def test_a_result_is_not_passed_off_as_a_copy_or_as_another_devices(asked):
    result = runtime.locate([runtime.describe(Foreign(np.zeros(2, np.float32)))]).empty((2,), f32)

    assert result.__dlpack__(copy=False, dl_device=(1, 0))
    with pytest.raises(BufferError, match="shared where it is"):
        result.__dlpack__(**asked)


def test_work_for_an_unknown_library_is_finished_before_the_call_returns():
    with fake_driver.installed() as fake:
        place = runtime.locate([runtime.describe(fake_driver.array(f32, (4,), device=1))])

        place.finish()

        assert fake.events == [("synchronize stream", 1)]


def test_mixed_devices_are_refused_naming_both():
    with fake_driver.installed():
        a = runtime.describe(fake_driver.array(f32, (4,), device=0), "a")
        b = runtime.describe(fake_driver.array(f32, (4,), device=1), "b")
        c = runtime.describe(np.zeros(4, np.float32), "c")

        with pytest.raises(Error, match="`a` is on cuda:0 and `b` is on cuda:1"):
            runtime.locate([a, b])
        with pytest.raises(Error, match="`c` is on the host and `b` is on cuda:1"):
            runtime.locate([c, b])
