import tempfile
import threading

import fake_driver
import pytest

from warploom.tuning import turns


@pytest.fixture(autouse=True)
def _two_cards(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with fake_driver.installed():
        yield


def another_run(device):
    entered = threading.Event()

    def run():
        with turns.card_turn(device):
            entered.set()

    threading.Thread(target=run, daemon=True).start()
    return entered


def test_a_run_waits_for_its_own_card_and_no_other():
    with pytest.raises(KeyError), turns.card_turn(0):
        same, other = another_run(0), another_run(1)
        assert other.wait(30)
        assert not same.wait(0.1)
        raise KeyError

    assert same.wait(30)


def test_a_run_goes_ahead_where_no_lock_can_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "file"))

    assert another_run(0).wait(30)
