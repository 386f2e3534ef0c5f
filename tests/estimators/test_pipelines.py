"""The three `transformers.pipeline` tasks."""

import numpy as np
import pytest
from synthetic_corpora import compute_topic_fractions
from transformers import AutoModel, pipeline

from topicvae import InputError

TEXTS = ["soup fine1w2 and bread", "", "a broad0w1 comet", "zzz", "orbit fine7w1 broad2w2 fine7w3 planet"]
pytestmark = pytest.mark.filterwarnings("ignore::topicvae.NoKnownWordsWarning")


@pytest.mark.parametrize("batch_size", [1, 4])
def test_feature_extraction_matches_estimator(topic_model, model_directory, generator, generator_directory, batch_size):
    for directory, expected in (
        (model_directory, topic_model.transform(TEXTS)),
        (generator_directory, np.hstack(generator.latents(TEXTS))),
    ):
        features = pipeline("feature-extraction", directory)(TEXTS, batch_size=batch_size)
        np.testing.assert_allclose(np.vstack(features), expected, atol=1e-5)


def test_text_generation_follows_topic_and_keeps_space_after_prompt(generator, generator_directory):
    food_topic = int(generator.transform(["soup and bread"]).argmax())
    text_generator = pipeline("text-generation", generator_directory)
    for true_topic, topic in enumerate([food_topic, {1 - food_topic: 1}]):
        short, long = text_generator(["The", "We saw a"], topic=topic, batch_size=2, num_return_sequences=10)
        assert all(result["generated_text"].startswith("We saw a ") for result in long)
        assert compute_topic_fractions([result["generated_text"] for result in short + long])[true_topic] > 0.9


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"batch_size": 2}])
def test_topic_classification_returns_largest_topics(
    topic_model, model_directory, generator, generator_directory, options
):
    for directory, layer, names, proportions in (
        (model_directory, -1, topic_model.names(-1), topic_model.transform(TEXTS, -1)),
        (generator_directory, 0, [", ".join(top) for top in generator.topics(3)], generator.transform(TEXTS)),
    ):
        classifier = pipeline("topic-classification", directory, top_k=2, layer=layer, **options)
        results = classifier(TEXTS)
        assert list(map(len, results)) == [2, 0, 2, 0, 2]
        for row in (0, 2, 4):
            best = proportions[row].argmax()
            expected = {"label": names[best], "score": proportions[row, best], "topic": best}
            assert results[row][0] == pytest.approx(expected, abs=1e-5)
            assert classifier(TEXTS[row], top_k=1) == [pytest.approx(expected, abs=1e-5)]
        for invalid_arguments in ({"layer": 7}, {"top_k": 0}, {"topk": 1}):
            with pytest.raises(InputError):
                classifier(TEXTS, **invalid_arguments)


def test_saved_topic_pipeline_loads_without_trust_remote_code(model_directory, tmp_path):
    pipeline("topic-classification", model_directory).save_pretrained(tmp_path)
    assert not hasattr(AutoModel.from_pretrained(tmp_path).config, "custom_pipelines")
    assert pipeline("topic-classification", tmp_path)(TEXTS[0])


def test_topic_classification_follows_weight_edits_and_renames(model_directory):
    classifier = pipeline("topic-classification", model_directory, top_k=1)
    classifier.model.config.topic_phrases = None  # so that the names are top words
    [before] = classifier("fine1w2 fine1w3")
    classifier.model.decoder.word_bias.data[classifier.tokenizer.convert_tokens_to_ids("noise7")] += 30
    assert "noise7" not in before["label"]
    assert "noise7" in classifier("fine1w2 fine1w3")[0]["label"]
    classifier.model.config.topic_names = {f"0.{topic}": f"Topic {topic}" for topic in range(12)}
    [after] = classifier("fine1w2 fine1w3")
    assert after["label"] == f"Topic {after['topic']}"
