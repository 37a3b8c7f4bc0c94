import fake_driver
import pytest

from warploom import runtime
from warploom.errors import Error


def test_a_missing_driver_gets_one_clear_message():
    with fake_driver.missing():
        assert runtime.device_count() == 0
        with pytest.raises(Error, match=r"no NVIDIA driver was found.*warploom doctor") as caught:
            runtime.card(0)

    assert caught.value.__context__ is None


def test_a_driver_without_cards_points_at_the_likely_cause():
    with fake_driver.installed(cards=()), pytest.raises(Error, match="CUDA_VISIBLE_DEVICES"):
        runtime.card(0)


def test_an_old_driver_is_refused_with_both_versions():
    with fake_driver.installed() as fake:
        fake.cuDriverGetVersion = lambda: (fake_driver.OK, 12040)

        with pytest.raises(Error, match=r"supports CUDA 12\.4, and Warploom needs 13\.0"):
            runtime.card(0)


def test_a_card_is_described_and_one_that_is_not_there_refused():
    with fake_driver.installed():
        assert str(runtime.card(1)) == "cuda:1 (NVIDIA H100 80GB HBM3, sm_90)"
        with pytest.raises(Error, match="no GPU number 2: this process sees 2"):
            runtime.card(2)


def test_the_current_context_is_put_back_after_an_exception():
    with fake_driver.installed() as fake, runtime.on_device(0):
        with pytest.raises(KeyError), runtime.on_device(1):
            assert fake.current_device == 1
            raise KeyError

        assert fake.current_device == 0
