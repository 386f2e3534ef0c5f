"""FET-LM's sampling loop, which supports fewer options than the loop of transformers and is faster."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from .decoder_fetlm import IncrementalDecoder, LstmState, compute_merged_logits
from .layers_topicvae import move_to_device, supports_dynamic_shapes
from .softmax_fetlm import HEAD, TAIL, TAIL_CLUSTER_ID, round_up

MIN_SAMPLING_TEMPERATURE = 1e-4  # Decoding is greedy below this.
TOKEN_BLOCK_SIZE = 128
MIN_BLOCKWISE_LOGITS = 50_000  # For fewer logits, the extra operators of blockwise sampling cost more than they save.
MAX_ACTIVE_SEQUENCES = 256  # The batch size of an LSTM on a CPU.
CACHE_BATCH_MULTIPLE = 8  # A key-value cache is slow to copy, so its batch shrinks only to multiples of this.
GPU_SYNC_INTERVAL = 8  # Steps between checks for finished sequences on a GPU.


class Keywords(NamedTuple):
    """Tokens that each sequence favors until it has generated them. Both fields have the shape `(batch_size, count)`.

    Attributes:
        token_ids: The tokens.
        boosts: The value that is added to the logit of each.
    """

    token_ids: Tensor
    boosts: Tensor

    def select_unused(self, sequence_indices: Tensor, generated_ids: Tensor) -> Self:
        """Return the rows `sequence_indices`, without the boosts of the tokens in the same row of `generated_ids`."""
        token_ids = self.token_ids[sequence_indices]
        is_used = (token_ids[:, :, None] == generated_ids[:, None]).any(2)
        return self._replace(token_ids=token_ids, boosts=self.boosts[sequence_indices].masked_fill(is_used, 0))


class SamplingOptions(NamedTuple):
    """The options of `sample_tokens`.

    Attributes:
        max_new_tokens: The maximum length of a sequence, without its prompt.
        temperature: The divisor of the logits. 0 is greedy decoding.
        min_p: Tokens less probable than `min_p` times the most probable token are not sampled.
        suppress_tokens: Tokens that are never sampled.
        allow_empty: Whether the first new token may be the end-of-sequence token.
        keywords: The keywords of each sequence.
        frequency_penalties: Added to a token's logit for each time that it was generated, of shape `(vocab_size,)`.
    """

    max_new_tokens: int
    temperature: float = 1.0
    min_p: float = 0.0
    suppress_tokens: Sequence[int] = ()
    allow_empty: bool = True
    keywords: Keywords | None = None
    frequency_penalties: Tensor | None = None


def add_frequency_penalties_(logits: Tensor, generated_ids: Tensor, penalties: Tensor) -> Tensor:
    """Add `penalties[token]` to `logits` in place, once for each occurrence of the token in `generated_ids`."""
    return logits.scatter_add_(1, generated_ids, penalties[generated_ids].to(logits))


def sample_from_logits_(logits: Tensor, temperature: float, min_p: float = 0.0) -> tuple[Tensor, Tensor]:
    """Sample one column per row from `softmax(logits / temperature)`, overwriting `logits`.

    Returns:
        The sampled columns and `logsumexp(logits / temperature)`, both of shape `(batch_size,)`.
    """
    # On a CPU, exp2 is three times as fast as exp. The most probable token gets the weight 1.
    scale = 1 / math.log(2) / temperature
    max_logits = logits.amax(1, keepdim=True).nan_to_num_(neginf=0)
    weights = torch.add(max_logits * -scale, logits, alpha=scale, out=logits).exp2_()
    if min_p:
        torch.threshold_(weights, min(min_p, 0.99), 0)  # Rounding must not remove the most probable token.
    if weights.numel() < MIN_BLOCKWISE_LOGITS or weights.shape[1] % TOKEN_BLOCK_SIZE:
        columns, totals = _sample_inverse_cdf_(weights)
    else:
        # A sum is ten times as fast as a cumulative sum, so sample a block first and then a column within it.
        blocks, blocks_per_row = weights.view(-1, TOKEN_BLOCK_SIZE), weights.shape[1] // TOKEN_BLOCK_SIZE
        block_indices, totals = _sample_inverse_cdf_(blocks.sum(1).view(-1, blocks_per_row))
        row_offsets = torch.arange(0, len(blocks), blocks_per_row, device=logits.device)
        columns, _ = _sample_inverse_cdf_(blocks.index_select(0, row_offsets + block_indices))
        columns.add_(block_indices, alpha=TOKEN_BLOCK_SIZE)
    return columns, totals.log().add_(max_logits, alpha=1 / temperature).squeeze(1)


def _sample_inverse_cdf_(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sampled column and the sum of each row of `weights`. `torch.multinomial` is several times slower."""
    cumulative = weights.cumsum_(1)
    totals = cumulative.narrow(1, -1, 1)
    # The thresholds are in (0, total], so a column of weight 0 is never sampled.
    thresholds = torch.addcmul(totals, totals, torch.rand_like(totals), value=-1)
    # Only weights that are not finite need the clamp.
    return torch.searchsorted(cumulative, thresholds).squeeze(1).clamp_(max=weights.shape[1] - 1), totals


