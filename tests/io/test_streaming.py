"""Tests of the code paths for corpora that do not fit in memory, run on small corpora with reduced buffer sizes."""

import gzip
import json
import tempfile
import tracemalloc

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from commands import run_cli
from synthetic_corpora import LAYER_SIZES, make_hierarchical_corpus

from topicvae import InputError, ReadingNote, ScratchError, TopicGenerator, TopicModel, read_table, validation
from topicvae.estimators.topic_model import encoding, fitting, naming
from topicvae.io import decoding, json_formats, layout, spooling, writers
from topicvae.text import vectorizer, word_tokenizer


def reduce_buffer_sizes(monkeypatch, size=2000):
    monkeypatch.setattr(spooling, "BLOCK_SIZE", size // 4)
    monkeypatch.setattr(writers, "ROW_GROUP_SIZE", size // 100)
    monkeypatch.setattr(decoding, "ENCODING_SAMPLE_BYTES", size)
    monkeypatch.setattr(word_tokenizer, "CHARACTER_CHUNK_SIZE", size)
    for module in (vectorizer, json_formats, encoding):
        monkeypatch.setattr(module, "CHARACTER_CHUNK_SIZE", 4 * size)


def write_rows(path, rows):
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress("".join(json.dumps(row, indent=1) + "\n" for row in rows).encode()))
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        writers.write_table(path, {name: [row.get(name) for row in rows] for name in rows[-1]})
    return path


@pytest.mark.usefixtures("short_training")
def test_spooled_fit_equals_in_memory_fit(topic_model, texts, sentences, monkeypatch):
    generator = TopicGenerator(2, device="cpu").fit(sentences)
    reduce_buffer_sizes(monkeypatch)
    spooled_model = TopicModel(LAYER_SIZES, device="cpu").fit(iter(texts))
    assert isinstance(spooled_model.counts(texts).data.base.base, np.memmap)
    torch.testing.assert_close(spooled_model.model_.state_dict(), topic_model.model_.state_dict(), rtol=0, atol=0)
    assert TopicGenerator(2, device="cpu").fit(iter(sentences)).losses_ == generator.losses_


@pytest.mark.usefixtures("short_training")
def test_vocabulary_uses_a_sample_and_training_uses_all_texts(texts, sentences, monkeypatch):
    monkeypatch.setattr(spooling, "MAX_SAMPLE_TEXTS", 150)
    model = TopicModel(LAYER_SIZES).fit([*sorted(texts), ""])
    assert (model.num_texts_, model.num_skipped_) == (len(texts), 1)
    assert {word.split("w")[0] for word in model.vocabulary_} >= {f"fine{topic}" for topic in range(LAYER_SIZES[0])}
    generator = TopicGenerator(2).fit(sentences)
    assert generator.num_passages_ == len(sentences)
    assert {"soup", "comet"} <= set(generator.vocabulary_)


def test_arrow_and_datasets_columns_are_read_in_chunks(topic_model, texts, monkeypatch):
    monkeypatch.setattr(validation, "ROW_CHUNK_SIZE", 7)
    dataset = datasets.Dataset.from_dict({"text": texts[:50]})
    expected = topic_model.transform(texts[:50])
    arrow_column = pa.chunked_array([texts[:20], texts[20:50]])
    for column in (arrow_column, dataset["text"], dataset.to_iterable_dataset()["text"]):
        np.testing.assert_array_equal(topic_model.transform(column), expected)


@pytest.mark.parametrize("file_name", ["a.csv", "a.jsonl.gz", "a.json", "a.parquet"])
def test_assign_output_does_not_depend_on_buffer_sizes(model_directory, texts, tmp_path, monkeypatch, file_name):
    rows = [{"id": index, "text": text if index % 50 else ""} for index, text in enumerate(texts)]
    rows[-1] |= {"id": 0.5, "last_row_only": "é"}
    data_path = write_rows(tmp_path / file_name, rows)
    assert run_cli("assign", model_directory, data_path, "--out", tmp_path / "expected.parquet") == 0
    reduce_buffer_sizes(monkeypatch)
    assert run_cli("assign", model_directory, data_path, "--out", tmp_path / "actual.parquet") == 0

    expected, actual = pq.read_table(tmp_path / "expected.parquet"), pq.read_table(tmp_path / "actual.parquet")
    assert actual.schema == expected.schema
    assert expected["last_row_only"][-1].as_py() == "é"
    for name in expected.column_names:
        assert actual[name].to_pylist() == pytest.approx(expected[name].to_pylist(), abs=2e-4)


@pytest.mark.parametrize("offset", range(8))
def test_utf8_is_detected_when_the_sample_splits_a_character(tmp_path, monkeypatch, offset):
    reduce_buffer_sizes(monkeypatch)
    lines = ["x" * offset] + ["plain"] * 2000 + ["€é"] * 3000
    (tmp_path / "a.txt").write_text("\n".join(lines), "utf-8")
    assert read_table(tmp_path / "a.txt").texts() == lines


def test_code_page_is_detected_after_a_long_ascii_prefix(tmp_path, monkeypatch):
    reduce_buffer_sizes(monkeypatch)
    lines = ["plain"] * 2000 + ["Le café était déjà fermé à côté de l’église, où l’été commençait."] * 200
    (tmp_path / "a.txt").write_text("\n".join(lines), "cp1252")
    with pytest.warns(ReadingNote, match="not UTF-8"):
        assert read_table(tmp_path / "a.txt").texts() == lines


def test_json_error_has_the_line_number_in_a_later_chunk(tmp_path, monkeypatch):
    reduce_buffer_sizes(monkeypatch)
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 900 + '{"text": "a"\n' + '{"text": "a"}\n' * 900)
    with pytest.raises(InputError, match="starts at line 901 is not JSON"):
        read_table(tmp_path / "a.jsonl")


def test_peak_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    reduce_buffer_sizes(monkeypatch, 40_000)
    monkeypatch.setattr(spooling, "MAX_SAMPLE_TEXTS", 200)
    monkeypatch.setattr(fitting, "SAMPLE_SIZE", 200)
    monkeypatch.setattr(naming, "MAX_SAMPLE_CHARACTERS", 100_000)
    monkeypatch.setattr(layout, "ROW_CHUNK_SIZE", 50)
    texts = make_hierarchical_corpus(500, length=300)[0]
    data_path = tmp_path / "a.csv"

    def train_and_assign():
        assert (
            run_cli("train", "dcetm", data_path, "--out", tmp_path / "model", "--num-topics", "4", "--max-steps", "5")
            == 0
        )
        assert run_cli("assign", tmp_path / "model", data_path, "--out", tmp_path / "rows.csv") == 0

    def measure_peak_memory(copy_count):
        data_path.write_text("\n".join(["text", *texts * copy_count]))
        tracemalloc.start()
        try:
            train_and_assign()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    data_path.write_text("\n".join(["text", *texts]))
    train_and_assign()  # The first run triggers the lazy imports, which must not be measured.
    small_corpus_peak, large_corpus_peak = measure_peak_memory(1), measure_peak_memory(8)
    assert large_corpus_peak - small_corpus_peak < data_path.stat().st_size / 10


def test_unwritable_temporary_directory_raises_scratch_error(texts, tmp_path, monkeypatch):
    reduce_buffer_sizes(monkeypatch)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(ScratchError, match="TMPDIR"):
        TopicModel().fit(texts)


def test_text_count_is_checked_before_reading():
    with pytest.raises(InputError, match="100,000,000 texts"):
        TopicModel().fit(range(10**9))
