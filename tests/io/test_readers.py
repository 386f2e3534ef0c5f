"""Tests of `read_table` on local files and directories."""

import csv
import gzip
import json
import random
import zipfile
from unittest.mock import Mock

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xlsxwriter import Workbook

from topicvae import InputError, ReadingNote, read_table
from topicvae.io import decoding, delimited, readers
from topicvae.io.writers import write_table

pytestmark = pytest.mark.filterwarnings("ignore::topicvae.ReadingNote")

EDGE_CASE_COLUMNS = {
    "id": ["007", "8", "9", "10"],
    "Text": ['café, "quoted"; end', "NA", "", "two\nlines\u2028" + "x" * 200_000],
}
REVIEW_COLUMNS = {
    "id": ["007", "8", "9"],
    "stars": ["5", "1", "4"],
    "Review": ["It’s a “café”; €5", "NA", "We came back\nfor more of it"],
}


def convert_to_rows(columns):
    return [list(columns), *(list(row) for row in zip(*columns.values(), strict=True))]


REVIEW_ROWS = convert_to_rows(REVIEW_COLUMNS)
BLANK_ROW = ["", "", ""]
LAYOUTS = {
    "plain": REVIEW_ROWS,
    "title": [["Reviews, 2024"], ["Exported:", "today"], [], *REVIEW_ROWS],
    "padded title": [["Reviews", "", ""], BLANK_ROW, *REVIEW_ROWS],
    "blank rows": [[], REVIEW_ROWS[0], BLANK_ROW, REVIEW_ROWS[1], [], *REVIEW_ROWS[2:], BLANK_ROW],
    "blank columns": [["", *row, "", ""] for row in REVIEW_ROWS],
}


def write_file(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_csv(path, rows, delimiter, encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def assert_contains_reviews(table):
    assert table.columns == REVIEW_COLUMNS
    assert table.texts() == table.texts("REVIEW") == REVIEW_COLUMNS["Review"]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_csv_cells_are_preserved(tmp_path, delimiter, encoding):
    table = read_table(write_csv(tmp_path / "a.CSV", [*convert_to_rows(EDGE_CASE_COLUMNS), []], delimiter, encoding))
    assert table.columns == EDGE_CASE_COLUMNS
    assert table.texts() == EDGE_CASE_COLUMNS["Text"]


def test_csv_field_size_limit_is_neither_applied_nor_changed(tmp_path):
    long_text = "x" * 200_000
    original_limit = csv.field_size_limit(10)
    try:
        assert read_table(write_file(tmp_path / "a.csv", f"id,text\n1,{long_text}\n")).texts() == [long_text]
        assert csv.field_size_limit() == 10
        with pytest.raises(InputError, match="not valid CSV"):
            read_table(write_file(tmp_path / "a.csv", f'id,text\n1,"{long_text}\n'))
        assert csv.field_size_limit() == 10
    finally:
        csv.field_size_limit(original_limit)
    assert original_limit == 131_072, "Importing the readers must not change the limit either."


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_csv_row_with_an_extra_cell_is_reported_by_line(tmp_path, delimiter):
    rows = [["id", "text"], *([index, "some words"] for index in range(30))]
    rows[5].append("extra")
    with pytest.raises(InputError, match="line 6 has 3 cells"):
        read_table(write_csv(tmp_path / "a.csv", rows, delimiter))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("delimiter", "encoding"), [(",", "utf-8"), (";", "cp1252"), ("\t", "utf-16"), ("|", "utf-16-le")]
)
def test_csv_layout_delimiter_and_encoding_are_detected(tmp_path, layout, delimiter, encoding):
    assert_contains_reviews(read_table(write_csv(tmp_path / "a.csv", LAYOUTS[layout], delimiter, encoding)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_workbook_layout_is_detected(tmp_path, layout):
    with Workbook(tmp_path / "a.xlsx") as workbook:
        workbook.add_worksheet("Empty")
        sheet = workbook.add_worksheet("Data")
        for row_index, row in enumerate(LAYOUTS[layout]):
            sheet.write_row(row_index, 0, row)
    assert_contains_reviews(read_table(tmp_path / "a.xlsx"))


def test_workbook_with_two_tables_requires_sheet(tmp_path):
    with Workbook(tmp_path / "a.xlsx") as workbook:
        for name in ("One", "Two"):
            workbook.add_worksheet(name).write_column(0, 0, ["text", name, "more", 5])
    with pytest.raises(InputError, match=r"a\.xlsx.*\['One', 'Two'\].*`sheet`") as raised:
        read_table(tmp_path / "a.xlsx")
    assert raised.value.format_message(lambda name: f"--{name}").endswith("Select one with --sheet.")
    assert read_table(tmp_path / "a.xlsx", sheet="two").texts() == ["Two", "more", "5"]


def test_json_lines_and_parquet_give_the_same_columns(tmp_path):
    arrow_table = pa.table(EDGE_CASE_COLUMNS)
    json_lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in arrow_table.to_pylist())
    pq.write_table(arrow_table, tmp_path / "a.parquet")
    write_file(tmp_path / "a.jsonl", json_lines)
    write_file(tmp_path / "a.jsonl.gz", gzip.compress(json_lines.encode()))
    assert [read_table(path).columns for path in tmp_path.iterdir()] == [EDGE_CASE_COLUMNS] * 3


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
def test_all_pandas_json_orientations_are_read(tmp_path, orient):
    pd.DataFrame(REVIEW_COLUMNS).to_json(tmp_path / "a.json", orient=orient, indent=2)
    assert read_table(tmp_path / "a.json").columns.items() >= REVIEW_COLUMNS.items()


def test_json_long_integers_and_unpaired_surrogates_are_preserved(tmp_path):
    path = write_file(tmp_path / "a.jsonl", json.dumps({"id": 2**64, "text": "\ude00"}))
    assert read_table(path).columns == {"id": [2**64], "text": ["\ude00"]}


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("a.txt", "one\r\n\r\nthree\r\n"),
        ("a.csv", "body\none\n\nthree\n"),
        ("b.csv", "id,text\n1,one\n  \n2,\n\n3,three\n"),
        ("b.jsonl", '{"text": "one"}\n{"text": null}\n{"text": "three"}'),
        ("c.jsonl", '{"text": "one"}\n{"text": NaN}\n{"text": "three"}'),
        ("d.jsonl", '{"text": "one"}\n{"id": 2}\n\n{"text": "three"}'),
        ("e.tsv", 'id\ttext\n1\tone\n2\t\n3\t"three"\n'),
    ],
)
def test_row_without_text_keeps_its_index(tmp_path, file_name, content):
    assert read_table(write_file(tmp_path / file_name, content)).texts() == ["one", "", "three"]


