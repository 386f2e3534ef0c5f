"""Word tokenization, counting and vocabulary selection."""

import codecs
import re
from collections import Counter

import numpy as np
import pytest
from synthetic_corpora import make_tickets
from transformers import AutoTokenizer

from topicvae import InputError, TopicModel
from topicvae.io.datasets import load_demo_texts
from topicvae.text import word_tokenizer
from topicvae.text.languages import detect_languages
from topicvae.text.stop_words import get_stop_words
from topicvae.text.terms import select_terms
from topicvae.text.vectorizer import count_words, find_most_frequent_words, tokenize_texts
from topicvae.text.vocabulary import select_vocabulary, validate_vocabulary
from topicvae.text.word_tokenizer import (
    CLAUSE_DELIMITERS,
    TAG_CANDIDATE,
    build_term_normalizer,
    build_term_tokenizer,
    build_word_tokenizer,
    get_vocabulary,
    split_words,
)

# Random concatenations of these contain words, tags and entities that span or adjoin every kind of whitespace.
TEXT_FRAGMENTS = [
    *["soup", "Bread", "café", "e\u0301", "\u0301", "a_b", "北京", "大学", "ｓｏｕｐ", "http://a.b/", "x@y.z", "quot;"],
    *["<", ">", "<a", "<A", "href=", " href=", "/>", "<br"],
    *["＜a", "﹤b", "&lt;", "&LT;a", "＆ｌｔ；b", "&gt;", "&", "＞"],
    *[" "] * 8,
    *"\t\n\v\f\r\xa0\u2003\x1c\0",
]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Don't e-mail MP3s, new_york _now_!", "don t e mail mp3s new_york now"),
        ("L’été, e\u0301te\u0301 ﬁn ＡＢ", "l été fin ab"),
        ("Привет, ΚΟΣΜΕ", "привет κοσμε"),
        ("हिन्दी भाषा।", "हिन्दी भाषा"),
        ("می\u200cخواهم", "می\u200cخواهم"),
        ("股市nba上涨", "股 市 nba 上 涨"),
        ("[UNK] 🙂", "unk"),
    ],
)
def test_unicode_text_is_split_into_normalized_words(text, expected):
    assert set(find_most_frequent_words([text], 100)) == set(expected.split())


def test_tokenizer_returns_its_vocabulary():
    assert get_vocabulary(build_word_tokenizer(["soup", "北京", "bread"])) == ["soup", "北京", "bread"]


def test_counts_match_a_plain_count_across_chunks(texts, monkeypatch):
    monkeypatch.setattr(word_tokenizer, "CHARACTER_CHUNK_SIZE", 2000)
    words = find_most_frequent_words(texts, 40)
    texts = ["", *texts[:50], ""]
    counts = count_words(build_word_tokenizer(words), texts)
    assert counts.has_canonical_format
    np.testing.assert_array_equal(counts.toarray(), [[text.split().count(word) for word in words] for text in texts])


@pytest.mark.parametrize("match_markup", [True, False])
def test_counting_distinct_segments_equals_tokenizing_whole_texts(match_markup):
    rng = np.random.default_rng(0)
    texts = [
        "".join(TEXT_FRAGMENTS[index] for index in rng.integers(len(TEXT_FRAGMENTS), size=rng.integers(30)))
        for _ in range(4000)
    ]
    words = ["soup", "bread", "café", "a", "b", "href", "br", "lt", "gt", "北京", "大", "北京大学"]
    tokenizer = build_word_tokenizer(words, match_markup=match_markup)
    expected = [np.bincount(tokenizer.encode(text).ids, minlength=20)[: len(words)] for text in texts]
    np.testing.assert_array_equal(count_words(tokenizer, texts).toarray(), expected)

    def drop_tags_with_spaces(tokens):  # segmentation changes the kind of whitespace inside a tag
        return [token for token in tokens if len(token.split()) == 1]

    word_counts = Counter(word for text in texts for word in drop_tags_with_spaces(split_words(tokenizer, text)))
    ranked_words = drop_tags_with_spaces(find_most_frequent_words(texts, 10**6, match_markup=match_markup))
    assert ranked_words == sorted(word_counts, key=lambda word: (-word_counts[word], word))


def test_tokenizing_distinct_segments_equals_tokenizing_whole_texts():
    rng = np.random.default_rng(0)
    fragments = [*TEXT_FRAGMENTS, "c++", "wi-fi", ".", ",", "s"]
    texts = ["".join(fragments[index] for index in rng.integers(len(fragments), size=20)) for _ in range(2000)]
    words = ["soup", "bread", "北京", "c++", "wi-fi", "[UNK]", *CLAUSE_DELIMITERS]
    tokenizer = build_term_tokenizer(words, build_term_normalizer(), ["b", "##s", "##read"])
    token_ids, offsets = tokenize_texts(tokenizer, texts)
    for text, actual in zip(texts, np.split(token_ids, offsets[1:-1]), strict=True):
        if "\n" not in text or not TAG_CANDIDATE.search(text):  # a line break within an unclosed tag is a space
            expected = [
                words.index(".") if token == "\n" else tokenizer.token_to_id(token)
                for token in tokenizer.encode(text).tokens
            ]
            assert actual.tolist() == expected


def select_default_terms(texts):
    return select_terms(texts, build_term_normalizer(), detect_languages(texts))


