"""What a user has changed in a saved model since its training, so that no command replaces that by accident."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import ModelFolderError
from .model_directory import (
    CONFIG_FILE,
    MODEL_SPECS,
    ModelSpec,
    list_weights_files,
    read_json_object,
    read_model_type,
    read_weights_digest,
    validate_output_directory,
)

UPDATE = "update"
FINE_TUNING = "fine-tuning"
_EDIT_DESCRIPTIONS = {
    UPDATE: "the words and topics that an update added",
    FINE_TUNING: "fine-tuned weights",
}
_PRESET_FEATURE_SIZES = (48, 64, 128)  # of the releases that recorded no edits

# The `type` of an operation that changed the weights, and the digest of the `source_weights` that it was applied to.
type Edit = dict[str, str | None]


def get_edits(config: Mapping[str, Any], state: Mapping[str, Any], weights_digest: str | None) -> list[Edit]:
    """Return the operations that have changed a model's weights since `fit`, oldest first.

    Args:
        config: The content of config.json.
        state: The content of the estimator's JSON file, which is empty if transformers saved the model.
        weights_digest: The result of `read_weights_digest`.
    """
    edits: list[Edit] = list(state.get("edits") or ())
    # In a model without that record, an update shows as one more encoder feature for each new topic.
    fitted_feature_sizes = (*_PRESET_FEATURE_SIZES, None, (state.get("settings") or {}).get("feature_size"))
    if state and "edits" not in state and config.get("feature_size") not in fitted_feature_sizes:
        edits.append({"type": UPDATE, "source_weights": None})
    if weights_digest and (not state or state.get("card_weights") not in (None, weights_digest)):
        edits.append({"type": FINE_TUNING, "source_weights": state.get("card_weights")})
    return edits


def get_fitted_names(state: Mapping[str, Any]) -> dict[str, str]:
    """Return the topic names that `fit` took from labels and seed words. Older models record only the latter."""
    seed_words = state.get("seed_words")
    seed_names = {f"0.{topic}": name for topic, name in enumerate(seed_words)} if isinstance(seed_words, dict) else {}
    return dict(state.get("fitted_names", seed_names) or {})


def find_user_edits(directory: Path, update_source: Path | None = None) -> list[str]:
    """Describe what would be lost if the model in `directory` were replaced.

    Args:
        directory: The output directory, which need not contain a model.
        update_source: The model that is being updated, or None if the replacement is newly trained.
    """
    spec = MODEL_SPECS.get(read_model_type(directory) or "")
    if spec is None or not (directory / list_weights_files(directory)[0]).exists():
        return []
    config, state = read_json_object(directory / CONFIG_FILE), read_json_object(directory / spec.estimator_file)
    weights_digest = read_weights_digest(directory)
    try:
        edits = get_edits(config, state, weights_digest)
        if update_source is None:
            retained_config: dict[str, Any] = {"topic_names": get_fitted_names(state)}
        else:
            retained_config = read_json_object(update_source / CONFIG_FILE)
            source_digest = read_weights_digest(update_source)
            update_indices = [
                index for index, edit in enumerate(edits) if edit == {"type": UPDATE, "source_weights": source_digest}
            ]
            if not update_indices and weights_digest != source_digest:
                return ["a model that is not an update of this one"]
            edits = edits[update_indices[0] + 1 :] if update_indices else []
        retained_edits = retained_config.get("edits") or ()
        tree_edit_types = {str(edit["type"]) for edit in config.get("edits") or () if edit not in retained_edits}
        descriptions = [_EDIT_DESCRIPTIONS.get(str(edit["type"]), f"a {edit['type']} of topics") for edit in edits]
        names, titles = (
            [
                name
                for key, name in (config.get(field) or {}).items()
                if (retained_config.get(field) or {}).get(key) != name
            ]
            for field in ("topic_names", "topic_titles")
        )
    except (AttributeError, LookupError, TypeError, ValueError):
        return ["a model whose record of edits is malformed"]
    if tree_edit_types:
        descriptions.append(f"edits of the tree ({', '.join(sorted(tree_edit_types))})")
    if titles:
        descriptions.append("the titles that a language model wrote")
    if names:
        descriptions.insert(0, f"the topic names {reprlib.Repr(maxstring=60).repr(names)}")
    return list(dict.fromkeys(descriptions))


def validate_replacement(
    directory: Path, spec: ModelSpec, *, overwrite: bool, update_source: Path | None = None
) -> None:
    """Raise `ModelFolderError` if `directory` is not writable, or if replacing its model needs `overwrite`."""
    validate_output_directory(directory, spec, overwrite=overwrite)
    if not overwrite and (descriptions := find_user_edits(directory, update_source)):
        raise ModelFolderError(
            f"Saving to {directory} would discard {' and '.join(descriptions)}.",
            "Choose another directory, or replace it with {overwrite}.",
            overwrite="`overwrite=True`",
        )
