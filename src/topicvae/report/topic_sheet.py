"""The topic sheet: one row per topic in tree order, for a presentation and for `topicvae edit --from`."""

from __future__ import annotations

__lazy_modules__ = [
    "pandas",
    "topicvae.estimators.topic_model.assignment",
    "topicvae.estimators.topic_model.estimator",
    "topicvae.report.embedded_rows",
    "topicvae.report.trends",
]

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..errors import InputError
from ..estimators.topic_model.assignment import TopicPaths, assign_paths
from ..estimators.topic_model.estimator import TopicModel
from ..io.identifiers import mask_identifiers
from ..io.writers import SheetStyle, write_table
from ..tree.topic_tree import TopicTree
from ..validation import validate_texts
from .embedded_rows import clean_text
from .trends import NO_COMPARISON, build_trend_frame

TERM_COUNT = 10
QUOTE_COUNT = 3
QUOTE_CANDIDATE_COUNT = 20
MAX_QUOTE_LENGTH = 200  # in characters
MAX_QUOTE_OVERLAP = 0.5  # the Jaccard similarity of the words of two quotes of a topic
TRUNCATION_PENALTY = 0.5  # the factor on the score of a sentence that does not fit in a quote
MAX_SCANNED_LENGTH = 20_000  # the characters of a text from which its quote is taken
COLUMN_WIDTHS = {
    "id": 7,
    "name": 36,
    "parent": 8,
    "rows": 9,
    "share": 8,
    "trend": 16,
    "change_points": 15,
    "earlier_share": 13,
    "later_share": 12,
    "terms": 40,
    "description": 45,
    "quotes": 100,
    "merge_into": 12,
    "layer": 6,
    "topic": 6,
    "exported_name": 36,
    "exported_parent": 16,
}
_REFERENCE_COLUMNS = ("layer", "topic", "exported_name", "exported_parent")
# "@" keeps an id that is typed into the cell, such as 0.10, from becoming a number.
_NUMBER_FORMATS = dict.fromkeys(("id", "parent", "merge_into", "exported_parent"), "@") | {
    "rows": "#,##0",
    "share": "0.0%",
    "earlier_share": "0.0%",
    "later_share": "0.0%",
    "change_points": "+0.0;-0.0;0.0",
}
_SENTENCE_BOUNDARY = re.compile(r"(?<=[^\W\d]{3}[.!?]) (?=[^a-z])|(?<=[。！？])")

type SheetColumns = dict[str, list[Any]]  # None is a missing value


def topic_sheet(
    tree: TopicModel,
    texts: Iterable[str] | None = None,
    *,
    dates: Iterable[Any] | None = None,
    groups: Mapping[str, Iterable[Any]] | None = None,
    top_n: int = TERM_COUNT,
    period: str = "auto",
    date_order: str | None = None,
    embeddings: ArrayLike | None = None,
) -> pd.DataFrame:
    """Build the table of `topicvae topics --out`, in which each topic precedes its children, the largest first.

    Args:
        tree: A fitted topic model.
        texts: The texts to count and quote. Without them, the shares are those of the training texts, and the row
            counts are estimated from the shares.
        dates: One date per text, for the trends.
        groups: As in `topic_trends`.
        top_n: The number of terms per topic.
        period: As in `topic_trends`.
        date_order: As in `topic_trends`.
        embeddings: Precomputed embeddings of `texts`, for a model that was fitted on such.

    Returns:
        The columns `id` and `parent` (strings such as `"0.10"`), `name`, `rows`, `share` (of the assigned texts),
        `trend`, `change_points`, `earlier_share` and `later_share` (as in `topic_trends`, with the change in percentage
        points; only if the dates allow a comparison), `terms`, `description` (only if a topic has one) and `quotes`
        (only with `texts`; one per line, with identifiers masked).
        `merge_into`, `layer`, `topic`, `exported_name` and `exported_parent` follow, for `topicvae edit --from`.
        With `dates`, `attrs["comparison"]` states what the trends compare.

    Raises:
        InputError: If an argument is invalid, or every text is an outlier.
    """
    topic_tree = tree.build_tree(top_n)
    if texts is None:
        if dates is not None:
            raise InputError("`dates` needs `texts`.")
        return pd.DataFrame(build_sheet_columns(topic_tree, top_n, tree.num_texts_))
    texts = validate_texts(texts)
    paths = assign_paths(tree, texts, embeddings)
    if paths.is_outlier.all():
        raise InputError("No text fits a topic of the model.", "Check that the texts suit the model.")
    frame = pd.DataFrame(build_sheet_columns(topic_tree, top_n, None, paths))
    frame["quotes"] = [
        "\n".join(_select_quotes(texts, paths, topic_tree, layer, topic))
        for layer, topic in zip(frame["layer"], frame["topic"], strict=True)
    ]
    trends = None if dates is None else build_trend_frame(topic_tree, paths, dates, groups, period, date_order)
    if trends is not None:
        frame = frame.merge(trends.drop(columns="name").assign(change_points=(100 * trends["change"]).round(2)))
    frame = frame[[name for name in COLUMN_WIDTHS if name in frame]]
    if dates is not None:
        frame.attrs["comparison"] = NO_COMPARISON if trends is None else trends.attrs["comparison"]
    return frame


