"""A sample of the tuner's candidates gets no report. The `false_reports` benchmark runs all."""

import random

import pytest

import warploom as wl
from warploom.library import H100
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.library import Library

PROBLEMS = [
    Matmul(16, 4096, 4096),
    Matmul(512, 768, 3072, bias=True, residual=True),
    Matmul(4096, 4096, 4096, trans_b=False),
    Matmul(2048, 2048, 2048, a=wl.e4m3, b=wl.e4m3),
    Conv2d(32, (28, 28), 128, 128, (3, 3), padding=(1, 1)),
]


@pytest.mark.parametrize("problem", PROBLEMS, ids=range(len(PROBLEMS)))
def test_candidates_get_no_report_and_give_the_right_answer(problem):
    library = Library()
    configs = [c for c in library.candidates(problem, H100) if c.family == "wgmma"]
    for config in random.Random(0).sample(configs, 2):
        library.simulate(library.reduced(problem, config, H100), config, H100)  # raises if not
