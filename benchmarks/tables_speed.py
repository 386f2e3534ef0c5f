"""This module renders the tables of docs/performance.md. Each ends with its number of runs and its hardware."""

from collections.abc import Callable
from functools import partial, reduce
from operator import getitem

from .markdown import (
    Columns,
    format_cells,
    format_provenance,
    format_results,
    format_table,
    format_value,
    load_record,
    load_rows,
)
from .runner import RESULTS_DIRECTORY, Result
from .workload import BEFORE, BEFORE_COMMIT, CURRENT

RAW_TEXT_COLUMNS = {
    "topicvae (s)": ("fit_seconds", ".1f"),
    "tomotopy (s)": ("lda_fit_seconds", ".1f"),
}
PROFILE_COLUMNS = {"Time (s)": ("seconds", ",.0f"), "Peak (GB)": ("peak_gb", ".1f")}
PAGE_COLUMNS = {
    "Page (MB)": ("megabytes", ".1f"),
    "Searchable rows": ("searchable_row_count", ",.0f"),
    "Topics listed (s)": ("interactive_seconds", ".1f"),
    "Texts and map loaded (s)": ("rendered_seconds", ".1f"),
    "Search (s)": ("search_seconds", ".1f"),
}

BEFORE_NAME = f"Commit {BEFORE_COMMIT}"
MEMORY_LIMIT_GB = 4
RATIO_HEADER = ["Measurement", "topicvae", "Baseline", "Baseline's value", "Ratio", "Target"]
FEATURES = {
    "fit": "Fit, with embeddings, phrases and names",
    "fit_without_embeddings": "Fit without embeddings",
    "phrases": "Count words and phrases",
    "assign": "Assign",
    "pipeline": "Assign with `topic-classification`",
    "search_topics": "Search topics",
    "search_texts": "Search texts",
    "report": "Write the report",
    "name": "Generate one title",
    "split": "Split a topic",
    "delete": "Delete a topic",
}
FEATURE_PEERS = ("model2vec", "tomotopy", "scikit-learn")
GENERATION_INTERFACES = {
    "estimator": "`TopicGenerator.generate`",
    "model": "`FetLmModel.generate`",
    "pipeline": "`text-generation`",
}
SAVED_MODEL_INTERFACES = {
    "transform": "`TopicModel.transform`",
    "topic-classification": "`topic-classification`",
    "feature-extraction": "`feature-extraction`, batch size 64",
}
METRIC_BASELINES = {"BLEU-F1": "fast-bleu", "NPMI by window": "gensim", "NPMI by document": "SciPy"}

# The throughput of the code that the papers' authors published, and the speed of the machine that measured it.
AUTHORS_GFLOPS = 158
AUTHORS_THROUGHPUT = {
    "dc-ETM, paper, 20ng": 28,
    "dc-ETM, paper, 20ng-2k": 110,
    "FET-LM, paper": 1735,
    "FET-LM, paper, exact softmax": 1735,
    "generation, paper": 13_200,
    "generation, default": 13_200,
}


def render_timings(name: str, title: str, columns: Columns) -> str:
    """Render every row of the experiment `name`."""
    rows = load_rows(name)
    return format_results(title, rows, columns) + format_provenance(rows.values())


def render_section(section: str, render_rows: Callable[[dict[str, Result]], str]) -> str:
    """Render the saved rows of a section with `render_rows`, if there are any."""
    if not (RESULTS_DIRECTORY / f"speed-{section}.json").exists():
        return "No timings are recorded.\n"
    rows = load_rows(f"speed-{section}")
    return render_rows(rows) + format_provenance(rows.values())


def render_startup(rows: dict[str, Result]) -> str:
    """Render the commands that read no data beside `import torch`, and the others beside the earlier version."""
    [(size, result)] = rows.items()
    torch_seconds = result["import_torch"]["seconds"]
    lines = [
        _format_ratio(f"`{command}`", profile["seconds"], "`import torch`", torch_seconds, "≤ 0.5")
        for command, profile in result["without_data"].items()
    ]
    lines += [
        _format_change(f"`{command}`, {size}", result, [command, "seconds"], "≤ 0.7") for command in result[CURRENT]
    ]
    return format_table(RATIO_HEADER, lines)


def render_scale(rows: dict[str, Result]) -> str:
    """Render the time and memory of `train` and `assign` beside those of the earlier version."""
    [result], lines = rows.values(), []
    for command, target in (("train", "≤ 1"), ("assign", "≤ 0.5")):
        memory = partial(_format_change, result=result, template="{:.1f} GB")
        lines += [
            _format_change(f"`{command}`", result, [command, "seconds"], target, "{:.0f} s"),
            memory(f"`{command}`, peak memory", keys=[command, "peak_gb"], target=f"< {MEMORY_LIMIT_GB} GB"),
            memory(f"`{command}`, without mapped files", keys=[command, "anonymous_gb"], target=""),
        ]
    return format_table(RATIO_HEADER, lines)


