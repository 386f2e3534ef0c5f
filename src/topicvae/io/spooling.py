"""Sequences and arrays that move to a temporary file when they grow large.

The files are anonymous, so the operating system removes them even if the process is killed.
"""

from __future__ import annotations

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import batched, chain, compress
from operator import length_hint
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..errors import InputError, ScratchError
from ..validation import ROW_CHUNK_SIZE, iter_validated_texts

BLOCK_SIZE = 1_000_000  # In characters for a `Spool`, and in bytes for an `ArraySpool`.
VALUE_OVERHEAD = 100  # The estimated size of a Python object, without the characters of a string.
MAX_IN_MEMORY_BLOCKS = 8
MAX_SAMPLE_TEXTS = 200_000
MAX_SAMPLE_CHARACTERS = 100_000_000


class SpoolFile:
    """An append-only temporary file that is created on the first write.

    Attributes:
        size: The number of bytes written.
    """

    def __init__(self) -> None:
        self.size = 0

    @cached_property
    def handle(self) -> IO[bytes]:
        """The open file, which is closed when this object is garbage collected."""
        handle = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _close_ignoring_errors, handle)
        return handle

    def append(self, data: bytes) -> tuple[int, int]:
        """Write `data` at the end of the file, and return its offset and length.

        Raises:
            ScratchError: If the temporary directory is full or not writable.
        """
        offset = self.size
        try:
            self.handle.seek(offset)
            self.handle.write(data)
            self.handle.flush()
        except OSError as error:
            raise ScratchError(
                f"A large corpus needs temporary files, and writing to {tempfile.gettempdir()} failed "
                f"({error.strerror}).",
                "Free some space, or set TMPDIR to another directory.",
            ) from error
        self.size += len(data)
        return offset, len(data)

    def read(self, offset: int, length: int) -> bytes:
        """Return `length` bytes, starting at `offset`."""
        self.handle.seek(offset)
        return self.handle.read(length)


def _close_ignoring_errors(handle: IO[bytes]) -> None:
    with suppress(OSError):  # After a write to a full disk, closing tries to flush the same data again.
        handle.close()


class Spool[Value]:
    """An append-only column that can be iterated any number of times.

    Values beyond the size of `MAX_IN_MEMORY_BLOCKS` blocks are pickled to a file that only this process can access.
    Unlike Arrow, pickle preserves cells of mixed types exactly.

    Args:
        values: The initial values.
        file: The file for those blocks. The columns of a table share one, to limit the number of open files.

    Attributes:
        source_name: The column's name in its source, if the table has it under another key because the name is
            repeated. `write_table` restores it.
    """

    source_name: str | None = None

    def __init__(self, values: Iterable[Value] = (), file: SpoolFile | None = None) -> None:
        self._file = file or SpoolFile()
        self._in_memory_blocks: list[list[Value]] = []
        self._on_disk_spans: list[tuple[int, int]] = []  # The offset and length of each pickled block.
        self._completed_value_count = self._completed_size = 0
        self._current_block: list[Value] = []
        self._current_block_size = 0
        self.extend(values)

    def append(self, value: Value) -> None:
        """Append one value."""
        self._append_batch([value])

    def extend(self, values: Iterable[Value]) -> None:
        """Append each of `values`."""
        # An iterator's values are not in memory yet and may be large, so its batches are limited by size.
        is_in_memory = isinstance(values, list | tuple)
        for batch in batched(values, ROW_CHUNK_SIZE) if is_in_memory else iter_text_chunks(values, BLOCK_SIZE):
            self._append_batch(batch)

    def _append_batch(self, values: Sequence[Value]) -> None:
        self._current_block += values
        self._current_block_size += VALUE_OVERHEAD * len(values) + sum(map(length_hint, values))
        if self._current_block_size < BLOCK_SIZE:
            return
        self._completed_size += self._current_block_size
        if self._completed_size <= MAX_IN_MEMORY_BLOCKS * BLOCK_SIZE:
            self._in_memory_blocks.append(self._current_block)
        else:
            try:
                self._on_disk_spans.append(self._file.append(pickle.dumps(self._current_block)))
            except RecursionError:
                raise InputError("A cell's value is nested too deeply.", "Flatten or remove its column.") from None
        self._completed_value_count += len(self._current_block)
        self._current_block, self._current_block_size = [], 0

    def iter_blocks(self) -> Iterator[list[Value]]:
        """Yield the values in consecutive lists, which the caller must not modify."""
        on_disk_blocks = (pickle.loads(self._file.read(offset, length)) for offset, length in self._on_disk_spans)
        return chain(self._in_memory_blocks, on_disk_blocks, [self._current_block])

    def select(self, mask: Sequence[bool]) -> Spool[Value]:
        """Return a column of the same type with the values at the true entries of `mask`, which has one per value."""
        selection = Spool(compress(self, mask), self._file)
        selection.source_name = self.source_name
        return selection

    def __len__(self) -> int:
        return self._completed_value_count + len(self._current_block)

    def __iter__(self) -> Iterator[Value]:
        return chain.from_iterable(self.iter_blocks())


