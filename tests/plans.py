"""Runs the library's launches on arrays of any strides, in the simulator or on the GPU."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from warploom import sim
from warploom.calls.programs import load
from warploom.library import H100, Normal, Scalar, Strided, Uniform, families
from warploom.library.reference import reference

everywhere = pytest.mark.parametrize("place", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])

_MARGIN = 256


class Memory:
    """A buffer for each base, with margins. Every bit starts set, which is NaN in each type."""

    def __init__(self, arrays, scratch_bytes=None):
        self.buffers, self.starts = {}, {}
        for array in arrays:
            size = array.dtype.size_bytes
            reach = [max(n - 1, 0) * s for n, s in zip(array.shape, array.strides, strict=True)]
            before = -sum(step for step in reach if step < 0) * size
            after = (array.offset + sum(step for step in reach if step > 0) + 1) * size
            self._add(array.base, before + -before % 256 + array.alignment_bytes % 16, after)
        for base, size in (scratch_bytes or {}).items():
            self._add(base, 0, size)

    def _add(self, base, before, after):
        length = 2 * _MARGIN + before + after
        raw = np.full(length + 256, 0xFF, np.uint8)
        self.buffers[base] = raw[-raw.ctypes.data % 256 :][:length]
        self.starts[base] = _MARGIN + before

    def start(self, array):
        return self.starts[array.base] + array.offset * array.dtype.size_bytes

    def __getitem__(self, array):
        strides = [step * array.dtype.size_bytes for step in array.strides]
        buffer = self.buffers[array.base]
        return np.ndarray(array.shape, array.dtype.numpy, buffer, self.start(array), strides)

    def run(self, steps, place, gpu=H100, **scalars):
        (self._simulate if place == "sim" else self._launch)(steps, gpu, scalars)

    def _simulate(self, steps, gpu, scalars):
        for step in steps:
            arguments = [self[a] if isinstance(a, Strided) else a for a in _bound(step, scalars)]
            sim.simulate(_traced(step.recipe), *arguments)

    def _launch(self, steps, gpu, scalars):
        import torch

        copies = {base: torch.from_numpy(buffer).cuda() for base, buffer in self.buffers.items()}
        for step in steps:
            arrays = [a for a in step.arguments if isinstance(a, Strided)]
            addresses = [copies[array.base].data_ptr() + self.start(array) for array in arrays]
            load(step.recipe, H100).bind(0, _bound(step, scalars)).launch(0, *addresses)
        for base, copy in copies.items():
            self.buffers[base][:] = copy.cpu().numpy()

    def assert_only_written(self, array):
        """Nothing else in the array's buffer has changed."""
        view = self[array]
        kept = view.copy()
        view.view(f"i{array.dtype.size_bytes}")[...] = -1
        assert (self.buffers[array.base] == 0xFF).all(), f"a write beside `{array.base}`"
        view[...] = kept


def _bound(step, scalars):
    return [scalars[a.name] if isinstance(a, Scalar) else a for a in step.arguments]


@functools.lru_cache(64)
def _traced(recipe):
    return recipe.build(*recipe.arguments)


def spread(array, factor=2):
    """The same shape with gaps along every axis, one element off its base."""
    return replace(array, strides=tuple(factor * s for s in array.strides), offset=1)


def flipped(array):
    return replace(array, strides=tuple(-s for s in array.strides))


def filled(problem, operands, plan, seed=0):
    """Memory for the plan with random inputs."""
    memory, random = Memory(operands.values(), plan.scratch_bytes), np.random.default_rng(seed)
    recipes = problem.draw(random)
    for name, array in operands.items():
        match recipes.get(name, recipes.get(name.rstrip("123"), Normal())):
            case _ if name in problem.outputs:
                pass
            case Normal(deviation, mean):
                memory[array][...] = random.normal(mean, deviation, array.shape)
            case Uniform(low, high):
                memory[array][...] = random.uniform(low, high, array.shape)
            case values:
                memory[array][...] = values
    return memory


def check(problem, config, place, gpu=H100, epilogue=None, **changes):
    """Asserts that the configuration computes the problem, and writes nothing else.

    Each keyword names an operand, and is a function that changes its packed storage.
    """
    operands = problem.operands()
    operands |= {name: change(operands[name]) for name, change in changes.items()}
    plan = families.plan(problem, config, operands, gpu)
    memory = filled(problem, operands, plan)
    scalars = {"alpha": 0.75, "beta": -1.5} if problem.op == "matmul" else problem.numbers()
    arrays = {name: memory[array] for name, array in operands.items()}
    expected = reference(problem, arrays, **scalars, **{"epilogue": epilogue} if epilogue else {})

    run = functools.partial(memory.run, plan.steps, place, gpu, **scalars)

    assert expected.check(run, arrays).fault is None
    for name in expected:
        memory.assert_only_written(operands[name])
    return arrays[problem.first_output]
