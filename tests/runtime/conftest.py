import functools

import fake_driver
import pytest

from warploom import runtime
from warploom.isa.targets import parse_target

_C_TYPES = {"f32": "float", "f16": "short", "i32": "int", "i64": "long long", "boolean": "bool"}


@pytest.fixture
def fake():
    with fake_driver.installed() as installed:
        yield installed


@functools.cache
def _compiled(source, chip):
    return runtime.toolchain.compile_cuda(source, chip)


@pytest.fixture
def handmade():
    """Makes a Kernel from a Launch and a CUDA body, to test launching apart from the compiler."""

    def make(launch, body="", target="sm_90a"):
        declared = [f"const __grid_constant__ Map map{n}" for n in range(len(launch.maps))]
        for parameter in launch.parameters:
            star = "" if parameter.shape is None else "*"
            declared.append(f"{_C_TYPES[parameter.dtype.name]}{star} {parameter.name}")
        declared += [f"{_C_TYPES[dtype.name]} {name}" for name, dtype in launch.sizes]
        cluster = f"__cluster_dims__({launch.cluster}, 1, 1)" if launch.cluster > 1 else ""
        source = (
            "struct alignas(64) Map { char bytes[128]; };\n"
            f'extern "C" __global__ void {cluster} {launch.entry}({", ".join(declared)}) {{{body}}}'
        )
        return runtime.Kernel(parse_target(target), launch, source, _compiled(source, target), None)

    return make
