"""Compare the default `TopicModel` with tomotopy's LDA on the test splits, and measure its stability across seeds."""

import argparse
from collections.abc import Sequence
from functools import partial
from itertools import permutations
from statistics import fmean

from topicvae import TopicModel

from .baselines import LdaBaseline
from .corpora import CorpusLoader
from .runner import Experiment, Result, create_parser, run_experiments
from .topic_protocol import add_layer_option, evaluate_topic_model, get_layer_sizes, load_bag_of_words

MODEL_CLASSES = {"topicvae": TopicModel, "tomotopy": LdaBaseline}
MIN_COMMON_TOP_WORDS = 7


def measure_quality(loader: CorpusLoader, name: str, layers: list[int], seeds: list[int], model_name: str) -> Result:
    """Return the mean of each metric over `seeds`."""
    corpus = load_bag_of_words(loader, name)
    runs = []
    for seed in seeds:
        model = MODEL_CLASSES[model_name](layers, vocabulary=corpus.vocabulary, seed=seed).fit(corpus.train.texts)
        runs.append(evaluate_topic_model(model, corpus))
    means = {metric: fmean(run[metric] for run in runs) for metric in runs[0]}
    return {"corpus": name, "model": model_name, "seeds": seeds, **means}


def measure_stability(loader: CorpusLoader, name: str, layers: list[int], seeds: list[int]) -> Result:
    """Return the fraction of top-layer topics that have 7 of their top 10 words in a topic of another seed."""
    corpus = load_bag_of_words(loader, name)
    topics_by_seed = [
        TopicModel(layers, vocabulary=corpus.vocabulary, seed=seed).fit(corpus.train.texts).topics(-1) for seed in seeds
    ]
    has_match = [
        any(len(set(topic) & set(other_topic)) >= MIN_COMMON_TOP_WORDS for other_topic in other_topics)
        for topics, other_topics in permutations(topics_by_seed, 2)
        for topic in topics
    ]
    return {"seeds": seeds, "matched_fraction": fmean(has_match)}


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    parser = create_parser(__doc__)
    parser.add_argument("--corpora", nargs="+", default=["20ng"], metavar="NAME", help="default: 20ng")
    parser.add_argument("--models", nargs="+", choices=MODEL_CLASSES, default=list(MODEL_CLASSES), help="default: both")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    parser.add_argument("--stability", action="store_true", help="measure stability instead of comparing models")
    add_layer_option(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.stability and len(args.seeds) < 2:
        parser.error(f"--stability requires at least 2 --seeds, got {len(args.seeds)}")
    loader = CorpusLoader.from_arguments(args)
    rows = {}
    for name in args.corpora:
        arguments = loader, name, args.num_topics or get_layer_sizes(name), args.seeds
        if args.stability:
            rows[name] = partial(measure_stability, *arguments)
            continue
        for model_name in args.models:
            rows[f"{name}, {model_name}, seeds {args.seeds}"] = partial(measure_quality, *arguments, model_name)
    experiment_name = "stability" if args.stability else "lda-comparison"
    run_experiments([Experiment(experiment_name, rows, {"num_topics": args.num_topics})], args)


if __name__ == "__main__":
    main()
