"""Readers of data sources: files, archives, directories of documents, data sets on the Hub, and word vectors."""

import io
import logging
import reprlib
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..progress import show_phase, track_progress
from ..validation import is_repo_id
from .arrow_formats import read_hub_dataset, read_parquet
from .citations import detect_citation_format, parse_citations
from .decoding import (
    GZIP_ERRORS,
    MAX_IN_MEMORY_BYTES,
    MAX_STREAMED_BYTES,
    open_decompressed,
    read_lines,
    validate_archive_size,
    validate_size,
)
from .delimited import is_table, parse_delimited, peek_lines
from .documents import DOCUMENT_SUFFIXES, TEXT_SUFFIXES, list_visible_files, read_documents
from .json_formats import parse_json
from .layout import build_columns
from .spooling import Spool
from .table import Columns, Table, normalize_name, warn_about_reading
from .workbooks import iter_workbook_rows

logger = logging.getLogger(__name__)

CSV_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet", ".ris")
SUPPORTED_SUFFIXES = (*TEXT_SUFFIXES, *TABLE_SUFFIXES, ".zip")
_CHARACTER_NAMES = {"none": "", "tab": "\t", "\\t": "\t"}


class FileOptions(TypedDict, total=False):
    """The keyword arguments of `read_table`."""

    sheet: str | None
    encoding: str | None
    delimiter: str | None
    quote_char: str | None
    header: bool | None


def read_table(
    source: str | Path,
    config: str | None = None,
    split: str | None = None,
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quote_char: str | None = None,
    header: bool | None = None,
) -> Table:
    """Read a file, a directory of documents, or a data set on the Hub into memory.

    Every assumption about the data, and every part of it that is skipped, is reported as a `ReadingNote` warning.

    Args:
        source: The path of a CSV, TSV, JSON, JSON Lines, Parquet, workbook, RIS, text or zip file, the path of a
            directory, or the `org/name[@revision]` of a data set. Text formats may be gzipped.
        config: The configuration of a data set.
        split: The split of a data set. The default is "train".
        sheet: The worksheet of a workbook, the file in a zip archive, or the list in a JSON object. It is required if
            there are several.
        encoding: The encoding of a text format. By default it is detected.
        delimiter: The character between cells, "tab", or "none" for one column. By default it is detected.
        quote_char: The character around cells, or "none" if quotes are ordinary characters. By default it is detected.
        header: Whether a table has a header. Without one, the columns are "column 1", "column 2" and so on. By default
            it is detected.

    Returns:
        A `Table` whose `columns` maps each column name to a list of cells.

    Raises:
        InputError: If the source is missing, empty, malformed or larger than 4 GB.

    Example:
        >>> from topicvae import read_table
        >>> table = read_table("reviews.csv")
        >>> texts, stars = table.texts(), table.columns["stars"]
    """
    options = FileOptions(sheet=sheet, encoding=encoding, delimiter=delimiter, quote_char=quote_char, header=header)
    table = open_table(source, config, split, max_bytes=MAX_IN_MEMORY_BYTES, **options)
    return Table(table.source, {name: list(values) for name, values in table.columns.items()})


def open_table(
    source: str | Path,
    config: str | None = None,
    split: str | None = None,
    *,
    max_bytes: int = MAX_STREAMED_BYTES,
    **options: Unpack[FileOptions],
) -> Table:
    """Read a source of up to `max_bytes`, which need not fit in memory. See `read_table` for the other arguments.

    Large columns are spooled to a temporary file, so the table's columns support iteration but not indexing.
    """
    path = Path(source).expanduser()
    if is_hub_dataset(source):
        columns = read_hub_dataset(str(source), config, split or "train", max_bytes)
    elif not path.exists():
        raise InputError(f"There is no file or directory {path}.", "Check the path.")
    elif config or split:
        raise InputError(
            f"{path} is a local path, so it has no config or split.",
            "Omit {config} and {split}.",
            config="`config`",
            split="`split`",
        )
    else:
        options["delimiter"] = _parse_character("delimiter", options.get("delimiter"))
        options["quote_char"] = _parse_character("quote_char", options.get("quote_char"))
        with _add_path_to_errors(path):
            columns = _read_path(path, options, max_bytes)
    row_count = max((len(values) for values in columns.values()), default=0)
    if row_count == 0:
        raise InputError(f"{path} has no rows.", "Check that it is the intended file.")
    logger.info("Read %d rows and %d columns from %s.", row_count, len(columns), path)
    return Table(path, columns)


