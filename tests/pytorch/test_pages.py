"""The code in the manual's pages on the operators and on PyTorch runs as printed."""

import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["operators.md", "pytorch.md"])
def test_the_pages_code_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.M)
    assert any("assert" in block for block in blocks)
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n\n".join(blocks))
    runpy.run_path("page.py")
