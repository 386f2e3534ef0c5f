"""The variety of generated texts, and the classifier that is trained on them."""

import pytest

from topicvae.metrics.generated_texts import compute_bigram_statistics, train_text_classifier


def test_bigram_statistics_match_a_manual_count():
    statistics = compute_bigram_statistics(["a b, A b", "b a c", "single"])
    assert statistics == pytest.approx({"repeated_bigrams": (1 / 3 + 0) / 2, "distinct_bigrams": 3 / 5})
    assert compute_bigram_statistics(["single", ""]) == {}


def test_texts_without_spaces_are_split_into_characters():
    assert compute_bigram_statistics(["足球足球"])["distinct_bigrams"] == pytest.approx(2 / 3)
    classifier = train_text_classifier(["足球比赛", "股票上涨"], ["sport", "finance"])
    assert classifier.predict(["股票下跌", "篮球比赛"]).tolist() == ["finance", "sport"]
