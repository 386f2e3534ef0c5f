"""Merging, splitting, moving, deleting and undoing, and every interface in which the edits must hold."""

import json
import shutil

import numpy as np
import pytest
import torch
from released_models import FIXTURES
from synthetic_corpora import make_hierarchical_corpus, make_two_topic_corpus
from transformers import AutoTokenizer, pipeline
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from topicvae import DcEtmConfig, InputError, TopicGenerator, TopicModel, assign, score, synthetic_rows
from topicvae.hub.user_edits import find_user_edits

pytestmark = pytest.mark.filterwarnings("ignore::topicvae.NoKnownWordsWarning")

TEXTS, LABELS = make_hierarchical_corpus(300)
# Mixed texts have several strong topics, so that a sum of two proportions can overtake a third.
MIXED_TEXTS = [" ".join(word for text in TEXTS[row : row + 3] for word in text.split()[:12]) for row in range(150)]
ALL_TEXTS = [*TEXTS, *MIXED_TEXTS, ""]
FLAGGED = -1


def load_model(name="dcetm-2"):
    return TopicModel.from_pretrained(FIXTURES / name, device="cpu")


def compute_paths(model, texts=ALL_TEXTS):
    """Return each text's topic in each layer, of shape `(num_layers, num_texts)`."""
    columns = assign(model, texts)
    paths = [columns[f"topic_{layer}"] for layer in range(len(model.num_topics_))]
    assert all([topic is None for topic in topics] == columns["is_outlier"] for topics in paths)
    return np.array([[FLAGGED if topic is None else topic for topic in topics] for topics in paths])


def check_tree(model, paths):
    tree, is_assigned = model.tree_, paths[0] != FLAGGED
    layer_proportions = np.hsplit(model.transform(ALL_TEXTS), np.cumsum(model.num_topics_)[:-1])
    np.testing.assert_array_equal(layer_proportions[0].argmax(1)[is_assigned], paths[0, is_assigned])
    for layer, proportions in enumerate(layer_proportions):
        topics, shares = tree.list_topics(layer), model.shares(layer)
        assert set(paths[layer, is_assigned]) <= set(topics)
        np.testing.assert_allclose([shares.sum(), shares[topics].sum(), *proportions[:, topics].sum(1)], 1, atol=1e-5)
        np.testing.assert_allclose(model.topic_word(layer).sum(1), np.isin(range(len(shares)), topics), atol=1e-4)
        if layer > 0:
            parents = model.parents(layer - 1)
            assert set(parents[tree.list_topics(layer - 1)]) == set(topics)
            np.testing.assert_array_equal(parents[paths[layer - 1, is_assigned]], paths[layer, is_assigned])
            np.testing.assert_allclose(np.bincount(parents, model.shares(layer - 1), len(shares)), shares, atol=1e-6)


def apply_random_edit(model, rng, old_paths):
    """Apply an edit and check which rows it moves. Return its type, or None if the tree does not permit it."""
    tree = model.tree_
    edit_type = rng.choice(["merge", "split", "move", "delete"], p=[0.3, 0.35, 0.25, 0.1])
    layer = int(rng.integers(len(tree.layers) - (edit_type == "move")))
    topics = rng.permutation(tree.list_topics(layer))[: rng.integers(2, 4) if edit_type == "merge" else 1]
    parent = rng.choice(tree.list_topics(layer + 1)) if edit_type == "move" else None
    arguments = {"merge": [topics], "split": [topics[0], ALL_TEXTS], "move": [topics[0], parent], "delete": topics}
    try:
        getattr(model, "merge_topics" if edit_type == "merge" else f"{edit_type}_topic")(layer, *arguments[edit_type])
    except InputError:
        assert model.tree_ == tree
        return None
    paths, is_selected = compute_paths(model), np.isin(old_paths[layer], topics)
    expected = old_paths.copy()
    if edit_type == "merge":
        expected[layer, is_selected] = topics[0]
    elif edit_type == "split":
        assert set(paths[layer, is_selected]) == {topics[0], tree.layer_sizes[layer]}
        expected[layer, is_selected] = paths[layer, is_selected]
    elif edit_type == "move":
        expected[layer + 1, is_selected] = parent
    else:
        expected[:, is_selected] = FLAGGED
    if edit_type in ("merge", "move"):
        for index in range(layer + 1 + (edit_type == "move"), len(tree.layers)):
            expected[index, is_selected] = tree.get_parents(index - 1)[expected[index - 1, is_selected]]
    np.testing.assert_array_equal(paths, expected)
    check_tree(model, paths)
    return edit_type


