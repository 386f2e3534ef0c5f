"""Reading the changes that a user has made in a table of topics. docs/editing.md describes its columns."""

__lazy_modules__ = ["topicvae.io.readers", "topicvae.io.table"]

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..io.readers import JSON_SUFFIXES, WORKBOOK_SUFFIXES, read_table
from ..io.table import normalize_name
from .labels import UndoStep
from .topic_tree import TopicTree

MAX_ROW_COUNT = 20_000
_ID_COLUMNS = ("id", "parent", "exported_parent", "merge_into")
_COLUMNS = (*_ID_COLUMNS, "layer", "topic", "name", "exported_name")
_ID_PATTERN = re.compile(r"(?P<marker>#)?(?P<layer>\d{1,9})(?:[.,](?P<topic>\d{1,9}))?")
_TRAILING_ZERO_PATTERN = re.compile(r"\d+\.\d+0")  # no conversion to a number leaves such an id
_QUOTED_ID_PATTERN = re.compile(rb'^"\d+\.\d+",', re.MULTILINE)
_MISSING_VALUES = ("", "None", "nan", "<NA>", "NaT")

type EditTable = str | os.PathLike[str] | Mapping[str, Iterable[Any]]
type TopicId = tuple[int, int]  # the layer and the index
type Row = dict[str, Any]  # the cells that are not blank


@dataclass
class TableEdits:
    """The changes in a table. Each field is keyed by the changed topic.

    Attributes:
        names: The new custom names.
        parents: The index of each new parent.
        merge_targets: The index of the topic that finally absorbs each topic.
    """

    names: dict[TopicId, str] = field(default_factory=dict)
    parents: dict[TopicId, int] = field(default_factory=dict)
    merge_targets: dict[TopicId, int] = field(default_factory=dict)

    def rename_topics(self, tree: TopicTree) -> TopicTree:
        """Apply all `names` at once, so that topics can swap theirs. A merged topic passes its new name on."""
        names = {
            (key[0], self.merge_targets[key]): name for key, name in self.names.items() if key in self.merge_targets
        }
        names = {key: name for key, name in (names | self.names).items() if key[1] in tree.list_topics(key[0])}
        for layer, topic in names:
            tree = tree.rename_topic(layer, topic, None)
        for (layer, topic), name in names.items():
            tree = tree.rename_topic(layer, topic, name)
        return tree


def read_table_edits(
    tree: TopicTree, table: EditTable, earlier_edits: Sequence[Mapping[str, Any]], undo_steps: Sequence[UndoStep]
) -> TableEdits:
    """Compare a table of topics with its exported values, or else with `tree`.

    Args:
        tree: The current topics.
        table: A path, a data frame or a mapping of columns.
        earlier_edits: The model's edits. A merge that is among them is not repeated.
        undo_steps: The model's undo steps, which have the names that an older table shows.

    Raises:
        InputError: If a row is invalid or ambiguous, or the table was exported from another model.
    """
    rows = _read_rows(table)
    reader = _RowReader(tree, rows, _has_typed_cells(table), undo_steps)
    rows_by_topic: dict[TopicId, Row] = {}
    for row in rows:
        if (topic_id := reader.identify_topic(row)) in rows_by_topic:
            raise InputError(f"The table has several rows for topic {_format_id(topic_id)}.", "Keep one of them.")
        rows_by_topic[topic_id] = row
    _validate_exported_names(reader, rows_by_topic, earlier_edits)

    merges, edits, targets = get_merge_targets(earlier_edits), TableEdits(), {}
    for (layer, topic), row in rows_by_topic.items():
        if "merge_into" in row:
            target = _follow_merges(merges, layer, reader.resolve_reference(row, "merge_into", layer))
            if target == _follow_merges(merges, layer, topic) and (layer, topic) in merges:
                continue  # the row has been applied before
            if target != topic:
                targets[layer, tree.validate_topic(layer, topic)] = tree.validate_topic(layer, target)
        name = _get_text(row, "name")
        if name not in ("", _get_text(row, "exported_name"), tree.get_names(layer)[topic]):
            edits.names[layer, tree.validate_topic(layer, topic)] = name
        if (parent := reader.find_new_parent((layer, topic), row)) is not None:
            parent = tree.validate_topic(layer + 1, _follow_merges(merges, layer + 1, parent))
            if parent != tree.get_parents(layer)[tree.validate_topic(layer, topic)]:
                edits.parents[layer, topic] = parent
    edits.merge_targets = {key: _follow_merges(targets, *key) for key in targets}
    return edits


