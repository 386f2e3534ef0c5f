"""Selection of a vocabulary from a corpus, and validation of the word lists that users provide."""

from __future__ import annotations

__lazy_modules__ = ["scipy"]
import logging
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ..errors import InputError, NoVocabularyError
from .recurrence import find_recurring_words
from .stop_words import detect_language, get_stop_words
from .vectorizer import count_words, find_most_frequent_words, find_nonempty_rows
from .word_tokenizer import COMPOUND, UNSPACED_RUN, build_word_tokenizer

logger = logging.getLogger(__name__)

MAX_VOCABULARY_SIZE = 200_000  # for a vocabulary that the user provides, or that `partial_fit` extends
MAX_SELECTED_WORDS = 20_000
MAX_CANDIDATE_WORDS = 200_000
MAX_WORD_LENGTH = 40
MIN_WORDS_AFTER_PRUNING = 50  # the minimum document frequency is lowered if it would leave fewer words
MAX_COMMON_WORD_FRACTION = 1 / 20

STOP_WORD_CANDIDATE_COUNT = 150
MIN_TOP_TEN_FREQUENCY = 0.12  # in prose, the ten most frequent words make up more than this fraction of the tokens
MIN_DISPERSION = 0.8  # a stop word's document frequency, relative to that of a randomly scattered word

_MARKUP_OR_PARTICLE = re.compile(r"[:.@<;]|^[\u3041-\u309f]{1,3}$")  # short hiragana are particles and inflections
_LONG_NUMBER = re.compile(r"\d(?:[-_]?\d){6}")  # within a word, such as an IBAN or "tel5550100123"
_ORDINAL_SUFFIXES = ("st", "nd", "rd", "th", "d", "s")  # "s" covers decades such as "1990s"


class WordSelection(NamedTuple):
    """The result of `select_words`. Each field is a mask of shape `(num_words,)`.

    Attributes:
        is_selected: The words of the vocabulary.
        is_common: Words that are on no stop list, but are treated as stop words because of their frequency.
        is_recurring: The words that occur in distinct texts, as defined by `find_recurring_words`.
    """

    is_selected: NDArray[np.bool]
    is_common: NDArray[np.bool]
    is_recurring: NDArray[np.bool]


def select_vocabulary(texts: Sequence[str], language: str | None) -> tuple[list[str], str | None]:
    """Select the topic words of a generator, whose tokenizer splits markup into words and has no lexicon.

    Args:
        texts: The corpus, or a sample of it.
        language: The ISO 639-1 code of a stop list, "auto" to detect it, or None for no stop list.

    Returns:
        The words, and the language of the stop list that was applied.

    Raises:
        NoVocabularyError: The texts contain no eligible word.
    """
    words = find_most_frequent_words(texts, MAX_CANDIDATE_WORDS, match_markup=False)
    words = [word for word in words if not UNSPACED_RUN.fullmatch(word)]
    counts = count_words(build_word_tokenizer(words, match_markup=False), texts)
    is_auto = language == "auto"
    if is_auto:
        language = detect_language(dict(zip(words, compute_frequencies(counts).tolist(), strict=True)))
    stop_words = get_stop_words(language) if language else frozenset()
    is_stop_word = np.array([word in stop_words for word in words], bool)
    selection = select_words(words, counts, is_stop_word, infer_stop_words=is_auto and language is None)
    return list(compress(words, selection.is_selected)), language


def select_words(
    words: list[str],
    counts: sparse.csr_array,
    is_stop_word: NDArray[np.bool],
    *,
    infer_stop_words: bool = False,
    keep_common_words: bool = False,
    is_dictionary_word: Callable[[str], bool] | None = None,
) -> WordSelection:
    """Select the content words with the highest document frequencies, without stop words and rare words.

    Args:
        words: The candidates.
        counts: Their counts in canonical format, of shape `(num_texts, len(words))`.
        is_stop_word: The words to exclude.
        infer_stop_words: Whether to find the stop words of a language that has no list.
        keep_common_words: Whether the common words are selected too.
        is_dictionary_word: Identifies the words that may be selected without recurring, if too few words recur.

    Raises:
        NoVocabularyError: No word is eligible.
    """
    document_counts = np.bincount(counts.indices, minlength=len(words))
    is_eligible = np.array([is_content_word(word) for word in words], bool) & ~is_stop_word & (document_counts > 0)
    if not is_eligible.any():
        content = "only stop words, numbers, links and single letters" if counts.nnz else "no words"
        raise NoVocabularyError(
            f"No vocabulary is left: the {counts.shape[0]:,} texts contain {content}.",
            'Check the texts, or keep stop words with {language}="none".',
            language="language",
        )

    text_count = int(find_nonempty_rows(counts).sum())
    is_recurring = find_recurring_words(words, counts).is_recurring
    is_frequent = _prune_rare_words(is_eligible, document_counts * is_recurring, text_count)
    if is_frequent is None:
        is_public = [is_dictionary_word(word) for word in words] if is_dictionary_word else False
        is_frequent = is_eligible & (is_recurring | is_public)
    is_eligible = is_frequent
    if not is_eligible.any():
        raise NoVocabularyError(
            f"No vocabulary is left: no content word occurs in two distinct texts of the {counts.shape[0]:,}.",
            "Add texts.",
        )
    is_common = is_eligible & (document_counts > text_count / 2)
    if is_common.sum() > MAX_COMMON_WORD_FRACTION * is_eligible.sum():
        is_common[:] = False  # so many common words are the themes of a narrow corpus, not boilerplate
    if infer_stop_words:
        is_common |= is_eligible & _infer_stop_words(words, counts, compute_frequencies(counts), document_counts)

    candidates = np.flatnonzero(is_eligible if keep_common_words else is_eligible & ~is_common)
    is_selected = np.zeros(len(words), bool)
    is_selected[candidates[np.argsort(-document_counts[candidates], kind="stable")[:MAX_SELECTED_WORDS]]] = True
    logger.info("Selected %d of %d words.", is_selected.sum(), len(words))
    return WordSelection(is_selected, is_common, is_recurring)


