"""A fitted `TopicModel`: inference, the topic tree and its cache, and the scikit-learn protocols."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from synthetic_corpora import LAYER_SIZES, make_hierarchical_corpus

from topicvae import InputError, NoKnownWordsWarning, NotFittedError, TopicModel, assign, format_tree
from topicvae.tree.naming import generate_tree_names


@pytest.fixture
def model(topic_model):
    """A copy of the session's model, which a test may modify."""
    return copy.deepcopy(topic_model)


@pytest.mark.parametrize("options", [{}, {"preset": "paper", "settings": {"max_steps": 5}}], ids=["default", "paper"])
def test_proportions_are_independent_of_the_batch_and_of_earlier_calls(texts, options):
    model = TopicModel(LAYER_SIZES, **options).fit(texts)
    expected = model.transform(texts)
    model.model_.train()
    model.tokenizer_(texts[:2], truncation=True, max_length=3, padding=True)
    np.testing.assert_array_equal(model.transform(texts), expected)
    np.testing.assert_allclose(model.transform(texts[::-1] * 3)[::-1][:600], expected, atol=1e-5)
    np.testing.assert_allclose(np.vstack([model.transform([text]) for text in texts[:20]]), expected[:20], atol=1e-5)
    np.testing.assert_array_equal(model.transform(texts=texts, layer=-1), expected[:, -4:])


@pytest.mark.parametrize("container", [iter, tuple, np.array, pd.Series, pa.array])
def test_transform_accepts_any_iterable_of_strings(topic_model, texts, container):
    np.testing.assert_array_equal(topic_model.transform(container(texts[:5])), topic_model.transform(texts[:5]))


def test_texts_without_known_words_are_flagged(topic_model, texts):
    sample = [texts[0], "", "the of and", "unheard words"]
    with pytest.warns(NoKnownWordsWarning, match=r"3 of 4 texts.*\[1, 2, 3\]") as records:
        proportions = topic_model.transform(sample, layer=0)
    assert records[0].filename == __file__
    np.testing.assert_allclose(proportions[1:], [topic_model.shares(0)] * 3)
    assert list(topic_model.has_known_words(sample)) == [True, False, False, False]
    assert assign(topic_model, sample)["no_known_words"] == [False, True, True, True]


def test_assigned_topics_lie_on_one_path(topic_model, texts):
    mixed_texts = [f"{first} {second}" for first, second in zip(texts[:300], texts[300:], strict=True)]
    columns = assign(topic_model, mixed_texts)
    assert list(topic_model.parents(0)[columns["topic_0"]]) == columns["topic_1"]
    expected_weights = topic_model.transform(mixed_texts, layer=0)[range(300), columns["topic_0"]]
    np.testing.assert_allclose(columns["topic_0_weight"], expected_weights, atol=1e-4)


def test_invalid_arguments_raise_input_error(topic_model):
    with pytest.raises(InputError, match="single str"):
        topic_model.transform("text")
    with pytest.raises(InputError, match="no layer 2"):
        topic_model.topics(2)
    with pytest.raises(InputError, match="`top_n`"):
        topic_model.topics(0, top_n=0)
    with pytest.raises(InputError, match="no parents"):
        topic_model.parents(-1)


@pytest.mark.parametrize(
    "call", [lambda model: model.transform(["text"]), TopicModel.topics, TopicModel.topic_word, format_tree]
)
def test_unfitted_model_raises_not_fitted_error(call):
    with pytest.raises(NotFittedError, match="fit"):
        call(TopicModel())


@pytest.mark.parametrize("top_n", [1, 30, 31, 10_000])
def test_top_words_are_the_most_probable(topic_model, top_n):
    word_to_id = {word: word_id for word_id, word in enumerate(topic_model.vocabulary_)}
    for words, probabilities in zip(topic_model.topics(0, top_n), topic_model.topic_word(0), strict=True):
        expected = np.sort(probabilities)[::-1][:top_n]
        np.testing.assert_array_equal(probabilities[[word_to_id[word] for word in words]], expected)


def test_generated_names_are_short_and_distinct():
    top_words = [
        ["tacos", "taco", "salsa", "lime", "pork"],
        ["salsa", "tacos", "lime", "fish"],
        ["tea"],
        ["tea"],
        ["x"],
    ]
    expected = ["tacos, salsa, lime", "salsa, tacos, fish", "tea", "tea, 3", "Mine"]
    assert generate_tree_names([top_words], {}, {}, {"0.4": "Mine"}) == [expected]


def test_custom_name_is_saved_displayed_and_escaped(model, topic_model, tmp_path):
    model.rename(-1, 1, " <b>Food</b>\n").save_pretrained(tmp_path)
    loaded = TopicModel.from_pretrained(tmp_path)
    assert loaded.model_.config.topic_names == {"1.1": "<b>Food</b>"}
    assert "[<b>Food</b>]" in format_tree(loaded)
    assert "[&lt;b&gt;Food&lt;/b&gt;]" in loaded._repr_html_()
    for arguments in [(1, 0, "<b>Food</b>"), (1, 4, "x"), (1, 0, 5)]:
        with pytest.raises(InputError):
            loaded.rename(*arguments)
    assert loaded.rename(1, 1, None).names(1) == topic_model.names(1)


