"""Batching: samplers of row indices, and a ragged array from which batches are gathered on the device."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..models.layers_topicvae import move_to_device

LENGTH_JITTER = 2.0  # noise that is added to lengths before sorting, so that batches differ between epochs
MAX_GPU_MEMORY_FRACTION = 0.25  # of the free memory; a larger corpus stays on the host


def count_batches_per_epoch(row_count: int, batch_size: int) -> int:
    """Return the number of equal batches whose size is closest to `batch_size`, with at least 2 rows in each."""
    return max(1, min(round(row_count / batch_size), row_count // 2))


def iter_shuffled_batches(row_count: int, batch_size: int, seed: int) -> Iterator[NDArray[np.intp]]:
    """Yield batches of row indices indefinitely. Each epoch is a random permutation of the rows."""
    rng = np.random.default_rng(seed)
    while True:
        yield from np.array_split(rng.permutation(row_count), count_batches_per_epoch(row_count, batch_size))


def iter_bucketed_batches(lengths: NDArray[np.int64], batch_size: int, seed: int) -> Iterator[NDArray[np.intp]]:
    """Yield batches of row indices indefinitely, grouping rows of similar `lengths` to minimize padding."""
    rng = np.random.default_rng(seed)
    while True:
        sorted_rows = np.argsort(lengths + rng.uniform(0, LENGTH_JITTER, len(lengths)))
        batches = np.array_split(sorted_rows, count_batches_per_epoch(len(lengths), batch_size))
        for index in rng.permutation(len(batches)):
            yield batches[index]


def shard_batch(batch: NDArray[np.intp], process_index: int, num_processes: int) -> NDArray[np.intp]:
    """Return one process's rows of `batch`.

    All shards have the same size, so that their losses have the same weight. If `num_processes` does not divide the
    batch size, the first rows are repeated.
    """
    padding = -len(batch) % num_processes
    return np.resize(batch, len(batch) + padding)[process_index::num_processes]


class RaggedDeviceArray:
    """Rows of variable length, from which batches are gathered without a host-device synchronization.

    The values are stored on `device` if they fit, and are otherwise copied batch by batch. The offsets stay on the
    host, which therefore knows the size of every batch.

    Args:
        offsets: The row boundaries, of shape `(row_count + 1,)`.
        arrays: Flat arrays that share the offsets. Row i of each is `array[offsets[i]:offsets[i + 1]]`.
        device: The device on which batches are returned.
    """

    def __init__(self, offsets: NDArray[Any], arrays: list[NDArray[Any]], device: torch.device) -> None:
        byte_count = sum(array.nbytes for array in arrays)
        fits_on_gpu = (
            device.type == "cuda" and byte_count < MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
        )
        self.offsets = offsets
        self.device = device
        self.storage_device = device if fits_on_gpu else torch.device("cpu")
        self.arrays = [torch.as_tensor(array, device=self.storage_device) for array in arrays]

    def take(self, row_indices: NDArray[np.intp]) -> tuple[Tensor, list[Tensor]]:
        """Gather rows on `device`.

        Returns:
            The batch's row boundaries, of shape `(len(row_indices) + 1,)`, and its flat values from each array.
        """
        starts = self.offsets[row_indices].astype(np.int64)
        lengths = self.offsets[row_indices + 1] - starts
        batch_offsets = np.append(0, lengths.cumsum())
        value_indices = (starts - batch_offsets[:-1]).repeat(lengths) + np.arange(batch_offsets[-1])
        index = move_to_device(torch.from_numpy(value_indices), self.storage_device)
        values = [move_to_device(array.index_select(0, index), self.device) for array in self.arrays]
        return move_to_device(torch.from_numpy(batch_offsets), self.device), values
