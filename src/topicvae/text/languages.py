"""Detection of the languages of a mixed corpus, and of the language in which each word is used."""

from __future__ import annotations

__lazy_modules__ = ["scipy", "stopwordsiso"]
from collections.abc import Sequence

import numpy as np
import stopwordsiso
from numpy.typing import NDArray
from scipy import sparse

from .stop_words import MIN_STOP_WORD_COVERAGE, detect_language, get_stop_words
from .vectorizer import count_words, find_most_frequent_words
from .vocabulary import MAX_CANDIDATE_WORDS, compute_frequencies
from .word_tokenizer import UNSPACED_RUN, build_word_tokenizer

SAMPLE_SIZE = 3000
SAMPLE_TEXT_LENGTH = 500  # in characters
# A further language needs both this number and this fraction of the texts.
MIN_TEXT_COUNT, MIN_TEXT_FRACTION = 3, 0.01
MIN_TEXT_COVERAGE = 0.25  # the fraction of a text's tokens that must be on the stop list of a further language
MIN_DOTLESS_I_FRACTION = 0.3  # of the texts


def sample_text_prefixes(texts: Sequence[str]) -> list[str]:
    """Return the beginnings of about `SAMPLE_SIZE` evenly spaced texts."""
    return [text[:SAMPLE_TEXT_LENGTH] for text in texts[:: len(texts) // SAMPLE_SIZE + 1]]


def has_dotless_i(texts: Sequence[str]) -> bool:
    """Return whether `texts` use the Turkish alphabet, in which the lowercase of I has no dot."""
    sample = sample_text_prefixes(texts)
    return sum("ı" in text or "İ" in text for text in sample) > MIN_DOTLESS_I_FRACTION * len(sample)


def detect_languages(texts: Sequence[str]) -> list[str]:
    """Return the ISO 639-1 codes of the languages of `texts` that have a stop list, the main one first.

    Languages are added greedily, so that a close relative of a detected language is not detected as well.
    """
    sample = sample_text_prefixes(texts)
    words = [word for word in find_most_frequent_words(sample, MAX_CANDIDATE_WORDS) if not UNSPACED_RUN.fullmatch(word)]
    counts = count_words(build_word_tokenizer(words), sample)
    main_language = detect_language(dict(zip(words, compute_frequencies(counts).tolist(), strict=True)))
    candidates = sorted(stopwordsiso.langs())
    matches, lengths = counts @ find_stop_words(words, candidates), counts.sum(1)

    selected = [] if main_language is None else [candidates.index(main_language)]
    while True:
        best_matches = matches[:, selected].max(1, initial=0, keepdims=True)
        is_better = (matches >= 2 * best_matches + 2) & (matches >= MIN_TEXT_COVERAGE * lengths[:, None])
        candidate = int((matches * is_better).sum(0).argmax())
        if is_better[:, candidate].sum() < max(MIN_TEXT_COUNT, MIN_TEXT_FRACTION * len(sample)):
            break
        selected.append(candidate)
    if main_language is None and best_matches.sum() < MIN_STOP_WORD_COVERAGE * lengths.sum():
        return []
    return [candidates[index] for index in selected]


def find_stop_words(words: Sequence[str], languages: Sequence[str]) -> NDArray[np.bool]:
    """Return whether each word is on each language's stop list, of shape `(len(words), len(languages))`."""
    word_ids = {word: word_id for word_id, word in enumerate(words) if not word.isdigit()}
    is_listed = np.zeros((len(words), len(languages)), bool)
    for column, language in enumerate(languages):
        is_listed[[word_ids[word] for word in get_stop_words(language) if word in word_ids], column] = True
    return is_listed


def compute_language_shares(counts: sparse.csr_array, is_listed: NDArray[np.bool]) -> NDArray[np.float64]:
    """Compute the fraction of each word's occurrences that are in the texts of each language.

    Args:
        counts: Word counts, of shape `(num_texts, num_words)`.
        is_listed: The result of `find_stop_words`. A text has the language whose stop list it matches best.

    Returns:
        Shape `(num_words, num_languages)`. A word that does not occur belongs to the first language.
    """
    text_languages = np.eye(is_listed.shape[1])[(counts @ is_listed).argmax(1)]
    word_counts = counts.T @ text_languages
    word_counts[word_counts.sum(1) == 0, 0] = 1
    return word_counts / word_counts.sum(1, keepdims=True)
