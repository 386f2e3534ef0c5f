"""Fitting of the outlier detector: prototypes of the training documents, and a threshold on the similarity to them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...models.configuration_dcetm import DcEtmConfig
from ...models.modeling_dcetm import DcEtmModel
from ...models.network_dcetm import OutlierDetector
from ...training.clustering import cluster_points, sum_by_cluster

MAX_PROTOTYPE_COUNT = 256
DOCUMENTS_PER_PROTOTYPE = 30
MIN_PROTOTYPE_SIZE = 3  # a smaller cluster is no topic, and its centroid would reveal a document
OUTLIER_QUANTILE = 0.02
MIN_THRESHOLD = 0.05
# A corpus of near-duplicates would reject every paraphrase. The threshold therefore lies at most this far from the
# similarity of two random documents toward the median similarity of a document to its prototype.
MAX_RELATIVE_THRESHOLD = 0.5
# Static embeddings and LSA features have a known scale. An unrelated text rarely reaches this similarity to one
# prototype, and its maximum over all prototypes grows with the logarithm of their number.
MAX_SIMILARITY, MAX_SIMILARITY_PER_DOUBLING = 0.3, 0.043


class Prototypes(NamedTuple):
    """The buffers of an `OutlierDetector`."""

    prototypes: Tensor
    threshold: Tensor


def fit_prototypes(features: Tensor, topic_count: int, config: DcEtmConfig) -> Prototypes | None:
    """Fit a detector that marks about `OUTLIER_QUANTILE` of new documents like the given ones.

    Args:
        features: The result of `DcEtmModel.compute_outlier_features` for distinct documents, on the CPU.
        topic_count: The number of finest topics that they have.
        config: The config of the model.

    Returns:
        None if there are too few documents.
    """
    points = F.normalize(features, dim=1)
    cluster_count = min(MAX_PROTOTYPE_COUNT, max(topic_count, len(points) // DOCUMENTS_PER_PROTOTYPE))
    labels = cluster_points(points, cluster_count)
    is_prototype = torch.bincount(labels, minlength=cluster_count) >= MIN_PROTOTYPE_SIZE
    if not is_prototype.any():
        return None
    sums = sum_by_cluster(points, labels, cluster_count)
    # Leaving each document out of its own prototype estimates the similarities of new documents.
    similarities = features @ F.normalize(sums, dim=1).T
    own_similarities = (features * F.normalize(sums[labels] - points, dim=1)).sum(1, keepdim=True)
    scores = similarities.scatter_(1, labels[:, None], own_similarities)[:, is_prototype].amax(1)
    max_threshold = torch.lerp(features.mean(0).square().sum(), scores.median(), MAX_RELATIVE_THRESHOLD)
    threshold = scores.quantile(OUTLIER_QUANTILE, interpolation="lower").minimum(max_threshold)
    if config.static_embeddings or not config.pretrained_size:
        threshold = threshold.clamp(max=MAX_SIMILARITY + MAX_SIMILARITY_PER_DOUBLING * math.log2(cluster_count))
    return Prototypes(F.normalize(sums[is_prototype], dim=1), threshold)


def join_prototypes(old: Prototypes, new: Prototypes) -> Prototypes:
    """Return a detector that accepts the documents that either one accepts. `new` may have more features."""
    old_prototypes = F.pad(old.prototypes.cpu(), (0, new.prototypes.shape[1] - old.prototypes.shape[1]))
    scale = (old.threshold.cpu() / new.threshold.clamp(min=MIN_THRESHOLD)).clamp(min=1)
    return Prototypes(torch.cat([old_prototypes, scale * new.prototypes]), old.threshold)


def set_prototypes(model: DcEtmModel, prototypes: Prototypes) -> None:
    """Replace the outlier detector of `model`."""
    model.config.prototype_count = len(prototypes.prototypes)
    detector = OutlierDetector(model.config)
    detector.load_state_dict(prototypes._asdict())
    model.outlier_detector = detector.to(model.device)
