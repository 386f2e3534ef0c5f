"""The base class of the `evaluate` modules. Importing this module imports `evaluate` and `datasets`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import datasets
import evaluate

from ..errors import InputError
from .validation import validate_corpus

# `evaluate.combine` passes every option to every module, so each module accepts the options of all.
OPTION_NAMES = ("top_n", "window", "exact_windows")
_PADDING = ""  # not valid JSON, so no encoded row equals it


class PooledMetric(evaluate.Metric, ABC):  # type: ignore[misc]
    """An `evaluate` metric whose predictions and references are two unpaired pools of any sizes.

    `evaluate` requires columns of equal length and of one type. So rows are stored as JSON, and the shorter column of
    each batch is padded.

    Attributes:
        validate_predictions: A function of an argument's name and value that returns the predictions as a list.
    """

    validate_predictions: ClassVar[Callable[[str, Any], list[Any]]]

    def __init__(self, **options: Any) -> None:
        # A single process needs no cache file, which would stay on disk with the texts in it after an error.
        options["keep_in_memory"] = options.get("num_process", 1) == 1
        super().__init__(**options)

    @abstractmethod
    def compute_scores(self, predictions: list[Any], references: list[Any], **options: Any) -> Mapping[str, Any]:
        """Score the two pools. `evaluate` displays this method's docstring as the description of the inputs."""

    def add_batch(self, *, predictions: Any = None, references: Any = None) -> None:
        """Add predictions, references or both. Their numbers may differ."""
        pools = {
            "predictions": [] if predictions is None else type(self).validate_predictions("predictions", predictions),
            "references": [] if references is None else validate_corpus("references", references),
        }
        batch_size = max(1, *map(len, pools.values()))
        super().add_batch(**{name: _encode_rows(rows, batch_size) for name, rows in pools.items()})

    def add(
        self, *, prediction: Any = None, reference: Any = None, predictions: Any = None, references: Any = None
    ) -> None:
        """Add one prediction, one reference, or one of each. `evaluate.combine` passes them under the plural names."""
        self.add_batch(
            predictions=[row for row in (prediction, predictions) if row is not None],
            references=[row for row in (reference, references) if row is not None],
        )

    def compute(self, *, predictions: Any = None, references: Any = None, **options: Any) -> dict[str, Any] | None:
        """Add any `predictions` and `references`, score both pools, and empty them."""
        if unknown_names := sorted(options.keys() - set(OPTION_NAMES)):
            raise InputError(
                f"Unknown arguments {unknown_names}.", f"Use `predictions`, `references` or {list(OPTION_NAMES)}."
            )
        self.add_batch(predictions=predictions, references=references)
        return super().compute(**options)

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features(dict.fromkeys(("predictions", "references"), datasets.Value("large_string")))
        return evaluate.MetricInfo(
            description=self.__doc__, citation="", inputs_description=self.compute_scores.__doc__, features=features
        )

    def _compute(self, *, predictions: list[str], references: list[str], **options: Any) -> dict[str, Any]:
        return dict(self.compute_scores(_decode_rows(predictions), _decode_rows(references), **options))


def _encode_rows(rows: list[Any], batch_size: int) -> list[str]:
    return [json.dumps(row) for row in rows] + [_PADDING] * (batch_size - len(rows))


def _decode_rows(column: list[str]) -> list[Any]:
    return [json.loads(row) for row in column if row != _PADDING]
