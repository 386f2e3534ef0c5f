"""Every released format loads with unchanged outputs."""

import json

import numpy as np
import pytest
from released_models import FIXTURES, TEXTS, compute_outputs, get_estimator_class
from synthetic_corpora import make_hierarchical_corpus, make_two_topic_corpus
from transformers import AutoModel, AutoTokenizer

from topicvae import TopicGenerator, TopicModel
from topicvae.models import configuration_dcetm, configuration_fetlm

pytestmark = pytest.mark.filterwarnings("ignore::topicvae.NoKnownWordsWarning")


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.iterdir()))
def test_released_model_reproduces_outputs_before_and_after_saving(name, tmp_path):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    for directory in (FIXTURES / name, tmp_path):
        model = get_estimator_class(name).from_pretrained(directory, device="cpu")
        actual = compute_outputs(model)
        assert actual["words"] == expected["words"]
        for key, numbers in expected["numbers"].items():
            np.testing.assert_allclose(actual["numbers"][key], numbers, atol=1e-4, err_msg=key)
        inputs = AutoTokenizer.from_pretrained(directory)(TEXTS, padding=True, return_tensors="pt")
        proportions, features = model.transform(TEXTS), AutoModel.from_pretrained(directory)(**inputs).pooler_output
        np.testing.assert_allclose(features[:, : proportions.shape[1]].detach(), proportions, atol=1e-5)
        model.save_pretrained(tmp_path)


def test_released_adapter_only_checkpoint_equals_its_merged_one():
    directory = FIXTURES / "fetlm-5-gpt2"
    adapted = TopicGenerator.from_pretrained(directory / "adapter-only", base_model=directory / "base", device="cpu")
    assert compute_outputs(adapted) == compute_outputs(TopicGenerator.from_pretrained(directory, device="cpu"))


@pytest.mark.parametrize(
    "fixture", [f"dcetm-{configuration_dcetm.MAX_FORMAT_VERSION}-paper", f"fetlm-{configuration_fetlm.FORMAT_VERSION}"]
)
def test_current_format_has_fixture_and_newer_format_is_rejected(fixture, tmp_path):
    saved = json.loads((FIXTURES / fixture / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(saved | {"format_version": saved["format_version"] + 1}))
    with pytest.raises(ValueError, match="Upgrade topicvae"):
        AutoModel.from_pretrained(tmp_path)


def test_partial_fit_converts_a_version_1_topic_model(tmp_path):
    model = TopicModel.from_pretrained(FIXTURES / "dcetm-1", device="cpu")
    texts, parents = make_hierarchical_corpus(50)[0], model.parents(0).tolist()
    expected = model.transform(texts, 0).argmax(1)
    model.partial_fit(make_two_topic_corpus(100)[0]).save_pretrained(tmp_path)
    model = TopicModel.from_pretrained(tmp_path, device="cpu")
    assert model.model_.config.format_version == configuration_dcetm.FORMAT_VERSION
    assert model.num_topics_[0] > len(parents) and model.parents(0).tolist()[: len(parents)] == parents
    np.testing.assert_array_equal(model.transform(texts, 0).argmax(1), expected)
    np.testing.assert_allclose(np.bincount(model.parents(0), model.shares(0)), model.shares(1), atol=1e-6)
