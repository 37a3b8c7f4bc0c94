import tempfile
import threading
import time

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


def test_runs_get_the_card_in_the_order_in_which_they_asked(tmp_path):
    order, runs = [], []

    def run(number):
        with turns.card_turn(0):
            order.append(number)

    with turns.card_turn(0):
        for number in range(4):
            runs.append(threading.Thread(target=run, args=(number,), daemon=True))
            runs[-1].start()
            while runs[-1].is_alive() and len(list(tmp_path.glob("*/*"))) < number + 2:
                time.sleep(0.01)
        time.sleep(0.1)
    run(4)  # the run that has just let go asks again

    assert order == [0, 1, 2, 3, 4]
    assert not list(tmp_path.glob("*/*"))


def test_the_ticket_of_a_killed_run_holds_nobody_up(tmp_path):
    with turns.card_turn(0):
        (ticket,) = tmp_path.glob("*/*")
    ticket.touch()

    assert another_run(0).wait(30)
    assert not ticket.exists()
