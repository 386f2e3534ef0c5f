"""`TopicGenerator` with a pretrained causal language model as its decoder."""

import json
import shutil

import numpy as np
import pytest
import torch
from base_models import MAX_POSITIONS, save_base_model
from commands import run_cli
from forked_processes import run_forked_python
from huggingface_hub import HfApi, ModelCard
from mock_hub import Repo
from synthetic_corpora import TOPIC_WORDS, compute_topic_fractions
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BertConfig,
    Gemma2Config,
    GraniteConfig,
    OpenAIGPTConfig,
    pipeline,
)

from topicvae import Checkpoint, InputError, ModelFolderError, TopicGenerator
from topicvae.estimators.topic_generator import presets
from topicvae.estimators.topic_generator.pretrained import load_base_model
from topicvae.estimators.topic_model import embedding_models

pytestmark = pytest.mark.filterwarnings("ignore::topicvae.CollapsedLatentWarning")
SHORT_TRAINING = {"max_steps": 2}


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def base_directory(request, tmp_path_factory):
    return save_base_model(tmp_path_factory.mktemp("private") / f"tiny-{request.param}", request.param)


@pytest.fixture(scope="module")
def adapted_generator(base_directory, sentences):
    settings = {"max_steps": 120, "learning_rate": 0.01}
    return TopicGenerator(2, decoder=base_directory, device="cpu", settings=settings).fit(sentences)


@pytest.fixture(scope="module")
def adapted_directory(adapted_generator, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved") / "generator"
    adapted_generator.save_pretrained(directory)
    return directory


def test_generation_follows_each_topic_and_negative_strength_reverses_it(adapted_generator):
    true_topics = [int(compute_topic_fractions(top_words).argmax()) for top_words in adapted_generator.topics(4)]
    assert set(true_topics) == {0, 1}
    for topic, true_topic in enumerate(true_topics):
        toward, neutral, away = (
            compute_topic_fractions(adapted_generator.generate(80, topic=topic, strength=strength, seed=0))[true_topic]
            for strength in (1, 0, -1)
        )
        assert toward > 0.9
        assert away < 0.1
        assert toward >= neutral >= away


def test_the_other_estimator_methods_work(adapted_generator, sentences):
    texts = adapted_generator.generate(3, prompt="We saw a", like=sentences[0])
    assert all(text.startswith("We saw a") for text in texts)
    assert len(adapted_generator.interpolate(*sentences[:2], 3) + adapted_generator.traverse(0, [1], topic=1)) == 4
    np.testing.assert_allclose(adapted_generator.transform([sentences[0] * 40]).sum(), 1, rtol=1e-5)
    metrics = adapted_generator.perplexity(sentences[:20], samples=3)
    assert 1 < metrics["importance_weighted"] <= metrics["elbo"] < 100


def test_only_the_layers_with_adapters_change(adapted_generator, base_directory):
    original = AutoModelForCausalLM.from_pretrained(base_directory).state_dict()
    adapted = adapted_generator.model_.decoder.base.state_dict()
    assert original.keys() == adapted.keys()
    changed_names = {name for name in original if not original[name].equal(adapted[name])}
    expected_names = {name for name in original if original[name].dim() == 2 and ("attn" in name or "mlp" in name)}
    assert changed_names == expected_names


@torch.no_grad()
def test_untrained_logits_equal_those_of_the_base_model_up_to_the_token_bias(base_directory, sentences):
    model = TopicGenerator(0, decoder=base_directory, device="cpu", settings={"max_steps": 0}).fit(sentences).model_
    input_ids = torch.tensor([[0, 9, 8, 7]])
    expected = AutoModelForCausalLM.from_pretrained(base_directory)(input_ids).logits
    torch.testing.assert_close(model(input_ids).logits - model.decoder.token_bias, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("num_beams", [1, 3])
def test_a_padded_cached_batch_matches_single_uncached_prompts(adapted_generator, num_beams):
    model, tokenizer = adapted_generator.model_, adapted_generator.tokenizer_
    prompts = ["We saw a comet, a", "The"]
    options = {"num_beams": num_beams, "do_sample": False, "min_new_tokens": 6, "max_new_tokens": 6}
    options |= {"topic": 1, "z_sequence": torch.ones(1, model.config.sequence_size)}
    batch_output = model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), **options)
    for prompt, token_ids in zip(prompts, batch_output, strict=True):
        [expected] = model.generate(**tokenizer([prompt], return_tensors="pt"), use_cache=False, **options)
        assert token_ids[-6:].equal(expected[-6:])