def test_directory_gives_one_row_per_visible_text_file(tmp_path):
    for name in ("b.txt", "sub/c.MD", "a.txt", ".git/d.txt", "._a.txt", "photo.png"):
        write_file(tmp_path / name, f"in {name}")
    expected_names = ["a.txt", "b.txt", "sub/c.MD"]
    with pytest.warns(ReadingNote, match=r"skipped: 1, such as photo\.png"):
        table = read_table(tmp_path)
    assert table.columns == {"file": expected_names, "text": [f"in {name}" for name in expected_names]}


def test_assumptions_and_skipped_rows_are_reported(tmp_path):
    path = write_file(tmp_path / "a.csv", "Title\nid,body\n,\n1,a café near here\n2,b c d".encode("cp1252"))
    with pytest.warns(ReadingNote) as notes:
        read_table(path).texts()
    messages = " ".join(str(note.message) for note in notes)
    for expected in ("café", "specify the encoding", "above the header", "Blank rows skipped: 1.", "'body'"):
        assert expected in messages


def test_explicit_encoding_overrides_detection(tmp_path):
    path = write_file(tmp_path / "a.txt", "Köln".encode("cp850"))
    assert read_table(path, encoding="cp850").texts() == ["Köln"]
    with pytest.raises(InputError, match=r"cannot be decoded as utf-8.*`encoding`"):
        read_table(path, encoding="utf-8")


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.csv", "id,text\n1,one, two\n", "line 2 has 3 cells.*quotes"),
        ("a.csv", 'id,text\n1,"never closed\n2,two\n', "not valid CSV"),
        ("a.csv", "id,body\n1,one\n", r"\['id', 'body'\].*Select one with `name`"),
        ("a.csv", "id,text,stars\n1,one,5\n2,two\nlines,3\n3,three,4\n4,a,1\n5,b,2\n", "line 4 has 2 cells"),
        ("a.csv", "pros,cons\nthe food is good,the wait is long\n", "Cannot determine the text column"),
        ("a.xlsx", "not a workbook", "not a readable workbook"),
        ("a.csv", "text\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.txt.gz", gzip.compress(b"text", mtime=0)[:-9], "gzip"),
        ("a.jsonl", '{"text": "one"}\n{"text": \n', "line 2 is not JSON"),
        pytest.param("a.jsonl", '{"text": "one"}\n{"id": ' + "1" * 5000 + "}", "line 2 .* 5000 digits", id="digits"),
        ("a.jsonl", "[1]\n", "not a JSON object"),
        ("a.jsonl", '{"text": 3}\n', r"type int, not str, in rows 1 \(1 in total"),
        ("a.parquet", "not parquet", "Parquet"),
        ("a.docx", "text", "format is not supported.*a directory of"),
        ("a.json", '{"columns": ["text"], "data": [["a"], ["b", "c"]]}', "row 2 is not a list of 1 cells"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, file_name, content, message):
    with pytest.raises(InputError, match=message):
        read_table(write_file(tmp_path / file_name, content)).texts()