@pytest.fixture(scope="module")
def three_layer_directory(tmp_path_factory):
    settings = {"embedding_size": 16, "hidden_size": 16, "feature_size": 16, "max_steps": 20}
    directory = tmp_path_factory.mktemp("three-layers")
    TopicModel([12, 6, 3], embedding_model=None, device="cpu", settings=settings).fit(TEXTS).save_pretrained(directory)
    return directory


@pytest.mark.parametrize(("name", "seed"), [(None, 0), ("dcetm-1-paper", 4)])
def test_random_edits_move_only_their_rows_and_are_undone_after_reloading(name, seed, three_layer_directory, tmp_path):
    model = TopicModel.from_pretrained(FIXTURES / name if name else three_layer_directory, device="cpu")
    rng, history, edit_types = np.random.default_rng(seed), [(model.tree_, compute_paths(model))], set()
    for step in range(14):
        if edit_type := apply_random_edit(model, rng, history[-1][1]):
            edit_types.add(edit_type)
            history.append((model.tree_, compute_paths(model)))
        if step % 7 == 6:
            model.save_pretrained(tmp_path)
            model = TopicModel.from_pretrained(tmp_path, device="cpu")
    assert len(edit_types) >= 3
    for tree, paths in reversed(history):
        assert model.tree_ == tree
        np.testing.assert_array_equal(compute_paths(model), paths)
        if tree is not history[0][0]:
            model.undo_edit()
    assert model.model_.splitter is None
    with pytest.raises(InputError, match="no edit"):
        model.undo_edit()


def test_merge_adds_proportions_but_attracts_no_row():
    model = load_model()
    expected = model.transform(MIXED_TEXTS, 0)
    old_topics = expected.argmax(1)
    expected[:, 0], expected[:, 1:6] = expected[:, :6].sum(1), 0
    would_move = (expected.argmax(1) == 0) & (old_topics >= 6)
    proportions = model.merge_topics(0, range(6)).transform(MIXED_TEXTS, 0)
    assert would_move.any()
    np.testing.assert_array_equal(proportions.argmax(1), np.where(old_topics < 6, 0, old_topics))
    np.testing.assert_allclose(proportions[~would_move], expected[~would_move], atol=1e-4)


def test_split_recovers_merged_topics_with_their_words_and_shares():
    model = load_model()
    old_topics, old_words = compute_paths(model, TEXTS)[0], model.topics(0, 12)
    model.merge_topics(0, [0, 1, 2]).split_topic(0, 0, iter(TEXTS), num_topics=3)
    topics, shares = compute_paths(model, TEXTS)[0], model.shares(0)
    for part in (0, 12, 13):
        [old_topic] = set(old_topics[topics == part])
        assert len(set(model.topics(0, 12)[part]) & set(old_words[old_topic])) >= 8
        assert shares[part] / shares[0] == pytest.approx(np.sum(topics == part) / np.sum(topics == 0), rel=1e-4)


def test_labels_follow_edits_and_undo_restores_them():
    model = load_model()
    words, parents = model.topics(0, 1), model.parents(0)
    first, second = np.flatnonzero(parents == 0)[:2]
    keys = model.tree_.list_topic_keys()
    model.set_titles({key: f"Title {key}" for key in keys}).set_descriptions(dict.fromkeys(keys, "Description"))
    model.set_phrases({f"0.{first}": words[first], f"0.{second}": words[second]})
    old_tree = model.rename(0, second, "Custom").tree_
    tree = model.merge_topics(0, [first, second]).tree_
    assert tree.custom_names == {f"0.{first}": "Custom"}
    pair, *phrases = tree.phrases[f"0.{first}"]
    assert set(pair.split(" & ")) == set(phrases) == {*words[first], *words[second]}
    assert set(keys) - tree.titles.keys() == set(keys) - tree.descriptions.keys() == {f"0.{first}", f"0.{second}"}
    assert model.set_titles({f"0.{first}": "Merged"}).undo_edit().tree_ == old_tree
    assert "1.0" not in model.delete_topic(0, first).tree_.titles


