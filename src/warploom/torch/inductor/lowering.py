"""Having Inductor call our operators through a `LaunchSite`, in place of PyTorch's dispatcher."""

from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx import Graph
from torch.utils._pytree import tree_leaves, tree_map_only

from warploom.calls.torch_ops import DEFINED

_MARK = "warploom_direct"

_registered: set[Any] = set()


def launch_directly(graph: Graph) -> None:
    """Marks the graph. One that never met our pass keeps Inductor's own way of calling us."""
    graph.owning_module.meta[_MARK] = True
    for op in DEFINED.values():
        if op.one_call:
            _register(op.op)


def _register(op: Any) -> None:
    if op in _registered:
        return
    _registered.add(op)
    exact = torch.Tag.needs_exact_strides in op.tags
    lowering.make_fallback(op, lowering.constrain_to_fake_tensors if exact else None, warn=False)
    through_dispatcher = lowering.lowerings[op]

    def lower(*args: Any, **kwargs: Any) -> Any:
        is_python = not (V.graph.cpp_wrapper or V.graph.fx_wrapper)
        if not (is_python and V.graph.module.meta.get(_MARK)):
            return through_dispatcher(*args, **kwargs)
        results = _DirectCall.create(op, *DEFINED[op].bind(*args, **kwargs))
        for result in tree_leaves(results):
            if isinstance(result, ir.MultiOutput):
                result.skip_size_stride_alignment_checks = True  # our fakes are exact
        return tree_map_only(ir.IRNode, ir.TensorBox.create, results)

    lowering.lowerings[op] = lower


class _DirectCall(ir.FallbackKernel):
    def codegen(self, wrapper: Any) -> None:
        op = DEFINED[self.op_overload]
        arguments, _ = self.unflatten_args(self.inputs, self.constant_args)
        varying = [position for position, each in enumerate(arguments) if _varies(each)]
        site = f"warploom_{self.get_name()}"
        wrapper.add_import_once("from warploom.torch.sites import LaunchSite")
        wrapper.header.writeline(f"{site} = LaunchSite({op.name!r}, {varying})")
        self.python_kernel_name = f"{site}.call"
        super().codegen(wrapper)


def _varies(argument: Any) -> bool:
    if isinstance(argument, list | tuple):
        return any(map(_varies, argument))
    if isinstance(argument, ir.IRNode):
        return _varies([*argument.get_size(), *argument.get_stride()])
    if isinstance(argument, torch.SymInt | torch.SymFloat | torch.SymBool):
        return True
    return isinstance(argument, sympy.Basic) and bool(argument.free_symbols)
