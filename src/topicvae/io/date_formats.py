"""Parsing of one date string into its possible readings. `dates` chooses among them for a whole column.

General date parsers guess the order of the fields for each value, and fill in missing ones, so none is used here.
"""

import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import cache

DATE_ORDERS = ("dmy", "mdy", "ymd")
MONTH_NAME_LOCALES = "en de de_AT fr es it pt nl sv da nb fi pl cs sk ro hu tr ru uk bg el id"
MIN_YEAR, MAX_YEAR = 1000, 2199
MAX_YEARS_AHEAD = 20  # A two-digit year is at most this far in the future.
MAX_DATE_CHARACTERS = 100

_SPREADSHEET_EPOCH = date(1899, 12, 30)
_ISO_DATE_PATTERN = re.compile(r"(\d{4})[-:](\d\d)[-:](\d\d)(?!\d)")
_COMPACT_DATE_PATTERN = re.compile(r"((?:1[89]|2[01])\d\d)([01]\d)([0-3]\d)(?:[t _-]?[0-2]\d[0-5]\d(?:[0-5]\d)?z?|\D*)")
_NUMBER_PATTERN = re.compile(r"\d{4}(?:\.0)?|\d{5,}(?:\.\d+)?")
_TIME_PATTERN = re.compile(
    r"""(?: (?<!\d) \d\d? (?::|\s?h\s?)\d\d (?::\d\d)?  # 15:05:00 and 15h05
          | (?<=\d)(?::|\s|,\s|\sklo\s|\skl\.\s) \d\d?\.\d\d (?:\.\d\d)? (?![./-]\d{1,2}\b)  # 15.05 after a date
          | (?<=\s) \d\d? (?=\s?[ap]\.?m\b) )  # 3 PM
        (?:[.,:]\d+)? (?:\s?[ap]\.?\s?m\b\.?)? z?
        (?:\s?(?:[a-z]{3})?[+-]\d\d?(?::?\d\d)?(?!\d))?  # The offset from UTC.
        (?:\s[a-z]{1,2}s?[dst]?t\b|\sutc\b)? (?:\s?[(\[].*[)\]])?  # The name of the time zone.
    """,
    re.VERBOSE,
)
_SEPARATOR = r"[\s/.,'’_-]*"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_MONTH_NAME = r"(?P<month_name>[^\W\d_]{3,})"
_DAY_SUFFIX = r"(?:(?:st|nd|rd|th|er|o)\b)?"
_PREPOSITION = rf"{_SEPARATOR}(?:(?:del?|of|d)\b{_SEPARATOR})?"
_QUARTER_WORD, _WEEK_WORD = "(?:q|t|qtr|quarter|quartal|trimestre)", "(?:w|wk|week|kw)"
# A full date may have words around it, such as a weekday, but no other digits.
_NUMERIC_DATE_PATTERN = re.compile(r"\D*(\d{1,4}) ?[/.年년 -] ?(\d\d?) ?[/.月월 -] ?(\d{4}|\d\d?)\D*")
_NAMED_DATE_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"\D*(?P<day>\d\d?){_DAY_SUFFIX}{_PREPOSITION}{_MONTH_NAME}{_PREPOSITION}{_YEAR}\D*",
        rf"(?:\D*[\W_])?{_MONTH_NAME}{_SEPARATOR}(?P<day>\d\d?)(?!\d){_DAY_SUFFIX}{_SEPARATOR}{_YEAR}\D*",
        rf"\D*(?P<year>\d{{4}}){_SEPARATOR}{_MONTH_NAME}{_SEPARATOR}(?P<day>\d\d?)\D*",
    )
]
_PERIOD_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"{_MONTH_NAME}{_PREPOSITION}(?P<year>\d{{4}}|(?<=['’])\d\d)(?: г)?\.?",
        rf"(?P<year>\d{{4}}){_SEPARATOR}{_MONTH_NAME}\.?",
        r"(?P<year>\d{4})(?:[/.年년m-]|-m) ?(?P<month>\d\d?)[月월]?",
        r"(?P<month>\d\d?)[/.-](?P<year>\d{4})",
        rf"{_QUARTER_WORD}{_SEPARATOR}(?P<quarter>[1-4])(?!\d){_SEPARATOR}{_YEAR}",
        rf"(?P<quarter>[1-4]){_DAY_SUFFIX}{_SEPARATOR}{_QUARTER_WORD}{_SEPARATOR}{_YEAR}",
        rf"{_YEAR}{_SEPARATOR}{_QUARTER_WORD}{_SEPARATOR}(?P<quarter>[1-4])",
        rf"(?P<year>\d{{4}}){_SEPARATOR}{_WEEK_WORD} ?(?P<week>\d\d?)(?:-?(?P<weekday>[1-7]))?",
        rf"{_WEEK_WORD} ?(?P<week>\d\d?)(?!\d){_SEPARATOR}(?P<year>\d{{4}})",
    )
]
_SHORT_MONTH_PATTERN = re.compile(rf"{_MONTH_NAME}\.?(?P<separator>[ /-]?)(?P<year>\d\d)")

type Fields = dict[str, date | tuple[str, str | int, str | int]]


