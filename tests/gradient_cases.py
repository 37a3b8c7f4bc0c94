"""Random problems for attention's gradient, and a check of one on ragged sequences."""

import functools
from dataclasses import replace

import numpy as np
from attention_cases import make_ragged, random_problem
from plans import filled

from warploom.library import H100, families
from warploom.library.reference import reference
from warploom.operators.attention.gradient.problem import AttentionGradient


def random_gradient(random, most_tokens=300):
    drawn = random_problem(random, most_tokens)
    no_cache = replace(drawn, lengths=False, page_size=None, packed_queries=drawn.packed_keys)
    return AttentionGradient(**vars(no_cache))


def check_gradient(problem, config, place, seed=0, edit=None, **changes):
    """Like `plans.check`, after a true forward pass. `edit(arrays)` may change its inputs."""
    operands = problem.operands()
    operands |= {name: change(operands[name]) for name, change in changes.items()}
    plan = families.plan(problem, config, operands, H100)
    memory = filled(problem, operands, plan, seed)
    arrays = {name: memory[array] for name, array in operands.items()}
    make_ragged(problem, arrays, np.random.default_rng(seed))
    if edit:
        edit(arrays)
    for name, result in reference(problem.forward, arrays).items():
        arrays[name][...] = result.values
    expected = reference(problem, arrays)

    run = functools.partial(memory.run, plan.steps, place, H100, **problem.numbers())

    assert expected.check(run, arrays).fault is None, (problem, config)
    for name in expected:
        memory.assert_only_written(operands[name])
    return arrays
