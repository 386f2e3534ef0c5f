"""Selection of a topic model's terms: words with their inflections merged, compounds, and phrases."""

from __future__ import annotations

__lazy_modules__ = ["scipy"]
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from tokenizers import Tokenizer
from tokenizers.normalizers import Normalizer

from .clauses import Clauses, find_boilerplate
from .languages import compute_language_shares, find_stop_words
from .lemmas import HANGUL, is_dictionary_word, lemmatize_words
from .phrases import CONTRACTED_NEGATIONS, NEGATIONS, PARTICLES, Phrase, WordClasses, find_phrases
from .stop_words import get_stop_words
from .vectorizer import count_segments, rank_words, tokenize_texts
from .vocabulary import MAX_CANDIDATE_WORDS, get_min_document_count, is_content_word, select_words
from .word_tokenizer import (
    CLAUSE_DELIMITERS,
    COMPOUND,
    UNKNOWN_TOKEN,
    UNSPACED_RUN,
    build_lexicon,
    build_term_tokenizer,
    is_in_segmenter_dictionary,
    split_words,
)

logger = logging.getLogger(__name__)

MIN_LANGUAGE_SHARE = 0.2  # of a word's occurrences must be in a language for its stop list to apply to the word
MIN_LEMMA_FREQUENCY = 0.25  # relative to its most frequent inflection, for the lemma to be the spelling of a term
_ADDRESS = re.compile(r"@|://|www\.")
_DIGIT = re.compile(r"\d")
_INNER_PUNCTUATION = re.compile(r"[-+#&'’]|\.[^.]")
_ENCLOSING_PUNCTUATION = '.,:!?()"'


@dataclass(frozen=True, kw_only=True)
class TermSet:
    """The terms of a topic model, and the rules that map the words of a text to them.

    Attributes:
        terms: The vocabulary. Each term is spelled as it most often occurs.
        lemmas: For each other known word, the word that represents its inflections. It may be a term or itself.
        phrases: The term of each sequence of two or three such representatives.
        negations: The words that negate a term, each with its dictionary form.
        boilerplate: Clauses that are ignored in a text with other content.
        common_words: Words that are on no stop list, but are treated as stop words because of their frequency.
    """

    terms: list[str]
    lemmas: dict[str, str] = field(default_factory=dict)
    phrases: dict[tuple[str, ...], str] = field(default_factory=dict)
    negations: dict[str, str] = field(default_factory=dict)
    boilerplate: list[str] = field(default_factory=list)
    common_words: list[str] = field(default_factory=list)


