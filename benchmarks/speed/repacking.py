"""The bandwidth of repacking and of cutting float32 into pieces, beside a plain copy's.

python -m benchmarks.speed.repacking
"""

import functools
import math

import torch

from warploom import dispatch
from warploom.calls.programs import load
from warploom.ir.dtypes import bf16, e4m3, f32, i32
from warploom.library import Gpu, Step, Strided
from warploom.library.repack import repack
from warploom.operators.matmul.kernels import bf16x3
from warploom.tuning import timing
from warploom.tuning.turns import card_turn

ROTATING_BYTES = 128 << 20


def steps(gpu: Gpu) -> dict[str, Step]:
    src, dst = (functools.partial(Strided.packed, name) for name in ("src", "dst"))

    def copy(dtype, shape, to=None, order=None, offset=()) -> Step:
        source = src(dtype, *shape).permuted(*order or range(len(shape)))
        return repack(source, dst(dtype, *to or source.shape), gpu, offset)

    def cut(rows: int, columns: int) -> Step:
        three = dst(bf16, 3, 1, rows, columns)
        flags = Strided.packed("flags", i32, bf16x3.flag_count(three, gpu))
        return bf16x3.split(src(f32, 1, rows, columns), three, flags, gpu)

    nhwc, nchw = (0, 2, 3, 1), (0, 3, 1, 2)
    return {
        "aligned copy": copy(bf16, (4096, 16384)),
        "pad rows of 50257": copy(bf16, (4096, 50257), (4096, 50264)),
        "unpad rows of 50257": copy(bf16, (4096, 50264), (4096, 50257)),
        "pad rows of 4095": copy(bf16, (4095, 4095), (4095, 4096)),
        "pad rows of 1001": copy(bf16, (1001, 1001), (1001, 1008)),
        "transpose FP8": copy(e4m3, (4096, 4096), order=(1, 0)),
        "NCHW to NHWC, 56x56": copy(bf16, (128, 64, 56, 56), order=nhwc),
        "NCHW to NHWC, 7x7": copy(bf16, (128, 2048, 7, 7), order=nhwc),
        "NHWC to NCHW, 14x14": copy(bf16, (128, 14, 14, 1024), order=nchw),
        "OIHW to OHWI": copy(bf16, (512, 512, 3, 3), order=nhwc),
        "3 channels to 4": copy(bf16, (128, 224, 224, 3), (128, 230, 230, 4), offset=(0, 3, 3, 0)),
        "3 channels to 8": copy(bf16, (128, 224, 224, 3), (128, 224, 224, 8)),
        "pieces of 4096x4096": cut(4096, 4096),
        "pieces of 2048x2048": cut(2048, 2048),
    }


def report(name: str, step: Step, gpu: Gpu) -> None:
    arrays = [argument for argument in step.arguments if isinstance(argument, Strided)]
    sizes = [math.prod(array.shape) * array.dtype.size_bytes for array in arrays]
    launch = load(step.recipe, gpu).bind(0, step.arguments).launch

    def random(size: int) -> torch.Tensor:
        return torch.randint(1, 127, (size,), dtype=torch.uint8, device="cuda")

    def ours(buffers: list[torch.Tensor]) -> None:
        launch(torch.cuda.current_stream().cuda_stream, *(x.data_ptr() for x in buffers))

    count, half = math.ceil(ROTATING_BYTES / sum(sizes)), sum(sizes) // 2
    contenders = {
        "ours": [functools.partial(ours, list(map(random, sizes))) for _ in range(count)],
        "copy": [functools.partial(random(half).copy_, random(half)) for _ in range(count)],
    }
    mine, plain = (found.median_us for found in timing.benchmark(contenders, rounds=3).values())
    rate = sum(sizes) / mine / 1e6
    print(f"{name:22} {mine:8.1f} us {rate:5.2f} TB/s {plain / mine:5.2f} of a copy", flush=True)


def main() -> None:
    gpu = dispatch.gpu_at(0)
    work = steps(gpu)
    for step in work.values():
        load(step.recipe, gpu)
    with card_turn(0):
        for name, step in work.items():
            report(name, step, gpu)


if __name__ == "__main__":
    main()
