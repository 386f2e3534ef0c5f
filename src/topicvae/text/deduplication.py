"""Detect near-copies of the texts of a corpus from hashes of its token n-grams, without storing the texts."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .passages import Passages

NGRAM_SIZE = 8
SAMPLING_MODULUS = 4  # 1 in 4 hashes is kept, because all of them would let a text be reconstructed token by token
MIN_MATCH_FRACTION = 0.5  # a near-copy shares at least this fraction of its hashes with the corpus
ROW_CHUNK_SIZE = 20_000
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

type Fingerprints = NDArray[np.int32]


def compute_fingerprints(passages: Passages) -> Fingerprints:
    """Return the sorted, distinct hashes of a sample of the n-grams in `passages`."""
    chunks = [hashes for hashes, _ in _iter_ngram_hashes(passages)]
    return np.unique(np.concatenate([np.empty(0, np.int32), *chunks]))


def find_near_copies(passages: Passages, fingerprints: Fingerprints, prompt_length: int = 0) -> NDArray[np.bool]:
    """Return a mask of the near-copies in `passages`, of shape `(num_passages,)`.

    Args:
        passages: The passages to test.
        fingerprints: The result of `compute_fingerprints` for a corpus that was encoded with the same tokenizer.
        prompt_length: The number of leading tokens that were given. N-grams that end within them are ignored.
    """
    hash_counts, match_counts = np.zeros((2, len(passages)))
    if len(fingerprints):
        for hashes, row_indices in _iter_ngram_hashes(passages, prompt_length):
            nearest = fingerprints[np.searchsorted(fingerprints, hashes) % len(fingerprints)]
            np.add.at(hash_counts, row_indices, 1)
            np.add.at(match_counts, row_indices, nearest == hashes)
    return (match_counts > 0) & (match_counts >= MIN_MATCH_FRACTION * hash_counts)


def _iter_ngram_hashes(passages: Passages, prompt_length: int = 0) -> Iterator[tuple[Fingerprints, NDArray[np.intp]]]:
    """Yield the sampled n-gram hashes of each chunk of rows, and the row index of each hash.

    The hash value determines whether an n-gram is sampled, so a copy yields the same sample at any position. The last
    n-gram of a passage is always sampled. In a passage shorter than `NGRAM_SIZE`, it is the whole passage.
    """
    for first_row in range(0, len(passages), ROW_CHUNK_SIZE):
        offsets = passages.offsets[first_row : first_row + ROW_CHUNK_SIZE + 1]
        lengths = np.diff(offsets)
        token_ids = passages.token_ids[offsets[0] : offsets[-1]].astype(np.uint64) + 1  # 0 stands for no token
        row_indices = np.repeat(np.arange(len(lengths)), lengths)
        positions = np.arange(offsets[0], offsets[-1]) - offsets[row_indices]
        hashes = np.zeros(len(token_ids), np.uint64)
        for shift in range(NGRAM_SIZE):
            hashes = (hashes + np.roll(token_ids, shift) * (positions >= shift)) * _HASH_MULTIPLIER
            hashes ^= hashes >> 29
        is_sampled = (positions >= max(NGRAM_SIZE - 1, prompt_length)) & (hashes % SAMPLING_MODULUS == 0)
        is_sampled |= positions == lengths[row_indices] - 1
        yield (hashes[is_sampled] >> 32).astype(np.int32), first_row + row_indices[is_sampled]
