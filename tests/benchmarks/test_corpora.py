import json

import datasets
import pytest
from mock_hub import Repo

from benchmarks.corpora import HUB_DATASETS, CorpusLoader, Split
from benchmarks.synthetic import CORPUS_SHAPES
from topicvae import InputError


def test_a_corpus_loads_from_a_subdirectory_a_path_or_a_file(loader, data_directory):
    directory = data_directory / "tiny"
    train = loader.load_split("tiny")

    assert (len(train), len(loader.load_split("tiny", "test"))) == (120, 40)
    assert set(train.labels) == {"0", "1"}
    assert CorpusLoader().load_split(str(directory)) == train
    assert CorpusLoader(sources={"alias": str(directory / "train.jsonl")}).load_split("alias") == train


def test_a_short_name_loads_its_hub_dataset_with_class_names(hub, monkeypatch):
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # the mock Hub lacks that service
    files = {
        f"{split}.jsonl": json.dumps({"text": f"A {split} text.", "label": 14, "label_text": "sci.space"}).encode()
        for split in ("train", "test")
    }
    hub.datasets[HUB_DATASETS["20ng"]] = Repo()
    hub.datasets[HUB_DATASETS["20ng"]].commit(files)

    assert CorpusLoader().load_split("20ng", "test") == Split(["A test text."], ["sci.space"])


def test_an_unlabeled_corpus_has_a_none_label_for_each_text(tmp_path):
    (tmp_path / "train.txt").write_text("the first sentence\nthe second sentence\n")
    assert CorpusLoader().load_split(str(tmp_path)).labels == [None, None]


def test_a_missing_corpus_or_split_is_rejected_without_a_hub_request(hub, loader):
    with pytest.raises(InputError, match="no subdirectory '20ng'"):
        loader.load_split("20ng")
    with pytest.raises(InputError, match="'r8' has no default Hub dataset"):
        CorpusLoader().load_split("r8")
    with pytest.raises(InputError, match=r"Expected one file named absent\.\*"):
        loader.load_split("tiny", "absent")
    assert not hub.requests


def test_a_synthetic_corpus_is_deterministic_and_has_the_stated_shape():
    loader, shape = CorpusLoader(synthetic=True), CORPUS_SHAPES["ptb"]
    test = loader.load_split("ptb", "test")

    assert test == loader.load_split("ptb", "test")
    assert test != loader.load_split("ptb", "validation")
    assert len(test) == shape.test_size
    assert len(" ".join(test.texts).split()) / len(test) == pytest.approx(shape.mean_length, rel=0.05)
