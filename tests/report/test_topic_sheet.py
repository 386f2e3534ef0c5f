"""The topic sheet, in Python and with `topicvae topics`."""

import csv
import zipfile
from collections import Counter

import pytest
from commands import run_cli
from synthetic_corpora import get_fine_topic_words, make_hierarchical_corpus

from topicvae import InputError, assign, read_table, topic_sheet

TEXTS, LABELS = make_hierarchical_corpus()
EDIT_COLUMNS = ["merge_into", "layer", "topic", "exported_name", "exported_parent"]


def test_children_follow_their_parent_and_counts_match_assign(topic_model):
    frame = topic_sheet(topic_model, ["", *TEXTS[:300]])
    assert frame["layer"].tolist() == [1, 0, 0, 0] * 4
    for start in range(0, 16, 4):
        assert frame["parent"][start + 1 : start + 4].tolist() == [frame["id"][start]] * 3
        assert frame["rows"][start + 1 : start + 4].is_monotonic_decreasing
    columns = assign(topic_model, TEXTS[:300])
    counts = Counter(f"{layer}.{topic}" for layer in (0, 1) for topic in columns[f"topic_{layer}"])
    assert dict(zip(frame["id"], frame["rows"], strict=True)) == counts
    assert frame["share"].tolist() == pytest.approx(frame["rows"] / 300)


def test_without_texts_counts_come_from_training(topic_model):
    frame = topic_sheet(topic_model)
    assert list(frame) == ["id", "name", "parent", "rows", "share", "terms", *EDIT_COLUMNS]
    assert frame["rows"].tolist() == topic_sheet(topic_model, TEXTS)["rows"].tolist()
    with pytest.raises(InputError, match="No text fits"):
        topic_sheet(topic_model, ["zebra"])


def test_quotes_are_distinct_short_and_masked(topic_model):
    words = get_fine_topic_words(0)
    texts = [f"ann@example.com {' '.join(words)} {suffix}" for suffix in ("a", "a", "b")]
    texts.append(f"Noise1{'x' * 150} here. Then {' '.join(words[:4] * 4)} card 4111 1111 1111 1111.")
    frame = topic_sheet(topic_model, texts)
    quotes = frame.query("layer == 0")["quotes"].iloc[0].split("\n")
    assert len(quotes) == 2
    assert quotes[0] == f"“[email] {' '.join(words)} a”"
    assert quotes[1].endswith("card [card].”") and len(quotes[1]) <= 202


def test_the_command_writes_and_prints_trends(model_directory, tmp_path, capsys):
    rows = [(text, "2024-01-15") for text in TEXTS] + [(text, "2024-02-15") for text in TEXTS]
    rows += [(text, "2024-02-15") for text, label in zip(TEXTS, LABELS, strict=True) if label == 0] * 2
    with (data_path := tmp_path / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "date"), *rows])
    path = tmp_path / "topics.xlsx"
    assert run_cli("topics", model_directory, "--data", data_path, "--out", path) == 0
    assert "on are compared with earlier rows" in capsys.readouterr().err
    columns = read_table(path).columns
    trend_columns = ["trend", "change_points", "earlier_share", "later_share"]
    assert list(columns)[3:] == ["rows", "share", *trend_columns, "terms", "quotes", *EDIT_COLUMNS]
    assert {"0.1", "0.10"} < set(columns["id"])
    assert columns["trend"][:2] == ["rising"] * 2 and columns["terms"][1].count("fine0w") > 3
    with zipfile.ZipFile(path) as archive:
        assert b'formatCode="0.0%"' in archive.read("xl/styles.xml")

    assert run_cli("topics", model_directory, "--data", data_path, "--depth", 1) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 5 and "rising (+" in lines[1]

    assert run_cli("topics", model_directory, "--out", data_path) == 1
    assert "not an unedited output" in capsys.readouterr().err
