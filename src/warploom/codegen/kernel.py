"""Prints a kernel: its signature, its statements and its calls of instructions."""

import dataclasses
import re
import string
from collections.abc import Iterator, Sequence

from warploom import ir
from warploom.codegen.accumulators import raw_reads
from warploom.codegen.expressions import Expressions
from warploom.codegen.helpers import AsmOperand, Helpers
from warploom.codegen.hoisting import hoist_divisions
from warploom.codegen.predication import predicate_calls
from warploom.codegen.refills import fenced_statements
from warploom.codegen.spelling import TYPEDEFS, Identifiers, c_type, quoted
from warploom.errors import TargetError
from warploom.ir import walk
from warploom.ir.collector import collector_paused
from warploom.ir.dtypes import boolean
from warploom.ir.instr import AssemblyOperand
from warploom.ir.simplify import linear
from warploom.lower import Lowered
from warploom.lower.calls import tensor_maps
from warploom.lower.layouts import size_bytes
from warploom.lower.limits import launch_registers
from warploom.lower.shared import BASE_ALIGNMENT_BYTES

MAX_LOCAL_BYTES = 512 << 10

Line = tuple[int, str, ir.Source | None]  # depth, text, and the Python line that it came from


@collector_paused()
def emit(lowered: Lowered) -> str:
    """The CUDA C++ of one kernel. `#line` ties each statement to its Python source."""
    proc = predicate_calls(hoist_divisions(lowered.proc))
    return _Printer(dataclasses.replace(lowered, proc=proc)).module()


