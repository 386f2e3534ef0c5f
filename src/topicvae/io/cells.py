"""Conversion of cells to strings, and the escaping of those that a spreadsheet could evaluate as formulas."""

import json
import re
from decimal import Decimal
from typing import Any

from ..errors import InputError

# Matches a cell that a spreadsheet could evaluate, after any number of apostrophes, so that escaping is injective.
# A signed number or percentage, and a sign on its own, are not formulas.
ESCAPED_CELL_PATTERN = re.compile(r"'*+\s*+(?![+-](?:[.,]?\d[\d.,]*+(?:[eE][+-]?\d++)?%?)?\s*+\Z)[=+\-@＝＋－＠]")


def escape_csv_cell(cell: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet could evaluate, or that already looks escaped."""
    return f"'{cell}" if ESCAPED_CELL_PATTERN.match(cell) else cell


def unescape_csv_cell(cell: str) -> str:
    """Invert `escape_csv_cell`. Any other cell, such as `'tis` or `'-5`, is returned unchanged."""
    return cell[1:] if cell.startswith("'") and ESCAPED_CELL_PATTERN.match(cell) else cell


def convert_to_string(value: Any) -> str:
    """Return `value` as a string, with lists and dictionaries as JSON, and unpaired surrogates escaped."""
    if type(value) is str:
        text = value
    elif isinstance(value, list | dict):
        try:
            text = json.dumps(value, ensure_ascii=False, default=str)
        except RecursionError:
            raise InputError("A cell's value is nested too deeply to write.", "Flatten or remove its column.") from None
    else:
        text = format(value, "f") if isinstance(value, Decimal) else str(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
