"""Edits of dc-ETM's topic tree, which are replayed on the outputs of the unchanged network. The paper has none.

An edit is a JSON object with a `type`, a `layer` and a list of `topics`:

- "merge": The first topic absorbs the others.
- "move": The topics get the `parents`, all at once.
- "delete": The topic and its descendants are removed.
- "split": The first topic is divided into itself and the others, which are new. In the finest layer, `fractions` has
  each part's fraction of the prevalence. In another layer, `children` has each part's children.

This module imports no torch, so that a saved model can be edited without it. An `Array` is a tensor or a NumPy array.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

MAX_EDIT_COUNT = 10_000
MAX_ADDED_TOPIC_COUNT = 4096  # per layer
MIN_MASS = 1e-20  # Keeps the ratios of proportions defined where they have underflowed.
MIN_MIXTURE_WEIGHT = 1e-9  # Lets a topic without training documents keep its words.

type TreeEdit = dict[str, Any]
type Array = Any


class EditedTree:
    """The structure of a topic tree after a sequence of edits.

    Args:
        layer_sizes: The number of topics in each layer of the network.
        parents: For each layer of the network except the top, the parent of each topic.
        topic_ids: The index in the edited tree of each of the network's topics. By default, its own.
        edits: The edits, oldest first.

    Attributes:
        topic_ids: The argument, with its default resolved.
        layer_sizes: The number of indices in each layer, including those of removed topics.
        parents: For each layer, the parent of each topic that exists. It is 0 in the top layer.
        modified_topics: For each layer, the topics whose documents differ from those of the network's topic.
        leaf_edits: The merges, splits and deletions of the finest layer.

    Raises:
        ValueError: If an argument is malformed, or an edit does not apply.
    """

    def __init__(
        self,
        layer_sizes: Sequence[int],
        parents: Sequence[Sequence[int]],
        topic_ids: Sequence[Sequence[int]] | None,
        edits: Sequence[TreeEdit],
    ) -> None:
        if len(edits) > MAX_EDIT_COUNT:
            raise ValueError(f"A model can have at most {MAX_EDIT_COUNT:,} edits.")
        self.topic_ids = [list(ids) for ids in topic_ids or map(range, layer_sizes)]
        if [len(ids) for ids in self.topic_ids] != list(layer_sizes):
            raise ValueError(f"`topic_ids` must have one index for each topic of {list(layer_sizes)}.")
        self.layer_sizes = [0] * len(layer_sizes)
        self._used_ids: list[set[int]] = [set() for _ in layer_sizes]
        for layer, ids in enumerate(self.topic_ids):
            self._reserve_ids(layer, ids)
        self.parents = [
            {topic: parent_ids[parent] for topic, parent in zip(ids, layer_parents, strict=True)}
            for ids, parent_ids, layer_parents in zip(self.topic_ids, self.topic_ids[1:], parents, strict=False)
        ]
        self.parents.append(dict.fromkeys(self.topic_ids[-1], 0))
        self.modified_topics: list[set[int]] = [set() for _ in layer_sizes]
        self.leaf_edits: list[TreeEdit] = []
        self._remove_childless_topics()
        for edit in edits:
            try:
                self._apply_edit(edit)
            except (LookupError, TypeError) as error:
                raise ValueError(f"`edits` has a malformed edit: {str(edit)[:200]}.") from error

    @property
    def part_count(self) -> int:
        """The total number of parts of the splits in the finest layer."""
        return sum(len(edit["topics"]) for edit in self.leaf_edits if edit["type"] == "split")

    def get_children(self, layer: int, topic: int) -> list[int]:
        """Return the topics of the layer below `layer` whose parent is `topic`."""
        return sorted(child for child, parent in self.parents[layer - 1].items() if parent == topic)

    def get_parent_indices(self) -> list[list[int]]:
        """Return the parent of each index in each layer except the top. A removed topic gets an existing one."""
        return [
            [parents.get(topic, default) for topic in range(size)]
            for parents, size, default in zip(self.parents, self.layer_sizes, map(min, self.parents[1:]), strict=False)
        ]

    def _apply_edit(self, edit: Mapping[str, Any]) -> None:
        layer, topics = edit["layer"], edit["topics"]
        if layer not in range(len(self.parents)) or not all(type(index) is int for index in [layer, *topics]):
            raise TypeError
        self._validate_topic(layer, topics[0])
        if edit["type"] == "merge":
            self._merge_topics(layer, topics)
        elif edit["type"] == "split":
            self._split_topic(layer, topics, edit)
        elif edit["type"] == "move":
            for topic, parent in zip(topics, edit["parents"], strict=True):
                self._move_topic(layer, topic, parent)
        elif edit["type"] == "delete":
            self._delete_topic(layer, topics[0])
        else:
            raise ValueError(f"`edits` has the unknown type {edit['type']!r}.")
        self._remove_childless_topics()

    def _merge_topics(self, layer: int, topics: list[int]) -> None:
        if len(topics) < 2 or len(set(topics)) < len(topics):
            raise ValueError(f"A merge needs two or more distinct `topics`, got {topics}.")
        target, *sources = topics
        for source in sources:
            self._validate_topic(layer, source)
            self._mark_paths(layer, source, target)
            del self.parents[layer][source]
            if layer > 0:
                self.parents[layer - 1] |= dict.fromkeys(self.get_children(layer, source), target)
        if layer == 0:
            self.leaf_edits.append({"type": "merge", "topics": list(topics)})

    def _split_topic(self, layer: int, topics: list[int], edit: Mapping[str, Any]) -> None:
        self._reserve_ids(layer, topics[1:])
        self.parents[layer] |= dict.fromkeys(topics, self.parents[layer][topics[0]])
        self.modified_topics[layer].update(topics)
        if layer == 0:
            fractions = list(edit["fractions"])
            if len(fractions) != len(topics) or min(fractions) < 0 or not math.isclose(sum(fractions), 1):
                raise ValueError(f"`fractions` must have {len(topics)} non-negative values that sum to 1.")
            self.leaf_edits.append({"type": "split", "topics": list(topics), "fractions": fractions})
            return
        parents = {child: part for part, children in zip(topics, edit["children"], strict=True) for child in children}
        if sorted(parents) != self.get_children(layer, topics[0]):
            raise ValueError(f"`children` must partition the children of topic {layer}.{topics[0]}.")
        self.parents[layer - 1] |= parents

    def _move_topic(self, layer: int, topic: int, parent: int) -> None:
        self._validate_topic(layer, topic)
        self._validate_topic(layer + 1, parent)
        self._mark_paths(layer + 1, self.parents[layer][topic], parent)
        self.parents[layer][topic] = parent

    def _delete_topic(self, layer: int, topic: int) -> None:
        if len(self.parents[layer]) == 1:
            raise ValueError(f"Topic {layer}.{topic} is the last of its layer, so it cannot be deleted.")
        self._mark_paths(layer, topic, None)
        topics = [topic]
        for current_layer in reversed(range(layer + 1)):
            if current_layer < layer:
                topics = [child for parent in topics for child in self.get_children(current_layer + 1, parent)]
            for index in topics:
                del self.parents[current_layer][index]
        self.leaf_edits.append({"type": "delete", "topics": topics})

    def _mark_paths(self, first_layer: int, source: int, target: int | None) -> None:
        """Mark two topics and their ancestors as modified, up to their common ancestor."""
        for parents, modified in zip(self.parents[first_layer:], self.modified_topics[first_layer:], strict=True):
            if source == target:
                return
            modified.update(topic for topic in (source, target) if topic is not None)
            source, target = parents[source], None if target is None else parents[target]

    def _remove_childless_topics(self) -> None:
        for layer in range(1, len(self.parents)):
            for topic in self.parents[layer].keys() - self.parents[layer - 1].values():
                del self.parents[layer][topic]

    def _reserve_ids(self, layer: int, ids: Sequence[int]) -> None:
        limit = len(self.topic_ids[layer]) + MAX_ADDED_TOPIC_COUNT
        for topic in ids:
            if not 0 <= topic < limit or topic in self._used_ids[layer]:
                raise ValueError(f"A new topic of layer {layer} needs an unused index below {limit:,}, got {topic}.")
            self._used_ids[layer].add(topic)
            self.layer_sizes[layer] = max(self.layer_sizes[layer], topic + 1)

    def _validate_topic(self, layer: int, topic: int) -> None:
        if type(topic) is not int or topic not in self.parents[layer]:
            raise ValueError(f"There is no topic {layer}.{topic}.")


def edit_prevalence(tree: EditedTree, leaf_prevalence: Array) -> list[Array]:
    """Convert the prevalence of the network's finest topics, in float64, to that of each layer of `tree`."""
    masses = _replay_on_masses(tree, leaf_prevalence + MIN_MASS, None)
    return sum_over_descendants(tree, masses / masses.sum())


