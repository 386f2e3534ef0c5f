"""Metrics of text representations: their sparsity, and their agreement with labels and between layers."""

from __future__ import annotations

__lazy_modules__ = [
    "scipy.stats",
    "sklearn.cluster",
    "sklearn.linear_model",
    "sklearn.metrics",
    "sklearn.metrics.cluster",
    "sklearn.pipeline",
    "sklearn.preprocessing",
]

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import entropy
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import normalized_mutual_info_score
from sklearn.metrics.cluster import contingency_matrix
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ..errors import InputError
from .validation import validate_distributions, validate_equal_sizes, validate_list, validate_matrix

KMEANS_RUN_COUNT = 5  # the scores of a single run deviate by up to 0.02
MAX_CLASS_COUNT = 1000

type Labels = Iterable[Hashable]


def purity(labels: Labels, clusters: Labels) -> float:
    """Compute the fraction of texts that have the most frequent label of their cluster.

    Args:
        labels: The class of each text, as a string or a number.
        clusters: The cluster of each text, as a string or a number.

    Raises:
        InputError: If a value is missing, the lengths differ, or there are fewer than 2 classes.
    """
    contingency = contingency_matrix(*_encode_classes_and_clusters(labels, clusters), sparse=True)
    return float(contingency.max(axis=0).sum() / contingency.sum())


def nmi(labels: Labels, clusters: Labels) -> float:
    """Compute the mutual information of labels and clusters, normalized by the arithmetic mean of their entropies.

    Args:
        labels: The class of each text, as a string or a number.
        clusters: The cluster of each text, as a string or a number.

    Raises:
        InputError: If a value is missing, the lengths differ, or there are fewer than 2 classes.
    """
    return float(normalized_mutual_info_score(*_encode_classes_and_clusters(labels, clusters)))


def clustering(features: ArrayLike, labels: Labels) -> dict[str, float]:
    """Cluster `features` with k-means, with one cluster per class, and score the clusters against `labels`.

    Args:
        features: An array of shape `(num_texts, num_features)`. For topic proportions, pass their square roots, whose
            Euclidean distance is proportional to the Hellinger distance.
        labels: The class of each text, as a string or a number.

    Returns:
        `purity` and `nmi`, each the mean of five runs.

    Raises:
        InputError: If an argument is malformed, the lengths differ, there are not 2 to 1,000 classes, or no two texts
            share a class.
    """
    features, classes = _validate_labeled_features("", features, labels, class_ids={})
    runs = [KMeans(classes.max() + 1, n_init=3, random_state=i).fit_predict(features) for i in range(KMEANS_RUN_COUNT)]
    return {
        "purity": float(np.mean([purity(classes, clusters) for clusters in runs])),
        "nmi": float(np.mean([nmi(classes, clusters) for clusters in runs])),
    }


def latent_accuracy(
    train_features: ArrayLike, train_labels: Labels, test_features: ArrayLike, test_labels: Labels
) -> dict[str, float]:
    """Fit a logistic regression on standardized features, and compute its test accuracy.

    Args:
        train_features: An array of shape `(num_train_texts, num_features)`.
        train_labels: The class of each training text, as a string or a number.
        test_features: An array of shape `(num_test_texts, num_features)`.
        test_labels: The class of each test text.

    Returns:
        `accuracy`, and `majority`: the accuracy of always predicting the most frequent training label.

    Raises:
        InputError: If the training set is invalid as in `clustering`, the shapes disagree, or no test label occurs in
            the training set.
    """
    class_ids: dict[Hashable, int] = {}
    train_features, train_classes = _validate_labeled_features("train_", train_features, train_labels, class_ids)
    test_features = validate_matrix("test_features", test_features)
    test_classes = _encode_labels("test_labels", test_labels, class_ids)
    validate_equal_sizes("texts", test_features=len(test_features), test_labels=len(test_classes))
    validate_equal_sizes("columns", train_features=train_features.shape[1], test_features=test_features.shape[1])
    if not np.isin(test_classes, train_classes).any():
        raise InputError("No value of `test_labels` occurs in `train_labels`.", "Use the same spelling and type.")
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(train_features, train_classes)
    majority_class, _ = Counter(train_classes.tolist()).most_common(1)[0]
    return {
        "accuracy": float(classifier.score(test_features, test_classes)),
        "majority": float(np.mean(test_classes == majority_class)),
    }


