"""FET-LM's forward pass, loss, discriminator and configuration."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM

from topicvae import FetLmConfig, FetLmModel
from topicvae.models.configuration_fetlm import FORMAT_VERSION
from topicvae.models.modeling_fetlm import compute_likelihood_bounds

TEXTS = [[1, 5, 6, 7, 5, 19, 4], [1], [1, 8, 9]]


def pad_batch(texts, side="right", length=9):
    """Return `input_ids` and `attention_mask`. The padding is an ordinary token, so only the mask identifies it."""
    input_ids, attention_mask = torch.full((len(texts), length), 7), torch.zeros(len(texts), length, dtype=torch.long)
    for row, text in enumerate(texts):
        columns = slice(len(text)) if side == "right" else slice(-len(text), None)
        input_ids[row, columns], attention_mask[row, columns] = torch.tensor(text), 1
    return input_ids, attention_mask


@pytest.mark.parametrize("side", ["left", "right"])
def test_outputs_do_not_depend_on_padding_or_other_texts(any_fetlm, side):
    input_ids, attention_mask = pad_batch(TEXTS, side)
    batched = any_fetlm(input_ids, attention_mask, labels=input_ids)
    for row, text in enumerate(TEXTS):
        single = any_fetlm(torch.tensor([text]), labels=torch.tensor([text]))
        for name in ("z_topic", "z_sequence", "reconstruction", "kl_topic", "kl_sequence"):
            assert_close(batched[name][row], single[name][0])
        assert_close(batched.logits[row][attention_mask[row].bool()], single.logits[0])


def test_reconstruction_is_the_cross_entropy_of_the_posterior_logits_including_eos(any_fetlm):
    input_ids = torch.tensor(TEXTS[:1])
    output = any_fetlm(input_ids, labels=input_ids, use_posterior=True)
    token_nll = F.cross_entropy(output.logits[0], torch.tensor([*TEXTS[0][1:], 2]), reduction="none")
    assert_close(output.reconstruction[0], token_nll.sum())
    masked_output = any_fetlm(input_ids, labels=input_ids.where(input_ids != 6, -100))
    assert_close(masked_output.reconstruction[0], token_nll.sum() - token_nll[1])


def test_objective_loss_is_the_weighted_sum_of_its_terms(make_fetlm):
    model, input_ids = make_fetlm("paper", bag_weight=0.3), torch.tensor([[3, 5, 6, 5]])
    output = model(input_ids, labels=input_ids, kl_weight=0.5)
    bow_nll = -model.topics.compute_word_log_probs(output.z_topic)[0, input_ids[0]].sum()
    expected = output.reconstruction + 0.3 * bow_nll + 0.5 * (output.kl_topic + output.kl_sequence)
    assert_close(output.objective_loss, expected[0])


def test_free_bits_do_not_cover_the_lexical_dimensions(make_fetlm):
    model, input_ids = make_fetlm(free_nats=1000, bag_weight=0), torch.tensor(TEXTS[:1])
    output = model(input_ids, labels=input_ids)
    loc, log_variance, _ = model.encode(input_ids, torch.tensor([7])).sequence_posterior
    lexical_kl = kl_divergence(Normal(loc, (log_variance / 2).exp()), Normal(0, 1))[:, :2].sum()
    assert lexical_kl > 0.01
    assert_close(
        output.objective_loss, (output.reconstruction + output.kl_topic + 1000 + lexical_kl)[0], rtol=0, atol=1e-3
    )


def test_lexical_dimensions_depend_on_the_set_of_terms_in_the_whole_text(make_fetlm):
    model = make_fetlm(passage_tokens=2)
    model.lexical_encoder.term_of_token[15] = 14  # Neither is a topic word.
    texts = [[1, 5, 6, 14], [1, 15, 6, 5, 5, 14], [1, 5, 6, 16]]
    input_ids, attention_mask = pad_batch(texts)
    encoded = model.encode(input_ids, attention_mask.sum(dim=1), truncate=True)
    means = encoded.sequence_posterior.mean
    assert_close(means, model(input_ids, attention_mask).z_sequence)
    assert_close(means[0, :2], means[1, :2])
    assert not torch.allclose(means[0, :2], means[2, :2], atol=1e-3)
    assert_close(means[0, 2:], means[2, 2:])


def test_shared_embeddings_equal_word_embeddings_that_average_the_tokens(make_fetlm):
    shared, separate = make_fetlm("shared_embeddings"), make_fetlm("paper")
    shared.topics.word_of_token[15] = 5
    word_embeddings = shared.decoder.embeddings.weight[:12].detach().clone()
    word_embeddings[5] = shared.decoder.embeddings.weight[[5, 15]].detach().mean(dim=0)
    separate.load_state_dict(shared.state_dict() | {"topics.word_embeddings.weight": word_embeddings})
    z_topic = shared(*pad_batch(TEXTS)).z_topic
    assert_close(z_topic, separate(*pad_batch(TEXTS)).z_topic)
    z_topic[0, 0].backward()
    assert shared.decoder.embeddings.weight.grad[15].any()  # No text has this token, so only z_t can reach it.


def test_mmd_weight_adds_a_proportional_penalty(make_fetlm):
    model, losses = make_fetlm("paper", discriminator_weight=0).train(), []
    for weight in (0, 1000, 2000):
        model.config.mmd_weight = weight
        torch.manual_seed(0)
        losses.append(model(*pad_batch(TEXTS)).objective_loss.item())
    assert losses[1] > losses[0] + 0.1
    assert losses[2] - losses[1] == pytest.approx(losses[1] - losses[0], rel=1e-3)


def test_sequence_encoder_equals_torchs_packed_bidirectional_lstm(make_fetlm):
    encoder, reference = make_fetlm("paper").sequence_encoder, nn.LSTM(8, 8, batch_first=True, bidirectional=True)
    reverse_weights = {f"{name}_reverse": value for name, value in encoder.backwards.state_dict().items()}
    reference.load_state_dict(encoder.forwards.state_dict() | reverse_weights)
    inputs_embeds, lengths = torch.randn(3, 6, 8), torch.tensor([6, 4, 1])
    _, (final_states, _) = reference(nn.utils.rnn.pack_padded_sequence(inputs_embeds, lengths, batch_first=True))
    assert_close(encoder(inputs_embeds, lengths).loc, encoder.head(torch.cat(list(final_states), 1))[:, :4])


@pytest.mark.parametrize("variant", ["paper", "default", "lstm_vae"])
@torch.no_grad()
def test_likelihood_bounds_are_ordered_and_approach_the_likelihood(make_fetlm, variant):
    model, batch_size = make_fetlm(variant), 500
    model.sequence_encoder.head.weight.mul_(0.3)
    model.sequence_encoder.head.bias[: 2 * model.sequence_encoder.latent_size].zero_()
    model.sequence_encoder.log_variance_bias.zero_()
    encoded = model.encode(torch.tensor([[1, 5, 6]] * batch_size), torch.full((batch_size,), 3))
    prior_losses = torch.cat(
        [model.compute_reconstruction_loss(encoded, torch.cat(model.sample_latents(batch_size), 1)) for _ in range(40)]
    )
    true_nll = math.log(len(prior_losses)) - (-prior_losses).logsumexp(0).item()

    def compute_mean_bounds(num_samples):
        bounds = compute_likelihood_bounds(model, encoded, num_samples)
        return {name: values.mean().item() for name, values in bounds.items()}

    loose, tight = compute_mean_bounds(3), compute_mean_bounds(100)
    assert tight["reconstruction"] < tight["elbo"]
    assert tight["elbo"] > loose["importance_weighted"] > tight["importance_weighted"] > true_nll - 0.05
    assert tight["importance_weighted"] - true_nll < 0.35 * (tight["elbo"] - true_nll) + 0.05
    assert tight["elbo"] == pytest.approx(tight["reconstruction"] + tight["kl_topic"] + tight["kl_sequence"], abs=0.1)


def test_output_layer_has_the_same_shape_for_similar_batches(make_fetlm, monkeypatch):
    model, shapes = make_fetlm(discriminator_texts=2).train(), set()
    build_output_layer = model.decoder.build_output_layer

    def build_and_record_shape(*args):
        layer = build_output_layer(*args)
        shapes.add((len(layer.features), len(layer.weight)))
        return layer

    monkeypatch.setattr(model.decoder, "build_output_layer", build_and_record_shape)
    for length in range(2, 16):
        model(torch.randint(3, 20, (2, length))).loss.backward()
    assert len(shapes) == 1
    assert all(parameter.grad.isfinite().all() for parameter in model.decoder.parameters())


@pytest.mark.parametrize("variant", ["paper", "default"])
def test_discriminator_trains_only_the_decoder(make_fetlm, variant):
    model = make_fetlm(variant, discriminator_texts=64, gumbel_temperature=0.5)
    initial_topic_state = {name: value.clone() for name, value in model.topics.state_dict().items()}

    def evaluate_objective():
        torch.manual_seed(1)
        return sum(model.run_discriminator(6).item() for _ in range(30))

    initial_objective = evaluate_objective()
    optimizer = torch.optim.Adam(model.train().parameters(), 0.03, maximize=True)
    for _ in range(100):
        optimizer.zero_grad()
        model.run_discriminator(6).backward()
        optimizer.step()
    for name, parameter in model.named_parameters():
        has_gradient = parameter.grad is not None and bool(parameter.grad.any())
        assert has_gradient == name.startswith("decoder."), name
    assert_close(model.topics.state_dict(), initial_topic_state)
    assert evaluate_objective() > initial_objective


def test_loss_is_linear_in_the_discriminator_weight(make_fetlm):
    model, losses = make_fetlm().train(), []
    for weight in (0, 1, 2):
        model.config.discriminator_weight = weight
        torch.manual_seed(0)
        losses.append(model(*pad_batch(TEXTS)).loss.item())
    assert losses[1] > losses[0]
    assert losses[2] - losses[1] == pytest.approx(losses[1] - losses[0], rel=1e-3)


def test_discriminator_has_gradients_under_autocast(make_fetlm, monkeypatch):
    """Autocast caches cast weights, including those that were cast while sampling without gradients."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Its LSTM needs a CPU with bfloat16 support.
    model = make_fetlm(gumbel_temperature=1.0).train()
    with torch.autocast("cpu", torch.bfloat16):
        objective = model.run_discriminator(6)
    objective.backward()
    assert all(parameter.grad.any() for parameter in model.decoder.parameters())


