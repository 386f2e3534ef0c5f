"""BLEU, self-BLEU and BLEU-F1 against NLTK."""

import numpy as np
import pytest
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

from topicvae import InputError
from topicvae.metrics import bleu, bleu_f1, self_bleu


def compute_nltk_bleu(references, prediction, order):
    return sentence_bleu(references, prediction, [1 / order] * order, SmoothingFunction().method1)


def sample_sentences(rng, words, max_length):
    sentences = [rng.choice(words, rng.integers(max_length)).tolist() for _ in range(rng.integers(1, 9))]
    return [["a"], *sentences]


@pytest.mark.parametrize("seed", range(30))
def test_bleu_matches_nltk_on_short_empty_and_duplicate_sentences(seed):
    rng = np.random.default_rng(seed)
    words, max_length = list("abcdefghijkl")[: rng.integers(2, 13)], rng.integers(2, 16)
    predictions, references = sample_sentences(rng, words, max_length), sample_sentences(rng, words, max_length)
    predictions += [[], ["unseen"], predictions[-1]][: seed % 4]

    scores = bleu_f1(predictions, references)
    for order in range(2, 6):
        expected_test = np.mean([compute_nltk_bleu(references, tokens, order) for tokens in predictions])
        expected_self = np.mean(
            [compute_nltk_bleu(predictions[:i] + predictions[i + 1 :], row, order) for i, row in enumerate(predictions)]
        )
        expected_f1 = 2 * expected_test * (1 - expected_self) / (expected_test + 1 - expected_self)
        actual = [scores[f"{name}_{order}"] for name in ("test_bleu", "self_bleu", "bleu_f1")]
        assert actual == pytest.approx([expected_test, expected_self, expected_f1], abs=1e-12)

    # The scores depend neither on the order of the texts nor on their being strings.
    prediction_strings = [" \t".join(tokens) for tokens in reversed(predictions)]
    reference_strings = [" \t".join(tokens) for tokens in reversed(references)]
    string_scores = bleu_f1(prediction_strings, reference_strings)
    assert string_scores == pytest.approx(scores)
    separate_scores = bleu(prediction_strings, reference_strings) | self_bleu(prediction_strings)
    assert separate_scores.items() <= string_scores.items()


def test_bleu_uses_every_reference_and_self_bleu_excludes_the_scored_sentence():
    sentences = [" ".join(f"w{row}_{position}" for position in range(6)) for row in range(3000)]
    assert bleu(sentences[-1:], sentences)["test_bleu_5"] == 1
    assert self_bleu(sentences)["self_bleu_2"] == 0
    assert bleu_f1(sentences[:1] * 2, sentences[1:])["bleu_f1_2"] == 0


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [
        ([], ["a"], "`predictions` contains no word"),
        (["", " "], ["a"], "`predictions` contains no word"),
        (["a", "b"], [], "`references` contains no word"),
        (["a"], ["a"], "at least 2"),
        ("a b", ["a"], "`predictions` must be a list of texts"),
        (["a", "b"], None, "`references` must be a list of texts"),
        (["a", None], ["a"], r"`predictions\[1\]` must be .* got None"),
        ([[1, 2], [3]], ["a"], "only strings"),
        (["a", ["b"]], ["a"], "mixes"),
        (["a", "b"], [["a b"], ["b a"]], "flat lists"),
        (["a", "b"], [[["a"]], [["b"]]], "only strings"),
    ],
)
def test_invalid_arguments_raise_input_error(predictions, references, message):
    with pytest.raises(InputError, match=message):
        bleu_f1(predictions, references)