def mix_modified_topics(
    tree: EditedTree, leaf_matrix: Array, leaf_prevalence: Array, word_fractions: Array | None
) -> list[dict[int, Array]]:
    """Compute the word probabilities of each layer's modified topics, as the mixtures of their finest topics.

    Args:
        tree: The edits.
        leaf_matrix: The network's finest topic-word matrix, of shape `(vocab_size, leaf_count)`.
        leaf_prevalence: Shape `(leaf_count,)`.
        word_fractions: The attribute of `TopicSplitter`, if the finest layer has splits.
    """
    masses = _replay_on_masses(tree, leaf_matrix * leaf_prevalence.clip(min=MIN_MIXTURE_WEIGHT), word_fractions)
    layers = zip(sum_over_descendants(tree, masses), tree.modified_topics, tree.parents, strict=True)
    return [
        {topic: layer[:, topic] / layer[:, topic].sum() for topic in modified_topics & parents.keys()}
        for layer, modified_topics, parents in layers
    ]


def edit_topic_word_matrices(
    tree: EditedTree, matrices: Sequence[Array], leaf_prevalence: Array, word_fractions: Array | None
) -> list[Array]:
    """Convert the network's topic-word matrices, of shape `(vocab_size, num_topics)`, to those of `tree`.

    A removed topic gets a column of zeros. The other arguments are those of `mix_modified_topics`.
    """
    edited_matrices = []
    for layer, mixtures in enumerate(mix_modified_topics(tree, matrices[0], leaf_prevalence, word_fractions)):
        matrix = sum_by_index(matrices[layer], tree.topic_ids[layer], tree.layer_sizes[layer])
        for topic, mixture in mixtures.items():
            matrix[:, topic] = mixture
        matrix[:, [topic for topic in range(matrix.shape[1]) if topic not in tree.parents[layer]]] = 0
        edited_matrices.append(matrix)
    return edited_matrices