def test_notebook_shows_the_tree_of_a_fitted_model(topic_model):
    bundle = topic_model._repr_mimebundle_()
    assert bundle == {"text/plain": repr(topic_model), "text/html": topic_model._repr_html_()}
    assert bundle["text/html"].count("<details>") == LAYER_SIZES[1]
    assert TopicModel(3)._repr_mimebundle_() == {"text/plain": "TopicModel(num_topics=3)"}


def collect_outputs(model, texts):
    return {
        "topics": model.topics(0),
        "topic_word": model.topic_word(0).tolist(),
        "parents": model.parents(0).tolist(),
        "shares": model.shares(1).tolist(),
        "names": model.names(0),
        "transform": model.transform(texts).tolist(),
        "assign": assign(model, texts),
        "tree_": model.tree_,
    }


@pytest.mark.parametrize(
    ("tensor_name", "index", "expected_changes"),
    [
        ("decoder.word_embeddings", (101, 5), {"topics", "topic_word", "transform", "assign", "tree_"}),
        ("decoder.link_biases.0", (7, 2), {"transform", "assign"}),
        ("topic_shares", 13, {"shares", "tree_"}),
    ],
)
def test_no_output_is_stale_after_editing_one_weight(model, texts, tensor_name, index, expected_changes):
    before = collect_outputs(model, texts[:100])
    model.model_.state_dict(keep_vars=True)[tensor_name].data[index] += 50
    after = collect_outputs(model, texts[:100])
    assert after == collect_outputs(copy.deepcopy(model), texts[:100])  # a copy starts with empty caches
    assert {name for name in before if before[name] != after[name]} >= expected_changes


def test_tree_layers_are_cached_across_renames_but_not_pickled(model):
    layers = model.tree_.layers
    assert model.rename(0, 0, "Mine").build_tree(5).layers is layers
    assert model.names(0)[0] == "Mine"
    assert b"TopicMatrices" not in pickle.dumps(model)


def test_pickled_model_gives_the_same_outputs(topic_model, texts):
    expected = collect_outputs(topic_model, texts[:20])
    assert collect_outputs(pickle.loads(pickle.dumps(topic_model)), texts[:20]) == expected


def test_clone_pipeline_and_grid_search():
    texts, labels = make_hierarchical_corpus(200)
    model = TopicModel([12, 4], stop_words=["noise1"], settings={"max_steps": 15})
    assert clone(model).get_params() == model.get_params()
    pipeline = make_pipeline(model, KNeighborsClassifier(1))
    search = GridSearchCV(pipeline, {"topicmodel__num_topics": [2, [12, 4]]}, cv=2).fit(pd.Series(texts), labels)
    assert search.best_params_ == {"topicmodel__num_topics": [12, 4]}
    assert search.score(pl.Series(texts), labels) > 0.9
    assert len(search.best_estimator_[:-1].get_feature_names_out()) == 16
    assert "TopicModel" in search.best_estimator_._repr_html_()
    assert GridSearchCV(model, {"num_topics": [2, 12]}, cv=2).fit(texts).best_params_ == {"num_topics": 12}


@pytest.mark.parametrize(("container", "frame_class"), [("pandas", pd.DataFrame), ("polars", pl.DataFrame)])
@pytest.mark.parametrize(("layer", "columns"), [(None, slice(None)), (0, slice(12)), (-1, slice(12, None))])
def test_set_output_labels_the_columns_of_any_layer(model, texts, container, frame_class, layer, columns):
    expected = model.transform(texts[:4], layer)
    frame = model.set_output(transform=container).transform(texts[:4], layer)
    assert isinstance(frame, frame_class)
    assert list(frame.columns) == list(model.get_feature_names_out()[columns])
    np.testing.assert_array_equal(frame.to_numpy(), expected)
    assert isinstance(model.set_output(transform="default").transform(texts[:4]), np.ndarray)


def test_set_output_survives_cloning_and_keeps_the_index(texts):
    data = pd.DataFrame({"text": texts[:50], "stars": range(50)}, index=range(100, 150))
    model = TopicModel(2, settings={"max_steps": 0})
    transformer = make_column_transformer((model, "text"), (StandardScaler(), ["stars"]))
    frame = clone(transformer.set_output(transform="pandas")).fit_transform(data)
    assert list(frame.columns) == ["topicmodel__0.0", "topicmodel__0.1", "standardscaler__stars"]
    assert frame.index.equals(data.index)
    assert clone(model).fit_transform(data["text"]).index.equals(data.index)


def test_global_output_option_affects_only_transform(topic_model, texts):
    expected_columns, expected_score = assign(topic_model, texts[:20]), topic_model.score(texts[:20])
    with config_context(transform_output="pandas"):
        assert isinstance(topic_model.transform(texts[:20]), pd.DataFrame)
        assert isinstance(topic_model.transform_with_mask(texts[:20], 0)[0], np.ndarray)
        assert assign(topic_model, texts[:20]) == expected_columns
        assert topic_model.score(texts[:20]) == expected_score


def test_set_output_rejects_an_unknown_container():
    with pytest.raises(InputError, match=r"`transform` must be one of.*'arrow'"):
        TopicModel().set_output(transform="arrow")
