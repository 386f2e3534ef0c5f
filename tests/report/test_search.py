"""Search for topics and texts, by meaning and literally, in Python and with `topicvae search`."""

import csv
import re
import shutil

import numpy as np
import pytest
from commands import run_cli
from embedding_models import save_sentence_model
from released_models import FIXTURES
from synthetic_corpora import TICKET_WORDS, make_tickets

from topicvae import (
    EmbeddingFallbackWarning,
    InputError,
    NoKnownWordsWarning,
    TopicModel,
    assign,
    read_table,
    search_texts,
    search_topics,
)
from topicvae.report.exact_search import find_exact_matches

TICKETS, SUBJECTS = make_tickets()
SETTINGS = {"max_steps": 2}
pytestmark = pytest.mark.filterwarnings("error::topicvae.NoKnownWordsWarning")


@pytest.fixture(scope="module")
def model(static_model_directory):
    return TopicModel(4, embedding_model=static_model_directory, settings=SETTINGS).fit(TICKETS)


def assert_finds_subject(model, query, subject, **options):
    frame = search_texts(model, iter(TICKETS), query, 40, **options)
    assert SUBJECTS[frame["row"]].tolist() == [subject] * 40
    assert frame["text"].tolist() == [TICKETS[row] for row in frame["row"]]
    assert frame["score"].is_monotonic_decreasing


def test_a_synonym_that_no_text_has_finds_its_texts_and_its_topic(model):
    assert_finds_subject(model, "reimbursement", "billing")
    topics = search_topics(model, "reimbursement")
    assert topics["topic"][0] == assign(model, ["invoice refund payment"])["topic_0"][0]
    assert topics["score"].sum() == pytest.approx(1)


def test_a_sentence_model_embeds_the_query_and_its_absence_leaves_the_words(tmp_path):
    directory = save_sentence_model(tmp_path / "sentence")
    model = TopicModel(4, embedding_model=directory, settings=SETTINGS).fit(TICKETS)
    assert_finds_subject(model, "garment", "sizing")
    shutil.rmtree(directory)
    with pytest.warns(EmbeddingFallbackWarning, match="uses words only"):
        assert_finds_subject(model, "jackets", "sizing")


def test_a_model_of_precomputed_embeddings_searches_with_and_without_them(tmp_path, capsys):
    embeddings = (SUBJECTS[:, None] == np.array(list(TICKET_WORDS))).astype(float)
    model = TopicModel(4, embedding_model=None, settings=SETTINGS).fit(TICKETS, embeddings=embeddings)
    assert_finds_subject(model, "couriers", "delivery")
    assert_finds_subject(model, "couriers", "delivery", embeddings=embeddings)
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "data.txt").write_text("\n".join(TICKETS))
    with pytest.warns(UserWarning, match="rows get no topic"):
        assert run_cli("search", tmp_path / "model", "courier", "--data", tmp_path / "data.txt") == 0
    assert capsys.readouterr().out.count("[no topic]") == 20


@pytest.mark.parametrize("directory", sorted(FIXTURES.glob("dcetm-*")), ids=lambda path: path.name)
def test_every_saved_format_is_searchable(directory):
    model = TopicModel.from_pretrained(directory)
    words = [words[0] for words in model.topics(0) if words]
    assert search_texts(model, ["", *words], words[-1])["text"][0] == words[-1]
    assert search_topics(model, words[-1], n=100)["score"].sum() == pytest.approx(1)


def test_a_word_matches_the_separate_terms_of_its_inflections():
    subjects = [("delay", "gate", "crew"), ("delayed", "bag", "belt"), ("seat", "meal", "wine")]
    texts = [f"the {first} and the {second} of the {third}" for first, second, third in subjects] * 20
    vocabulary = [word for words in subjects for word in words]
    model = TopicModel(3, vocabulary=vocabulary, language="en", embedding_model=None, settings=SETTINGS).fit(texts)
    assert set(search_topics(model, "Delays", n=2)["topic"]) == set(assign(model, texts[:2])["topic_0"])
    assert set(search_texts(model, texts, "Delays", 40)["text"]) == set(texts[:2])


