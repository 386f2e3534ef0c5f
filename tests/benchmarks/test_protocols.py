import numpy as np
import pytest

from benchmarks.baselines import compute_scipy_npmi
from benchmarks.corpora import CorpusLoader, Split
from benchmarks.dcetm_paper import LikelihoodCallback, standardize_in_batches
from benchmarks.generator_protocol import compute_text_statistics
from benchmarks.measurement import ThroughputCallback
from benchmarks.topic_protocol import BagOfWordsCorpus, build_vocabulary, load_bag_of_words, load_development_corpus
from topicvae import TopicModel, metrics


@pytest.fixture(scope="module")
def corpus(loader):
    return load_bag_of_words(loader, "tiny")


def test_the_vocabulary_excludes_stop_words_and_short_rare_or_frequent_words():
    texts = ["Zebra apple the ox 1984 frequent"] * 2 + ["zebra rare frequent", "frequent", "", ""]
    assert build_vocabulary(texts, min_document_count=2) == ["apple", "zebra"]
    assert build_vocabulary(texts, min_document_count=2, max_size=1) == ["zebra"]


def test_a_vocabulary_file_replaces_the_derived_vocabulary(data_directory, corpus, tmp_path):
    path = tmp_path / "vocabulary.txt"
    path.write_text("\n".join(corpus.vocabulary[:30]))
    loader = CorpusLoader(data_directory, vocabulary_files={"tiny": str(path)})
    assert load_bag_of_words(loader, "tiny").vocabulary == corpus.vocabulary[:30]


def test_a_text_without_vocabulary_words_is_dropped_with_its_label():
    split = Split(["Apple, pear!", "pear", "apple apple"], ["a", "b", "c"])
    assert BagOfWordsCorpus.from_splits(["apple"], split, split).test == Split(["apple", "apple apple"], ["a", "c"])


def test_the_development_corpus_partitions_the_training_split(loader, corpus):
    development = load_development_corpus(loader, "tiny")
    assert len(development.train) + len(development.test) == len(corpus.train)
    assert len(development.test) / len(corpus.train) == pytest.approx(0.25, abs=0.1)


def test_the_completion_split_partitions_the_tokens(corpus):
    observed_texts, held_out_counts = corpus.split_for_completion(corpus.test.texts)
    total_counts = corpus.count_words(observed_texts) + held_out_counts
    np.testing.assert_array_equal(total_counts.toarray(), corpus.count_words(corpus.test.texts).toarray())


def test_the_npmi_baseline_agrees_with_the_library(corpus):
    topics = [corpus.vocabulary[:10], corpus.vocabulary[-10:]]
    expected = metrics.npmi(topics, corpus.train.texts)["npmi_by_topic"]
    assert compute_scipy_npmi(topics, corpus.train.texts) == pytest.approx(expected)


def test_text_statistics_count_repeated_and_copied_ngrams():
    copied_text = "a b c d e f g h"
    statistics = compute_text_statistics([copied_text, "x x x x x x x x"], [copied_text])
    assert statistics == pytest.approx(
        {"mean_word_count": 8, "repeated_bigrams": 3 / 7, "distinct_bigrams": 8 / 14, "copied_8grams": 0.5}
    )


def test_z_scores_do_not_depend_on_the_scale_of_a_topic():
    theta = np.random.default_rng(0).gamma(1.0, size=(450, 3)) * [1, 100, 0]
    z_scores = standardize_in_batches(theta)
    np.testing.assert_allclose([z_scores.mean(axis=0), z_scores.std(axis=0)], [[0, 0, 0], [1, 1, 0]], atol=1e-9)
    assert np.corrcoef(theta[:, 1], z_scores[:, 1])[0, 1] > 0.9


def test_callbacks_observe_training_without_changing_it(corpus):
    counts = corpus.count_words(corpus.train.texts)
    settings = {"max_steps": 4, "batch_size": len(corpus.train), "tree_start": False, "learning_rate": 0.01}
    model = TopicModel([4, 2], preset="paper", vocabulary=corpus.vocabulary, device="cpu", settings=settings)
    expected = model.fit(corpus.train.texts).transform(corpus.test.texts)
    likelihood, throughput = LikelihoodCallback(counts, interval=2), ThroughputCallback(warmup_steps=1, max_steps=4)

    model.fit(corpus.train.texts, callbacks=[likelihood, throughput])

    np.testing.assert_array_equal(model.transform(corpus.test.texts), expected)
    # After four steps, each layer is still close to the uniform distribution.
    np.testing.assert_allclose(likelihood.curve, np.full((2, 2), -np.log(len(corpus.vocabulary))), rtol=0.05)
    assert throughput.step_count == 3
    assert (throughput.row_count, throughput.token_count) == (3 * len(corpus.train), 3 * counts.sum())
    assert throughput.seconds > 0
