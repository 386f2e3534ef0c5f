"""The files of a saved model, and the operations on them that need no torch. See docs/saved-format.md."""

__lazy_modules__ = ["safetensors"]

import hashlib
import json
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Unpack

from safetensors import SafetensorError, safe_open

from ..errors import ModelFolderError
from ..io.atomic import atomic_directory
from ..tree.labels import UndoStep
from ..tree.topic_tree import LABEL_FIELDS, TopicTree
from .repository import HubOptions, resolve_model_directory

logger = logging.getLogger(__name__)

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX_FILE = "model.safetensors.index.json"  # with shards, in place of `WEIGHTS_FILE`
SHARD_PATTERN = "model-*-of-*.safetensors"
BASE_LICENSE_FILE = "LICENSE-BASE-MODEL.txt"
TOKENIZER_FILE = "tokenizer.json"
GENERATION_CONFIG_FILE = "generation_config.json"
CARD_FILE = "README.md"
FALLBACK_CARD_FILE = "README.topicvae.md"
FINGERPRINTS_FILE = "fingerprints.safetensors"
ADAPTERS_FILE = "adapters.safetensors"
TREE_FILE = "topic_tree.json"
TREE_FORMAT_VERSION = 1
WEIGHTS_CHECKSUM_KEY = "topicvae_sha256"  # in the header's metadata; see models/checksum_topicvae.py
WEIGHTS_DIGEST_LENGTH = 12
REQUIRED_FILES = (CONFIG_FILE, WEIGHTS_FILE, TOKENIZER_FILE, "tokenizer_config.json")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What distinguishes the directories and the cards of the two architectures.

    Attributes:
        model_type: The `model_type` in the config.
        architecture: The paper's name for the model.
        task: The Hub's pipeline tag.
        required_files: The files without which the model cannot be loaded.
        estimator_file: The JSON file with the estimator's parameters and fitted attributes.
        entry_points: The class and the command that open the model, for error messages.
    """

    model_type: str
    architecture: str
    task: str
    required_files: tuple[str, ...]
    estimator_file: str
    entry_points: str


DCETM = ModelSpec(
    model_type="dcetm",
    architecture="dc-ETM",
    task="feature-extraction",
    required_files=REQUIRED_FILES,
    estimator_file="topic_model.json",
    entry_points="TopicModel or topicvae assign",
)
FETLM = ModelSpec(
    model_type="fetlm",
    architecture="FET-LM",
    task="text-generation",
    required_files=(*REQUIRED_FILES, GENERATION_CONFIG_FILE),
    estimator_file="topic_generator.json",
    entry_points="TopicGenerator or topicvae generate",
)
MODEL_SPECS = {spec.model_type: spec for spec in (DCETM, FETLM)}

_RETIRED_MODULES = """
bags_dcetm bounds_fetlm causal_fetlm checks_topicvae config_checks decoder_dcetm devices_topicvae discriminator_fetlm
drawing_fetlm encoder_dcetm encoder_fetlm generation_dcetm joining_topicvae keeping_topicvae latents_fetlm norm_topicvae
objective_dcetm output_fetlm positions_fetlm pretrained_topicvae refinement_dcetm resizing_fetlm topics_fetlm
weibull_dcetm
"""
# Every file that this or an earlier release saves, except README.md. A save deletes those that it does not write.
MODEL_FILES = frozenset(
    {
        *(name for spec in MODEL_SPECS.values() for name in (*spec.required_files, spec.estimator_file)),
        *(TREE_FILE, FINGERPRINTS_FILE, ADAPTERS_FILE, FALLBACK_CARD_FILE, WEIGHTS_INDEX_FILE, BASE_LICENSE_FILE),
        *(path.name for path in (Path(__file__).parents[1] / "models").glob("[!_]*.py")),
        *(f"{module}.py" for module in _RETIRED_MODULES.split()),
    }
)


def select_model_files(names: Iterable[str]) -> set[str]:
    """Return those of `names` that are in `MODEL_FILES`, or are shards that transformers saved."""
    return {name for name in names if name in MODEL_FILES or fnmatchcase(name, SHARD_PATTERN)}


def list_weights_files(directory: Path) -> list[str]:
    """Return the names of the files that should hold the weights: `WEIGHTS_FILE`, or else the indexed shards."""
    weight_map = read_json_object(directory / WEIGHTS_INDEX_FILE).get("weight_map")
    if (directory / WEIGHTS_FILE).exists() or not (weight_map and isinstance(weight_map, dict)):
        return [WEIGHTS_FILE]
    names = sorted(set(map(str, weight_map.values())))
    is_valid = all(fnmatchcase(name, SHARD_PATTERN) and Path(name).name == name for name in names)
    return names if is_valid else [WEIGHTS_FILE]


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if the file is missing or corrupt."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def read_model_type(directory: Path) -> str | None:
    """Return the `model_type` in the directory's config, or None if there is no readable config."""
    model_type = read_json_object(directory / CONFIG_FILE).get("model_type")
    return None if model_type is None else str(model_type)


def is_adapter_only(directory: Path) -> bool:
    """Return whether the directory's config is that of a generator that is saved without its base model."""
    return bool(read_json_object(directory / CONFIG_FILE).get("base_weights_omitted"))


def read_card(directory: Path) -> str | None:
    """Return the text of the directory's README.md, if it has one."""
    path = directory / CARD_FILE
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else None


