"""Pushing to and loading from the mock Hub, with the real client."""

import json
import os
import re
import shlex
import sys

import numpy as np
import pytest
import torch
from commands import run_cli
from forked_processes import run_forked_python
from mock_hub import READ_TOKEN, WRITE_TOKEN, Repo

from topicvae import CardInfo, HubError, ModelFolderError, TopicGenerator, TopicModel

LOADING_SCRIPT = """
import json, os, sys
import huggingface_hub, torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline

huggingface_hub.constants.HF_HUB_CACHE = os.path.abspath("cache")
texts = json.loads(sys.argv[2])
if sys.argv[1] == "with":
    import topicvae
    options = {}
else:
    sys.modules["topicvae"] = None
    options = {"trust_remote_code": True}
results = {}
for name in ("org/tree", "org/generator"):
    model, tokenizer = AutoModel.from_pretrained(name, **options), AutoTokenizer.from_pretrained(name, **options)
    assert type(AutoConfig.from_pretrained(name, **options)).__name__ == type(model.config).__name__
    assert type(model).__module__.startswith("transformers_modules" if options else "topicvae")
    results[name] = model(**tokenizer(texts, padding=True, return_tensors="pt")).pooler_output.tolist()
    model.save_pretrained("copy")
    AutoModel.from_pretrained("copy", **options)
model = AutoModelForCausalLM.from_pretrained(name, **options)
torch.manual_seed(0)
results["ids"] = model.generate(topic=1, num_return_sequences=3).tolist()
results["text"] = pipeline("text-generation", name, **options)("We saw a", topic=1)[0]["generated_text"]
print(json.dumps(results))
"""


@pytest.fixture
def model(model_directory):
    return TopicModel.from_pretrained(model_directory, device="cpu")


def test_models_load_from_hub_with_and_without_the_package(hub, model, generator_directory, tmp_path):
    generator, texts = (
        TopicGenerator.from_pretrained(generator_directory, device="cpu"),
        ["soup fine1w2 bread", "a broad0w1 comet"],
    )
    model.push_to_hub("org/tree", private=True)
    generator.push_to_hub("org/generator", private=False)
    results = []
    for mode in ("with", "without"):
        (home := tmp_path / mode).mkdir()
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        process = run_forked_python("-c", LOADING_SCRIPT, mode, json.dumps(texts), cwd=home, environment=environment)
        results.append(json.loads(process.stdout))
    installed, remote_code = results
    assert installed == remote_code
    np.testing.assert_allclose(remote_code["org/tree"], model.transform(texts), atol=1e-5)
    np.testing.assert_allclose(remote_code["org/generator"], np.hstack(generator.latents(texts)), atol=1e-5)
    torch.manual_seed(0)
    assert remote_code["ids"] == generator.model_.generate(topic=1, num_return_sequences=3).tolist()
    assert re.match(r"We saw a \w", remote_code["text"])


@pytest.mark.parametrize("fixture_name", ["model_directory", "generator_directory"])
def test_push_is_one_commit_without_private_data(hub, request, fixture_name, texts, sentences, tmp_path):
    source = request.getfixturevalue(fixture_name)
    names = {path.name for path in source.iterdir()}
    for name in names:
        (tmp_path / name).write_bytes((source / name).read_bytes())
    (tmp_path / "README.md").write_text("Private notes")
    (tmp_path / "customers.csv").write_text("Private notes")
    assert run_cli("push", tmp_path, "bare-name", "--license", "mit") == 0
    repo = hub.models["tester/bare-name"]
    files = repo.get_files()
    assert len(repo.commits) == 2
    assert (
        files.keys()
        == names - {"fingerprints.safetensors"}
        > {"README.md", "model.safetensors", "tokenizer.json", "modeling_utils_topicvae.py"}
    )
    assert b'name = "tester/bare-name"' in files["README.md"]
    uploaded_bytes = b"".join(files.values())
    for secret in ["Private notes", WRITE_TOKEN, str(tmp_path.parent), sys.prefix, *texts[:20], *sentences[:50]]:
        assert secret.encode() not in uploaded_bytes
    assert not list(hub.temporary_directory.iterdir())