def select_terms(
    texts: Sequence[str],
    normalizer: Normalizer,
    languages: Sequence[str],
    *,
    infer_stop_words: bool = False,
    extra_stop_words: Collection[str] = (),
    required_terms: Collection[str] = (),
    known_words: Collection[str] = (),
    keep_common_words: bool = False,
    is_update: bool = False,
) -> TermSet:
    """Select the terms of a corpus.

    Args:
        texts: The corpus, or a sample of it.
        normalizer: The result of `build_term_normalizer`.
        languages: The languages whose stop lists and lemmatizers apply, the main one first.
        infer_stop_words: Whether to find the stop words of a language that has no list.
        extra_stop_words: Words to exclude, with their inflections. They do not appear in the result.
        required_terms: Words and phrases to include if they occur at all.
        known_words: Compounds and words of scripts without spaces to match, besides those found in `texts`.
        keep_common_words: Whether the result's `common_words` stay in the vocabulary.
        is_update: Whether the terms extend a vocabulary. They then include no phrase, and no word of only one text.

    Raises:
        NoVocabularyError: The texts contain no eligible word.
    """
    required_entries = [split_entry(entry, normalizer) for entry in required_terms]
    excluded_words = [word for entry in extra_stop_words for word in split_entry(entry, normalizer)]
    given_words = [*known_words, *(word for entry in required_entries for word in entry), *excluded_words]
    words = _find_candidate_words(texts, normalizer, given_words)
    word_ids = {word: word_id for word_id, word in enumerate(words)}
    tokenizer = build_term_tokenizer([*words, *CLAUSE_DELIMITERS], normalizer)
    token_ids, offsets = tokenize_texts(tokenizer, texts)
    clauses = Clauses.from_texts(token_ids, offsets, token_ids >= len(words))

    counts = clauses.count_tokens(len(texts), len(words))
    keys, is_stop_word = _analyze_words(words, counts, languages)
    idf = np.log((1 + len(texts)) / (1 + np.bincount(counts.indices, minlength=len(words))), dtype=np.float32)
    clauses, boilerplate = _remove_boilerplate(clauses, words, len(texts), idf)
    if boilerplate:
        counts = clauses.count_tokens(len(texts), len(words))

    # From here on, a lemma is a group of words that share a key.
    lemma_keys, lemma_ids = np.unique(np.array(keys, object), return_inverse=True)
    word_frequencies = counts.sum(0)
    spellings = _choose_spellings(words, lemma_keys, lemma_ids, word_frequencies)
    lemma_counts = sparse.csr_array(
        (counts.data, lemma_ids[counts.indices], counts.indptr), (len(texts), len(spellings))
    )
    lemma_counts.sum_duplicates()

    def mark_lemmas(marked_words: Iterable[str]) -> NDArray[np.bool]:
        return np.isin(
            np.arange(len(spellings)), [lemma_ids[word_ids[word]] for word in marked_words if word in word_ids]
        )

    def mark_listed_lemmas(word_lists: dict[str, str]) -> NDArray[np.bool]:
        return mark_lemmas(word for language in languages for word in word_lists.get(language, "").split())

    is_excluded, is_stop_lemma = mark_lemmas(excluded_words), mark_lemmas(compress(words, is_stop_word))
    is_selected, is_common, is_recurring = select_words(
        spellings,
        lemma_counts,
        is_stop_lemma | is_excluded | mark_lemmas([UNKNOWN_TOKEN]),
        infer_stop_words=infer_stop_words,
        keep_common_words=keep_common_words,
        is_dictionary_word=None if is_update else lambda word: is_dictionary_word(word, languages or ["en"]),
    )
    is_spaced = np.array([not UNSPACED_RUN.fullmatch(2 * spelling) for spelling in spellings])
    classes = WordClasses(
        is_content=(is_selected | (is_common & (not infer_stop_words))) & is_spaced,
        is_stop_word=is_stop_lemma & ~is_excluded,
        is_negation=mark_listed_lemmas(NEGATIONS) & ~is_excluded,
        is_particle=mark_listed_lemmas(PARTICLES) & ~is_excluded,
    )
    required_patterns = {tuple(int(lemma_ids[word_ids[word]]) for word in entry) for entry in required_entries}
    if is_update:
        phrases = []
    else:
        phrases = find_phrases(clauses, lemma_ids, classes, get_min_document_count(len(texts)), required_patterns)

    lemma_frequencies = np.bincount(lemma_ids, word_frequencies, len(spellings))
    found_patterns = {phrase.patterns[0] for phrase in phrases}
    is_selected &= _count_outside_phrases(phrases, lemma_frequencies) > 0
    required_lemmas = [lemma for pattern in required_patterns - found_patterns for lemma in pattern]
    is_selected[required_lemmas] = lemma_frequencies[required_lemmas] > 0
    selected = np.flatnonzero(is_selected)
    terms = [spellings[lemma] for lemma in selected[np.argsort(-lemma_frequencies[selected], kind="stable")]]
    selected_by_key = dict(zip(lemma_keys[selected], selected, strict=True))
    phrase_terms: dict[tuple[str, ...], str] = {}
    for phrase in phrases:
        term = " ".join(words[word_id] for word_id in phrase.token_ids)
        lemma = selected_by_key.get("".join(lemma_keys[part].strip() for part in phrase.patterns[0]))
        if lemma is not None and lemma_frequencies[lemma] >= MIN_LEMMA_FREQUENCY * phrase.frequency:
            term = spellings[lemma]  # "top up" is a spelling of "top-up"
        phrase_terms |= {tuple(spellings[part] for part in pattern): term for pattern in phrase.patterns}

    # A rare word is not stored, unless it is needed to segment a script without spaces and is not private.
    is_known = is_selected | is_common | is_stop_lemma
    for lemma in np.flatnonzero(~is_spaced & ~is_known):
        is_known[lemma] = is_recurring[lemma] or is_in_segmenter_dictionary(spellings[lemma])
    is_known[[lemma for phrase in phrases for pattern in phrase.patterns for lemma in pattern]] = True
    is_known &= is_selected | ~is_excluded
    lemmas = {
        word: spellings[lemma]
        for word, lemma in zip(words, lemma_ids, strict=True)
        if is_known[lemma] and _DIGIT.findall(word) == _DIGIT.findall(spellings[lemma])  # a stem can precede a code
    }
    logger.info("Selected %d words and %d phrases (languages: %s).", len(terms), len(phrases), list(languages))
    return TermSet(
        terms=list(dict.fromkeys([*terms, *phrase_terms.values()])),
        lemmas={spelling: spelling for spelling in lemmas.values()} | lemmas,
        phrases=phrase_terms,
        negations={
            word: key.strip()
            for word, key, lemma in zip(words, keys, lemma_ids, strict=True)
            if classes.is_negation[lemma]
        },
        boilerplate=boilerplate,
        common_words=list(compress(spellings, is_common)),
    )