def render_transform(rows: dict[str, Result]) -> str:
    """Render the time of `transform` on all texts and on one, beside model2vec and the earlier version."""
    lines = []
    for result in rows.values():
        for size, key, template, peer_target, target in (
            ("100,000 texts", "seconds", "{:.2f} s", "≤ 2.5", ""),
            ("One text", "latency_seconds", "{:.5f} s", "", "≤ 0.5"),
        ):
            name = f"{size}, {result['topic_count']:.0f} topics"
            lines += [
                _format_ratio(name, result[CURRENT][key], "model2vec", result["model2vec"][key], peer_target, template),
                _format_change(name, result, [key], target, template),
            ]
    return format_table(RATIO_HEADER, lines)


def render_comparison(rows: dict[str, Result]) -> str:
    """Render the time from a file to a report beside BERTopic's fit, and that of a fit beside tomotopy's."""
    lines = []
    if result := rows.get("banking77"):
        seconds = result["train"]["seconds"] + result["report"]["seconds"]
        peer_seconds = result.get("BERTopic", {}).get("seconds")
        lines.append(_format_ratio("`banking77`, `train` and `report`", seconds, "BERTopic", peer_seconds, "≤ 1/3"))
    if result := rows.get("20ng"):
        seconds, peer_seconds = result["topicvae"]["seconds"], result["tomotopy"]["seconds"]
        lines.append(_format_ratio("`20ng`, `fit`", seconds, "tomotopy", peer_seconds, "≤ 0.2"))
    return format_table(RATIO_HEADER, lines)


def render_generation(rows: dict[str, Result]) -> str:
    """Render the estimator's rate beside the earlier version's, and those of the stock interfaces beside it."""
    [result], lines, template = rows.values(), [], "{:,.0f} tokens/s"
    estimator = GENERATION_INTERFACES["estimator"]
    for count, estimator_rate in result[CURRENT]["estimator"].items():
        lines.append(_format_change(f"{estimator}, batch {count}", result, ["estimator", count], "≥ 0.85", template))
        for key in ("model", "pipeline"):
            name, rate = f"{GENERATION_INTERFACES[key]}, batch {count}", result[CURRENT][key][count]
            lines.append(_format_ratio(name, rate, estimator, estimator_rate, "≥ 0.7", template))
    lines.append(_format_ratio(f"`topicvae generate -n {count}`", result["command"]["seconds"], "", None, ""))
    return format_table(RATIO_HEADER, lines)


def render_features(rows: dict[str, Result]) -> str:
    """Render each feature's time in Python and as a command, and the time of each peer that has the feature."""
    lines = []
    for key, feature in FEATURES.items():
        for size, result in rows.items():
            if key not in result["python"]:
                continue
            seconds, command_seconds = result["python"][key], result["command"].get(key)
            peers = [
                f"{peer} {result[peer][key]:.2f} ({seconds / result[peer][key]:.2f})"
                for peer in FEATURE_PEERS
                if key in result[peer]
            ]
            lines.append([feature, size, f"{seconds:.2f}", format_value(command_seconds, ".2f"), ", ".join(peers)])
    return format_table(["Feature", "Input", "Python (s)", "Command (s)", "Peers: seconds (ratio)"], lines)


def render_report() -> str:
    """Render the time of each command from a workbook to a report, and the page's load times."""
    rows, commands, lines = load_rows("speed-report"), ("train", "assign", "report"), []
    for name, result in rows.items():
        times = [f"{result[command]['seconds']:.0f} s" for command in commands]
        peak_gb = max(result[command]["peak_gb"] for command in commands)
        lines.append([name, *times, f"{peak_gb:.1f} GB", *format_cells(result["page"], PAGE_COLUMNS)])
    header = ["Workbook", "`train`", "`assign`", "`report`", "Peak", *PAGE_COLUMNS]
    return format_table(header, lines) + format_provenance(rows.values())


def render_hot_paths() -> str:
    """Render each hot path's throughput beside its bound and the authors' code."""
    rows, lines = load_rows("speed-hot-paths"), []
    for name, result in rows.items():
        authors_cell = ""
        if name in AUTHORS_THROUGHPUT:
            authors_throughput = AUTHORS_THROUGHPUT[name] * result["gflops"] / AUTHORS_GFLOPS
            authors_cell = f"{authors_throughput:,.0f} ({result['throughput'] / authors_throughput:.1f}x)"
        bound_cell = f"{result['throughput'] / result['bound']:.0%} of {result['bound']:,.0f}"
        machine_cells = [f"{result['gflops']:.0f}", f"{result['peak_gb']:.1f}"]
        lines.append([name, _format_throughput(name, result), bound_cell, authors_cell, *machine_cells])
    header = ["Path", "Throughput", "Bound", "Authors' code", "GFLOPS", "Peak (GB)"]
    return format_table(header, lines) + format_provenance(rows.values())


def render_pretrained_generation() -> str:
    """Render the generation speed of the pretrained decoder and of its base model."""
    result = load_rows("pretrained-decoder")["generation speed"]
    columns = {"`TopicGenerator` (tokens/s)": ("generator", ".0f"), "Base model (tokens/s)": ("base_model", ".0f")}
    return format_results("Batch size", result["tokens_per_second"], columns) + format_provenance([result])


