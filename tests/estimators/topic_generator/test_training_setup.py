"""What a generator is trained with: presets, the KL schedule, length-bucketed batches and word vectors."""

import gzip
import re
from inspect import get_annotations

import numpy as np
import pytest
from synthetic_corpora import make_hierarchical_corpus

from topicvae import FetLmConfig, InputError, TopicGenerator
from topicvae.estimators.topic_generator.presets import (
    ADAPTIVE_SETTINGS,
    CONSTANT_SETTINGS,
    PRESETS,
    FetLmTraining,
    TextSettings,
    compute_adaptive_settings,
    resolve_preset,
)
from topicvae.io.readers import read_word_vectors
from topicvae.metrics import latent_accuracy
from topicvae.text.passages import Passages
from topicvae.training.data import iter_bucketed_batches, shard_batch

PASSAGES = Passages(np.zeros(1000, np.int32), np.arange(0, 1001, 10))


@pytest.mark.parametrize("name", CONSTANT_SETTINGS)
def test_every_adaptive_setting_is_described_and_none_is_also_constant(name):
    adaptive_names = compute_adaptive_settings(name, PASSAGES).keys()
    assert ADAPTIVE_SETTINGS[name].keys() - {"common_tokens", "lexical_size"} == adaptive_names
    assert ADAPTIVE_SETTINGS[name].keys().isdisjoint(CONSTANT_SETTINGS[name])
    if name in PRESETS:
        assert PRESETS[name](PASSAGES).keys() == CONSTANT_SETTINGS[name].keys() | adaptive_names


@pytest.mark.parametrize(("vocab_size", "expected"), [(4096, 0), (4097, 2048)])
def test_the_default_softmax_has_two_levels_only_for_a_large_vocabulary(vocab_size, expected):
    assert resolve_preset("default", {}, PASSAGES, vocab_size=vocab_size)[0].common_tokens == expected
    assert resolve_preset("paper", {}, PASSAGES, vocab_size=vocab_size)[0].common_tokens == FetLmConfig.common_tokens


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, 24), ({"sequence_size": 4}, 3), ({"sequence_size": 1}, 0), ({"lexical_size": 5}, 5)],
)
def test_the_default_lexical_size_follows_the_sequence_size(overrides, expected):
    assert resolve_preset("default", overrides, PASSAGES, vocab_size=100)[0].lexical_size == expected


@pytest.mark.filterwarnings("ignore::topicvae.CollapsedLatentWarning")
def test_lexical_dimensions_are_whitened_and_hold_what_the_topics_omit():
    """Three topics cannot represent 12 fine topics, and the BiLSTM is untrained."""
    texts, labels = make_hierarchical_corpus(400)
    sizes = {"embedding_size": 8, "hidden_size": 8, "encoder_size": 4, "sequence_size": 12, "max_steps": 1}
    generator = TopicGenerator(3, device="cpu", settings=sizes).fit(texts)
    z_topic, z_sequence = generator.latents(texts)
    lexical_means = z_sequence[:, :9]
    assert latent_accuracy(lexical_means[:200], labels[:200], lexical_means[200:], labels[200:])["accuracy"] > 0.9
    assert np.abs(np.corrcoef(z_topic.T, lexical_means.T)[:3, 3:]).max() < 0.1
    # Each mean is scaled by the square root of 1 minus the posterior variance, which depends on the distinct words.
    variances = np.array([1 / (1 + len(set(text.split())) / 60) for text in texts])
    np.testing.assert_allclose(np.cov(lexical_means.T) + variances.mean() * np.eye(9), np.eye(9), atol=0.05)


@pytest.mark.parametrize("settings_class", [TextSettings, FetLmTraining])
def test_every_setting_is_documented(settings_class):
    assert set(re.findall(r"^ +(\w+):", settings_class.__doc__, re.MULTILINE)) == set(get_annotations(settings_class))


def test_the_kl_weight_rises_in_each_cycle():
    settings = FetLmTraining(max_steps=16, batch_size=2, learning_rate=1, kl_cycles=2)
    assert [settings.compute_kl_weight(step) for step in range(16)] == [0, 0.25, 0.5, 0.75, 1, 1, 1, 1] * 2


@pytest.mark.parametrize("row_count", [2, 33, 65, 200])
def test_the_shards_of_bucketed_batches_cover_every_row_in_an_epoch(row_count):
    lengths = np.random.default_rng(0).integers(1, 100, row_count)
    batch_iterators = [iter_bucketed_batches(lengths, 16, 0) for _ in range(2)]
    row_indices = []
    while len(row_indices) < row_count:
        for process_index, batches in enumerate(batch_iterators):
            row_indices.extend(shard_batch(next(batches), process_index, 2))
    assert set(row_indices) == set(range(row_count))


def test_word_vectors_are_read_in_glove_and_word2vec_format(tmp_path):
    content = "cat 1 2\r\n\r\ncat food 7 7\r\ndog 3 4 \r\nbird 5 6\r\n"
    (tmp_path / "glove.txt").write_text(content, encoding="utf-8-sig")
    (tmp_path / "word2vec.vec.gz").write_bytes(gzip.compress(f"4 2\n{content}".encode()))
    for path in tmp_path.iterdir():
        vectors = read_word_vectors(path, {"cat", "dog", "4"})
        assert {word: list(vector) for word, vector in vectors.items()} == {"cat": [1, 2], "dog": [3, 4]}


@pytest.mark.parametrize(
    ("content", "message"), [("cat 1 2\ndog 3\n", "[Ll]ine 2"), ("cat nan 1\n", "[Ll]ine 1"), ("cow 1 2\n", "no word")]
)
def test_invalid_word_vectors_are_rejected(tmp_path, content, message):
    (tmp_path / "glove.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        read_word_vectors(tmp_path / "glove.txt", {"cat", "dog"})