def split_entry(entry: str, normalizer: Normalizer) -> list[str]:
    """Split a user's word or phrase into normalized words. Compounds and words of scripts without spaces stay whole."""
    tokenizer, words = build_term_tokenizer([UNKNOWN_TOKEN], normalizer), []
    for segment in normalizer.normalize_str(entry).split():
        is_whole = UNSPACED_RUN.fullmatch(segment) or COMPOUND.fullmatch(segment)
        words += [segment] if is_whole else split_words(tokenizer, segment)
    return [word for word in words if word not in CLAUSE_DELIMITERS]


def find_inflections(words: Sequence[str], terms: Sequence[str], language: str | None) -> dict[str, str]:
    """Map those of `words` that have the lemma of one of `terms` to that term."""
    keys = lemmatize_words([*terms, *words], language)
    terms_by_key = dict(reversed(list(zip(keys, terms, strict=False))))
    word_keys = zip(words, keys[len(terms) :], strict=True)
    return {word: terms_by_key[key] for word, key in word_keys if key in terms_by_key and is_content_word(word)}


def _find_candidate_words(texts: Sequence[str], normalizer: Normalizer, given_words: Sequence[str]) -> list[str]:
    """Return `UNKNOWN_TOKEN`, the most frequent words, the recurring compounds, the lexicon and `given_words`."""
    tokenizer, segment_counts = build_term_tokenizer([UNKNOWN_TOKEN], normalizer), count_segments(texts)
    # In scripts without spaces, a run of characters is a word only if it is in the lexicon.
    words = [word for word in rank_words(_strip_words(segment_counts), tokenizer) if not UNSPACED_RUN.fullmatch(word)]
    compounds = _find_compounds(segment_counts, tokenizer, get_min_document_count(len(texts)))
    candidates = [UNKNOWN_TOKEN, *words[:MAX_CANDIDATE_WORDS], *compounds, *build_lexicon(texts), *given_words]
    return [word for word in dict.fromkeys(candidates) if word not in CLAUSE_DELIMITERS]


def _strip_words(segment_counts: Counter[str]) -> Counter[str]:
    """Merge the segments that are one word between punctuation, because the tokenizer takes long for each segment."""
    stripped_counts: Counter[str] = Counter()
    for segment, count in segment_counts.items():
        word = segment.strip(_ENCLOSING_PUNCTUATION)
        stripped_counts[word if word.isalpha() else segment] += count
    return stripped_counts


def _find_compounds(segment_counts: Counter[str], tokenizer: Tokenizer, min_count: int) -> list[str]:
    compound_counts: Counter[str] = Counter()
    for segment, count in segment_counts.items():
        if _INNER_PUNCTUATION.search(segment) and not _ADDRESS.search(segment):
            for compound in COMPOUND.findall(tokenizer.normalizer.normalize_str(segment)):
                compound_counts[compound] += count
    return sorted(word for word, count in compound_counts.items() if count >= min_count or _is_contraction(word))


