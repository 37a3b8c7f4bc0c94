"""Following warps through SASS gives the counts that the source code implies."""

import random
from pathlib import Path

import pytest

import warploom as wl
from warploom.diagnosis import accesses, chips

KERNELS = Path(__file__).with_name("kernels.cu")


def floats(*shape):
    return wl.tensor(wl.f32, *shape)


def explain(name, *arguments, grid=1, block=32):
    return wl.explain(f"{KERNELS}:{name}", *arguments, grid=grid, block=block)


def fmas(explanation):
    return explanation._metrics.flops / 2


@pytest.mark.parametrize(("outer", "inner"), [(0, 5), (1, 0), (3, 7), (50, 1003), (20011, 100003)])
def test_nested_loops_are_counted_exactly_at_any_length(outer, inner):
    found = explain("nest", floats(1), 0.5, outer, inner)
    assert fmas(found) == pytest.approx(32 * outer * (inner + 1), rel=1e-12)
    assert not found.doubts


def test_what_warps_share_comes_from_l2_once_a_block():
    n = 1024
    found = explain("naive_product", *[floats(n, n)] * 3, n, grid=(32, 128), block=(32, 8))
    panels_bytes = 32 * 128 * (32 + 8) * n * 4
    assert found._metrics.read_bytes == 2 * n * n * 4
    assert found._model.reread_bytes + 2 * n * n * 4 == pytest.approx(panels_bytes, rel=0.1)


def test_a_stencil_rereads_only_its_edges():
    found = explain("neighbours", floats(2**20 + 2), floats(2**20), grid=4096, block=256)
    assert found._model.reread_bytes == pytest.approx(4096 * 32, rel=0.01)


@pytest.mark.parametrize(("sums", "contended"), [(1, True), (32, True), (1 << 22, False)])
def test_atomics_are_blamed_only_where_they_meet(sums, contended):
    found = explain("tally", floats(1 << 22), floats(sums), sums - 1, grid=4096, block=1024)
    assert (found.causes[0] == "contended atomics") == contended
    assert ("Try: sum within each warp" in str(found)) == contended
    assert not found.doubts


def test_a_loop_that_doubles_is_not_taken_for_one_that_counts():
    assert fmas(explain("doubling", floats(1), 0.5, 1 << 20)) == 32 * 20


def test_lanes_that_leave_a_loop_at_different_times_are_each_counted():
    assert fmas(explain("by_lane", floats(32), 0.5)) == 10 * sum(range(32))


def test_blocks_and_warps_that_differ_are_found():
    triangle = explain("triangle", floats(1000), 0.5, grid=1000)
    assert fmas(triangle) == pytest.approx(32 * sum(range(1000)), rel=0.01)
    assert triangle._model.work.skew == pytest.approx(2, rel=0.05)
    assert fmas(explain("one_warp_works", floats(512), 0.5, 900, block=512)) == 96 * 900


@pytest.mark.parametrize("count", [1 << 20, 3 << 30])
def test_bytes_are_right_past_four_gigabytes(count):
    array = floats(count >> 10, 1024)
    found = explain("grid_stride", array, array, count, grid=1024, block=256)
    assert (found._metrics.read_bytes, found._metrics.written_bytes) == (4 * count, 4 * count)


def test_two_dimensional_launches_and_device_variables():
    image = floats(512, 256)
    found = explain("tile_2d", image, image, 256, grid=(16, 32), block=(16, 16))._metrics
    assert (found.read_bytes, found.written_bytes) == (4 * (512 * 256 + 16), 4 * 512 * 256)


@pytest.mark.parametrize(("stride", "lines"), [(1, 1), (2, 2), (32, 32)])
def test_a_strided_load_touches_more_lines(stride, lines):
    found = explain("strided", floats(stride << 22), floats(1 << 22), stride, grid=8192, block=512)
    assert found._metrics.lines_per_access == (lines + 1) / 2
    assert (found.causes[0] == "uncoalesced access") == (stride > 1)


@pytest.mark.parametrize(("stride", "ways"), [(0, 1), (1, 1), (2, 2), (24, 8), (32, 32), (33, 1)])
def test_bank_conflicts_follow_the_stride(stride, ways):
    assert explain("banks", floats(32), stride)._metrics.worst_bank_ways == ways


@pytest.mark.parametrize(
    ("address", "width", "expected"),
    [
        (lambda lane: 16 * lane, 16, (4, 4)),
        (lambda lane: 0, 16, (2, 2)),
        (lambda lane: 128 * lane, 16, (32, 4)),
        (lambda lane: 128 * lane + 16 * (lane % 8), 16, (4, 4)),
        (lambda lane: 8 * lane, 8, (2, 2)),
        (lambda lane: lane, 1, (1, 1)),
        (lambda lane: None if lane else 0, 16, (1, 1)),
    ],
)
def test_wide_shared_accesses_conflict_only_within_a_group(address, width, expected):
    assert accesses.shared_access([address(lane) for lane in range(32)], width)[:2] == expected


