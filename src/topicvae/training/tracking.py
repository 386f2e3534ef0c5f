"""Accelerate's experiment trackers, such as TensorBoard and trackio."""

from __future__ import annotations

__lazy_modules__ = ["accelerate"]
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import accelerate

from ..errors import InputError
from .checkpointing import Checkpoint

PROJECT_NAME = "topicvae"
LOGGING_DIRECTORY = "runs"
_PACKAGE_NAMES = {"comet_ml": "comet-ml"}  # where it differs from the name of the tracker

type Tracker = str | accelerate.tracking.GeneralTracker
type ReportTo = Tracker | Sequence[Tracker] | None


def validate_trackers(report_to: ReportTo) -> list[Tracker]:
    """Return `report_to` as a list. As in transformers, "none" is no tracker, and "all" is every installed one.

    Raises:
        InputError: A tracker is unknown or not installed. Accelerate would train without it.
    """
    entries = report_to if isinstance(report_to, list | tuple) else [report_to]
    trackers = [entry for entry in entries if entry not in (None, "none")]
    known_names = accelerate.utils.LoggerType.list()
    installed_names = [str(tracker) for tracker in accelerate.tracking.get_available_trackers()]
    for tracker in trackers:
        if isinstance(tracker, accelerate.tracking.GeneralTracker):
            continue
        if str(tracker) not in known_names:
            raise InputError(f"There is no tracker {tracker!r}.", f"Use any of: {', '.join(known_names)}, none.")
        if tracker == "all" and not installed_names:
            raise InputError("No tracker is installed.", "Install one, as in `pip install tensorboard`.")
        if tracker != "all" and str(tracker) not in installed_names:
            package_name = _PACKAGE_NAMES.get(str(tracker), tracker)
            raise InputError(f"The tracker {tracker} is not installed.", f"Run `pip install {package_name}`.")
    return trackers


def get_tracker_options(trackers: ReportTo, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Return the arguments of `Accelerator` for validated `trackers`. Each run logs to a directory of its own."""
    if not trackers:
        return {}
    parent_directory = checkpoint.path.parent if checkpoint else Path()
    run_name = datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")
    return {"log_with": trackers, "project_dir": str(parent_directory / LOGGING_DIRECTORY / run_name)}


@contextmanager
def open_trackers(accelerator: accelerate.Accelerator, hyperparameters: Mapping[str, object]) -> Iterator[None]:
    """Start the trackers of `accelerator` in the main process, and finish them after the block."""
    # TensorBoard accepts only scalars and strings.
    config = {
        name: value if isinstance(value, int | float | str) else reprlib.repr(value)
        for name, value in hyperparameters.items()
    }
    accelerator.init_trackers(PROJECT_NAME, config)
    try:
        yield
    finally:
        for tracker in accelerator.trackers:  # `Accelerator.end_training` would also destroy the process group
            tracker.finish()
