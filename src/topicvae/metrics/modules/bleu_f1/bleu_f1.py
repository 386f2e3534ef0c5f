"""BLEU-F1 as an `evaluate` module."""

from collections.abc import Mapping
from typing import Any

from topicvae.metrics import bleu_f1
from topicvae.metrics.evaluate_modules import PooledMetric
from topicvae.metrics.validation import validate_corpus


class BleuF1(PooledMetric):
    """The quality (test-BLEU) and diversity (1 - self-BLEU) of generated texts, and their harmonic mean."""

    validate_predictions = validate_corpus

    def compute_scores(self, predictions: list[Any], references: list[Any], **options: Any) -> Mapping[str, Any]:
        """Compute test-BLEU, self-BLEU and BLEU-F1.

        Args:
            predictions: At least two generated texts, as strings or lists of tokens.
            references: Real texts. Every prediction is scored against all of them.
            **options: Ignored.

        Returns:
            `test_bleu_N`, `self_bleu_N` and `bleu_f1_N` for N from 2 to 5.
        """
        return bleu_f1(predictions, references)
