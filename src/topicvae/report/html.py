"""The HTML report: one self-contained file with the topic tree, aggregated row counts and the compressed texts.

A *facet* is a column by which the page filters and compares rows. Facet 0 is the period, and the others are the group
columns. A *cell* is a finest topic followed by one value index per facet, with -1 for an outlier or a missing value.
The page receives the row count of each distinct cell, so its counts cover the rows whose texts do not fit in it.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import InputError
from ..estimators.topic_model.assignment import TopicPaths
from ..estimators.topic_model.estimator import TopicModel
from ..io.atomic import atomic_file
from ..io.dates import compute_period_starts, parse_dates
from ..io.table import normalize_group_labels, sort_naturally
from ..progress import show_phase
from ..tree.topic_tree import MAX_NAME_LENGTH, TopicTree
from ..validation import validate_column_length, validate_integer, validate_texts
from .embedded_rows import (
    MAX_TEXT_LENGTH,
    clean_text,
    compress_records,
    decode_entities,
    find_typical_rows,
    sample_rows,
)
from .layout import compute_layout
from .map_sample import assign_and_sample
from .trends import is_determined_by_date

MAX_GROUP_COUNT = 50
MAX_PERIOD_COUNT = 400
MAX_PAGE_BYTES = 20_000_000  # the time to decompress the texts is proportional to this
SCRIPT_NAMES = (
    "dom.js", "topics.js", "counts.js", "trends.js", "texts.js", "view.js", "downloads.js", "edits.js", "editor.js",
    "topic_list.js", "row_list.js", "tables.js", "charts.js", "map.js", "map_controls.js", "page.js",
)  # fmt: skip


class ReportSummary(NamedTuple):
    """What a report contains.

    Attributes:
        row_count: The number of rows that it counts.
        embedded_row_count: The number of rows whose texts it contains, and which its search covers.
        notice: The sentence at the top of the page that lists its columns.
    """

    row_count: int
    embedded_row_count: int
    notice: str


class _Facet(NamedTuple):
    name: str
    labels: list[str]
    value_indices: NDArray[np.int64]  # each row's index into `labels`, or -1
    is_stratum: bool = False  # whether trends compare only rows with equal values


def write_report(
    tree: TopicModel,
    texts: Iterable[str],
    path: str | os.PathLike[str],
    *,
    dates: Iterable[Any] | None = None,
    groups: Mapping[str, Iterable[Any]] | None = None,
    title: str = "Topics",
    period: str = "auto",
    date_order: str | None = None,
    embeddings: ArrayLike | None = None,
    text_columns: str | Sequence[str] = (),
    date_column: str | None = None,
    row_numbers: Iterable[int] | None = None,
    model_argument: str = "MODEL",
    data_arguments: Sequence[str] = ("DATA",),
) -> ReportSummary:
    """Write an interactive HTML report that works offline. It contains as many of `texts` as fit in 20 MB.

    E-mail addresses, phone numbers, card numbers and IBANs are masked everywhere except in the values of `groups`.

    Args:
        tree: A fitted topic model.
        texts: The texts to assign and count.
        path: The output file, which ends in `.html`. An existing file is replaced atomically.
        dates: One date per text, for trends and filters. Dates may be missing.
        groups: Categorical columns by name, each with one value per text, for comparisons and filters.
        title: The title of the page.
        period: `"day"`, `"week"`, `"month"`, `"quarter"`, `"year"`, `"decade"`, or `"auto"` to suit the dates.
        date_order: `"dmy"` or `"mdy"`, for ambiguous dates such as 01/02/2024.
        embeddings: Precomputed embeddings of `texts`, for a model that was fitted on such.
        text_columns: The name or names of the columns that `texts` came from, for the page's notice.
        date_column: The name of the column that `dates` came from, for the page's notice.
        row_numbers: The number of each text in its source, if `texts` are a selection. By default, they count from 1.
        model_argument: The model in the `topicvae` commands that the page suggests.
        data_arguments: The data file in those commands, followed by any options for reading it.

    Returns:
        A named tuple of `row_count`, `embedded_row_count` (the rows whose texts the page contains) and `notice` (the
        page's statement of its columns).

    Raises:
        InputError: If an argument is invalid, every text is an outlier, a group column has over 50 distinct
            values, or the dates fall in over 400 periods.

    Example:
        >>> table = read_table("reviews.csv")
        >>> dates, groups = table.columns["date"], {"stars": table.columns["stars"]}
        >>> write_report(model, table.texts(), "report.html", dates=dates, groups=groups)
    """
    texts, path = validate_texts(texts), Path(path).expanduser()
    validate_report_path(path)
    if not isinstance(groups, Mapping | None):
        raise InputError(f'`groups` must map names to columns, as in {{"stars": stars}}, got {type(groups).__name__}.')
    dates = [None] * len(texts) if dates is None else validate_column_length(texts, "dates", dates)
    numbers: Sequence[int] = range(1, len(texts) + 1)
    if row_numbers is not None:
        column = validate_column_length(texts, "row_numbers", row_numbers)
        numbers = [validate_integer("row_numbers", number, 0) for number in column]
    days = parse_dates(dates, date_order)
    period_facet, period_starts = _build_period_facet(days, period)
    facets = [period_facet]
    for name, values in (groups or {}).items():
        facets.append(_build_group_facet(str(name), validate_column_length(texts, str(name), values), days))

    paths, map_sample = assign_and_sample(tree, texts, embeddings)
    leaves = np.where(paths.is_outlier, -1, paths.topics[0])
    row_cells = np.stack([leaves, *(facet.value_indices for facet in facets)], axis=1)
    with show_phase("Laying out the map"):
        layout = compute_layout(map_sample, paths.topics[:, map_sample.rows], tree.tree_.layer_sizes[0])

    data = _build_page_data(tree.tree_, row_cells, facets) | {
        "periodStarts": period_starts,
        "topicVectors": (1000 * layout.topic_vectors).round().astype(int).tolist(),
        "modelArgument": clean_text(model_argument),
        "dataArguments": [clean_text(argument) for argument in data_arguments],
    }
    fields = {
        "title": escape(clean_text(title)),
        "style": _read_asset("page.css"),
        # Escaping "<" prevents a name from closing the <script> element that contains the data.
        "data": json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", r"\u003c"),
        "script": "".join(_read_asset(name) for name in SCRIPT_NAMES),
    }
    points = dict(zip(map_sample.rows.tolist(), layout.coordinates.round(4).tolist(), strict=True))
    chunks, embedded_row_count = compress_records(
        _iter_records(texts, numbers, paths, row_cells, sample_rows(leaves), points),
        MAX_PAGE_BYTES - sum(len(field.encode(errors="replace")) for field in fields.values()),
    )
    summary = ReportSummary(
        len(texts),
        embedded_row_count,
        _format_notice(len(texts), embedded_row_count, text_columns, date_column, facets),
    )
    page = Template(_read_asset("page.html")).substitute(
        fields,
        notice=escape(summary.notice),
        chunks="\n".join(f'<script class="chunk" type="text/plain">{chunk}</script>' for chunk in chunks),
    )
    with atomic_file(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")
    return summary


def validate_report_path(path: Path) -> None:
    """Raise `InputError` unless `path` can name an HTML file."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"Cannot write an HTML report to {path}.", "Use a file name that ends in .html.")


def _format_notice(
    row_count: int,
    embedded_row_count: int,
    text_columns: str | Sequence[str],
    date_column: str | None,
    facets: list[_Facet],
) -> str:
    """State which rows and columns the page contains."""

    def describe_columns(content: str, names: Sequence[str]) -> str:
        return f"{content} ({', '.join(names)})" if names else content

    period_facet, *group_facets = facets
    rows = "every row" if embedded_row_count == row_count else f"{embedded_row_count:,} of {row_count:,} rows"
    text_names = [text_columns] if isinstance(text_columns, str) else text_columns
    parts = [describe_columns(f"the full text of {rows}", text_names)]
    if period_facet.labels:
        parts.append(describe_columns(f"dates by {period_facet.name}", [date_column] if date_column else []))
    if group_facets:
        parts.append(describe_columns("groups", [facet.name for facet in group_facets]))
    return clean_text(f"This page contains {', '.join(parts)}.")


def _read_asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _build_period_facet(days: NDArray[np.datetime64], period: str) -> tuple[_Facet, list[str]]:
    """Return the facet of the periods that have rows, and the first day of each period in ISO format."""
    row_starts, period = compute_period_starts(days, period)
    has_date = ~np.isnat(row_starts)
    starts = np.unique(row_starts[has_date])
    if len(starts) > MAX_PERIOD_COUNT:
        raise InputError(
            f"The dates span {len(starts):,} {period}s, and a report supports at most {MAX_PERIOD_COUNT}.",
            "Use a longer {period}.",
            period="`period`",
        )
    iso_starts = [str(start) for start in starts]
    labels = [_format_period(start, period) for start in iso_starts]
    return _Facet(period, labels, np.where(has_date, starts.searchsorted(row_starts), -1)), iso_starts


def _format_period(iso_start: str, period: str) -> str:
    year, month, _ = iso_start.split("-")
    quarter = (int(month) + 2) // 3
    labels = {"month": f"{year}-{month}", "quarter": f"{year} Q{quarter}", "year": year, "decade": f"{year}s"}
    return labels.get(period, iso_start)


def _build_group_facet(name: str, values: list[Any], days: NDArray[np.datetime64]) -> _Facet:
    row_labels = normalize_group_labels(decode_entities(value) if isinstance(value, str) else value for value in values)
    labels = sort_naturally(row_labels)
    if len(labels) > MAX_GROUP_COUNT:
        raise InputError(
            f"Column {name!r} has {len(labels):,} distinct values, and a report supports at most {MAX_GROUP_COUNT}.",
            "Merge some of them.",
        )
    label_indices = {label: index for index, label in enumerate([None, *labels], -1)}
    value_indices = np.array([label_indices[label] for label in row_labels], np.int64)
    return _Facet(name, labels, value_indices, not is_determined_by_date(days, value_indices))


def _build_page_data(tree: TopicTree, row_cells: NDArray[np.int64], facets: list[_Facet]) -> dict[str, Any]:
    """Return the topics and the counts of the JSON object that topics.js documents as `ReportData`."""
    cells, cell_counts = np.unique(row_cells, axis=0, return_counts=True)
    layers = [_describe_topics(tree, layer) for layer in range(len(tree.layers))]
    return {
        "layers": layers,
        "treeDigest": hashlib.sha256(json.dumps(layers).encode()).hexdigest(),
        "maxNameLength": MAX_NAME_LENGTH,
        "facets": [
            {"name": clean_text(facet.name), "labels": facet.labels, "isStratum": facet.is_stratum} for facet in facets
        ],
        "cellColumns": cells.T.tolist(),
        "cellCounts": cell_counts.tolist(),
    }


def _describe_topics(tree: TopicTree, layer: int) -> list[dict[str, Any]]:
    names, parents = tree.get_names(layer), tree.layers[layer].parents
    return [
        {
            "topic": topic,
            "name": clean_text(names[topic]),
            "description": clean_text(tree.descriptions.get(f"{layer}.{topic}", "")),
            "words": [clean_text(word) for word in tree.layers[layer].top_words[topic]],
            "parent": None if parents is None else parents[topic],
        }
        for topic in tree.list_topics(layer)
    ]


def _iter_records(
    texts: list[str],
    row_numbers: Sequence[int],
    paths: TopicPaths,
    row_cells: NDArray[np.int64],
    sampled_rows: NDArray[np.intp],
    points: Mapping[int, list[float]],
) -> Iterator[list[Any]]:
    """Yield the rows as texts.js decodes them, in order of priority: the typical ones, then `sampled_rows`."""
    typicality = paths.typicality
    stratum_columns = [0, 2] if row_cells.shape[1] > 2 else [0]  # the finest topic and the first group column
    typical_rows = find_typical_rows(typicality[0], row_cells[:, stratum_columns])
    scores = (1000 * typicality.T).astype(np.int16)
    for row in dict.fromkeys(np.concatenate([typical_rows, sampled_rows]).tolist()):
        if len(texts[row]) <= MAX_TEXT_LENGTH:
            yield [
                row_numbers[row],
                clean_text(texts[row]),
                row_cells[row].tolist(),
                scores[row].tolist(),
                points.get(row),
            ]
