"""This module compares the values and the speed of `topicvae.metrics` with other implementations."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from topicvae import TopicModel, metric_path, metrics

from .baselines import compute_fast_bleu, compute_scipy_npmi
from .measurement import profile_call, run_script, time_call
from .runner import Result, compute_medians
from .topic_protocol import load_bag_of_words
from .workload import Workload

BLEU_TEXT_COUNT = 10_000
NPMI_WINDOW = 10
CALL_REPEATS = 3
COPY_SUFFIXES = "abcdefghij"  # one for each copy in the large input


def measure_bleu(workload: Workload) -> Result:
    """Compare `bleu_f1` with fast-bleu on the Penn Treebank."""
    inputs = workload.load_texts("ptb", count=BLEU_TEXT_COUNT), workload.load_texts("ptb", "test")
    result = _profile_metric("bleu_f1", inputs, [_copy_with_distinct_words(texts) for texts in inputs])
    scores = metrics.bleu_f1(*inputs)
    baseline_scores, baseline_seconds = time_call(compute_fast_bleu, *inputs)
    max_difference = max(abs(scores[name] - baseline_scores[name]) for name in baseline_scores)
    return result | {"baseline_seconds": baseline_seconds, "max_difference": max_difference}


def measure_document_npmi(workload: Workload) -> Result:
    """Compare `npmi` by document co-occurrence with a direct SciPy implementation on 20 Newsgroups."""
    topics, texts = _fit_topics(workload)
    result = _profile_metric("npmi", (topics, texts), (topics, texts * len(COPY_SUFFIXES)))
    baseline_scores, baseline_seconds = time_call(compute_scipy_npmi, topics, texts)
    max_difference = np.abs(np.subtract(metrics.npmi(topics, texts)["npmi_by_topic"], baseline_scores)).max()
    return result | {"baseline_seconds": baseline_seconds, "max_difference": max_difference}


def measure_window_npmi(workload: Workload, gensim_python: str) -> Result:
    """Compare `npmi` in sliding windows with gensim, which runs in the interpreter `gensim_python`."""
    topics, texts = _fit_topics(workload)
    result = _profile_metric("npmi", (topics, texts), (topics, texts * len(COPY_SUFFIXES)), window=NPMI_WINDOW)
    baselines = [
        run_script("gensim_npmi.py", {"topics": topics, "texts": texts, "process_count": count}, python=gensim_python)
        for count in (1, len(os.sched_getaffinity(0)))
    ]
    scores = metrics.npmi(topics, texts, window=NPMI_WINDOW)
    return result | {
        "baseline_seconds": min(baseline["seconds"] for baseline in baselines),
        "max_difference": np.abs(np.subtract(scores["npmi_by_topic"], baselines[0]["scores"])).max(),
        "npmi": scores["npmi"],
        "npmi_exact_windows": metrics.npmi(topics, texts, window=NPMI_WINDOW, exact_windows=True)["npmi"],
    }


def _fit_topics(workload: Workload) -> tuple[list[list[str]], list[str]]:
    """Return the top words of 256 topics of 20 Newsgroups, and the training texts."""
    corpus = load_bag_of_words(workload.loader, "20ng")
    texts = corpus.train.texts[: workload.scale_text_count(len(corpus.train))]
    return TopicModel(workload.layer_sizes[0], vocabulary=corpus.vocabulary).fit(texts).topics(), texts


def _copy_with_distinct_words(texts: Sequence[str]) -> list[str]:
    """Return ten copies of `texts` that have no word in common, and so ten times the distinct n-grams."""
    return [" ".join(word + suffix for word in text.split()) for suffix in COPY_SUFFIXES for text in texts]


def _profile_metric(name: str, inputs: Sequence[Any], large_inputs: Sequence[Any], **options: Any) -> Result:
    """Profile the function `name` on both inputs, and its `evaluate` module on the first."""
    import evaluate  # GPU hosts lack it

    def compute_with_module(predictions: Any, references: Any, **options: Any) -> Any:
        return evaluate.load(metric_path(name)).compute(predictions=predictions, references=references, **options)

    function = getattr(metrics, name)
    calls = {
        "function": (function, *inputs),
        "module": (compute_with_module, *inputs),
        "large_input": (function, *large_inputs),
    }
    return {
        call_name: compute_medians([profile_call(*call, **options)[1] for _ in range(CALL_REPEATS)])
        for call_name, call in calls.items()
    }
