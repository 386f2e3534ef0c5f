"""The penalty on top words, and topic deduplication."""

import copy
import math

import numpy as np
import pytest
import torch
from synthetic_corpora import LAYER_SIZES

from topicvae import TopicModel
from topicvae.estimators.topic_model.regularization import CooccurrenceIndex, deduplicate_topics
from topicvae.models.ops_dcetm import SparseCounts


def count_distinct_topics(model, layer, top_n):
    return len({frozenset(words) for words in model.topics(layer, top_n)})


def test_cooccurrence_index_matches_the_definition_of_npmi():
    occurs = torch.rand(150, 12) < 0.3
    occurs[:, 1] = ~occurs[:, 0]
    npmi = CooccurrenceIndex(SparseCounts.from_dense(occurs.float())).compute_npmi(torch.arange(12)[None])[0]
    assert npmi[0, 1] == -1
    marginals = occurs.float().mean(0)
    for first, second in [(0, 2), (5, 11), (7, 3)]:
        joint = (occurs[:, first] & occurs[:, second]).float().mean()
        expected = math.log(joint / marginals[first] / marginals[second]) / -math.log(joint)
        assert npmi[first, second] == pytest.approx(expected, abs=1e-5)


def test_overlap_penalty_reduces_the_overlap_of_topics(texts):
    def measure_overlap(weight):
        topic_word = TopicModel(LAYER_SIZES, settings={"overlap": weight}).fit(texts).topic_word(0)
        return np.triu(topic_word @ topic_word.T, 1).sum()

    assert measure_overlap(5.0) < 0.9 * measure_overlap(0.0)


def test_deduplication_separates_identical_topics_with_a_small_change(topic_model):
    model = copy.deepcopy(topic_model)
    decoder = model.model_.decoder
    with torch.no_grad():
        decoder.word_embeddings[:, 1:3] = decoder.word_embeddings[:, :1]
        decoder.topic_embeddings.copy_(torch.eye(sum(LAYER_SIZES)))
    assert model.topics(0)[0] == model.topics(0)[1] == model.topics(0)[2]
    before = model.topic_word(0)
    deduplicate_topics(model.model_)
    for top_n in range(5, 11):
        assert count_distinct_topics(model, 0, top_n) == LAYER_SIZES[0]
    assert np.abs(model.topic_word(0) - before).sum(1).max() < 0.1


def test_top_words_are_distinct_when_there_are_too_many_topics(texts):
    model = TopicModel([96, 24, 8]).fit(texts)
    for layer, size in enumerate(model.num_topics_):
        for top_n in (5, 7, 10):
            assert count_distinct_topics(model, layer, top_n) == size
