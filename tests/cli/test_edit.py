"""The `edit` command, and the tables of topics that it applies."""

import shutil

import pandas as pd
import pytest
from commands import run_cli
from released_models import FIXTURES
from synthetic_corpora import make_hierarchical_corpus

from topicvae import InputError, TopicModel
from topicvae.hub.model_directory import read_topic_tree
from topicvae.io.writers import write_table


@pytest.fixture
def model():
    return TopicModel.from_pretrained(FIXTURES / "dcetm-2", device="cpu")


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIXTURES / "dcetm-2", tmp_path / "tree")


def export_table(tree):
    rows = {}
    for layer in range(2):
        for topic in tree.list_topics(layer):
            key, name = f"{layer}.{topic}", tree.get_names(layer)[topic]
            parent = f"1.{tree.get_parents(0)[topic]}" if layer == 0 else None
            rows[key] = [key, layer, topic, name, name, parent, parent, None]
    columns = ["id", "layer", "topic", "name", "exported_name", "parent", "exported_parent", "merge_into"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns, dtype=object)


def test_each_command_is_one_undo_step(directory, tmp_path, capsys):
    write_table(tmp_path / "data.csv", {"text": make_hierarchical_corpus(300)[0]})
    trees = [read_topic_tree(directory)]
    for command, *arguments in [
        ["edit", "--merge", "0.3", "0.10", "--rename", "0.3", "Luggage", "--delete", "0.9"],
        ["rename", "0.3", "Bags"],
        ["edit", "--split", "0.3", "--data", tmp_path / "data.csv", "--move", "0.12", "1.0"],
    ]:
        assert run_cli(command, directory, *arguments) == 0
        trees.append(read_topic_tree(directory))
    output = capsys.readouterr().out
    assert all(text in output for text in [": merged into 0.3", "0.3 Luggage: share", ": removed", ": added, share"])
    assert trees[-1].list_topics(0) == [*range(9), 11, 12] and trees[-1].get_parents(0)[12] == 0
    assert run_cli("edit", directory, "--undo", "--undo") == 0 and read_topic_tree(directory) == trees[1]
    assert run_cli("edit", directory, "--undo") == 0 and read_topic_tree(directory) == trees[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "No edit"),
        (["--undo"], "no edit"),
        (["--split", "0.1"], "--data"),
        (["--merge", "0.1", "1.2"], "one layer"),
        (["--move", "0.1", "0.2"], "in layer 1"),
        (["--merge", "0.1", "0.2", "--delete", "0.2"], "removed topic 0.2"),
    ],
)
def test_failed_command_changes_no_file(arguments, message, directory, capsys):
    contents = {path: path.read_bytes() for path in directory.iterdir()}
    assert run_cli("edit", directory, *arguments) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in directory.iterdir()} == contents


@pytest.mark.parametrize("suffix", [".xlsx", ".csv", ".parquet"])
def test_table_applies_only_its_changes_once(suffix, model, directory, tmp_path, capsys):
    tree = model.rename(0, 1, "One").rename(0, 10, "Ten").tree_
    table, path = export_table(tree), tmp_path / f"topics{suffix}"
    table.loc[["0.1", "0.10", "0.5"], "name"] = "Ten", "One", "=Merged"
    table.loc[["0.5", "0.4"], "merge_into"] = "0.4", "0.3"
    table.loc["0.11", "parent"] = f"1.{(parent := (tree.get_parents(0)[11] + 1) % 4)}"
    write_table(path, table.drop(["0.7"]).sort_values("name").to_dict("list"))
    # The table is stale: it must not revert these edits.
    model.rename(0, 2, "Later").move_topic(0, 0, later_parent := (tree.get_parents(0)[0] + 1) % 4).delete_topic(0, 8)
    model.save_pretrained(directory)
    assert run_cli("edit", directory, "--from", path) == 0
    edited = read_topic_tree(directory)
    assert edited.custom_names == {"0.1": "Ten", "0.10": "One", "0.2": "Later", "0.3": "=Merged"}
    assert edited.list_topics(0) == [0, 1, 2, 3, 6, 7, 9, 10, 11]
    assert edited.get_parents(0)[[0, 11]].tolist() == [later_parent, parent]
    assert run_cli("edit", directory, "--from", path) == 0 and "Nothing has changed" in capsys.readouterr().err
    assert TopicModel.from_pretrained(directory).undo_edit().tree_ == model.tree_


