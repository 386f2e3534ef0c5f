"""Assignment of all texts, which keeps the inference results of the sample that the report's map shows."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from ..errors import InputError
from ..estimators.topic_model.assignment import TopicPaths, build_path_finder, concatenate_paths
from ..estimators.topic_model.estimator import TopicModel
from ..models.preprocessing_dcetm import Documents
from .embedded_rows import sample_rows, shuffle_rows

MAX_MAP_POINT_COUNT = 6000
OVERSAMPLING_FACTOR = 3  # leaves enough candidates unless about two thirds of the texts are outliers


class MapSample(NamedTuple):
    """The texts on the map. The first axis of every field is the text.

    Attributes:
        rows: The index of each text.
        proportions: Its distribution over the topics of all layers.
        features: Its embedding, or else the square roots of `proportions`.
    """

    rows: NDArray[np.intp]
    proportions: NDArray[np.float32]
    features: NDArray[np.float32]


def assign_and_sample(
    model: TopicModel, texts: list[str], embeddings: ArrayLike | None = None
) -> tuple[TopicPaths, MapSample]:
    """Return the paths of validated `texts`, and the leading rows of `sample_rows` that are not outliers.

    That order is known only after inference. The candidates are therefore the leading rows of `shuffle_rows`, from
    which it derives, and the leading row of each topic.

    Raises:
        InputError: If every text is an outlier.
    """
    find_paths = build_path_finder(model)

    def summarize_batch(
        batch: Documents, layers: list[torch.Tensor], is_deleted: torch.Tensor
    ) -> tuple[TopicPaths, NDArray[np.float32], NDArray[np.float32]]:
        proportions = torch.cat(layers, dim=1).float().cpu().numpy() / len(layers)
        features = np.sqrt(proportions) if batch.embeddings is None else batch.embeddings.cpu().numpy()
        return find_paths(batch, layers, is_deleted), proportions, features

    ranks, start = np.argsort(shuffle_rows(len(texts))), 0
    lowest_ranks = np.full(model.tree_.layer_sizes[0], len(texts))
    path_batches, candidate_batches = [], []
    for paths, proportions, features in model.map_proportions(summarize_batch, texts, embeddings):
        indices = np.flatnonzero(~paths.is_outlier)
        leaves, batch_ranks = paths.topics[0, indices], ranks[start + indices]
        np.minimum.at(lowest_ranks, leaves, batch_ranks)
        is_candidate = (batch_ranks < OVERSAMPLING_FACTOR * MAX_MAP_POINT_COUNT) | (batch_ranks == lowest_ranks[leaves])
        indices = indices[is_candidate]
        path_batches.append(paths)
        candidate_batches.append(MapSample(start + indices, proportions[indices], features[indices]))
        start += len(proportions)
    if not any(len(batch.rows) for batch in candidate_batches):
        raise InputError("No text fits a topic of the model.", "Check that the texts suit the model.")

    paths = concatenate_paths(path_batches)
    rows, proportions, features = map(np.concatenate, zip(*candidate_batches, strict=True))
    sample_positions = np.argsort(sample_rows(np.where(paths.is_outlier, -1, paths.topics[0])))
    selection = np.argsort(sample_positions[rows])[:MAX_MAP_POINT_COUNT]
    return paths, MapSample(rows[selection], proportions[selection], features[selection])
