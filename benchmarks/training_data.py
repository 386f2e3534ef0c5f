"""Train a classifier on synthetic rows, and test it on real texts."""

import argparse
from collections import Counter
from collections.abc import Sequence
from functools import partial

from topicvae import TopicModel, synthetic_rows
from topicvae.estimators.topic_model.assignment import assign_paths

from .cached_generators import CachedGenerator, create_generator_parser
from .corpora import Split
from .generator_protocol import (
    EVALUATION_TEXT_COUNT,
    compute_text_statistics,
    compute_topic_labels,
    train_classifier,
)
from .runner import Experiment, Result, run_experiments

ROW_COUNT = 2000
REAL_ROWS_PER_INTENT, SYNTHETIC_ROWS_PER_INTENT = 10, 50


def score_training_set(cached: CachedGenerator, rows: Split, added_rows: Split | None = None) -> Result:
    """Return the test accuracy of a classifier that is trained on both sets, and the text statistics of `rows`."""
    test, added_rows = cached.load_test(), added_rows or Split([], [])
    classifier = train_classifier(Split(rows.texts + added_rows.texts, rows.labels + added_rows.labels))
    statistics = compute_text_statistics(rows.texts[:EVALUATION_TEXT_COUNT], cached.load_train().texts)
    return {"accuracy": classifier.score(test.texts, test.labels), **statistics}


def generate_labeled_rows(cached: CachedGenerator, row_count: int, examples: Split) -> Split:
    """Return rows with the labels of `examples`."""
    rows = synthetic_rows(cached.load_generator(), row_count, texts=examples.texts, labels=examples.labels, seed=0)
    return Split(rows["text"], rows["label"])


def measure_real_rows(cached: CachedGenerator, row_count: int | None) -> Result:
    """Score the first `row_count` training rows, or all."""
    return score_training_set(cached, cached.load_train().take(row_count or cached.text_count))


def measure_topic_rows(cached: CachedGenerator, use_tree: bool) -> Result:
    """Score rows that have the majority label of their topic, which is the generator's or a finest one of a tree."""
    generator, train = cached.load_generator(), cached.load_train()
    if use_tree:
        tree = TopicModel().fit(train.texts)
        top_topics, options = assign_paths(tree, train.texts).topics[0], {"tree": tree, "layer": 0}
    else:
        top_topics, options = generator.transform(train.texts).argmax(axis=1), {}
    topic_labels, topic_sizes = compute_topic_labels(top_topics, train), Counter(top_topics.tolist())
    shares = {topic: topic_sizes[topic] for topic in topic_labels}
    rows = synthetic_rows(generator, ROW_COUNT, shares=shares, seed=0, **options)
    synthetic = Split(rows["text"], [topic_labels[topic] for topic in rows["topic"]])
    return score_training_set(cached, synthetic)


def measure_labeled_rows(cached: CachedGenerator) -> Result:
    """Score rows that are generated from the real rows that they are compared with."""
    examples = cached.load_train().take(ROW_COUNT)
    return score_training_set(cached, generate_labeled_rows(cached, ROW_COUNT, examples))


def measure_few_labels(cached: CachedGenerator, add_synthetic_rows: bool, use_unlabeled: bool = False) -> Result:
    """Score the first rows of each label, with or without rows that are generated from them."""
    train, label_counts, labels = cached.load_train(), Counter(), []
    for label in train.labels:
        label_counts[label] += 1
        labels.append(label if label_counts[label] <= REAL_ROWS_PER_INTENT else None)
    real = train.select(row for row, label in enumerate(labels) if label is not None)
    if not add_synthetic_rows:
        return score_training_set(cached, real)
    examples = Split(train.texts, labels) if use_unlabeled else real
    synthetic = generate_labeled_rows(cached, SYNTHETIC_ROWS_PER_INTENT * len(label_counts), examples)
    return score_training_set(cached, synthetic, real)


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    return create_generator_parser(__doc__)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    args = build_parser().parse_args(argv)
    news, queries = (CachedGenerator.from_arguments(args, corpus) for corpus in ("ag_news", "banking77"))
    news_rows = {
        "2,000 real": partial(measure_real_rows, news, ROW_COUNT),
        "2,000 synthetic, from those rows' labels": partial(measure_labeled_rows, news),
        "2,000 synthetic, from a tree's topics": partial(measure_topic_rows, news, use_tree=True),
        "2,000 synthetic, from the generator's topics": partial(measure_topic_rows, news, use_tree=False),
        "all real": partial(measure_real_rows, news, None),
    }
    query_rows = {
        "770 real": partial(measure_few_labels, queries, add_synthetic_rows=False),
        "770 real, 3,850 synthetic": partial(measure_few_labels, queries, add_synthetic_rows=True),
        "770 real, 3,850 synthetic, with the unlabeled texts": partial(
            measure_few_labels, queries, add_synthetic_rows=True, use_unlabeled=True
        ),
    }
    settings = {"options": args.options}
    experiments = [Experiment("training-data-ag_news", news_rows, settings)]
    run_experiments([*experiments, Experiment("training-data-banking77", query_rows, settings)], args)


if __name__ == "__main__":
    main()
