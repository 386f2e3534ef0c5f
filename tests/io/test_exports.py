"""Tests of `read_table` on the layouts that other programs export, and of the selection of rows and texts."""

import gzip
import json
import zipfile

import docx
import pytest
from commands import run_cli
from xlsxwriter import Workbook

from topicvae import InputError, ReadingNote, TopicModel, read_table
from topicvae.io import decoding, json_formats
from topicvae.io.table import normalize_group_labels

pytestmark = pytest.mark.filterwarnings("ignore::topicvae.ReadingNote")

TEXTS = [
    "The parcel arrived late and the box was crushed",
    "Friendly staff helped me find a warm jacket",
    "Great coffee and fresh bread every morning",
    "The app crashes whenever I open my basket",
    "Prices went up again but quality stayed the same",
    "Battery died after only two days of light use",
]
QUESTIONS = "Start Date,Response ID,How satisfied are you?,Please tell us why you gave that score\n"
IMPORT_IDS = ",".join(f'"{{""ImportId"":""{name}""}}"' for name in ("startDate", "_recordId", "QID1", "QID2")) + "\n"
SURVEY_ROW = "2024-01-1{index} 10:00:00,R_{index},{index},{text}\n"


def format_rows(template, texts=TEXTS):
    return "".join(template.format(index=index, text=text, label="ab"[index % 2]) for index, text in enumerate(texts))


