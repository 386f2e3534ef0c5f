"""Tests of `write_table`."""

import codecs
import csv
import gc
import io
import json
import resource
import tempfile
import zipfile
from contextlib import ExitStack
from datetime import datetime
from functools import reduce
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import run_cli

from topicvae import InputError, read_table
from topicvae.io import spooling, writers
from topicvae.io.arrow_arrays import convert_from_numpy, convert_from_strings
from topicvae.io.arrow_formats import ArrowSpool
from topicvae.io.cells import escape_csv_cell, unescape_csv_cell
from topicvae.io.outputs import OutputFile
from topicvae.io.writers import write_table

FORMULAS = ["=1+1", "@x", " +cmd|x", "-1+2", "'=1", "\t=A1"]
PLAIN_STRINGS = ["{=A1}", "007", "-3.5", "-5%", "-", "'tis", "<r><f>1</f></r>"]


@pytest.mark.filterwarnings("ignore::topicvae.ReadingNote")
@pytest.mark.parametrize(("suffix", "missing_value"), [(".xlsx", ""), (".parquet", None)])
def test_cells_are_not_written_as_formulas(tmp_path, suffix, missing_value):
    path = tmp_path / f"a{suffix}"
    write_table(path, {"=name": [*FORMULAS, *PLAIN_STRINGS, None, ["é"], 10**17]})
    assert read_table(path).columns == {"=name": [*FORMULAS, *PLAIN_STRINGS, missing_value, '["é"]', str(10**17)]}
    if suffix == ".xlsx":
        with zipfile.ZipFile(path) as archive:
            assert b"<f" not in archive.read("xl/worksheets/sheet1.xml")


def test_assign_escapes_formulas_in_csv_and_prints_their_count(model_directory, tmp_path, capsys):
    data_path, output_path = tmp_path / "a.parquet", tmp_path / "rows.csv"
    write_table(data_path, {"text": [*FORMULAS, *PLAIN_STRINGS]})
    assert run_cli("assign", model_directory, data_path, "--out", output_path) == 0
    assert f"formulas: {len(FORMULAS)}." in capsys.readouterr().err
    cells = pd.read_csv(output_path, dtype=str)["text"].tolist()
    assert cells == [*(f"'{formula}" for formula in FORMULAS), *PLAIN_STRINGS]


def test_csv_escape_is_invertible():
    for characters in product(["", "'", " ", "=", "-", "5", "a"], repeat=4):
        cell = "".join(characters)
        assert unescape_csv_cell(escape_csv_cell(cell)) == cell
        assert not escape_csv_cell(cell).lstrip().startswith(("=", "-a"))


@pytest.mark.parametrize(("cell", "prefix"), [("cafe", b"text"), ("café", codecs.BOM_UTF8)])
def test_csv_has_a_byte_order_mark_only_if_excel_needs_it(tmp_path, cell, prefix):
    write_table(tmp_path / "a.csv", {"text": [cell]})
    assert (tmp_path / "a.csv").read_bytes().startswith(prefix)
    assert pd.read_csv(tmp_path / "a.csv").to_dict("list") == {"text": [cell]}


