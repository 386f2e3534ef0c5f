"""`TopicModel.partial_fit`."""

import numpy as np
import pytest
from synthetic_corpora import (
    BROAD_TOPIC_COUNT,
    CHILDREN_PER_TOPIC,
    LAYER_SIZES,
    get_broad_topic_words,
    make_hierarchical_corpus,
)

from topicvae import InputError, TopicModel, assign


def split_by_last_broad_topic(texts, labels):
    """Return the texts outside and inside the last broad topic."""
    is_last = labels // CHILDREN_PER_TOPIC == BROAD_TOPIC_COUNT - 1
    texts = np.array(texts, object)
    return texts[~is_last], texts[is_last]


def test_partial_fit_adds_new_topics_and_preserves_old_ones(tmp_path):
    old_texts, novel_texts = split_by_last_broad_topic(*make_hierarchical_corpus())
    later_texts, later_labels = make_hierarchical_corpus(seed=1)
    model = TopicModel([9, 3], stop_words={"Noise1"}).partial_fit(old_texts).rename(1, 2, "Mine")
    old_vocabulary, old_columns, old_parents = model.vocabulary_, assign(model, old_texts), model.parents(0)

    model.partial_fit(split_by_last_broad_topic(later_texts, later_labels)[0])
    assert model.num_topics_ == [9, 3]
    assert model.vocabulary_ == old_vocabulary

    model.partial_fit(later_texts).save_pretrained(tmp_path)
    loaded = TopicModel.from_pretrained(tmp_path)
    assert loaded.tree_ == model.tree_
    assert loaded.vocabulary_[: len(old_vocabulary)] == old_vocabulary
    assert "noise1" not in loaded.vocabulary_
    columns = assign(loaded, old_texts)
    assert columns["topic_0"] == old_columns["topic_0"]
    assert columns["topic_1"] == old_columns["topic_1"]
    assert loaded.names(1)[2] == "Mine"
    assert list(loaded.parents(0)[:9]) == list(old_parents)
    assert set(assign(loaded, novel_texts)["topic_1"]) == set(loaded.parents(0)[9:]) == {3}
    assert set(get_broad_topic_words(3)) & set(loaded.topics(1)[3])
    assert loaded.shares(1).sum() == pytest.approx(1, abs=1e-3)


def assert_partial_fit_fails_without_changes(model, texts, message):
    expected_attributes = vars(model).copy()
    with pytest.raises(InputError, match=message):
        model.partial_fit(texts)
    assert vars(model) == expected_attributes


def test_partial_fit_rejects_texts_without_known_words(model_directory, texts):
    model = TopicModel.from_pretrained(model_directory)
    assert_partial_fit_fails_without_changes(model, ["", "the"], "contains a vocabulary word")
    assert model.partial_fit(texts[:1]).num_topics_ == LAYER_SIZES


def test_partial_fit_rejects_the_paper_preset(texts):
    model = TopicModel(2, preset="paper", settings={"max_steps": 1}).fit(texts)
    assert_partial_fit_fails_without_changes(model, texts, "default preset")
