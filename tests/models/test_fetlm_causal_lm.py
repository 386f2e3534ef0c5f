"""FET-LM as a causal language model: its logits, its loss, and the checks of `GenerationTesterMixin`."""

import peft
import pytest
import torch
from base_models import DECODERS, build_fetlm
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache, Trainer, TrainingArguments

from topicvae import FetLmConfig, FetLmModel

INPUT_IDS = torch.tensor([[1, 5, 6, 7, 5, 9], [1, 8, 9, 4, 11, 3]])
PADDED_IDS = torch.tensor([[1, 5, 6, 7, 5, 9], [0, 0, 1, 8, 9, 4]])
PADDED_INPUTS = {"input_ids": PADDED_IDS, "attention_mask": (PADDED_IDS > 0).long()}
PADDED_LABELS = PADDED_IDS.masked_fill(PADDED_IDS == 0, -100)
LATENTS = {"z_topic": torch.tensor([[0.8, 0.1, 0.1]]), "z_sequence": torch.ones(1, 4)}
FIXED_LENGTH = {"min_new_tokens": 4, "max_new_tokens": 4}


@pytest.fixture(params=["lstm", "gpt2"])
def model(request):
    return build_fetlm(request.param)


def compute_shifted_loss(logits, input_ids, **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), input_ids[:, 1:].flatten(), **options)


def create_trainer(model, output_directory, **options):
    """Return a `Trainer` that takes one SGD step on the two left-padded texts."""
    options = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "use_cpu": True} | options
    arguments = TrainingArguments(output_directory, save_strategy="no", disable_tqdm=True, **options)
    columns = PADDED_INPUTS | {"labels": PADDED_LABELS}
    rows = [{name: values[row] for name, values in columns.items()} for row in range(2)]
    return Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


@pytest.mark.parametrize("decoder", DECODERS)
def test_default_logits_are_causal_and_posterior_logits_are_not(decoder):
    model, changed_ids = build_fetlm(decoder), torch.cat([INPUT_IDS[:, :4], INPUT_IDS[:, 1:3]], dim=1)
    output = model(INPUT_IDS, labels=INPUT_IDS)
    assert_close(model(changed_ids).logits[:, :4], output.logits[:, :4])
    prefix_logits = torch.stack([model(INPUT_IDS[:, :end]).logits[:, -1] for end in range(1, 7)], dim=1)
    assert_close(compute_shifted_loss(output.logits, INPUT_IDS), compute_shifted_loss(prefix_logits, INPUT_IDS))
    assert_close(output.loss, compute_shifted_loss(output.logits, INPUT_IDS))

    posterior_logits = model(INPUT_IDS, use_posterior=True).logits
    assert_close(posterior_logits, model(INPUT_IDS, z_topic=output.z_topic, z_sequence=output.z_sequence).logits)
    assert not posterior_logits[:, :4].allclose(model(changed_ids, use_posterior=True).logits[:, :4])
    assert_close(model.train()(INPUT_IDS).logits, output.logits)


def test_first_output_is_the_logits_for_the_causal_class_and_the_latents_for_the_base_class(model):
    causal_output = AutoModelForCausalLM.from_config(model.config)(INPUT_IDS, labels=INPUT_IDS)
    base_output = AutoModel.from_config(model.config).eval()(INPUT_IDS)
    assert list(causal_output)[:2] == ["loss", "logits"]
    assert base_output[0] is base_output.pooler_output


def test_trainer_reports_the_cross_entropy_of_the_unpadded_texts(model, tmp_path):
    texts = [PADDED_IDS[:1], PADDED_IDS[1:, 2:]]
    expected = sum(compute_shifted_loss(model(ids).logits, ids, reduction="sum") for ids in texts) / 8
    assert create_trainer(model, tmp_path).evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_training_loss_is_the_objective_per_label(model):
    output = model.train()(**PADDED_INPUTS, labels=PADDED_LABELS)
    assert_close(output.loss, 2 * output.objective_loss / 8)
    output = model(**PADDED_INPUTS, labels=PADDED_LABELS, num_items_in_batch=40)
    assert_close(output.loss, 2 * output.objective_loss / 40)