@pytest.mark.parametrize("texts", [TEXTS, TEXTS[:1], [[1]]])
def test_every_variant_trains_on_any_batch_and_reloads(any_fetlm, texts, tmp_path):
    any_fetlm.train()(*pad_batch(texts)).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in any_fetlm.parameters())
    any_fetlm.eval().save_pretrained(tmp_path)
    for auto_class in (AutoModel, AutoModelForCausalLM):
        loaded = auto_class.from_pretrained(tmp_path)
        assert isinstance(loaded, FetLmModel)
        assert loaded.config.format_version == FORMAT_VERSION
        assert_close(loaded.state_dict(), any_fetlm.state_dict(), atol=0, rtol=0)


def test_cached_decoding_equals_full_decoding(any_fetlm):
    input_ids, attention_mask = pad_batch(TEXTS, side="left")
    z_topic, z_sequence = any_fetlm.sample_latents(3)
    latents = {"z_topic": z_topic, "z_sequence": z_sequence}
    expected, cache = any_fetlm(input_ids, attention_mask, **latents).logits, None
    for start, end in itertools.pairwise([0, 4, 5, 9]):
        output = any_fetlm(
            input_ids[:, start:end], attention_mask[:, start:end], cache=cache, use_cache=True, **latents
        )
        cache, is_token = output.cache, attention_mask[:, start:end].bool()
        assert_close(output.logits[is_token], expected[:, start:end][is_token])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"topic_encoder": "cnn"}, "topic_encoder"),
        ({"flow_layers": -1}, "flow_layers"),
        ({"lexical_size": 32}, r"`lexical_size` must be less than `sequence_size` \(32\), got 32"),
        ({"mmd_weight": -1}, "`mmd_weight` must be non-negative"),
        ({"dropout": 1}, "`dropout` must be in"),
        ({"format_version": FORMAT_VERSION + 1}, "Upgrade"),
        ({"common_tokens": 2}, r"`common_tokens` must be 0 or in \[3, 9999\], got 2"),
        ({"common_tokens": 10_000}, "`common_tokens` must be 0 or in"),
        ({"common_tokens": 9, "pad_token_id": 3}, "`pad_token_id` must be 0"),
        ({"common_tokens": 9, "eos_token_id": 0}, "`eos_token_id` must be positive"),
        ({"common_tokens": 9, "base_config": {"model_type": "gpt2"}}, "must be 0 with a pretrained decoder"),
    ],
)
def test_invalid_config_raises(fields, message):
    with pytest.raises(ValueError, match=message):
        FetLmConfig(**fields)
