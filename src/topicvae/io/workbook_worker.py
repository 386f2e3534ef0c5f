"""The script that parses a workbook for `workbooks`, as `python workbook_worker.py PATH MAX_MEMORY_BYTES`.

It imports nothing from this package. calamine reads the values. It does not expose number formats, so the functions
at the end of this module find the numbers that are displayed with leading zeros, such as postal codes.
"""

__lazy_modules__ = ["xlrd", "xml.etree", "xml.parsers"]
import io
import os
import pickle
import posixpath
import re
import sys
import threading
import time
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

import psutil  # type: ignore[import-untyped]
import xlrd  # type: ignore[import-untyped]
from python_calamine import CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

ROW_BATCH_SIZE = 100
MEMORY_POLL_SECONDS = 0.005
MAX_INTEGER = 2**63
# Matches a number format of digits and separators, such as 00000, 00000-0000 or 000-00-0000.
_PADDING_FORMAT_PATTERN = re.compile(r"0[0 /-]*0")
_CELL_REFERENCE_PATTERN = re.compile(r"([A-Z]+)(\d+)")

type PaddingFormats = defaultdict[int, dict[int, str]]  # By zero-based row index, and then by column index.


def serve_workbook(path: Path) -> None:
    """Exchange pickled messages on the standard streams.

    1. Send whether each sheet is visible, by name.
    2. Receive the names of the candidate sheets, and send the names of those that have cells, up to the second one.
    3. If there is exactly one, send lists of its numbered rows. Then send an empty list.
    """
    with path.open("rb") as file:
        workbook = CalamineWorkbook.from_filelike(file)  # Unlike `from_path`, it ignores a wrong suffix.
    metadata = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    _send_message({sheet.name: sheet.visible == SheetVisibleEnum.Visible for sheet in metadata})
    sheets: list[CalamineSheet] = []
    for name in pickle.load(sys.stdin.buffer):
        if len(sheets) < 2 and (sheet := workbook.get_sheet_by_name(name, load_merged_cells=False)).height:
            sheets.append(sheet)
    _send_message([sheet.name for sheet in sheets])
    if len(sheets) == 1:
        rows = _iter_numbered_rows(sheets[0], _find_padding_formats(path, sheets[0].name))
        for batch in batched(rows, ROW_BATCH_SIZE):
            _send_message(batch)
    _send_message([])


def _send_message(message: object) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _exit_at_memory_limit(max_memory_bytes: int) -> None:
    """Poll the resident memory, since `resource.setrlimit` limits memory only on Linux."""
    process = psutil.Process()
    while process.memory_info().rss < max_memory_bytes:
        time.sleep(MEMORY_POLL_SECONDS)
    os._exit(1)


def _iter_numbered_rows(sheet: CalamineSheet, padding_formats: PaddingFormats) -> Iterator[tuple[int, list[Any]]]:
    first_row_index, first_column_index = sheet.start or (0, 0)
    # `iter_rows` starts at the sheet's first row, but at the first column that has a cell.
    rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)
    for row_index, cells in enumerate(rows):
        if row_index < first_row_index or (len(cells) > 1 and cells.count("") == len(cells)):
            continue
        row: list[Any] = [cell if type(cell) is str else _convert_cell(cell) for cell in cells]
        for column_index, number_format in padding_formats.get(row_index, {}).items():
            index = column_index - first_column_index
            if 0 <= index < len(row) and type(row[index]) is int and row[index] >= 0:
                row[index] = _pad_number(row[index], number_format)
        yield row_index + 1, row


def _convert_cell(cell: Any) -> Any:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < MAX_INTEGER:  # A workbook has no integer type.
        return int(cell)
    return cell.value if isinstance(cell, CellError) else cell


def _pad_number(number: int, number_format: str) -> str:
    """Return `number` as a spreadsheet displays it in a format that matches `_PADDING_FORMAT_PATTERN`."""
    digits = list(str(number).zfill(number_format.count("0")))
    characters = [digits.pop() if character == "0" else character for character in reversed(number_format)]
    return "".join([*digits, *reversed(characters)])


def _parse_padding_format(number_format: str) -> str | None:
    """Return `number_format` without its locale, quotes and escapes if it pads integers with zeros, or else `None`."""
    number_format = re.sub(r'\[\$-\w+\]|["\\]|;@$', "", number_format)
    return number_format if _PADDING_FORMAT_PATTERN.fullmatch(number_format) else None


