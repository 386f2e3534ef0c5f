"""The rows, the layout and the notice that `write_report` embeds, checked without a browser."""

import base64
import gzip
import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier
from synthetic_corpora import CHILDREN_PER_TOPIC, LAYER_SIZES, make_hierarchical_corpus

from topicvae import InputError, TopicModel, write_report
from topicvae.estimators.topic_model.assignment import assign_paths
from topicvae.report import embedded_rows, html, map_sample
from topicvae.report.embedded_rows import decode_entities, find_typical_rows, sample_rows
from topicvae.report.layout import compute_layout

TEXTS, LABELS = make_hierarchical_corpus()


def read_records(path):
    """Return the embedded rows, each as [row number, text, cell, typicality, point]."""
    chunks = re.findall(r'<script class="chunk"[^>]*>([^<]*)', path.read_text())
    return [record for chunk in chunks for record in json.loads(gzip.decompress(base64.b64decode(chunk)))]


def test_identifiers_are_masked_and_the_notice_lists_the_columns(topic_model, tmp_path):
    path = tmp_path / "report.html"
    texts = [f"{TEXTS[0] * 3} 4111 1111\n1111 1111", f"ann&#64;example.com (555)&nbsp;010-0123 {TEXTS[1]}", "ann@a.org"]
    columns = {"dates": ["2024-01-01"] * 3, "groups": {"<agent>": ["bob@example.com"] * 3}}
    names = {"text_columns": ["subject", "body"], "date_column": "created", "title": "ann@example.com"}
    summary = write_report(topic_model, texts, path, data_arguments=["ann@example.com"], **columns, **names)
    embedded_texts = [text for _, text, *_ in sorted(read_records(path))]
    assert embedded_texts == [f"{TEXTS[0] * 3} [card]", f"[email] [phone] {TEXTS[1]}", "[email]"]
    content = path.read_text()
    assert "ann@" not in content
    assert "bob@example.com" in content
    assert "full text of every row (subject, body), dates by day (created), groups (&lt;agent&gt;)." in content
    assert summary[:2] == (3, 3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a &amp; b &lt;3 &#39;&#x41;", "a & b <3 'A"), ("&amp;amp; &amp;gt;", "& >"), ("?a&copy=2 R&D; &notes;", None)],
)
def test_only_complete_entities_are_decoded(text, expected):
    assert decode_entities(text) == (expected or text)


def test_every_prefix_of_the_sample_is_proportional_and_has_each_topic():
    topics = np.repeat([0, 1, 2], [6000, 3000, 2])
    rows = sample_rows(topics)
    assert sorted(rows) == list(range(len(topics)))
    assert np.bincount(topics[rows[:301]]).tolist() == [200, 100, 1]
    assert rows[:301].max() > 8000 > 1000 > rows[:301].min()


def test_typical_rows_are_the_leading_rows_of_each_stratum():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"topic": rng.integers(-1, 9, 200), "group": rng.integers(-1, 3, 200), "score": rng.random(200)}
    )
    ranks = frame.groupby(["topic", "group"])["score"].rank(ascending=False)
    expected = frame.assign(rank=ranks)[ranks <= 5].sort_values(["rank", "score"], ascending=[True, False]).index
    assert find_typical_rows(frame["score"].to_numpy(), frame[["topic", "group"]].to_numpy()).tolist() == list(expected)


@pytest.mark.parametrize(
    ("module", "limit", "value"), [(html, "MAX_PAGE_BYTES", 200_000), (embedded_rows, "MAX_TOTAL_LENGTH", 300_000)]
)
def test_size_limits_omit_texts_but_no_topic(topic_model, tmp_path, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    monkeypatch.setattr(embedded_rows, "CHUNK_LENGTH", 50_000)
    monkeypatch.setattr(map_sample, "MAX_MAP_POINT_COUNT", 100)
    path, texts = tmp_path / "report.html", make_hierarchical_corpus(2000)[0]
    summary = write_report(topic_model, texts, path)
    records = read_records(path)
    assert len({row for row, *_ in records}) == len(records) == summary.embedded_row_count < 2000
    assert f"{len(records):,} of 2,000 rows" in summary.notice
    assert path.stat().st_size < 1.05 * value
    points = [(cell[0], point) for _, _, cell, _, point in records if point]
    assert len(points) == 100
    assert len(dict(points)) == LAYER_SIZES[0]


@pytest.mark.parametrize("point_count", [LAYER_SIZES[0], 60])
def test_map_sample_equals_that_of_a_second_pass(topic_model, monkeypatch, point_count):
    monkeypatch.setattr(map_sample, "MAX_MAP_POINT_COUNT", point_count)
    texts = ["zebra", *TEXTS * 4]  # an outlier, and several batches
    paths, sample = map_sample.assign_and_sample(topic_model, texts)
    np.testing.assert_equal(paths, assign_paths(topic_model, texts))
    rows = sample_rows(np.where(paths.is_outlier, -1, paths.topics[0]))
    assert sample.rows.tolist() == rows[~paths.is_outlier[rows]][:point_count].tolist()
    expected = topic_model.transform([texts[row] for row in sample.rows]) / len(LAYER_SIZES)
    np.testing.assert_allclose(sample.proportions, expected, atol=1e-4)


def test_layout_separates_topics_and_their_centroids_are_nearest_to_their_siblings(topic_model):
    paths, sample = map_sample.assign_and_sample(topic_model, TEXTS)
    coordinates, vectors = compute_layout(sample, paths.topics[:, sample.rows], LAYER_SIZES[0])
    labels = LABELS[sample.rows]
    assert 0 < coordinates.min() < coordinates.max() < 1
    assert KNeighborsClassifier().fit(coordinates[::2], labels[::2]).score(coordinates[1::2], labels[1::2]) > 0.95
    similarities = vectors @ vectors.T
    np.fill_diagonal(similarities, -np.inf)
    parents = topic_model.parents(0)
    assert (parents[similarities.argmax(axis=1)] == parents).all()


def test_map_uses_the_precomputed_embeddings_of_its_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(map_sample, "MAX_MAP_POINT_COUNT", 60)
    broad_labels = LABELS[:100] // CHILDREN_PER_TOPIC
    embeddings = np.eye(8)[broad_labels] + np.random.default_rng(0).normal(scale=0.05, size=(100, 8))
    model = TopicModel(4).fit(TEXTS[:100], embeddings=embeddings)
    write_report(model, TEXTS[:100], tmp_path / "report.html", embeddings=embeddings.tolist())
    records = [record for record in read_records(tmp_path / "report.html") if record[-1]]
    points, labels = [record[-1] for record in records], broad_labels[[record[0] - 1 for record in records]]
    assert KNeighborsClassifier(3).fit(points, labels).score(points, labels) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "report.txt"}, "ends in .html"),
        ({"texts": ["zebra"]}, "No text fits a topic"),
        ({"row_numbers": [1]}, "`row_numbers` must have one value for each text"),
        ({"groups": LABELS}, "`groups` must map names to columns"),
        ({"groups": {"id": range(600)}}, "600 distinct values"),
        ({"dates": np.arange(600).astype("datetime64[D]"), "period": "day"}, "600 days.*longer `period`"),
    ],
)
def test_invalid_arguments_raise_input_error_and_write_no_file(topic_model, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        write_report(topic_model, **{"texts": TEXTS, "path": "report.html"} | arguments)
    assert not list(tmp_path.iterdir())
