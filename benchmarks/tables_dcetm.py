"""This module renders the tables and plots of docs/dcetm-paper.md."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

from .markdown import format_table, format_value, load_record, load_rows
from .runner import Result

MAIN_CORPUS = "20ng-2k"
MAIN_EXPERIMENT = f"dcetm-paper-{MAIN_CORPUS}"
SEED_EXPERIMENTS = [MAIN_EXPERIMENT, f"{MAIN_EXPERIMENT}-seed-1", f"{MAIN_EXPERIMENT}-seed-2"]
PLOTTED_LAYERS = {0: "finest layer", 2: "middle layer", 4: "top layer"}
PAPER_MODELS = ["SawETM", "alpha", "alpha, policy", "beta", "beta, policy"]
SWITCH_ROWS = ["beta, policy", "1 sample", "untied embeddings", "reciprocal shape", "post-norm"]
SWITCH_ROWS += ["published optimization"]
ALPHA_ROWS = ["SawETM", "alpha", "alpha, policy", "alpha, no tree start"]
POLICY_ROWS = {
    "beta, fewer updates": "beta, ELBO",
    "beta": "beta, ELBO",
    "beta, policy": "beta, policy",
    "stepwise": "beta, stepwise policy",
}
PRINTED_TOPIC_COUNT = 6
SCORE_HEADER = ["Perplexity", "Diversity", "NMI"]

# Perplexity and diversity from Table 1 of the dc-ETM paper, and purity and NMI from its Table 2.
DCETM_PAPER_VALUES = {
    "r8": {
        "LDA": (996, 0.288, 0.657, 0.405),
        "SawETM": (530, 0.207, 0.759, 0.396),
        "alpha": (521, 0.212, 0.763, 0.437),
        "alpha, policy": (463, 0.279, 0.775, 0.446),
        "beta": (427, 0.346, 0.763, 0.456),
        "beta, policy": (420, 0.379, 0.783, 0.486),
    },
    "20ng-2k": {
        "LDA": (1091, 0.356, 0.418, 0.452),
        "SawETM": (732, 0.175, 0.387, 0.393),
        "alpha": (730, 0.281, 0.418, 0.445),
        "alpha, policy": (707, 0.385, 0.422, 0.456),
        "beta": (710, 0.429, 0.450, 0.462),
        "beta, policy": (647, 0.456, 0.486, 0.558),
    },
    "webkb": {
        "LDA": (None, None, 0.534, 0.112),
        "SawETM": (None, None, 0.518, 0.206),
        "alpha": (None, None, 0.632, 0.284),
        "alpha, policy": (None, None, 0.643, 0.337),
        "beta": (None, None, 0.673, 0.336),
        "beta, policy": (None, None, 0.693, 0.385),
    },
}


def _format_pair(value: float, paper_value: float | None, specification: str) -> str:
    cell = format(value, specification)
    return cell if paper_value is None else f"{cell} ({paper_value:{specification}})"


def _format_scores(results: list[Result]) -> list[str]:
    """Format the cells of `SCORE_HEADER` as means over `results`, with the range if there are several."""

    def format_mean(values: list[float], specification: str) -> str:
        mean, low, high = (format(reduce(values), specification) for reduce in (fmean, min, max))
        return mean if len(values) == 1 else f"{mean} ({low} to {high})"

    return [
        format_mean([result["paper_perplexity"] for result in results], ",.0f"),
        format_mean([result["diversity"] for result in results], ".3f"),
        format_mean([result["all_layers"]["nmi"] for result in results], ".1%"),
    ]


def _list_main_rows() -> list[tuple[str, str, Result, tuple[float | None, ...]]]:
    """Return the corpus, the name, the result and the paper's values of each row of Tables 1 and 2."""
    rows = []
    for corpus, paper_values in DCETM_PAPER_VALUES.items():
        results = load_rows(f"dcetm-paper-{corpus}")
        for name in filter(results.__contains__, [*PAPER_MODELS, "paper preset"]):
            values = paper_values.get("beta, policy" if name == "paper preset" else name, (None,) * 4)
            rows.append((corpus, name, results[name], values))
    return rows


def render_perplexities() -> str:
    """Render Table 1, with the paper's values in parentheses."""
    lines = [
        [
            corpus,
            name,
            f"{result['steps']:,}",
            _format_pair(result["paper_perplexity"], perplexity, ",.0f"),
            " / ".join(f"{value:,.0f}" for value in result["by_layer"]["paper_perplexity"]),
            _format_pair(result["diversity"], diversity, ".3f"),
        ]
        for corpus, name, result, (perplexity, diversity, _, _) in _list_main_rows()
    ]
    return format_table(["Corpus", "Model", "Steps", "Perplexity", "By layer, finest first", "Diversity"], lines)


