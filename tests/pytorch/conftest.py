import pytest

torch = pytest.importorskip("torch")

from exact import device, problems, reference_for_kernels, seeded  # noqa: E402, F401


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()
