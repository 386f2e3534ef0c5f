"""Measure the time and memory of every interface, beside its baseline.

Each section is saved in speed-SECTION.json after each of its rows. The models use a CUDA device if there is one, and
the file is then speed-SECTION-cuda.json.
"""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from . import speed_features, speed_hot_paths, speed_interfaces, speed_metrics, speed_tasks
from .corpora import CorpusLoader
from .runner import Experiment, Measurement, create_parser, run_experiments
from .workload import BEFORE_COMMIT, Workload

SECTIONS = (
    "startup",
    "scale",
    "transform",
    "comparison",
    "generation",
    "features",
    "report",
    "hot-paths",
    "metrics",
    "saved-models",
    "demo",
)


def build_sections(
    workload: Workload, gensim_python: str | None = None, bertopic_python: str | None = None
) -> dict[str, dict[str, Measurement]]:
    """Return the rows of each section in `SECTIONS`."""
    train_topic_model = partial(speed_hot_paths.measure_topic_model_training, workload)
    train_generator = partial(speed_hot_paths.measure_generator_training, workload)
    sections = {
        "startup": {"1,000 rows": partial(speed_tasks.measure_startup, workload)},
        "scale": {"1,000,000 rows": partial(speed_tasks.measure_scale, workload)},
        "transform": {
            f"{count:,} training texts": partial(speed_tasks.measure_transform, workload, count)
            for count in (10_000, 100_000)
        },
        "comparison": {
            "banking77": partial(speed_tasks.measure_file_to_report, workload, bertopic_python),
            "20ng": partial(speed_tasks.measure_protocol_fit, workload),
        },
        "generation": {"default": partial(speed_tasks.measure_generation, workload)},
        "features": {
            "1,000 texts": partial(speed_features.measure_features, workload, 1000, generate_title=False),
            "10,000 texts": partial(speed_features.measure_features, workload, 10_000, generate_title=True),
        },
        "report": {
            f"{count:,} reviews": partial(speed_interfaces.measure_report, workload, count)
            for count in (20_000, 100_000)
        },
        "hot-paths": {
            "dc-ETM, paper, 20ng": partial(train_topic_model, "20ng", "paper", steps=150),
            "dc-ETM, paper, 20ng-2k": partial(train_topic_model, "20ng-2k", "paper", steps=2000),
            "dc-ETM, default, 20ng": partial(train_topic_model, "20ng", "default", steps=40),
            "FET-LM, paper": partial(train_generator, "paper"),
            "FET-LM, paper, exact softmax": partial(train_generator, "paper", {"max_steps": 90, "sampled_tokens": 0}),
            "FET-LM, default": partial(train_generator, "default"),
            "generation, paper": partial(speed_hot_paths.measure_generation, workload, "paper"),
            "generation, default": partial(speed_hot_paths.measure_generation, workload, "default"),
        },
        "metrics": {
            "BLEU-F1": partial(speed_metrics.measure_bleu, workload),
            "NPMI by document": partial(speed_metrics.measure_document_npmi, workload),
        },
        "saved-models": {"20ng": partial(speed_interfaces.measure_saved_model, workload)},
        "demo": {
            "demo": partial(speed_interfaces.measure_demo, workload),
            "demo --generate": partial(speed_interfaces.measure_demo, workload, "--generate"),
        },
    }
    if gensim_python is not None:
        sections["metrics"]["NPMI by window"] = partial(speed_metrics.measure_window_npmi, workload, gensim_python)
    if torch.cuda.is_available():  # a GPU always trains with the exact softmax
        del sections["hot-paths"]["FET-LM, paper, exact softmax"]
    return sections


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    parser = create_parser(__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS, help="default: all")
    parser.add_argument(
        "--repeats", type=int, default=1, metavar="N", help="save the median of N runs (default: %(default)s)"
    )
    parser.add_argument("--synthetic", action="store_true", help="generate random corpora of the same shape")
    parser.add_argument(
        "--fraction",
        type=float,
        default=1.0,
        help="scale down every size except the demo's, to test that a section runs (default: %(default)s)",
    )
    parser.add_argument("--gensim-python", metavar="PATH", help="an interpreter with gensim; adds NPMI by window")
    parser.add_argument("--bertopic-python", metavar="PATH", help="an interpreter with BERTopic; adds it as a peer")
    parser.add_argument(
        "--before-source",
        type=Path,
        metavar="DIRECTORY",
        help=f"the src directory of a checkout of commit {BEFORE_COMMIT}; adds that version as a baseline",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the selected sections."""
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {args.repeats}")
    if not 0 < args.fraction <= 1:
        parser.error(f"--fraction must be in (0, 1], got {args.fraction}")
    before_source = args.before_source and args.before_source.resolve()
    if before_source and not args.list_rows and not (before_source / "topicvae_cli.py").is_file():
        parser.error(f"--before-source must be a directory that contains topicvae_cli.py, got {args.before_source}")
    loader = replace(CorpusLoader.from_arguments(args), synthetic=args.synthetic)
    settings = {"synthetic": args.synthetic, "fraction": args.fraction}
    suffix = "-cuda" if torch.cuda.is_available() else ""
    with tempfile.TemporaryDirectory() as model_directory:
        workload = Workload(loader, Path(model_directory), args.fraction, before_source)
        sections = build_sections(workload, args.gensim_python, args.bertopic_python)
        experiments = [Experiment(f"speed-{name}{suffix}", sections[name], settings) for name in args.sections]
        run_experiments(experiments, args, args.repeats)


if __name__ == "__main__":
    main()
