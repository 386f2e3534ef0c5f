"""`SavedTopicModel`: the topics of a model directory, read and edited without importing torch."""

__lazy_modules__ = ["topicvae.hub.card_content"]

import logging
import math
import re
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer

from ...hub.card_content import build_card_content
from ...hub.estimator_files import read_estimator_files, write_estimator_files
from ...hub.model_card import render_card
from ...hub.model_directory import (
    CONFIG_FILE,
    DCETM,
    FALLBACK_CARD_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    read_json_object,
    read_topic_tree,
    read_weights_digest,
    stage_model_files,
    write_config_and_tree,
)
from ...models.tree_dcetm import EditedTree, edit_topic_word_matrices
from ...text.word_tokenizer import get_vocabulary
from ...tree.edited_layers import build_edited_layers, select_top_words
from ...tree.topic_tree import LABEL_FIELDS, TOP_WORD_COUNT, TopicLayer, TopicTree, validate_layer_index
from .tree_editor import TreeEditor

logger = logging.getLogger(__name__)

# The code in a directory of an earlier format cannot apply edits. `compute_word_probabilities` covers one variant.
_REQUIRED_CONFIG = {
    "model_type": DCETM.model_type,
    "format_version": 3,
    "dtype": "float32",
    "variant": "beta",
    "skip_connections": True,
}
# The tensors that the network declares as parameters. The others are buffers.
_PARAMETER_NAME = re.compile(r"decoder\..*|encoder\..*\.(?:weight|bias)")


