"""Tests of date parsing, periods and date column detection."""

from datetime import date, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from topicvae import InputError
from topicvae.io.dates import compute_period_starts, parse_dates
from topicvae.io.table import Table

TIMESTAMPS = [datetime(2024, 2, 1, 23, 30), datetime(2023, 12, 31, 0, 5)]
DATE_FORMATS = [
    "%Y-%m-%d",
    "%Y/%m/%d %H:%M",
    "%Y-%m-%dT%H:%M:%S-08:00",
    "%d/%m/%Y",
    "%m/%d/%y %I:%M %p",
    "%d.%m.%Y",
    "%Y%m%d",
    "%d-%b-%y",
    "%B %d, %Y",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%Y年%m月%d日",
    "%Y. %m. %d. 오후 %I:%M",
    "%a %d/%m/%Y",
    "%d/%m/%y",
    "%H:%M %d.%m.%Y",
    "%d.%m.%Y klo %H.%M",
    "%d/%b/%y %I:%M %p",  # Jira
    "%a %b %d %H:%M:%S +0000 %Y",  # Twitter
    "%a %b %d %H:%M:%S CET %Y",  # Unix
    "%a, %d %b %Y %H:%M:%S -0800 (PST)",  # E-mail
    "%a %b %d %Y %H:%M:%S GMT+0100 (Central European Standard Time)",  # JavaScript
    "%Y/%m/%d %I:%M:%S %p GMT+1",  # Google Forms
    "%d/%b/%Y:%H:%M:%S +0000",  # Apache
    "%d%b%Y:%H:%M:%S",  # SAS
    "%d-%b-%y %I.%M.%S.000000 %p",  # Oracle
    "%B %d, %Y at %I %p",
    "Reviewed in Canada on %B %d, %Y",
    "%Y%m%dT%H%M%SZ",
    "%Y%m%d%H%M",
    "%Y%m%d %H:%M",
    "%G-W%V-%u",
]


@pytest.mark.parametrize(
    "values",
    [
        *([timestamp.strftime(date_format) for timestamp in TIMESTAMPS] for date_format in DATE_FORMATS),
        TIMESTAMPS,
        [timestamp.date() for timestamp in TIMESTAMPS],
        list(pd.Series(TIMESTAMPS)),
        [45323.9, "45291"],
        [1706830200, 1703981100000],
        [1706830200 * 10**9, "/Date(1703981100000)/"],
        ["1. Februar 2024", "31. Dez. 2023"],
        ["jeudi 1er février 2024 à 23h30", "31 déc. 2023"],
        ["1 de febrero de 2024", "mar, 31 dic 2023"],
        ["1 февраля 2024 г.", "2023. december 31."],
        ["1st of February 2024", "Dec 31st, 2023"],
    ],
    ids=str,
)
def test_all_formats_parse_to_the_same_dates(values):
    expected = [date(2024, 2, 1), date(2023, 12, 31), None, None, None]
    assert parse_dates([*values, None, "N/A", np.nan]).tolist() == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2024", "03/04/2024"], "'01/02/2024' could be day or month first.*`date_order`"),
        (["13/02/2024", "02/13/2024"], "different orders"),
        (["2024-01-01", "2024-02-30"], "Row 2 has '2024-02-30'"),
        (["March 3"], "not a date"),
        (["5"], "not a date"),
        (["Wed 03/04/2024"], "could be day or month first"),
        (["24-01-14", "24-02-15"], "could be day or year first.*dmy or ymd"),
        (["24/01/14", "24/02/15"], "could be day or year first"),
        (["22/01/01", "24/12/01"], "could be day or year first"),
        (["Jan 24"], "a day or a year"),
        (["Jan-14", "Jan-15", "Jan-16"], "a day or a year"),
        *(([text], "not a date") for text in ["24-Jan", "240105", "FY24 Q1", "Spring 2024", "14/01/2567", "2024-W54"]),
    ],
)
def test_ambiguous_or_invalid_date_raises(values, message):
    with pytest.raises(InputError, match=message):
        parse_dates(values)


@pytest.mark.parametrize(
    ("text", "date_order", "expected"),
    [
        ("01/02/2024", "dmy", date(2024, 2, 1)),
        ("01/02/2024", "mdy", date(2024, 1, 2)),
        ("Wed 03/04/2024", "dmy", date(2024, 4, 3)),
        ("24-01-14", "ymd", date(2024, 1, 14)),
        ("24-Jan-14", "ymd", date(2024, 1, 14)),
        ("Jan 24", "mdy", date(2024, 1, 1)),
    ],
)
def test_date_order_resolves_ambiguity(text, date_order, expected):
    assert parse_dates([text], date_order).item() == expected


@pytest.mark.parametrize(
    "text",
    ["Apr-24", "avr.-24", "Apr '24", "April 2024", "04/2024", "2024-04", "202404", "2024M04", "2024-W14", "KW 14/2024",
     "Q2 2024", "2024 Q2", "2024Q2", "2Q24", "2nd quarter 2024"],
)  # fmt: skip
def test_period_is_parsed_as_its_first_day(text):
    assert parse_dates([text]).item() == date(2024, 4, 1)


def test_placeholder_dates_are_missing():
    assert np.isnat(parse_dates(["0000-00-00 00:00:00", "0001-01-01T00:00:00", "9999-12-31", "#REF!"])).all()


@pytest.mark.parametrize(("texts", "expected"), [(["Jan-24", "Feb-24"], "month"), (["Q1 2024", "Q2 2024"], "quarter")])
def test_automatic_period_is_no_shorter_than_the_resolution_of_the_dates(texts, expected):
    assert compute_period_starts(parse_dates([*texts * 500, None]))[1] == expected


@pytest.mark.parametrize(
    ("period", "get_start"),
    [
        ("day", lambda day: day),
        ("week", lambda day: date.fromordinal(day.toordinal() - day.weekday())),
        ("month", lambda day: day.replace(day=1)),
        ("quarter", lambda day: date(day.year, day.month - (day.month - 1) % 3, 1)),
        ("year", lambda day: date(day.year, 1, 1)),
        ("decade", lambda day: date(day.year - day.year % 10, 1, 1)),
    ],
)
def test_period_starts_follow_the_calendar(period, get_start):
    # The range includes dates before 1970 and dates that a nanosecond timestamp cannot represent.
    days = np.random.default_rng(0).integers(-300_000, 300_000, 500).astype("datetime64[D]").tolist()
    starts, _ = compute_period_starts(np.array([*days, None], "datetime64[D]"), period)
    assert starts.tolist() == [*map(get_start, days), None]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"posted": ["2024-01-31 10:00"], "year": [2024], "id": ["2024"]}, "posted"),
        ({"reviewDate": ["Jan 31, 2024"], "time": ["10:00"], "update": ["2024 was good"]}, "reviewDate"),
        ({"Year": [2024], "month": [1], "version": ["1.2.10"]}, "Year"),
        ({"id": ["2024"], "time": [35]}, None),
    ],
)
def test_date_column_is_detected(columns, expected):
    assert Table(Path("a.csv"), columns).detect_date_column() == expected
