"""Score the search for texts, with each label's name as a query and the texts of that label as the relevant ones."""

import argparse
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike
from sklearn.preprocessing import normalize

from topicvae import InputError, NoKnownWordsWarning, TopicModel, search_texts

from .baselines import STATIC_MODEL
from .corpora import CorpusLoader, Split
from .runner import Experiment, Result, create_parser, run_experiments

CORPORA = ("banking77", "hwu64")


def compute_mean_average_precision(split: Split, rank_rows: Callable[[str], ArrayLike]) -> float:
    """Score `rank_rows`, which returns row indices, best first. A relevant row that it omits has precision 0."""
    labels, scores = np.array(split.labels), []
    for label in sorted(set(labels.tolist())):
        is_relevant = labels[np.asarray(rank_rows(label.replace("_", " ")), int)] == label
        precisions = is_relevant.cumsum() / np.arange(1, len(is_relevant) + 1)
        scores.append(precisions[is_relevant].sum() / (labels == label).sum())
    return fmean(scores)


def measure_search(loader: CorpusLoader, name: str) -> Result:
    """Return the mean average precision of each method."""
    from model2vec import StaticModel

    split = loader.load_split(name)

    def rank_with_topicvae(model: TopicModel, query: str) -> ArrayLike:
        try:
            with warnings.catch_warnings(action="ignore", category=NoKnownWordsWarning):
                return search_texts(model, split.texts, query, len(split))["row"]
        except InputError:  # the model knows no word of the query
            return []

    static_model = StaticModel.from_pretrained(STATIC_MODEL, force_download=False)
    embeddings = normalize(static_model.encode(split.texts))
    methods = {
        "`search_texts`": partial(rank_with_topicvae, TopicModel().fit(split.texts)),
        "`search_texts`, `embedding_model=None`": partial(
            rank_with_topicvae, TopicModel(embedding_model=None).fit(split.texts)
        ),
        "potion, cosine similarity": lambda query: np.argsort(-embeddings @ static_model.encode([query])[0]),
    }
    return {"methods": {method: compute_mean_average_precision(split, rank) for method, rank in methods.items()}}


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    return create_parser(__doc__)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    args = build_parser().parse_args(argv)
    loader = CorpusLoader.from_arguments(args)
    run_experiments([Experiment("search", {name: partial(measure_search, loader, name) for name in CORPORA})], args)


if __name__ == "__main__":
    main()
