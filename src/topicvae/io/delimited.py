"""Parsing of delimited text: CSV, TSV, and tables that are saved as .txt.

The error causes in this module start in lowercase, because `readers` prefixes them with the file's path.
"""

__lazy_modules__ = ["duckdb"]
import csv
import importlib.util
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import duckdb

from ..errors import InputError
from ..validation import MAX_TEXT_CHARACTERS
from .cells import unescape_csv_cell
from .layout import NumberedRow, build_columns
from .spooling import iter_text_chunks
from .table import Columns, estimate_word_count, is_text_column_name

SAMPLE_CHARACTER_COUNT = 1_000_000
MIN_CONSISTENT_ROW_FRACTION = 0.9
MAX_NAME_WORD_COUNT = 3
SNIFFED_LINE_COUNT = 2000
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\U0010ffff"  # A noncharacter, which splits no text.
# The next two patterns look behind after their first character, so that a search can skip to that character.
# The last cell of a sample may be incomplete.
_QUOTED_CELL_PATTERN = re.compile(r'"(?<![^,;\t|\n]")(?:[^"]++|"")*+(?:"(?=[,;\t|\n])|\Z)')
_PROSE_PUNCTUATION_PATTERN = re.compile(r"[,;'](?:(?<=(?:[^\W\d_]|[.!?)])[,;])(?= )|(?<=\w')(?=\w))")
_MALFORMED_QUOTES_PATTERN = re.compile(r'(?:^|\t)"(?!(?:[^"\t]|"")*+"(?:\t|\r?$))')  # In a line of a TSV file.
_BACKSLASH_ESCAPE_PATTERN = re.compile(r'\\(["\\])')
_DIALECT_PARAMETERS = {"delimiter": "`delimiter`", "quote_char": "`quote_char`"}


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The syntax of delimited text.

    Attributes:
        delimiter: The character between cells, or "" if each row is one cell.
        quote_char: The character around cells, or "" if quotes are ordinary characters.
        has_backslash_escapes: Whether a quote inside a cell is preceded by a backslash, instead of doubled.
        has_padding: Whether a space follows each delimiter.
    """

    delimiter: str
    quote_char: str = '"'
    has_backslash_escapes: bool = False
    has_padding: bool = False


@dataclass(frozen=True)
class Sample:
    """The leading lines of a file, with cached results of their analysis."""

    lines: list[str]

    @cached_property
    def lines_without_prose(self) -> list[str]:
        """The result of `_remove_prose`."""
        return _remove_prose(self.lines)

    @cached_property
    def sniffed_dialect(self) -> Dialect:
        """The result of `_sniff_dialect` if no delimiter is specified."""
        return _sniff_dialect(self)


def _load_isolated_csv_parser() -> Any:
    """Load a separate instance of the extension module behind `csv.reader`, with a higher field size limit.

    The default limit of 131,072 characters rejects long documents. It is module state, so raising it on `csv` itself
    would affect the whole process.
    """
    spec: Any = importlib.util.find_spec(csv.reader.__module__)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_TEXT_CHARACTERS)
    return module


_csv_parser = _load_isolated_csv_parser()


def parse_delimited(
    sample: Sample, lines: Iterator[str], delimiter: str | None, quote_char: str | None, header: bool | None
) -> Columns:
    """Parse delimited text. Every cell remains a string, so "007" and "NA" are preserved.

    Args:
        sample: The leading lines, from `peek_lines`.
        lines: All lines, with their endings.
        delimiter: See `Dialect`. With `None`, it is detected.
        quote_char: See `Dialect`. With `None`, it is detected.
        header: Whether the table has a header. With `None`, it is detected.

    Raises:
        InputError: If the dialect is ambiguous, the quoting is invalid, or a row does not fit the header.
    """
    if not any(map(str.strip, sample.lines)):
        return {}
    dialect = _detect_dialect(sample, delimiter)
    if quote_char is not None:
        dialect = replace(dialect, quote_char=quote_char)
    if dialect.quote_char and dialect.quote_char == dialect.delimiter:
        raise InputError(
            f"{dialect.delimiter!r} cannot be both the delimiter and the quote character.",
            "Set {delimiter} and {quote_char}.",
            **_DIALECT_PARAMETERS,
        )
    rows = _iter_rows(lines, dialect)
    if dialect.delimiter == "\t" and dialect.quote_char and quote_char is None:
        rows = _reject_merged_rows(rows)
    remedy = "Put quotes around each cell that contains the delimiter or a line break, or set {delimiter}."
    return build_columns(rows, header, remedy, delimiter="`delimiter`")


def is_table(sample: Sample) -> bool:
    """Return whether the lines from `peek_lines` are the rows of a table, and not one text each."""
    if not any("\t" in line.strip() or _is_name_list(line) for line in sample.lines[:10]):
        return False
    dialect = sample.sniffed_dialect
    rows = _parse_sample(
        sample.lines, replace(dialect, quote_char="") if _has_literal_quotes(sample.lines) else dialect
    )
    width, fraction = _get_common_width(rows)
    has_filled_columns = sum(sum(map(bool, row)) > 1 for row in rows) > len(rows) / 2  # An indent is no column.
    return width > 1 and len(rows) > 1 and fraction >= MIN_CONSISTENT_ROW_FRACTION and has_filled_columns


def peek_lines(lines: Iterator[str]) -> tuple[Sample, Iterator[str]]:
    """Return a sample of about `SAMPLE_CHARACTER_COUNT` leading characters, and an iterator over all the lines."""
    first_lines = next(iter_text_chunks(lines, SAMPLE_CHARACTER_COUNT), [])
    return Sample([line[:SAMPLE_CHARACTER_COUNT] for line in first_lines]), chain(first_lines, lines)


def _detect_dialect(sample: Sample, delimiter: str | None) -> Dialect:
    dialect = sample.sniffed_dialect if delimiter is None else _sniff_dialect(sample, delimiter)
    if delimiter is None and _is_single_column(sample, dialect):
        return replace(dialect, delimiter="")
    if dialect.delimiter == "\t" and not dialect.has_backslash_escapes and _has_literal_quotes(sample.lines):
        return replace(dialect, quote_char="")
    rows = [row for row in _parse_sample(sample.lines, dialect) if len(row) > 1]
    padded_row_count = sum(all(cell.startswith(" ") for cell in row[1:] if cell) and any(row[1:]) for row in rows)
    return replace(dialect, has_padding=bool(rows) and rows[0][1].startswith(" ") and padded_row_count > len(rows) / 2)


def _sniff_dialect(sample: Sample, delimiter: str | None = None) -> Dialect:
    lines = sample.lines_without_prose[:SNIFFED_LINE_COUNT]
    starts_with_apostrophe = sample.lines[0].lstrip().startswith("'")
    # Starting DuckDB takes longer than reading a small file, so it only chooses among several candidates.
    if not starts_with_apostrophe and not any("\\" in line and '"' in line for line in lines):
        only_delimiter = _find_only_delimiter(lines) if delimiter is None else delimiter
        if only_delimiter is not None:
            return Dialect(delimiter=only_delimiter)

    with tempfile.TemporaryDirectory() as directory, duckdb.connect(config={"threads": 1}) as connection:
        path = Path(directory, "sample.csv")
        path.write_text("".join(lines), encoding="utf-8", errors="replace", newline="")
        query = "SELECT Delimiter, Quote, Escape FROM sniff_csv($path, all_varchar=true, null_padding=true, comment='',"
        query += " ignore_errors=true, delim=$delimiter)" if delimiter else " ignore_errors=true)"
        try:
            parameters = {"path": str(path)} | ({"delimiter": delimiter} if delimiter else {})
            [(sniffed_delimiter, quote_char, escape_char)] = connection.execute(query, parameters).fetchall()
        except duckdb.Error as error:
            if delimiter is not None:
                return Dialect(delimiter=delimiter)
            raise InputError(
                "its delimiter cannot be determined.", "Set {delimiter}.", delimiter="`delimiter`"
            ) from error
    return Dialect(
        delimiter=sniffed_delimiter if delimiter is None else delimiter,
        quote_char="'" if quote_char == "'" and starts_with_apostrophe else '"',
        has_backslash_escapes=(quote_char, escape_char) == ('"', "\\"),
    )


def _find_only_delimiter(lines: list[str]) -> str | None:
    """Return a delimiter that occurs equally often in each line, if no other occurs. If none occurs, return a comma."""
    counts = {character: {line.count(character) for line in lines} for character in _DELIMITERS}
    candidates = [character for character in _DELIMITERS if any(counts[character])] or [","]
    return candidates[0] if len(candidates) == len(counts[candidates[0]]) == 1 else None


def _remove_prose(sample: list[str]) -> list[str]:
    """Return the lines without what misleads a sniffer: the content of quoted cells, and the texts' punctuation."""
    text = _QUOTED_CELL_PATTERN.sub('"x"', "".join(line.rstrip("\r\n") + "\n" for line in sample))
    if not (_is_name_list(sample[0]) and _PROSE_PUNCTUATION_PATTERN.search(sample[0])):  # As in "name, text".
        text = _PROSE_PUNCTUATION_PATTERN.sub("", text)
    lines = [line + "\n" for line in text.split("\n") if line.strip()]
    rare_characters = [
        character for character in _DELIMITERS if sum(character in line for line in lines) < len(lines) / 2
    ]
    for character in rare_characters:
        lines = [line.replace(character, "") for line in lines]
    return lines


