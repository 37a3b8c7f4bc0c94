"""Making a call: a general path for any arrays, and a quick one that it leaves for PyTorch's.

Both look up all that a call depends on, bar its addresses and numbers, in one bounded table. The
quick path reads that from tensors directly, and hands anything unusual to the general one, which
alone refuses.
"""

import contextlib
import contextvars
import importlib
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from warploom import dispatch, runtime
from warploom.calls.programs import Program, build_program
from warploom.errors import Error
from warploom.ir.dtypes import u8
from warploom.library import Problem, Strided
from warploom.library.problem import FLOATS
from warploom.library.request import Operator, Request
from warploom.lower.memory import has_tangent, is_tracing
from warploom.runtime import Array, Place, driver

MOST_ENTRIES = 4096
_LOW_ADDRESS = 1 << 40  # more than any card's memory, and less than nearly every real address

# Each is told of every call: its problem, and how many times the call solves it.
watchers: list[Callable[[Problem, int], None]] = []

_lock = threading.Lock()
_asked = contextvars.ContextVar[list[Request] | None]("asked", default=None)
_observed = contextvars.ContextVar[list[Any] | None]("observed", default=None)
_prepared: dict[Hashable, tuple[Request, Program]] = {}
_quick: dict[Hashable, Callable[[list[Any], Any], Any]] = {}


def forget() -> None:
    """Have the next calls choose their kernels anew, as they must after WARPLOOM_TUNING changes."""
    with _lock:
        _prepared.clear()
        _quick.clear()


dispatch.on_reload(forget)


def perform(
    operator: Operator, arrays: Sequence[Any], numbers: list[Any], options: tuple[Any, ...]
) -> Any:
    """`arrays` has one entry for each of the operator's keywords, None where it was left out."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        if arrays[-1] is None and all(x is None or isinstance(x, torch.Tensor) for x in arrays):
            return _through_dispatcher(operator, arrays, numbers, options)
        return torch.compiler.disable(perform)(operator, arrays, numbers, options)
    facts, values = [operator, options], numbers.copy()
    key: Hashable | None
    try:
        for x in arrays:
            if x is None:
                facts.append(None)
                values.append(0)
            else:
                address = x.data_ptr()
                # A negated view's memory is not its value. A tensor with no memory has its offset
                # for an address, so a low address is looked into.
                facts += (
                    type(x), x.shape, x.stride(), x.dtype, x.device, address & 15, x.is_neg(),
                    x.requires_grad, address > _LOW_ADDRESS or x.untyped_storage().data_ptr() > 0,
                )  # fmt: skip
                values.append(address)
        key = tuple(facts)
        call = _quick.get(key)
    except Exception:  # not a dense tensor, or an unhashable option; the general path says which
        key = call = None
    if call is not None and not watchers:
        result = call(values, arrays[-1])
        if result is not None:
            return result
    return _perform_any(operator, arrays, numbers, options, key)


def request_of(call: Callable[..., Any], *arguments: Any, **options: Any) -> Request:
    """What an operator would be asked to compute. The arrays are NumPy's, and are not read."""
    asked: list[Request] = []
    token = _asked.set(asked)
    try:
        call(*arguments, **options)
    finally:
        _asked.reset(token)
    return asked[0]


@contextlib.contextmanager
def observed() -> Iterator[list[tuple[Program, list[Any], list[Any]]]]:
    """Lists each call in the block: its program, its numbers, and its arrays with its results."""
    calls: list[tuple[Program, list[Any], list[Any]]] = []
    token = _observed.set(calls)
    watchers.append(ignore := lambda problem, times: None)  # so that no call takes the quick path
    try:
        yield calls
    finally:
        watchers.remove(ignore)
        _observed.reset(token)


def _describe_all(operator: Operator, arrays: Sequence[Any]) -> dict[str, Array]:
    """The arrays that were given, by role. The first two are required."""
    named = enumerate(zip(operator.keywords.items(), arrays, strict=True))
    return {
        role: runtime.describe(x, keyword, FLOATS)
        for position, ((role, keyword), x) in named
        if x is not None or position < 2
    }