def test_the_fast_sampler_matches_the_greedy_decoding_of_transformers(adapted_generator):
    model, tokenizer = adapted_generator.model_, adapted_generator.tokenizer_
    inputs = tokenizer(["We saw a comet, a", "The", "Is this soup"] * 7, padding=True, return_tensors="pt")
    z_topic, z_sequence = model.sample_latents(21)
    options = {"z_topic": z_topic, "z_sequence": z_sequence, "max_new_tokens": 12}
    expected = model.generate(**inputs, **options, do_sample=False)
    assert model.generate(**inputs, **options, temperature=1e-6).equal(expected)


def test_a_saved_generator_needs_no_base_model_and_contains_no_local_path(
    adapted_generator, adapted_directory, base_directory, sentences
):
    moved_directory = base_directory.rename(base_directory.with_name("moved"))
    try:
        loaded = TopicGenerator.from_pretrained(adapted_directory, device="cpu")
    finally:
        moved_directory.rename(base_directory)
    assert loaded.generate(5, topic=1, seed=3) == adapted_generator.generate(5, topic=1, seed=3)
    assert (loaded.topics(), loaded.decoder) == (adapted_generator.topics(), base_directory.name)
    np.testing.assert_array_equal(loaded.transform(sentences), adapted_generator.transform(sentences))
    assert not any(str(base_directory.parent).encode() in path.read_bytes() for path in adapted_directory.iterdir())
    [output] = pipeline("text-generation", str(adapted_directory))("We saw", topic=0, strength=1.5, do_sample=False)
    assert output["generated_text"].startswith("We saw a ")


def test_the_tokenizer_truncates_to_the_positions_of_the_base_model(adapted_generator, adapted_directory):
    inputs = AutoTokenizer.from_pretrained(adapted_directory)(["soup " * 200], truncation=True, return_tensors="pt")
    assert adapted_generator.model_(**inputs).logits.shape[1] == MAX_POSITIONS


def test_a_hub_name_needs_no_organization(base_directory, hub):
    hub.models["gpt2"] = Repo()
    hub.models["gpt2"].commit({path.name: path.read_bytes() for path in base_directory.iterdir()})
    assert load_base_model("gpt2").config_fields["base_model"] == "gpt2"


@pytest.mark.parametrize(
    ("model_type", "message"),
    [("t5", "is not a decoder-only"), ("bart", "is not a decoder-only"), ("custom", "is not part of the installed")],
)
def test_the_error_for_an_unsupported_architecture_names_it(model_type, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ModelFolderError, match=f"as a decoder: its architecture '{model_type}' {message}"):
        load_base_model(tmp_path)


def test_a_saved_generator_loads_without_topicvae_and_peft(adapted_directory):
    script = f"""
import sys
sys.modules["topicvae"] = sys.modules["peft"] = None
from transformers import pipeline
print(pipeline("text-generation", {str(adapted_directory)!r}, trust_remote_code=True)("We", topic=0, do_sample=False))
"""
    assert "We saw a" in run_forked_python("-c", script).stdout


def test_the_pushed_card_credits_a_base_model_from_the_hub(base_directory, sentences, hub):
    api = HfApi()
    api.create_repo("org/base")
    api.upload_folder(repo_id="org/base", folder_path=base_directory)
    base_card = b"---\nlicense: other\nlicense_name: example-1.0\n---\n"
    commit = hub.models["org/base"].commit({"README.md": base_card, "LICENSE": b"Keep this notice."})
    generator = TopicGenerator(2, decoder="org/base", device="cpu", settings=SHORT_TRAINING).fit(sentences)
    generator.push_to_hub("org/generator")
    card = ModelCard.load(api.hf_hub_download("org/generator", "README.md"))
    assert card.data.base_model == "org/base"
    assert f"org/base at revision {commit}, whose license is example-1.0" in card.text.replace("\\", "")
    assert not any("fingerprints" in name for name in api.list_repo_files("org/generator"))
    loaded = TopicGenerator.from_pretrained("org/generator", device="cpu")
    assert loaded.generate(2, seed=0) == generator.generate(2, seed=0)
    loaded.push_to_hub("org/copy")
    assert b"Keep this notice." in hub.models["org/copy"].get_files()["LICENSE-BASE-MODEL.txt"]


