"""FET-LM's equations and latent distributions, each against an independent reference."""

import math

import pytest
import torch
from scipy import stats
from sklearn.metrics.pairwise import rbf_kernel
from torch.distributions import Categorical, Dirichlet, Gumbel, MultivariateNormal, kl_divergence
from torch.nn import functional as F
from torch.testing import assert_close

from topicvae.models.modeling_fetlm import (
    HouseholderFlowPosterior,
    apply_householder_flow,
    compute_bow_log_likelihood,
    compute_concentration,
    compute_dirichlet_kl,
    compute_dirichlet_log_prob,
    compute_discriminator_objective,
    compute_gumbel_softmax,
    compute_sequence_elbo,
    compute_squared_mmd,
    compute_standard_normal_log_prob,
    compute_text_log_likelihood,
    compute_topic_elbo,
    compute_total_objective,
    compute_vae_objective,
    sample_conditional_gumbel_noise,
    sample_log_dirichlet,
)

NUM_SAMPLES = 200_000


def make_posterior(num_reflections, batch_size=1):
    """Return a random posterior of z_s that is the same for every text."""
    fields = torch.randn(1, 5), torch.randn(1, 5), F.normalize(torch.randn(1, num_reflections, 5), dim=2)
    return HouseholderFlowPosterior(*(field.expand(batch_size, *field.shape[1:]) for field in fields))


def assert_mean_close(samples, expected):
    standard_error = samples.std(0) / math.sqrt(len(samples))
    assert ((samples.mean(0) - expected).abs() <= 4.5 * standard_error + 1e-5).all()


def test_concentration_is_the_exponential_and_stays_positive_and_finite():
    assert_close(compute_concentration(torch.tensor([-1.0, 0.0, 2.0])), torch.tensor([1 / math.e, 1, math.e**2]))
    assert compute_concentration(torch.tensor([-1e4, 1e4])).log().isfinite().all()


def test_squared_mmd_is_the_quadratic_form_of_the_rbf_kernel():
    left, right = torch.rand(5, 3, dtype=torch.float64), 2 * torch.rand(7, 3, dtype=torch.float64)
    weights = torch.tensor([1 / 5] * 5 + [-1 / 7] * 7, dtype=torch.float64)
    kernel = torch.from_numpy(rbf_kernel(torch.cat([left, right]), gamma=1 / 9))
    assert_close(compute_squared_mmd(left, right), weights @ kernel @ weights)


def test_eq5_is_the_log_probability_of_independent_words():
    distribution, word_ids = Categorical(logits=torch.randn(6)), torch.tensor([0, 3, 3, 5])
    actual = compute_bow_log_likelihood(distribution.logits[None], word_ids.bincount()[None])
    assert_close(actual[0], distribution.log_prob(word_ids).sum())


@pytest.mark.parametrize("scale", [0.003, 0.1, 5])
def test_eq6_kl_matches_monte_carlo_even_where_samples_underflow(scale):
    prior = scale * (0.5 + torch.rand(6, dtype=torch.float64))
    posterior = prior + torch.tensor([3, 0.5, 0, 0, 0, 0])
    log_z = sample_log_dirichlet(posterior.expand(NUM_SAMPLES, -1))
    assert_mean_close(log_z.exp()[:, :2], (posterior / posterior.sum())[:2])
    log_ratios = compute_dirichlet_log_prob(log_z, posterior) - compute_dirichlet_log_prob(log_z, prior)
    assert_mean_close(log_ratios, compute_dirichlet_kl(posterior, prior))


def test_eq6_equals_the_log_evidence_at_the_exact_posterior():
    """With one word per topic, the model is a Dirichlet-multinomial, whose posterior and evidence are known."""
    prior, word_counts = torch.tensor([0.5, 1.0, 2.0]), torch.tensor([3.0, 0.0, 1.0])
    posterior = prior + word_counts
    log_likelihoods = compute_bow_log_likelihood(Dirichlet(posterior).sample((NUM_SAMPLES,)).log(), word_counts)
    elbo = compute_topic_elbo(log_likelihoods, compute_dirichlet_kl(posterior, prior))
    num_word_orders = 4
    log_evidence = stats.dirichlet_multinomial.logpmf([3, 0, 1], prior.numpy(), 4) - math.log(num_word_orders)
    assert elbo.item() == pytest.approx(log_evidence, abs=0.01)


def test_eq7_is_the_log_probability_of_a_padded_sequence():
    token_probs = torch.tensor([[0.5, 0.2, 0.1], [0.3, 1.0, 1.0]])
    assert_close(compute_text_log_likelihood(token_probs.log()), torch.tensor([0.01, 0.3]).log())


def test_eq8_equals_the_log_evidence_at_the_exact_posterior():
    """If z ~ N(0, I) and y ~ N(z, I), then the posterior is N(y / 2, I / 2) and the evidence is N(y; 0, 2 I)."""
    observation = torch.tensor([1.0, -2.0])
    loc = observation.expand(NUM_SAMPLES, -1) / 2
    posterior = HouseholderFlowPosterior(loc, torch.full_like(loc, math.log(0.5)), torch.zeros(NUM_SAMPLES, 0, 2))
    elbo = compute_sequence_elbo(compute_standard_normal_log_prob(observation - posterior.rsample()), posterior.kl)
    assert elbo.item() == pytest.approx(stats.multivariate_normal([0, 0], 2).logpdf(observation.numpy()), abs=0.01)


