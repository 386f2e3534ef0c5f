"""Topic diversity as an `evaluate` module."""

from collections.abc import Mapping
from typing import Any

from topicvae.metrics import topic_diversity
from topicvae.metrics.evaluate_modules import PooledMetric
from topicvae.metrics.validation import validate_topics


class TopicDiversity(PooledMetric):
    """The fraction of distinct words among the top words of all topics."""

    validate_predictions = validate_topics

    def compute_scores(self, predictions: list[Any], references: list[Any], **options: Any) -> Mapping[str, Any]:
        """Compute topic diversity.

        Args:
            predictions: The words of each topic, in descending order of probability.
            references: Ignored.
            **options: `top_n`, the maximum number of words per topic, which defaults to 25. Others are ignored.

        Returns:
            `topic_diversity`.
        """
        return topic_diversity(predictions, **{name: value for name, value in options.items() if name == "top_n"})
