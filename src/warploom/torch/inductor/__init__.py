"""The pass over Inductor's ATen graphs: route products to us, then fold what follows into them.

It runs after autograd has made the forward and backward graphs, which are functional. A value
that the backward graph needs is an output of the forward one, and so is always still written.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import get_donated_idxs

from warploom.runtime.cache import SOURCE_HASH
from warploom.torch.inductor.conv_gradients import route_conv_gradients
from warploom.torch.inductor.conv_moments import fold_moments
from warploom.torch.inductor.editing import Editor
from warploom.torch.inductor.folding import fold
from warploom.torch.inductor.joining import fold_gated_pairs, join_siblings
from warploom.torch.inductor.linear_gradients import join_input_gradients, join_weight_gradients
from warploom.torch.inductor.lowering import launch_directly
from warploom.torch.inductor.norms import route_norms
from warploom.torch.inductor.padding import pad
from warploom.torch.inductor.prefetching import mark_constant_weights
from warploom.torch.inductor.rotating import fuse_rotations, join_counters
from warploom.torch.inductor.routing import accept_present_strides, resolve_negations, route
from warploom.torch.inductor.saving import choose_what_is_saved
from warploom.torch.inductor.tables import (
    compact_embedding_gradients,
    rescale_in_place,
    store_angles,
)
from warploom.torch.inductor.training import (
    fold_for_training,
    fold_swiglu_for_training,
)


@dataclass(frozen=True)
class InductorPass(CustomGraphPass):
    """Warploom's pass, for either of Inductor's `post_grad_custom_*_pass` hooks.

    `constant_weights` is the promise that `compile` takes, and the passes in `earlier` run first.
    It is a value, since Dynamo shares compiled code only between equal options.
    """

    constant_weights: bool = False
    earlier: tuple[Any, ...] = ()

    def __call__(self, graph: torch.fx.Graph) -> None:
        for each in self.earlier:
            each(graph)
        editor = Editor(graph)
        resolve_negations(editor)
        route(editor)
        route_conv_gradients(editor)
        fold_gated_pairs(editor)
        fold_swiglu_for_training(editor)
        fold(editor)
        fold_for_training(editor)
        fold_moments(editor)
        join_siblings(editor)
        join_input_gradients(editor)
        join_weight_gradients(editor)
        compact_embedding_gradients(editor)
        pad(editor)
        fuse_rotations(editor)
        join_counters(editor)
        route_norms(editor)
        store_angles(editor)
        rescale_in_place(editor)
        accept_present_strides(editor)
        mark_constant_weights(editor, self.constant_weights)
        launch_directly(graph)
        graph.lint()

    def uuid(self) -> Any:
        """Keys Inductor's cache. None turns that off, as a pass with no key of its own must."""
        keys = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.earlier]
        precision = torch.backends.cudnn.conv.fp32_precision
        facts = SOURCE_HASH, self.constant_weights, precision, get_donated_idxs(), keys
        return None if None in keys else repr(facts)


class JointPass(InductorPass):
    """For the graph of both passes, before PyTorch decides what the forward one saves."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for each in self.earlier:
            each(graph)
        choose_what_is_saved(graph)
