"""The `evaluate` command."""

__lazy_modules__ = ["rich.table", "rich.text", "topicvae.estimators.evaluation", "topicvae.tree.formatting"]

import json
from argparse import SUPPRESS, Namespace
from typing import Any

from rich.table import Table
from rich.text import Text

from ..estimators.evaluation import score
from ..tree.formatting import render_plain_text
from .arguments import (
    Subparsers,
    add_command,
    add_data_arguments,
    add_device_argument,
    add_model_argument,
    get_options,
    parse_positive_integer,
)
from .loading import add_base_model_argument, load_estimator, read_data

EXAMPLE_WORD_COUNT = 5


def add_parsers(commands: Subparsers) -> None:
    """Add `evaluate`."""
    parser = add_command(commands, "evaluate", run_evaluate, "score a model on held-out texts", "my-tree held-out.csv")
    add_model_argument(parser)
    add_base_model_argument(parser)
    add_data_arguments(parser)
    labels = parser.add_mutually_exclusive_group()
    labels.add_argument("--label-column", metavar="NAME", help='the column of labels (default: "label", if it exists)')
    labels.add_argument("--no-labels", action="store_true", help="omit the metrics that need labels")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--samples",
        type=parse_positive_integer,
        default=SUPPRESS,
        metavar="N",
        help="the number of importance samples for the perplexity of FET-LM",
    )
    parser.add_argument("--seed", type=int, default=SUPPRESS, metavar="N", help="the random seed")
    add_device_argument(parser)


def run_evaluate(args: Namespace) -> None:
    """Print every metric that applies to the model."""
    model, table = load_estimator(args.model, args.device, args.base_model), read_data(args)
    labels = None if args.no_labels else table.get_labels(args.label_column)
    scores = score(model, table.texts(args.text_column), labels, **get_options(args, "samples", "seed"))
    print(json.dumps(scores, ensure_ascii=False, indent=2) if args.json else _render_scores(scores))


def _render_scores(scores: dict[str, Any]) -> str:
    """Render the overall metrics, then a table of the layers or of the scores of generated and real texts."""
    tables = [[[name, value] for name, value in scores.items() if name not in ("layers", "bleu", "variety")]]
    if layers := scores.get("layers"):
        rows = [[index, *layer.values()] for index, layer in enumerate(layers)]
        tables.append([["layer", *layers[0]], *rows])
    if bleu := scores.get("bleu"):
        columns = [column | scores["variety"][name] for name, column in bleu.items()]
        rows = [[name, *(column.get(name, "") for column in columns)] for name in columns[-1]]
        tables.append([["", *bleu], *rows])
    return "\n\n".join(map(_render_table, tables))


def _render_table(rows: list[list[Any]]) -> str:
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(_format_value(value)) for value in row))
    return render_plain_text(table)


def _format_value(value: Any) -> str:
    match value:
        case [*words]:
            return f"{len(words):,}" + (f", such as {' '.join(words[:EXAMPLE_WORD_COUNT])}" if words else "")
        case float():
            return f"{value:,.1f}" if value >= 100 else f"{value:,.3f}"
        case int():
            return f"{value:,}"
    return str(value)
