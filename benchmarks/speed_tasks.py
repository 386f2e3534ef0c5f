"""This module times the main tasks from start to end, beside an earlier version of topicvae or another library.

A result has the key of each version in `Workload.versions` that takes part.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

from topicvae import TopicModel
from topicvae.hub.model_directory import CONFIG_FILE, read_json_object

from . import speed_calls
from .baselines import LdaBaseline, load_static_model
from .measurement import profile_call, profile_python, run_script
from .runner import Result
from .speed_hot_paths import GENERATOR_SETTINGS
from .topic_protocol import load_bag_of_words
from .workload import CURRENT, Workload, write_texts

STARTUP_ROW_COUNT = 1000
SCALE_ROW_COUNT = 1_000_000
SCALE_WORDS_PER_TEXT = 50
TRANSFORM_TEXT_COUNT = 100_000
LATENCY_TEXT_COUNT = 300
GENERATION_TEXT_COUNTS = (1, 256)
QUERY = "slow service"


def measure_startup(workload: Workload) -> Result:
    """Profile `import torch`, the commands that read no data, and `assign` and `report` on a few Yelp reviews."""
    data_path = workload.write_table_once(
        "startup", lambda: workload.loader.load_split("yelp", "test").texts[:STARTUP_ROW_COUNT]
    )
    result = {}
    for version in workload.versions:
        model_path = workload.train_topic_model_once(data_path, version)
        result[version] = workload.profile_commands(
            version,
            assign=["assign", model_path, data_path, "--out", "topics.csv"],
            report=["report", model_path, data_path, "--out", "report.html"],
        )
    model_path = workload.train_topic_model_once(data_path, CURRENT)
    parents = TopicModel.from_pretrained(model_path).parents()
    largest_parent = np.bincount(parents).argmax()
    first, second, third = (f"0.{topic}" for topic in np.flatnonzero(parents == largest_parent)[:3])
    with tempfile.TemporaryDirectory() as directory:
        edited_path = shutil.copytree(model_path, Path(directory, "model"))
        command_lines = {
            "--help": ["--help"],
            "topics": ["topics", edited_path],
            "search": ["search", edited_path, QUERY],
            "rename": ["rename", edited_path, first, "A custom name"],
            "edit --move": ["edit", edited_path, "--move", first, f"1.{int(largest_parent == 0)}"],
            "edit --merge": ["edit", edited_path, "--merge", second, third],
            "edit --delete": ["edit", edited_path, "--delete", first],
            "edit --undo": ["edit", edited_path, "--undo"],
        }
        result["without_data"] = workload.profile_commands(CURRENT, **command_lines)
    return result | {"import_torch": profile_python(["-c", "import torch"])[1]}


def measure_scale(workload: Workload) -> Result:
    """Profile `train` and `assign` on spans of 50 words that start at random offsets in Yelp and IMDB reviews."""

    def sample_spans() -> list[str]:
        words = [word for name in ("yelp", "imdb") for text in workload.load_texts(name) for word in text.split()]
        text_count = workload.scale_text_count(SCALE_ROW_COUNT)
        offsets = np.random.default_rng(0).choice(len(words) - SCALE_WORDS_PER_TEXT, text_count, replace=False)
        return [" ".join(words[offset : offset + SCALE_WORDS_PER_TEXT]) for offset in offsets.tolist()]

    data_path = workload.write_table_once("scale", sample_spans)
    return {
        version: workload.profile_commands(
            version,
            train=["train", "dcetm", data_path, "--out", "model"],
            assign=["assign", "model", data_path, "--out", "topics.csv"],
        )
        for version in workload.versions
    }


def measure_transform(workload: Workload, training_text_count: int) -> Result:
    """Time `transform` and model2vec's `encode` on sentences from Yelp reviews, all at once and one at a time."""
    texts = workload.load_texts("yelp_short", count=TRANSFORM_TEXT_COUNT)
    data_path = workload.write_table_once(
        f"transform-{training_text_count}", lambda: workload.load_texts("yelp_short", count=training_text_count)
    )
    arguments = {"texts": texts, "latency_text_count": workload.scale_count(LATENCY_TEXT_COUNT)}
    result = {}
    for version in workload.versions:
        model_path = workload.train_topic_model_once(data_path, version)
        result[version] = workload.run_call(version, speed_calls.measure_transform, model_path=model_path, **arguments)
    result["topic_count"] = sum(read_json_object(workload.get_model_path(data_path.stem) / CONFIG_FILE)["num_topics"])
    return result | {"model2vec": speed_calls.time_encoder(load_static_model().encode, **arguments)}


def measure_file_to_report(workload: Workload, bertopic_python: str | None) -> Result:
    """Profile `train` and `report` on banking77, and the fits of the peers, with their embedding but not imports."""
    texts = workload.load_texts("banking77")
    with tempfile.TemporaryDirectory() as directory:
        data_path = write_texts(Path(directory, "texts.csv"), texts)
        result = workload.profile_commands(
            CURRENT,
            train=["train", "dcetm", data_path, "--out", "model"],
            report=["report", "model", data_path, "--out", "report.html"],
        )
    if bertopic_python is not None:
        response = run_script("peer_assignments.py", {"peer": "BERTopic", "texts": texts}, python=bertopic_python)
        result["BERTopic"] = {"seconds": response["seconds"]}
    return result


def measure_protocol_fit(workload: Workload) -> Result:
    """Profile `fit` on 20 Newsgroups by the protocol of the quality comparison, for topicvae and for tomotopy."""
    corpus = load_bag_of_words(workload.loader, "20ng")
    texts = corpus.train.texts[: workload.scale_text_count(len(corpus.train))]
    return {
        name: profile_call(model_class(workload.layer_sizes, vocabulary=corpus.vocabulary).fit, texts)[1]
        for name, model_class in (("topicvae", TopicModel), ("tomotopy", LdaBaseline))
    }


def measure_generation(workload: Workload) -> Result:
    """Return the tokens per second of each interface by number of texts, and the profile of the command."""
    if torch.cuda.is_available():
        torch.cuda.init()  # so that `describe_hardware` names the device that the child processes use
    text_counts = {str(count): workload.scale_count(count) for count in GENERATION_TEXT_COUNTS}
    result = {}
    for version in workload.versions:
        model_path = workload.get_model_path("default", version)
        if not model_path.exists():
            settings = {"max_steps": workload.scale_count(GENERATOR_SETTINGS["default"]["max_steps"])}
            texts = workload.load_texts("ptb")
            workload.run_call(
                version, speed_calls.train_generator, model_path=model_path, texts=texts, settings=settings
            )
        result[version] = workload.run_call(
            version,
            speed_calls.measure_generation,
            model_path=model_path,
            interfaces=["estimator", "model", "pipeline"] if version == CURRENT else ["estimator"],
            text_counts=text_counts,
            min_seconds=workload.throughput_seconds,
        )
    command_line = ["generate", workload.get_model_path("default"), "--keep-copies", "-n", max(text_counts.values())]
    return result | workload.profile_commands(CURRENT, command=command_line)
