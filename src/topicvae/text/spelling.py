"""A corpus as a sequence of words that keep their capitalization and spacing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from .vectorizer import split_into_segments

SENTENCE_DELIMITERS = (".", "!", "?", ":", '"', "“", "¿", "¡")
MAX_SPELLING_SAMPLE_SIZE = 100  # occurrences of a phrase


@dataclass(frozen=True)
class WrittenCorpus:
    """The words and punctuation marks of a corpus, in order. A period ends each text.

    Attributes:
        words: The distinct normalized words and marks.
        word_tokens: The token id of each word, or -1 if it is not a single token, of shape `(num_words,)`.
        spellings: The distinct words as written. One that follows whitespace starts with a space.
        word_ids: The word at each position, of shape `(num_positions,)`.
        spelling_ids: The spelling at each position.
        text_ids: The text at each position.
    """

    words: list[str]
    word_tokens: NDArray[np.int64]
    spellings: list[str]
    word_ids: NDArray[np.int64]
    spelling_ids: NDArray[np.int64]
    text_ids: NDArray[np.int64]

    @classmethod
    def from_texts(cls, tokenizer: Tokenizer, texts: Sequence[str]) -> WrittenCorpus:
        """Split `texts` into the words that `tokenizer` finds, and the characters between them."""
        segments, occurrences = split_into_segments([f"{text} ." for text in texts], keep_line_breaks=True)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        spelling_ids: dict[tuple[str, int], int] = {}
        segment_spellings = [
            [spelling_ids.setdefault(word, len(spelling_ids)) for word in _split_segment(segment, encoding)]
            for segment, encoding in zip(
                segments, tokenizer.encode_batch(segments, add_special_tokens=False), strict=True
            )
        ]
        word_ids: dict[tuple[str, int], int] = {}
        normalize = tokenizer.normalizer.normalize_str
        spelling_words = [
            word_ids.setdefault((normalize(spelling).strip(), token_id), len(word_ids))
            for spelling, token_id in spelling_ids
        ]
        segment_offsets = np.cumsum([0, *map(len, segment_spellings)])
        lengths = np.diff(segment_offsets)[occurrences.indices]
        offsets = np.append(0, lengths.cumsum())
        indices = (segment_offsets[occurrences.indices] - offsets[:-1]).repeat(lengths) + np.arange(offsets[-1])
        sequence = np.fromiter(chain.from_iterable(segment_spellings), np.int64)[indices]
        return cls(
            words=[word for word, _ in word_ids],
            word_tokens=np.array([token_id for _, token_id in word_ids]),
            spellings=[spelling for spelling, _ in spelling_ids],
            word_ids=np.array(spelling_words)[sequence],
            spelling_ids=sequence,
            text_ids=np.arange(len(texts)).repeat(np.diff(offsets[occurrences.indptr])),
        )

    def spell_phrase(self, starts: NDArray[np.integer], length: int) -> str:
        """Return the most frequent spelling of the `length` words at `starts`, as it is inside a sentence."""
        positions = starts[:MAX_SPELLING_SAMPLE_SIZE, None] + np.arange(length)
        counts = Counter(map(tuple, self._inner_spelling_ids[positions].tolist()))
        return "".join(self.spellings[index] for index in counts.most_common(1)[0][0]).strip()

    @cached_property
    def _inner_spelling_ids(self) -> NDArray[np.int64]:
        """`spelling_ids`, with their usual spelling for words that start a sentence or are in an uppercase passage."""
        is_delimiter = np.array([word in SENTENCE_DELIMITERS for word in self.words])
        is_first = np.roll(is_delimiter[self.word_ids], 1)
        is_upper = np.array([spelling.isupper() for spelling in self.spellings])[self.spelling_ids]
        is_capitalized = is_first | (is_upper & (np.roll(is_upper, 1) | np.roll(is_upper, -1)))
        counts = np.bincount(self.spelling_ids, ~is_capitalized, len(self.spellings))
        spelling_words = np.empty(len(self.spellings), np.int64)
        spelling_words[self.spelling_ids] = self.word_ids
        order = np.argsort(-counts, kind="stable")
        best_spellings = order[np.unique(spelling_words[order], return_index=True)[1]][self.word_ids]
        return np.where(is_capitalized & (counts[best_spellings] > 0), best_spellings, self.spelling_ids)


def _split_segment(segment: str, encoding: Encoding) -> list[tuple[str, int]]:
    """Return the spelling and the token id of each word in a segment without whitespace, and of each gap."""
    spans: list[tuple[int, int]] = []  # the end offset and the token id
    previous_word_id, position = None, 0
    for token_id, word_id, (start, end) in zip(encoding.ids, encoding.word_ids, encoding.offsets, strict=True):
        if word_id == previous_word_id:
            spans[-1] = (end, -1)
        else:
            spans += [(start, -1), (end, token_id)] if start > position else [(end, token_id)]
        previous_word_id, position = word_id, end
    if position < len(segment):
        spans.append((len(segment), -1))
    words, prefix, start = [], " ", 0
    for end, token_id in spans:
        words.append((prefix + segment[start:end], token_id))
        prefix, start = "", end
    return words
