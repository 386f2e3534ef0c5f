"""`TopicGenerator` with an LSTM decoder."""

import copy
import math
import re
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from synthetic_corpora import TOPIC_WORDS, compute_topic_fractions, make_two_topic_corpus

from topicvae import (
    CollapsedLatentWarning,
    InputError,
    ModelFolderError,
    NoKnownWordsWarning,
    NotFittedError,
    TopicGenerator,
    TopicModel,
    TrainingError,
    format_topics,
)
from topicvae.hub.model_directory import TREE_FILE

pytestmark = pytest.mark.filterwarnings("ignore::topicvae.CollapsedLatentWarning")
SMALL_SIZES = {"embedding_size": 16, "hidden_size": 24, "encoder_size": 8}


def fit_small_generator(texts, num_topics=2, max_steps=4, settings=None, **parameters):
    settings = SMALL_SIZES | {"max_steps": max_steps} | (settings or {})
    return TopicGenerator(num_topics, device="cpu", settings=settings, **parameters).fit(texts)


def find_food_and_space_topics(generator):
    return generator.transform(["soup and bread", "a comet"]).argmax(axis=1).tolist()


def assert_generation_follows_topics(generator):
    food_topic, space_topic = find_food_and_space_topics(generator)
    assert compute_topic_fractions(generator.generate(50, topic=food_topic, seed=0))[0] > 0.9
    assert compute_topic_fractions(generator.generate(50, topic=space_topic, seed=0))[1] > 0.9


def test_two_synthetic_topics_are_recovered_and_condition_generation(generator):
    assert_generation_follows_topics(generator)
    food_topic, space_topic = find_food_and_space_topics(generator)
    top_words = generator.topics(8)
    assert [set(top_words[food_topic]), set(top_words[space_topic])] == [set(words) for words in TOPIC_WORDS]
    texts, labels = make_two_topic_corpus(50, seed=1)
    assert ((generator.transform(texts).argmax(axis=1) == space_topic) == labels).all()
    assert compute_topic_fractions(generator.generate(50, like="The rocket was near the planet.", seed=0))[1] > 0.9
    for topic in ({food_topic: 1, space_topic: 1}, None):
        assert 0.25 < compute_topic_fractions(generator.generate(200, topic=topic, seed=0))[0] < 0.75


def test_sharpening_applies_to_each_topic_and_preserves_mixture_weights(make_fetlm):
    model = make_fetlm(steering_power=2, steering_gain=1.5)
    model.topics.mixtures[:2] = torch.tensor([[0.6, 0.2, 0.2], [0, 1, 0]])
    expected = 1.5 * torch.tensor([[9 / 11, 1 / 11, 1 / 11], [0, 1, 0]])
    torch.testing.assert_close(model.get_topic_mixture(0), expected[0])
    torch.testing.assert_close(model.get_topic_mixture({0: 3, 1: 1}), 0.75 * expected[0] + 0.25 * expected[1])


def test_generated_text_has_normal_spacing_and_starts_with_the_verbatim_prompt(generator):
    templates = r"The \w+ was near the \w+\.|We saw a \w+, a \w+ and a \w+!|Is this \w+ like that \w+, or like my \w+\?"
    assert np.mean([bool(re.fullmatch(templates, text)) for text in generator.generate(100, seed=0)]) > 0.9
    assert all(re.match(r"We  saw a \w+,", text) for text in generator.generate(5, prompt="We  saw a ", seed=0))
    assert generator.generate(prompt="Ünknown 😀 </s>", seed=0)[0].startswith("Ünknown 😀 </s>")


def test_interpolate_and_traverse_move_between_texts(generator):
    food_text, space_text = "The soup was near the bread.", "We saw a comet, a planet and a rocket!"
    path = generator.interpolate(food_text, space_text, steps=5)
    assert len(path) == 5
    assert compute_topic_fractions(path[:1])[0] == compute_topic_fractions(path[-1:])[1] == 1
    assert generator.interpolate(space_text, food_text, steps=5) == path[::-1]

    _, z_sequence = generator.latents(make_two_topic_corpus(100)[0])
    dimension = int(z_sequence.var(axis=0).argmax())
    food_value = generator.latents([food_text])[1][0, dimension]
    assert generator.traverse(dimension, [food_value], like=food_text) == path[:1]
    assert len(set(generator.traverse(dimension, np.linspace(-6, 6, 5)))) > 1
    _, space_topic = find_food_and_space_topics(generator)
    assert compute_topic_fractions(generator.traverse(dimension, [-1, 1], like=food_text, topic=space_topic))[1] == 1


