"""Search for topics and for texts by meaning. docs/search.md explains the scores."""

from __future__ import annotations

__lazy_modules__ = ["pandas"]

from collections.abc import Iterable, Iterator
from itertools import chain, compress

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array, hstack, vstack
from torch.nn import functional as F

from ..estimators.topic_model.estimator import TopicModel
from ..io.spooling import ArraySpool, Spool, spool_texts
from ..models.preprocessing_dcetm import Documents
from ..validation import validate_integer
from .exact_search import compile_term, normalize_text
from .queries import Query, normalize_vector, parse_query, report_unknown_words
from .topic_search import find_closest_topics

TOPIC_WEIGHT = 0.4  # of the similarity of topic proportions, relative to that of the encoder's features
MAX_WORD_WEIGHT = 0.8  # of word matches in a score, if a word of the query occurs in only one text
FEEDBACK_TEXT_COUNT = 10
MAX_LITERAL_WORDS = 20  # bounds the time for a long query


def search_topics(tree: TopicModel, phrase: str, layer: int = 0, n: int = 5) -> pd.DataFrame:
    """Find the topics that are closest in meaning to a phrase.

    Args:
        tree: A fitted topic model.
        phrase: The query. A `NoKnownWordsWarning` names each word that the model does not know.
        layer: The layer to search.
        n: The maximum number of topics.

    Returns:
        The columns `topic`, `name` and `score`, in descending order of score. The scores of a layer sum to 1.

    Raises:
        InputError: If the model knows no word of `phrase`, or `layer` or `n` is out of range.
    """
    return pd.DataFrame(find_closest_topics(tree, phrase, layer, n))


def search_texts(
    tree: TopicModel, texts: Iterable[str], query: str, n: int = 20, *, embeddings: ArrayLike | None = None
) -> pd.DataFrame:
    """Find the texts that are closest in meaning to a query.

    Args:
        tree: A fitted topic model.
        texts: The texts to search. They are read once, and need not fit in memory.
        query: Some words or a whole text. A word outside the vocabulary is also matched literally. A
            `NoKnownWordsWarning` names each word that neither the model nor a text has.
        n: The maximum number of texts.
        embeddings: Precomputed embeddings of `texts`, from the same source as in `fit`. They are optional.

    Returns:
        The columns `row` (the zero-based index in `texts`), `score` (at most 1) and `text`, best first. A text with
        neither a known word nor a word of the query is omitted.

    Raises:
        InputError: If no word of `query` is known to the model or occurs in `texts`, or an argument is invalid.

    Example:
        >>> search_texts(model, read_table("reviews.csv").texts(), "gold coins", n=100)
    """
    n, parsed_query, texts = validate_integer("n", n, 1), parse_query(tree, query), spool_texts(texts)
    literal_matches, found_words = _match_literal_words(texts, parsed_query)
    report_unknown_words(tree, parsed_query, found_words)
    if parsed_query.has_meaning and len(texts):
        size = tree.model_.config.pretrained_size
        if embeddings is None and size and parsed_query.embedding is None:
            embeddings = np.broadcast_to(np.float32(0), (len(texts), size))
        scores = _score_documents(tree, tree.iter_documents(texts, embeddings), parsed_query, literal_matches)
    else:
        word_scores, _ = _score_words(literal_matches)
        scores = np.where(word_scores > 0, word_scores, np.nan)

    best = pd.Series(scores, dtype=float).dropna().sort_values(ascending=False, kind="stable").head(n)
    rows = set(best.index)
    texts_by_row = {row: text for row, text in enumerate(texts) if row in rows}
    frame = pd.DataFrame({"row": best.index.astype(int), "score": best.to_numpy()})
    return frame.assign(text=pd.Series([texts_by_row[row] for row in best.index], dtype="str"))


def _match_literal_words(texts: Spool[str], query: Query) -> tuple[csr_array, list[str]]:
    """Find the words of `query` that have no term.

    Returns:
        Which text has which of them, of shape `(num_texts, num_words)`, and those that occur at all.
    """
    words = [word for word, ids in query.term_ids.items() if not ids][:MAX_LITERAL_WORDS]
    patterns = list(map(compile_term, words))
    normalized_texts = map(normalize_text, texts if words else ())
    values = np.fromiter((bool(pattern.search(text)) for text in normalized_texts for pattern in patterns), bool)
    matches = values.reshape(len(texts), len(words))
    return csr_array(matches), list(compress(words, matches.sum(axis=0).tolist()))


