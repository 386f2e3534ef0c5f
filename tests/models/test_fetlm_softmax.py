"""The two-level softmax, the sampled softmax and the token sampler, each against a plain softmax."""

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from topicvae.models.sampling_fetlm import Keywords, SamplingOptions, TokenSampler, sample_from_logits_, sample_tokens
from topicvae.models.softmax_fetlm import HEAD, TAIL, sample_candidates

HEAD_SIZE, VOCAB_SIZE, NUM_SAMPLES = 8, 20, 40_000


def make_hidden_and_z(row_count):
    return torch.randn(row_count, 8), torch.rand(row_count, 7)


@torch.no_grad()
def test_two_level_softmax_equals_torchs_adaptive_softmax(make_fetlm):
    decoder, (hidden, z) = make_fetlm().decoder, make_hidden_and_z(50)
    features = F.pad(decoder.compute_output_features(hidden, z), (0, 1), value=1)
    weight = torch.cat([*decoder.get_output_weights(), decoder.token_bias[:, None]], 1)
    # The reference has no padding token, and its tail cluster is the last entry of the head.
    reference = nn.AdaptiveLogSoftmaxWithLoss(features.shape[1], VOCAB_SIZE - 1, [HEAD_SIZE - 1], div_value=1)
    reference.head.weight.copy_(weight[:HEAD_SIZE].roll(-1, 0))
    reference.tail[0][0].weight.copy_(torch.eye(features.shape[1]))
    reference.tail[0][1].weight.copy_(weight[HEAD_SIZE:])
    assert_close(decoder.compute_logits(hidden, z).log_softmax(1)[:, 1:], reference.log_prob(features))
    for low, high in [(1, VOCAB_SIZE), (1, HEAD_SIZE), (HEAD_SIZE, VOCAB_SIZE)]:
        target_ids = torch.randint(low, high, (50,))
        token_nll = decoder.build_output_layer(hidden, z, target_ids).compute_token_nll()
        assert_close(token_nll, -reference(features, target_ids - 1).output)


@pytest.mark.parametrize("head_size", [0, HEAD_SIZE])
def test_sampled_softmax_estimates_each_denominator_without_bias(head_size):
    inclusion_probs, exp_logits = torch.rand(VOCAB_SIZE) / 2 + 0.2, torch.rand(VOCAB_SIZE)
    target_ids, estimates = torch.tensor([4, 17, 4]), []
    for _ in range(2000):
        candidates, log_inclusion_probs = sample_candidates(inclusion_probs, target_ids, head_size)
        assert candidates.token_ids[candidates.target_indices].equal(target_ids)
        terms = exp_logits[candidates.token_ids] / log_inclusion_probs.exp()
        estimates.append([level.sum() for level in terms.tensor_split([candidates.head_size])])
    assert log_inclusion_probs.isfinite().sum() < VOCAB_SIZE
    expected = torch.stack([exp_logits[:head_size].sum(), exp_logits[head_size:].sum()])
    assert_close(torch.tensor(estimates).mean(0), expected, rtol=0.03, atol=0)


@pytest.mark.parametrize("variant", ["paper", "default"])
def test_sampling_every_token_gives_the_exact_loss_and_gradient(make_fetlm, variant):
    decoder, target_ids = make_fetlm(variant).decoder.train(), torch.randint(1, VOCAB_SIZE, (30,))
    (hidden, z), results = make_hidden_and_z(30), []
    for sampled_tokens in (0, 10**6):
        decoder.config.sampled_tokens = sampled_tokens
        layer = decoder.build_output_layer(hidden, z, target_ids)
        token_nll = layer.compute_token_nll()
        assert_close(
            F.cross_entropy(layer.compute_logits(), layer.candidates.target_indices, reduction="none"), token_nll
        )
        gradients = torch.autograd.grad(token_nll.sum(), [*decoder.get_output_weights(), decoder.token_bias])
        results.append((token_nll, gradients))
    assert_close(*results)


