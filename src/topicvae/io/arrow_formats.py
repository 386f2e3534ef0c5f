"""Reading of Parquet files and of data sets on the Hub, into columns that keep their Arrow types."""

from __future__ import annotations

__lazy_modules__ = ["pyarrow", "pyarrow.parquet"]
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import pyarrow.parquet

from ..errors import InputError, ScratchError
from ..progress import track_progress
from ..validation import ROW_CHUNK_SIZE
from .arrow_arrays import get_dictionary_indices
from .decoding import validate_size
from .spooling import Spool, SpoolFile
from .table import Columns, number_repeated_names

ROW_GROUP_SIZE = 20_000


class ArrowSpool(Spool[Any]):
    """A column that stores Arrow arrays, and converts them to Python values on iteration.

    Args:
        schema: A schema whose only field is this column. Unless `source_name` is set, `write_table` ignores the field's
            name, and writes dictionary-encoded values to Parquet with their plain type.
        file: See `Spool`.
    """

    def __init__(self, schema: pyarrow.Schema, file: SpoolFile) -> None:
        super().__init__(file=file)
        self.schema = schema
        self._serialized_arrays = Spool[bytes](file=file)
        self._row_count = 0

    def _append_batch(self, values: Sequence[Any]) -> None:
        self.append_array(pyarrow.array(values, self.schema.types[0]))

    def append_array(self, array: pyarrow.Array) -> None:
        """Append the values of `array`."""
        if (
            pyarrow.types.is_dictionary(array.type)
            and not array.type.ordered
            and len(array.dictionary) > ROW_CHUNK_SIZE
        ):
            # Each batch has the dictionary of its whole row group, so storing them all would take quadratic space.
            array = array.dictionary_decode().dictionary_encode().cast(array.type)
        batch, sink = pyarrow.record_batch([array], [""]), pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        self._serialized_arrays.append(sink.getvalue().to_pybytes())
        self._row_count += len(array)

    def iter_arrays(self) -> Iterator[pyarrow.Array]:
        """Yield the arrays in the order in which they were appended."""
        for data in self._serialized_arrays:
            yield pyarrow.ipc.open_stream(data).read_next_batch().column(0)

    def iter_blocks(self) -> Iterator[list[Any]]:
        """Yield the Python values of each array."""
        return map(convert_to_python, self.iter_arrays())

    def select(self, mask: Sequence[bool]) -> ArrowSpool:
        """Return a column of the same Arrow type with the values at the true entries of `mask`."""
        selection, remaining_mask = ArrowSpool(self.schema, self._file), iter(mask)
        selection.source_name = self.source_name
        for array in self.iter_arrays():
            # `Array.filter` does not support every type, such as string_view.
            slices, start = [], 0
            for is_selected, run in groupby(islice(remaining_mask, len(array))):
                length = len(list(run))
                if is_selected:
                    slices.append(array.slice(start, length))
                start += length
            if slices:
                selection.append_array(pyarrow.concat_arrays(slices))
        return selection

    def __len__(self) -> int:
        return self._row_count


def iter_row_groups(arrays: Iterable[pyarrow.Array]) -> Iterator[pyarrow.ChunkedArray]:
    """Regroup `arrays` into columns of `ROW_GROUP_SIZE` values. The last one may be shorter."""
    chunks, row_count = [], 0
    for array in arrays:
        while len(array):
            chunks.append(array[: ROW_GROUP_SIZE - row_count])
            array, row_count = array[len(chunks[-1]) :], row_count + len(chunks[-1])
            if row_count == ROW_GROUP_SIZE:
                yield pyarrow.chunked_array(chunks)
                chunks, row_count = [], 0
    if chunks:
        yield pyarrow.chunked_array(chunks)


def read_parquet(path: Path, max_bytes: int) -> Columns:
    """Read a Parquet file of up to `max_bytes` after decompression. The second column "a" gets the key "a (2)"."""
    try:
        with (
            pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file,
            track_progress(f"Reading {path.name}", file.metadata.num_rows, "rows") as advance,
        ):
            return _spool_arrow_batches(file.schema_arrow, _iter_parquet_batches(file, max_bytes, advance))
    except ScratchError:  # This OSError concerns the temporary directory, not the file.
        raise
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"it is not a readable Parquet file ({error}).", "Export it again.") from error