def test_perplexity_is_close_to_that_of_the_true_distribution(generator):
    texts, _ = make_two_topic_corpus(300, seed=1)
    metrics = generator.perplexity(texts, samples=20)
    assert metrics["words"] == len(" ".join(texts).split()) + 300
    # A text is one of 2 topics, 3 templates, and 2 or 3 distinct words out of 8.
    true_nats = sum(math.log(2 * 3 * 8 * 7 * (1 if text.startswith("The") else 6)) for text in texts)
    true_perplexity = math.exp(true_nats / metrics["words"])
    assert 0.99 * true_perplexity < metrics["importance_weighted"] < 1.35 * true_perplexity
    assert metrics["reconstruction"] < metrics["importance_weighted"] < metrics["elbo"]
    assert 0.25 < metrics["mutual_information"] < metrics["kl_sequence"] + 0.2
    assert "perplexity" not in metrics


def test_the_same_seed_gives_the_same_texts_after_loading(generator, generator_directory, sentences):
    loaded = TopicGenerator.from_pretrained(generator_directory, device="cpu")
    rng_state = torch.get_rng_state()
    for options in ({}, {"topic": 1}, {"like": sentences[0], "prompt": "The"}):
        expected = generator.generate(9, seed=1, **options)
        assert loaded.generate(9, seed=1, **options) == expected
        assert loaded.generate(9, seed=2, **options) != expected
    assert torch.get_rng_state().equal(rng_state)
    assert generator.generate(9) != generator.generate(9)
    assert (loaded.topics(), loaded.latent_use_) == (generator.topics(), generator.latent_use_)


def test_the_same_seed_gives_the_same_model(sentences):
    first, repeated, other = (fit_small_generator(sentences, seed=seed).generate(3, seed=0) for seed in (5, 5, 6))
    assert first == repeated != other


def test_transform_preserves_the_order_of_texts_of_any_length(generator):
    texts = ["soup", "", "the " * 500 + "comet", "The bread was near the cheese.", "zzz"]
    with pytest.warns(NoKnownWordsWarning, match=r"rows \[1, 4\]") as caught:
        proportions = generator.transform(texts)
    assert caught[0].filename == __file__
    np.testing.assert_allclose(proportions, [generator.latents([text])[0][0] for text in texts], atol=1e-5)
    np.testing.assert_allclose(proportions.sum(axis=1), 1, atol=1e-5)
    assert proportions[0].argmax() == proportions[3].argmax() != proportions[2].argmax()
    assert generator.transform([]).shape == (0, 2)


def test_pandas_output_labels_transform_and_does_not_affect_other_methods(generator, sentences):
    pandas_generator = copy.copy(generator).set_output(transform="pandas")
    texts = pd.Series(sentences[:3], index=[7, 8, 9])
    expected = pd.DataFrame(generator.transform(texts), index=texts.index, columns=["0.0", "0.1"])
    pd.testing.assert_frame_equal(pandas_generator.transform(texts=texts), expected)
    assert pandas_generator.get_feature_names_out().tolist() == ["0.0", "0.1"]
    assert pandas_generator.generate(3, like=sentences[0], seed=0) == generator.generate(3, like=sentences[0], seed=0)
    assert isinstance(pandas_generator.transform_with_mask(texts)[0], np.ndarray)
    unfitted = clone(pandas_generator).set_params(settings=SMALL_SIZES | {"max_steps": 1})
    assert isinstance(unfitted.fit_transform(iter(sentences[:20])), pd.DataFrame)


def test_format_topics_lists_samples_below_each_topic(generator):
    lines = format_topics(generator, top_n=3, samples=1).splitlines()
    topic = int(generator.shares().argmax())
    assert len(lines) == 4
    assert lines[0] == f"{topic} ({generator.shares()[topic]:.1%}) {' '.join(generator.topics(3)[topic])}"
    assert lines[1] == f"    {generator.generate(topic=topic, seed=topic)[0]}"


def test_the_tree_is_cached_until_a_weight_changes(generator):
    edited = copy.deepcopy(generator)
    assert edited.tree_ is edited.tree_
    word_logits = edited.model_.topics.word_logits
    word_logits.weight.data.copy_(word_logits.weight.flip(1))
    assert edited.tree_.get_top_words(0, 8) == edited.topics(8) != generator.topics(8)


