"""Pad passages into batches on a device, and infer their latents batch by batch."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ...models.modeling_fetlm import FetLmModel, Latents
from ...text.passages import Passages
from ...training.data import RaggedDeviceArray

INFERENCE_BATCH_TOKENS = 16_384


class PassageCollator:
    """Builds right-padded batches of passages. On a GPU, it keeps the passages in device memory if they fit.

    Args:
        passages: The passages that row indices refer to.
        bos_token_id: The token that starts each row of a batch.
        device: The device of the batches.
    """

    def __init__(self, passages: Passages, bos_token_id: int, device: torch.device) -> None:
        self.passages = passages
        self.bos_token_id = bos_token_id
        self.device_array = RaggedDeviceArray(passages.offsets, [passages.token_ids], device)

    def __call__(self, row_indices: NDArray[np.intp]) -> tuple[Tensor, Tensor]:
        """Pad the passages at `row_indices` with zeros.

        Returns:
            The input IDs, of shape `(batch_size, sequence_length)`, and the number of tokens in each row, of shape
            `(batch_size,)`. Both include the BOS token.
        """
        offsets, [token_ids] = self.device_array.take(row_indices)
        lengths = offsets.diff()
        # The maximum is computed on the host, to avoid a device synchronization.
        positions = torch.arange(int(self.passages.lengths[row_indices].max()), device=lengths.device)
        padding_index = len(token_ids)
        indices = torch.where(positions < lengths[:, None], offsets[:-1, None] + positions, padding_index)
        input_ids = F.pad(token_ids.long(), (0, 1))[indices]
        return F.pad(input_ids, (1, 0), value=self.bos_token_id), lengths + 1


def create_attention_mask(input_ids: Tensor, lengths: Tensor) -> Tensor:
    """Return a Boolean mask with the shape of the right-padded `input_ids`, which is False at the padding."""
    return torch.arange(input_ids.shape[1], device=input_ids.device) < lengths[:, None]


@torch.no_grad()
def iter_latents(
    model: FetLmModel, passages: Passages, sample: bool = False
) -> Iterator[tuple[NDArray[np.intp], Latents]]:
    """Yield the row indices and the posterior means or samples of each batch of `passages`, of any length."""
    collator = PassageCollator(passages, model.config.bos_token_id, model.device)
    for row_indices in passages.iter_sorted_batches(INFERENCE_BATCH_TOKENS):
        yield row_indices, model.infer_latents(model.encode(*collator(row_indices), truncate=True), sample=sample)


def compute_posterior_means(model: FetLmModel, passages: Passages) -> NDArray[np.float32]:
    """Return the concatenation of z_t and z_s, of shape `(num_passages, num_topics + sequence_size)`."""
    means = np.empty((len(passages), model.config.num_topics + model.config.sequence_size), np.float32)
    for row_indices, latents in iter_latents(model, passages):
        means[row_indices] = latents.z.cpu().numpy()
    return means
