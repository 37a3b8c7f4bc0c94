"""Checks that the threads which hold copies of a fragment's element agree on it.

Copies differ while a reduction is under way, so a load that only serves one is not checked.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from warploom import ir
from warploom.ir import walk
from warploom.isa.encoding import layout_of

_SHUFFLES = ("shuffle", "shuffle_xor")


def is_replicated(buffer: ir.Buffer) -> bool:
    return buffer.space == "fragment" and bool(layout_of(buffer).replicas)


def first_holders(buffer: ir.Buffer, threads: int) -> np.ndarray:
    """For each thread of the block, the first one that holds the same elements."""
    every = np.arange(threads)
    replicas = layout_of(buffer).replicas
    return every - sum(every // digit.stride % digit.extent * digit.stride for digit in replicas)


def reducing(proc: ir.Proc) -> set[int]:
    """The statements, by `id`, whose loads of replicated fragments may see partial results.

    They feed a shuffle, combine a partial result with its shuffle, or feed only replicated
    fragments. A value is followed through variables and local buffers.
    """
    stmts = list(walk.statements(proc.body))
    if not any(isinstance(stmt, ir.Alloc) and is_replicated(stmt.buffer) for stmt in stmts):
        return set()
    readers: dict[str, list[ir.Stmt]] = {}
    for stmt in stmts:
        for name in _names_read(stmt):
            readers.setdefault(name, []).append(stmt)

    def reached(start: ir.Stmt) -> list[ir.Stmt]:
        found = {id(start): start}
        pending = [start]
        while pending:
            for reader in readers.get(_temporary(pending.pop()) or "", ()):
                if id(reader) not in found:
                    found[id(reader)] = reader
                    pending.append(reader)
        return list(found.values())

    exempt = set()
    for stmt in stmts:
        if not (fragments := _replicated_reads(stmt)):
            continue
        users = reached(stmt)
        if any(map(_shuffles, users)) or all(map(_keeps_copies, users)):
            exempt.add(id(stmt))
        if _shuffles(stmt):  # as in `total[i] + shuffle_xor(total[i], 1)`
            partners = readers.get(_temporary(stmt) or "", ())
            exempt.update(id(other) for other in partners if _replicated_reads(other) <= fragments)
    return exempt


def _nodes(stmt: ir.Stmt) -> Iterator[ir.Expr]:
    if isinstance(stmt, ir.Store) and stmt.reduce:
        yield ir.Load(stmt.buffer, stmt.indices)
    for expr in walk.own_exprs(stmt):
        yield from walk.inputs(expr)


def _names_read(stmt: ir.Stmt) -> set[str]:
    nodes = list(_nodes(stmt))
    names = {node.name for node in nodes if isinstance(node, ir.Var)}
    names |= {node.buffer.name for node in nodes if isinstance(node, ir.Load)}
    return names | {view.buffer.name for view in walk.views(stmt)}


def _replicated_reads(stmt: ir.Stmt) -> set[ir.Buffer]:
    return {n.buffer for n in _nodes(stmt) if isinstance(n, ir.Load) and is_replicated(n.buffer)}


def _temporary(stmt: ir.Stmt) -> str | None:
    """The variable or local buffer that `stmt` sets."""
    if isinstance(stmt, ir.Let):
        return stmt.var.name
    return stmt.buffer.name if isinstance(stmt, ir.Store) and stmt.buffer.space == "local" else None


def _shuffles(stmt: ir.Stmt) -> bool:
    return any(isinstance(node, ir.Op) and node.kind in _SHUFFLES for node in _nodes(stmt))


def _keeps_copies(stmt: ir.Stmt) -> bool:
    return bool(_temporary(stmt)) or (isinstance(stmt, ir.Store) and is_replicated(stmt.buffer))
