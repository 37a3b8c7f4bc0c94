"""Fewer passes over a model's tables: its embeddings, its head's gradient and its rotary angles."""

import torch
from torch._C import _is_alias_of
from torch._inductor import inductor_prims
from torch._inductor.utils import get_donated_idxs
from torch.fx import Node

from warploom.calls.torch_checks import hint
from warploom.torch import targets
from warploom.torch.aten import why_not
from warploom.torch.inductor.editing import (
    CONVERSIONS,
    RESHAPES,
    Editor,
    aten,
    keeps_values,
    other_factor,
    sole_user,
    value,
)
from warploom.torch.patterns import Call, same_shape

_LEAST_ROWS_FOR_A_TOKEN, _LEAST_REUSE = 4, 8
LEAST_ROTATED = 1 << 21  # elements. On fewer, another launch costs more than it saves
LEAST_TABLE = 1 << 24  # elements. Fewer stay in L2


def store_angles(editor: Editor) -> None:
    """Compute a table of cosines or sines once, where Inductor would for each head."""
    for target in aten.cos.default, aten.sin.default:
        for table in editor.graph.find_nodes(op="call_function", target=target):
            while len(table.users) == 1 and _only_scales(user := next(iter(table.users))):
                table = user
            size = hint(value(table).numel()) or 0
            together = all(editor.stream(user) == editor.stream(table) for user in table.users)
            if (
                size
                and together
                and _largest_reader(table) >= max(_LEAST_REUSE * size, LEAST_ROTATED)
            ):
                readers = list(table.users)
                strides = [
                    n
                    if type(n) is int
                    else editor.add(table.next, aten.sym_stride.int, table, axis)
                    for axis, n in enumerate(value(table).stride())
                ]
                stored = editor.add(min(readers), inductor_prims.force_stride_order, table, strides)
                table.replace_all_uses_with(stored, readers.__contains__)


def _only_scales(node: Node) -> bool:
    is_by_number = node.target is aten.mul.Tensor and len(node.all_input_nodes) == 1
    return is_by_number or (node.target in CONVERSIONS and keeps_values(node))


def _largest_reader(table: Node) -> int:
    """The elements of the largest product with it."""
    sizes = [0]
    for user in table.users:
        if user.target in (aten.unsqueeze.default, *RESHAPES):
            sizes.append(_largest_reader(user))
        elif user.target is aten.mul.Tensor:
            sizes.append(hint(value(user).numel()) or 0)
    return max(sizes)


def rescale_in_place(editor: Editor) -> None:
    """Scale a gradient that the forward pass made, such as a head's, only if the factor is not 1.

    PyTorch "donates" the inputs of a backward graph that nothing will read again.
    """
    inputs = editor.graph.find_nodes(op="placeholder")
    if not editor.is_backward:
        return  # the forward graph, or one inside the backward graph
    for saved in (inputs[index] for index in get_donated_idxs() or () if index < len(inputs)):
        last, scaled = sole_user(saved)
        if not (scaled and (factor := other_factor(scaled, last))):
            continue
        (end, reader), fake, gain = sole_user(scaled), value(saved), value(factor)
        if not (reader and reader.op == "output" and isinstance(gain, torch.Tensor)):
            continue
        is_number = (gain.ndim, gain.dtype, gain.device) == (0, torch.float32, fake.device)
        alike = value(end).dtype == fake.dtype and same_shape(value(end).shape, fake.shape)
        is_large = fake.ndim == 2 and (hint(fake.numel()) or 0) >= LEAST_TABLE
        if is_number and alike and is_large and fake.is_contiguous() and _is_alone(saved, inputs):
            editor.add(reader, targets.RESCALE, saved, factor)
            editor.replace(end, saved)


def _is_alone(saved: Node, inputs: list[Node]) -> bool:
    """Whether it is one of our types, and no other input is a view of its memory."""
    fakes = [
        x for node in inputs if isinstance(x := value(node), torch.Tensor) and node is not saved
    ]
    return not why_not(value(saved), False) and not any(
        _is_alias_of(value(saved), x) for x in fakes
    )


def compact_embedding_gradients(editor: Editor) -> None:
    """PyTorch zeroes a float32 table, adds each token's gradient to its row, and reads the table
    back. Most rows have no token, so the sums are made in a small array with a row for each token.
    """
    for node in list(editor.graph.nodes):
        # PyTorch 2.11 zeroes the gradients of padding tokens, and later versions mask them.
        match Call(node):
            case Call(
                "index_put" | "unsafe_index_put", [Call("full", [_, 0]), [Call() as ids], _, True]
            ):
                position = 1
            case Call("unsafe_masked_index_put_accumulate", [Call("full", [_, 0]), _, [ids], _]):
                position = 2
            case _:
                continue
        if Call(node).node is node and _repays(node, ids.fake):
            _compact(editor, node, position)


def _repays(table: Node, ids: torch.Tensor) -> bool:
    fake, tokens = value(table), hint(ids.numel())
    fixed = fake.ndim == 2 and all(type(size) is int for size in fake.shape)
    if not (fixed and fake.is_contiguous() and tokens and ids.dtype == torch.int64):
        return False
    is_read_back = [Call(user).name for user in table.users] in (["to"], ["add"])
    is_sparse = fake.shape[0] >= _LEAST_ROWS_FOR_A_TOKEN * tokens
    return ids.device == fake.device and is_read_back and is_sparse and fake.numel() >= LEAST_TABLE


def _compact(editor: Editor, table: Node, position: int) -> None:
    """`position` is that of the indices, among the arguments of the call that adds them up."""
    (rows, width), (ids,) = value(table).shape, table.args[position]
    integers = {"dtype": torch.int64, "device": value(table).device}

    def add(*call: object, **keywords: object) -> Node:
        return editor.add(table, *call, **keywords)

    if position == 2:  # a masked token may be no row at all
        ids = add(aten.remainder.Scalar, ids, rows)
    tokens = value(ids).numel()
    tokens = tokens if type(tokens) is int else add(aten.sym_numel.default, ids)
    places = add(
        torch.ops.prims.iota.default, tokens, start=0, step=1, requires_grad=False, **integers
    )
    # Each row's sum lies at the place of one of its tokens. It does not matter which.
    unused = add(aten.full.default, [rows], -1, **integers)
    place_of = add(aten.index_put.default, unused, [add(aten.reshape.default, ids, [-1])], places)

    arguments = list(table.args)
    arguments[0] = add(aten.full.default, [tokens, width], 0, **table.args[0].kwargs)
    arguments[position] = [add(aten.index.Tensor, place_of, [ids])]
    sums = add(table.target, *arguments)
    is_used = add(aten.unsqueeze.default, add(aten.ge.Scalar, place_of, 0), 1)
    editor.replace(table, add(aten._unsafe_masked_index.default, sums, is_used, [place_of], 0))
