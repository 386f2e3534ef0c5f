"""`SparseCounts` against dense tensors, and each kernel of dc-ETM against its plain form."""

import pytest
import torch
from scipy import sparse, special
from torch.testing import assert_close

from topicvae import DcEtmConfig
from topicvae.models.network_dcetm import (
    compute_log_likelihoods,
    project_topics_by_embedding,
    sample_theta_with_kl,
    sample_weibull_noise,
)
from topicvae.models.ops_dcetm import (
    KERNEL_NAMES,
    SparseCounts,
    compute_log_gamma_1p,
    disable_kernels,
    is_kernel_enabled,
)
from topicvae.models.preprocessing_dcetm import DcEtmPreprocessor


def count_padded_ids(input_ids, attention_mask, vocab_size):
    return DcEtmPreprocessor(DcEtmConfig(vocab_size=vocab_size)).convert_padded_ids(input_ids, attention_mask).counts


def make_random_leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64).mul(2).requires_grad_() for shape in shapes]


def assert_kernel_matches_plain_form(kernel_name, function, inputs, **tolerances):
    """Compare the tensors that `function()` returns, and their gradients with respect to `inputs`."""
    actual = function()
    with disable_kernels(kernel_name):
        expected = function()
    assert_close(actual, expected, **tolerances)
    grad_outputs = [torch.randn_like(output) for output in actual]
    actual_grads = torch.autograd.grad(actual, inputs, grad_outputs)
    assert_close(actual_grads, torch.autograd.grad(expected, inputs, grad_outputs), **tolerances)


def test_all_constructors_give_the_same_counts(dense_counts):
    rows = [torch.repeat_interleave(row.long()).flip(0) for row in dense_counts]
    input_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=30)
    expected = SparseCounts.from_dense(dense_counts)
    for actual in (
        count_padded_ids(input_ids, None, 30),
        count_padded_ids(input_ids % 30, input_ids < 30, 30),
        SparseCounts.from_scipy(sparse.csr_array(dense_counts.numpy())),
    ):
        assert_close(actual.offsets, expected.offsets)
        assert_close(actual.word_ids, expected.word_ids)
        assert_close(actual.counts, expected.counts)
    assert_close(expected.lengths[:, 0], dense_counts.sum(1))
    assert_close(expected.to_dense(), dense_counts)


def test_matmul_and_its_gradient_match_the_dense_product(dense_counts):
    counts, matrix = SparseCounts.from_dense(dense_counts), torch.randn(30, 4, requires_grad=True)
    actual, expected = counts.matmul(matrix, counts.counts), dense_counts @ matrix
    assert_close(actual, expected)
    grad_output = torch.randn_like(actual)
    assert_close(torch.autograd.grad(actual, matrix, grad_output), torch.autograd.grad(expected, matrix, grad_output))


@pytest.mark.parametrize("vocab_size", [30, 1 << 16, (1 << 16) + 1])
def test_transposed_matmul_matches_the_dense_product(vocab_size):
    input_ids = torch.cat([torch.randint(vocab_size, (6, 20)), torch.full((6, 1), vocab_size - 1)], 1)
    counts, matrix = count_padded_ids(input_ids, None, vocab_size), torch.randn(6, 3)
    dense_counts = torch.zeros(6, vocab_size).scatter_add(1, input_ids, torch.ones(input_ids.shape))
    assert_close(counts.transposed_matmul(matrix, counts.counts), dense_counts.T @ matrix)


def test_compute_rates_does_not_overwrite_the_counts_or_earlier_rates(dense_counts):
    counts, is_nonzero = SparseCounts.from_dense(dense_counts.double()), dense_counts > 0
    layers = [(torch.rand(7, size).double(), torch.rand(30, size).double()) for size in (6, 3)]
    rates = [counts.compute_rates(theta, matrix) for theta, matrix in layers]
    assert_close(rates, [(theta @ matrix.T)[is_nonzero] for theta, matrix in layers])
    assert_close(counts.counts, dense_counts.double()[is_nonzero])


