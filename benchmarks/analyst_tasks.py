"""Evaluate the default `TopicModel` on raw text: clustering, seed words and incremental fitting."""

import argparse
from collections.abc import Sequence
from functools import partial
from statistics import fmean

import numpy as np

from topicvae import TopicModel, assign, metrics

from .baselines import LdaBaseline
from .corpora import CorpusLoader
from .measurement import time_call
from .runner import Experiment, Result, create_parser, run_experiments
from .topic_protocol import convert_counts_to_texts

SEED_WORDS = {
    "sci.space": ["space", "orbit", "nasa"],
    "rec.motorcycles": ["motorcycle", "bike", "helmet"],
    "sci.med": ["doctor", "disease", "patients"],
    "misc.forsale": ["sale", "shipping", "offer"],
}
NEW_CLASS = "rec.autos"


def measure_clustering(loader: CorpusLoader, name: str, split_name: str) -> Result:
    """Fit each model on one split without its labels, and return the NMI of k-means on the same texts."""
    split = loader.load_split(name, split_name)
    model, fit_seconds = time_call(TopicModel().fit, split.texts)
    split = split.select(np.flatnonzero(model.has_known_words(split.texts)))
    filtered_texts = convert_counts_to_texts(model.counts(split.texts), model.vocabulary_)
    lda, lda_fit_seconds = time_call(LdaBaseline(model.num_topics_, vocabulary=model.vocabulary_).fit, filtered_texts)
    return {
        "nmi": metrics.clustering(np.sqrt(model.transform(split.texts)), split.labels)["nmi"],
        "fit_seconds": fit_seconds,
        "lda_nmi": metrics.clustering(np.sqrt(lda.transform(filtered_texts)), split.labels)["nmi"],
        "lda_fit_seconds": lda_fit_seconds,
    }


def measure_seed_words(loader: CorpusLoader, num_topics: int | str) -> Result:
    """Score each seeded topic as a classifier of its newsgroup's test texts, and average over the topics."""
    test = loader.load_split("20ng", "test")
    model = TopicModel(num_topics, seed_words=SEED_WORDS).fit(loader.load_split("20ng").texts)
    assigned_topics = np.array(assign(model, test.texts)["topic_0"])
    top_words = model.topics(0)
    is_top_word, precisions, recalls = [], [], []
    for topic, (label, words) in enumerate(SEED_WORDS.items()):
        is_assigned, has_label = assigned_topics == topic, np.array(test.labels) == label
        is_top_word += [word in top_words[topic] for word in words]
        precisions.append(has_label[is_assigned].mean())
        recalls.append(is_assigned[has_label].mean())
    return {"top_word_fraction": fmean(is_top_word), "precision": fmean(precisions), "recall": fmean(recalls)}


def measure_partial_fit(loader: CorpusLoader, *, include_new_class: bool, include_old_classes: bool) -> Result:
    """Fit on half of the training texts of 19 newsgroups, then call `partial_fit` on a part of the other half."""
    train, test = loader.load_split("20ng"), loader.load_split("20ng", "test")
    is_new_class = np.array(train.labels) == NEW_CLASS
    is_first_half = np.arange(len(train)) % 2 == 0
    is_included = np.where(is_new_class, include_new_class, include_old_classes)
    first_batch = train.select(np.flatnonzero(is_first_half & ~is_new_class)).texts
    second_batch = train.select(np.flatnonzero(~is_first_half & is_included)).texts
    new_class_texts = test.select(np.flatnonzero(np.array(test.labels) == NEW_CLASS)).texts

    model = TopicModel().fit(first_batch)
    old_layer_sizes = model.num_topics_
    top_layer_column = f"topic_{len(old_layer_sizes) - 1}"
    old_topics = np.array(assign(model, first_batch)[top_layer_column])
    _, seconds = time_call(model.partial_fit, second_batch)
    new_class_topics = assign(model, new_class_texts)[top_layer_column]
    return {
        "added_topic_count": model.num_topics_[0] - old_layer_sizes[0],
        "unchanged_fraction": np.mean(old_topics == np.array(assign(model, first_batch)[top_layer_column])),
        "recall": fmean(topic is not None and topic >= old_layer_sizes[-1] for topic in new_class_topics),
        "fit_seconds": seconds,
    }


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    return create_parser(__doc__)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiments."""
    args = build_parser().parse_args(argv)
    loader = CorpusLoader.from_arguments(args)
    clustering_rows = {
        "ag_news": partial(measure_clustering, loader, "ag_news", "train"),
        "thucnews_zh": partial(measure_clustering, loader, "thucnews_zh", "train"),
        "thucnews_zh, test split": partial(measure_clustering, loader, "thucnews_zh", "test"),
        "factbook": partial(measure_clustering, loader, "factbook", "train"),
    }
    seed_word_rows = {str(num_topics): partial(measure_seed_words, loader, num_topics) for num_topics in (20, "auto")}
    partial_fit_rows = {
        "new class": partial(measure_partial_fit, loader, include_new_class=True, include_old_classes=False),
        "all classes": partial(measure_partial_fit, loader, include_new_class=True, include_old_classes=True),
        "old classes": partial(measure_partial_fit, loader, include_new_class=False, include_old_classes=True),
    }
    experiments = [
        Experiment("clustering", clustering_rows),
        Experiment("seed-words", seed_word_rows),
        Experiment("partial-fit", partial_fit_rows),
    ]
    run_experiments(experiments, args)


if __name__ == "__main__":
    main()
