"""Runs one small kernel in the simulator and on a GPU, and compares the bits.

A wrong descriptor bit passes both the matcher and the simulator, so only this finds it. The GPU
runs in a child process, where a kernel that hangs or traps costs one test.
"""

import contextlib
import ctypes
import io
import os
import tempfile
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

import warploom as wl
from warploom import isa
from warploom.ir.dtypes import as_dtype
from warploom.runtime import driver
from warploom.runtime.kernel import Kernel

FIRST_CALL_LIMIT_S = 30
CALL_LIMIT_S = 4


def integers(dtype, *shape, seed=0, most=3):
    """Small integers, which every float type holds and sums exactly."""
    generator = np.random.default_rng([seed, *shape])
    return generator.integers(-most, most + 1, shape).astype(np.float32).astype(dtype.numpy)


def counting(dtype, *shape):
    """Nonzero values that repeat as seldom as the type allows, to show a misplaced element."""
    period = {1: 13, 2: 251}.get(dtype.size_bytes, 2**20)
    return (np.arange(np.prod(shape)) % period + 1).reshape(shape).astype(dtype.numpy)


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def spread(shape, threads):
    """Traced loops that give each index of `shape` to one thread of the block."""
    count = int(np.prod(shape))
    for turn in wl.loops(turn=wl.ceil_div(count, threads)):
        flat = turn * threads + isa.thread_index()
        with wl.when(flat < count):
            yield tuple(flat // int(np.prod(shape[d + 1 :])) % n for d, n in enumerate(shape))


def move(dst, src, threads):
    """Copies with plain loads and stores, which depend on no encoding."""
    for index in spread(dst.shape, threads):
        dst[index] = src[index]


def difference(got, wanted):
    """Where the bits differ, or None. All NaNs are alike."""
    bits = f"u{got.itemsize}"
    wrong = got.view(bits) != np.ascontiguousarray(wanted).view(bits)
    if as_dtype(got.dtype).is_float:
        wrong &= ~(np.isnan(got.astype(np.float32)) & np.isnan(wanted.astype(np.float32)))
    if not wrong.any():
        return None
    places = [tuple(place) for place in np.argwhere(wrong)[:6].tolist()]
    shown = "; ".join(f"{place} is {got[place]}, not {wanted[place]}" for place in places)
    touched = [len(np.unique(axis)) for axis in np.nonzero(wrong)]
    return f"{wrong.sum()} of {wrong.size} differ, over {touched} indices of {got.shape}: {shown}"


class Stored(NamedTuple):
    """An array with the gaps between its rows, which a plain copy or a pickle would close."""

    memory: np.ndarray
    dtype: str
    shape: tuple
    strides: tuple

    @staticmethod
    def of(array):
        last = sum((n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True))
        bits = array.view(f"u{array.itemsize}")
        flat = as_strided(bits, (last // array.itemsize + 1,), (array.itemsize,))
        return Stored(flat.copy(), as_dtype(array.dtype).name, array.shape, array.strides)

    def array(self):
        return np.ndarray(self.shape, as_dtype(self.dtype).numpy, self.memory, 0, self.strides)


def in_simulator(proc, arguments):
    copies = [Stored.of(a).array() if isinstance(a, np.ndarray) else a for a in arguments]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        wl.simulate(proc, *copies)
    return copies, printed.getvalue()


def on_card(child, kernel, arguments):
    child.call("wake", limit_s=FIRST_CALL_LIMIT_S)
    sent = [Stored.of(a) if isinstance(a, np.ndarray) else a for a in arguments]
    back, text = child.call(
        "run", kernel.target, kernel.launch, kernel.binary, sent, limit_s=CALL_LIMIT_S
    )
    return [a.array() if isinstance(a, Stored) else a for a in back], text


class Card:
    """Lives in the child. Its faults are not `wl.Error`s, so that the next test gets a new one."""

    def wake(self):
        driver.context(0)

    def run(self, target, launch, binary, arguments):
        kernel = Kernel(target, launch, "", binary, None)
        try:
            with driver.on_device(0), tempfile.TemporaryFile() as printed:
                os.dup2(printed.fileno(), 1)
                self._launch(kernel, arguments)
                ctypes.CDLL(None).fflush(None)
                printed.seek(0)
                return arguments, printed.read().decode()
        except wl.Error as error:
            raise RuntimeError(error) from None

    def _launch(self, kernel, arguments):
        facts, placed = list(arguments), []
        for n, argument in enumerate(arguments):
            if isinstance(argument, Stored):
                memory, dtype = argument.memory, as_dtype(argument.dtype)
                address = driver.call("cuMemAlloc", memory.nbytes)
                driver.call("cuMemcpyHtoD", address, memory.ctypes.data, memory.nbytes)
                placed.append((memory, address))
                strides = tuple(stride // memory.itemsize for stride in argument.strides)
                facts[n] = SimpleNamespace(dtype=dtype, shape=argument.shape, strides=strides)
        kernel.bind(0, facts).launch(0, *(int(address) for _, address in placed))
        driver.call("cuCtxSynchronize")
        for memory, address in placed:
            driver.call("cuMemcpyDtoH", memory.ctypes.data, address, memory.nbytes)
            driver.call("cuMemFree", address)