def write_file(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


EXPORTS = {
    "qualtrics.csv": "StartDate,ResponseId,Q1,Q2\n" + QUESTIONS + IMPORT_IDS + format_rows(SURVEY_ROW),
    "qualtrics_legacy.csv": "V1,V2,Q1,Q2\n" + QUESTIONS + format_rows(SURVEY_ROW),
    "surveymonkey.csv": QUESTIONS + ",,Response,Open-Ended Response\n" + format_rows(SURVEY_ROW),
    "forms.csv": QUESTIONS + format_rows(SURVEY_ROW),
    "group_names.csv": "Details,,,Answers\nDate,Id,Q1,Q2\n" + format_rows(SURVEY_ROW),
    "jira.csv": "Summary,Rank,Comment,Comment\n"
    + format_rows('{text},0|i{index}:,,"Seen.\n\n[a|https://a.example]"\n'),
    "report.csv": "Cases\nResponses,6\n\nid,Review\n" + format_rows("{index},{text}\n") + "\nExported by Alex\n",
    "totals.csv": "id,text,stars\n" + format_rows("{index},{text},3\n") + "Total,,18\n" + ",,\n" * 30,
    "row_count.tsv": "id\ttext\n" + format_rows("{index}\t{text}\n") + "\n(6 rows affected)\n",
    "concatenated.csv": "".join("id,Q1\n" + format_rows("{index},{text}\n", part) for part in (TEXTS[:3], TEXTS[3:])),
    "unnamed_columns.csv": "v1,v2,,\n" + format_rows("{label},{text},,\n").replace("use,,", "use,x,"),
    "short_rows.csv": "id,text,note\n" + format_rows("{index},{text}\n").replace("use\n", "use,x\n"),
    "padded.csv": "name, text\n" + format_rows('{label}, "{text}"\n'),
    "single_quotes.csv": "'id','text'\n" + format_rows("'{index}','{text}'\n"),
    "no_header_labels.tsv": format_rows("{label}\t{text}\n"),
    "no_header_keys.csv": format_rows("DEMO-{index},{text}\n"),
    "no_header_texts.csv": format_rows("{text}\n") + "\n\n",
    "one_question.csv": "What could we do better next time?\n" + format_rows("{text}\n"),
    "titled_column.csv": "Reviews of our shop, spring 2024\n\nreview\n" + format_rows("{text}\n"),
    "numeric_names.csv": "text,2023,2024\n" + format_rows("{text},{index},7\n"),
    "pandas_series.csv": ",0\n" + format_rows("{index},{text}\n"),
    "excel_unicode.txt": ("id\tcomment\r\n" + format_rows("{index}\t{text}\r\n")).encode("utf-16"),
    "comma_table.txt": "id,comment\n" + format_rows("{index},{text}\n"),
    "web_of_science.txt": "FN Web of Science\nVR 1.0\n"
    + format_rows("PT J\nAU A, B\n   C, D\nAB {text}\nER\n\n")
    + "EF",
    "library.ris": format_rows("TY  - JOUR\nAU  - A, B\nAU  - C, D\nAB  - {text}\nER  - \n\n"),
    "key_case.jsonl": format_rows('{{"text": "{text}"}}\n').replace('"text": "B', '"Text": "B'),
    "nested.jsonl": format_rows('{{"product": "Blue cotton shirt in large", "review": {{"text": "{text}"}}}}\n'),
    "strings.json": json.dumps({"name": "Reviews of the spring season", "reviews": TEXTS}),
    "search.json": json.dumps({"took": 1, "hits": {"hits": [{"_source": {"body": text}} for text in TEXTS]}}),
}


@pytest.mark.parametrize("file_name", EXPORTS)
def test_export_gives_exactly_its_texts(tmp_path, file_name):
    assert read_table(write_file(tmp_path / file_name, EXPORTS[file_name])).texts() == TEXTS


@pytest.mark.parametrize("file_name", ["qualtrics_legacy.csv", "surveymonkey.csv", "unnamed_columns.csv", "totals.csv"])
def test_worksheet_gives_exactly_its_texts(tmp_path, file_name):
    with Workbook(tmp_path / "a.xlsx", {"strings_to_numbers": True}) as workbook:
        sheet = workbook.add_worksheet()
        for index, line in enumerate(EXPORTS[file_name].splitlines()):
            sheet.write_row(index, 0, line.split(","))
    assert read_table(tmp_path / "a.xlsx").texts() == TEXTS


@pytest.mark.parametrize(
    ("file_name", "template", "texts"),
    [
        ("a.csv", "{text}\n", [f"{text}, sadly so" for text in TEXTS]),
        ("a.tsv", "{index}\t{text}\n", [f'"{TEXTS[0]}', TEXTS[1], f'{TEXTS[2]} on my 27"', '"So" good']),
        ("a.csv", "{index},{text}\n", [*TEXTS, "Average"]),
        ("a.csv", "{text},{label}\n", [*TEXTS, "Total waste of money"]),
    ],
)
def test_texts_that_resemble_syntax_are_preserved(tmp_path, file_name, template, texts):
    content = template.format(index="id", text="review", label="label") + format_rows(template, texts)
    assert read_table(write_file(tmp_path / file_name, content)).texts("review") == texts


@pytest.mark.parametrize("template", ["{text}, sadly so\n", "\t{text}\n", "Comment, {text}\n"])
def test_plain_text_is_not_mistaken_for_a_table(tmp_path, template):
    content = format_rows(template)
    assert read_table(write_file(tmp_path / "a.txt", content)).texts() == content.splitlines()


def test_backslash_escapes_a_quote_and_nothing_else(tmp_path):
    content = 'id,text\n1,"He said \\"wow\\" to me"\n2,"It is in C:\\new"\n'
    assert read_table(write_file(tmp_path / "a.csv", content)).texts() == ['He said "wow" to me', "It is in C:\\new"]


def test_long_cell_that_ends_in_a_backslash_is_one_cell(tmp_path):
    drawing = "line\n" * 20 + "/\\"
    content = f'id;Q1\n9;"{drawing}"\n' + format_rows("{index};{text}\n")
    assert read_table(write_file(tmp_path / "a.csv", content)).texts("Q1") == [drawing, *TEXTS]


def test_unpaired_quotes_beyond_the_sample_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("topicvae.io.delimited.SAMPLE_CHARACTER_COUNT", 500)
    texts = [*TEXTS, '"Opened here', "between", 'closed at 27"']
    path = write_file(tmp_path / "a.tsv", "id\ttext\n" + format_rows("{index}\t{text}\n", texts))
    with pytest.raises(InputError, match=r"line 8 encloses 3 lines.*`quote_char`"):
        read_table(path)
    assert read_table(path, quote_char="none").texts() == texts


def test_header_option_overrides_detection(tmp_path):
    path = write_file(tmp_path / "a.csv", format_rows("{text}\n"))
    with pytest.warns(ReadingNote, match="first row is read as data"):
        assert read_table(path).columns == {"column 1": TEXTS}
    assert read_table(path, header=True).columns == {TEXTS[0]: TEXTS[1:]}
    assert read_table(write_file(path, "good\nbad\n"), header=False).texts() == ["good", "bad"]


@pytest.mark.parametrize("copy_count", [1, 300])
def test_invalid_byte_in_utf8_is_located(tmp_path, copy_count):
    rows = "1,Le café était très bon à Noël\n".encode() * 3 * copy_count
    with pytest.raises(InputError, match=f"line {3 * copy_count + 2} has an invalid byte after '2,Le caf'"):
        read_table(write_file(tmp_path / "a.csv", b"id,text\n" + rows + b"2,Le caf\xc3\n" + rows))


def test_text_columns_are_joined_without_placeholders(tmp_path):
    content = "Title,Abstract,Note,Note\nSoil,[No abstract available],a,\nSleep,It helps.,b,c\n"
    table = read_table(write_file(tmp_path / "a.csv", content))
    assert list(table.columns) == ["Title", "Abstract", "Note", "Note (2)"]
    assert table.texts(["title", "abstract"]) == ["Soil", "Sleep\nIt helps."]
    assert table.texts("Note") == ["a", "b\nc"]


def test_where_selects_rows_for_a_command(model_directory, texts, tmp_path, capsys):
    rows = "".join(f"{index},{index % 3}.0,{'NS'[index % 2]},{text},x\n" for index, text in enumerate(texts[:12]))
    path = write_file(tmp_path / "a.csv", "id,stars,region,a,b\n" + rows)
    command = ["assign", model_directory, path, "--out", tmp_path / "b.csv", "--text-column", "a", "--text-column", "b"]
    assert run_cli(*command, "--where", "stars=0", "--where", "STARS=1", "--where", "region=n") == 0
    output = read_table(tmp_path / "b.csv").columns
    assert (output["id"], set(output["no_known_words"])) == (["0", "4", "6", "10"], {"False"})
    assert run_cli(*command, "--where", "region=W") == 1
    assert "has 'W' in column 'region'. Its most common values are ['N', 'S']" in capsys.readouterr().err


def test_names_that_resemble_missing_values_are_groups():
    assert normalize_group_labels(["Nat", "Nan", float("nan"), "NaT", None]) == ["Nat", "Nan", None, None, None]


def test_months_are_detected_as_dates(tmp_path):
    table = read_table(write_file(tmp_path / "a.csv", "Month,text\n" + format_rows("Jan-2{index},{text}\n")))
    assert table.detect_date_column() == "Month"


def test_assign_output_has_the_input_header_and_cells(model_directory, tmp_path):
    content = ",text,Note,Note\n0,=1+1,'@a,+1 for it\n1,- late,b,c\n"
    assert run_cli("assign", model_directory, write_file(tmp_path / "a.csv", content), "--out", tmp_path / "b.csv") == 0
    assert (tmp_path / "b.csv").read_text().startswith(",text,Note,Note,")
    assert read_table(tmp_path / "b.csv").columns.items() >= read_table(tmp_path / "a.csv").columns.items()
    assert read_table(tmp_path / "b.csv").texts() == ["=1+1", "- late"]


def test_column_of_identifiers_is_not_detected_as_groups(tmp_path):
    content = "agent,phone,team,text\n" + format_rows("{label}@example.com,+44 20 7946 0958,{label},{text}\n")
    table = read_table(write_file(tmp_path / "a.csv", content.replace("0958,a", "0959,a")))
    assert table.detect_group_columns() == ["team"]


def test_error_for_missing_texts_lists_and_counts_them():
    with pytest.raises(InputError, match=r"indices without a string are 1, 3, 5, 7, 9, … \(8 in total\)"):
        TopicModel().fit(["a text", None] * 8)


def make_pdf(text):
    """Return a minimal PDF file, whose cross-reference table a reader must rebuild."""
    return (
        "%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        "3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 99]/Contents 4 0 R"
        "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj\n"
        f"4 0 obj<<>>stream\nBT/F 9 Tf 9 9 Td({text})Tj ET\nendstream endobj\ntrailer<</Root 1 0 R>>"
    )


