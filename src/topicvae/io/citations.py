"""Parsing of the tagged exports of literature databases: RIS, and the plain text of Web of Science.

The error causes in this module start in lowercase, because `readers` prefixes them with the file's path.
"""

import re
from collections.abc import Iterator

from ..errors import InputError
from .json_formats import parse_rows
from .table import Columns, warn_about_reading

_FORMAT_PATTERNS = {
    "Web of Science": re.compile(r"^(FN .*\s+VR \d|PT [A-Z]\s+AU )", re.MULTILINE),
    "RIS": re.compile(r"^TY  - [A-Z]+\s+[A-Z]\w  - ", re.MULTILINE),
    "PubMed": re.compile(r"^PMID- \d+\s+[A-Z]{2}[A-Z ]{2}- ", re.MULTILINE),
}
FORMAT_SEARCH_LINE_COUNT = 10


def detect_citation_format(first_lines: list[str]) -> str | None:
    """Return the name of the tagged format of a text file, if it has one."""
    text = "".join(line[:200].rstrip() + "\n" for line in first_lines[:FORMAT_SEARCH_LINE_COUNT])
    return next((name for name, pattern in _FORMAT_PATTERNS.items() if pattern.search(text)), None)


def parse_citations(lines: Iterator[str], format_name: str) -> Columns:
    """Parse one row per record. The values of a repeated tag are joined by semicolons.

    Raises:
        InputError: If the format is PubMed's, or a record is malformed or incomplete.
    """
    import rispy

    if format_name == "PubMed":
        raise InputError("it is in PubMed's tagged format.", "Convert it to RIS or CSV with a reference manager.")
    parser = (rispy.RisParser if format_name == "RIS" else rispy.WokParser)(skip_unknown_tags=True)
    filled_lines = [line for line in lines if line.strip()]
    try:
        records = parser.parse_lines(iter(filled_lines))
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"it is not a valid {format_name} export ({error!r}).", "Export it again.") from error
    start_count = sum(parser.parse_line(line)[0] == parser.START_TAG for line in filled_lines)
    if len(records) != start_count:  # The parser omits a record without an end tag.
        raise InputError(f"only {len(records):,} of its {start_count:,} records are complete.", "Export it again.")
    warn_about_reading(f"Reading {len(records):,} records in the {format_name} format.")
    return parse_rows(
        {name: "; ".join(value) if isinstance(value, list) else value for name, value in record.items()}
        for record in records
    )
