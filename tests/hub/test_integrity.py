"""Killed and concurrent saves, corrupt weights, and sizes that would exhaust memory or time."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from commands import run_cli
from released_models import FIXTURES, get_estimator_class
from synthetic_corpora import make_two_topic_corpus
from transformers import AutoModel, AutoTokenizer, PreTrainedModel

from topicvae import ModelFolderError, TopicModel
from topicvae.cli import edit
from topicvae.hub.model_directory import read_topic_tree

ARCHITECTURES = ["dcetm-2", "fetlm-3"]


def copy_fixture(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


def read_visible_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*") if path.is_file()}


def edit_json(path, fields):
    data = json.loads(path.read_text())
    for name, value in fields.items():
        data[name] = data[name] | value if isinstance(value, dict) else value
    path.write_text(json.dumps(data))


def zero_second_half(directory):
    data = (directory / "model.safetensors").read_bytes()
    (directory / "model.safetensors").write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize("operation", ["save", "rename"])
def test_directory_is_the_old_or_the_new_model_before_every_file_operation(operation, tmp_path, monkeypatch):
    """SIGKILL runs no cleanup, so it leaves the directory as it was before some system call."""
    directory, model = copy_fixture("dcetm-2", tmp_path), TopicModel.from_pretrained(FIXTURES / "dcetm-2-static")
    (directory / "weibull_dcetm.py").write_text("# an earlier release's module")
    old_files, states = read_visible_files(directory), []

    def observe(function):
        def record_state(*args, **kwargs):
            states.append(read_visible_files(directory))
            if (directory / "config.json").is_symlink() and states[-1] != old_files and not killed.exists():
                monkeypatch.setattr(os, "symlink", symlink)
                shutil.copytree(directory, killed, symlinks=True)
            return function(*args, **kwargs)

        return record_state

    killed, symlink = tmp_path / "killed", os.symlink
    for name in ("replace", "rename", "unlink", "link", "symlink", "rmdir"):
        monkeypatch.setattr(os, name, observe(getattr(os, name)))
    if operation == "save":
        model.save_pretrained(directory)
    else:
        assert run_cli("rename", directory, "0.1", "Mine") == 0
    monkeypatch.undo()
    new_files = read_visible_files(directory)
    assert ("weibull_dcetm.py" in new_files) == (operation == "rename")
    assert old_files in states and new_files in states
    assert all(state in (old_files, new_files) for state in states)

    assert read_topic_tree(killed) == read_topic_tree(directory) is not None
    assert AutoModel.from_pretrained(killed).config.num_topics == TopicModel.from_pretrained(killed).num_topics_
    AutoTokenizer.from_pretrained(killed)
    assert run_cli("rename", killed, "0.0", "Next") == 0
    assert {path.name for path in killed.iterdir() if not path.is_symlink()} == new_files.keys()


def test_simultaneous_renames_keep_both_names(tmp_path, monkeypatch):
    directory, barrier = copy_fixture("dcetm-2", tmp_path), threading.Barrier(2, timeout=0.3)

    def read_and_wait(directory):
        tree = read_topic_tree(directory)
        with suppress(threading.BrokenBarrierError):  # the lock keeps the other thread from arriving
            barrier.wait()
        return tree

    monkeypatch.setattr(edit, "read_topic_tree", read_and_wait)
    arguments = [edit.Namespace(model=directory, topic=(0, topic), name=f"Name {topic}") for topic in range(2)]
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(edit.run_rename, arguments))
    assert read_topic_tree(directory).custom_names == {"0.0": "Name 0", "0.1": "Name 1"}


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("writer", ["earlier release", "estimator", "model"])
def test_zeroed_weights_are_rejected(name, writer, tmp_path):
    directory, estimator_class = copy_fixture(name, tmp_path), get_estimator_class(name)
    if writer != "earlier release":
        estimator = estimator_class.from_pretrained(FIXTURES / name)
        (estimator if writer == "estimator" else estimator.model_).save_pretrained(directory)
    zero_second_half(directory)
    with pytest.raises(ModelFolderError, match="is corrupt"):
        estimator_class.from_pretrained(directory)
    if writer != "earlier release":
        with pytest.raises(ValueError, match="is corrupt"):
            AutoModel.from_pretrained(directory)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_weights_that_transformers_overwrote_are_accepted(name, tmp_path):
    directory, model = copy_fixture(name, tmp_path), AutoModel.from_pretrained(FIXTURES / name)
    for save in (PreTrainedModel.save_pretrained, type(model).save_pretrained):  # without and with a checksum
        next(model.parameters()).data += 1
        save(model, directory)
        loaded = get_estimator_class(name).from_pretrained(directory, device="cpu")
        assert next(loaded.model_.parameters()).equal(next(model.parameters()))


def test_saving_an_earlier_model_again_keeps_the_digest_that_its_card_refers_to(tmp_path):
    TopicModel.from_pretrained(FIXTURES / "dcetm-2").save_pretrained(tmp_path)
    states = [json.loads((path / "topic_model.json").read_text()) for path in (FIXTURES / "dcetm-2", tmp_path)]
    assert states[0]["card_weights"] == states[1]["card_weights"]


def test_update_without_the_estimator_file_adds_no_stop_words(tmp_path):
    directory, texts = copy_fixture("dcetm-2", tmp_path), make_two_topic_corpus(100)[0]
    (directory / "topic_model.json").unlink()
    vocabulary = set(TopicModel.from_pretrained(directory).partial_fit(texts).vocabulary_)
    assert "soup" in vocabulary
    assert not {"the", "and", "was", "is"} & vocabulary


@pytest.mark.parametrize(
    ("name", "file_name", "fields", "message"),
    [
        ("dcetm-2", "config.json", {"refine_steps": 10**9}, "`refine_steps` must be"),
        ("dcetm-2", "config.json", {"draws": 10**6}, "`draws` must be"),
        ("dcetm-2", "config.json", {"num_topics": [1] * 500, "parents": None}, "at most 32 layers"),
        ("dcetm-2", "config.json", {"num_labels": 10**5}, "`num_labels` must be"),
        ("dcetm-2", "config.json", {"vocab_size": 3_000_000}, "`vocab_size` must be"),
        ("dcetm-1", "config.json", {"vocab_size": 2 * 10**9, "embedding_size": 10**6}, "does not match"),
        ("dcetm-2", "config.json", {"prototype_count": 2 * 10**9, "feature_size": 10**6}, "does not match"),
        ("dcetm-2", "topic_model.json", {"num_texts_": 10**400}, "`num_texts_` must be"),
        ("fetlm-3", "config.json", {"hidden_size": 10**7}, "does not match"),
        ("fetlm-3", "config.json", {"passage_tokens": 10**9}, "`passage_tokens` must be"),
        ("fetlm-3", "config.json", {"bos_token_id": 10**6}, "`bos_token_id` must be"),
        ("fetlm-2-llama", "config.json", {"base_config": {"num_hidden_layers": 2000}}, "`num_hidden_layers` must"),
        ("fetlm-2-llama", "config.json", {"base_config": {"intermediate_size": 10**12}}, "does not match"),
        ("fetlm-3", "generation_config.json", {"max_new_tokens": 10**9}, "`max_new_tokens` must be"),
        ("fetlm-3", "generation_config.json", {"num_beams": 10**9}, "`num_beams` must be"),
        ("fetlm-3", "generation_config.json", {"suppress_tokens": [10**9]}, "`suppress_tokens` must be"),
    ],
)
def test_excessive_size_is_rejected_before_allocation(name, file_name, fields, message, tmp_path):
    directory = copy_fixture(name, tmp_path)
    edit_json(directory / file_name, fields)
    with pytest.raises(ModelFolderError, match=message):
        get_estimator_class(name).from_pretrained(directory)
