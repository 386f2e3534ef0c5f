"""The adapters that a generator keeps, and the adapter-only checkpoints that are built from them."""

import copy
import json
import shutil
from fractions import Fraction

import pytest
import torch
from base_models import save_base_model
from commands import run_cli
from huggingface_hub import ModelCard
from mock_hub import Repo
from released_models import FIXTURES
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, MixtralConfig, pipeline

from topicvae import CardInfo, HubError, InputError, ModelFolderError, TopicGenerator, TrainingCallback
from topicvae.hub.adapters import build_adapters, merge_adapters

pytestmark = pytest.mark.filterwarnings("ignore::topicvae.CollapsedLatentWarning")
SETTINGS = {"max_steps": 3, "learning_rate": 0.02, "warmup": 1}


def fit_generator(decoder, texts, **fit_options):
    return TopicGenerator(2, decoder=decoder, device="cpu", settings=SETTINGS).fit(texts, **fit_options)


def assert_same_generator(actual, expected):
    assert_close(actual.model_.state_dict(), expected.model_.state_dict(), rtol=0, atol=0)
    options = {"topic": 1, "seed": 0, "keep_copies": True, "max_new_tokens": 8}
    assert actual.generate(4, **options) == expected.generate(4, **options)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    return save_base_model(tmp_path_factory.mktemp("private") / "tiny-base", "gpt2")


@pytest.fixture(scope="module")
def fitted_generator(base_directory, sentences):
    return fit_generator(base_directory, sentences)


@pytest.fixture
def adapted_generator(fitted_generator):
    return copy.deepcopy(fitted_generator)


@pytest.fixture
def adapter_directory(adapted_generator, tmp_path):
    adapted_generator.save_pretrained(tmp_path / "adapter", adapter_only=True)
    return tmp_path / "adapter"


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_the_merged_weights_are_those_of_peft_and_the_saved_adapters_rebuild_them(architecture, sentences, tmp_path):
    expected = {}

    class PeftMergeCallback(TrainingCallback):
        def on_step_end(self, state):
            for name, layer in state.model.decoder.base.named_modules():
                if hasattr(layer, "get_delta_weight"):
                    expected[f"{name}.weight"] = (layer.weight + layer.get_delta_weight("default")).detach()

    base_directory = save_base_model(tmp_path / "base", architecture)
    generator = fit_generator(base_directory, sentences, callbacks=[PeftMergeCallback()])
    merged, base = generator.model_.decoder.base.state_dict(), AutoModelForCausalLM.from_pretrained(base_directory)
    assert min((base.state_dict()[name] - expected[name]).abs().max() for name in expected) > 1e-2
    assert_close({name: merged[name] for name in expected}, expected, rtol=0, atol=1e-4)
    generator.save_pretrained(tmp_path / "merged")
    TopicGenerator.from_pretrained(tmp_path / "merged").save_pretrained(tmp_path / "adapter", adapter_only=True)
    assert not any("decoder.base." in name for name in load_file(tmp_path / "adapter" / "model.safetensors"))
    loaded = TopicGenerator.from_pretrained(tmp_path / "adapter", device="cpu", base_model=base_directory)
    assert_same_generator(loaded, generator)
    loaded.save_pretrained(tmp_path / "adapter")
    actual_files, expected_files = read_files(tmp_path / "adapter"), read_files(tmp_path / "merged")
    del actual_files["tokenizer_config.json"], expected_files["tokenizer_config.json"]  # it records loading options
    assert actual_files == expected_files


def test_the_update_is_the_correctly_rounded_product_of_the_factors():
    torch.manual_seed(0)
    left, right = (torch.randn(shape) * 10 ** (-4 * torch.rand(shape)) for shape in [(9, 16), (16, 7)])
    layer = nn.Linear(7, 9)
    nn.init.zeros_(layer.weight)
    merge_adapters(layer, build_adapters({"weight": (left, right)}))
    exact_sums = [
        [sum(Fraction(a) * Fraction(b) for a, b in zip(row, column, strict=True)) for column in right.half().T.tolist()]
        for row in left.half().tolist()
    ]
    assert layer.weight.equal(torch.tensor([[float(value) for value in row] for row in exact_sums]))