def test_revisions_and_offline_cache(hub, model, texts, monkeypatch):
    first_commit = model.push_to_hub("org/tree").oid
    TopicModel(3).fit(texts[:100]).push_to_hub("org/tree", revision="small/v2")
    sizes = {"org/tree": [12, 4], f"org/tree@{first_commit}": [12, 4], "org/tree@small/v2": [3]}
    assert {name: TopicModel.from_pretrained(name).num_topics_ for name in sizes} == sizes
    with pytest.raises(ModelFolderError, match="no revision v9"):
        TopicModel.from_pretrained("org/tree", revision="v9")

    hub.reset()
    assert TopicModel.from_pretrained("org/tree", revision="small/v2", local_files_only=True).num_topics_ == [3]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert {name: TopicModel.from_pretrained(name).num_topics_ for name in sizes} == sizes
    with pytest.raises(ModelFolderError, match="nor in the cache"):
        TopicModel.from_pretrained("org/other")
    assert not hub.requests


def test_foreign_architecture_is_rejected_before_downloading_weights(hub):
    hub.models["org/gpt"] = Repo()
    hub.models["org/gpt"].commit({"config.json": b'{"model_type": "gpt2"}', "model.safetensors": b"large"})
    with pytest.raises(ModelFolderError, match="contains a 'gpt2' model"):
        TopicModel.from_pretrained("org/gpt")
    assert not [request for request in hub.requests if "safetensors" in request]


def test_private_repository_stays_private(hub, model, monkeypatch):
    hub.models["org/open"] = Repo()
    with pytest.raises(HubError, match="exists and is public"):
        model.push_to_hub("org/open", private=True)
    assert not hub.blobs
    model.push_to_hub("org/tree", private=True)
    monkeypatch.delenv("HF_TOKEN")
    for name in ("org/tree", "org/unknown"):
        with pytest.raises(ModelFolderError, match="no such repository that you may read"):
            TopicModel.from_pretrained(name)
    assert TopicModel.from_pretrained("org/tree", token=READ_TOKEN).topics() == model.topics()


@pytest.mark.parametrize(
    ("faults", "card", "message"),
    [
        ({"create_repo": None}, None, "connection failed"),
        ({"upload_blob": None}, None, "connection failed"),
        ({"create_commit": None}, None, "connection failed"),
        ({"upload_blob": 500}, None, "answered 500"),
        ({"create_lfs_batch": 403}, None, r"refused \(403 Storage quota exceeded"),
        ({}, CardInfo(license="mine"), '"license" must be one of'),
    ],
)
def test_failed_push_reports_cause_and_a_working_retry_command(hub, model, faults, card, message):
    hub.faults.update(faults)
    with pytest.raises(HubError, match=message) as error_info:
        model.push_to_hub("org/tree", private=True, card=card)
    assert "secret" not in str(error_info.value)
    assert all(not repo.get_files() for repo in hub.models.values())
    hub.faults.clear()
    assert run_cli(*shlex.split(str(error_info.value).partition("To try again: topicvae ")[2]), "--license", "mit") == 0
    assert hub.models["org/tree"].private
    assert TopicModel.from_pretrained("org/tree").topics() == model.topics()


def test_interrupted_push_reports_saved_copy(hub, model, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("huggingface_hub.HfApi.create_commit", raise_interrupt)
    with pytest.raises(KeyboardInterrupt) as error_info:
        model.push_to_hub("org/tree")
    (saved_copy,) = hub.temporary_directory.iterdir()
    assert str(saved_copy) in error_info.value.__notes__[0]
    assert TopicModel.from_pretrained(saved_copy).topics() == model.topics()


@pytest.fixture
def train_arguments(texts, tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(texts[:100]))
    return ["train", "dcetm", tmp_path / "data.txt", "--out", tmp_path / "model", "--push-to-hub"]


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        ("", "org/new", "needs a Hugging Face token"),
        ("hf_expired", "org/new", "refused (401"),
        (READ_TOKEN, "org/new", "refused (403"),
        (READ_TOKEN, "org/old", "refused (403"),
        (WRITE_TOKEN, "other-user/new", "refused (403"),
        (WRITE_TOKEN, "a/b/c", "Repo id must be"),
    ],
)
def test_credentials_are_checked_before_training(hub, train_arguments, monkeypatch, capsys, token, repo, message):
    hub.models["org/old"] = Repo()
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(TopicModel, "fit", lambda *_: pytest.fail("training started"))
    assert run_cli(*train_arguments, repo) == 1
    assert message in capsys.readouterr().err


def test_train_keeps_model_when_push_fails(hub, train_arguments, tmp_path, capsys):
    hub.faults["create_commit"] = 500
    assert run_cli(*train_arguments, "org/tree") == 1
    assert f"still in {tmp_path / 'model'}" in capsys.readouterr().err
    assert not list(hub.temporary_directory.glob("topicvae-*"))
    assert run_cli("topics", tmp_path / "model") == 0