def get_merge_targets(edits: Sequence[Mapping[str, Any]]) -> dict[TopicId, int]:
    """Return the index of the topic into which `edits` merge each topic."""
    merges = [edit for edit in edits if edit["type"] == "merge"]
    return {(edit["layer"], source): edit["topics"][0] for edit in merges for source in edit["topics"][1:]}


class _RowReader:
    """Resolves the ids in a table, where a conversion to numbers may have turned 0.10 into 0.1."""

    def __init__(
        self, tree: TopicTree, rows: Sequence[Row], has_typed_cells: bool, undo_steps: Sequence[UndoStep]
    ) -> None:
        self.tree = tree
        # Every cell of a delimited file is text, even if a spreadsheet has saved it from a number.
        self.intact_columns = {
            column
            for column in _ID_COLUMNS
            if has_typed_cells or any(_TRAILING_ZERO_PATTERN.fullmatch(_get_text(row, column)) for row in rows)
        }
        self.known_names: dict[str, set[str]] = defaultdict(set)
        for variant in (tree, replace(tree, custom_names={}), replace(tree, custom_names={}, titles={})):
            for layer in range(len(tree.layers)):
                for topic, name in enumerate(variant.get_names(layer)):
                    self.known_names[f"{layer}.{topic}"].add(name)
        for labels in [tree.phrases, *(labels for step in undo_steps for labels in step["labels"].values())]:
            for key, value in labels.items():
                self.known_names[key].update([value] if isinstance(value, str) else value or ())

    def identify_topic(self, row: Row) -> TopicId:
        """Return the topic that `row` describes."""
        if "layer" in row and "topic" in row:
            indices = [re.fullmatch(r"(\d{1,9})(\.0)?", _get_text(row, column)) for column in ("layer", "topic")]
            if not (indices[0] and indices[1]):
                raise InputError(f"`layer` and `topic` must be integers, got {row['layer']!r} and {row['topic']!r}.")
            topic_id = int(indices[0][1]), int(indices[1][1])
            if "id" in row and topic_id not in self._list_candidates(row, "id", is_exact=False):
                raise InputError(
                    f"A row has the `id` {row['id']}, but its `layer` and `topic` give {_format_id(topic_id)}.",
                    "Change only `name`, `parent` and `merge_into`.",
                )
            return self._select_candidate(row, "topic", [topic_id])
        candidates = self._list_candidates(row, "id")
        named_candidates = [key for key in candidates if self._has_index(key) and self.has_matching_name(key, row)]
        return self._select_candidate(row, "id", named_candidates or candidates)

    def has_matching_name(self, topic_id: TopicId, row: Row) -> bool:
        """Return whether the row's exported name, or its new one, is a present or earlier name of the topic."""
        row_names = {_get_text(row, "exported_name"), _get_text(row, "name")} - {""}
        return "exported_name" in row and not row_names.isdisjoint(self.known_names[_format_id(topic_id)])

    def find_new_parent(self, topic_id: TopicId, row: Row) -> int | None:
        """Return the row's parent, or None if it is blank or unchanged."""
        (layer, topic), text = topic_id, _get_text(row, "parent")
        if text in ("", _get_text(row, "exported_parent")):
            return None
        current_parent = layer + 1, int(self.tree.get_parents(layer)[topic])
        candidates = self._list_candidates(row, "parent", is_exact=self._is_exact(row, "parent", ["parent"]))
        if "exported_parent" not in row and current_parent in candidates:
            return None
        return self.resolve_reference(row, "parent", layer + 1)

    def resolve_reference(self, row: Row, column: str, layer: int) -> int:
        """Return the index of the topic in a cell, which must be in `layer`."""
        topic_id = self._select_candidate(row, column, self._list_candidates(row, column))
        if topic_id[0] != layer:
            raise InputError(f"`{column}` must be in layer {layer} in the row {_describe_row(row)}, got {row[column]}.")
        return topic_id[1]

    def _is_exact(self, row: Row, column: str, evidence_columns: Sequence[str] = _ID_COLUMNS) -> bool:
        return isinstance(row.get(column), str) and not self.intact_columns.isdisjoint(evidence_columns)

    def _list_candidates(self, row: Row, column: str, is_exact: bool | None = None) -> list[TopicId]:
        """Return the indices of the tree that a cell can stand for, or the cell's own value if there is none."""
        match = _ID_PATTERN.fullmatch(_get_text(row, column))
        if match is None:
            raise InputError(f"`{column}` must be a topic id such as 0.3 in the row {_describe_row(row)}.")
        layer, topic = int(match["layer"]), int(match["topic"] or 0)
        if match["marker"] or (self._is_exact(row, column) if is_exact is None else is_exact) or topic % 10 == 0:
            return [(layer, topic)]
        return [key for power in range(4) if self._has_index(key := (layer, topic * 10**power))] or [(layer, topic)]

    def _select_candidate(self, row: Row, column: str, candidates: Sequence[TopicId]) -> TopicId:
        if len(candidates) > 1:
            spellings = " or ".join(f"#{_format_id(key)}" for key in candidates)
            raise InputError(
                f"`{column}` is ambiguous in the row {_describe_row(row)}, because spreadsheets turn "
                f"{_format_id(candidates[1])} into {_format_id(candidates[0])}.",
                f"Write {spellings} in that cell.",
            )
        if not self._has_index(candidates[0]):
            raise InputError(
                f"The table refers to topic {_format_id(candidates[0])}, which the model does not have.",
                "Check that it was exported from this model.",
            )
        return candidates[0]

    def _has_index(self, topic_id: TopicId) -> bool:
        layer_sizes = self.tree.layer_sizes
        return topic_id[0] < len(layer_sizes) and topic_id[1] < layer_sizes[topic_id[0]]


