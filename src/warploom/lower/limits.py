"""What a program asks of the hardware, against what the target has."""

from collections.abc import Iterator

from warploom import ir
from warploom.errors import TargetError
from warploom.ir import walk
from warploom.isa.targets import Target
from warploom.lower.layouts import size_bytes

MAX_THREADS = 1024
MAX_CLUSTER = 16
MAX_REGISTERS = 255
SM_REGISTERS = 65536

_CLUSTERS = ir.Needs("sm_90", (7, 8))


def check_target(proc: ir.Proc, target: Target, shared_bytes: int) -> None:
    grid = proc.grid
    assert grid is not None
    for what, needs, source in _demands(proc, grid, target):
        if lack := target.lack(needs):
            message = f"{what} needs {lack}, and the target is {target}."
            raise TargetError(ir.located(message, source))
    target.check_version()
    for count, what, limit in [
        (grid.threads, "threads in a block", MAX_THREADS),
        (grid.cluster, "blocks in a cluster", MAX_CLUSTER),
        (shared_bytes, "bytes of shared memory", target.shared_bytes),
    ]:
        if count > limit:
            raise TargetError(f"`{proc.name}` needs {count} {what}; {target.chip} has {limit}.")
    _check_registers(proc, grid)


def launch_registers(grid: ir.Grid) -> int:
    """The most registers that a thread can start with. An SM's warps get them in fours."""
    warps = -(-grid.threads // 32) * grid.blocks_per_sm
    return min(MAX_REGISTERS, SM_REGISTERS // (-(-warps // 4) * 128) // 8 * 8)


def _demands(
    proc: ir.Proc, grid: ir.Grid, target: Target
) -> Iterator[tuple[str, ir.Needs, ir.Source | None]]:
    fp8 = ir.Needs("sm_89", (7, 8) if target.capability >= (9, 0) else (8, 1))
    stmts = list(walk.statements(proc.body))
    calls = [(s.callee, s.source) for s in stmts if isinstance(s, ir.Call)]
    demands = [(c, source) for c, source in calls if isinstance(c, ir.Instr)]
    # Data movement and products first: they are why the barriers around them are there.
    for instr, source in sorted(demands, key=lambda demand: demand[0].effect is not None):
        yield instr.name, instr.needs, source
    for stmt in stmts:
        if isinstance(stmt, ir.Role) and stmt.registers is not None:
            yield "setting a role's registers", ir.Needs("sm_90a", (8, 0)), stmt.source
        if isinstance(stmt, ir.Store) and stmt.reduce and stmt.buffer.dtype.is_fp8:
            yield "converting FP8", fp8, stmt.source
        for node in (n for expr in walk.own_exprs(stmt) for n in walk.subexprs(expr)):
            match node:
                case ir.Op("cast", (value,), dtype) if dtype.is_fp8 or value.dtype.is_fp8:
                    yield "converting FP8", fp8, stmt.source
    if grid.cluster > 1:
        yield "a cluster", _CLUSTERS, None
    if grid.dependent:
        yield "a dependent launch", _CLUSTERS, None


def _check_registers(proc: ir.Proc, grid: ir.Grid) -> None:
    start = launch_registers(grid)
    held = [start] * -(-grid.threads // 128)
    last: ir.Source | None = None
    for stmt in proc.body:
        most = start
        if isinstance(stmt, ir.Role) and stmt.registers is not None:
            most, last = stmt.registers, stmt.source
            if most % 8 or not 24 <= most <= 256:
                message = f"a role's registers are a multiple of 8 from 24 to 256, not {most}."
                raise TargetError(ir.located(message, last))
            for group in range(stmt.warps.start // 4, stmt.warps.stop // 4):
                held[group] = most
        for alloc in walk.statements((stmt,)):
            if isinstance(alloc, ir.Alloc) and alloc.buffer.space == "fragment":
                needed = size_bytes(alloc.buffer) // 4
                limit = MAX_REGISTERS if alloc is stmt and _moves_registers(proc) else most
                if needed >= limit:
                    message = (
                        f"`{alloc.buffer.name}` takes {needed} registers of each thread, which "
                        f"has {min(limit, MAX_REGISTERS)} for everything. Use a smaller tile."
                    )
                    raise TargetError(ir.located(message, alloc.source))
    if sum(held) > start * len(held):
        message = (
            f"the warpgroups ask for {' + '.join(map(str, held))} registers a thread, and a block "
            f"of {grid.threads} threads has {start * len(held)} to share among them."
        )
        raise TargetError(ir.located(message, last))


def _moves_registers(proc: ir.Proc) -> bool:
    return any(isinstance(stmt, ir.Role) and stmt.registers for stmt in proc.body)
