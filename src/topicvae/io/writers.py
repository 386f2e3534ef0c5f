"""Writers of CSV, Excel and Parquet files. No written cell is evaluated as a spreadsheet formula."""

from __future__ import annotations

__lazy_modules__ = ["pyarrow", "pyarrow.parquet"]
import io
import math
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from itertools import batched, chain
from operator import methodcaller
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow.parquet

from ..errors import InputError
from ..progress import track_progress
from .arrow_formats import ROW_GROUP_SIZE, ArrowSpool, iter_row_groups
from .atomic import atomic_file
from .cells import convert_to_string
from .csv_writer import write_csv
from .table import Columns, get_source_names, is_missing

TABLE_SUFFIXES = (".csv", ".xlsx", ".parquet")
MAX_SHEET_ROWS = 1_048_575  # Excluding the header.
MAX_SHEET_COLUMNS = 16_384
MAX_CELL_CHARACTERS = 32_767
MAX_ESCAPE_LENGTH = 6  # An unpaired surrogate is written as in \ud800.
MAX_EXACT_DIGITS = 15  # A spreadsheet rounds longer numbers.
SHEET_COLUMN_WIDTH = 18
# Past these limits, a column of lists or objects is written to Parquet as JSON.
MAX_NESTING_DEPTH = 20
MAX_STRUCT_FIELDS = 200


@dataclass(frozen=True)
class SheetStyle:
    """The appearance of a worksheet. The other formats ignore it.

    Attributes:
        widths: The width of each column in characters, by name.
        get_format: Returns the XlsxWriter format properties of a cell, from its column's name and its row index, which
            is 0 for the header.
        notes: The notes on header cells, by column name.
    """

    widths: Mapping[str, float]
    get_format: Callable[[str, int], dict[str, Any]]
    notes: Mapping[str, str]


def validate_table_path(path: Path) -> None:
    """Raise an `InputError` if `path` is a directory or has a suffix that `write_table` does not support."""
    if path.suffix.lower() not in TABLE_SUFFIXES or path.is_dir():
        raise InputError(
            f"Cannot write a table to {path}.", f"Use a file name that ends in {' or '.join(TABLE_SUFFIXES)}."
        )


def validate_table_size(path: Path, columns: Columns) -> None:
    """Raise an `InputError` if `path` names a workbook, and `columns` exceed the limits of a worksheet."""
    if path.suffix.lower() != ".xlsx":
        return
    row_count = max(map(len, columns.values()))
    if row_count > MAX_SHEET_ROWS or len(columns) > MAX_SHEET_COLUMNS:
        raise InputError(
            f"A worksheet holds at most {MAX_SHEET_ROWS:,} rows and {MAX_SHEET_COLUMNS:,} columns, "
            f"got {row_count:,} and {len(columns):,}.",
            "Write .csv or .parquet.",
        )
    for name, column in columns.items():
        for row_number, value in enumerate(chain([name], column)):
            is_short_string = isinstance(value, str) and len(value) <= MAX_CELL_CHARACTERS // MAX_ESCAPE_LENGTH
            if is_short_string or not isinstance(value, (str, bytes, list, dict)):
                continue
            # Excel counts UTF-16 code units, and XlsxWriter would truncate the cell.
            if len(convert_to_string(value).encode("utf-16-le")) > 2 * MAX_CELL_CHARACTERS:
                raise InputError(
                    f"Row {row_number} of column {name[:40]!r} has over {MAX_CELL_CHARACTERS:,} characters, which is "
                    "the limit of a worksheet's cell.",
                    "Write .csv or .parquet.",
                )


def append_columns(columns: Columns, new_columns: Columns) -> Columns:
    """Return `columns` followed by `new_columns`, whose names get the suffix "_new" until they are unique."""
    all_columns = dict(columns)
    for name, values in new_columns.items():
        while name in all_columns:
            name += "_new"
        all_columns[name] = values
    return all_columns


