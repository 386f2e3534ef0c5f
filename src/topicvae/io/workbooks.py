"""Reading of Excel and OpenDocument workbooks.

calamine allocates the whole rectangle that spans a sheet's cells, copies a shared string into each cell, and aborts
the process when memory runs out. It therefore runs in a child process with a memory limit: `workbook_worker`.

The error causes in this module start in lowercase, because `readers` prefixes them with the file's path.
"""

import pickle
import subprocess
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from .decoding import validate_archive_size
from .table import normalize_name, warn_about_reading

# The child process may use BASE_MEMORY_BYTES, and MEMORY_PER_BYTE for each byte of the decompressed workbook.
BASE_MEMORY_BYTES = 350 << 20
MEMORY_PER_BYTE = 12
_WORKER_PATH = Path(__file__).with_name("workbook_worker.py")


def iter_workbook_rows(path: Path, sheet: str | None) -> Iterator[tuple[int, Sequence[Any]]]:
    """Yield the numbered rows of the worksheet `sheet`, in any letter case, or of the only visible one with cells.

    A blank cell is "". Blank rows are omitted, except between the rows of a sheet with one column.

    Raises:
        InputError: If the workbook is corrupt or too large, or the sheet is missing or ambiguous.
    """
    max_memory_bytes = BASE_MEMORY_BYTES + MEMORY_PER_BYTE * _get_decompressed_size(path)
    # Running the file as a script avoids the import of this package, which takes seconds.
    command = [sys.executable, "-P", str(_WORKER_PATH), str(path), str(max_memory_bytes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as worker:
        try:
            yield from _request_rows(worker, sheet)
        except (EOFError, pickle.UnpicklingError, BrokenPipeError):
            raise InputError(
                f"it does not fit in the available memory, or in the limit of {max_memory_bytes >> 20:,} MB for a "
                "workbook of its size. The usual causes are a stray cell far from the table, and a long text that is "
                "repeated in many cells.",
                "Delete those cells (Ctrl+End selects the last cell), or save the sheet as CSV.",
            ) from None
        finally:
            worker.kill()


def _get_decompressed_size(path: Path) -> int:
    try:
        with zipfile.ZipFile(path) as archive:
            return max(validate_archive_size("the decompressed workbook", archive), path.stat().st_size)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError):  # An .xls file, or a file that calamine rejects.
        return path.stat().st_size


def _request_rows(worker: Any, sheet: str | None) -> Iterator[tuple[int, Sequence[Any]]]:
    """Perform the exchange that `workbook_worker.serve_workbook` describes."""

    def receive_message() -> Any:
        message = pickle.load(worker.stdout)
        if isinstance(message, str):
            raise InputError(f"it is not a readable workbook ({message}).", "Save it again, without a password.")
        return message

    is_visible = receive_message()
    if sheet is None:
        candidate_names = [name for name in is_visible if is_visible[name]]
    else:
        candidate_names = [name for name in is_visible if normalize_name(name) == normalize_name(sheet)]
    pickle.dump(candidate_names, worker.stdin)
    worker.stdin.close()
    nonempty_names = receive_message()
    hidden_names = [name for name in is_visible if not is_visible[name] and sheet is None]
    if len(nonempty_names) > 1 or not candidate_names or (hidden_names and not nonempty_names):
        raise InputError(f"it has the sheets {list(is_visible)}.", "Select one with {sheet}.", sheet="`sheet`")
    if hidden_names:
        warn_about_reading(f"Hidden sheets skipped: {hidden_names}.")
    while rows := receive_message():
        yield from rows
