"""Finds where loads from a tile must be finished before TMA is allowed to refill it.

A barrier's arrival does not wait for the thread's earlier loads from shared memory, and TMA's
writes do not queue behind them. So a refill can overtake loads that are held up by bank conflicts.
A proxy fence waits for them, and the emitter adds one wherever the kernel has none of its own.
"""

from collections import Counter
from collections.abc import Iterator

from warploom import ir
from warploom.ir import walk

_SIGNALS = (
    "mbarrier_arrive", "barrier_arrive", "barrier_sync", "sync_threads", "cluster_arrive",
    "flag_set", "atomic",
)  # fmt: skip
_OF_ONE_LANE = ("elect", "lane_index", "thread_index")

# Each load that may be unfinished, by its statement's `id`, with every name its value has reached.
Pending = frozenset[tuple[int, str]]


def fenced_statements(proc: ir.Proc) -> set[int]:
    """The statements, by `id`, that a proxy fence must precede."""
    analysis = _RefillAnalysis(proc)
    if analysis.refilled:
        analysis.block(proc.body, frozenset())
    return analysis.found


class _RefillAnalysis:
    def __init__(self, proc: ir.Proc) -> None:
        self.facts, self.found = ir.Facts.of(proc), set[int]()
        self.roots: dict[str, str] = {}
        for stmt in walk.statements(proc.body):
            if isinstance(stmt, ir.Alloc):
                name, over = stmt.buffer.name, stmt.buffer.over
                self.roots[name] = self.roots[over] if over else name
        # Memory that TMA fills once, and that serves for nothing else, is never refilled.
        fills = Counter(self.roots[name] for name in _filled(proc.body, times=1))
        users = Counter(self.roots.values())
        self.refilled = {root for root in fills if fills[root] > 1 or users[root] > 1}

    def block(self, block: ir.Block, pending: Pending) -> Pending:
        roles: list[tuple[range, Pending]] = []  # those just before, and what each leaves
        for stmt in block:
            if isinstance(stmt, ir.Role):
                earlier = (left for warps, left in roles if set(warps) & set(stmt.warps))
                roles.append((stmt.warps, self.block(stmt.body, pending.union(*earlier))))
            else:
                pending = self.statement(stmt, pending.union(*(left for _, left in roles)))
                roles = []
        return pending

    def statement(self, stmt: ir.Stmt, pending: Pending) -> Pending:
        if pending and self.signals(stmt):
            self.found.add(id(stmt))
        if id(stmt) in self.found or _is_shared_fence(stmt):
            pending = frozenset()
        pending = self.after_own_accesses(stmt, pending)
        match stmt:
            case ir.If(_, body, otherwise):
                return self.block(body, pending) | self.block(otherwise, pending)
            case ir.For() | ir.While():
                entering = pending
                while not (after := self.block(stmt.body, entering)) <= entering:
                    entering |= after
                runs = isinstance(stmt, ir.For) and self.facts.bounds(stmt.extent)[0] > 0
                return after if runs else entering
        return pending

    def after_own_accesses(self, stmt: ir.Stmt, pending: Pending) -> Pending:
        read = {self.roots.get(name, name) for name in _read_by_threads(stmt)}
        feeding = {load for load, name in pending if name in read}
        if isinstance(stmt, ir.Call) and getattr(stmt.callee, "completion", "") == "wgmma_group":
            # A wgmma cannot start before the loads that fill its registers have finished.
            return frozenset(pair for pair in pending if pair[0] not in feeding)
        if read & self.refilled:
            feeding.add(id(stmt))
        results = {"", *walk.bound_names(stmt)}
        if not walk.blocks(stmt):
            written = walk.written((stmt,))
            results |= {self.roots[b.name] for b in written if b.space in ("local", "fragment")}
        return pending | {(load, name) for load in feeding for name in results}

    def signals(self, stmt: ir.Stmt) -> bool:
        """Whether `stmt` may lead to a refill. One lane's signal stands for its whole warp."""
        if isinstance(stmt, ir.If):
            nodes = walk.subexprs(self.facts.expand(stmt.condition))
            picks_lanes = any(isinstance(n, ir.Op) and n.kind in _OF_ONE_LANE for n in nodes)
            return picks_lanes and any(map(self.signals, walk.statements(stmt.body)))
        if not isinstance(stmt, ir.Call) or not isinstance(stmt.callee, ir.Instr):
            return False
        return stmt.callee.effect in _SIGNALS or any(_filled((stmt,), times=1))


def _filled(block: ir.Block, times: int) -> Iterator[str]:
    """The shared buffers that TMA writes. One that a loop writes comes twice."""
    for stmt in block:
        if isinstance(stmt, ir.Call) and getattr(stmt.callee, "proxy", "") == "async":
            tiles = (b for b in walk.written((stmt,)) if b.dtype.kind != "barrier")
            yield from [tile.name for tile in tiles if tile.space == "shared"] * times
        for inner in walk.blocks(stmt):
            yield from _filled(inner, 2 if isinstance(stmt, ir.For | ir.While) else times)


def _read_by_threads(stmt: ir.Stmt) -> Iterator[str]:
    """The variables and buffers that `stmt` itself reads, less the tiles of wgmma and TMA."""
    for node in (node for expr in walk.own_exprs(stmt) for node in walk.inputs(expr)):
        if isinstance(node, ir.Var | ir.Load):
            yield node.name if isinstance(node, ir.Var) else node.buffer.name
    if isinstance(stmt, ir.Store) and stmt.reduce:
        yield stmt.buffer.name
    if isinstance(stmt, ir.Call) and isinstance(stmt.callee, ir.Instr):
        for port, view in zip(stmt.callee.ports, stmt.args, strict=True):
            if not (isinstance(view, ir.View) and port.reads):
                continue
            if stmt.callee.proxy == "generic" or view.buffer.space != "shared":
                yield view.buffer.name


def _is_shared_fence(stmt: ir.Stmt) -> bool:
    instr = stmt.callee if isinstance(stmt, ir.Call) else None
    return isinstance(instr, ir.Instr) and instr.effect == "fence_proxy_async" and not instr.options