def test_worksheet_limits_are_checked_before_inference(model_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("topicvae.cli.assign.spool_assignments", None)
    write_table(tmp_path / "a.parquet", {"text": ["short", "😀" * 20_000]})
    assert run_cli("assign", model_directory, tmp_path / "a.parquet", "--out", tmp_path / "rows.xlsx") == 1
    assert "Row 2 of column 'text' has over 32,767 characters" in capsys.readouterr().err


@pytest.mark.filterwarnings("error")  # A finalizer that writes to the full disk would print a traceback.
@pytest.mark.parametrize("row_count", [40, 4000])
@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_full_disk_preserves_the_existing_file(tmp_path, monkeypatch, suffix, row_count):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    output = OutputFile(tmp_path / f"a{suffix}", "assign", overwrite=True)
    output.path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError, match="Cannot write"), output.replace() as temporary_path, ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
        write_table(temporary_path, {"text": [str(7**index % 10**40) for index in range(row_count)]})
    gc.collect(1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_deeply_nested_value_is_written_as_json(tmp_path, suffix):
    text = "[" * 5000 + "]" * 5000
    write_table(tmp_path / f"a{suffix}", {"text": [json.loads(text)]})
    assert read_table(tmp_path / f"a{suffix}").texts() == [text]


def test_value_nested_past_the_stack_size_is_refused(tmp_path, monkeypatch):
    value = reduce(lambda inner, _: [inner], range(300_000), [])
    with pytest.raises(InputError, match="nested too deeply"):
        write_table(tmp_path / "a.parquet", {"a": [value]})
    monkeypatch.setattr(spooling, "BLOCK_SIZE", 1)
    with pytest.raises(InputError, match="nested too deeply"):
        spooling.Spool([value] * 10)


def test_parquet_types_are_inferred_without_loss(tmp_path):
    noon = datetime(2024, 1, 2, 12)
    columns = {"stars": [5, ""], "created": [noon.date(), noon], "mixed": [1.5, True], "empty": [{}, None]}
    write_table(tmp_path / "a.parquet", columns)
    assert pq.read_table(tmp_path / "a.parquet").to_pydict() == {
        "stars": [5, None],
        "created": [noon.replace(hour=0), noon],
        "mixed": ["1.5", "True"],
        "empty": ["{}", None],
    }


@pytest.mark.parametrize(
    ("file_name", "columns", "message"),
    [("a.csv", {"a": [1, 2], "b": [1]}, "shorter"), ("a.xlsx", {"a": ["x" * 40_000]}, "over 32,767 characters")],
)
def test_failed_write_preserves_the_existing_file(tmp_path, file_name, columns, message):
    (tmp_path / file_name).write_text("old")
    with pytest.raises(ValueError, match=message):
        write_table(tmp_path / file_name, columns)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_parquet_column_whose_type_changes_between_row_groups_becomes_text(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "ROW_GROUP_SIZE", 20)
    columns = {"mixed": [1] * 99 + ["a"], "long": [2**62 + 1] * 80 + [0.5] * 20, "flag": [True] * 80 + [2] * 20}
    write_table(tmp_path / "a.parquet", columns)
    expected = {name: [str(value) for value in values] for name, values in columns.items()}
    assert pq.read_table(tmp_path / "a.parquet").to_pydict() == expected


def make_computed_columns():
    """Return Arrow columns with nulls, in three batches, and the same columns as lists."""
    generator, row_count = np.random.default_rng(0), 90
    names = convert_from_strings([*FORMULAS, *PLAIN_STRINGS, 'a "b"', "a,b", "a\rb", "a\nb", "é"])
    is_valid = generator.random(row_count) < 0.8
    indices = convert_from_numpy(generator.integers(len(names), size=row_count), is_valid)
    arrays = {
        "topic": indices,
        "name": pa.DictionaryArray.from_arrays(indices, names),
        "weight": convert_from_numpy(generator.choice([0.0, 1.0, 1e-4, -0.1234, 1e22], row_count), is_valid),
        "flag": convert_from_numpy(generator.random(row_count) < 0.5),
    }
    spools = {name: ArrowSpool(pa.schema({"x": array.type}), spooling.SpoolFile()) for name, array in arrays.items()}
    for name, start in product(arrays, range(0, row_count, 30)):
        spools[name].append_array(arrays[name][start : start + 30])
    assert [value is not None for value in spools["weight"]] == is_valid.tolist()
    return spools, {name: array.to_pylist() for name, array in arrays.items()}


@pytest.mark.parametrize("names", [["topic", "name", "weight", "flag"], ["name"]])
def test_csv_equals_that_of_the_standard_library(tmp_path, names):
    spools, lists = make_computed_columns()
    rows = zip(*(lists[name] for name in names), strict=True)
    expected = io.StringIO()
    csv.writer(expected).writerows(
        [names, *([f"'{cell}" if cell in FORMULAS else cell for cell in row] for row in rows)]
    )
    for columns in (spools, lists):
        escaped_cell_count = write_table(tmp_path / "a.csv", {name: columns[name] for name in names})
        assert escaped_cell_count == sum(cell in FORMULAS for cell in lists["name"])
        assert (tmp_path / "a.csv").read_bytes() == expected.getvalue().encode("utf-8-sig")


@pytest.mark.filterwarnings("ignore::topicvae.ReadingNote")
@pytest.mark.parametrize(
    ("suffix", "read"), [(".parquet", pq.read_table), (".xlsx", lambda path: read_table(path).columns)]
)
def test_computed_arrow_columns_are_written_like_lists(tmp_path, suffix, read):
    for index, columns in enumerate(make_computed_columns()):
        write_table(tmp_path / f"{index}{suffix}", columns)
    assert read(tmp_path / f"0{suffix}") == read(tmp_path / f"1{suffix}")
