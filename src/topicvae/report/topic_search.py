"""The scores of topics for a query, in NumPy, so that the command needs no torch. docs/search.md explains them."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..models.tree_dcetm import edit_prevalence
from ..tree.topic_tree import TopicTree
from ..validation import validate_integer
from .exact_search import normalize_text
from .queries import Query, SearchableModel, normalize_vector, parse_query, report_unknown_words

INVERSE_TEMPERATURE = 10.0  # on the product of the features and the rows of the encoder's shortcut


class TopicMatch(NamedTuple):
    """A row of `search_topics`."""

    topic: int
    name: str
    score: float


def find_closest_topics(model: SearchableModel, phrase: str, layer: int = 0, n: int = 5) -> list[TopicMatch]:
    """Return the rows of `search_topics`."""
    n, tree = validate_integer("n", n, 1), model.tree_
    topics, names = tree.list_topics(layer), tree.get_names(layer)
    query = parse_query(model, phrase)
    report_unknown_words(model, query)

    # Each kind of evidence is proportional to a distribution over the topics.
    evidence: list[NDArray[Any]] = []
    if model.get_config().encoder == "lsa":  # The other encoder's input layer is not a similarity space.
        evidence.append(_compare_with_centroids(model, tree, query, layer)[topics])
    if term_lists := [ids for ids in query.term_ids.values() if ids]:
        topic_word = model.topic_word(layer)
        probabilities = np.array([topic_word[:, ids].sum(axis=1, dtype=float)[topics] for ids in term_lists])
        probabilities += np.finfo(float).tiny
        evidence.append((probabilities / probabilities.sum(axis=1, keepdims=True)).sum(axis=0))  # of any word
        evidence.append(_compute_softmax(np.log(probabilities).sum(axis=0)))  # of all words
    evidence.append(_match_names(query, names)[topics])
    scores = np.mean([values / values.sum(dtype=float) for values in evidence if values.any()], axis=0)
    best = np.argsort(-scores, kind="stable")[:n]
    return [TopicMatch(topics[index], names[topics[index]], float(scores[index])) for index in best]


def _compare_with_centroids(model: SearchableModel, tree: TopicTree, query: Query, layer: int) -> NDArray[Any]:
    """Distribute the query over the finest topics by the similarity of its features, and sum that up to `layer`."""
    config, layer = model.get_config(), tree.validate_layer(layer)
    term_ids = sorted(
        {index for ids in query.term_ids.values() for index in ids if " " not in model.vocabulary_[index]}
    )
    idf, projection = (model.read_weight(f"encoder.reader.{name}")[term_ids] for name in ("idf", "projection"))
    features = normalize_vector(idf @ projection)
    if config.pretrained_size:  # as in `DcEtmEncoder.compute_features`
        embedding, weight = np.zeros(config.pretrained_size, np.float32), config.embedding_weight
        if query.embedding is not None and query.embedding.any():
            embedding = normalize_vector(query.embedding - model.read_weight("encoder.embedding_projection.mean"))
        features = np.concatenate([weight * embedding, features]) / math.hypot(1, weight)
    centroids = model.read_weight("encoder.shortcut.weight")[: config.num_topics[0]]
    weights = _compute_softmax(INVERSE_TEMPERATURE * (centroids @ features).astype(float))
    if (edited_tree := model.get_edited_tree()) is not None:
        return edit_prevalence(edited_tree, weights)[layer]
    return np.bincount(tree.get_ancestors(layer), weights, tree.layer_sizes[layer])


def _match_names(query: Query, names: Sequence[str]) -> NDArray[np.bool]:
    """Return whether each name has an inflection of every word of `query`."""
    name_words = [normalize_text(name).replace(",", " ").split() for name in names]
    lemmas = iter(query.lemmatize([*query.term_ids, *(word for words in name_words for word in words)]))
    query_lemmas = set(islice(lemmas, len(query.term_ids)))
    return np.array([query_lemmas <= set(islice(lemmas, len(words))) for words in name_words])


def _compute_softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()
