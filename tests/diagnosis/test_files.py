"""A user's own files, through `wl.explain` and the command."""

import random
from pathlib import Path

import numpy as np
import pytest

import warploom as wl
from warploom import cli
from warploom.runtime import toolchain

KERNELS = Path(__file__).with_name("kernels.cu")
PROGRAM = Path(__file__).with_name("program.cu")
DOTS = Path(__file__).parents[2] / "examples" / "fp8_dot.cu"
COPY = "__global__ void copy(const float* x, float* out) { out[threadIdx.x] = x[threadIdx.x]; }\n"
ARRAY = wl.tensor(wl.f32, 4096)


@pytest.fixture(scope="module")
def binary():
    return toolchain.compile_cuda(COPY, "sm_90a")


def run(capsys, *words):
    status = cli.main(["explain", *map(str, words)])
    return status, *capsys.readouterr()


def test_fp8_source_needs_no_toolkit(monkeypatch, tmp_path):
    for name in "CUDA_HOME", "CUDA_PATH":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert all("site-packages" in folder for folder in toolchain.include_folders())
    x, out = wl.tensor(wl.e4m3, 4096, 4096), wl.tensor(wl.f32, 4096)
    text = str(wl.explain(f"{DOTS}:dot_fp8", x, x, out, 4096, 4096, grid=512, block=256))
    for expected in "of 1 byte", "2 for each element", "33.6 MB read", "fp8_dot.cu:12", "no spills":
        assert expected in text
    assert "estimated and not measured" in text


def test_source_ptx_and_cubin_get_the_same_account(tmp_path, binary):
    files = {"cu": COPY.encode(), "ptx": binary.ptx.encode(), "cubin": binary.cubin}
    accounts = set()
    for suffix, data in files.items():
        (path := tmp_path / f"a b.{suffix}").write_bytes(data)
        found = wl.explain(path, ARRAY, np.zeros(256, np.float32), grid=1, block=256)
        accounts.add((found.causes, found.estimated_us, found._metrics.read_bytes))
    ((causes, _, read_bytes),) = accounts
    assert (causes[0], read_bytes) == ("launch cost", 1024)


def test_source_as_people_save_it(tmp_path):
    (tmp_path / "mine.cuh").write_text("#define STEP (WIDTH * sizeof(uint16_t))\n")
    text = (
        '#include <cstdint>\n#include <stdio.h>\n#include <cuda_runtime.h>\n#include "mine.cuh"\n'
        "// é\n__global__ void k(float* x) {\n  x[threadIdx.x * STEP] = 1;\n}\n"
    )
    (path := tmp_path / "k.cu").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    found = wl.explain(path, ARRAY, grid=1, block=32, options=["-DWIDTH=16"])
    assert found._metrics.lines_per_access == 32
    assert found._metrics.hot.place.startswith("k.cu:")
    assert "k.cu:7" in {step.instruction.place for step in found._model.work.steps}


def test_a_whole_program_is_explained_without_its_host_code():
    found = wl.explain(f"{PROGRAM}:scale", ARRAY, np.float32(2).tobytes(), grid=2, block=256)
    assert found._metrics.written_bytes == 2 * 256 * 4
    line = next(n for n, text in enumerate(PROGRAM.read_text().splitlines(), 1) if "*= by" in text)
    assert f"program.cu:{line}" in {step.instruction.place for step in found._model.work.steps}


