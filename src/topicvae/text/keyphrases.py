"""Extraction of keyphrases: the short word sequences that recur in a corpus and can stand alone."""

from __future__ import annotations

__lazy_modules__ = ["scipy"]
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from .phrases import CONTRACTED_NEGATIONS, NEGATIONS, PARTICLES
from .spelling import WrittenCorpus
from .stop_words import get_stop_words
from .vocabulary import is_content_word

MIN_TEXT_COUNT = 3  # distinct texts must contain a keyphrase, because it is published with the model
MAX_WORD_COUNT = 4
MIN_WORD_COMPLETENESS = 0.5  # a word can stand alone even if it is mostly a part of compounds
# For a noun score of 1, these fractions of a word's occurrences must end a noun phrase, and follow a determiner.
HEAD_FRACTION, DETERMINED_FRACTION = 0.25, 0.05

# The stop words that can occur inside a keyphrase. In other languages, all of them can.
CONNECTORS = {"en": "of and or for to in on at by with from my the a an is are was were"}
# The words that start a noun phrase. In other languages, every word counts as a noun.
DETERMINERS = {
    "en": "the a an my our your their his her its of",
    "de": "der die das den dem des ein eine einen einem einer mein meine meinen meinem meiner",
    "es": "el la los las un una mi mis su sus del",
    "fr": "le la les l un une des du mon ma mes votre vos",
    "it": "il lo la i gli le l un una mio mia del della",
    "nl": "de het een mijn uw",
    "pt": "o a os as um uma meu minha do da",
}


class Role(IntEnum):
    """The positions that a word can have in a keyphrase."""

    NONE = 0  # punctuation, numbers, rare words, most stop words and the user's stop words
    CONNECTOR = 1  # neither first nor last
    PARTICLE = 2  # not first
    NEGATION = 3  # not last
    CONTENT = 4


class Keyphrases(NamedTuple):
    """The keyphrases of a corpus.

    Attributes:
        word_ids: The words of each keyphrase, padded with -1, of shape `(num_phrases, MAX_WORD_COUNT)`.
        starts: Whether each keyphrase starts at each position, of shape `(num_phrases, num_positions)`.
        texts: Whether each text contains each keyphrase, of shape `(num_texts, num_phrases)`.
        roles: The roles of its words, padded with `Role.NONE`.
        completeness: The fraction of each keyphrase's occurrences that are not a part of a longer run of words. It is
            0 if a particle usually follows, as after "top".
    """

    word_ids: NDArray[np.int64]
    starts: sparse.csr_array
    texts: sparse.csr_array
    roles: NDArray[np.int64]
    completeness: NDArray[np.float64]


def assign_roles(words: Sequence[str], is_term: NDArray[np.bool], languages: Sequence[str]) -> NDArray[np.int64]:
    """Return the `Role` of each normalized word. `is_term` marks those that are a term or a part of one."""
    roles: dict[str, Role] = {}
    for language in languages:
        stop_words = get_stop_words(language)
        connectors = CONNECTORS[language].split() if language in CONNECTORS else filter(str.isalpha, stop_words)
        roles |= dict.fromkeys(stop_words, Role.NONE) | dict.fromkeys(connectors, Role.CONNECTOR)
    # The main language's stop list is exact. A word on another list can be a content word of the main language.
    main_stop_words = get_stop_words(languages[0]) if languages else frozenset()
    for word in (word for word, is_part in zip(words, is_term, strict=True) if is_part):
        if word not in main_stop_words and is_content_word(word) and not word[0].isdigit():
            roles[word] = Role.CONTENT
    for language in languages:
        roles |= dict.fromkeys(PARTICLES.get(language, "").split(), Role.PARTICLE)
        roles |= dict.fromkeys(NEGATIONS.get(language, "").split(), Role.NEGATION)
    if "en" in languages:
        contractions = [word for word in words if word.endswith(("n't", "n’t"))]
        roles |= dict.fromkeys([*CONTRACTED_NEGATIONS, *contractions], Role.NEGATION)
    return np.array([roles.get(word, Role.NONE) for word in words], np.int64)


