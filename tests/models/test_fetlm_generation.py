"""`FetLmModel.generate`, in the standard loop of transformers and in the fast sampling loop."""

import pytest
import torch
from synthetic_corpora import compute_topic_fractions
from torch.nn import functional as F
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    LogitsProcessorList,
    TextIteratorStreamer,
)

from topicvae.models import generation_fetlm, sampling_fetlm
from topicvae.models.sampling_fetlm import SamplingOptions, sample_tokens

PROMPTS = torch.tensor([[1, 5, 6, 7], [0, 0, 1, 9]])
ATTENTION_MASK = (PROMPTS > 0).long()


def sample_latent_kwargs(model, batch_size):
    z_topic, z_sequence = model.sample_latents(batch_size)
    return {"z_topic": z_topic, "z_sequence": z_sequence}


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"num_beams": 3, "num_return_sequences": 2}])
def test_left_padded_cached_batch_equals_single_uncached_prompts(any_fetlm, options):
    options, latents = options | {"min_new_tokens": 8, "max_new_tokens": 8}, sample_latent_kwargs(any_fetlm, 2)
    batched = any_fetlm.generate(PROMPTS, attention_mask=ATTENTION_MASK, **latents, **options)
    for row, (prompt, actual) in enumerate(zip(PROMPTS, batched.chunk(2), strict=True)):
        row_latents = {name: latent[[row]] for name, latent in latents.items()}
        expected = any_fetlm.generate(prompt[prompt > 0][None], use_cache=False, **row_latents, **options)
        assert actual[:, -8:].equal(expected[:, -8:])


@pytest.mark.parametrize("num_beams", [1, 2])
def test_standard_loop_decodes_one_token_per_step_after_the_prompt(make_fetlm, num_beams):
    model, input_lengths = make_fetlm(), []
    model.register_forward_pre_hook(
        lambda module, args, kwargs: input_lengths.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    model.generate(PROMPTS[:1], num_beams=num_beams, min_new_tokens=3, max_new_tokens=3)
    assert input_lengths == [4, 1, 1]


@pytest.mark.parametrize("max_active_sequences", [256, 12, 1])
def test_fast_loop_equals_standard_greedy_decoding(any_fetlm, monkeypatch, max_active_sequences):
    monkeypatch.setattr(sampling_fetlm, "MAX_ACTIVE_SEQUENCES", max_active_sequences)
    any_fetlm.decoder.token_bias.data[2] += 1.5  # Makes the sequences end at different steps.
    latents, prompts = sample_latent_kwargs(any_fetlm, 40), torch.tensor([[1, 5]] * 40)
    expected = any_fetlm.generate(prompts, max_new_tokens=9, min_new_tokens=1, suppress_tokens=[0], **latents)[:, 2:]
    z, options = torch.cat(list(latents.values()), 1), SamplingOptions(9, 0, suppress_tokens=[0], allow_empty=False)
    state, progress = any_fetlm.decoder.prefill(prompts, z), []
    token_ids, lengths = sample_tokens(any_fetlm.decoder, z, state, options, advance_progress=progress.append)
    assert sum(progress) == 40
    assert token_ids.equal(expected)
    assert lengths.equal((expected > 0).sum(1))


def test_plain_sampling_uses_the_fast_loop_and_has_the_standard_distribution(make_fetlm, monkeypatch):
    model, num_samples = make_fetlm(), 4000
    model.config.reuse_penalty = 0.5
    options = {"do_sample": True, "top_k": 0, "temperature": 0.8, "min_p": 0.05, "suppress_tokens": [0, 7]}
    options |= {"max_new_tokens": 3, "num_return_sequences": num_samples, "attention_mask": ATTENTION_MASK}
    options |= sample_latent_kwargs(model, 2)
    standard = model.generate(PROMPTS, return_dict_in_generate=True, **options).sequences
    monkeypatch.setattr(torch, "multinomial", None)  # Only the standard loop calls it.
    fast = model.generate(PROMPTS, quantize=False, **options)
    frequencies = [F.one_hot(ids, 20).unflatten(0, (2, num_samples)).float().mean(1) for ids in (standard, fast)]
    torch.testing.assert_close(*frequencies, atol=0.04, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{"top_k": 3}, {"top_p": 0.5}, {"num_beams": 2}, {"eos_token_id": 5}, {"use_cache": False}, {"max_time": 60.0}],
)
def test_other_sampling_options_use_the_standard_loop(make_fetlm, monkeypatch, options):
    monkeypatch.setattr(generation_fetlm, "sample_tokens", None)
    assert len(make_fetlm().generate(**{"do_sample": True, "top_k": 0, "max_new_tokens": 3} | options)) == 1