def test_trainer_trains_the_latents_and_accumulation_equals_one_batch(tmp_path):
    def train_state_dict(**options):
        torch.manual_seed(0)
        model = build_fetlm("lstm", dropout=0, discriminator_weight=0)
        model.infer_latents = lambda encoded, sample: FetLmModel.infer_latents(model, encoded, sample=False)
        encoder_weights = [model.sequence_encoder.head.weight, model.topics.centres.weight]
        initial_weights = [weight.clone() for weight in encoder_weights]
        create_trainer(model, tmp_path, **options).train()
        assert not any(map(torch.equal, initial_weights, encoder_weights))
        return model.state_dict()

    accumulated = train_state_dict(per_device_train_batch_size=1, gradient_accumulation_steps=2)
    assert_close(accumulated, train_state_dict(per_device_train_batch_size=2))


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForCausalLM])
def test_label_smoothing_scores_the_shifted_labels(auto_class, tmp_path):
    model = auto_class.from_config(build_fetlm("lstm", common_tokens=0).config).eval()
    expected = compute_shifted_loss(model(**PADDED_INPUTS).logits, PADDED_LABELS, label_smoothing=0.1)
    loss = create_trainer(model, tmp_path, label_smoothing_factor=0.1).train().training_loss
    assert loss == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("is_training", [False, True])
def test_labels_are_the_targets_and_shift_labels_replace_them(model, is_training):
    def compute_loss(**labels):
        torch.manual_seed(0)
        return model.train(is_training)(INPUT_IDS, **labels).loss

    other_labels = INPUT_IDS.flip(0)
    expected = compute_loss(labels=other_labels)
    assert expected != compute_loss(labels=INPUT_IDS)
    assert_close(compute_loss(labels=INPUT_IDS, shift_labels=F.pad(other_labels[:, 1:], (0, 1), value=-100)), expected)


def test_inputs_embeds_and_logits_to_keep_give_the_same_logits_and_loss(model):
    expected = model(**PADDED_INPUTS, labels=PADDED_LABELS)
    inputs = {"inputs_embeds": model.get_input_embeddings()(PADDED_IDS), "attention_mask": PADDED_IDS > 0}
    actual = model(**inputs, labels=PADDED_LABELS, logits_to_keep=2)
    assert_close((actual.loss, actual.logits), (expected.loss, expected.logits[:, -2:]))
    assert_close(actual.logits[1], model(PADDED_IDS[1:, 2:], logits_to_keep=2).logits[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs_embeds": torch.zeros(2, 6, 8)}, "exactly one"),
        ({"use_posterior": True, "use_cache": True}, "cannot be combined"),
        ({"z_topic": torch.ones(2, 4)}, "`z_topic` must have the shape"),
        ({"output_attentions": True}, "no attention"),
        ({"cache": DynamicCache([(torch.ones(2, 1, 1, 1),) * 2])}, "cache that this model returned"),
    ],
)
def test_invalid_forward_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_fetlm("lstm")(INPUT_IDS, **arguments)


def test_unsupported_base_config_raises():
    with pytest.raises(ValueError, match="'t5' is not a decoder-only causal language model"):
        FetLmModel(FetLmConfig(vocab_size=20, bag_size=5, base_config={"model_type": "t5"}))


