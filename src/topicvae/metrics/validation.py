"""Validation of the metrics' arguments, so that malformed input raises `InputError` instead of scoring low."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import InputError

type Text = str | Sequence[str]  # a string, or its tokens


def validate_list(name: str, values: Any, expected: str) -> list[Any]:
    """Convert an iterable, an array or a table column to a list, and reject a scalar, a mapping or a whole table.

    Args:
        name: The name of the argument, for the error message.
        values: The argument.
        expected: A description of a valid argument, for the error message.
    """
    is_scalar = isinstance(values, str | bytes) or getattr(values, "ndim", 1) == 0 or not isinstance(values, Iterable)
    if is_scalar or isinstance(values, Mapping) or hasattr(type(values), "columns"):
        raise InputError(f"`{name}` must be {expected}, got {reprlib.repr(values)}.")
    return values.to_pylist() if hasattr(values, "to_pylist") else list(values)


def validate_corpus(name: str, texts: Iterable[Text]) -> list[Text]:
    """Return `texts` as a possibly empty list, either of strings or of token lists."""
    corpus = validate_list(name, texts, "a list of texts")
    for index, text in enumerate(corpus):
        if not isinstance(text, str):
            corpus[index] = _validate_strings(f"{name}[{index}]", text, "a string or a list of tokens")
    if len({isinstance(text, str) for text in corpus}) > 1:
        raise InputError(f"`{name}` mixes strings and lists of tokens.", "Pass only one of the two forms.")
    return corpus


def validate_topics(name: str, topics: Iterable[Sequence[str]]) -> list[list[str]]:
    """Return `topics` as a possibly empty list of word lists."""
    topics = validate_list(name, topics, "a list of topics, each a list of words")
    return [_validate_strings(f"{name}[{index}]", words, "a list of words") for index, words in enumerate(topics)]


def _validate_strings(name: str, values: Any, expected: str) -> list[str]:
    strings = validate_list(name, values, expected)
    if isinstance(values, set | frozenset):
        raise InputError(f"`{name}` must be {expected}, got a set, which has no order.")
    if not all(issubclass(value_type, str) for value_type in set(map(type, strings))):
        raise InputError(f"`{name}` must contain only strings, got {reprlib.repr(strings)}.")
    return strings


def validate_matrix(name: str, values: ArrayLike) -> NDArray[np.floating]:
    """Return `values` as a non-empty, finite 2-D array. float32 is preserved, and other types become float64."""
    try:
        matrix = np.asarray(values)
        if matrix.dtype != np.float32:
            matrix = matrix.astype(np.float64, copy=False)
    except (ValueError, TypeError) as error:
        raise InputError(f"`{name}` must be a dense 2-D array of numbers ({error}).") from error
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"`{name}` must be a non-empty 2-D array, got shape {matrix.shape}.")
    if not np.isfinite(matrix).all():
        raise InputError(f"`{name}` must be finite, got NaN or infinity.")
    return matrix


def validate_distributions(name: str, values: ArrayLike) -> NDArray[np.floating]:
    """Return `values` as a matrix whose rows are probability distributions, not necessarily normalized."""
    matrix = validate_matrix(name, values)
    if matrix.min() < 0 or not matrix.any(axis=1).all():
        raise InputError(f"`{name}` has a negative value or a row of zeros.", "Pass probabilities, not logarithms.")
    return matrix


def validate_equal_sizes(dimension: str, **sizes: int) -> None:
    """Raise `InputError` unless the arguments named in `sizes` have the same size in `dimension`, such as "texts"."""
    if len(set(sizes.values())) > 1:
        description = " and ".join(f"`{name}` has {size:,}" for name, size in sizes.items())
        raise InputError(f"The numbers of {dimension} differ: {description}.")
