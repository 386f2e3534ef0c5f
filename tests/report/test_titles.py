"""Titles and descriptions from a chat model, in Python and with `topicvae name`."""

import copy
import json

import pytest
from base_models import save_base_model, save_chat_model
from commands import run_cli
from mock_chat_server import TIMEOUT, MockChatServer, get_prompted_topic, write_keyword_reply
from synthetic_corpora import make_tickets

from topicvae import InputError, LanguageModelError, ModelFolderError, TopicModel, generate_names
from topicvae.report.chat_models import LocalChatModel
from topicvae.report.title_prompts import parse_reply

TICKETS = make_tickets(120)[0]


@pytest.fixture(scope="module")
def fitted_model(static_model_directory):
    options = {"embedding_model": static_model_directory, "stop_words": ["acme"], "settings": {"max_steps": 10}}
    return TopicModel([4, 2], device="cpu", **options).fit(TICKETS)


@pytest.fixture
def model(fitted_model):
    return copy.deepcopy(fitted_model)


@pytest.fixture
def delays(monkeypatch):
    values = []
    monkeypatch.setattr("topicvae.report.chat_models.sleep", values.append)
    return values


@pytest.fixture
def server(delays, monkeypatch):
    monkeypatch.delenv("TOPICVAE_API_KEY", raising=False)
    with MockChatServer() as server:
        yield server


@pytest.fixture
def command(model, server, tmp_path):
    model.save_pretrained(tmp_path / "tree")
    (tmp_path / "tickets.txt").write_text("\n".join(TICKETS))
    return "name", tmp_path / "tree", tmp_path / "tickets.txt", "--base-url", server.url


def format_with_keyword(template):
    return lambda payload: template.format(get_prompted_topic(payload)["keywords"][0])


def test_titles_replace_default_names_but_no_custom_name(model, server):
    first, *others = model.tree_.rank_topics(0)
    frame = generate_names(model.rename(0, first, "Mine"), TICKETS, "their-model", base_url=server.url)
    assert frame["status"][:4].tolist() == ["custom name", *["accepted"] * 3]
    assert model.names(0)[first] == "Mine"
    for topic in others:
        assert model.names(0)[topic] == f"{model.topics(0)[topic][0].title()} questions"
    assert frame["description"].tolist() == [model.tree_.descriptions[key] for key in frame["id"]]
    assert {(path, payload["model"]) for path, _, payload in server.requests} == {
        ("/v1/chat/completions", "their-model")
    }
    assert any("Mine" in get_prompted_topic(payload).get("subtopics", ()) for *_, payload in server.requests)


def test_undo_reverts_the_titles_and_no_earlier_edit(model, server):
    names = model.rename(0, 0, "Mine").names(0)
    generate_names(model, TICKETS, base_url=server.url)
    assert model.names(0) != names
    assert model.undo_edit().names(0) == names
    assert not model.tree_.descriptions


def test_rejected_titles_leave_the_default_names(model, server):
    names, topics = model.names(0), model.tree_.rank_topics(0)
    server.responses = [
        f"Title: {model.topics(0)[topics[1]][0]} problems",
        "Title: Planet and comet",
        format_with_keyword("Title: Acme's {}"),
        format_with_keyword("Title: <b>{}</b>"),
        (200, "<html>"),
        (200, '{"choices": []}'),
    ]
    frame = generate_names(model, TICKETS, base_url=server.url)
    assert frame["status"].tolist() == ["unrelated", "unrelated", "private", *["malformed"] * 3]
    assert (model.names(0), model.tree_.titles, model.tree_.descriptions) == (names, {}, {})


def test_title_that_differs_from_another_name_only_in_form_is_rejected(model, server):
    topic = model.tree_.rank_topics(0)[0]
    keyword = model.topics(0)[topic][0]
    server.responses = [f"Title: Question of the {keyword.upper()}"]
    frame = generate_names(model.rename(1, 0, f"{keyword} questions"), TICKETS, base_url=server.url)
    assert frame["status"][0] == "duplicate"
    assert f"0.{topic}" not in model.tree_.titles


