"""Atomic writes: if writing fails, the previous files remain unchanged."""

__lazy_modules__ = ["filelock"]
import os
import shutil
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_TEMPORARY_PREFIX = ".topicvae-"
_LOCK_FILE = ".topicvae.lock"
_TRANSACTION_DIRECTORY = ".topicvae-save"


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the `with` block succeeds.

    Missing parent directories are created, and an existing file's permissions are preserved.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{_generate_temporary_name()}-{_hash_file_name(path)}")
    try:
        yield temporary_path
        _flush_to_disk(temporary_path)
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(path: Path) -> None:
    """Remove the temporary files that `atomic_file(path)` left behind in a killed process."""
    path = path.resolve()
    for temporary_path in path.parent.glob(f"{_TEMPORARY_PREFIX}*-{_hash_file_name(path)}"):
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Exclude other writers from the directory `path`, waiting for them if necessary.

    Hold the lock from reading a model until saving it again. It is reentrant within a thread, and the operating
    system releases it if the process dies. If `path` is not a directory, nothing is locked.
    """
    if not path.is_dir():
        yield
        return
    lock_path = path.resolve() / _LOCK_FILE
    with FileLock(lock_path, is_singleton=True) as lock:
        try:
            yield
        finally:
            if lock.lock_counter == 1:
                with suppress(OSError):  # Windows cannot delete an open file
                    lock_path.unlink()  # filelock retries if it has locked a deleted file


@contextmanager
def atomic_directory(path: Path, obsolete_names: Collection[str] = ()) -> Iterator[Path]:
    """Yield a temporary directory whose files all move into `path` if the `with` block succeeds.

    Files in `path` with the same names are replaced, those in `obsolete_names` are deleted, and the others are
    preserved. Even if the process is killed, `path` shows either all old or all new files, provided that the file
    system supports symbolic and hard links.
    """
    path = path.resolve()
    if not path.is_dir():
        temporary_directory = path.parent / _generate_temporary_name()
        temporary_directory.mkdir(parents=True)
        try:
            yield temporary_directory
            for new_file in temporary_directory.iterdir():
                _flush_to_disk(new_file)
            temporary_directory.rename(path)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
        return
    with lock_directory(path):
        _finish_transaction(path)  # that of a killed process
        new_directory = path / _TRANSACTION_DIRECTORY / "new"
        try:
            new_directory.mkdir(parents=True)
            yield new_directory
            names = {name for name in obsolete_names if (path / name).is_file()}
            for new_file in new_directory.iterdir():
                names.add(new_file.name)
                _flush_to_disk(new_file)
                if (path / new_file.name).exists():
                    shutil.copymode(path / new_file.name, new_file)
            _commit_transaction(path, sorted(names))
        finally:
            _finish_transaction(path)


def _commit_transaction(directory: Path, names: list[str]) -> None:
    """Turn each file into a link to its old version through `current`, then point `current` at the new versions.

    Only that last rename changes what a reader sees. A link to a version that does not exist reads as a missing file.
    """
    transaction = directory / _TRANSACTION_DIRECTORY
    try:
        for subdirectory in ("old", "links"):
            (transaction / subdirectory).mkdir()
        (transaction / "current").symlink_to("old", target_is_directory=True)
        (transaction / "next").symlink_to("new", target_is_directory=True)
        for name in names:
            (transaction / "links" / name).symlink_to(_get_link_target(name))
            if (directory / name).exists():
                (transaction / "old" / name).hardlink_to((directory / name).resolve())
    except OSError:  # FAT, many network mounts, and Windows without the privilege to create links
        _move_files(directory, names)
        return
    for name in names:
        (transaction / "links" / name).replace(directory / name)
    (transaction / "next").replace(transaction / "current")


def _finish_transaction(directory: Path) -> None:
    """Replace each link of a transaction by the file that it points to, and delete the transaction's directory."""
    for path in sorted(directory.iterdir()):
        if path.is_symlink() and path.readlink() == _get_link_target(path.name):
            if path.exists():
                path.resolve().replace(path)
            else:
                path.unlink()
    shutil.rmtree(directory / _TRANSACTION_DIRECTORY, ignore_errors=True)


def _get_link_target(name: str) -> Path:
    return Path(_TRANSACTION_DIRECTORY, "current", name)


def _move_files(directory: Path, names: list[str]) -> None:
    """Commit a transaction without links, and roll back on failure.

    All old versions are moved to a backup first, so that `directory` never mixes old and new files.
    """
    backup_directory = directory / f"{_generate_temporary_name()}-previous"
    backup_directory.mkdir()
    destinations: list[Path] = []
    try:
        for name in names:
            if (directory / name).exists():
                (directory / name).replace(backup_directory / name)
        for new_file in sorted((directory / _TRANSACTION_DIRECTORY / "new").iterdir()):
            destinations.append(directory / new_file.name)
            new_file.replace(directory / new_file.name)
    except BaseException:
        for destination in destinations:
            destination.unlink(missing_ok=True)
        for old_file in backup_directory.iterdir():
            old_file.replace(directory / old_file.name)
        backup_directory.rmdir()
        raise
    shutil.rmtree(backup_directory)


def _generate_temporary_name() -> str:
    return _TEMPORARY_PREFIX + os.urandom(6).hex()


def _hash_file_name(path: Path) -> str:
    """Return a fixed-length tag for the name of `path`, which may itself be too long to extend."""
    return f"{zlib.crc32(os.fsencode(path.name)):08x}"


def _flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
