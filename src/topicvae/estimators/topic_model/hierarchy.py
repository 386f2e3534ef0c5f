"""Nested clusters of documents, from which dc-ETM's topics are initialized."""

__lazy_modules__ = ["scipy.optimize"]
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional as F

from ...training.clustering import (
    BRANCHING_FACTOR,
    center_points,
    cluster_points,
    compute_centroids,
    iter_merges,
    merge_clusters,
    refine_with_kmeans,
    sum_by_cluster,
)
from ...training.lsa import compute_principal_axes

UNLABELED = -1
GRAPH_FEATURE_SIZE = 128
MAX_NEIGHBOR_COUNT = 25
POINTS_PER_NEIGHBOR = 4  # a point has at most a quarter of a mean cluster as its neighbors
ONE_SIDED_EDGE_WEIGHT = 0.1  # relative to an edge between mutual neighbors
NEIGHBOR_CHUNK_SIZE = 256
MIN_MICROCLUSTER_COUNT = 128
CONSTRAINT_BIAS = 2.0  # the range of the cosine similarity
# A cluster is a topic besides the given labels if it has few labeled points, and is unlike every label's centroid.
MAX_FREE_LABEL_DENSITY = 0.25  # relative to the corpus
MAX_FREE_SIMILARITY = 0.78

MAX_BROADEST_TOPICS = 12
LAYER_SIZE_RANGE = (0.6, 1.4)  # relative to the size that `BRANCHING_FACTOR` gives
# An elbow is the ratio of two consecutive merge costs.
MIN_ELBOW = 1.3  # to move a layer from its default size
MIN_TOP_LAYER_ELBOW = 1.7  # to add a layer above one that has at most `MAX_BROADEST_TOPICS`


class Hierarchy(NamedTuple):
    """Nested clusters. Both fields list the layers finest first.

    Attributes:
        layer_sizes: The number of clusters in each layer.
        labels: The cluster of each point in each layer.
    """

    layer_sizes: list[int]
    labels: list[Tensor]

    def get_paths(self) -> NDArray[np.int64]:
        """Return the ancestor of each finest cluster in each layer, of shape `(num_leaves, num_layers)`."""
        paths = np.zeros((self.layer_sizes[0], len(self.labels)), np.int64)
        paths[self.labels[0]] = torch.stack(self.labels, dim=1)
        return paths


