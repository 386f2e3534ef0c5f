"""Device handling, distributed batch statistics and caching that both models share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F

MIN_SKETCHED_ELEMENTS = 100_000
SKETCH_BLOCK_SIZE = 32

_static_shapes = ContextVar("static_shapes", default=False)
_synchronize_batches = ContextVar("synchronize_batches", default=False)


@contextmanager
def static_shapes() -> Iterator[None]:
    """Use the GPU's fixed tensor shapes on every device within the block."""
    token = _static_shapes.set(True)
    try:
        yield
    finally:
        _static_shapes.reset(token)


def supports_dynamic_shapes(device: torch.device) -> bool:
    """Return whether tensor shapes may depend on tensor values, which on a GPU would synchronize with the host."""
    return device.type == "cpu" and not _static_shapes.get()


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`. An upload to a GPU goes through pinned memory, so that it does not block the host."""
    if device.type == "cuda" and not tensor.is_cuda:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def synchronize_batch_statistics(enabled: bool = True) -> Iterator[None]:
    """Compute batch statistics over the rows of all processes within the block.

    Every process must then make the same sequence of model calls, with the same batch size.
    """
    token = _synchronize_batches.set(enabled)
    try:
        yield
    finally:
        _synchronize_batches.reset(token)


def all_gather(rows: Tensor) -> Tensor:
    """Concatenate the `rows` of all processes in rank order, if batch statistics are synchronized."""
    return _AllGather.apply(rows) if _synchronize_batches.get() else rows


def _get_local_shard(rows: Tensor) -> Tensor:
    return rows.chunk(distributed.get_world_size())[distributed.get_rank()]


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        shards = rows.new_empty(distributed.get_world_size(), *rows.shape)
        distributed.all_gather(list(shards), rows.contiguous())
        return shards.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        grad_sum = grad_output.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(grad_sum)  # The loss of every process depends on the local rows.
        return _get_local_shard(grad_sum)


class BatchNorm(nn.BatchNorm1d):
    """Batch normalization that follows `synchronize_batch_statistics` and can train on a single row."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Normalize `(batch_size, num_features)`. A single row has no variance, so it uses the running statistics."""
        hidden_states = hidden_states.to(self.weight)
        is_synchronized = self.training and _synchronize_batches.get()
        if is_synchronized:
            hidden_states = all_gather(hidden_states)
        use_batch_statistics = self.training and len(hidden_states) > 1
        hidden_states = F.batch_norm(
            hidden_states, self.running_mean, self.running_var, self.weight, self.bias, use_batch_statistics
        )
        return _get_local_shard(hidden_states) if is_synchronized else hidden_states


class WeightCache[T]:
    """Cache one value that is derived from weights, until those weights change.

    Each lookup compares the weights with a snapshot, because edits through `.data` and fused optimizers do not
    increment a tensor's version counter. A large matrix is represented by `_compute_sketch`, and any other tensor by
    its bits. A copied or unpickled cache is empty.
    """

    def __init__(self) -> None:
        self._entry: tuple[object, list[Tensor], T] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def clear(self) -> None:
        """Release the value and the snapshot."""
        self._entry = None

    def get_or_compute(self, weights: Iterable[Tensor], compute: Callable[[], T], settings: object = None) -> T:
        """Return the cached value if it is valid, and otherwise cache and return `compute()`.

        Args:
            weights: Every tensor that the value depends on.
            compute: Computes the value. It runs without gradients and outside inference mode.
            settings: Everything else that the value depends on. It is compared with `==`.
        """
        weights = list(weights)
        key = settings, [(weight.shape, weight.dtype, weight.device) for weight in weights]
        weight_bits = [_view_as_integers(_compute_sketch(weight.detach())) for weight in weights]
        if self._entry is not None:
            cached_key, snapshot, value = self._entry
            if cached_key == key and all(map(torch.equal, snapshot, weight_bits)):
                return value
        # Inference tensors could not be used in a later call that records gradients.
        with torch.inference_mode(False), torch.no_grad():
            value = compute()
            self._entry = key, [bits.clone() for bits in weight_bits], value
        return value


def _compute_sketch(tensor: Tensor) -> Tensor:
    """Reduce a large float32 matrix to weighted sums over blocks of its rows. Other tensors are returned unchanged.

    This reads the matrix once, several times faster than a comparison with a copy. Every element has a coefficient of
    magnitude 1 to 2 that is unique in its sum, so the sums reflect any edit that exceeds their rounding error.
    """
    if tensor.numel() < MIN_SKETCHED_ELEMENTS or tensor.dim() != 2 or tensor.dtype != torch.float32:
        return tensor
    rows, offsets, coefficients = _build_sketch_operands(tensor.shape[0], tensor.device)
    return torch.embedding_bag(tensor, rows, offsets, per_sample_weights=coefficients)[0]


@lru_cache(maxsize=32)
def _build_sketch_operands(row_count: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the row indices, the offset of each block and the coefficient of each row."""
    rows = torch.arange(row_count, device=device)
    coefficients = torch.linspace(1, 2, SKETCH_BLOCK_SIZE, dtype=torch.float32, device=device)
    coefficients[::2] *= -1  # The alternating signs keep the sums, and so their rounding errors, small.
    return rows, rows[::SKETCH_BLOCK_SIZE].clone(), coefficients[rows % SKETCH_BLOCK_SIZE]


def _view_as_integers(tensor: Tensor) -> Tensor:
    """View the bits of `tensor` as the widest integers that fit. They compare faster than floats, and NaN is equal."""
    data = tensor.reshape(-1).contiguous().view(torch.uint8)
    for dtype in (torch.int64, torch.int32, torch.int16):
        if data.shape[0] % dtype.itemsize == 0 and data.storage_offset() % dtype.itemsize == 0:
            return data.view(dtype)
    return data