def _perform_any(
    operator: Operator,
    arrays: Sequence[Any],
    numbers: list[Any],
    options: tuple[Any, ...],
    quick_key: Hashable | None,
) -> Any:
    torch = sys.modules.get("torch")
    tensors = [x for x in arrays if torch is not None and isinstance(x, torch.Tensor)]
    tracked = any(x.requires_grad for x in tensors)
    if torch is not None and tensors:
        # A result that autograd or a tracer knows nothing of would be silently wrong.
        if any(has_tangent(torch, x) for x in tensors):
            raise Error(f"{operator.name} has no forward-mode derivative. Use PyTorch's here.")
        if is_tracing(torch):
            _require_tensors_in(torch, operator, arrays, "PyTorch is tracing")
            return _through_dispatcher(operator, arrays, numbers, options)
        if tracked and torch.is_grad_enabled():
            return _through_dispatcher(operator, arrays, numbers, options)
        if any(x._is_zerotensor() for x in tensors):  # some gradients are zeros with no memory
            inputs = (x.clone() if _is_zero(torch, x) else x for x in arrays[:-1])
            arrays, quick_key = [*inputs, arrays[-1]], None

    given = _describe_all(operator, arrays)
    if (asked := _asked.get()) is not None:
        asked.append(operator.request(given, *options))
        return None
    place = runtime.locate(given.values())
    request, program = _prepare(operator, given, options, place.device)
    out, fresh = arrays[-1], request.result
    if out is None:
        out = place.empty(fresh.shape, fresh.dtype, fresh.strides)
        given["d"] = runtime.describe(out)
    else:
        _check_output(given)
        given["d"].mark_written()
    values = [*numbers, *(given[r].address if r in given else 0 for r in operator.keywords)]
    if (calls := _observed.get()) is not None:
        calls.append((program, numbers, [*arrays[:-1], out]))
    for watcher in tuple(watchers):
        watcher(request.problem, request.repeats)
    with _scratch(place, program.scratch_bytes) as address:
        program.run(place.stream, values + [address] * bool(program.scratch_bytes))
        converted = place.finish(out if arrays[-1] is None else None)
    if quick_key is not None and all(array.kind.name == "torch" for array in given.values()):
        call = _quick_call(torch, operator, given, request, program, arrays[-1] is None, tracked)
        _remember(_quick, quick_key, call)
    return converted if arrays[-1] is None else out