def _iter_parquet_batches(
    file: pyarrow.parquet.ParquetFile, max_bytes: int, advance: Callable[[int], object]
) -> Iterator[pyarrow.RecordBatch]:
    declared_size = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
    validate_size("the decompressed table", declared_size, max_bytes)
    decoded_size = 0  # It exceeds the declared size if the file encodes repeated values only once.
    for batch in file.iter_batches(ROW_CHUNK_SIZE):
        # The batches of a row group share their dictionaries, which the declared size includes.
        decoded_size += sum(getattr(array, "indices", array).nbytes for array in batch.columns)
        validate_size("the decompressed table", decoded_size, max_bytes)
        advance(len(batch))
        yield batch


def read_hub_dataset(source: str, config: str | None, split: str, max_bytes: int) -> Columns:
    """Read one split of `org/name[@revision]`, with the names of its class labels. `datasets` caches it."""
    import datasets  # It is slow to import, and training and generation must work without it.

    repo_id, _, revision = source.partition("@")
    try:
        download_size = datasets.load_dataset_builder(repo_id, config, revision=revision or None).info.download_size
        validate_size("the download", download_size or 0, max_bytes)
        dataset = datasets.load_dataset(repo_id, config, split=split, revision=revision or None)
    except Exception as error:  # Each data set builder raises different exception types.
        reason = " ".join(str(error).split()).rstrip(".")
        raise InputError(
            f"There is no file or directory {source}, and the Hub data set of that name cannot be read: {reason}.",
            "Check the name, {config} and {split}. For a private data set, run `hf auth login`.",
            config="`config`",
            split="`split`",
        ) from error
    batches = (batch for table in dataset.with_format("arrow").iter(ROW_CHUNK_SIZE) for batch in table.to_batches())
    columns = _spool_arrow_batches(dataset.data.schema.remove_metadata(), batches)
    for name, feature in dataset.features.items():
        if _contains_class_labels(feature):
            columns[name] = Spool(_decode_class_labels(feature, value) for value in columns[name])
    return columns


def _contains_class_labels(feature: Any) -> bool:
    if isinstance(feature, dict):
        return any(map(_contains_class_labels, feature.values()))
    return _contains_class_labels(feature.feature) if hasattr(feature, "feature") else hasattr(feature, "int2str")


def _decode_class_labels(feature: Any, value: Any) -> Any:
    """Replace each `ClassLabel` index in `value`, at any depth, with its name, and a negative index with `None`."""
    if value is None:
        return None
    if isinstance(feature, dict):
        return {key: _decode_class_labels(feature[key], member) for key, member in value.items()}
    if hasattr(feature, "feature"):  # A list.
        return [_decode_class_labels(feature.feature, element) for element in value]
    if hasattr(feature, "int2str"):
        return feature.names[value] if value >= 0 else None
    return value


def _spool_arrow_batches(schema: pyarrow.Schema, batches: Iterable[pyarrow.RecordBatch]) -> Columns:
    spool_file = SpoolFile()
    spools = [ArrowSpool(pyarrow.schema([field], schema.metadata), spool_file) for field in schema]
    for spool, name in zip(spools, schema.names, strict=True):
        spool.source_name = name
    for batch in batches:
        batch.validate(full=True)  # Otherwise invalid UTF-8 would fail during a later iteration.
        for spool, array in zip(spools, batch.columns, strict=True):
            spool.append_array(array)
    return dict(zip(number_repeated_names(schema.names), spools, strict=True))


def convert_to_python(array: pyarrow.Array) -> list[Any]:
    """Return the Python values of `array`, or strings for the values that no Python type represents exactly."""
    if pyarrow.types.is_dictionary(array.type):
        return list(
            map([*convert_to_python(array.dictionary), None].__getitem__, get_dictionary_indices(array).tolist())
        )
    if array.type == pyarrow.float32():  # The shortest decimal form gives 0.1 instead of 0.10000000149011612.
        return array.cast(pyarrow.string()).cast(pyarrow.float64()).to_pylist()
    if array.type == pyarrow.time64("ns"):
        return array.cast(pyarrow.string()).to_pylist()
    try:
        return array.to_pylist()
    except (OverflowError, ValueError):  # Examples are the year 10000, and a struct with a repeated field name.
        if len(array) == 1:
            return [array.to_string(skip_new_lines=True).removeprefix("[").removesuffix("]")]
        return [convert_to_python(array.slice(index, 1))[0] for index in range(len(array))]
