"""`kernel_op`: a user's kernel as a PyTorch custom operator."""

import hashlib
import inspect
import itertools
import marshal
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from warploom.calls.torch_ops import DEFINED, Arguments, Gradient, Gradients, TorchOp
from warploom.errors import Error, a_type
from warploom.ir import DType
from warploom.lang.tracer import KernelFunction
from warploom.torch.specializing import Specializations

Output = str | Callable[..., Tensor]

_SCHEMA_TYPES = {bool: "bool", int: "int", float: "float", str: "str"}


def kernel_op(
    kernel: KernelFunction,
    outputs: Mapping[str, Output],
    *,
    backward: "KernelFunction | KernelOp | None" = None,
    dynamic: Mapping[str, int | Sequence[int]] | None = None,
    space: Mapping[str, Iterable[Any]] | None = None,
    schedule: Callable[..., Any] | None = None,
) -> "KernelOp":
    """A PyTorch operator that runs `kernel`, traced for each type, shape and layout that it gets.

    `outputs` names the arrays that the kernel writes. Each is like the input that it names, or is
    what a function makes from the inputs that its parameters name. The operator takes the kernel's
    other arguments, and returns the outputs.

    `backward` is a kernel that takes, by name, any of those inputs and outputs and `grad_OUTPUT`,
    and writes `grad_INPUT`. `dynamic` gives an array's dimensions whose sizes compile nothing new.
    `space` lists values to tune over, for the kernel's keyword-only parameters and for those of
    `schedule(start, ...)`, which schedules a kernel that is written as loops.
    """
    if not isinstance(kernel, KernelFunction):
        raise Error(f"kernel_op takes a function marked @wl.kernel, not {a_type(kernel)}.")
    if not isinstance(outputs, Mapping) or not outputs:
        raise Error('outputs names each array that the kernel writes, as in {"y": "x"}.')
    return KernelOp(kernel, outputs, backward, dynamic or {}, space or {}, schedule)


