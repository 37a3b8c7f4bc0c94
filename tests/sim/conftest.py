import inspect
import re
from pathlib import Path

import pytest

import warploom as wl


@pytest.fixture
def reports():
    """`reports(kernel, *arrays, says=[...])` checks a kernel that takes the keyword `slip`.

    Without the slip it must run. With it, the report must hold each text of `says`, and name each
    line of the kernel that ends in `# !pattern`, where the pattern matches the start of `slip`.
    `given` holds the kernel's other keywords.
    """

    def check(kernel, *arrays, says, slip=True, given=None, **options):
        mended, broken = (kernel.trace(*arrays, slip=s, **given or {}) for s in (False, slip))
        wl.simulate(mended, *(array.copy() for array in arrays), **options)
        with pytest.raises(wl.SimulationError) as caught:
            wl.simulate(broken, *arrays, **options)
        report = str(caught.value)
        lines, first = inspect.getsourcelines(kernel.function)
        file = Path(inspect.getfile(kernel.function)).name
        patterns = {n: line.split("# !")[1] for n, line in enumerate(lines, first) if "# !" in line}
        marks = [n for n, pattern in patterns.items() if re.match(pattern.strip(), str(slip))]
        assert marks, "no line is marked"
        missing = [text for text in (*says, *(f"{file}:{n} " for n in marks)) if text not in report]
        assert not missing, f"the report lacks {missing}:\n\n{report}"
        return report

    return check