def test_a_base_model_is_fetched_at_its_recorded_revision_and_the_card_runs(base_directory, sentences, hub, tmp_path):
    hub.models["org/base"] = Repo()
    hub.models["org/base"].commit(read_files(base_directory))
    generator = fit_generator("org/base", sentences)
    generator.push_to_hub("org/adapter", adapter_only=True)
    hub.models["org/base"].commit({"model.safetensors": b"a later revision"})
    options = {"device": "cpu", "cache_dir": tmp_path}
    assert_same_generator(TopicGenerator.from_pretrained("org/adapter", revision="main", **options), generator)

    card = ModelCard(hub.models["org/adapter"].get_files()["README.md"].decode())
    assert (card.data.base_model, card.data.base_model_relation) == ("org/base", "adapter")
    with pytest.warns(UserWarning, match="no fingerprints"):
        exec(card.text.split("```")[1].removeprefix("python"))

    shutil.rmtree(tmp_path / "models--org--base")
    del hub.models["org/base"]
    with pytest.raises(ModelFolderError, match=r"org/base, is missing.*hf auth login.*`base_model`"):
        TopicGenerator.from_pretrained("org/adapter", **options)
    assert_same_generator(
        TopicGenerator.from_pretrained("org/adapter", base_model=base_directory, **options), generator
    )


def test_a_push_omits_the_path_of_a_local_base_model(adapter_directory, adapted_generator, base_directory, hub):
    assert run_cli("push", adapter_directory, "org/adapter") == 0
    files = hub.models["org/adapter"].get_files()
    assert json.loads(files["config.json"])["base_weights_omitted"]
    assert not any(str(base_directory.parent).encode() in content for content in files.values())
    hub.requests.clear()
    with pytest.raises(ModelFolderError, match=r"tiny-base, is missing.*`base_model`"):
        TopicGenerator.from_pretrained("org/adapter")
    assert "tiny-base" not in str(hub.requests)
    assert run_cli("generate", "org/adapter", "--keep-copies", "--base-model", base_directory) == 0
    assert run_cli("push", "org/adapter", "org/merged", "--no-adapter-only", "--base-model", base_directory) == 0
    assert_same_generator(TopicGenerator.from_pretrained("org/merged", device="cpu"), adapted_generator)


def test_the_command_of_a_failed_push_pushes_the_adapters(adapted_generator, hub):
    hub.faults["create_repo"] = 403
    with pytest.raises(HubError) as caught:
        adapted_generator.push_to_hub("org/adapter", adapter_only=True)
    hub.faults.clear()
    assert run_cli(*caught.value.remedy.partition("topicvae ")[2].split()) == 0
    shutil.rmtree(caught.value.saved_copy)
    assert json.loads(hub.models["org/adapter"].get_files()["config.json"])["base_weights_omitted"]


def test_a_different_base_model_is_rejected(adapter_directory, base_directory, tmp_path):
    changed_directory = shutil.copytree(base_directory, tmp_path / "changed")
    weights = load_file(base_directory / "model.safetensors")
    weights["transformer.ln_f.bias"][0] += 1e-3  # a parameter without an adapter
    save_file(weights, changed_directory / "model.safetensors", {"format": "pt"})
    other_directory = save_base_model(tmp_path / "other", "llama")
    for directory, reason in [(changed_directory, "its weights differ"), (other_directory, "it has no transformer")]:
        with pytest.raises(ModelFolderError, match=f"is not the base model .*tiny-base: {reason}.*`base_model`"):
            TopicGenerator.from_pretrained(adapter_directory, base_model=directory)


def test_missing_or_corrupt_files_are_rejected(adapter_directory):
    for name in ("adapters.safetensors", "model.safetensors"):
        content = (adapter_directory / name).read_bytes()
        (adapter_directory / name).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(ModelFolderError, match=f"Cannot load {name}.*corrupt"):
            TopicGenerator.from_pretrained(adapter_directory)
        (adapter_directory / name).unlink()
        with pytest.raises(ModelFolderError, match=f"lacks {name}"):
            TopicGenerator.from_pretrained(adapter_directory)
        (adapter_directory / name).write_bytes(content)
    config = json.loads((adapter_directory / "config.json").read_text())
    (adapter_directory / "config.json").write_text(json.dumps(config | {"bag_size": 2_000_000_000}))
    with pytest.raises(ModelFolderError, match=r"does not match config\.json"):
        TopicGenerator.from_pretrained(adapter_directory)


