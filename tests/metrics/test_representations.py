"""Purity, NMI, clustering, classification accuracy and path agreement."""

import math

import numpy as np
import pytest

from topicvae import InputError
from topicvae.metrics import clustering, document_entropy, latent_accuracy, nmi, path_agreement, purity

IDENTITY = np.eye(2)


def test_purity_and_nmi_of_a_small_example():
    assert purity(list("aabb"), [0, 1, 2, 2]) == 1
    assert purity([0, 1, 2, 2], list("aabb")) == 0.75
    assert nmi(list("aabb"), [0, 1, 2, 2]) == pytest.approx(1 / 1.25)


def test_document_entropy_is_the_mean_entropy_of_the_normalized_rows():
    result = document_entropy([[1, 0, 0, 0], [0.5, 0.5, 0, 0], [3, 3, 3, 3]])
    assert result == {"document_entropy": pytest.approx((0 + math.log(2) + math.log(4)) / 3)}
    for proportions in ([[0.5, -0.5]], [[0, 0]], [0.5, 0.5], [[math.nan, 1]]):
        with pytest.raises(InputError, match="`proportions`"):
            document_entropy(proportions)


def test_path_agreement_is_the_mean_over_adjacent_layers():
    proportions = [np.eye(3)[[0, 1, 2, 2]], IDENTITY[[0, 0, 1, 0]], np.ones((4, 1))]
    assert path_agreement(proportions, parents=[[0, 0, 1], [0, 0]]) == {"path_agreement": 0.875}


def test_separable_features_score_one_and_noise_scores_at_chance_level():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 600, p=[0.6, 0.2, 0.2])
    noise = rng.normal(size=(600, 3))
    separable = noise + 20 * np.eye(3)[labels]
    assert clustering(separable, labels) == pytest.approx({"purity": 1, "nmi": 1})
    assert clustering(noise, labels)["nmi"] < 0.02
    majority = np.mean(labels[300:] == 0)
    for features, expected_accuracy in ((separable, 1), (noise, majority)):
        scores = latent_accuracy(features[:300], labels[:300], features[300:], labels[300:])
        assert scores == pytest.approx({"accuracy": expected_accuracy, "majority": majority}, abs=0.02)


@pytest.mark.parametrize(
    ("metric", "arguments", "message"),
    [
        (path_agreement, ([IDENTITY], []), "at least 2 layers, got 1"),
        (path_agreement, ([IDENTITY, IDENTITY], []), "`parents` must have one array per layer except the broadest"),
        (path_agreement, ([IDENTITY, IDENTITY], [[0, 2]]), "2 indices from 0 to 1"),
        (path_agreement, ([IDENTITY, IDENTITY[:1]], [[0, 1]]), "numbers of texts differ"),
        (purity, ([], []), "empty"),
        (purity, ([0, 1], [0]), "differ"),
        (nmi, ([0, math.nan], [0, 1]), "got nan"),
        (nmi, ([0, 0], [0, 1]), "2 classes"),
        (nmi, ([0, 1], IDENTITY), "a string or a number"),
        (clustering, (np.eye(3), [0, 1, 2]), "categories that texts share"),
        (clustering, ([[1], [1, 2]], [0, 1]), "dense 2-D array"),
        (latent_accuracy, (IDENTITY, [0, 1], IDENTITY, ["0", "1"]), "No value of `test_labels`"),
        (latent_accuracy, (IDENTITY, [0, 1], np.ones((2, 3)), [0, 1]), "columns differ"),
    ],
)
def test_invalid_arguments_raise_input_error(metric, arguments, message):
    with pytest.raises(InputError, match=message):
        metric(*arguments)
