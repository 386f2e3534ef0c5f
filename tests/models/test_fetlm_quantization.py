"""The int8 decoder, against the float32 decoder that it approximates."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.nn import functional as F

from topicvae.models import generation_fetlm, quantization_fetlm, sampling_fetlm
from topicvae.models.decoder_fetlm import compute_merged_logits
from topicvae.models.quantization_fetlm import HIDDEN_RANGE, Int8Decoder, Int8Linear, select_decoder
from topicvae.models.sampling_fetlm import SamplingOptions, sample_tokens

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="requires an x86 CPU with AVX2"
)


@pytest.fixture(autouse=True)
def quantize_small_products(monkeypatch):
    """Without this, every product of the tests' small models would run in float32."""
    monkeypatch.setattr(quantization_fetlm, "MAX_FLOAT_MULTIPLICATIONS", 0)


@torch.no_grad()
def compute_max_kl(model):
    """Return the largest mean KL between the float32 and int8 next-token distributions in 30 decoding steps."""
    decoder, int8_decoder = model.decoder, Int8Decoder(model.decoder)
    z, prompts = torch.cat(model.sample_latents(64), 1), torch.tensor([[1, 5, 6], [0, 1, 5]] * 32)
    state, int8_state = decoder.prefill(prompts, z, prompts > 0), int8_decoder.prefill(prompts, z, prompts > 0)
    divergences = []
    for _ in range(30):
        expected = decoder.compute_logits(state.hidden, z).log_softmax(1)
        logits = compute_merged_logits(int8_decoder, int8_decoder.compute_output_features(int8_state.hidden, z))
        actual = logits.log_softmax(1)[:, : expected.shape[1]]
        divergences.append(F.kl_div(actual, expected, reduction="batchmean", log_target=True))
        token_ids = expected.exp().multinomial(1)[:, 0]
        state, int8_state = decoder.decode_step(token_ids, z, state), int8_decoder.decode_step(token_ids, z, int8_state)
    return max(divergences)


def test_random_model_has_the_float32_distribution(any_fetlm):
    assert compute_max_kl(any_fetlm) < 0.002


@pytest.mark.parametrize("row_count", [1, 3, 8, 9])
@pytest.mark.parametrize("input_range", [None, HIDDEN_RANGE])
def test_int8_product_is_exact_for_inputs_and_weights_on_the_quantization_grid(row_count, input_range):
    weight, inputs = torch.randint(-63, 64, (24, 41)).float(), torch.randint(-127, 128, (row_count, 41)) / 127
    weight[:, 0], weight[0], inputs[0], inputs[0, 0] = -63, 63, 1, -1  # The extremes could overflow.
    weight, bias = weight * torch.rand(24, 1), torch.randn(24)
    layer = Int8Linear(weight, bias, input_range)
    torch.testing.assert_close(layer(inputs), F.linear(inputs, weight, bias), atol=1e-3, rtol=1e-5)
    torch.testing.assert_close(layer(0 * inputs), bias.expand(row_count, -1), atol=1e-3, rtol=0)


def test_only_small_products_run_in_float32(monkeypatch):
    monkeypatch.setattr(quantization_fetlm, "MAX_FLOAT_MULTIPLICATIONS", 2 * 24 * 40)
    weight, bias, inputs = torch.randn(24, 40), torch.randn(24), torch.randn(3, 40)
    layer, expected = Int8Linear(weight, bias), F.linear(inputs, weight, bias)
    torch.testing.assert_close(layer(inputs[:2]), expected[:2])
    assert 1e-3 < (layer(inputs) - expected).abs().max() < 0.4


def test_trained_model_has_the_float32_distribution(generator):
    assert compute_max_kl(generator.model_) < 0.005


def test_topic_scale_reduces_the_error_from_large_topic_weights(make_fetlm, monkeypatch):
    model = make_fetlm(vocab_size=500, embedding_size=64, num_topics=30)
    with torch.no_grad():  # The magnitudes after long training.
        model.decoder.embeddings.weight.normal_(std=0.1)
        model.decoder.narrow.weight.normal_(std=2)
    scaled_kl = compute_max_kl(model)
    monkeypatch.setattr(quantization_fetlm, "TOPIC_SCALE", 1)
    assert scaled_kl < compute_max_kl(model) / 2


