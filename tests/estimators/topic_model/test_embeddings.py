"""Pretrained embeddings: static and sentence-transformers models, precomputed arrays, and the fallback."""

import json
import shutil

import numpy as np
import pytest
import torch
from commands import run_cli
from embedding_models import save_sentence_model
from model2vec import StaticModel
from sklearn.metrics import adjusted_rand_score
from synthetic_corpora import FOOTER, TICKET_WORDS, make_tickets, make_two_topic_corpus
from transformers import AutoModel, AutoTokenizer, pipeline

from topicvae import EmbeddingFallbackWarning, InputError, ModelFolderError, TopicModel, assign, score, topic_table
from topicvae.estimators.topic_model import embedding_models

TEXTS, LABELS = make_tickets()
UNSEEN_SYNONYMS = [f"My {words[-1]}" for words in TICKET_WORDS.values()]


def assert_assigns_by_meaning(model):
    topics = assign(model, [*TEXTS, *UNSEEN_SYNONYMS], assign_outliers=True)["topic_0"]
    assert adjusted_rand_score([*LABELS, *TICKET_WORDS], topics) == 1


@pytest.fixture(scope="module")
def static_model(static_model_directory):
    return TopicModel([4, 2], embedding_model=static_model_directory, device="cpu").fit(TEXTS)


def test_only_embeddings_assign_words_that_training_never_saw(static_model):
    assert_assigns_by_meaning(static_model)
    assert assign(TopicModel(4, embedding_model=None).fit(TEXTS), UNSEEN_SYNONYMS)["topic_0"] == [None] * 4


def test_pooled_embeddings_match_model2vec(static_model_directory, monkeypatch):
    monkeypatch.setattr(embedding_models, "NORM_EXPONENT", 1.0)
    model = TopicModel(4, embedding_model=static_model_directory, settings={"max_steps": 0}).fit(TEXTS)
    texts = ["The parcels and my invoice", "shipment of garments", "comet zzz password password"]
    [documents] = model.iter_documents(texts)
    expected = StaticModel.from_pretrained(static_model_directory, normalize=True).encode(texts)
    np.testing.assert_allclose(documents.embeddings.cpu(), expected, atol=0.01)


def test_saved_model_is_self_contained_and_independent_of_the_batch(static_model_directory, tmp_path):
    source = shutil.copytree(static_model_directory, tmp_path / "private-directory" / "tiny")
    texts = [text + FOOTER * (row % 2) for row, text in enumerate(TEXTS)]
    model = TopicModel([4, 2], embedding_model=source, stop_words=["depot"]).fit(texts)
    model.save_pretrained(tmp_path / "model")
    shutil.rmtree(source)
    assert not any(b"private-directory" in path.read_bytes() for path in (tmp_path / "model").iterdir())
    assert b"placeholder" not in (tmp_path / "model" / "tokenizer.json").read_bytes()

    texts = [*texts[:30], *UNSEEN_SYNONYMS]
    expected, loaded = model.transform(texts), TopicModel.from_pretrained(tmp_path / "model")
    np.testing.assert_array_equal(loaded.transform(texts), expected)
    np.testing.assert_allclose(np.vstack([loaded.transform([text]) for text in texts]), expected, atol=1e-5)
    inputs = AutoTokenizer.from_pretrained(tmp_path / "model")(texts, padding=True, return_tensors="pt")
    np.testing.assert_allclose(
        AutoModel.from_pretrained(tmp_path / "model")(**inputs).pooler_output, expected, atol=1e-5
    )


def test_stop_words_have_no_effect_on_the_embedding(static_model_directory):
    model = TopicModel(4, embedding_model=static_model_directory, stop_words=["Invoice", "acme"]).fit(TEXTS)
    expected, actual = model.transform(["The parcel", "The ACME invoice parcel"])
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_explicit_vocabulary_is_counted_exactly(static_model_directory):
    model = TopicModel(2, embedding_model=static_model_directory, vocabulary=["parcel", "card", "the"]).fit(TEXTS)
    assert model.vocabulary_ == ["parcel", "card", "the"]
    assert model.counts(["The parcels, the parcel and cardboard"]).toarray().tolist() == [[1, 0, 2]]


@pytest.mark.parametrize(
    ("text", "name"), [("", "ENGLISH_MODEL"), ("Das ist nicht mit dem, was wir ihnen", "MULTILINGUAL_MODEL")]
)
def test_default_model_depends_on_the_languages(static_model_directory, monkeypatch, text, name):
    monkeypatch.setattr(embedding_models, name, static_model_directory)
    model = TopicModel(4, settings={"max_steps": 0}).fit([*TEXTS, *[text] * 10])
    assert model.model_.config.embedding_model == "tiny-static"


