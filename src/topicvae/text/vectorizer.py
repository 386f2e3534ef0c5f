"""Conversion of texts to a sparse document-term matrix.

Most whitespace-delimited segments of a corpus occur many times. Arrow therefore splits the texts and deduplicates
the segments, and only the distinct segments are tokenized. The result equals that of tokenizing each whole text.
"""

from __future__ import annotations

__lazy_modules__ = ["pyarrow", "pyarrow.compute", "scipy"]
import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import filterfalse, pairwise

import numpy as np
import pyarrow
import pyarrow.compute
from numpy.typing import NDArray
from scipy import sparse
from tokenizers import Tokenizer

from ..io.arrow_arrays import convert_from_numpy, convert_from_strings
from ..io.spooling import VALUE_OVERHEAD, ArraySpool, iter_text_chunks
from .word_tokenizer import TAG_CANDIDATE, UNKNOWN_TOKEN, build_word_tokenizer, encode_texts, split_words

CHARACTER_CHUNK_SIZE = 16_000_000
MAX_CACHE_BYTES = 200_000_000
ID_BYTES = np.dtype(np.int32).itemsize
MAX_TEXTS_WITHOUT_DEDUPLICATION = 16  # so few texts share too few segments to repay the overhead
# Protects the whitespace inside a tag from Arrow. NFKC normalization converts no-break spaces back to spaces.
_TO_NO_BREAK_SPACES = str.maketrans(dict.fromkeys(string.whitespace, "\xa0"))


def find_most_frequent_words(texts: Iterable[str], max_words: int, *, match_markup: bool = True) -> list[str]:
    """Return at most `max_words` words of `texts`, by descending frequency and then alphabetically.

    `match_markup` is passed to `build_word_tokenizer`.
    """
    return rank_words(count_segments(texts), build_word_tokenizer([], match_markup=match_markup))[:max_words]


def count_segments(texts: Iterable[str]) -> Counter[str]:
    """Count the whitespace-delimited segments of `texts`."""
    segment_counts: Counter[str] = Counter()
    for chunk in iter_text_chunks(texts, CHARACTER_CHUNK_SIZE):
        segments, occurrences = split_into_segments(chunk)
        counts = np.bincount(occurrences.indices, minlength=len(segments))
        segment_counts.update(dict(zip(segments, counts.tolist(), strict=True)))
    return segment_counts


def rank_words(segment_counts: Counter[str], tokenizer: Tokenizer) -> list[str]:
    """Return the words into which `tokenizer` splits the segments, by descending frequency and then alphabetically."""
    word_counts: Counter[str] = Counter()
    for segment, count in segment_counts.items():
        for word in split_words(tokenizer, segment):
            word_counts[word] += count
    return sorted(sorted(word_counts), key=word_counts.__getitem__, reverse=True)


def count_words(tokenizer: Tokenizer, texts: Iterable[str]) -> sparse.csr_array:
    """Count the vocabulary words of a word tokenizer in each text.

    Returns:
        A float32 matrix of shape `(num_texts, vocab_size)` in canonical format, memory-mapped for a large corpus.
    """
    caching_tokenizer, vocab_size = CachingTokenizer(tokenizer), _get_vocab_size(tokenizer)

    def count_chunk(chunk: list[str]) -> sparse.csr_array:
        token_ids, token_offsets = caching_tokenizer.tokenize(chunk)
        is_known = token_ids < vocab_size
        offsets = np.append(0, is_known.cumsum())[token_offsets]
        counts = sparse.csr_array(
            (np.ones(offsets[-1], np.float32), token_ids[is_known], offsets), (len(chunk), vocab_size)
        )
        counts.sum_duplicates()
        return counts

    return concatenate_counts(map(count_chunk, iter_text_chunks(texts, CHARACTER_CHUNK_SIZE)), vocab_size)


def concatenate_counts(chunks: Iterable[sparse.csr_array], vocab_size: int) -> sparse.csr_array:
    """Stack the rows of `chunks`. The arrays of a large result are memory-mapped."""
    word_ids, values, row_sizes = ArraySpool(np.int64), ArraySpool(np.float32), [np.zeros(1, np.int64)]
    for counts in chunks:
        word_ids.extend(counts.indices)
        values.extend(counts.data)
        row_sizes.append(np.diff(counts.indptr))
    offsets = np.concatenate(row_sizes).cumsum()
    return sparse.csr_array((values.to_array(), word_ids.to_array(), offsets), (len(offsets) - 1, vocab_size))