def smooth_over_neighbors(features: Tensor, cluster_count: int, step_count: int) -> Tensor:
    """Average each point `step_count` times with its nearest neighbors, which contracts the dense regions.

    Time is quadratic in the number of points, so they must be a bounded sample.

    Returns:
        Centered unit vectors, with one row for each row of `features`.
    """
    points, point_count = center_points(features), len(features)
    neighbor_count = min(MAX_NEIGHBOR_COUNT, point_count // (POINTS_PER_NEIGHBOR * cluster_count))
    if not (step_count and neighbor_count):
        return points
    points = F.normalize(points @ compute_principal_axes(points, GRAPH_FEATURE_SIZE), dim=1)
    chunks = points.split(NEIGHBOR_CHUNK_SIZE)
    neighbor_ids = torch.cat([(chunk @ points.T).topk(neighbor_count + 1, sorted=False).indices for chunk in chunks])
    offsets = np.arange(point_count + 1) * (neighbor_count + 1)  # each point is one of its own neighbors
    graph = csr_array((np.ones(offsets[-1], np.float32), neighbor_ids.flatten().numpy(), offsets), (point_count,) * 2)
    graph = graph * graph.T + ONE_SIDED_EDGE_WEIGHT * (graph + graph.T)
    for _ in range(step_count):
        points = F.normalize(torch.from_numpy(graph @ points.numpy()), dim=1)
    return center_points(points)


def cluster_leaves(points: Tensor, leaf_count: int) -> Tensor:
    """Form many small clusters, merge them into `leaf_count` and refine those. Return each point's cluster."""
    microcluster_count = min(len(points), max(2 * leaf_count, MIN_MICROCLUSTER_COUNT))
    return _merge_and_refine(points, cluster_points(points, microcluster_count), microcluster_count, leaf_count)


def apply_given_labels(
    points: Tensor, leaves: Tensor, given_labels: Tensor, label_count: int, is_fixed: bool
) -> Tensor:
    """Make each given label a cluster, and keep as the other clusters those of `leaves` with the fewest labeled points.

    Args:
        points: Unit vectors, of shape `(num_points, num_features)`.
        leaves: The clusters that were found without labels.
        given_labels: Each point's label from 0 to `label_count - 1`, or `UNLABELED`.
        label_count: The number of labels.
        is_fixed: Whether to keep the number of clusters. Otherwise, it follows from where the labels lie.

    Returns:
        Each point's cluster. Label i is cluster i, and no later cluster is empty.
    """
    is_labeled, sizes = given_labels != UNLABELED, torch.bincount(leaves)
    label_centroids = compute_centroids(points[is_labeled], given_labels[is_labeled], label_count)
    densities = torch.bincount(leaves, is_labeled.float()) / sizes.clamp(min=1)
    leaf_centroids = compute_centroids(points, leaves, len(sizes))
    similarities = (leaf_centroids @ label_centroids.T).amax(1)
    is_free = (densities < MAX_FREE_LABEL_DENSITY * is_labeled.float().mean()) & (similarities < MAX_FREE_SIMILARITY)
    free_count = max(0, len(sizes) - label_count) if is_fixed else int(is_free.sum())
    free_leaves = torch.from_numpy(np.lexsort((similarities, densities, ~is_free)))[:free_count]
    free_leaves = free_leaves[densities[free_leaves] < 1].sort().values

    # k-means would move the clusters away from the few labeled points, so the others only join the nearest label.
    new_ids = torch.full((len(sizes),), UNLABELED)
    new_ids[free_leaves] = torch.arange(len(free_leaves)) + label_count
    centroids = torch.cat([label_centroids, leaf_centroids[free_leaves]])
    labels = torch.where(is_labeled, given_labels, new_ids[leaves])
    return torch.where(labels == UNLABELED, (points @ centroids.T).argmax(1), labels)


def choose_layer_sizes(leaf_count: int, merge_costs: Sequence[float] = ()) -> list[int]:
    """Choose the sizes of all layers for `num_topics="auto"`, finest first.

    Each layer is smaller than the one below by about `BRANCHING_FACTOR`.

    Args:
        leaf_count: The size of the finest layer.
        merge_costs: The costs of merging its clusters one by one. A layer ends where they rise abruptly.
    """
    costs = np.maximum(merge_costs, 1e-6)[::-1]  # `costs[size - 1]` is that of the merge that leaves `size` clusters

    def find_elbow(min_size: float, max_size: float, min_elbow: float) -> int | None:
        elbows = {
            size: costs[size - 2] / costs[size - 1] for size in range(3, len(costs)) if min_size <= size <= max_size
        }
        return max((size for size in elbows if elbows[size] >= min_elbow), key=elbows.__getitem__, default=None)

    sizes = [leaf_count]
    while sizes[-1] > MAX_BROADEST_TOPICS or (len(sizes) == 1 and leaf_count >= 2 * BRANCHING_FACTOR):
        size = sizes[-1] / BRANCHING_FACTOR
        sizes.append(find_elbow(LAYER_SIZE_RANGE[0] * size, LAYER_SIZE_RANGE[1] * size, MIN_ELBOW) or round(size))
    if top_size := find_elbow(0, LAYER_SIZE_RANGE[0] * sizes[-1], MIN_TOP_LAYER_ELBOW):
        sizes.append(top_size)
    return sizes


def compute_merge_costs(points: Tensor, leaves: Tensor, leaf_count: int) -> list[float]:
    """Return the `merge_costs` argument of `choose_layer_sizes`."""
    return [cost for _, _, cost in iter_merges(sum_by_cluster(points, leaves, leaf_count))]


def build_hierarchy(points: Tensor, leaves: Tensor, layer_sizes: list[int], keep_leaves: bool = False) -> Hierarchy:
    """Merge and refine `leaves` for each broader layer, then confine every cluster to one parent from the top down.

    With `keep_leaves`, no point changes its finest cluster.
    """
    labels = [leaves]
    for child_count, parent_count in pairwise(layer_sizes):
        labels.append(_merge_and_refine(points, labels[-1], child_count, parent_count))
    parents: list[Tensor] = []
    for layer in reversed(range(len(layer_sizes) - 1)):
        parent_labels = F.one_hot(labels[layer + 1], layer_sizes[layer + 1]).float()
        parents.insert(0, assign_parents(sum_by_cluster(parent_labels, labels[layer], layer_sizes[layer])))
        if layer > 0 or not keep_leaves:
            bias = CONSTRAINT_BIAS * parent_labels[:, parents[0]]
            labels[layer] = refine_with_kmeans(points, labels[layer], layer_sizes[layer], bias)
    for layer, layer_parents in enumerate(parents):
        labels[layer + 1] = layer_parents[labels[layer]]
    return Hierarchy(layer_sizes, labels)


def assign_parents(affinities: Tensor) -> Tensor:
    """Maximize the total affinity of children to their parents, such that every parent has a child.

    Args:
        affinities: Shape `(num_children, num_parents)`, with at least as many children as parents.

    Returns:
        The parent of each child.
    """
    best_affinities, parents = affinities.max(1)
    children, required_parents = linear_sum_assignment((best_affinities[:, None] - affinities).numpy())
    parents[children] = torch.from_numpy(required_parents)
    return parents


def _merge_and_refine(points: Tensor, labels: Tensor, cluster_count: int, group_count: int) -> Tensor:
    groups = merge_clusters(sum_by_cluster(points, labels, cluster_count), group_count)
    return refine_with_kmeans(points, groups[labels], group_count)