def _is_name_list(line: str) -> bool:
    """Return whether `line` consists of several short names, one of which is typical of a text column."""
    names = [name.strip(" \"'\r\n") for name in re.split(f"[{_DELIMITERS}]", line)]
    return (
        len(names) > 1
        and any(map(is_text_column_name, names))
        and all(estimate_word_count(name) <= MAX_NAME_WORD_COUNT for name in names)
    )


def _is_single_column(sample: Sample, dialect: Dialect) -> bool:
    """Return whether the delimiters in `sample`, if any, are only the punctuation of the texts.

    Raises:
        InputError: If there seem to be columns that the sniffer did not find.
    """
    lines = sample.lines_without_prose
    rows = _parse_sample(lines, dialect)
    width, fraction = _get_common_width(rows)
    if width > 1 and (fraction > 0.5 or len(rows[0]) > 1):
        return False
    if _is_name_list(sample.lines[0]):
        return False
    for candidate in set(_DELIMITERS) - {dialect.delimiter}:
        other_width, other_fraction = _get_common_width(_parse_sample(lines, replace(dialect, delimiter=candidate)))
        if other_width > 1 and other_fraction > 0.5:
            raise InputError(
                f"it could have one column, or several that are separated by {candidate!r}.",
                "Check that each row has the same number of cells, or set {delimiter}.",
                delimiter="`delimiter`",
            )
    return True