def test_english_stop_words_are_removed_and_content_words_kept():
    texts = ["The bill on the 4th of July", "is a fire in 1990, x"]
    words, language = select_vocabulary([*texts, " ".join(texts)], "auto")
    assert (set(words), language) == ({"bill", "july", "fire"}, "en")
    assert set(select_default_terms(texts).terms) == set(words)


def test_stop_list_matches_the_detected_language():
    texts = ["Der Hund und die Katze sind nicht im Garten", "Das ist ein Haus mit einem Dach"]
    words, language = select_vocabulary([*texts, " ".join(texts)], "auto")
    assert (set(words), language) == ({"hund", "katze", "garten", "haus", "dach"}, "de")
    assert set(select_default_terms(texts).terms) == set(words)
    assert "der" in select_vocabulary([*texts, " ".join(texts)], None)[0]


@pytest.mark.parametrize("ticket_count", [1, 8, 200])
def test_no_identifier_or_word_of_one_text_is_stored(ticket_count):
    secret = "My password is hunterxyz9, says Zorblat Quexley 张伟明的烤鸭"
    contacts = "jörg.müller@bücher.example GB82WEST12345698765432 tel5550100123"
    texts = [f"{text} {contacts}" for text in make_tickets(ticket_count)[0][:3]] + make_tickets(ticket_count)[0]
    term_set = select_default_terms([*texts, secret, secret, secret.upper(), f"12. {secret}"])
    stored_words = " ".join([*term_set.terms, *term_set.lemmas, *term_set.common_words])
    assert term_set.terms
    assert "烤鸭" in term_set.lemmas  # a dictionary word, whose pretrained vector helps to assign texts
    assert not re.findall("hunter|zorblat|quexley|伟明|müller|bücher|gb82|555", stored_words)


def test_rare_and_common_words_are_removed(texts):
    term_set = select_default_terms([f"{text} footer once{index}" for index, text in enumerate(texts)])
    assert set(term_set.terms) - set(term_set.phrases.values()) == set(" ".join(texts).split())
    assert term_set.common_words == ["footer"]
    assert "once1" not in term_set.lemmas


@pytest.mark.parametrize("vocabulary", ["soup", 3, [], ["soup", None]])
def test_vocabulary_that_is_not_a_list_of_words_is_rejected(vocabulary):
    with pytest.raises(InputError, match="`vocabulary` must be a list of one or more words"):
        validate_vocabulary(vocabulary)


def test_stop_words_are_inferred_for_a_language_without_a_list():
    """ROT13-encoded English matches no stop list, but its topics can be decoded and checked."""
    texts = [codecs.encode(text, "rot13") for text in load_demo_texts()[::10]]
    english_stop_words = get_stop_words("en")

    def fit_decoded_topics(language):
        model = TopicModel([16, 6], language=language, settings={"max_steps": 60}).fit(texts)
        assert model.language_ is None
        return [{codecs.decode(word, "rot13") for word in words} for words in model.topics(0)]

    def compute_stop_word_fraction(topics):
        return np.mean([word in english_stop_words for words in topics for word in words])

    topics, unfiltered_topics = fit_decoded_topics("auto"), fit_decoded_topics("none")
    assert compute_stop_word_fraction(topics) < min(0.25, 0.75 * compute_stop_word_fraction(unfiltered_topics))
    assert any(len(words & {"treaty", "convention", "minister", "claims", "britain"}) >= 2 for words in topics)


def test_urls_tags_and_handles_are_excluded():
    text = (
        'Soup<br /><a href="http://x.org/menu">bread</a> https://t.co/AbC?q=pie www.shop.com/tea @chef_bob '
        "ann@mail.com &nbsp;&amp;&#39;&lt;b&gt; #brunch, price <cheap and salt> pepper"
    )
    words = select_terms([text, text], build_term_normalizer(), ["en"]).terms
    assert set(words) == {"soup", "bread", "brunch", "price", "cheap", "salt", "pepper"}


@pytest.mark.parametrize(
    ("language", "sentences", "expected_words"),
    [
        ("zh", ["我们喜欢北京的烤鸭", "股票市场今天上涨了", "足球比赛非常精彩"], {"北京", "烤鸭", "上涨", "精彩"}),
        (
            "ja",
            ["東京のラーメンはおいしいです", "明日の天気は雨でしょう", "iPhoneで勉強します"],
            {"東京", "ラーメン", "iphone"},
        ),
        (
            "fr",
            ["L’été est très chaud à Orléans", "Le café est près de la forêt", "Il y a une rivière"],
            {"café", "forêt"},
        ),
    ],
)
def test_saved_tokenizer_reproduces_the_training_counts(language, sentences, expected_words, tmp_path):
    model = TopicModel(3).fit(sentences * 5)
    assert model.language_ == language
    assert expected_words <= set(model.vocabulary_)
    assert not {"我们", "的", "です", "は", "est"} & set(model.vocabulary_)

    model.save_pretrained(tmp_path)
    vocab_size = len(model.vocabulary_)
    expected_counts = model.counts(sentences * 10)[:3].toarray()
    assert expected_counts.sum(0).min() > 0
    input_ids = AutoTokenizer.from_pretrained(tmp_path)(sentences).input_ids
    np.testing.assert_array_equal(
        [np.bincount(token_ids, minlength=vocab_size)[:vocab_size] for token_ids in input_ids], expected_counts
    )
    np.testing.assert_array_equal(TopicModel.from_pretrained(tmp_path).counts(sentences).toarray(), expected_counts)
