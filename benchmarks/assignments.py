"""Score the topic that each text is assigned against its label, beside embedding pipelines."""

import argparse
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score
from sklearn.preprocessing import normalize

from topicvae import TopicModel, assign

from .baselines import load_static_model
from .corpora import CorpusLoader, Split
from .measurement import run_script, time_call
from .runner import Experiment, Result, create_parser, run_experiments

CORPORA = ("banking77", "hwu64", "stackoverflow", "ag_news")
SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SEEDS = (0, 1, 2)
LABELS_PER_CLASS = 5


def compute_ami(split: Split, topics: Sequence[Hashable]) -> float:
    """Return the adjusted mutual information of `topics` and the labels. Outliers form one cluster."""
    return adjusted_mutual_info_score(split.labels, [str(topic) for topic in topics])


def measure_models(loader: CorpusLoader, name: str, peer_python: Path | None) -> Result:
    """Return each model's "ami" and "seconds", given the true number of topics. MiniLM embeds the texts only once."""
    from sentence_transformers import SentenceTransformer

    split = loader.load_split(name)
    texts, topic_count = split.texts, len(set(split.labels))

    def run_topicvae(seed: int, embeddings: NDArray[Any] | None = None) -> list[int | None]:
        model = TopicModel(topic_count, seed=seed).fit(texts, embeddings=embeddings)
        return assign(model, texts, embeddings=embeddings)["topic_0"]

    def run_kmeans(embeddings: NDArray[Any]) -> list[int]:
        return KMeans(topic_count, n_init=3, random_state=0).fit_predict(normalize(embeddings)).tolist()

    def summarize_runs(runs: Sequence[tuple[list[Any], float]], embedding_seconds: float = 0.0) -> Result:
        ami = fmean(compute_ami(split, topics) for topics, _ in runs)
        return {"ami": ami, "seconds": embedding_seconds + fmean(seconds for _, seconds in runs)}

    results = {"topicvae": summarize_runs([time_call(run_topicvae, seed) for seed in SEEDS])}
    columns = assign(model := TopicModel().fit(texts), texts)
    layer_scores = [compute_ami(split, columns[f"topic_{layer}"]) for layer in range(len(model.num_topics_))]
    results["topicvae, automatic sizes"] = {"ami": max(layer_scores)}
    embeddings, seconds = time_call(lambda: load_static_model().encode(texts))
    results["potion, k-means"] = summarize_runs([time_call(run_kmeans, embeddings)], seconds)

    embeddings, seconds = time_call(
        lambda: SentenceTransformer(SENTENCE_MODEL, device="cpu").encode(texts, batch_size=64)
    )
    results["topicvae with MiniLM"] = summarize_runs(
        [time_call(run_topicvae, seed, embeddings) for seed in SEEDS], seconds
    )
    results["MiniLM, k-means"] = summarize_runs([time_call(run_kmeans, embeddings)], seconds)
    for peer in ("BERTopic", "Turftopic") if peer_python else ():
        request = {"peer": peer, "texts": texts, "embeddings": embeddings.tolist(), "topic_count": topic_count}
        response = run_script("peer_assignments.py", request | {"embedding_model": SENTENCE_MODEL}, python=peer_python)
        results[peer] = summarize_runs([(response["topics"], response["seconds"])], seconds)
    return {"models": results}


def measure_features(loader: CorpusLoader) -> Result:
    """Measure outlier detection, agreement between seeds, and partial labels with models of banking77."""
    split = loader.load_split("banking77")
    texts, cut = split.texts, round(0.8 * len(split))
    model = TopicModel().fit(texts[:cut])
    test_texts = {"banking77": texts[cut:]} | {name: loader.load_split(name).texts for name in ("hwu64", "ag_news")}
    result = {f"{name}_outliers": np.mean(assign(model, test_texts[name])["is_outlier"]) for name in test_texts}
    seed_topics = (TopicModel(seed=seed).fit_transform(texts, layer=0).argmax(1) for seed in SEEDS[:2])
    result["seed_agreement"] = adjusted_rand_score(*seed_topics)

    class_counts: Counter[str | None] = Counter()
    labels = []
    for label in split.labels:
        class_counts[label] += 1
        labels.append(label if class_counts[label] <= LABELS_PER_CLASS else None)
    names = assign(TopicModel().fit(texts, labels=labels), texts, assign_outliers=True)["topic_0_name"]
    result["label_accuracy"] = fmean(
        names[row] == split.labels[row] for row, label in enumerate(labels) if label is None
    )
    return result


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    parser = create_parser(__doc__)
    parser.add_argument("--peer-python", type=Path, metavar="PATH", help="an interpreter with bertopic and turftopic")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiments."""
    args = build_parser().parse_args(argv)
    loader = CorpusLoader.from_arguments(args)
    experiments = [
        Experiment("assignments", {name: partial(measure_models, loader, name, args.peer_python) for name in CORPORA}),
        Experiment("assignment-features", {"features": partial(measure_features, loader)}),
    ]
    run_experiments(experiments, args)


if __name__ == "__main__":
    main()
