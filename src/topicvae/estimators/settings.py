"""Parsing and validation of settings, and their division between a model config and training settings."""

import ast
import reprlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from inspect import get_annotations
from numbers import Integral, Real
from types import NoneType
from typing import Any, get_args, get_origin

import numpy as np
from huggingface_hub.errors import StrictDataclassError

from ..errors import InputError

# Config fields that follow from the corpus, the tokenizer, the base model or an estimator parameter.
_DERIVED_FIELDS = {"vocab_size", "bag_size", "num_topics", "topic_names", "vocabulary_digest", "format_version"}
_DERIVED_FIELDS |= {"topic_phrases", "topic_titles", "topic_descriptions", "edits", "topic_ids"}
_DERIVED_FIELDS |= {"pretrained_size", "embedding_model", "static_embeddings", "parents"}
_DERIVED_FIELDS |= {"token_count", "phrase_count", "mask_count", "prototype_count", "stop_word_digests"}
_KEYWORD_VALUES = {"true": True, "false": False, "none": None, "null": None}
_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    NoneType: "None",
    tuple: "a pair of numbers",
}


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse the values of the command-line option `--set` into an estimator's `settings`.

    `fit` validates the names, types and ranges.

    Args:
        assignments: Strings of the form `NAME=VALUE`. A value is a number, `true`, `false`, `none`, numbers that
            commas separate, or else a string. The last value of a repeated name applies.

    Returns:
        The value of each name.

    Raises:
        InputError: If an assignment has no `=`.

    Example:
        >>> parse_settings(["learning_rate=1e-3", "betas=0.9,0.99", "decoupled=true", "variant=beta"])
        {'learning_rate': 0.001, 'betas': (0.9, 0.99), 'decoupled': True, 'variant': 'beta'}
    """
    settings = {}
    for assignment in assignments:
        name, separator, value = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise InputError(f"The setting {assignment!r} is not of the form NAME=VALUE, such as max_steps=200.")
        try:
            parsed_value = ast.literal_eval(value)
        except (ValueError, TypeError, SyntaxError):
            parsed_value = _KEYWORD_VALUES.get(value.lower(), value)
        settings[name.replace("-", "_")] = parsed_value
    return settings


def get_setting_types(config_class: type, *settings_classes: type) -> dict[str, Any]:
    """Return the annotation of each field of the classes that an estimator's `settings` may override."""
    config_types = {
        name: annotation
        for name, annotation in get_annotations(config_class).items()
        if name not in _DERIVED_FIELDS and not name.startswith("base_") and not name.endswith("_token_id")
    }
    return config_types | {field.name: field.type for cls in settings_classes for field in fields(cls)}


def validate_preset(
    preset: str, preset_names: Collection[str], settings: Mapping[str, Any], setting_types: Mapping[str, Any]
) -> None:
    """Raise `InputError` if `preset` or a key of `settings` is unknown, or a value has the wrong type."""
    if preset not in preset_names:
        raise InputError(f"There is no preset {preset!r}.", f"Use one of {list(preset_names)}.")
    if unknown_names := sorted(settings.keys() - setting_types.keys()):
        matches = [match for name in unknown_names for match in get_close_matches(str(name), setting_types, n=1)]
        suggestion = f"Did you mean {', '.join(matches)}? " if matches else ""
        raise InputError(
            f"Unknown settings {unknown_names}.", f"{suggestion}Use any of: {', '.join(sorted(setting_types))}."
        )
    for name, value in settings.items():
        annotation = setting_types[name]
        types = [tuple] if get_origin(annotation) is tuple else get_args(annotation) or [annotation]
        if not any(_has_type(value, expected_type) for expected_type in types):
            descriptions = [_TYPE_DESCRIPTIONS[entry] for entry in types if entry is not int or float not in types]
            raise InputError(f"`{name}` must be {' or '.join(descriptions)}, got {reprlib.repr(value)}.")


def _has_type(value: Any, expected_type: type) -> bool:
    if expected_type is tuple:
        return isinstance(value, tuple | list) and len(value) == 2 and all(_has_type(item, float) for item in value)
    if expected_type in (int, float):
        return isinstance(value, Integral if expected_type is int else Real) and not isinstance(value, bool)
    return isinstance(value, (bool, np.bool) if expected_type is bool else expected_type)


def build_configs[Config, Training](
    config_class: type[Config], training_class: type[Training], settings: Mapping[str, Any], **derived_fields: Any
) -> tuple[Config, Training]:
    """Instantiate both classes, passing each of `settings` to the class that declares it.

    Args:
        config_class: The model's config class.
        training_class: The dataclass of its training settings.
        settings: Values for the fields of either class.
        **derived_fields: Further fields of the config.

    Raises:
        InputError: If a value has the wrong type or is out of range.
    """
    config_names = get_annotations(config_class)
    config_values = {name: value for name, value in settings.items() if name in config_names}
    training_values = {name: value for name, value in settings.items() if name not in config_names}
    try:
        return config_class(**config_values, **derived_fields), training_class(**training_values)
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise InputError(f"Invalid setting: {error}") from error
