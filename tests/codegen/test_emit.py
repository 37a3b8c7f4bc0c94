import re

import pytest

import warploom as wl
from warploom import isa

GOLDEN = """\
extern "C" __global__ void __launch_bounds__(64, 1)
halve_kernel(
    const bf16* __restrict__ x,
    float* y,
    int n) {
  const int thread_index = threadIdx.x;
  const int i = int(blockIdx.x) * 64 + thread_index;
  if (i < n) {
    y[i64(i)] = wl::from_bf16(x[i64(i)]) * 0.5f;
  }
}
"""


@wl.kernel
def halve(x: wl.tensor(wl.bf16, "n"), y: wl.tensor(wl.f32, "n")):
    isa.launch(wl.ceil_div(x.shape[0], 64), threads=64)
    i = wl.let(isa.block_index() * 64 + isa.thread_index())
    with wl.when(i < x.shape[0]):
        y[i] = x[i] * 0.5


def test_the_cuda_reads_as_the_program_does():
    cuda = re.sub(r"#line.*\n", "", wl.compile(halve.trace()).cuda)

    assert cuda.endswith(GOLDEN)
    assert "#include" not in cuda


def test_the_ptx_points_at_python_lines():
    ptx, first = wl.compile(halve.trace()).ptx, halve.function.__code__.co_firstlineno
    file = re.search(r'\.file\s+(\d+) ".*test_emit\.py"', ptx)[1]

    assert re.search(rf"\.loc\s+{file} {first + 5} ", ptx)


@pytest.mark.parametrize("name", ["int", "min", "threadIdx", "NULL", "größe", "_1", "u32", "linux"])
def test_any_python_name_compiles(name):
    def body(x):
        isa.launch(1, threads=32)
        value = wl.let(wl.minimum(isa.thread_index(), 3), name)
        x[value] = wl.cast(value, wl.u32)

    body.__name__ = name

    assert "st.global" in wl.compile(wl.kernel(body).trace(wl.tensor(wl.u32, 4))).ptx


def test_a_format_stays_text():
    text = '"); asm("trap;"); //\\ ??/ é\n'

    @wl.kernel
    def say():
        wl.printf(text)

    ptx = wl.compile(say.trace()).ptx

    assert "trap;" not in ptx
    assert ", ".join(map(str, text.encode())) in ptx


def test_a_dependent_kernel_never_loads_through_the_read_only_path():
    @wl.kernel
    def copy(x: wl.tensor(wl.f32, 32), y: wl.tensor(wl.f32, 32)):
        isa.launch(1, threads=32, dependent=True)
        isa.wait_for_previous_kernel()
        y[isa.thread_index()] = x[isa.thread_index()]

    assert "ld.global.nc" in wl.compile(halve.trace()).ptx
    assert "ld.global.nc" not in wl.compile(copy.trace()).ptx


def test_a_local_buffer_past_the_limit_is_refused():
    @wl.kernel
    def huge():
        wl.alloc(wl.f32, 1024, 1024)

    with pytest.raises(wl.TargetError, match="4194304 bytes in each thread"):
        wl.compile(huge.trace())
