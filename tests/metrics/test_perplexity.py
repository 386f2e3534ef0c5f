"""The split for document completion, and the perplexity of the held-out words."""

import math

import numpy as np
import pytest
from scipy import sparse

from topicvae import InputError
from topicvae.metrics import completion_perplexity, split_for_completion

IDENTITY = np.eye(2)


def test_split_preserves_every_token_and_holds_out_tokens_uniformly():
    counts = np.array([[1, 2, 7]] * 4000 + [[1, 3, 0], [0, 0, 0]])
    observed, held_out = (part.toarray() for part in split_for_completion(sparse.csr_array(counts)))
    assert (observed + held_out == counts).all()
    assert held_out.sum(axis=1).tolist() == [2] * 4000 + [0, 0]
    np.testing.assert_allclose(held_out[:4000].mean(axis=0), [0.2, 0.4, 1.4], atol=0.03)


def test_perplexity_matches_the_dense_formula_and_is_scale_invariant():
    rng = np.random.default_rng(0)
    proportions, topic_word = rng.dirichlet([1] * 4, 9), rng.dirichlet([1] * 30, 4)
    held_out = rng.poisson(0.5, (9, 30))
    expected = math.exp(-(held_out * np.log(proportions @ topic_word)).sum() / held_out.sum())
    assert completion_perplexity(7 * proportions, 3 * topic_word, held_out)["perplexity"] == pytest.approx(expected)
    assert completion_perplexity(proportions, np.ones((4, 30)), held_out)["perplexity"] == pytest.approx(30)


@pytest.mark.parametrize(
    ("counts", "message"), [([[1, 1]], "longer texts"), ([[5.5, 1]], "fractions"), ([[9, -1]], "negative")]
)
def test_split_rejects_invalid_counts(counts, message):
    with pytest.raises(InputError, match=message):
        split_for_completion(counts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IDENTITY, IDENTITY, 0 * IDENTITY), "no words"),
        ((IDENTITY, IDENTITY, 1 - IDENTITY), "probability 0"),
        ((IDENTITY, np.eye(3), IDENTITY), "numbers of topics differ"),
        ((IDENTITY, IDENTITY, np.ones((3, 2))), "numbers of texts differ"),
        ((IDENTITY, IDENTITY, np.ones((2, 3))), "numbers of words differ"),
        ((IDENTITY, -IDENTITY, IDENTITY), "logarithms"),
        ((IDENTITY * np.nan, IDENTITY, IDENTITY), "NaN"),
        (([], IDENTITY, IDENTITY), "shape"),
    ],
)
def test_perplexity_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        completion_perplexity(*arguments)
