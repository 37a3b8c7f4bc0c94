"""A decoding step's rotary embeddings and its write to a static cache, as one launch of ours."""

import operator
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node

from warploom.calls.torch_checks import hint
from warploom.operators.rotary.api import rotate_and_cache
from warploom.torch import targets
from warploom.torch.aten import why_refused
from warploom.torch.inductor.editing import Editor, arguments, aten, value
from warploom.torch.inductor.norms import NormPattern, read_norm
from warploom.torch.patterns import Call, is_last_axis, same_shape

_MOST_TOKENS = 256  # in the whole batch. Past that, Inductor's wider accesses win


@dataclass(frozen=True)
class _Rotation:
    x: Node
    cos: Node
    sin: Node


@dataclass(frozen=True)
class _Write:
    """`cache[:, :, start : start + tokens] = new`."""

    node: Node
    cache: Node
    start: Node
    new: Call


def fuse_rotations(editor: Editor) -> None:
    for node in editor.graph.find_nodes(op="call_function", target=targets.ATTENTION):
        q, k, v = (Call(arguments(node)[name]) for name in "qkv")
        keys, values = _read_write(k), _read_write(v)
        if not (editor.free_layouts and keys and values and keys.start is values.start):
            continue
        turns = _read_rotation(q), _read_rotation(keys.new)
        if turns[0] and turns[1] and (turns[0].cos, turns[0].sin) == (turns[1].cos, turns[1].sin):
            _fuse(editor, node, q.node, (turns[0], turns[1]), keys, values)


def _fuse(
    editor: Editor,
    attention: Node,
    queries: Node,
    turns: tuple[_Rotation, _Rotation],
    keys: _Write,
    values: _Write,
) -> None:
    given = {"q": turns[0].x, "k": turns[1].x, "v": values.new.node}
    given |= {"cos": turns[0].cos, "sin": turns[0].sin, "start": keys.start}
    results = [queries, keys.node, values.node]
    readers = [user for result in results for user in result.users]
    batch, _, tokens, _ = map(hint, value(queries).shape)
    if min(readers) is not attention or not 0 < (batch or 0) * (tokens or 0) <= _MOST_TOKENS:
        return
    if not all(editor.region(each) == editor.region(attention) for each in results):
        return
    if not all(editor.may_fuse(each, given) for each in results):
        return
    heads = [_before_norm(editor, attention, turn.x) for turn in turns]
    norms, eps = {"q_gain": None, "k_gain": None}, 0.0
    if heads[0] and heads[1] and heads[0].eps == heads[1].eps:
        given |= {"q": heads[0].x, "k": heads[1].x}
        norms, eps = {"q_gain": heads[0].gain, "k_gain": heads[1].gain}, heads[0].eps
    given |= norms | {"keys": keys.cache, "values": values.cache}
    fakes = {name: node and value(node) for name, node in given.items()}
    if why_refused(partial(rotate_and_cache, eps=eps), fakes["q"].is_cuda, **fakes):
        return
    # Inductor turns this form, which returns new caches, back into a write in place.
    fused = editor.add(attention, auto_functionalized, targets.ROTATE_AND_CACHE, **given, eps=eps)
    parts = [editor.add(attention, operator.getitem, fused, index) for index in range(3)]
    for old, new in zip(results, parts, strict=True):
        editor.replace(old, new)


def _before_norm(editor: Editor, before: Node, heads: Node) -> NormPattern | None:
    """The norm of each head, which models apply before or after they move the heads' axis."""
    match normed := Call(heads):
        case Call("permute", [source, [*order, 3]]):
            normed, axes = source, [*order, 3]
        case _:
            axes = []
    norm = read_norm(normed)
    if not norm or editor.region(heads) != editor.region(before):
        return None
    if not editor.may_fuse(heads, norm.operands):
        return None
    return replace(norm, x=editor.add(before, aten.permute.default, norm.x, axes)) if axes else norm


def _read_write(call: Call) -> _Write | None:
    match call:
        case Call("index_put", [cache, [None, None, places], new]) if cache.name == "placeholder":
            pass
        case _:
            return None
    match places:
        case Call("add", [Call("iota") as count, start]) if not places.node.kwargs:
            from_zero = count.node.kwargs["start"] == 0 and count.node.kwargs["step"] == 1
            if (
                from_zero
                and isinstance(start, Call)
                and isinstance(start.fake, torch.Tensor)
                and not start.fake.ndim
            ):
                return _Write(call.node, cache.node, start.node, new)
    return None


def _read_rotation(call: Call) -> _Rotation | None:
    match call:
        case Call("add", [Call("mul", [x, Call() as cos]), Call("mul", [turned, Call() as sin])]):
            if (
                not call.node.kwargs
                and call.fake.dtype == x.fake.dtype
                and _swaps_halves(turned, x)
            ):
                return (
                    _Rotation(x.node, cos.node, sin.node)
                    if same_shape(call.fake.shape, x.fake.shape)
                    else None
                )
    return None


def _swaps_halves(call: Call, x: Call) -> bool:
    match call:
        case Call("cat", [[Call("neg", [second]), first], axis]) if is_last_axis(x, axis):
            width = x.fake.shape[-1]
            if type(width) is int:
                return (_columns(first, x), _columns(second, x)) == (
                    range(width // 2),
                    range(width // 2, width),
                )
    return False


def _columns(call: Call, x: Call) -> range | None:
    match call:
        case Call("slice", [source, axis, int(start), int(stop)]) if source == x:
            return range(x.fake.shape[-1])[start:stop] if is_last_axis(x, axis) else None
    return None


def join_counters(editor: Editor) -> None:
    """Advance the lengths that each layer's cache keeps in one launch, and not one for each."""
    groups = defaultdict(list)
    for write in editor.graph.find_nodes(op="call_function", target=aten.copy_.default):
        match Call(write):
            case Call(_, [counter, Call("add", [same, int(step)]) as advanced]) if same == counter:
                if (
                    not counter.fake.ndim
                    and len(advanced.node.users) == 1
                    and not advanced.node.kwargs
                ):
                    kind = (
                        step,
                        counter.fake.dtype,
                        counter.fake.device,
                        editor.region(advanced.node),
                    )
                    groups[kind].append(advanced.node)
    for (step, _, device, _), sums in groups.items():
        if len(sums) > 1 and device.type == "cuda":
            first_write = min(user for each in sums for user in each.users)
            joined = editor.add(
                first_write, aten._foreach_add.Scalar, [each.args[0] for each in sums], step
            )
            parts = [editor.add(first_write, operator.getitem, joined, n) for n in range(len(sums))]
            for each, part in zip(sums, parts, strict=True):
                editor.replace(each, part)