def test_transformers_refuses_to_load_it_without_the_base_weights(adapter_directory):
    for load_model in (
        lambda: AutoModel.from_pretrained(adapter_directory),
        lambda: AutoModelForCausalLM.from_pretrained(adapter_directory, ignore_mismatched_sizes=True),
        lambda: pipeline("text-generation", str(adapter_directory)),
    ):
        with pytest.raises(ValueError, match=r"adapter-only checkpoint.*TopicGenerator\.from_pretrained"):
            load_model()


def test_a_generator_whose_adapters_do_not_reproduce_it_is_not_saved(adapted_generator, tmp_path):
    with torch.no_grad():
        adapted_generator.model_.decoder.base.transformer.ln_f.bias[0] += 1e-3
    for generator, cause in [
        (adapted_generator, "have changed since `fit`"),
        (TopicGenerator.from_pretrained(FIXTURES / "fetlm-2-gpt2"), "has no adapters"),
        (TopicGenerator.from_pretrained(FIXTURES / "fetlm-4"), "Only a generator with a pretrained decoder"),
    ]:
        with pytest.raises(InputError, match=f"{cause}.*Omit `adapter_only`"):
            generator.save_pretrained(tmp_path / "adapter", adapter_only=True)
    assert not (tmp_path / "adapter").exists()


def test_a_conversion_keeps_the_scores_and_the_edits_of_the_card_until_a_weight_changes(adapted_generator, tmp_path):
    adapted_generator.save_pretrained(tmp_path / "merged", card=CardInfo(scores={"npmi": 0.4321}))
    card_path = tmp_path / "merged" / "README.md"
    card_path.write_text(card_path.read_text().replace("## Limits", "My own paragraph.\n\n## Limits"))
    generator = TopicGenerator.from_pretrained(tmp_path / "merged")
    for name, adapter_only in [("adapter", True), ("merged-again", False), ("adapter-again", True)]:
        generator.save_pretrained(tmp_path / name, adapter_only=adapter_only)
        card = (tmp_path / name / "README.md").read_text()
        assert "0.4321" in card
        assert "My own paragraph." in card
        assert ("import TopicGenerator" in card, "import pipeline" in card) == (adapter_only, not adapter_only)
    for index, name in enumerate(["decoder.token_bias", "decoder.base.transformer.ln_f.bias"]):
        tuned_generator = copy.deepcopy(generator)
        tuned_generator.model_.get_parameter(name).data += 1
        tuned_generator.save_pretrained(tmp_path / str(index))
        assert "0.4321" not in (tmp_path / str(index) / "README.md").read_text()


def test_the_commands_train_and_load_an_adapter_only_checkpoint(base_directory, sentences, tmp_path, capsys):
    data_path, directory = tmp_path / "texts.txt", tmp_path / "adapter"
    data_path.write_text("\n".join(sentences[:60]))
    command = ["train", "fetlm", data_path, "--out", directory, "--num-topics", 2, "--max-steps", 1, "--adapter-only"]
    assert run_cli(*command) == 1
    assert "Add --decoder" in capsys.readouterr().err
    assert run_cli(*command, "--decoder", base_directory, "--test-data", data_path) == 0
    assert json.loads((directory / "config.json").read_text())["base_weights_omitted"]
    assert run_cli("generate", directory, "--topic", 1) == 0
    assert run_cli("topics", directory, "--top-n", 31) == 0

    experts_directory = shutil.copytree(base_directory, tmp_path / "experts")
    sizes = {"vocab_size": 400, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = MixtralConfig(num_attention_heads=2, num_key_value_heads=2, num_local_experts=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(experts_directory)
    with pytest.warns(UserWarning, match="all weights are saved"):
        assert run_cli(*command, "--decoder", experts_directory) == 0
    assert not (directory / "adapters.safetensors").exists()
