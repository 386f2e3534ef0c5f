"""The `report` command."""

__lazy_modules__ = ["topicvae.io.outputs", "topicvae.report.html"]

import os
import sys
from argparse import SUPPRESS, Namespace
from pathlib import Path

from ..io.outputs import OutputFile
from ..report.html import validate_report_path, write_report
from .arguments import (
    READER_OPTIONS,
    Subparsers,
    add_command,
    add_data_arguments,
    add_model_argument,
    add_output_argument,
    format_option,
    get_options,
)
from .facets import add_facet_arguments, select_facet_columns
from .loading import load_inference_model, open_numbered_data


def add_parsers(commands: Subparsers) -> None:
    """Add `report`."""
    parser = add_command(
        commands,
        "report",
        run_report,
        "write an interactive HTML report of the topics in a table",
        "my-tree reviews.csv --out report.html",
    )
    add_model_argument(parser)
    add_data_arguments(parser)
    add_output_argument(parser, "FILE.html", "the output file")
    add_facet_arguments(parser)
    parser.add_argument("--title", default=SUPPRESS, help="the title of the report (default: from the file name)")


def run_report(args: Namespace) -> None:
    """Write the report, and print what it contains."""
    validate_report_path(args.out)
    output = OutputFile(args.out, "report", args.overwrite, [args.data])
    model, (table, row_numbers) = load_inference_model(args.model), open_numbered_data(args)
    text_columns = table.resolve_text_columns(args.text_column)
    date_column, group_columns = select_facet_columns(table, args)
    with output.replace() as temporary_path:
        summary = write_report(
            model,
            table.texts(text_columns),
            temporary_path,
            dates=None if date_column is None else table.columns[date_column],
            groups={name: table.columns[name] for name in group_columns},
            title=getattr(args, "title", f"Topics in {table.source.name}"),
            text_columns=text_columns,
            date_column=date_column,
            row_numbers=row_numbers,
            model_argument=_remove_directory(args.model),
            data_arguments=_list_data_arguments(args),
            **get_options(args, "period", "date_order"),
        )
    print(f"Dates: {date_column or 'none'}. Groups: {', '.join(group_columns) or 'none'}.", file=sys.stderr)
    print(f"Wrote {args.out}. {summary.notice}", file=sys.stderr)


def _remove_directory(source: str) -> str:
    """Return the file name of a local path, whose directory could name its owner. A Hub ID is returned unchanged."""
    path = Path(source).expanduser()
    name = Path(os.path.normpath(path.absolute())).name if path.exists() else source
    return f"./{name}" if name.startswith("-") else name


def _list_data_arguments(args: Namespace) -> list[str]:
    """Return DATA and the options with which another command reads the same rows."""
    arguments = [_remove_directory(args.data)]
    arguments += [f"--text-column={name}" for name in args.text_column or ()]
    arguments += [f"--where={name}={value}" for name, value in args.where]
    for name, value in get_options(args, *READER_OPTIONS).items():
        if isinstance(value, bool):
            arguments.append(format_option(name if value else f"no_{name}"))
        else:
            arguments.append(f"{format_option(name)}={value}")
    return arguments
