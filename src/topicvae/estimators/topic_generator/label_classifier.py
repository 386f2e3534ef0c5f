"""A classifier of the user's labels, which decides the label of each synthetic row."""

from __future__ import annotations

__lazy_modules__ = ["sklearn.exceptions", "sklearn.feature_extraction.text", "sklearn.linear_model", "scipy"]
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F
from transformers import TokenizersBackend

from ...text.token_mapping import normalize_token
from ..topic_model.embedding_models import StaticEmbeddings, load_default_embedding_model
from ..topic_model.hierarchy import UNLABELED
from .tokenization import decode_vocabulary, encode_passages

NEIGHBOR_COUNT = 10
NEIGHBOR_CHUNK_SIZE = 1024
SIMILARITY_EXPONENT = 3
SPREADING_DECAY, SPREADING_STEP_COUNT = 0.97, 40
FOLD_COUNT = 3
REGULARIZATION, MAX_ITERATIONS = 0.1, 50

type Classes = NDArray[np.intp]


class LabelClassifier:
    """A logistic regression on tf-idf weights and static embeddings, which also learns from unlabeled texts.

    Args:
        tokenizer: The tokenizer of the generator.
        language: Its language, if it is known.
        texts: The training texts.
        classes: The class of each text, counted from 0, or `UNLABELED`. Every class must occur.

    Attributes:
        classes: The argument, with each `UNLABELED` replaced by a prediction.
    """

    def __init__(
        self, tokenizer: TokenizersBackend, language: str | None, texts: Sequence[str], classes: Classes
    ) -> None:
        self._tokenizer = tokenizer
        self._terms = np.array([normalize_token(token) for token in decode_vocabulary(tokenizer)], object)
        self._embedding_model = load_default_embedding_model(texts, [language] if language else [])
        self._vectorizer = TfidfVectorizer(analyzer=list, sublinear_tf=True, dtype=np.float32)
        tf_idf = self._vectorizer.fit_transform(self._split_terms(texts))
        embeddings = self._embed_texts(texts)
        self._mean_embedding = embeddings.mean(dim=0)
        embeddings = F.normalize(embeddings - self._mean_embedding)
        features = sparse.hstack([tf_idf, embeddings.numpy()], format="csr")
        if (classes == UNLABELED).any():
            classes = _complete_classes(features, build_neighbor_graph(tf_idf, embeddings), classes)
        self.classes = classes
        self._regression = _fit_regression(features, classes)

    def predict_classes(self, texts: Sequence[str]) -> Classes:
        """Return the most probable class of each text."""
        tf_idf = self._vectorizer.transform(self._split_terms(texts))
        embeddings = F.normalize(self._embed_texts(texts) - self._mean_embedding)
        return self._regression.predict(sparse.hstack([tf_idf, embeddings.numpy()], format="csr"))

    def _split_terms(self, texts: Sequence[str]) -> list[NDArray[np.object_]]:
        passages = encode_passages(self._tokenizer, texts)
        return np.split(self._terms[passages.token_ids], passages.offsets[1:-1])

    def _embed_texts(self, texts: Sequence[str]) -> torch.Tensor:
        """Return unit vectors, which have no dimension if the embedding model is unavailable."""
        if not isinstance(self._embedding_model, StaticEmbeddings):
            return torch.zeros(len(texts), 0)
        return F.normalize(torch.from_numpy(self._embedding_model.embed_words(texts)))


def build_neighbor_graph(tf_idf: sparse.csr_array, embeddings: torch.Tensor) -> sparse.csr_array:
    """Return the symmetrically normalized weights of the edges between each text and its nearest neighbors."""
    text_count = len(embeddings)
    neighbor_count = min(NEIGHBOR_COUNT, text_count - 1)
    neighbors = []
    for start in range(0, text_count, NEIGHBOR_CHUNK_SIZE):
        rows = slice(start, start + NEIGHBOR_CHUNK_SIZE)
        similarities = torch.from_numpy((tf_idf[rows] @ tf_idf.T).toarray()).addmm_(embeddings[rows], embeddings.T)
        similarities.diagonal(start).zero_()
        neighbors.append(similarities.topk(neighbor_count))
    weights, indices = (torch.cat(chunks).flatten().numpy() for chunks in zip(*neighbors, strict=True))
    offsets = np.arange(text_count + 1) * neighbor_count
    graph = sparse.csr_array((weights.clip(min=0) ** SIMILARITY_EXPONENT, indices, offsets), (text_count, text_count))
    graph = graph + graph.T
    scale = sparse.diags_array(graph.sum(axis=1).clip(min=1e-12) ** -0.5)
    return scale @ graph @ scale


def spread_labels(graph: sparse.csr_array, classes: Classes) -> NDArray[np.float32]:
    """Return the label spreading scores of Zhou et al. (2004), of shape `(num_texts, num_classes)`."""
    scores = given_scores = (classes[:, None] == np.arange(classes.max() + 1)).astype(np.float32)
    for _ in range(SPREADING_STEP_COUNT):
        scores = SPREADING_DECAY * (graph @ scores) + given_scores
    return scores


def _complete_classes(features: sparse.csr_array, graph: sparse.csr_array, classes: Classes) -> Classes:
    """Predict the unlabeled classes by label spreading or by regression, whichever is better in cross-validation.

    Spreading is better if similar texts share a label, as with intents. Regression is better for sentiment.
    """

    def predict_by_regression(known_classes: Classes) -> Classes:
        is_known = known_classes != UNLABELED
        return _fit_regression(features[is_known], known_classes[is_known]).predict(features)

    def predict_by_spreading(known_classes: Classes) -> Classes:
        scores = spread_labels(graph, known_classes)
        is_reached = scores.any(axis=1)
        predictions = scores.argmax(axis=1)
        return (
            predictions if is_reached.all() else np.where(is_reached, predictions, predict_by_regression(known_classes))
        )

    # The first text of each class is in no fold, so that every class remains known.
    rows = np.setdiff1d(np.flatnonzero(classes != UNLABELED), np.unique(classes, return_index=True)[1])
    correct_counts = dict.fromkeys([predict_by_regression, predict_by_spreading], 0)
    for fold in range(FOLD_COUNT):
        held_out_rows = rows[classes[rows].argsort(kind="stable")][fold::FOLD_COUNT]
        known_classes = classes.copy()
        known_classes[held_out_rows] = UNLABELED
        for predict in correct_counts:
            correct_counts[predict] += (predict(known_classes) == classes)[held_out_rows].sum()
    predict_best = max(correct_counts, key=correct_counts.__getitem__)
    return np.where(classes == UNLABELED, predict_best(classes), classes)


def _fit_regression(features: sparse.csr_array, classes: Classes) -> LogisticRegression:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return LogisticRegression(alpha=REGULARIZATION, class_weight="balanced", max_iter=MAX_ITERATIONS).fit(
            features, classes
        )
