"""Tests of reading data sets from a mock Hub."""

import csv
import json

import datasets
import pytest
from commands import run_cli
from huggingface_hub import ModelCard
from mock_hub import Repo

from topicvae import InputError, TopicModel, read_table
from topicvae.validation import validate_texts

DATASET_CARD = b"""---
configs:
- {config_name: big, data_files: [{split: train, path: train.jsonl}, {split: test, path: test.jsonl}]}
- {config_name: small, data_files: [{split: train, path: test.jsonl}]}
---
"""


@pytest.fixture
def dataset_id(hub, texts, monkeypatch):
    """Upload a data set with two configurations to the mock Hub, and return its repository ID."""
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # That service is on another host.
    files = {"README.md": DATASET_CARD}
    for file_name, split_texts in {"train.jsonl": texts[:200], "test.jsonl": texts[200:250]}.items():
        files[file_name] = "\n".join(json.dumps({"text": text}) for text in split_texts).encode()
    hub.datasets["org/corpus"] = Repo()
    hub.datasets["org/corpus"].commit(files)
    return "org/corpus"


def test_commands_read_a_dataset_by_id(dataset_id, texts, tmp_path):
    model_path, output_path = tmp_path / "model", tmp_path / "rows.csv"
    assert run_cli("train", "dcetm", dataset_id, "--config", "big", "--test-data", dataset_id, "--out", model_path) == 0
    assert TopicModel.from_pretrained(model_path).topics() == TopicModel().fit(texts[:200]).topics()
    card = ModelCard.load(model_path / "README.md").data
    assert (card.datasets, card.eval_results[0].dataset_split) == ([dataset_id], "test")

    output_path.touch()  # An existing output file is compared with the source, which is not a local path here.
    assert run_cli("assign", model_path, dataset_id, "--config", "big", "--split", "test", "--out", output_path) == 0
    assert [row["text"] for row in csv.DictReader(output_path.read_text().splitlines())] == texts[200:250]


@pytest.mark.usefixtures("dataset_id")
def test_class_labels_are_read_as_their_names(hub, tmp_path):
    label = datasets.ClassLabel(names=["negative", "positive"])
    features = datasets.Features(label=label, tags=datasets.List(label))
    dataset = datasets.Dataset.from_dict({"label": [1, -1, 0], "tags": [[0, 1], [], None]}, features)
    dataset.to_parquet(tmp_path / "train.parquet")
    hub.datasets["org/labeled"] = Repo()
    hub.datasets["org/labeled"].commit({"train.parquet": (tmp_path / "train.parquet").read_bytes()})
    expected = {"label": ["positive", None, "negative"], "tags": [["negative", "positive"], [], None]}
    assert read_table("org/labeled").columns == expected


@pytest.mark.usefixtures("dataset_id")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["org/corpus"], r"\['big', 'small'\]"),
        (["org/corpus", "small", "test"], 'Unknown split "test"'),
        (["org/absent"], "doesn't exist on the Hub"),
        ([__file__, None, "test"], "no config or split"),
    ],
)
def test_invalid_id_config_or_split_raises(arguments, message):
    with pytest.raises(InputError, match=message):
        read_table(*arguments)


@pytest.mark.parametrize("path", ["data/absent", "./org/absent", "org/absent.csv", "org/absent.jsonl.gz", "absent"])
def test_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch, path):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="Check the path"):
        read_table(path)
    assert not hub.requests


def test_dataset_columns_are_accepted_and_whole_datasets_are_rejected(texts):
    reversed_dataset = datasets.Dataset.from_dict({"text": texts}).select(range(99, -1, -1))
    for dataset in (reversed_dataset, reversed_dataset.to_iterable_dataset()):
        assert validate_texts(dataset["text"]) == texts[99::-1]
        with pytest.raises(InputError, match="Pass one column"):
            validate_texts(dataset)
