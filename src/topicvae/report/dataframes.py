"""Data frames that describe the topics of a `TopicModel` and the texts assigned to them.

As in `assign`, a text belongs to one topic per layer, and these topics form a path through the tree. An outlier
belongs to no topic. In every function, layer 0 is the finest and layer -1 the broadest.
"""

from __future__ import annotations

__lazy_modules__ = ["pandas"]

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..estimators.topic_model.assignment import assign_paths
from ..estimators.topic_model.estimator import TopicModel
from ..io.dates import compute_period_starts, parse_dates
from ..io.table import normalize_group_labels, sort_naturally
from ..text.vectorizer import drop_empty_rows
from ..tree.topic_tree import TopicTree
from ..validation import validate_column_length, validate_integer, validate_texts
from .plots import compute_topic_coordinates
from .trends import compute_wilson_interval

TABLE_WORD_COUNT = 10


def topic_table(
    tree: TopicModel, texts: Iterable[str] | None = None, *, embeddings: ArrayLike | None = None
) -> pd.DataFrame:
    """List every topic, starting with the broadest layer.

    Args:
        tree: A fitted topic model.
        texts: Texts to assign and count per topic.
        embeddings: Precomputed embeddings of `texts`, for a model that was fitted on such.

    Returns:
        One row per topic, with the columns `layer`, `topic`, `name`, `parent` (missing in the broadest layer), `share`
        (of the assigned training texts), `texts` (only if `texts` is given) and `words` (the top 10).
    """
    topic_tree = tree.tree_
    paths = None if texts is None else assign_paths(tree, texts, embeddings)
    frames = []
    for layer in reversed(range(len(topic_tree.layers))):
        frame = _build_name_frame(topic_tree, layer)
        frame.insert(0, "layer", layer)
        frame["parent"] = pd.Series(topic_tree.layers[layer].parents, dtype="Int64")
        frame["share"] = pd.Series(topic_tree.get_prevalence(layer))
        if paths is not None:
            topics = paths.topics[layer][~paths.is_outlier]
            frame["texts"] = pd.Series(np.bincount(topics, minlength=topic_tree.layer_sizes[layer]))
        frames.append(frame.assign(words=pd.Series(topic_tree.get_top_words(layer, TABLE_WORD_COUNT))))
    return pd.concat(frames, ignore_index=True)


def typical_texts(
    tree: TopicModel, texts: Iterable[str], layer: int = -1, n: int = 3, *, embeddings: ArrayLike | None = None
) -> pd.DataFrame:
    """Find the distinct texts with the highest proportion of each topic. Texts with few words rank lower.

    Args:
        tree: A fitted topic model.
        texts: The candidate texts.
        layer: The layer of the topics.
        n: The maximum number of texts per topic.
        embeddings: Precomputed embeddings of `texts`, for a model that was fitted on such.

    Returns:
        Rows sorted by topic and then by rank, with the columns `topic`, `name`, `row` (the zero-based index in
        `texts`), `weight` (the topic's proportion in the text) and `text`.

    Raises:
        InputError: If `layer` or `n` is out of range.
    """
    texts, n = validate_texts(texts), validate_integer("n", n, 1)
    names = _build_name_frame(tree.tree_, layer)
    paths = assign_paths(tree, texts, embeddings)
    frame = pd.DataFrame({"topic": paths.topics[layer], "row": range(len(texts)), "weight": paths.weights[layer]})
    order = np.argsort(-paths.typicality[layer], kind="stable")
    ranked = frame.assign(text=texts).iloc[order[~paths.is_outlier[order]]]
    return names.merge(ranked.drop_duplicates("text").groupby("topic").head(n))


def topics_over_time(
    tree: TopicModel,
    texts: Iterable[str],
    dates: Iterable[Any],
    layer: int = -1,
    *,
    period: str = "auto",
    date_order: str | None = None,
    embeddings: ArrayLike | None = None,
) -> pd.DataFrame:
    """Count the texts of each topic in each period that has texts.

    Args:
        tree: A fitted topic model.
        texts: The texts to assign.
        dates: One date per text, as a date object, a string or a number. Dates may be missing.
        layer: The layer of the topics.
        period: `"day"`, `"week"`, `"month"`, `"quarter"`, `"year"`, `"decade"`, or `"auto"` to suit the dates.
        date_order: `"dmy"` or `"mdy"`, for ambiguous dates such as 01/02/2024.
        embeddings: Precomputed embeddings of `texts`, for a model that was fitted on such.

    Returns:
        One row per period and topic, with the columns `period` (its first day, or NaT for texts without a date),
        `topic`, `name`, `texts`, `share` (the fraction of the period's assigned texts), `share_low` and `share_high`
        (its 95% interval, which is wide in a period with few texts), and `total` (the period's assigned texts).

    Raises:
        InputError: If the lengths differ, a date is invalid or ambiguous, or `layer` or `period` does not exist.
    """
    texts = validate_texts(texts)
    days = parse_dates(validate_column_length(texts, "dates", dates), date_order)
    period_starts, _ = compute_period_starts(days, period)
    return _count_texts_by_facet(tree, texts, layer, pd.Series(period_starts, name="period"), embeddings)


