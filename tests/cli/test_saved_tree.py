"""The commands that need no data, which import no torch while the directory's topic_tree.json is current."""

import json
import shutil
import subprocess
import sys

import pytest
from commands import run_cli
from forked_processes import run_forked_python
from released_models import FIXTURES

from topicvae import TopicModel, __version__, format_topics, format_tree, read_table, search_topics, topic_sheet
from topicvae.hub.model_directory import read_topic_tree

SCRIPT = """
import json, os, sys, topicvae_cli
for arguments in json.loads(sys.argv[1]):
    try:
        status = topicvae_cli.main(arguments)
    except SystemExit as exit:
        status = exit.code
    assert status == 0
    assert not {"torch", "transformers", "sklearn", "pandas", "scipy"} & sys.modules.keys(), arguments
    assert "TOPICVAE_DEFER_REGISTRATION" not in os.environ
    print("\\0", end="")
"""


def run_without_torch(*commands):
    """Run the commands in one new process, and return the output of each."""
    argv = [sys.executable, "-c", SCRIPT, json.dumps([list(map(str, command)) for command in commands])]
    output = subprocess.run(argv, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout
    return [text.removesuffix("\n") for text in output.split("\0")[:-1]]


@pytest.fixture
def directory(model_directory, tmp_path):
    return shutil.copytree(model_directory, tmp_path / "model")


def test_help_and_topics_import_no_torch(hub, topic_model, directory, generator, generator_directory):
    TopicModel.from_pretrained(directory).push_to_hub("org/model")
    help_text, *outputs = run_without_torch(
        ["--help"],
        ["--version"],
        ["topics", directory],
        ["topics", generator_directory, "--top-n", 3],
        ["topics", "org/model", "--depth", 1, "--top-n", 30],
    )
    assert "train a model" in help_text
    trees = [format_tree(topic_model), format_topics(generator, 3), format_tree(topic_model, 30, 1)]
    assert outputs == [f"topicvae {__version__}", *trees]


def test_edit_search_and_sheet_import_no_torch(directory, tmp_path):
    (tmp_path / "edits.csv").write_text("id,name,merge_into\n#0.4,Four,\n#0.5,,#0.4\n")
    *_, matches, _, _ = run_without_torch(
        ["edit", directory, "--merge", "0.1", "0.2", "--move", "0.3", "1.0", "--rename", "0.1", "One"],
        ["edit", directory, "--delete", "0.1"],
        ["edit", directory, "--undo", "--from", tmp_path / "edits.csv"],
        ["search", directory, "fine1w2 broad0w1"],
        ["topics", directory, "--out", tmp_path / "topics.xlsx"],
        ["edit", directory, "--from", tmp_path / "topics.xlsx"],
    )
    model = TopicModel.from_pretrained(directory)
    assert model.tree_.custom_names == {"0.1": "One", "0.4": "Four"} and len(model.tree_.list_topics(0)) == 10
    rows = search_topics(model, "fine1w2 broad0w1").itertuples(index=False)
    assert matches.splitlines() == [f"0.{topic} ({score:.0%}) {name}" for topic, name, score in rows]
    assert read_table(tmp_path / "topics.xlsx").columns["name"] == topic_sheet(model)["name"].tolist()


def test_assign_and_report_import_no_pretrained_model(directory, texts, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(texts[:50]))
    script = """
import sys, topicvae_cli
assert topicvae_cli.main(["assign", sys.argv[1], "texts.txt", "--out", "topics.csv"]) == 0
assert topicvae_cli.main(["report", sys.argv[1], "texts.txt", "--out", "report.html"]) == 0
assert "topicvae.models.network_dcetm" in sys.modules and "topicvae.models.modeling_utils_topicvae" not in sys.modules
"""
    run_forked_python("-c", script, directory, cwd=tmp_path)


def test_rename_imports_no_torch_and_equals_renaming_in_python(directory, tmp_path):
    TopicModel.from_pretrained(directory).rename(1, 2, "Prix élevés").save_pretrained(tmp_path / "expected")
    assert "[Prix élevés]" in run_without_torch(["rename", directory, "1.2", "Prix élevés"], ["topics", directory])[1]
    assert TopicModel.from_pretrained(directory).names(1)[2] == "Prix élevés"
    assert read_topic_tree(directory) == read_topic_tree(tmp_path / "expected")
    assert run_cli("rename", directory, "1.2", "") == 0
    assert TopicModel.from_pretrained(directory).model_.config.topic_names is None


def test_failed_rename_changes_no_file(directory, generator_directory, capsys):
    before = {path: path.read_bytes() for path in directory.iterdir()}
    for path, topic, message in [(directory, "1.4", "at most 3"), (generator_directory, "0.0", "contains a FET-LM")]:
        assert run_cli("rename", path, topic, "Name") == 1
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


def overwrite_weights(directory):
    model = TopicModel.from_pretrained(directory)
    model.model_.decoder.word_bias.data[model.vocabulary_.index("noise7")] += 30
    model.model_.save_pretrained(directory)  # as the Trainer does


def edit_config(directory):
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"topic_names": {"0.0": "Edited"}}))


def edit_tree(directory):
    path = directory / "topic_tree.json"
    path.write_text(path.read_text().replace("fine1w", "edited"))


def truncate_tree(directory):
    (directory / "topic_tree.json").write_text('{"layers": [')


def delete_tree(directory):
    (directory / "topic_tree.json").unlink()


@pytest.mark.parametrize("invalidate", [overwrite_weights, edit_config, edit_tree, truncate_tree, delete_tree])
def test_unusable_tree_is_rebuilt_from_the_model(directory, invalidate, capsys):
    invalidate(directory)
    assert read_topic_tree(directory) is None
    assert run_cli("topics", directory) == 0
    assert capsys.readouterr().out == format_tree(TopicModel.from_pretrained(directory)) + "\n"
    assert run_cli("rename", directory, "0.1", "Name") == 0
    assert read_topic_tree(directory).get_names(0)[1] == "Name"


def test_more_words_than_the_saved_tree_has_come_from_the_model(topic_model, directory, capsys):
    assert run_cli("topics", directory, "--top-n", 40, "--depth", 1) == 0
    words = {tuple(line.split("] ")[1].split(", ")) for line in capsys.readouterr().out.splitlines()}
    assert words == set(map(tuple, topic_model.topics(-1, 40)))
    assert set(map(len, words)) == {40}


def test_released_tree_file_is_read_and_agrees_with_its_model():
    tree = read_topic_tree(FIXTURES / "dcetm-1-tree")
    model = TopicModel.from_pretrained(FIXTURES / "dcetm-1-tree")
    assert tree.get_parents(0).tolist() == model.parents(0).tolist()
    assert tree.get_names(-1) == model.names(-1)
