"""The assigned topics: a tree that adds up, outliers, second topics, labels and seed words."""

import csv
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch
from commands import run_cli
from sklearn.metrics import adjusted_rand_score
from synthetic_corpora import get_fine_topic_words, make_hierarchical_corpus, make_tickets, make_two_topic_corpus
from torch.nn import functional as F

from topicvae import DcEtmModel, InputError, TopicModel, assign, read_table
from topicvae.cli.loading import load_inference_model
from topicvae.estimators.topic_model import encoding, fitting, hierarchy
from topicvae.text import vectorizer

TICKETS, SUBJECTS = make_tickets()
OFF_TOPIC_TEXTS = make_two_topic_corpus(40)[0]


@pytest.fixture(scope="module")
def model(static_model_directory):
    return TopicModel([12, 4, 2], embedding_model=static_model_directory).fit(TICKETS)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_shares_are_fractions_of_assigned_rows_and_add_up(texts, preset):
    model = TopicModel([20, 9, 7], preset=preset, settings={"max_steps": 10}).fit(texts)
    columns = assign(model, texts)
    is_assigned = ~np.array(columns["is_outlier"])
    topics = [np.array(columns[f"topic_{layer}"])[is_assigned].astype(int) for layer in range(3)]
    np.testing.assert_array_equal(topics[0], model.transform(texts, 0).argmax(1)[is_assigned])
    for layer, size in enumerate(model.num_topics_):
        np.testing.assert_allclose(model.shares(layer), np.bincount(topics[layer], minlength=size) / is_assigned.sum())
    for layer in range(2):
        np.testing.assert_array_equal(model.parents(layer)[topics[layer]], topics[layer + 1])
        assert set(model.parents(layer)) == set(range(model.num_topics_[layer + 1]))


def test_shares_still_add_up_after_further_training(texts):
    model = TopicModel([12, 4], settings={"max_steps": 2}).fit(texts)
    shares = model.shares(0)
    model.model_.train()(**model.tokenizer_(texts[:8], padding=True, return_tensors="pt").to(model.model_.device))
    assert not np.allclose(model.shares(0), shares)
    np.testing.assert_allclose(np.bincount(model.parents(0), model.shares(0)), model.shares(1), atol=1e-6)


def test_assigned_parents_equal_an_exhaustive_search():
    for affinities in torch.randn(20, 5, 3) + torch.tensor([2.0, 0, 0]):
        candidates = [parents for parents in product(range(3), repeat=5) if len(set(parents)) == 3]
        expected = max(candidates, key=lambda parents: affinities[range(5), parents].sum())
        assert tuple(hierarchy.assign_parents(affinities).tolist()) == expected


def test_hierarchy_recovers_nested_groups_and_their_number():
    fine_labels = torch.arange(20).repeat(30)
    broad_labels = fine_labels // 4
    features = F.one_hot(fine_labels, 25) + 1.5 * F.one_hot(20 + broad_labels, 25) + 0.1 * torch.randn(600, 25)
    points = hierarchy.smooth_over_neighbors(features, 20, 3)
    leaves = hierarchy.cluster_leaves(points, 20)
    layer_sizes = hierarchy.choose_layer_sizes(20, hierarchy.compute_merge_costs(points, leaves, 20))
    assert (layer_sizes, hierarchy.choose_layer_sizes(20)) == ([20, 5], [20, 7])
    labels = hierarchy.build_hierarchy(points, leaves, layer_sizes).labels
    assert adjusted_rand_score(fine_labels, labels[0]) == adjusted_rand_score(broad_labels, labels[1]) == 1


def test_texts_outside_the_clustered_sample_get_their_topics(static_model_directory, monkeypatch):
    monkeypatch.setattr(fitting, "CLUSTERING_SAMPLE_SIZE", 60)
    model = TopicModel(4, embedding_model=static_model_directory).fit(TICKETS)
    assert adjusted_rand_score(SUBJECTS, model.transform(TICKETS).argmax(1)) == 1


