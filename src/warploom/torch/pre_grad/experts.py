"""Turning an expert layer that is written with two grouped products into `moe`.

Such a layer sorts the pairs of a token and an expert, gathers the tokens, multiplies twice with
SwiGLU between, weights the rows, puts them back in order, and adds up each token's. Any layer that
differs is left as it is, and only its products move to us.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from warploom.operators.moe import api
from warploom.operators.moe.torch_op import moe
from warploom.torch.aten import why_refused
from warploom.torch.patterns import Call, is_last_axis, may_merge, same_shape
from warploom.torch.pre_grad.rewriting import Rewriter, composite


@dataclass(frozen=True)
class _Sorting:
    """The pairs, sorted by expert. `order` holds each sorted pair's first place."""

    order: Call
    experts: Call  # one for each pair, before sorting
    count: int  # of experts. A pair with a higher number is another card's, and adds nothing

    def is_sorted_experts(self, call: Call) -> bool:
        return call.name == "getitem" and call.args == [self.order.args[0], 0]

    def marks_other_cards(self, call: Call) -> bool:
        match call:
            case Call("unsqueeze", [Call("ge", [numbers, self.count]), -1]):
                return self.is_sorted_experts(numbers)
        return False

    def gives_offsets(self, call: Call) -> bool:
        match call:
            case Call("cumsum", [Call("histc", [numbers, *_]) as counts, *_]):
                bins = [counts.argument(*each) for each in enumerate(("bins", "min", "max"), 1)]
                is_whole = bins == [self.count, 0, self.count - 1]
                return is_whole and self.is_sorted_experts(numbers.past("to"))
        return False

    def product(self, call: Call) -> tuple[Call, Call] | None:
        """The factors, if this multiplies each expert's rows by that expert's matrix."""
        match call:
            case Call("masked_fill", [rows, mask, 0]) if self.marks_other_cards(mask):
                call = rows
        match call:
            case Call("grouped_mm", [rows, stack, *_]) if call.argument(3, "bias") is None:
                if stack.fake.shape[:-2] == (self.count,) and self.gives_offsets(
                    call.argument(2, "offs")
                ):
                    return rows.past("to"), stack
        return None


def route_experts(rewriter: Rewriter) -> None:
    if not rewriter.calls("grouped_mm"):
        return
    for total in rewriter.calls("sum"):
        if (found := _read_layer(rewriter, total)) is None:
            continue
        x, gate_up, down, experts, weights = (each.fake for each in found)
        with x.fake_mode:
            pairs = {
                "experts": experts.reshape(x.shape[0], -1),
                "weights": weights.reshape(x.shape[0], -1),
            }
            given = {"x": x.to(down.dtype), "gate_up": gate_up.mT, "down": down.mT, **pairs}
        if not why_refused(api.moe, rewriter.on_gpu, **given):
            rewriter.replace(total, _LAYER, *found, total.fake.dtype)


def _read_layer(rewriter: Rewriter, total: Call) -> tuple[Call, ...] | None:
    """The tokens, the two stacks of matrices, and each pair's expert and weight."""
    match total:
        case Call(
            "sum", [Call("reshape", [Call("getitem", [weighted, inverse]), *_]) as pairs, *_]
        ):
            if total.argument(1, "dim") != 1 or (pairs.fake.ndim, total.fake.ndim) != (3, 2):
                return None
        case _:
            return None
    match weighted:
        case Call("mul", [results, Call("unsqueeze", [Call("getitem", [weights, order]), -1])]):
            pass
        case _:
            return None
    match order, results.past("masked_fill"):
        case Call("getitem", [Call("sort", [experts]) as sort, 1]), Call(
            "grouped_mm", [_, down, *_]
        ):
            if sort.node.kwargs.get("descending") or type(count := down.fake.shape[0]) is not int:
                return None
        case _:
            return None
    sorting = _Sorting(order, experts, count)
    second = sorting.product(results)
    gated = second and _swiglu_argument(second[0])
    match gated and sorting.product(gated):
        case Call("getitem", [x, Call("floordiv", [sorting.order, int(top)])]) as rows, gate_up:
            pass
        case _:
            return None
    one_for_each = all(
        same_shape(each.fake.shape, [x.fake.shape[0] * top]) for each in (experts, weights)
    )
    if not (
        one_for_each and same_shape(pairs.fake.shape, (x.fake.shape[0], top, x.fake.shape[-1]))
    ):
        return None
    layer = x, gate_up, down, experts, weights
    steps = _between(total, layer)
    if not may_merge(steps - set(layer), total):
        return None
    writers = rewriter.writers(steps, total)
    written = [each for each in writers if each.node > sort.node]  # all else reads after the sort
    undone = [each for each in written if _inverts(each, inverse, order)]
    expected = all(_is_harmless(each, sorting, rows) for each in written if each not in undone)
    return layer if len(undone) == 1 and expected else None


def _swiglu_argument(call: Call) -> Call | None:
    match call:
        case Call(
            "mul", [Call("silu", [Call("getitem", [halves, 0])]), Call("getitem", [same, 1])]
        ):
            match halves:
                case Call("chunk", [whole, 2, *_]) if same == halves:
                    return whole if is_last_axis(whole, halves.argument(2, "dim", 0)) else None
    return None


def _between(end: Call, sources: tuple[Call, ...]) -> set[Call]:
    """`sources`, and all that leads from them to `end`."""
    seen, waiting = set(sources), [end]
    while waiting:
        if (call := waiting.pop()) not in seen:
            seen.add(call)
            waiting += [
                Call(n)
                for n in call.node.all_input_nodes
                if isinstance(Call(n).fake, Tensor | tuple | list)
            ]
    return seen


def _inverts(write: Call, inverse: Call, order: Call) -> bool:
    match write:
        case Call("setitem", [array, places, Call("arange", [_])]):
            return (array, places) == (inverse, order) and same_shape(
                array.fake.shape, order.fake.shape
            )
    return False


def _is_harmless(write: Call, sorting: _Sorting, rows: Call) -> bool:
    """Whether it touches only other cards' pairs, after they have been told apart."""
    match write:
        case Call("masked_fill_", [array, mask, _]):
            return array == rows and sorting.marks_other_cards(mask)
        case Call("clamp_", [numbers]) if sorting.is_sorted_experts(numbers):
            readers = [user for user in numbers.node.users if user is not write.node]
            return all(reader < write.node for reader in readers) and not write.node.users
    return False


def _layer(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    experts: Tensor,
    weights: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    if not x.is_cuda:  # the simulator takes only -1 for no expert
        experts = torch.where(experts < len(down), experts, -1)
    experts, weights = (each.view(x.shape[0], -1) for each in (experts, weights))
    with torch._C._DisableAutocast():  # which does not touch the grouped products either
        return moe(x.to(down.dtype), gate_up.mT, down.mT, experts, weights).to(dtype)


_LAYER = composite(
    "routed_experts(Tensor x, Tensor gate_up, Tensor down, Tensor experts, Tensor weights, "
    "ScalarType dtype) -> Tensor",
    _layer,
)
