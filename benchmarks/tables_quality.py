"""This module renders the tables of docs/results.md."""

from collections.abc import Callable
from functools import partial
from statistics import fmean

from .markdown import (
    Columns,
    format_cells,
    format_provenance,
    format_results,
    format_table,
    format_text_block,
    format_value,
    load_rows,
)

TOPIC_COLUMNS = {
    "Perplexity": ("perplexity", ",.0f"),
    "Diversity": ("diversity", ".3f"),
    "NPMI": ("npmi", ".3f"),
    "Purity": ("purity", ".1%"),
    "NMI": ("nmi", ".1%"),
    "Path agreement": ("path_agreement", ".3f"),
}
ABLATION_COLUMNS = TOPIC_COLUMNS | {"Held-out NPMI": ("held_out_npmi", ".3f")}
CLUSTERING_COLUMNS = {"topicvae": ("nmi", ".1%"), "tomotopy": ("lda_nmi", ".1%")}
ASSIGNMENT_FEATURES = {
    "Outliers among the other 20% of `banking77`": ("banking77_outliers", ".1%"),
    "Outliers in `hwu64`": ("hwu64_outliers", ".1%"),
    "Outliers in `ag_news`": ("ag_news_outliers", ".1%"),
    "Adjusted Rand index of the finest layers of two seeds": ("seed_agreement", ".2f"),
    "Accuracy on the unlabeled texts, with 5 labels per intent": ("label_accuracy", ".1%"),
}
SEED_WORD_COLUMNS = {
    "Seed words in the top 10": ("top_word_fraction", ".0%"),
    "Precision": ("precision", ".0%"),
    "Recall": ("recall", ".0%"),
}
PARTIAL_FIT_COLUMNS = {
    "Added topics in layer 0": ("added_topic_count", ".0f"),
    "Old texts with an unchanged top-layer topic": ("unchanged_fraction", ".1%"),
    "Recall of the new class": ("recall", ".0%"),
}
KL_COLUMNS = {"KL z_t": ("kl_topic", ".1f"), "KL z_s": ("kl_sequence", ".1f")}
PERPLEXITY_COLUMNS = {
    "Importance-weighted": ("importance_weighted", ",.1f"),
    "ELBO": ("elbo", ",.1f"),
    "Reconstruction": ("reconstruction", ",.1f"),
    **KL_COLUMNS,
    "MI z_s": ("mutual_information", ".1f"),
}
LATENT_USE_COLUMNS = {"MI z_t": ("mutual_information_topic", ".1f"), "Active units": ("active_units", ".0f")}
TOPIC_ACCURACY_COLUMNS = {"Topic accuracy": ("topic_accuracy", ".3f")}
STEERING_COLUMNS = {
    "Active topics": ("active_topic_count", ".0f"),
    "Reference accuracy": ("reference_accuracy", ".3f"),
    **TOPIC_ACCURACY_COLUMNS,
}
NGRAM_COLUMNS = {
    "Repeated bigrams": ("repeated_bigrams", ".3f"),
    "Distinct bigrams": ("distinct_bigrams", ".3f"),
    "Copied 8-grams": ("copied_8grams", ".3f"),
}
LENGTH_COLUMNS = {"Words": ("mean_word_count", ".0f")}
FLUENCY_COLUMNS = {"GPT-2 perplexity": ("fluency_perplexity", ".1f"), **LENGTH_COLUMNS}
PROMPTING_COLUMNS = TOPIC_ACCURACY_COLUMNS | LENGTH_COLUMNS | NGRAM_COLUMNS | {"Texts/s": ("texts_per_second", ",.1f")}
TRAINING_DATA_COLUMNS = {"Accuracy": ("accuracy", ".1%")} | LENGTH_COLUMNS | NGRAM_COLUMNS
CHECKPOINT_COLUMNS = {
    "Merged (MB)": ("merged_megabytes", ".0f"),
    "Adapter-only (MB)": ("adapter_only_megabytes", ".1f"),
    "Ratio": ("size_ratio", ".3f"),
    "Equal texts": ("equal_texts", ".0%"),
}
GENERATION_CORPORA = ("ag_news", "banking77")


def render_experiment(name: str, title: str, columns: Columns) -> str:
    """Render each row of the experiment `name` that has a value in the first of `columns`."""
    required_key, _ = next(iter(columns.values()))
    rows = {row_name: result for row_name, result in load_rows(name).items() if required_key in result}
    return format_results(title, rows, columns)


def render_assignments() -> str:
    """Render each model's AMI on every corpus, with its mean and its total time."""
    rows = load_rows("assignments")
    lines = []
    for model in next(iter(rows.values()))["models"]:
        results = [row["models"][model] for row in rows.values()]
        scores = [100 * result["ami"] for result in results]
        seconds = sum(result.get("seconds", 0) for result in results) or None
        lines.append([model, *(f"{score:.1f}" for score in [*scores, fmean(scores)]), format_value(seconds, ",.0f")])
    return format_table(["Model", *rows, "Mean", "Total seconds"], lines) + format_provenance(rows.values())


