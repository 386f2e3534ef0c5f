"""The `evaluate` command and `topicvae.score`."""

import json

import numpy as np
import pytest
from synthetic_corpora import make_hierarchical_corpus, make_two_topic_corpus

from topicvae import InputError, metrics, score
from topicvae_cli import main


def run_evaluate(capsys, *arguments):
    assert main(["evaluate", *map(str, arguments), "--device", "cpu"]) == 0
    return capsys.readouterr().out


def write_rows(path, **columns):
    rows = zip(*columns.values(), strict=True)
    path.write_text("".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows))
    return path


def test_topic_model_scores_count_rows_without_words_or_labels(topic_model, model_directory, tmp_path, capsys):
    texts, labels = make_hierarchical_corpus(200, seed=1)
    label_variants = [(f"C{label}", f" c{label} ")[row % 2] for row, label in enumerate(labels)]
    data = write_rows(tmp_path / "rows.jsonl", Text=["zzz", *texts, texts[0]], LABEL=["c0", *label_variants, ""])
    scores = json.loads(run_evaluate(capsys, model_directory, data, "--json"))
    assert [scores[name] for name in ("texts", "texts_without_known_words", "labelled_texts")] == [202, 1, 200]
    assert min(scores["purity"], scores["nmi"], scores["path_agreement"]) > 0.9
    assert scores["layers"][0]["perplexity"] < scores["layers"][1]["perplexity"] < len(topic_model.vocabulary_) / 2
    for index, layer in enumerate(scores["layers"]):
        assert layer["npmi"] == pytest.approx(
            metrics.npmi(topic_model.topics(index), ["zzz", *texts, texts[0]])["npmi"]
        )
    table = run_evaluate(capsys, model_directory, data, "--no-labels")
    assert ["npmi", f"{scores['npmi']:.3f}"] in [line.split() for line in table.splitlines()]
    assert "purity" not in table


def test_generator_scores_name_each_perplexity_and_include_real_text_baseline(
    generator, generator_directory, tmp_path, capsys
):
    texts, labels = make_two_topic_corpus(100, seed=1)
    data = write_rows(tmp_path / "rows.jsonl", text=texts, stars=[(int, float)[i % 2](x) for i, x in enumerate(labels)])
    arguments = [generator_directory, data, "--label-column", "stars", "--samples", 3]
    scores = json.loads(run_evaluate(capsys, *arguments, "--json"))
    assert scores == score(generator, texts, labels, samples=3)
    assert scores["importance_weighted_perplexity"] == generator.perplexity(texts, 3)["importance_weighted"]
    assert scores["accuracy"] > 0.95 > 0.7 > scores["majority"]
    assert scores["bleu"]["generated"]["test_bleu_2"] == pytest.approx(scores["bleu"]["real"]["test_bleu_2"], abs=0.15)
    assert scores["synthetic_rows"] == 50
    assert min(scores["synthetic_training_accuracy"], scores["real_training_accuracy"]) > 0.95
    assert scores["variety"]["generated"] == pytest.approx(scores["variety"]["real"], abs=0.25)
    training_scores = score(generator, make_two_topic_corpus()[0][:20], samples=1)
    assert training_scores["variety"]["real"]["near_copies"] == 1 > scores["variety"]["real"]["near_copies"]
    names = [line.split()[0] for line in run_evaluate(capsys, *arguments).splitlines() if line]
    assert "perplexity" not in names
    assert {"reconstruction_perplexity", "npmi", "bleu_f1_4", "distinct_bigrams", "near_copies"} <= set(names)


def test_empty_rows_and_label_spelling_do_not_change_scores(model_directory, texts, tmp_path, capsys):
    rows = [f"{text},{row % 2}" for row, text in enumerate(texts[:40])]
    (tmp_path / "clean.csv").write_text("\n".join(["text,label", *rows, f"{texts[40]},"]))
    irregular = ["text,Label", ",9", *(f"{row}.0" for row in rows[:9]), *rows[9:], f"{texts[40]},NaN", ","]
    (tmp_path / "irregular.csv").write_text("\n".join(irregular))
    clean, irregular = (
        json.loads(run_evaluate(capsys, model_directory, tmp_path / name, "--json"))
        for name in ("clean.csv", "irregular.csv")
    )
    assert irregular == clean | {"texts": 42, "empty_texts": 1}


def test_short_texts_get_all_scores_except_perplexity(topic_model, texts):
    scores = score(topic_model, [" ".join(text.split()[:3]) for text in texts])
    assert "perplexity" not in scores
    assert np.isfinite(scores["npmi"])


def test_invalid_data_raises_input_error(topic_model, model_directory, texts, tmp_path, capsys):
    for arguments, message in [
        (([],), "at least 4 texts"),
        ((["zzz"] * 9,), "No text has a word"),
        ((texts, [0, 1]), "numbers of rows differ"),
        ((texts[:9], [None] * 9), "have a label"),
    ]:
        with pytest.raises(InputError, match=message):
            score(topic_model, *arguments)
    data = write_rows(tmp_path / "rows.jsonl", text=texts, label=[[1, 2]] * len(texts))
    for options, message in (([], "several values"), (["--label-column", "stars"], "--label-column")):
        assert main(["evaluate", str(model_directory), str(data), *options]) == 1
        assert message in capsys.readouterr().err
