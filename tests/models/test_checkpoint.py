"""Saving, loading and validating dc-ETM checkpoints."""

import ast
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer

import topicvae
from topicvae import DcEtmConfig, DcEtmModel
from topicvae.models.ops_dcetm import SparseCounts

CONFIG_VARIANTS = [
    {},
    {"variant": "alpha", "likelihood": "split"},
    {"skip_connections": False, "objective": "elbo"},
    {"encoder": "lsa", "biases": True, "word_floor": 0.1, "refine_steps": 3, "branch_weight": 0.1},
]


@pytest.mark.parametrize("settings", CONFIG_VARIANTS)
def test_every_config_variant_trains_all_weights_and_round_trips(make_dcetm, dense_counts, tmp_path, settings):
    model, counts = make_dcetm(**settings), SparseCounts.from_dense(dense_counts)
    model.train()(counts=counts).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    model.eval().save_pretrained(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir() if path.suffix != ".py") == [
        "config.json",
        "model.safetensors",
    ]
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 3
    loaded = AutoModel.from_pretrained(tmp_path)
    assert type(loaded) is DcEtmModel
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert_close(dict(loaded(counts=counts)), dict(model(counts=counts)))


def test_auto_classes_match_the_proportions_of_the_estimator(topic_model, model_directory, texts):
    sample = [*texts[:4], "", "[UNK] Fine3W1, unheard!"]
    inputs = AutoTokenizer.from_pretrained(model_directory)(sample, padding=True, return_tensors="pt")
    with torch.no_grad():
        output = AutoModel.from_pretrained(model_directory)(**inputs)
    with pytest.warns(topicvae.NoKnownWordsWarning):
        np.testing.assert_allclose(torch.cat(output.proportions, 1), topic_model.transform(sample), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"variant": "gamma"}, "`variant` must be one of ('alpha', 'beta'), got 'gamma'."),
        ({"num_topics": []}, "`num_topics` must have one or more positive layer sizes, got []."),
        ({"word_floor": 1}, "`word_floor` must be in [0, 1), got 1."),
        ({"word_dropout": -0.5}, "`word_dropout` must be in [0, 1), got -0.5."),
        ({"discount": 1.5}, "`discount` must be in [0, 1], got 1.5."),
        ({"draws": 0}, "`draws` must be positive, got 0."),
        ({"kl_weight": -1}, "`kl_weight` must be non-negative, got -1."),
        ({"format_version": 5}, "Upgrade topicvae."),
        ({"post_norm": True, "encoder": "lsa"}, "`post_norm` requires"),
        ({"num_topics": [3, 2], "parents": [[0, 1, 2]]}, "`parents` must give each topic"),
        ({"pretrained_size": 8}, "Pretrained embeddings require"),
    ],
)
def test_invalid_config_raises(settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        DcEtmConfig(**settings)


@pytest.mark.parametrize(
    "switch",
    [{"untied_embeddings": True}, {"learn_layer_weights": True}, {"post_norm": True}, {"shape_head": "reciprocal"}],
)
def test_a_switch_that_version_3_lacks_is_saved_as_version_4(switch, tmp_path):
    DcEtmConfig(**switch).save_pretrained(tmp_path)
    assert DcEtmConfig.from_pretrained(tmp_path).format_version == 4


def test_forward_without_input_raises(make_dcetm):
    with pytest.raises(ValueError, match="`input_ids` or `counts`"):
        make_dcetm()()


def test_model_code_imports_only_sibling_modules_and_core_dependencies():
    allowed_packages = {"torch", "numpy", "transformers", "huggingface_hub", *sys.stdlib_module_names}
    for path in (Path(topicvae.__file__).parent / "models").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 12))):
            if isinstance(node, ast.Import):
                assert {alias.name.split(".")[0] for alias in node.names} <= allowed_packages, path
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 1 or (node.level == 0 and node.module.split(".")[0] in allowed_packages), path
