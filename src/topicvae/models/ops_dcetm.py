"""The sparse batch format of dc-ETM, and the kernels that speed up its equations.

The plain form of each kernel is in `network_dcetm.py`. `benchmarks/kernels.py` measures the time that each one saves.
Inference code reads sizes from `shape`, because `len` would fix a dynamic dimension in `torch.export`.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

EPSILON = 1e-20  # Keeps logarithms and quotients finite in float32.
MIN_NORM = 1e-12
KERNEL_NAMES = ("topic_word_softmax", "poisson", "weibull", "log_gamma")
EULER_GAMMA = 0.5772156649015329
LOG2_E = math.log2(math.e)
MIN_EXPONENT = -80  # In base 2. Smaller probabilities would produce subnormal numbers, which are slow.
REDUCTION_BLOCK_COUNT = 16

# Constants as tensors, because torch would convert a Python number at each use.
_ONE, _HALF_LOG_2_PI = torch.tensor([1, math.log(2 * math.pi) / 2], dtype=torch.float32, device="cpu")
# torch warns once that CSR tensors are in beta. The filter is applied here because it is not thread-safe.
with warnings.catch_warnings(action="ignore"):
    _ONE.expand(1, 1).to_sparse_csr()
_disabled_kernels: ContextVar[tuple[str, ...]] = ContextVar("disabled_kernels", default=())


class SparseCounts:
    """The word counts of a batch of documents, as a matrix in compressed sparse row (CSR) format.

    Args:
        offsets: Shape `(batch_size + 1,)`. Document `d` has the entries from `offsets[d]` up to `offsets[d + 1]`.
        word_ids: The word of each entry, of shape `(num_nonzeros,)`. Sorted and distinct within a document.
        counts: The count of each entry, of shape `(num_nonzeros,)`.
        vocab_size: The number of columns.

    Example:
        >>> counts = SparseCounts.from_dense(torch.tensor([[2, 0, 1], [0, 4, 0]]))
        >>> counts.word_ids.tolist(), counts.lengths.tolist()
        ([0, 2, 1], [[3.0], [4.0]])
    """

    def __init__(self, offsets: Tensor, word_ids: Tensor, counts: Tensor, vocab_size: int) -> None:
        self.offsets = offsets
        self.word_ids = word_ids
        self.counts = counts
        self.vocab_size = vocab_size

    @classmethod
    def from_occurrences(cls, row_ids: Tensor, word_ids: Tensor, batch_size: int, vocab_size: int) -> SparseCounts:
        """Count the occurrences of `word_ids` in the documents `row_ids`, except ids of `vocab_size` or more."""
        flat_indices, counts = (row_ids * vocab_size + word_ids)[word_ids < vocab_size].unique(return_counts=True)
        offsets = compute_offsets(flat_indices // vocab_size, batch_size)
        return cls(offsets, flat_indices % vocab_size, counts.float(), vocab_size)

    @classmethod
    def from_dense(cls, counts: Tensor) -> SparseCounts:
        """Compress `counts` of shape `(batch_size, vocab_size)`."""
        row_ids, word_ids = counts.nonzero(as_tuple=True)
        return cls(compute_offsets(row_ids, len(counts)), word_ids, upcast(counts[row_ids, word_ids]), counts.shape[1])

    @classmethod
    def from_scipy(cls, matrix: Any, device: torch.device | str = "cpu") -> SparseCounts:
        """Convert a SciPy CSR matrix that is in canonical format."""
        offsets = torch.as_tensor(matrix.indptr, device=device).long()
        word_ids = torch.as_tensor(matrix.indices, device=device).long()
        return cls(offsets, word_ids, torch.as_tensor(matrix.data, device=device).float(), matrix.shape[1])

    def __len__(self) -> int:
        """Return the number of documents."""
        return self.batch_size

    @property
    def batch_size(self) -> int:
        """The number of documents."""
        return self.offsets.shape[0] - 1

    @cached_property
    def row_ids(self) -> Tensor:
        """The document of each entry, of shape `(num_nonzeros,)`."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=self.word_ids.shape[0])

    @cached_property
    def lengths(self) -> Tensor:
        """The number of words in each document, of shape `(batch_size, 1)`."""
        return self.segment_sum(self.counts)[:, None]

    def to_dense(self) -> Tensor:
        """Return the counts with shape `(batch_size, vocab_size)`."""
        return self.counts.new_zeros(len(self), self.vocab_size).index_put_((self.row_ids, self.word_ids), self.counts)

    def reweight(self, word_weights: Tensor, exponent: float = 1.0) -> SparseCounts:
        """Multiply each count by its word's `word_weights**exponent`, and restore each document's length."""
        counts = self.counts * word_weights.index_select(0, self.word_ids).pow(exponent)
        counts *= (self.lengths[:, 0] / self.segment_sum(counts)).index_select(0, self.row_ids)
        return SparseCounts(self.offsets, self.word_ids, counts, self.vocab_size)

    def compute_normalized_weights(self, word_weights: Tensor) -> Tensor:
        """Look up each entry in `word_weights`, ignoring its count, and scale each document to unit L2 norm."""
        values = word_weights.index_select(0, self.word_ids).to(self.counts.dtype)
        return values * self.segment_sum(values.square()).rsqrt().index_select(0, self.row_ids)

    def segment_sum(self, values: Tensor) -> Tensor:
        """Sum `values` within each document: `(num_nonzeros, ...)` to `(batch_size, ...)`."""
        return torch.segment_reduce(values, "sum", offsets=self.offsets, unsafe=True, initial=0)

    def matmul(self, matrix: Tensor, values: Tensor) -> Tensor:
        """Compute `X @ matrix`, where X has `values` as its entries: `(vocab_size, n)` to `(batch_size, n)`."""
        return _csr_matmul(self.offsets, self.word_ids, values, matrix)

    def transposed_matmul(self, matrix: Tensor, values: Tensor) -> Tensor:
        """Compute `X.T @ matrix`, where X has `values` as its entries: `(batch_size, n)` to `(vocab_size, n)`."""
        offsets, row_ids, order = self._csc_indices
        return _csr_matmul(offsets, row_ids, values.index_select(0, order), matrix)

    @torch.no_grad()
    def compute_rates(self, theta: Tensor, topic_word_matrix: Tensor) -> Tensor:
        """Compute `theta @ topic_word_matrix.T + EPSILON` at the nonzero counts only, without a gradient.

        Args:
            theta: Shape `(batch_size, num_topics)`.
            topic_word_matrix: Shape `(vocab_size, num_topics)`.

        Returns:
            The Poisson rate of each entry, of shape `(num_nonzeros,)`.
        """
        if torch.compiler.is_exporting():  # `torch.export` cannot trace sparse tensors.
            return (theta[self.row_ids] * topic_word_matrix[self.word_ids]).sum(dim=1) + EPSILON
        buffer = self._csr_buffer
        factors = theta.to(buffer.dtype), topic_word_matrix.T.to(buffer.dtype)
        return torch.sparse.sampled_addmm(buffer, *factors, beta=0, out=buffer).values() + EPSILON

    @cached_property
    def _csc_indices(self) -> tuple[Tensor, Tensor, Tensor]:
        """The column offsets, the row ids in column order, and the permutation of the entries into that order."""
        sorted_word_ids, order = self.word_ids.sort(stable=True)
        return compute_offsets(sorted_word_ids, self.vocab_size), self.row_ids.index_select(0, order), order

    @cached_property
    def _csr_buffer(self) -> Tensor:
        """A sparse tensor with the sparsity pattern of the counts, whose values `compute_rates` overwrites."""
        values, shape = torch.zeros_like(self.counts), (len(self), self.vocab_size)
        return torch.sparse_csr_tensor(self.offsets, self.word_ids, values, shape, check_invariants=False)