class TokenSampler:
    """Sample the next token of each sequence, with exactly the distribution that `options` describes.

    With a two-level softmax, it evaluates the tail only for the rows in which the tail could be selected.
    """

    def __init__(self, decoder: IncrementalDecoder, options: SamplingOptions, device: torch.device) -> None:
        self.decoder, self.options = decoder, options
        head_size, temperature = decoder.config.common_tokens, options.temperature
        suppress_tokens = [*options.suppress_tokens, TAIL_CLUSTER_ID] if head_size else options.suppress_tokens
        self.suppressed_ids = move_to_device(torch.tensor(suppress_tokens, dtype=torch.long), device)
        changes_logits = options.frequency_penalties is not None or options.keywords is not None
        needs_all_logits = temperature < MIN_SAMPLING_TEMPERATURE or options.min_p or changes_logits
        self.is_tail_lazy = head_size > 0 and not needs_all_logits and supports_dynamic_shapes(device)
        if not self.is_tail_lazy:
            return

        is_tail = self.suppressed_ids >= head_size
        self.suppressed_tail_ids = self.suppressed_ids[is_tail] - head_size
        self.suppressed_ids = self.suppressed_ids[~is_tail]
        # For a distribution p over n tokens, sum(p ** (1 / temperature)) <= n ** max(0, 1 - 1 / temperature).
        self.max_tail_log_mass = max(0, 1 - 1 / temperature) * math.log(decoder.config.vocab_size - head_size)

    def __call__(
        self,
        features: Tensor,
        suppress_eos: Tensor | None = None,
        generated_ids: Tensor | None = None,
        keywords: Keywords | None = None,
    ) -> Tensor:
        """Return one token per row.

        Args:
            features: The result of `decoder.compute_output_features`.
            suppress_eos: True for the rows that may not end at this step, of shape `(batch_size,)`.
            generated_ids: Each row's tokens so far, for `options.frequency_penalties`.
            keywords: Each row's unused `options.keywords`.
        """
        options = self.options
        if self.is_tail_lazy:
            logits = self.decoder.compute_level_logits(features, HEAD).float()
            cluster_logits = logits.select(1, TAIL_CLUSTER_ID).clone()
        else:
            logits = compute_merged_logits(self.decoder, features).float()
        logits.index_fill_(1, self.suppressed_ids, -math.inf)
        if suppress_eos is not None:
            logits[:, self.decoder.config.eos_token_id].masked_fill_(suppress_eos, -math.inf)
        if options.frequency_penalties is not None and generated_ids is not None:
            add_frequency_penalties_(logits, generated_ids, options.frequency_penalties)
        if keywords is not None:
            logits.scatter_add_(1, *keywords)
        if options.temperature < MIN_SAMPLING_TEMPERATURE:
            return logits.argmax(1)
        token_ids, log_mass = sample_from_logits_(logits, options.temperature, options.min_p)
        if self.is_tail_lazy:
            head_log_mass = log_mass.sub_(cluster_logits, alpha=1 / options.temperature)
            self._resample_from_tail_(token_ids, features, head_log_mass)
        return token_ids

    def _resample_from_tail_(self, token_ids: Tensor, features: Tensor, head_log_mass: Tensor) -> None:
        """Replace each head token with a tail token, with probability sigmoid(tail_log_mass - head_log_mass).

        That is the probability that `tail_log_mass` exceeds `head_log_mass` plus logistic noise. In most rows, this
        threshold is above `max_tail_log_mass`, and the tail is not evaluated. Both masses are relative to the tail
        cluster's logit.
        """
        thresholds = torch.rand_like(head_log_mass).logit_().add_(head_log_mass)
        if min(thresholds.tolist()) >= self.max_tail_log_mass:
            return
        rows = (thresholds < self.max_tail_log_mass).nonzero().squeeze(1)
        log_probs = self.decoder.compute_level_logits(features.index_select(0, rows), TAIL).float().log_softmax(1)
        log_probs.index_fill_(1, self.suppressed_tail_ids, -math.inf)
        columns, tail_log_mass = sample_from_logits_(log_probs, self.options.temperature)
        tail_ids = columns + self.decoder.config.common_tokens
        token_ids[rows] = tail_ids.where(thresholds[rows] < tail_log_mass, token_ids[rows])


