"""Validation of the arguments that several packages share: numbers, texts and Hub repository IDs."""

import math
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice
from numbers import Integral, Real
from operator import length_hint
from pathlib import Path
from typing import Any

from .errors import InputError

MAX_SEED = 2**63 - 1
MAX_TOPICS = 2048  # Summed over all layers. The cost of the default preset is quadratic in it.
MAX_TEXTS = 100_000_000
MAX_IN_MEMORY_TEXTS = 5_000_000  # Applies where the texts, or one result per text, must fit in memory.
MAX_TEXT_CHARACTERS = 20_000_000
ROW_CHUNK_SIZE = 1000
MAX_LISTED_POSITIONS = 5

_REPO_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def validate_integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an `int`.

    Args:
        name: The parameter's name, for the error message.
        value: A Python or NumPy integer.
        minimum: The inclusive lower bound.
        maximum: The inclusive upper bound, if any.

    Raises:
        InputError: If `value` is not an integer or is out of range.
    """
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"`{name}` must be an integer of at least {minimum:,}, got {value!r}.")
    if maximum is not None and int(value) > maximum:
        raise InputError(f"`{name}` must be at most {maximum:,}, got {int(value):,}.")
    return int(value)


def validate_number(
    name: str,
    value: Any,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    *,
    include_minimum: bool = True,
    include_maximum: bool = True,
) -> float:
    """Return `value` as a finite `float`.

    Args:
        name: The parameter's name, for the error message.
        value: A Python or NumPy real number.
        minimum: The lower bound.
        maximum: The upper bound.
        include_minimum: Whether `value` may equal `minimum`.
        include_maximum: Whether `value` may equal `maximum`.

    Raises:
        InputError: If `value` is not a finite real number or is out of range.
    """
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"`{name}` must be a finite number, got {reprlib.repr(value)}.")
    number = float(value)
    satisfies_minimum = number >= minimum if include_minimum else number > minimum
    satisfies_maximum = number <= maximum if include_maximum else number < maximum
    if satisfies_minimum and satisfies_maximum:
        return number
    if maximum == math.inf:
        expected = f"{'at least' if include_minimum else 'greater than'} {minimum:g}"
    elif minimum == -math.inf:
        expected = f"{'at most' if include_maximum else 'less than'} {maximum:g}"
    else:
        expected = f"in {'[' if include_minimum else '('}{minimum:g}, {maximum:g}{']' if include_maximum else ')'}"
    raise InputError(f"`{name}` must be {expected}, got {value}.")


def validate_texts(texts: Iterable[str]) -> list[str]:
    """Return the texts as a list, after the checks of `iter_validated_texts`."""
    return list(iter_validated_texts(texts, MAX_IN_MEMORY_TEXTS))


class _TextIterator(chain[str]):
    """An iterator that reports the length of its source, which progress bars show."""

    source_length: int

    def __length_hint__(self) -> int:
        return self.source_length


def iter_validated_texts(texts: Iterable[str], limit: int = MAX_TEXTS) -> Iterator[str]:
    """Validate the texts lazily, and yield each one with unpaired surrogates replaced by "?".

    Args:
        texts: An iterable of strings, or a pandas, Arrow or `datasets` column.
        limit: The maximum number of texts.

    Raises:
        InputError: If `texts` is a single string or a whole table, has more than `limit` items, or has an item that is
            not a string or is longer than `MAX_TEXT_CHARACTERS`.
    """
    iterator = _TextIterator(_validate_texts(texts, limit))
    iterator.source_length = min(length_hint(texts), limit)
    return iterator


def _validate_texts(texts: Iterable[str], limit: int) -> Iterator[str]:
    type_name = type(texts).__name__
    if isinstance(texts, str | bytes | os.PathLike):
        raise InputError(
            f"`texts` must be an iterable of strings, got a single {type_name}.",
            "Pass a list of texts, such as [text], or read the file first.",
        )
    is_table = hasattr(type(texts), "columns") or hasattr(type(texts), "column_names")
    if is_table or isinstance(texts, Mapping) or getattr(texts, "ndim", 1) != 1:
        raise InputError(
            f"`texts` must be an iterable of strings, got a whole {type_name}.", 'Pass one column, as in data["text"].'
        )
    if not hasattr(texts, "__iter__") and not hasattr(texts, "__getitem__"):
        raise InputError(
            f"`texts` must be an iterable of strings, got {reprlib.repr(texts)}.", "Pass a list or a column of strings."
        )
    limit_error = InputError(f"There are more than {limit:,} texts, which is the limit.", "Pass a subset at a time.")
    if isinstance(texts, Sized) and len(texts) > limit:
        raise limit_error
    indexed_texts = enumerate(_iter_column_values(texts))
    for index, text in indexed_texts:
        if index == limit:
            raise limit_error
        if not isinstance(text, str):
            later_indices = (entry[0] for entry in islice(indexed_texts, limit) if not isinstance(entry[1], str))
            raise InputError(
                f"`texts[{index}]` must be a string, got {reprlib.repr(text)}. "
                f"The indices without a string are {describe_positions(chain([index], later_indices))}.",
                'Replace missing values with "", as in column.fillna(""), or remove those rows.',
            )
        if len(text) > MAX_TEXT_CHARACTERS:
            raise InputError(
                f"`texts[{index}]` must have at most {MAX_TEXT_CHARACTERS:,} characters, got {len(text):,}.",
                "Split it into shorter texts.",
            )
        # A JSON export that truncates an emoji leaves an unpaired surrogate, which the tokenizer rejects.
        yield text if text.isascii() else text.encode(errors="replace").decode()


def describe_positions(positions: Iterator[int]) -> str:
    """List the first few row numbers or indices and count all of them, as in "3, 8, 9, 14, 20, … (312 in total)"."""
    first_positions = list(islice(positions, MAX_LISTED_POSITIONS))
    other_count = sum(1 for _ in positions)
    listing = ", ".join(map(str, first_positions)) + (", …" if other_count else "")
    return f"{listing} ({len(first_positions) + other_count:,} in total)"


def _iter_column_values(column: Any) -> Iterator[Any]:
    """Iterate over Arrow and `datasets` columns in chunks: row access is slow, and they may not fit in memory."""
    is_arrow_column = hasattr(column, "to_pylist")
    is_datasets_column = isinstance(column, Sequence) and hasattr(column, "column_name")
    if not (is_arrow_column or is_datasets_column):
        return iter(column)
    chunks: Any = (column[start : start + ROW_CHUNK_SIZE] for start in range(0, len(column), ROW_CHUNK_SIZE))
    return chain.from_iterable(chunk.to_pylist() if is_arrow_column else chunk for chunk in chunks)


def validate_column_length(texts: Sized, name: str, values: Iterable[Any]) -> list[Any]:
    """Return `values`, the argument `name`, as a list with one item per text.

    Raises:
        InputError: If `values` is a string, is not iterable, or differs from `texts` in length.
    """
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"`{name}` must have one value for each text, got {values!r}.")
    column = list(values)
    if len(column) != len(texts):
        raise InputError(
            f"`{name}` must have one value for each text, got {len(column):,} values for {len(texts):,} texts."
        )
    return column


def is_repo_id(source: str | os.PathLike[str]) -> bool:
    """Return whether `source` is a string of the form `org/name` and no local directory `org` exists.

    The second condition keeps a mistyped relative path from being sent to the Hub.
    """
    return isinstance(source, str) and bool(_REPO_ID_PATTERN.fullmatch(source)) and not Path(source).parent.is_dir()
