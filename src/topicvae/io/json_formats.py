"""Parsing of JSON and JSON Lines into columns.

The standard library's decoder is used because streaming parsers such as ijson reject NaN and report no line numbers.
The error causes in this module start in lowercase, because `readers` prefixes them with the file's path.
"""

import json
import re
import reprlib
from collections.abc import Iterable, Iterator
from itertools import batched, chain, islice, repeat
from typing import Any

from ..errors import InputError
from ..validation import ROW_CHUNK_SIZE
from .decoding import MAX_IN_MEMORY_BYTES, validate_size
from .spooling import Spool, SpoolFile, iter_text_chunks
from .table import Columns, make_names_unique, normalize_name, warn_about_reading

CHARACTER_CHUNK_SIZE = 1_000_000
MAX_KEY_COUNT = 2000  # Every row has a cell for each distinct key.
MAX_NESTED_KEY_COUNT = 200  # An object with more is a mapping, such as from IDs to values, and remains one cell.
MAX_DEPTH = 100
MAX_SPARSITY, MAX_SPARSE_CELL_COUNT = 50, 10_000_000  # Above both, as cells per value and in total, a table is refused.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # Python's json module writes a missing float as NaN.
_NON_WHITESPACE_PATTERN = re.compile(r"[^ \t\n\r]")


def parse_json(lines: Iterator[str], list_name: str | None = None) -> Columns:
    """Parse a sequence of JSON rows, or a single JSON value that contains a table.

    A row is an object, or a string that becomes the column "text". A single value is a list of rows, or an object in
    one of the layouts of `_parse_single_object`. The field `b` of a nested object `a` becomes the column "a.b".

    Args:
        lines: The lines of the file.
        list_name: The key of the rows, in an object that has several lists.

    Raises:
        InputError: If the text is not JSON, does not contain a table, or exceeds a limit.
    """
    values = _iter_json_values(lines)
    match first_values := list(islice(values, 2)):
        case [list(rows)]:
            columns = parse_rows(rows)
        case [dict(document)]:
            columns = _parse_single_object(document, list_name)
        case _:
            columns = parse_rows(chain(first_values, values))
    entries = list(islice(_expand_objects(columns), MAX_KEY_COUNT + 1))
    _validate_key_count(len(entries))
    return dict(zip(make_names_unique([name for name, _ in entries]), (cells for _, cells in entries), strict=True))


def _iter_json_values(lines: Iterator[str]) -> Iterator[Any]:
    """Decode consecutive JSON values, each of which may span several lines."""
    buffer, first_line_number, is_exhausted = "", 1, False
    while not is_exhausted:
        # An incomplete value is decoded again from its start. Geometric growth keeps the total time linear.
        new_lines = next(iter_text_chunks(lines, max(CHARACTER_CHUNK_SIZE, 3 * len(buffer))), [])
        buffer, position, is_exhausted = "".join([buffer, *new_lines]), 0, not new_lines
        while match := _NON_WHITESPACE_PATTERN.search(buffer, position):
            try:
                value, position = _DECODER.raw_decode(buffer, match.start())
            except RecursionError:
                raise _create_depth_error() from None
            except ValueError as error:
                error_position = getattr(error, "pos", match.start())
                # No string or number spans lines, so an incomplete value fails exactly at the end of the buffer.
                if error_position >= len(buffer) and not is_exhausted:
                    break
                start_line = first_line_number + buffer.count("\n", 0, match.start())
                error_line = first_line_number + buffer.count("\n", 0, error_position)
                reason = f"{getattr(error, 'msg', str(error).partition(';')[0])}, in line {error_line}"
                raise InputError(
                    f"the value that starts at line {start_line} is not JSON ({reason}).", "Export it again."
                ) from error
            _validate_depth(value, buffer, match.start(), position)
            yield value
        first_line_number += buffer.count("\n", 0, position)
        buffer = buffer[position:]
        validate_size("a JSON value", len(buffer), MAX_IN_MEMORY_BYTES)


def _validate_depth(value: Any, buffer: str, start: int, end: int) -> None:
    """Refuse a value, decoded from `buffer[start:end]`, whose nesting would overflow the stack of recursive code."""
    if buffer.count("[", start, end) + buffer.count("{", start, end) <= MAX_DEPTH:
        return
    containers = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_DEPTH):
        children = chain.from_iterable(item.values() if isinstance(item, dict) else item for item in containers)
        containers = [child for child in children if isinstance(child, list | dict)]
    if containers:
        raise _create_depth_error()


def _create_depth_error() -> InputError:
    return InputError(f"a value is nested more than {MAX_DEPTH} levels deep.", "Export it without that field.")


def _parse_single_object(document: dict[str, Any], list_name: str | None) -> Columns:
    """Parse a file's only object. `orient` in the comments is the argument of `pandas.DataFrame.to_json`."""
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):  # orient="split"
        return _parse_row_lists(document["columns"], document["data"])
    if len(values) > 1 and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        if list_name is None and not all(_is_object_list(value) for value in values):
            return document  # Each value is already a column.
    elif len(values) == 1 and isinstance(values[0], list) and not _is_object_list(values[0]):
        return document
    is_mapping = bool(values) and all(isinstance(value, dict) for value in values)
    if is_mapping:
        inner_keys = dict.fromkeys(chain.from_iterable(values))
        if all(key.isdecimal() for key in inner_keys):  # orient="columns"
            _validate_key_count(len(document))
            return {name: [column.get(key) for key in inner_keys] for name, column in document.items()}
        if len(values) > 1 and values[0].keys() & values[1].keys():  # orient="index"
            return parse_rows(values)
    lists = {} if isinstance(document.get("text"), str) else _find_row_lists(document)  # orient="table", or an API
    if not lists:
        return parse_rows(values if is_mapping else [document])
    names = [name for name in lists if list_name is None or normalize_name(name) == normalize_name(list_name)]
    if len(names) != 1:
        raise InputError(f"it has the lists {reprlib.repr(list(lists))}.", "Select one with {sheet}.", sheet="`sheet`")
    if list_name is None:
        warn_about_reading(f"Reading the rows from the list {names[0]!r}.")
    return parse_rows(lists[names[0]])