def document_entropy(proportions: ArrayLike) -> dict[str, float]:
    """Compute the mean entropy of the texts' topic proportions, which is lower if each text has fewer topics.

    Args:
        proportions: An array of shape `(num_texts, num_topics)`. Each row is normalized to sum to 1.

    Returns:
        `document_entropy` in nats, from 0 for one topic per text to `log(num_topics)` for uniform proportions.

    Raises:
        InputError: If `proportions` is malformed, or has a negative value or a row of zeros.
    """
    return {"document_entropy": float(entropy(validate_distributions("proportions", proportions), axis=1).mean())}


def path_agreement(proportions: Sequence[ArrayLike], parents: Sequence[ArrayLike]) -> dict[str, float]:
    """Compute how often a text's top topic in one layer is a child of its top topic in the next broader layer.

    Args:
        proportions: For each layer, finest first, topic proportions of shape `(num_texts, num_topics)`.
        parents: For each layer except the broadest, the index of each topic's parent, of shape `(num_topics,)`.

    Returns:
        `path_agreement`, the mean over texts and pairs of adjacent layers.

    Raises:
        InputError: If there are fewer than 2 layers, the shapes disagree, or a parent index is out of range.
    """
    layers = validate_list("proportions", proportions, "a list with one array per layer")
    parents = validate_list("parents", parents, "a list with one array per layer except the broadest")
    if len(layers) < 2:
        raise InputError(f"`proportions` must have at least 2 layers, got {len(layers)}.")
    if len(parents) != len(layers) - 1:
        raise InputError(f"`parents` must have one array per layer except the broadest, got {len(parents)}.")
    layers = [validate_distributions(f"proportions[{index}]", layer) for index, layer in enumerate(layers)]
    agreements = []
    for index, (finer, broader) in enumerate(pairwise(layers)):
        validate_equal_sizes("texts", **{f"proportions[{i}]": len(layers[i]) for i in (index, index + 1)})
        parent_indices, num_topics, num_parents = np.asarray(parents[index]), finer.shape[1], broader.shape[1]
        if parent_indices.shape != (num_topics,) or not np.isin(parent_indices, np.arange(num_parents)).all():
            raise InputError(f"`parents[{index}]` must have {num_topics} indices from 0 to {num_parents - 1}.")
        agreements.append(np.mean(parent_indices[finer.argmax(axis=1)] == broader.argmax(axis=1)))
    return {"path_agreement": float(np.mean(agreements))}


def is_valid_label(label: object) -> bool:
    """Return whether `label` is a string, a Boolean or a number other than NaN."""
    return isinstance(label, str | Real | np.bool) and bool(label == label)


def _encode_labels(name: str, labels: Labels, class_ids: dict[Hashable, int]) -> NDArray[np.int64]:
    """Return the ID of each label, and add new labels to `class_ids`."""
    labels = validate_list(name, labels, "a list with one label per text")
    if not labels:
        raise InputError(f"`{name}` is empty.", "Pass one label per text.")
    for row, label in enumerate(labels):
        if not is_valid_label(label):
            raise InputError(f"`{name}[{row}]` must be a string or a number, got {label!r}.")
    return np.array([class_ids.setdefault(label, len(class_ids)) for label in labels])


def _encode_classes(name: str, labels: Labels, class_ids: dict[Hashable, int]) -> NDArray[np.int64]:
    """Encode ground-truth labels, which must have at least 2 classes."""
    classes = _encode_labels(name, labels, class_ids)
    if len(class_ids) < 2:
        raise InputError(f"`{name}` must have at least 2 classes, got 1.")
    return classes


def _encode_classes_and_clusters(labels: Labels, clusters: Labels) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    classes, cluster_ids = _encode_classes("labels", labels, {}), _encode_labels("clusters", clusters, {})
    validate_equal_sizes("texts", labels=len(classes), clusters=len(cluster_ids))
    return classes, cluster_ids


def _validate_labeled_features(
    prefix: str, features: ArrayLike, labels: Labels, class_ids: dict[Hashable, int]
) -> tuple[NDArray[np.floating], NDArray[np.int64]]:
    """Return the feature matrix and the class IDs. Error messages put `prefix` before the arguments' names."""
    features = validate_matrix(f"{prefix}features", features)
    classes = _encode_classes(f"{prefix}labels", labels, class_ids)
    validate_equal_sizes("texts", **{f"{prefix}features": len(features), f"{prefix}labels": len(classes)})
    if len(class_ids) > min(MAX_CLASS_COUNT, max(2, len(classes) - 1)):
        raise InputError(
            f"`{prefix}labels` has {len(class_ids):,} classes for {len(classes):,} texts.",
            f"Pass at most {MAX_CLASS_COUNT:,} categories that texts share.",
        )
    return features, classes