def test_unavailable_default_model_warns_and_a_named_one_raises(hub, tmp_path):
    with pytest.warns(EmbeddingFallbackWarning, match="potion-base-8M is unavailable") as records:
        assert TopicModel(4).fit(TEXTS).model_.config.pretrained_size == 0
    assert records[0].filename == __file__
    with pytest.raises(ModelFolderError, match="org/absent"):
        TopicModel(4, embedding_model="org/absent").fit(TEXTS)
    with pytest.raises(ModelFolderError, match="as an embedding model"):
        TopicModel(4, embedding_model=tmp_path).fit(TEXTS)


def test_sentence_transformers_model_is_loaded_by_name_after_saving(tmp_path):
    source = save_sentence_model(tmp_path / "bert")
    texts = [text + FOOTER * (row % 2) for row, text in enumerate(TEXTS)]
    TopicModel(4, embedding_model=source).fit(texts).save_pretrained(tmp_path / "model")
    model = TopicModel.from_pretrained(tmp_path / "model")
    assert_assigns_by_meaning(model)
    np.testing.assert_allclose(*model.transform([TEXTS[0], f"{TEXTS[0]} @bob https://a.b/c{FOOTER}"]), atol=0.01)
    [top_topic] = pipeline("topic-classification", str(tmp_path / "model"))(TEXTS[0], top_k=1)
    assert top_topic["topic"] == assign(model, TEXTS[:1])["topic_0"][0]
    with pytest.raises(ValueError, match=r"requires `embeddings` of shape \(1, 32\)"):
        model.model_(input_ids=torch.tensor([[0]]))
    assert_assigns_by_meaning(model.partial_fit(texts[:30]))


def test_precomputed_embeddings_determine_the_topics():
    """The embeddings follow random classes that the words say nothing about."""
    rng = np.random.default_rng(0)
    classes = rng.integers(3, size=len(TEXTS))
    embeddings = 5 * (np.eye(8)[classes] + rng.normal(0, 0.05, (len(TEXTS), 8)))
    model = TopicModel(3).fit(TEXTS, embeddings=embeddings)
    topics = assign(model, TEXTS, embeddings=torch.from_numpy(embeddings), assign_outliers=True)["topic_0"]
    assert adjusted_rand_score(classes, topics) == 1
    assert score(model, TEXTS, classes.tolist(), embeddings=embeddings)["purity"] > 0.99
    np.testing.assert_allclose(
        *(table := topic_table(model, TEXTS, embeddings=embeddings))[["share"]].T.values,
        table["texts"] / table["texts"].sum(),
    )
    assert model.partial_fit(TEXTS, embeddings=embeddings).num_topics_ == [3]
    for invalid_embeddings, message in [
        (None, "fitted on precomputed embeddings"),
        (embeddings[1:], "got 239 for 240 texts"),
        (np.vstack([embeddings] * 2), "got 480 for 240 texts"),
        (embeddings[:, 1:], "must have 8 columns"),
        (embeddings * np.nan, "NaN"),
        (embeddings[0], "must be numbers of shape"),
    ]:
        with pytest.raises(InputError, match=message):
            model.transform(TEXTS, embeddings=invalid_embeddings)


def test_paper_preset_rejects_embeddings(static_model_directory):
    with pytest.raises(InputError, match="Use the default preset"):
        TopicModel(4, preset="paper", embedding_model=static_model_directory).fit(TEXTS)


@pytest.mark.parametrize("is_named", [True, False])
def test_command_selects_the_embedding_model(static_model_directory, tmp_path, capsys, is_named):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    option = static_model_directory if is_named else "none"
    assert run_cli("train", "dcetm", tmp_path / "texts.txt", "--out", tmp_path / "m", "--embedding-model", option) == 0
    assert f"Embeddings: {'tiny-static' if is_named else 'none'}." in capsys.readouterr().err
    assert json.loads((tmp_path / "m" / "config.json").read_text())["static_embeddings"] == is_named


@pytest.mark.gpu
def test_static_model_on_cuda_gives_the_same_assignments_on_the_cpu(static_model_directory, tmp_path):
    texts = [text + FOOTER * (row % 2) for row, text in enumerate(TEXTS)]
    model = TopicModel([4, 2], embedding_model=static_model_directory, device="cuda").fit(texts)
    assert_assigns_by_meaning(model)
    model.partial_fit(make_two_topic_corpus(60)[0]).save_pretrained(tmp_path)
    cpu_model = TopicModel.from_pretrained(tmp_path, device="cpu")
    np.testing.assert_allclose(cpu_model.transform(texts), model.transform(texts), atol=1e-3)
    assert assign(cpu_model, texts)["is_outlier"] == assign(model, texts)["is_outlier"]