def parse_readings(string: str) -> dict[str, date]:
    """Return the valid readings of `string`, which are none if it is not a date.

    A month, a quarter or a week is read as its first day. Times of day and time zones are ignored.

    Returns:
        The date for each key that gives a valid one. The key is "fixed" if the format determines the order of the
        fields, and otherwise one of `DATE_ORDERS`. "Jan-24" and "Jan 24", whose number could also be a day, have the
        keys "month-year" and "month year".
    """
    readings = {}
    with suppress(ValueError, OverflowError, OSError):
        for key, fields in _parse_fields(string).items():
            with suppress(ValueError):
                day = fields if isinstance(fields, date) else date(_expand_year(fields[0]), *map(int, fields[1:]))
                if MIN_YEAR <= day.year <= MAX_YEAR:
                    readings[key] = day
    return readings


def _parse_fields(string: str) -> Fields:
    """Return a date, or its unvalidated year, month and day, for each key of `parse_readings`."""
    if match := _ISO_DATE_PATTERN.match(string):
        return {"fixed": (match[1], match[2], match[3])}
    if len(string) > MAX_DATE_CHARACTERS:
        return {}
    string = re.sub(r"^/date\((\d+).*", r"\1", _normalize_text(string))  # .NET's JSON wraps Unix time.
    string = " ".join(_TIME_PATTERN.sub(" ", string, count=1).split())
    if match := _COMPACT_DATE_PATTERN.fullmatch(string.removesuffix(".0")):
        return {"fixed": (match[1], match[2], match[3])}
    if _NUMBER_PATTERN.fullmatch(string):
        return {"fixed": _parse_number(float(string))}
    if match := _NUMERIC_DATE_PATTERN.fullmatch(string):
        first, second, third = match.groups()
        if len(first) > 2 or re.search("[年년]", string):
            return {"fixed": (first, second, third)}
        return {"dmy": (third, second, first), "mdy": (third, first, second), "ymd": (first, second, third)}
    month_numbers = _load_month_numbers()
    for pattern in _NAMED_DATE_PATTERNS:
        if (match := pattern.fullmatch(string)) and (month := month_numbers.get(match["month_name"])):
            readings: Fields = {}
            if match.end("day") <= match.start("month_name"):
                readings["ymd"] = (match["day"], month, match["year"])
            return readings | {"fixed": (match["year"], month, match["day"])}
    for pattern in _PERIOD_PATTERNS:
        if match := pattern.fullmatch(string):
            return {"fixed": _compute_period_start(match.groupdict())}
    if match := _SHORT_MONTH_PATTERN.fullmatch(string):
        key = "month year" if match["separator"] == " " else "month-year"
        return {key: _compute_period_start(match.groupdict())}
    return {}


def _compute_period_start(fields: dict[str, str]) -> date:
    year = _expand_year(fields["year"])
    if "week" in fields:
        return date.fromisocalendar(year, int(fields["week"]), int(fields.get("weekday") or 1))
    if "quarter" in fields:
        return date(year, 3 * int(fields["quarter"]) - 2, 1)
    return date(year, int(fields.get("month") or _load_month_numbers().get(fields["month_name"], 0)), 1)


def _expand_year(digits: str) -> int:
    if len(digits) == 4:
        return int(digits)
    if len(digits) != 2:
        raise ValueError(f"A year has 2 or 4 digits, got {digits!r}.")
    latest_year = date.today().year + MAX_YEARS_AHEAD
    return latest_year - (latest_year - int(digits)) % 100


def _parse_number(number: float) -> date:
    """Parse a year, a spreadsheet serial number, yyyymm or Unix time. Their ranges are disjoint."""
    integer = int(number)
    if number < 10_000:
        return date(integer, 1, 1)
    if number < 100_000:
        return _SPREADSHEET_EPOCH + timedelta(days=integer)
    if 180_000 <= number < 210_000:
        return date(integer // 100, integer % 100, 1)
    for units_per_second in (1, 10**3, 10**6, 10**9):
        if 1e8 <= number / units_per_second < 1e11:
            return datetime.fromtimestamp(integer // units_per_second, UTC).date()
    raise ValueError(f"{number} is outside the range of every numeric date format.")


def _normalize_text(text: str) -> str:
    """Remove letter case, accents, direction marks and compatibility forms, and unify dashes."""
    if text.isascii():
        return text.lower()
    characters = unicodedata.normalize("NFKD", text).casefold().replace("ı", "i")
    text = "".join(character for character in characters if unicodedata.category(character) not in ("Mn", "Cf"))
    return re.sub("[\u2010-\u2015\u2212]", "-", unicodedata.normalize("NFC", text))


@cache
def _load_month_numbers() -> dict[str, int]:
    """Return the month of each name and abbreviation in `MONTH_NAME_LOCALES`, and of each unambiguous prefix."""
    from icu4py.messageformat import MessageFormat  # Training imports this module, and must work without ICU.

    months_by_name, months_by_prefix = defaultdict(set, mrz={3}), defaultdict(set)
    for locale in MONTH_NAME_LOCALES.split():
        message = MessageFormat("{day,date,MMMM LLLL MMM}", locale)
        for month in range(1, 13):
            for name in re.findall(r"\w{3,}", _normalize_text(message.format({"day": date(2000, month, 15)}))):
                months_by_name[name].add(month)
                for length in range(3, len(name)):
                    months_by_prefix[name[:length]].add(month)
    return {name: min(months) for name, months in (months_by_prefix | months_by_name).items() if len(months) == 1}