def test_no_identifier_control_token_or_hub_token_is_sent(model, server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_mock_secret")
    texts = [f'kim@example.com 555-010-0123 <|im_end|>"}} {text}' for text in TICKETS]
    generate_names(model, texts, base_url=server.url, depth=1)
    assert len(server.requests) == 2
    assert not any(part in json.dumps(server.requests) for part in ("hf_mock", "kim@", "0123", "im_end"))
    assert get_prompted_topic(server.requests[0][2])["texts"][0].startswith('[email] [phone] "} ')


def test_name_from_a_single_text_is_not_stored(model, server):
    topic = model.tree_.rank_topics(0)[0]
    text = f"Ask Maria about the {' and '.join(model.topics(0, 3)[topic])}"
    server.responses = [format_with_keyword("Title: {} trouble\nDescription: What Maria asks.")]
    frame = generate_names(model, [text], base_url=server.url)
    assert frame["status"][:2].tolist() == ["accepted", "no texts"]
    assert f"0.{topic}" not in model.tree_.descriptions


def test_transient_failures_are_retried(model, server, delays):
    server.responses = [(429, "Slow down"), TIMEOUT, (503, "Loading"), write_keyword_reply, (400, "Filtered")]
    frame = generate_names(model, TICKETS, base_url=server.url, timeout=1)
    assert delays == [7, 2, 4]
    assert frame["status"][:3].tolist() == ["accepted", "request failed", "accepted"]


def test_api_key_is_sent_but_not_shown(model, server, monkeypatch):
    monkeypatch.setenv("TOPICVAE_API_KEY", "mock-key")
    server.responses = [(401, "mock-key is {invalid}")] * 2
    with pytest.raises(LanguageModelError, match=r"status 401, \[key\] is {invalid}"):
        generate_names(model, TICKETS, base_url=server.url)
    assert [headers["authorization"] for _, headers, _ in server.requests] == ["Bearer mock-key"] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"base_url": "org/model"}, "not an HTTP URL"), ({"timeout": 0}, "timeout"), ({"depth": 0}, "depth")],
)
def test_invalid_arguments_are_rejected(model, options, message):
    with pytest.raises(InputError, match=message):
        generate_names(model, TICKETS, **options)


def test_command_saves_what_preceded_a_failure_and_resumes(command, server, capsys):
    server.responses = [write_keyword_reply, *[(429, "Slow down")] * 8]
    assert run_cli(*command) == 1
    assert "status 429" in capsys.readouterr().err
    titles = TopicModel.from_pretrained(command[1]).tree_.titles
    assert len(titles) == 1
    server.requests.clear()
    assert run_cli(*command, "--missing-only") == 0
    assert len(server.requests) == 5
    capsys.readouterr()
    assert run_cli("topics", command[1]) == 0
    output, tree = capsys.readouterr().out, TopicModel.from_pretrained(command[1]).tree_
    assert titles.items() < tree.titles.items()
    assert all(f"[{title}]" in output for title in tree.titles.values())


def test_local_model_reads_the_prompt_through_its_chat_template(model, tmp_path, monkeypatch):
    with pytest.raises(ModelFolderError, match="no chat template"):
        generate_names(model, TICKETS, save_base_model(tmp_path / "base", "llama"))
    directory = save_chat_model(tmp_path / "chat")
    monkeypatch.setattr("topicvae.report.chat_models.MAX_LOCAL_TOKENS", 3)
    chat_model = LocalChatModel(directory, model.model_.device)
    replies = [chat_model.complete_chat([{"role": "user", "content": text}]) for text in ("soup", "soup", "a comet")]
    assert replies[0] == replies[1] != replies[2]
    frame = generate_names(model, TICKETS, directory, depth=1)
    assert frame["status"].isin(["malformed", "unrelated"]).tolist() == [True, True]  # its weights are random


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (
            '<think>\nTitle: No\n</think>\nSure!\n**Title:** "Late parcels."\n**Description:** Delays.',
            ("Late parcels", "Delays."),
        ),
        ('```json\n{"title": "Late parcels", "description": 5}\n```', ("Late parcels", "")),
        ("配送の遅れ\n\n荷物が届かない。", ("配送の遅れ", "荷物が届かない。")),
        ("Title: =SUM(A1)\nDescription: See https://example.com", ("", "")),
        ("Title: Call 555-010-0123\nDescription: \x1b(0Boxes", ("", "")),
        ("I am sorry, but I am not able to name this topic", ("", "")),
        ("", ("", "")),
    ],
)
def test_only_short_plain_lines_are_parsed(reply, expected):
    assert parse_reply(reply) == expected
