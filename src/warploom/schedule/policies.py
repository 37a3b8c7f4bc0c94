"""`cache_policy`: tells L2 how long to keep an array's lines. No result can depend on it."""

from warploom import ir, isa
from warploom.errors import Error, ScheduleError
from warploom.ir import walk
from warploom.ir.dtypes import u64
from warploom.schedule import tree
from warploom.schedule.pipelining import nests

_HINTED = ("tma_load", "tma_load_im2col", "tma_store", "cp_async", "copy")


def cache_policy(proc: ir.Proc, buffer: str, priority: str, fraction: float = 1.0) -> ir.Proc:
    array = tree.find_buffer(proc, buffer)
    if array.space != "global":
        raise ScheduleError(f"`{buffer}` is {array.space}, and only global memory passes L2.")
    taken = walk.names(proc)
    hinted = False

    def rule(stmt: ir.Stmt) -> ir.Block:
        nonlocal hinted
        if not nests.is_call(stmt, *_HINTED) or array not in nests.buffers_in((stmt,)):
            return (stmt,)
        assert isinstance(stmt, ir.Call)
        if "policy" in nests.operands(stmt):
            raise ScheduleError(ir.located(f"`{buffer}` has a policy already.", stmt.source))
        hinted = True
        # Made at each use, so that it holds no registers in between; the compiler hoists it.
        policy = ir.Buffer(walk.fresh_name(f"{buffer}_policy", taken), u64, (), "local")
        try:
            create = isa.create_policy.select(ir.View.whole(policy), priority, fraction)
        except Error as error:
            raise ScheduleError(f"cannot give `{buffer}` this policy: {error}") from None
        return ir.Alloc(policy), create, nests.reselected(stmt, policy=ir.Load(policy, ()))

    body = walk.rewrite(proc.body, rule)
    if not hinted:
        raise ScheduleError(
            f"no instruction that takes a policy moves `{buffer}`. Apply cache_policy after "
            "`pipeline`, or after tensorizing a copy onto TMA, isa.cp_async or isa.copy."
        )
    return walk.replace(proc, body=body)