class _ActiveBatch:
    """The sequences that are being decoded, one per row. The other sequences are queued or finished.

    Attributes:
        sequence_indices: Each row's index among all sequences.
        positions: The position of each row's next token. It is `max_new_tokens` if the row has finished.
        num_started: The number of sequences that have left the queue.
    """

    def __init__(self, z: Tensor, initial_state: Any, max_size: int) -> None:
        self.all_z, self.initial_state, self.num_started = z, initial_state, min(max_size, len(z))
        self.sequence_indices = torch.arange(self.num_started, device=z.device)
        self.positions = torch.zeros_like(self.sequence_indices)
        self.z, self.state = z[self.sequence_indices], copy.copy(initial_state)
        self.state.reorder_cache(self.sequence_indices)

    def start_queued(self, finished_rows: Tensor) -> int:
        """Start queued sequences in `finished_rows`, since a full batch is the most efficient. Return their count."""
        count = min(len(finished_rows), len(self.all_z) - self.num_started)
        if count:
            rows = finished_rows[:count]
            new_indices = torch.arange(self.num_started, self.num_started + count, device=rows.device)
            self.sequence_indices[rows], self.positions[rows], self.z[rows] = new_indices, 0, self.all_z[new_indices]
            self.state.copy_rows(rows, self.initial_state, new_indices)
            self.num_started += count
        return count

    def drop_finished(self, num_unfinished: int, next_ids: Tensor) -> Tensor:
        """Drop finished rows from the batch, and return the entries of `next_ids` for the remaining rows."""
        size = num_unfinished
        if size > CACHE_BATCH_MULTIPLE and not isinstance(self.state, LstmState):
            size = round_up(size, CACHE_BATCH_MULTIPLE)
        if size >= len(self.positions):
            return next_ids
        rows = self.positions.argsort(stable=True)[:size]
        self.sequence_indices = self.sequence_indices.index_select(0, rows)
        self.positions = self.positions.index_select(0, rows)
        self.z = self.z.index_select(0, rows)
        self.state.reorder_cache(rows)
        return next_ids.index_select(0, rows)


@torch.no_grad()
def sample_tokens(
    decoder: IncrementalDecoder,
    z: Tensor,
    state: Any,
    options: SamplingOptions,
    allow_sync: bool = True,
    advance_progress: Callable[[int], object] = lambda _: None,
) -> tuple[Tensor, Tensor]:
    """Sample one sequence for each row of `z`.

    Args:
        decoder: The decoder to sample from.
        z: The latents, of shape `(batch_size, num_topics + sequence_size)`.
        state: The result of `decoder.prefill` on the prompts.
        options: The sampling options.
        allow_sync: Whether the host may wait for a GPU in order to drop finished sequences. If not, a GPU runs
            `options.max_new_tokens` steps for every sequence.
        advance_progress: Called with the number of sequences that have left the batch since its last call.

    Returns:
        The new tokens, padded on the right, of shape `(batch_size, max_length)`, and the length of each sequence,
        which includes its end-of-sequence token.
    """
    eos_token_id, max_length = decoder.config.eos_token_id, options.max_new_tokens
    is_dynamic = supports_dynamic_shapes(z.device)
    batch = _ActiveBatch(z, state, MAX_ACTIVE_SEQUENCES if is_dynamic and isinstance(state, LstmState) else len(z))
    if options.frequency_penalties is not None:
        penalties = options.frequency_penalties.clone()
        penalties[eos_token_id].zero_()  # The end-of-sequence token fills the unused positions of `output_ids`.
        options = options._replace(frequency_penalties=penalties)
    sampler = TokenSampler(decoder, options, z.device)
    # Finished rows that are still in the batch write to the extra column.
    output_ids = torch.full((len(z), max_length + 1), eos_token_id, device=z.device)
    step, last_start_step, sequence_count = 0, 0, len(z)
    while step < last_start_step + max_length:
        indices = batch.sequence_indices
        next_ids = sampler(
            decoder.compute_output_features(batch.state.hidden, batch.z),
            suppress_eos=batch.positions == 0 if step == last_start_step and not options.allow_empty else None,
            generated_ids=None if options.frequency_penalties is None else output_ids[indices],
            keywords=options.keywords and options.keywords.select_unused(indices, output_ids[indices]),
        )
        output_ids[indices, batch.positions] = next_ids
        batch.positions.add_(1).masked_fill_(next_ids == eos_token_id, max_length).clamp_(max=max_length)
        step += 1

        if batch.num_started < sequence_count:
            batch.state = decoder.decode_step(next_ids, batch.z, batch.state)
            if started_count := batch.start_queued((batch.positions == max_length).nonzero()[:, 0]):
                advance_progress(started_count)
                last_start_step = step
            continue
        if is_dynamic or (allow_sync and step % GPU_SYNC_INTERVAL == 0):
            positions = batch.positions.tolist()
            num_finished = positions.count(max_length)
            if num_finished == len(positions):
                break
            if num_finished:
                next_ids = batch.drop_finished(len(positions) - num_finished, next_ids)
                advance_progress(len(positions) - len(next_ids))
        if step < last_start_step + max_length:
            batch.state = decoder.decode_step(next_ids, batch.z, batch.state)
    advance_progress(len(batch.z))

    is_after_eos = F.pad((output_ids[:, : max_length - 1] == eos_token_id).cumsum(1), (1, 0)) > 0
    output_ids = output_ids[:, :max_length].masked_fill(is_after_eos, decoder.config.pad_token_id)
    lengths = (~is_after_eos).sum(1)
    if is_dynamic or allow_sync:
        output_ids = output_ids[:, : int(lengths.max())]
    return output_ids, lengths