def test_attention_implementation_reaches_the_base_model(tmp_path):
    build_fetlm("llama").save_pretrained(tmp_path)
    eager, sdpa = (AutoModel.from_pretrained(tmp_path, attn_implementation=name) for name in ("eager", "sdpa"))
    output = eager(INPUT_IDS, output_attentions=True)
    assert [weights.shape for weights in output.attentions] == [(2, 2, 6, 6)]
    assert_close(sdpa(INPUT_IDS).logits, output.logits)
    options = PADDED_INPUTS | LATENTS | FIXED_LENGTH
    assert sdpa.generate(**options).equal(eager.generate(**options))
    assert not sdpa(INPUT_IDS, output_attentions=True).attentions
    sdpa.set_attn_implementation("eager")
    assert_close(sdpa(INPUT_IDS, output_attentions=True).attentions, output.attentions)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_recomputes_activations_and_keeps_the_gradients(use_reentrant):
    model, calls = build_fetlm("gpt2").train(), []
    model.decoder.base.transformer.h[0].mlp.register_forward_pre_hook(lambda *_: calls.append(None))

    def run_backward():
        torch.manual_seed(0)
        model.zero_grad()
        loss = model(INPUT_IDS).loss
        calls.clear()
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = run_backward()
    model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_close(run_backward(), expected)
    assert calls
    model.activation_checkpointing_disable()
    run_backward()
    assert not calls


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_gets_gradients_and_applies_in_both_generation_loops(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    before, adapted = model(INPUT_IDS).logits[:, -1], peft.get_peft_model(model, config)
    adapted.train()(INPUT_IDS, labels=INPUT_IDS).loss.backward()
    assert all(parameter.grad is not None for parameter in adapted.parameters() if parameter.requires_grad)
    assert not adapted.eval()(INPUT_IDS).logits[:, -1].allclose(before)
    options = PADDED_INPUTS | LATENTS | {"max_new_tokens": 4}
    standard = adapted.generate(**options, output_logits=True, return_dict_in_generate=True)
    assert_close(standard.logits[0], adapted(**PADDED_INPUTS, **LATENTS).logits[:, -1])
    assert adapted.generate(**options, do_sample=True, top_k=0, temperature=1e-6).equal(standard.sequences)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(("do_sample", "num_beams"), [(False, 1), (True, 1), (False, 2), (True, 2)])
def test_generation_returns_scores_and_hidden_states_for_each_step(model, do_sample, num_beams, use_cache):
    options = dict.fromkeys(["return_dict_in_generate", "output_scores", "output_logits", "output_hidden_states"], True)
    options |= {"do_sample": do_sample, "num_beams": num_beams, "use_cache": use_cache}
    output = model.generate(**PADDED_INPUTS, **FIXED_LENGTH, **options)
    assert output.sequences.shape == (2, 10)
    assert [scores.shape for scores in output.scores + output.logits] == [(2 * num_beams, 20)] * 8
    lengths = [6, 1, 1, 1] if use_cache else [6, 7, 8, 9]
    assert [layers[-1].shape for layers in output.hidden_states] == [(2 * num_beams, length, 8) for length in lengths]
    assert (output.cache is not None) == use_cache


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "top_k": 0, "temperature": 1e-6}])
def test_generation_from_inputs_embeds_equals_generation_from_tokens(model, options):
    options = options | LATENTS | {"attention_mask": PADDED_IDS > 0, "max_new_tokens": 4}
    expected = model.generate(PADDED_IDS, **options)
    assert model.generate(inputs_embeds=model.get_input_embeddings()(PADDED_IDS), **options).equal(expected[:, 6:])


def test_generation_continues_from_its_cache_with_the_same_latents(model):
    options = {"return_dict_in_generate": True, "output_logits": True, "suppress_tokens": [0, 2]}
    expected = model.generate(**PADDED_INPUTS, **LATENTS, **options, max_new_tokens=4, prefill_chunk_size=4)
    first = model.generate(**PADDED_INPUTS, **LATENTS, **options, max_new_tokens=2)
    second = model.generate(
        first.sequences, attention_mask=first.sequences > 0, cache=first.cache, **options, max_new_tokens=2
    )
    assert_close(first.logits + second.logits, expected.logits)


@pytest.mark.parametrize("use_cache", [False, True])
def test_guidance_extrapolates_from_the_default_latents(model, use_cache):
    options = {"return_dict_in_generate": True, "output_scores": True, "use_cache": use_cache, "max_new_tokens": 3}
    output = model.generate(INPUT_IDS[:1], **LATENTS, **options, guidance_scale=3, negative_prompt_ids=INPUT_IDS[:1])
    conditional, unconditional = (
        model(output.sequences, **latents).logits[0, 5:-1].log_softmax(1) for latents in (LATENTS, {})
    )
    assert_close(torch.cat(output.scores), unconditional.lerp(conditional, 3.0), atol=1e-4, rtol=1e-4)


def test_generation_runs_under_bfloat16_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        for options in ({"num_beams": 2}, {"do_sample": True, "top_k": 0}):
            assert len(model.generate(**PADDED_INPUTS, max_new_tokens=3, **options)) == 2


@pytest.mark.parametrize("option", [{"prompt_lookup_num_tokens": 2}, {"cache_implementation": "static"}])
def test_generation_options_that_need_another_cache_raise(option):
    with pytest.raises(ValueError, match=f"does not support `{min(option)}`"):
        build_fetlm("lstm").generate(INPUT_IDS[:1], max_new_tokens=2, **option)