def build_sheet_columns(
    topic_tree: TopicTree, top_n: int, text_count: int | None, paths: TopicPaths | None = None
) -> SheetColumns:
    """Return the columns of `topic_sheet` other than the trends and the quotes.

    The counts are those of `paths`, or else the shares of `text_count` training texts.
    """
    if paths is None:
        leaf_shares = topic_tree.get_prevalence(0).astype(float)
        leaf_counts = np.rint(leaf_shares * (text_count or 0))
    else:
        leaf_counts = np.bincount(paths.topics[0][~paths.is_outlier], minlength=topic_tree.layer_sizes[0])
        leaf_shares = leaf_counts / leaf_counts.sum()
    rows: dict[str, dict[str, Any]] = {}
    for layer, size in enumerate(topic_tree.layer_sizes):
        ancestors, parents = topic_tree.get_ancestors(layer), topic_tree.layers[layer].parents
        counts, shares = np.bincount(ancestors, leaf_counts, size), np.bincount(ancestors, leaf_shares, size)
        if paths is None:  # In a model of an earlier format, a share need not be the sum of its children's.
            shares = topic_tree.get_prevalence(layer).astype(float)
        names, terms = topic_tree.get_names(layer), topic_tree.get_top_words(layer, top_n)
        for topic in topic_tree.list_topics(layer):
            key, parent = f"{layer}.{topic}", None if parents is None else f"{layer + 1}.{parents[topic]}"
            name = mask_identifiers(names[topic])
            rows[key] = {
                "id": key,
                "name": name,
                "parent": parent,
                "rows": int(counts[topic]),
                "share": float(shares[topic]),
                "terms": mask_identifiers(", ".join(terms[topic])),
                "merge_into": "",
                "layer": layer,
                "topic": topic,
                "exported_name": name,
                "exported_parent": parent,
            }
            if key in topic_tree.descriptions:
                rows[key]["description"] = mask_identifiers(topic_tree.descriptions[key])
    ordered_rows = list(_iter_subtree(sorted(rows.values(), key=lambda row: -row["share"]), None))
    used_names = set().union(*ordered_rows)
    return {name: [row.get(name) for row in ordered_rows] for name in COLUMN_WIDTHS if name in used_names}