def test_a_failed_fit_leaves_the_previous_fit_unchanged(sentences):
    generator = fit_small_generator(sentences)
    expected_texts = generator.generate(3, seed=0)
    generator.set_params(settings=SMALL_SIZES | {"max_steps": 10, "learning_rate": 1e30})
    attributes = dict(vars(generator))
    with pytest.raises(TrainingError):
        generator.fit(sentences[:50])
    assert all(value is attributes[name] for name, value in vars(generator).items())
    assert generator.generate(3, seed=0) == expected_texts


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_fit_accepts_and_counts_empty_short_and_very_long_texts(sentences, preset):
    sentence_count, tokens_per_sentence = 33_334, 7
    long_text = " ".join(["The soup was near the bread."] * sentence_count)
    generator = fit_small_generator(["", " \n", "soup", long_text, *sentences[:30]], preset=preset)
    assert (generator.num_skipped_, generator.num_split_) == (2, 1)
    sentences_per_passage = generator.model_.config.passage_tokens // tokens_per_sentence
    assert generator.num_passages_ == 31 + math.ceil(sentence_count / sentences_per_passage)
    assert np.isfinite(generator.transform([long_text])).all()


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("text_count", [2, 3, 33])
def test_fit_accepts_corpora_that_would_leave_a_batch_of_one(sentences, preset, text_count):
    generator = fit_small_generator(sentences[:text_count], num_topics=50, preset=preset, settings={"batch_size": 32})
    assert all(generator.generate(3, topic=49, max_new_tokens=5))


def test_the_paper_preset_learns_the_topics(sentences):
    settings = {"learning_rate": 0.02, "discriminator_texts": 4}
    generator = fit_small_generator(sentences, max_steps=300, preset="paper", settings=settings)
    assert np.mean(generator.losses_[-20:]) < np.mean(generator.losses_[:20]) / 2
    texts, labels = make_two_topic_corpus(100, seed=1)
    assert abs(np.corrcoef(generator.transform(texts)[:, 0], labels)[0, 1]) > 0.8


def test_a_model_without_topics_generates_and_rejects_conditioning(sentences, tmp_path):
    fit_small_generator(sentences, num_topics=0, settings={"flow_layers": 0}).save_pretrained(tmp_path)
    vae = TopicGenerator.from_pretrained(tmp_path)
    assert len(vae.generate(2) + vae.interpolate("soup", "comet", 2) + vae.traverse(0, [1])) == 5
    assert vae.perplexity(sentences[:9], samples=2)["kl_topic"] == 0
    assert format_topics(vae, samples=1) == "This model has no topics."
    for call in (vae.topics, partial(vae.generate, topic=0), partial(vae.generate, like="soup")):
        with pytest.raises(InputError, match="no topics"):
            call()


