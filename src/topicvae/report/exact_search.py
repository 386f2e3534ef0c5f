"""Literal search for whole words and quoted phrases, with the rules of the HTML report's search."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable

import regex  # type: ignore[import-untyped]

from ..errors import InputError
from ..validation import validate_texts
from .embedded_rows import decode_entities

MAX_QUERY_CHARACTERS = 100_000

_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNSPACED_CHARACTER = "|".join(rf"\p{{scx={script}}}" for script in _UNSPACED_SCRIPTS)
_WORD_CHARACTER = rf"(?:(?!{_UNSPACED_CHARACTER})[\p{{L}}\p{{M}}\p{{N}}])"
_QUERY_TERM = regex.compile(r'["“”„]([^"“”„]*)["“”„]?|([^\s"“”„]+)')


def validate_query(query: object) -> str:
    """Return `query`, or raise `InputError` unless it is a string of bounded length that is not blank."""
    if not isinstance(query, str) or not query.strip(' \t\n"“”„'):
        raise InputError(f"The query must be a string with at least one word, got {query!r:.80}.")
    if len(query) > MAX_QUERY_CHARACTERS:
        raise InputError(f"The query must have at most {MAX_QUERY_CHARACTERS:,} characters, got {len(query):,}.")
    return validate_texts([query])[0]


def normalize_text(text: str) -> str:
    """Fold the differences that a literal search ignores: letter case, entities and the forms of characters."""
    return unicodedata.normalize("NFKC", decode_entities(text)).replace("İ", "i").casefold().replace("’", "'")


def compile_term(term: str) -> regex.Pattern[str]:
    """Return the pattern of a whole word or phrase in a result of `normalize_text`."""
    term = normalize_text(term).strip()
    start = f"(?<!{_WORD_CHARACTER})" if regex.match(_WORD_CHARACTER, term[:1]) else ""
    end = f"(?!{_WORD_CHARACTER})" if regex.match(_WORD_CHARACTER, term[-1:]) else ""
    return regex.compile(start + r"\s+".join(map(regex.escape, term.split())) + end)


def find_exact_matches(texts: Iterable[str], query: str) -> list[int]:
    """Return the indices of the texts that have every word and every quoted phrase of `query`."""
    patterns = [compile_term(phrase or word) for phrase, word in _QUERY_TERM.findall(validate_query(query))]
    normalized_texts = enumerate(map(normalize_text, texts))
    return [row for row, text in normalized_texts if all(pattern.search(text) for pattern in patterns)]
