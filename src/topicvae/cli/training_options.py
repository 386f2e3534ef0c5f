"""The options that control and observe the training loop: settings, trackers and callbacks."""

from __future__ import annotations

__lazy_modules__ = ["topicvae.estimators.settings", "topicvae.training.trainer"]

import pkgutil
from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import Any

from ..errors import InputError
from ..estimators.settings import parse_settings
from ..training.trainer import TrainingCallback
from .arguments import format_option, get_options

# The type, the metavar and the help text of each setting that has an option of its own.
_SETTING_OPTIONS = {
    "max_steps": (int, "N", "the maximum number of optimizer steps"),
    "learning_rate": (float, "X", "the peak learning rate"),
    "batch_size": (int, "N", "the number of texts in a step, over all processes and micro-batches"),
    "gradient_accumulation_steps": (int, "N", "split each batch into N micro-batches, to save memory"),
    "mixed_precision": (str, "{no,bf16}", "the precision of matrix products (default: bf16 where it is native)"),
    "eval_steps": (int, "N", "the number of steps between evaluations on the validation texts"),
    "logging_steps": (int, "N", "the number of steps between logs, for --report-to and --verbose"),
}


def add_loop_arguments(parser: ArgumentParser) -> None:
    """Add the options of the settings, --report-to and --callback."""
    group = parser.add_argument_group("settings and monitoring")
    for name, (value_type, metavar, description) in _SETTING_OPTIONS.items():
        group.add_argument(format_option(name), type=value_type, default=SUPPRESS, metavar=metavar, help=description)
    group.add_argument(
        "--set",
        dest="assignments",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="override any setting of the preset, such as hidden_size=256; repeatable",
    )
    group.add_argument(
        "--report-to",
        action="append",
        metavar="TRACKER",
        help="log metrics to one of Accelerate's trackers, such as tensorboard or trackio; repeatable",
    )
    group.add_argument(
        "--callback",
        dest="callback_names",
        action="append",
        default=[],
        metavar="MODULE:CLASS",
        help="a subclass of topicvae.TrainingCallback to instantiate; repeatable",
    )


def read_settings(args: Namespace) -> dict[str, Any] | None:
    """Return the estimator's `settings`, or None if no option gives one."""
    assigned_settings, option_settings = parse_settings(args.assignments), get_options(args, *_SETTING_OPTIONS)
    for name, value in option_settings.items():
        if assigned_settings.get(name, value) != value:
            raise InputError(f"{format_option(name)} {value} contradicts --set {name}.", "Omit one of them.")
    return assigned_settings | option_settings or None


def create_callbacks(args: Namespace) -> list[TrainingCallback]:
    """Import and instantiate the class that each --callback names."""
    callbacks = []
    for name in args.callback_names:
        try:
            callback_class = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"Cannot import --callback {name}: {error}.", "Use MODULE:CLASS, with the module on PYTHONPATH."
            ) from error
        if not (isinstance(callback_class, type) and issubclass(callback_class, TrainingCallback)):
            raise InputError(f"--callback {name} is not a subclass of topicvae.TrainingCallback.")
        callbacks.append(callback_class())
    return callbacks
