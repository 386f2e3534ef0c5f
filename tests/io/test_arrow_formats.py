"""Tests that the columns of a Parquet file reach each output format unchanged."""

from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import run_cli

from topicvae import read_table
from topicvae.io import arrow_formats, writers
from topicvae.io.readers import open_table

NANOSECONDS = 1_700_000_000_123_456_789
# Each entry has a value, its Arrow type, its CSV cell, and its worksheet cell if that is not the same string.
COLUMNS = {
    "text": ("late parcel", pa.large_string(), "late parcel"),
    "timestamp": (NANOSECONDS, pa.timestamp("ns"), "2023-11-14 22:13:20.123456789"),
    "zoned": (0, pa.timestamp("ms", "Asia/Tokyo"), "1970-01-01 09:00:00+09:00"),
    "time": (1, pa.time64("ns"), "00:00:00.000000001"),
    "duration": (1, pa.duration("ns"), "0 days 00:00:00.000000001"),
    "date": (date(2024, 1, 31), pa.date32(), "2024-01-31", date(2024, 1, 31)),
    "distant": (10**15, pa.timestamp("ms"), "<value out of range: 1000000000000000>"),
    "uint64": (2**64 - 1, pa.uint64(), "18446744073709551615"),
    "int8": (-5, pa.int8(), "-5", -5),
    "float32": (0.1, pa.float32(), "0.1", 0.1),
    "float64": (0.1 + 0.2, pa.float64(), "0.30000000000000004", 0.1 + 0.2),
    "price": (Decimal("1.50"), pa.decimal128(9, 2), "1.50", 1.5),
    "decimal": (Decimal("0.000000012345678901234567"), pa.decimal128(30, 24), "0.000000012345678901234567"),
    "map": ([("a", 1)], pa.map_(pa.string(), pa.int32()), '[["a", 1]]'),
    "struct": ({"a": [1]}, pa.struct({"a": pa.list_(pa.int16())}), '{"a": [1]}'),
    "category": ("b", pa.dictionary(pa.int8(), pa.string(), ordered=True), "b"),
    "view": ("b", pa.string_view(), "b"),
    "null": (None, pa.float32(), ""),
}


@pytest.fixture
def data_path(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_formats, "ROW_CHUNK_SIZE", 2)
    monkeypatch.setattr(arrow_formats, "ROW_GROUP_SIZE", 3)
    arrays = [pa.array([value, None, value, value, None], arrow_type) for value, arrow_type, *_ in COLUMNS.values()]
    ids = pa.array(list("vwxyz")).dictionary_encode()
    pq.write_table(pa.table([*arrays, ids, pa.array(range(5))], [*COLUMNS, "id", "id"]), tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


def assert_tables_equal(actual, expected):
    assert actual.schema == expected.schema
    # Equal dictionary columns may have different indices.
    fields = [field.with_type(pa.string()) if pa.types.is_dictionary(field.type) else field for field in actual.schema]
    assert actual.cast(pa.schema(fields)).equals(expected.cast(pa.schema(fields)))


def test_assign_preserves_arrow_types_and_repeated_names(model_directory, data_path, tmp_path):
    assert run_cli("assign", model_directory, data_path, "--out", tmp_path / "rows.parquet") == 0
    expected = pq.ParquetFile(data_path).read()
    actual = pq.ParquetFile(tmp_path / "rows.parquet").read().select(range(expected.num_columns))
    assert_tables_equal(actual, expected)


def test_selected_rows_keep_their_arrow_types(data_path, tmp_path):
    mask = [False, False, True, True, True]
    columns = {name: column.select(mask) for name, column in open_table(data_path).columns.items()}
    writers.write_table(tmp_path / "rows.parquet", columns)
    assert_tables_equal(pq.ParquetFile(tmp_path / "rows.parquet").read(), pq.ParquetFile(data_path).read().slice(2))


@pytest.mark.parametrize(("suffix", "cell_index"), [(".csv", 2), (".xlsx", -1)])
def test_values_are_written_without_loss(data_path, tmp_path, suffix, cell_index):
    columns = open_table(data_path).columns
    writers.write_table(tmp_path / f"rows{suffix}", {name: columns[name] for name in [*COLUMNS, "id"]})
    actual = read_table(tmp_path / f"rows{suffix}").columns
    assert {name: actual[name][0] for name in COLUMNS} == {name: entry[cell_index] for name, entry in COLUMNS.items()}