@pytest.mark.parametrize(("has_bias", "is_frozen"), [(True, True), (False, True), (True, False)])
def test_topic_word_softmax_kernel_matches_the_plain_form_for_identity_embeddings(has_bias, is_frozen):
    word_embeddings, bias = make_random_leaves((30, 7), (30, 1))
    identity = torch.eye(7, dtype=torch.float64, requires_grad=not is_frozen)
    assert_kernel_matches_plain_form(
        "topic_word_softmax",
        lambda: project_topics_by_embedding(word_embeddings, identity.split([4, 3]), bias if has_bias else None, 0.2),
        [word_embeddings, *[bias] * has_bias, *[identity] * (not is_frozen)],
    )


@pytest.mark.parametrize("vocab_size", [5, 30, 32])
@pytest.mark.parametrize("floor", [0, 0.2])
def test_topic_word_softmax_kernel_matches_the_plain_form(vocab_size, floor):
    inputs = make_random_leaves((vocab_size, 5), (vocab_size, 1), (4, 5), (3, 5))
    word_embeddings, bias, *topic_embeddings = inputs

    def project_topics():
        return project_topics_by_embedding(word_embeddings, topic_embeddings, bias, floor)

    assert_kernel_matches_plain_form("topic_word_softmax", project_topics, inputs)
    probabilities = (word_embeddings @ torch.cat(topic_embeddings).T + bias).softmax(0)
    assert_close(torch.cat(project_topics(), 1), (1 - floor) * probabilities + floor / vocab_size)


@pytest.mark.parametrize("split", [False, True])
def test_poisson_kernel_matches_the_plain_form(dense_counts, split):
    inputs = make_random_leaves((7, 6), (7, 3), (30, 6), (30, 3))

    def compute_layers():
        thetas = [log_theta.exp() for log_theta in inputs[:2]]
        matrices = [logits.softmax(0) for logits in inputs[2:]]
        return [compute_log_likelihoods(SparseCounts.from_dense(dense_counts.double()), thetas, matrices, split)]

    assert_kernel_matches_plain_form("poisson", compute_layers, inputs)


@pytest.mark.parametrize("sample_count", [1, 3])
@pytest.mark.parametrize(
    ("kernel_name", "dtype", "tolerances"),
    [("weibull", torch.float64, {}), ("log_gamma", torch.float32, {"atol": 2e-3, "rtol": 2e-3})],
)
def test_weibull_kernels_match_the_plain_form(sample_count, kernel_name, dtype, tolerances):
    inputs = [torch.rand(5, 4) * 3 + 0.3, torch.randn(5, 4), torch.rand(5, 4) * 5 + 0.01]
    inputs = [value.to(dtype).requires_grad_() for value in inputs]
    noise = sample_weibull_noise((sample_count, 5, 4), torch.device("cpu"), dtype)
    assert_kernel_matches_plain_form(kernel_name, lambda: sample_theta_with_kl(*inputs, noise), inputs, **tolerances)


def test_approximate_log_gamma_and_digamma_match_scipy():
    x = torch.logspace(-6, 12, 5000)
    for actual, function in zip(compute_log_gamma_1p(x.clone()), (special.gammaln, special.digamma), strict=True):
        assert_close(actual.double(), torch.from_numpy(function(1 + x.double().numpy())), rtol=1e-6, atol=1e-4)


def test_disable_kernels_nests_and_restores():
    with disable_kernels("poisson"), disable_kernels("weibull"):
        assert [name for name in KERNEL_NAMES if not is_kernel_enabled(name)] == ["poisson", "weibull"]
    assert all(is_kernel_enabled(name) for name in KERNEL_NAMES)


def test_disable_kernels_rejects_an_unknown_name():
    with pytest.raises(ValueError, match="`names` must be among"), disable_kernels("gaussian"):
        pass


@pytest.mark.parametrize("variant", ["alpha", "beta"])
def test_loss_under_autocast_is_close_to_float32_and_differentiable(make_dcetm, dense_counts, variant):
    model, counts = make_dcetm(variant=variant, biases=True), SparseCounts.from_dense(dense_counts)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(counts=counts, return_loss=True).loss
    assert_close(loss, model(counts=counts, return_loss=True).loss, atol=0, rtol=0.03)
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
