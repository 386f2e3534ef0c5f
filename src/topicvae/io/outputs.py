"""Protection of existing files from a command's `--out`.

Each write records the command and the content's digest in the Hugging Face assets cache. A file without a matching
record belongs to the user, so a lost or unwritable cache causes a refusal and never a loss of data.
"""

__lazy_modules__ = ["huggingface_hub"]
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import constants

from ..errors import InputError, TopicVaeError
from .atomic import atomic_file


class OutputFile:
    """The destination of a command. Construct it before the work starts, since the constructor validates it.

    Args:
        path: The file to write.
        kind: The command's name, such as "assign". A command replaces only its own earlier output.
        overwrite: Whether to replace any existing file other than an input.
        inputs: The command's data sources, which are never replaced. They need not be local paths.

    Raises:
        InputError: If `path` is an input, or is not an unedited output of `kind` and `overwrite` is false.

    Example:
        >>> output = OutputFile(Path("rows.csv"), "assign", overwrite=False, inputs=["reviews.csv"])
        >>> with output.replace() as temporary_path:
        ...     write_table(temporary_path, columns)
    """

    def __init__(self, path: Path, kind: str, overwrite: bool, inputs: Iterable[str | Path] = ()) -> None:
        self.path, self.kind, self.overwrite = path, kind, overwrite
        self._input_paths = [Path(source).expanduser() for source in inputs]
        path_digest = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
        self._record_path = Path(constants.HF_ASSETS_CACHE, "topicvae", "outputs", path_digest)
        self._validate()

    @contextmanager
    def replace(self) -> Iterator[Path]:
        """Yield a temporary path with the same file name, then validate `path` again and replace it atomically."""
        try:
            with (
                atomic_file(self.path) as final_path,
                TemporaryDirectory(prefix=final_path.name, dir=final_path.parent) as directory,
            ):
                temporary_path = Path(directory, self.path.name)
                yield temporary_path
                record = self._compute_record(temporary_path)
                temporary_path.replace(final_path)
                self._validate()
        except TopicVaeError:
            raise
        except OSError as error:
            raise InputError(
                f"Cannot write {self.path} ({error.strerror or error}).",
                "Check the free space and the permissions, and close any program that has the file open.",
            ) from error
        with suppress(OSError), atomic_file(self._record_path) as temporary_record_path:
            temporary_record_path.write_bytes(record)

    def _validate(self) -> None:
        if not self.path.exists():
            return
        for input_path in self._input_paths:
            if input_path.exists() and self.path.samefile(input_path):
                raise InputError(f"{self.path} would overwrite the input, {input_path}.", "Choose another file name.")
        if not self.path.is_file():
            raise InputError(f"{self.path} is not a regular file.", "Choose another file name.")
        if self.overwrite or self.path.stat().st_size == 0:
            return
        with suppress(OSError):
            if self._record_path.read_bytes() == self._compute_record(self.path):
                return
        raise InputError(
            f"{self.path} exists, and is not an unedited output of `topicvae {self.kind}`.",
            "Choose another file name, or replace it with {overwrite}.",
            overwrite="`overwrite=True`",
        )

    def _compute_record(self, path: Path) -> bytes:
        with path.open("rb") as file:
            return f"{self.kind} {hashlib.file_digest(file, 'sha256').hexdigest()}".encode()
