"""Detection of the clusters of new documents that no topic of a fitted model explains."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...models.ops_dcetm import SparseCounts
from ...training.clustering import center_points, cluster_points
from ...training.lsa import fit_lsa

FEATURE_SIZE = 64
MIN_CLUSTER_SIZE = 10
# A word is novel in a cluster if its document frequency there reaches all three of these thresholds.
MIN_DOCUMENT_FRACTION = 0.05
MIN_DOCUMENT_FREQUENCY = 6
MIN_OBSERVED_TO_EXPECTED_RATIO = 5.0
# A cluster is novel if novel words account for this fraction of its summed document frequencies.
MIN_NOVEL_WORD_FRACTION = 0.025
MIN_OUTLIER_FRACTION = 0.3  # of the documents of a novel cluster


class NovelClusters(NamedTuple):
    """Clusters of new documents, each of which becomes a topic of the finest layer.

    Attributes:
        memberships: 1 where a document belongs to a cluster and 0 elsewhere, of shape `(num_documents, num_clusters)`.
        observed_frequencies: The document frequency of each word, of shape `(vocab_size, num_clusters)`.
        expected_frequencies: The document frequencies that the fitted model predicts, of the same shape.
    """

    memberships: Tensor
    observed_frequencies: Tensor
    expected_frequencies: Tensor


def find_novel_clusters(
    documents: SparseCounts,
    proportions: Tensor,
    topic_word: Tensor,
    document_fractions: Tensor,
    is_outlier: Tensor | None,
) -> NovelClusters:
    """Cluster the new documents, and return the clusters whose frequent words the fitted model fails to predict.

    Args:
        documents: The new documents.
        proportions: Their proportions in the finest layer, of shape `(num_documents, num_topics)`.
        topic_word: The word probabilities of that layer, of shape `(vocab_size, num_topics)`.
        document_fractions: The fraction of the earlier documents that contain each word, of shape `(vocab_size,)`.
        is_outlier: The documents that the fitted model marks as outliers, or None if it has no detector.
    """
    memberships = _cluster_documents(documents)
    cluster_sizes = memberships.sum(0)
    observed = documents.transposed_matmul(memberships, torch.ones_like(documents.counts))
    distinct_word_counts = documents.offsets.diff()[:, None]
    expected = topic_word @ ((proportions * distinct_word_counts).T @ memberships)
    # The overlap penalty trains topics to underestimate common words, so the earlier corpus gives a lower bound.
    expected = expected.maximum(document_fractions[:, None] * cluster_sizes)

    is_frequent = observed >= (MIN_DOCUMENT_FRACTION * cluster_sizes).clamp(min=MIN_DOCUMENT_FREQUENCY)
    is_novel_word = is_frequent & (observed > MIN_OBSERVED_TO_EXPECTED_RATIO * expected)
    novel_word_fractions = (observed * is_novel_word).sum(0) / observed.sum(0).clamp(min=1)
    is_novel = (novel_word_fractions >= MIN_NOVEL_WORD_FRACTION) & (cluster_sizes >= MIN_CLUSTER_SIZE)
    if is_outlier is not None:
        is_novel &= is_outlier.float() @ memberships >= MIN_OUTLIER_FRACTION * cluster_sizes
    return NovelClusters(memberships[:, is_novel], observed[:, is_novel], expected[:, is_novel])


def _cluster_documents(documents: SparseCounts) -> Tensor:
    """Return one-hot cluster memberships, of shape `(num_documents, num_clusters)`."""
    idf, projection = fit_lsa(documents, FEATURE_SIZE)
    features = F.normalize(documents.matmul(projection, documents.compute_normalized_weights(idf)), dim=1)
    cluster_count = max(1, min(round(0.3 * math.sqrt(len(documents))), len(documents) // (3 * MIN_CLUSTER_SIZE)))
    labels = cluster_points(center_points(features), cluster_count)
    return F.one_hot(labels, cluster_count).float()