def render_clustering() -> str:
    """Render Table 2, with the paper's values in parentheses."""
    lines = [
        [
            corpus,
            name,
            _format_pair(result["all_layers"]["purity"], purity, ".1%"),
            _format_pair(result["all_layers"]["nmi"], nmi, ".1%"),
            *(
                format_value(result.get(key, {}).get("nmi"), ".1%")
                for key in ("finest_layer", "z_scores", "z_scored_proportions")
            ),
        ]
        for corpus, name, result, (_, _, purity, nmi) in _list_main_rows()
    ]
    header = ["Corpus", "Model", "Purity", "NMI", "NMI, layer 0", "NMI, z-scored θ", "NMI, z-scored proportions"]
    return format_table(header, lines)


def render_switches() -> str:
    """Render the effect of each of the authors' choices."""
    rows = load_rows(MAIN_EXPERIMENT)
    lines = [[name, *_format_scores([rows[name]]), str(rows[name]["fit_cpu_seconds"])] for name in SWITCH_ROWS]
    return format_table(["Row", *SCORE_HEADER, "CPU seconds"], lines)


def render_seed_comparison(titles: dict[str, str]) -> str:
    """Render the rows that are the keys of `titles`, over the seeds that each was run with."""
    lines = []
    for name, title in titles.items():
        results = [rows[name] for rows in map(load_rows, SEED_EXPERIMENTS) if name in rows]
        update_count = results[0]["steps"] * (len(results[0]["by_layer"]["diversity"]) if name == "stepwise" else 1)
        lines.append([title, f"{update_count:,}", str(len(results)), *_format_scores(results)])
    return format_table(["Model", "Updates of each weight", "Seeds", *SCORE_HEADER], lines)


def render_unseen_test_split() -> str:
    """Render the models that were fitted on the training split alone."""
    lines = [
        [name, f"{result['test_perplexity']:,.0f}", *_format_scores([result])]
        for name, result in load_rows(f"dcetm-unseen-{MAIN_CORPUS}").items()
    ]
    return format_table(["Model", "Test perplexity", "Perplexity of training texts", *SCORE_HEADER[1:]], lines)


def render_top_layer_topics() -> str:
    """Render Figure 3: the top words of the first topics in the top layer."""
    rows = load_rows(MAIN_EXPERIMENT)
    names = ["beta, policy", "SawETM"]
    topics = zip(*(rows[name]["top_layer_words"][:PRINTED_TOPIC_COUNT] for name in names), strict=True)
    return format_table(["Topic", *names], ([str(index), *map(" ".join, pair)] for index, pair in enumerate(topics)))


def plot_likelihood_curves(path: Path) -> None:
    """Save Figure 2: each model's log-likelihood by training step, in three layers."""
    from matplotlib.figure import Figure  # in the `benchmarks` extra

    record = load_record(MAIN_EXPERIMENT)
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    all_axes = figure.subplots(1, len(PLOTTED_LAYERS), sharey=True)
    for axes, (layer, title) in zip(all_axes, PLOTTED_LAYERS.items(), strict=True):
        for name in PAPER_MODELS:
            curve = np.array(record["rows"][name]["curve"])
            steps = np.linspace(0, record["settings"]["steps"], len(curve) + 1)[1:]
            axes.plot(steps, curve[:, layer], label=name, linestyle="--" if "policy" in name else "-")
        axes.set(title=title, xlabel="step")
    all_axes[0].set_ylabel("log-likelihood per token")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def plot_embeddings(path: Path) -> None:
    """Save Figure 5: t-SNE projections of the topic and word embeddings, with the silhouettes of their groups."""
    from matplotlib.figure import Figure  # in the `benchmarks` extra

    rows = load_rows(MAIN_EXPERIMENT)
    figure = Figure(figsize=(11, 9), layout="constrained")
    for column, name in zip(figure.subplots(2, 2).T, ["beta, policy", "SawETM"], strict=True):
        for axes, (key, title) in zip(column, {"trees": "finest topics", "words": "top words"}.items(), strict=True):
            projection = rows[name]["projection"][key]
            colors = {"c": projection["groups"], "cmap": "tab20" if key == "trees" else "Dark2"}
            axes.scatter(*np.transpose(projection["points"]), s=16, **colors)
            if "labels" in projection:
                words, points, groups = (np.array(projection[field]) for field in ("labels", "points", "groups"))
                for group in np.unique(groups):
                    label, center = ", ".join(words[groups == group][:3]), points[groups == group].mean(axis=0)
                    axes.annotate(label, center, xytext=(0, 16), textcoords="offset points", ha="center", fontsize=9)
                axes.margins(0.2)
            axes.set(title=f"{name}: {title}, silhouette {projection['silhouette']:.2f}", xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


DCETM_TABLES: dict[str, Callable[[], str]] = {
    "dcetm-perplexity": render_perplexities,
    "dcetm-clustering": render_clustering,
    "dcetm-switches": render_switches,
    "dcetm-alpha": partial(render_seed_comparison, {name: name for name in ALPHA_ROWS}),
    "dcetm-policy": partial(render_seed_comparison, POLICY_ROWS),
    "dcetm-unseen": render_unseen_test_split,
    "dcetm-top-layer": render_top_layer_topics,
}
DCETM_PLOTS: dict[str, Callable[[Path], None]] = {
    "layers.png": plot_likelihood_curves,
    "embeddings.png": plot_embeddings,
}