def iter_column_blocks[Value](column: Iterable[Value]) -> Iterator[Sequence[Value]]:
    """Yield the values of a `Spool` or of any other column in consecutive blocks."""
    return column.iter_blocks() if isinstance(column, Spool) else batched(column, ROW_CHUNK_SIZE)


class ArraySpool:
    """A one-dimensional array of type `dtype` that is built from chunks, and is memory-mapped if it is large."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self._file = SpoolFile()
        self._chunks: list[NDArray[Any]] = []

    def extend(self, values: NDArray[Any]) -> None:
        """Append the elements of `values`."""
        self._chunks.append(np.ascontiguousarray(values, self.dtype))
        if self._file.size or sum(chunk.nbytes for chunk in self._chunks) > MAX_IN_MEMORY_BLOCKS * BLOCK_SIZE:
            while self._chunks:
                self._file.append(self._chunks.pop(0).tobytes())

    def to_array(self) -> NDArray[Any]:
        """Return all elements as one writable array."""
        if self._file.size:
            return np.asarray(np.memmap(self._file.handle, self.dtype, "r+"))
        return np.concatenate([np.empty(0, self.dtype), *self._chunks])


class _ValidatedTextSpool(Spool[str]):
    """Marks a result of `spool_texts`, so that it is not validated and copied again."""


def spool_texts(texts: Iterable[str]) -> Spool[str]:
    """Validate texts that may not fit in memory, and store them for repeated iteration."""
    if isinstance(texts, _ValidatedTextSpool):
        return texts
    return _ValidatedTextSpool(iter_validated_texts(texts))


def spool_validation_texts(texts: Iterable[str] | None) -> Spool[str] | None:
    """Apply `spool_texts` to the argument `validation_texts`, passing None through. An error names that argument."""
    try:
        return None if texts is None else spool_texts(texts)
    except InputError as error:
        raise InputError(error.cause.replace("`texts", "`validation_texts"), error.remedy, **error.parameters) from None


def iter_text_chunks[Text](texts: Iterable[Text], chunk_size: int) -> Iterator[list[Text]]:
    """Yield consecutive lists of texts with about `chunk_size` characters each, including `VALUE_OVERHEAD` per text.

    A value that has no length, such as a number, counts as an empty text.
    """
    chunk, size = [], 0
    for text in texts:
        chunk.append(text)
        size += length_hint(text) + VALUE_OVERHEAD
        if size >= chunk_size:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def sample_texts(texts: Spool[str]) -> list[str]:
    """Return a fixed random sample, in order, of at most `MAX_SAMPLE_TEXTS` and about `MAX_SAMPLE_CHARACTERS`."""
    character_count = max(1, sum(map(len, texts)))
    sample_size = min(len(texts), MAX_SAMPLE_TEXTS, len(texts) * MAX_SAMPLE_CHARACTERS // character_count)
    is_selected = np.zeros(len(texts), bool)
    is_selected[np.random.default_rng(0).choice(len(texts), sample_size, replace=False)] = True
    return list(compress(texts, is_selected.tolist()))
