"""Synthetic rows with the user's labels, and the classification that decides the label of each row."""

import re
from collections import Counter

import numpy as np
import pytest
import torch
from commands import run_cli
from scipy import sparse
from synthetic_corpora import TOPIC_WORDS, make_tickets, make_two_topic_corpus

from topicvae import InputError, TopicGenerator, read_table, synthetic_dataset, synthetic_rows
from topicvae.estimators.topic_generator import label_classifier
from topicvae.estimators.topic_generator.label_classifier import LabelClassifier, build_neighbor_graph, spread_labels
from topicvae.estimators.topic_generator.rejection import sample_new_texts
from topicvae.estimators.topic_model import embedding_models

EXAMPLES, TOPICS = make_two_topic_corpus(120, seed=3)
SUBJECTS = [["food", "space"][topic] for topic in TOPICS]


def get_subject(text):
    words = re.findall(r"\w+", text)
    return ["food", "space"][np.argmax([sum(word in topic for word in words) for topic in TOPIC_WORDS])]


def test_labels_need_not_be_topics(generator, sentences):
    is_question = [text.endswith("?") for text in EXAMPLES]
    rows = synthetic_rows(generator, 100, texts=iter(EXAMPLES), labels=np.array(is_question), seed=0)
    assert list(rows) == ["text", "label"]
    assert Counter(rows["label"]) == {True: 50, False: 50}
    assert np.mean([text.endswith("?") is label for text, label in zip(*rows.values(), strict=True)]) > 0.95
    assert len(set(rows["text"]) - {*sentences, *EXAMPLES}) == 100
    assert synthetic_dataset(generator, 100, texts=EXAMPLES, labels=is_question, seed=0).to_dict() == rows


def test_a_few_labels_suffice_and_keep_their_first_spelling(generator):
    labels = [None, float("nan"), " "] * 40
    for subject, spellings in {"food": ["Food", "food "] * 5, "space": ["Space", "SPACE"] * 5}.items():
        for row, spelling in zip(np.flatnonzero(np.equal(SUBJECTS, subject)), spellings, strict=False):
            labels[row] = spelling
    rows = synthetic_rows(generator, 80, texts=EXAMPLES, labels=labels, shares={"food": 1, "space": 3}, seed=0)
    assert Counter(rows["label"]) == {"Food": 20, "Space": 60}
    assert np.mean([get_subject(text) == label.lower() for text, label in zip(*rows.values(), strict=True)]) > 0.95


def test_a_rare_label_is_in_the_sample_of_a_large_file(generator, monkeypatch):
    monkeypatch.setattr("topicvae.estimators.topic_generator.row_classes.MAX_EXAMPLE_COUNT", 10)
    texts = [text for text in EXAMPLES if get_subject(text) == "food"] + ["", EXAMPLES[SUBJECTS.index("space")]]
    rows = synthetic_rows(generator, 10, texts=texts, labels=[1] * (len(texts) - 1) + [-1], seed=0)
    assert Counter(rows["label"]) == {1: 5, -1: 5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": None}, "must be given together"),
        ({"layer": 0}, "without `tree` and `layer`"),
        ({"labels": SUBJECTS[1:]}, "one value for each text"),
        ({"labels": [[1]] * 120}, "contains a collection"),
        ({"labels": ["food", None] * 60}, "2 to 1,000 distinct labels, got 1"),
        ({"shares": {"sport": 1}}, "the label 'sport', but no text"),
    ],
)
def test_invalid_labels_are_rejected(generator, options, message):
    with pytest.raises(InputError, match=message):
        synthetic_rows(generator, 10, **{"texts": EXAMPLES, "labels": SUBJECTS} | options)


