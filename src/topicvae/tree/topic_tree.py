"""`TopicTree`: the parents, prevalence, top words and names of a model's topics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..validation import validate_integer
from .naming import generate_tree_names

TOP_WORD_COUNT = 30  # per topic, in an estimator's `tree_` and in the saved tree
MAX_NAME_LENGTH = 200
# The fields of `TopicTree` that map "layer.topic" to text, and the fields of dc-ETM's config that store them.
LABEL_FIELDS = {
    "custom_names": "topic_names",
    "phrases": "topic_phrases",
    "titles": "topic_titles",
    "descriptions": "topic_descriptions",
}


@dataclass(frozen=True)
class TopicLayer:
    """The topics of one layer. Each field has one entry per topic.

    A topic that an edit has removed keeps its index. It has prevalence 0, no words and an arbitrary valid parent index.

    Attributes:
        prevalence: Each topic's fraction of the training texts.
        top_words: The words of each topic, in descending order of rank.
        parents: The index of each topic's parent in the next broader layer, or None in the broadest layer.
    """

    prevalence: Sequence[float]
    top_words: Sequence[Sequence[str]]
    parents: Sequence[int] | None = None


@dataclass(frozen=True)
class TopicTree:
    """An immutable topic hierarchy. Layer 0 is the finest, and a negative index counts from the broadest.

    Every method raises `InputError` for a layer or topic index that is out of range.

    Attributes:
        layers: The layers, finest first. A generator has exactly one.
        custom_names: The names that the user assigned, keyed by `"layer.topic"`.
        phrases: The candidates for each topic's default name, best first, with the same keys.
        titles: The names that a language model wrote, with the same keys.
        descriptions: The one-line descriptions that a language model wrote, with the same keys.
    """

    layers: Sequence[TopicLayer]
    custom_names: Mapping[str, str] = field(default_factory=dict)
    phrases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    titles: Mapping[str, str] = field(default_factory=dict)
    descriptions: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Build a tree from the result of `dataclasses.asdict`."""
        labels = {name: data[name] for name in LABEL_FIELDS if name in data}
        return cls([TopicLayer(**layer) for layer in data["layers"]], **labels)

    @property
    def layer_sizes(self) -> list[int]:
        """The number of topic indices in each layer, finest first, including those of removed topics."""
        return [len(layer.prevalence) for layer in self.layers]

    def validate_layer(self, layer: int) -> int:
        """Return the non-negative index of `layer`."""
        return validate_layer_index(layer, len(self.layers))

    def validate_topic(self, layer: int, topic: object) -> int:
        """Return `topic` as the index of a topic that exists in `layer`."""
        layer = self.validate_layer(layer)
        index = validate_integer("topic", topic, 0, self.layer_sizes[layer] - 1)
        if not self.layers[layer].top_words[index]:
            raise InputError(f"An edit has removed topic {layer}.{index}.", "Use another topic, or undo that edit.")
        return index

    def list_topics(self, layer: int) -> list[int]:
        """Return the indices of the topics that exist in `layer`, in ascending order."""
        return [topic for topic, words in enumerate(self.layers[self.validate_layer(layer)].top_words) if words]

    def list_topic_keys(self) -> list[str]:
        """Return `"layer.topic"` for every topic that exists, finest layer first."""
        return [f"{layer}.{topic}" for layer in range(len(self.layers)) for topic in self.list_topics(layer)]

    def list_children(self, layer: int, topic: int) -> list[int]:
        """Return the children of a topic in ascending order. A finest topic has none."""
        layer, topic = self.validate_layer(layer), self.validate_topic(layer, topic)
        if layer == 0:
            return []
        parents = self.get_parents(layer - 1)
        return [child for child in self.list_topics(layer - 1) if parents[child] == topic]

    def get_prevalence(self, layer: int) -> NDArray[np.float32]:
        """Return the prevalence of each topic in `layer`, of shape `(num_topics,)`."""
        return np.array(self.layers[self.validate_layer(layer)].prevalence, np.float32)

    def rank_topics(self, layer: int) -> list[int]:
        """Return the result of `list_topics` in descending order of prevalence."""
        return sorted(self.list_topics(layer), key=self.get_prevalence(layer).__getitem__, reverse=True)

    def get_top_words(self, layer: int, top_n: int) -> list[list[str]]:
        """Return the first `top_n` words of each topic in `layer`, or all that the tree stores if it has fewer."""
        top_n = validate_integer("top_n", top_n, 1)
        return [list(words[:top_n]) for words in self.layers[self.validate_layer(layer)].top_words]

    def get_parents(self, layer: int) -> NDArray[np.int64]:
        """Return the index in the next broader layer of each topic's parent, of shape `(num_topics,)`.

        Raises:
            InputError: If `layer` is the broadest.
        """
        parents = self.layers[self.validate_layer(layer)].parents
        if parents is None:
            raise InputError(f"Layer {layer} is the broadest, so its topics have no parents.", "Use a finer layer.")
        return np.array(parents, np.int64)

    def get_ancestors(self, layer: int) -> NDArray[np.int64]:
        """Return the ancestor in `layer` of each finest topic, of shape `(num_finest_topics,)`."""
        ancestors = np.arange(self.layer_sizes[0])
        for finer_layer in range(self.validate_layer(layer)):
            ancestors = self.get_parents(finer_layer)[ancestors]
        return ancestors

    def get_custom_names(self, layer: int) -> dict[int, str]:
        """Return the names that the user assigned in `layer`, keyed by topic index."""
        prefix = f"{self.validate_layer(layer)}."
        return {
            int(key.removeprefix(prefix)): name for key, name in self.custom_names.items() if key.startswith(prefix)
        }

    def get_names(self, layer: int) -> list[str]:
        """Return a unique name for each topic in `layer`: its custom name, title or default name.

        The name of a removed topic is empty.
        """
        return list(self._names[self.validate_layer(layer)])

    @cached_property
    def _names(self) -> list[list[str]]:
        top_words = [[words[:TOP_WORD_COUNT] for words in layer.top_words] for layer in self.layers]
        return generate_tree_names(top_words, self.phrases, self.titles, self.custom_names)

    def rename_topic(self, layer: int, topic: int, name: str | None) -> Self:
        """Return a copy of the tree in which one topic has a custom name.

        Args:
            layer: The layer of the topic.
            topic: The index of the topic in `layer`.
            name: The new name. None or an empty string removes the custom name.

        Raises:
            InputError: If `name` is not a string, is too long, or belongs to another topic of the layer.
        """
        layer, topic = self.validate_layer(layer), self.validate_topic(layer, topic)
        if not isinstance(name, str | None):
            raise InputError(f"`name` must be a string or None, got {type(name).__name__}.")
        name = " ".join((name or "").split())
        if len(name) > MAX_NAME_LENGTH:
            raise InputError(f"`name` must have at most {MAX_NAME_LENGTH} characters, got {len(name):,}.")
        for other_topic, other_name in self.get_custom_names(layer).items():
            if other_name == name and other_topic != topic:
                raise InputError(f"Topic {layer}.{other_topic} is already called {name!r}.", "Choose another name.")
        custom_names = {**self.custom_names, f"{layer}.{topic}": name}
        return replace(self, custom_names={key: value for key, value in custom_names.items() if value})


def validate_layer_index(layer: object, layer_count: int) -> int:
    """Return the non-negative index of `layer`, or raise `InputError` if there is no such layer."""
    if not isinstance(layer, Integral) or not -layer_count <= int(layer) < layer_count:
        raise InputError(
            f"There is no layer {layer!r}.", f"Use 0 (finest) to {layer_count - 1}, or -1 for the broadest."
        )
    return int(layer) % layer_count