def _is_contraction(word: str) -> bool:
    return word.endswith(("n't", "n’t"))


def _analyze_words(
    words: list[str], counts: sparse.csr_array, languages: Sequence[str]
) -> tuple[list[str], NDArray[np.bool]]:
    """Return each word's lemma key and whether it is a stop word, according to the texts in which it occurs."""
    if not languages:
        return lemmatize_words(words, None), np.zeros(len(words), bool)
    is_listed = find_stop_words(words, languages)
    shares = compute_language_shares(counts, is_listed)
    is_stop_word = (is_listed & (shares >= MIN_LANGUAGE_SHARE)).any(1)
    word_ids_by_language = defaultdict(list)
    for word_id, language_index in enumerate(shares.argmax(1).tolist()):
        word_ids_by_language[languages[language_index]].append(word_id)

    keys = list(words)
    for language, word_ids in word_ids_by_language.items():
        stop_words = get_stop_words(language)
        for word_id, key in zip(word_ids, lemmatize_words([words[index] for index in word_ids], language), strict=True):
            word = words[word_id]
            if language == "en" and (word in CONTRACTED_NEGATIONS or _is_contraction(word)):
                keys[word_id], is_stop_word[word_id] = "not", True
            elif is_stop_word[word_id] or not key or (key in stop_words and "-" not in word):
                # A stop word keeps its own key, because it can share a lemma with a content word.
                is_stop_word[word_id] = True
                keys[word_id] = word if word == "not" else f"{word} "
            else:
                keys[word_id] = key
    return keys, is_stop_word


def _remove_boilerplate(
    clauses: Clauses, words: list[str], text_count: int, token_weights: NDArray[np.float32]
) -> tuple[Clauses, list[str]]:
    """Return the clauses without the boilerplate of the texts that have other content, and the distinct boilerplate."""
    is_boilerplate = find_boilerplate(clauses, text_count, token_weights)
    if not is_boilerplate.any():
        return clauses, []
    boilerplate = clauses.select(is_boilerplate)
    strings = [
        " ".join(words[word_id] for word_id in boilerplate.token_ids[slice(*boilerplate.offsets[index : index + 2])])
        for index in boilerplate.find_duplicates()[0]
    ]
    has_content = np.bincount(clauses.text_ids, ~is_boilerplate, text_count) > 0
    logger.info("Ignoring %d clauses of boilerplate.", len(strings))
    return clauses.select(~(is_boilerplate & has_content[clauses.text_ids])), strings


def _choose_spellings(
    words: list[str], lemma_keys: NDArray[np.object_], lemma_ids: NDArray[np.int64], frequencies: NDArray[np.float32]
) -> list[str]:
    """Spell each lemma as its most frequent word, favoring the dictionary form. A Korean lemma is its stem."""
    is_dictionary_form = lemma_keys[lemma_ids] == np.array([word.replace("-", "") for word in words], object)
    scores = frequencies / np.where(is_dictionary_form, MIN_LEMMA_FREQUENCY, 1)
    order = np.argsort(-scores, kind="stable")
    best_word_ids = order[np.unique(lemma_ids[order], return_index=True)[1]]
    word_keys = dict(zip(words, lemma_keys[lemma_ids], strict=True))
    return [
        key if HANGUL.search(key) and key.isalnum() and word_keys.get(key, key) == key else words[word_id]
        for key, word_id in zip(lemma_keys, best_word_ids, strict=True)
    ]


def _count_outside_phrases(phrases: Sequence[Phrase], lemma_frequencies: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return an upper bound on the occurrences of each lemma that no phrase covers."""
    covered_counts = np.zeros(len(lemma_frequencies))
    for phrase in phrases:
        lemmas = list(phrase.patterns[0])
        covered_counts[lemmas] = np.maximum(covered_counts[lemmas], phrase.frequency)
    return lemma_frequencies - covered_counts
