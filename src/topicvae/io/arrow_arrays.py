"""Conversions between NumPy and Arrow arrays.

`pyarrow.array`, `pyarrow.scalar` and `Array.to_numpy` import pandas, which takes longer than processing a small table.
These functions use the arrays' buffers instead.
"""

from __future__ import annotations

__lazy_modules__ = ["numpy", "numpy.typing", "pyarrow"]
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray


def convert_from_numpy(values: NDArray[Any], is_valid: NDArray[np.bool_] | None = None) -> pyarrow.Array:
    """Convert a vector of numbers or booleans to an Arrow array that is null where `is_valid` is false."""
    data = _pack_bits(values) if values.dtype == bool else pyarrow.py_buffer(np.ascontiguousarray(values))
    validity = None if is_valid is None else _pack_bits(is_valid)
    return pyarrow.Array.from_buffers(pyarrow.from_numpy_dtype(values.dtype), len(values), [validity, data])


def convert_from_strings(strings: Iterable[str]) -> pyarrow.Array:
    """Convert strings of under 2 GB in total to an Arrow array of type `string`, with unpaired surrogates escaped."""
    encoded_strings = [string.encode(errors="backslashreplace") for string in strings]
    offsets = np.cumsum([0, *map(len, encoded_strings)]).astype(np.int32, casting="same_value")
    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(b"".join(encoded_strings))]
    return pyarrow.Array.from_buffers(pyarrow.string(), len(encoded_strings), buffers)


def get_dictionary_indices(array: pyarrow.DictionaryArray) -> NDArray[np.int64]:
    """Return the index of each value in `array.dictionary`, and -1 for a null."""
    return np.from_dlpack(array.indices.cast(pyarrow.int64()).fill_null(convert_from_numpy(np.array([-1]))[0]))


def _pack_bits(flags: NDArray[np.bool_]) -> pyarrow.Buffer:
    return pyarrow.py_buffer(np.packbits(flags, bitorder="little"))
