"""Beam search for the insertions and deletions that move passages toward a target, as scored by FET-LM's decoder."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...models.decoder_fetlm import Decoder

BEAM_SIZE = 6
NO_INSERTION = -1
REPETITION_COST = 4.0  # in nats, for each earlier insertion of the same token
MIN_LOG_PROB = -50.0  # of a source token, so that copying is always possible


class EditScores(NamedTuple):
    """The terms of the objective, besides the decoder's log-probability of the edited passage.

    Attributes:
        token_weights: The weights of a linear classifier for the target, of shape `(vocab_size,)`.
        bias: The bias of that classifier.
        target_weight: The coefficient of the log-probability that the classifier gives to the target.
        insertion: The score of inserting each token, or minus infinity, of shape `(vocab_size,)`.
        deletion: The score of deleting each token, of shape `(vocab_size,)`.
        embeddings: Shape `(vocab_size, size)`. A replacement scores the dot product of the two tokens' rows.
    """

    token_weights: Tensor
    bias: float
    target_weight: float
    insertion: Tensor
    deletion: Tensor
    embeddings: Tensor

    def score_logits(self, logits: Tensor) -> Tensor:
        """Return the classifier's term. It saturates, so a passage that has reached the target gains nothing more."""
        return self.target_weight * F.logsigmoid(logits)


class SourceBatch(NamedTuple):
    """Right-padded passages that end with the EOS token. Each field has shape `(batch_size, sequence_length)`.

    Attributes:
        token_ids: The tokens.
        is_token: False at the padding.
        starts_word: Whether a token may be inserted before each. Any other token is deleted with its predecessor.
        is_deletable: Whether the word of each token may be deleted.
        weights: The term of each token in the classifier's logit. A word of several tokens may have it on its first.
        content_costs: Subtracted from the score of deleting each token.
    """

    token_ids: Tensor
    is_token: Tensor
    starts_word: Tensor
    is_deletable: Tensor
    weights: Tensor
    content_costs: Tensor


@dataclass
class _Beams:
    """The hypotheses of all passages. Each tensor starts with the dimensions `(batch_size, beam_size)`.

    Attributes:
        state: The decoder's state, with one row per hypothesis.
        z: The latents.
        log_probs: The decoder's distribution of the next token.
        scores: The objective so far, without the classifier's term.
        logits: The classifier's logit if the rest of the passage is copied.
        inserted_ids: The token that is inserted before each position, or `NO_INSERTION`.
        is_deleted: Whether the token at each position is deleted.
    """

    state: Any
    z: Tensor
    log_probs: Tensor
    scores: Tensor
    logits: Tensor
    inserted_ids: Tensor
    is_deleted: Tensor

    def select(self, indices: Tensor) -> None:
        """Keep the hypotheses `indices` of each passage, of shape `(batch_size, new_beam_size)`."""
        rows = torch.arange(len(indices), device=indices.device)[:, None]
        self.state.reorder_cache((rows * self.scores.shape[1] + indices).flatten())
        vars(self).update({name: values[rows, indices] for name, values in vars(self).items() if name != "state"})

    def append_tokens(self, decoder: Decoder, token_ids: Tensor, is_appended: Tensor) -> None:
        """Feed `token_ids` to the decoder where `is_appended`."""
        z, mask = self.z.flatten(0, 1), is_appended.flatten()
        self.state = decoder.decode(decoder.embed_tokens(token_ids.reshape(-1, 1)), z, mask[:, None], self.state).state
        self.log_probs[is_appended] = decoder.compute_logits(self.state.hidden[mask], z[mask]).float().log_softmax(1)