def test_queued_sequences_keep_their_latents(make_fetlm, monkeypatch):
    monkeypatch.setattr(sampling_fetlm, "MAX_ACTIVE_SEQUENCES", 1)
    model = make_fetlm()
    decoder, z = Int8Decoder(model.decoder), 3 * torch.randn(10, 7)

    def decode_greedily(z):
        state = decoder.prefill(torch.empty(len(z), 0, dtype=torch.long), z)
        return sample_tokens(decoder, z, state, SamplingOptions(6, temperature=0, suppress_tokens=[2]))[0]

    assert decode_greedily(z).equal(torch.cat([decode_greedily(row) for row in z.split(1)]))


def test_low_temperatures_other_dtypes_and_adapters_use_the_original_decoder(make_fetlm):
    decoder = make_fetlm().decoder
    assert isinstance(select_decoder(decoder, 0.5), Int8Decoder)
    assert select_decoder(decoder, 0.4) is decoder
    with torch.autocast("cpu"):
        assert select_decoder(decoder, 1.0) is decoder
    assert select_decoder(decoder.bfloat16(), 1.0) is decoder
    inject_adapter_in_model(LoraConfig(target_modules=["narrow"]), decoder.float())
    assert select_decoder(decoder, 1.0) is decoder


def test_missing_operator_selects_the_original_decoder(make_fetlm, monkeypatch):
    monkeypatch.setattr(torch.ops, "onednn", None)
    monkeypatch.setattr(quantization_fetlm, "probe_operators", quantization_fetlm.probe_operators.__wrapped__)
    decoder = make_fetlm().decoder
    assert select_decoder(decoder, 1.0) is decoder


def test_cached_decoder_is_reused_until_any_weight_changes(make_fetlm):
    decoder = make_fetlm().decoder
    for parameter in decoder.parameters():
        cached = select_decoder(decoder, 1.0)
        assert select_decoder(decoder, 1.0) is cached
        parameter.data.view(-1)[1] += 1e-4
        assert select_decoder(decoder, 1.0) is not cached
        cached = select_decoder(decoder, 1.0)
        parameter.data.copy_(parameter.flip(-1))
        assert select_decoder(decoder, 1.0) is not cached


def test_model_generate_samples_from_the_int8_decoder_unless_it_is_disabled(make_fetlm, monkeypatch):
    model = make_fetlm()
    z_topic, z_sequence = model.sample_latents(2)
    decoder_types, prompts = [], torch.tensor([[1, 5, 6, 7], [0, 0, 1, 9]])

    def record_decoder_type(decoder, *args):
        decoder_types.append(type(decoder))
        return sample_tokens(decoder, *args)

    def generate(**options):
        torch.manual_seed(0)
        options |= {"do_sample": True, "top_k": 0, "max_new_tokens": 3, "num_return_sequences": 4000}
        return model.generate(attention_mask=prompts > 0, z_topic=z_topic, z_sequence=z_sequence, **options)[:, -3:]

    monkeypatch.setattr(generation_fetlm, "sample_tokens", record_decoder_type)
    actual, expected = generate(input_ids=prompts), generate(input_ids=prompts, quantize=False)
    frequencies = [F.one_hot(ids, 20).unflatten(0, (2, -1)).float().mean(1) for ids in (actual, expected)]
    torch.testing.assert_close(*frequencies, atol=0.04, rtol=0)
    assert generate(input_ids=prompts).equal(actual)
    assert generate(inputs_embeds=model.get_input_embeddings()(prompts)).equal(expected)
    assert decoder_types == [Int8Decoder, type(model.decoder)] * 2


def test_generate_follows_a_change_of_weights(generator):
    modified = copy.deepcopy(generator)
    assert modified.generate(1, max_new_tokens=3) != ["soup soup soup"]
    modified.model_.decoder.token_bias.data[modified.tokenizer_.convert_tokens_to_ids(" soup")] = 100
    assert modified.generate(1, max_new_tokens=3) == ["soup soup soup"]
