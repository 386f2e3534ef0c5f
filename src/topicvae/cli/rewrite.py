"""The `rewrite` command."""

__lazy_modules__ = ["topicvae.io.outputs", "topicvae.io.readers", "topicvae.io.writers"]

import sys
from argparse import Namespace

from ..errors import InputError
from ..io.outputs import OutputFile
from ..io.readers import read_table
from ..io.writers import append_columns, validate_table_path, validate_table_size, write_table
from .arguments import (
    Subparsers,
    add_command,
    add_data_arguments,
    add_device_argument,
    add_model_argument,
    add_output_argument,
    add_topic_argument,
)
from .loading import add_base_model_argument, load_generator, read_data

OUTPUT_COLUMN = "rewritten_text"


def add_parsers(commands: Subparsers) -> None:
    """Add `rewrite`."""
    parser = add_command(
        commands,
        "rewrite",
        run_rewrite,
        "move each row's text toward a topic or along a direction",
        "my-writer reviews.csv --direction negative.csv positive.csv --out rewritten.csv",
    )
    add_model_argument(parser)
    add_base_model_argument(parser)
    add_data_arguments(parser)
    add_output_argument(parser, "FILE", "the output .csv, .xlsx or .parquet file")
    target = parser.add_mutually_exclusive_group(required=True)
    add_topic_argument(target)
    target.add_argument(
        "--direction", nargs=2, metavar=("SOURCE", "TARGET"), help="two files of examples, to move from and toward"
    )
    parser.add_argument("--example-column", metavar="NAME", help="the column of texts in the files of --direction")
    parser.add_argument("--strength", type=float, default=1.0, help="the weight of the target (default: 1)")
    add_device_argument(parser)


def run_rewrite(args: Namespace) -> None:
    """Write the input columns followed by the rewritten texts."""
    if args.example_column and not args.direction:
        raise InputError("--example-column applies only to --direction.", "Add --direction SOURCE TARGET, or omit it.")
    validate_table_path(args.out)
    output = OutputFile(args.out, "rewrite", args.overwrite, [args.data, *(args.direction or ())])
    table, direction = read_data(args), None
    validate_table_size(args.out, table.columns)
    texts = table.texts(args.text_column)
    if args.direction:
        source_examples, target_examples = (_read_examples(path, args.example_column) for path in args.direction)
        direction = source_examples, target_examples
    generator = load_generator(args.model, args.device, args.base_model)
    rewritten_texts = generator.rewrite(texts, args.topic, direction, strength=args.strength)
    with output.replace() as temporary_path:
        write_table(temporary_path, append_columns(table.columns, {OUTPUT_COLUMN: rewritten_texts}))
    unchanged_count = sum(map(str.__eq__, texts, rewritten_texts))
    print(f"Wrote {len(texts):,} rows to {args.out}. Unchanged texts: {unchanged_count:,}.", file=sys.stderr)


def _read_examples(path: str, column: str | None) -> list[str]:
    try:
        return read_table(path).texts(column)
    except InputError as error:
        if "text_column" not in error.parameters:
            raise
        raise InputError(error.cause, "Name the column of examples with --example-column.") from error
