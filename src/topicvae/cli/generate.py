"""The `generate` command."""

from __future__ import annotations

__lazy_modules__ = [
    "topicvae.estimators.topic_generator.estimator",
    "topicvae.estimators.topic_generator.synthesis",
    "topicvae.io.outputs",
    "topicvae.io.readers",
    "topicvae.io.writers",
]

import re
import sys
from argparse import SUPPRESS, ArgumentTypeError, Namespace
from typing import Any

from ..errors import InputError
from ..estimators.topic_generator.estimator import TopicGenerator
from ..estimators.topic_generator.synthesis import synthetic_rows
from ..io.outputs import OutputFile
from ..io.readers import open_table
from ..io.writers import validate_table_path, write_table
from .arguments import (
    READER_OPTIONS,
    Subparsers,
    add_command,
    add_data_arguments,
    add_device_argument,
    add_model_argument,
    add_output_argument,
    add_topic_argument,
    format_option,
    get_options,
    parse_positive_integer,
    parse_topic_id,
)
from .loading import add_base_model_argument, load_generator, load_topic_model, read_data

_GENERATION_OPTIONS = (
    "topic",
    "like",
    "prompt",
    "seed",
    "temperature",
    "max_new_tokens",
    "strength",
    "layer",
    "keep_copies",
)
_TABLE_OPTIONS = ("shares", "layer", "data")


def add_parsers(commands: Subparsers) -> None:
    """Add `generate`."""
    parser = add_command(
        commands,
        "generate",
        run_generate,
        "generate texts, one per line",
        "my-writer --topic 3 -n 10",
        argument_default=SUPPRESS,
    )
    add_model_argument(parser)
    add_base_model_argument(parser)
    parser.add_argument("-n", type=parse_positive_integer, default=5, help="the number of texts (default: %(default)s)")
    condition = parser.add_mutually_exclusive_group()
    add_topic_argument(condition)
    condition.add_argument("--like", metavar="TEXT", help="use the topics of this reference text")
    condition.add_argument("--node", type=parse_topic_id, metavar="LAYER.TOPIC", help="use this topic of --tree")
    parser.add_argument("--tree", metavar="MODEL", help="a dc-ETM model that was trained on the same texts")
    parser.add_argument("--strength", type=float, help="the steering strength; below 0 avoids the topic (default: 1)")
    parser.add_argument("--prompt", metavar="TEXT", help="the start of each text")
    parser.add_argument("--seed", type=int, metavar="N", help="the random seed")
    parser.add_argument("--temperature", type=float, help="the sampling temperature; 0 is greedy decoding")
    parser.add_argument(
        "--max-new-tokens", type=parse_positive_integer, metavar="N", help="the maximum number of tokens per text"
    )
    parser.add_argument("--avoid", metavar="DATA", help="additional texts that must not be copied")
    parser.add_argument(
        "--keep-copies", action="store_true", help="keep copies of training texts, and duplicates in a table"
    )
    add_device_argument(parser)
    group = parser.add_argument_group("writing a table of texts and their topics or labels")
    add_output_argument(group, "FILE", "the output .csv, .xlsx or .parquet file", required=False)
    group.add_argument(
        "--shares",
        type=_parse_shares,
        help="the share of rows per topic or label: balanced (default), corpus, or weights such as 3:0.7,12:0.3",
    )
    group.add_argument("--layer", type=int, help="the layer of --tree whose topics are used (default: the broadest)")
    group.add_argument(
        "--label-column",
        metavar="NAME",
        help='use the labels in this column of --data instead of topics; cells may be blank (default: "label")',
    )
    add_data_arguments(parser, required=False)


def run_generate(args: Namespace) -> None:
    """Print the texts, or write them to a table with their topics or labels."""
    _validate_arguments(args)
    inputs = get_options(args, "avoid", "data").values()
    output = OutputFile(args.out, "generate", args.overwrite, inputs) if "out" in args else None
    options = get_options(args, *_GENERATION_OPTIONS)
    if "avoid" in args:
        options["avoid"] = open_table(args.avoid).iter_texts(args.text_column)
    if "data" in args:
        table = read_data(args)
        label_column = table.resolve_column(getattr(args, "label_column", "label"), "label_column")
        options |= {"texts": table.texts(args.text_column), "labels": table.columns[label_column]}
    if "node" in args:
        options["layer"], options["topic"] = args.node
    if "tree" in args:
        options["tree"] = load_topic_model(args.tree, args.device)
    generator = load_generator(args.model, args.device, args.base_model)
    if output:
        _write_rows(generator, args.n, options | get_options(args, "shares"), output)
    else:
        for text in generator.generate(args.n, **options):
            print(" ".join(text.splitlines()))


def _validate_arguments(args: Namespace) -> None:
    if "out" in args:
        validate_table_path(args.out)
    elif table_options := get_options(args, *_TABLE_OPTIONS):
        raise InputError(f"{format_option(min(table_options))} applies only to a table.", "Add --out FILE, or omit it.")
    if "data" in args:
        if topic_options := get_options(args, "topic", "like", "node", "tree", "layer"):
            raise InputError(
                f"--data and {format_option(min(topic_options))} are mutually exclusive.", "Pass only one."
            )
    elif data_options := [name for name in ("label_column", "where", *READER_OPTIONS) if getattr(args, name, []) != []]:
        raise InputError(f"{format_option(data_options[0])} applies only to --data.", "Add --data DATA, or omit it.")
    elif args.text_column and "avoid" not in args:
        raise InputError("--text-column applies only to --avoid and --data.", "Add one of them, or omit it.")
    if "node" in args:
        if "tree" not in args or "layer" in args:
            raise InputError("--node names a layer and a topic of a tree.", "Pass it with --tree and without --layer.")
    elif "tree" in args and ("out" not in args or "topic" in args):
        raise InputError(
            "--tree needs a topic or a layer.",
            "Select a topic with --node LAYER.TOPIC, or generate for a whole layer with --out FILE.",
        )


def _write_rows(generator: TopicGenerator, row_count: int, options: dict[str, Any], output: OutputFile) -> None:
    if isinstance(options.get("topic"), int) and "shares" not in options:
        options["shares"] = {options.pop("topic"): 1}
    columns = synthetic_rows(generator, row_count, **options)
    with output.replace() as temporary_path:
        write_table(temporary_path, dict(columns))
    print(f"Wrote {row_count:,} rows to {output.path}.", file=sys.stderr)


def _parse_shares(value: str) -> str | dict[int | str, float]:
    """Parse a name such as "corpus", or weights whose keys are topic indices or labels."""
    if ":" not in value:
        return value
    pairs = [part.strip().rpartition(":")[::2] for part in value.split(",")]
    try:
        weights = {int(key) if re.fullmatch("0|[1-9][0-9]*", key) else key: float(weight) for key, weight in pairs}
    except ValueError:
        raise ArgumentTypeError(f"{value!r} is not a list of weights such as 3:0.7,12:0.3") from None
    if len(weights) < len(pairs):
        raise ArgumentTypeError(f"{value!r} names a topic or label twice")
    return weights
