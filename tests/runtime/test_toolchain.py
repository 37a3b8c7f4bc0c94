import re
import shutil
import subprocess
import sys

import pytest

from warploom.errors import Error, TargetError
from warploom.runtime import toolchain

SCALE = """
extern "C" __global__ void scale(float* x) {
  __shared__ float tile[64];
  tile[threadIdx.x] = x[0];
  __syncthreads();
  x[threadIdx.x] = tile[3] * 2;
}
"""
BULK_WAIT = 'extern "C" __global__ void wait() { asm volatile("cp.async.bulk.wait_group 0;"); }'
SPILLS = """
extern "C" __global__ void __maxnreg__(24) spills(volatile float* x) {
  float held[64];
  #pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = x[i];
  #pragma unroll
  for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
}
"""
# Without a register count at entry, the assembler cannot honour setmaxnreg.
IGNORED = """
extern "C" __global__ void ignored(float* x) {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  x[0] = 1;
}
"""
both_routes = pytest.mark.parametrize("route", [{}, {"opt_level": 3}], ids=["nvrtc", "nvjitlink"])


@both_routes
def test_a_kernel_compiles_to_ptx_and_sass_with_its_resources(route):
    binary = toolchain.compile_cuda(SCALE, "sm_90a", **route)

    assert ".target sm_90a" in binary.ptx
    assert "BAR.SYNC" in toolchain.disassemble(binary.cubin)
    resources = binary.resources["scale"]
    assert resources.registers > 0
    assert resources.spill_bytes == 0
    assert resources.warnings == ()


def test_the_named_ptx_version_is_the_one_assembled():
    assert ".version 8.0" in toolchain.compile_cuda(BULK_WAIT, "sm_90", ptx_version=(8, 0)).ptx

    with pytest.raises(TargetError, match=r"requires PTX ISA \.version 8\.0"):
        toolchain.compile_cuda(BULK_WAIT, "sm_90", ptx_version=(7, 8))


def test_the_optimisation_level_reaches_the_assembler():
    plain, optimised = (toolchain.compile_cuda(SCALE, "sm_90", opt_level=n) for n in (0, 3))

    assert plain.ptx == optimised.ptx
    instructions = [toolchain.disassemble(each.cubin).count(";") for each in (plain, optimised)]
    assert instructions[0] > instructions[1]


@both_routes
def test_sass_points_at_the_lines_that_the_source_names(route):
    source = SCALE.replace("  x[threadIdx", '#line 41 "model.py"\n  x[threadIdx')

    sass = toolchain.disassemble(toolchain.compile_cuda(source, "sm_90", **route).cubin, lines=True)

    assert re.search(r'model\.py", line 41', sass)


@both_routes
def test_spills_and_lost_speed_are_read_for_each_kernel(route):
    resources = toolchain.compile_cuda(SCALE + SPILLS + IGNORED, "sm_90a", **route).resources

    assert resources["spills"].spill_bytes > 0
    assert resources["scale"].spill_bytes == 0
    (warning,) = resources["ignored"].warnings
    assert "C75" in warning
    assert "setmaxnreg" in warning


def test_cuda_headers_come_from_the_wheels():
    source = (
        "#include <cuda_fp8.h>\n__global__ void f(__nv_fp8_e4m3* x, float* y) {*y = float(*x);}"
    )

    assert "e4m3" in toolchain.compile_cuda(source, "sm_90a", headers=True).ptx
    assert all("-packages" in folder for folder in toolchain.include_folders())


def test_source_that_does_not_compile_is_refused_with_the_compilers_words():
    with pytest.raises(Error, match=r"(?s)mine\.cu does not compile.*mine\.cu\(1\).*nothing"):
        toolchain.compile_cuda("__global__ void f() { nothing(); }", "sm_90", name="mine.cu")


def test_a_damaged_cubin_is_refused():
    with pytest.raises(Error, match="cannot read this cubin"):
        toolchain.disassemble(b"not a cubin")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("loaded", ["libnvrtc.so.12", "libnvrtc.so.13"])
def test_an_nvrtc_that_another_library_loaded_is_not_used(tmp_path, loaded):
    source = "int nvrtcVersion(int* major, int* minor) { *major = 12; *minor = 1; return 0; }"
    build = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{loaded}", "-o", tmp_path / loaded, "-xc", "-"]
    subprocess.run(build, input=source, text=True, check=True)
    script = (
        "import ctypes, sys; ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL);"
        "from warploom.runtime import toolchain;"
        "ptx = toolchain.compile_cuda(sys.argv[2], 'sm_90a').ptx;"
        "assert f'V{toolchain.versions()[0]}' in ptx, ptx"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / loaded, SCALE], check=True)


def test_nvrtcs_builtins_are_loaded_before_it_looks_for_them():
    script = (
        "from warploom.runtime import toolchain; toolchain._library('nvrtc');"
        "assert 'libnvrtc-builtins' in open('/proc/self/maps').read()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