def test_reuse_penalty_prevents_repeated_topic_words_in_both_loops(make_fetlm):
    model = make_fetlm()
    model.topics.word_of_token[:3] = model.config.bag_size
    options = sample_latent_kwargs(model, 30) | {"max_new_tokens": 9, "suppress_tokens": [0, 1, 2, *range(13, 20)]}
    options["input_ids"] = torch.tensor([[1, 5]] * 30)
    assert max(row[2:].bincount(minlength=13)[:12].max() for row in model.generate(**options)) > 1
    model.config.reuse_penalty = 100
    standard, fast = model.generate(**options), model.generate(**options, do_sample=True, top_k=0, temperature=1e-6)
    assert fast.equal(standard)
    assert all(max(row[2:].bincount(minlength=13)[:12]) == 1 for row in standard)


@pytest.mark.parametrize("topic", [None, 1])
@pytest.mark.parametrize("source", ["kwargs", "generation_config", "model"])
@pytest.mark.parametrize(("options", "distinct_pair_count"), [({"do_sample": True}, 15), ({"num_beams": 3}, 9)])
def test_samples_have_independent_latents_and_beams_share_theirs(
    make_fetlm, topic, source, options, distinct_pair_count
):
    model = make_fetlm()
    options = options | {"max_new_tokens": 1, "num_return_sequences": 3}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    if source == "generation_config":
        options = {"generation_config": GenerationConfig(**options)}
    elif source == "model":
        model.generation_config.update(**options)
        options = {}
    first_logits = model.generate(PROMPTS[[0, 0]], topic=topic, **options).logits[0]
    assert (F.pdist(first_logits) > 1e-4).sum() == distinct_pair_count


@pytest.mark.parametrize(
    "options", [{"topic": [0, 1]}, {"topic": torch.tensor([0, 1])}, {"z_sequence": torch.eye(2, 4)}]
)
def test_latents_set_the_batch_size_if_there_is_no_prompt(make_fetlm, options):
    assert make_fetlm().generate(max_new_tokens=2, **options)[:, 0].tolist() == [1, 1]


def test_saved_model_steers_streams_and_constrains_through_the_auto_classes(generator_directory, generator):
    model = AutoModelForCausalLM.from_pretrained(generator_directory)
    tokenizer = AutoTokenizer.from_pretrained(generator_directory)
    food_topic = int(generator.transform(["soup and bread"]).argmax())
    topics, inputs = [food_topic, 1 - food_topic], tokenizer(["We saw a", "The"], padding=True, return_tensors="pt")
    for topic in (topics, torch.tensor(topics), [{topics[0]: 1.0}, {topics[1]: 2}]):
        output_ids = model.generate(**inputs, topic=topic, num_return_sequences=20)
        texts = tokenizer.batch_decode(output_ids, skip_special_tokens=True)
        assert all(text.startswith("We saw a ") for text in texts[:20])
        assert compute_topic_fractions(texts[:20])[0] > 0.9 < compute_topic_fractions(texts[20:])[1]

    soup_id = tokenizer.convert_tokens_to_ids(" soup")
    force_soup = LogitsProcessorList([lambda _, scores: scores.where(torch.arange(scores.shape[1]) == soup_id, -1e9)])
    streamer = TextIteratorStreamer(tokenizer, skip_special_tokens=True)
    model.generate(topic=topics[1], streamer=streamer, logits_processor=force_soup, max_new_tokens=3)
    assert "".join(streamer) == "soup soup soup"
    output_ids = model.generate(logits_processor=force_soup, stop_strings="soup soup", tokenizer=tokenizer)
    assert tokenizer.decode(output_ids[0], skip_special_tokens=True) == "soup soup"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"topic": 3}, "no topic 3"),
        ({"topic": {0: -1}}, "weight of topic 0 must be"),
        ({"topic": {0: 0}}, "at least one weight above zero"),
        ({"topic": [0, 1, 2]}, "for each input"),
        ({"topic": 0, "z_topic": torch.ones(3)}, "mutually exclusive"),
        ({"z_sequence": torch.ones(1, 5)}, r"`z_sequence` must have the shape \(1, 4\)"),
        ({"z_sequence": torch.full((1, 4), torch.nan)}, "`z_sequence` must be finite"),
        ({"z_topic": -torch.ones(1, 3)}, "`z_topic` must be non-negative"),
        ({"strength": 11}, "`strength` must be"),
        ({"topik": 1}, "topik"),
    ],
)
def test_invalid_arguments_raise(make_fetlm, arguments, message):
    with pytest.raises(ValueError, match=message):
        make_fetlm().generate(PROMPTS[[0, 0]], max_new_tokens=2, do_sample=True, num_return_sequences=3, **arguments)