@torch.inference_mode()
def search_edits(decoder: Decoder, source: SourceBatch, z: Tensor, scores: EditScores) -> tuple[Tensor, Tensor]:
    """Find the edits with the highest objective. Before each word one token may be inserted, and the word be deleted.

    Returns:
        The token to insert before each position or `NO_INSERTION`, and whether to delete the token at each position.
    """
    state = decoder.prefill(source.token_ids.new_full((len(z), 1), decoder.config.bos_token_id), z)
    beams = _Beams(
        state,
        z=z[:, None],
        log_probs=decoder.compute_logits(state.hidden, z).float().log_softmax(1)[:, None],
        scores=torch.zeros(len(z), 1, device=z.device),
        logits=(source.weights * source.is_token).sum(1, keepdim=True) + scores.bias,
        inserted_ids=torch.full_like(source.token_ids, NO_INSERTION)[:, None],
        is_deleted=torch.zeros_like(source.is_token)[:, None],
    )
    for position in range(source.token_ids.shape[1]):
        column = SourceBatch(*(field[:, position, None] for field in source))
        _add_insertions(decoder, beams, column, position, scores)
        _copy_or_delete(decoder, beams, column, position, scores)
    return beams.inserted_ids[:, 0], beams.is_deleted[:, 0]


def _add_insertions(decoder: Decoder, beams: _Beams, column: SourceBatch, position: int, scores: EditScores) -> None:
    """Add the best hypotheses that insert a token at `position`, ranked as if they replaced an opposing token."""
    (batch_size, beam_size), vocab_size = beams.scores.shape, len(scores.insertion)
    totals = beams.log_probs + scores.insertion + beams.scores.masked_fill(~column.starts_word, -math.inf)[..., None]
    totals.scatter_add_(2, beams.inserted_ids.clamp(min=0), -REPETITION_COST * (beams.inserted_ids != NO_INSERTION))
    logits = beams.logits - column.weights.clamp(max=0)
    ranking_scores = totals + scores.score_logits(logits[..., None] + scores.token_weights)
    ranking_scores += scores.embeddings[column.token_ids] @ scores.embeddings.T
    best = ranking_scores.flatten(1).topk(min(BEAM_SIZE, beam_size * vocab_size)).indices
    token_ids = best % vocab_size
    beams.select(torch.cat([torch.arange(beam_size).to(best).expand(batch_size, -1), best // vocab_size], dim=1))
    beams.scores[:, beam_size:] = totals.flatten(1).gather(1, best)
    beams.logits[:, beam_size:] += scores.token_weights[token_ids]
    beams.inserted_ids[:, beam_size:, position] = token_ids
    inserted_ids = beams.inserted_ids[:, :, position]
    beams.append_tokens(decoder, inserted_ids.clamp(min=0), inserted_ids != NO_INSERTION)


def _copy_or_delete(decoder: Decoder, beams: _Beams, column: SourceBatch, position: int, scores: EditScores) -> None:
    """Extend each hypothesis in both ways, and keep the best, in descending order."""
    token_ids = column.token_ids.expand_as(beams.scores)
    must_delete = beams.is_deleted[:, :, position - 1] & ~column.starts_word & column.is_deletable
    may_delete = must_delete | (column.starts_word & column.is_deletable)
    copy_scores = beams.log_probs.gather(2, token_ids[..., None])[..., 0].clamp(min=MIN_LOG_PROB) * column.is_token
    inserted_ids = beams.inserted_ids[:, :, position]
    similarities = torch.linalg.vecdot(scores.embeddings[token_ids], scores.embeddings[inserted_ids])
    deletion_scores = scores.deletion[token_ids] - column.content_costs + similarities * (inserted_ids != NO_INSERTION)
    step_scores = copy_scores.where(~must_delete, -math.inf), deletion_scores.where(may_delete, -math.inf)
    totals = torch.cat([beams.scores + step for step in step_scores], dim=1)
    logits = torch.cat([beams.logits, beams.logits - column.weights], dim=1)
    best = (totals + scores.score_logits(logits)).topk(min(BEAM_SIZE, totals.shape[1])).indices
    is_deleted = best >= token_ids.shape[1]
    beams.select(best % token_ids.shape[1])
    beams.scores, beams.logits = totals.gather(1, best), logits.gather(1, best)
    beams.is_deleted[:, :, position] = is_deleted
    beams.append_tokens(decoder, column.token_ids.expand_as(best), ~is_deleted & column.is_token)