def write_table(path: Path, columns: Columns, style: SheetStyle | None = None) -> int:
    """Write a table atomically.

    Args:
        path: The output file. Its suffix selects the format: `.csv`, `.xlsx` or `.parquet`.
        columns: The cells of each column, by column name. All columns have the same length.
        style: The appearance of a workbook.

    Returns:
        The number of cells that `escape_csv_cell` changed, which is 0 for the other formats.

    Raises:
        InputError: If the suffix is not supported, or the table exceeds the limits of a worksheet.
    """
    validate_table_path(path)
    validate_table_size(path, columns)
    row_count = max(map(len, columns.values()), default=0)
    with atomic_file(path) as temporary_path, track_progress(f"Writing {path.name}", row_count, "rows") as advance:
        match path.suffix.lower():
            case ".csv":
                return write_csv(temporary_path, columns, advance)
            case ".xlsx":
                _write_workbook(temporary_path, columns, style, advance)
            case _:
                _write_parquet(temporary_path, columns, advance)
    return 0


class _ExactFloat(float):
    """A float that keeps all 17 significant digits, of which XlsxWriter would write 16."""

    def __format__(self, format_spec: str) -> str:
        return repr(self).upper()


def _write_workbook(path: Path, columns: Columns, style: SheetStyle | None, advance: Callable[[int], object]) -> None:
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    # After a failure, XlsxWriter leaves its temporary files behind, and its open files would print tracebacks from
    # their finalizers. Hence the directory, the archive in memory, and the explicit cleanup.
    buffer = io.BytesIO()
    with TemporaryDirectory(prefix=path.name, dir=path.parent) as directory:
        workbook = Workbook(buffer, {"constant_memory": True, "tmpdir": directory, "use_zip64": True})
        sheet = workbook.add_worksheet()
        try:
            _fill_worksheet(workbook, sheet, columns, style, advance)
            workbook.close()
        except FileCreateError as error:
            traceback.clear_frames(error.args[0].__traceback__)  # This finalizes the archive before `buffer`.
            raise error.args[0] from None
        finally:
            for file in (sheet.fh, sheet.row_data_fh):
                with suppress(OSError):
                    file.close()
    path.write_bytes(buffer.getbuffer())


def _fill_worksheet(
    workbook: Any, sheet: Any, columns: Columns, style: SheetStyle | None, advance: Callable[[int], object]
) -> None:
    names, get_format = list(columns), cache(lambda **properties: workbook.add_format(properties))
    sheet.freeze_panes(1, 0)
    for column_index, name in enumerate(names):
        sheet.set_column(column_index, column_index, style.widths[name] if style else SHEET_COLUMN_WIDTH)
        if style and name in style.notes:
            sheet.write_comment(0, column_index, style.notes[name], {"width": 360, "height": 160})
    for row_index, row in enumerate(chain([get_source_names(columns)], zip(*columns.values(), strict=True))):
        advance(row_index > 0)
        for column_index, value in enumerate(row):
            properties = style.get_format(names[column_index], row_index) if style else {}
            cell_format = get_format(**properties) if properties else None
            if is_missing(value) or value == "":
                sheet.write_blank(row_index, column_index, None, cell_format)  # It writes nothing without a format.
            elif isinstance(value, bool):
                sheet.write_boolean(row_index, column_index, value, cell_format)
            elif isinstance(value, str) or (number_format := _choose_number_format(value)) is None:
                sheet.write_string(row_index, column_index, convert_to_string(value), cell_format)
            else:
                if number_format != "General":
                    cell_format = get_format(**{"num_format": number_format} | properties)
                if isinstance(value, (date, time, timedelta)):
                    sheet.write_datetime(row_index, column_index, value, cell_format)
                else:
                    number = value if isinstance(value, int) else _ExactFloat(value)
                    sheet.write_number(row_index, column_index, number, cell_format)


def _choose_number_format(value: Any) -> str | None:
    """Return the format that displays `value` in a worksheet, or `None` if only a string represents it exactly."""
    match value:
        case int() if abs(value) < 10**MAX_EXACT_DIGITS:
            return "General" if abs(value) < 10**11 else "0"  # "General" shows longer integers with an exponent.
        case float() if math.isfinite(value):
            return "General"
        case Decimal() if len(format(value, "f").lstrip("-0.").replace(".", "")) <= MAX_EXACT_DIGITS:
            return re.sub(r"\d", "0", format(abs(value) % 1, "f"))
        # Excel has a resolution of a millisecond and no time zones, and its dates are unreliable until 1901.
        case datetime() if value.tzinfo or value.microsecond % 1000 or getattr(value, "nanosecond", 0):
            return None
        case datetime() if value.year > 1900:
            return "yyyy-mm-dd hh:mm:ss.000" if value.microsecond else "yyyy-mm-dd hh:mm:ss"
        case date() if value.year > 1900:
            return "yyyy-mm-dd"
        case time(tzinfo=None, microsecond=0):
            return "hh:mm:ss"
        case timedelta(microseconds=0) if value.days >= 0 and not getattr(value, "nanoseconds", 0):
            return "[h]:mm:ss"
    return None