def _find_row_lists(document: dict[str, Any]) -> dict[str, list[Any]]:
    """Return the least deeply nested lists of rows, by their paths."""
    level = document
    while level:
        if object_lists := {name: value for name, value in level.items() if _is_object_list(value)}:
            return object_lists
        # A list of strings is the corpus if it outweighs the other strings, and otherwise it is a row's tags.
        character_count = sum(len(value) for value in level.values() if isinstance(value, str))
        if string_lists := {
            name: value
            for name, value in level.items()
            if isinstance(value, list) and sum(len(item) for item in value if isinstance(item, str)) > character_count
        }:
            return string_lists
        objects = {name: value for name, value in level.items() if isinstance(value, dict)}
        level = {f"{name}.{key}": value for name, fields in objects.items() for key, value in fields.items()}
    return {}


def _is_object_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _parse_row_lists(names: list[Any], rows: list[Any]) -> Columns:
    """Transpose rows that are lists with one cell for each of `names`."""
    for row_number, row in enumerate(rows, 1):
        if not isinstance(row, list) or len(row) != len(names):
            raise InputError(f"row {row_number} is not a list of {len(names)} cells.", "Export it again.")
    return {name: [row[index] for row in rows] for index, name in enumerate(make_names_unique(list(map(str, names))))}


def parse_rows(rows: Iterable[Any]) -> Columns:
    """Transpose rows that are either all objects or all strings. A missing key becomes `None`."""
    columns: dict[str, Spool[Any]] = {}
    spool_file, row_count, value_count = SpoolFile(), 0, 0
    for batch in batched(_convert_to_objects(rows), ROW_CHUNK_SIZE):
        new_names = [name for name in dict.fromkeys(chain.from_iterable(batch)) if name not in columns]
        value_count += sum(max(1, len(row)) for row in batch)
        _validate_key_count(len(columns) + len(new_names), row_count + len(batch), value_count)
        columns |= {name: Spool(repeat(None, row_count), spool_file) for name in new_names}
        for name, column in columns.items():
            column.extend([row.get(name) for row in batch])
        row_count += len(batch)
    return _merge_spellings(dict(columns))


def _convert_to_objects(rows: Iterable[Any]) -> Iterator[dict[str, Any]]:
    rows_are_objects = False
    for index, row in enumerate(rows):
        if index == 0:
            rows_are_objects = isinstance(row, dict)
        if not isinstance(row, dict if rows_are_objects else str | None):
            # An object after strings shows that the first row is the invalid one.
            row_number = 1 if isinstance(row, dict) else index + 1
            raise InputError(f"row {row_number} is not a JSON object.", 'Write each row as {"text": "..."}.')
        yield row if isinstance(row, dict) else {"text": row}


def _merge_spellings(columns: Columns) -> Columns:
    """Merge the columns whose names differ only in letter case, unless a row has a value in both."""
    first_names: dict[str, str] = {}
    for name in list(columns):
        first_name = first_names.setdefault(normalize_name(name), name)
        first, second = columns[first_name], columns[name]
        if first_name != name and all(None in pair for pair in zip(first, second, strict=True)):
            columns[first_name] = Spool(
                right if left is None else left for left, right in zip(first, second, strict=True)
            )
            del columns[name]
    return columns


def _expand_objects(columns: Columns, prefix: str = "") -> Iterator[tuple[str, list[Any] | Spool[Any]]]:
    """Yield each column with its name, but replace a column of objects with the columns of their fields."""
    for name, cells in columns.items():
        keys, value_count = set[str](), len(cells)
        for cell in cells:
            if isinstance(cell, dict):
                keys.update(cell)
                value_count += max(0, len(cell) - 1)
            if not isinstance(cell, dict | None) or len(keys) > MAX_NESTED_KEY_COUNT:
                keys.clear()
                break
        if keys and len(keys) * len(cells) <= MAX_SPARSITY * value_count:
            yield from _expand_objects(parse_rows(cell or {} for cell in cells), f"{prefix}{name}.")
        else:
            yield prefix + name if prefix else name, cells  # Concatenation would discard the type `RepeatedName`.


def _validate_key_count(key_count: int, row_count: int = 0, value_count: int = 0) -> None:
    remedy = 'Give all rows the same keys, as in {"id": 7, "text": "..."}.'
    if key_count > MAX_KEY_COUNT:
        raise InputError(f"its rows have more than {MAX_KEY_COUNT:,} distinct keys, which is the limit.", remedy)
    if key_count * row_count > max(MAX_SPARSE_CELL_COUNT, MAX_SPARSITY * value_count):
        raise InputError(
            f"its rows have {key_count:,} distinct keys, but each has under 1/{MAX_SPARSITY} of them.", remedy
        )
