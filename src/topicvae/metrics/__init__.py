"""Metrics for any topic model or text generator, as functions of plain lists and arrays. Nothing here imports torch."""

from .modules import metric_path
from .perplexity import completion_perplexity, split_for_completion
from .representations import clustering, document_entropy, latent_accuracy, nmi, path_agreement, purity
from .sentence_bleu import bleu, bleu_f1, self_bleu
from .topic_quality import npmi, topic_diversity

__all__ = [
    "bleu",
    "bleu_f1",
    "clustering",
    "completion_perplexity",
    "document_entropy",
    "latent_accuracy",
    "metric_path",
    "nmi",
    "npmi",
    "path_agreement",
    "purity",
    "self_bleu",
    "split_for_completion",
    "topic_diversity",
]
