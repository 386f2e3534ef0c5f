"""Store tokenized texts as a ragged array, and split long texts into passages."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from .word_tokenizer import encode_texts

TOKEN_CHUNK_SIZE = 1 << 24
MAX_BATCH_SIZE = 512
_SENTENCE_END_PATTERN = re.compile(r" ?[.!?。！？।؟]+")


@dataclass(frozen=True)
class Passages:
    """A sequence of passages without special tokens. Passage `i` is `token_ids[offsets[i]:offsets[i + 1]]`.

    Attributes:
        token_ids: The concatenated passages, of shape `(num_tokens,)`.
        offsets: The passage boundaries, of shape `(num_passages + 1,)`.
    """

    token_ids: NDArray[np.int32]
    offsets: NDArray[np.int64]

    @classmethod
    def from_texts(cls, tokenizer: Tokenizer, texts: Iterable[str]) -> Self:
        """Encode each text as one passage, without truncation."""
        return cls(*encode_texts(tokenizer, texts))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each passage, of shape `(num_passages,)`."""
        return np.diff(self.offsets)

    def drop_empty(self) -> Self:
        """Return the passages that have at least one token."""
        return replace(self, offsets=np.unique(self.offsets))

    def split(self, tokens: Sequence[str], max_length: int) -> Self:
        """Split each passage that has more than `max_length` tokens. No token is dropped.

        A passage is split after the last sentence that ends between `max_length // 2` and `max_length`. If there is
        none, it is split after the last line break or before the last word in that range, or else at `max_length`.

        Args:
            tokens: The text of each token, in the order of the IDs.
            max_length: The maximum number of tokens in a passage.
        """
        ends_sentence = np.array([bool(_SENTENCE_END_PATTERN.fullmatch(token)) for token in tokens], np.int8)
        ends_sentence |= np.array([token.endswith("\n") for token in tokens], np.int8)
        starts_word = np.array([token.startswith(" ") for token in tokens], np.int8)
        long_rows = np.flatnonzero(self.lengths > max_length)
        new_offsets = []
        for start, end in zip(self.offsets[long_rows], self.offsets[long_rows + 1], strict=True):
            while end - start > max_length:
                window = self.token_ids[start + max_length // 2 : start + max_length + 1]
                boundary_scores = 2 * ends_sentence[window[:-1]] + starts_word[window[1:]]
                start += max_length - boundary_scores[::-1].argmax()
                new_offsets.append(start)
        return replace(self, offsets=np.sort(np.append(self.offsets, np.array(new_offsets, np.int64))))

    def count_tokens(self, vocab_size: int) -> NDArray[np.int64]:
        """Return the frequency of each token, of shape `(vocab_size,)`."""
        # `bincount` copies its input as int64, so a large corpus is counted in chunks.
        chunks = np.array_split(self.token_ids, len(self.token_ids) // TOKEN_CHUNK_SIZE + 1)
        return np.sum([np.bincount(chunk, minlength=vocab_size) for chunk in chunks], axis=0)

    def iter_sorted_batches(
        self, max_batch_tokens: int, max_batch_size: int = MAX_BATCH_SIZE
    ) -> Iterator[NDArray[np.intp]]:
        """Yield all row indices, longest passage first, in batches of about `max_batch_tokens` tokens when padded."""
        sorted_rows = np.argsort(-self.lengths, kind="stable")
        start = 0
        while start < len(sorted_rows):
            padded_length = int(self.lengths[sorted_rows[start]]) + 1  # with the BOS token
            batch_size = min(max(1, max_batch_tokens // padded_length), max_batch_size)
            yield sorted_rows[start : start + batch_size]
            start += batch_size
