"""The replay of an `EditedTree` on the proportions that dc-ETM's unchanged network infers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .tree_dcetm import MIN_MASS, EditedTree, edit_masses, sum_by_index, sum_over_descendants

ASSIGNMENT_MARGIN = 1e-4  # The relative lead of a document's assigned topic, which survives rounding.


class TopicSplitter(nn.Module):
    """The parameters of the splits in the finest layer, with one row per part, in the order of the edits.

    Attributes:
        weight: Maps a document's unit feature vector to the logits of the parts, with `bias`.
        bias: Shape `(part_count,)`.
        word_fractions: Each part's fraction of a word's occurrences in the topic, of shape `(part_count, vocab_size)`.
    """

    weight: Tensor
    bias: Tensor
    word_fractions: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, word_fractions: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.register_buffer("word_fractions", word_fractions)

    def forward(self, features: Tensor) -> Tensor:
        """Return logits of shape `(batch_size, part_count)` for the output of `DcEtmEncoder.compute_features`."""
        return F.linear(F.normalize(features, dim=1), self.weight.to(features), self.bias.to(features))


def edit_proportions(
    tree: EditedTree, proportions: Sequence[Tensor], ancestors: Sequence[Tensor], part_logits: Tensor | None
) -> tuple[list[Tensor], Tensor]:
    """Convert the network's proportions to those of `tree`.

    A document's topic is the network's strongest finest topic, followed through the edits. Adding up two weak topics
    could overtake it, so its proportion is raised where necessary to remain the largest.

    Args:
        tree: The edits.
        proportions: For each layer of the network, shape `(batch_size, num_topics)`.
        ancestors: For each layer of the network, the ancestor of each finest topic.
        part_logits: The output of `TopicSplitter`, if the finest layer has splits.

    Returns:
        The proportions of each layer, and whether each document's topic was deleted, of shape `(batch_size,)`. The
        strongest topic of such a document is the strongest remaining one.
    """
    # Each layer's proportions are distributed over the finest topics, so that one replay edits all layers.
    leaf_masses, layer_masses = proportions[0] + MIN_MASS, []
    for layer_proportions, topics in zip(proportions, ancestors, strict=True):
        totals = torch.zeros_like(layer_proportions).index_add(1, topics, leaf_masses)
        layer_masses.append(layer_proportions[:, topics] * (leaf_masses / totals[:, topics]) + MIN_MASS)
    masses = sum_by_index(torch.stack(layer_masses), tree.topic_ids[0], tree.layer_sizes[0])
    leaves = ancestors[0].new_tensor(tree.topic_ids[0])[proportions[0].argmax(dim=1)]
    is_deleted, first_part = torch.zeros_like(leaves, dtype=torch.bool), 0
    for edit in tree.leaf_edits:
        topics = leaves.new_tensor(edit["topics"])
        fractions: Sequence[Tensor] = ()
        is_affected, new_leaves = torch.isin(leaves, topics), topics[0]
        if edit["type"] == "split":
            assert part_logits is not None
            logits = part_logits[:, first_part : first_part + len(topics)]
            fractions, new_leaves = logits.softmax(dim=1).unbind(dim=1), topics[logits.argmax(dim=1)]
            first_part += len(topics)
        edit_masses(masses, edit, fractions)
        if edit["type"] == "delete":
            is_deleted, new_leaves = is_deleted | is_affected, masses[0].argmax(dim=1)
        leaves = torch.where(is_affected, new_leaves, leaves)

    layers = [sum_over_descendants(tree, masses[layer])[layer] for layer in range(len(masses))]
    runner_up = layers[0].scatter(1, leaves[:, None], 0).amax(dim=1, keepdim=True)
    layers[0] = layers[0].scatter_reduce(1, leaves[:, None], (1 + ASSIGNMENT_MARGIN) * runner_up, "amax")
    return [layer / layer.sum(dim=1, keepdim=True) for layer in layers], is_deleted
