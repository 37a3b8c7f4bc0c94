"""Makes the products asynchronous: their fences, groups and waits, and the first that sets sums."""

from warploom import ir, isa
from warploom.ir import walk
from warploom.schedule.pipelining import nests


def is_wgmma_only(block: ir.Block) -> bool:
    leaves = [stmt for stmt in walk.statements(block) if not isinstance(stmt, ir.For)]
    return bool(leaves) and all(nests.is_call(stmt, "wgmma") for stmt in leaves)


def in_group(block: ir.Block, pending: int) -> ir.Block:
    """Starts the wgmmas of `block` as one group, and waits until `pending` groups are left."""
    fence, commit = isa.wgmma_fence.select(), isa.wgmma_commit.select()
    return (fence, *block, commit, isa.wgmma_wait.select(pending))


def completed(block: ir.Block) -> ir.Block:
    """`block`, with each run of wgmmas finished before the statement after it."""
    result: list[ir.Stmt] = []
    run: list[ir.Stmt] = []
    for stmt in (*block, None):
        if stmt is not None and is_wgmma_only((stmt,)):
            run.append(stmt)
            continue
        if run:
            result += in_group(tuple(run), 0)
            run = []
        if stmt is not None:
            result.append(walk.map_blocks(stmt, completed))
    return tuple(result)


def without_zero_fills(block: ir.Block, facts: ir.Facts) -> ir.Block:
    """Drops each clearing of a fragment whose first wgmma can overwrite it instead."""
    block = tuple(walk.map_blocks(s, lambda b: without_zero_fills(b, facts)) for s in block)
    for place, stmt in enumerate(block):
        match stmt:
            case ir.Elements(_, view, (ir.Store(buffer, _, value, None),)) if nests.is_zero(value):
                rest = _overwriting(block[place + 1 :], buffer, ir.as_expr(False), facts)
                if rest is not None and buffer == view.buffer:
                    return (*block[:place], *without_zero_fills(rest, facts))
    return block


def _overwriting(
    block: ir.Block, sums: ir.Buffer, later: ir.Expr, facts: ir.Facts
) -> ir.Block | None:
    """`block` with its first use of `sums` adding only if `later`; None if that is no wgmma."""
    place = next((n for n, s in enumerate(block) if sums in nests.buffers_in((s,))), None)
    if place is None:
        return None
    stmt = block[place]
    changed: ir.Stmt | None = None
    if isinstance(stmt, ir.For) and facts.bounds(stmt.extent)[0] >= 1:
        body = _overwriting(stmt.body, sums, later | ir.op("lt", 0, stmt.var), facts)
        changed = walk.replace(stmt, body=body) if body else None
    elif isinstance(stmt, ir.Call) and nests.is_call(stmt, "wgmma"):
        named = nests.operands(stmt)
        whole = sorted(named["d"].extents) == sorted(n for n in sums.extents if n > 1)
        if named["d"].buffer == sums and whole and "accumulate" not in named:
            changed = nests.reselected(stmt, accumulate=later)
    return (*block[:place], changed, *block[place + 1 :]) if changed else None