def test_what_depends_on_data_is_a_doubt():
    assert "loop's length is unknown" in explain("until_small", floats(32), floats(32)).doubts[0]
    arguments = floats(4096), wl.tensor(wl.i32, 1024), floats(4096)
    found = explain("gather", *arguments, grid=32)
    assert "addresses are unknown" in found.doubts[0]
    assert "Cannot tell" in str(found)


def test_with_no_launch_a_size_is_not_taken_for_a_pointer():
    found = wl.explain(f"{KERNELS}:grid_stride")
    assert found.estimated_us is None
    assert any("loop's length is unknown" in doubt for doubt in found.doubts)
    assert found._metrics.hot.load_widths.keys() == {4}


def test_an_array_that_is_indexed_at_run_time_counts_as_a_spill():
    arguments = wl.tensor(wl.i32, 1), floats(1 << 20), 256
    assert explain("indexed_array", *arguments, grid=4096, block=256).causes[0] == "spills"


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "expected"),
    [
        (256, 32, 0, (8, "threads")),
        (256, 33, 0, (6, "registers")),
        (32, 16, 0, (32, "the number of blocks")),
        (128, 32, 113 << 10, (2, "shared memory")),
        (128, 32, (113 << 10) + 1, (1, "shared memory")),
        (384, 168, 0, (1, "registers")),
        (384, 169, 0, (0, "registers")),
    ],
)
def test_occupancy(threads, registers, shared_bytes, expected):
    found = chips.occupancy(chips.chip_for((9, 0)), threads, registers, shared_bytes)
    assert (found.blocks, found.limit) == expected


def _quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _s32(value):
    return (value + 2**31) % 2**32 - 2**31


# C++ on the ints a and b and the 64-bit u and v, and the same in Python.
EXPRESSIONS = {
    "a / b": lambda a, b, u, v: _quotient(a, b),
    "a % b": lambda a, b, u, v: a - b * _quotient(a, b),
    "(unsigned)a / (unsigned)b": lambda a, b, u, v: a % 2**32 // (b % 2**32),
    "a / 7 + b % 48": lambda a, b, u, v: _quotient(a, 7) + b - 48 * _quotient(b, 48),
    "u / v": lambda a, b, u, v: u // v,
    "u % v": lambda a, b, u, v: u % v,
    "u * v >> 37": lambda a, b, u, v: u * v % 2**64 >> 37,
    "u - v >> 29": lambda a, b, u, v: (u - v) % 2**64 >> 29,
    "(long long)a * b >> 20": lambda a, b, u, v: a * b >> 20,
    "(long long)u >> (b & 63)": lambda a, b, u, v: ((u + 2**63) % 2**64 - 2**63) >> (b & 63),
    "u << (a & 63) >> 40": lambda a, b, u, v: (u << (a & 63)) % 2**64 >> 40,
    "u < v ? a : b": lambda a, b, u, v: a if u < v else b,
    "min(a, b) + 3 * max(a, 5)": lambda a, b, u, v: min(a, b) + 3 * max(a, 5),
    "min(a / 4 + b / 4, 77)": lambda a, b, u, v: min(_quotient(a, 4) + _quotient(b, 4), 77),
    "abs(a) ^ ~b & 0xff0": lambda a, b, u, v: abs(a) ^ ~b & 0xFF0,
    "(short)a + (unsigned char)b": lambda a, b, u, v: (_s32(a << 16) >> 16) + b % 256,
    "__popc(a) + 64 * __clz(b)": lambda a, b, u, v: (
        (a % 2**32).bit_count() + 64 * (32 - (b % 2**32).bit_length())
    ),
    "__ffs(b)": lambda a, b, u, v: (b & -b).bit_length(),
    "(a > 0 && b < 9) || u == v": lambda a, b, u, v: (a > 0 and b < 9) or u == v,
    "__shfl_sync(~0u, a + 3 * threadIdx.x, 5)": lambda a, b, u, v: a + 15,
    "__ballot_sync(~0u, threadIdx.x < (b & 15))": lambda a, b, u, v: (1 << (b & 15)) - 1,
}


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_integer_arithmetic_agrees_with_python(tmp_path, target):
    # Each result is made into an address, and that is read back from what the launch touches.
    pointers = "".join(f"char* out{n}, " for n in range(len(EXPRESSIONS)))
    stores = "".join(f"out{n}[(unsigned)({text})] = 1;\n" for n, text in enumerate(EXPRESSIONS))
    path = tmp_path / "sums.cu"
    path.write_text(
        f"__global__ void sums({pointers}int a, int b, size_t u, size_t v) {{{stores}}}"
    )
    outs, generator = [wl.tensor(wl.u8, 1)] * len(EXPRESSIONS), random.Random(0)
    for _ in range(25):
        a, b = (_s32(generator.getrandbits(generator.choice([4, 20, 32]))) or 1 for _ in "ab")
        u, v = (generator.getrandbits(generator.choice([5, 32, 45, 64])) or 1 for _ in "uv")
        found = wl.explain(path, *outs, a, b, u, v, grid=1, block=32, target=target)
        texts = list(EXPRESSIONS)
        touched = {texts[region.parameter]: region.start for region in found._model.work.regions}
        assert touched == {text: f(a, b, u, v) % 2**32 for text, f in EXPRESSIONS.items()}
