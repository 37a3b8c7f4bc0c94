import pytest

pytest.importorskip("torch")

from exact import device, problems, reference_for_kernels, seeded  # noqa: F401