def is_hub_dataset(source: str | Path) -> bool:
    """Return whether `source` is `org/name[@revision]`, and does not end in the suffix of a supported file format."""
    repo_id = source.partition("@")[0] if isinstance(source, str) else source
    return is_repo_id(repo_id) and _get_format_suffix(Path(source)) not in SUPPORTED_SUFFIXES


def _get_format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def _add_path_to_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot read {path}: {error.cause}", error.remedy, **error.parameters) from error
    except MemoryError:
        raise InputError(f"Cannot read {path}: it does not fit in memory.", "Split it, or take a sample.") from None


def _parse_character(name: str, value: str | None) -> str | None:
    if value is None:
        return None
    character = _CHARACTER_NAMES.get(value.lower(), value)
    reserved_characters = "\r\n\0" + ("\"'" if name == "delimiter" else " ")
    if len(character) > 1 or (character and character in reserved_characters):
        raise InputError(
            f'`{name}` must be "tab", "none", or one character not in {reserved_characters!r}, got {value!r}.'
        )
    return character


def _read_path(path: Path, options: FileOptions, max_bytes: int) -> Columns:
    if path.is_dir():
        return read_documents(path, options.get("encoding"), max_bytes)
    suffix, size, description = _get_format_suffix(path), path.stat().st_size, f"Reading {path.name}"
    if suffix not in SUPPORTED_SUFFIXES:
        remedy = f"Use one of {', '.join(SUPPORTED_SUFFIXES)}, or a directory of {', '.join(DOCUMENT_SUFFIXES)} files."
        raise InputError("its format is not supported.", remedy)
    validate_size("the file", size, MAX_IN_MEMORY_BYTES if suffix in WORKBOOK_SUFFIXES else max_bytes)
    if suffix == ".zip":
        return _read_archive(path, options, max_bytes)
    if suffix in WORKBOOK_SUFFIXES:
        with track_progress(description, unit="rows") as advance:
            rows = iter_workbook_rows(path, options.get("sheet"))
            return build_columns(_count_items(rows, advance), options.get("header"))
    if suffix == ".parquet":
        return read_parquet(path, max_bytes)
    with track_progress(description, None if path.suffix.lower() == ".gz" else size, "characters") as advance:
        return _parse_lines(path, read_lines(path, options.get("encoding"), max_bytes, advance), options)


def _count_items[Item](items: Iterable[Item], advance: Callable[[int], object]) -> Iterator[Item]:
    for item in items:
        advance(1)
        yield item


def _parse_lines(path: Path, lines: Iterator[str], options: FileOptions) -> Columns:
    suffix = _get_format_suffix(path)
    if suffix in JSON_SUFFIXES:
        return parse_json(lines, options.get("sheet"))
    delimiter, quote_char, header = options.get("delimiter"), options.get("quote_char"), options.get("header")
    sample, lines = peek_lines(lines)
    if citation_format := "RIS" if suffix == ".ris" else detect_citation_format(sample.lines):
        return parse_citations(lines, citation_format)
    if suffix not in CSV_SUFFIXES and not delimiter:
        if suffix == ".md" or delimiter == "" or not is_table(sample):
            return {"text": Spool(line.rstrip("\r\n") for line in lines if line)}
        warn_about_reading(f'Reading {path.name} as a table. If each line is a text, set the delimiter to "none".')
    return parse_delimited(sample, lines, delimiter, quote_char, header)


