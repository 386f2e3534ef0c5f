"""What a push reveals, and what it leaves in the repository."""

import json
import shutil

import pytest
from commands import run_cli
from huggingface_hub import HfApi, ModelCard
from mock_hub import Repo
from released_models import FIXTURES
from synthetic_corpora import make_tickets, make_two_topic_corpus

from topicvae import CardInfo, HubError, InputError, TopicGenerator, TopicModel
from topicvae.hub.card_merging import OUTDATED_TABLE_NOTE, compute_card_digests, merge_cards
from topicvae.hub.model_card import CardContent, render_card

CITATION = "## Citation\n\n```bibtex\n@misc{mine,\n\n  year = 2026}\n```"
NAMED_TEXTS = [
    text + " Ask Kowalczyk. The Kowalczyks and Kowalczyk-Nowak" * (row % 3 == 0)
    for row, text in enumerate(make_two_topic_corpus(90)[0])
]


@pytest.fixture
def model():
    return TopicModel.from_pretrained(FIXTURES / "dcetm-2", device="cpu")


def find_files_containing(repo, text):
    return [name for name, data in repo.get_files().items() if text.lower().encode() in data.lower()]


def render_version(word, score, **info):
    content = CardContent(
        architecture="dc-ETM",
        task="feature-extraction",
        language="en",
        metrics={"npmi": score},
        settings={"steps": score},
        topics=[(0, 1.0, [word])],
    )
    return render_card(content, CardInfo(**info), "org/model", word)


def test_new_repositories_are_private_unless_published(hub, model, tmp_path, capsys):
    assert run_cli("push", FIXTURES / "dcetm-2", "org/command") == 0
    assert run_cli("push", FIXTURES / "dcetm-2", "org/public-command", "--public") == 0
    model.model_.push_to_hub("org/model")
    model.model_.push_to_hub("org/public-model", private=False)
    model.model_.save_pretrained(tmp_path, push_to_hub=True, repo_id="org/saved")
    model.push_to_hub("org/public-command")
    model.push_to_hub("org/command", private=False)
    errors = capsys.readouterr().err
    for name, repo in hub.models.items():
        assert repo.private == ("public" not in name)
        assert f"{name} is {'private' if repo.private else 'public'}." in errors
    with pytest.raises(ValueError, match="exists and is public"):
        model.model_.push_to_hub("org/public-model", private=True)


def test_stop_words_are_not_pushed_and_stay_excluded(hub, static_model_directory):
    tickets = [text + " Kowalczyk, Kowalczyk-Nowak" * (row % 3 == 0) for row, text in enumerate(make_tickets()[0])]
    model = TopicModel(
        3, stop_words=["Anna Kowalczyk"], embedding_model=static_model_directory, settings={"max_steps": 1}
    )
    model.fit(tickets).push_to_hub("org/tree")
    pulled = TopicModel.from_pretrained("org/tree").partial_fit(NAMED_TEXTS)
    assert "soup" in pulled.vocabulary_
    assert not [token for token in pulled.tokenizer_.get_vocab() if "kowalczyk" in token]
    for secret in ("kowalczyk", str(static_model_directory.parent)):
        assert not find_files_containing(hub.models["org/tree"], secret)
    with pytest.raises(InputError, match="Rename those topics"):
        pulled.rename(0, 0, "Complaints (Kowalczyk's)").push_to_hub("org/tree")


def test_earlier_save_is_pushed_without_stop_words_and_local_paths(hub, tmp_path):
    directory = shutil.copytree(FIXTURES / "dcetm-2", tmp_path / "model")
    fields = {"embedding_model": "/home/me/bert"}
    for name, extra_fields in [("config.json", {}), ("topic_model.json", {"stop_words": ["Kowalczyk"]})]:
        (directory / name).write_text(json.dumps(json.loads((directory / name).read_text()) | fields | extra_fields))
    model = TopicModel.from_pretrained(directory)
    edited_card = (
        "---\nlicense: mit\n---\n| setting | value |\n| --- | --- |\n| pretrained embeddings | /home/me/bert |\n"
    )
    model.push_to_hub("org/tree")
    model.push_to_hub("org/edited", card=CardInfo(text=edited_card))
    model.model_.push_to_hub("org/weights")
    for repo in hub.models.values():
        assert not find_files_containing(repo, "kowalczyk") + find_files_containing(repo, "/home/me")
    assert model.model_.config.embedding_model == "/home/me/bert"
    assert "kowalczyk" not in TopicModel.from_pretrained("org/tree").partial_fit(NAMED_TEXTS).vocabulary_


