"""This module defines the inputs of the speed benchmark, and runs each version of topicvae on them."""

from __future__ import annotations

import csv
import math
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .corpora import CorpusLoader
from .measurement import profile_python, run_script
from .topic_protocol import LAYER_SIZES

MIN_TEXT_COUNT = 50
THROUGHPUT_SECONDS = 2.0
CURRENT, BEFORE = "current", "before"
BEFORE_COMMIT = "2280f4d"


@dataclass(frozen=True)
class Workload:
    """The corpora and the size of a run of the speed benchmark.

    Attributes:
        loader: The source of the corpora.
        model_directory: Where a row saves the tables and models that later rows and repeats reuse.
        fraction: The factor on all step counts, text counts, layer sizes and durations. It is 1 for a real run.
        before_source: The `src` directory of an earlier version to compare with, if any.
    """

    loader: CorpusLoader
    model_directory: Path
    fraction: float = 1.0
    before_source: Path | None = None

    @property
    def versions(self) -> dict[str, Path | None]:
        """The source directory of each version to measure. That of the installed version is None."""
        return {CURRENT: None} | ({BEFORE: self.before_source} if self.before_source else {})

    @property
    def layer_sizes(self) -> list[int]:
        """The protocol's layer sizes, scaled."""
        return [self.scale_count(size, minimum=2) for size in LAYER_SIZES]

    @property
    def throughput_seconds(self) -> float:
        """The minimum duration of a throughput measurement."""
        return THROUGHPUT_SECONDS * self.fraction

    def scale_count(self, count: int, minimum: int = 1) -> int:
        """Multiply `count` by `fraction`, and round up to at least `minimum`."""
        return max(minimum, math.ceil(count * self.fraction))

    def scale_text_count(self, count: int) -> int:
        """Multiply `count` by `fraction`, but keep enough texts to fit a model."""
        return self.scale_count(count, MIN_TEXT_COUNT)

    def load_texts(self, name: str, split: str = "train", count: int | None = None) -> list[str]:
        """Load the first `count` texts of a split, by default all of them. The count is scaled."""
        texts = self.loader.load_split(name, split).texts
        return texts[: self.scale_text_count(count or len(texts))]

    def write_table_once(self, name: str, load_texts: Callable[[], Iterable[str]]) -> Path:
        """Return the path of the table `name`, which only the first call of a run writes."""
        path = self.model_directory / f"{name}.csv"
        return path if path.exists() else write_texts(path, load_texts())

    def get_model_path(self, name: str, version: str = CURRENT) -> Path:
        """Return the directory of the model `name` that `version` trains."""
        return self.model_directory / f"{name}-{version}"

    def train_topic_model_once(self, data_path: Path, version: str) -> Path:
        """Return the directory of the default model of a table, which only the first call of a run trains."""
        path = self.get_model_path(data_path.stem, version)
        if not (path / "config.json").exists():
            self.profile_commands(version, train=["train", "dcetm", data_path, "--out", path])
        return path

    def profile_commands(self, version: str, **command_lines: Sequence[object]) -> dict[str, dict[str, float]]:
        """Run `topicvae` with each list of arguments in order, in one empty directory, and return each profile."""
        with tempfile.TemporaryDirectory() as directory:
            return {
                name: profile_python(["-m", "topicvae_cli", *arguments], directory, source=self.versions[version])[1]
                for name, arguments in command_lines.items()
            }

    def run_call(self, version: str, function: Callable[..., Any], **arguments: Any) -> Any:
        """Call a `function` of `speed_calls` in a new process, and return its result."""
        request = {"function": function.__name__, "arguments": arguments}
        return run_script("speed_calls.py", request, source=self.versions[version])


def write_texts(path: Path, texts: Iterable[str]) -> Path:
    """Write a CSV file with the columns "id" and "text", and return `path`."""
    with path.open("w", encoding="utf-8", newline="") as file:
        csv_writer = csv.writer(file)
        csv_writer.writerow(["id", "text"])
        csv_writer.writerows(enumerate(texts))
    return path
