"""The `Table` class, which detects and validates the text, label, date and group columns of a data source."""

__lazy_modules__ = ["statistics", "topicvae.io.date_formats", "topicvae.io.identifiers"]
import os
import re
import reprlib
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from ..errors import InputError, ReadingNote
from ..validation import describe_positions
from .date_formats import parse_readings
from .identifiers import contains_identifier
from .spooling import Spool, iter_column_blocks

SAMPLE_ROW_COUNT = 2000
SAMPLE_CELL_CHARACTERS = 2000
MIN_MEAN_WORD_COUNT = 3  # A column with fewer words per cell is not detected as text.
MIN_WORD_COUNT_RATIO = 2  # A detected text column has at least this many times the words of any other column.
MAX_GROUPS = 12
MAX_GROUP_COLUMNS = 3
MAX_LISTED_NAMES = 40

_ZERO_FRACTION_PATTERN = re.compile(r"(?<=\d)[.,]00?$")  # A spreadsheet may write the label 5 as 5.0.
# Matches about once per word: two characters of Thai, Lao, Japanese or Chinese, or a letter after whitespace.
_WORD_START_PATTERN = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|(?<!\S)[^\W\d_]")
_CAMEL_CASE_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])")
_DATE_NAME_PATTERN = re.compile(
    r"(?<![a-z])(date|datetime|time|timestamp|year|month|created|datum|fecha)(?![a-z])|日期"
)
_FULL_DATE_PATTERN = re.compile(r"(\d{4}[/.-]\d\d?[/.-]\d\d?|\d\d?[/.-]\d\d?[/.-]\d{4})([ T][\d:.+ APMZ-]*)?")
_CONTAINS_YEAR_PATTERN = re.compile(r".{0,30}(\d{4}|\d[/.-]\w+[/.-]\d).{0,30}")
_TEXT_NAME_PATTERN = re.compile(
    r"(.+\.)?((full|review|comment|message|tweet)[ _]?)?"
    r"(text|body|content|review|comment|feedback|message|description|abstract|response|answer|verbatim|tweet)s?"
)
# What Scopus and Reddit export in place of a text.
_TEXT_PLACEHOLDER_PATTERN = re.compile(r"\s*\[(no [\w ]{1,30} available|deleted|removed)\]\s*", re.IGNORECASE)
_MISSING_LABELS = {"nan", "NaN", "<NA>", "NaT"}  # How Python and pandas print missing values.

type Columns = dict[str, list[Any] | Spool[Any]]


class RepeatedName(str):
    """A key such as "Comment (2)" that numbers a repetition of a column name, and is not itself in the source."""