def compute_offsets(sorted_ids: Tensor, id_count: int) -> Tensor:
    """Find the index at which each id starts. Unlike `bincount`, this does not synchronize a GPU with the host."""
    return torch.searchsorted(sorted_ids.contiguous(), torch.arange(id_count + 1, device=sorted_ids.device))


def _csr_matmul(offsets: Tensor, column_ids: Tensor, values: Tensor, matrix: Tensor) -> Tensor:
    # On the CPU, `embedding_bag` is several times faster than `torch.sparse.mm`.
    if not torch.is_grad_enabled():
        matrix = matrix.detach()  # Otherwise `embedding_bag` computes the indices for a backward pass.
    weights = values.to(matrix.dtype)
    return torch.embedding_bag(matrix, column_ids, offsets, per_sample_weights=weights, include_last_offset=True)[0]


@contextmanager
def disable_kernels(*names: str) -> Iterator[None]:
    """Run the plain form of the kernels in `names` within the block, or of all kernels if no name is given.

    Raises:
        ValueError: If a name is not in `KERNEL_NAMES`.
    """
    if not set(names) <= set(KERNEL_NAMES):
        raise ValueError(f"`names` must be among {KERNEL_NAMES}, got {names}.")
    token = _disabled_kernels.set(_disabled_kernels.get() + (names or KERNEL_NAMES))
    try:
        yield
    finally:
        _disabled_kernels.reset(token)


