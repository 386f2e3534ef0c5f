"""Reading of directories in which each file is one text: plain text, Word, PDF or HTML.

The error causes in this module start in lowercase, because `readers` prefixes them with the directory's path.
"""

import reprlib
import zipfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from ..errors import InputError
from ..progress import track_progress
from .decoding import MAX_IN_MEMORY_BYTES, read_lines, validate_archive_size, validate_size
from .spooling import Spool
from .table import Columns, warn_about_reading

TEXT_SUFFIXES = (".txt", ".text", ".md")


def list_visible_files(directory: Path) -> list[Path]:
    """Return the files at any depth, sorted, without hidden files, Word's lock files and macOS's archive metadata."""
    return [
        path
        for path in sorted(directory.rglob("*"))
        if not any(part.startswith((".", "~$", "__MACOSX")) for part in path.relative_to(directory).parts)
        and path.is_file()
    ]


def read_documents(directory: Path, encoding: str | None, max_bytes: int) -> Columns:
    """Read each document at any depth as one row, with the columns `file` and `text`.

    Raises:
        InputError: If there is no document, one is unreadable, or their total size exceeds `max_bytes`.
    """
    paths = {path.relative_to(directory).as_posix(): path for path in list_visible_files(directory)}
    names = [name for name, path in paths.items() if path.suffix.lower() in DOCUMENT_SUFFIXES]
    if not names:
        raise InputError(f"it has no {', '.join(DOCUMENT_SUFFIXES)} files.", "To read a table, pass its path.")
    if other_names := sorted(paths.keys() - names):
        warn_about_reading(f"Files of other formats skipped: {len(other_names):,}, such as {other_names[0]}.")
    validate_size("the directory", sum(paths[name].stat().st_size for name in names), max_bytes)
    texts, empty_names = Spool[str](), []
    with track_progress(f"Reading {directory.name}", len(names), "files") as advance:
        for name in names:
            text = _extract_text(paths[name], name, encoding).replace("\r\n", "\n")
            texts.append(text)
            if not text.strip():
                empty_names.append(name)
            advance(1)
    if empty_names:
        warn_about_reading(
            f"Files without text: {len(empty_names):,}, starting with {reprlib.repr(empty_names)}. "
            "A scanned page needs optical character recognition first."
        )
    return {"file": names, "text": texts}


def _extract_text(path: Path, name: str, encoding: str | None) -> str:
    try:
        return _EXTRACTORS[path.suffix.lower()](path, encoding)
    except InputError as error:
        raise InputError(f"in {name}, {error.cause}", error.remedy, **error.parameters) from error
    except Exception as error:  # The libraries raise the exceptions of their XML, zip and PDF parsers.
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise InputError(
            f"{name} is not readable ({reason}).", "Save it again without a password, or remove it."
        ) from error


def _extract_plain_text(path: Path, encoding: str | None) -> str:
    return "".join(read_lines(path, encoding, MAX_IN_MEMORY_BYTES))


def _extract_html_text(path: Path, encoding: str | None) -> str:
    import inscriptis

    # inscriptis aligns tables and lists with spaces.
    lines = inscriptis.get_text(_extract_plain_text(path, encoding)).splitlines()
    return "\n".join(" ".join(line.split()) for line in lines).strip()


def _extract_word_text(path: Path, _encoding: str | None) -> str:
    """Return the paragraphs of the body, including those in tables."""
    import docx

    with zipfile.ZipFile(path) as archive:
        validate_archive_size("the decompressed document", archive)
    return "\n".join(paragraph.text for paragraph in docx.Document(str(path)).element.body.xpath(".//w:p"))


def _extract_pdf_text(path: Path, _encoding: str | None) -> str:
    import pypdfium2

    with closing(pypdfium2.PdfDocument(path)) as document:
        text = "\n".join(page.get_textpage().get_text_bounded() for page in document)
    return text.replace("\x02", "")  # PDFium's mark of a hyphen at a line break.


_EXTRACTORS: dict[str, Callable[[Path, str | None], str]] = dict.fromkeys(TEXT_SUFFIXES, _extract_plain_text) | {
    ".docx": _extract_word_text,
    ".pdf": _extract_pdf_text,
    ".html": _extract_html_text,
    ".htm": _extract_html_text,
}
DOCUMENT_SUFFIXES = tuple(_EXTRACTORS)
