"""Revert each of the default preset's differences from the dc-ETM paper, and score it on held-out training texts."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any

from topicvae import TopicModel

from .corpora import CorpusLoader
from .runner import Experiment, Result, create_parser, run_experiments
from .topic_protocol import (
    LAYER_SIZES,
    add_layer_option,
    compute_mean_npmi,
    evaluate_topic_model,
    load_development_corpus,
)

ABLATIONS = {
    "default": {},
    "warm start only": {"max_steps": 0},
    "no warm start": {"warm_start": False},
    "no warm start, count encoder": {"warm_start": False, "encoder": "counts"},
    "embedding size 100": {"embedding_size": 100},
    "no biases": {"biases": False},
    "no uniform smoothing": {"word_floor": 0},
    "no noise or dropout": {"feature_noise": 0, "word_dropout": 0},
    "KL weight 1": {"kl_weight": 1},
    "no refinement": {"refine_steps": 0},
    "refinement without exponents": {"refine_power": 1, "rarity_power": 0},
    "no branch weight": {"branch_weight": 0},
    "no overlap penalty": {"overlap": 0},
    "no coherence reward": {"coherence": 0},
    "split likelihood": {"likelihood": "split"},
    "paper's optimizer": {"batch_size": 200, "learning_rate": 0.01, "encoder_rate": 1, "topic_rate": 1, "bias_rate": 1},
}


def measure_ablation(loader: CorpusLoader, name: str, layers: list[int], settings: dict[str, Any]) -> Result:
    """Return the protocol's metrics, and the NPMI by co-occurrence in the held-out texts."""
    corpus = load_development_corpus(loader, name)
    model = TopicModel(layers, vocabulary=corpus.vocabulary, settings=settings).fit(corpus.train.texts)
    return evaluate_topic_model(model, corpus) | {"held_out_npmi": compute_mean_npmi(model, corpus.test.texts)}


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    parser = create_parser(__doc__)
    parser.add_argument("--corpus", default="20ng-2k", metavar="NAME", help="default: %(default)s")
    add_layer_option(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    args = build_parser().parse_args(argv)
    measure = partial(measure_ablation, CorpusLoader.from_arguments(args), args.corpus, args.num_topics or LAYER_SIZES)
    rows = {name: partial(measure, settings) for name, settings in ABLATIONS.items()}
    run_experiments([Experiment(f"ablation-{args.corpus}", rows, {"num_topics": args.num_topics})], args)


if __name__ == "__main__":
    main()
