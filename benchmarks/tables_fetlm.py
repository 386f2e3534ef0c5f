"""This module renders the tables and the plot of docs/fetlm-paper.md."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from .markdown import format_table, format_text_block, load_rows
from .runner import Result
from .tables_quality import PERPLEXITY_COLUMNS, render_experiment

TOPIC_COLUMNS = {"NPMI": ("npmi", ".3f"), "Entropy": ("document_entropy", ".2f")}
STUDY_COLUMNS = PERPLEXITY_COLUMNS | TOPIC_COLUMNS
LATENT_ACCURACY_COLUMNS = {
    "2,000 labels": ("few_label_accuracy", ".1%"),
    "Mean of 10 sets": ("mean_few_label_accuracy", ".1%"),
    "Samples": ("sample_accuracy", ".1%"),
    "20,000 labels": ("accuracy", ".1%"),
    "z_t only": ("topic_latent_accuracy", ".1%"),
    "z_s only": ("sequence_latent_accuracy", ".1%"),
    "KL z_s": ("kl_sequence", ".1f"),
    "Majority class": ("majority", ".1%"),
}
TRANSFER_COLUMNS = {
    "Label flipped": ("flipped", ".1%"),
    "Content retained": ("retained", ".1%"),
    "Both": ("flipped_and_retained", ".1%"),
}
STYLE_TRANSFER_COLUMNS = {
    "KL z_s": ("kl_sequence", ".1f"),
    **TRANSFER_COLUMNS,
    "Retained without a change": ("retained_without_change", ".1%"),
}


def render_bleu(experiment_name: str) -> str:
    """Render the BLEU scores of each model and decoding method of an experiment."""

    def format_orders(scores: Result, metric: str) -> str:
        return " / ".join(f"{scores[f'{metric}_{order}']:.3f}" for order in (2, 3, 4, 5))

    lines = []
    for variant, result in load_rows(experiment_name).items():
        for decoding, scores in result["bleu"].items():
            name = variant if decoding == "default" else f"{variant}, {decoding}"
            lines.append([name, *(format_orders(scores, metric) for metric in ("test_bleu", "self_bleu", "bleu_f1"))])
    return format_table(["Model", "Test-BLEU-2 / 3 / 4 / 5", "Self-BLEU", "BLEU-F1"], lines)


def render_latent_samples() -> str:
    """Render the default generator's samples by topic, by interpolation and by traversal."""
    lines = []
    for kind, texts in load_rows("latents-yelp_short")["default"]["samples"].items():
        lines += [f"{kind}:", *(f"  {text}" for text in texts)]
    return format_text_block(lines)


def plot_latent_projection(path: Path) -> None:
    """Save the t-SNE projection of the latents of Yelp reviews, colored by rating."""
    from matplotlib.figure import Figure  # in the `benchmarks` extra

    projection = load_rows("latents-yelp")["default"]["projection"]
    figure = Figure(figsize=(5.5, 4), layout="constrained")
    axes = figure.subplots()
    ratings = [int(label) for label in projection["labels"]]
    points = axes.scatter(*np.transpose(projection["points"]), c=ratings, s=9, cmap="viridis")
    axes.set_axis_off()
    figure.legend(*points.legend_elements(), title="stars", loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


FETLM_TABLES: dict[str, Callable[[], str]] = {
    "ptb": partial(render_experiment, "fetlm-paper-ptb", "Model", PERPLEXITY_COLUMNS | {"NPMI": TOPIC_COLUMNS["NPMI"]}),
    "ptb-bleu": partial(render_bleu, "fetlm-paper-ptb"),
    "imdb": partial(render_experiment, "fetlm-topics-imdb", "Model", STUDY_COLUMNS),
    "imdb-bleu": partial(render_bleu, "fetlm-topics-imdb"),
    "discriminator": partial(render_experiment, "fetlm-discriminator-ptb", "Model", STUDY_COLUMNS),
    "preset": partial(render_experiment, "fetlm-preset-ptb", "Model", STUDY_COLUMNS | {"ELBO": ("elbo", ".1e")}),
    "topic-cost": partial(render_experiment, "fetlm-perplexity-ptb", "Model", STUDY_COLUMNS),
    "latent-accuracy": partial(render_experiment, "latents-yelp", "Features", LATENT_ACCURACY_COLUMNS),
    "style-transfer": partial(render_experiment, "latents-yelp_short", "Model", STYLE_TRANSFER_COLUMNS),
    "latent-samples": render_latent_samples,
}
FETLM_PLOTS = {"latents.png": plot_latent_projection}
