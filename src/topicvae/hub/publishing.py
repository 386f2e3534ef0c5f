"""Uploading a model directory to the Hugging Face Hub, without loss of the repository's other content."""

__lazy_modules__ = ["huggingface_hub"]

import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token

from ..errors import HubError, InputError
from .card_merging import compute_card_digests, merge_cards
from .model_directory import (
    CARD_FILE,
    CONFIG_FILE,
    MODEL_FILES,
    MODEL_SPECS,
    ModelSpec,
    read_card,
    read_json_object,
    read_model_type,
    select_model_files,
)

logger = logging.getLogger(__name__)

_AUTHORIZATION_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".joblib")


@dataclass(frozen=True, kw_only=True)
class _Snapshot:
    """The commit on which a push builds. For a branch that does not exist yet, it is the head of `main`.

    Attributes:
        commit_hash: The hash of the commit.
        file_names: The paths of its files.
        is_private: The visibility of the repository.
        is_new_branch: Whether the branch must be created.
    """

    commit_hash: str | None
    file_names: frozenset[str]
    is_private: bool
    is_new_branch: bool


def prepare_repo(
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | None = None,
    model_type: str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
) -> str:
    """Create a model repository unless it exists, and check that a model may be pushed to it.

    Call this before training, so that a missing token does not surface only at the final push.

    Args:
        repo_id: `org/name`, or `name` for the token's own namespace.
        private: A new repository is private unless this is False. True also rejects an existing public repository.
            The visibility of an existing repository is never changed.
        token: A Hub token. By default, the one from `hf auth login` or `HF_TOKEN`.
        model_type: "dcetm" or "fetlm", the architecture that will be pushed. By default, either is accepted.
        revision: The branch that will be pushed to.
        create_pr: Whether the push will be a pull request, which needs no write access.

    Returns:
        The repository's id, including its namespace.

    Raises:
        HubError: If there is no token, the token may not write, the repository contains a model of another
            architecture, or `private` is true and the repository is public.
    """
    if model_type not in (None, *MODEL_SPECS):
        raise InputError(f"`model_type` must be one of {list(MODEL_SPECS)} or None, got {model_type!r}.")
    if not (isinstance(token, str) and token) and not get_token():
        raise HubError(f"Pushing to {repo_id} needs a Hugging Face token.", "Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi(token=token)
    with _translate_push_errors(repo_id):
        repo_id = api.create_repo(repo_id, private=private is not False, exist_ok=True).repo_id
        try:
            if not create_pr:
                api.auth_check(repo_id, write=True)  # `create_repo` accepts a read-only token if the repository exists
        except errors.HfHubHTTPError as error:
            if error.response.status_code in _AUTHORIZATION_STATUSES:
                raise
        snapshot = _fetch_snapshot(api, repo_id, revision, model_type)
    if private and not snapshot.is_private:
        raise HubError(f"{repo_id} exists and is public.", "Make it private on the Hub, or choose another name.")
    return repo_id


def upload_model(
    spec: ModelSpec,
    directory: Path,
    generated_card: str | None,
    repo_id: str,
    *,
    revision: str | None,
    commit_message: str,
    token: str | None,
    create_pr: bool,
) -> str:
    """Replace the model in a repository in one commit, and print the repository's visibility to stderr.

    The commit keeps the edits of the repository's card, and deletes the files of the previous model that the new
    one lacks. It fails if another commit precedes it.

    Args:
        spec: The architecture.
        directory: A saved model without other files.
        generated_card: If the user has edited the card in `directory`, that card without the edits.
        repo_id: The result of `prepare_repo`.
        revision: The branch, which is created if needed.
        commit_message: The message of the commit.
        token: A Hub token.
        create_pr: Whether to propose the commit as a pull request against `revision`.

    Returns:
        The URL of the commit.

    Raises:
        HubError: If the upload fails.
    """
    api = HfApi(token=token)
    logger.info("Uploading the model to %s.", repo_id)
    files: dict[str, Path | bytes] = {path.name: path for path in sorted(directory.iterdir())}
    card = read_card(directory) or ""
    with _translate_push_errors(repo_id):
        digests = {"generated": compute_card_digests(generated_card or card), "pushed": compute_card_digests(card)}
        state = read_json_object(directory / spec.estimator_file) | {"card_digests": digests}
        files[spec.estimator_file] = f"{json.dumps(state)}\n".encode()
        snapshot = _fetch_snapshot(api, repo_id, revision, spec.model_type)
        with _download_files(api, repo_id, snapshot, CARD_FILE, spec.estimator_file) as remote_directory:
            # A locally edited card supersedes the local edits of the last push. A generated card leaves them in place.
            previous_digests = read_json_object(remote_directory / spec.estimator_file).get("card_digests", {})
            base_digests = previous_digests.get("pushed" if generated_card else "generated")
            files[CARD_FILE] = merge_cards(read_card(remote_directory), card, base_digests).encode()
        if revision and snapshot.is_new_branch:
            api.create_branch(repo_id, branch=revision, revision=snapshot.commit_hash, exist_ok=True)
        # `HfApi.upload_folder` splits a slow upload into several commits, between which the model is inconsistent.
        operations: list[Any] = [CommitOperationAdd(name, content) for name, content in files.items()]
        operations += map(CommitOperationDelete, sorted(select_model_files(snapshot.file_names) - files.keys()))
        commit_url = api.create_commit(
            repo_id,
            operations,
            commit_message=commit_message,
            revision=revision,
            parent_commit=snapshot.commit_hash,
            create_pr=create_pr,
        )
    visibility = "private. To publish it, change its settings on the Hub" if snapshot.is_private else "public"
    print(f"{repo_id} is {visibility}.", file=sys.stderr)
    if create_pr:
        print(f"The model is in the pull request {commit_url.pr_url}.", file=sys.stderr)
    return commit_url


def _fetch_snapshot(api: HfApi, repo_id: str, revision: str | None, model_type: str | None) -> _Snapshot:
    """Describe the head of `revision`, or raise `HubError` if it contains a model that is not of `model_type`."""
    info = None
    with suppress(errors.RevisionNotFoundError):
        info = api.model_info(repo_id, revision=revision)
    is_new_branch = info is None and not str(revision).startswith("refs/pr/")
    info = info or api.model_info(repo_id)
    snapshot = _Snapshot(
        commit_hash=info.sha,
        file_names=frozenset(sibling.rfilename for sibling in info.siblings or ()),
        is_private=bool(info.private),
        is_new_branch=is_new_branch,
    )
    with _download_files(api, repo_id, snapshot, CONFIG_FILE) as directory:
        remote_type = read_model_type(directory)
    model_files = sorted(
        name for name in snapshot.file_names if name in MODEL_FILES or name.endswith(_WEIGHTS_SUFFIXES)
    )
    if model_files and remote_type not in ([model_type] if model_type else MODEL_SPECS):
        content = f"a {remote_type!r} model" if remote_type else f"another model's files, such as {model_files[0]}"
        raise HubError(f"{repo_id} contains {content}, so nothing is pushed to it.", "Choose another repository.")
    return snapshot


@contextmanager
def _download_files(api: HfApi, repo_id: str, snapshot: _Snapshot, *file_names: str) -> Iterator[Path]:
    """Yield a temporary directory with those of `file_names` that `snapshot` has."""
    with tempfile.TemporaryDirectory() as directory:
        for name in snapshot.file_names.intersection(file_names):
            api.hf_hub_download(repo_id, name, revision=snapshot.commit_hash, local_dir=directory)
        yield Path(directory)


@contextmanager
def _translate_push_errors(repo_id: str) -> Iterator[None]:
    """Convert the client's exceptions to `HubError`, without their messages where those may contain a signed URL."""
    try:
        yield
    except HubError:
        raise
    except Exception as error:
        # huggingface_hub raises the exceptions of its HTTP library, and wraps some in a RuntimeError.
        cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
        reason, remedy = _describe_push_error(cause)
        raise HubError(f"Could not push to {repo_id}: {reason}.", remedy) from error


def _describe_push_error(error: BaseException) -> tuple[str, str]:
    """Return the reason for a failed push and its remedy."""
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        reply = " ".join(f"{status} {error.server_message or error.response.reason_phrase}".split())
        if status in _AUTHORIZATION_STATUSES:
            return f"the Hub refused ({reply})", "Run `hf auth login` with a token that has write access."
        if status == HTTPStatus.PRECONDITION_FAILED:
            return "another commit was made during the upload", "Push again, which keeps its edits of the card."
        return f"the Hub answered {reply.rstrip('.')}", "Correct that, or try again later."
    if isinstance(error, ValueError):  # a malformed repository id, or card metadata that the Hub rejects
        return " ".join(str(error).split()).rstrip("."), ""
    return f"the connection failed ({type(error).__name__})", "Check the connection and HF_HUB_OFFLINE."
