"""Reproduce Tables 1 and 2 and Figures 2, 3 and 5 of the dc-ETM paper.

As in the authors' code, each model is fitted on 80% of the tokens of every text, from both splits, and the paper's
perplexity is that of the other 20%. With --unseen-test-split, it is fitted on the training split alone, and the test
perplexity is that of document completion on the test split.
"""

import argparse
import copy
import time
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.manifold import TSNE
from sklearn.metrics import silhouette_score
from sklearn.preprocessing import scale
from torch.nn.utils.rnn import pad_sequence

from topicvae import TopicModel, TrainingCallback, TrainingState, metrics

from .baselines import LdaBaseline
from .corpora import CorpusLoader
from .runner import Experiment, Result, create_parser, run_experiments
from .topic_protocol import (
    add_layer_option,
    compute_layer_diversities,
    compute_layer_perplexities,
    get_layer_sizes,
    infer_layer_proportions,
    load_bag_of_words,
)

# The rows that compare models use the paper's own objective, and a cap that lets them converge in fewer steps.
COMPARISON_SETTINGS = {"kl_weight": 1.0, "word_dropout": 0.0, "length_cap": 4.0}
# The further settings that each of them changes in the paper preset, which it trains for --steps steps.
PAPER_MODELS: dict[str, dict[str, Any]] = {
    "SawETM": {"skip_connections": False, "objective": "elbo"},
    "alpha": {"variant": "alpha", "objective": "elbo"},
    "alpha, policy": {"variant": "alpha"},
    "beta": {"objective": "elbo"},
    "beta, policy": {},
}
PUBLISHED_OPTIMIZATION = {
    "tree_start": False,
    "kl_warmup": 0.0,
    "length_cap": None,
    "learning_rate": 0.01,
    "encoder_rate": 1.0,
    "topic_rate": 1.0,
    "betas": (0.9, 0.999),
    "cooldown": 0.0,
}
SWITCHES: dict[str, dict[str, Any]] = {
    "1 sample": {"draws": 1},
    "untied embeddings": {"untied_embeddings": True},
    "reciprocal shape": {"shape_head": "reciprocal"},
    "post-norm": {"post_norm": True},
    "stepwise": {"stepwise_updates": True},
    "beta, fewer updates": {"objective": "elbo"},
    "published optimization": PUBLISHED_OPTIMIZATION,
    "alpha, no tree start": {"variant": "alpha", "tree_start": False},
}
ELBO_UPDATE_RATIO = 2 / 5  # the updates per batch of the authors' ELBO trainer, relative to their policy trainer
PROJECTED_MODELS = ("beta, policy", "SawETM")
PROJECTED_TOPIC_COUNT = 8
TOP_WORD_COUNT = 10
STANDARDIZATION_BATCH_SIZE = 200  # as in the authors' code
CURVE_POINT_COUNT = 40


class LikelihoodCallback(TrainingCallback):
    """Records each layer's mean log-likelihood of a token in the current training batch.

    Args:
        counts: The word counts of the training texts, of shape `(num_texts, vocabulary_size)`, with no empty row.
        interval: The number of steps between two points.

    Attributes:
        curve: For each point, one log-likelihood for each layer.
    """

    def __init__(self, counts: sparse.csr_array, interval: int) -> None:
        self.counts = counts
        self.interval = interval
        self.curve: list[list[float]] = []

    @torch.no_grad()
    def on_step_begin(self, state: TrainingState) -> None:
        """Add a point to `curve` every `interval` steps."""
        if (state.step + 1) % self.interval:
            return
        # A forward pass in training mode updates running statistics and draws samples. The copy and the forked
        # random state keep it from changing the run.
        model = copy.deepcopy(state.model).cpu()
        counts = torch.from_numpy(self.counts[state.row_indices].toarray())
        input_ids = pad_sequence([torch.repeat_interleave(row) for row in counts], batch_first=True)
        attention_mask = torch.arange(input_ids.shape[1]) < counts.sum(dim=1, keepdim=True)
        with torch.random.fork_rng(devices=[]):
            output = model(input_ids=input_ids, attention_mask=attention_mask)
        log_likelihoods = [
            torch.xlogy(counts, proportions @ word_topic_matrix.T).sum() / counts.sum()
            for proportions, word_topic_matrix in zip(output.proportions, output.tables, strict=True)
        ]
        self.curve.append(torch.stack(log_likelihoods).tolist())