def _write_parquet(path: Path, columns: Columns, advance: Callable[[int], object]) -> None:
    fields, chunked_columns, metadata = [], [], None
    for name, column in columns.items():
        if not isinstance(column, ArrowSpool):
            arrow_type, arrays = _convert_to_arrow(column)
            fields.append(pyarrow.field(convert_to_string(name), arrow_type))
        elif column.source_name is None:  # In a computed column, dictionary encoding is not part of the type.
            arrow_type = column.schema.types[0]
            arrow_type = arrow_type.value_type if pyarrow.types.is_dictionary(arrow_type) else arrow_type
            arrays = map(methodcaller("cast", arrow_type), column.iter_arrays())
            fields.append(pyarrow.field(name, arrow_type))
        else:
            arrays, metadata = column.iter_arrays(), column.schema.metadata
            fields.append(column.schema.field(0))
        chunked_columns.append(iter_row_groups(arrays))
    schema = pyarrow.schema(fields, metadata)
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for row_group in zip(*chunked_columns, strict=True):
            writer.write_table(pyarrow.Table.from_arrays(row_group, schema=schema))
            advance(len(row_group[0]))


def _convert_to_arrow(column: Iterable[Any]) -> tuple[pyarrow.DataType, Iterator[pyarrow.Array]]:
    """Return a type that represents every value exactly, and the column's arrays. The type of last resort is string."""
    value_types = {type(value) for value in column if value is not None and value != ""}

    def normalize_value(value: Any) -> Any:
        # A worksheet has "" for a blank cell of any type, and a date for a timestamp at midnight.
        if type(value) is date and datetime in value_types:
            return datetime.combine(value, time())
        return None if value == "" else value

    # Arrow would convert other mixtures with a loss, such as `True` to 1.0.
    is_uniform = len(value_types) == 1 or value_types in ({int, float}, {date, datetime})
    if is_uniform and str not in value_types and not _exceeds_nesting_limits(column):
        with suppress(pyarrow.ArrowException, OverflowError, UnicodeError, TypeError):

            def iter_arrays(arrow_type: pyarrow.DataType | None) -> Iterator[pyarrow.Array]:
                for batch in batched(map(normalize_value, column), ROW_GROUP_SIZE):
                    yield pyarrow.array(batch, arrow_type)

            schemas = {pyarrow.schema({"value": array.type}) for array in iter_arrays(None)}
            schema = pyarrow.unify_schemas(list(schemas), promote_options="permissive")
            pyarrow.parquet.ParquetWriter(pyarrow.MockOutputStream(), schema).close()  # It rejects an empty struct.
            if len(schemas) > 1:
                for _ in iter_arrays(schema.types[0]):  # This raises if the promotion is lossy, as of 2**62 to float.
                    pass
            return schema.types[0], iter_arrays(schema.types[0])
    strings = (None if value is None else convert_to_string(value) for value in column)
    return pyarrow.string(), (pyarrow.array(batch, pyarrow.string()) for batch in batched(strings, ROW_GROUP_SIZE))


def _exceeds_nesting_limits(column: Iterable[Any]) -> bool:
    """Return whether a value is nested so deeply that Arrow could overflow the stack, or objects have too many keys."""
    keys: set[Any] = set()
    for value in column:
        pending: list[tuple[Any, int]] = [(value, 1)] if isinstance(value, list | dict) else []
        while pending:
            container, depth = pending.pop()
            if isinstance(container, dict):
                keys.update(container)
                container = container.values()
            if depth > MAX_NESTING_DEPTH or len(keys) > MAX_STRUCT_FIELDS:
                return True
            pending += [(member, depth + 1) for member in container if isinstance(member, list | dict)]
    return False
