"""Ranking of keyphrases, alone and in pairs, by how well they name a set of topics."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ...text.keyphrases import MIN_TEXT_COUNT, Keyphrases, Role
from ...text.spelling import WrittenCorpus

SHORTLIST_SIZE = 30  # the number of keyphrases, and of pairs of them, in a ranking
MAX_PAIR_WORD_COUNT = 4
MAX_PAIR_SIMILARITY = 0.6  # two keyphrases with a larger cosine are redundant
CENTERING_WEIGHT = 0.8  # of the corpus mean, which is subtracted from each topic's mean embedding
IMBALANCE_PENALTY = 0.25  # on the difference in coverage between the keyphrases of a pair, in a finest topic

# A score is the product of the embedding similarity, of measures with these exponents, and of these factors.
COVERAGE_EXPONENT = 0.6  # the sum of the words' weights in the topic
BALANCE_EXPONENT = 0.13  # the smallest of those weights, relative to the largest
PRECISION_EXPONENT = 0.21  # the fraction of the texts with the keyphrase that are in the topic
COMPLETENESS_EXPONENT = 0.25
NOUN_EXPONENT = 0.3
CONNECTOR_FACTOR = 0.92  # per connector
PAIR_FACTOR = 0.78
SMOOTHING = 0.05  # the minimum of the measures that can be 0


class _Preferences(NamedTuple):
    recall_exponent: float  # on the fraction of the topic's texts that contain the keyphrase
    single_word_factor: float


# The name of a finest topic should be specific, and that of a union of topics general.
_LEAF_PREFERENCES, _UNION_PREFERENCES = _Preferences(0.18, 0.49), _Preferences(0.28, 0.69)

type Name = tuple[int, ...]  # the indices of one or two keyphrases


class WordFeatures(NamedTuple):
    """What a model knows about the words of a `WrittenCorpus`. The first axis of each field is the word.

    Attributes:
        roles: Each word's `Role`.
        lemma_ids: A positive id that its inflections share, or 0 if it is neither a content word nor a negation.
        noun_scores: The result of `compute_noun_scores`.
        vectors: Its static embedding, or None if the model has none.
    """

    roles: NDArray[np.int64]
    lemma_ids: NDArray[np.int64]
    noun_scores: NDArray[np.float64]
    vectors: NDArray[np.float32] | None


class NameScorer:
    """Scores names by the texts of the finest topics.

    Args:
        corpus: The texts.
        topics: The finest topic of each text.
        words: The features of the words of `corpus`.
        keyphrases: The keyphrases of `corpus`.
    """

    def __init__(
        self, corpus: WrittenCorpus, topics: NDArray[np.int64], words: WordFeatures, keyphrases: Keyphrases
    ) -> None:
        self.text_counts = np.bincount(topics)
        membership = sparse.csr_array((np.ones(len(topics), np.float32), (topics, np.arange(len(topics)))))
        self.phrase_counts = membership @ keyphrases.texts
        self.total_phrase_counts = self.phrase_counts.sum(0)

        is_used = words.lemma_ids[corpus.word_ids] > 0
        rows, word_ids = corpus.text_ids[is_used], corpus.word_ids[is_used]
        shape = (len(topics), len(corpus.words) + 1)
        text_lemmas = sparse.csr_array((np.ones(len(rows), bool), (rows, words.lemma_ids[word_ids])), shape)
        self.lemma_weights = _compute_lemma_weights(membership @ text_lemmas, self.text_counts)
        # Index -1 of the arrays over words is the padding of the keyphrases.
        lemmas = np.sort(np.append(words.lemma_ids, 0)[keyphrases.word_ids], axis=1)
        self.phrase_lemmas = lemmas * (np.diff(lemmas, prepend=0) > 0)
        self._lemma_lists = self.phrase_lemmas.tolist()

        self.phrase_vectors = self.centroids = None
        if words.vectors is not None:
            vectors = np.pad(words.vectors, ((0, 1), (0, 0)))
            word_counts = sparse.csr_array((np.ones(len(rows), np.float32), (rows, word_ids)), shape)
            text_vectors = _normalize_rows(word_counts @ vectors)
            means = membership @ text_vectors / self.text_counts.clip(min=1)[:, None]
            self.centroids = _normalize_rows(means - CENTERING_WEIGHT * text_vectors.mean(0))
            self.phrase_vectors = _normalize_rows(sum(vectors[column] for column in keyphrases.word_ids.T))

        self.lengths = (keyphrases.word_ids >= 0).sum(1)
        connector_counts = (keyphrases.roles == Role.CONNECTOR).sum(1)
        is_negated = (keyphrases.roles == Role.NEGATION).any(1)
        noun_scores = np.append(words.noun_scores, 0)[keyphrases.word_ids]
        # A negation, such as "not working", needs no noun.
        self.fluency = (
            keyphrases.completeness.clip(min=SMOOTHING / 5) ** COMPLETENESS_EXPONENT
            * (np.maximum(noun_scores.max(1), 0.5 * is_negated) + SMOOTHING) ** NOUN_EXPONENT
            * CONNECTOR_FACTOR**connector_counts
        )
        head_indices = self.lengths - 1 - (keyphrases.roles == Role.PARTICLE).any(1)
        head_scores = noun_scores[np.arange(len(head_indices)), head_indices]
        self.pair_fluency = (head_scores + SMOOTHING) ** NOUN_EXPONENT * (connector_counts == 0) * ~is_negated

    def rank_names(self, leaves: NDArray[np.int64]) -> dict[Name, float]:
        """Rank the names of the union of the finest topics `leaves`, each with a distinct set of lemmas.

        Returns:
            The names, best first, each with the mean F-score of its keyphrases as queries for the topic's texts.
        """
        preferences = _LEAF_PREFERENCES if len(leaves) == 1 else _UNION_PREFERENCES
        counts, text_count = self.phrase_counts[leaves].sum(0), self.text_counts[leaves].sum()
        ids = np.flatnonzero(counts >= min(MIN_TEXT_COUNT, counts.max(initial=1)))
        quality = (
            self.fluency[ids]
            * (counts[ids] / text_count) ** preferences.recall_exponent
            * (counts[ids] / self.total_phrase_counts[ids]) ** PRECISION_EXPONENT
        )
        # The relevance is concave in the coverage of each finest topic, so a broad topic's name must fit many of them.
        leaf_weights = self.text_counts[leaves] / text_count
        coverage, similarity = self._compute_coverage(ids, leaves), self._compute_similarity(ids, leaves)
        scores = quality * ((coverage**COVERAGE_EXPONENT * similarity) @ leaf_weights)
        shortlist = np.argsort(-scores, kind="stable")[:SHORTLIST_SIZE]
        scores *= np.where(np.count_nonzero(self.phrase_lemmas[ids], axis=1) == 1, preferences.single_word_factor, 1)

        pairs = shortlist[np.transpose(np.triu_indices(len(shortlist), 1))]
        pairs = pairs[self._find_valid_pairs(ids[pairs])]
        pair_coverage, pair_similarity = coverage[pairs].sum(1), similarity[pairs].max(1)
        if len(leaves) == 1:  # both keyphrases must describe the same texts
            pair_coverage -= IMBALANCE_PENALTY * np.ptp(coverage[pairs], axis=1)
            pair_similarity = similarity[pairs].mean(1)
        pair_quality = PAIR_FACTOR * (np.sqrt(quality[pairs]) * self.pair_fluency[ids[pairs]]).prod(1)
        pair_scores = pair_quality * ((pair_coverage**COVERAGE_EXPONENT * pair_similarity) @ leaf_weights)

        names = [*ids[shortlist, None].tolist(), *ids[pairs].tolist()]
        distinct_names: dict[frozenset[int], Name] = {}
        for index in np.argsort(-np.append(scores[shortlist], pair_scores), kind="stable")[:SHORTLIST_SIZE]:
            distinct_names.setdefault(self.get_lemmas(tuple(names[index])), tuple(names[index]))
        f_scores = 2 * counts / (text_count + self.total_phrase_counts)
        return {name: float(sum(f_scores[index] for index in name) / len(name)) for name in distinct_names.values()}

    def get_lemmas(self, name: Name) -> frozenset[int]:
        """Return the lemmas of `name`, which it shares with its variants in inflection and word order."""
        return frozenset(lemma for index in name for lemma in self._lemma_lists[index] if lemma)

    def _compute_coverage(self, ids: NDArray[np.intp], leaves: NDArray[np.int64]) -> NDArray[np.float64]:
        """Sum the weights of each keyphrase's lemmas in each topic, with a discount for a lemma of low weight."""
        lemmas = self.phrase_lemmas[ids]
        weights = self.lemma_weights[leaves].T.toarray()[lemmas]
        smallest_weights = np.where(lemmas[..., None] > 0, weights, 1).min(1)
        balance = (smallest_weights + SMOOTHING / 5) / (weights.max(1) + SMOOTHING / 5)
        return weights.sum(1) * balance ** (BALANCE_EXPONENT / COVERAGE_EXPONENT)

    def _compute_similarity(self, ids: NDArray[np.intp], leaves: NDArray[np.int64]) -> NDArray[np.float32]:
        if self.phrase_vectors is None or self.centroids is None:
            return np.ones((len(ids), len(leaves)), np.float32)
        return (self.phrase_vectors[ids] @ self.centroids[leaves].T).clip(min=SMOOTHING)

    def _find_valid_pairs(self, pairs: NDArray[np.intp]) -> NDArray[np.bool]:
        """Mark the rows of `pairs`, of shape `(num_pairs, 2)`, that are short and not redundant."""
        first_lemmas, second_lemmas = self.phrase_lemmas[pairs[:, 0], :, None], self.phrase_lemmas[pairs[:, 1], None]
        is_redundant = ((first_lemmas == second_lemmas) & (first_lemmas > 0)).any((1, 2))
        if self.phrase_vectors is not None:
            ids, indices = np.unique(pairs, return_inverse=True)
            vectors = self.phrase_vectors[ids]
            is_redundant |= (vectors @ vectors.T)[indices[:, 0], indices[:, 1]] > MAX_PAIR_SIMILARITY
        is_short = self.lengths[pairs].sum(1) <= MAX_PAIR_WORD_COUNT
        return is_short & ~is_redundant & (self.pair_fluency[pairs] > 0).all(1)


def _compute_lemma_weights(counts: sparse.csr_array, text_counts: NDArray[np.intp]) -> sparse.csr_array:
    """Return p log(p / q), scaled to a maximum of 1 per topic, for a lemma in p of a topic's texts and q of all."""
    weights = sparse.csr_array(counts / text_counts.clip(min=1)[:, None])
    background = counts.sum(0)[weights.indices] / text_counts.sum()
    weights.data *= np.log(weights.data / background).clip(min=SMOOTHING)
    return sparse.csr_array(weights / weights.max(1).toarray().clip(min=1e-9)[:, None])


def _normalize_rows(vectors: Any) -> NDArray[np.float32]:
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)).astype(np.float32)