def standardize_in_batches(theta: np.ndarray) -> np.ndarray:
    """Convert each column of `theta` to z-scores within random batches of rows, as the authors' code does."""
    z_scores, rows = np.empty(theta.shape), np.random.default_rng(0).permutation(len(theta))
    for batch in np.array_split(rows, max(1, len(theta) // STANDARDIZATION_BATCH_SIZE)):
        z_scores[batch] = scale(theta[batch].astype(np.float64))
    return z_scores


def project_embeddings(model: TopicModel) -> Result:
    """Compute the t-SNE coordinates of Figure 5, and the silhouettes of its groups by cosine distance.

    Returns:
        Under "trees", the finest topics, grouped by their top-layer ancestor. Under "words", the top words of the most
        prevalent finest topics that share none, grouped by topic.
    """

    def project(embeddings: np.ndarray, groups: np.ndarray) -> Result:
        embeddings = embeddings - embeddings.mean(axis=0)
        tsne = TSNE(perplexity=min(15, len(groups) - 1), metric="cosine", random_state=0)
        has_silhouette = 1 < len(set(groups)) < len(groups)
        return {
            "points": tsne.fit_transform(embeddings).astype(float).round(1).tolist(),
            "groups": groups.tolist(),
            "silhouette": silhouette_score(embeddings, groups, metric="cosine") if has_silhouette else None,
        }

    roots = model.tree_.get_ancestors(-1)
    top_words, words = model.topics(0, top_n=TOP_WORD_COUNT), []
    for topic in np.argsort(-model.shares(0), kind="stable"):
        if len(words) < PROJECTED_TOPIC_COUNT * TOP_WORD_COUNT and set(words).isdisjoint(top_words[topic]):
            words += top_words[topic]
    decoder = model.model_.decoder
    word_embeddings = decoder.word_embeddings.numpy(force=True)[[model.vocabulary_.index(word) for word in words]]
    return {
        "trees": project(decoder.topic_embeddings.numpy(force=True)[: len(roots)], roots),
        "words": project(word_embeddings, np.arange(len(words)) // TOP_WORD_COUNT) | {"labels": words},
    }


def build_model(
    variant: str, layers: list[int], vocabulary: list[str], steps: int, seed: int
) -> TopicModel | LdaBaseline:
    """Return the unfitted model of a row."""
    if variant == "LDA":
        return LdaBaseline(layers, vocabulary=vocabulary, seed=seed)
    if variant == "paper preset":
        return TopicModel(layers, preset="paper", vocabulary=vocabulary, seed=seed)
    if variant == "stepwise":  # a step updates each weight once per layer
        steps //= len(layers)
    elif variant == "beta, fewer updates":
        steps = round(ELBO_UPDATE_RATIO * steps)
    settings = COMPARISON_SETTINGS | {"max_steps": steps} | (PAPER_MODELS | SWITCHES)[variant]
    return TopicModel(layers, preset="paper", vocabulary=vocabulary, seed=seed, settings=settings)


def measure_variant(
    loader: CorpusLoader, name: str, layers: list[int], steps: int, is_test_unseen: bool, variant: str, seed: int
) -> Result:
    """Train one model, and return its metrics by layer, its clustering scores and the data of the figures."""
    corpus = load_bag_of_words(loader, name)
    texts = corpus.train.texts if is_test_unseen else [*corpus.train.texts, *corpus.test.texts]
    observed_texts, held_out_counts = corpus.split_for_completion(texts)
    model, start_time = build_model(variant, layers, corpus.vocabulary, steps, seed), time.process_time()
    result: Result = {"variant": variant, "seed": seed}
    has_figures = seed == 0 and not is_test_unseen and variant in PAPER_MODELS
    if has_figures:
        callback = LikelihoodCallback(corpus.count_words(observed_texts), max(1, steps // CURVE_POINT_COUNT))
        model.fit(observed_texts, callbacks=[callback])
        result |= {"curve": callback.curve, "top_layer_words": model.topics(-1, top_n=TOP_WORD_COUNT)}
    else:
        model.fit(observed_texts)
    result["fit_cpu_seconds"] = round(time.process_time() - start_time)
    if isinstance(model, TopicModel):
        result["steps"] = len(model.losses_)
    if has_figures and variant in PROJECTED_MODELS:
        result["projection"] = project_embeddings(model)

    by_layer = {
        "paper_perplexity": compute_layer_perplexities(model, observed_texts, held_out_counts),
        "diversity": compute_layer_diversities(model),
    }
    if is_test_unseen:
        by_layer["test_perplexity"] = compute_layer_perplexities(model, *corpus.split_for_completion(corpus.test.texts))
    proportions = infer_layer_proportions(model, corpus.test.texts)
    concatenated = np.hstack(proportions)
    features = {"all_layers": np.sqrt(concatenated)}
    if seed == 0 and not is_test_unseen and variant not in SWITCHES:
        lengths = corpus.count_words(corpus.test.texts).sum(axis=1)
        features |= {
            "finest_layer": np.sqrt(proportions[0]),
            "z_scores": standardize_in_batches(concatenated * lengths[:, None]),
            "z_scored_proportions": standardize_in_batches(concatenated),
        }
    return result | {
        **{metric: fmean(values) for metric, values in by_layer.items()},
        **{key: metrics.clustering(values, corpus.test.labels) for key, values in features.items()},
        "by_layer": by_layer,
    }


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    parser = create_parser(__doc__)
    parser.add_argument("--corpora", nargs="+", default=["20ng-2k"], metavar="NAME", help="default: 20ng-2k")
    parser.add_argument("--steps", type=int, default=1000, help="for the paper's models (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="each seed has its own result file (default: %(default)s)")
    parser.add_argument("--unseen-test-split", action="store_true", help="fit on the training split alone")
    add_layer_option(parser)
    return parser


def get_experiment_name(corpus: str, seed: int = 0, is_test_unseen: bool = False) -> str:
    """Return the stem of a result file."""
    return f"dcetm-{'unseen' if is_test_unseen else 'paper'}-{corpus}" + (f"-seed-{seed}" if seed else "")


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    args = build_parser().parse_args(argv)
    loader = CorpusLoader.from_arguments(args)
    settings = {"steps": args.steps, "num_topics": args.num_topics}
    experiments = []
    for name in args.corpora:
        layers = args.num_topics or get_layer_sizes(name)
        measure = partial(measure_variant, loader, name, layers, args.steps, args.unseen_test_split)
        variants = ("LDA", *PAPER_MODELS, *SWITCHES, "paper preset")
        rows = {variant: partial(measure, variant, args.seed) for variant in variants}
        experiments.append(Experiment(get_experiment_name(name, args.seed, args.unseen_test_split), rows, settings))
    run_experiments(experiments, args)


if __name__ == "__main__":
    main()
