import json

import pytest

from benchmarks.corpora import CorpusLoader
from benchmarks.synthetic import CorpusShape, generate_corpus

TINY_SHAPE = CorpusShape(
    train_size=120, test_size=40, vocabulary_size=160, mean_length=20, label_count=2, zipf_offset=100
)


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    """Create a directory with the labeled corpus "tiny"."""
    directory = tmp_path_factory.mktemp("data")
    (directory / "tiny").mkdir()
    for split in ("train", "validation", "test"):
        texts, labels = generate_corpus(TINY_SHAPE, split)
        lines = [json.dumps({"text": text, "label": label}) for text, label in zip(texts, labels, strict=True)]
        (directory / "tiny" / f"{split}.jsonl").write_text("\n".join(lines))
    return directory


@pytest.fixture(scope="session")
def loader(data_directory):
    return CorpusLoader(data_directory)
