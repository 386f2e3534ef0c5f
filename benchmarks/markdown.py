"""This module reads saved results and formats them as Markdown."""

import json
from collections.abc import Iterable, Mapping, Sequence

from .runner import RESULTS_DIRECTORY, Result

# By column title, the key in a row's result and its format specification.
type Columns = Mapping[str, tuple[str, str]]


def load_record(name: str) -> Result:
    """Load the "settings" and the "rows" of the experiment `name`."""
    return json.loads((RESULTS_DIRECTORY / f"{name}.json").read_bytes())


def load_rows(name: str) -> dict[str, Result]:
    """Load the results of the experiment `name`, by row name."""
    return load_record(name)["rows"]


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a table from its cells."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def format_value(value: float | None, specification: str) -> str:
    """Format a number, or None as an empty cell."""
    return "" if value is None else format(value, specification)


def format_cells(result: Result, columns: Columns) -> list[str]:
    """Format one cell for each column. A missing value is an empty cell."""
    return [format_value(result.get(key), specification) for key, specification in columns.values()]


def format_results(title: str, rows: Mapping[str, Result], columns: Columns) -> str:
    """Format a table whose first column, `title`, has the row names."""
    return format_table([title, *columns], ([name, *format_cells(result, columns)] for name, result in rows.items()))


def format_text_block(lines: Iterable[str]) -> str:
    """Format generated texts as a code block, so that they are not interpreted as Markdown."""
    return "```text\n" + "".join(f"{line}\n" for line in lines) + "```\n"


def format_provenance(results: Iterable[Result]) -> str:
    """Format the caption of a timing table: the number of runs and the hardware."""
    descriptions = {}
    for result in results:
        runs = "One run" if result["run_count"] == 1 else f"Median of {result['run_count']} runs"
        descriptions[f"{runs} on {result['hardware']}."] = None
    return "\n" + " ".join(descriptions) + "\n"
