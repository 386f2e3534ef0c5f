"""This module renders the tables of docs/rewriting.md."""

from .markdown import format_results, format_text_block, load_rows
from .tables_fetlm import TRANSFER_COLUMNS

COLUMNS = {
    **TRANSFER_COLUMNS,
    "Flipped for DistilBERT": ("flipped_by_model", ".1%"),
    "Unchanged": ("unchanged", ".1%"),
    "GPT-2 perplexity": ("fluency_perplexity", ".0f"),
}


def render_scores() -> str:
    """Render the scores of the real sentences and of their rewrites."""
    return format_results("Texts", load_rows("rewriting-yelp_short")["default"]["scores"], COLUMNS)


def render_samples() -> str:
    """Render each sampled sentence above its rewrite."""
    samples = load_rows("rewriting-yelp_short")["default"]["samples"]
    return format_text_block(line for text, rewritten_text in samples for line in (text, f"  {rewritten_text}"))


REWRITING_TABLES = {"rewriting": render_scores, "rewriting-samples": render_samples}
