"""The 2-D layout of texts for the report's map, and the centroids that determine a topic's nearest topics."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .map_sample import MapSample

NEIGHBOR_COUNT = 15
NEIGHBOR_CHUNK_SIZE = 1000
EPOCH_COUNT = 400
NEGATIVE_SAMPLE_COUNT = 5  # per point and epoch
REPULSION_WEIGHT = 2.5
WEIGHT_DECAY = 0.012  # draws the clusters together, so that they fill the map
MAX_GRADIENT_NORM = 4.0
INITIAL_STD = 6.0
PATH_WEIGHT = 0.25  # the similarity that two texts gain by sharing a topic in every layer
TOPIC_VECTOR_SIZE = 48


class Layout(NamedTuple):
    """The result of `compute_layout`.

    Attributes:
        coordinates: The position of each text, of shape `(num_texts, 2)`, in [0, 1].
        topic_vectors: The centroid of each finest topic's texts, of shape `(num_topics, size)`, or 0 if it has none.
    """

    coordinates: NDArray[np.float64]
    topic_vectors: NDArray[np.float32]


def compute_layout(sample: MapSample, topics: NDArray[np.int64], leaf_count: int) -> Layout:
    """Position similar texts, and texts of one topic, near each other. The time is quadratic in the number of texts.

    Args:
        sample: Texts that are not outliers.
        topics: The topic of each text in each layer, of shape `(num_layers, num_texts)`.
        leaf_count: The number of topics in the finest layer.
    """
    rng = np.random.default_rng(0)
    features = sample.features - sample.features.mean(axis=0)
    features /= np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-6)
    present_topics, topic_indices = np.unique(topics[0], return_inverse=True)
    membership = np.equal.outer(present_topics, topics[0]).astype(np.float32)
    membership /= membership.sum(axis=1, keepdims=True)

    # The neighbor graph says little about distant topics, so their initial positions determine the overall arrangement.
    centers = _position_topics(membership @ sample.proportions, rng)
    initial_points = centers[topic_indices] + rng.normal(scale=0.3, size=(len(features), 2))
    points = _optimize_points(initial_points, _find_neighbors(features, topics, NEIGHBOR_COUNT), rng)

    low, high = points.min(axis=0) - 0.1, points.max(axis=0) + 0.1  # the margin gives a single point an extent
    vectors = _project_rows(membership @ features, TOPIC_VECTOR_SIZE)
    topic_vectors = np.zeros((leaf_count, vectors.shape[1]), np.float32)
    topic_vectors[present_topics] = vectors
    return Layout((points - low) / (high - low), topic_vectors)


def _position_topics(distributions: NDArray[np.float32], rng: np.random.Generator) -> NDArray[np.float64]:
    """Lay out topics like texts, by the Hellinger distances of `distributions`, starting from their PCA."""
    features = np.sqrt(distributions)
    points = np.zeros((len(features), 2))
    components = _project_rows(features - features.mean(axis=0), 2)
    points[:, : components.shape[1]] = components  # a single topic has one component
    neighbors = _find_neighbors(features, [], min(NEIGHBOR_COUNT, max(1, len(features) // 3)))
    return _standardize_points(_optimize_points(_standardize_points(points), neighbors, rng))


def _standardize_points(points: NDArray[np.float64]) -> NDArray[np.float64]:
    return INITIAL_STD * (points - points.mean(axis=0)) / (points.std(axis=0).max() or 1)


def _project_rows(matrix: NDArray[np.float32], size: int) -> NDArray[np.float32]:
    """Return the coordinates of each row along at most `size` leading singular vectors of `matrix`."""
    left_vectors, singular_values, _ = np.linalg.svd(matrix, full_matrices=False)
    return (left_vectors * singular_values)[:, :size]


def _find_neighbors(
    features: NDArray[np.float32], topics: Collection[NDArray[np.int64]], count: int
) -> NDArray[np.intp]:
    """Return the indices of the `count` most similar rows of each row, including itself. `topics` has each layer's."""
    count, chunks = min(count, len(features)), []
    for start in range(0, len(features), NEIGHBOR_CHUNK_SIZE):
        rows = slice(start, start + NEIGHBOR_CHUNK_SIZE)
        similarities = features[rows] @ features.T
        for layer_topics in topics:
            similarities += np.float32(PATH_WEIGHT / len(topics)) * np.equal.outer(layer_topics[rows], layer_topics)
        chunks.append(similarities.argpartition(-count, axis=1)[:, -count:].copy())
    return np.vstack(chunks)


def _optimize_points(
    initial_points: NDArray[np.float64], neighbors: NDArray[np.intp], rng: np.random.Generator
) -> NDArray[np.float64]:
    """Minimize UMAP's loss (McInnes et al., 2018) with the kernel 1 / (1 + d²), by SGD with negative sampling."""
    points = initial_points @ np.array([1, 1j])  # complex numbers make each step a few one-dimensional operations
    count = len(points)
    for learning_rate in np.linspace(1, 0, EPOCH_COUNT, endpoint=False):
        targets = neighbors[np.arange(count), rng.integers(neighbors.shape[1], size=count)]
        offsets = points[targets] - points
        attraction = learning_rate * offsets / (1 + np.abs(offsets) ** 2)
        points += attraction
        np.subtract.at(points, targets, attraction)

        offsets = points - points[rng.integers(count, size=(NEGATIVE_SAMPLE_COUNT, count))]
        distances = np.abs(offsets) + 1e-6
        gradient_norms = np.minimum(REPULSION_WEIGHT / (distances * (1 + distances**2)), MAX_GRADIENT_NORM)
        points += learning_rate * ((offsets * (gradient_norms / distances)).sum(axis=0) - WEIGHT_DECAY * points)
    return np.stack([points.real, points.imag], axis=1)
