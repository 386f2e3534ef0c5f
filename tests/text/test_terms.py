"""Terms: inflections, compounds, phrases, negations, languages and boilerplate, as a fitted model counts them."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score
from synthetic_corpora import FOOTER, make_tickets

from topicvae import TopicModel, assign, metrics
from topicvae.text.languages import detect_languages
from topicvae.text.terms import select_terms
from topicvae.text.word_tokenizer import build_term_normalizer

TICKETS, SUBJECTS = make_tickets()


def fit_vocabulary(texts, **options):
    return TopicModel(2, embedding_model=None, settings={"max_steps": 0}, **options).fit(texts)


def extract_terms(model, text):
    counts = model.counts([text])
    return sorted(np.repeat(np.array(model.vocabulary_)[counts.indices], counts.data.astype(int)))


def find_boilerplate(texts):
    return select_terms(texts, build_term_normalizer(), ["en"]).boilerplate


@pytest.fixture(scope="module")
def model():
    sentences = [
        "We use C++ and C# with .NET, as the Wi-Fi is down.",
        "An e-mail on COVID-19 or an X-ray, and the R&D delays.",
        "The staff was not helpful and it doesn't work. It was delayed.",
        "It is helpful. The delay is at work.",
    ]
    return fit_vocabulary(
        [
            *TICKETS,
            *sentences,
            *(f"{sentence} {ending}" for sentence in sentences for ending in ("It is.", "So it is.")),
        ]
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("C++, c#; (.NET) c", [".net", "c#", "c++"]),
        ("WI-FI e-mail covid-19 x-ray R&D", ["covid-19", "e-mail", "r&d", "wi-fi", "x-ray"]),
        ("delays, delayed, delay", ["delay"] * 3),
        ("Customer service parcels", ["customer service", "parcel"]),
        ("not helpful; helpful", ["helpful", "not helpful"]),
        ("It does not work, it doesn't work", ["doesn't work"] * 2),
        ("Not. Helpful", ["helpful"]),
        ("not\nhelpful", ["helpful"]),
    ],
)
def test_text_is_counted_as_the_terms_that_people_write(model, text, expected):
    assert extract_terms(model, text) == expected


def test_phrases_do_not_span_texts(model):
    texts = ["not", "helpful", "", "not helpful"] * 10
    expected = np.vstack([model.counts([text]).toarray() for text in texts])
    np.testing.assert_array_equal(model.counts(texts).toarray(), expected)


def test_npmi_matches_phrases_and_compounds_in_strings():
    texts = ["Customer Service fixed the Wi-Fi.", "A customer, service and wi fi"]
    assert metrics.npmi([["customer service", "wi-fi"]], texts)["npmi"] == pytest.approx(1)


def test_stop_word_excludes_its_inflections():
    assert not {"parcel", "parcels"} & set(fit_vocabulary(TICKETS, stop_words=["Parcels"]).vocabulary_)


def test_each_language_of_a_mixed_corpus_loses_its_stop_words():
    french = ["Le colis est dans la rue et il ne va pas", "Je suis avec le livreur de la ville"]
    german = ["Das Paket war nicht bei der Post", "Die Rechnung war auf dem Tisch und ist weg"]
    english = ["The war is in the news and a man is there", "It was a war that the man had"]
    texts = [*english * 30, *french * 10, *german * 5]
    assert detect_languages(texts) == ["en", "fr", "de"]
    assert detect_languages([*TICKETS, "la la land"]) == ["en"]
    terms = {
        word for term in select_terms(texts, build_term_normalizer(), ["en", "fr", "de"]).terms for word in term.split()
    }
    assert {"colis", "paket", "war", "man"} <= terms  # the last two are also German stop words
    assert not {"le", "est", "dans", "das", "der", "die", "the"} & terms


@pytest.mark.parametrize(
    ("texts", "variants", "expected"),
    [
        (
            ["Işık kırık geldi", "ışık sarı çıktı", "İade kodu yanlış", "iade parası"],
            "IŞIK ışık İADE",
            ["iade", "ışık", "ışık"],
        ),
        (
            ["배송이 늦었어요", "배송을 기다렸어요", "가격은 비싸요", "가격도 올랐어요"],
            "배송을 배송 가격도",
            ["가격", "배송", "배송"],
        ),
        (["الكتاب في المدرسة", "كتاب من مدرسة", "والكتاب على الطاولة", "كتاب"], "والكتاب كتاب", ["كتاب", "كتاب"]),
    ],
    ids=["tr", "ko", "ar"],
)
def test_case_and_affixes_are_handled_for_each_language(texts, variants, expected):
    assert extract_terms(fit_vocabulary(texts * 3), variants) == expected


@pytest.mark.parametrize(
    "template",
    [f"{{}}{FOOTER}", "{}\nSent from my phone", "Website contact form: {}"],
    ids=["long footer", "short footer", "header"],
)
def test_boilerplate_does_not_change_the_proportions(template):
    model = TopicModel(4).fit([template.format(text) if row % 3 == 0 else text for row, text in enumerate(TICKETS)])
    np.testing.assert_allclose(model.transform(map(template.format, TICKETS)), model.transform(TICKETS), atol=1e-5)
    assert adjusted_rand_score(SUBJECTS, assign(model, TICKETS, assign_outliers=True)["topic_0"]) > 0.9


def test_repeated_content_is_not_boilerplate():
    assert not find_boilerplate([f"About {subject}: {text}" for subject, text in zip(SUBJECTS, TICKETS, strict=True)])
    assert not find_boilerplate([*TICKETS, *["Too expensive"] * 50])


def test_text_that_is_only_boilerplate_keeps_its_terms():
    model = fit_vocabulary([f"{text}\nSee the invoice" if row % 3 == 0 else text for row, text in enumerate(TICKETS)])
    assert extract_terms(model, "My parcel\nSee the invoice") == ["parcel"]
    assert extract_terms(model, "See the invoice") == ["invoice"]


def test_stripping_punctuation_from_segments_leaves_the_terms_unchanged(monkeypatch):
    segments = ['"Router"', "(router),", "modem...", "Modem!?", ".net", "node.js.", "www.site.org.", "U.S.", "café:"]
    texts = [" ".join(row) for row in np.random.default_rng(0).choice(segments, (40, 3))] + TICKETS[:40]
    actual = select_terms(texts, build_term_normalizer(), ["en"])
    monkeypatch.setattr("topicvae.text.terms._strip_words", lambda segment_counts: segment_counts)
    assert actual == select_terms(texts, build_term_normalizer(), ["en"])
    assert {".net", "node.js", "u.s", "café", "router"} <= set(actual.terms)