@pytest.mark.parametrize("temperature", [0.1, 1.0])
@pytest.mark.parametrize("is_conditional", [False, True])
def test_eq9_has_the_distribution_of_torchs_gumbel_softmax(temperature, is_conditional):
    logits = torch.tensor([1.0, 0.0, -1.5, 0.5]).repeat(20_000, 1)
    if is_conditional:
        token_ids = Categorical(logits=logits).sample()
        relaxed = compute_gumbel_softmax(logits, sample_conditional_gumbel_noise(logits, token_ids), temperature)
        assert (relaxed.argmax(1) == token_ids).float().mean() > 0.999
    else:
        relaxed = compute_gumbel_softmax(logits, Gumbel(0.0, 1.0).sample(logits.shape), temperature)
    for actual, expected in zip(relaxed.T, F.gumbel_softmax(logits, temperature).T, strict=True):
        assert stats.ks_2samp(actual, expected).pvalue > 1e-4


@pytest.mark.parametrize("num_reflections", [0, 1, 10])
def test_flow_is_orthogonal_and_gives_a_full_covariance_gaussian(num_reflections):
    posterior = make_posterior(num_reflections)
    jacobian = torch.func.jacrev(apply_householder_flow)(torch.randn(5), posterior.householder_vectors[0])
    assert_close(jacobian @ jacobian.T, torch.eye(5))
    assert jacobian.det().item() == pytest.approx((-1) ** num_reflections, abs=1e-4)
    covariance = jacobian @ posterior.log_variance[0].exp().diag() @ jacobian.T
    reference, points = MultivariateNormal(jacobian @ posterior.loc[0], covariance), torch.randn(9, 5)
    assert_close(posterior.log_prob(points), reference.log_prob(points), atol=1e-3, rtol=1e-4)
    assert_close(posterior.mean[0], reference.mean)
    prior = MultivariateNormal(torch.zeros(5), torch.eye(5))
    assert_close(posterior.kl[0], kl_divergence(reference, prior), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("num_reflections", [0, 10])
def test_eq10_kl_matches_monte_carlo(num_reflections):
    posterior = make_posterior(num_reflections, NUM_SAMPLES)
    z_sequence = posterior.rsample()
    assert posterior.kl[0] > 1
    assert_mean_close(posterior.log_prob(z_sequence) - compute_standard_normal_log_prob(z_sequence), posterior.kl[0])


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ({}, -30 - 12 - 2 - 5),
        ({"kl_weight": 0.5}, -30 - 12 - 1 - 2.5),
        ({"bag_weight": 0.25}, -30 - 3 - 2 - 5),
        ({"free_nats": 2.5}, -30 - 12 - 2.5 - 5),
        ({"free_nats": 1.5}, -30 - 12 - 2 - 5),
    ],
)
def test_eq11_weights_each_term(weights, expected):
    terms = torch.tensor([[-20.0, -40.0], [-10.0, -14.0], [1.0, 3.0], [4.0, 6.0]])
    assert compute_vae_objective(*terms, **weights).item() == pytest.approx(expected)


def test_eq12_is_the_mean_dirichlet_log_density():
    z_topic, concentration = Dirichlet(torch.ones(3)).sample((5,)), 0.5 + torch.rand(5, 3)
    expected = Dirichlet(concentration).log_prob(z_topic).mean()
    assert_close(compute_discriminator_objective(z_topic.log(), concentration), expected)


def test_total_objective_weights_the_discriminator():
    assert compute_total_objective(torch.tensor(-10.0), torch.tensor(-4.0), weight=0.5) == -12


def test_dirichlet_samples_have_the_exact_density_and_gradient():
    concentration = torch.tensor([0.3, 1.0, 2.5]).repeat(NUM_SAMPLES, 1).requires_grad_()
    log_z = sample_log_dirichlet(concentration)
    log_z[:, 0].exp().sum().backward()
    assert_mean_close(concentration.grad, torch.tensor([3.5, -0.3, -0.3]) / 3.8**2)
    expected = Dirichlet(concentration[:9]).log_prob(log_z[:9].exp())
    assert_close(compute_dirichlet_log_prob(log_z[:9], concentration[:9]), expected, atol=1e-3, rtol=1e-4)


def test_mutual_information_matches_the_gaussian_channel():
    # Two channels, each with a signal of variance 1 in noise of variance 1.
    posterior = HouseholderFlowPosterior(torch.randn(2000, 2), torch.zeros(2000, 2), torch.zeros(2000, 0, 2))
    assert posterior.estimate_mutual_information(posterior.rsample()).item() == pytest.approx(math.log(2), abs=0.08)
    collapsed = make_posterior(3, batch_size=500)
    assert collapsed.estimate_mutual_information(collapsed.rsample()).item() == pytest.approx(0, abs=1e-4)