def compute_noun_scores(
    corpus: WrittenCorpus, roles: NDArray[np.int64], languages: Sequence[str]
) -> NDArray[np.float64]:
    """Score from 0 to 1 how much each word is used like a noun, of shape `(num_words,)`.

    An adjective follows a determiner but rarely ends the phrase. A verb, as in "my card keeps", does the opposite.
    """
    if not languages or not all(language in DETERMINERS for language in languages):
        return np.ones(len(roles))
    determiners = {word for language in languages for word in DETERMINERS[language].split()}
    is_determiner = np.array([word in determiners for word in corpus.words])[corpus.word_ids]
    is_content = roles[corpus.word_ids] == Role.CONTENT
    run_predecessors = np.maximum.accumulate(np.where(is_content, 0, np.arange(len(is_content))))
    is_head = is_content & ~np.roll(is_content, -1) & is_determiner[run_predecessors]
    head_scores = np.bincount(corpus.word_ids, is_head) / HEAD_FRACTION
    determined_scores = np.bincount(corpus.word_ids, np.roll(is_determiner, 1)) / DETERMINED_FRACTION
    return np.minimum(np.minimum(head_scores, determined_scores) / np.bincount(corpus.word_ids), 1)


def find_keyphrases(corpus: WrittenCorpus, roles: NDArray[np.int64]) -> Keyphrases:
    """Find the sequences that `roles` allows, and that `MIN_TEXT_COUNT` texts with distinct words contain."""
    word_ids, text_ids = corpus.word_ids, corpus.text_ids
    position_roles, text_count = roles[word_ids], int(text_ids[-1]) + 1
    # Copies of a text count once, whatever their numbers, punctuation and word order.
    has_letter = np.array([any(map(str.isalpha, word)) for word in corpus.words])
    word_hashes = np.random.default_rng(0).integers(2**63, size=len(roles)) * has_letter
    text_hashes = np.add.reduceat(word_hashes[word_ids], np.searchsorted(text_ids, np.arange(text_count)))
    distinct_texts = np.unique(text_hashes, return_index=True)[1]

    starts = np.flatnonzero(position_roles >= Role.NEGATION)
    ngram_ids = np.zeros(len(starts), np.int64)
    phrase_words, phrase_starts, phrase_ids, phrase_count = [], [], [], 0
    for length in range(1, MAX_WORD_COUNT + 1):
        keys, ngram_ids = np.unique(ngram_ids * len(roles) + word_ids[starts + length - 1], return_inverse=True)
        occurs = _build_mask(text_ids[starts], ngram_ids, (text_count, len(keys)))
        is_kept = (occurs[distinct_texts].sum(0) >= MIN_TEXT_COUNT)[ngram_ids]
        is_kept &= position_roles[starts + length - 1] != Role.NONE  # which includes the period after each text
        starts, ngram_ids = starts[is_kept], ngram_ids[is_kept]

        last_roles, previous_roles = position_roles[starts + length - 1], position_roles[starts + length - 2]
        is_phrase = (last_roles == Role.CONTENT) | ((last_roles == Role.PARTICLE) & (previous_roles == Role.CONTENT))
        if length == 1:  # a single character is often the fragment of a word
            is_phrase &= np.array([len(word) > 1 for word in corpus.words])[word_ids[starts]]
        _, first_indices, ids = np.unique(ngram_ids[is_phrase], return_index=True, return_inverse=True)
        phrase_ids.append(ids + phrase_count)
        phrase_count += len(first_indices)
        phrase_starts.append(starts[is_phrase])
        words = word_ids[starts[is_phrase][first_indices, None] + np.arange(length)]
        phrase_words.append(np.pad(words, ((0, 0), (0, MAX_WORD_COUNT - length)), constant_values=-1))

    words, starts, ids = (np.concatenate(arrays) for arrays in (phrase_words, phrase_starts, phrase_ids))
    ends = starts + (words >= 0).sum(1)[ids]
    is_complete = (position_roles[starts - 1] < Role.NEGATION) & (position_roles[ends] < Role.PARTICLE)
    is_truncated = position_roles[ends] == Role.PARTICLE
    # Neither "hour wait" in "2 hour wait" nor "range forces" in "long-range forces" is complete.
    is_complete &= ~np.array([word.isdigit() or word == "-" for word in corpus.words])[word_ids[starts - 1]]
    counts = np.bincount(ids)
    return Keyphrases(
        word_ids=words,
        starts=_build_mask(ids, starts, (len(words), len(word_ids))),
        texts=_build_mask(text_ids[starts], ids, (text_count, len(words))),
        roles=np.append(roles, Role.NONE)[words],
        completeness=np.maximum(np.bincount(ids, is_complete) / counts, MIN_WORD_COMPLETENESS * (words[:, 1] < 0))
        * (np.bincount(ids, is_truncated) < counts / 2),
    )


def _build_mask(rows: NDArray[np.int64], columns: NDArray[np.int64], shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)
