"""Writes out a copy between a fragment and memory, with the widest accesses that are sure to work.

In shared memory the layouts decide that. In global memory the address and the edges are known only
when the kernel runs, so the code tests them once for the tile, and else moves single elements.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from warploom import ir, isa, lang
from warploom.errors import Error
from warploom.ir.dtypes import boolean, u8, u32
from warploom.isa import encoding
from warploom.isa.encoding import layout_of
from warploom.isa.fragments import QUAD, has_quads
from warploom.isa.targets import Target
from warploom.lang.constructs import call
from warploom.lower.fragments import thread_digit
from warploom.lower.tiles import digits
from warploom.lower.tiles.blocked import VECTOR_BYTES
from warploom.lower.tiles.moves import move
from warploom.lower.tiles.reach import Reach, edges_of


class TileCopy:
    def __init__(self, dst: ir.View, src: ir.View, facts: ir.Facts, target: Target) -> None:
        self.loads = dst.buffer.space == "fragment"
        self.tile, self.memory = (dst, src) if self.loads else (src, dst)
        self.facts, self.target, self.layout = facts, target, layout_of(self.tile.buffer)
        self.size_bytes = self.memory.dtype.size_bytes
        self.bounds = edges_of(self.memory)
        self.is_padded = self.tile.extents != self.layout.shape

    def write(self) -> None:
        if self.as_matrices(self.tile):
            return
        # The types that the tile passes through, from its own to the one that is moved.
        types = [self.memory.dtype] * (self.memory.dtype != self.tile.dtype)
        types += [u8] * (self.memory.dtype is boolean)
        stages = [lang.Array(self.tile), *map(self.tile_of, types)]
        if not self.loads:
            for earlier, later in itertools.pairwise(stages):
                later[...] = earlier
        if not (types and self.as_matrices(stages[-1].view)):
            self.move(stages[-1].view)
        if self.loads:
            for later, earlier in itertools.pairwise(stages[::-1]):
                earlier[...] = later

    def tile_of(self, dtype: ir.DType) -> lang.Array:
        held = lang.alloc(dtype, *self.layout.shape, space="fragment", layout=self.layout)
        return lang.Array(dataclasses.replace(self.tile, buffer=held.view.buffer))

    def move(self, tile: ir.View) -> None:
        """Between memory and a fragment whose elements are of the same size."""
        axis, length = self.vector()
        transposes = length > 1 and self.transposes_quads(axis)
        registers = digits.registers_of(tile.buffer)
        if self.loads:
            for register in lang.loops("unroll", register=registers.shape[0]):
                registers[register] = 0
        if length == 1:
            return self.move_vectors(registers, axis, 1)
        whole = self.vectors_are_whole(axis, 8 if transposes else length)
        with lang.when(whole):
            if transposes:
                self.store_quads(tile, axis)
            else:
                self.move_vectors(registers, axis, length)
        if self.facts.simplify(whole.expr) != ir.as_expr(True):
            with lang.otherwise():
                self.move_vectors(registers, axis, 1)

    def move_vectors(self, registers: lang.Array, axis: int, length: int) -> None:
        reach = self.reach(self.layout.dims)
        for register, offsets in digits.held_registers(self.layout.dims, axis, length):
            with lang.when(reach.includes(offsets)):
                held = registers[register : register + length]
                move(held.view, reach.vector(offsets, axis, length), self.loads)

    def store_quads(self, tile: ir.View, axis: int) -> None:
        """Four lanes trade their pairs from four groups of 8 columns, for one whole group each."""
        *outer, groups, lanes, _ = self.layout.dims[axis]
        fours = ir.Digit(groups.extent // 4, 4 * groups.stride, "register")
        dims = [*self.layout.dims]
        dims[axis] = (*outer, fours, lanes, ir.Digit(8, 1, "register"))
        words, reach = digits.registers_of(tile.buffer, u32), self.reach(dims)
        for register, offsets in digits.held_registers(dims, axis, 8):
            pairs = [words[(register + group * groups.stride) // 2] for group in range(4)]
            vector = lang.alloc(tile.dtype, 8)
            vector_words = lang.alloc(u32, 4, over=vector)
            for place, pair in enumerate(_transposed_in_quad(pairs)):
                vector_words[place] = pair
            with lang.when(reach.includes(offsets)):
                move(vector.view, reach.vector(offsets, axis, 8), loads=False)

    def reach(self, dims: Sequence[digits.Digits]) -> Reach:
        """Of an element's several holders, all load it and the first one stores it."""
        holder = digits.thread_number(() if self.loads else self.layout.replicas)
        return Reach(self.memory, dims, holder == 0, self.facts)

    def vector(self) -> tuple[int, int]:
        """The axis and length of the longest run that is contiguous in registers and in memory."""
        every = [d for dim in self.layout.dims for d in dim if d.axis == "register"]
        for axis, dim in enumerate(self.layout.dims):
            if not dim or dim[-1][1:] != (1, "register") or self.size_bytes > 4:
                continue
            strides = (digit.stride for digit in every if digit is not dim[-1])
            length = math.gcd(dim[-1].extent, VECTOR_BYTES // self.size_bytes, *strides)
            while length > 1:
                if self.tile.extents[axis] % length == 0 and self.is_contiguous(axis, length):
                    return axis, length
                length //= 2
        return 0, 1

    def is_contiguous(self, axis: int, length: int) -> bool:
        memory = self.memory
        try:
            encoding.require_aligned(memory, self.facts, length * self.size_bytes)
            if memory.buffer.space == "global":
                return memory.dims[axis] == memory.buffer.contiguous_dim
            places = np.moveaxis(encoding.offsets(memory, self.facts), axis, -1).reshape(-1, length)
        except Error:
            return False
        return bool((places == places[:, :1] // length * length + np.arange(length)).all())

    def vectors_are_whole(self, axis: int, length: int) -> lang.Value:
        """Whether each vector is aligned, and lies wholly on one side of each edge."""
        memory, along = self.memory, self.memory.dims[axis]
        first, tests = memory.origin[along], [ir.as_expr(True)]
        promised, edges = memory.buffer.aligned, self.bounds
        if promised:  # the array's own edges then lie between vectors, if the tile's start does
            edges, tests = list(memory.bounds), [self.is_multiple(first, length)]
        for _, start, stop in (bound for bound in edges if bound.dim == along):
            last = first + self.tile.extents[axis]
            tests.append(ir.op("le", start, first) | self.is_multiple(first - start, length))
            tests.append(ir.op("le", last, stop) | self.is_multiple(stop - first, length))
        if memory.buffer.space == "global" and not promised:
            tests.append(self.is_multiple(encoding.address(memory), length * self.size_bytes))
            for dim, extent in zip(memory.dims, memory.extents, strict=True):
                if dim != along and extent > 1:
                    tests.append(self.is_multiple(memory.buffer.element_strides[dim], length))
        return lang.Value(functools.reduce(lambda a, b: a & b, tests))

    def is_multiple(self, expr: ir.Expr, factor: int) -> ir.Expr:
        known = self.facts.is_multiple(expr, factor)
        return ir.as_expr(True) if known else ir.op("eq", expr % factor, 0)

    def transposes_quads(self, axis: int) -> bool:
        """Whether it pays: four-byte stores would fill only half of each 32-byte sector."""
        dim, memory = self.layout.dims[axis], self.memory
        if self.loads or memory.buffer.space != "global" or self.size_bytes != 2 or self.is_padded:
            return False
        is_quad = len(dim) > 2 and dim[-2:] == QUAD and dim[-3].axis == "register"
        return is_quad and dim[-3].extent % 4 == 0 and self.is_contiguous(axis, 8)

    def as_matrices(self, tile: ir.View) -> bool:
        """Moves the tile with ldmatrix or stmatrix, if they can."""
        is_whole = not (self.bounds or self.is_padded)  # they cannot leave elements out
        if not (is_whole and has_quads(self.layout) and self.memory.buffer.space == "shared"):
            return False
        calls = []
        with contextlib.suppress(Error):
            for starts, extents in _warp_blocks(self.layout):
                held, place = (encoding.box(view, starts, extents) for view in (tile, self.memory))
                views = (held, place) if self.loads else (place, held)
                chosen = (isa.ldmatrix if self.loads else isa.stmatrix).select(*views)
                instr: Any = chosen.callee
                if self.target.lack(instr.needs):
                    return False
                instr.encode(ir.Site(instr.named(views), {}, self.facts))
                calls.append(chosen)
            for chosen in calls:
                call(chosen.callee, chosen.args)
            return True
        return False


def _warp_blocks(layout: ir.Layout) -> Iterator[tuple[list[ir.Expr], list[int]]]:
    """The starts and the shape of each box of a fragment that this warp holds whole."""
    choices, extents = [], []
    for dim in layout.dims:
        of_warps = [p for p, d in enumerate(dim) if d.axis == "thread" and d.stride % 32 == 0]
        cut = of_warps[-1] + 1 if of_warps else 0
        starts: list[ir.Expr] = [ir.Const(0)]
        for digit in dim[:cut]:
            values: Any = [thread_digit(digit)] if digit.axis == "thread" else range(digit.extent)
            starts = [start * digit.extent + value for start in starts for value in values]
        extents.append(digits.count(dim[cut:]))
        choices.append([start * extents[-1] for start in starts])
    return ((list(starts), extents) for starts in itertools.product(*choices))


def _transposed_in_quad(words: list[lang.Value]) -> list[lang.Value]:
    """Word w of lane l becomes word l of lane w, among each four lanes."""
    for mask in (1, 2):
        is_upper = isa.lane_index() // mask % 2 == 1
        for low in (place for place in range(4) if not place & mask):
            sent = lang.select(is_upper, words[low], words[low | mask])
            got = isa.shuffle_xor(sent, mask)
            words[low] = lang.let(lang.select(is_upper, got, words[low]), "word")
            words[low | mask] = lang.let(lang.select(is_upper, words[low | mask], got), "word")
    return words
