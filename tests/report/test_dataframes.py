"""The data frames and plots of a topic model that is fitted on a corpus with known topics."""

import copy

import numpy as np
import pandas as pd
import pytest
import sklearn
from synthetic_corpora import CHILDREN_PER_TOPIC, get_fine_topic_words, make_hierarchical_corpus

import topicvae
from topicvae import InputError

TEXTS, LABELS = make_hierarchical_corpus()
IS_IN_FIRST_BROAD_TOPIC = LABELS // CHILDREN_PER_TOPIC == 0


@pytest.fixture(scope="module")
def first_broad_topic(topic_model):
    """The model's index of the corpus's first broad topic."""
    return topicvae.search_topics(topic_model, "broad0w1", layer=-1)["topic"][0]


def test_topic_table_counts_match_assign(topic_model):
    table = topicvae.topic_table(topic_model, ["", *TEXTS])
    assignments = pd.DataFrame(topicvae.assign(topic_model, TEXTS))
    for layer, rows in table.groupby("layer"):
        expected = assignments[f"topic_{layer}_name"].value_counts().to_dict()
        assert rows.set_index("name")["texts"].to_dict() == expected
    assert table[table["layer"] == 0]["parent"].tolist() == topic_model.parents(0).tolist()
    assert table[table["layer"] == 1]["parent"].isna().all()


def test_typical_texts_are_distinct_and_belong_to_their_topic(topic_model):
    texts = ["broad0w1", "", *TEXTS, *TEXTS]
    frame = topicvae.typical_texts(topic_model, texts, n=2)
    assert frame["topic"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert frame["text"].is_unique
    assert frame["row"].min() > 1  # neither the one-word text nor the empty text
    assert frame["text"].tolist() == [texts[row] for row in frame["row"]]
    assert frame["topic"].tolist() == topic_model.transform(frame["text"], -1).argmax(axis=1).tolist()


def test_topics_over_time_recovers_a_topic_that_occurs_in_one_period(topic_model, first_broad_topic):
    values = np.where(IS_IN_FIRST_BROAD_TOPIC, "15/03/2024", "2023-06-01")
    dates = pd.Series([None, *values[1:]], index=range(600, 0, -1))  # the index must be ignored
    frame = topicvae.topics_over_time(topic_model, TEXTS, dates, period="year")
    assert frame["texts"].sum() == len(TEXTS)
    assert frame[frame["topic"] == first_broad_topic].dropna()["share"].tolist() == [0, 1]
    assert list(topicvae.plot_topics(frame).data[first_broad_topic].y) == [0, 1]


def test_a_thin_period_has_a_wide_interval_and_is_pooled_in_the_plot(topic_model, first_broad_topic):
    texts = [*np.array(TEXTS)[IS_IN_FIRST_BROAD_TOPIC][:1], *np.array(TEXTS)[~IS_IN_FIRST_BROAD_TOPIC][:203]]
    dates = ["2024-03-01"] * 4 + ["2024-03-02"] * 100 + ["2024-03-03"] * 100
    frame = topicvae.topics_over_time(topic_model, texts, dates, period="day")
    frame = frame[frame["topic"] == first_broad_topic]
    assert frame.iloc[0][["share", "share_low", "share_high"]].tolist() == pytest.approx([0.25, 0.046, 0.699], abs=1e-3)
    (line,) = topicvae.plot_topics(frame).data
    assert list(line.y) == [1 / 104, 0]
    assert pd.DatetimeIndex(line.x).day.tolist() == [2, 3]
    assert line.error_y.array[1] == pytest.approx(0.037, abs=1e-3)
    with pytest.raises(InputError, match="at least 30 texts with a date, got 4"):
        topicvae.plot_topics(frame[:1])


def test_topics_by_group_merges_spellings_and_sorts_groups_naturally(topic_model, first_broad_topic):
    groups = [
        ("10", 10.0)[row % 2] if is_first else ("<b>", " <B>", 9)[row % 3]
        for row, is_first in enumerate(IS_IN_FIRST_BROAD_TOPIC)
    ]
    frame = topicvae.topics_by_group(topic_model, TEXTS, groups)
    assert frame[frame["topic"] == first_broad_topic]["share"].tolist() == [0, 1, 0]
    assert [trace.name.lower() for trace in topicvae.plot_topics(frame).data] == ["9", "10", "&lt;b&gt;"]
    with pytest.raises(InputError, match="one value for each"):
        topicvae.topics_by_group(topic_model, TEXTS, groups[1:])


def test_plot_topics_rejects_a_frame_without_periods_or_groups(topic_model):
    with pytest.raises(InputError, match="no `period` or `group` column"):
        topicvae.plot_topics(topicvae.topic_table(topic_model))


@pytest.mark.parametrize("transform_output", ["default", "pandas"])
def test_pyldavis_data_has_distributions_with_consistent_shapes(topic_model, transform_output):
    with sklearn.config_context(transform_output=transform_output):
        data = topicvae.pyldavis_data(topic_model, ["", *TEXTS])
        coordinates = data["mds"](data["topic_term_dists"])
    assert isinstance(coordinates, np.ndarray) and np.isrealobj(coordinates)
    assert data["doc_topic_dists"].shape == (len(data["doc_lengths"]), 12) == (600, 12)
    assert data["topic_term_dists"].shape == (12, len(data["vocab"])) == (12, len(data["term_frequency"]))
    assert data["doc_lengths"].sum() == data["term_frequency"].sum() == topic_model.counts(TEXTS).sum()
    np.testing.assert_allclose(data["topic_term_dists"].sum(axis=1), 1, atol=1e-4)


def test_every_frame_omits_the_topics_that_edits_removed(topic_model):
    deleted = topicvae.assign(topic_model, [" ".join(get_fine_topic_words(0))])["topic_0"][0]
    merged = [topic for topic in range(12) if topic != deleted][:2]
    model = copy.deepcopy(topic_model).delete_topic(0, deleted).merge_topics(0, merged)
    expected, dates = model.tree_.list_topics(0), ["2023-01-15", "2024-01-15"] * 300
    assert len(expected) == 10
    for frame in (
        topicvae.topic_table(model, TEXTS).query("layer == 0"),
        topicvae.topic_sheet(model, TEXTS, dates=dates).query("layer == 0"),
        topicvae.topic_sheet(model).query("layer == 0"),
        topicvae.topic_trends(model, TEXTS, dates).query("layer == 0"),
        topicvae.topics_over_time(model, TEXTS, dates, 0),
        topicvae.typical_texts(model, TEXTS, 0),
        topicvae.search_topics(model, "fine0w1", n=99),
    ):
        assert sorted(set(frame["topic"])) == expected
        assert frame["name"].tolist() == [model.names(0)[topic] for topic in frame["topic"]]
        assert frame.notna().all(axis=None)
    assert topicvae.pyldavis_data(model, TEXTS)["doc_topic_dists"].shape[1] == 10
    assert set(LABELS[topicvae.search_texts(model, TEXTS, "fine0w1")["row"]]) == {0}
