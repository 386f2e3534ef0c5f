"""Saving and loading of model directories."""

import json
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from topicvae import ModelFolderError, TopicModel, TrainingError
from topicvae.hub.model_directory import REQUIRED_FILES


@pytest.fixture
def directory(model_directory, tmp_path):
    return shutil.copytree(model_directory, tmp_path / "tree")


@pytest.fixture(scope="module")
def other_model(texts):
    return TopicModel(3).fit(texts[:100])


def read_files(directory):
    return {path.name: path.is_file() and path.read_bytes() for path in directory.iterdir()}


def edit_json(path, mutate):
    data = json.loads(path.read_text())
    mutate(data)
    path.write_text(json.dumps(data))


def test_save_and_load_round_trip(topic_model, model_directory, texts):
    loaded = TopicModel.from_pretrained(model_directory, device="cpu")
    np.testing.assert_array_equal(loaded.transform(texts), topic_model.transform(texts))
    np.testing.assert_array_equal(loaded.parents(0), topic_model.parents(0))
    assert loaded.topics(0) == topic_model.topics(0)
    names = {name for name in vars(topic_model) if not name.startswith("_")} - {"model_", "tokenizer_"}
    assert {name: vars(loaded)[name] for name in names} == {name: vars(topic_model)[name] for name in names}


def test_saved_files_contain_no_local_path(model_directory, tmp_path):
    TopicModel.from_pretrained(model_directory).save_pretrained(tmp_path)
    assert not [name for name, data in read_files(tmp_path).items() if str(model_directory.parent).encode() in data]


def test_numpy_parameters_are_serializable(texts, tmp_path):
    TopicModel(np.array([4, 2]), seed=np.int64(1), settings={"overlap": np.float32(1)}).fit(texts).save_pretrained(
        tmp_path
    )
    assert TopicModel.from_pretrained(tmp_path).num_topics == [4, 2]


@pytest.mark.parametrize("name", ["absent", "./absent", "a/b/c"])
def test_missing_directory_is_reported(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelFolderError, match=f"no model directory {name}. Pass the directory"):
        TopicModel.from_pretrained(name)


@pytest.mark.parametrize("name", REQUIRED_FILES)
def test_missing_file_is_reported(directory, name):
    (directory / name).unlink()
    with pytest.raises(ModelFolderError, match=f"lacks {name}. Copy"):
        TopicModel.from_pretrained(directory)


@pytest.mark.parametrize("name", [*REQUIRED_FILES, "topic_model.json"])
def test_truncated_file_is_rejected(directory, name):
    data = (directory / name).read_bytes()
    (directory / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(ModelFolderError, match=r"(?s)Cannot load .* Copy"):
        TopicModel.from_pretrained(directory)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda weights: weights.pop("decoder.word_bias"), "does not match"),
        (lambda weights: weights["decoder.word_bias"].fill_(torch.nan), "not finite"),
        (lambda weights: weights.update({"decoder.word_bias": torch.zeros(3, 1)}), "does not match"),
    ],
)
def test_corrupt_weights_are_rejected(directory, corrupt, message):
    weights = {name: value.clone() for name, value in load_file(directory / "model.safetensors").items()}
    corrupt(weights)
    save_file(weights, directory / "model.safetensors")
    with pytest.raises(ModelFolderError, match=message):
        TopicModel.from_pretrained(directory)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("format_version", 9, "Upgrade"),
        ("model_type", "x", "not a dc"),
        ("transformers_weights", "adapter_model.bin", "other weights"),
    ],
)
def test_unsupported_config_is_rejected(directory, field, value, message):
    edit_json(directory / "config.json", lambda config: config.update({field: value}))
    with pytest.raises(ModelFolderError, match=message):
        TopicModel.from_pretrained(directory)


def test_mismatched_tokenizer_is_rejected(directory):
    def swap_token_ids(tokenizer):
        ids = tokenizer["model"]["vocab"]
        ids["noise1"], ids["noise2"] = ids["noise2"], ids["noise1"]

    edit_json(directory / "tokenizer.json", swap_token_ids)
    with pytest.raises(ModelFolderError, match="not the one that the model was trained on"):
        TopicModel.from_pretrained(directory)


def test_overwriting_a_model_keeps_unrelated_files(other_model, directory):
    (directory / "notes.txt").write_text("mine")
    before = read_files(directory)
    other_model.save_pretrained(directory)
    assert TopicModel.from_pretrained(directory).num_topics_ == [3]
    assert read_files(directory).keys() == before.keys()


def test_save_rejects_directory_of_another_program(topic_model, tmp_path):
    (tmp_path / "config.json").write_text('{"theme": "dark"}')
    with pytest.raises(ModelFolderError, match="would overwrite"):
        topic_model.save_pretrained(tmp_path)
    with pytest.raises(ModelFolderError, match="is a file"):
        topic_model.save_pretrained(tmp_path / "config.json" / "tree")
    assert read_files(tmp_path) == {"config.json": b'{"theme": "dark"}'}


def test_non_finite_weights_are_not_saved(model_directory, directory):
    before, model = read_files(directory), TopicModel.from_pretrained(model_directory)
    model.model_.decoder.word_bias.data = torch.full_like(model.model_.decoder.word_bias, torch.inf)
    with pytest.raises(TrainingError, match="nothing was saved"):
        model.save_pretrained(directory)
    assert read_files(directory) == before


def test_full_disk_leaves_directory_unchanged(other_model, directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    before = read_files(directory)
    monkeypatch.setattr(other_model.tokenizer_, "save_pretrained", raise_disk_full)
    for target in (directory, directory / "new"):
        with pytest.raises(ModelFolderError, match="No space left"):
            other_model.save_pretrained(target)
    assert read_files(directory) == before


def test_interrupted_save_without_links_leaves_directory_unchanged(other_model, directory, monkeypatch):
    def raise_unsupported(*_, **__):
        raise OSError(95, "Operation not supported")

    monkeypatch.setattr(Path, "symlink_to", raise_unsupported)
    before, replace = read_files(directory), Path.replace
    for interrupted_move in [1, len(before), len(before) + 1, 2 * len(before)]:  # out, then in
        move_indices = count()

        def replace_or_interrupt(self, target, move_indices=move_indices, interrupted_move=interrupted_move):
            if next(move_indices) == interrupted_move:
                raise KeyboardInterrupt
            return replace(self, target)

        monkeypatch.setattr(Path, "replace", replace_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            other_model.save_pretrained(directory)
        assert read_files(directory) == before
    other_model.save_pretrained(directory)
    assert TopicModel.from_pretrained(directory).num_topics_ == [3]
    assert read_files(directory).keys() == before.keys()


def test_word_matrices_are_saved_losslessly_as_float16_with_default_permissions(topic_model, model_directory):
    stored = load_file(model_directory / "model.safetensors")
    assert stored["decoder.word_embeddings"].dtype == stored["encoder.reader.projection"].dtype == torch.float16
    torch.testing.assert_close(
        AutoModel.from_pretrained(model_directory).state_dict(), topic_model.model_.state_dict(), atol=0, rtol=0
    )
    assert len({path.stat().st_mode for path in model_directory.iterdir()}) == 1
