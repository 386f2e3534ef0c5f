"""Detection of collocations and negations, which become terms of two or three words."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .clauses import Clauses

MAX_PHRASE_COUNT = 3000
MAX_SAMPLE_TOKENS = 3_000_000
MIN_NPMI = 0.55
MIN_RARER_WORD_FRACTION = 0.16  # of the occurrences of its rarer word must be in a collocation
MIN_DISTINCT_CLAUSES = 5  # so that the word pairs of one repeated sentence are not collocations
MIN_TRIGRAM_FRACTION = 0.6  # of the occurrences of each of its bigrams
MIN_NEGATION_FRACTION = 0.001  # of the texts

NEGATIONS = {
    "en": "not no never",
    "de": "nicht kein keine keinen nie",
    "es": "no nunca sin",
    "fr": "pas jamais aucun aucune",
    "it": "non mai",
    "ko": "안 못",
    "nl": "niet geen nooit",
    "pl": "nie",
    "pt": "não nunca",
    "ru": "не нет",
}
# English words that equal "not", besides those that end in n't.
CONTRACTED_NEGATIONS = {
    "cannot",
    "cant",
    "couldnt",
    "didnt",
    "doesnt",
    "dont",
    "hasnt",
    "havent",
    "isnt",
    "wasnt",
    "wont",
}
PARTICLES = {"en": "up down off out"}  # stop words that can end a phrase, such as "top up"

type NGram = tuple[int, ...]


class WordClasses(NamedTuple):
    """The roles that lemmas can have in a phrase. Each field is a mask of shape `(num_lemmas,)`."""

    is_content: NDArray[np.bool]
    is_stop_word: NDArray[np.bool]
    is_negation: NDArray[np.bool]
    is_particle: NDArray[np.bool]


class Phrase(NamedTuple):
    """A term of several words.

    Attributes:
        token_ids: Its most frequent spelling.
        patterns: The sequences of lemmas that match it.
        frequency: Its number of occurrences in the sample.
    """

    token_ids: NGram
    patterns: list[NGram]
    frequency: int


def find_phrases(
    clauses: Clauses, lemma_ids: NDArray[np.int64], classes: WordClasses, min_count: int, required: Collection[NGram]
) -> list[Phrase]:
    """Find the phrases of a corpus, most frequent first.

    Args:
        clauses: The corpus. No phrase spans two clauses.
        lemma_ids: The lemma of each token, of shape `(num_tokens,)`.
        classes: The roles of the lemmas.
        min_count: The minimum number of occurrences.
        required: Sequences of two or three lemmas that are phrases if they occur at all.
    """
    clauses = clauses.select(clauses.text_ids % (len(clauses.token_ids) // MAX_SAMPLE_TOKENS + 1) == 0)
    lemmas, lemma_count = lemma_ids[clauses.token_ids], len(classes.is_content)
    remaining_lengths = clauses.offsets[1:].repeat(clauses.lengths) - np.arange(len(lemmas))
    is_distinct = np.zeros(len(clauses.text_ids), bool)
    is_distinct[clauses.find_duplicates()[0]] = True
    is_distinct = is_distinct.repeat(clauses.lengths)
    unigram_counts, token_count = np.bincount(lemmas, is_distinct, lemma_count), max(1, int(is_distinct.sum()))
    min_negation_count = max(min_count, MIN_NEGATION_FRACTION * len(np.unique(clauses.text_ids)))
    bigram_counts = np.zeros(len(lemmas))  # of the bigram that starts at each position

    phrases: dict[NGram, Phrase] = {}
    for length in (2, 3):
        positions = np.flatnonzero(remaining_lengths >= length)
        keys = np.ravel_multi_index([lemmas[positions + shift] for shift in range(length)], (lemma_count,) * length)
        keys, group_ids, counts = np.unique(keys, return_inverse=True, return_counts=True)
        ngrams = np.unravel_index(keys, (lemma_count,) * length)
        first, last = ngrams[0], ngrams[-1]
        distinct_counts = np.bincount(group_ids, is_distinct[positions], len(keys))

        joint = np.maximum(distinct_counts, 0.5) / token_count
        expected = np.maximum(unigram_counts[first] * unigram_counts[last], 1) / token_count**2
        is_collocation = np.log(joint / expected) >= -MIN_NPMI * np.log(joint)
        is_collocation &= (distinct_counts >= max(min_count, MIN_DISTINCT_CLAUSES)) & (first != last)
        is_collocation &= distinct_counts >= MIN_RARER_WORD_FRACTION * np.minimum(
            unigram_counts[first], unigram_counts[last]
        )
        is_collocation &= classes.is_content[first] & (classes.is_content | classes.is_particle)[last]
        is_negation = classes.is_negation[first] & classes.is_content[last]
        if length == 2:
            bigram_counts[positions] = counts[group_ids]
            is_negation &= counts >= min_negation_count
        else:
            part_counts = np.zeros((2, len(keys)))
            part_counts[:, group_ids] = bigram_counts[positions], bigram_counts[positions + 1]
            is_collocation &= classes.is_content[last] & (counts >= MIN_TRIGRAM_FRACTION * part_counts.max(0))
            is_negation &= classes.is_stop_word[ngrams[1]]
        is_required = np.zeros(len(keys), bool)
        for ngram in (ngram for ngram in required if len(ngram) == length):
            is_required |= keys == np.ravel_multi_index(ngram, (lemma_count,) * length)

        is_phrase = is_collocation | is_negation | is_required
        occurrences = np.flatnonzero(is_phrase[group_ids])
        spellings = clauses.token_ids[positions[occurrences, None] + np.arange(length)]
        spellings, indices, spelling_counts = np.unique(spellings, axis=0, return_index=True, return_counts=True)
        for index in np.argsort(-spelling_counts, kind="stable"):
            group, pattern = group_ids[occurrences[indices[index]]], tuple(lemma_ids[spellings[index]].tolist())
            if length == 3 and is_negation[group] and not is_required[group]:
                # "not very helpful" is a variant of "not helpful".
                if (phrase := phrases.get(pattern[::2])) and pattern not in phrase.patterns:
                    phrase.patterns.append(pattern)
            elif pattern not in phrases:
                phrases[pattern] = Phrase(tuple(spellings[index].tolist()), [pattern], int(counts[group]))
    ranked = sorted(phrases.values(), key=lambda phrase: (phrase.patterns[0] not in required, -phrase.frequency))
    return ranked[:MAX_PHRASE_COUNT]
