"""The `topics` command. Without --data, it imports no torch if the directory permits that."""

from __future__ import annotations

__lazy_modules__ = [
    "rich.table",
    "rich.text",
    "topicvae.estimators.topic_model.saved_model",
    "topicvae.hub.model_directory",
    "topicvae.io.outputs",
    "topicvae.io.writers",
    "topicvae.report.topic_sheet",
    "topicvae.tree.formatting",
    "topicvae.tree.topic_tree",
]

import sys
from argparse import Namespace
from itertools import compress

from rich.table import Column, Table
from rich.text import Text

from ..errors import InputError
from ..estimators.topic_model.saved_model import SavedTopicModel
from ..hub.model_directory import DCETM, fetch_model_directory, read_model_type, read_topic_tree
from ..io.outputs import OutputFile
from ..io.writers import validate_table_path
from ..report.topic_sheet import TERM_COUNT, SheetColumns, build_sheet_columns, topic_sheet, write_topic_sheet
from ..tree.formatting import DEFAULT_TOP_N, get_terminal_width, render_plain_text, render_topic_list, render_tree
from ..tree.topic_tree import TOP_WORD_COUNT
from .arguments import (
    Subparsers,
    add_command,
    add_data_arguments,
    add_model_argument,
    add_output_argument,
    get_options,
    parse_positive_integer,
)
from .facets import add_facet_arguments, select_facet_columns
from .loading import add_base_model_argument, load_estimator, load_inference_model, read_data


def add_parsers(commands: Subparsers) -> None:
    """Add `topics`."""
    parser = add_command(
        commands,
        "topics",
        run_topics,
        "print the topics of a model, or write them as a table with counts, trends and quotes",
        "my-tree --depth 2\nmy-tree --data reviews.csv --out topics.xlsx",
    )
    add_model_argument(parser)
    add_base_model_argument(parser)
    parser.add_argument("--top-n", type=parse_positive_integer, metavar="N", help="the number of words per topic")
    parser.add_argument(
        "--depth",
        type=parse_positive_integer,
        metavar="N",
        help="the number of layers, counted from the broadest (default: all)",
    )
    add_output_argument(parser, "FILE", "write the table to a .xlsx, .csv or .parquet file", required=False)
    add_data_arguments(parser, required=False)
    add_facet_arguments(parser)


def run_topics(args: Namespace) -> None:
    """Print the tree, or print or write the topic sheet."""
    if args.data is None and (args.where or args.text_column or args.date_column or args.group_columns):
        raise InputError("The options for columns need data.", "Add {data}.", data="`data`")
    if args.data is None and args.out is None:
        _print_tree(args)
    elif args.out is None:
        print(_render_sheet(_build_sheet(args)[0]))
    else:
        validate_table_path(args.out)
        output = OutputFile(args.out, "topics", args.overwrite, [args.data] if args.data else [])
        columns, comparison = _build_sheet(args)
        with output.replace() as temporary_path:
            write_topic_sheet(columns, temporary_path, comparison)
        note = "It quotes the texts." if args.data else "Add --data for exact row counts, trends and quotes."
        print(f"Wrote {len(columns['id']):,} topics to {args.out}. {note}", file=sys.stderr)


def _print_tree(args: Namespace) -> None:
    """Print the saved tree, or build it from the model if it is unusable or has too few words."""
    directory, top_n = fetch_model_directory(args.model), args.top_n or DEFAULT_TOP_N
    tree = read_topic_tree(directory) if top_n <= TOP_WORD_COUNT else None
    if tree is None:
        tree = load_estimator(args.model, base_model=args.base_model).build_tree(top_n)
    is_hierarchical = read_model_type(directory) == DCETM.model_type
    width = None if args.top_n else get_terminal_width()
    print(render_tree(tree, top_n, args.depth, width) if is_hierarchical else render_topic_list(tree, top_n))


def _build_sheet(args: Namespace) -> tuple[SheetColumns, str]:
    """Return the topic sheet down to --depth and what its trends compare, and print what its numbers refer to."""
    top_n, comparison = args.top_n or TERM_COUNT, ""
    if args.data is None:
        saved_model = SavedTopicModel.open_directory(fetch_model_directory(args.model))
        if saved_model is None or top_n > TOP_WORD_COUNT:
            model = load_inference_model(args.model)
            columns = build_sheet_columns(model.build_tree(top_n), top_n, model.num_texts_)
        else:
            columns = build_sheet_columns(saved_model.tree_, top_n, saved_model.num_texts_)
    else:
        model, table = load_inference_model(args.model), read_data(args)
        texts, (date_column, group_columns) = table.texts(args.text_column), select_facet_columns(table, args)
        frame = topic_sheet(
            model,
            texts,
            dates=None if date_column is None else table.columns[date_column],
            groups={name: table.columns[name] for name in group_columns},
            top_n=top_n,
            **get_options(args, "period", "date_order"),
        )
        assigned_count = frame["rows"][frame["layer"] == 0].sum()
        print(f"Shares are of the {assigned_count:,} of {len(texts):,} rows that fit a topic.", file=sys.stderr)
        if date_column is not None:
            comparison = frame.attrs["comparison"]
            print(f"Dates: {date_column}. {comparison}", file=sys.stderr)
        columns = frame.astype(object).where(frame.notna(), None).to_dict("list")
    is_shown = [not args.depth or layer > max(columns["layer"]) - args.depth for layer in columns["layer"]]
    return {name: list(compress(cells, is_shown)) for name, cells in columns.items()}, comparison


def _render_sheet(columns: SheetColumns) -> str:
    """Render the names, counts and trends of a topic sheet as aligned text."""
    table = Table(
        "id", "name", Column("rows", justify="right"), Column("share", justify="right"), box=None, pad_edge=False
    )
    broadest_layer = max(columns["layer"])
    if "trend" in columns:
        table.add_column("trend")
    for values in zip(*columns.values(), strict=True):
        row = dict(zip(columns, values, strict=True))
        cells = [
            row["id"],
            "  " * (broadest_layer - row["layer"]) + row["name"],
            f"{row['rows']:,}",
            f"{row['share']:.1%}",
        ]
        if row.get("trend") in ("rising", "falling"):
            cells.append(f"{row['trend']} ({row['change_points']:+.1f} points)")
        elif "trend" in row:
            cells.append(row["trend"])
        table.add_row(*map(Text, cells))
    return render_plain_text(table)
