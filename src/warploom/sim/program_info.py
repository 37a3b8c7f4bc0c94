"""What the simulator works out about a lowered program before it runs any of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from warploom import ir
from warploom.ir import walk
from warploom.isa.encoding import layout_of
from warploom.lower import Lowered
from warploom.lower.layouts import size_bytes
from warploom.sim.clocks import Agents
from warploom.sim.lanes import WARP, WARPGROUP, Lanes, collapsed
from warploom.sim.reports import ProgramSite, element, fault, party

_MOST_REMEMBERED = 4096
_WAITING = ("mbarrier_wait", "barrier_sync", "flag_wait")


def remember(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(cache) > _MOST_REMEMBERED:
        cache.clear()
    cache[key] = value
    return value


def frozen(values: Sequence[Any]) -> tuple[Any, ...]:
    """A key for numbers and arrays."""
    return tuple([v.tobytes() if v.__class__ is np.ndarray else v for v in values])


def check_bounds(
    site: ProgramSite,
    block: object,
    threads: Any,
    name: str,
    indices: Sequence[Any],
    shape: Sequence[int],
) -> None:
    """`threads` and the indices broadcast together."""
    for index, extent in zip(indices, shape, strict=True):
        if index.__class__ is np.ndarray:
            if not np.count_nonzero(index.view(f"u{index.itemsize}") >= extent):
                continue
        elif 0 <= index < extent:
            continue
        outside, threads, *indices = np.broadcast_arrays(
            (index < 0) | (index >= extent), threads, *indices
        )
        if outside.any():
            place = outside.argmax()
            raise fault(
                f"out of bounds: {element(name, [i.flat[place] for i in indices])} lies outside "
                f"the shape {tuple(shape)}.",
                party(site, block, f"thread {threads.flat[place]}"),
            )


class CellTable:
    """The cell, or the register, of each element of an allocated buffer."""

    def __init__(self, buffer: ir.Buffer, first: int = 0) -> None:
        self.buffer, self.shape, self.first = buffer, buffer.extents, first
        layout, size = layout_of(buffer), buffer.dtype.size_bytes
        places = layout.positions("register" if buffer.space == "fragment" else "memory")
        self.cells = np.asarray(layout.swizzle(places * size) // size + first)
        self.known: dict[Any, Any] = {}

    def at(self, site: ProgramSite, block: object, lanes: Lanes, indices: Sequence[Any]) -> Any:
        key = tuple(
            [(i.itemsize, i.tobytes()) if i.__class__ is np.ndarray else i for i in indices]
        )
        found = self.known.get(key)
        if found is None:
            check_bounds(site, block, lanes.each, self.buffer.name, indices, self.shape)
            cells = self.cells[tuple(indices)]
            found = remember(self.known, key, collapsed(cells) if cells.ndim else int(cells))
        return found

    def element(self, cell: int) -> str:
        return element(self.buffer.name, np.argwhere(self.cells == cell)[0])


class ProgramInfo:
    def __init__(self, lowered: Lowered) -> None:
        proc = self.proc = lowered.proc
        assert proc.grid is not None
        self.launch, self.grid = lowered.launch, proc.grid
        self.everyone = Lanes.every(self.grid.threads)
        self.statements = list(_in_roles(proc.body, None))
        self.calls = [
            (ProgramSite(stmt.callee.name, stmt.source, role, stmt.callee), stmt)
            for stmt, role in self.statements
            if isinstance(stmt, ir.Call) and isinstance(stmt.callee, ir.Instr)
        ]
        self.buffers = {
            stmt.buffer.name: stmt.buffer
            for stmt, _ in self.statements
            if isinstance(stmt, ir.Alloc)
        }
        self.tables: dict[str, CellTable] = {}
        self.regions: list[list[ir.Buffer]] = []  # shared buffers that overlap
        self._place(lowered)

        instrs = [(site.instr, call) for site, call in self.calls if site.instr]
        self.has_warpgroups = any(instr.unit == "warpgroup" for instr, _ in instrs)
        self.wgmma_registers = {
            self.root(view.buffer).name
            for instr, call in instrs
            if instr.completion == "wgmma_group"
            for view in walk.views(call)
            if view.buffer.space != "shared"
        }
        self.has_remote_writes = any(
            port.name == "multicast"
            or (port.remote and port.writes and port.dtype.kind != "barrier")
            for instr, _ in instrs
            for port in instr.ports
        )

    def _place(self, lowered: Lowered) -> None:
        barriers, start, end = 0, 0, 0
        shared = [buffer for buffer in self.buffers.values() if buffer.space == "shared"]
        for buffer in sorted(shared, key=lambda buffer: lowered.shared_offsets[buffer.name]):
            offset, size = lowered.shared_offsets[buffer.name], buffer.dtype.size_bytes
            if buffer.dtype.kind == "barrier":
                self.tables[buffer.name] = CellTable(buffer, barriers)
                barriers += size_bytes(buffer) // size
                continue
            if offset >= end:
                self.regions.append([])
                start = offset
            self.regions[-1].append(buffer)
            self.tables[buffer.name] = CellTable(buffer, (offset - start) // size)
            end = max(end, offset + size_bytes(buffer))
        self.agents = Agents(self.grid.threads, barriers, self.grid.cluster)
        self.tables |= {n: CellTable(b) for n, b in self.buffers.items() if b.space != "shared"}

    def root(self, buffer: ir.Buffer) -> ir.Buffer:
        """The buffer whose storage this one uses."""
        while buffer.over:
            buffer = self.buffers[buffer.over]
        return buffer

    def groups(self, apart: int = 0) -> list[Lanes]:
        """The sets of threads that run in step. The warps of the threads `apart` run alone."""
        total, cuts = self.grid.threads, set[int]()
        for role in (stmt for stmt in self.proc.body if isinstance(stmt, ir.Role)):
            edges = [warp * WARP for warp in (*role.warps, role.warps.stop)]
            cuts.update(edges if _warps_wait_apart(role) else (edges[0], edges[-1]))
        cuts.update(range(0, total, WARPGROUP if self.has_warpgroups else total), [total])
        cuts.update(start for start in range(0, total, WARP) if apart >> start & 1)
        parts = itertools.starmap(self.everyone.between, itertools.pairwise(sorted(cuts)))
        return [part for part in parts if part]

    def writers(self, buffer: ir.Buffer) -> list[str]:
        """The lines that write `buffer`, for a report."""
        lines = [
            stmt.source.quoted() + (f"   (role {role!r})" if role else "")
            for stmt, role in self.statements
            if isinstance(stmt, ir.Store | ir.Call) and stmt.source
            if buffer in walk.written((stmt,))
        ]
        listed = "".join(f"\n  {line}" for line in list(dict.fromkeys(lines))[:4])
        return [f"  `{buffer.name}` is written at:{listed}"] if lines else []


def elements(view: ir.View) -> int:
    return math.prod(n.value for n in view.shape if isinstance(n, ir.Const))


def _warps_wait_apart(role: ir.Role) -> bool:
    """Whether branches on the warp's index make the role's warps wait for different things."""

    def effects(block: ir.Block) -> set[Any]:
        calls = (stmt for stmt in walk.statements(block) if isinstance(stmt, ir.Call))
        return {getattr(call.callee, "effect", None) for call in calls}

    return "wgmma_wait" not in effects(role.body) and any(
        isinstance(stmt, ir.If)
        and ir.op("warp_index") in walk.subexprs(stmt.condition)
        and not effects((stmt,)).isdisjoint(_WAITING)
        for stmt in role.body
    )


def _in_roles(block: ir.Block, role: str | None) -> Iterator[tuple[ir.Stmt, str | None]]:
    for stmt in block:
        yield stmt, role
        for inner in walk.blocks(stmt):
            yield from _in_roles(inner, stmt.name if isinstance(stmt, ir.Role) else role)