class KernelOp:
    """What `kernel_op` returns. `op` is the custom operator that a call of it makes."""

    def __init__(
        self,
        kernel: KernelFunction,
        outputs: Mapping[str, Output],
        backward: "KernelFunction | KernelOp | None",
        dynamic: Mapping[str, int | Sequence[int]],
        space: Mapping[str, Iterable[Any]],
        schedule: Callable[..., Any] | None,
    ) -> None:
        self.name, self.outputs = kernel.name, dict(outputs)
        parameters = inspect.signature(kernel.function).parameters
        types = {
            name: kind
            for name, parameter in parameters.items()
            if name not in outputs and name not in space and (kind := _type_of(kernel, parameter))
        }
        self.inputs = tuple(types)
        self._arrays = tuple(name for name, kind in types.items() if kind.startswith("Tensor"))
        self._defaults = {
            name: parameters[name].default
            for name in types
            if parameters[name].default is not inspect.Parameter.empty
        }
        self._require("`outputs`", outputs, parameters)
        self._require("`dynamic`", dynamic, [*self._arrays, *outputs])
        self._makers = [self._maker(name, how) for name, how in outputs.items()]
        self._dynamic = {n: [d] if isinstance(d, int) else list(d) for n, d in dynamic.items()}
        for name, how in outputs.items():
            if isinstance(how, str) and how in self._dynamic:
                self._dynamic.setdefault(name, self._dynamic[how])
        self._kernels = Specializations(kernel, tuple(outputs), self._dynamic, space, schedule)
        self._backward = None if backward is None else self._as_backward(backward)

        arguments = ", ".join(f"{kind} {name}" for name, kind in types.items())
        results = ", ".join(["Tensor"] * len(outputs))
        self._call = TorchOp(
            f"{self._unique_name(kernel)}({arguments}) -> ({results})",
            self._run,
            lambda *arguments: _one_or_all(self._allocate(self._named(arguments))),
            gradient=Gradient(self._keep, self._gradients),
            exact_strides=True,
            one_call=False,
        )
        self.op = self._call.op

    def __repr__(self) -> str:
        return f"<kernel_op {self.name}({', '.join(self.inputs)}) -> {', '.join(self.outputs)}>"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        given = {**self._defaults, **self._named(arguments), **keywords}
        repeated = any(name in keywords for name in self.inputs[: len(arguments)])
        if repeated or len(arguments) > len(self.inputs) or set(given) != set(self.inputs):
            raise Error(f"`{self.name}` takes each of these once: {', '.join(self.inputs)}.")
        for name, value in given.items():
            if name in self._arrays and not (value is None or isinstance(value, Tensor)):
                raise Error(
                    f"`{name}` must be a tensor, not {a_type(value)}. If it is a number, annotate "
                    f"the kernel's parameter with its type, as in `{name}: wl.f32`."
                )
            if name not in self._arrays and isinstance(value, Tensor):
                raise Error(f"`{name}` must be a Python value, and it is a tensor.")
        return self._call(*[given[name] for name in self.inputs])

    def _named(self, arguments: Sequence[Any]) -> Arguments:
        return dict(zip(self.inputs, arguments, strict=False))

    def _run(self, *arguments: Any) -> Any:
        given = self._named(arguments)
        results = self._allocate(given)
        self._kernels.run(given | dict(zip(self.outputs, results, strict=True)))
        return _one_or_all(results)

    def _allocate(self, given: Arguments) -> list[Tensor]:
        return [make(given) for make in self._makers]

    def _maker(self, name: str, how: Output) -> Callable[[Arguments], Tensor]:
        if isinstance(how, str):
            self._require(f"outputs[{name!r}]", [how], self._arrays)
            return lambda given: torch.empty_like(given[how])
        if not callable(how):
            raise Error(f"outputs[{name!r}] is an input's name or a function, not {a_type(how)}.")
        wanted = list(inspect.signature(how).parameters)
        self._require(f"the function for `{name}`", wanted, self.inputs)

        def make(given: Arguments) -> Tensor:
            result = how(*[given[each] for each in wanted])
            if not isinstance(result, Tensor):
                raise Error(f"the function for `{name}` returned {a_type(result)}, not a tensor.")
            tensors = (x for x in given.values() if isinstance(x, Tensor))
            if any(torch._C._is_alias_of(result, x) for x in tensors):
                raise Error(f"the function for `{name}` must return a new tensor, not an input.")
            return result

        return make

    def _require(self, what: str, names: Iterable[str], known: Iterable[str]) -> None:
        known = list(known)
        if unknown := [name for name in names if name not in known]:
            raise Error(f"{what} names `{unknown[0]}`, and `{self.name}` has {', '.join(known)}.")

    def _as_backward(self, backward: "KernelFunction | KernelOp") -> "KernelOp":
        if isinstance(backward, KernelFunction):
            names = inspect.signature(backward.function).parameters
            written = [name for name in self._arrays if f"grad_{name}" in names]
            if not written:
                raise Error(f"`{backward.name}` writes no `grad_INPUT` for `{self.name}`.")
            dynamic = self._dynamic | {f"grad_{n}": dims for n, dims in self._dynamic.items()}
            backward = kernel_op(
                backward,
                {f"grad_{name}": _zeros_like(name, names) for name in written},
                dynamic={name: dims for name, dims in dynamic.items() if name in names},
            )
        if not isinstance(backward, KernelOp):
            raise Error(f"`backward` is a kernel or a kernel_op, not {a_type(backward)}.")
        needed = [name for name in backward.inputs if name not in backward._defaults]
        grads = [f"grad_{name}" for name in self.outputs]
        self._require(f"`{backward.name}`", needed, [*self.inputs, *self.outputs, *grads])
        return backward

    def _keep(self, given: Arguments, result: Any, wanted: set[str]) -> Arguments:
        results = dict(zip(self.outputs, _as_list(result), strict=True))
        read = self._backward.inputs if self._backward else ()
        kept = {name: value for name, value in (given | results).items() if name in read}
        return kept | {"results like": [(x.shape, x.dtype, x.device) for x in results.values()]}

    def _gradients(self, kept: Arguments, wanted: set[str], *grads: Tensor | None) -> Gradients:
        backward = self._backward
        if not backward:
            raise Error(f"`{self.name}` has no gradient. Give kernel_op a `backward` kernel.")
        if missing := [name for name in wanted if f"grad_{name}" not in backward.outputs]:
            raise Error(f"`{min(missing)}` needs a gradient, and `{backward.name}` writes none.")
        likes = kept.pop("results like")
        for name, grad, (shape, dtype, device) in zip(self.outputs, grads, likes, strict=True):
            if f"grad_{name}" in backward.inputs:
                # A gradient is often expanded from a sum, and kernels want rows that lie in order.
                kept[f"grad_{name}"] = (
                    torch.zeros(shape, dtype=dtype, device=device)
                    if grad is None
                    else grad.contiguous()
                )
        found = zip(backward.outputs, _as_list(backward(**kept)), strict=True)
        return {name.removeprefix("grad_"): grad for name, grad in found}

    def _unique_name(self, kernel: KernelFunction) -> str:
        """PyTorch's caches know an operator by its name, so that changes with its definition."""
        functions = [kernel.function, *self.outputs.values()]
        parts = [getattr(each, "__code__", None) or str(each) for each in functions]
        backward = str(self._backward.op) if self._backward else None
        digest = hashlib.sha256(marshal.dumps((*parts, *self.outputs, backward), 2)).hexdigest()
        stem = f"{self.name.encode('ascii', 'ignore').decode()}_{digest[:8]}"
        taken = {each.name for each in DEFINED.values()}
        names = (f"kernel_{stem}_{number}" for number in itertools.count())
        return next(name for name in names if name not in taken)


def _type_of(kernel: KernelFunction, parameter: inspect.Parameter) -> str | None:
    """The parameter's type in the operator's schema. With None, it keeps its default."""
    name, default = parameter.name, parameter.default
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise Error(f"`{kernel.name}` takes `*{name}`, and an operator's arguments have names.")
    if parameter.kind is parameter.KEYWORD_ONLY:
        if default is not parameter.empty:
            return _SCHEMA_TYPES.get(type(default))
        for kind, spelling in _SCHEMA_TYPES.items():
            if parameter.annotation in (kind, kind.__name__):
                return spelling
        raise Error(f"give `{name}` a default, values in `space`, or a type such as `int`.")
    if isinstance(declared := kernel.annotation(parameter), DType):
        return "float" if declared.is_float else "SymInt"
    if isinstance(default, numbers.Real):
        return _SCHEMA_TYPES.get(type(default), "float").replace("int", "SymInt")
    return "Tensor?" if default is None else "Tensor"


def _zeros_like(name: str, parameters: Iterable[str]) -> Callable[..., Tensor]:
    """Makes a gradient that its kernel may add to."""
    if name not in parameters:
        raise Error(f"a kernel that writes `grad_{name}` takes `{name}` too, for its shape.")

    def make(like: Tensor) -> Tensor:
        return torch.zeros_like(like)

    only = inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    make.__signature__ = inspect.Signature([only])  # type: ignore[attr-defined]
    return make


def _one_or_all(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _as_list(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)
