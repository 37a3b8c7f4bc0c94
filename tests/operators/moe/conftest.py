import pytest

pytest.importorskip("torch")

from exact import device, seeded  # noqa: F401
