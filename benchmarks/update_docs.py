"""Regenerate the tables and plots of the pages in docs/ from benchmarks/results/."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from .tables_dcetm import DCETM_PLOTS, DCETM_TABLES
from .tables_fetlm import FETLM_PLOTS, FETLM_TABLES
from .tables_quality import QUALITY_TABLES
from .tables_rewriting import REWRITING_TABLES
from .tables_speed import SPEED_TABLES

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
TABLES_BY_PAGE = {
    "results.md": QUALITY_TABLES,
    "dcetm-paper.md": DCETM_TABLES,
    "fetlm-paper.md": FETLM_TABLES,
    "rewriting.md": REWRITING_TABLES,
    "performance.md": SPEED_TABLES,
}
TABLE_PATTERN = re.compile(r"<!-- table: (?P<name>\S+) -->\n.*?<!-- end -->", re.DOTALL)


def render_page(page_name: str) -> str:
    """Return the text of a page, with each `<!-- table: NAME -->` block rendered from the saved results."""

    def render_block(match: re.Match[str]) -> str:
        render_table = TABLES_BY_PAGE[page_name][match["name"]]
        return f"<!-- table: {match['name']} -->\n{render_table()}<!-- end -->"

    return TABLE_PATTERN.sub(render_block, (DOCS_DIRECTORY / page_name).read_text(encoding="utf-8"))


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-plots", action="store_true", help="regenerate only the tables, without matplotlib")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Rewrite the pages and the plots."""
    args = build_parser().parse_args(argv)
    for page_name in TABLES_BY_PAGE:
        (DOCS_DIRECTORY / page_name).write_text(render_page(page_name), encoding="utf-8")
    if not args.no_plots:
        for file_name, save_plot in (DCETM_PLOTS | FETLM_PLOTS).items():
            save_plot(DOCS_DIRECTORY / file_name)


if __name__ == "__main__":
    main()
