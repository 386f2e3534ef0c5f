"""This module times each feature of a `TopicModel` in Python and as a command, beside model2vec and tomotopy.

The Python calls and the peers run in one process after their imports. A command's time includes its start-up.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans
from sklearn.feature_extraction.text import CountVectorizer
from transformers import pipeline

from topicvae import TopicModel, assign, generate_names, search_texts, search_topics, write_report

from .baselines import LdaBaseline, load_static_model
from .measurement import time_call
from .runner import Result
from .topic_protocol import convert_counts_to_texts
from .workload import CURRENT, Workload, write_texts

MIN_TEXT_COUNT = 500  # the largest topic needs enough texts to split
WARMUP_TEXT_COUNT = 100
QUERY = "oil prices"
SEARCH_RESULT_COUNT = 20


def measure_features(workload: Workload, text_count: int, *, generate_title: bool) -> Result:
    """Return the seconds of each feature on AG News, under the keys "python", "command", "model2vec" and so on."""
    texts = workload.loader.load_split("ag_news").texts[: workload.scale_count(text_count, MIN_TEXT_COUNT)]
    TopicModel(settings={"max_steps": 1}).fit(texts[:WARMUP_TEXT_COUNT])  # triggers the lazy imports
    model, fit_seconds = time_call(TopicModel().fit, texts)
    result = _measure_peers(model, texts)

    # A title takes seconds whatever the size of the input, so all other topics are marked as described.
    model.set_descriptions(dict.fromkeys(model.tree_.list_topic_keys()[1:], "Described."))
    largest, second_largest = np.argsort(-model.shares())[:2].tolist()
    with tempfile.TemporaryDirectory() as directory:
        data_path, model_path = write_texts(Path(directory, "texts.csv"), texts), Path(directory, "model")
        model.save_pretrained(model_path)
        calls = {
            "fit_without_embeddings": partial(TopicModel(embedding_model=None).fit, texts),
            "phrases": partial(model.counts, texts),
            "assign": partial(assign, model, texts),
            "pipeline": partial(pipeline("topic-classification", model.model_, tokenizer=model.tokenizer_), texts),
            "search_topics": partial(search_topics, model, QUERY),
            "search_texts": partial(search_texts, model, texts, QUERY, SEARCH_RESULT_COUNT),
            "report": partial(write_report, model, texts, Path(directory, "report.html")),
            "split": partial(model.split_topic, 0, largest, texts),
            "delete": partial(model.delete_topic, 0, second_largest),
        }
        name_command = {}
        if generate_title:
            calls = {"name": partial(generate_names, model, texts, missing_only=True)} | calls
            name_command["name"] = ["name", model_path, data_path, "--missing-only"]
        result["python"] = {"fit": fit_seconds} | _time_calls(calls)
        profiles = workload.profile_commands(
            CURRENT,
            fit=["train", "dcetm", data_path, "--out", "model"],
            assign=["assign", model_path, data_path, "--out", "topics.csv"],
            search_topics=["search", model_path, QUERY],
            search_texts=["search", model_path, QUERY, "--data", data_path],
            report=["report", model_path, data_path, "--out", "report.html"],
            **name_command,
            split=["edit", model_path, "--split", f"0.{largest}", "--data", data_path],
            delete=["edit", model_path, "--delete", f"0.{second_largest}"],
        )
    return result | {"command": {name: profile["seconds"] for name, profile in profiles.items()}}


def _measure_peers(model: TopicModel, texts: list[str]) -> Result:
    """Time the peers, with as many topics as the finest layer of `model` has. tomotopy gets tokenized texts."""
    topic_count = model.num_topics_[0]
    encode, kmeans = load_static_model().encode, KMeans(topic_count, random_state=0)
    model2vec_calls = {
        "fit": lambda: kmeans.fit(encode(texts)),
        "assign": lambda: kmeans.predict(encode(texts)),
        "search_texts": lambda: np.argsort(-encode(texts) @ encode([QUERY])[0])[:SEARCH_RESULT_COUNT],
    }
    vocabulary = [term.replace(" ", "_") for term in model.vocabulary_]
    lda_texts = [text for text in convert_counts_to_texts(model.counts(texts), vocabulary) if text]
    lda = LdaBaseline([topic_count], vocabulary=vocabulary)
    vectorizer = CountVectorizer(ngram_range=(1, 3), vocabulary=model.vocabulary_)
    return {
        "model2vec": _time_calls(model2vec_calls),
        "tomotopy": _time_calls({"fit": partial(lda.fit, lda_texts), "assign": partial(lda.transform, lda_texts)}),
        "scikit-learn": _time_calls({"phrases": partial(vectorizer.transform, texts)}),
    }


def _time_calls(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    return {name: time_call(call)[1] for name, call in calls.items()}
