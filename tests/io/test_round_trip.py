"""Property tests: a random table, saved in any format and dialect, is read back unchanged or refused.

For a longer search, set TOPICVAE_TEST_SEEDS to a range of seeds, such as 1000:50000.
"""

import csv
import gzip
import io
import json
import os
import random
import zipfile
from xml.sax.saxutils import escape

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xlsxwriter import Workbook

from topicvae import InputError, read_table

pytestmark = pytest.mark.filterwarnings("ignore::topicvae.ReadingNote")

SEEDS = range(*map(int, os.environ.get("TOPICVAE_TEST_SEEDS", "0:12").split(":")))
WORDS = ["the", "parcel", "arrived", "late", "and", "staff", "were", "friendly", "it's", "don't", "very", "good"]
FRAGMENTS = [",", ";", " |", "\t", "\n", "\n\n", '"', ' "so"', " 'so'", " 1,000", ",so", "\\", " C:\\new", ' 27"', "?"]
SYNTAX = [*",;|\t\n\"'\\ #", '""', "a", "word ", "1", "é", "日本", "\r\n"]
COLUMN_FACTORIES = {
    "id": lambda rng: f"{rng.randrange(10**5):05}",
    "Issue key": lambda rng: f"DEMO-{rng.randrange(2000)}",
    "date": lambda rng: f"2024-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
    "score": lambda rng: rng.choice(["1", "2", "3,5", "4.5", ""]),
    "region": lambda rng: rng.choice(["North", "South", "NA"]),
    "Who are you, in short?": lambda rng: rng.choice(["Alex Example", "Sample, Bo", "O'Sample", ""]),
}


def make_text(rng):
    words = (
        rng.choice(WORDS) + (rng.choice(FRAGMENTS) if rng.random() < 0.1 else "") for _ in range(rng.randint(4, 20))
    )
    return rng.choice(["", "", "", "", '"', "Le café était fermé à Noël "]) + " ".join(words) + " end"


def make_table(rng):
    """Return the header and rows of a table with a text column and typical other columns."""
    factories = dict(rng.sample(list(COLUMN_FACTORIES.items()), rng.randint(0, 5)))
    factories[rng.choice(["text", "Review", "Q2", "What could we do better?"])] = make_text
    names = rng.sample(list(factories), len(factories))
    return [names, *([factories[name](rng) for name in names] for _ in range(rng.choice([3, 12, 60])))]


def format_csv(rows, **dialect):
    output = io.StringIO()
    csv.writer(output, **dialect).writerows(rows)
    return output.getvalue()


def write_delimited(path, rows, rng):
    text = format_csv(
        rows,
        delimiter=rng.choice(",;\t|"),
        lineterminator=rng.choice(["\r\n", "\n"]),
        **rng.choice(
            [
                {},
                {"quoting": csv.QUOTE_ALL},
                {"quoting": csv.QUOTE_ALL, "quotechar": "'"},
                {"quoting": csv.QUOTE_ALL, "doublequote": False, "escapechar": "\\"},
            ][: 4 if any('"' in cell for row in rows for cell in row) else 3]
        ),
    )
    path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))


def write_gzip(path, rows, rng):
    path.write_bytes(gzip.compress(format_csv(rows, delimiter=rng.choice(",\t")).encode()))


def write_zip(path, rows, rng):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("export/data.csv", format_csv(rows))
        archive.writestr("README.txt", "An export.")


def write_json(path, rows, rng):
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    columns = {name: [record[name] for record in records] for name in rows[0]}
    document = rng.choice(
        [records, columns, {"count": 1, "data": {"items": records}}, {"columns": rows[0], "data": rows[1:]}]
    )
    path.write_text(json.dumps(document, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5), "utf-8")


def write_json_lines(path, rows, rng):
    path.write_text("".join(json.dumps(dict(zip(rows[0], row, strict=True))) + "\n" for row in rows[1:]))


def write_parquet(path, rows, rng):
    pq.write_table(pa.table(list(map(list, zip(*rows[1:], strict=True))), names=rows[0]), path)


def write_xlsx(path, rows, rng):
    with Workbook(path, {"in_memory": True}) as workbook:
        sheet, offset = workbook.add_worksheet(), rng.choice([0, 0, 2])
        for index, row in enumerate(rows):
            sheet.write_row(index + offset, offset, row)


def write_ods(path, rows, rng):
    def format_cell(cell):
        value = escape(cell, {'"': "&quot;", "\n": "&#10;", "\t": "&#9;"})
        return f'<table:table-cell office:value-type="string" office:string-value="{value}"/>'

    body = "".join(f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>" for row in rows)
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table")
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="Data">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )


WRITERS = {
    "a.csv": write_delimited,
    "a.tsv": write_delimited,
    "a.csv.gz": write_gzip,
    "a.zip": write_zip,
    "a.json": write_json,
    "a.jsonl": write_json_lines,
    "a.parquet": write_parquet,
    "a.xlsx": write_xlsx,
    "a.ods": write_ods,
}


def read_rows(path, **options):
    """Return the header and the rows, or None if the file is refused."""
    try:
        columns = read_table(path, **options).columns
    except InputError:
        return None
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


@pytest.mark.parametrize("file_name", WRITERS)
def test_table_is_read_back_without_options(tmp_path, file_name):
    misread_seeds, refusal_count = [], 0
    for seed in SEEDS:
        rng = random.Random(f"{file_name} {seed}")
        rows = make_table(rng)
        WRITERS[file_name](tmp_path / file_name, rows, rng)
        actual = read_rows(tmp_path / file_name)
        refusal_count += actual is None
        if actual not in (None, rows):
            misread_seeds.append(seed)
    assert not misread_seeds
    assert refusal_count <= len(SEEDS) // 10


def test_cells_of_csv_syntax_are_read_back_with_explicit_options(tmp_path):
    for seed in SEEDS:
        rng = random.Random(seed)
        delimiter, quote_char = rng.choice(",;\t|"), rng.choice("\"'")
        rows = [["id", "text", "other"]]
        rows += [[str(index), *("".join(rng.choices(SYNTAX, k=rng.randint(0, 6))) for _ in "ab")] for index in range(8)]
        (tmp_path / "a.csv").write_bytes(format_csv(rows, delimiter=delimiter, quotechar=quote_char).encode())
        assert read_rows(tmp_path / "a.csv", delimiter=delimiter, quote_char=quote_char, header=True) == rows, seed


@pytest.mark.parametrize("file_name", [*WRITERS, "a.txt"])
def test_corrupt_file_is_read_or_raises_input_error(tmp_path, file_name):
    path = tmp_path / file_name
    for seed in SEEDS:
        rng = random.Random(f"{file_name} {seed}")
        WRITERS.get(file_name, write_delimited)(path, make_table(rng)[:6], rng)
        content = bytearray(path.read_bytes())
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(content) + 1)
            replacement = rng.choice([rng.randbytes(2), rng.choice([*SYNTAX, *"[]{}:\0\r"]).encode()])
            content[start : start + rng.choice([0, 1, 20, 10_000])] = replacement
        path.write_bytes(content)
        rows = read_rows(path)
        assert rows is None or len(rows) > 1, seed
