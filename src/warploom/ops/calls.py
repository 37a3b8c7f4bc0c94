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
from warploom.errors import Error
from warploom.ir.dtypes import u8
from warploom.kernels import Strided
from warploom.ops.programs import Program, build_program
from warploom.ops.request import Operator, Request
from warploom.problems import Problem
from warploom.runtime import Array, Place, driver

MOST_ENTRIES = 4096

# Each is told of every call: its problem, and how many times the call solves it.
watchers: list[Callable[[Problem, int], None]] = []

_lock = threading.Lock()
_asked = contextvars.ContextVar[list[Request] | None]("asked", default=None)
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
    facts, values = [operator, options], numbers.copy()
    key: Hashable | None
    try:
        for x in arrays:
            if x is None:
                facts.append(None)
                values.append(0)
            else:
                address = x.data_ptr()
                # A subclass may have no memory, and a negated view's memory is not its value.
                facts += (
                    type(x), x.shape, x.stride(), x.dtype, x.device, address & 15, x.is_neg(),
                    x.requires_grad,
                )  # fmt: skip
                values.append(address)
        key = tuple(facts)
        call = _quick.get(key)
    except (AttributeError, RuntimeError, TypeError):  # not a dense tensor, or an unhashable option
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


def _describe_all(operator: Operator, arrays: Sequence[Any]) -> dict[str, Array]:
    """The arrays that were given, by role. The first two are required."""
    named = enumerate(zip(operator.keywords.items(), arrays, strict=True))
    return {
        role: runtime.describe(x, keyword)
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
    tracked = any(getattr(x, "requires_grad", False) for x in arrays)
    if tracked and torch is not None and torch.is_grad_enabled():
        # The one call upwards: a result with no gradient would silently spoil a training run.
        autograd = importlib.import_module("warploom.torch.functional")
        return autograd.perform_tracked(operator, arrays, numbers, options)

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
        if torch is not None and isinstance(out, torch.Tensor):
            torch.autograd.graph.increment_version(out)
    values = [*numbers, *(given[r].address if r in given else 0 for r in operator.keywords)]
    for watcher in tuple(watchers):
        watcher(request.problem, request.repeats)
    with _scratch(place, program.scratch_bytes) as address:
        program.run(place.stream, values + [address] * bool(program.scratch_bytes))
        converted = place.finish(out if arrays[-1] is None else None)
    if quick_key is not None and all(array.kind.name == "torch" for array in given.values()):
        call = _quick_call(torch, operator, given, request, program, arrays[-1] is None, tracked)
        _remember(_quick, quick_key, call)
    return converted if arrays[-1] is None else out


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
        and _is_capturing(place.device, place.stream)
    ):
        # CuPy's pool knows nothing of graphs, and would lend this memory out again.
        with driver.on_device(place.device):
            address = driver.call("cuMemAllocAsync", size_bytes, place.stream)
            try:
                yield int(address)
            finally:
                driver.call("cuMemFreeAsync", address, place.stream)
    else:
        block = runtime.describe(place.empty((size_bytes,), u8))
        yield block.address


def _is_capturing(device: int, stream: int) -> bool:
    with driver.on_device(device):
        return bool(int(driver.call("cuStreamIsCapturing", stream)))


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
