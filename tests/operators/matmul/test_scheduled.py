from dataclasses import replace

import pytest
from plans import check, everywhere

from warploom.calls.programs import load
from warploom.ir.dtypes import f16
from warploom.library import H100, Config, families
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.problem import Matmul

WIDE = Config.of("wgmma", tile_m=128, tile_n=256, stages=4, cluster_m=2, scheduled=True)
TALL = Config.of("wgmma", tile_m=256, tile_n=128, cluster_m=2, cluster_n=2, scheduled=True)


def main_recipe(problem, config, **changes):
    operands = problem.operands()
    operands |= {name: change(operands[name]) for name, change in changes.items()}
    return families.plan(problem, config, operands, H100).steps[-1].recipe


def is_scheduled(recipe):
    return getattr(recipe.arguments[0], "name", None) == "scheduled_gemm"


@everywhere
@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (Matmul(136, 264, 120, batch=2), WIDE),
        (Matmul(264, 136, 192, trans_a=True, trans_b=False, a=f16, b=f16, out=f16), TALL),
        (Matmul(2, 8, 57), WIDE),
        (Conv2d(1, (3, 3), 64, 16, (1, 1)), WIDE),
    ],
    ids=str,
)
def test_plain_products_are_right(problem, config, place):
    assert is_scheduled(main_recipe(problem, config))
    check(problem, config, place)


def test_what_it_cannot_serve_goes_to_the_explicit_kernel():
    def padded(d):
        return replace(d, strides=(d.strides[0] * 2, d.strides[1] * 2, 1))

    assert not is_scheduled(main_recipe(Matmul(256, 256, 256, bias=True), WIDE))
    assert not is_scheduled(main_recipe(Matmul(256, 256, 256), WIDE, d=padded))


def test_the_tuner_races_it_and_one_binary_serves_every_size():
    explicit = Config.of("wgmma", tile_m=128, tile_n=256, stages=4, cluster_m=2)
    recipe = main_recipe(Matmul(4096, 4096, 4096), WIDE)

    assert WIDE in families.variants(Matmul(4096, 4096, 4096), explicit, H100)
    assert recipe == main_recipe(Matmul(1000, 520, 8192, batch=3), WIDE)
    assert load(recipe, H100).sass.count("HGMMA.64x256x16") == 4