def test_training_resumes_from_a_checkpoint_that_omits_the_frozen_weights(base_directory, sentences, tmp_path):
    checkpoint_path = tmp_path / "checkpoint.safetensors"

    def fit_state_dict(checkpoint):
        generator = TopicGenerator(2, decoder=base_directory, device="cpu", settings={"max_steps": 8})
        return generator.fit(sentences, checkpoint=checkpoint).model_.state_dict()

    def fail_after_checkpoint(*_):
        if checkpoint_path.exists():
            raise MemoryError

    with register_optimizer_step_post_hook(fail_after_checkpoint), pytest.raises(MemoryError):
        fit_state_dict(Checkpoint(tmp_path, 0))
    assert b"lora_A" in checkpoint_path.read_bytes()
    assert b"base_layer" not in checkpoint_path.read_bytes()
    torch.testing.assert_close(fit_state_dict(tmp_path), fit_state_dict(None), rtol=0, atol=0)


def test_the_train_command_accepts_a_decoder(base_directory, sentences, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(presets, "compute_adaptive_settings", lambda *_: SHORT_TRAINING | {"batch_size": 4})
    data_path, output_directory = tmp_path / "texts.txt", tmp_path / "generator"
    data_path.write_text("\n".join([*sentences, "soup " * 200, ""]))
    options = ["--out", output_directory, "--num-topics", "2", "--decoder", base_directory]
    assert run_cli("train", "fetlm", data_path, *options) == 0
    assert f"having over {MAX_POSITIONS - 1} tokens: 1." in capsys.readouterr().err
    assert run_cli("generate", output_directory, "--topic", "1", "--strength", "-0.5", "--prompt", "soup " * 40) == 0
    assert run_cli("generate", output_directory, "--max-new-tokens", MAX_POSITIONS + 1) == 1
    assert f"has {MAX_POSITIONS} positions" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "remedy"), [("org/none", "hf auth login"), ("gpt2", "hf auth login"), ("./no/directory", "distilgpt2")]
)
def test_the_error_for_a_missing_base_model_names_it(name, remedy, sentences, hub):
    with pytest.raises(ModelFolderError, match=f"base model is missing.*{name}") as caught:
        TopicGenerator(decoder=name).fit(sentences)
    assert remedy in caught.value.remedy


def test_other_architectures_are_adapted_or_rejected(base_directory, sentences, tmp_path):
    def fit_generator(config):
        directory = shutil.copytree(base_directory, tmp_path / config.model_type)
        AutoModelForCausalLM.from_config(config).save_pretrained(directory)
        return TopicGenerator(2, decoder=directory, settings=SHORT_TRAINING).fit(sentences)

    sizes = {"vocab_size": 400, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
    assert fit_generator(GraniteConfig(logits_scaling=8.0, **sizes)).model_.config.base_logit_scale == 0.125
    with pytest.raises(ModelFolderError, match="not linear"):
        fit_generator(Gemma2Config(final_logit_softcapping=1.0, **sizes))
    with pytest.raises(ModelFolderError, match="not causal"):
        fit_generator(BertConfig(**sizes))
    with pytest.raises(ModelFolderError, match="cannot decode a padded batch"):
        fit_generator(OpenAIGPTConfig(vocab_size=400, n_embd=16, n_layer=1, n_head=2))
    (tmp_path / "granite" / "model.safetensors").rename(tmp_path / "granite" / "pytorch_model.bin")
    with pytest.raises(ModelFolderError, match="safetensors"):
        TopicGenerator(decoder=tmp_path / "granite").fit(sentences)
    with pytest.raises(InputError, match="hidden_size"):
        TopicGenerator(decoder=base_directory, settings={"hidden_size": 8}).fit(sentences)


def test_a_saved_config_cannot_select_an_attention_kernel_to_download(adapted_directory, tmp_path):
    directory = shutil.copytree(adapted_directory, tmp_path / "generator")
    config = json.loads((directory / "config.json").read_text())
    config["base_config"] |= dict.fromkeys(["_attn_implementation_internal", "attn_implementation"], "org/kernel")
    (directory / "config.json").write_text(json.dumps(config))
    base_config = TopicGenerator.from_pretrained(directory).model_.decoder.base.config
    assert base_config._attn_implementation == "sdpa"  # noqa: SLF001 (transformers has no public accessor)


def test_static_embeddings_group_words_that_never_cooccur(base_directory, static_model_directory, monkeypatch):
    monkeypatch.setattr(embedding_models, "ENGLISH_MODEL", static_model_directory)
    words = [word for topic_words in TOPIC_WORDS for word in topic_words]
    texts = [
        template.format(word) for word in words for template in ("The {} is here.", "We have a {}!", "Is it my {}?")
    ]
    generator = TopicGenerator(2, decoder=base_directory, device="cpu", settings={"max_steps": 1}).fit(texts)
    topics = generator.transform(words).argmax(1).tolist()
    assert topics == [topics[0]] * 8 + [1 - topics[0]] * 8
