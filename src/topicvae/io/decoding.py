"""Decompression and decoding of text files, within size limits.

The error causes in this module start in lowercase, because `readers` prefixes them with the file's path.
"""

import gzip
import io
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from ..errors import InputError
from .table import warn_about_reading

MAX_IN_MEMORY_BYTES = 4 << 30
MAX_STREAMED_BYTES = 256 << 30
MAX_LINE_BYTES = 1 << 30
ENCODING_SAMPLE_BYTES = 16 << 20
LINE_CHUNK_SIZE = 16 << 20
PROGRESS_INTERVAL = 1 << 20  # In characters.
MIN_ENCODING_CONFIDENCE = 0.02  # Correct results on a few short rows have about 0.03.
GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)

# The encodings that Windows, macOS and spreadsheets save. With rarer candidates, chardet often reads € or £ as Greek.
_UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_SINGLE_BYTE_ENCODINGS = ("mac_roman", "cp874", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256")
_EAST_ASIAN_ENCODINGS = ("cp932", "cp949", "gb18030", "big5")
_ENCODING_REMEDY = "Save it as UTF-8, or set {encoding}."
_NON_ASCII_PATTERN = re.compile(r"[^\0-\x7f]")


def open_decompressed(path: Path) -> gzip.GzipFile | BinaryIO:
    """Open a file for binary reading, and decompress it if its name ends in `.gz`."""
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def read_lines(
    path: Path, encoding: str | None, max_bytes: int, advance: Callable[[int], object] | None = None
) -> Iterator[str]:
    """Yield the lines of a text file with their original line endings, and without a byte order mark.

    Args:
        path: A plain or gzipped file.
        encoding: A Python codec name, or `None` to detect it. A detected code page is reported as a `ReadingNote`.
        max_bytes: The limit on the decompressed size. Each character counts as one byte.
        advance: A function that is called periodically with the number of characters since its last call.

    Raises:
        InputError: If the file cannot be decompressed or decoded, or exceeds a size limit.
    """
    line_count = character_count = reported_count = 0
    try:
        codec = encoding or _detect_encoding(path)
        should_warn = not encoding and not codec.lower().startswith("utf")
        with io.TextIOWrapper(open_decompressed(path), codec, newline="") as file:
            while line := file.readline(LINE_CHUNK_SIZE):
                if len(line) == LINE_CHUNK_SIZE:
                    line = _read_long_line(file, line)
                line_count += 1
                character_count += len(line)
                if character_count > max_bytes or character_count - reported_count > PROGRESS_INTERVAL:
                    validate_size("the decompressed text", character_count, max_bytes)
                    if advance:
                        advance(character_count - reported_count)
                    reported_count = character_count
                if should_warn and (match := _NON_ASCII_PATTERN.search(line)):
                    should_warn = False
                    excerpt = line[max(0, match.start() - 10) : match.end() + 20].rstrip()
                    note = f"{path} is not UTF-8, and was read as {codec}: {excerpt!r}."
                    warn_about_reading(f"{note} If that is wrong, specify the encoding.")
                yield line.removeprefix("\ufeff") if line_count == 1 else line
    except GZIP_ERRORS as error:
        raise InputError(f"it is not a valid gzip file ({error}).", "Copy or compress it again.") from error
    except UnicodeDecodeError as error:
        preceding_text = error.object[: error.start].decode(error.encoding, "replace")
        line_number = line_count + 1 + preceding_text.count("\n")
        raise InputError(
            f"it cannot be decoded as {codec}: line {line_number} has an invalid byte after "
            f"{preceding_text.rpartition('\n')[2][-30:]!r}.",
            "Correct that line, save the whole file as UTF-8, or set {encoding}.",
            encoding="`encoding`",
        ) from error
    except (UnicodeError, LookupError) as error:
        raise InputError(f"it cannot be decoded as {codec}.", _ENCODING_REMEDY, encoding="`encoding`") from error


def _read_long_line(file: TextIO, first_chunk: str) -> str:
    """Read the rest of a line in chunks, so that an excessive one is refused before it is copied."""
    chunks = [first_chunk]
    while len(chunks[-1]) == LINE_CHUNK_SIZE and not chunks[-1].endswith(("\n", "\r")):
        chunks.append(file.readline(LINE_CHUNK_SIZE))
        validate_size("a line", sum(map(sys.getsizeof, chunks)), MAX_LINE_BYTES)
    return "".join(chunks)


def validate_archive_size(description: str, archive: zipfile.ZipFile) -> int:
    """Return the decompressed size of `archive`, after `validate_size` with the limit `MAX_IN_MEMORY_BYTES`."""
    size = sum(member.file_size for member in archive.infolist())
    validate_size(description, size, MAX_IN_MEMORY_BYTES)
    return size


def validate_size(description: str, size: int, max_bytes: int) -> None:
    """Raise an `InputError` that starts with `description` if `size` exceeds `max_bytes`."""
    if size > max_bytes:
        raise InputError(
            f"{description} is larger than the limit of {max_bytes >> 30} GB.", "Split the data or take a sample."
        )


def _detect_encoding(path: Path) -> str:
    """Detect the encoding from the first block that is not ASCII, or from the first block if all are."""
    import chardet

    with open_decompressed(path) as file:
        first_block = block = file.read(ENCODING_SAMPLE_BYTES)
        while block.isascii() and (b"\n" in block or b"\r" in block):  # A huge line is JSON, or will be refused.
            block = file.read(ENCODING_SAMPLE_BYTES)
    sample = block or first_block
    candidates = _UNICODE_ENCODINGS + _SINGLE_BYTE_ENCODINGS + _EAST_ASIAN_ENCODINGS
    result = chardet.detect(sample, max_bytes=ENCODING_SAMPLE_BYTES, include_encodings=candidates)
    codec = result["encoding"] or "ascii"
    if result["encoding"] is None and result["mime_type"] not in (None, "application/octet-stream"):
        raise InputError(f"it is not text, but {result['mime_type']}.", "Give it the suffix of its real format.")
    if codec == "ascii" or (not codec.lower().startswith("utf") and _is_mostly_utf8(sample)):
        return "utf-8"
    if result["confidence"] < MIN_ENCODING_CONFIDENCE:
        cause = f"it is not UTF-8, and its encoding is uncertain (perhaps {codec})."
        raise InputError(cause, _ENCODING_REMEDY, encoding="`encoding`")
    return codec


def _is_mostly_utf8(sample: bytes) -> bool:
    """Return whether `sample` is UTF-8 with a few invalid bytes, for which chardet suggests a wrong code page."""
    text = sample.decode("utf-8", "replace")
    invalid_count = text.count("\ufffd")
    return 0 < invalid_count <= len(text) - len(text.encode("ascii", "ignore")) - invalid_count
