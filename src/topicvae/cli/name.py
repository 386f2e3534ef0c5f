"""The `name` command."""

__lazy_modules__ = ["topicvae.io.atomic", "topicvae.report.titles"]

import sys
from argparse import SUPPRESS, Namespace
from pathlib import Path

from ..errors import ModelFolderError
from ..io.atomic import lock_directory
from ..report.titles import ACCEPTED, iter_generated_names
from .arguments import (
    Subparsers,
    add_command,
    add_data_arguments,
    add_device_argument,
    get_options,
    parse_positive_integer,
)
from .loading import load_topic_model, open_data


def add_parsers(commands: Subparsers) -> None:
    """Add `name`."""
    parser = add_command(
        commands,
        "name",
        run_name,
        "have a language model write titles and descriptions of the topics",
        "my-tree reviews.csv\nmy-tree reviews.csv --base-url http://localhost:11434/v1 --language-model llama3.2",
    )
    parser.add_argument("model", type=Path, metavar="MODEL", help="the directory of a dc-ETM model")
    add_data_arguments(parser)
    parser.add_argument(
        "--language-model",
        metavar="NAME",
        help="a chat model on the Hub or in a directory, which runs on this machine "
        "(default: HuggingFaceTB/SmolLM2-360M-Instruct); with --base-url, the server's model",
    )
    parser.add_argument(
        "--base-url",
        metavar="URL",
        help="an OpenAI-compatible server, which gets excerpts of the texts; its key is read from TOPICVAE_API_KEY",
    )
    parser.add_argument(
        "--timeout", type=float, default=SUPPRESS, metavar="SECONDS", help="the time limit of each server request"
    )
    parser.add_argument(
        "--depth",
        type=parse_positive_integer,
        metavar="N",
        help="the number of layers, counted from the broadest (default: all)",
    )
    parser.add_argument("--missing-only", action="store_true", help="skip the topics that an earlier run has described")
    add_device_argument(parser)


def run_name(args: Namespace) -> None:
    """Print each topic's result, and save those that were obtained even if the run then fails or is interrupted."""
    directory = args.model.expanduser()
    if not directory.is_dir():
        raise ModelFolderError(
            f"There is no directory {directory}.",
            "Check the path. For a model on the Hub, first run `hf download REPO --local-dir DIR`.",
        )
    texts = open_data(args).iter_texts(args.text_column)
    options = get_options(args, "language_model", "base_url", "depth", "missing_only", "timeout")
    with lock_directory(directory):
        model = load_topic_model(directory, args.device)
        old_tree, statuses, is_complete = model.tree_, [], False
        try:
            for key, name, description, status in iter_generated_names(model, texts, **options):
                statuses.append(status)
                note = "" if status == ACCEPTED else f" (kept: {status})"
                print(f"{key} {name}{note}" + (f": {description}" if description else ""), flush=True)
            is_complete = True
        finally:
            if model.tree_ != old_tree:
                model.save_pretrained(directory)
                summary = f"Saved {statuses.count(ACCEPTED):,} titles for {len(statuses):,} topics to {args.model}."
                print(summary + ("" if is_complete else " --missing-only continues from there."), file=sys.stderr)
            elif is_complete:
                print("Nothing has changed.", file=sys.stderr)