def test_table_may_show_an_earlier_name_but_not_an_earlier_topic_of_its_id(model):
    texts = make_hierarchical_corpus(300)[0]
    table = export_table(model.merge_topics(0, [4, 5]).rename(0, 2, "Old").split_topic(0, 4, texts).tree_)
    table.loc[["0.2", "0.12"], "name"] = "New", "Part"
    model.undo_edit().rename(0, 2, "Later").merge_topics(0, [8, 9]).split_topic(0, 8, texts)
    with pytest.raises(InputError, match=r"0\.12"):
        model.apply_edit_table(table)
    assert model.apply_edit_table(table.loc[["0.2"]]).tree_.custom_names == {"0.2": "New"}


def test_parents_can_swap_all_their_children(model):
    table, parents = export_table(model.tree_), model.parents(0).tolist()
    table["parent"] = table["parent"].replace({"1.0": "1.1", "1.1": "1.0"})
    assert model.apply_edit_table(table).parents(0).tolist() == [{0: 1, 1: 0}.get(index, index) for index in parents]


@pytest.mark.parametrize("dropped_columns", [["exported_name"], ["layer", "topic"]])
def test_other_columns_identify_ids_that_became_numbers(dropped_columns, model, tmp_path):
    table = export_table(model.tree_).astype(dict.fromkeys(["id", "parent", "exported_parent"], float))
    table.loc["0.10", "name"] = "Ten"
    table.drop(columns=dropped_columns).to_csv(tmp_path / "topics.csv", index=False)
    assert model.apply_edit_table(tmp_path / "topics.csv").tree_.custom_names == {"0.10": "Ten"}
    assert not model.model_.config.edits


def test_csv_id_is_ambiguous_unless_it_is_marked_or_quoted_or_the_file_has_trailing_zeros(model, tmp_path):
    (path := tmp_path / "topics.csv").write_text("id,name\n0.1,A\n")
    with pytest.raises(InputError, match=r"#0\.1 or #0\.10"):
        model.apply_edit_table(path)
    for content, name in [
        ("id,name\n#0.1,A\n0.2,B\n", "A"),
        ("id,name\n0.1,C\n0.10,D\n", "C"),
        ('id,name\n"0.1","E"\n', "E"),
    ]:
        path.write_text(content)
        assert model.apply_edit_table(path).names(0)[1] == name


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"id": [0.1], "name": ["A"]}, "ambiguous"),
        ({"id": ["0.2"], "merge_into": [0.1]}, "ambiguous"),
        ({"id": ["0.2"], "layer": [0], "topic": [3], "name": ["A"]}, "give 0.3"),
        ({"id": ["0.2", "0.2"], "name": ["A", "B"]}, "several rows"),
        ({"id": ["0.12"], "name": ["A"]}, "does not have"),
        ({"id": ["01.Feb"], "name": ["A"]}, "topic id"),
        ({"id": ["0.2"], "name": ["A"], "exported_name": ["other words"]}, "another model"),
        ({"id": ["0.2"], "parent": ["0.3"]}, "in layer 1"),
        ({"id": ["1.2"], "parent": ["1.3"]}, "broadest"),
        ({"id": ["0.2", "0.3"], "merge_into": ["0.3", "0.2"]}, "cycle"),
        ({"id": ["0.2", "0.3", "0.4"], "name": ["A", "A", None], "merge_into": [None, None, "0.5"]}, "already called"),
        ({"text": ["A review"]}, "needs the column"),
    ],
)
def test_invalid_table_changes_nothing(table, message, model):
    tree = model.tree_
    with pytest.raises(InputError, match=message):
        model.apply_edit_table(table)
    assert model.tree_ == tree
