"""Measure how often `TopicGenerator.rewrite` flips the sentiment of a sentence and retains its content."""

import argparse
from collections.abc import Sequence
from functools import partial

import numpy as np
from transformers import pipeline

from topicvae import TopicGenerator

from .corpora import CorpusLoader, Split
from .generator_protocol import compute_fluency_perplexity, score_transfer, train_classifier
from .runner import Experiment, Result, create_parser, run_experiments

TEXT_COUNT = 200
EXAMPLE_COUNTS = (2000, 200)  # of each label
SAMPLE_COUNT = 10


def select_texts(split: Split, label: str) -> list[str]:
    """Return the texts of `split` that have `label`."""
    return [text for text, text_label in zip(split.texts, split.labels, strict=True) if text_label == label]


def measure_rewriting(loader: CorpusLoader, steps: int, fluency_model: str, sentiment_model: str) -> Result:
    """Train a generator without labels, and rewrite test sentences toward the opposite label."""
    train, test = loader.load_split("yelp_short"), loader.load_split("yelp_short", "test").sample(TEXT_COUNT)
    generator = TopicGenerator(settings={"max_steps": steps}).fit(train.texts)
    classifier, predict_sentiment = train_classifier(train), pipeline("text-classification", sentiment_model)
    labels, examples = list(classifier.classes_), train.sample(5 * max(EXAMPLE_COUNTS))
    groups = [select_texts(test, label) for label in labels]
    source = Split([*groups[0], *groups[1]], np.repeat(labels, list(map(len, groups))).tolist())
    source_sentiments = np.array([output["label"] for output in predict_sentiment(source.texts)])

    def rewrite_groups(example_count: int) -> list[str]:
        direction = tuple(select_texts(examples, label)[:example_count] for label in labels)
        return generator.rewrite(groups[0], None, direction) + generator.rewrite(groups[1], None, direction[::-1])

    def score_texts(texts: list[str]) -> Result:
        return score_transfer(classifier, source, texts) | {
            "flipped_by_model": np.mean(source_sentiments != [output["label"] for output in predict_sentiment(texts)]),
            "unchanged": np.mean(np.array(texts) == source.texts),
            "fluency_perplexity": compute_fluency_perplexity(texts, fluency_model),
        }

    scores, samples = {"Real sentences": score_texts(source.texts)}, None
    for example_count in EXAMPLE_COUNTS:
        texts = rewrite_groups(example_count)
        scores[f"{example_count:,} examples per label"] = score_texts(texts)
        samples = samples or list(zip(source.texts, texts, strict=True))[:: max(1, len(texts) // SAMPLE_COUNT)]
    return {"scores": scores, "samples": samples}


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    parser = create_parser(__doc__)
    parser.add_argument("--steps", type=int, default=1200, help="training steps (default: %(default)s)")
    parser.add_argument(
        "--fluency-model", default="openai-community/gpt2", metavar="MODEL", help="default: %(default)s"
    )
    parser.add_argument(
        "--sentiment-model",
        default="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        metavar="MODEL",
        help="default: %(default)s",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    args = build_parser().parse_args(argv)
    settings = {"steps": args.steps, "fluency_model": args.fluency_model, "sentiment_model": args.sentiment_model}
    rows = {"default": partial(measure_rewriting, CorpusLoader.from_arguments(args), **settings)}
    run_experiments([Experiment("rewriting-yelp_short", rows, settings)], args)


if __name__ == "__main__":
    main()
