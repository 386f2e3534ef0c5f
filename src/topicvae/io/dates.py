"""Parsing of date columns, and grouping of dates into periods."""

import re
from collections.abc import Iterable
from datetime import date, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .date_formats import DATE_ORDERS, parse_readings

DAYS_PER_PERIOD = {"day": 1, "week": 7, "month": 30.4, "quarter": 91.3, "year": 365.25, "decade": 3652.5}
MIN_PERIODS, MAX_PERIODS = 4, 40
MIN_ROWS_PER_PERIOD = 25
MIN_SPAN_DIFFERENCE = timedelta(days=5 * 365)
_NUMPY_UNITS = {"day": "D", "week": "W", "month": "M", "quarter": "3M", "year": "Y", "decade": "10Y"}
# Matches the spellings of a missing value, a spreadsheet's errors, and the placeholder dates of databases.
_MISSING_VALUE_PATTERN = re.compile(
    r"|n/?a|na[nt]|<na>|none|null|\\n|[-–—]+|#n/a|#[a-z/0]+[!?]|(0000-00-00|0001-01-01|9999-12-31).*", re.IGNORECASE
)

type Readings = dict[str, dict[str, date]]  # The result of `parse_readings` for each string.


def parse_dates(values: Iterable[Any], date_order: str | None = None) -> NDArray[np.datetime64]:
    """Parse a column of dates. Times of day and time zones are ignored.

    Args:
        values: Date objects, strings or numbers, in the formats that docs/dates.md lists.
        date_order: "dmy", "mdy" or "ymd", for dates such as 01/02/24. By default it is inferred from `values`.

    Returns:
        An array of dtype `datetime64[D]` and shape `(num_values,)`, with NaT for missing values.

    Raises:
        InputError: If a value is not a date, or if the order of the fields is ambiguous or inconsistent.
    """
    if date_order not in (None, *DATE_ORDERS):
        raise InputError(f"`date_order` must be one of {list(DATE_ORDERS)}, got {date_order!r}.")
    strings = ["" if value is None else str(value).strip() for value in values]
    readings = {
        string: parse_readings(string)
        for string in dict.fromkeys(strings)
        if not _MISSING_VALUE_PATTERN.fullmatch(string)
    }
    if date_order is None:
        _validate_short_years(readings)
    order = date_order or _infer_date_order(readings)
    parsed_dates = {}
    for string, days in readings.items():
        key = next((key for key in (order, "fixed", "month-year", "month year") if key in days), None)
        if key is None:
            raise InputError(
                f"Row {strings.index(string) + 1} has {string[:40]!r}, which is not a date"
                + (f" in the order {order or 'dmy'}." if days else "."),
                "Write it as 2024-01-31, leave it empty, or ignore the dates with {no_dates}.",
                no_dates="`dates=None`",
            )
        parsed_dates[string] = days[key]
    # NumPy converts date objects slowly, so it gets each only once. The index -1 selects NaT.
    indices = {string: index for index, string in enumerate(parsed_dates)}
    return np.array([*parsed_dates.values(), None], "datetime64[D]")[[indices.get(string, -1) for string in strings]]


def compute_period_starts(days: NDArray[np.datetime64], period: str = "auto") -> tuple[NDArray[np.datetime64], str]:
    """Compute the first day of the period that contains each date. Weeks start on Monday.

    Args:
        days: The result of `parse_dates`.
        period: A key of `DAYS_PER_PERIOD`, or "auto" to choose one from the number and the range of the dates.

    Returns:
        The start dates, with the shape and dtype of `days`, and the name of the period.

    Raises:
        InputError: If `period` is unknown.
    """
    if period == "auto":
        period = _choose_period(days)
    if period not in DAYS_PER_PERIOD:
        raise InputError(f"`period` must be one of {['auto', *DAYS_PER_PERIOD]}, got {period!r}.")
    offset = np.timedelta64(3 if period == "week" else 0, "D")  # NumPy's weeks start on Thursday, as 1970 does.
    return (days + offset).astype(f"datetime64[{_NUMPY_UNITS[period]}]").astype(days.dtype) - offset, period