def test_a_collapsed_latent_is_reported_even_if_its_kl_is_high():
    with pytest.warns(CollapsedLatentWarning) as caught:
        generator = fit_small_generator(["soup and bread"] * 40)
    assert [str(warning.message)[:3] for warning in caught] == ["z_s", "z_t"]
    assert generator.latent_use_["kl_sequence"] > 1


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_word_vectors_initialize_the_embeddings_and_their_path_is_not_saved(sentences, tmp_path, preset):
    vector = np.arange(1.0, 21)
    (tmp_path / "glove.txt").write_text(f"we {' '.join(str(value) for value in vector)}\n")
    generator = fit_small_generator(sentences, max_steps=0, preset=preset, word_vectors=tmp_path / "glove.txt")
    token_id = generator.tokenizer_("We").input_ids[1]
    embedding = generator.model_.get_input_embeddings().weight[token_id].detach().numpy()
    np.testing.assert_allclose(embedding / embedding[0], vector, rtol=1e-5)
    generator.save_pretrained(tmp_path / "model")
    assert not any(b"glove" in path.read_bytes() for path in (tmp_path / "model").iterdir())


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("generate", {"topic": 2}, "no topic 2"),
        ("generate", {"topic": -1}, "no topic -1"),
        ("generate", {"topic": "food"}, "no topic 'food'"),
        ("generate", {"topic": {0: 1, 1: -0.5}}, "non-negative"),
        ("generate", {"topic": {0: math.nan}}, "non-negative"),
        ("generate", {"topic": {0: 0}}, "above zero"),
        ("generate", {"topic": 0, "like": "soup"}, "mutually exclusive"),
        ("generate", {"like": ["soup"]}, "`like` must be a single string, got list"),
        ("generate", {"strength": 2}, "requires `topic` or `like`"),
        ("generate", {"strength": math.nan, "topic": 0}, "`strength` must be"),
        ("generate", {"strength": 11, "topic": 0}, r"`strength` must be in \[-10, 10\], got 11"),
        ("generate", {"n": -1}, "`n` must be an integer of at least 1, got -1"),
        ("generate", {"n": 10**9}, "`n` must be at most 1,000,000"),
        ("generate", {"temperature": -1}, "`temperature` must be at least 0"),
        ("interpolate", {"a": "a", "b": "b", "steps": 1}, "`steps`"),
        ("traverse", {"dimension": 32, "values": [0]}, "`dimension`"),
        ("traverse", {"dimension": 0, "values": [math.inf]}, "finite"),
        ("traverse", {"dimension": 0, "values": []}, "one or more"),
        ("perplexity", {"texts": [""]}, "not empty"),
    ],
)
def test_invalid_method_arguments_are_rejected(generator, method, arguments, message):
    with pytest.raises(InputError, match=message):
        getattr(generator, method)(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": []}, "at least 2 texts"),
        ({"texts": ["", " "]}, "at least 2 texts"),
        ({"texts": "soup"}, "single str"),
        ({"num_topics": 1}, "`num_topics` must be at least 2"),
        ({"preset": "best"}, "no preset"),
        ({"settings": {"epochs": 1}}, "Unknown settings"),
        ({"settings": {"min_p": 1.5}}, r"`min_p` must be in \[0, 1\), got 1.5"),
        ({"settings": {"max_words": "many"}}, "`max_words` must be an integer"),
        ({"word_vectors": "absent.txt"}, "no file"),
        ({"decoder": 3}, "`decoder` must be"),
    ],
)
def test_invalid_fit_arguments_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        fit_small_generator(**{"texts": ["soup", "soup and bread"]} | arguments)


def test_an_unfitted_generator_raises_not_fitted_error():
    generator = TopicGenerator()
    for call in (generator.generate, generator.topics, partial(generator.latents, ["a"])):
        with pytest.raises(NotFittedError):
            call()


def test_a_model_of_the_other_architecture_is_neither_loaded_nor_overwritten(
    generator, topic_model, generator_directory, model_directory
):
    with pytest.raises(ModelFolderError, match=r"a dc-ETM.*TopicModel"):
        TopicGenerator.from_pretrained(model_directory)
    with pytest.raises(ModelFolderError, match=r"a FET-LM.*TopicGenerator"):
        TopicModel.from_pretrained(generator_directory)
    for estimator, directory in ((generator, model_directory), (topic_model, generator_directory)):
        with pytest.raises(ModelFolderError, match="would overwrite"):
            estimator.save_pretrained(directory)


def test_any_truncated_file_is_rejected(generator_directory, tmp_path):
    # The estimator does not read the saved tree: it derives the tree from the weights.
    json_paths = [path for path in generator_directory.glob("*.json") if path.name != TREE_FILE]
    for path in [*json_paths, generator_directory / "model.safetensors"]:
        corrupt_directory = shutil.copytree(generator_directory, tmp_path / path.name)
        (corrupt_directory / path.name).write_bytes(path.read_bytes()[:40])
        with pytest.raises(ModelFolderError, match="Cannot load"):
            TopicGenerator.from_pretrained(corrupt_directory)


@pytest.mark.gpu
def test_a_generator_trained_on_a_gpu_follows_topics_and_matches_on_the_cpu(sentences, tmp_path):
    generator = TopicGenerator(2, device="cuda").fit(sentences)
    assert_generation_follows_topics(generator)
    assert generator.generate(5, seed=1) == generator.generate(5, seed=1)
    generator.save_pretrained(tmp_path)
    cpu_generator = TopicGenerator.from_pretrained(tmp_path, device="cpu")
    np.testing.assert_allclose(cpu_generator.transform(sentences), generator.transform(sentences), atol=1e-2)
    expected_perplexity = generator.perplexity(sentences)["importance_weighted"]
    assert cpu_generator.perplexity(sentences)["importance_weighted"] == pytest.approx(expected_perplexity, rel=0.02)
    assert len(generator.interpolate(*sentences[:2], 2) + generator.traverse(0, [1], topic=1)) == 3
    assert all(TopicGenerator(2, preset="paper", device="cuda").fit(sentences[:64]).generate(2, topic=0))