def render_assignment_features() -> str:
    """Render the measurements of outliers, seeds and partial labels, one per line."""
    lines = zip(
        ASSIGNMENT_FEATURES,
        format_cells(load_rows("assignment-features")["features"], ASSIGNMENT_FEATURES),
        strict=True,
    )
    return format_table(["Measurement", "Result"], lines)


def render_search() -> str:
    """Render the mean average precision of each search method on every corpus."""
    rows = load_rows("search")
    methods = next(iter(rows.values()))["methods"]
    lines = [[method, *(f"{row['methods'][method]:.3f}" for row in rows.values())] for method in methods]
    return format_table(["Method", *rows], lines) + format_provenance(rows.values())


def render_lda_comparison() -> str:
    """Render the comparison with LDA, with one line for each corpus, model and list of seeds."""
    lines = [
        [result["corpus"], result["model"], ", ".join(map(str, result["seeds"])), *format_cells(result, TOPIC_COLUMNS)]
        for result in load_rows("lda-comparison").values()
    ]
    return format_table(["Corpus", "Model", "Seeds", *TOPIC_COLUMNS], lines)


def render_steering(name: str, columns: Columns) -> str:
    """Render the rows of the experiment `name` that the generation protocol scored."""
    rows = {row_name: result for row_name, result in load_rows(name).items() if "reference_accuracy" in result}
    return format_results("Training set", rows, STEERING_COLUMNS | columns)


def render_strengths() -> str:
    """Render the scores of each steering strength other than the default."""
    rows = load_rows("pretrained-decoder")
    strengths = {name.removeprefix("strength "): rows[name] for name in rows if name.startswith("strength ")}
    return format_results("`strength`", strengths, TOPIC_ACCURACY_COLUMNS | FLUENCY_COLUMNS | NGRAM_COLUMNS)


def render_checkpoints() -> str:
    """Render the comparison of merged and adapter-only checkpoints."""
    rows = load_rows("pretrained-decoder")
    checkpoints = {name.removeprefix("checkpoints, "): rows[name] for name in rows if name.startswith("checkpoints")}
    return format_results("Generator", checkpoints, CHECKPOINT_COLUMNS)


def render_prompting(corpus: str) -> str:
    """Render the scores of each method on `corpus`, and its first sample."""
    rows = load_rows(f"prompting-{corpus}")
    samples = {name: next(iter(result["samples"].items())) for name, result in rows.items() if result["samples"]}
    lines = [f"{name}: {texts[0]}" for name, (_, texts) in samples.items()]
    sample_block = format_text_block([f"[{samples['generate'][0]}]", *lines])
    table = format_results(f"Method on `{corpus}`", rows, PROMPTING_COLUMNS)
    return f"{table}{format_provenance(rows.values())}\n{sample_block}"


def render_tree_topics() -> str:
    """Render the accuracy for each layer of the tree."""
    accuracies = load_rows("pretrained-decoder")["tree topics"]["accuracy_by_layer_size"]
    lines = ([size, f"{accuracy:.0%}"] for size, accuracy in accuracies.items())
    return format_table(["Topics in the layer", "Accuracy"], lines)


QUALITY_TABLES: dict[str, Callable[[], str]] = {
    "lda-comparison": render_lda_comparison,
    "stability": partial(render_experiment, "stability", "Corpus", {"Matched topics": ("matched_fraction", ".0%")}),
    "ablation": partial(render_experiment, "ablation-20ng-2k", "Variant", ABLATION_COLUMNS),
    "ablation-full-vocabulary": partial(render_experiment, "ablation-20ng", "Variant", ABLATION_COLUMNS),
    "assignments": render_assignments,
    "assignment-features": render_assignment_features,
    "search": render_search,
    "clustering": partial(render_experiment, "clustering", "Corpus", CLUSTERING_COLUMNS),
    "seed-words": partial(render_experiment, "seed-words", "`num_topics`", SEED_WORD_COLUMNS),
    "partial-fit": partial(render_experiment, "partial-fit", "Second batch", PARTIAL_FIT_COLUMNS),
    "perplexity": partial(render_experiment, "perplexity-ptb", "Model", PERPLEXITY_COLUMNS | LATENT_USE_COLUMNS),
    "steering": partial(render_steering, "steering-ag_news", NGRAM_COLUMNS | KL_COLUMNS),
    "pretrained-steering": partial(render_steering, "pretrained-decoder", FLUENCY_COLUMNS | NGRAM_COLUMNS),
    "strengths": render_strengths,
    "tree-topics": render_tree_topics,
    "checkpoints": render_checkpoints,
    **{f"prompting-{corpus}": partial(render_prompting, corpus) for corpus in GENERATION_CORPORA},
    **{
        f"training-data-{corpus}": partial(
            render_experiment, f"training-data-{corpus}", f"Training rows for `{corpus}`", TRAINING_DATA_COLUMNS
        )
        for corpus in GENERATION_CORPORA
    },
}
