"""NPMI against a direct count of every window, and topic diversity."""

import math
from itertools import combinations

import numpy as np
import pytest

from topicvae import InputError
from topicvae.metrics import npmi, topic_diversity

WORDS = list("abcdefghij")


def iter_windows(texts, window_size, exact):
    """Yield each window's set of words. Unless `exact`, drop the word that leaves even if it repeats, like gensim."""
    for tokens in texts:
        words = set(tokens[:window_size])
        yield words
        for start in range(1, len(tokens) - window_size + 1):
            window = tokens[start : start + window_size]
            words = set(window) if exact else (words - {tokens[start - 1]}) | {window[-1]}
            yield words


def compute_reference_npmi(topic, windows, epsilon):
    def compute_probability(*words):
        return np.mean([set(words) <= window for window in windows])

    def compute_pair_npmi(first, second):
        joint = compute_probability(first, second) + epsilon
        independent = compute_probability(first) * compute_probability(second)
        return math.log(joint / independent) / -math.log(joint) if joint and independent else -1

    return np.mean([compute_pair_npmi(*pair) for pair in combinations(topic, 2)])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("window", "exact"), [(None, False), (2, False), (5, False), (5, True), (10**30, False)])
def test_npmi_matches_a_direct_count_of_every_window(seed, window, exact):
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet([0.7] * 11)
    texts = [[], *(rng.choice([*WORDS, "other"], rng.integers(18), p=probabilities).tolist() for _ in range(12))]
    topics = [rng.permutation(WORDS)[: rng.integers(2, 8)].tolist() for _ in range(5)]
    windows = list(iter_windows(texts, window or 99, exact))
    expected = [compute_reference_npmi(topic[:5], windows, 1e-12 if window else 0) for topic in topics]
    for corpus in (texts, [", ".join(tokens).upper() for tokens in texts], ["/".join(tokens) for tokens in texts]):
        result = npmi(topics, corpus, top_n=5, window=window, exact_windows=exact)
        assert [result["npmi"], *result["npmi_by_topic"]] == pytest.approx([np.mean(expected), *expected], abs=1e-9)


def test_a_list_of_top_n_gives_the_mean_score(texts):
    topics = [sorted(set(text.split()))[:20] for text in texts[:9] if len(set(text.split())) >= 20]
    scores = [npmi(topics, texts, top_n)["npmi"] for top_n in (5, 10, 15, 20)]
    assert len(set(scores)) == 4
    assert npmi(topics, texts, (5, 10, 15, 20))["npmi"] == pytest.approx(np.mean(scores))


@pytest.mark.parametrize("window", [None, 10])
def test_missing_words_score_minus_one_and_words_in_every_text_score_one(window):
    result = npmi([["a", "b"], ["a", "zz"], ["yy", "zz"]], ["a b", "b a"], window=window)
    assert result["npmi_by_topic"] == [1, -1, -1]
    assert result["missing_words"] == ["zz", "yy"]
    assert npmi([["yy", "zz"]], ["a b"], window=window)["npmi"] == -1


def test_strings_are_normalized_and_token_lists_are_matched_exactly():
    assert npmi([["U.S.", "Café", "中"]], ["The u.s. (CAFE\u0301) 中国", "other"])["npmi"] == 1
    assert npmi([["A", "a"]], [["A"], ["a"]])["npmi"] == -1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], ["a"]), "`topics` is empty"),
        ((["a", "b"], ["a"]), r"`topics\[0\]` must be a list of words"),
        (([["a"]], ["a"]), "2 or more words"),
        (([{"a", "b"}], ["a"]), "no order"),
        (([[("a", 0.5), ("b", 0.5)]], ["a"]), "only strings"),
        (([["a", "A"]], ["a"]), "twice"),
        (([["a", "b"]], []), "`texts` contains no word"),
        (([["a", "b"]], ["", "?!"]), "`texts` contains no word"),
        (([["a", "b"]], "a b"), "list of texts"),
        (([["a", "b"]], ["a"], 1), "`top_n` .* got 1"),
        (([["a", "b"]], ["a"], []), r"`top_n` .* got \[\]"),
        (([["a", "b"]], ["a"], 1001), "`top_n` must be at most 1,000"),
        (([["a", "b"]], ["a"], [2, 5]), "5 or more words"),
        (([["a", "b"]], ["a"], 2, 0), "`window` .* got 0"),
    ],
)
def test_npmi_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        npmi(*arguments)


def test_topic_diversity_is_the_fraction_of_distinct_top_words():
    assert topic_diversity([["a", "b", "c"], ["b", "d", "e"]], top_n=2) == {"topic_diversity": 0.75}


@pytest.mark.parametrize(
    ("topics", "message"), [([], "`topics` is empty"), ([[]], "1 or more words"), (["a b", "c d"], "list of words")]
)
def test_topic_diversity_rejects_invalid_topics(topics, message):
    with pytest.raises(InputError, match=message):
        topic_diversity(topics)