def compute_frequencies(counts: sparse.csr_array) -> NDArray[np.float64]:
    """Return each word's fraction of all tokens in `counts`, of shape `(num_words,)`."""
    return counts.sum(0, dtype=np.float64) / max(1, counts.sum())


def get_min_document_count(text_count: int) -> int:
    """Return the number of texts in which a term must occur, in a corpus of `text_count` texts."""
    if text_count < 500:
        return 2
    return 3 if text_count < 10_000 else 5


def is_content_word(word: str) -> bool:
    """Return whether the form of `word` is eligible for a vocabulary. Numbers, single letters and markup are not."""
    if _LONG_NUMBER.search(word) or (_MARKUP_OR_PARTICLE.search(word) and not COMPOUND.fullmatch(word)):
        return False
    if len(word) == 1:  # a single character is a word only in scripts such as Han and Hangul
        return word.isalpha() and unicodedata.east_asian_width(word) == "W"
    is_ordinal = word[0].isdigit() and word.lstrip("0123456789") in _ORDINAL_SUFFIXES
    return len(word) <= MAX_WORD_LENGTH and any(map(str.isalpha, word)) and not is_ordinal


def _prune_rare_words(
    is_eligible: NDArray[np.bool], document_counts: NDArray[np.intp], text_count: int
) -> NDArray[np.bool] | None:
    """Apply a minimum document count that grows with the corpus. Lower it, or return None, if too few words remain."""
    for min_count in range(get_min_document_count(text_count), 1, -1):
        is_frequent = is_eligible & (document_counts >= min_count)
        if is_frequent.sum() >= min(MIN_WORDS_AFTER_PRUNING, is_eligible.sum() / 2):
            return is_frequent
    return None


def _infer_stop_words(
    words: list[str], counts: sparse.csr_array, frequencies: NDArray[np.float64], document_counts: NDArray[np.intp]
) -> NDArray[np.bool]:
    """Return a mask of the likely stop words of a language without a list: frequent, short and not bursty.

    A content word is bursty, meaning that it recurs within the texts that contain it. A stop word occurs in about as
    many texts as it would if its tokens were scattered at random.
    """
    is_stop_word = np.zeros(len(words), bool)
    candidates = np.argsort(-frequencies, kind="stable")[:STOP_WORD_CANDIDATE_COUNT]
    if len(words) < 10 * STOP_WORD_CANDIDATE_COUNT or frequencies[candidates[:10]].sum() < MIN_TOP_TEN_FREQUENCY:
        return is_stop_word  # not prose: the vocabulary is closed, or stop words have already been removed
    text_lengths = counts.sum(1)
    expected_counts = np.array([(1 - (1 - frequency) ** text_lengths).sum() for frequency in frequencies[candidates]])
    is_dispersed = document_counts[candidates] >= MIN_DISPERSION * expected_counts
    word_lengths = np.array([len(words[index]) for index in candidates])
    is_stop_word[candidates] = is_dispersed & (word_lengths <= np.median(word_lengths))
    return is_stop_word


def validate_word_list(name: str, entries: Iterable[str]) -> list[str]:
    """Return a user's words or phrases as a list without duplicates. A set is sorted.

    Args:
        name: How the error message refers to the argument.
        entries: The words or phrases.

    Raises:
        InputError: `entries` is not an iterable of strings.
    """
    if isinstance(entries, str) or not isinstance(entries, Iterable):
        raise InputError(f"{name} must be a list of words, got {reprlib.repr(entries)}.")
    words = []
    for entry in entries:
        if not isinstance(entry, str):
            raise InputError(f"{name} must be a list of words, but contains {reprlib.repr(entry)}.")
        words.append(str(entry))
    return sorted(words) if isinstance(entries, set | frozenset) else list(dict.fromkeys(words))


def validate_vocabulary(vocabulary: Iterable[str]) -> list[str]:
    """Return a user's vocabulary as a list. A set is sorted, since its order varies between runs.

    Raises:
        InputError: `vocabulary` is empty, is too large, or has an entry that is a duplicate or not a single token.
    """
    words = list(vocabulary) if isinstance(vocabulary, Iterable) and not isinstance(vocabulary, str) else []
    if not words or not all(isinstance(word, str) for word in words):
        raise InputError(
            f"`vocabulary` must be a list of one or more words, got {reprlib.repr(vocabulary)}.",
            "Omit it to select a vocabulary from the texts.",
        )
    words = [str(word) for word in words]  # converts NumPy strings
    if isinstance(vocabulary, set | frozenset):
        words.sort()
    if len(words) > MAX_VOCABULARY_SIZE:
        raise InputError(f"`vocabulary` must have at most {MAX_VOCABULARY_SIZE:,} words, got {len(words):,}.")
    duplicates = [word for word, count in Counter(words).items() if count > 1]
    if duplicates:
        raise InputError(f"`vocabulary` repeats {duplicates[:5]}.", "List each word once.")
    encodings = build_word_tokenizer(words).encode_batch_fast(words)
    unmatchable_words = [word for index, word in enumerate(words) if encodings[index].ids != [index]]
    if unmatchable_words:
        raise InputError(
            f"These entries of `vocabulary` can never match a token: {unmatchable_words[:5]}.",
            "Texts are lowercased and split at spaces and punctuation. Use single lowercase words, and join the words "
            "of a phrase with _ in both the texts and the vocabulary.",
        )
    return words
