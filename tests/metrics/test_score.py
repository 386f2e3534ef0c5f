"""`topicvae.score` under scikit-learn's output configuration. tests/cli/test_evaluate.py checks the scores' values."""

import pytest
import sklearn
from synthetic_corpora import make_hierarchical_corpus, make_two_topic_corpus

from topicvae import InputError, score


@pytest.mark.parametrize(
    ("fixture_name", "make_corpus"), [("topic_model", make_hierarchical_corpus), ("generator", make_two_topic_corpus)]
)
def test_scores_are_independent_of_the_transform_output_container(request, fixture_name, make_corpus):
    model = request.getfixturevalue(fixture_name)
    texts, labels = make_corpus(40, seed=1)
    expected = score(model, texts, labels, samples=2)
    with sklearn.config_context(transform_output="pandas"):
        assert score(model, texts, labels, samples=2) == expected


def test_score_rejects_an_object_that_is_not_an_estimator(texts):
    with pytest.raises(InputError, match="TopicModel or TopicGenerator, got str"):
        score("my-tree", texts)