def test_a_misspelled_word_is_reported_with_a_suggestion(model):
    for search in (search_topics, lambda model, query: search_texts(model, TICKETS, query)):
        with pytest.raises(InputError, match=r"no word of 'pasword'\. Did you mean 'password'\?"):
            search(model, "pasword")
        with pytest.warns(NoKnownWordsWarning, match=r"does not know 'pasword'\. Did you mean 'password'\?"):
            search(model, "the pasword of my account")


def test_a_word_outside_the_vocabulary_is_matched_literally(model):
    texts = [*TICKETS, "", "ZX81 broke", "zx812"]
    assert search_texts(model, texts, "zx81")["row"].tolist() == [241]
    assert search_texts(model, texts, "zx81 refund")["row"][0] == 241
    assert 240 not in search_texts(model, texts, "refund", 1000)["row"].tolist()
    assert search_texts(model, [], "refund").columns.tolist() == ["row", "score", "text"]


@pytest.mark.parametrize(
    "query", [None, " ", '""', "the", "?", "\ud800", "word " * 30_000], ids=lambda query: repr(query)[:8]
)
def test_an_invalid_query_raises_input_error(model, query):
    with pytest.raises(InputError):
        search_texts(model, TICKETS, query)


@pytest.mark.parametrize(
    ("query", "text", "is_match"),
    [
        ("ice", "Good service", False),
        ("ice COLD", "Cold,\nlike ICE.", True),
        ("ice cold", "ice", False),
        ('"lost bag" now', "Now: lost\n bag", True),
        ("“lost bag”", "bag lost", False),
        ("can't AT&T", "at&amp;t can’t", True),
        ("c++ (a.b", "c++, (a.b", True),
        ("café", "cafe\u0301", True),
        ("कम", "कमी", False),
        ("快递 iphone", "iPhone的快递员", True),
    ],
)
def test_exact_search_matches_whole_words_and_phrases(query, text, is_match):
    assert find_exact_matches(["", text], query) == ([1] if is_match else [])


def test_the_command_prints_and_writes_rows_with_their_numbers_in_the_input(model, tmp_path, capsys):
    model.save_pretrained(directory := tmp_path / "model")
    rows = [(text, row % 2, f"={row}") for row, text in enumerate(TICKETS)]
    with (data_path := tmp_path / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "parity", "score"), *rows])
    assert run_cli("search", directory, "shipment", "--data", data_path, "--max-rows", 3) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].endswith(search_topics(model, "shipment")["name"][0])
    assert [SUBJECTS[int(line.split()[1]) - 1] for line in lines[5:]] == ["delivery"] * 3

    options = ["--exact", "--data", data_path, "--where", "parity=1", "--out", tmp_path / "rows.xlsx"]
    assert run_cli("search", directory, "FEE", *options) == 0
    columns = read_table(tmp_path / "rows.xlsx").columns
    expected_rows = [row for row, text in enumerate(TICKETS) if row % 2 and re.search(r"\bfee\b", text)]
    assert list(columns) == ["text", "parity", "score", "row", "score_new", "topic", "topic_name"]
    assert [int(number) - 1 for number in columns["row"]] == expected_rows != []
    assert columns["score"] == [f"={row}" for row in expected_rows]
    assert columns["topic_name"] == assign(model, columns["text"])["topic_0_name"]

    assert run_cli("search", directory, "zebra", "--exact", "--data", data_path, "--out", tmp_path / "none.csv") == 0
    assert len((tmp_path / "none.csv").read_text().splitlines()) == 1
    assert run_cli("search", directory, "fee", "--exact") == 1
    assert "Add --data." in capsys.readouterr().err
