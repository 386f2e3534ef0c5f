"""Conversion of a corpus to one flat array of token IDs, on which BLEU and NPMI count."""

from __future__ import annotations

__lazy_modules__ = ["scipy"]

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, count, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ..errors import InputError
from ..text.word_tokenizer import COMPOUND, build_word_tokenizer, encode_texts
from .validation import Text


class TokenizedCorpus(NamedTuple):
    """The tokens of a corpus.

    Attributes:
        token_ids: The token IDs of all texts, concatenated, of shape `(num_tokens,)`.
        lengths: The number of tokens in each text, of shape `(num_texts,)`.
    """

    token_ids: NDArray[np.int32]
    lengths: NDArray[np.int64]

    def compute_text_indices(self) -> NDArray[np.int32]:
        """Return the index of the text that contains each token, of shape `(num_tokens,)`."""
        return np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)


def create_vocabulary() -> defaultdict[str, int]:
    """Return an empty token-to-ID mapping that assigns the next free ID when it is indexed with a new token."""
    return defaultdict(count().__next__)


def split_on_whitespace(name: str, texts: list[Text], vocabulary: defaultdict[str, int]) -> TokenizedCorpus:
    """Split strings on whitespace, take token lists as they are, and add new tokens to `vocabulary`.

    Raises:
        InputError: If `texts` contain no token. The message calls the argument `name`.
    """
    lengths = []

    # A generator, so that only one text's tokens exist as Python strings at a time.
    def iter_token_lists() -> Iterator[Sequence[str]]:
        for text in texts:
            tokens = text.split() if isinstance(text, str) else text
            lengths.append(len(tokens))
            yield tokens

    token_ids = np.fromiter(map(vocabulary.__getitem__, chain.from_iterable(iter_token_lists())), np.int32)
    if not len(token_ids):
        raise InputError(f"`{name}` contains no word.", "Pass at least one non-empty text.")
    return TokenizedCorpus(token_ids, np.array(lengths))


def tokenize_for_words(texts: list[Text], words: list[str]) -> tuple[TokenizedCorpus, dict[str, int]]:
    """Tokenize `texts` in order to count the occurrences of `words`.

    Args:
        texts: Strings, which are normalized and split like those of a `TopicModel`, or token lists to match exactly.
        words: Distinct words or phrases.

    Returns:
        The corpus, and the token ID of each of `words`. Words with the same normalized form share an ID, and every
        other token has a higher ID.
    """
    vocabulary, is_string = create_vocabulary(), all(isinstance(text, str) for text in texts[:1])
    word_ids = {word: vocabulary[word.replace(" ", "_") if is_string else word] for word in words}
    word_count = len(vocabulary)
    if is_string and (phrases := [word for word in words if " " in word or COMPOUND.fullmatch(word)]):
        # Each occurrence of a phrase or a compound becomes one chunk. The longest alternative must come first.
        alternatives = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True)))
        pattern = re.compile(rf"(?<!\w)(?:{alternatives})(?!\w)", re.IGNORECASE)
        texts = [pattern.sub(lambda match: f" {match[0].replace(' ', '_')} ", str(text)) for text in texts]
    chunks = split_on_whitespace("texts", texts, vocabulary)
    if not is_string:
        return chunks, word_ids

    # The tokenizer is far slower than `str.split`, so it only sees each distinct whitespace-separated chunk once.
    normalize = build_word_tokenizer([]).normalizer.normalize_str
    normalized_chunks = [normalize(chunk.encode(errors="replace").decode()) for chunk in vocabulary]
    normalized_ids = {word: index for index, word in enumerate(dict.fromkeys(normalized_chunks[:word_count]))}
    word_ids = {word: normalized_ids[normalized_chunks[index]] for word, index in word_ids.items()}
    encoded_ids, offsets = encode_texts(build_word_tokenizer(list(normalized_ids)), normalized_chunks)
    flat_ids = encoded_ids.tolist()
    # A chunk that equals one of `words`, such as "u.s.", stays one token although the tokenizer would split it.
    ids_by_chunk = [
        [normalized_ids[chunk]] if chunk in normalized_ids else flat_ids[start:end]
        for chunk, (start, end) in zip(normalized_chunks, pairwise(offsets.tolist()), strict=True)
    ]

    # Row i of this CSR matrix lists the tokens of chunk i in order, so selecting rows expands chunks into tokens.
    indices = np.fromiter(chain.from_iterable(ids_by_chunk), np.int32)
    indptr = np.cumsum([0, *map(len, ids_by_chunk)])
    shape = (len(ids_by_chunk), len(normalized_ids) + 1)
    expanded = sparse.csr_array((np.ones(len(indices), bool), indices, indptr), shape)[chunks.token_ids]
    lengths = np.diff(expanded.indptr[np.append(0, chunks.lengths.cumsum())]).astype(np.int64)
    if not lengths.any():
        raise InputError("`texts` contains no word, only punctuation.", "Pass at least one text with words.")
    return TokenizedCorpus(expanded.indices, lengths), word_ids
