import fake_driver
import pytest


@pytest.fixture(autouse=True)
def no_gpu(request):
    """Estimates are for an H100 wherever these tests run, but for those marked `gpu`."""
    if request.node.get_closest_marker("gpu"):
        yield
    else:
        with fake_driver.missing():
            yield
