"""`train`, `demo` and `update` replace only their own unedited output, unless --overwrite is given."""

import shutil

import pytest
from commands import run_cli
from released_models import FIXTURES
from synthetic_corpora import make_two_topic_corpus
from transformers import AutoModel

from topicvae import TopicModel
from topicvae.hub.user_edits import find_user_edits


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_refused(arguments, directory, message, capsys):
    """The commands name a missing data file, so a refusal with `message` precedes reading it."""
    before = read_files(directory)
    assert run_cli(*arguments, "--out", directory) == 1
    error = capsys.readouterr().err
    assert message in error and "--overwrite" in error
    assert read_files(directory) == before


@pytest.fixture
def data_path(tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(make_two_topic_corpus(40)[0]))
    return tmp_path / "data.txt"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIXTURES / "dcetm-2", tmp_path / "model")


def test_train_replaces_only_an_unedited_model(directory, data_path, capsys):
    train = ["train", "dcetm", data_path, "--out", directory, "--num-topics", 2, "--seed-words", "Food: soup"]
    assert run_cli(*train) == 0
    assert find_user_edits(directory) == []  # the name comes from training
    assert_refused(["demo"], directory, "that `demo` did not train", capsys)
    assert run_cli("rename", directory, "0.1", "Astronomy") == 0
    assert_refused(["train", "dcetm", "absent.txt"], directory, "the topic names ['Astronomy']", capsys)
    assert run_cli(*train, "--overwrite") == 0
    assert "Astronomy" not in TopicModel.from_pretrained(directory).names()


def test_name_given_during_training_is_kept(directory, data_path, monkeypatch, capsys):
    monkeypatch.setattr(TopicModel, "fit", lambda *_, **__: run_cli("rename", directory, "0.1", "Late"))
    assert run_cli("train", "dcetm", data_path, "--out", directory) == 1
    assert "['Late']" in capsys.readouterr().err


def test_fine_tuned_weights_are_an_edit(directory, capsys):
    model = AutoModel.from_pretrained(FIXTURES / "dcetm-2")
    model.decoder.word_bias.data += 1
    model.save_pretrained(directory)
    assert_refused(["train", "dcetm", "absent.txt"], directory, "fine-tuned weights", capsys)
    assert run_cli("rename", directory, "0.1", "") == 0  # saves the whole model again
    assert find_user_edits(directory) == ["fine-tuned weights"]


def test_update_replaces_only_its_own_output(directory, data_path, tmp_path, capsys):
    output, refused_update = tmp_path / "updated", ["update", directory, "absent.txt"]
    for _ in range(2):
        assert run_cli("update", directory, data_path, "--out", output) == 0
    assert_refused(["train", "dcetm", "absent.txt"], output, "that an update added", capsys)
    assert run_cli("rename", output, "0.0", "Mine") == 0
    assert_refused(refused_update, output, "['Mine']", capsys)
    assert run_cli("update", output, data_path, "--out", output) == 0
    assert_refused(refused_update, output, "that an update added", capsys)
    unrelated = shutil.copytree(FIXTURES / "dcetm-1", tmp_path / "unrelated")
    assert_refused(refused_update, unrelated, "not an update of this one", capsys)


def test_overwriting_a_generator_leaves_none_of_its_files(directory, data_path, tmp_path, capsys):
    generator = shutil.copytree(FIXTURES / "fetlm-3", tmp_path / "generator")
    (generator / "modeling_fetlm.py").touch()
    assert_refused(["update", directory, "absent.txt"], generator, "'fetlm' model", capsys)
    assert run_cli("update", directory, data_path, "--out", generator, "--overwrite") == 0
    stale_files = {"fingerprints.safetensors", "generation_config.json", "topic_generator.json", "modeling_fetlm.py"}
    assert read_files(generator).keys() & {*stale_files, "expected.json"} == {"expected.json"}


def test_only_the_edited_fixture_has_edits():
    assert [path.name for path in FIXTURES.iterdir() if find_user_edits(path)] == ["dcetm-3"]


def test_demo_does_not_export_over_a_users_table(tmp_path, capsys):
    (tmp_path / "mine.csv").write_text("text\nmine\n")
    assert run_cli("demo", "--save-data", tmp_path / "mine.csv") == 1
    assert "--overwrite" in capsys.readouterr().err