@pytest.mark.parametrize("count", [1, 4])
def test_a_template_is_instantiated_by_its_name(count):
    found = wl.explain(f"{PROGRAM}:ours::fill<float, {count}>", ARRAY, grid=1, block=32)
    assert found._metrics.written_bytes == 32 * 4 * count
    assert found.name == f"program.cu:ours::fill<float, {count}>"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bad.cu", b"__global__ void k() {\n oops; }", r"does not compile:\s+bad.cu\(2\).*oops"),
        ("host.cu", b"#include <vector>\nint main() {}", "holds no kernel"),
        ("lib.cu", b"#include <a/b.h>\n__global__ void k(B b) {}", r"(?s)\(2\).*out: .*<a/b.h>"),
        ("none.cu", b"__device__ int f() { return 1; }", "holds no kernel"),
        ("empty.cu", b"", "holds no kernel"),
        ("template.cu", b"template <int N> __global__ void k() {}", "to instantiate a template"),
        ("binary.cu", b"\x7fELF\0\0\1", "not text"),
        ("other.ptx", b"hello", "is not PTX"),
        ("bad.ptx", b".version 8.0\n.target sm_80\nhello", "does not assemble"),
        ("empty.ptx", b"", "it is empty"),
        ("none.ptx", b".version 8.0\n.target sm_80\n.address_size 64\n", "holds no kernel"),
        ("bad.cubin", b"hello", "not a cubin"),
        ("notes.txt", b"", r"ends in \.cu"),
    ],
)
def test_a_bad_file_gets_a_clear_message(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(wl.Error, match=message):
        wl.explain(tmp_path / name)


def test_a_damaged_cubin_is_refused_or_read(tmp_path, binary):
    generator, refused = random.Random(0), 0
    for length in generator.sample(range(20, len(binary.cubin)), 6):
        (tmp_path / "cut.cubin").write_bytes(binary.cubin[:length])
        try:
            assert wl.explain(tmp_path / "cut.cubin").causes
        except wl.Error:
            refused += 1
    assert refused


def test_a_chip_that_is_not_known_is_refused(tmp_path):
    (tmp_path / "old.cubin").write_bytes(toolchain.compile_cuda(COPY, "sm_75").cubin)
    with pytest.raises(wl.TargetError, match="not sm_75"):
        wl.explain(tmp_path / "old.cubin")


def test_kernels_are_named_as_in_their_source():
    assert wl.explain(f"{KERNELS}:mangled").name == "kernels.cu:mangled"
    with pytest.raises(wl.Error, match=r"holds \d+ kernels. Name one"):
        wl.explain(KERNELS)
    with pytest.raises(wl.Error, match=r"2 kernels called `templated`.*_ZN5outer9templatedILi1"):
        wl.explain(f"{KERNELS}:templated")
    with pytest.raises(wl.Error, match=r"no kernel called `absent`.*banks"):
        wl.explain(f"{KERNELS}:absent")


@pytest.mark.parametrize(
    ("arguments", "launch", "message"),
    [
        ((ARRAY,), {"grid": 1, "block": 32}, "takes 4 arguments"),
        ((ARRAY, ARRAY, 1.0, 1), {"grid": 1, "block": 32}, "argument 2 takes 1 bytes"),
        ((ARRAY, 300, 1.0, 1), {"grid": 1, "block": 32}, "does not fit"),
        ((ARRAY, 0.5, 1.0, 1), {"grid": 1, "block": 32}, "NumPy scalar"),
        ((wl.tensor(wl.f32, "N"), 1, 1.0, 1), {"grid": 1, "block": 32}, "needs numbers"),
        ((ARRAY, 1, 1.0, 1), {}, "grid and block"),
        ((), {"grid": 1}, "needs its block"),
        ((), {"grid": 0, "block": 32}, "run from 1"),
        ((), {"grid": 1.5, "block": 32}, "integers"),
        ((), {"block": (64, 32)}, "at most 1024 threads"),
        ((), {"block": 32, "shared_bytes": 1 << 20}, "limit on shared memory"),
        ((), {"gpu": "V100"}, "not a known card"),
        ((), {"measure": True}, "cannot measure"),
        ((), {"blocks": 4}, "no option `blocks`"),
    ],
)
def test_a_bad_launch_is_refused(arguments, launch, message):
    with pytest.raises(wl.Error, match=message):
        wl.explain(f"{KERNELS}:scalars", *arguments, **launch)


def test_scalars_of_each_width_reach_the_kernel():
    found = wl.explain(f"{KERNELS}:scalars", ARRAY, -3, 1.0, 10, grid=1, block=32)
    (region,) = found._model.work.regions
    assert (region.start, region.end) == (-12, 28)


def test_the_command_compares_two_kernels(capsys):
    launch = "--grid", "4096", "--block", "256"
    each = [
        f"--args={t}[32768,4096] {t}[32768x4096], f32[32768] 32768 4096" for t in ("f16", "e4m3")
    ]
    status, out, _ = run(capsys, f"{DOTS}:dot_f16", f"{DOTS}:dot_fp8", *launch, *each)
    assert status == 0
    assert out.count("Verdict") == 2
    assert "times as fast as A (estimated)" in out
    assert "It moves 50% of the bytes" in out


def test_without_launches_a_comparison_says_that_it_cannot_tell():
    both = wl.explain(f"{DOTS}:dot_f16", f"{DOTS}:dot_fp8")
    assert both.ratio is None
    assert "Cannot tell which is faster" in str(both)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to explain"),
        (["absent.cu"], "no such file"),
        (["a.cu", "b.cu", "c.cu"], "one kernel or two"),
        (["a.cu", "--gird", "4"], "'--gird' is neither"),
        (["a.cu", "--grid", "1", "--grid", "2"], "once for each"),
        (["a.cu", "--grid", "many"], "whole numbers"),
        (["a.cu", "--args", "x"], "cannot read 'x'"),
        (["a.cu", "--args", "f7[3]"], "f7 is not supported"),
        (["-m", "8", "-n", "8", "-k", "8", "--grid", "1"], "belongs to a kernel's file"),
    ],
)
def test_the_command_refuses_without_a_traceback(capsys, words, message):
    status, out, err = run(capsys, *words)
    assert (status, out) == (2, "")
    assert message in err


def test_a_file_name_cannot_steer_the_terminal(tmp_path, binary):
    (path := tmp_path / "\x1b[2J.cubin").write_bytes(binary.cubin)
    assert "\x1b" not in str(wl.explain(path))