class CachingTokenizer:
    """Tokenizes the chunks of a corpus, and remembers the tokens of their segments. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._cache: dict[str, bytes] = {}  # the token ids of each segment, as 32-bit integers
        self._cache_size = 0

    def tokenize(self, texts: Sequence[str]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """Return the result of `encode_texts`, except that a period may replace a line break. Both delimit a clause."""
        if len(texts) <= MAX_TEXTS_WITHOUT_DEDUPLICATION:
            return encode_texts(self.tokenizer, texts)
        segments, occurrences = split_into_segments(texts, keep_line_breaks=True)
        entries = self._look_up_segments(segments)
        token_lists = pyarrow.LargeListArray.from_arrays(
            convert_from_numpy(np.cumsum([0, *map(len, entries)]) // ID_BYTES),
            convert_from_numpy(np.frombuffer(b"".join(entries), np.int32)),
        ).take(convert_from_numpy(occurrences.indices))
        return np.from_dlpack(token_lists.values).copy(), np.from_dlpack(token_lists.offsets)[occurrences.indptr]

    def _look_up_segments(self, segments: list[str]) -> list[bytes]:
        if self._cache_size > MAX_CACHE_BYTES:
            self._cache, self._cache_size = {}, 0
        cache = self._cache
        new_segments = list(filterfalse(cache.__contains__, segments))
        token_ids, offsets = encode_texts(self.tokenizer, new_segments)
        data, spans = token_ids.tobytes(), pairwise((offsets * ID_BYTES).tolist())
        cache.update(zip(new_segments, [data[start:end] for start, end in spans], strict=True))
        self._cache_size += len(data) + sum(map(len, new_segments)) + 2 * VALUE_OVERHEAD * len(new_segments)
        return list(map(cache.__getitem__, segments))


def tokenize_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Return the result of `CachingTokenizer.tokenize` for a corpus of one chunk."""
    return CachingTokenizer(tokenizer).tokenize(texts)


def find_nonempty_rows(counts: sparse.csr_array) -> NDArray[np.bool]:
    """Return a mask of the rows that contain a vocabulary word, of shape `(num_texts,)`."""
    return np.diff(counts.indptr) > 0


def drop_empty_rows(counts: sparse.csr_array) -> sparse.csr_array:
    """Return the nonempty rows of `counts` without copying its values, which may not fit in memory."""
    offsets = np.append(counts.indptr[:1], counts.indptr[1:][find_nonempty_rows(counts)])
    return sparse.csr_array((counts.data, counts.indices, offsets), (len(offsets) - 1, counts.shape[1]))


def split_into_segments(texts: Sequence[str], keep_line_breaks: bool = False) -> tuple[list[str], sparse.csr_array]:
    """Return the distinct segments, and a `(num_texts, num_segments)` matrix with one entry per occurrence."""
    # The substring tests are faster than the regular expression, which needs one of these characters.
    strings = convert_from_strings(
        TAG_CANDIDATE.sub(_protect_whitespace, text) if "<" in text or "&" in text or not text.isascii() else text
        for text in texts
    )
    if keep_line_breaks:
        strings = pyarrow.compute.replace_substring(strings, "\n", " . ")
    segment_lists = pyarrow.compute.ascii_split_whitespace(strings)
    encoded = segment_lists.flatten().dictionary_encode()
    occurrences = sparse.csr_array(
        (np.ones(len(encoded), np.float32), np.from_dlpack(encoded.indices), np.from_dlpack(segment_lists.offsets)),
        (len(texts), len(encoded.dictionary)),
    )
    return encoded.dictionary.to_pylist(), occurrences


def _protect_whitespace(tag: re.Match[str]) -> str:
    return tag[0].translate(_TO_NO_BREAK_SPACES)


def _get_vocab_size(tokenizer: Tokenizer) -> int:
    unknown_token_id = tokenizer.token_to_id(UNKNOWN_TOKEN)  # it directly follows the vocabulary
    assert unknown_token_id is not None
    return unknown_token_id