def _score_words(matches: csr_array) -> tuple[NDArray[np.float64], float]:
    """Score the texts by the words of the query that they have, as `matches` of shape `(num_texts, num_words)` tells.

    Returns:
        Each text's fraction of the words' weights, and the largest weight. A word's weight is its squared inverse
        document frequency, scaled to be 1 for a word of only one text.
    """
    counts, text_count = matches.sum(axis=0), matches.shape[0]
    weights = (counts > 0) * (np.log((text_count + 1) / np.maximum(counts, 1)) / np.log(max(text_count + 1, 2))) ** 2
    return matches @ weights / (weights.sum() or 1), weights.max(initial=0)


def _score_documents(
    model: TopicModel, batches: Iterable[Documents], query: Query, literal_matches: csr_array
) -> NDArray[np.float64]:
    """Return the score of each document, or NaN for one with neither content nor a word of the query."""
    term_lists = list(query.term_ids.values())
    term_ids = np.fromiter(chain.from_iterable(term_lists), int)
    offsets = np.cumsum([0, *map(len, term_lists)])
    word_terms = csr_array((np.ones(len(term_ids), bool), term_ids, offsets), (len(term_lists), len(model.vocabulary_)))
    vector_spool, term_matches, content_masks = ArraySpool(np.float32), [], []
    for batch, batch_vectors in _iter_vectors(model, batches):
        vector_spool.extend(batch_vectors.ravel())
        term_ids, offsets = batch.counts.word_ids.cpu().numpy(), batch.counts.offsets.cpu().numpy()
        terms = csr_array((np.ones(len(term_ids), bool), term_ids, offsets), (len(batch_vectors), word_terms.shape[1]))
        term_matches.append(terms @ word_terms.T)
        content_masks.append(batch.has_content.cpu().numpy())
    word_scores, rarity = _score_words(hstack([vstack(term_matches), literal_matches], format="csr"))
    is_candidate = np.concatenate(content_masks) | (word_scores > 0)
    vectors = vector_spool.to_array().reshape(len(word_scores), -1)
    # A vector represents a rare word, such as a name, poorly.
    word_weight = MAX_WORD_WEIGHT * rarity

    def compute_scores(vector: NDArray[np.floating]) -> NDArray[np.float64]:
        similarities = vectors @ normalize_vector(vector)
        return np.where(is_candidate, (1 - word_weight) * similarities + word_weight * word_scores, np.nan)

    # Pseudo-relevance feedback (Rocchio) moves the query toward the wording of its best matches.
    _, (query_vector,) = next(_iter_vectors(model, [_build_query_document(model, query)]))
    best = pd.Series(compute_scores(query_vector)).nlargest(FEEDBACK_TEXT_COUNT).dropna()
    weights = best.clip(lower=1e-6).to_numpy() ** 2
    return compute_scores(query_vector + (weights / weights.sum()) @ vectors[best.index])


def _build_query_document(model: TopicModel, query: Query) -> Documents:
    """Return the model's input for `query`, with one row."""
    vocabulary, size = model.vocabulary_, model.model_.config.pretrained_size
    # A model of an earlier format has one term per inflection.
    terms = [vocabulary[index] for ids in query.term_ids.values() for index in ids]
    text = ". ".join([query.text, *(term for term in terms if " " not in term and term not in query.term_ids)])
    embeddings = np.zeros((1, size)) if query.embedding is None else query.embedding[None]
    return next(model.iter_documents([text], embeddings if size else None))


@torch.no_grad()
def _iter_vectors(model: TopicModel, batches: Iterable[Documents]) -> Iterator[tuple[Documents, NDArray[np.float32]]]:
    """Yield each batch with one unit vector per document, which is 0 for a document without content."""
    for batch, proportions in model.iter_proportions(batches):
        parts = [(TOPIC_WEIGHT * proportions[0].float()).sqrt()]
        if model.model_.config.encoder == "lsa":  # The other encoder's input layer is not a similarity space.
            parts.append(F.normalize(model.model_.encoder.compute_features(batch).float(), dim=1))
        yield batch, (F.normalize(torch.cat(parts, dim=1), dim=1) * batch.has_content[:, None]).cpu().numpy()
