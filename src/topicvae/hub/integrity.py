"""Checks of the saved files that the models' own loading does not cover."""

__lazy_modules__ = ["topicvae.models.configuration_fetlm"]

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ..models.configuration_fetlm import MAX_PASSAGE_TOKENS
from ..validation import MAX_SEED, validate_integer, validate_number
from .model_directory import CONFIG_FILE, WEIGHTS_CHECKSUM_KEY, list_weights_files, read_json_object

MAX_GENERATION_WIDTH = 1000  # beams, or sequences per prompt
MAX_RECORDED_COUNT = 10**12  # of texts or passages
ZEROED_TAIL_FRACTION = 0.05
_STATE_TYPES: dict[str, type] = {
    "preset": str,
    "settings": dict,
    "language_": str,
    "stop_words": list,
    "common_words_": list,
    "losses_": list,
    "validation_history_": list,
    "best_step_": int,
    "latent_use_": dict,
    "edits": list,
    "undo_steps": list,
    "fitted_names": dict,
    "card_weights": str,
    "base_directory_": str,
}


def validate_estimator_state(state: Mapping[str, Any]) -> None:
    """Raise `ValueError` if a field of the estimator's JSON file has the wrong type or is out of range."""
    for name, value in state.items():
        if value is None:
            continue
        if not isinstance(value, _STATE_TYPES.get(name, object)):
            raise ValueError(f"`{name}` has the wrong type: {reprlib.repr(value)}")
        if name.startswith("num_") and name.endswith("_"):
            validate_integer(name, value, 0, MAX_RECORDED_COUNT)
        elif name == "seed":
            validate_integer(name, value, 0, MAX_SEED)
        elif name == "undo_steps":
            for step in state[name]:
                validate_integer("edit_count", step["edit_count"], 0)
                if not all(isinstance(labels, dict) for labels in step["labels"].values()):
                    raise ValueError(f"`undo_steps` has malformed labels: {reprlib.repr(step)}")


def validate_generation_fields(fields: Mapping[str, Any], vocab_size: int) -> None:
    """Raise `ValueError` if a size, count or token id in generation_config.json is out of range."""
    for name, value in fields.items():
        if value is None:
            continue
        if name.endswith(("_token_id", "suppress_tokens")):
            for token_id in value if isinstance(value, list) else [value]:
                validate_integer(name, token_id, 0, vocab_size - 1)
        elif name.endswith(("_length", "_tokens", "_size", "_len")):
            validate_integer(name, value, 0, 2 * MAX_PASSAGE_TOKENS)  # a prompt and its continuation
        elif name.startswith("num_"):
            validate_integer(name, value, 1, MAX_GENERATION_WIDTH)
        elif name in ("temperature", "min_p"):
            validate_number(name, value, 0)


def validate_weights_without_checksum(directory: Path, saved_digest: str | None, actual_digest: str | None) -> None:
    """Raise `ValueError` if weights of an earlier release, which have no checksum in their header, are corrupt.

    They differ from the `saved_digest` of the estimator's file also if transformers has overwritten them. But it
    writes no float16 tensor for a float32 model, and no trained model ends in a long run of zeros.
    """
    path = directory / list_weights_files(directory)[-1]
    with safe_open(path, "numpy") as weights:
        if WEIGHTS_CHECKSUM_KEY in (weights.metadata() or {}) or saved_digest == actual_digest:
            return
        has_half_tensors = any(weights.get_slice(name).get_dtype() == "F16" for name in weights.keys())  # noqa: SIM118
    if saved_digest and has_half_tensors and read_json_object(directory / CONFIG_FILE).get("dtype") == "float32":
        raise ValueError("it is corrupt, because it differs from the digest that was saved with it")
    with path.open("rb") as file:
        file.seek(-int(ZEROED_TAIL_FRACTION * path.stat().st_size), os.SEEK_END)
        if not file.read().strip(b"\0"):
            raise ValueError("it is corrupt, because its end is filled with zeros")
