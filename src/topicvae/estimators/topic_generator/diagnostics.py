"""Measure the perplexity of a FET-LM and the information in its latents."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch

from ...models.modeling_fetlm import (
    FetLmModel,
    HouseholderFlowPosterior,
    Latents,
    compute_latent_information,
    compute_likelihood_bounds,
)
from ...text.passages import Passages
from ...training.runtime import autocast_bfloat16
from .batching import PassageCollator

PERPLEXITY_BATCH_TOKENS = 4096
MAX_LOG_PERPLEXITY = 709  # `math.exp` overflows above this
LATENT_SAMPLE_SIZE = 1000
LATENT_BATCH_SIZE = 64
COLLAPSE_THRESHOLD = 0.25  # nats


@torch.no_grad()
def compute_perplexities(model: FetLmModel, passages: Passages, word_count: int, sample_count: int) -> dict[str, float]:
    """Compute the perplexities and the KL terms of `passages`.

    Args:
        model: The model, in evaluation mode.
        passages: Passages of at most `config.passage_tokens` tokens.
        word_count: The number of words by which the total negative log-likelihood is divided.
        sample_count: The number of posterior samples per passage.

    Returns:
        The perplexities `importance_weighted`, `elbo` and `reconstruction`, and `kl_topic` and `kl_sequence` in nats
        per passage.
    """
    collator = PassageCollator(passages, model.config.bos_token_id, model.device)
    total_nats: dict[str, float] = defaultdict(float)
    with autocast_bfloat16(model.device):
        for row_indices in passages.iter_sorted_batches(PERPLEXITY_BATCH_TOKENS):
            encoded = model.encode(*collator(row_indices))
            for name, nats in compute_likelihood_bounds(model, encoded, sample_count).items():
                total_nats[name] += float(nats.sum())
    return {
        name: nats / len(passages) if name.startswith("kl_") else math.exp(min(nats / word_count, MAX_LOG_PERPLEXITY))
        for name, nats in total_nats.items()
    }


@torch.no_grad()
def compute_latent_metrics(model: FetLmModel, passages: Passages) -> dict[str, float]:
    """Compute the KL and mutual information of both latents, and the active units, on evenly spaced passages."""
    collator = PassageCollator(passages, model.config.bos_token_id, model.device)
    sampled_rows = np.unique(np.linspace(0, len(passages) - 1, LATENT_SAMPLE_SIZE).astype(np.intp))
    batch_posteriors, batch_latents = [], []
    for row_indices in np.array_split(sampled_rows, math.ceil(len(sampled_rows) / LATENT_BATCH_SIZE)):
        encoded = model.encode(*collator(row_indices))
        batch_posteriors.append(encoded.sequence_posterior)
        batch_latents.append(model.infer_latents(encoded, sample=True))
    posterior = HouseholderFlowPosterior(*(torch.cat(field) for field in zip(*batch_posteriors, strict=True)))
    latents = Latents(*(torch.cat(field) for field in zip(*batch_latents, strict=True)))
    kl_terms = {"kl_topic": float(latents.kl_topic.mean()), "kl_sequence": float(posterior.kl.mean())}
    return kl_terms | compute_latent_information(posterior, latents)


def describe_collapsed_latents(metrics: Mapping[str, float], has_topics: bool) -> list[str]:
    """Return a warning message for each latent that carries almost no information about its text.

    The mutual information is tested as well as the KL, which is also high if all texts share a posterior that differs
    from the prior.

    Args:
        metrics: The result of `compute_latent_metrics`.
        has_topics: Whether the model has z_t.
    """
    latents = [("z_s", metrics["kl_sequence"], metrics["mutual_information"], "`interpolate` and `traverse`")]
    if has_topics:
        latents.append(("z_t", metrics["kl_topic"], metrics["mutual_information_topic"], "`topic` and `like`"))
    return [
        f"{name} has collapsed (KL {kl:.2f} nats, mutual information {information:.2f} nats), so {features} will have "
        "little effect. Train on more texts, or for more steps."
        for name, kl, information, features in latents
        if min(kl, information) < COLLAPSE_THRESHOLD
    ]