def test_a_text_counts_for_its_predicted_class_and_an_unreachable_class_warns(generator):
    def sample_classes(predict_classes):
        steerings = [generator.build_steering(topic) for topic in (0, 1)]
        sampler = generator.build_sampler()
        return sample_new_texts(sampler, steerings, [9, 5], 0, None, False, ["A", "B"], predict_classes)

    statements, questions = sample_classes(lambda texts: np.array([int(text.endswith("?")) for text in texts]))
    assert [text.endswith("?") for text in statements + questions] == [False] * 9 + [True] * 5
    with pytest.warns(UserWarning, match=r"5 of 14 rows may be wrongly labeled.*\(B: 5\)"):
        assert list(map(len, sample_classes(lambda texts: np.zeros(len(texts), int)))) == [9, 5]


def test_label_spreading_converges_to_its_closed_form(monkeypatch):
    monkeypatch.setattr(label_classifier, "SPREADING_STEP_COUNT", 600)
    monkeypatch.setattr(label_classifier, "NEIGHBOR_CHUNK_SIZE", 16)
    points = torch.nn.functional.normalize(torch.rand(40, 6))
    graph = build_neighbor_graph(sparse.csr_array(points[:, :2].numpy()), points[:, 2:])

    similarities = (points @ points.T).fill_diagonal_(0).numpy()
    weights = similarities**3 * (similarities >= np.sort(similarities)[:, [-10]])
    weights += weights.T
    expected_graph = weights / np.sqrt(np.outer(weights.sum(1), weights.sum(1)))
    np.testing.assert_allclose(graph.toarray(), expected_graph, atol=1e-5)
    classes = np.array([0, 1, 2, 1] + [-1] * 36)
    expected_scores = np.linalg.solve(np.eye(40) - 0.97 * expected_graph, np.eye(4)[classes, :3])
    np.testing.assert_allclose(spread_labels(graph, classes), expected_scores, rtol=1e-3)


def test_static_embeddings_classify_words_that_no_example_has(generator, static_model_directory, monkeypatch):
    texts, subjects = make_tickets(80)
    names, classes = np.unique(subjects, return_inverse=True)
    monkeypatch.setattr(embedding_models, "ENGLISH_MODEL", static_model_directory)
    classifier = LabelClassifier(generator.tokenizer_, "en", texts, classes)
    predictions = classifier.predict_classes(["shipment", "reimbursement", "credentials", "garment"])
    assert names[predictions].tolist() == ["delivery", "billing", "login", "sizing"]


def test_the_command_reads_labels_from_a_file(generator_directory, tmp_path, capsys):
    data, output = tmp_path / "examples.csv", tmp_path / "rows.csv"
    lines = [
        f"{text};{subject if row < 20 else ''}"
        for row, (text, subject) in enumerate(zip(EXAMPLES, SUBJECTS, strict=True))
    ]
    data.write_text("\n".join(["Message;Kind", *lines]))
    command = ["generate", generator_directory, "-n", 40, "--seed", 0]
    assert (
        run_cli(*command, "--data", data, "--label-column", "kind", "--shares", "food:1,space:3", "--out", output) == 0
    )
    rows = read_table(output).columns
    assert Counter(rows["label"]) == {"food": 10, "space": 30}
    assert np.mean(np.equal([get_subject(text) for text in rows["text"]], rows["label"])) > 0.95

    for arguments, message in [
        (["--data", data], "--data applies only to a table"),
        (["--data", data, "--out", output], "--label-column"),
        (["--data", data, "--topic", 0, "--out", output], "--data and --topic are mutually exclusive"),
        (["--label-column", "kind", "--out", output], "--label-column applies only to --data"),
        (["--data", data, "--label-column", "kind", "--out", data, "--overwrite"], "examples.csv"),
    ]:
        capsys.readouterr()
        assert run_cli(*command, *arguments) == 1
        assert message in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::topicvae.CollapsedLatentWarning")
def test_a_generator_without_topics_can_use_labels(sentences):
    generator = TopicGenerator(0, settings={"embedding_size": 16, "hidden_size": 16, "max_steps": 2}).fit(sentences)
    rows = synthetic_rows(generator, 20, texts=EXAMPLES, labels=SUBJECTS, max_new_tokens=20, seed=0)
    assert np.mean(np.equal([get_subject(text) for text in rows["text"]], rows["label"])) > 0.7
