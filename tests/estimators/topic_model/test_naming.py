"""Default names, which are keyphrases of each topic's texts."""

import numpy as np
import pytest
from embedding_models import save_sentence_model
from synthetic_corpora import make_tickets

from topicvae import InputError, TopicModel
from topicvae.estimators.topic_model import naming
from topicvae.estimators.topic_model.embedding_models import SentenceEmbeddings
from topicvae.estimators.topic_model.naming import compute_phrases
from topicvae.tree.naming import compute_name_stems

SUBJECTS = {
    "lost luggage": ["Lost luggage {}.", "About the lost luggage {}", "{} where is my lost luggage?"],
    "Mexican food": ["Such Mexican food {}!", "{} the Mexican food.", "MEXICAN FOOD {}"],
    "app not working": ["App not working {}.", "{} why is the app not working?"],
    "Wi-Fi password": ["The Wi-Fi password {}", "{} what about the Wi-Fi password?"],
}
FILLERS = ["again", "please", "thanks", "hello", "however", "really", "indeed", "anyway", "okay", "perhaps"]


def make_texts(subjects, fillers=FILLERS):
    rng = np.random.default_rng(0)
    return [
        str(rng.choice(templates)).format(" ".join(rng.choice(fillers, 2, replace=False)))
        for templates in subjects.values()
        for _ in range(20)
    ]


def fit_model(texts, layer_sizes, **options):
    options = {"embedding_model": None, "settings": {"max_steps": 5}, **options}
    return TopicModel(layer_sizes, device="cpu", **options).fit(texts)


def get_first_phrases(phrases, layer=0):
    return {ranking[0] for key, ranking in phrases.items() if key.startswith(f"{layer}.")}


@pytest.fixture(scope="module")
def model():
    return fit_model(make_texts(SUBJECTS), [4, 2])


def test_names_keep_word_order_capitalization_and_negation(model):
    phrases = compute_phrases(model, make_texts(SUBJECTS))
    assert get_first_phrases(phrases) == set(SUBJECTS)
    assert len({compute_name_stems(ranking[0]) for ranking in phrases.values()}) == 6


def test_broad_name_covers_several_children(static_model_directory):
    texts, _ = make_tickets()
    model = fit_model(texts, [4, 1], embedding_model=static_model_directory)
    parts = compute_phrases(model, texts)["1.0"][0].split(" & ")
    assert len(set(model.transform(parts, 0).argmax(1))) == 2


def test_script_without_spaces_is_spelled_without_them():
    subjects = {"快递丢失": ["快递丢失了 {}", "{} 我的快递丢失"], "密码错误": ["密码错误了 {}", "{} 我的密码错误"]}
    texts = make_texts(subjects, ["但是", "所以", "而且", "然后", "因此", "不过"])
    assert get_first_phrases(compute_phrases(fit_model(texts, [2]), texts)) == set(subjects)


def test_phrase_needs_three_distinct_texts(model):
    copies = [f"Lost luggage, ticket {number}" for number in range(30)]
    assert compute_phrases(model, [*copies, "My lost luggage"]) == {}
    assert get_first_phrases(compute_phrases(model, [*copies, "My lost luggage", "Her lost luggage"]))
    assert compute_phrases(model, ["", "?"]) == {}


def test_phrases_have_no_identifier_or_stop_word_of_the_user():
    subjects = {
        "billing": ["Acme invoice {} invoice to kim@example.com", "{} Acmes invoice"],
        "phone": ["Acme hotline 555-010-0123 hotline {}"],
    }
    texts = make_texts(subjects)
    phrases = compute_phrases(fit_model(texts, [2], stop_words=["acme"]), texts)
    assert sorted(phrases.values()) == [["hotline"], ["invoice"]]


def test_fit_embeds_each_text_once(tmp_path, monkeypatch):
    texts, counts = make_tickets(60)[0], []

    def initialize(self, name, directory):
        self.name = name

    def embed_texts(self, texts, device):
        counts.append(len(texts))
        return np.random.default_rng(0).normal(size=(len(texts), 8))

    monkeypatch.setattr(SentenceEmbeddings, "__init__", initialize)
    monkeypatch.setattr(SentenceEmbeddings, "embed_texts", embed_texts)
    assert fit_model(texts, [4], embedding_model=save_sentence_model(tmp_path)).tree_.phrases
    assert counts == [60]


def test_sample_is_bounded_and_fixed(model, monkeypatch):
    monkeypatch.setattr(naming, "MAX_SAMPLE_CHARACTERS", 2000)
    texts = make_texts(SUBJECTS) * 5
    sample = naming.sample_topic_texts(model, iter(texts))
    assert 1900 < sum(map(len, sample.texts)) <= 2000
    assert sample.texts == naming.sample_topic_texts(model, texts).texts
    with pytest.raises(InputError, match="one row per text"):
        compute_phrases(model, texts, np.zeros((3, 2)))
