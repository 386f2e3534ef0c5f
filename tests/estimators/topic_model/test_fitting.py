"""`TopicModel.fit`: recovery of known topics, determinism, degenerate corpora, presets and invalid input."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from synthetic_corpora import (
    CHILDREN_PER_TOPIC,
    LAYER_SIZES,
    get_broad_topic_words,
    get_fine_topic_words,
    make_hierarchical_corpus,
)

from topicvae import InputError, TopicModel, TrainingError, format_tree
from topicvae.estimators.topic_model import fitting, presets
from topicvae.estimators.topic_model.hierarchy import choose_layer_sizes

THREE_TEXTS = ["cats chase small mice", "stocks fell sharply today", "rain floods northern towns"]
VERY_LONG_TEXT = "broad0w1 noise3 " * 100_000

parametrize_presets = pytest.mark.parametrize(
    "options",
    [{"settings": {"max_steps": 10}}, {"preset": "paper", "settings": {"max_steps": 5}}],
    ids=["default", "paper"],
)


def assert_valid_distributions(model, texts):
    for layer, size in enumerate(model.num_topics_):
        proportions = model.transform(texts, layer=layer)
        assert proportions.shape == (len(texts), size)
        assert (proportions >= 0).all()
        np.testing.assert_allclose(proportions.sum(1), 1, atol=1e-5)
        np.testing.assert_allclose(model.topic_word(layer).sum(1), 1, atol=1e-4)


def assert_topics_match_labels(model, layer, texts, labels):
    """Assert that each label has a distinct topic to which nearly all its texts belong, and return those topics."""
    predicted = model.transform(texts, layer=layer).argmax(1)
    topics = np.array([np.bincount(predicted[labels == label]).argmax() for label in range(labels.max() + 1)])
    assert len(set(topics)) == len(topics)
    assert (topics[labels] == predicted).mean() > 0.95
    return topics


def compute_purity(predicted, labels):
    return sum(np.bincount(labels[predicted == topic]).max() for topic in set(predicted)) / len(labels)


@pytest.fixture(scope="module")
def held_out_corpus():
    return make_hierarchical_corpus(300, seed=99)


@pytest.mark.parametrize("seed", [0, 1])
def test_default_preset_recovers_the_synthetic_hierarchy(held_out_corpus, seed):
    model = TopicModel(LAYER_SIZES, seed=seed).fit(make_hierarchical_corpus(seed=seed)[0])
    texts, labels = held_out_corpus
    fine_topics = assert_topics_match_labels(model, 0, texts, labels)
    broad_topics = assert_topics_match_labels(model, 1, texts, labels // CHILDREN_PER_TOPIC)
    assert list(model.parents(0)[fine_topics]) == list(np.repeat(broad_topics, CHILDREN_PER_TOPIC))
    for label, topic in enumerate(fine_topics):
        assert len(set(model.topics(0)[topic]) & set(get_fine_topic_words(label))) >= 7
    for label, topic in enumerate(broad_topics):
        assert len(set(model.topics(1)[topic]) & set(get_broad_topic_words(label))) >= 7


@pytest.mark.parametrize("variant", ["alpha", "beta"])
def test_paper_preset_recovers_the_broad_topics_from_random_weights(texts, held_out_corpus, variant):
    held_out_texts, labels = held_out_corpus
    settings = {"max_steps": 100, "hidden_size": 64, "variant": variant}
    model = TopicModel([24, 12], preset="paper", settings=settings).fit(texts)
    assert model.model_.config.encoder == "counts"
    assert all(parameter.requires_grad for parameter in model.model_.parameters())
    for layer in (0, 1):
        assert (
            compute_purity(model.transform(held_out_texts, layer=layer).argmax(1), labels // CHILDREN_PER_TOPIC) > 0.9
        )


def test_default_preset_trains_every_parameter(topic_model, texts):
    initial = TopicModel(LAYER_SIZES, device="cpu", settings={"max_steps": 0}).fit(texts).model_.state_dict()
    assert not [name for name, value in topic_model.model_.named_parameters() if value.equal(initial[name])]
    assert topic_model.losses_[-1] < topic_model.losses_[0]


@pytest.mark.parametrize("changes", [{}, {"warm_start": False}, {"embedding_size": 3}])
def test_only_identity_topic_embeddings_are_frozen(texts, changes):
    initial, trained = (
        TopicModel(4, settings={"freeze_identity": True, "max_steps": step_count, **changes}).fit(texts[:50]).model_
        for step_count in (0, 2)
    )
    assert trained.decoder.topic_embeddings.equal(initial.decoder.topic_embeddings) == (not changes)
    assert all(parameter.requires_grad for parameter in trained.parameters())


@parametrize_presets
def test_seed_determines_the_model_and_global_rng_is_unchanged(texts, options):
    rng_state = torch.get_rng_state()
    first, second, other = (
        TopicModel(LAYER_SIZES, seed=seed, device="cpu", **options).fit(texts) for seed in (3, 3, 4)
    )
    assert torch.get_rng_state().equal(rng_state)
    np.testing.assert_array_equal(first.topic_word(0), second.topic_word(0))
    np.testing.assert_array_equal(first.transform(texts), second.transform(texts))
    assert not np.array_equal(first.topic_word(0), other.topic_word(0))


@pytest.mark.filterwarnings("ignore::topicvae.NoKnownWordsWarning")
@parametrize_presets
class TestDegenerateCorpora:
    def test_unusual_texts_in_a_normal_corpus(self, texts, options):
        unusual_texts = ["", " \n", "fine1w1", "the of and", "[UNK] <unk> \x00 \ud83d 🙂", VERY_LONG_TEXT]
        model = TopicModel(LAYER_SIZES, language="en", **options).fit(texts + unusual_texts)
        assert model.num_skipped_ == 4
        assert_valid_distributions(model, [*unusual_texts, "zzz qqq", texts[0]])
        assert_valid_distributions(model, [""])
        assert_valid_distributions(model, [])

    @pytest.mark.parametrize("text_count", [2, 3, 201, 1025])
    def test_any_number_of_texts(self, text_count, options):
        texts = make_hierarchical_corpus(text_count, length=200 if text_count == 2 else 40)[0]  # so that a word recurs
        assert_valid_distributions(TopicModel(**options).fit(texts), texts)

    @pytest.mark.parametrize("num_topics", ["auto", 1, [32, 8, 2]])
    @pytest.mark.parametrize("texts", [THREE_TEXTS * 100, ["apple", "pear", "plum"] * 5, ["apple"] * 10])
    def test_few_distinct_texts(self, texts, num_topics, options):
        model = TopicModel(num_topics, **options).fit(texts)
        assert_valid_distributions(model, texts)
        assert len(format_tree(model).splitlines()) == sum(model.num_topics_)


def test_clusters_are_extended_to_every_row_that_training_reads(texts, monkeypatch):
    monkeypatch.setattr(fitting, "CLUSTERING_SAMPLE_SIZE", 200)
    estimator = TopicModel(LAYER_SIZES, device="cpu", settings={"max_steps": 3, "batch_size": 50})
    losses = estimator.fit(texts).losses_
    monkeypatch.setattr(fitting, "list_trained_rows", lambda rows, *_: rows)
    assert losses == estimator.fit(texts).losses_


def test_progress_shows_each_phase(texts, capsys, monkeypatch):
    monkeypatch.setattr("topicvae.progress.DISPLAY_DELAY_SECONDS", 0)
    model = TopicModel(2, progress=True, settings={"max_steps": 1}).fit(texts[:50])
    assert re.search("(?s)Selecting.*Encoding.*Initializing.*Training.*Measuring.*Naming", capsys.readouterr().err)
    model.transform(texts[:37])
    assert "/37.0" in capsys.readouterr().err


def test_very_long_text_does_not_dominate_the_topics(texts, held_out_corpus):
    model = TopicModel(LAYER_SIZES).fit([*texts, VERY_LONG_TEXT])
    held_out_texts, labels = held_out_corpus
    assert_topics_match_labels(model, 1, held_out_texts, labels // CHILDREN_PER_TOPIC)


def test_three_repeated_texts_give_three_topics():
    model = TopicModel(3).fit(THREE_TEXTS * 100)
    assert {frozenset(words) for words in model.topics(0, 4)} == {frozenset(text.split()) for text in THREE_TEXTS}


def test_fixed_vocabulary_is_used_exactly(texts):
    vocabulary = ["the", "never_seen", *get_broad_topic_words(1), *get_broad_topic_words(0)]
    model = TopicModel(2, vocabulary=vocabulary).fit(texts)
    assert model.vocabulary_ == vocabulary
    assert sorted(model.topic_word(0)[:, 2:14].sum(1).round()) == [0, 1]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ("one long text", "single str.*list of texts"),
        (["good text", None], r"`texts\[1\]` must be a string, got None.*fillna"),
        (pd.Series(["good text", "more", float("nan")]), r"`texts\[2\]` must be a string, got nan.*fillna"),
        ([["already", "split"]], "must be a string"),
        (pd.DataFrame({"text": ["a", "b"]}), "whole DataFrame.*one column"),
        (None, "must be an iterable of strings"),
        ([], "at least 2 texts"),
        (["the of and", "it is 12", ""], "only stop words.*language"),
        (["", "?!"], "no words"),
        (["apples", ""], "1 of the 2 texts"),
    ],
)
def test_invalid_texts_raise_input_error(texts, message):
    with pytest.raises(InputError, match=message):
        TopicModel().fit(texts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_topics": [4, 16]}, r"finest first.*Use \[16, 4\]"),
        ({"num_topics": 0}, "positive integer"),
        ({"num_topics": "many"}, "positive integer"),
        ({"num_topics": 5000}, "at most 2,048"),
        ({"preset": "best"}, "preset.*'best'"),
        ({"language": "klingon"}, "'klingon'"),
        ({"device": "tpu"}, "device.*'tpu'"),
        ({"seed": -1}, "`seed` must be an integer"),
        ({"settings": {"epochs": 3}}, "epochs.*max_steps"),
        ({"settings": {"variant": "gamma"}}, "variant.*'gamma'"),
        ({"settings": {"hidden_size": "wide"}}, "hidden_size"),
        ({"settings": {"encoder": "counts"}}, "`warm_start` requires"),
        ({"settings": {"kl_warmup": 2}}, "`kl_warmup` must be"),
        ({"settings": {"stepwise_updates": True, "objective": "elbo"}}, "`stepwise_updates` requires"),
        ({"preset": "paper", "settings": {"untied_embeddings": True, "separate_twins": True}}, "cannot be combined"),
        ({"vocabulary": ["New York"]}, "never match"),
        ({"vocabulary": ["a", "a"]}, r"vocabulary.*\['a'\]"),
        ({"vocabulary": ["absent"]}, "0 of the 600 texts"),
        ({"stop_words": "noise1"}, "list of words"),
        ({"stop_words": ["noise1"], "vocabulary": ["noise1"]}, "cannot be combined"),
        ({"seed_words": ["fine1w1", "fine2w2"]}, "list of words"),
        ({"seed_words": [["absent"]]}, "None of the seed words"),
        ({"seed_words": [["fine1w1"]] * 3, "num_topics": 2}, "more topics"),
    ],
)
def test_invalid_parameters_raise_input_error(texts, options, message):
    with pytest.raises(InputError, match=message):
        TopicModel(**options).fit(texts)


def test_diverging_fit_raises_and_keeps_the_previous_fit(model_directory, texts):
    model = TopicModel.from_pretrained(model_directory).set_params(settings={"learning_rate": 1e30})
    expected_topic_word = model.topic_word(0)
    expected_attributes = vars(model).copy()
    with pytest.raises(TrainingError, match="learning_rate"):
        model.fit(texts[:50])
    assert vars(model) == expected_attributes
    np.testing.assert_array_equal(model.topic_word(0), expected_topic_word)


def test_automatic_layer_sizes_grow_with_the_corpus():
    leaf_counts = [
        presets.choose_leaf_count(text_count, 20_000, 10) for text_count in (3, 100, 1000, 20_000, 1_000_000)
    ]
    results = list(map(choose_layer_sizes, leaf_counts))
    assert [sizes[0] for sizes in results] == sorted({sizes[0] for sizes in results})
    assert all(2 <= sizes[-1] <= 12 and sizes == sorted(set(sizes), reverse=True) for sizes in results)
    assert presets.choose_leaf_count(1_000_000, 25, 10) == 5
    assert presets.choose_leaf_count(10_000, 20_000, 100) == presets.choose_leaf_count(10_000, 20_000, 10) / 2


@pytest.mark.parametrize("preset", presets.PRESETS)
def test_adaptive_settings_describe_exactly_the_computed_settings(preset):
    corpus = presets.CorpusStatistics(
        document_count=1000, median_length=40, vocab_size=300, has_embeddings=True, leaf_count=12
    )
    computed_names = presets.PRESETS[preset](corpus, LAYER_SIZES).keys()
    constant_names = presets.CONSTANT_SETTINGS[preset].keys()
    assert computed_names == presets.ADAPTIVE_SETTINGS[preset].keys()
    assert computed_names.isdisjoint(constant_names)
    assert computed_names | constant_names <= presets.SETTING_TYPES.keys()


def test_short_texts_get_a_lower_refine_power(topic_model):
    model = TopicModel(LAYER_SIZES, settings={"max_steps": 0}).fit(make_hierarchical_corpus(200, length=6)[0])
    assert model.model_.config.refine_power < topic_model.model_.config.refine_power


@pytest.mark.gpu
def test_model_trained_on_cuda_gives_the_same_proportions_on_the_cpu(texts, held_out_corpus, tmp_path):
    model = TopicModel(LAYER_SIZES, device="cuda").fit(texts)
    assert_topics_match_labels(model, 0, *held_out_corpus)
    model.save_pretrained(tmp_path)
    cpu_model = TopicModel.from_pretrained(tmp_path, device="cpu")
    np.testing.assert_allclose(cpu_model.transform(texts), model.transform(texts), atol=1e-3)