def test_deleted_rows_get_the_nearest_topic_on_request():
    model = load_model()
    is_deleted = compute_paths(model, TEXTS)[1] == 0
    columns = assign(model.delete_topic(1, 0), TEXTS, assign_outliers=True)
    assert set(columns["topic_1"]) == {1, 2, 3} and np.array(columns["is_outlier"])[is_deleted].all()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model.merge_topics(0, []), "two or more"),
        (lambda model: model.merge_topics(0, [0, 0]), "distinct"),
        (lambda model: model.merge_topics(0, 3), "list of topic indices"),
        (lambda model: model.merge_topics(0, [0, 1]).rename(0, 1, "Name"), "removed topic 0.1"),
        (lambda model: model.move_topic(-1, 0, 0), "broadest"),
        (lambda model: model.move_topic(0, 0, 4), "topic"),
        (lambda model: model.merge_topics(1, range(4)).delete_topic(1, 0), "last of its layer"),
        (lambda model: model.split_topic(0, 0, TEXTS, 1), "num_topics"),
        (lambda model: model.split_topic(0, 0, TEXTS[:30] * 9), "distinct texts"),
        (lambda model: model.split_topic(0, 3, TEXTS).split_topic(0, 0, ["Unknown"]), "None of the 1 texts"),
        (lambda model: model.split_topic(1, 0, TEXTS, 4), "too few children"),
        (lambda model: model.set_titles({"0.12": "Title"}), "no topics"),
    ],
)
def test_failed_group_changes_nothing(edit, message):
    model = load_model()
    tree, config = model.tree_, model.model_.config.to_dict()
    with pytest.raises(InputError, match=message), model.group_edits():
        edit(model)
    assert (model.tree_, model.model_.config.to_dict(), model.model_.splitter) == (tree, config, None)
    with pytest.raises(InputError, match="no edit"):
        model.undo_edit()


@pytest.mark.parametrize(
    "edit",
    [
        {"type": "merge", "layer": 0, "topics": [0, 9]},
        {"type": "split", "layer": 0, "topics": [0, 10**9], "fractions": [0.5, 0.5]},
        {"type": "split", "layer": 0, "topics": [0, 3], "fractions": [0.5, float("nan")]},
        {"type": "move", "layer": 1, "topics": [0], "parents": [0]},
        {"type": "delete", "layer": -1, "topics": [0]},
        {"type": "rotate"},
    ],
)
def test_config_rejects_invalid_edit(edit):
    with pytest.raises(ValueError, match=r"topic|edit|fractions"):
        DcEtmConfig(num_topics=[3, 2], parents=[[0, 0, 1]], edits=[edit])


def test_update_keeps_edits_and_its_topics_keep_their_ids_after_undo(tmp_path):
    model, new_texts = load_model(), make_two_topic_corpus(100)[0]
    unedited_paths = compute_paths(model, TEXTS)
    paths = compute_paths(model.merge_topics(0, [0, 1]).split_topic(0, 0, TEXTS).delete_topic(0, 5), TEXTS)
    model.partial_fit([*new_texts, *TEXTS[:50]]).save_pretrained(tmp_path)
    model = TopicModel.from_pretrained(tmp_path, device="cpu")
    np.testing.assert_array_equal(compute_paths(model, TEXTS), paths)
    check_tree(model, compute_paths(model))
    new_paths = compute_paths(model, new_texts)
    assert np.mean(new_paths[0] >= 13) > 0.9
    model.undo_edit().undo_edit().undo_edit()
    np.testing.assert_array_equal(compute_paths(model, TEXTS), unedited_paths)
    np.testing.assert_array_equal(compute_paths(model, new_texts), new_paths)
    assert 12 not in model.tree_.list_topics(0)


