"""The objective of dc-ETM, with and without kernels, against literal transcriptions of the paper."""

from contextlib import nullcontext

import pytest
import torch
from torch.distributions import Poisson
from torch.testing import assert_close

from topicvae import DcEtmConfig
from topicvae.models.network_dcetm import compute_kl_divergence, compute_layer_reward_weights, compute_log_likelihoods
from topicvae.models.ops_dcetm import SparseCounts, disable_kernels
from topicvae.models.preprocessing_dcetm import Documents

NOISE_SEED = 5


@pytest.fixture(autouse=True, params=[nullcontext, disable_kernels], ids=["kernels", "plain"])
def implementation(request):
    with request.param():
        yield


def compute_gradients(value, inputs):
    return torch.autograd.grad(value, list(inputs), retain_graph=True, materialize_grads=True)


def make_random_layers():
    """Return the thetas, the logits and the topic-word matrices of two layers that fit `dense_counts`."""
    thetas = [(torch.rand(7, size).double() * 5 + 0.1).requires_grad_() for size in (6, 3)]
    logits = [torch.randn(30, size).double().requires_grad_() for size in (6, 3)]
    return thetas, logits, [layer_logits.softmax(0) for layer_logits in logits]


def compute_dense_log_likelihoods(counts, thetas, matrices):
    return [Poisson(theta @ matrix.T).log_prob(counts).sum(1) for theta, matrix in zip(thetas, matrices, strict=True)]


def compute_reward_terms(model, counts):
    """Return each layer's log-likelihood and KL divergence, the terms of Eq. 14, for the noise of `NOISE_SEED`."""
    torch.manual_seed(NOISE_SEED)
    topics = model.get_topic_matrices()
    posteriors = model.encoder(Documents(SparseCounts.from_dense(counts)), topics.layer_transition_matrices)
    thetas = [posterior.theta for posterior in posteriors]
    prior_shapes = [theta @ phi.T for theta, phi in zip(thetas[1:], topics.layer_transition_matrices, strict=True)]
    prior_shapes.append(torch.tensor(0.1))
    kl_divergences = [
        compute_kl_divergence(posterior.shape, posterior.log_mean, prior_shape)
        for posterior, prior_shape in zip(posteriors, prior_shapes, strict=True)
    ]
    return compute_dense_log_likelihoods(counts, thetas, topics.topic_word_matrices), kl_divergences


def assert_objective_matches(model, counts, expected_objectives):
    torch.manual_seed(NOISE_SEED)
    actual, expected = -model(counts=SparseCounts.from_dense(counts)).loss, expected_objectives.mean()
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    parameters = list(model.parameters())
    assert_close(compute_gradients(actual, parameters), compute_gradients(expected, parameters), rtol=1e-3, atol=1e-3)


def test_log_likelihoods_and_gradients_match_torch_distributions(dense_counts):
    counts = dense_counts.double()
    thetas, logits, matrices = make_random_layers()
    actual = compute_log_likelihoods(SparseCounts.from_dense(counts), thetas, matrices)
    expected = torch.stack(compute_dense_log_likelihoods(counts, thetas, matrices))
    assert_close(actual, expected)
    weights, inputs = torch.rand_like(actual), thetas + logits
    assert_close(
        compute_gradients((actual * weights).sum(), inputs), compute_gradients((expected * weights).sum(), inputs)
    )


def test_split_counts_give_the_gradient_of_the_joint_likelihood(dense_counts):
    counts = dense_counts.double()
    thetas, logits, matrices = make_random_layers()
    layer_logits = torch.randn(2).double().requires_grad_()
    weighted_thetas = [weight * theta for weight, theta in zip(layer_logits.softmax(0), thetas, strict=True)]
    actual = compute_log_likelihoods(SparseCounts.from_dense(counts), weighted_thetas, matrices, split=True).sum()
    joint_rates = sum(theta @ matrix.T for theta, matrix in zip(weighted_thetas, matrices, strict=True))
    expected = Poisson(joint_rates).log_prob(counts).sum()
    inputs = [layer_logits, *thetas, *logits]
    assert_close(compute_gradients(actual, inputs), compute_gradients(expected, inputs))


@pytest.mark.parametrize("variant", ["alpha", "beta"])
def test_topic_matrices_match_equations_1_to_3(make_dcetm, variant):
    model = make_dcetm(variant=variant)
    embeddings = [model.decoder.word_embeddings, *model.decoder.topic_embeddings.split([6, 4, 2])]
    phi = [(embeddings[layer] @ embeddings[layer + 1].T).softmax(0) for layer in range(3)]
    expected = {
        "alpha": [phi[0], phi[0] @ phi[1], phi[0] @ phi[1] @ phi[2]],
        "beta": [(embeddings[0] @ layer.T).softmax(0) for layer in embeddings[1:]],
    }
    assert_close(model.get_topic_matrices().layer_transition_matrices, phi[1:])
    assert_close(model.get_topic_matrices().topic_word_matrices, expected[variant])


