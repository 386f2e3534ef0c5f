"""Faster forms of FET-LM's output softmax: packed positions, a two-level softmax and a sampled softmax.

In the two-level softmax (Grave et al., 2017), the head holds the first `config.common_tokens` tokens and one entry for
the tail cluster. The tail holds all other tokens.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .layers_topicvae import supports_dynamic_shapes

HEAD, TAIL = 0, 1  # Indices of the two levels.
TAIL_CLUSTER_ID = 0  # The tail cluster uses the weights of the padding token, which is never a target.
MASKED_LOGIT = -1e4
LOGIT_CHUNK_SIZE = 1 << 22

# Each new shape of a matrix product compiles a CPU kernel, which takes time and fragments the heap by gigabytes.
# Sizes that depend on the batch are therefore rounded up to these multiples.
POSITION_MULTIPLE = 32
CANDIDATE_MULTIPLE = 128


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return size + -size % multiple


class PackedPositions(NamedTuple):
    """The positions that a mask selects from a batch, flattened so that padding skips the output layer.

    Attributes:
        flat_indices: Indices into the flattened batch, of shape `(num_positions,)`.
        is_valid: False for the entries that only pad `num_positions`, of shape `(num_positions,)`.
        batch_shape: `(batch_size, sequence_length)`.
    """

    flat_indices: Tensor
    is_valid: Tensor
    batch_shape: torch.Size

    @classmethod
    def from_mask(cls, mask: Tensor) -> PackedPositions:
        """Select the true entries of `mask`. With static shapes, the other entries remain as invalid positions."""
        if not supports_dynamic_shapes(mask.device):
            return cls(torch.arange(mask.numel(), device=mask.device), mask.flatten(), mask.shape)
        indices = mask.flatten().nonzero()[:, 0]
        size = round_up(len(indices), POSITION_MULTIPLE)
        return cls(F.pad(indices, (0, size - len(indices))), torch.arange(size) < len(indices), mask.shape)

    @property
    def row_indices(self) -> Tensor:
        """The batch row of each position."""
        return self.flat_indices // self.batch_shape[1]

    def pack(self, values: Tensor) -> Tensor:
        """Gather `values` of shape `(batch_size, sequence_length, ...)` into `(num_positions, ...)`."""
        # The backward pass of plain indexing sums in a nondeterministic order. That of `index_select` does not.
        return values.flatten(0, 1).index_select(0, self.flat_indices)

    def unpack(self, values: Tensor) -> Tensor:
        """Invert `pack`, with zeros at the positions that the mask excludes."""
        is_valid = self.is_valid.view(-1, *[1] * (values.dim() - 1))
        unpacked = values.new_zeros(self.batch_shape[0] * self.batch_shape[1], *values.shape[1:])
        return unpacked.index_add(0, self.flat_indices, values.where(is_valid, 0)).unflatten(0, self.batch_shape)


def get_level_slices(head_size: int) -> list[slice]:
    """Return the columns of the head and the tail, or one slice of all columns if `head_size` is 0."""
    return [slice(head_size), slice(head_size, None)] if head_size else [slice(None)]


def merge_levels(head_logits: Tensor, tail_logits: Tensor | None = None) -> Tensor:
    """Return the logits of a single softmax that has the same probabilities as the two levels."""
    if tail_logits is None:
        return head_logits
    logits = torch.cat([head_logits, tail_logits.log_softmax(1) + head_logits[:, TAIL_CLUSTER_ID, None]], dim=1)
    logits[:, TAIL_CLUSTER_ID] = MASKED_LOGIT
    return logits


class Candidates(NamedTuple):
    """The tokens that a softmax normalizes over.

    Attributes:
        token_ids: The token of each column, of shape `(num_candidates,)`.
        target_indices: The column of each position's target, of shape `(num_positions,)`.
        head_size: The number of leading columns that form the head, or 0 for a single softmax.
    """

    token_ids: Tensor
    target_indices: Tensor
    head_size: int


def sample_candidates(inclusion_probs: Tensor, target_ids: Tensor, head_size: int) -> tuple[Candidates, Tensor]:
    """Sample the candidates of a sampled softmax. Every target is included.

    Args:
        inclusion_probs: The probability of including each token, of shape `(vocab_size,)`. It is clipped at 1.
        target_ids: The target tokens, of shape `(num_positions,)`.
        head_size: The number of tokens in the head, or 0 for a single softmax.

    Returns:
        The candidates, and the log inclusion probability of each. Subtracting it from the logits gives an unbiased
        estimate of the softmax's denominator. It is infinite for the columns that only pad a level.
    """
    inclusion_probs = inclusion_probs.clamp(max=1).index_fill_(0, target_ids, 1)
    if head_size:
        inclusion_probs[[TAIL_CLUSTER_ID, head_size]] = 1  # Neither level may be empty.
    is_included = torch.rand_like(inclusion_probs) < inclusion_probs
    head_ids, tail_ids = is_included.nonzero()[:, 0].tensor_split([int(is_included[:head_size].sum())])

    token_ids, log_probs = [], []
    for level_ids in (head_ids, tail_ids):
        padding = (0, round_up(len(level_ids), CANDIDATE_MULTIPLE) - len(level_ids))
        token_ids.append(F.pad(level_ids, padding))
        log_probs.append(F.pad(inclusion_probs[level_ids].log(), padding, value=math.inf))
    head_padding = len(token_ids[HEAD]) - len(head_ids)
    target_indices = is_included.cumsum(0)[target_ids] - 1 + head_padding * (target_ids >= head_size)
    return Candidates(torch.cat(token_ids), target_indices, len(token_ids[HEAD])), torch.cat(log_probs)


class OutputLayer(NamedTuple):
    """The deferred product `linear(features, weight, bias)`, which gives each position a logit per candidate."""

    linear: Callable[[Tensor, Tensor, Tensor], Tensor]
    features: Tensor
    weight: Tensor
    bias: Tensor
    candidates: Candidates

    def compute_logits(self) -> Tensor:
        """Return the logits of a single softmax, of shape `(num_positions, num_candidates)`."""
        logits = self.linear(self.features, self.weight, self.bias).float()
        return merge_levels(*(logits[:, columns] for columns in get_level_slices(self.candidates.head_size)))

    def compute_token_nll(self) -> Tensor:
        """Return -log p(target), of shape `(num_positions,)`. Only positions with a tail target evaluate the tail."""
        _, targets, head_size = self.candidates
        if not head_size:
            return self._compute_cross_entropy(self.features, self.weight, self.bias, targets)
        head_weight, tail_weight = self.weight.tensor_split([head_size])
        head_bias, tail_bias = self.bias.tensor_split([head_size])
        is_tail = targets >= head_size
        head_targets = targets.masked_fill(is_tail, TAIL_CLUSTER_ID)
        head_nll = self._compute_cross_entropy(self.features, head_weight, head_bias, head_targets)

        positions = PackedPositions.from_mask(is_tail[None])
        tail_targets = (positions.pack(targets[None]) - head_size).clamp(min=0)
        tail_features = positions.pack(self.features[None])
        tail_nll = self._compute_cross_entropy(tail_features, tail_weight, tail_bias, tail_targets)
        return head_nll + positions.unpack(tail_nll)[0]

    def _compute_cross_entropy(self, features: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        """Compute the unreduced cross-entropy in chunks of about `LOGIT_CHUNK_SIZE` logits."""
        row_count = round_up(LOGIT_CHUNK_SIZE // len(weight) + 1, POSITION_MULTIPLE)
        losses = [
            F.cross_entropy(self.linear(feature_chunk, weight, bias).float(), target_chunk, reduction="none")
            for feature_chunk, target_chunk in zip(features.split(row_count), targets.split(row_count), strict=True)
        ]
        return torch.cat(losses)