def test_outliers_have_empty_cells_unless_they_are_assigned(model):
    texts = [*OFF_TOPIC_TEXTS, "", *make_tickets(200, seed=1)[0]]
    columns, forced_columns = assign(model, texts), assign(model, texts, assign_outliers=True)
    assert all(columns["is_outlier"][:41]) and sum(columns["is_outlier"][41:]) <= 8
    assert forced_columns["is_outlier"] == columns["is_outlier"]
    assert [row for row, is_unknown in enumerate(columns["no_known_words"]) if is_unknown] == [40]
    assert {value for name, values in columns.items() if "topic" in name for value in values[:41]} == {None}
    assert [row for row, topic in enumerate(forced_columns["topic_0"]) if topic is None] == [40]


def test_outliers_are_found_without_embeddings(topic_model):
    texts = [*(f"{text} fine0w1" for text in OFF_TOPIC_TEXTS), *make_hierarchical_corpus(200, seed=1)[0]]
    is_outlier = assign(topic_model, texts)["is_outlier"]
    assert all(is_outlier[:40]) and sum(is_outlier[40:]) <= 8


def test_assign_command_counts_outliers(model, tmp_path, capsys):
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "texts.txt").write_text("\n".join([*OFF_TOPIC_TEXTS[:2], *TICKETS[:6]]))
    for options, empty_count in [([], 2), (["--assign-outliers"], 0)]:
        assert (
            run_cli("assign", tmp_path / "model", tmp_path / "texts.txt", "--out", tmp_path / "out.csv", *options) == 0
        )
        assert "Outliers: 2 (25.0%)" in capsys.readouterr().err
        assert sum(not cell for cell in read_table(tmp_path / "out.csv").columns["topic_0"]) == empty_count


def test_second_topic_is_given_only_where_it_is_strong(topic_model):
    first, second = (" ".join(get_fine_topic_words(topic) * 2) for topic in (0, 7))
    columns = assign(topic_model, [first, second, f"{first} {second}"], assign_outliers=True)
    assert columns["second_topic"][:2] == columns["second_topic_name"][:2] == [None, None]
    assert {columns["topic_0"][2], columns["second_topic"][2]} == set(columns["topic_0"][:2])


def test_partial_fit_adds_topics_only_for_a_new_subject(static_model_directory):
    texts, subjects = make_tickets(subjects=["delivery", "billing", "login"])
    model = TopicModel([6, 3], embedding_model=static_model_directory).fit(texts)
    expected = assign(model, texts)["topic_0"]
    assert model.partial_fit(make_tickets(seed=1, subjects=subjects)[0]).num_topics_ == [6, 3]
    assert np.mean(np.array(assign(model, texts)["topic_0"]) == expected) > 0.97

    new_texts, test_texts = (make_tickets(60, seed, ["sizing"])[0] for seed in (2, 3))
    assert np.mean(assign(model, test_texts)["is_outlier"]) > 0.9
    topics = assign(model.partial_fit(new_texts), test_texts)["topic_0"]
    assert np.mean([topic is not None and topic >= 6 for topic in topics]) > 0.9
    assert np.mean(np.array(assign(model, texts)["topic_0"]) == expected) > 0.97
    np.testing.assert_allclose(np.bincount(model.parents(0), model.shares(0)), model.shares(1), atol=1e-6)
    assert model.counts(["jackets", "Customer service"]).nnz == 2
    assert (model.counts(["jackets", "Customer service"]) != model.counts(["jacket", "customer service"])).nnz == 0


def test_few_distinct_texts_limit_the_number_of_topics():
    texts = ["The parcel was late", "I want a refund of my payment", "My password expired"] * 100
    with pytest.warns(UserWarning, match="Only 3 of the texts are distinct") as records:
        model = TopicModel([10, 5], embedding_model=None).fit(texts)
    assert records[0].filename == __file__
    assert model.num_topics_ == [3, 3]
    assert sorted(assign(model, texts[:3])["topic_0"]) == [0, 1, 2]