def edit_masses(masses: Array, edit: TreeEdit, fractions: Iterable[Any]) -> None:
    """Apply one of `EditedTree.leaf_edits` in place to the last axis of `masses`. A split has one fraction per part."""
    topics = edit["topics"]
    total = masses[..., topics].sum(-1)
    masses[..., topics] = 0
    if edit["type"] == "merge":
        masses[..., topics[0]] = total
    elif edit["type"] == "split":
        for topic, fraction in zip(topics, fractions, strict=True):
            masses[..., topic] = total * fraction + MIN_MASS


def sum_over_descendants(tree: EditedTree, leaf_masses: Array) -> list[Array]:
    """Return `leaf_masses`, and their sums in each broader layer."""
    layers = [leaf_masses]
    for parents, size in zip(tree.get_parent_indices(), tree.layer_sizes[1:], strict=True):
        layers.append(sum_by_index(layers[-1], parents, size))
    return layers


def sum_by_index(values: Array, indices: Sequence[int], size: int) -> Array:
    """Add each entry of the last axis of `values` to the entry of a new axis of length `size` that `indices` gives."""
    shape = (*values.shape[:-1], size)
    if not isinstance(values, np.ndarray):
        return values.new_zeros(shape).index_add(-1, values.new_tensor(indices, dtype=int), values)
    sums = np.zeros(shape, values.dtype, order="F")
    for source, target in enumerate(indices):  # `np.add.at` is several times slower
        sums[..., target] += values[..., source]
    return sums


def _replay_on_masses(tree: EditedTree, network_masses: Array, word_fractions: Array | None) -> Array:
    """Edit masses of shape `(..., leaf_count)`. A split divides them by `word_fractions`, or else by prevalence."""
    masses, first_part = sum_by_index(network_masses, tree.topic_ids[0], tree.layer_sizes[0]), 0
    for edit in tree.leaf_edits:
        fractions = edit.get("fractions", ())
        if edit["type"] == "split" and word_fractions is not None:
            fractions = word_fractions[first_part : first_part + len(fractions)]
            first_part += len(fractions)
        edit_masses(masses, edit, fractions)
    return masses
