"""The `search` command. Without --data, it imports no torch if the directory permits that."""

from __future__ import annotations

__lazy_modules__ = [
    "topicvae.estimators.topic_model.assignment",
    "topicvae.estimators.topic_model.estimator",
    "topicvae.estimators.topic_model.saved_model",
    "topicvae.hub.model_directory",
    "topicvae.io.outputs",
    "topicvae.io.spooling",
    "topicvae.io.table",
    "topicvae.io.writers",
    "topicvae.report.exact_search",
    "topicvae.report.queries",
    "topicvae.report.search",
    "topicvae.report.topic_search",
]

import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..errors import InputError, NoKnownWordsWarning
from ..estimators.topic_model.assignment import assign
from ..estimators.topic_model.estimator import TopicModel
from ..estimators.topic_model.saved_model import SavedTopicModel
from ..hub.model_directory import fetch_model_directory
from ..io.outputs import OutputFile
from ..io.spooling import Spool, spool_texts
from ..io.table import Columns
from ..io.writers import validate_table_path, write_table
from ..report.exact_search import find_exact_matches
from ..report.queries import SearchableModel, needs_sentence_model
from ..report.search import search_texts
from ..report.topic_search import find_closest_topics
from .arguments import (
    Subparsers,
    add_command,
    add_data_arguments,
    add_model_argument,
    add_output_argument,
    parse_positive_integer,
)
from .loading import load_inference_model, open_numbered_data

DEFAULT_ROW_COUNT = 20
MAX_PRINTED_LENGTH = 200  # in characters


def add_parsers(commands: Subparsers) -> None:
    """Add `search`."""
    parser = add_command(
        commands,
        "search",
        run_search,
        "find the topics, and the rows of a table, that are closest in meaning to a query",
        'my-tree "late delivery" --data reviews.csv\nmy-tree refund --exact --data reviews.csv --out rows.xlsx',
    )
    add_model_argument(parser)
    parser.add_argument("query", metavar="QUERY", help="one or more words")
    parser.add_argument(
        "--exact",
        action="store_true",
        help="find every row that has all the whole words and quoted phrases of QUERY, in any letter case",
    )
    parser.add_argument(
        "--max-rows",
        type=parse_positive_integer,
        metavar="N",
        help=f"the number of rows (default: {DEFAULT_ROW_COUNT}, or all with --exact)",
    )
    add_output_argument(parser, "FILE", "write the rows to a .xlsx, .csv or .parquet file", required=False)
    add_data_arguments(parser, required=False)


def run_search(args: Namespace) -> None:
    """Print the best-matching topics of the finest layer, and print or write the matching rows."""
    if args.data is None:
        if args.out or args.exact or args.max_rows or args.where or args.text_column:
            raise InputError(
                "These options apply to a search for rows, which needs data.", "Add {data}.", data="`data`"
            )
        saved_model = SavedTopicModel.open_directory(fetch_model_directory(args.model))
        if saved_model is None or needs_sentence_model(saved_model.get_config()):
            _print_topics(load_inference_model(args.model), args.query)
        else:
            _print_topics(saved_model, args.query)
        return
    output = None
    if args.out:
        validate_table_path(args.out)
        output = OutputFile(args.out, "search", args.overwrite, [args.data])
    model, (table, row_numbers) = load_inference_model(args.model), open_numbered_data(args)
    texts = spool_texts(table.iter_texts(args.text_column))
    if args.exact:
        rows = find_exact_matches(texts, args.query)
        print(f"Rows that match: {len(rows):,} of {len(texts):,}.", file=sys.stderr)
        rows = rows[: args.max_rows]
        scores = [1.0] * len(rows)
    else:
        matches = search_texts(model, texts, args.query, args.max_rows or DEFAULT_ROW_COUNT)
        rows, scores = matches["row"].tolist(), matches["score"].round(4).tolist()
        # `search_texts` has reported the unknown words, and finds those that only the rows have.
        with warnings.catch_warnings(action="ignore", category=NoKnownWordsWarning), suppress(InputError):
            _print_topics(model, args.query)
            print()

    matched_texts = _select_values(texts, rows)
    topics, names = _assign_finest_topics(model, matched_texts)
    results: Columns = {
        "row": [row_numbers[row] for row in rows],
        "score": scores,
        "topic": topics,
        "topic_name": names,
    }
    if output is None:
        for row_number, score, topic, name, text in zip(*results.values(), matched_texts, strict=True):
            label = f"{topic} {name}" if topic else "no topic"
            print(f"Row {row_number}{'' if args.exact else f' ({score:.2f})'} [{label}] {_format_text(text)}")
        return
    columns: Columns = {name: _select_values(cells, rows) for name, cells in table.columns.items()}
    for name, values in results.items():
        while name in columns:  # the input columns keep their names
            name += "_new"
        columns[name] = values
    with output.replace() as temporary_path:
        write_table(temporary_path, columns)
    print(f"Wrote {len(rows):,} rows to {args.out}.", file=sys.stderr)


def _print_topics(model: SearchableModel, query: str) -> None:
    for topic, name, score in find_closest_topics(model, query):
        print(f"0.{topic} ({score:.0%}) {name}")


def _assign_finest_topics(model: TopicModel, texts: Spool[str]) -> tuple[list[str | None], list[str | None]]:
    """Return the id and the name of each text's finest topic, or None for an outlier."""
    config = model.model_.config
    if config.pretrained_size and not (config.static_embeddings or config.embedding_model):
        warnings.warn("The rows get no topic, because the model needs precomputed embeddings for that.", stacklevel=1)
        return [None] * len(texts), [None] * len(texts)
    columns = assign(model, texts)
    return [None if topic is None else f"0.{topic}" for topic in columns["topic_0"]], columns["topic_0_name"]


def _select_values(column: list[Any] | Spool[Any], rows: Sequence[int]) -> Spool[Any]:
    """Return the values at the indices `rows`, in that order."""
    row_set = set(rows)
    values = {row: value for row, value in enumerate(column) if row in row_set}
    selection = Spool(values[row] for row in rows)
    selection.source_name = getattr(column, "source_name", None)
    return selection


def _format_text(text: str) -> str:
    """Return the start of `text` on one line, without characters that control a terminal."""
    text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()
    return text if len(text) <= MAX_PRINTED_LENGTH else text[:MAX_PRINTED_LENGTH] + "…"