@pytest.mark.parametrize("missing_label", [None, float("nan"), "", -1])
def test_partial_labels_become_named_topics_and_the_rest_is_discovered(static_model_directory, missing_label):
    labels = [subject if row < 30 and subject != "sizing" else missing_label for row, subject in enumerate(SUBJECTS)]
    model = TopicModel(4, embedding_model=static_model_directory).fit(TICKETS, labels=labels)
    assert model.names(0)[:3] == list(dict.fromkeys(SUBJECTS[SUBJECTS != "sizing"]))
    names = np.array(assign(model, TICKETS, assign_outliers=True)["topic_0_name"])
    np.testing.assert_array_equal(names, np.where(SUBJECTS == "sizing", model.names(0)[3], SUBJECTS))


def test_complete_labels_give_exactly_their_topics(tmp_path):
    with (tmp_path / "tickets.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "Queue"), *zip(TICKETS, SUBJECTS, strict=True)])
    assert run_cli("train", "dcetm", tmp_path / "tickets.csv", "--out", tmp_path / "m", "--topic-column", "queue") == 0
    model = TopicModel.from_pretrained(tmp_path / "m")
    assert model.num_topics_[0] == 4
    assert assign(model, TICKETS, assign_outliers=True)["topic_0_name"] == SUBJECTS.tolist()


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["a"], "1 values for 240 texts"), (range(240), "240 seeded or labeled topics"), ([["a"]] * 240, "collection")],
)
def test_invalid_labels_are_rejected(labels, message):
    with pytest.raises(InputError, match=message):
        TopicModel(4).fit(TICKETS, labels=labels)


def test_seeded_topic_gets_the_rows_with_its_word_or_phrase(static_model_directory):
    seed_words = {"Refunds": ["refunds"], "Support": ["Customer service"]}
    model = TopicModel(12, embedding_model=static_model_directory, seed_words=seed_words).fit(TICKETS)
    names = np.array(assign(model, TICKETS, assign_outliers=True)["topic_0_name"])
    has_refund, has_phrase = (np.char.count(TICKETS, word) > 0 for word in ("refund", "Customer service"))
    assert np.mean(names[has_refund & ~has_phrase] == "Refunds") > 0.9
    assert np.mean(names[has_phrase & ~has_refund] == "Support") > 0.9
    assert model.topics(0, 1)[1] == ["customer service"]


@pytest.fixture
def three_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(thread_count)


def test_threads_give_the_results_of_single_texts_in_order(model, monkeypatch, three_threads):
    texts = [*TICKETS[:150], "", *OFF_TOPIC_TEXTS[:9]]
    monkeypatch.setattr(encoding, "CHARACTER_CHUNK_SIZE", 3000)
    monkeypatch.setattr(encoding, "INFERENCE_BATCH_SIZE", 7)
    monkeypatch.setattr(vectorizer, "MAX_CACHE_BYTES", 20_000)
    expected = [model.transform_with_mask([text], None)[0][0] for text in texts]
    np.testing.assert_allclose(model.transform_with_mask(texts, None)[0], expected, atol=1e-5)
    np.testing.assert_allclose(model.transform_with_mask(iter(texts), None)[0], expected, atol=1e-5)  # no length
    workers = set(model.map_documents(lambda _: (threading.current_thread(), torch.get_num_threads()), texts))
    assert {count for _, count in workers} == {1}
    assert threading.current_thread() not in dict(workers)
    with ThreadPoolExecutor(1) as executor:
        assert torch.get_num_threads() == executor.submit(torch.get_num_threads).result() == 3


def test_invalid_text_in_a_later_chunk_stops_the_threads(model, monkeypatch, three_threads):
    monkeypatch.setattr(encoding, "CHARACTER_CHUNK_SIZE", 3000)
    thread_count = threading.active_count()
    with pytest.raises(InputError, match=r"texts\[200\]"):
        assign(model, [*TICKETS[:200], None])
    assert threading.active_count() == thread_count


def test_command_line_network_equals_the_pretrained_model(model, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = load_inference_model(tmp_path)
    assert not isinstance(loaded.model_, DcEtmModel)
    assert assign(loaded, TICKETS) == assign(model, TICKETS)
