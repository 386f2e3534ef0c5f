"""Map the tokens of a generator to the words of its topics, and select the tokens that it must not generate."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .subword_tokenizer import BOS_TOKEN, EOS_TOKEN, PAD_TOKEN, UNKNOWN_TOKEN
from .word_tokenizer import UNSPACED_RUN

MIN_WHOLE_WORD_COVERAGE = 0.7  # subwords are suppressed if whole words make up this fraction of the corpus
SMALL_VOCABULARY_SIZE = 2000  # with fewer distinct pre-tokens, a decoder would memorize the spelling of rare words


def normalize_token(token: str) -> str:
    """Return the form of `token` that topic vocabularies and word vectors use."""
    return unicodedata.normalize("NFKC", token).strip().lower()


@dataclass(frozen=True)
class TokenMapping:
    """The correspondence between tokens and topic words.

    Attributes:
        tokens: The text of each token, in the order of the IDs.
        words: The topic vocabulary.
        word_indices: The index in `words` of each token, or `len(words)` if the token is not a topic word. Its shape
            is `(vocab_size,)`.
        is_whole_word: Whether each token occurs mainly as a complete pre-token, and not as a subword. Its shape is
            `(vocab_size,)`.
        trie_buffers: The buffers of the model's `WordTrie`, by name. It is empty if each word is a single token.
    """

    tokens: list[str]
    words: list[str]
    word_indices: NDArray[np.int64]
    is_whole_word: NDArray[np.bool]
    trie_buffers: dict[str, NDArray[np.generic]] = field(default_factory=dict)

    @classmethod
    def from_counts(
        cls,
        tokens: list[str],
        token_counts: NDArray[np.int64],
        pretoken_counts: Counter[str],
        candidate_words: Sequence[str],
    ) -> Self:
        """Build the mapping for a corpus.

        Args:
            tokens: The text of each token, in the order of the IDs.
            token_counts: The frequency of each token in the corpus, of shape `(vocab_size,)`.
            pretoken_counts: The frequency of each pre-token in the same corpus.
            candidate_words: The words that may be topic words. Those without a whole-word token are dropped.
        """
        standalone_counts = np.array([pretoken_counts[token] for token in tokens])
        is_whole_word = (standalone_counts > 0) & (2 * standalone_counts >= token_counts)
        token_words = [
            normalize_token(token) if is_whole else "" for token, is_whole in zip(tokens, is_whole_word, strict=True)
        ]
        available_words = set(token_words)
        words = [word for word in candidate_words if word in available_words]
        index_by_word = {word: index for index, word in enumerate(words)}
        word_indices = np.array([index_by_word.get(word, len(words)) for word in token_words])
        return cls(tokens, words, word_indices, is_whole_word)

    def select_suppressed_tokens(
        self, token_counts: NDArray[np.int64], pretoken_counts: Counter[str], subword_fallback: bool
    ) -> list[int]:
        """Return the IDs of the tokens that a decoder trained from scratch must not generate.

        Args:
            token_counts: As for `from_counts`.
            pretoken_counts: As for `from_counts`.
            subword_fallback: The value that was passed to `train_tokenizer`.
        """
        standalone_counts = np.array([pretoken_counts[token] for token in self.tokens])
        covered_count = int(standalone_counts[self.is_whole_word].sum())
        if len(pretoken_counts) < SMALL_VOCABULARY_SIZE:
            spaced_count = sum(count for word, count in pretoken_counts.items() if not UNSPACED_RUN.search(word))
            covered_count = max(covered_count, spaced_count)
        if not subword_fallback:
            is_allowed = np.ones(len(self.tokens), bool)
        elif covered_count >= MIN_WHOLE_WORD_COVERAGE * pretoken_counts.total():
            # A small model combines subwords into words that do not exist.
            is_symbol = np.array([not token.strip().isalnum() for token in self.tokens])
            is_allowed = self.is_whole_word | (is_symbol & (standalone_counts > 0))
        else:
            # The corpus needs subwords, but a single byte is not a valid character.
            is_byte = np.array([token.startswith("<0x") for token in self.tokens])
            is_allowed = (token_counts > 0) & ~is_byte
        special_tokens = {PAD_TOKEN: False, BOS_TOKEN: False, EOS_TOKEN: True, UNKNOWN_TOKEN: not subword_fallback}
        for token, is_token_allowed in special_tokens.items():
            is_allowed[self.tokens.index(token)] = is_token_allowed
        return np.flatnonzero(~is_allowed).tolist()


def restore_words(tokens: Sequence[str], word_indices: Sequence[int], word_count: int) -> list[str]:
    """Reconstruct `TokenMapping.words` from the saved `word_indices`, which may be longer than `tokens`."""
    token_by_word_index = dict(zip(word_indices, tokens, strict=False))
    return [normalize_token(token_by_word_index.get(index, "")) for index in range(word_count)]
