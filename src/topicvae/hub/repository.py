"""Downloading from the Hugging Face Hub."""

__lazy_modules__ = ["huggingface_hub"]

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict, Unpack

from huggingface_hub import constants, errors, snapshot_download

from ..errors import InputError, ModelFolderError
from ..validation import is_repo_id

_LEGACY_NAME_PATTERN = re.compile(r"\w[\w.-]*", re.ASCII)


class HubOptions(TypedDict, total=False):
    """Download arguments, with the same meanings as in `transformers.PreTrainedModel.from_pretrained`."""

    revision: str | None
    token: str | bool | None
    cache_dir: str | Path | None
    local_files_only: bool
    subfolder: str


def resolve_model_directory(
    source: str | os.PathLike[str],
    file_patterns: Sequence[str],
    *,
    allow_legacy_name: bool = False,
    **hub_options: Unpack[HubOptions],
) -> Path:
    """Return `source` if it is a directory. Otherwise, download that repository and return its cached snapshot.

    Args:
        source: A directory, `org/name` or `org/name@revision`.
        file_patterns: Glob patterns of the files to download.
        allow_legacy_name: Whether `source` may be a Hub name without an organization, such as `gpt2`.
        **hub_options: See `HubOptions`.

    Raises:
        ModelFolderError: If there is no such directory and the download fails.
        InputError: If an option is unknown or invalid.
    """
    if unknown_names := sorted(hub_options.keys() - HubOptions.__optional_keys__):
        raise InputError(f"Unknown arguments {unknown_names}.", f"Use any of {sorted(HubOptions.__optional_keys__)}.")
    download_options: dict[str, Any] = dict(hub_options)
    subfolder = PurePosixPath(download_options.pop("subfolder", None) or "")
    if subfolder.is_absolute() or ".." in subfolder.parts:
        raise InputError(f"`subfolder` must be a relative path inside the model's directory, got {str(subfolder)!r}.")
    directory = Path(source).expanduser()
    if directory.is_dir():
        return _validate_subfolder(directory, subfolder, source)
    repo_id, _, revision = source.partition("@") if isinstance(source, str) else ("", "", "")
    is_legacy_name = allow_legacy_name and _LEGACY_NAME_PATTERN.fullmatch(repo_id) and not directory.exists()
    if not (is_legacy_name or is_repo_id(repo_id)):
        raise ModelFolderError(f"There is no model directory {source}.", "Pass the directory of a saved model.")
    download_options["revision"] = hub_options.get("revision") or revision or None
    patterns = [str(subfolder / pattern) for pattern in file_patterns]
    try:
        # One file is most of a model, so a single worker, which reuses one connection, is as fast as several.
        directory = Path(snapshot_download(repo_id, allow_patterns=patterns, max_workers=1, **download_options))
    except errors.GatedRepoError as error:  # a subclass of RepositoryNotFoundError
        raise ModelFolderError(
            f"{repo_id} is gated, and you have no access to it.",
            f"Request access at {constants.ENDPOINT}/{repo_id}, and run `hf auth login`.",
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelFolderError(
            f"{repo_id} has no revision {download_options['revision']}.", "Pass a branch, a tag or a commit hash."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise ModelFolderError(
            f"There is no model directory {repo_id}, and the Hub has no such repository that you may read.",
            "Check the name. For a private repository, run `hf auth login`.",
        ) from error
    except Exception as error:  # huggingface_hub also raises the exceptions of its HTTP library
        if isinstance(error, OSError) and error.filename:
            raise ModelFolderError(
                f"Cannot cache {repo_id} at {error.filename} ({error.strerror}).",
                "Set `cache_dir` or HF_HOME to a writable directory with free space.",
            ) from error
        raise ModelFolderError(
            f"{repo_id} is neither a directory nor in the cache, and the download failed ({type(error).__name__}).",
            "Check the name, the connection and HF_HUB_OFFLINE.",
        ) from error
    return _validate_subfolder(directory, subfolder, source)


def _validate_subfolder(directory: Path, subfolder: PurePosixPath, source: str | os.PathLike[str]) -> Path:
    if subfolder.parts and not (directory / subfolder).is_dir():
        raise ModelFolderError(f"{source} has no model in {str(subfolder)!r}.", "Check `subfolder`.")
    return directory / subfolder
