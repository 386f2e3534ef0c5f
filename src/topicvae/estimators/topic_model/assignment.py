"""Assignment of each text to one root-to-leaf path of the topic tree."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import torch
from numpy.typing import ArrayLike, NDArray

from ...io.arrow_arrays import convert_from_numpy, convert_from_strings
from ...io.arrow_formats import ArrowSpool
from ...io.spooling import SpoolFile
from ...io.table import Columns
from ...models.preprocessing_dcetm import Documents
from ...progress import track_progress
from ...tree.naming import join_terms
from ...tree.topic_tree import TopicTree
from ...validation import MAX_IN_MEMORY_TEXTS, iter_validated_texts
from .estimator import TopicModel

OUTLIER_COLUMN = "is_outlier"
NO_KNOWN_WORDS_COLUMN = "no_known_words"
BATCHES_PER_ARRAY = 8
LABEL_WORD_COUNT = 5  # the top terms in a `topic_{layer}_words` column
HALF_TYPICALITY_WORD_COUNT = 5  # the number of distinct terms at which typicality is half of the weight
# A second finest topic is reported if it has this proportion, and this fraction of the first one's.
MIN_SECOND_WEIGHT, MIN_SECOND_WEIGHT_RATIO = 0.2, 0.5


class TopicPaths(NamedTuple):
    """For each text, its strongest finest topic and that topic's ancestors. The last axis of every field is the text.

    Attributes:
        topics: The topic on the path in each layer, of shape `(num_layers, num_texts)`.
        weights: The text's proportion of that topic, of the same shape.
        second_topics: The second strongest finest topic.
        second_weights: Its proportion, which is 0 if the layer has one topic.
        distinct_word_counts: The number of distinct terms in each text.
        has_known_words: Whether each text has a term or an embedding.
        is_outlier: Whether each text fits no topic, as do those without a known word or with a deleted topic.
    """

    topics: NDArray[np.int64]
    weights: NDArray[np.float64]
    second_topics: NDArray[np.int64]
    second_weights: NDArray[np.float64]
    distinct_word_counts: NDArray[np.int64]
    has_known_words: NDArray[np.bool]
    is_outlier: NDArray[np.bool]

    @property
    def typicality(self) -> NDArray[np.float64]:
        """The weights, discounted for short texts: a one-word text can have weight 1 but is a poor example."""
        return self.weights * self.distinct_word_counts / (self.distinct_word_counts + HALF_TYPICALITY_WORD_COUNT)


def assign_paths(model: TopicModel, texts: Iterable[str], embeddings: ArrayLike | None = None) -> TopicPaths:
    """Find the path through the topic tree of `model` for each of `texts`."""
    tree = model.tree_
    shapes = [(len(tree.layers), 0)] * 2 + [(0,)] * 5
    dtypes = (int, float, int, float, int, bool, bool)
    empty_paths: list[NDArray[Any]] = [np.empty(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    batches = iter_paths(model, iter_validated_texts(texts, MAX_IN_MEMORY_TEXTS), embeddings)
    return concatenate_paths([empty_paths, *batches])


def assign(
    model: TopicModel, texts: Iterable[str], *, assign_outliers: bool = False, embeddings: ArrayLike | None = None
) -> dict[str, list[Any]]:
    """Assign each text to its strongest finest topic, and to that topic's ancestor in every other layer.

    Args:
        model: A fitted `TopicModel`.
        texts: The texts to assign.
        assign_outliers: Whether a text that fits no topic gets the nearest one anyway, if it has a known word.
        embeddings: Precomputed embeddings of `texts`, from the same source as in `fit`.

    Returns:
        Columns with one value per text. Each layer, broadest first, has `topic_{layer}`, `topic_{layer}_name`,
        `topic_{layer}_words` and `topic_{layer}_weight`. `second_topic`, `second_topic_name` and `second_topic_weight`
        follow, which are None unless a second finest topic is strong. The last columns are `is_outlier` and
        `no_known_words`. All other columns are None for an outlier.

    Raises:
        InputError: If `texts` is not an iterable of strings, or `embeddings` is missing or does not match.
        NotFittedError: If `model` is not fitted.

    Example:
        >>> assign(model, ["The soup was cold.", "Delivery took a week."])["topic_0_name"]
    """
    columns = _ColumnBuilder(model.tree_, assign_outliers).build_columns(assign_paths(model, texts, embeddings))
    return {name: column.to_list() for name, column in columns.items()}


def spool_assignments(
    tree: TopicTree, batches: Iterable[TopicPaths], text_count: int, assign_outliers: bool = False
) -> Columns:
    """Convert the results of `iter_paths` to the columns of `assign`, for a corpus that may not fit in memory."""
    spools: dict[str, ArrowSpool] = {}
    builder, spool_file = _ColumnBuilder(tree, assign_outliers), SpoolFile()
    with track_progress("Assigning topics", text_count) as advance:
        for paths in map(concatenate_paths, batched(batches, BATCHES_PER_ARRAY)):
            for name, column in builder.build_columns(paths).items():
                array = column.to_arrow()
                spools.setdefault(name, ArrowSpool(pyarrow.schema({name: array.type}), spool_file)).append_array(array)
            advance(len(paths.is_outlier))
    return dict(spools)


def iter_paths(model: TopicModel, texts: Iterable[str], embeddings: ArrayLike | None = None) -> Iterator[TopicPaths]:
    """Yield the paths of consecutive batches of validated `texts`."""
    return model.map_proportions(build_path_finder(model), texts, embeddings)


def build_path_finder(model: TopicModel) -> Callable[[Documents, list[torch.Tensor], torch.Tensor], TopicPaths]:
    """Return the function for `map_proportions` that finds the paths of a batch. It overwrites the proportions."""
    tree = model.tree_
    ancestors = np.stack([tree.get_ancestors(layer) for layer in range(len(tree.layers))])

    def find_paths(batch: Documents, proportions: list[torch.Tensor], is_deleted: torch.Tensor) -> TopicPaths:
        layers = [layer.float().cpu().numpy() for layer in proportions]
        rows, topics = np.arange(len(layers[0])), ancestors[:, layers[0].argmax(1)]
        weights = np.array([layer[rows, ids] for layer, ids in zip(layers, topics, strict=True)], float)
        layers[0][rows, topics[0]] = 0
        second_topics = layers[0].argmax(1)
        return TopicPaths(
            topics=topics,
            weights=weights,
            second_topics=second_topics,
            second_weights=layers[0][rows, second_topics].astype(float),
            distinct_word_counts=batch.counts.offsets.diff().cpu().numpy(),
            has_known_words=batch.has_content.cpu().numpy(),
            is_outlier=(model.model_.find_network_outliers(batch) | is_deleted).cpu().numpy(),
        )

    return find_paths


def concatenate_paths(batches: Iterable[Iterable[NDArray[Any]]]) -> TopicPaths:
    """Join the paths of one or more consecutive batches."""
    return TopicPaths(*(np.concatenate(arrays, axis=-1) for arrays in zip(*batches, strict=True)))


class _Column(NamedTuple):
    """An output column, which is null where `is_valid` is false. With `labels`, its `values` are indices into those."""

    values: NDArray[Any]
    is_valid: NDArray[np.bool]
    labels: list[str] | None = None

    def to_list(self) -> list[Any]:
        values = self.values if self.labels is None else np.array(self.labels, object)[self.values]
        return np.where(self.is_valid, values, np.array(None)).tolist()

    def to_arrow(self) -> pyarrow.Array:
        array = convert_from_numpy(self.values, self.is_valid)
        if self.labels is None:
            return array
        return pyarrow.DictionaryArray.from_arrays(array, convert_from_strings(self.labels))


class _ColumnBuilder:
    """Converts paths to the columns of `assign`. It formats the names and the top terms once for all batches."""

    def __init__(self, tree: TopicTree, assign_outliers: bool) -> None:
        layers = range(len(tree.layers))
        self.assign_outliers = assign_outliers
        self.names = [tree.get_names(layer) for layer in layers]
        self.words = [list(map(join_terms, tree.get_top_words(layer, LABEL_WORD_COUNT))) for layer in layers]

    def build_columns(self, paths: TopicPaths) -> dict[str, _Column]:
        is_assigned = paths.has_known_words if self.assign_outliers else ~paths.is_outlier
        has_second = is_assigned & (
            paths.second_weights >= np.maximum(MIN_SECOND_WEIGHT, MIN_SECOND_WEIGHT_RATIO * paths.weights[0])
        )
        columns = {}
        for layer in reversed(range(len(self.names))):
            topics = paths.topics[layer]
            columns[f"topic_{layer}"] = _Column(topics, is_assigned)
            columns[f"topic_{layer}_name"] = _Column(topics, is_assigned, self.names[layer])
            columns[f"topic_{layer}_words"] = _Column(topics, is_assigned, self.words[layer])
            columns[f"topic_{layer}_weight"] = _Column(paths.weights[layer].round(4), is_assigned)
        return columns | {
            "second_topic": _Column(paths.second_topics, has_second),
            "second_topic_name": _Column(paths.second_topics, has_second, self.names[0]),
            "second_topic_weight": _Column(paths.second_weights.round(4), has_second),
            OUTLIER_COLUMN: _Column(paths.is_outlier, np.ones_like(is_assigned)),
            NO_KNOWN_WORDS_COLUMN: _Column(~paths.has_known_words, np.ones_like(is_assigned)),
        }
