"""Validation and path handling that the configs of both models share."""

from __future__ import annotations

__lazy_modules__ = ["transformers"]

import math
import re
from collections.abc import Mapping, Sequence
from inspect import get_annotations
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from transformers import PreTrainedConfig

MAX_SIZE = 2**31 - 1  # of any integer field. A checkpoint's sizes are also compared with its weights file.
MAX_MODULE_COUNT = 1024
MAX_LIST_VALUE = 2**20
# transformers creates a Python object for each unit that these fields count, even on the meta device.
_MODULE_COUNT_PATTERN = re.compile(r"(?:^|_)(?:layers?|labels|experts|blocks)$")


def validate_config_fields(
    config: PreTrainedConfig,
    format_version: int,
    choices: Mapping[str, Sequence[str]],
    positive: Sequence[str],
    not_negative: Sequence[str],
    maxima: Mapping[str, int],
) -> None:
    """Check the format version of `config` and the values of its fields.

    Args:
        config: The config to check.
        format_version: The newest format version that this release can read.
        choices: The allowed values, by field name.
        positive: The names of the fields that must be greater than 0.
        not_negative: The names of the fields that must be at least 0.
        maxima: The upper bounds that are below `MAX_SIZE`, by field name.

    Raises:
        ValueError: For the first field that is invalid.
    """
    if config.format_version > format_version:
        raise ValueError(
            f"This model has format version {config.format_version}, but this release of topicvae reads up to "
            f"{format_version}. Upgrade topicvae."
        )
    for name, allowed_values in choices.items():
        if getattr(config, name) not in allowed_values:
            raise ValueError(f"`{name}` must be one of {allowed_values}, got {getattr(config, name)!r}.")
    # The negated comparisons also reject NaN.
    for name in positive:
        if not getattr(config, name) > 0:
            raise ValueError(f"`{name}` must be positive, got {getattr(config, name)}.")
    for name in not_negative:
        if not getattr(config, name) >= 0:
            raise ValueError(f"`{name}` must be non-negative, got {getattr(config, name)}.")
    for name in get_annotations(type(config)):
        value, maximum = getattr(config, name), maxima.get(name, MAX_SIZE)
        if isinstance(value, int | float) and not -math.inf < value <= maximum:
            raise ValueError(f"`{name}` must be finite and at most {maximum:,}, got {value}.")


def validate_nested_counts(name: str, value: Any, is_list_item: bool = False) -> None:
    """Raise `ValueError` for a huge number of layers or labels anywhere in `value`, which transformers interprets."""
    if isinstance(value, dict):
        for key, item in value.items():
            validate_nested_counts(str(key), item)
    elif isinstance(value, list | tuple):
        for item in value:
            validate_nested_counts(name, item, is_list_item=True)
    elif isinstance(value, int):
        maximum = MAX_MODULE_COUNT if _MODULE_COUNT_PATTERN.search(name) else MAX_LIST_VALUE if is_list_item else value
        if value > maximum:
            raise ValueError(f"`{name}` must be at most {maximum:,}, got {value:,}.")


def validate_weights_file(config: PreTrainedConfig) -> None:
    """Reject the field `transformers_weights`: transformers would load the file that it names, even a pickle."""
    if getattr(config, "transformers_weights", None):
        raise ValueError("The config names other weights than model.safetensors. Remove transformers_weights from it.")


def create_mismatch_error(key: str) -> ValueError:
    """Describe a weight `key` that is missing, unexpected, or has another shape than the config implies."""
    return ValueError(f"The weights file does not match config.json at {key}. Use both files from the same checkpoint.")


def strip_local_path(model_name: str) -> str:
    """Return the last component of an absolute path of any platform, and a Hub id unchanged."""
    paths = (PurePosixPath(model_name), PureWindowsPath(model_name))
    return next((path.name for path in paths if path.is_absolute()), model_name)