class SavedTopicModel(TreeEditor):
    """The topics, labels and edits of a saved dc-ETM, with the same results as `TopicModel`. It cannot read texts.

    Use `open_directory`, which checks that the files are unchanged since a `TopicModel` saved them.
    """

    def __init__(self, directory: Path, config: dict[str, Any], saved_tree: TopicTree) -> None:
        self.directory, self._saved_tree = directory, saved_tree
        self._config = SimpleNamespace(**dict.fromkeys(LABEL_FIELDS.values()) | config)
        self._state, self.card_ = read_estimator_files(DCETM, directory)
        self._weights = safe_open(directory / WEIGHTS_FILE, "numpy")
        self._undo_steps = self._state.get("undo_steps") or ()
        self._edited_tree: tuple[str, EditedTree] | None = None
        self.language, self.language_ = self._state["language"], self._state["language_"]
        self.vocabulary = self.vocabulary_ if self._state.get("fixed_vocabulary") else None
        self.num_texts_: int | None = self._state["num_texts_"]
        self._saved_edited_tree = self.get_edited_tree()
        self._cached_layers = self._saved_edited_tree, saved_tree.layers

    @classmethod
    def open_directory(cls, directory: Path) -> Self | None:
        """Return the model in `directory`, or None if it needs `TopicModel`, which also reports any corrupt file."""
        config = read_json_object(directory / CONFIG_FILE)
        is_supported = all(config.get(name) == value for name, value in _REQUIRED_CONFIG.items())
        is_complete = all((directory / name).is_file() for name in DCETM.required_files)
        # The tree's checksum covers the config, the weights and the tokenizer, which were valid when it was saved.
        if not (is_supported and is_complete) or (tree := read_topic_tree(directory)) is None:
            return None
        try:
            model = cls(directory, config, tree)
            return model if model._state["card_weights"] == read_weights_digest(directory) else None
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            logger.info("Cannot read %s in %s: %r.", DCETM.estimator_file, directory, error)
            return None

    @property
    def can_save(self) -> bool:
        """Whether `save` would write what `TopicModel` does, which can be false only after `undo_edit`.

        Undoing the split of a finest topic removes weights. And only torch reproduces the order of tied top words in a
        topic that an undo restores.
        """
        tree, saved_tree = self.get_edited_tree(), self._saved_edited_tree
        restored_topics = self._find_unmodified_topics(tree) - self._find_unmodified_topics(saved_tree)
        return _count_parts(tree) == _count_parts(saved_tree) and not any(
            _has_tied_top_words(self._topic_word_matrices[layer][:, index]) for layer, index in restored_topics
        )

    @property
    def tree_(self) -> TopicTree:
        """As in `TopicModel`."""
        if (edited_tree := self.get_edited_tree()) is not self._cached_layers[0]:
            layers = self._network_layers
            if edited_tree is not None:
                leaf_matrix = self._topic_word_matrices[0]
                layers = build_edited_layers(edited_tree, layers, self.vocabulary_, leaf_matrix, self._word_fractions)
            self._cached_layers = edited_tree, layers
        return self._attach_labels(self._cached_layers[1])

    @cached_property
    def vocabulary_(self) -> list[str]:
        """As in `TopicModel`."""
        return get_vocabulary(self.get_tokenizer())

    def topic_word(self, layer: int = 0) -> NDArray[np.float32]:
        """As in `TopicModel`."""
        matrices = self._topic_word_matrices
        if (tree := self.get_edited_tree()) is not None:
            leaf_prevalence = self.read_weight("topic_shares")[: self._config.num_topics[0]]
            matrices = edit_topic_word_matrices(tree, matrices, leaf_prevalence, self._word_fractions)
        return matrices[validate_layer_index(layer, len(matrices))].T

    def save(self) -> None:
        """Atomically replace the files that edits change: the config, the tree, the state and the card."""
        assert self.can_save
        tree, state = self.tree_, self._state | {"undo_steps": list(self._undo_steps)}
        names = filter(_PARAMETER_NAME.fullmatch, self._weights.keys())
        parameter_count = sum(math.prod(self._weights.get_slice(name).get_shape()) for name in names)
        content = build_card_content(DCETM, self.card_, tree, self._config, parameter_count, state)
        card_text = render_card(content, self.card_, None, self._state["card_weights"])
        with stage_model_files(self.directory, [FALLBACK_CARD_FILE]) as staging:
            write_config_and_tree(vars(self._config), tree, staging, self.directory)
            write_estimator_files(DCETM, staging, self.directory, state, self.card_, card_text)

    def get_config(self) -> SimpleNamespace:
        """Return the fields of config.json."""
        return self._config

    def get_edited_tree(self) -> EditedTree | None:
        """Return the replay of the edits, which is the same object until they change."""
        config = self._config
        if not (config.edits or config.topic_ids):
            return None
        if self._edited_tree is None or self._edited_tree[0] != str(config.edits):
            tree = EditedTree(config.num_topics, config.parents, config.topic_ids, config.edits or ())
            self._edited_tree = str(config.edits), tree
        return self._edited_tree[1]

    def get_tokenizer(self) -> Tokenizer:
        """Return the tokenizer."""
        return self._tokenizer

    def read_weight(self, name: str) -> NDArray[Any]:
        """Return a tensor of the network. A floating-point one has the type float32."""
        values = self._weights.get_tensor(name)
        return values.astype(np.float32) if values.dtype == np.float16 else values

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.directory / TOKENIZER_FILE))

    @cached_property
    def _word_fractions(self) -> NDArray[np.float32] | None:
        return self.read_weight("splitter.word_fractions") if _count_parts(self._saved_edited_tree) else None

    @cached_property
    def _topic_word_matrices(self) -> list[NDArray[np.float32]]:
        config = self._config
        probabilities = compute_word_probabilities(
            self.read_weight("decoder.topic_embeddings"),
            self.read_weight("decoder.word_embeddings"),
            self.read_weight("decoder.word_bias") if config.biases else None,
            config.word_floor,
        )
        return np.hsplit(probabilities.T, np.cumsum(config.num_topics)[:-1])

    @cached_property
    def _network_layers(self) -> list[TopicLayer]:
        """The layers without edits, with the saved top words wherever the saved tree has them."""
        config, saved_layers, tree = self._config, self._saved_tree.layers, self._saved_edited_tree
        if tree is None:
            return list(saved_layers)
        prevalence, layers = np.split(self.read_weight("topic_shares"), np.cumsum(config.num_topics)[:-1]), []
        unmodified_topics = self._find_unmodified_topics(tree)
        for layer, parents in enumerate([*config.parents, None]):
            top_words = [
                saved_layers[layer].top_words[topic]
                if (layer, index) in unmodified_topics
                else select_top_words(self._topic_word_matrices[layer][:, index], self.vocabulary_, TOP_WORD_COUNT)
                for index, topic in enumerate(tree.topic_ids[layer])
            ]
            layers.append(TopicLayer(prevalence[layer].tolist(), top_words, parents))
        return layers

    def _find_unmodified_topics(self, tree: EditedTree | None) -> set[tuple[int, int]]:
        """Return the layer and the index in the network of each topic that `tree` neither modifies nor removes."""
        if tree is None:
            return {(layer, index) for layer, size in enumerate(self._config.num_topics) for index in range(size)}
        return {
            (layer, index)
            for layer, ids in enumerate(tree.topic_ids)
            for index, topic in enumerate(ids)
            if topic in tree.parents[layer] and topic not in tree.modified_topics[layer]
        }


def _has_tied_top_words(probabilities: NDArray[np.float32]) -> bool:
    largest = np.sort(probabilities)[-TOP_WORD_COUNT - 1 :]
    return bool(np.isclose(largest[1:], largest[:-1], rtol=1e-6, atol=0).any())


def _count_parts(tree: EditedTree | None) -> int:
    return tree.part_count if tree else 0


def compute_word_probabilities(
    topic_embeddings: NDArray[np.float32],
    word_embeddings: NDArray[np.float32],
    bias: NDArray[np.float32] | None,
    floor: float,
) -> NDArray[np.float32]:
    """Compute `project_topics_by_embedding` in NumPy, for all layers, with shape `(num_topics, vocab_size)`."""
    values = topic_embeddings @ word_embeddings.T
    if bias is not None:
        values += bias.T
    values -= values.max(axis=1, keepdims=True)
    np.exp(values, out=values)
    values *= (1 - floor) / values.sum(axis=1, keepdims=True)
    values += floor / len(word_embeddings)
    return values
