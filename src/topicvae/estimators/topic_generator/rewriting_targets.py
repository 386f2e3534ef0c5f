"""The targets of rewriting: a topic, or a direction between two sets of example texts."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import TokenizersBackend

from ...errors import InputError
from ...models.modeling_fetlm import FetLmModel
from ...validation import validate_texts
from .batching import compute_posterior_means
from .tokenization import encode_passages

type Direction = tuple[Iterable[str], Iterable[str]]

TOPIC_BIAS = -3.0  # a text reaches a topic when the lifts of its words multiply to about 20
LATENT_STEP = 2.0  # in differences between the mean latents of the examples
RELIABLE_TOKEN_COUNT = 5.0  # the weight of a rarer token comes mainly from its embedding
EMBEDDING_WEIGHT = 1.5
NEUTRAL_WEIGHT, MAX_WEIGHT = 0.5, 2.0  # in units of the root mean square over the examples' tokens


class Target(NamedTuple):
    """What texts are rewritten toward.

    Attributes:
        token_weights: The weights of a linear classifier for the target, of shape `(vocab_size,)`.
        bias: The bias of that classifier.
        z_scale: The factor on each dimension of a passage's latents.
        z_offset: The value that is then added to it.
        word_weights: The classifier's weight of each topic word and of any other word, of shape `(bag_size + 1,)`. If
            it is given, it replaces `token_weights` for the words of a text, which may have several tokens.
    """

    token_weights: Tensor
    bias: float
    z_scale: Tensor
    z_offset: Tensor
    word_weights: Tensor | None = None


@torch.no_grad()
def build_topic_target(model: FetLmModel, z_topic: Tensor) -> Target:
    """Weight each word by the log of its lift in `z_topic`. No weight is negative, so other subjects are kept."""
    topics, sequence_size = model.topics, model.config.sequence_size
    assert topics is not None
    word_probs = topics.compute_word_log_probs(torch.eye(len(z_topic)).to(z_topic)).float().exp()
    lift = (z_topic / z_topic.sum()) @ word_probs / (topics.shares.float() @ word_probs)
    word_weights = F.pad(lift.nan_to_num(1).clamp(min=1).log(), (0, 1))
    z_scale = F.pad(torch.zeros_like(z_topic), (0, sequence_size), value=1)
    z_offset = F.pad(z_topic, (0, sequence_size))
    return Target(word_weights[topics.word_of_token], TOPIC_BIAS, z_scale, z_offset, word_weights)


@torch.no_grad()
def build_direction_target(model: FetLmModel, tokenizer: TokenizersBackend, direction: Direction) -> Target:
    """Weight each token by the log of its frequency ratio between the examples, and subtract their mean latents.

    Raises:
        InputError: If `direction` is not a pair of nonempty lists of texts, or if their tokens do not differ.
    """
    if not isinstance(direction, Sequence) or len(direction) != 2 or any(isinstance(side, str) for side in direction):
        raise InputError(
            "`direction` must be a pair of lists of example texts.", "Pass (source_examples, target_examples)."
        )
    sides = [encode_passages(tokenizer, validate_texts(examples)).drop_empty() for examples in direction]
    if not all(sides):
        raise InputError("Each side of the direction must have at least one example that is not empty.")
    counts = torch.from_numpy(np.stack([side.count_tokens(model.config.vocab_size) for side in sides])).double()
    counts *= counts.sum(1).mean() / counts.sum(1, keepdim=True)
    log_ratios, totals = counts.log1p().diff(dim=0)[0].float().to(model.device), counts.sum(0).float().to(model.device)
    if log_ratios.abs().max() < 1e-6:
        raise InputError(
            "Both sides of the direction have the same words.", "Use examples that differ in the intended way."
        )
    # A ridge regression on the embeddings extends the ratios to the tokens that the examples rarely contain.
    embeddings, reliabilities = compute_token_embeddings(model), totals / (totals + RELIABLE_TOKEN_COUNT)
    gram = embeddings.T @ (reliabilities[:, None] * embeddings) + torch.eye(embeddings.shape[1]).to(embeddings)
    predictions = embeddings @ torch.linalg.solve(gram, embeddings.T @ (reliabilities * log_ratios))
    estimates = log_ratios + EMBEDDING_WEIGHT * (1 - reliabilities) * predictions
    estimates /= (totals @ estimates.square() / totals.sum()).sqrt()
    token_weights = F.softshrink(estimates, NEUTRAL_WEIGHT).clamp(-MAX_WEIGHT, MAX_WEIGHT)
    source_z, target_z = (torch.from_numpy(compute_posterior_means(model, side).mean(0)) for side in sides)
    z_offset = LATENT_STEP * (target_z - source_z).to(model.device)
    return Target(token_weights, 0.0, torch.ones_like(z_offset), z_offset)


def compute_token_embeddings(model: FetLmModel) -> Tensor:
    """Return the decoder's output embeddings, centered and normalized. Tokens that fit the same contexts are close."""
    embeddings = model.decoder.get_output_embedding_weight().float()
    return F.normalize(embeddings - embeddings.mean(0), dim=1)