@dataclass(frozen=True)
class Table:
    """The rows of a data source, in order, as returned by `read_table`.

    Methods that take a column name ignore its letter case and surrounding whitespace.

    Attributes:
        source: The path, or the Hub repository ID, that the rows were read from.
        columns: The cells of each column, by column name.

    Example:
        >>> from topicvae import read_table
        >>> table = read_table("reviews.csv")
        >>> list(table.columns)
        ['text', 'date', 'stars']
        >>> texts = table.texts()
    """

    source: Path
    columns: Columns

    def texts(self, name: str | Sequence[str] | None = None) -> list[str]:
        """Return the text column.

        Args:
            name: The column's name, or several names, whose cells are joined by line breaks. The default is the column
                "text" if there is one, and otherwise the column with the most words, if it is clearly the text.

        Returns:
            One string per row. A missing value, or a placeholder such as "[No abstract available]", is an empty string.

        Raises:
            InputError: If a column is missing or ambiguous, or does not contain text.
        """
        return list(self.iter_texts(name))

    def iter_texts(self, name: str | Sequence[str] | None = None) -> Iterator[str]:
        """Validate the whole text column, and return an iterator over the strings that `texts` would return."""
        columns = [self._iter_column_texts(column_name) for column_name in self.resolve_text_columns(name)]
        return columns[0] if len(columns) == 1 else ("\n".join(filter(None, row)) for row in zip(*columns, strict=True))

    def resolve_text_columns(self, name: str | Sequence[str] | None = None) -> list[str]:
        """Return the keys of `columns` that `texts(name)` reads. A name that the header repeats gives several."""
        if not name:
            name = "text" if self._find_columns("text") else self._detect_text_column()
        names = [self.resolve_column(entry, "text_column") for entry in ([name] if isinstance(name, str) else name)]
        unnumbered_names = {key: key.rpartition(" (")[0] if type(key) is RepeatedName else key for key in self.columns}
        keys = (key for entry in names for key in self.columns if entry in (key, unnumbered_names[key]))
        return list(dict.fromkeys(keys))

    def select_rows(self, conditions: Mapping[str, Any]) -> Self:
        """Return the rows that meet every condition.

        Args:
            conditions: For each column name, a value or a list of alternatives. They are compared like group labels:
                letter case and surrounding whitespace are ignored, and "" matches a blank cell.

        Raises:
            InputError: If a column is missing, if no cell has one of its values, or if no row meets all conditions.

        Example:
            >>> complaints = read_table("reviews.csv").select_rows({"stars": [1, 2]})
        """
        row_count = len(next(iter(self.columns.values())))
        mask = [True] * row_count
        for name, values in conditions.items():
            name = self.resolve_column(name, "where")
            values = list(values) if isinstance(values, list | tuple | set) else [values]
            # Labels of one group are normalized to the same spelling.
            labels = normalize_group_labels(chain(self.columns[name], values))
            labels, expected_labels = labels[:row_count], labels[row_count:]
            if unknown_labels := set(expected_labels) - set(labels):
                common_labels = [label for label, _ in Counter(filter(None, labels)).most_common(MAX_GROUPS)]
                raise InputError(
                    f"No row of {self.source} has {unknown_labels.pop() or ''!r} in column {name!r}.",
                    f"Its most common values are {reprlib.Repr(maxlist=MAX_GROUPS).repr(common_labels)}.",
                )
            mask = [is_selected and label in expected_labels for is_selected, label in zip(mask, labels, strict=True)]
        if not any(mask):
            raise InputError(f"No row of {self.source} meets all of {dict(conditions)}.", "Omit a condition.")
        warn_about_reading(f"Rows selected: {sum(mask):,} of {row_count:,}.")
        columns: Columns = {
            name: cells.select(mask) if isinstance(cells, Spool) else list(compress(cells, mask))
            for name, cells in self.columns.items()
        }
        return type(self)(self.source, columns)

    def get_labels(self, name: str | None = None) -> list[str | None] | None:
        """Return the label column, normalized for comparison.

        Args:
            name: The column's name. The default is "label".

        Returns:
            One case-folded label per row, with `None` for a blank cell. The result is `None` if `name` is not given and
            there is no column "label".

        Raises:
            InputError: If the column is missing or ambiguous, or a cell contains several values.
        """
        if name is None and not self._find_columns("label"):
            return None
        name = self.resolve_column(name or "label", "label_column")
        for row_number, value in enumerate(self.columns[name], 1):
            if isinstance(value, list | dict):
                raise InputError(
                    f"Row {row_number} of column {name!r} in {self.source} has several values.",
                    "Give each row one label, or ignore the labels with {no_labels}.",
                    no_labels="`labels=None`",
                )
        return [label and normalize_name(label) for label in normalize_group_labels(self.columns[name])]

    def detect_date_column(self) -> str | None:
        """Return the column of full dates, or else the column that has a date-like name and values, if any.

        Raises:
            InputError: If several columns qualify.
        """
        names = [name for name in self.columns if self._is_mostly_matching(name, _FULL_DATE_PATTERN.fullmatch)]
        if not names:
            date_like_names = [name for name in self.columns if _is_date_like_name(name)]
            names = [name for name in date_like_names if self._is_mostly_matching(name, _resembles_date)]
        if len(names) > 1:
            raise InputError(
                f"{self.source} has dates in {names}.",
                "Select a column with {date_column}, or ignore the dates with {no_dates}.",
                date_column="`dates`",
                no_dates="`dates=None`",
            )
        return names[0] if names else None

    def detect_group_columns(self) -> list[str]:
        """Return the first `MAX_GROUP_COLUMNS` categorical columns, such as ratings, that identify no person."""
        names = []
        for name, values in self.columns.items():
            # The sample rules out most columns without a full pass.
            has_few_groups = _count_groups(self._sample_column(name)) <= MAX_GROUPS
            if not has_few_groups or self._estimate_mean_word_count(name) >= MIN_MEAN_WORD_COUNT:
                continue
            labels = set(normalize_group_labels(values)) - {None}
            if 2 <= len(labels) <= min(MAX_GROUPS, len(values) / 2) and not any(
                map(contains_identifier, map(str, labels))
            ):
                names.append(name)
        return names[:MAX_GROUP_COLUMNS]

    def resolve_column(self, name: str, option: str) -> str:
        """Return the key of `columns` that matches `name`.

        Args:
            name: A column name in any letter case.
            option: The option that supplied `name`, such as "date_column". It is the field of the error's remedy.

        Raises:
            InputError: If no column or several columns match.
        """
        matches = self._find_columns(name)
        if len(matches) != 1:
            raise InputError(
                f"{self.source} has no single column called {name!r}. Its columns are {self._list_columns()}.",
                "Select one with {" + option + "}.",
                **{option: "`name`"},
            )
        return matches[0]

    def _find_columns(self, name: str) -> list[str]:
        if name in self.columns:
            return [name]
        return [column_name for column_name in self.columns if normalize_name(column_name) == normalize_name(name)]

    def _list_columns(self) -> str:
        return reprlib.Repr(maxlist=MAX_LISTED_NAMES, maxstring=100).repr(list(self.columns))

    def _iter_column_texts(self, name: str) -> Iterator[str]:
        values = self.columns[name]
        if not all(issubclass(value_type, str | None) for value_type in set(map(type, values))):
            self._validate_text_cells(name)
        return chain.from_iterable(map(_convert_to_texts, iter_column_blocks(values)))

    def _validate_text_cells(self, name: str) -> None:
        values = self.columns[name]
        # A spreadsheet stores the review "5" as a number, so other scalars are accepted among mostly strings.
        is_mostly_text = sum(isinstance(value, str | None) for value in values) > len(values) / 2
        invalid_cells = (
            (row_number, type(value).__name__)
            for row_number, value in enumerate(values, 1)
            if not isinstance(value, str | None) and (not is_mostly_text or isinstance(value, list | dict | bytes))
        )
        if first_invalid := next(invalid_cells, None):
            rows = describe_positions(number for number, _ in chain([first_invalid], invalid_cells))
            raise InputError(
                f"Column {name!r} of {self.source} has values of type {first_invalid[1]}, not str, in rows {rows}.",
                "Convert them to strings, or select another column with {text_column}.",
                text_column="`name`",
            )

    def _detect_text_column(self) -> str:
        if len(self.columns) == 1:
            return next(iter(self.columns))
        word_counts = {name: self._estimate_mean_word_count(name) for name in self.columns}
        longest, second_longest = sorted(word_counts, key=lambda name: word_counts[name], reverse=True)[:2]
        is_named_as_text = is_text_column_name(longest) and not is_text_column_name(second_longest)
        min_ratio = 1 if is_named_as_text else MIN_WORD_COUNT_RATIO
        if word_counts[longest] < max(MIN_MEAN_WORD_COUNT, min_ratio * word_counts[second_longest]):
            raise InputError(
                f"Cannot determine the text column of {self.source}. Its columns are {self._list_columns()}.",
                "Select one with {text_column}.",
                text_column="`name`",
            )
        warn_about_reading(f"Reading the texts from the column {longest!r}.")
        return longest

    def _estimate_mean_word_count(self, name: str) -> float:
        texts = (value if isinstance(value, str) else "" for value in self._sample_column(name))
        return fmean(estimate_word_count(text[:SAMPLE_CELL_CHARACTERS]) for text in texts)

    def _is_mostly_matching(self, name: str, predicate: Callable[[str], Any]) -> bool:
        cells = [str(value).strip() for value in self._sample_column(name) if value not in (None, "")]
        return sum(bool(predicate(cell)) for cell in cells) > len(cells) / 2

    def _sample_column(self, name: str) -> list[Any]:
        """Return at most `SAMPLE_ROW_COUNT` evenly spaced cells."""
        stride = len(self.columns[name]) // SAMPLE_ROW_COUNT + 1
        return list(islice(self.columns[name], 0, None, stride))