def _read_archive(path: Path, options: FileOptions, max_bytes: int) -> Columns:
    """Read the only data file of a zip archive, or the one that `sheet` names, or else its documents."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        try:
            with zipfile.ZipFile(path) as archive, show_phase(f"Extracting {path.name}"):
                validate_archive_size("the decompressed archive", archive)
                archive.extractall(directory)
        except InputError:  # It is a ValueError, but has its own cause and remedy.
            raise
        except (zipfile.BadZipFile, RuntimeError, ValueError, EOFError, OSError, zlib.error) as error:
            raise InputError(f"it cannot be extracted ({error}).", "Extract it, and pass the result.") from error
        files = [file for file in list_visible_files(directory) if file.stem.lower() not in ("readme", "license")]
        tables = [file for file in files if _get_format_suffix(file) in TABLE_SUFFIXES]
        documents = [file for file in files if file.suffix.lower() in DOCUMENT_SUFFIXES]
        candidates = tables + [file for file in documents if file.suffix.lower() in TEXT_SUFFIXES]
        names = {file.relative_to(directory).as_posix(): file for file in candidates}
        sheet = normalize_name(options.get("sheet") or "")
        if matches := [name for name, file in names.items() if sheet in map(normalize_name, (name, file.name))]:
            names, options = {name: names[name] for name in matches}, options | FileOptions(sheet=None)
        elif len(documents) > len(tables) and (len(documents) > 1 or not names):
            return read_documents(directory, options.get("encoding"), max_bytes)
        if len(names) != 1:
            cause = f"it has the data files {reprlib.Repr(maxlist=20, maxstring=100).repr(list(names))}."
            raise InputError(cause, "Select one with {sheet}, or extract it.", sheet="`sheet`")
        [(name, file)] = names.items()
        warn_about_reading(f"Reading {name} in {path.name}.")
        return _read_path(file, options, max_bytes)


def read_word_vectors(path: Path, vocabulary: Container[str]) -> dict[str, NDArray[np.float32]]:
    """Read pretrained word vectors in the text format of GloVe or word2vec.

    Args:
        path: A plain or gzipped UTF-8 file. It is streamed, since it may have several gigabytes.
        vocabulary: The words whose vectors are returned.

    Returns:
        A vector of shape `(embedding_size,)` for each word of `vocabulary` that occurs in the file.

    Raises:
        InputError: If the file is missing or malformed, or has no word of `vocabulary`.
    """
    if not path.is_file():
        raise InputError(f"There is no file of word vectors {path}.", "Check the path.")
    try:
        with _add_path_to_errors(path), io.TextIOWrapper(open_decompressed(path), "utf-8-sig") as file:
            vectors = _parse_word_vectors(file, vocabulary)
    except (UnicodeError, *GZIP_ERRORS) as error:
        raise InputError(f"{path} is truncated or is not UTF-8 text ({error}).", "Download it again.") from error
    if not vectors:
        raise InputError(f"{path} has a vector for no word of the texts.", "Use GloVe vectors in their language.")
    return vectors


def _parse_word_vectors(lines: Iterable[str], vocabulary: Container[str]) -> dict[str, NDArray[np.float32]]:
    vectors, embedding_size = {}, 0
    for line_number, line in enumerate(lines, 1):
        word, _, numbers = line.rstrip().partition(" ")
        is_word2vec_header = line_number == 1 and word.isdecimal() and numbers.isdecimal()
        if not word or is_word2vec_header:
            continue
        embedding_size = embedding_size or len(numbers.split())
        # A line with extra fields is a phrase that starts with `word`.
        if word not in vocabulary or len(numbers.split()) > embedding_size:
            continue
        try:
            vector = np.array(numbers.split(), np.float32)
            is_valid = len(vector) == embedding_size > 0 and np.isfinite(vector).all()
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(f"line {line_number} is not a word and its vector.", "Use the GloVe text format.")
        vectors[word] = vector
    return vectors
