"""This module wraps the libraries that topicvae is compared with.

tomotopy and fast-bleu are in the `benchmarks` extra, so they are imported where they are used.
"""

import os
import warnings
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Self

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

STATIC_MODEL = "minishlab/potion-base-8M"
GIBBS_TRAINING_SWEEPS = 300
GIBBS_INFERENCE_SWEEPS = 50
UNSEEN_WORD_PROBABILITY = 1e-12
BLEU_ORDERS = range(2, 6)


class LdaBaseline:
    """One independent tomotopy LDA for each layer, with the methods of `TopicModel` that the protocol calls.

    Texts are vocabulary words separated by spaces. Gibbs sampling uses every available core.
    """

    def __init__(self, num_topics: Sequence[int], *, vocabulary: Sequence[str], seed: int = 0) -> None:
        self.num_topics_ = list(num_topics)
        self.vocabulary_ = list(vocabulary)
        self.seed = seed
        self._worker_count = len(os.sched_getaffinity(0))
        self._layers = []

    def fit(self, texts: Sequence[str]) -> Self:
        """Train every layer by collapsed Gibbs sampling."""
        import tomotopy

        self._layers = []
        for topic_count in self.num_topics_:
            lda = tomotopy.LDAModel(k=topic_count, seed=self.seed)
            for text in texts:
                lda.add_doc(text.split())
            # tomotopy warns that a seed does not make multithreaded sampling deterministic.
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                lda.train(GIBBS_TRAINING_SWEEPS, workers=self._worker_count)
            self._layers.append(lda)
        return self

    def transform(self, texts: Sequence[str], layer: int | None = None) -> np.ndarray:
        """Return the topic proportions in `layer`, or in all layers concatenated."""
        if layer is None:
            return np.hstack([self.transform(texts, index) for index in range(len(self._layers))])
        lda = self._layers[layer]
        documents = [lda.make_doc(text.split()) for text in texts]
        proportions, _ = lda.infer(documents, iterations=GIBBS_INFERENCE_SWEEPS, workers=self._worker_count)
        return np.array(proportions)

    def topic_word(self, layer: int) -> np.ndarray:
        """Return the word probabilities, of shape `(num_topics, vocabulary_size)`."""
        lda = self._layers[layer]
        word_indices = {word: index for index, word in enumerate(self.vocabulary_)}
        columns = [word_indices[word] for word in lda.used_vocabs]
        probabilities = np.full((lda.k, len(self.vocabulary_)), UNSEEN_WORD_PROBABILITY)
        for topic in range(lda.k):
            probabilities[topic, columns] = lda.get_topic_word_dist(topic)
        return probabilities

    def topics(self, layer: int, top_n: int = 10) -> list[list[str]]:
        """Return the `top_n` most probable words of each topic."""
        word_indices = np.argsort(-self.topic_word(layer), axis=1)[:, :top_n]
        return np.array(self.vocabulary_, object)[word_indices].tolist()

    def parents(self, layer: int) -> np.ndarray:
        """Return for each topic the topic of the next layer that it co-occurs with most in the training documents."""
        cooccurrence = self._get_training_proportions(layer).T @ self._get_training_proportions(layer + 1)
        return cooccurrence.argmax(axis=1)

    def _get_training_proportions(self, layer: int) -> np.ndarray:
        return np.array([document.get_topic_dist() for document in self._layers[layer].docs])


def load_static_model() -> Any:
    """Load the model2vec model that topicvae uses for English texts."""
    from model2vec import StaticModel  # GPU hosts lack it

    return StaticModel.from_pretrained(STATIC_MODEL, force_download=False)


def compute_fast_bleu(predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Compute test-BLEU and self-BLEU with fast-bleu, under the keys of `topicvae.metrics.bleu_f1`."""
    from fast_bleu import BLEU, SelfBLEU

    weights = {order: [1 / order] * order for order in BLEU_ORDERS}
    prediction_tokens = [text.split() for text in predictions]
    scores = {
        "test_bleu": BLEU([text.split() for text in references], weights).get_score(prediction_tokens),
        "self_bleu": SelfBLEU(prediction_tokens, weights).get_score(),
    }
    return {f"{name}_{order}": fmean(scores[name][order]) for name in scores for order in BLEU_ORDERS}


def compute_scipy_npmi(topics: Sequence[Sequence[str]], texts: Sequence[str]) -> list[float]:
    """Compute each topic's NPMI by document co-occurrence with sparse products. Texts are split at whitespace."""
    words = sorted({word for topic in topics for word in topic})
    word_indices = {word: index for index, word in enumerate(words)}
    presence = CountVectorizer(analyzer=str.split, vocabulary=words, binary=True).transform(texts).tocsc()
    scores = []
    for topic in topics:
        columns = presence[:, [word_indices[word] for word in topic]]
        joint = (columns.T @ columns).toarray() / len(texts)
        independent = np.outer(joint.diagonal(), joint.diagonal())
        is_pair = ~np.eye(len(topic), dtype=bool)
        cooccurs = is_pair & (joint > 0)
        pair_scores = np.full(joint.shape, -1.0)
        pair_scores[cooccurs] = np.log(independent[cooccurs]) / np.log(joint[cooccurs]) - 1
        scores.append(float(pair_scores[is_pair].mean()))
    return scores