def test_second_push_keeps_edits_and_deletes_only_stale_model_files(hub, model):
    model.push_to_hub("org/tree")
    repo = hub.models["org/tree"]
    card = repo.get_files()["README.md"].decode().replace("---\n", "---\nextra_gated_fields:\n  Company: text\n", 1)
    other_files = {"train_dcetm.py": b"mine", "weibull_dcetm.py": b"stale", "fingerprints.safetensors": b"stale"}
    repo.commit({"README.md": f"{card}\n{CITATION}\n".encode()} | other_files)
    commit_count, new_model = len(repo.commits), TopicModel.from_pretrained(FIXTURES / "dcetm-2-static")
    new_model.push_to_hub("org/tree", card=CardInfo(license="mit"))
    assert len(repo.commits) == commit_count + 1
    assert repo.get_files().keys() & other_files.keys() == {"train_dcetm.py"}
    card = ModelCard(repo.get_files()["README.md"].decode())
    assert (card.data.extra_gated_fields, card.data.license) == ({"Company": "text"}, "mit")
    assert CITATION in card.text
    assert new_model.topics(-1)[0][0] in card.text and model.topics(-1)[0][0] not in card.text


@pytest.mark.parametrize("has_base", [True, False])
def test_merged_card_describes_the_new_weights(has_base):
    cards = [render_version("gold", 0.125), render_version("soup", 0.375), render_version("comet", 0.625)]
    edits = {"## Results\n": "## Results\nMy note.\n", "- dc-etm\n": "- dc-etm\n- mine\n", "A hierarchical": "Our"}

    def apply_edits(card):
        for old_text, new_text in edits.items():
            assert old_text in card
            card = card.replace(old_text, new_text)
        return card

    merged = merge_cards(apply_edits(cards[0]), cards[1], compute_card_digests(cards[0]) if has_base else None)
    merged = merge_cards(merged, cards[2], compute_card_digests(cards[1]))
    actual, expected = ModelCard(merged), ModelCard(apply_edits(cards[2]))
    assert actual.data.to_dict() == expected.data.to_dict()
    assert actual.text.split() == expected.text.split()


def test_edited_table_is_kept_as_outdated_and_deleted_table_stays_deleted():
    old_card, new_card = render_version("gold", 0.125), render_version("soup", 0.375)
    edited = old_card.replace("| gold |", "| gold (Money) |")
    edited = edited.replace("| setting | value |\n| --- | --- |\n| steps | 0\\.125 |\n", "")
    merged = merge_cards(edited, new_card, compute_card_digests(old_card))
    assert merged.index("| soup |") < merged.index(OUTDATED_TABLE_NOTE) < merged.index("(Money)")
    assert "| steps |" not in merged


def test_card_written_on_the_hub_is_extended():
    existing = "---\nlicense: other\n---\nMine.\n\n| metric | value |\n| --- | --- |\n| F1 | 0.9 |\n"
    merged = ModelCard(merge_cards(existing, render_version("gold", 0.125, license="mit"), None))
    assert merged.data.license == "other"
    assert all(text in merged.text for text in ("Mine.", "| F1 | 0.9 |", "| gold |", "| 0.125 |"))


def test_concurrent_commit_is_not_overwritten(hub, model, monkeypatch):
    create_commit = HfApi.create_commit

    def commit_after_another_user(*args, **kwargs):
        hub.models["org/tree"].commit({"README.md": b"Theirs"})
        return create_commit(*args, **kwargs)

    monkeypatch.setattr(HfApi, "create_commit", commit_after_another_user)
    with pytest.raises(HubError, match="another commit was made"):
        model.push_to_hub("org/tree")
    assert hub.models["org/tree"].get_files() == {"README.md": b"Theirs"}


@pytest.mark.parametrize(
    "files", [{"config.json": b'{"model_type": "gpt2"}'}, {"config.json": b'{"model_type": "dcetm"}'}, {"a.gguf": b""}]
)
def test_foreign_repository_is_rejected_before_training(hub, files, tmp_path, monkeypatch, capsys):
    repo = hub.models["org/other"] = Repo()
    repo.commit(files)
    (tmp_path / "data.txt").write_text("soup\nbread\n")
    monkeypatch.setattr(TopicGenerator, "fit", lambda *_, **__: pytest.fail("training started"))
    assert run_cli("train", "fetlm", tmp_path / "data.txt", "--out", tmp_path / "m", "--push-to-hub", "org/other") == 1
    assert run_cli("push", FIXTURES / "fetlm-3", "org/other", "--revision", "v2") == 1
    assert capsys.readouterr().err.count("nothing is pushed") == 2
    assert (repo.get_files(), list(repo.branches)) == (files, ["main"])