def render_generator_training() -> str:
    """Render the cost of training the generators of docs/results.md."""
    results = {"LSTM, ptb": load_rows("perplexity-ptb")["default"]}
    for prefix, experiment_name in (("LSTM, ", "steering-ag_news"), ("", "pretrained-decoder")):
        for name, result in load_rows(experiment_name).items():
            if "fit" in result:
                results[f"{prefix}{name.removeprefix('training, ')} of ag_news"] = result
    profiles = {name: result["fit"] for name, result in results.items()}
    return format_results("Decoder and corpus", profiles, PROFILE_COLUMNS) + format_provenance(results.values())


def render_metrics() -> str:
    """Render each metric's agreement with its baseline, and the time of both."""
    rows, lines = load_rows("speed-metrics"), []
    for name, result in rows.items():
        baseline_seconds, function, large_input = result["baseline_seconds"], result["function"], result["large_input"]
        cells = [
            f"{METRIC_BASELINES[name]}, {baseline_seconds:.1f} s",
            f"{result['max_difference']:.0e}",
            *(
                f"{profile['seconds']:.2f} s ({baseline_seconds / profile['seconds']:.1f}x)"
                for profile in (function, result["module"])
            ),
            f"{function['peak_gb']:.1f} GB",
            f"{large_input['seconds']:.1f} s, {large_input['peak_gb']:.1f} GB",
        ]
        lines.append([name, *cells])
    header = ["Metric", "Baseline", "Largest difference", "Function", "`evaluate` module", "Peak", "10x the input"]
    return format_table(header, lines) + format_provenance(rows.values())


def render_saved_models() -> str:
    """Render a saved model's latency, throughput and size, and the package's import overhead."""
    result = load_rows("speed-saved-models")["20ng"]
    lines = [
        [
            interface,
            f"{1000 * result[key]['latency_seconds']:.1f} ms",
            f"{result[key]['texts_per_second']:,.0f} texts/s",
        ]
        for key, interface in SAVED_MODEL_INTERFACES.items()
    ]
    summary = (
        "\nThe model directory is {megabytes:.1f} MB. `import topicvae` adds {import_overhead:.0%} to the time of "
        "importing `transformers.PreTrainedModel`.\n"
    ).format_map(result)
    table = format_table(["Interface", "Median latency of one text", "Throughput"], lines)
    return table + summary + format_provenance([result])


def render_gpu() -> str:
    """Render the hot paths on a CUDA device, if they have been measured."""
    if not (RESULTS_DIRECTORY / "speed-hot-paths-cuda.json").exists():
        return "No GPU timings are recorded.\n"
    record = load_record("speed-hot-paths-cuda")
    rows = record["rows"]
    lines = [[name, _format_throughput(name, result), f"{result['peak_gb']:.1f}"] for name, result in rows.items()]
    title = "Path, on synthetic corpora" if record["settings"]["synthetic"] else "Path"
    return format_table([title, "Throughput", "Peak device memory (GB)"], lines) + format_provenance(rows.values())


def _format_ratio(
    name: str, value: float, baseline: str, baseline_value: float | None, target: str, template: str = "{:.2f} s"
) -> list[str]:
    """Format the cells under `RATIO_HEADER`. Those of a baseline that was not measured are empty."""
    cells = ["", ""] if baseline_value is None else [template.format(baseline_value), f"{value / baseline_value:.2f}"]
    return [name, template.format(value), baseline, *cells, target]


def _format_change(name: str, result: Result, keys: list[str], target: str, template: str = "{:.2f} s") -> list[str]:
    """Compare the value at the path `keys` between the current and the earlier version."""
    before_value = reduce(getitem, keys, result[BEFORE]) if BEFORE in result else None
    return _format_ratio(name, reduce(getitem, keys, result[CURRENT]), BEFORE_NAME, before_value, target, template)


def _format_throughput(name: str, result: Result) -> str:
    unit = "documents" if name.startswith("dc-ETM") else "tokens"
    return f"{result['throughput']:,.0f} {unit}/s"


SPEED_TABLES: dict[str, Callable[[], str]] = {
    "startup": partial(render_section, "startup", render_startup),
    "scale": partial(render_section, "scale", render_scale),
    "transform": partial(render_section, "transform", render_transform),
    "comparison": partial(render_section, "comparison", render_comparison),
    "generation": partial(render_section, "generation", render_generation),
    "features": partial(render_section, "features", render_features),
    "raw-text-times": partial(render_timings, "clustering", "Corpus", RAW_TEXT_COLUMNS),
    "partial-fit-times": partial(render_timings, "partial-fit", "Second batch", {"Time (s)": ("fit_seconds", ".1f")}),
    "report": render_report,
    "hot-paths": render_hot_paths,
    "pretrained-generation": render_pretrained_generation,
    "generator-training": render_generator_training,
    "demo": partial(render_timings, "speed-demo", "Command", PROFILE_COLUMNS),
    "metrics": render_metrics,
    "saved-models": render_saved_models,
    "gpu": render_gpu,
}
