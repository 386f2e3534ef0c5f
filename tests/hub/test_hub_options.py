"""Tests of the options and layouts that users know from transformers and scikit-learn."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import transformers
from commands import run_cli
from mock_hub import Repo
from released_models import FIXTURES
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import topicvae
from topicvae import InputError, ModelFolderError, TopicGenerator, TopicModel, read_table

FIXTURE = FIXTURES / "dcetm-2"


def add_repo(hub, directory, prefix="", **fields):
    repo = hub.models["org/model"] = Repo(**fields)
    repo.commit({prefix + path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()})
    return repo


def test_gated_repository_is_not_reported_as_missing(hub):
    add_repo(hub, FIXTURE, is_gated=True)
    with pytest.raises(ModelFolderError, match=r"is gated.* Request access"):
        TopicModel.from_pretrained("org/model")


def test_subfolder_is_loaded_from_the_hub_and_from_a_directory(hub):
    add_repo(hub, FIXTURE, prefix="best/")
    expected = TopicModel.from_pretrained(FIXTURES, subfolder="dcetm-2").topics()
    assert TopicModel.from_pretrained("org/model", subfolder="best").topics() == expected
    with pytest.raises(ModelFolderError, match="no model in 'worst'"):
        TopicModel.from_pretrained("org/model", subfolder="worst")


def test_invalid_options_are_not_reported_as_connection_faults(hub, tmp_path):
    add_repo(hub, FIXTURE)
    (tmp_path / "file").touch()
    with pytest.raises(ModelFolderError, match=r"Cannot cache.*`cache_dir`"):
        TopicModel.from_pretrained("org/model", cache_dir=tmp_path / "file")
    with pytest.raises(InputError, match=r"Unknown arguments \['branch'\]"):
        TopicModel.from_pretrained("org/model", branch="main")


def test_sharded_save_is_loaded_and_replaced(hub, tmp_path):
    model = TopicModel.from_pretrained(FIXTURE)
    model.model_.save_pretrained(tmp_path, max_shard_size="10KB")
    model.tokenizer_.save_pretrained(tmp_path)
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 1
    repo = add_repo(hub, tmp_path)
    for source in (tmp_path, "org/model"):
        np.testing.assert_array_equal(TopicModel.from_pretrained(source).topic_word(), model.topic_word())
    shards[0].unlink()
    with pytest.raises(ModelFolderError, match=f"lacks {shards[0].name}"):
        TopicModel.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    model.push_to_hub("org/model")
    for names in (repo.get_files(), [path.name for path in tmp_path.iterdir()]):
        assert [name for name in names if name.startswith("model.") or "-of-" in name] == ["model.safetensors"]


def test_pull_request_leaves_the_branch_unchanged(hub, tmp_path, capsys):
    repo = add_repo(hub, FIXTURE)
    head = repo.branches["main"]
    assert run_cli("push", shutil.copytree(FIXTURE, tmp_path / "model"), "org/model", "--create-pr") == 0
    assert "discussions/1" in capsys.readouterr().err
    assert repo.branches["main"] == head
    card = repo.resolve_revision("refs/pr/1")[1]["README.md"].decode()
    assert f"topicvae {topicvae.__version__} or later" in card
    assert f"transformers {transformers.__version__}" in card


def test_dataset_revision_is_read(hub):
    repo = hub.datasets["org/revised"] = Repo()
    repo.branches["v1"] = repo.commit({"train.jsonl": b'{"text": "old"}\n'})
    repo.commit({"train.jsonl": b'{"text": "new"}\n'})
    assert read_table("org/revised@v1").texts() == ["old"]
    assert read_table("org/revised").texts() == ["new"]


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize("estimator", [TopicModel(2), TopicGenerator(2)], ids=["dcetm", "fetlm"])
def test_scikit_learn_pipeline_returns_frames_and_pickles(estimator, sentences):
    column = pd.Series(sentences[:60], index=range(5, 65))
    pipeline = make_pipeline(estimator, StandardScaler()).set_output(transform="pandas").fit(column)
    frame = pipeline.transform(column)
    assert (list(frame.columns), list(frame.index)) == (["0.0", "0.1"], list(column.index))
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(pipeline)).transform(column), frame)
