"""The topics that the user specifies by seed words or by partial labels, and the documents that belong to them."""

import warnings
from collections.abc import Hashable, Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ...errors import InputError
from ...io.table import normalize_group_labels
from ...tree.topic_tree import MAX_NAME_LENGTH
from ...validation import MAX_TOPICS, validate_column_length
from .encoding import TextEncoder
from .hierarchy import UNLABELED

# A document belongs to a seeded topic if its seed words have this fraction of the weight that they have in the best
# tenth of the documents that contain one.
MIN_RELATIVE_SEED_WEIGHT = 0.5
SEED_WEIGHT_QUANTILE = 0.9


@dataclass(frozen=True)
class Supervision:
    """The specified topics, which are the first of the finest layer: those with seed words, then the other labels.

    Attributes:
        names: The name of each topic, or None for a list of seed words without one.
        seed_term_ids: The seed words of each of the first topics.
        labels: The topic of each text, or `UNLABELED`, of shape `(num_texts,)`.
    """

    names: list[str | None]
    seed_term_ids: list[list[int]]
    labels: NDArray[np.int64]


def validate_labels(texts: Sized, labels: Iterable[Hashable | None] | None) -> list[str | None] | None:
    """Return a `labels` argument as topic names, with None for None, NaN, a blank string and the number -1.

    Raises:
        InputError: If `labels` does not have one value per text, or its values cannot be topic names.
    """
    if labels is None:
        return None
    values = validate_column_length(texts, "labels", labels)
    if any(isinstance(value, Iterable) and not isinstance(value, str) for value in values):
        raise InputError("`labels` must have one string, number or None per text, but contains a collection.")
    names = normalize_group_labels(None if isinstance(value, Real) and value == -1 else value for value in values)
    distinct_names = {name for name in names if name is not None}
    if len(distinct_names) > MAX_TOPICS // 2:
        raise InputError(
            f"`labels` must have at most {MAX_TOPICS // 2:,} distinct values, got {len(distinct_names):,}."
        )
    if any(len(name) > MAX_NAME_LENGTH for name in distinct_names):
        raise InputError(
            f"A label must have at most {MAX_NAME_LENGTH} characters.", "Check that `labels` are not texts."
        )
    return names


def build_supervision(
    encoder: TextEncoder,
    counts: csr_array,
    seed_words: Sequence[Sequence[str]],
    seed_names: Sequence[str],
    label_names: Sequence[str | None] | None,
) -> Supervision:
    """Combine seed words and labels. A label that equals the name of a list of seed words is the same topic.

    Args:
        encoder: Maps seed words to terms.
        counts: The term counts of the texts.
        seed_words: The words and phrases of each seeded topic.
        seed_names: The names of those topics, or an empty list.
        label_names: The result of `validate_labels`.

    Raises:
        InputError: If none of a topic's seed words occurs in the texts.
    """
    labels = np.full(counts.shape[0], UNLABELED)
    names: list[str | None] = list(seed_names) or [None] * len(seed_words)
    seed_term_ids = []
    if seed_words:
        document_counts = np.bincount(counts.indices, minlength=counts.shape[1])
        seed_term_ids = [_encode_seed_words(encoder, words, document_counts > 0) for words in seed_words]
        _label_seeded_documents(labels, counts, document_counts, seed_term_ids)
    if label_names is not None:
        names += [name for name in dict.fromkeys(label_names) if name is not None and name not in seed_names]
        topic_ids = {name: topic for topic, name in enumerate(names)} | {None: UNLABELED}
        given_labels = np.array([topic_ids[name] for name in label_names])
        labels = np.where(given_labels == UNLABELED, labels, given_labels)
    return Supervision(names, seed_term_ids, labels)


def _encode_seed_words(encoder: TextEncoder, words: Sequence[str], is_in_corpus: NDArray[np.bool]) -> list[int]:
    """Return the terms of one topic's seed words, and warn about the words that have none."""
    counts = replace(encoder, sentence_model=None).count_terms(words)
    missing_words = [word for word, count in zip(words, counts @ is_in_corpus, strict=True) if not count]
    if len(missing_words) == len(words):
        raise InputError(
            f"None of the seed words {list(words)} occurs in the texts.", "Check their spelling, or remove that list."
        )
    if missing_words:
        warnings.warn(f"The seed words {missing_words} occur in no text and are ignored.", stacklevel=5)
    return np.unique(counts.indices[is_in_corpus[counts.indices]]).tolist()


def _label_seeded_documents(
    labels: NDArray[np.int64], counts: csr_array, document_counts: NDArray[np.intp], seed_term_ids: list[list[int]]
) -> None:
    """Give each document with enough seed words the topic whose words have the most relative weight, in place."""
    idf = np.log1p(len(labels) / np.maximum(document_counts, 1))
    norms = np.sqrt(np.maximum(counts.sum(1), 1))
    best_weights = np.full(len(labels), MIN_RELATIVE_SEED_WEIGHT)
    for topic, term_ids in enumerate(seed_term_ids):
        weights = counts[:, term_ids].sqrt() @ idf[term_ids] / norms
        weights /= np.quantile(weights[weights > 0], SEED_WEIGHT_QUANTILE)
        labels[weights > best_weights] = topic
        best_weights = np.maximum(weights, best_weights)
