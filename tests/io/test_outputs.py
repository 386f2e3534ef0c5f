"""Tests of the protection of existing files from `--out`."""

import pytest
from commands import run_cli

from topicvae import InputError
from topicvae.io.outputs import OutputFile


def write_output(path, content, kind="assign", overwrite=False):
    with OutputFile(path, kind, overwrite).replace() as temporary_path:
        temporary_path.write_text(content)


def test_only_an_unedited_output_of_the_same_command_is_replaced(tmp_path):
    path = tmp_path / "rows.csv"
    write_output(path, "first")
    write_output(path, "second")
    with pytest.raises(InputError, match="not an unedited output of `topicvae generate`"):
        write_output(path, "third", "generate")
    path.write_text("edited")
    with pytest.raises(InputError, match="overwrite"):
        write_output(path, "third")
    assert path.read_text() == "edited"
    write_output(path, "third", overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["third"]


def test_file_created_during_the_work_is_preserved(tmp_path):
    output = OutputFile(tmp_path / "rows.csv", "assign", False)
    with pytest.raises(InputError, match="exists"), output.replace() as temporary_path:
        temporary_path.write_text("output")
        output.path.write_text("notes")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["notes"]


def test_unwritable_cache_causes_only_a_later_refusal(tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    write_output(tmp_path / "rows.csv", "first")
    with pytest.raises(InputError, match="exists"):
        write_output(tmp_path / "rows.csv", "second")
    assert (tmp_path / "rows.csv").read_text() == "first"


@pytest.mark.parametrize(("command", "file_name"), [("assign", "budget.xlsx"), ("report", "index.html")])
def test_command_refuses_before_it_loads_the_model(tmp_path, capsys, command, file_name):
    path, link_path = tmp_path / file_name, tmp_path / f"link-{file_name}"
    path.write_text("the user's file")
    link_path.symlink_to(path)
    assert run_cli(command, tmp_path / "absent", tmp_path / "absent.csv", "--out", path) == 1
    assert "replace it with --overwrite" in capsys.readouterr().err
    assert run_cli(command, tmp_path / "absent", link_path, "--out", path, "--overwrite") == 1
    assert "overwrite the input" in capsys.readouterr().err
    assert path.read_text() == "the user's file"
