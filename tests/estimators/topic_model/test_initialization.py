"""The LSA projection, and seed words."""

import numpy as np
import pytest
import torch
from synthetic_corpora import LAYER_SIZES, get_fine_topic_words, make_hierarchical_corpus
from torch.nn import functional as F

from topicvae import TopicModel
from topicvae.estimators.topic_model.initialization import fit_input_layers
from topicvae.models.ops_dcetm import SparseCounts
from topicvae.models.preprocessing_dcetm import Documents


def test_lsa_projection_contains_the_leading_singular_vectors(make_dcetm):
    counts = torch.poisson(torch.rand(80, 30))
    encoder = make_dcetm(encoder="lsa", feature_size=4).encoder
    fit_input_layers(encoder, Documents(SparseCounts.from_dense(counts)))
    lsa = encoder.reader
    expected = torch.linalg.svd(F.normalize((counts > 0) * lsa.idf)).Vh[:4]
    assert (expected @ F.normalize(lsa.projection, dim=0)).diagonal().abs().min() > 0.999


def test_seed_words_determine_the_index_name_words_and_texts_of_a_topic(tmp_path):
    texts, labels = make_hierarchical_corpus()
    seed_words = {"Seven": ["FINE7w0", "fine7w1", "fine7w2"], "Two": ["fine2w5", "rare", "absent"]}
    with pytest.warns(UserWarning, match=r"\['absent'\] occur in no text") as records:
        TopicModel(LAYER_SIZES, seed_words=seed_words).fit([*texts, "rare fine2w1"]).save_pretrained(tmp_path)
    assert records[0].filename == __file__
    model = TopicModel.from_pretrained(tmp_path)
    assert model.seed_words == seed_words
    assert model.names(0)[:2] == ["Seven", "Two"]
    assert set(model.topics(0, 3)[0]) == set(get_fine_topic_words(7)[:3])
    assert {"fine2w5", "rare"} <= set(model.topics(0, 20)[1])
    predicted = model.transform(texts, 0).argmax(1)
    assert np.mean((predicted == 0) == (labels == 7)) > 0.98
    assert np.mean((predicted == 1) == (labels == 2)) > 0.98
