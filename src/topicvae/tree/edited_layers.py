"""The layers of a `TopicTree` after edits, from the topics of dc-ETM's network."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..models.tree_dcetm import EditedTree, edit_prevalence, mix_modified_topics
from .topic_tree import TopicLayer


def build_edited_layers(
    tree: EditedTree,
    network_layers: Sequence[TopicLayer],
    vocabulary: Sequence[str],
    leaf_matrix: NDArray[np.float32],
    word_fractions: NDArray[np.float32] | None,
) -> list[TopicLayer]:
    """Apply the edits `tree` to `network_layers`. A topic that they do not modify keeps its top words.

    Args:
        tree: The edits.
        network_layers: The topics of the network.
        vocabulary: The terms.
        leaf_matrix: The network's finest topic-word matrix, of shape `(vocab_size, leaf_count)`.
        word_fractions: The attribute of `TopicSplitter`, if the finest layer has splits.
    """
    leaf_prevalence, top_n = np.array(network_layers[0].prevalence), len(network_layers[0].top_words[0])
    mixtures = mix_modified_topics(tree, leaf_matrix, leaf_prevalence.astype(np.float32), word_fractions)
    prevalence, layers = edit_prevalence(tree, leaf_prevalence), []
    for layer, parents in enumerate([*tree.get_parent_indices(), None]):
        words = dict(zip(tree.topic_ids[layer], network_layers[layer].top_words, strict=True))
        words |= {topic: select_top_words(mixture, vocabulary, top_n) for topic, mixture in mixtures[layer].items()}
        top_words = [words[topic] if topic in tree.parents[layer] else [] for topic in range(tree.layer_sizes[layer])]
        layers.append(TopicLayer(prevalence[layer].astype(np.float32).tolist(), top_words, parents))
    return layers


def select_top_words(probabilities: NDArray[np.float32], vocabulary: Sequence[str], top_n: int) -> list[str]:
    """Return the `top_n` most probable terms. Tied terms are in the order of `vocabulary`."""
    top_n = min(top_n, len(vocabulary))
    candidates = np.flatnonzero(probabilities >= np.partition(probabilities, -top_n)[-top_n])
    order = np.argsort(-probabilities[candidates], kind="stable")
    return [vocabulary[term_id] for term_id in candidates[order[:top_n]].tolist()]