def _is_zero(torch: Any, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value._is_zerotensor()


def _require_tensors_in(torch: Any, operator: Operator, arrays: Sequence[Any], cause: str) -> None:
    if arrays[-1] is not None:
        raise Error(f"{cause}, and a call with `out` is hidden from it. Leave `out` out.")
    for keyword, x in zip(operator.keywords.values(), arrays, strict=True):
        if x is not None and not isinstance(x, torch.Tensor):
            raise Error(f"{cause}, so `{keyword}` must be a PyTorch tensor too.")


def _through_dispatcher(
    operator: Operator, arrays: Sequence[Any], numbers: list[Any], options: tuple[Any, ...]
) -> Any:
    given = dict(zip(operator.keywords.values(), arrays, strict=True))
    if given.pop("out") is not None:
        raise Error(
            "a call with `out` has no gradient, and one of these tensors requires one. Leave "
            "`out` out, or call it under torch.no_grad()."
        )
    torch = sys.modules["torch"]
    _require_tensors_in(torch, operator, arrays, "a gradient is wanted")
    given |= zip((*operator.numbers, *operator.options), (*numbers, *options), strict=True)
    module, function = operator.torch.split(":")
    with torch._C._DisableAutocast():  # the types must not depend on whether there is a gradient
        return getattr(importlib.import_module(module), function)(**given)


def _prepare(
    operator: Operator, given: Mapping[str, Array], options: tuple[Any, ...], device: int | None
) -> tuple[Request, Program]:
    facts = [(role, x.dtype.name, x.shape, x.strides, x.address & 15) for role, x in given.items()]
    key = operator, options, device, *facts
    try:
        return _prepared[key]
    except KeyError:
        pass
    except TypeError:
        operator.request(given, *options)  # which says what is wrong, if it can
        raise Error(f"{operator.name} takes plain values as its options, not {options}.") from None
    request = operator.request(given, *options)
    program = build_program(request, (*operator.numbers, *operator.keywords), device)
    _remember(_prepared, key, (request, program))
    return request, program


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    with _lock:
        if key not in table and len(table) >= MOST_ENTRIES:
            del table[next(iter(table))]  # keeping an order of use would slow every hit
        table[key] = value


def _check_output(given: Mapping[str, Array]) -> None:
    out = given["d"]
    if not out.writable:
        raise Error("`out` is read-only. Pass an array that can be written.")
    for role, array in given.items():
        in_place = role == "c" and array.address == out.address and _alike(array, out)
        if role != "d" and not in_place and out.overlaps(array):
            raise Error(
                f"`out` overlaps `{array.name}`, which would be overwritten while it is being "
                "read. Pass separate arrays; only an addend may be `out` itself."
            )


def _alike(first: Array, second: Array) -> bool:
    return (first.dtype, first.shape, first.strides) == (second.dtype, second.shape, second.strides)


@contextlib.contextmanager
def _scratch(place: Place, size_bytes: int) -> Iterator[int]:
    """Memory that the caller's allocator orders with its stream, and that a graph keeps."""
    if not size_bytes:
        yield 0
    elif (
        place.lead.kind.name == "cupy"
        and place.device is not None
        and driver.is_capturing(place.device, place.stream)
    ):
        # CuPy's pool knows nothing of graphs, and would lend this memory out again.
        with driver.in_callers_context(place.device):
            address = driver.call("cuMemAllocAsync", size_bytes, place.stream)
            try:
                yield int(address)
            finally:
                driver.call("cuMemFreeAsync", address, place.stream)
    else:
        block = runtime.describe(place.empty((size_bytes,), u8))
        yield block.address


def _quick_call(
    torch: Any,
    operator: Operator,
    given: Mapping[str, Array],
    request: Request,
    program: Program,
    fresh: bool,
    tracked: bool,
) -> Callable[[list[Any], Any], Any]:
    """`call(values, out)` for tensors like these. It returns None to ask for the general path."""
    out, run = given["d"], program.run
    device = out.device
    current_stream = (lambda device: 0) if device is None else out.kind.current_stream
    grad_enabled, mark_written = torch.is_grad_enabled, torch.autograd.graph.increment_version
    dispatch_modes, jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
    function_modes, forward_ad = torch._C._is_torch_function_mode_enabled, torch.autograd.forward_ad
    new_result = _allocator(torch, request.result, device)
    new_scratch = None
    if program.scratch_bytes:
        new_scratch = _allocator(
            torch, Strided.packed("scratch", u8, program.scratch_bytes), device
        )
    hazards = () if fresh else tuple(_hazards(operator, given))

    def call(values: list[Any], out: Any) -> Any:
        if tracked and grad_enabled():
            return None
        if dispatch_modes() or jit_tracing() or forward_ad._current_level >= 0:
            return None
        if function_modes() and is_tracing(torch):
            return None
        if fresh:
            out = new_result()
            values[-1] = out.data_ptr()
        else:
            for index, least, most, harmless in hazards:
                distance = values[index] - values[-1]
                if least < distance < most and distance != harmless:
                    return None
            mark_written(out)
        if new_scratch is not None:
            scratch = new_scratch()
            values.append(scratch.data_ptr())
        run(current_stream(device), values)  # type: ignore[arg-type]
        return out

    return call


def _hazards(
    operator: Operator, given: Mapping[str, Array]
) -> Iterator[tuple[int, int, int, int | None]]:
    """For each input, the open range of its distances from the output at which the two may meet."""
    out = given["d"]
    out_low, out_high = (end - out.address for end in out.span())
    for index, role in enumerate(operator.keywords, len(operator.numbers)):
        if role != "d" and (array := given.get(role)):
            low, high = (end - array.address for end in array.span())
            in_place = 0 if role == "c" and _alike(array, out) else None
            yield index, out_low - high, out_high - low, in_place


def _allocator(torch: Any, like: Strided, device: int | None) -> Callable[[], Any]:
    dtype = getattr(torch, like.dtype.long_name)
    # Inductor's own allocation skips the dispatcher, and so costs a third as much. It knows only
    # the current device.
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if direct and device is not None and torch.cuda.device_count() == 1:
        return partial(direct, like.shape, like.strides, dtype)
    where = torch.device("cpu") if device is None else torch.device("cuda", device)
    return partial(torch.empty_strided, like.shape, like.strides, dtype=dtype, device=where)
