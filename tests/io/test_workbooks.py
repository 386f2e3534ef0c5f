"""Tests of reading workbooks."""

import zipfile
from datetime import time, timedelta
from pathlib import Path

import pytest
from xlsxwriter import Workbook

from topicvae import InputError, ReadingNote
from topicvae.io import workbooks
from topicvae.io.readers import open_table
from topicvae.io.workbooks import iter_workbook_rows
from topicvae.io.writers import write_table

ODS_CONTENT = """<office:document-content xmlns:office="o" xmlns:table="t" xmlns:text="x" xmlns:style="s">
<style:style style:name="hidden" style:family="table"><style:table-properties table:display="false"/></style:style>
<table:table table:name="Lookup" table:style-name="hidden"><table:table-row>{header}</table:table-row></table:table>
<table:table table:name="Data">
<table:table-row table:number-rows-repeated="2"><table:table-cell/></table:table-row>
<table:table-row><table:table-cell/>{header}</table:table-row>
<table:table-row table:number-rows-repeated="{row_count}"><table:table-cell/><table:table-cell
office:value-type="float" office:value="501"><text:p>00501</text:p></table:table-cell>{text}</table:table-row>
</table:table></office:document-content>"""


def write_ods(path, text="late parcel", row_count=1):
    format_cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    header = format_cell("zip") + format_cell("text")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", ODS_CONTENT.format(header=header, text=format_cell(text), row_count=row_count))
    return path


def write_xlsx(path, stray_cell=None):
    with Workbook(path) as workbook:
        sheet, hidden_sheet = workbook.add_worksheet("Data"), workbook.add_worksheet("Lookup")
        hidden_sheet.write("A1", "x")
        hidden_sheet.hide()
        sheet.write_row("B3", ["zip", "text"])
        sheet.write("B4", 501, workbook.add_format({"num_format": "00000"}))
        sheet.write("C4", "late parcel")
        if stray_cell:
            sheet.write(stray_cell, "x")
    return path


@pytest.mark.parametrize("suffix", [".xlsx", ".ods", ".xls"])
def test_visible_sheet_is_read_with_its_leading_zeros(tmp_path, suffix):
    write_workbook = {".xlsx": write_xlsx, ".ods": write_ods}.get(suffix)
    path = write_workbook(tmp_path / f"a{suffix}") if write_workbook else Path(__file__).with_name("postal_codes.xls")
    with pytest.warns(ReadingNote, match="Hidden sheets skipped.*Lookup"):
        assert list(iter_workbook_rows(path, None)) == [(3, ["zip", "text"]), (4, ["00501", "late parcel"])]


def test_hidden_sheet_can_be_selected(tmp_path):
    assert list(iter_workbook_rows(write_xlsx(tmp_path / "a.xlsx"), "lookup")) == [(1, ["x"])]


def test_cells_survive_a_round_trip(tmp_path):
    with Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("A1", ["zip", "time", "duration", "error"])
        for index, (value, number_format) in enumerate([(5011234, r"00000\-0000"), (0.5, "hh:mm"), (1.5, "[h]:mm")]):
            sheet.write(1, index, value, workbook.add_format({"num_format": number_format}))
        sheet.write_formula("D2", "1/0", None, "#DIV/0!")
    write_table(tmp_path / "b.xlsx", open_table(tmp_path / "a.xlsx").columns)
    _, (_, cells) = iter_workbook_rows(tmp_path / "b.xlsx", None)
    assert cells == ["00501-1234", time(12), timedelta(hours=36), "#DIV/0!"]


def test_workbook_that_expands_past_the_memory_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(workbooks, "BASE_MEMORY_BYTES", 60 << 20)
    for path in (write_xlsx(tmp_path / "a.xlsx", "P1048576"), write_ods(tmp_path / "a.ods", "x" * 30_000, 15_000)):
        with pytest.raises(InputError, match=r"limit of 60 MB.*stray cell"):
            list(iter_workbook_rows(path, "Data"))
