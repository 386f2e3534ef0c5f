"""The classes of synthetic rows: the topics of a generator or of a tree, or the user's labels."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from ...io.table import normalize_group_labels
from ...metrics.representations import MAX_CLASS_COUNT
from ...progress import show_phase
from ...validation import validate_column_length
from ..topic_model.assignment import assign_paths
from ..topic_model.estimator import TopicModel
from ..topic_model.hierarchy import UNLABELED
from .estimator import TopicGenerator
from .label_classifier import LabelClassifier
from .steering import (
    KEYWORD_PROBABILITY,
    Steering,
    build_class_steerings,
    build_node_steerings,
    build_topic_steerings,
)
from .tokenization import encode_passages

MAX_EXAMPLE_COUNT = 12_000


class RowClasses(NamedTuple):
    """The classes that rows can have, counted from 0.

    Attributes:
        columns: By column name, the value for each class.
        subjects: The name of each class in messages.
        prevalence: The fraction of the corpus in each class.
        indices: The classes that exist, which excludes removed topics.
        find_index: Returns the class for a key of `shares`, or raises `InputError`.
        build_steerings: Returns the steering for each of a list of classes.
        predict_classes: Returns the class of each of a list of texts, or -1 for none.
    """

    columns: dict[str, list[Any]]
    subjects: list[str]
    prevalence: NDArray[np.floating]
    indices: Sequence[int]
    find_index: Callable[[Any], int]
    build_steerings: Callable[[list[int]], list[Steering]]
    predict_classes: Callable[[Sequence[str]], NDArray[np.intp]]


def build_topic_classes(generator: TopicGenerator, topic_model: TopicModel | None, layer: int | None) -> RowClasses:
    """Return the topics in `layer` of `topic_model`, or without it those of `generator`."""
    if topic_model is None:
        if layer is not None:
            raise InputError(f"A `layer` of {layer!r} requires `tree`.")
        tree, tree_layer = generator.tree_, 0
    else:
        tree, tree_layer = topic_model.tree_, topic_model.tree_.validate_layer(-1 if layer is None else layer)

    def build_steerings(topics: list[int]) -> list[Steering]:
        if topic_model is None:
            return build_topic_steerings(generator.model_, generator.topic_word()[topics])
        return build_node_steerings(
            generator.model_, generator.vocabulary_, topic_model, tree_layer, topics, KEYWORD_PROBABILITY
        )

    def predict_classes(texts: Sequence[str]) -> NDArray[np.intp]:
        if topic_model is None:
            proportions, has_known_words = generator.transform_with_mask(texts)
            return np.where(has_known_words, proportions.argmax(axis=1), -1)
        try:
            paths = assign_paths(topic_model, texts)
        except InputError:  # the model was fitted on precomputed embeddings
            return topic_model.transform_counts(topic_model.counts(texts), tree_layer).argmax(axis=1)
        return np.where(paths.has_known_words, paths.topics[tree_layer], -1)

    names = tree.get_names(tree_layer)
    return RowClasses(
        columns={"topic": list(range(len(names))), "topic_name": names},
        subjects=[f"Topic {topic}" for topic in range(len(names))],
        prevalence=tree.get_prevalence(tree_layer),
        indices=tree.list_topics(tree_layer),
        find_index=partial(tree.validate_topic, tree_layer),
        build_steerings=build_steerings,
        predict_classes=predict_classes,
    )


def build_label_classes(
    generator: TopicGenerator, texts: list[str], labels: Iterable[Hashable | None], rng: np.random.Generator
) -> RowClasses:
    """Return the distinct `labels`, with a classifier that is trained on at most `MAX_EXAMPLE_COUNT` of `texts`.

    Raises:
        InputError: Unless there is one label per text, and the texts that are not empty have 2 to 1,000 labels.
    """
    values = validate_column_length(texts, "labels", labels)
    if any(isinstance(value, Iterable) and not isinstance(value, str) for value in values):
        raise InputError("`labels` must have one string, number or None per text, but contains a collection.")
    rows = [row for row, text in enumerate(texts) if text.strip()]
    names = normalize_group_labels(values[row] for row in rows)
    first_values: dict[str, Any] = {}
    for row, name in zip(rows, names, strict=True):
        if name is not None and name not in first_values:
            first_values[name] = name if isinstance(values[row], str) else np.asarray(values[row]).item()
    if not 2 <= len(first_values) <= MAX_CLASS_COUNT:
        raise InputError(
            f"The texts must have 2 to {MAX_CLASS_COUNT:,} distinct labels, got {len(first_values):,}.",
            "Check that the labels come from the right column.",
        )
    index_by_name = {name: index for index, name in enumerate(first_values)}
    classes = np.array([UNLABELED if name is None else index_by_name[name] for name in names])

    # The sample takes one text of each class, then the other labeled texts, and then the unlabeled ones.
    priorities = rng.random(len(rows)) + (classes == UNLABELED)
    priorities[np.unique(classes, return_index=True)[1]] = -1
    sample = np.sort(priorities.argsort()[:MAX_EXAMPLE_COUNT])
    examples = [texts[rows[index]] for index in sample]
    with show_phase("Learning the labels", generator.progress):
        classifier = LabelClassifier(generator.tokenizer_, generator.language_, examples, classes[sample])
        example_passages = encode_passages(generator.tokenizer_, examples)
        steerings = build_class_steerings(generator.model_, example_passages, classifier.classes)

    def find_index(label: Any) -> int:
        name = normalize_group_labels([*first_values, label])[-1]
        if name not in index_by_name:
            raise InputError(f"`shares` has the label {label!r}, but no text has it.", "Check its spelling.")
        return index_by_name[name]

    return RowClasses(
        columns={"label": list(first_values.values())},
        subjects=[f"Label {name!r}" for name in first_values],
        prevalence=np.bincount(classifier.classes) / len(sample),
        indices=range(len(first_values)),
        find_index=find_index,
        build_steerings=lambda indices: [steerings[index] for index in indices],
        predict_classes=classifier.predict_classes,
    )
