"""Held-out perplexity by document completion, in which some tokens of each text predict the others."""

from __future__ import annotations

__lazy_modules__ = ["scipy"]

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from ..errors import InputError
from .validation import validate_distributions, validate_equal_sizes, validate_matrix

OBSERVED_FRACTION = 0.8
MIN_SPLIT_LENGTH = 5  # in tokens
ELEMENT_CHUNK_SIZE = 1 << 20


def split_for_completion(counts: Any, seed: int = 0) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Split the tokens of each text at random into 80% observed and 20% held out.

    A text with fewer than 5 tokens is fully observed.

    Args:
        counts: Dense or sparse word counts, of shape `(num_texts, num_words)`.
        seed: The seed of the split.

    Returns:
        The observed counts and the held-out counts, which sum to `counts`.

    Raises:
        InputError: If a count is not a non-negative integer, or if no text has 5 tokens.
    """
    counts = _validate_counts("counts", counts)
    if (counts.data % 1).any():
        raise InputError("`counts` contains fractions.", "Pass word counts, not weights such as tf-idf.")
    lengths = counts.sum(axis=1).astype(np.int64)
    if lengths.max() < MIN_SPLIT_LENGTH:
        raise InputError(f"No text has {MIN_SPLIT_LENGTH} known words, so none can be held out.", "Pass longer texts.")

    # Expand the counts to tokens. Sorting by row index plus noise below 1 shuffles the tokens within each text.
    rows = np.repeat(np.arange(len(lengths)), lengths)
    order = np.argsort(rows + np.random.default_rng(seed).random(len(rows)) / 2)
    words = np.repeat(counts.indices, counts.data.astype(np.int64))[order]
    observed_lengths = np.where(lengths < MIN_SPLIT_LENGTH, lengths, np.round(OBSERVED_FRACTION * lengths))
    text_offsets = lengths.cumsum() - lengths
    is_held_out = np.arange(len(rows)) >= (text_offsets + observed_lengths)[rows]
    held_out = sparse.csr_array((np.ones(is_held_out.sum()), (rows[is_held_out], words[is_held_out])), counts.shape)
    return (counts - held_out).astype(np.float32), held_out.astype(np.float32)


def completion_perplexity(proportions: ArrayLike, topic_word: ArrayLike, held_out: Any) -> dict[str, float]:
    """Compute the perplexity of held-out words under the normalized rows of `proportions @ topic_word`.

    Args:
        proportions: Topic proportions inferred from the observed words only, of shape `(num_texts, num_topics)`.
        topic_word: The word distribution of each topic, of shape `(num_topics, num_words)`.
        held_out: Dense or sparse held-out word counts, of shape `(num_texts, num_words)`.

    Returns:
        `perplexity`, per held-out token.

    Raises:
        InputError: If the shapes disagree, a value is negative or not finite, or a held-out word has probability 0.
    """
    proportions = validate_distributions("proportions", proportions)
    topic_word = validate_distributions("topic_word", topic_word)
    held_out = _validate_counts("held_out", held_out).tocoo()
    validate_equal_sizes("texts", proportions=len(proportions), held_out=held_out.shape[0])
    validate_equal_sizes("topics", proportions=proportions.shape[1], topic_word=len(topic_word))
    validate_equal_sizes("words", topic_word=topic_word.shape[1], held_out=held_out.shape[1])

    # Evaluate the product only at the nonzero counts, in chunks that bound the memory.
    rows, words = held_out.coords
    word_topic = np.ascontiguousarray(topic_word.T)
    rates = np.empty(held_out.nnz)
    chunk_size = max(1, ELEMENT_CHUNK_SIZE // len(topic_word))
    for start in range(0, held_out.nnz, chunk_size):
        chunk = slice(start, start + chunk_size)
        rates[chunk] = np.einsum("ik,ik->i", proportions[rows[chunk]], word_topic[words[chunk]], dtype=np.float64)
    if not rates.all():
        word, row = words[rates.argmin()], rows[rates.argmin()]
        raise InputError(f"Word {word} of text {row} has probability 0.", "Smooth `topic_word` for a finite result.")
    total_rates = proportions @ topic_word.sum(axis=1, dtype=np.float64)
    log_probabilities = np.log(rates / total_rates[rows])
    return {"perplexity": float(np.exp(-np.average(log_probabilities, weights=held_out.data)))}


def _validate_counts(name: str, counts: Any) -> sparse.csr_array:
    matrix = sparse.csr_array(counts if sparse.issparse(counts) else validate_matrix(name, counts)).astype(np.float64)
    matrix.eliminate_zeros()
    if matrix.ndim != 2 or not matrix.nnz:
        raise InputError(f"`{name}` contains no words.", "Pass counts of shape (num_texts, num_words).")
    if not ((matrix.data > 0) & np.isfinite(matrix.data)).all():
        raise InputError(f"`{name}` contains a count that is negative or not finite.")
    return matrix