def warn_about_reading(note: str) -> None:
    """Issue a `ReadingNote` that is attributed to the caller's code."""
    warnings.warn(note, ReadingNote, skip_file_prefixes=(str(Path(__file__).parents[1]) + os.sep,))


def estimate_word_count(text: str) -> int:
    """Estimate the number of words in any script, without numbers."""
    return len(_WORD_START_PATTERN.findall(text))


def is_text_column_name(name: str) -> bool:
    """Return whether `name` is a usual name of a column of texts, such as "Comment" or "review.body"."""
    return len(name) < 100 and bool(_TEXT_NAME_PATTERN.fullmatch(normalize_name(name)))


def number_repeated_names(names: list[str]) -> list[str]:
    """Number the repetitions of a column name, as in "Comment", "Comment (2)"."""
    taken_names, counts, unique_names = set(names), Counter[str](), []
    for name in names:
        counts[name] += 1
        while counts[name] > 1 and f"{name} ({counts[name]})" in taken_names:
            counts[name] += 1
        unique_names.append(RepeatedName(f"{name} ({counts[name]})") if counts[name] > 1 else name)
    return unique_names


def make_names_unique(names: list[str]) -> list[str]:
    """Return the result of `number_repeated_names`, and report any repetition as a `ReadingNote`."""
    if repeated_names := [name for name, count in Counter(names).items() if count > 1]:
        example = f"{repeated_names[0]} (2)"
        warn_about_reading(f"Repeated column names numbered, as in {example!r}: {reprlib.repr(repeated_names)}.")
    return number_repeated_names(names)