def _choose_period(days: NDArray[np.datetime64]) -> str:
    """Return the shortest period that gives at most `MAX_PERIODS` periods with enough rows in each."""
    day_numbers = days[~np.isnat(days)].astype(np.int64)
    span_in_days = np.ptp(day_numbers) if len(day_numbers) else 0
    max_period_count = np.clip(len(day_numbers) / MIN_ROWS_PER_PERIOD, MIN_PERIODS, MAX_PERIODS)
    # Months, quarters and years are parsed as their first days, and must not be shown as days or weeks.
    resolutions = [
        period
        for period in ("month", "quarter", "year")
        if (days.astype(f"datetime64[{_NUMPY_UNITS[period]}]") == days).sum() == len(day_numbers)
    ]
    min_days = DAYS_PER_PERIOD[resolutions[-1]] if resolutions and span_in_days else 1
    for period, days_per_period in DAYS_PER_PERIOD.items():
        if days_per_period >= min_days and span_in_days / days_per_period <= max_period_count:
            return period
    return "decade"


def _validate_short_years(readings: Readings) -> None:
    """Raise an `InputError` if the numbers in dates such as "Jan-24" may be days instead of years."""
    months = {
        string: days[key] for string, days in readings.items() for key in ("month-year", "month year") if key in days
    }
    years = {month.year % 100 for month in months.values()}
    if not years or not all(1 <= year <= 31 for year in years):
        return
    has_space = any("month year" in readings[string] for string in months)
    if has_space or len(years) > max(2, len({month.month for month in months.values()})):
        raise InputError(
            f"The number in the date {next(iter(months))!r} could be a day or a year.",
            "If it is a year, set {date_order} to mdy. Otherwise add the year to each date.",
            date_order="`date_order`",
        )


def _infer_date_order(readings: Readings) -> str | None:
    """Return the only plausible order of the all-numeric dates, or `None` if there are none."""
    readings = {
        string: days for string, days in readings.items() if days.keys() & {*DATE_ORDERS} and "fixed" not in days
    }
    orders, first_string = list(DATE_ORDERS), None
    for string, days in readings.items():
        remaining_orders = [order for order in orders if order in days]
        if not remaining_orders:
            raise InputError(
                f"The dates {first_string!r} and {string!r} have their fields in different orders.",
                "Use one format for the whole column.",
            )
        if remaining_orders != orders:
            orders, first_string = remaining_orders, string
    if not readings:
        return None
    if "ymd" in orders and len(orders) > 1 and not _is_year_first_plausible(readings, orders[0]):
        orders.remove("ymd")
    for string, days in readings.items():
        if len({days[order] for order in orders}) > 1:
            fields = " or ".join({"d": "day", "m": "month", "y": "year"}[order[0]] for order in orders)
            raise InputError(
                f"The date {string!r} could be {fields} first.",
                "Set {date_order} to " + " or ".join(orders) + ".",
                date_order="`date_order`",
            )
    return orders[0]


def _is_year_first_plausible(readings: Readings, year_last_order: str) -> bool:
    """Return whether dates with two-digit years could start with the year, which is the less common convention.

    Taking days for years spreads a column over decades, and moves its start back. The year-first reading is plausible
    if it does neither, or if only the year-last reading reaches into the future.
    """
    year_first, year_last = ([days[order] for days in readings.values()] for order in ("ymd", year_last_order))
    span_difference = (max(year_first) - min(year_first)) - (max(year_last) - min(year_last))
    has_hyphens = re.search(r"\d-\d\d-\d", next(iter(readings)))  # ISO 8601 makes year first common with hyphens.
    min_span_difference = MIN_SPAN_DIFFERENCE if has_hyphens else timedelta(0)
    today = date.today()
    return (
        span_difference < min_span_difference
        or min(year_last) < min(year_first) <= today
        or max(year_first) <= today < max(year_last)
    )
