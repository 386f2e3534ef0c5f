"""Progress bars on stderr, for every phase that can take seconds."""

__lazy_modules__ = ["tqdm.auto"]

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

logger = logging.getLogger(__name__)

DISPLAY_DELAY_SECONDS = 0.5  # a counted phase that ends sooner shows no bar


def should_show_progress(progress: bool | None) -> bool:
    """Resolve a `progress` argument. None means only on a terminal, and only if no log line would interrupt a bar."""
    if os.environ.get("RANK", "0") != "0":  # as torchrun sets it
        return False
    if progress is None:
        return bool(sys.stderr and sys.stderr.isatty()) and not logger.isEnabledFor(logging.INFO)
    return progress


@contextmanager
def track_progress(
    description: str, total: int | None = None, unit: str = "texts", progress: bool | None = None
) -> Iterator[Callable[[int], object]]:
    """Show a bar within the block, and yield the function that advances it by a number of units."""
    if not should_show_progress(progress):
        yield lambda _: None
        return
    with tqdm(
        desc=description, total=total, unit=f" {unit}", unit_scale=True, leave=False, delay=DISPLAY_DELAY_SECONDS
    ) as progress_bar:
        yield progress_bar.update


@contextmanager
def show_phase(description: str, progress: bool | None = None) -> Iterator[None]:
    """Show the `description` of a phase that has no countable units, within the block."""
    if not should_show_progress(progress):
        yield
        return
    with tqdm(desc=description, bar_format="{desc}...", leave=False):
        yield