def topics_by_group(
    tree: TopicModel,
    texts: Iterable[str],
    groups: Iterable[Any],
    layer: int = -1,
    *,
    embeddings: ArrayLike | None = None,
) -> pd.DataFrame:
    """Count the texts of each topic in each group.

    Args:
        tree: A fitted topic model.
        texts: The texts to assign.
        groups: One value per text. Letter case and surrounding whitespace are ignored, and 5.0 equals 5.
        layer: The layer of the topics.
        embeddings: Precomputed embeddings of `texts`, for a model that was fitted on such.

    Returns:
        One row per group and topic, with the columns `group` (missing for texts without a group), `topic`, `name`,
        `texts`, `share` (the fraction of the group's assigned texts), `share_low` and `share_high` (its 95% interval),
        and `total` (the group's assigned texts).

    Raises:
        InputError: If the lengths differ or `layer` is out of range.
    """
    texts = validate_texts(texts)
    labels = normalize_group_labels(validate_column_length(texts, "groups", groups))
    categorical = pd.Categorical(labels, categories=sort_naturally(labels))
    return _count_texts_by_facet(tree, texts, layer, pd.Series(categorical, name="group"), embeddings)


def pyldavis_data(tree: TopicModel, texts: Iterable[str], layer: int = 0) -> dict[str, Any]:
    """Build the keyword arguments of `pyLDAvis.prepare`.

    Args:
        tree: A fitted topic model.
        texts: The texts from which to compute the topics' sizes and the words' frequencies.
        layer: The layer of the topics.

    Returns:
        The distributions and counts, and the options with which pyLDAvis keeps the order of the topics. It numbers
        them consecutively, so after an edit has removed topics, its topic i is `tree.tree_.list_topics(layer)[i]`.
    """
    counts, topics = drop_empty_rows(tree.counts(texts)), tree.tree_.list_topics(layer)
    proportions = tree.transform_counts(counts, layer)[:, topics].astype(float)
    return {
        "topic_term_dists": tree.topic_word(layer)[topics].astype(float),
        "doc_topic_dists": proportions / proportions.sum(axis=1, keepdims=True),
        "doc_lengths": counts.sum(axis=1),
        "vocab": tree.vocabulary_,
        "term_frequency": counts.sum(axis=0),
        "mds": compute_topic_coordinates,  # the default of pyLDAvis returns complex numbers with current NumPy
        "sort_topics": False,
        "start_index": 0,
    }


def _build_name_frame(tree: TopicTree, layer: int) -> pd.DataFrame:
    """Return the index and the name of each topic that exists in `layer`, indexed by the topic."""
    return pd.DataFrame(enumerate(tree.get_names(layer)), columns=["topic", "name"]).loc[tree.list_topics(layer)]


def _count_texts_by_facet(
    model: TopicModel, texts: list[str], layer: int, facet: pd.Series, embeddings: ArrayLike | None
) -> pd.DataFrame:
    """Count the texts for each topic and each value of `facet`, whose name becomes that of the first column."""
    names = _build_name_frame(model.tree_, layer)
    paths = assign_paths(model, texts, embeddings)
    value_indices, values = pd.factorize(facet[~paths.is_outlier], sort=True, use_na_sentinel=False)
    table = np.zeros((len(values), model.num_topics_[layer]), int)
    np.add.at(table, (value_indices, paths.topics[layer][~paths.is_outlier]), 1)
    counts, totals = table[:, names.index].ravel(), table.sum(axis=1).repeat(len(names))
    frame = pd.DataFrame({facet.name: values}).merge(names, how="cross")
    low, high = compute_wilson_interval(counts, totals)
    return frame.assign(texts=counts, share=counts / totals, share_low=low, share_high=high, total=totals)
