"""The metrics as `evaluate` modules."""

import doctest
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import evaluate
import pytest

from topicvae import InputError, metric_path, metrics
from topicvae.metrics.modules import MODULE_NAMES

TOPICS = [["soup", "bread", "comet"], ["comet", "orbit", "soup"]]
TEXTS = ["Soup and bread", "a comet in orbit", "", "soup in orbit and some bread", "bread in soup"]


@pytest.fixture(autouse=True)
def forbid_network_and_cache_files(monkeypatch, tmp_path_factory):
    cache_directory, getaddrinfo = tmp_path_factory.getbasetemp() / "evaluate", Mock(return_value=[])
    monkeypatch.setattr(evaluate.config, "HF_METRICS_CACHE", cache_directory)
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    yield
    getaddrinfo.assert_not_called()
    assert not list(cache_directory.rglob("*.arrow"))


@pytest.mark.parametrize("name", MODULE_NAMES)
def test_metric_card_example_runs(name):
    result = doctest.testfile(str(Path(metric_path(name)) / "README.md"), module_relative=False)
    assert result.attempted and not result.failed


def test_metric_path_rejects_an_unknown_name():
    with pytest.raises(InputError, match=r"must be one of .* got 'rouge'"):
        metric_path("rouge")


def test_batches_of_unequal_lengths_accumulate_until_compute():
    module = evaluate.load(metric_path("bleu_f1"))
    module.add_batch(predictions=TEXTS[:3], references=TEXTS[3:4])
    module.add_batch(references=TEXTS[4:])
    module.add(prediction=TEXTS[3])
    assert module.compute(references=TEXTS[:1]) == metrics.bleu_f1(TEXTS[:4], TEXTS[3:] + TEXTS[:1])
    with pytest.raises(InputError, match="`predictions` contains no word"):
        module.compute()
    token_lists = [text.split() for text in TEXTS]
    assert module.compute(predictions=token_lists, references=token_lists[:1]) == metrics.bleu_f1(TEXTS, TEXTS[:1])


def test_combined_modules_each_use_the_options_that_apply():
    combined = evaluate.combine([metric_path("npmi"), metric_path("topic_diversity")])
    combined.add(TOPICS[0], TEXTS[0])
    combined.add_batch(TOPICS[1:], TEXTS[1:])
    expected = metrics.npmi(TOPICS, TEXTS, top_n=2, window=3) | metrics.topic_diversity(TOPICS, top_n=2)
    assert combined.compute(top_n=2, window=3) == expected


def test_invalid_and_unknown_arguments_raise_input_error():
    module = evaluate.load(metric_path("npmi"))
    for arguments, message in [
        ({"predictions": TOPICS}, "`texts` contains no word"),
        ({"predictions": TOPICS[0], "references": TEXTS}, "list of words"),
        ({"predictions": TOPICS, "references": TEXTS, "topn": 2}, "Unknown arguments"),
    ]:
        with pytest.raises(InputError, match=message):
            module.compute(**arguments)


def test_metric_functions_and_metric_path_load_neither_torch_nor_evaluate():
    code = (
        "import sys; from topicvae import metrics; "
        "metrics.metric_path('npmi'); metrics.npmi([['a', 'b']], ['a b']); metrics.self_bleu(['a b', 'a c']); "
        "loaded = sys.modules.keys() & {'torch', 'transformers', 'evaluate', 'datasets'}; "
        "assert not loaded, loaded"
    )
    # Otherwise `import topicvae` imports transformers to register the Auto classes.
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"TOPICVAE_DEFER_REGISTRATION": "1"})
