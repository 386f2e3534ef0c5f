"""The edits of `TopicModel` that involve its network or its texts. See docs/editing.md."""

__lazy_modules__ = [
    "topicvae.estimators.topic_model.naming",
    "topicvae.estimators.topic_model.splitting",
    "topicvae.models.modeling_dcetm",
]

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from ...errors import InputError
from ...io.spooling import spool_texts
from ...models.configuration_dcetm import FORMAT_VERSION, DcEtmConfig
from ...models.editing_dcetm import TopicSplitter
from ...models.modeling_dcetm import DcEtmModel
from ...models.tree_dcetm import EditedTree, TreeEdit
from ...tree.labels import exclude_used_names
from ...validation import MAX_SEED, MAX_TOPICS, validate_integer
from ..base import BaseTopicEstimator
from .encoding import TextEncoder
from .naming import compute_phrases
from .splitting import MORE_TEXTS_REMEDY, fit_splitter, group_children, sample_topic_documents
from .tree_editor import TreeEditor

MAX_PART_COUNT = 50


class EditableTopicEstimator(BaseTopicEstimator, TreeEditor):
    """Adds splits to `TreeEditor`, and keeps the network's `TopicSplitter` consistent with the edits."""

    model_: DcEtmModel

    def split_topic(
        self, layer: int, topic: int, texts: Iterable[str], num_topics: int = 2, *, embeddings: ArrayLike | None = None
    ) -> Self:
        """Divide a topic into parts that have its parent. No text of another topic changes its topic.

        A finest topic is divided by clustering its texts, and a broader one by grouping its children. The largest part
        keeps the index and the custom name, and the others get the next unused indices.

        Args:
            layer: The layer of the topic.
            topic: The index of the topic in `layer`.
            texts: Texts such as the training texts. Those of other topics serve only to name the parts.
            num_topics: The number of parts.
            embeddings: Precomputed embeddings of `texts`, from the same source as in `fit`.

        Returns:
            The estimator.

        Raises:
            InputError: If there is no such topic, or it has too few texts or children for `num_topics` parts.
        """
        tree = self.tree_
        layer, topic = tree.validate_layer(layer), tree.validate_topic(layer, topic)
        part_count = validate_integer("num_topics", num_topics, 2, MAX_PART_COUNT)
        if len(tree.list_topic_keys()) + part_count - 1 > MAX_TOPICS:
            raise InputError(f"The model would have more than {MAX_TOPICS:,} topics.", "Merge some topics first.")
        children = tree.list_children(layer, topic)
        if layer > 0 and len(children) < part_count:
            raise InputError(
                f"Topic {layer}.{topic} has too few children for {part_count} parts: {len(children)}.",
                "Split one of its children first.",
            )
        (encoder, embeddings), texts = self._get_text_encoder(embeddings), spool_texts(texts)
        leaves = np.flatnonzero(tree.get_ancestors(layer) == topic).tolist()
        seed = validate_integer("seed", self.seed, 0, MAX_SEED)
        sample = sample_topic_documents(self.model_, encoder.iter_chunks(texts, embeddings), leaves, seed)
        if sample is None:
            raise InputError(f"None of the {len(texts):,} texts belongs to topic {layer}.{topic}.", MORE_TEXTS_REMEDY)
        parts = [topic, *range(tree.layer_sizes[layer], tree.layer_sizes[layer] + part_count - 1)]
        edit: TreeEdit = {"type": "split", "layer": layer, "topics": parts}
        splitter = None
        if layer == 0:
            splitter, edit["fractions"] = fit_splitter(sample, part_count)
        else:
            ancestors = torch.from_numpy(tree.get_ancestors(layer - 1))
            edit["children"] = group_children(sample, ancestors, children, part_count)
        with self.group_edits():
            self._keep_parts([self.model_.splitter, splitter])
            self._add_edit(edit)
            self._store_new_phrases(texts, embeddings, [f"{layer}.{part}" for part in parts])
        return self

    def get_config(self) -> DcEtmConfig:
        """Return the config of `model_`."""
        self._check_fitted()
        return self.model_.config

    def get_edited_tree(self) -> EditedTree | None:
        """Return the replay of the edits, which is the same object until they change."""
        return self.model_.get_edited_tree()

    def _store_new_phrases(self, texts: Iterable[str], embeddings: ArrayLike | None, keys: Collection[str]) -> None:
        """Replace the phrases of the topics `keys` with those of `texts`. No other topic changes its name."""
        if keys:
            tree, phrases = self.tree_, compute_phrases(self, texts, embeddings)
            other_keys = set(tree.list_topic_keys()).difference(keys)
            self.set_phrases(exclude_used_names(tree, {key: phrases.get(key, ()) for key in keys}, other_keys))

    def _add_edit(self, edit: TreeEdit) -> Self:
        super()._add_edit(edit)
        self.model_.config.format_version = FORMAT_VERSION
        return self

    def _set_edits(self, edits: list[TreeEdit]) -> None:
        super()._set_edits(edits)
        edited_tree = self.get_edited_tree()
        self._keep_parts([self.model_.splitter], edited_tree.part_count if edited_tree else 0)

    def _keep_parts(self, splitters: Iterable[TopicSplitter | None], part_count: int | None = None) -> None:
        """Replace the network's splitter with the first `part_count` rows of `splitters`, by default all."""
        states = [splitter.state_dict() for splitter in splitters if splitter is not None]
        self.model_.splitter = None
        if states and part_count != 0:
            buffers = {name: torch.cat([state[name].cpu() for state in states])[:part_count] for name in states[0]}
            self.model_.splitter = TopicSplitter(**buffers).to(self.model_.device)

    @contextmanager
    def _roll_back_on_error(self) -> Iterator[None]:
        model, splitter = self.model_, self.model_.splitter
        try:
            with super()._roll_back_on_error():
                yield
        except BaseException:
            model.splitter = splitter
            raise

    @abstractmethod
    def _get_text_encoder(self, embeddings: ArrayLike | None) -> tuple[TextEncoder, NDArray[Any] | None]:
        """Return the encoder of `model_`, and validate the `embeddings` argument of a call."""
