"""The `assign` command."""

__lazy_modules__ = [
    "topicvae.estimators.topic_model.assignment",
    "topicvae.io.outputs",
    "topicvae.io.writers",
    "topicvae.sharding",
    "topicvae.validation",
]

import sys
from argparse import Namespace

from ..estimators.topic_model.assignment import NO_KNOWN_WORDS_COLUMN, OUTLIER_COLUMN, iter_paths, spool_assignments
from ..io.outputs import OutputFile
from ..io.writers import append_columns, validate_table_path, validate_table_size, write_table
from ..sharding import iter_distributed_paths
from ..validation import iter_validated_texts
from .arguments import Subparsers, add_command, add_data_arguments, add_model_argument, add_output_argument
from .launcher import is_distributed_launch
from .loading import load_inference_model, open_data


def add_parsers(commands: Subparsers) -> None:
    """Add `assign`."""
    parser = add_command(
        commands,
        "assign",
        run_assign,
        "write each row of a table with its topics",
        "my-tree reviews.csv --out labeled.xlsx",
    )
    add_model_argument(parser)
    add_data_arguments(parser)
    add_output_argument(parser, "FILE", "the output .csv, .xlsx or .parquet file")
    parser.add_argument("--assign-outliers", action="store_true", help="give a row that fits no topic the nearest one")


def run_assign(args: Namespace) -> None:
    """Write the input columns followed by the topic columns."""
    validate_table_path(args.out)
    output = OutputFile(args.out, "assign", args.overwrite, [args.data])
    model, table = load_inference_model(args.model), open_data(args)
    validate_table_size(args.out, table.columns)
    row_count = len(next(iter(table.columns.values())))
    model.progress = False  # `spool_assignments` shows the progress of all ranks
    find_paths = iter_distributed_paths if is_distributed_launch() else iter_paths
    batches = find_paths(model, iter_validated_texts(table.iter_texts(args.text_column)))
    assignments = spool_assignments(model.tree_, batches, row_count, args.assign_outliers)
    with output.replace() as temporary_path:
        escaped_cell_count = write_table(temporary_path, append_columns(table.columns, assignments))
    outlier_count = sum(assignments[OUTLIER_COLUMN])
    print(
        f"Wrote {row_count:,} rows to {args.out}. Outliers: {outlier_count:,} ({outlier_count / row_count:.1%}). "
        f"Rows with no known word: {sum(assignments[NO_KNOWN_WORDS_COLUMN]):,}.",
        file=sys.stderr,
    )
    if escaped_cell_count:
        print(
            f"Cells escaped with a leading ' so that no spreadsheet runs them as formulas: {escaped_cell_count:,}. "
            "topicvae removes it on reading, and .xlsx and .parquet need none.",
            file=sys.stderr,
        )
