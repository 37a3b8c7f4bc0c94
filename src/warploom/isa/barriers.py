"""Barriers, mbarriers, fences and flags: the instructions that order others."""

import functools
from typing import Any

from warploom import ir
from warploom.errors import Error
from warploom.ir.dtypes import i32, mbarrier
from warploom.isa.declare import Instruction, Selection, control, require_views

HOPPER = ir.Needs("sm_90", (8, 0))
_CLUSTERS = ir.Needs("sm_90", (7, 8))
MAX_MBARRIER_COUNT = 2**20 - 1

_control = functools.cache(control)


def barrier_port(remote: bool = False, name: str = "barrier") -> ir.Port:
    return ir.Port(name, mbarrier, ("shared",), writes=True, alignment_bytes=8, remote=remote)


def in_cluster(name: str) -> str:
    """PTX that declares the register `name`, the cluster address of the remote port `name`."""
    return f".reg .b32 {name}; mapa.shared::cluster.u32 {name}, ${name}, ${name}_rank;"


@Instruction
def sync_threads() -> Selection:
    """Waits for every thread of the block, and orders their memory accesses."""
    return _control("sync_threads", "barrier.sync 0;", unit="warp"), ()


@Instruction
def sync_warp() -> Selection:
    """Waits for every lane of the warp, and orders their memory accesses."""
    return _control("sync_warp", "bar.warp.sync 0xffffffff;", unit="warp"), ()


@Instruction
def barrier_sync(number: Any, threads: Any) -> Selection:
    """Waits at named barrier `number`, from 1 to 15, until `threads` threads have arrived."""
    return _named("barrier_sync", "barrier.sync", number, threads)


@Instruction
def barrier_arrive(number: Any, threads: Any) -> Selection:
    """Arrives at a named barrier and goes on."""
    return _named("barrier_arrive", "barrier.arrive", number, threads)


def _named(name: str, opcode: str, number: Any, threads: Any) -> Selection:
    _require_within("a named barrier's number", number, 1, 15)
    if _require_within("a named barrier's thread count", threads, 32, 1024) % 32:
        raise Error(f"a named barrier counts whole warps, and {threads} threads are not.")
    ports = ir.Port("number", i32), ir.Port("threads", i32)
    return _control(name, f"{opcode} $number, $threads;", *ports, unit="warp"), (number, threads)


@Instruction
def cluster_arrive(relaxed: bool = False) -> Selection:
    """Arrives at the cluster's barrier. A `relaxed` arrival publishes no memory accesses."""
    return _cluster_arrive(bool(relaxed)), ()


@functools.cache
def _cluster_arrive(relaxed: bool) -> ir.Instr:
    return control(
        "cluster_arrive",
        f"barrier.cluster.arrive{'.relaxed' * relaxed};",
        options={"relaxed": True} if relaxed else {},
        unit="warp",
        needs=HOPPER if relaxed else _CLUSTERS,
    )


@Instruction
def cluster_wait() -> Selection:
    """Waits until every thread of the cluster has arrived or exited."""
    return _control("cluster_wait", "barrier.cluster.wait;", unit="warp", needs=_CLUSTERS), ()


def cluster_sync(relaxed: bool = False) -> None:
    """`cluster_arrive`, then `cluster_wait`."""
    cluster_arrive(relaxed)
    cluster_wait()


@Instruction
def mbarrier_init(barrier: Any, count: Any) -> Selection:
    """Each phase then completes after `count` arrivals, once its expected bytes have come."""
    _require_within("an mbarrier's count", count, 1, MAX_MBARRIER_COUNT)
    template = "mbarrier.init.shared.b64 [$barrier], $count;"
    return _control("mbarrier_init", template, barrier_port(), ir.Port("count", i32)), (
        barrier,
        count,
    )


@Instruction
def mbarrier_arrive(barrier: Any, expect_bytes: Any = None, scope: str = "block") -> Selection:
    """One arrival for each thread that runs it, after adding `expect_bytes` to the phase.

    Another block's barrier is `barrier.at(rank)`. Data that this thread wrote is published to
    other blocks only with the scope "cluster"; freeing a slot that it has read needs none.
    """
    require_views("mbarrier_arrive", barrier=barrier)
    instr = _arrive(barrier.rank is not None, expect_bytes is not None, _checked(scope))
    if expect_bytes is None:
        return instr, (barrier,)
    _require_within("an mbarrier's byte count", expect_bytes, 0, MAX_MBARRIER_COUNT)
    return instr, (barrier, expect_bytes)


@functools.cache
def _arrive(remote: bool, expects: bool, scope: str) -> ir.Instr:
    opcode = "mbarrier.arrive" + ".expect_tx" * expects + ".release.cluster" * (scope == "cluster")
    count = ", $expect_bytes" * expects
    template = f"{opcode}.shared.b64 _, [$barrier]{count};"
    if remote:
        template = (
            f"{{ {in_cluster('barrier')}\n{opcode}.shared::cluster.b64 _, [barrier]{count}; }}"
        )
    portable = not (remote or expects or scope == "cluster")
    return control(
        "mbarrier_arrive",
        template,
        barrier_port(remote),
        *[ir.Port("expect_bytes", i32, keyword=True)] * expects,
        options={"scope": scope} if scope == "cluster" else {},
        needs=ir.Needs("sm_80", (7, 1)) if portable else HOPPER,
    )