def test_untied_embeddings_give_only_the_upper_topic_word_matrices(make_dcetm):
    decoder = make_dcetm(untied_embeddings=True).decoder
    finest, middle, _ = decoder.topic_embeddings.split([6, 4, 2])
    upper = decoder.upper_embeddings
    expected = [(decoder.word_embeddings @ finest.T).softmax(0), *(upper.words @ upper.topics.T).softmax(0).split(4, 1)]
    transition_matrices = decoder.compute_transition_matrices()
    assert_close(transition_matrices[0], (finest @ middle.T).softmax(0))
    for layer_count in (1, 2, 3):
        actual = decoder.compute_topic_word_matrices(transition_matrices[: layer_count - 1])
        assert_close(actual, expected[:layer_count])


def test_layer_weights_alone_get_the_gradient_of_the_mixture_likelihood(make_dcetm, dense_counts):
    model = make_dcetm(learn_layer_weights=True, objective="elbo").train()
    log_likelihoods, kl_divergences = compute_reward_terms(model, dense_counts)
    torch.manual_seed(NOISE_SEED)
    topics = model.get_topic_matrices()
    posteriors = model.encoder(Documents(SparseCounts.from_dense(dense_counts)), topics.layer_transition_matrices)
    layers = zip(model.decoder.layer_logits.softmax(0), posteriors, topics.topic_word_matrices, strict=True)
    rates = sum(weight * (posterior.theta @ matrix.T).detach() for weight, posterior, matrix in layers)
    mixture = Poisson(rates).log_prob(dense_counts).sum(1)
    assert_objective_matches(
        model, dense_counts, sum(log_likelihoods) - sum(kl_divergences) + mixture - mixture.detach()
    )


@pytest.mark.parametrize("variant", ["alpha", "beta"])
@pytest.mark.parametrize("discount", [0.98, 0.5])
def test_policy_objective_matches_equation_16(make_dcetm, dense_counts, variant, discount):
    model = make_dcetm(variant=variant, discount=discount).train()
    objective = 0
    for layer in reversed(range(3)):
        log_likelihoods, kl_divergences = compute_reward_terms(model, dense_counts)  # One episode per action value.
        for step in range(layer + 1):
            objective = objective + discount**step * (log_likelihoods[layer - step] - kl_divergences[layer - step])
    assert_objective_matches(model, dense_counts, objective)


@pytest.mark.parametrize(("objective", "expected"), [("policy", [1.75, 1.5, 1]), ("elbo", [1, 1, 1])])
def test_layer_reward_weights_sum_the_discounts(objective, expected):
    config = DcEtmConfig(num_topics=[6, 4, 2], objective=objective, discount=0.5)
    assert compute_layer_reward_weights(config) == expected


def test_elbo_is_the_sum_of_the_rewards(make_dcetm, dense_counts):
    model = make_dcetm(objective="elbo").train()
    log_likelihoods, kl_divergences = compute_reward_terms(model, dense_counts)
    assert_objective_matches(model, dense_counts, sum(log_likelihoods) - sum(kl_divergences))


def test_sawetm_reconstructs_from_the_finest_layer_only(make_dcetm, dense_counts):
    model = make_dcetm(objective="elbo", skip_connections=False).train()
    log_likelihoods, kl_divergences = compute_reward_terms(model, dense_counts)
    assert_objective_matches(model, dense_counts, log_likelihoods[0] - sum(kl_divergences))


def test_refinement_converges_to_the_optimum_of_gradient_descent(make_dcetm, dense_counts):
    counts = dense_counts[:3]
    model, sparse_counts = make_dcetm(), SparseCounts.from_dense(counts)
    prior = model(counts=sparse_counts).proportions[0].detach()
    model.config.refine_steps = 200
    output = model(counts=sparse_counts, return_loss=True)
    logits = torch.zeros_like(prior).requires_grad_()
    optimizer = torch.optim.Adam([logits], 0.05)
    for _ in range(600):
        theta = logits.softmax(1)
        log_likelihood = (counts * (theta @ output.tables[0].detach().T).log()).sum()
        optimizer.zero_grad()
        (-log_likelihood - model.config.refine_prior * (prior * theta.log()).sum()).backward()
        optimizer.step()
    assert (output.proportions[0] - prior).abs().max() > 0.02
    assert_close(output.proportions[0], logits.softmax(1).detach(), atol=1e-3, rtol=0)
