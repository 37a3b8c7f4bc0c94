"""Where each shared buffer lies in the block's one allocation."""

from warploom import ir
from warploom.ir import walk
from warploom.lower.layouts import size_bytes

BASE_ALIGNMENT_BYTES = 1024  # eight lines of the widest swizzle


def plan_shared(proc: ir.Proc) -> tuple[dict[str, int], int]:
    """Each buffer's offset, and the total, in bytes. Only buffers declared `over` overlap."""
    groups: dict[str, list[ir.Buffer]] = {}
    roots: dict[str, str] = {}
    for stmt in walk.statements(proc.body):
        if isinstance(stmt, ir.Alloc) and stmt.buffer.space == "shared":
            buffer = stmt.buffer
            roots[buffer.name] = roots[buffer.over] if buffer.over else buffer.name
            groups.setdefault(roots[buffer.name], []).append(buffer)

    offsets: dict[str, int] = {}
    end = 0
    # The strictest first, so that little is lost to padding.
    for group in sorted(groups.values(), key=_alignment_bytes, reverse=True):
        start = end + -end % _alignment_bytes(group)
        offsets |= {buffer.name: start for buffer in group}
        end = start + max(map(size_bytes, group))
    return offsets, end


def _alignment_bytes(group: list[ir.Buffer]) -> int:
    """A swizzle repeats every eight lines, and TMA wants 128 bytes."""
    if all(buffer.dtype.kind == "barrier" for buffer in group):
        return 8
    return max(128, *(8 * buffer.layout.swizzle_bytes for buffer in group if buffer.layout))