def test_documents_are_read_from_a_directory_and_from_its_archive(tmp_path):
    directory = tmp_path / "documents"
    directory.mkdir()
    document = docx.Document()
    document.add_paragraph(TEXTS[0])
    document.add_table(1, 1).cell(0, 0).text = TEXTS[1]
    document.save(directory / "a.docx")
    write_file(directory / "~$a.docx", "A lock file of Word")
    write_file(directory / "b.PDF", make_pdf(TEXTS[2]))
    write_file(directory / "c.html", "<style>p{}</style><script>x()</script><p>Tea &amp; <b>caf</b>é</p>")
    write_file(directory / "d.pdf", make_pdf(""))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in directory.iterdir():
            archive.write(path, path.name)
    for source in (directory, tmp_path / "a.zip"):
        with pytest.warns(ReadingNote, match=r"without text: 1.*d\.pdf"):
            assert read_table(source).texts() == [f"{TEXTS[0]}\n{TEXTS[1]}", TEXTS[2], "Tea & café", ""]
    write_file(directory / "e.docx", "not a document")
    with pytest.raises(InputError, match=r"e\.docx is not readable"):
        read_table(directory)


def test_one_of_several_tables_is_selected_by_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("data/train.csv", "text\none\n")
        archive.writestr("../test.jsonl", '{"text": "two"}')
    write_file(tmp_path / "a.json", json.dumps({"train.csv": [{"text": "one"}], "users": [{"name": "Bo"}]}))
    for path in (tmp_path / "a.zip", tmp_path / "a.json"):
        with pytest.raises(InputError, match=r"train\.csv.*Select one with `sheet`"):
            read_table(path)
        assert read_table(path, sheet="Train.csv").texts() == ["one"]


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.txt.gz", gzip.compress(b"x" * 9000, mtime=0), "a line is larger than the limit"),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 20_000 + "]" * 20_000 + "}", "nested more than 100 levels"),
        ("a.jsonl", format_rows('{{"key {index}": 1}}\n'), "more than 5 distinct keys"),
        ("a.txt", "PMID- 1\nOWN - NLM\nTI  - A title\n", "PubMed"),
        ("a.ris", "TY  - JOUR\nAB  - One\nER  - \nTY  - JOUR\nAB  - Tw", "only 1 of its 2 records"),
        ("a.csv", make_pdf("text"), "not text, but application/pdf"),
    ],
    ids=["long line", "depth", "keys", "PubMed", "truncated", "binary"],
)
def test_unreadable_file_is_refused_with_its_cause(tmp_path, monkeypatch, file_name, content, message):
    monkeypatch.setattr(json_formats, "MAX_KEY_COUNT", 5)
    if file_name.endswith(".gz"):
        monkeypatch.setattr(decoding, "LINE_CHUNK_SIZE", 1000)
        monkeypatch.setattr(decoding, "MAX_LINE_BYTES", 5000)
    with pytest.raises(InputError, match=message):
        read_table(write_file(tmp_path / file_name, content))


def test_sparse_keys_are_refused_or_stay_in_one_cell(tmp_path, monkeypatch):
    monkeypatch.setattr(json_formats, "MAX_SPARSE_CELL_COUNT", 100)
    with pytest.raises(InputError, match="60 distinct keys, but each has under 1/50"):
        read_table(write_file(tmp_path / "a.jsonl", format_rows('{{"key {index}": 1}}\n', TEXTS * 10)))
    table = read_table(
        write_file(tmp_path / "a.jsonl", format_rows('{{"votes": {{"user {index}": 1}}}}\n', TEXTS * 10))
    )
    assert list(table.columns) == ["votes"]
