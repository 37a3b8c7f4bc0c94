"""Making a call: a general path for any arrays, and a warm one that it leaves for PyTorch's.

Both look up all that a call depends on, bar its addresses and numbers, in a bounded table. The
warm path reads that from tensors directly, and hands anything unusual to the general one, which
alone refuses.
"""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from warploom import dispatch, runtime
from warploom.calls.programs import Program, build_program
from warploom.errors import Error
from warploom.ir.dtypes import u8
from warploom.library import Problem
from warploom.library.request import Request, Signature
from warploom.runtime import Array, Place, driver

MOST_ENTRIES = 4096
LOW_ADDRESS = 1 << 40  # more than any card's memory, and less than nearly every real address

# Each is told of every call: its problem, and how many times the call solves it.
watchers: list[Callable[[Problem, int], None]] = []

_lock = threading.Lock()
_is_asking = contextvars.ContextVar("is_asking", default=False)
_observed = contextvars.ContextVar[list[Any] | None]("observed", default=None)
_prepared: dict[Hashable, tuple[Request, Program]] = {}
_warm: dict[Hashable, Callable[[list[Any], Sequence[Any]], Any]] = {}


class _Asked(BaseException):
    """Carries a request out of the operator that `request_of` called."""


def forget() -> None:
    """Have the next calls choose their kernels anew, as they must after WARPLOOM_TUNING changes."""
    with _lock:
        _prepared.clear()
        _warm.clear()


dispatch.on_reload(forget)


def perform(
    signature: Signature, arrays: Sequence[Any], numbers: list[Any], options: tuple[Any, ...]
) -> Any:
    """The call's result, or a tuple of its results.

    `arrays` has an entry for each of the signature's inputs and outputs, None if it is left out.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return _perform_any(signature, arrays, numbers, options)
    if torch.compiler.is_dynamo_compiling():
        from warploom.calls import tensors

        if tensors.obstacle(signature, arrays) is None:
            return tensors.call_torch_op(signature, arrays, numbers, options)
        return torch.compiler.disable(perform)(signature, arrays, numbers, options)
    if watchers or torch._C._len_torch_dispatch_stack():
        return _perform_any(signature, arrays, numbers, options)

    facts, values = [signature, options], numbers.copy()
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
                    x.requires_grad, address > LOW_ADDRESS or x.untyped_storage().data_ptr() > 0,
                )  # fmt: skip
                values.append(address)
        key = tuple(facts)
        call = _warm.get(key)
    except Exception:  # not a dense tensor, or an unhashable option; the general path says which
        key = call = None
    if call is not None and (result := call(values, arrays)) is not None:
        return result
    return _perform_any(signature, arrays, numbers, options, key)


def request_of(call: Callable[..., Any], *arguments: Any, **options: Any) -> Request:
    """What an operator would be asked to compute. The arrays are NumPy's, and are not read."""
    token = _is_asking.set(True)
    try:
        call(*arguments, **options)
    except _Asked as asked:
        return asked.args[0]
    finally:
        _is_asking.reset(token)
    raise Error(f"{call!r} launches nothing on these arguments.")


@contextlib.contextmanager
def observed() -> Iterator[list[tuple[Program, list[Any], list[Any]]]]:
    """Lists each call in the block: its program, its numbers, and its arrays with its results."""
    calls: list[tuple[Program, list[Any], list[Any]]] = []
    token = _observed.set(calls)
    watchers.append(ignore := lambda problem, times: None)  # so that no call takes the warm path
    try:
        yield calls
    finally:
        watchers.remove(ignore)
        _observed.reset(token)


def _perform_any(
    signature: Signature,
    arrays: Sequence[Any],
    numbers: list[Any],
    options: tuple[Any, ...],
    warm_key: Hashable | None = None,
) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and any(isinstance(x, torch.Tensor) for x in arrays):
        from warploom.calls import tensors

        if tensors.needs_torch_op(signature, arrays):
            return tensors.call_torch_op(signature, arrays, numbers, options)
        if (stored := tensors.with_stored_zeros(signature, arrays)) is not arrays:
            arrays, warm_key = stored, None

    given = _describe_all(signature, arrays)
    if _is_asking.get():
        raise _Asked(signature.request(given, *options))
    place = runtime.locate(given.values())
    request, program = _prepare(signature, given, options, place.device)
    checks_indices = request.check is not None and place.device is None
    if request.check and checks_indices:
        request.check({name: array.numpy() for name, array in given.items()})
    for name in given.keys() & request.results.keys():
        _check_output(signature, name, given)
        given[name].mark_written()
    fresh = {
        name: runtime.describe(place.empty(like.shape, like.dtype, like.strides))
        for name, like in request.results.items()
        if name not in given
    }
    every = given | fresh
    values = [*numbers, *(every[name].address if name in every else 0 for name in signature.arrays)]
    if (calls := _observed.get()) is not None:
        owners = [every[name].owner if name in every else None for name in signature.arrays]
        calls.append((program, numbers, owners))
    for watcher in tuple(watchers):
        watcher(request.problem, request.repeats)
    with _scratch(place, program.scratch_bytes) as address:
        program.run(place.stream, values + [address] * bool(program.scratch_bytes))
        place.finish()
    if warm_key and not checks_indices and all(x.kind.name == "torch" for x in given.values()):
        _remember(_warm, warm_key, tensors.warm_call(signature, given, request, program))
    results = [
        place.convert(fresh[name].owner) if name in fresh else given[name].owner
        for name in request.results
    ]
    return results[0] if len(results) == 1 else tuple(results)


def _describe_all(signature: Signature, arrays: Sequence[Any]) -> dict[str, Array]:
    """The arrays that were given, by name."""
    given = {}
    for name, x in zip(signature.arrays, arrays, strict=True):
        types = signature.outputs.get(name) or signature.inputs[name]
        if x is not None or not (None in types or name in signature.outputs):
            given[name] = runtime.describe(x, signature.keyword(name), tuple(filter(None, types)))
    return given


def _prepare(
    signature: Signature, given: Mapping[str, Array], options: tuple[Any, ...], device: int | None
) -> tuple[Request, Program]:
    facts = [(name, x.dtype.name, x.shape, x.strides, x.address & 15) for name, x in given.items()]
    key = signature, options, device, *facts
    try:
        return _prepared[key]
    except KeyError:
        pass
    except TypeError:
        signature.request(given, *options)  # which says what is wrong, if it can
        raise Error(f"{signature.name} takes plain values as its options, not {options}.") from None
    request = signature.request(given, *options)
    program = build_program(request, signature, device)
    _remember(_prepared, key, (request, program))
    return request, program


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    with _lock:
        if key not in table and len(table) >= MOST_ENTRIES:
            del table[next(iter(table))]  # keeping an order of use would slow every hit
        table[key] = value


def _check_output(signature: Signature, output: str, given: Mapping[str, Array]) -> None:
    out = given[output]
    if not out.writable:
        raise Error(f"`{out.name}` is read-only. Pass an array that can be written.")
    if out.overlaps_itself():
        raise Error(
            f"`{out.name}` has strides {out.strides}, which put several of its elements at one "
            "address. Pass an array that is not expanded."
        )
    for name, array in given.items():
        in_place = signature.in_place.get(output) == name and array.address == out.address
        if name != output and not (in_place and out.is_like(array)) and out.overlaps(array):
            raise Error(
                f"`{out.name}` overlaps `{array.name}`, which would be overwritten while it is in "
                "use. Pass separate arrays; only an addend may be the output itself."
            )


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
