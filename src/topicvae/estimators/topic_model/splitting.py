"""Finding the parts of a topic from its documents, for `split_topic`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor
from torch.nn import functional as F

from ...errors import InputError
from ...models.editing_dcetm import TopicSplitter
from ...models.modeling_dcetm import DcEtmModel
from ...training.clustering import center_points, merge_clusters, sum_by_cluster
from .encoding import EncodedTexts
from .hierarchy import cluster_leaves, smooth_over_neighbors

MAX_SAMPLE_SIZE = 5000
MIN_PART_SIZE = 5  # distinct texts; a smaller part is no topic, and its weights would reveal a text
COMPONENT_COUNT = 64
SMOOTHING_STEP_COUNT = 3
RIDGE_PENALTY = 0.3
LOGIT_SCALE = 10.0  # of the regression's outputs, which approximate 0 and 1
WORD_PSEUDOCOUNT = 0.5
MORE_TEXTS_REMEDY = "Pass the texts that the model was trained on, or request fewer parts."


class TopicSample(NamedTuple):
    """A uniform sample of the documents of one topic.

    Attributes:
        features: The encoder's features as unit vectors, of shape `(num_documents, num_features)`.
        counts: The term counts.
        leaves: The finest topic of each document.
    """

    features: Tensor
    counts: csr_array
    leaves: Tensor


@torch.no_grad()
def sample_topic_documents(
    model: DcEtmModel, batches: Iterable[EncodedTexts], leaves: Sequence[int], seed: int
) -> TopicSample | None:
    """Sample up to `MAX_SAMPLE_SIZE` of the documents that are assigned to one of `leaves`, if there are any."""
    topics, rng = model.get_topic_matrices(), np.random.default_rng(seed)
    sample, priorities = None, np.empty(0)
    for texts in batches:
        documents = texts.to_documents(model.device)
        assigned = model.infer_edited_proportions(documents, topics)[0][0].argmax(1)
        is_member = torch.isin(assigned, assigned.new_tensor(leaves)) & ~model.find_outliers(documents)
        if not is_member.any():
            continue
        features = F.normalize(model.encoder.compute_features(documents)[is_member].float(), dim=1)
        parts = [TopicSample(features.cpu(), texts.counts[is_member.cpu().numpy()], assigned[is_member].cpu())]
        parts = parts if sample is None else [sample, *parts]
        priorities = np.concatenate([priorities, rng.random(len(features))])
        rows = np.sort(np.argsort(priorities)[:MAX_SAMPLE_SIZE]).tolist()
        priorities = priorities[rows]
        sample = TopicSample(
            torch.cat([part.features for part in parts])[rows],
            vstack([part.counts for part in parts], format="csr")[rows],
            torch.cat([part.leaves for part in parts])[rows],
        )
    return sample


def fit_splitter(sample: TopicSample, part_count: int) -> tuple[TopicSplitter, list[float]]:
    """Cluster the documents of a finest topic, and fit a linear classifier that reproduces the clusters.

    Returns:
        The classifier, and each part's fraction of the documents. The parts are in descending order of size.

    Raises:
        InputError: If a part would have fewer than `MIN_PART_SIZE` distinct documents.
    """
    distinct_rows = np.sort(np.unique(sample.features.numpy().round(3), axis=0, return_index=True)[1]).tolist()
    features = sample.features[distinct_rows]
    size_error = InputError(
        f"The topic has {len(features):,} distinct texts among those given, which do not form {part_count} parts of "
        f"at least {MIN_PART_SIZE}.",
        MORE_TEXTS_REMEDY,
    )
    if len(features) < part_count * MIN_PART_SIZE:
        raise size_error
    # Partial whitening keeps one frequent phrasing from deciding the split.
    components, singular_values, _ = torch.linalg.svd(features - features.mean(0), full_matrices=False)
    points = (components * singular_values.sqrt())[:, :COMPONENT_COUNT]
    clusters = cluster_leaves(smooth_over_neighbors(points, part_count, SMOOTHING_STEP_COUNT), part_count)
    targets, mean = F.one_hot(clusters, part_count).double(), features.double().mean(0)
    centered = features.double() - mean
    gram = centered.T @ centered + RIDGE_PENALTY * torch.eye(len(mean))
    weight = torch.linalg.solve(gram, centered.T @ targets).T
    weight, bias = (LOGIT_SCALE * weight).float(), (LOGIT_SCALE * (targets.mean(0) - weight @ mean)).float()

    parts = F.linear(sample.features, weight, bias).argmax(1)
    if torch.bincount(parts[distinct_rows], minlength=part_count).min() < MIN_PART_SIZE:
        raise size_error
    order = torch.bincount(parts).argsort(descending=True, stable=True)
    memberships = (parts[:, None] == order).double().numpy()
    fractions = memberships.mean(0)
    frequencies = (sample.counts > 0).T @ memberships + WORD_PSEUDOCOUNT * fractions
    word_fractions = torch.from_numpy(frequencies / frequencies.sum(1, keepdims=True)).T.float().contiguous()
    return TopicSplitter(weight[order], bias[order], word_fractions), fractions.tolist()


def group_children(
    sample: TopicSample, leaf_ancestors: Tensor, children: list[int], part_count: int
) -> list[list[int]]:
    """Group the `children` of a broader topic by the similarity of their documents, largest group first.

    Args:
        sample: The documents of the topic.
        leaf_ancestors: The ancestor of each finest topic in the layer of `children`.
        children: The topic's children, in ascending order.
        part_count: The number of groups, at most that of `children`.
    """
    labels = torch.searchsorted(torch.tensor(children), leaf_ancestors[sample.leaves])
    sizes = torch.bincount(labels, minlength=len(children))
    if sizes.count_nonzero() < part_count:
        raise InputError(
            f"The texts belong to {sizes.count_nonzero()} of the topic's children, too few for {part_count} parts.",
            MORE_TEXTS_REMEDY,
        )
    groups = merge_clusters(sum_by_cluster(center_points(sample.features), labels, len(children)), part_count)
    order = torch.bincount(groups, sizes.double()).argsort(descending=True, stable=True)
    return [torch.tensor(children)[groups == group].tolist() for group in order]
