"""Sampling documents from dc-ETM."""

import pytest
import torch
from synthetic_corpora import get_broad_topic_words
from torch.testing import assert_close


def compute_word_frequencies(word_ids):
    return torch.bincount(word_ids.flatten(), minlength=30) / word_ids.numel()


def compute_expected_frequencies(model, theta, layer):
    """Compute the normalized mean of Eq. 1, given `theta` of `layer`, by the law of total expectation (Eq. 6)."""
    topics, weights, total = model.get_topic_matrices(), model.decoder.compute_layer_weights(), 0
    for index in reversed(range(layer + 1)):
        total = total + weights[index] * topics.topic_word_matrices[index] @ theta
        theta = topics.layer_transition_matrices[index - 1] @ theta if index else None
    return (total / total.sum()).detach()


@pytest.mark.parametrize("settings", [{}, {"variant": "alpha"}, {"skip_connections": False}, {"likelihood": "split"}])
@pytest.mark.parametrize("layer", [0, 1, 2])
def test_documents_from_a_topic_have_the_expected_word_frequencies(make_dcetm, settings, layer):
    model = make_dcetm(**settings)
    word_ids = model.generate(400, length=500, topic=1, layer=layer, seed=0)
    assert word_ids.shape == (400, 500)
    theta = torch.eye(model.config.num_topics[layer])[1]
    assert_close(
        compute_word_frequencies(word_ids), compute_expected_frequencies(model, theta, layer), atol=0.004, rtol=0
    )


def test_documents_from_the_prior_mix_the_top_layer_uniformly(make_dcetm):
    model = make_dcetm()
    word_ids = model.generate(4000, length=200, seed=0)
    assert_close(
        compute_word_frequencies(word_ids),
        compute_expected_frequencies(model, torch.full((2,), 0.5), 2),
        atol=0.008,
        rtol=0,
    )


def test_seed_is_reproducible_and_preserves_the_global_random_state(make_dcetm):
    model = make_dcetm()
    state = torch.get_rng_state()
    assert model.generate(3, seed=1).equal(model.generate(3, seed=1))
    assert not model.generate(3, seed=1).equal(model.generate(3, seed=2))
    assert torch.get_rng_state().equal(state)


def test_documents_from_a_trained_topic_are_assigned_to_that_topic(topic_model):
    for topic in range(4):
        texts = topic_model.tokenizer_.batch_decode(topic_model.model_.generate(20, length=40, topic=topic, seed=0))
        assert (topic_model.transform(texts, layer=-1).argmax(1) == topic).all()
        words = texts[0].split()
        assert max(sum(word in get_broad_topic_words(index) for word in words) for index in range(4)) > 5


@pytest.mark.parametrize("arguments", [{"topic": 2}, {"topic": -1}, {"layer": 3}, {"length": 0}, {"num_documents": 0}])
def test_out_of_range_argument_raises(make_dcetm, arguments):
    [(name, value)] = arguments.items()
    with pytest.raises(ValueError, match=f"`{name}` must be .* got {value}"):
        make_dcetm().generate(**arguments)