def write_topic_sheet(columns: SheetColumns, path: Path, comparison: str = "") -> None:
    """Write the columns of a topic sheet. A workbook has number formats, indentation, and `comparison` as a note."""
    depths = [max(columns["layer"]) - layer for layer in columns["layer"]]

    def get_format(name: str, row_index: int) -> dict[str, Any]:
        is_numeric = name in ("layer", "topic") or _NUMBER_FORMATS.get(name, "@") != "@"
        properties: dict[str, Any] = {"valign": "top", "align": "right" if is_numeric else "left"}
        if row_index == 0:
            return properties | {"bold": True, "font_color": "#FFFFFF", "bg_color": "#1F3A5F"}
        depth = depths[row_index - 1]
        properties |= {"bottom": 1, "bottom_color": "#D9D9D9", "text_wrap": name not in _REFERENCE_COLUMNS}
        if name in _NUMBER_FORMATS:
            properties["num_format"] = _NUMBER_FORMATS[name]
        if name == "name":
            properties["indent"] = 2 * depth
        if name in _REFERENCE_COLUMNS:
            properties["font_color"] = "#808080"
        elif depth == 0 and max(depths):
            properties |= {"bold": name not in ("terms", "description", "quotes"), "bg_color": "#E8EEF6"}
        return properties

    notes = {
        "trend": comparison,
        "merge_into": "Enter the id of a topic of the same layer, or change a name or a parent. Then apply the sheet "
        "with `topicvae edit MODEL --from FILE`. Do not change the gray columns.",
    }
    write_table(path, {**columns}, SheetStyle(COLUMN_WIDTHS, get_format, notes))


def _iter_subtree(rows: Sequence[dict[str, Any]], parent: str | None) -> Iterator[dict[str, Any]]:
    for row in rows:
        if row["parent"] == parent:
            yield row
            if row["layer"]:
                yield from _iter_subtree(rows, row["id"])


def _select_quotes(texts: Sequence[str], paths: TopicPaths, tree: TopicTree, layer: int, topic: int) -> list[str]:
    """Quote the most typical texts of a topic, without near-duplicates. A parent quotes each child in turn."""
    rows = np.flatnonzero((paths.topics[layer] == topic) & ~paths.is_outlier)
    paths = TopicPaths._make(field[..., rows] for field in paths)
    frame = pd.DataFrame(
        {
            "child": paths.topics[max(layer - 1, 0)],
            "text": pd.Series([texts[row] for row in rows.tolist()], dtype=object),
        }
    )
    frame["size"] = frame.groupby("child").transform("size")
    frame = frame.iloc[np.argsort(-paths.typicality[layer], kind="stable")].drop_duplicates("text")
    frame = frame.assign(rank=frame.groupby("child").cumcount()).sort_values(["rank", "size"], ascending=[True, False])

    quotes: dict[str, set[str]] = {}
    for text in frame["text"].head(QUOTE_CANDIDATE_COUNT):
        quote = _extract_quote(text, tree.layers[layer].top_words[topic])
        words = set(re.findall(r"\w+", quote.casefold()))
        if all(len(words & other) < MAX_QUOTE_OVERLAP * len(words | other) for other in quotes.values()):
            quotes[quote] = words
        if len(quotes) == QUOTE_COUNT:
            break
    return [f"“{quote}”" for quote in quotes]


def _extract_quote(text: str, terms: Sequence[str]) -> str:
    """Return a short text whole, or else its passage with the most `terms`. Masking precedes any truncation."""
    text = clean_text(text)
    if len(text) <= MAX_QUOTE_LENGTH:
        return text
    passages = [""]
    for sentence in _SENTENCE_BOUNDARY.split(text[:MAX_SCANNED_LENGTH]):
        if len(passages[-1]) + len(sentence) < MAX_QUOTE_LENGTH:
            passages[-1] = f"{passages[-1]} {sentence}".strip()
        else:
            passages.append(sentence)

    def score_passage(passage: str) -> float:
        start = passage[:MAX_QUOTE_LENGTH].lower()
        score = sum(rank**-0.5 for rank, term in enumerate(terms, 1) if term in start)
        return score if len(passage) <= MAX_QUOTE_LENGTH else TRUNCATION_PENALTY * score

    quote = max(filter(None, passages), key=score_passage)
    return quote if len(quote) <= MAX_QUOTE_LENGTH else textwrap.wrap(quote, MAX_QUOTE_LENGTH - 1)[0] + "…"
