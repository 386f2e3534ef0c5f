"""Latent semantic analysis (LSA), which provides the document features that initialize both models."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.ops_dcetm import SparseCounts

IDF_POWER = 1.5  # at 1, frequent words dominate the similarity of documents; at 2, rare names do
POWER_ITERATION_COUNT = 4
OVERSAMPLE_COUNT = 32  # additional dimensions of the random subspace, which make the leading ones more accurate


def fit_lsa(counts: SparseCounts, num_components: int) -> tuple[Tensor, Tensor]:
    """Fit LSA to the idf-weighted, L2-normalized word indicators of the documents.

    Returns:
        The idf weights, of shape `(vocab_size,)`, and the projection, of shape `(vocab_size, num_components)`.
    """
    idf = compute_idf_weights(torch.bincount(counts.word_ids, minlength=counts.vocab_size), len(counts))
    return idf, compute_right_singular_vectors(counts, counts.compute_normalized_weights(idf), num_components)


def compute_idf_weights(document_counts: Tensor, num_documents: int) -> Tensor:
    """Return the smoothed inverse document frequencies, raised to `IDF_POWER`.

    Args:
        document_counts: The number of documents that contain each word, of shape `(vocab_size,)`.
        num_documents: The total number of documents.
    """
    return (((1 + num_documents) / (1 + document_counts)).log() + 1) ** IDF_POWER


def compute_document_frequencies(idf: Tensor) -> Tensor:
    """Recover from `idf` the smoothed fraction of the documents that contain each word."""
    return (1 - idf ** (1 / IDF_POWER)).exp()


def compute_right_singular_vectors(counts: SparseCounts, values: Tensor, num_components: int) -> Tensor:
    """Approximate the leading right singular vectors of a sparse matrix by randomized subspace iteration.

    `sklearn.utils.extmath.randomized_svd` is as accurate, but slower: SciPy's sparse products use one thread.

    Args:
        counts: The sparsity pattern of the matrix, of shape `(num_documents, vocab_size)`.
        values: The matrix's nonzero values, of the same shape as `counts.counts`.
        num_components: The number of vectors.

    Returns:
        The vectors as columns, of shape `(vocab_size, num_components)`. Those beyond the rank are close to zero.
    """
    basis = torch.randn(len(counts), num_components + OVERSAMPLE_COUNT)
    for _ in range(POWER_ITERATION_COUNT):
        basis = counts.matmul(counts.transposed_matmul(basis, values), values)
        basis = torch.linalg.qr(basis).Q.contiguous()
    sketch = counts.transposed_matmul(basis, values)
    # The large epsilon keeps the rounding errors beyond the rank from being scaled to unit length.
    vectors = F.normalize(sketch @ compute_principal_axes(sketch, num_components), dim=0, eps=1e-3)
    return F.pad(vectors, (0, num_components - vectors.shape[1]))


def compute_principal_axes(matrix: Tensor, num_components: int) -> Tensor:
    """Return at most `num_components` leading right singular vectors of a dense `matrix`, as columns."""
    return torch.linalg.eigh((matrix.T @ matrix).double()).eigenvectors.flip(1)[:, :num_components].float()
