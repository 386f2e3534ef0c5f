"""Find the words that recur in distinct texts. Any other word may be private, so no vocabulary stores it."""

from __future__ import annotations

__lazy_modules__ = ["scipy"]
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

MIN_STOCK_TEXT_COUNT = 5
MIN_STOCK_FRACTION = 0.5  # of the characters of a corpus


class Recurrence(NamedTuple):
    """The result of `find_recurring_words`.

    Attributes:
        is_recurring: A mask of shape `(num_words,)`.
        distinct_rows: The index of the first text of each group of duplicates.
    """

    is_recurring: NDArray[np.bool]
    distinct_rows: NDArray[np.intp]


def find_recurring_words(words: Sequence[str], counts: sparse.csr_array) -> Recurrence:
    """Find the words that occur in at least two texts that are not duplicates.

    Duplicates have the same words, apart from order, case, numbers and punctuation. If a corpus consists mostly of
    stock texts, which are repeated `MIN_STOCK_TEXT_COUNT` times or more, their words also count as recurring.

    Args:
        words: The words or pre-tokens.
        counts: Their counts without duplicate entries, of shape `(num_texts, len(words))`.
    """
    keys, key_ids = np.unique(np.array([word.strip().casefold() for word in words], object), return_inverse=True)
    has_letter = np.array([any(map(str.isalpha, key)) for key in keys], bool)
    key_hashes = np.random.default_rng(0).integers(2**63, size=len(keys)) * has_letter
    occurs = sparse.csr_array((np.ones(counts.nnz, np.int8), counts.indices, counts.indptr), counts.shape)
    distinct_rows = np.sort(np.unique(occurs @ key_hashes[key_ids], return_index=True)[1])
    is_recurring = np.bincount(occurs[distinct_rows].indices, minlength=len(words)) > 1

    text_counts = np.bincount(counts.indices, minlength=len(words))
    is_stock = ~is_recurring & (text_counts >= MIN_STOCK_TEXT_COUNT)
    character_counts = text_counts * np.array([len(word.strip()) for word in words])
    if character_counts[is_stock].sum() > MIN_STOCK_FRACTION * character_counts.sum():
        is_recurring |= is_stock
    return Recurrence(is_recurring, distinct_rows)