@pytest.fixture(scope="module")
def edited_model():
    model = load_model().merge_topics(0, [3, 5, 7]).split_topic(0, 3, TEXTS).delete_topic(0, 0)
    return model.move_topic(0, 1, 2).merge_topics(1, [1, 0]).rename(0, 12, "Part")


def test_edits_hold_in_pipeline_auto_model_and_card(edited_model, tmp_path):
    edited_model.save_pretrained(tmp_path)
    topics = compute_paths(edited_model, TEXTS)[0]
    results = pipeline("topic-classification", str(tmp_path), device="cpu")(TEXTS, top_k=None)
    assert [result[0]["topic"] if result else FLAGGED for result in results] == topics.tolist()
    assert {len(result) for result in results} == {0, 10}
    model = get_class_from_dynamic_module("modeling_dcetm.DcEtmModel", tmp_path).from_pretrained(tmp_path)
    assert type(model).__module__.startswith("transformers_modules")
    inputs = AutoTokenizer.from_pretrained(tmp_path)(TEXTS, padding=True, return_tensors="pt")
    output = model(**inputs, return_loss=True)
    np.testing.assert_allclose(output.pooler_output.detach(), edited_model.transform(TEXTS), atol=1e-5)
    np.testing.assert_allclose(output.tables[1].detach().T, edited_model.topic_word(1), atol=1e-6)
    assert output.is_deleted.tolist() == (topics == FLAGGED).tolist()
    sampled_ids = model.generate(topic=12, layer=0, length=2000, seed=0)[0]
    assert edited_model.vocabulary_[torch.mode(sampled_ids).values] in edited_model.topics(0, 12)[12]
    assert "| 10, 3 |" in (tmp_path / "README.md").read_text()
    model.train()(**inputs).loss.backward()
    assert model.decoder.topic_embeddings.grad.isfinite().all()


def test_scores_cover_only_existing_topics(edited_model):
    scores = score(edited_model, TEXTS, LABELS)
    assert [layer["topics"] for layer in scores["layers"]] == [10, 3]
    assert np.isfinite([scores["perplexity"], scores["npmi"], scores["nmi"], edited_model.score(TEXTS)]).all()


def test_generator_follows_edited_tree(sentences):
    generator = TopicGenerator.from_pretrained(FIXTURES / "fetlm-3", device="cpu")
    model = TopicModel(4, embedding_model=None, device="cpu", settings={"max_steps": 5}).fit(sentences)
    model.merge_topics(0, [0, 1, 2]).split_topic(0, 0, sentences)
    assert set(synthetic_rows(generator, 6, tree=model, keep_copies=True, seed=0)["topic"]) == {0, 3, 4}
    with pytest.raises(InputError, match=r"removed topic 0\.1"):
        generator.generate(1, topic=1, tree=model, layer=0)


def test_overwrite_protection_counts_edits_that_the_update_source_lacks(tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    model = load_model().delete_topic(0, 0)
    model.save_pretrained(source)
    shutil.copytree(source, output)
    assert (find_user_edits(output), find_user_edits(output, source)) == (["edits of the tree (delete)"], [])
    model.merge_topics(0, [1, 2]).set_titles({"0.1": "Title"}).save_pretrained(output)
    assert find_user_edits(output, source) == ["edits of the tree (merge)", "the titles that a language model wrote"]


def test_push_checks_generated_labels_and_omits_replaced_names(hub):
    model = load_model()
    model.stop_words = ["smith"]
    model.partial_fit(TEXTS[:20])
    for setter, value in [
        (model.set_phrases, ["Smith"]),
        (model.set_titles, "Smith"),
        (model.set_descriptions, "Smith"),
    ]:
        with pytest.raises(InputError, match="Smith"):
            setter({"0.0": value}).push_to_hub("org/model")
        setter({"0.0": None})
    model.rename(0, 0, "Smith").rename(0, 0, "Customer").merge_topics(0, [1, 2]).push_to_hub("org/model")
    files = hub.models["org/model"].get_files()
    assert not any(b"Smith" in content for content in files.values()) and json.loads(files["config.json"])["edits"]
    assert len(TopicModel.from_pretrained("org/model").undo_edit().tree_.list_topics(0)) == 12
