"""NPMI as an `evaluate` module."""

from collections.abc import Mapping
from typing import Any

from topicvae.metrics import npmi
from topicvae.metrics.evaluate_modules import PooledMetric
from topicvae.metrics.validation import validate_topics


class Npmi(PooledMetric):
    """Topic coherence: the normalized pointwise mutual information of each topic's top words, from -1 to 1."""

    validate_predictions = validate_topics

    def compute_scores(self, predictions: list[Any], references: list[Any], **options: Any) -> Mapping[str, Any]:
        """Compute NPMI.

        Args:
            predictions: The words of each topic, in descending order of probability.
            references: The texts in which to count co-occurrences, as strings or lists of tokens.
            **options: `top_n`, `window` and `exact_windows`, as in `topicvae.metrics.npmi`.

        Returns:
            `npmi`, `npmi_by_topic` and `missing_words`.
        """
        return npmi(predictions, references, **options)