class _Printer:
    def __init__(self, lowered: Lowered) -> None:
        assert lowered.proc.grid is not None
        self.lowered, self.proc, self.grid = lowered, lowered.proc, lowered.proc.grid
        self.names, self.helpers = Identifiers(), Helpers()
        self.exprs = Expressions(lowered, self.names, self.helpers)
        for param in (*self.proc.params, *self.proc.sizes):
            self.names.of(param.name)
        self.maps = {m: self.names.fresh(f"{m.buffer.name}_map") for m in tensor_maps(self.proc)}
        self.registers = dict.fromkeys(range(32), launch_registers(self.grid))  # by warp
        self.asynchronous = _wgmma_fragments(self.proc)
        self.raw_reads, self.fenced = raw_reads(self.proc), fenced_statements(self.proc)
        self.lines: list[Line] = []

    def module(self) -> str:
        self.block(self.proc.body, 1, ())
        prologue = [f"  {line}" for line in self.prologue()]
        types = [f"typedef {base} {', '.join(names)};" for base, names in TYPEDEFS.items()]
        if self.maps:
            types.append("struct __align__(64) TensorMap { u64 opaque[16]; };")
        helpers = ["namespace wl {", *self.helpers.definitions(), "}  // namespace wl"]
        kernel = [*self.signature(), *prologue, *_with_line_marks(self.lines), "}"]
        return "\n\n".join(["\n".join(types), *helpers, "\n".join(kernel)]) + "\n"

    def signature(self) -> list[str]:
        grid, written = self.grid, walk.written(self.proc.body)
        params = [f"const __grid_constant__ TensorMap {name}" for name in self.maps.values()]
        for param in (*self.proc.params, *self.proc.sizes):
            kind = c_type(param.dtype)
            if isinstance(param, ir.Buffer):
                # With __restrict__, the compiler could move a load above griddepcontrol.wait.
                restricted = "" if grid.dependent else " __restrict__"
                kind = f"{kind}*" if param in written else f"const {kind}*{restricted}"
            params.append(f"{kind} {self.names.of(param.name)}")
        head = f'extern "C" __global__ void __launch_bounds__({grid.threads}, {grid.blocks_per_sm})'
        if grid.cluster > 1:
            head += f" __cluster_dims__({grid.cluster}, 1, 1)"
        return [head, f"{self.lowered.launch.entry}(\n    " + ",\n    ".join(params) + ") {"]

    def prologue(self) -> Iterator[str]:
        if self.lowered.shared_offsets:
            yield f"extern __shared__ __align__({BASE_ALIGNMENT_BYTES}) char shared_memory[];"
            yield "const int shared_base = __cvta_generic_to_shared(shared_memory);"
        # The shuffle tells the assembler that a warp's lanes agree, so it uses uniform registers.
        uniform = "__shfl_sync(~0u, threadIdx.x / 32, 0)"
        values = {
            "thread_index": "threadIdx.x",
            "warp_index": "threadIdx.x / 32" if self.grid.threads % 32 else uniform,
            "lane_index": "threadIdx.x % 32",
        }
        if "cluster_rank" in self.exprs.positions:
            values["cluster_rank"] = f"{self.helpers.library('rank_in_cluster')}()"
        yield from (f"const int {n} = {v};" for n, v in values.items() if n in self.exprs.positions)

    def block(self, block: ir.Block, depth: int, pinned: tuple[ir.Buffer, ...]) -> None:
        """`pinned` are the fragments in scope that wgmma uses while the thread runs on."""
        busy: set[int] = set()  # the warps of the roles just before
        for stmt in block:

            def say(text: str, stmt: ir.Stmt = stmt) -> None:
                self.lines.append((depth, text, stmt.source))

            self.exprs.raw = self.raw_reads.get(id(stmt), ())
            if id(stmt) in self.fenced:
                say('asm volatile("fence.proxy.async.shared::cta;" ::: "memory");')
            if not isinstance(stmt, ir.Role):
                busy = set()
            match stmt:
                case ir.For(var, extent, body, kind):
                    if kind == "unroll" or _stays_rolled(body):
                        self.lines.append(
                            (depth, f"#pragma unroll{' 1' * (kind != 'unroll')}", None)
                        )
                    say(self.loop_header(self.names.of(var.name), extent))
                    self.nested(body, depth, pinned)
                case ir.While(condition, body):
                    say(f"while ({self.exprs.text(condition)}) {{")
                    self.nested(body, depth, pinned)
                case ir.If(condition, body, otherwise):
                    say(f"if ({self.exprs.text(condition)}) {{")
                    self.nested(body, depth, pinned, "} else {" if otherwise else "}")
                    if otherwise:
                        self.nested(otherwise, depth, pinned)
                case ir.Role(_, warps, body):
                    # Chain roles with `else`, so the compiler sees that they exclude each other and
                    # reuses one's registers in the next.
                    chained = bool(busy) and busy.isdisjoint(warps)
                    busy = {*warps, *(busy if chained else ())}
                    say(f"{'else ' * chained}{self.role_header(stmt)}")
                    self.lines += [(depth + 1, t, stmt.source) for t in self.move_registers(stmt)]
                    self.nested(body, depth, pinned)
                case ir.Let(var, value):
                    name = self.names.of(var.name)
                    say(f"const {c_type(var.dtype)} {name} = {self.exprs.text(value)};")
                case ir.Alloc(buffer):
                    self.lines += [(depth, text, None) for text in self.declarations(stmt)]
                    pinned += (buffer,) * (buffer.name in self.asynchronous)
                case ir.Store(buffer, indices, value, reduce):
                    if reduce:
                        combined = ir.op(reduce, ir.Load(buffer, indices), value)
                        value = ir.cast(combined, buffer.dtype)
                    say(self.exprs.assignment(buffer, indices, value))
                case ir.Call():
                    for text in self.call(stmt, pinned):
                        say(text)

    def nested(
        self, body: ir.Block, depth: int, pinned: tuple[ir.Buffer, ...], end: str = "}"
    ) -> None:
        self.block(body, depth + 1, pinned)
        self.lines.append((depth, end, None))

    def loop_header(self, name: str, extent: ir.Expr) -> str:
        if isinstance(extent, ir.Const | ir.Var):
            return f"for (int {name} = 0; {name} < {self.exprs.text(extent)}; ++{name}) {{"
        end = self.names.fresh(f"{name}_end")
        return (
            f"for (int {name} = 0, {end} = {self.exprs.text(extent)}; {name} < {end}; ++{name}) {{"
        )

    def role_header(self, role: ir.Role) -> str:
        warp = ir.op("warp_index")
        inside = ir.op("le", role.warps.start, warp) & ir.op("lt", warp, role.warps.stop)
        return f"if ({self.exprs.text(inside)}) {{  // {quoted(role.name)}"

    def move_registers(self, role: ir.Role) -> Iterator[str]:
        held = self.registers[role.warps.start]
        if role.registers not in (None, held):
            assert role.registers is not None
            self.registers |= dict.fromkeys(role.warps, role.registers)
            direction = "inc" if role.registers > held else "dec"
            yield f'asm volatile("setmaxnreg.{direction}.sync.aligned.u32 {role.registers};");'

    def declarations(self, alloc: ir.Alloc) -> Iterator[str]:
        buffer = alloc.buffer
        if buffer.space == "shared":
            offset, kind = self.lowered.shared_offsets[buffer.name], c_type(buffer.dtype)
            yield f"const int {self.names.of(f'{buffer.name} address')} = shared_base + {offset};"
            if buffer.dtype.kind != "barrier":
                name = self.names.of(buffer.name)
                yield f"{kind}* const {name} = ({kind}*)(shared_memory + {offset});"
        elif not buffer.over:
            if size_bytes(buffer) > MAX_LOCAL_BYTES:
                message = (
                    f"`{buffer.name}` is {size_bytes(buffer)} bytes in each thread, and the limit "
                    f"is {MAX_LOCAL_BYTES}. Pass it as an argument, or compute it in pieces."
                )
                raise TargetError(ir.located(message, alloc.source))
            name, held = self.exprs.storage(buffer)
            # A packed element is merged into its register, which must hold something by then.
            zeroed = " = {}" * (held != buffer.dtype)
            yield f"{c_type(held)} {name}[{-(-size_bytes(buffer) // held.size_bytes)}]{zeroed};"

    def call(self, call: ir.Call, pinned: tuple[ir.Buffer, ...]) -> Iterator[str]:
        instr = call.callee
        assert isinstance(instr, ir.Instr)
        if instr.effect == "printf":
            values = [self.exprs.text(arg) for arg in call.args if not isinstance(arg, ir.View)]
            yield f"printf({', '.join([quoted(str(instr.options['format'])), *values])});"
        if instr.effect == "fail":  # its arguments: the message, file, line, function, char's size
            yield f'__assertfail({quoted(str(instr.options["format"]))}, "warploom", 0, "", 1);'
        # C++ cannot see that wgmma uses registers between its fence and its wait.
        if instr.effect in ("wgmma_fence", "schedule_barrier"):
            yield from map(self.pin, pinned)
        hint = "_".join(re.findall("[A-Za-z0-9]+", instr.name.removeprefix("isa.")))
        hint = hint if instr.name.startswith("isa.") else f"user_{hint}"
        for part in call.assembly:
            names = string.Template(part.template).get_identifiers()
            operands = [self.operand(name, part.operands[name]) for name in names]
            slots = [slot for slot, _ in operands]
            function = self.helpers.assembly(hint, part.template, slots, _qualifier(call))
            yield f"{function}({', '.join(text for _, text in operands)});"
        if instr.effect == "wgmma_wait":
            yield from map(self.pin, pinned)

    def pin(self, buffer: ir.Buffer) -> str:
        name, held = self.exprs.storage(buffer)
        slot = AsmOperand(
            "registers", c_type(held), tuple(range(size_bytes(buffer) // 4)), True, True
        )
        return f"{self.helpers.assembly('pin', '', [slot], 'memory')}({name});"

    def operand(self, name: str, operand: AssemblyOperand) -> tuple[AsmOperand, str]:
        if isinstance(operand, ir.TensorMap):
            return AsmOperand(name, "u64"), f"u64(&{self.maps[operand]})"
        if not isinstance(operand, ir.Registers):
            dtype = operand.dtype
            kind = "int" if dtype is boolean else "u16" if dtype.size_bytes < 4 else c_type(dtype)
            return AsmOperand(name, kind), self.exprs.text(operand)
        array, held = self.exprs.storage(operand.buffer)
        first = operand.words[0]
        terms, offset = linear(first)
        places = [linear(word) for word in operand.words]
        assert all(place[0] == terms for place in places), "an operand's registers move together"
        words = tuple(constant - offset for _, constant in places)
        start = array if first == ir.Const(0) else f"&{array}[{self.exprs.text(first)}]"
        return AsmOperand(name, c_type(held), words, operand.reads, operand.writes), start


def _qualifier(call: ir.Call) -> str:
    assert isinstance(call.callee, ir.Instr)
    if call.callee.effect or any(v.buffer.space in ("global", "shared") for v in walk.views(call)):
        return "memory"
    return "pure" if call.callee.unit == "thread" and walk.written((call,)) else "volatile"


def _stays_rolled(block: ir.Block) -> bool:
    """Unrolling a loop that waits at barriers, or prefetches, only makes it longer."""
    calls = (stmt.callee for stmt in walk.statements(block) if isinstance(stmt, ir.Call))
    return any(isinstance(c, ir.Instr) and c.effect is not None for c in calls)


def _wgmma_fragments(proc: ir.Proc) -> set[str]:
    return {
        view.buffer.name
        for call in walk.statements(proc.body)
        if isinstance(call, ir.Call) and getattr(call.callee, "completion", "") == "wgmma_group"
        for view in walk.views(call)
        if view.buffer.space == "fragment"
    }


def _with_line_marks(lines: Sequence[Line]) -> Iterator[str]:
    file, number = None, 0
    for place, (depth, text, source) in enumerate(lines):
        early = 0
        if text.startswith("#pragma"):  # which must stay next to its loop
            source, early = lines[place + 1][2], 1
        if source and source.line > early and (source.file, source.line - early) != (file, number):
            path = source.file.replace('"', "?")  # PTX has no way to write a quote in a file's name
            name = f" {quoted(path)}" * (source.file != file)
            file, number = source.file, source.line - early
            yield f"#line {number}{name}"
        yield "  " * depth + text
        number += 1
