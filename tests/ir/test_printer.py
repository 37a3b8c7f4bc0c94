"""A printed program is Warploom source that traces back to the same program."""

import math
import operator
import runpy
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warploom as wl
from warploom import isa

TYPES = [wl.f32, wl.f16, wl.bf16, wl.e4m3, wl.i32, wl.i64, wl.u8, wl.u32, wl.u64, wl.boolean]
NUMBERS = [0, 1, -1, 2, 7, -8, 300, 2**31, -(2**40), 0.1, -0.0, 1e30, math.inf, math.nan, True]
UNARY = [operator.neg, operator.invert, abs, wl.exp, wl.erf, isa.fast_tanh, wl.let]
BINARY = [
    *(getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")),
    *(getattr(operator, name) for name in ("and_", "or_", "xor", "lshift", "rshift")),
    *(getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")),
    *(wl.minimum, wl.maximum),
]


def retraced(proc):
    namespace = {"wl": wl, "isa": isa}
    exec(str(proc), namespace)
    return namespace[proc.name].trace()


def assert_round_trips(proc):
    again = retraced(proc)
    assert str(again) == str(proc)
    assert again == proc


class RandomProgram:
    """Writes a kernel by tracing it, with `random` choosing each step."""

    def __init__(self, random):
        self.random = random

    def index(self, scope):
        return self.random.choice([0, 1, *(v for v in scope if v.dtype == wl.i32)])

    def element(self, scope):
        arrays = [v for v in scope if hasattr(v, "shape")]
        array, numbers = self.random.choice(arrays), [v for v in scope if not hasattr(v, "shape")]
        return array, tuple(self.index(numbers) for _ in array.shape)

    def value(self, scope, depth=2):
        choose = self.random.choice

        def operand():
            return choose(NUMBERS) if choose([0, 0, 1]) else self.value(scope, depth - 1)

        try:
            match choose(range(9 if depth > 0 else 3)):
                case 0:
                    return choose([v for v in scope if not hasattr(v, "shape")])
                case 1:
                    return operator.getitem(*self.element(scope))
                case 2:
                    return wl.cast(choose(NUMBERS), choose(TYPES))
                case 3:
                    return choose(UNARY)(self.value(scope, depth - 1))
                case 4:
                    return choose([wl.cast, wl.bitcast])(operand(), choose(TYPES))
                case 5:
                    return wl.select(self.value(scope, depth - 1) < 3, operand(), operand())
                case 6:
                    return wl.fma(operand(), operand(), operand())
            return choose(BINARY)(*[operand(), self.value(scope, depth - 1)][:: choose([1, -1])])
        except wl.Error:  # such as a shift of a float
            return scope[0]

    def block(self, scope, depth=2):
        choose, scope = self.random.choice, list(scope)
        for _ in range(choose([1, 2, 3])):
            match choose(range(7 if depth else 4)):
                case 0:
                    operator.setitem(*self.element(scope), self.value(scope))
                case 1:
                    array, index = self.element(scope)
                    combine = choose([operator.add, wl.maximum])
                    array[index] = combine(*[array[index], self.value(scope)][:: choose([1, -1])])
                case 2:
                    scope.append(self.value(scope))
                case 3:
                    shape = choose([(), (4,), (2, 3)])
                    scope.append(wl.alloc(choose(TYPES), *shape, name=choose(["t", "x", "wl"])))
                case 4 | 5:
                    kind, extent = choose([("serial", scope[0]), ("serial", 3), ("unroll", 2)])
                    for index in wl.loops(kind, i=extent):
                        self.block([*scope, index], depth - 1)
                case 6:
                    with wl.when(self.value(scope) != 0):
                        self.block(scope, depth - 1)
                    if choose([False, True]):
                        with wl.otherwise():
                            self.block(scope, depth - 1)


@settings(max_examples=200)
@given(st.integers(0, 2**32).map(Random))
def test_random_programs_round_trip(random):
    dtypes = [random.choice(TYPES) for _ in range(3)]

    @wl.kernel
    def program(x, y, scalar):
        RandomProgram(random).block([x.shape[0], x, y, scalar])

    x, y = wl.tensor(dtypes[0], "M", 4, strides=("pitch", 1)), wl.tensor(dtypes[1], 8)
    assert_round_trips(program.trace(x, y, dtypes[2]))


@pytest.mark.parametrize(("file", "name"), [("tma_load", "tma_load"), ("hopper_gemm", "gemm")])
def test_explicit_programs_round_trip(file, name):
    example = Path(__file__).parents[2] / "examples" / f"{file}.py"
    assert_round_trips(runpy.run_path(str(example))[name].trace())


def test_a_called_kernel_is_printed_once_for_each_way_it_is_traced():
    @wl.kernel
    def clear(part):
        for i in wl.loops(i=part.shape[0]):
            part[i] = 0

    @wl.kernel
    def caller(x: wl.tensor(wl.f32, 4, 8)):
        clear(x[0])
        clear(x[1])
        clear(x[:, 2])

    assert str(caller.trace()).count("def clear") == 2
    assert_round_trips(caller.trace())


def test_the_text_reads_as_the_source_did():
    @wl.kernel
    def matmul(a, b, c):
        for i, j in wl.loops(i=a.shape[0], j=b.shape[1]):
            c[i, j] = 0
            for k in wl.loops(k=a.shape[1]):
                c[i, j] += wl.cast(a[i, k], wl.f32) * wl.cast(b[k, j], wl.f32)

    types = wl.tensor(wl.bf16, "M", 64), wl.tensor(wl.bf16, 64, 8), wl.tensor(wl.f32, "M", 8)
    assert str(matmul.trace(*types)).splitlines() == [
        "@wl.kernel",
        "def matmul(",
        '    a: wl.tensor(wl.bf16, "M", 64),',
        "    b: wl.tensor(wl.bf16, 64, 8),",
        '    c: wl.tensor(wl.f32, "M", 8),',
        "):",
        "    M = a.shape[0]",
        "    for i, j in wl.loops(i=M, j=8):",
        "        c[i, j] = 0.0",
        "        for k in wl.loops(k=64):",
        "            c[i, j] += wl.cast(a[i, k], wl.f32) * wl.cast(b[k, j], wl.f32)",
    ]
