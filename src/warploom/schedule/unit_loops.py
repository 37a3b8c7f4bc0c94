"""`squeeze`: removes loops that run once, such as those that moving a nest leaves behind."""

from warploom import ir
from warploom.ir import walk
from warploom.schedule import tree


def squeeze(proc: ir.Proc, *names: str) -> ir.Proc:
    for name in names:
        loop, _ = tree.find_loop(proc, name)
        if loop.extent != ir.Const(1) or loop.kind not in ("serial", "unroll"):
            tree.refuse(
                f"squeeze `{name}`: it is a {loop.kind} loop of {ir.print_expr(loop.extent)}",
                loop,
                "Name a loop that runs once, and is not bound.",
            )
        proc = tree.replaced(proc, loop, walk.substitute(loop.body, {loop.var: ir.Const(0)}))
    return proc