def _find_padding_formats(path: Path, sheet_name: str) -> PaddingFormats:
    formats: PaddingFormats = defaultdict(dict)
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"  # `zipfile.is_zipfile` also accepts an .xls file that embeds a theme.
    if not is_archive:
        _add_xls_formats(path, sheet_name, formats)
        return formats
    with zipfile.ZipFile(path) as archive:
        if "xl/styles.xml" in archive.namelist():
            _add_xlsx_formats(archive, sheet_name, formats)
        elif "content.xml" in archive.namelist():
            _add_ods_formats(archive, sheet_name, formats)
    return formats


def _add_xls_formats(path: Path, sheet_name: str, formats: PaddingFormats) -> None:
    options = {"formatting_info": True, "on_demand": True, "ragged_rows": True, "ignore_workbook_corruption": True}
    workbook = xlrd.open_workbook(path, io.StringIO(), **options)
    codes = {key: _parse_padding_format(value.format_str or "") for key, value in workbook.format_map.items()}
    style_formats = {style.xf_index: code for style in workbook.xf_list if (code := codes.get(style.format_key))}
    if style_formats:
        for row_index, row in enumerate(workbook.sheet_by_name(sheet_name)):
            for column_index, cell in enumerate(row):
                if cell.xf_index in style_formats:
                    formats[row_index][column_index] = style_formats[cell.xf_index]


def _add_xlsx_formats(archive: zipfile.ZipFile, sheet_name: str, formats: PaddingFormats) -> None:
    def find_attributes(member_name: str, element_path: str) -> list[dict[str, str]]:
        elements = ElementTree.fromstring(archive.read(member_name)).iterfind(element_path)
        return [{key.rpartition("}")[2]: value for key, value in element.items()} for element in elements]

    codes = {
        number_format.get("numFmtId"): _parse_padding_format(number_format.get("formatCode", ""))
        for number_format in find_attributes("xl/styles.xml", "{*}numFmts/{*}numFmt")
    }
    styles = find_attributes("xl/styles.xml", "{*}cellXfs/{*}xf")
    style_formats = {
        str(index): code for index, style in enumerate(styles) if (code := codes.get(style.get("numFmtId")))
    }
    if not style_formats:
        return
    sheet_ids = {sheet["name"]: sheet["id"] for sheet in find_attributes("xl/workbook.xml", "{*}sheets/{*}sheet")}
    targets = {link["Id"]: link["Target"] for link in find_attributes("xl/_rels/workbook.xml.rels", "*")}
    row_index = column_index = -1

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal row_index, column_index
        tag = tag.rpartition(":")[2]
        if tag == "row":  # A row or a cell without a reference follows the previous one.
            row_index, column_index = int(attributes.get("r", row_index + 2)) - 1, -1
        elif tag == "c":
            column_index += 1
            if reference := _CELL_REFERENCE_PATTERN.match(attributes.get("r", "")):
                row_index, column_index = int(reference[2]) - 1, _parse_column_letters(reference[1])
            if number_format := style_formats.get(attributes.get("s", "0")):
                formats[row_index][column_index] = number_format

    parser = expat.ParserCreate()
    parser.StartElementHandler = start_element
    with archive.open(posixpath.join("xl", targets[sheet_ids[sheet_name]]).lstrip("/")) as file:
        parser.ParseFile(file)


def _parse_column_letters(letters: str) -> int:
    """Return the zero-based index of a column such as "AZ"."""
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1


def _add_ods_formats(archive: zipfile.ZipFile, sheet_name: str, formats: PaddingFormats) -> None:
    """Derive the formats from the displayed text, which an OpenDocument cell stores beside its value."""
    is_selected, row_index = False, 0
    with archive.open("content.xml") as file:
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            namespace, _, tag = element.tag.rpartition("}")
            if (event, tag) == ("start", "table"):
                is_selected, row_index = element.get(namespace + "}name") == sheet_name, 0
            elif (event, tag) == ("end", "table-row"):
                row_count, column_index = int(element.get(namespace + "}number-rows-repeated", 1)), 0
                for cell in element if is_selected else ():
                    column_count = int(cell.get(namespace + "}number-columns-repeated", 1))
                    text = cell.findtext("{*}p", "")
                    if text.startswith("0") and (number_format := _parse_padding_format(re.sub(r"\d", "0", text))):
                        for index in range(row_index, row_index + row_count):
                            formats[index] |= dict.fromkeys(
                                range(column_index, column_index + column_count), number_format
                            )
                    column_index += column_count
                row_index += row_count
                element.clear()


if __name__ == "__main__":
    threading.Thread(target=_exit_at_memory_limit, args=[int(sys.argv[2])], daemon=True).start()
    try:
        serve_workbook(Path(sys.argv[1]))
    except MemoryError:
        raise  # The parent process reports an exit without a message as a lack of memory.
    except BaseException as error:  # A panic in calamine is not an `Exception`.
        _send_message(str(error) or type(error).__name__)
