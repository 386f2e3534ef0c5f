"""Digests of the user's stop words, through which a published model excludes words that it does not list."""

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations

from tokenizers.normalizers import Normalizer

from ...text.lemmas import lemmatize_words
from ...text.stop_words import get_stop_words
from ...text.terms import split_entry
from ...text.word_tokenizer import UNSPACED_RUN

DIGEST_LENGTH = 12
_WORD_PART = re.compile(r"[^\s\-.&'’_+#]+")


def compute_stop_word_digests(entries: Iterable[str], normalizer: Normalizer, language: str | None) -> set[str]:
    """Return a digest of each word in `entries`, and one of its lemma.

    A word on the stop list of `language` gets none. It is excluded anyway, and is a part of terms such as "top-up".
    """
    listed_words = get_stop_words(language) if language else frozenset()
    words = [word for entry in entries for word in split_entry(entry, normalizer) if word not in listed_words]
    if not words:
        return set()  # without loading a lemmatizer
    lemmas = filter(None, lemmatize_words(words, language))
    return {*(_hash_word("word", word) for word in words), *(_hash_word("lemma", lemma) for lemma in lemmas)}


def find_containing_entries(entries: Iterable[str], digests: Collection[str]) -> list[str]:
    """Return the normalized words, compounds and phrases that are or contain one of the stop words."""
    if not digests:
        return []
    return [entry for entry in entries if any(_hash_word("word", part) in digests for part in _split_parts(entry))]


def find_excluded_words(words: Sequence[str], digests: Collection[str], language: str | None) -> set[str]:
    """Return the normalized `words` that contain one of the stop words, or are an inflection of one."""
    if not digests:
        return set()
    word_lemmas = zip(words, lemmatize_words(words, language), strict=True)
    inflections = {word for word, lemma in word_lemmas if _hash_word("lemma", lemma) in digests}
    return inflections.union(find_containing_entries(words, digests))


def _split_parts(entry: str) -> set[str]:
    """Return the words of `entry`, the parts of its compounds, and all substrings in scripts without spaces."""
    substrings = (
        run[start:end]
        for run in UNSPACED_RUN.findall(entry)
        for start, end in combinations(range(len(run) + 1), 2)
        if end - start > 1
    )
    return {*entry.split(), *_WORD_PART.findall(entry), *substrings}


def _hash_word(kind: str, word: str) -> str:
    return hashlib.sha256(f"topicvae stop {kind} {word}".encode()).hexdigest()[:DIGEST_LENGTH]
