"""The Weibull posterior of dc-ETM, with and without its kernel, against SciPy."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from topicvae.models.network_dcetm import compute_kl_divergence, sample_theta_with_kl, sample_weibull_noise
from topicvae.models.ops_dcetm import SparseCounts, disable_kernels
from topicvae.models.preprocessing_dcetm import Documents


@pytest.fixture(autouse=True, params=[nullcontext, disable_kernels], ids=["kernels", "plain"])
def implementation(request):
    with request.param():
        yield


def sample_posterior(shape, log_mean, prior_shape, sample_count=1):
    noise = sample_weibull_noise((sample_count, *shape.shape), shape.device, shape.dtype)
    return sample_theta_with_kl(shape, log_mean, prior_shape, noise)


def sample_scalar_posterior(shape, mean, prior_shape=1.0, sample_count=1):
    """Return 20,000 independent values of theta, and the KL divergence."""
    inputs = (torch.full((20_000, 1), value).double() for value in (shape, np.log(mean), prior_shape))
    theta, kl = sample_posterior(*inputs, sample_count)
    return theta[:, 0].numpy(), kl[0].item()


def make_scipy_weibull(shape, mean):
    return stats.weibull_min(shape, scale=mean / stats.weibull_min(shape).mean())


@pytest.mark.parametrize(
    ("shape", "mean", "prior_shape"), [(0.5, 0.3, 0.1), (1.0, 2.0, 3.0), (4.0, 20.0, 15.0), (2, 0.1, 2)]
)
def test_kl_matches_a_monte_carlo_estimate(shape, mean, prior_shape):
    _, kl = sample_scalar_posterior(shape, mean, prior_shape)
    posterior = make_scipy_weibull(shape, mean)
    samples = posterior.rvs(400_000, random_state=0)
    log_ratios = posterior.logpdf(samples) - stats.gamma(prior_shape).logpdf(samples)
    assert kl == pytest.approx(log_ratios.mean(), abs=4 * log_ratios.std() / np.sqrt(len(log_ratios)))


def test_kl_is_zero_between_identical_exponential_distributions():
    _, kl = sample_scalar_posterior(shape=1.0, mean=1.0)
    assert kl == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("shape", [0.5, 1.0, 5.0])
def test_samples_follow_the_weibull_distribution_with_the_given_mean(shape):
    samples, _ = sample_scalar_posterior(shape, mean=3.0)
    assert stats.kstest(samples, make_scipy_weibull(shape, mean=3.0).cdf).pvalue > 0.001


def test_averaging_samples_preserves_the_mean_and_divides_the_variance():
    samples, _ = sample_scalar_posterior(shape=1.5, mean=3.0, sample_count=10)
    expected_variance = make_scipy_weibull(shape=1.5, mean=3.0).var() / 10
    assert (samples.mean(), samples.var()) == pytest.approx((3.0, expected_variance), rel=0.03)


def test_noise_is_uncorrelated_within_a_document_and_within_a_topic():
    noise = torch.stack([sample_weibull_noise((2, 3, 4), torch.device("cpu"), torch.float64) for _ in range(2000)])
    for values in (noise[:, :, 1].flatten(1), noise[..., 2].flatten(1)):
        assert_close(values.T.corrcoef(), torch.eye(values.shape[1]).double(), atol=0.1, rtol=0)


@pytest.mark.parametrize(("logit", "expected"), [(0.0, 1 / np.log(2)), (-4.0, 55.1), (50.0, 0.1), (-200.0, 1e6)])
def test_reciprocal_head_predicts_the_inverse_of_a_bounded_shape(make_dcetm, dense_counts, logit, expected):
    model = make_dcetm(shape_head="reciprocal")
    for head in model.encoder.shape_heads:
        torch.nn.init.zeros_(head.weight)
        torch.nn.init.constant_(head.bias, logit)
    documents = Documents(SparseCounts.from_dense(dense_counts))
    for posterior in model.encoder(documents, model.decoder.compute_transition_matrices(), return_kl=True):
        assert_close(posterior.shape, torch.full_like(posterior.shape, expected), rtol=1e-3, atol=0)
        assert posterior.kl.isfinite().all()


def test_post_norm_gives_the_top_head_rectified_z_scores(make_dcetm, dense_counts):
    model, head_inputs = make_dcetm(post_norm=True).train(), []
    block = model.encoder.blocks[-1]
    for module in (block, model.encoder.mean_heads[-1]):
        module.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0].detach()))
    model(counts=SparseCounts.from_dense(dense_counts))
    block_input, actual = head_inputs
    residual_sum = (block_input + block.mlp(block_input)).detach()
    expected = (residual_sum - residual_sum.mean(0)) / (residual_sum.var(0, correction=0) + 1e-5).sqrt()
    assert_close(actual, expected.relu(), atol=1e-4, rtol=1e-4)


def test_theta_is_the_mean_in_evaluation_mode(make_dcetm, dense_counts):
    model = make_dcetm()
    transition_matrices = model.decoder.compute_transition_matrices()
    for posterior in model.encoder(
        Documents(SparseCounts.from_dense(dense_counts)), transition_matrices, return_kl=True
    ):
        assert_close(posterior.theta, posterior.log_mean.exp())


@pytest.mark.parametrize("sample_count", [0, 1, 3])
def test_gradients_match_finite_differences(sample_count):
    def run_with_fixed_noise(*inputs):
        torch.manual_seed(0)
        return sample_posterior(*inputs, sample_count) if sample_count else compute_kl_divergence(*inputs)

    inputs = [torch.rand(3, 4) * 3 + 0.3, torch.randn(3, 4), torch.rand(3, 4) * 5 + 0.01]
    assert torch.autograd.gradcheck(run_with_fixed_noise, [value.double().requires_grad_() for value in inputs])


def test_gradients_are_finite_for_extreme_parameters():
    shapes, log_means, prior_shapes = torch.tensor([[0.1, 1e4], [-46.0, 14.0], [1e-6, 1e12]])
    cases = torch.cartesian_prod(shapes, log_means, prior_shapes).repeat(1000, 1)
    inputs = [column[:, None].requires_grad_() for column in cases.T]
    theta, kl = sample_posterior(*inputs)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(theta.log().sum() + kl.sum(), inputs))
