import subprocess
import sys

import warploom as wl


def test_importing_loads_no_other_package_and_so_neither_pytorch_nor_the_driver():
    script = (
        "import sys; before = set(sys.modules); import warploom;"
        "print(*{name.partition('.')[0] for name in sys.modules.keys() - before})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(loaded) - sys.stdlib_module_names == {"warploom"}


def test_the_readers_do_not_load_the_kernel_families():
    script = "import sys, warploom.workloads; print(any('.kernels' in m for m in sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_every_public_name_loads():
    assert [name for name in wl.__all__ if not hasattr(wl, name)] == []