@Instruction
def mbarrier_wait(barrier: Any, parity: Any, scope: str = "block") -> Selection:
    """Waits until the phase of this parity has completed. A new barrier passes parity 1.

    The scope "cluster" is needed to see what threads of other blocks published.
    """
    _require_within("a phase's parity", parity, 0, 1)
    return _wait(_checked(scope)), (barrier, parity)


@functools.cache
def _wait(scope: str) -> ir.Instr:
    order = ".acquire.cluster" * (scope == "cluster")
    template = (
        "{ .reg .pred done;\n"
        f"again: mbarrier.try_wait.parity{order}.shared.b64 done, [$barrier], $parity;\n"
        "@!done bra again; }"
    )
    return control(
        "mbarrier_wait",
        template,
        barrier_port(),
        ir.Port("parity", i32),
        options={"scope": scope} if order else {},
        needs=HOPPER if order else _CLUSTERS,
    )


@Instruction
def fence_mbarrier_init() -> Selection:
    """Lets a relaxed cluster barrier publish this thread's `mbarrier_init`s to other blocks."""
    return _control("fence_mbarrier_init", "fence.mbarrier_init.release.cluster;", needs=HOPPER), ()


@Instruction
def fence_proxy_async(space: str = "shared") -> Selection:
    """Orders this thread's plain writes to `space` before later accesses by TMA and wgmma."""
    if space not in ("shared", "global"):
        raise Error(f"a proxy fence covers 'shared' or 'global' memory, not {space!r}.")
    return _proxy_fence(space), ()


@functools.cache
def _proxy_fence(space: str) -> ir.Instr:
    template = f"fence.proxy.async.{'shared::cta' if space == 'shared' else space};"
    options = {} if space == "shared" else {"space": space}
    return control("fence_proxy_async", template, options=options, needs=HOPPER)


@Instruction
def schedule_barrier() -> Selection:
    """The assembler moves no instruction across this one, which does nothing else.

    Without it, ptxas lifts a `wgmma_wait` above arithmetic that was meant to overlap the product.
    """
    # PTX has no such instruction, but ptxas keeps a profiler's event in its place.
    return _control("schedule_barrier", "pmevent 0;"), ()


@Instruction
def wait_for_previous_kernel() -> Selection:
    """In a dependent launch, waits until the kernel before has ended and its writes are seen."""
    return _control("wait_for_previous_kernel", "griddepcontrol.wait;", needs=_CLUSTERS), ()


@Instruction
def let_next_kernel_start() -> Selection:
    """Once every block has run this, a dependent launch that follows may begin."""
    template = "griddepcontrol.launch_dependents;"
    return _control("let_next_kernel_start", template, needs=_CLUSTERS), ()


@Instruction
def flag_set(flag: Any, value: Any) -> Selection:
    """Stores to an i32 in global memory, publishing all that is ordered before this thread."""
    ports = ir.Port("flag", i32, ("global",), reads=False, writes=True), ir.Port("value", i32)
    template = "st.release.gpu.global.b32 [$flag], $value;"
    return _control("flag_set", template, *ports, scope="device"), (flag, value)


@Instruction
def flag_wait(flag: Any, value: Any, at_least: bool = False) -> Selection:
    """Spins until the flag equals `value`, or is `at_least` that, and acquires it.

    It then sees what `flag_set` or the atomic updates up to that value published. Wait only for a
    block that is known to have started, such as one that has drawn an earlier ticket.
    """
    return _flag_wait(bool(at_least)), (flag, value)


@functools.cache
def _flag_wait(at_least: bool) -> ir.Instr:
    template = (
        "{ .reg .pred done; .reg .b32 seen;\n"
        "again: ld.acquire.gpu.global.b32 seen, [$flag];\n"
        f"setp.{'ge.s32' if at_least else 'eq.b32'} done, seen, $value; @!done bra again; }}"
    )
    ports = ir.Port("flag", i32, ("global",)), ir.Port("value", i32)
    options = {"at_least": True} if at_least else {}
    return control("flag_wait", template, *ports, options=options, scope="device")


def _checked(scope: str) -> str:
    if scope not in ("block", "cluster"):
        raise Error(f"an mbarrier's scope is 'block' or 'cluster', not {scope!r}.")
    return scope


def _require_within(what: str, value: Any, low: int, high: int) -> int:
    """Checks a value that is fixed, and returns it; 0 for one that is not."""
    value = value.value if isinstance(value, ir.Const) else value
    if not isinstance(value, int):
        return 0
    if not low <= value <= high:
        raise Error(f"{what} is from {low} to {high}, not {value}.")
    return value
