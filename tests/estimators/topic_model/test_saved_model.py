"""`SavedTopicModel`, whose results and saved files must equal those of `TopicModel`."""

import json
import shutil

import numpy as np
import pytest
from commands import run_cli
from released_models import FIXTURES

from topicvae import CardInfo, TopicModel
from topicvae.estimators.topic_model.saved_model import SavedTopicModel
from topicvae.hub.model_directory import read_topic_tree
from topicvae.report.topic_search import find_closest_topics


def save_in_current_format(name, directory):
    model = TopicModel.from_pretrained(FIXTURES / name, device="cpu")
    model.model_.config.format_version = 3
    model.save_pretrained(directory, card=CardInfo(dataset="org/data@v1", license="mit", scores={"npmi": 0.5}))
    return model


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("name", ["dcetm-1-paper", "dcetm-2-static", "dcetm-3"])
def test_edits_give_the_same_results_and_files_as_with_the_network(name, tmp_path):
    model, directory = save_in_current_format(name, tmp_path / "actual"), tmp_path / "actual"
    first, second, third = model.tree_.list_topics(0)[:3]
    parent, query = model.parents(0)[third], " ".join(model.topics(0, 2)[first])
    edits = [
        lambda editor: editor.rename(0, second, "Name"),
        lambda editor: editor.merge_topics(0, [first, second]).move_topic(0, first, parent).delete_topic(0, third),
        lambda editor: editor.undo_edit().undo_edit().undo_edit(),
    ]
    for step, edit in enumerate(edits):
        saved_model = edit(SavedTopicModel.open_directory(directory))
        edit(model).save_pretrained(tmp_path / "expected")
        if saved_model.can_save:
            saved_model.save()
            assert read_files(directory) == read_files(tmp_path / "expected")
        else:
            assert name != "dcetm-1-paper" and step == 2  # the others have tied words
        for layer in (0, -1):
            np.testing.assert_allclose(saved_model.topic_word(layer), model.topic_word(layer), rtol=1e-4)
            matches = [pytest.approx(match, abs=1e-5) for match in find_closest_topics(model, query, layer, 2)]
            assert find_closest_topics(saved_model, query, layer, 2) == matches


def test_command_restores_tied_words_and_a_split_topic(tmp_path):
    model = TopicModel.from_pretrained(FIXTURES / "dcetm-3", device="cpu")
    tree = model.tree_
    model.delete_topic(0, 13).save_pretrained(tmp_path)
    assert run_cli("edit", tmp_path, "--undo") == 0 and read_topic_tree(tmp_path) == tree
    assert run_cli("edit", tmp_path, *["--undo"] * 4) == 0
    assert TopicModel.from_pretrained(tmp_path).model_.splitter is None


def test_edited_card_is_kept(tmp_path):
    save_in_current_format("dcetm-2", tmp_path)
    card = tmp_path / "README.md"
    card.write_text(text := card.read_text().replace("## Limits", "My words.\n\n## Limits"))
    SavedTopicModel.open_directory(tmp_path).delete_topic(0, 0).save()
    assert card.read_text() == text


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "topic_model.json"])
def test_corrupt_file_is_reported_and_nothing_is_saved(name, tmp_path, capsys):
    directory = shutil.copytree(FIXTURES / "dcetm-3", tmp_path / "model")
    assert SavedTopicModel.open_directory(directory) is not None
    data = (directory / name).read_bytes()
    (directory / name).write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    files = read_files(directory)
    assert run_cli("edit", directory, "--delete", "0.0") == run_cli("search", directory, "soup") == 1
    assert capsys.readouterr().err.count("Cannot load") == 2
    assert read_files(directory) == files


def test_invalid_state_and_earlier_format_are_left_to_the_estimator(tmp_path):
    assert SavedTopicModel.open_directory(FIXTURES / "dcetm-2") is None
    path = shutil.copytree(FIXTURES / "dcetm-3", tmp_path / "model") / "topic_model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"undo_steps": [{"edit_count": -1}]}))
    assert SavedTopicModel.open_directory(path.parent) is None
