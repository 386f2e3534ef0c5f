"""Deterministic clustering by cosine similarity, which initializes the topics."""

import heapq
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

BRANCHING_FACTOR = 3  # the mean number of children of a topic, when layer sizes are chosen automatically
MAX_KMEANS_ITERATIONS = 25
POWER_ITERATION_COUNT = 20
POINT_CHUNK_SIZE = 2048  # the similarities of so many points stay in the CPU cache


def cluster_points(points: Tensor, num_clusters: int) -> Tensor:
    """Cluster `points` by recursive bisection, and refine the result with spherical k-means.

    Args:
        points: Unit vectors on the CPU, of shape `(num_points, num_features)`.
        num_clusters: The number of clusters.

    Returns:
        The cluster labels, of shape `(num_points,)`.
    """
    return refine_with_kmeans(points, _bisect_recursively(points.numpy(), num_clusters), num_clusters)


def center_points(points: Tensor) -> Tensor:
    """Subtract the mean, which does not discriminate between documents, and scale each point to unit length."""
    return F.normalize(points - points.mean(0), dim=1)


def compute_centroids(points: Tensor, labels: Tensor, num_clusters: int) -> Tensor:
    """Return the unit centroid of the points with each label, of shape `(num_clusters, num_features)`."""
    return F.normalize(sum_by_cluster(points, labels, num_clusters), dim=1)


def sum_by_cluster(points: Tensor, labels: Tensor, num_clusters: int) -> Tensor:
    """Return the sum of the points with each label, of shape `(num_clusters, num_features)`."""
    return points.new_zeros(num_clusters, points.shape[1]).index_add_(0, labels, points)


def find_nearest_centroids(points: Tensor, centroids: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return the row-wise argmax of `points @ centroids.T + bias`, for tensors on the CPU."""
    nearest = np.empty(len(points), np.int64)
    for start in range(0, len(points), POINT_CHUNK_SIZE):
        rows = slice(start, start + POINT_CHUNK_SIZE)
        similarities = points[rows] @ centroids.T
        if bias is not None:
            similarities += bias[rows]
        similarities.numpy().argmax(1, out=nearest[rows])  # unlike torch, NumPy vectorizes this
    return torch.from_numpy(nearest)


def refine_with_kmeans(points: Tensor, labels: Tensor, num_clusters: int, bias: Tensor | None = None) -> Tensor:
    """Run spherical k-means from `labels`. A cluster that would become empty keeps its points.

    `bias`, of shape `(num_points, num_clusters)`, is added to the cosine similarities. It expresses constraints.
    """
    for _ in range(MAX_KMEANS_ITERATIONS):
        nearest = find_nearest_centroids(points, compute_centroids(points, labels, num_clusters), bias)
        is_nonempty = torch.bincount(nearest, minlength=num_clusters) > 0
        new_labels = torch.where(is_nonempty[labels], nearest, labels)
        if new_labels.equal(labels):
            break
        labels = new_labels
    return labels


def _bisect_recursively(points: NDArray[np.float32], num_clusters: int) -> Tensor:
    """Split the cluster with the largest total cosine distance to its centroid until there are `num_clusters`.

    Unlike scikit-learn's `BisectingKMeans`, this uses no random initialization, and accepts duplicate points and
    fewer points than clusters.
    """
    clusters = [np.arange(len(points))]
    queue = [(0.0, 0)]  # pairs of a negated total cosine distance and a label
    while queue and len(clusters) < num_clusters:
        _, label = heapq.heappop(queue)
        members = clusters[label]
        in_first_half = _split_along_principal_axis(points[members])
        if in_first_half.all() or not in_first_half.any():  # the points are identical
            in_first_half = np.arange(len(members)) % 2 == 0
        clusters[label] = members[in_first_half]
        clusters.append(members[~in_first_half])
        for half_label in (label, len(clusters) - 1):
            half = clusters[half_label]
            if len(half) > 1:
                total_distance = len(half) - float(np.linalg.norm(points[half].sum(0)))
                heapq.heappush(queue, (-total_distance, half_label))
    labels = np.empty(len(points), np.int64)
    for label, members in enumerate(clusters):
        labels[members] = label
    return torch.from_numpy(labels)


def _split_along_principal_axis(points: NDArray[np.float32]) -> NDArray[np.bool]:
    """Return a mask of the points with a positive first principal component, which power iteration finds."""
    centered = points - points.mean(0)
    axis = centered[np.square(centered).sum(1).argmax()]
    for _ in range(POWER_ITERATION_COUNT):
        axis = centered.T @ (centered @ axis)
        axis /= np.linalg.norm(axis) + 1e-12
    return centered @ axis > 0


def merge_clusters(cluster_sums: Tensor, num_groups: int) -> Tensor:
    """Return the group of each cluster, of shape `(num_clusters,)`, once `iter_merges` has left `num_groups`."""
    groups = np.arange(len(cluster_sums))
    for target, source, _ in islice(iter_merges(cluster_sums), max(0, len(groups) - num_groups)):
        groups[groups == source] = target
    return torch.from_numpy(np.unique(groups, return_inverse=True)[1])


def iter_merges(cluster_sums: Tensor) -> Iterator[tuple[int, int, float]]:
    """Merge clusters greedily by Ward's criterion on the unit sphere.

    The total cosine similarity of a cluster's points to its centroid is the norm of their sum. Merging clusters with
    the sums a and b therefore costs |a| + |b| - |a + b|. `scipy.cluster.hierarchy.ward` cannot weight clusters by size.

    Args:
        cluster_sums: The sum of each cluster's unit vectors, of shape `(num_clusters, num_features)`.

    Yields:
        The cluster that remains, the cluster that is merged into it, and the cost.
    """
    gram = (cluster_sums @ cluster_sums.T).double().numpy()
    num_clusters = len(gram)
    cluster_ids = np.arange(num_clusters)
    is_remaining = np.ones(num_clusters, bool)

    def compute_merge_costs(rows: NDArray[np.intp]) -> NDArray[np.float64]:
        squared_norms = gram.diagonal()
        norms = np.sqrt(np.maximum(squared_norms, 0))
        merged_norms = np.sqrt(np.maximum(squared_norms[rows, None] + squared_norms + 2 * gram[rows], 0))
        is_other_group = is_remaining & (cluster_ids != rows[:, None])
        return np.where(is_other_group, norms[rows, None] + norms - merged_norms, np.inf)

    costs = compute_merge_costs(cluster_ids)
    for _ in range(num_clusters - 1):
        target, source = divmod(int(costs.argmin()), num_clusters)
        yield target, source, float(costs[target, source])
        gram[target] += gram[source]
        gram[:, target] += gram[:, source]
        is_remaining[source] = False
        costs[source] = costs[:, source] = np.inf
        costs[target] = costs[:, target] = compute_merge_costs(np.array([target]))[0]
