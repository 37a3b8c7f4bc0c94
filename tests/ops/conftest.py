import pytest

from warploom import ops

torch = pytest.importorskip("torch")

from exact import DEVICES  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    """On "cpu", the operators run in the simulator."""
    return request.param


@pytest.fixture
def problems():
    """The problem of each call that the test makes, once for each time that it is solved."""
    seen = []

    def watch(problem, times):
        seen.extend([problem] * times)

    ops.watchers.append(watch)
    yield seen
    ops.watchers.remove(watch)