def _validate_exported_names(
    reader: _RowReader, rows_by_topic: Mapping[TopicId, Row], earlier_edits: Sequence[Mapping[str, Any]]
) -> None:
    """Raise `InputError` if most rows describe other topics, or one does whose id a split has used again."""
    named_topics = [
        (layer, topic)
        for (layer, topic), row in rows_by_topic.items()
        if "exported_name" in row and reader.tree.layers[layer].top_words[topic]
    ]
    mismatches = [key for key in named_topics if not reader.has_matching_name(key, rows_by_topic[key])]
    added_topics = {
        (edit["layer"], part) for edit in earlier_edits if edit["type"] == "split" for part in edit["topics"][1:]
    }
    if len(mismatches) > len(named_topics) / 2 or added_topics.intersection(mismatches):
        raise InputError(
            f"`exported_name` is not the model's name for the topics {[*map(_format_id, mismatches[:5])]}, "
            "so the table seems to describe another model.",
            "Export the table from this model, and repeat the changes there.",
        )


def _read_rows(table: EditTable) -> list[Row]:
    """Return the cells of the known columns in each row that has any."""
    source: Any = read_table(Path(table), header=True).columns if isinstance(table, str | os.PathLike) else table
    if not hasattr(source, "items"):
        raise InputError(f"`table` must be a path, a data frame or a mapping of columns, got {type(table).__name__}.")
    columns = {key: list(cells) for name, cells in source.items() if (key := normalize_name(str(name))) in _COLUMNS}
    has_ids = "id" in columns or {"layer", "topic"} <= columns.keys()
    if not has_ids or columns.keys().isdisjoint({"name", "parent", "merge_into"}):
        raise InputError(
            f"The table needs the column `id`, and `name`, `parent` or `merge_into`, got {list(source)[:20]}.",
            "Start from the output of `topicvae topics MODEL --out topics.xlsx`.",
        )
    row_counts = {len(cells) for cells in columns.values()}
    if len(row_counts) > 1 or max(row_counts) > MAX_ROW_COUNT:
        raise InputError(f"The columns must have one length of at most {MAX_ROW_COUNT:,}, got {sorted(row_counts)}.")
    rows = (
        {name: cell for name, cell in zip(columns, cells, strict=True) if not _is_blank(cell)}
        for cells in zip(*columns.values(), strict=True)
    )
    return [row for row in rows if row]


def _has_typed_cells(table: EditTable) -> bool:
    """Return whether a text cell cannot have been a number. In a CSV file, that takes quotes, as the report writes."""
    typed_suffixes = (*WORKBOOK_SUFFIXES, *JSON_SUFFIXES, ".parquet")
    if not isinstance(table, str | os.PathLike) or (path := Path(table).expanduser()).suffix.lower() in typed_suffixes:
        return True
    return path.is_file() and bool(_QUOTED_ID_PATTERN.search(path.read_bytes()))


def _is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else str(cell) in _MISSING_VALUES


def _get_text(row: Row, column: str) -> str:
    return " ".join(str(row.get(column, "")).split())


def _follow_merges(targets: Mapping[TopicId, int], layer: int, topic: int) -> int:
    """Return the topic at the end of a chain of merges."""
    for _ in range(len(targets) + 1):
        if (layer, topic) not in targets:
            return topic
        topic = targets[layer, topic]
    raise InputError(f"`merge_into` forms a cycle at topic {layer}.{topic}.", "Clear it for the topic that remains.")


def _format_id(topic_id: TopicId) -> str:
    return "{}.{}".format(*topic_id)


def _describe_row(row: Row) -> str:
    return str({column: row[column] for column in ("id", "name", "parent", "merge_into") if column in row})[:300]
