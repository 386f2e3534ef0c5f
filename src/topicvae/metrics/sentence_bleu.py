"""Mean sentence BLEU against a pool of references, as Texygen defines it: NLTK's, with smoothing method 1.

NLTK compares every prediction with every reference. Here each n-gram is counted once per text, in a sparse matrix, so
the cost is about linear in the number of tokens.
"""

from __future__ import annotations

__lazy_modules__ = ["pyarrow", "scipy"]

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow
from numpy.typing import NDArray
from scipy import sparse

from ..errors import InputError
from .tokenization import TokenizedCorpus, create_vocabulary, split_on_whitespace
from .validation import Text, validate_corpus

MAX_ORDER = 5
SMOOTHING_EPSILON = 0.1  # replaces a match count of zero

type IntArray = NDArray[np.int64]
type FloatArray = NDArray[np.float64]


def bleu(predictions: Iterable[Text], references: Iterable[Text]) -> dict[str, float]:
    """Compute test-BLEU: the mean BLEU of each prediction against all references.

    Args:
        predictions: Generated texts, as strings to split on whitespace or as lists of tokens.
        references: Any number of real texts, in either form. They are one pool, not paired with `predictions`.

    Returns:
        `test_bleu_N` for N from 2 to 5, each in [0, 1].

    Raises:
        InputError: If an argument is malformed or contains no word.
    """
    return _compute_mean_bleu(predictions, references, variants=["test"])


def self_bleu(predictions: Iterable[Text]) -> dict[str, float]:
    """Compute self-BLEU: the mean BLEU of each prediction against all other predictions.

    Args:
        predictions: At least two generated texts, as strings to split on whitespace or as lists of tokens.

    Returns:
        `self_bleu_N` for N from 2 to 5, each in [0, 1]. Lower values mean more diverse texts.

    Raises:
        InputError: If `predictions` is malformed, contains no word or has only one text.
    """
    return _compute_mean_bleu(predictions, [], variants=["self"])


def bleu_f1(predictions: Iterable[Text], references: Iterable[Text]) -> dict[str, float]:
    """Compute test-BLEU, self-BLEU and BLEU-F1, the harmonic mean of test-BLEU and 1 - self-BLEU.

    Args:
        predictions: At least two generated texts, as strings to split on whitespace or as lists of tokens.
        references: Any number of real texts, in either form. They are one pool, not paired with `predictions`.

    Returns:
        `test_bleu_N`, `self_bleu_N` and `bleu_f1_N` for N from 2 to 5, each in [0, 1].

    Raises:
        InputError: If an argument is malformed or contains no word, or if there is only one prediction.
    """
    scores = _compute_mean_bleu(predictions, references, variants=["test", "self"])
    for order in range(2, MAX_ORDER + 1):
        quality, diversity = scores[f"test_bleu_{order}"], 1 - scores[f"self_bleu_{order}"]
        scores[f"bleu_f1_{order}"] = 2 * quality * diversity / (quality + diversity) if quality else 0.0
    return scores


def _compute_mean_bleu(
    predictions: Iterable[Text], references: Iterable[Text], variants: list[str]
) -> dict[str, float]:
    """Compute each of `variants`, "test" or "self", from one count of the n-grams."""
    vocabulary = create_vocabulary()
    corpus = split_on_whitespace("predictions", validate_corpus("predictions", predictions), vocabulary)
    lengths, num_predictions = corpus.lengths, len(corpus.lengths)
    if "self" in variants and num_predictions < 2:
        raise InputError("Self-BLEU requires at least 2 `predictions`, got 1.")
    if "test" in variants:
        pool = split_on_whitespace("references", validate_corpus("references", references), vocabulary)
        corpus = TokenizedCorpus(np.append(corpus.token_ids, pool.token_ids), np.append(lengths, pool.lengths))
    for token in vocabulary:
        if " " in token.strip():  # a list of references per prediction would pass for a list of tokens
            raise InputError(
                f"The token {token[:60]!r} contains a space.", "Pass flat lists of texts: the references are one pool."
            )

    match_counts: dict[str, list[FloatArray]] = {variant: [] for variant in variants}
    for matrix in _iter_ngram_counts(corpus, len(vocabulary)):
        num_ngrams, is_prediction = matrix.shape[0], matrix.col < num_predictions
        ngrams, text_indices, counts = matrix.row[is_prediction], matrix.col[is_prediction], matrix.data[is_prediction]
        for variant in variants:
            # BLEU clips the count of an n-gram to its maximum count in any one reference.
            if variant == "test":
                limits = _find_max_counts(num_ngrams, matrix.row[~is_prediction], matrix.data[~is_prediction])[ngrams]
            else:
                limits = _find_max_counts_in_other_texts(num_ngrams, ngrams, counts)
            match_counts[variant].append(np.bincount(text_indices, np.minimum(counts, limits), num_predictions))

    scores: dict[str, float] = {}
    for variant in variants:
        closest_lengths = _find_closest_lengths(lengths, pool.lengths if variant == "test" else None)
        means = _compute_sentence_bleu(np.array(match_counts[variant]), lengths, closest_lengths).mean(axis=1)
        scores |= {f"{variant}_bleu_{order}": float(means[order - 1]) for order in range(2, MAX_ORDER + 1)}
    return scores