def read_weights_digest(directory: Path) -> str | None:
    """Return a short digest that identifies the weights, without verifying them, or None if they are unreadable."""
    try:
        if (names := list_weights_files(directory)) != [WEIGHTS_FILE]:
            digests = "".join(compute_file_digest(directory / name) for name in names)
            return hashlib.sha256(digests.encode()).hexdigest()[:WEIGHTS_DIGEST_LENGTH]
        with safe_open(directory / WEIGHTS_FILE, "numpy") as weights:
            checksum = (weights.metadata() or {}).get(WEIGHTS_CHECKSUM_KEY)
        return (checksum or compute_file_digest(directory / WEIGHTS_FILE))[:WEIGHTS_DIGEST_LENGTH]
    except (OSError, SafetensorError):
        return None


def fetch_model_directory(source: str | os.PathLike[str], **hub_options: Unpack[HubOptions]) -> Path:
    """Return a local directory with the model `source`.

    If its `model_type` is not in `MODEL_SPECS`, only the config is downloaded.
    """
    directory = resolve_model_directory(source, [CONFIG_FILE], **hub_options)
    spec = MODEL_SPECS.get(read_model_type(directory) or "")
    if spec is None:
        return directory
    file_names = [*spec.required_files, spec.estimator_file, CARD_FILE, TREE_FILE, WEIGHTS_INDEX_FILE, SHARD_PATTERN]
    return resolve_model_directory(source, [*file_names, ADAPTERS_FILE], **hub_options)


def validate_output_directory(directory: Path, spec: ModelSpec, *, overwrite: bool = False) -> None:
    """Raise `ModelFolderError` if `directory` is not writable, or has another type of model and not `overwrite`."""
    existing_path = next(path for path in (directory, *directory.resolve().parents) if path.exists())
    if not existing_path.is_dir():
        raise ModelFolderError(
            f"{existing_path} is a file, so a model cannot be saved in {directory}.", "Pass the path of a directory."
        )
    if not os.access(existing_path, os.W_OK):
        raise ModelFolderError(f"{existing_path} is not writable.", "Choose another directory.")
    conflicts = sorted(name for name in MODEL_FILES if (directory / name).exists())
    model_type = read_model_type(directory)
    has_same_model_type = model_type == spec.model_type if model_type else spec.estimator_file in conflicts
    if conflicts and not has_same_model_type and not overwrite:
        content = f"a {model_type!r} model" if model_type else str(conflicts)
        raise ModelFolderError(
            f"Saving would overwrite {content} in {directory}, which is not a {spec.architecture} model.",
            "Choose another directory, or replace it with {overwrite}.",
            overwrite="`overwrite=True`",
        )


@contextmanager
def stage_model_files(directory: Path, obsolete_names: Collection[str] = ()) -> Iterator[Path]:
    """Yield a temporary directory as `atomic_directory` does, and raise `ModelFolderError` if writing fails."""
    try:
        with atomic_directory(directory, obsolete_names) as staging:
            yield staging
    except (OSError, SafetensorError) as error:
        raise ModelFolderError(
            f"Could not save to {directory} ({error}), so it is unchanged.",
            "Free some disk space, or choose another directory.",
        ) from error


def write_config_and_tree(
    config: Mapping[str, Any], tree: TopicTree, output_directory: Path, weights_directory: Path
) -> None:
    """Write `config` as transformers formats it, and the tree as `write_topic_tree` does."""
    (output_directory / CONFIG_FILE).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    write_topic_tree(tree, output_directory, weights_directory)


def write_topic_tree(tree: TopicTree, output_directory: Path, weights_directory: Path) -> None:
    """Write the tree beside the config in `output_directory`, with a checksum of the files that it derives from."""
    tree_data = asdict(tree)
    checksum = _compute_tree_checksum(tree_data, output_directory, weights_directory)
    data = {"format_version": TREE_FORMAT_VERSION, "checksum": checksum, **tree_data}
    (output_directory / TREE_FILE).write_text(json.dumps(data) + "\n", encoding="utf-8")


def read_topic_tree(directory: Path) -> TopicTree | None:
    """Return the saved tree, or None if it is missing, corrupt or stale, in which case the model must rebuild it.

    The tree is stale if other code, such as the `Trainer`, has overwritten the config, weights or tokenizer.
    """
    try:
        data = dict(json.loads((directory / TREE_FILE).read_bytes()))
        header = data.pop("format_version"), data.pop("checksum")
        if header == (TREE_FORMAT_VERSION, _compute_tree_checksum(data, directory, directory)):
            return TopicTree.from_dict(data)
        logger.info("%s does not match the model in %s.", TREE_FILE, directory)
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        logger.info("Cannot read %s in %s: %r.", TREE_FILE, directory, error)
    return None


def save_topic_names(tree: TopicTree, directory: Path, undo_step: UndoStep | None = None) -> None:
    """Atomically store the names, phrases, titles and descriptions of `tree` in a dc-ETM directory.

    If `undo_step` is given, it is appended to those of the estimator, so that `undo_edit` reverts this change.
    """
    config = json.loads((directory / CONFIG_FILE).read_bytes())
    config |= {config_field: dict(getattr(tree, name)) or None for name, config_field in LABEL_FIELDS.items()}
    with stage_model_files(directory) as temporary_directory:
        write_config_and_tree(config, tree, temporary_directory, directory)
        if undo_step is not None and (state := read_json_object(directory / DCETM.estimator_file)):
            state["undo_steps"] = [*(state.get("undo_steps") or ()), undo_step]
            (temporary_directory / DCETM.estimator_file).write_text(json.dumps(state) + "\n", encoding="utf-8")


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 digest of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _compute_tree_checksum(tree_data: dict[str, Any], config_directory: Path, weights_directory: Path) -> str:
    paths = [config_directory / CONFIG_FILE, weights_directory / WEIGHTS_FILE, weights_directory / TOKENIZER_FILE]
    content = json.dumps([tree_data, *map(compute_file_digest, paths)])
    return hashlib.sha256(content.encode()).hexdigest()
