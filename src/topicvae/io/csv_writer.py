"""Writing of CSV files in the dialect of Excel.

Cells are formatted by column and then joined into rows, so that a repeated value of an Arrow column is formatted once.
"""

from __future__ import annotations

__lazy_modules__ = ["pyarrow"]
import codecs
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow

from .arrow_arrays import get_dictionary_indices
from .arrow_formats import ArrowSpool, convert_to_python, iter_row_groups
from .cells import ESCAPED_CELL_PATTERN, convert_to_string, escape_csv_cell
from .spooling import BLOCK_SIZE, iter_column_blocks, iter_text_chunks
from .table import Columns, get_source_names

type CellBlock = tuple[list[bytes], int]  # Encoded CSV cells, and how many of them are escaped.


def write_csv(path: Path, columns: Columns, advance: Callable[[int], object]) -> int:
    """Write `columns`, call `advance` with each number of written rows, and return the number of escaped cells."""
    header, escaped_indices = _format_cells(get_source_names(columns))
    escaped_cell_count, is_ascii = len(escaped_indices), True

    def count_escaped_cells(blocks: Iterable[CellBlock]) -> Iterator[list[bytes]]:
        nonlocal escaped_cell_count
        for cells, count in blocks:
            escaped_cell_count += count
            yield cells

    cell_columns = [chain.from_iterable(count_escaped_cells(_format_column(column))) for column in columns.values()]
    # Readers skip a blank line, so an empty cell that is alone in its row is quoted.
    lines = (b",".join(row) or b'""' for row in chain([header], zip(*cell_columns, strict=True)))
    with path.open("wb") as file:
        # Without a byte order mark, Excel decodes a file with the system's code page, which is correct only for ASCII.
        file.write(codecs.BOM_UTF8)
        for chunk in iter_text_chunks(lines, BLOCK_SIZE):
            data = b"\r\n".join([*chunk, b""])
            is_ascii = is_ascii and data.isascii()
            file.write(data)
            advance(len(chunk))
    if is_ascii:
        _remove_byte_order_mark(path)
    return escaped_cell_count


def _remove_byte_order_mark(path: Path) -> None:
    """Shift the content in place, which takes less time than formatting the cells in a preliminary pass."""
    with path.open("rb") as source, path.open("r+b") as destination:
        source.seek(len(codecs.BOM_UTF8))
        shutil.copyfileobj(source, destination)
        destination.truncate()


def _format_column(column: Iterable[Any]) -> Iterator[CellBlock]:
    if isinstance(column, ArrowSpool):
        arrow_type = column.schema.types[0]
        if pyarrow.types.is_dictionary(arrow_type):
            return _format_dictionary_arrays(column.iter_arrays())
        if pyarrow.types.is_integer(arrow_type) or arrow_type in (pyarrow.float64(), pyarrow.bool_()):
            row_groups = iter_row_groups(column.iter_arrays())
            return _format_dictionary_arrays(group.combine_chunks().dictionary_encode() for group in row_groups)
    return ((cells, len(indices)) for cells, indices in map(_format_cells, iter_column_blocks(column)))


def _format_dictionary_arrays(arrays: Iterable[pyarrow.DictionaryArray]) -> Iterator[CellBlock]:
    dictionary = None
    for array in arrays:
        # `equals` does not distinguish 0.0 from -0.0, so only a dictionary of strings is reused.
        if dictionary is None or dictionary.type != pyarrow.string() or not dictionary.equals(array.dictionary):
            dictionary = array.dictionary
            cells, escaped_indices = _format_cells(convert_to_python(dictionary))
            cell_table = np.array([*cells, b""], object)
        indices = get_dictionary_indices(array)
        yield cell_table[indices].tolist(), int(np.isin(indices, escaped_indices).sum()) if escaped_indices else 0


def _format_cells(values: Sequence[Any]) -> tuple[list[bytes], list[int]]:
    """Return the encoded CSV cell of each value, and the indices of the cells that are escaped."""
    value_types = set(map(type, values))
    if value_types <= {int, float, bool}:
        return [str(value).encode() for value in values], []
    cells = (
        list(values)
        if value_types == {str}
        else ["" if value is None else convert_to_string(value) for value in values]
    )
    matching_indices = compress(range(len(cells)), map(ESCAPED_CELL_PATTERN.match, cells))
    escaped_indices = [index for index in matching_indices if not isinstance(values[index], float)]  # As for -inf.
    for index in escaped_indices:
        cells[index] = escape_csv_cell(cells[index])
    quoted_cells = [
        f'"{cell.replace('"', '""')}"' if "," in cell or '"' in cell or "\n" in cell or "\r" in cell else cell
        for cell in cells
    ]
    return [cell.encode("utf-8", "backslashreplace") for cell in quoted_cells], escaped_indices