def is_kernel_enabled(name: str) -> bool:
    """Return False within a `disable_kernels` block that covers the kernel `name`, and within `torch.export`."""
    return name not in _disabled_kernels.get() and not torch.compiler.is_exporting()


def upcast(tensor: Tensor) -> Tensor:
    """Convert half precision and integers to float32, which logarithms and sums over the vocabulary need."""
    return tensor if tensor.dtype == torch.float32 else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def find_nonzero_rows(matrix: Tensor) -> Tensor:
    """Return `matrix.any(dim=1)` for rows of a norm near 1 or 0. The norm is several times faster to compute."""
    return torch.linalg.vector_norm(matrix, dim=1) > 0


def normalize_rows(matrix: Tensor, norm: Tensor | float = 1.0) -> Tensor:
    """Scale each nonzero row to the Euclidean `norm`, with one division per row instead of one per element."""
    return matrix * (norm / torch.linalg.vector_norm(matrix, dim=1, keepdim=True).clamp(min=MIN_NORM))


def _reduce_rows(reduce: Callable[..., Tensor], matrix: Tensor) -> Tensor:
    """Compute `reduce(matrix, dim=0)` in blocks of rows.

    torch would divide this reduction among threads by column, and the neighboring operators by row, so that each
    thread would read data from another core's cache.
    """
    block_count = min(REDUCTION_BLOCK_COUNT, len(matrix))
    blocks, remainder = matrix.tensor_split([len(matrix) // block_count * block_count])
    return reduce(torch.cat([reduce(blocks.unflatten(0, (block_count, -1)), dim=1), remainder]), dim=0)


def _is_identity(matrix: Tensor) -> bool:
    """Return whether `matrix` is an identity matrix, or False if the test would synchronize a GPU or break a graph."""
    return matrix.is_cpu and not torch.compiler.is_compiling() and matrix.equal(torch.eye(len(matrix)).to(matrix))


class TopicWordSoftmax(torch.autograd.Function):
    """The kernel of Eq. 3. It uses one matrix product for all layers, and works in place on the result.

    It skips the product if the topic embeddings are a constant identity matrix.
    """

    @staticmethod
    def forward(
        ctx: Any, word_embeddings: Tensor, topic_embeddings: Tensor, bias: Tensor | None, floor: float, sizes: list[int]
    ) -> tuple[Tensor, ...]:
        """Return a contiguous matrix for each layer. `topic_embeddings` concatenates layers of the given `sizes`."""
        device_type = word_embeddings.device.type
        ctx.is_identity = not ctx.needs_input_grad[1] and _is_identity(topic_embeddings)
        if ctx.is_identity:
            logits = upcast(word_embeddings) + (0 if bias is None else bias)
        else:
            if torch.is_autocast_enabled(device_type):  # Cast once for both passes.
                word_embeddings = word_embeddings.to(torch.get_autocast_dtype(device_type))
            logits = upcast(word_embeddings @ topic_embeddings.to(word_embeddings).T)
            if bias is not None:
                logits += bias

        # On the CPU, exp2 is three times as fast as exp.
        shift = -LOG2_E * _reduce_rows(torch.amax, logits)
        exponentials = torch.add(shift, logits, alpha=LOG2_E, out=logits).clamp_(min=MIN_EXPONENT).exp2_()
        scales = (1 - floor) / _reduce_rows(torch.sum, exponentials)
        ctx.save_for_backward(word_embeddings, topic_embeddings, exponentials, scales)
        ctx.floor, ctx.sizes = floor, sizes

        min_probability = scales.new_full((), floor / len(word_embeddings))
        return tuple(
            torch.addcmul(min_probability, layer, scale)
            for layer, scale in zip(exponentials.split(sizes, dim=1), scales.split(sizes), strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grad_matrices: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the word embeddings, the topic embeddings and the bias."""
        word_embeddings, topic_embeddings, exponentials, scales = ctx.saved_tensors
        # The gradient of the logits is `unscaled_grad * scales`. The scales are applied to smaller tensors instead.
        unscaled_grad = torch.empty_like(exponentials)
        layers, outputs = exponentials.split(ctx.sizes, dim=1), unscaled_grad.split(ctx.sizes, dim=1)
        for grad_matrix, layer, output in zip(grad_matrices, layers, outputs, strict=True):
            torch.mul(grad_matrix, layer, out=output)
        expected_grad = _reduce_rows(torch.sum, unscaled_grad) * scales / (1 - ctx.floor)
        unscaled_grad.addcmul_(exponentials, expected_grad, value=-1)

        grad_bias = unscaled_grad @ scales[:, None] if ctx.needs_input_grad[2] else None
        if ctx.is_identity:
            return unscaled_grad.mul_(scales), None, grad_bias, None, None
        unscaled_grad = unscaled_grad.to(word_embeddings)
        grad_word_embeddings = unscaled_grad @ (scales[:, None] * topic_embeddings).to(word_embeddings)
        grad_topic_embeddings = scales[:, None] * (unscaled_grad.T @ word_embeddings)
        return grad_word_embeddings, grad_topic_embeddings, grad_bias, None, None


class SparsePoissonLikelihood(torch.autograd.Function):
    """The kernel of the likelihood term of Eq. 11. It computes Poisson rates at the nonzero counts only.

    The zero counts contribute only minus their rates. Each topic sums to 1, so all rates sum to `theta.sum()`.
    """

    @staticmethod
    def forward(ctx: Any, counts: SparseCounts, split: bool, *factors: Tensor) -> Tensor:
        """Return the log-likelihoods. `factors` holds each layer's theta, then each layer's topic-word matrix."""
        thetas, matrices = _split_factors(factors)
        rates = torch.stack([counts.compute_rates(*layer) for layer in zip(thetas, matrices, strict=True)])
        targets = counts.counts * F.normalize(rates, p=1, dim=0, eps=0) if split else counts.counts
        ctx.counts = counts
        ctx.save_for_backward(targets / rates, *factors)
        nonzero_terms = rates.log_().mul_(targets).sub_((targets + 1).lgamma_())
        return counts.segment_sum(nonzero_terms.T).T - torch.stack([theta.sum(dim=1) for theta in thetas])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient of each factor, which takes one sparse matrix product."""
        counts, (count_rate_ratios, *factors) = ctx.counts, ctx.saved_tensors
        grad_rates = grad_output.gather(1, counts.row_ids.expand_as(count_rate_ratios)).mul_(count_rate_ratios)
        grad_thetas, grad_matrices = [], []
        for layer, (theta, matrix) in enumerate(zip(*_split_factors(factors), strict=True)):
            grad_thetas.append(counts.matmul(matrix, grad_rates[layer]).sub_(grad_output[layer, :, None]))
            grad_matrices.append(counts.transposed_matmul(theta, grad_rates[layer]))
        return None, None, *grad_thetas, *grad_matrices


def _split_factors(factors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    layer_count = len(factors) // 2
    return factors[:layer_count], factors[layer_count:]


class WeibullSampleAndKl(torch.autograd.Function):
    """The kernel of Eq. 9 and Eq. 12. Its backward pass takes half as many operators as that of autograd."""

    @staticmethod
    def forward(ctx: Any, shape: Tensor, log_mean: Tensor, prior_shape: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return theta and the KL divergence."""
        inverse_shape, mean = shape.reciprocal(), log_mean.exp()
        log_gammas, digammas = compute_log_gamma_1p(torch.stack([inverse_shape, prior_shape.expand_as(shape)]))
        shape_log_gamma, prior_log_gamma = log_gammas.unbind()
        log_scale = log_mean - shape_log_gamma

        theta, theta_derivative = _average_samples(log_scale, inverse_shape, noise)

        expected_log_theta = log_scale.sub_(inverse_shape, alpha=EULER_GAMMA)
        kl = prior_log_gamma.add_((shape / prior_shape).log_()).add_(mean)
        kl.addcmul_(prior_shape, expected_log_theta, value=-1)
        ctx.save_for_backward(inverse_shape, mean, prior_shape, expected_log_theta, theta, theta_derivative, digammas)
        return theta, kl.sum(dim=1).sub_(shape.shape[1] * (EULER_GAMMA + 1))

    @staticmethod
    def backward(ctx: Any, grad_theta: Tensor, grad_kl: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `shape`, `log_mean` and `prior_shape`."""
        inverse_shape, mean, prior_shape, expected_log_theta, theta, theta_derivative, digammas = ctx.saved_tensors
        shape_digamma, prior_digamma = digammas.unbind()
        grad_kl = grad_kl[:, None]
        grad_expected_log_theta = -grad_kl * prior_shape
        grad_log_scale = grad_expected_log_theta.addcmul(grad_theta, theta)
        negative_grad_inverse_shape = (shape_digamma * grad_log_scale).add_(grad_expected_log_theta, alpha=EULER_GAMMA)
        negative_grad_inverse_shape.addcmul_(grad_theta, theta_derivative, value=-1)
        grad_shape = grad_kl.addcmul(negative_grad_inverse_shape, inverse_shape).mul_(inverse_shape)
        grad_log_mean = grad_log_scale.addcmul_(grad_kl, mean)
        if not ctx.needs_input_grad[2]:
            return grad_shape, grad_log_mean, None, None
        grad_prior_shape = (prior_digamma - expected_log_theta).mul_(grad_kl).addcdiv_(grad_kl, prior_shape, value=-1)
        return grad_shape, grad_log_mean, grad_prior_shape, None


def _average_samples(log_scale: Tensor, inverse_shape: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of the Weibull samples, and its derivative with respect to `inverse_shape` at a fixed scale."""
    if len(noise) == 1 or not noise.is_cpu or torch.compiler.is_compiling():
        samples = log_scale.addcmul(noise, inverse_shape).clamp_(min=math.log(EPSILON)).exp_()
        if len(noise) == 1:
            return samples[0], noise[0] * samples[0]
        return samples.mean(dim=0), (noise * samples).mean(dim=0)
    # One sample at a time fits in the CPU's cache, and exp2 is three times as fast as exp.
    intercept, slope = LOG2_E * log_scale, LOG2_E * inverse_shape
    total, derivative, sample = torch.zeros_like(slope), torch.zeros_like(slope), torch.empty_like(slope)
    for sample_noise in noise:
        total += torch.addcmul(intercept, sample_noise, slope, out=sample).clamp_(min=math.log2(EPSILON)).exp2_()
        derivative.addcmul_(sample_noise, sample)
    return total.div_(len(noise)), derivative.div_(len(noise))


def compute_log_gamma_1p(x: Tensor) -> tuple[Tensor, Tensor]:
    """Compute ln Gamma(1 + x) and its derivative, digamma(1 + x), for x >= 0. This may overwrite `x`.

    For float32 on the CPU, where torch's functions are slow, both are approximations with an absolute error below
    1e-4. They are Stirling's series at y = x + 1/2, with a rational function fitted to the remainder:

        ln Gamma(1 + x) ~ y ln y - y + ln(2 pi) / 2 - 1 / (24 (y + 0.0699 / (y + 0.4207)))
        digamma(1 + x)  ~ ln y + 0.04364 / (y^2 + 0.1426 y + 0.05534)
    """
    if not (x.is_cpu and x.dtype == torch.float32 and is_kernel_enabled("log_gamma")):
        return torch.lgamma(1 + x), torch.digamma(1 + x)
    y = x.add_(_ONE, alpha=0.5)
    log_y = y.log()
    series = y.add(_ONE, alpha=0.4207)
    torch.addcdiv(y, _ONE, series, value=0.0699, out=series)
    torch.addcdiv(y, _ONE, series, value=1 / 24, out=series).addcmul_(y, log_y, value=-1)
    log_gamma = torch.sub(_HALF_LOG_2_PI, series, out=series)
    denominator = y.addcmul_(y, y, value=1 / 0.1426).add_(_ONE, alpha=0.05534 / 0.1426)
    return log_gamma, log_y.addcdiv_(_ONE, denominator, value=0.04364 / 0.1426)
