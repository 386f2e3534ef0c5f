"""The edits of a topic tree that need no texts, and so no torch. See docs/editing.md."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from ...errors import InputError
from ...hub.model_card import CardInfo
from ...models.tree_dcetm import EditedTree, TreeEdit
from ...tree.edit_table import EditTable, read_table_edits
from ...tree.labels import UndoStep, adapt_labels, create_undo_step, drop_stale_labels, update_labels
from ...tree.topic_tree import LABEL_FIELDS, TopicLayer, TopicTree

_EDITED_CONFIG_FIELDS = ("edits", "parents", "format_version", *LABEL_FIELDS.values())


class TreeEditor(ABC):
    """The editing methods that `TopicModel` and `SavedTopicModel` share. An edit that fails changes nothing."""

    card_: CardInfo
    _undo_steps: Sequence[UndoStep] = ()

    @property
    @abstractmethod
    def tree_(self) -> TopicTree:
        """The topics after the edits, with the labels of the config."""

    @abstractmethod
    def get_config(self) -> Any:
        """Return the object with the fields of `DcEtmConfig`, which the edits modify."""

    @abstractmethod
    def get_edited_tree(self) -> EditedTree | None:
        """Return the replay of the config's edits, or raise `ValueError` if one does not apply."""

    def rename(self, layer: int, topic: int, name: str | None) -> Self:
        """Give a topic a custom name, which is saved with the model.

        Args:
            layer: The layer of the topic.
            topic: The index of the topic in `layer`.
            name: The new name. None or an empty string removes the custom name.

        Returns:
            The estimator.

        Raises:
            InputError: If there is no such topic, or `name` is too long or belongs to another topic of the layer.
        """
        old_tree = self.tree_
        tree = old_tree.rename_topic(layer, topic, name)
        self._store_labels(tree)
        self._undo_steps = [*self._undo_steps, create_undo_step(old_tree, tree)]
        return self

    def merge_topics(self, layer: int, topics: Iterable[int]) -> Self:
        """Merge topics into the first of them, which gets exactly their texts. No other text changes its topic.

        Args:
            layer: The layer of the topics.
            topics: Two or more indices. The merged topic keeps the index and the parent of the first.

        Returns:
            The estimator.

        Raises:
            InputError: If `topics` are not distinct, existing topics of `layer`.
        """
        tree = self.tree_
        if isinstance(topics, str) or not isinstance(topics, Iterable):
            raise InputError(f"`topics` must be a list of topic indices, such as [3, 5], got {topics!r}.")
        indices = [tree.validate_topic(layer, topic) for topic in topics]
        if len(indices) < 2:
            raise InputError(f"A merge needs two or more distinct `topics`, got {indices}.")
        return self._add_edit({"type": "merge", "layer": tree.validate_layer(layer), "topics": indices})

    def move_topic(self, layer: int, topic: int, parent: int) -> Self:
        """Give a topic another parent. Its texts change only their broader topics.

        Args:
            layer: The layer of the topic.
            topic: The index of the topic in `layer`.
            parent: The index of the new parent in the next broader layer.

        Returns:
            The estimator.

        Raises:
            InputError: If `topic` or `parent` does not exist, or `layer` is the broadest.
        """
        tree = self.tree_
        layer, topic = tree.validate_layer(layer), tree.validate_topic(layer, topic)
        tree.get_parents(layer)
        parent = tree.validate_topic(layer + 1, parent)
        return self._add_edit({"type": "move", "layer": layer, "topics": [topic], "parents": [parent]})

    def delete_topic(self, layer: int, topic: int) -> Self:
        """Remove a topic and its descendants. `assign` then marks their texts as outliers.

        Args:
            layer: The layer of the topic.
            topic: The index of the topic in `layer`.

        Returns:
            The estimator.

        Raises:
            InputError: If there is no such topic, or it is the last of its layer.
        """
        tree = self.tree_
        layer, topic = tree.validate_layer(layer), tree.validate_topic(layer, topic)
        return self._add_edit({"type": "delete", "layer": layer, "topics": [topic]})

    def apply_edit_table(self, table: EditTable) -> Self:
        """Apply the names, parents and merges that were changed in a table of topics, as one edit.

        Args:
            table: The path of an .xlsx, .csv or .parquet file, a data frame, or a mapping of columns. It has the column
                `id`, and any of `name`, `parent` and `merge_into`.

        Returns:
            The estimator.

        Raises:
            InputError: If a row is invalid or ambiguous, or the table was exported from another model.
        """
        tree = self.tree_
        edits = read_table_edits(tree, table, self.get_config().edits or (), self._undo_steps)
        with self.group_edits():
            # From the top down, no parent disappears before it has received its new children.
            for layer in reversed(range(len(tree.layers))):
                if moves := {topic: parent for (index, topic), parent in edits.parents.items() if index == layer}:
                    self._add_edit({"type": "move", "layer": layer, "topics": [*moves], "parents": [*moves.values()]})
            for (layer, source), target in sorted(edits.merge_targets.items(), key=lambda item: -item[0][0]):
                if source in self.tree_.list_topics(layer):
                    self.merge_topics(layer, [target, source])
            if edits.names:
                self._undo_steps = [*self._undo_steps, UndoStep(edit_count=0, labels={})]
                self._store_labels(edits.rename_topics(self.tree_))
        return self

    def undo_edit(self) -> Self:
        """Revert the last rename, merge, split, move or deletion, or the last group of them, even after a reload.

        Returns:
            The estimator.

        Raises:
            InputError: If the model has no edit.
        """
        old_tree, edits = self.tree_, self.get_config().edits or []
        if not (self._undo_steps or edits):
            raise InputError("The model has no edit to undo.")
        # A model that was pushed, or that transformers saved, has its edits but not its earlier labels.
        *steps, step = self._undo_steps or [UndoStep(edit_count=1, labels={})]
        kept_count = max(0, len(edits) - step["edit_count"])
        self._set_edits(edits[:kept_count])
        self._store_labels(update_labels(drop_stale_labels(old_tree, self.tree_, edits[kept_count:]), step["labels"]))
        self._undo_steps = steps
        return self

    @contextmanager
    def group_edits(self) -> Iterator[None]:
        """Make the edits within the block one step of `undo_edit`, and revert them all if the block raises an error.

        Example:
            >>> with model.group_edits():
            ...     model.rename(0, 1, "Delivery").rename(0, 2, "Billing")
        """
        old_tree, old_steps = self.tree_, self._undo_steps
        with self._roll_back_on_error():
            yield
        if len(self._undo_steps) > len(old_steps) and list(self._undo_steps[: len(old_steps)]) == list(old_steps):
            edit_count = sum(step["edit_count"] for step in self._undo_steps[len(old_steps) :])
            self._undo_steps = [*old_steps, create_undo_step(old_tree, self.tree_, edit_count)]

    @contextmanager
    def record_label_changes(self) -> Iterator[None]:
        """Make the titles and descriptions that the block sets one step of `undo_edit`, even if it raises an error."""
        old_tree = self.tree_
        try:
            yield
        finally:
            if (step := create_undo_step(old_tree, self.tree_))["labels"]:
                self._undo_steps = [*self._undo_steps, step]

    def set_phrases(self, phrases: Mapping[str, Sequence[str] | None]) -> Self:
        """Store the ranked candidates for the default names of the topics that the `"layer.topic"` keys select.

        None removes a topic's value, and other topics keep theirs. An unknown key raises `InputError`.
        """
        return self._set_labels("phrases", {key: list(values or ()) for key, values in phrases.items()})

    def set_titles(self, titles: Mapping[str, str | None]) -> Self:
        """Store titles, which replace the default names but no custom name. The keys are as in `set_phrases`."""
        return self._set_labels("titles", titles)

    def set_descriptions(self, descriptions: Mapping[str, str | None]) -> Self:
        """Store one-line descriptions. The keys are as in `set_phrases`."""
        return self._set_labels("descriptions", descriptions)

    def _set_labels(self, name: str, values: Mapping[str, Any]) -> Self:
        tree = self.tree_
        if unknown_keys := sorted(map(str, values.keys() - tree.list_topic_keys())):
            raise InputError(f"`{name}` has the keys {unknown_keys[:5]}, which are no topics.", 'Use "layer.topic".')
        self._store_labels(update_labels(tree, {name: values}))
        return self

    def _attach_labels(self, layers: Sequence[TopicLayer]) -> TopicTree:
        config = self.get_config()
        return TopicTree(layers, **{name: dict(getattr(config, field) or {}) for name, field in LABEL_FIELDS.items()})

    def _store_labels(self, tree: TopicTree) -> None:
        for name, field in LABEL_FIELDS.items():
            setattr(self.get_config(), field, dict(getattr(tree, name)) or None)

    def _add_edit(self, edit: TreeEdit) -> Self:
        """Append a merge, split, move or deletion."""
        old_tree, config = self.tree_, self.get_config()
        with self.group_edits():
            if config.parents is None:  # they have followed from the weights
                config.parents = [list(layer.parents or ()) for layer in old_tree.layers[:-1]]
            self._set_edits([*(config.edits or ()), edit])
            self._store_labels(adapt_labels(old_tree, self.tree_, edit))
            self._undo_steps = [*self._undo_steps, UndoStep(edit_count=1, labels={})]
        return self

    def _set_edits(self, edits: list[TreeEdit]) -> None:
        if edits != (self.get_config().edits or []):
            self.card_ = replace(self.card_, scores=None)  # they describe other topics
        self.get_config().edits = edits or None
        try:
            self.get_edited_tree()
        except ValueError as error:
            raise InputError(str(error)) from None

    @contextmanager
    def _roll_back_on_error(self) -> Iterator[None]:
        config = self.get_config()
        config_fields = {name: getattr(config, name) for name in _EDITED_CONFIG_FIELDS}
        attributes = {**vars(self), "card_": self.card_, "_undo_steps": self._undo_steps}
        try:
            yield
        except BaseException:
            for name, value in config_fields.items():
                setattr(config, name, value)
            self.__dict__.update(attributes)
            raise