@pytest.mark.parametrize("temperature", [0.5, 0.9, 1.0, 2.5])
@pytest.mark.parametrize("suppress_tokens", [[], [3, 11], range(HEAD_SIZE), range(HEAD_SIZE, VOCAB_SIZE)])
@torch.no_grad()
def test_lazy_tail_sampling_has_the_distribution_of_the_logits(make_fetlm, temperature, suppress_tokens):
    decoder, (hidden, z) = make_fetlm().decoder, make_hidden_and_z(1)
    decoder.token_bias[0] += 2
    logits = decoder.compute_logits(hidden, z)[0]
    logits[[0, 2, *suppress_tokens]] = -torch.inf
    options = SamplingOptions(1, temperature, suppress_tokens=list(suppress_tokens))
    features = decoder.compute_output_features(hidden, z).expand(NUM_SAMPLES, -1)
    suppress_eos = torch.ones(NUM_SAMPLES, dtype=torch.bool)
    counts = TokenSampler(decoder, options, hidden.device)(features, suppress_eos).bincount(minlength=VOCAB_SIZE)
    expected_probs = (logits.double() / temperature).softmax(0)
    assert not counts[expected_probs == 0].any()
    for count, probability in zip(counts.tolist(), expected_probs.tolist(), strict=True):
        assert stats.binomtest(count, NUM_SAMPLES, probability).pvalue > 1e-5


@torch.no_grad()
def test_each_sequence_generates_its_own_keywords_once(make_fetlm):
    decoder, z = make_fetlm().decoder, make_hidden_and_z(600)[1]  # more sequences than one batch holds
    token_ids = torch.rand(600, VOCAB_SIZE - 3).argsort()[:, :2] + 3
    options = SamplingOptions(6, keywords=Keywords(token_ids, torch.tensor([80.0, 40]).expand(600, -1)))
    output_ids, _ = sample_tokens(decoder, z, decoder.prefill(torch.ones(600, 1, dtype=torch.long), z), options)
    assert output_ids[:, :2].equal(token_ids)
    assert (output_ids[:, 2:3] == token_ids).any(dim=1).float().mean() < 0.25


@torch.no_grad()
def test_tail_is_evaluated_only_about_as_often_as_it_is_sampled(make_fetlm, monkeypatch):
    decoder, row_counts = make_fetlm().decoder, {HEAD: 0, TAIL: 0}
    compute_level_logits = decoder.compute_level_logits

    def compute_and_count_rows(features, level):
        row_counts[level] += len(features)
        return compute_level_logits(features, level)

    monkeypatch.setattr(decoder, "compute_level_logits", compute_and_count_rows)
    sampler = TokenSampler(decoder, SamplingOptions(1), torch.device("cpu"))
    token_ids = sampler(decoder.compute_output_features(*make_hidden_and_z(1000)))
    assert 0 < row_counts[TAIL] == pytest.approx(int((token_ids >= HEAD_SIZE).sum()), abs=2)
    assert row_counts[TAIL] < row_counts[HEAD] / 2


def test_sampling_follows_temperature_and_min_p():
    logits, num_samples = torch.tensor([-torch.inf, 1.0, 0.0, -4.0, 0.5, -torch.inf]), 200_000
    token_ids, _ = sample_from_logits_(logits.repeat(num_samples, 1), temperature=0.7, min_p=0.01)
    one_hot, expected = F.one_hot(token_ids, 6).float(), (logits.where(logits > -4, -torch.inf) / 0.7).softmax(0)
    assert ((one_hot.mean(0) - expected).abs() <= 4.5 * one_hot.std(0) / num_samples**0.5 + 1e-5).all()


def test_blockwise_sampling_has_the_distribution_of_the_softmax():
    logits = torch.full((384,), -torch.inf)
    logits[[0, 127, 128, 300, 383]] = torch.tensor([0.0, 1.0, -1.0, 2.0, 0.5])
    token_ids, log_mass = sample_from_logits_(logits.repeat(20_000, 1), 0.8)
    frequencies = token_ids.bincount(minlength=384) / 20_000
    assert_close(frequencies, (logits / 0.8).softmax(0), atol=0.01, rtol=0)
    assert frequencies.count_nonzero() == 5
    assert_close(log_mass, (logits / 0.8).logsumexp(0).expand(20_000))