def test_unknown_column_error_names_the_option(tmp_path):
    table = read_table(write_file(tmp_path / "a.csv", "text,{id}\none,1\n"))
    with pytest.raises(InputError, match="no single column called 'day'") as raised:
        table.resolve_column("day", "date_column")
    assert raised.value.format_message(str.upper).endswith("['text', '{id}']. Select one with DATE_COLUMN.")


def test_labels_are_normalized(tmp_path):
    table = read_table(write_file(tmp_path / "a.csv", "text,Label\na, Good\nb,GOOD\nc,\nd,5.0\n"))
    assert table.get_labels() == ["good", "good", None, "5"]


def test_file_above_the_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_IN_MEMORY_BYTES", 3)
    with pytest.raises(InputError, match="larger than the limit"):
        read_table(write_file(tmp_path / "a.txt", "four"))


def test_file_that_decompresses_above_the_size_limit_is_rejected(tmp_path, monkeypatch):
    for module in (readers, decoding):
        monkeypatch.setattr(module, "MAX_IN_MEMORY_BYTES", 9000)
    write_table(tmp_path / "a.xlsx", {"text": ["x" * 30_000]})
    write_file(tmp_path / "a.txt.gz", gzip.compress(b"x" * 30_000))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", "x" * 30_000)
    pq.write_table(pa.table({"text": ["x" * 30_000]}), tmp_path / "compressed.parquet")
    pq.write_table(pa.table({"text": ["x" * 100] * 300}), tmp_path / "repeated.parquet")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r": the decompressed \w+ is larger than the limit"):
            read_table(path)


@pytest.mark.parametrize("suffix", [".csv", ".json", ".parquet"])
def test_only_repetitions_of_the_text_column_are_joined(tmp_path, suffix):
    names, row = ["Comment", "Comment (2024)", "Comment (2)", "Comment"], ["a", "b", "c", "d"]
    write_csv(tmp_path / "a.csv", [names, row], ",")
    write_file(tmp_path / "a.json", json.dumps({"columns": names, "data": [row]}))
    pq.write_table(pa.table([[cell] for cell in row], names), tmp_path / "a.parquet")
    table = read_table(tmp_path / f"a{suffix}").select_rows({"Comment": "a"})
    assert table.resolve_text_columns("comment") == ["Comment", "Comment (3)"]
    assert (table.texts("Comment"), table.texts("Comment (2024)")) == (["a\nd"], ["b"])


def test_text_file_is_analyzed_once(tmp_path, monkeypatch):
    spies = {name: Mock(wraps=getattr(delimited, name)) for name in ("_sniff_dialect", "_remove_prose")}
    for name, spy in spies.items():
        monkeypatch.setattr(delimited, name, spy)
    assert_contains_reviews(read_table(write_csv(tmp_path / "a.txt", REVIEW_ROWS, "\t")))
    assert [spy.call_count for spy in spies.values()] == [1, 1]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_only_delimiter_is_the_one_that_duckdb_finds(monkeypatch, delimiter):
    cells, generator = ["1", "", "a b", '"a, b; c"', "it's", 'a "b"'], random.Random(delimiter)
    lines = [delimiter.join(generator.choices(cells, k=3)) + "\n" for _ in range(8)]
    with monkeypatch.context() as patch:
        patch.setattr(delimited, "duckdb", None)
        dialect = delimited.Sample(lines).sniffed_dialect
    monkeypatch.setattr(delimited, "_find_only_delimiter", lambda _: None)
    assert dialect == delimited.Sample(lines).sniffed_dialect