def get_source_names(columns: Columns) -> list[str]:
    """Return the names that the columns had in their source. A column without a source has its key."""
    return [key if (name := getattr(column, "source_name", None)) is None else name for key, column in columns.items()]


def is_missing(value: Any) -> bool:
    """Return whether a cell is `None` or NaN."""
    return value is None or value != value


def normalize_name(name: Any) -> str:
    """Return a key that ignores letter case, surrounding whitespace and Unicode compatibility forms."""
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def normalize_group_labels(values: Iterable[Any]) -> list[str | None]:
    """Convert values to strings, with one spelling per group and `None` for missing values.

    Values that differ only in letter case, surrounding whitespace, a final period or a zero fraction ("5.0") take the
    first spelling.
    """
    first_spellings: dict[str, str | None] = {"": None}
    labels = ("" if value is None else _ZERO_FRACTION_PATTERN.sub("", str(value).strip()) for value in values)
    return [
        None if label in _MISSING_LABELS else first_spellings.setdefault(normalize_name(label).rstrip("."), label)
        for label in labels
    ]


def sort_naturally(labels: Iterable[str | None]) -> list[str]:
    """Return the distinct labels other than `None`, sorted with numbers compared by value: "2" precedes "10"."""

    def get_sort_key(label: str) -> list[Any]:
        parts = re.split(r"(\d{1,18})", label.casefold())  # The parts at odd indices are digits.
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    return sorted({label for label in labels if label is not None}, key=get_sort_key)


def _convert_to_texts(cells: Sequence[Any]) -> list[str]:
    """Convert cells to strings, with "" for a missing value or a placeholder."""
    texts = [cell if type(cell) is str else "" if is_missing(cell) else str(cell) for cell in cells]
    return ["" if "[" in text and _TEXT_PLACEHOLDER_PATTERN.fullmatch(text) else text for text in texts]


def _count_groups(values: Iterable[Any]) -> int:
    return len(set(normalize_group_labels(values)) - {None})


def _is_date_like_name(name: str) -> bool:
    return bool(_DATE_NAME_PATTERN.search(normalize_name(_CAMEL_CASE_BOUNDARY_PATTERN.sub(" ", name))))


def _resembles_date(cell: str) -> bool:
    return bool(_CONTAINS_YEAR_PATTERN.fullmatch(cell) or parse_readings(cell))