def _iter_ngram_counts(corpus: TokenizedCorpus, vocabulary_size: int) -> Iterator[sparse.coo_array]:
    """Yield n-gram counts of shape `(num_ngrams, num_texts)` for n from 1 to `MAX_ORDER`.

    An n-gram that occurs once in the corpus cannot match, so the longer n-grams that contain it are omitted.
    """
    text_indices = corpus.compute_text_indices()
    has_next_token = np.append(text_indices[1:] == text_indices[:-1], False)
    # Each occurrence of an n-gram is described by the n-gram's ID and the position of its last token.
    ngrams, positions = corpus.token_ids, np.arange(len(corpus.token_ids))
    for order in range(1, MAX_ORDER + 1):
        frequencies = np.bincount(ngrams, minlength=1)
        shape = (len(frequencies), len(corpus.lengths))
        # Building a CSR matrix sums the duplicate entries.
        yield sparse.csr_array((np.ones(len(ngrams), np.int32), (ngrams, text_indices[positions])), shape).tocoo()
        if order < MAX_ORDER:
            # An (n + 1)-gram can repeat only if its prefix and its suffix of length n both repeat.
            is_repeated = np.zeros(len(text_indices) + 1, bool)
            is_repeated[positions] = frequencies[ngrams] > 1
            is_extended = is_repeated[positions] & is_repeated[positions + 1] & has_next_token[positions]
            positions = positions[is_extended] + 1
            # Number the distinct (prefix, next token) pairs. Arrow hashes them, which is faster than sorting.
            keys = ngrams[is_extended].astype(np.int64) * vocabulary_size + corpus.token_ids[positions]
            ngrams = pyarrow.array(keys).dictionary_encode().indices.to_numpy()


def _find_max_counts(num_ngrams: int, ngrams: IntArray, counts: IntArray) -> IntArray:
    """Return each n-gram's maximum count in one text, given one entry of `ngrams` and `counts` per n-gram and text."""
    max_counts = np.zeros(num_ngrams, counts.dtype)
    np.maximum.at(max_counts, ngrams, counts)
    return max_counts


def _find_max_counts_in_other_texts(num_ngrams: int, ngrams: IntArray, counts: IntArray) -> IntArray:
    """Return, for each entry, the maximum count of its n-gram among the other entries."""
    max_counts = _find_max_counts(num_ngrams, ngrams, counts)[ngrams]
    is_max = counts == max_counts
    # Excluding an entry changes the maximum only if no other entry ties with it.
    is_sole_max = is_max & (np.bincount(ngrams[is_max], minlength=num_ngrams)[ngrams] == 1)
    second_largest_counts = _find_max_counts(num_ngrams, ngrams[~is_sole_max], counts[~is_sole_max])[ngrams]
    return np.where(is_sole_max, second_largest_counts, max_counts)


def _find_closest_lengths(lengths: IntArray, reference_lengths: IntArray | None) -> FloatArray:
    """Return the reference length closest to each of `lengths`, and the shorter one in a tie.

    If `reference_lengths` is None, the references of each text are the other texts.
    """
    candidates = np.sort(lengths if reference_lengths is None else reference_lengths)
    candidates = np.concatenate([[-np.inf], candidates, [np.inf]])
    indices = candidates.searchsorted(lengths)
    shorter = candidates[indices - 1]
    longer = candidates[indices + 1 if reference_lengths is None else indices]  # + 1 skips the text itself
    return np.where(lengths - shorter <= longer - lengths, shorter, longer)


def _compute_sentence_bleu(match_counts: FloatArray, lengths: IntArray, reference_lengths: FloatArray) -> FloatArray:
    """Return BLEU-n of shape `(MAX_ORDER, num_predictions)`, from clipped n-gram match counts of that shape."""
    orders = np.arange(1, MAX_ORDER + 1)[:, None]
    precisions = np.maximum(match_counts, SMOOTHING_EPSILON) / np.maximum(1, lengths - orders + 1)
    log_brevity_penalty = np.minimum(0, 1 - reference_lengths / np.maximum(1, lengths))
    scores = np.exp(log_brevity_penalty + np.log(precisions).cumsum(axis=0) / orders)
    return np.where(match_counts[0] > 0, scores, 0.0)  # NLTK does not smooth a text without any unigram match