def _has_literal_quotes(sample: list[str]) -> bool:
    """Return whether each line of a TSV file is a whole row, and some cell's first quote does not enclose it."""
    lines = [line for line in sample if line.strip()]
    width, _ = _get_common_width(line.split("\t") for line in lines)
    is_row = [line.count("\t") + 1 == width for line in lines]
    # Title lines may precede the rows.
    return width > 1 and all(is_row[is_row.index(True) :]) and any(map(_MALFORMED_QUOTES_PATTERN.search, lines))


def _parse_sample(sample: list[str], dialect: Dialect) -> list[list[str]]:
    """Return the rows that are not blank, without validating the quotes."""
    return [row for row in _create_reader(sample, dialect, strict=False) if any(map(str.strip, row))]


def _get_common_width(rows: Iterable[list[str]]) -> tuple[int, float]:
    """Return the most common number of cells, and the fraction of `rows` that have it."""
    counts = Counter(map(len, rows)) or Counter([1])
    row_count, width = max((count, width) for width, count in counts.items())
    return width, row_count / counts.total()


def _create_reader(lines: Iterable[str], dialect: Dialect, strict: bool) -> Any:
    if dialect.has_backslash_escapes and dialect.quote_char == '"':
        # `escapechar` would also remove the backslash of "C:\Users".
        lines = (_BACKSLASH_ESCAPE_PATTERN.sub(lambda match: '""' if match[1] == '"' else "\\", line) for line in lines)
    return _csv_parser.reader(
        lines,
        delimiter=dialect.delimiter or _NO_DELIMITER,
        quotechar=dialect.quote_char or None,
        quoting=csv.QUOTE_MINIMAL if dialect.quote_char else csv.QUOTE_NONE,
        skipinitialspace=dialect.has_padding,
        strict=strict,
    )


def _iter_rows(lines: Iterable[str], dialect: Dialect) -> Iterator[NumberedRow]:
    """Yield each row with the number of its first line."""
    reader, line_number = _create_reader(lines, dialect, strict=True), 1
    try:
        for row in reader:
            yield line_number, [unescape_csv_cell(cell) if cell[:1] == "'" else cell for cell in row]
            line_number = reader.line_num + 1
    except _csv_parser.Error as error:
        reason = str(error).replace(f"'{_NO_DELIMITER}'", "a line break")
        raise InputError(
            f"the row at line {line_number} is not valid CSV ({reason}).",
            'Check its quotes, or set {delimiter} and {quote_char}, which is "none" if quotes are ordinary characters.',
            **_DIALECT_PARAMETERS,
        ) from error


def _reject_merged_rows(rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
    """Raise an `InputError` for a row of a TSV file whose quotes seem to enclose other rows."""
    for line_number, row in rows:
        lines = "\t".join(row).split("\n")
        if len(lines) > 1 and len(row) > 1 and all(line.count("\t") == len(row) - 1 for line in lines):
            raise InputError(
                f"a quote in line {line_number} encloses {len(lines)} lines, each of which could be a row.",
                'Set {quote_char} to "none" if they are rows, or to a double quote if they are one cell.',
                quote_char="`quote_char`",
            )
        yield line_number, row
