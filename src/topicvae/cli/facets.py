"""The options that select the date column and the group columns of DATA."""

from __future__ import annotations

__lazy_modules__ = ["topicvae.io.table"]

from argparse import SUPPRESS, ArgumentParser, Namespace

from ..io.table import Table


def add_facet_arguments(parser: ArgumentParser) -> None:
    """Add the options for dates, periods and groups."""
    dates = parser.add_mutually_exclusive_group()
    dates.add_argument("--date-column", metavar="NAME", help="the column of dates (default: detected)")
    dates.add_argument("--no-dates", action="store_true", help="omit the trends")
    parser.add_argument(
        "--date-order",
        choices=["dmy", "mdy", "ymd"],
        default=SUPPRESS,
        help="the order of ambiguous dates such as 01/02/24",
    )
    parser.add_argument(
        "--period", default=SUPPRESS, help="day, week, month, quarter, year or decade (default: from the date range)"
    )
    parser.add_argument(
        "--group-columns", nargs="*", metavar="NAME", help="the columns to group by (default: those with few values)"
    )


def select_facet_columns(table: Table, args: Namespace) -> tuple[str | None, list[str]]:
    """Return the names of the date column and of the group columns, detecting those that `args` does not name."""
    date_column = None
    if args.date_column:
        date_column = table.resolve_column(args.date_column, "date_column")
    elif not args.no_dates:
        date_column = table.detect_date_column()
    if args.group_columns is None:
        group_columns = [name for name in table.detect_group_columns() if name != date_column]
    else:
        group_columns = [table.resolve_column(name, "group_columns") for name in args.group_columns]
    return date_column, group_columns
