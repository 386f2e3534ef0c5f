"""The commands for dc-ETM."""

import csv
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from commands import run_cli

from topicvae import TopicModel, format_tree, read_table

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_dcetm.py"


@pytest.fixture
def data_path(texts, tmp_path):
    with (tmp_path / "data.csv").open("w", newline="") as file:
        rows = [(f"{i:03}", text, "mine") for i, text in enumerate(["", *texts])]
        csv.writer(file).writerows([("id", "body", "topic_0"), *rows])
    return tmp_path / "data.csv"


def test_train_topics_and_assign(data_path, topic_model, texts, tmp_path, capsys):
    model, output_path = tmp_path / "model", tmp_path / "rows.csv"
    assert (
        run_cli(
            "train",
            "dcetm",
            data_path,
            "--out",
            model,
            "--text-column",
            "BODY",
            "--num-topics",
            "12,4",
            "--device",
            "cpu",
        )
        == 0
    )
    assert "which were skipped: 1." in capsys.readouterr().err
    assert run_cli("topics", model) == 0
    assert capsys.readouterr().out == format_tree(topic_model) + "\n"

    assert run_cli("assign", model, data_path, "--out", output_path, "--text-column", "body") == 0
    with output_path.open(newline="") as file:
        empty, *rows = csv.DictReader(file)
    assert list(empty)[:4] == ["id", "body", "topic_0", "topic_1"]
    assert (empty["id"], empty["topic_1"], empty["no_known_words"]) == ("000", "", "True")
    assert [(row["body"], row["topic_0"]) for row in rows] == [(text, "mine") for text in texts]
    assert [int(row["topic_0_new"]) for row in rows] == list(topic_model.transform(texts, layer=0).argmax(1))


def test_errors_are_one_line_and_modify_no_file(data_path, model_directory, tmp_path, capsys):
    before = data_path.read_bytes()
    for arguments, message in [
        (["train", "dcetm", data_path, "--out", tmp_path / "model", "--text-column", "note"], "'id', 'body'"),
        (["train", "dcetm", tmp_path / "absent.csv", "--out", tmp_path / "model"], "no file or directory"),
        (["train", "dcetm", data_path, "--out", data_path], "is a file"),
        (["topics", tmp_path / "absent"], "no model directory"),
        (["assign", model_directory, data_path, "--out", data_path], "overwrite the input"),
        (["assign", model_directory, data_path, "--out", tmp_path / "rows.docx"], "ends in .csv"),
    ]:
        assert run_cli(*arguments) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_topics_prints_utf8_to_an_ascii_stream(topic_model, model_directory, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run_cli("topics", model_directory) == 0
    assert sys.stdout.buffer.getvalue().decode().splitlines() == format_tree(topic_model).splitlines()


def test_accelerate_launches_dcetm_example(hub, data_path, texts, tmp_path):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", EXAMPLE]
    arguments = [data_path, "--text-column", "body", "--out", tmp_path / "model", "--push-to-hub", "org/model"]
    subprocess.run([*launch, *arguments], check=True, env=os.environ | {"HF_HOME": str(tmp_path)})
    model = TopicModel.from_pretrained("org/model")
    assert model.num_texts_ == pytest.approx(0.9 * len(texts), rel=0.01)
    assert model.best_step_ in [record["step"] for record in model.validation_history_]
    results = json.loads((tmp_path / "model" / "all_results.json").read_text())
    assert 1 < results["test_perplexity"] < len(model.vocabulary_) / 2
    assert results["train_npmi"] > 0


def test_seed_words_search_and_update(texts, tmp_path, capsys):
    model, old, new = tmp_path / "model", tmp_path / "old.txt", tmp_path / "new.txt"
    old.write_text("\n".join(text for text in texts if "broad3" not in text))
    new.write_text("\n".join(text for text in texts if "broad3" in text))
    word_options = ["--seed-words", "Mine: fine1w1, fine1w2", "--stop-words", "noise1 noise2"]
    assert run_cli("train", "dcetm", old, "--out", model, *word_options) == 0
    capsys.readouterr()
    assert run_cli("search", model, "fine1w2") == 0
    assert capsys.readouterr().out.splitlines()[0].endswith(") Mine")
    assert run_cli("update", model, new, "--out", model) == 0
    assert "fine9" in capsys.readouterr().out
    assert {"noise1", "noise2", "fine9w1"} & set(TopicModel.from_pretrained(model).vocabulary_) == {"fine9w1"}


def test_demo_exports_corpus_with_years(tmp_path):
    assert run_cli("demo", "--save-data", tmp_path / "a.parquet") == 0
    table = read_table(tmp_path / "a.parquet")
    assert (table.detect_date_column(), table.detect_group_columns(), table.columns["year"][0]) == (
        "year",
        ["party"],
        1790,
    )


def test_duplicate_seed_word_names_are_rejected(tmp_path, capsys):
    seeds = ["--seed-words", "food: soup", "--seed-words", "food: bread"]
    assert run_cli("train", "dcetm", "a.csv", "--out", tmp_path, *seeds) == 1
    assert "repeats the names ['food']" in capsys.readouterr().err


def test_test_data_has_separate_reader_options(texts, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("\n".join(texts[:60]))
    (tmp_path / "b.txt").write_text("\n".join(texts[60:90]), "cp037")
    command = ["train", "dcetm", tmp_path / "a.txt", "--out", tmp_path / "m", "--test-data", tmp_path / "b.txt"]
    assert run_cli(*command, "--test-encoding", "utf-8") == 1
    assert "--test-encoding" in capsys.readouterr().err
    assert run_cli(*command, "--test-encoding", "cp037") == 0


def test_terminal_shows_the_phases_of_assign(data_path, topic_model, tmp_path, capsys, monkeypatch):
    topic_model.save_pretrained(tmp_path / "model")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("topicvae.progress.DISPLAY_DELAY_SECONDS", 0)
    assert run_cli("assign", tmp_path / "model", data_path, "--out", tmp_path / "rows.csv") == 0
    assert re.search("(?s)Loading the model.*Assigning topics.*Writing", capsys.readouterr().err)
