"""The selection, masking and compression of the rows whose texts the report contains."""

from __future__ import annotations

__lazy_modules__ = ["topicvae.io.identifiers"]

import base64
import gzip
import html.entities
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..io.identifiers import mask_identifiers
from ..progress import track_progress

TYPICAL_ROW_COUNT = 5  # per stratum
MAX_TEXT_LENGTH = 1_000_000  # in characters; a longer text is counted but not embedded
CHUNK_LENGTH = 1_000_000  # in characters of JSON
MAX_TOTAL_LENGTH = 64_000_000  # in characters of JSON; bounds the browser's memory however well the texts compress

# The semicolon is required, because `html.unescape` alone would also decode the query string "?a=1&copy=2".
_ENTITY_PATTERN = re.compile(r"&(?:amp;){0,3}(#\d{1,7}|#[xX][\da-fA-F]{1,6}|[a-zA-Z]\w{1,31});")


def decode_entities(text: str) -> str:
    """Decode HTML character references such as `&amp;`, which many exports leave in their texts."""

    def decode_match(match: re.Match[str]) -> str:
        name = match[1]
        return html.unescape(f"&{name};") if name[0] == "#" else html.entities.html5.get(f"{name};", match[0])

    return _ENTITY_PATTERN.sub(decode_match, text)


def clean_text(text: str) -> str:
    """Decode entities and collapse whitespace, and only then mask identifiers, which either could have concealed."""
    return mask_identifiers(unicodedata.normalize("NFC", " ".join(decode_entities(text).split())))


def shuffle_rows(row_count: int) -> NDArray[np.intp]:
    """Return a fixed random permutation of the rows."""
    return np.random.default_rng(0).permutation(row_count)


def sample_rows(topics: NDArray[np.int64]) -> NDArray[np.intp]:
    """Order the rows so that every prefix is a proportional random sample of `topics` that starts with one of each."""
    rows = shuffle_rows(len(topics))
    ranks, sizes = _rank_within_strata(topics[rows, None])
    return rows[np.argsort(ranks / sizes, kind="stable")]


def find_typical_rows(typicality: NDArray[np.float64], strata: NDArray[np.int64]) -> NDArray[np.intp]:
    """Return the most typical row of every stratum, then the second most typical, up to `TYPICAL_ROW_COUNT`.

    Args:
        typicality: One value per row.
        strata: The values that define each row's stratum, of shape `(num_rows, num_columns)`.
    """
    rows = np.argsort(-typicality, kind="stable")
    ranks, _ = _rank_within_strata(strata[rows])
    return rows[np.argsort(ranks, kind="stable")][: np.count_nonzero(ranks < TYPICAL_ROW_COUNT)]


def _rank_within_strata(strata: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For each row of `strata`, return the number of equal rows before it, and the number of all equal rows."""
    keys = np.ravel_multi_index(tuple((strata - strata.min(axis=0)).T), np.ptp(strata, axis=0) + 1)
    sizes, sorted_positions = np.bincount(keys), np.argsort(np.argsort(keys, kind="stable"))
    return sorted_positions - (sizes.cumsum() - sizes)[keys], sizes[keys]


def compress_records(records: Iterable[list[Any]], max_bytes: int) -> tuple[list[str], int]:
    """Encode a prefix of `records` as chunks, each a JSON array in gzip and Base64.

    Returns:
        The first chunk and as many more as fit in `max_bytes`, and the number of records in them.
    """
    chunks: list[str] = []
    record_count = total_bytes = total_length = 0
    # zlib releases the GIL, so a thread compresses one batch while the next is being built.
    with ThreadPoolExecutor(1) as executor, track_progress("Compressing texts") as advance:
        for chunk, length, count in executor.map(_compress_batch, _iter_json_batches(records), buffersize=2):
            total_bytes, total_length = total_bytes + len(chunk), total_length + length
            if chunks and (total_bytes > max_bytes or total_length > MAX_TOTAL_LENGTH):
                break
            chunks.append(chunk)
            record_count += count
            advance(count)
    return chunks, record_count


def _compress_batch(items: list[str]) -> tuple[str, int, int]:
    """Return the chunk of JSON `items`, its length before compression, and the number of items."""
    content = f"[{','.join(items)}]"
    chunk = base64.b64encode(gzip.compress(content.encode(errors="replace"), 6, mtime=0)).decode()
    return chunk, len(content), len(items)


def _iter_json_batches(records: Iterable[list[Any]]) -> Iterator[list[str]]:
    encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
    items, length = [], 0
    for record in records:
        items.append(encoder.encode(record))
        length += len(items[-1])
        if length >= CHUNK_LENGTH:
            yield items
            items, length = [], 0
    if items:
        yield items
