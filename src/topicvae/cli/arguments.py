"""Argument types and argument groups that several commands share."""

import re
import textwrap
from argparse import (
    SUPPRESS,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Callable
from pathlib import Path
from typing import Any

INTERRUPTED_STATUS = 130  # 128 + SIGINT
HELP_WIDTH = 78
READER_OPTIONS = ("config", "split", "sheet", "encoding", "delimiter", "quote_char", "header")

type Subparsers = Any  # the result of `add_subparsers`, whose class is private


def get_options(args: Namespace, *names: str) -> dict[str, Any]:
    """Return those of the named options that are set, so that the others keep the library's defaults."""
    return {name: value for name, value in vars(args).items() if name in names}


def format_option(name: str) -> str:
    """Return the command-line spelling of an option, such as --text-column for "text_column"."""
    return "--" + name.replace("_", "-")


def parse_positive_integer(value: str) -> int:
    """Parse an integer of at least 1."""
    if not value.isdecimal() or int(value) < 1:
        raise ArgumentTypeError(f"{value!r} is not a positive integer")
    return int(value)


def parse_topic_id(value: str) -> tuple[int, int]:
    """Parse LAYER.TOPIC into the two indices."""
    if not re.fullmatch(r"\d+\.\d+", value):
        raise ArgumentTypeError(f"{value!r} is not of the form LAYER.TOPIC, such as 2.5")
    layer, topic = value.split(".")
    return int(layer), int(topic)


def parse_topic_mixture(value: str) -> int | dict[int, float]:
    """Parse a topic index, or a mixture such as 3:0.7,12:0.3."""
    try:
        if ":" not in value:
            return int(value)
        pairs = [part.split(":") for part in value.split(",")]
        weights = {int(topic): float(weight) for topic, weight in pairs}
    except ValueError:
        raise ArgumentTypeError(f"{value!r} is neither an index nor a mixture such as 3:0.7,12:0.3") from None
    if len(weights) < len(pairs):
        raise ArgumentTypeError(f"{value!r} names a topic twice")
    return weights


def add_command(
    commands: Subparsers, name: str, run: Callable[[Namespace], None], summary: str, example: str, **kwargs: Any
) -> ArgumentParser:
    """Add the parser of a command that `run` executes.

    Args:
        commands: The parent's subparsers.
        name: The command's name.
        run: The function that executes it.
        summary: One line that starts in lowercase.
        example: Typical arguments of the command, one invocation per line.
        **kwargs: Arguments of `ArgumentParser`.
    """
    description = textwrap.fill(f"{summary[0].upper()}{summary[1:]}.", HELP_WIDTH)
    parser = commands.add_parser(
        name, help=summary, description=description, formatter_class=RawDescriptionHelpFormatter, **kwargs
    )
    parser.epilog = "example:\n" + "\n".join(f"  {parser.prog} {line}".rstrip() for line in example.split("\n"))
    parser.add_argument("-v", "--verbose", action="store_true", default=SUPPRESS, help="log each stage to stderr")
    parser.set_defaults(run=run)
    return parser


def add_model_argument(parser: ArgumentParser) -> None:
    """Add the positional MODEL."""
    parser.add_argument("model", metavar="MODEL", help="a model directory, or org/name[@revision] on the Hub")


def add_topic_argument(parser: Any) -> None:
    """Add --topic, which selects a topic of a generator or a mixture of them."""
    parser.add_argument(
        "--topic", type=parse_topic_mixture, metavar="K", help="a topic index, or a mixture such as 3:0.7,12:0.3"
    )


def add_device_argument(parser: Any) -> None:
    """Add --device to a parser or an argument group."""
    parser.add_argument("--device", default=None, help="cpu or cuda (default: cuda if available)")


def add_output_argument(parser: Any, metavar: str, description: str, required: bool = True) -> None:
    """Add --out and --overwrite to a parser or an argument group."""
    parser.add_argument("--out", type=Path, metavar=metavar, required=required, help=description)
    parser.add_argument(
        "--overwrite",
        action="store_true",
        default=False,
        help="replace --out even if it is not an unedited earlier output of this command",
    )


def add_data_arguments(parser: ArgumentParser, required: bool = True) -> None:
    """Add the positional DATA, or --data DATA if it is not `required`, and the options for reading it."""
    parser.add_argument(
        "data" if required else "--data",
        metavar="DATA",
        help="a CSV, Excel, JSON, Parquet, .txt or .zip file, a directory of documents, or a dataset on the Hub",
    )
    group = parser.add_argument_group("reading DATA", argument_default=SUPPRESS)
    group.add_argument(
        "--text-column",
        action="append",
        metavar="NAME",
        default=None,
        help='the column of texts; repeat it to join several (default: "text", or the longest)',
    )
    group.add_argument(
        "--where",
        type=_parse_condition,
        action="append",
        default=[],
        metavar="COLUMN=VALUE",
        help="use only the rows with this value; repeat it for alternative values or for more columns",
    )
    group.add_argument("--sheet", metavar="NAME", help="the worksheet, zip member or JSON list, if there are several")
    group.add_argument("--encoding", metavar="NAME", help="the text encoding, such as cp1252 (default: detected)")
    group.add_argument("--delimiter", metavar="CHAR", help="the cell separator, tab or none (default: detected)")
    group.add_argument("--quote-char", metavar="CHAR", help="the quote character, or none (default: detected)")
    group.add_argument("--header", action=BooleanOptionalAction, help="whether there is a header (default: detected)")
    group.add_argument("--config", metavar="NAME", help="the configuration of a Hub dataset")
    group.add_argument("--split", metavar="NAME", help="the split of a Hub dataset (default: train)")


def _parse_condition(value: str) -> tuple[str, str]:
    name, separator, expected = value.partition("=")
    if not separator:
        raise ArgumentTypeError(f"{value!r} is not of the form COLUMN=VALUE, such as stars=1")
    return name, expected
