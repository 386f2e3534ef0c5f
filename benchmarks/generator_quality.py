"""Measure the perplexity or the steering accuracy of a `TopicGenerator` with an LSTM decoder."""

import argparse
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from topicvae import TopicGenerator

from .corpora import CorpusLoader, Split
from .generator_protocol import TRAINING_SIZES, evaluate_real_texts, evaluate_steering
from .measurement import profile_call
from .runner import Experiment, Result, create_parser, run_experiments

DEFAULT_CORPORA = {"perplexity": "ptb", "steering": "ag_news"}
HELD_OUT_TEXT_COUNT = 1600


def load_splits(loader: CorpusLoader, name: str, split_name: str) -> tuple[Split, Split]:
    """Load the training and evaluation splits. The split "held-out" is the last 1,600 training texts."""
    train = loader.load_split(name)
    if split_name != "held-out":
        return train, loader.load_split(name, split_name)
    boundary = max(0, len(train) - HELD_OUT_TEXT_COUNT)
    return train.take(boundary), train.select(range(boundary, len(train)))


def measure_perplexity(
    loader: CorpusLoader, name: str, split_name: str, options: dict[str, Any], sample_count: int
) -> Result:
    """Train a generator, and return the cost of training and the result of its `perplexity` method."""
    train, test = load_splits(loader, name, split_name)
    generator, fit_profile = profile_call(TopicGenerator(**options).fit, train.texts)
    return generator.perplexity(test.texts, sample_count) | {"fit": fit_profile}


def measure_steering(
    loader: CorpusLoader, name: str, split_name: str, options: dict[str, Any], text_count: int
) -> Result:
    """Train a generator on the first `text_count` texts, and return the cost of training and the protocol's metrics."""
    train, test = load_splits(loader, name, split_name)
    train = train.take(text_count)
    generator, fit_profile = profile_call(TopicGenerator(**options).fit, train.texts)
    return evaluate_steering(generator, train, test) | generator.latent_use_ | {"fit": fit_profile}


def measure_real_text(loader: CorpusLoader, name: str, split_name: str, text_count: int) -> Result:
    """Return the protocol's metrics for the reference texts."""
    train, test = load_splits(loader, name, split_name)
    return evaluate_real_texts(train.take(text_count), test)


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    parser = create_parser(__doc__)
    parser.add_argument("experiment", choices=DEFAULT_CORPORA)
    parser.add_argument("--corpus", metavar="NAME", help="default: ptb for perplexity, ag_news for steering")
    parser.add_argument(
        "--split",
        choices=["test", "validation", "held-out"],
        default="test",
        help="the evaluation texts; held-out is the last 1,600 training texts (default: %(default)s)",
    )
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="arguments of TopicGenerator")
    parser.add_argument("--samples", type=int, default=50, help="importance samples (default: %(default)s)")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    args = build_parser().parse_args(argv)
    name = args.corpus or DEFAULT_CORPORA[args.experiment]
    data = CorpusLoader.from_arguments(args), name, args.split
    settings = {"split": args.split, "options": args.options}
    rows = {}
    if args.experiment == "perplexity":
        settings["samples"] = args.samples
        rows["default"] = partial(measure_perplexity, *data, args.options, args.samples)
    else:
        for text_count, num_topics in TRAINING_SIZES:
            options = {"num_topics": num_topics} | args.options
            rows[f"{text_count:,} texts"] = partial(measure_steering, *data, options, text_count)
            bilstm_options = options | {"settings": options.get("settings", {}) | {"lexical_size": 0}}
            rows[f"{text_count:,} texts, BiLSTM only"] = partial(measure_steering, *data, bilstm_options, text_count)
        rows["real text"] = partial(measure_real_text, *data, max(TRAINING_SIZES)[0])
    run_experiments([Experiment(f"{args.experiment}-{name}", rows, settings)], args)


if __name__ == "__main__":
    main()
