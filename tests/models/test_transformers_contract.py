"""The behavior that transformers expects of every model, and fine-tuning with its Trainer."""

import shutil

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer, DataCollatorForLanguageModeling, Trainer, TrainingArguments

from topicvae import TopicGenerator, TopicModel
from topicvae.models.softmax_fetlm import get_level_slices

INPUTS = {
    "input_ids": torch.tensor([[1, 5, 6, 7, 5, 9], [0, 0, 1, 8, 9, 4], [0, 0, 0, 0, 0, 1]]),
    "attention_mask": torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1], [0] * 5 + [1]]),
}
DCETM_CONFIGS = {
    "paper": {"variant": "alpha", "likelihood": "split"},
    "default": {"encoder": "lsa", "biases": True, "refine_steps": 3, "branch_weight": 0.1, "rarity_power": 0.3},
}


@pytest.fixture(params=["dcetm paper", "dcetm default", "fetlm paper", "fetlm default", "fetlm lstm_vae"])
def checkpoint_directory(request, make_dcetm, make_fetlm, tmp_path):
    model_type, preset = request.param.split()
    model = make_dcetm(**DCETM_CONFIGS[preset]) if model_type == "dcetm" else make_fetlm(preset)
    model.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_supports_inference_generation_and_training(checkpoint_directory, dtype):
    full = AutoModel.from_pretrained(checkpoint_directory)
    half = AutoModel.from_pretrained(checkpoint_directory, dtype=dtype)
    assert {parameter.dtype for parameter in half.parameters()} == {dtype}
    expected, output = (model(**INPUTS, labels=INPUTS["input_ids"]) for model in (full, half))
    assert_close(output.pooler_output.float(), expected.pooler_output, atol=0.05, rtol=0.05)
    assert_close(output.loss.float(), expected.loss, atol=0, rtol=0.03)
    assert len(half.generate(topic=0 if half.config.num_topics else None)) == 1
    half.train()(**INPUTS).loss.backward()
    assert all(parameter.grad is not None for parameter in half.parameters())


@pytest.mark.parametrize("device_map", ["auto", "cpu"])
def test_device_map_does_not_change_the_output(checkpoint_directory, device_map):
    mapped = AutoModel.from_pretrained(checkpoint_directory, device_map=device_map)
    output = mapped(**{name: value.to(mapped.device) for name, value in INPUTS.items()}).pooler_output
    assert_close(
        output.cpu(), AutoModel.from_pretrained(checkpoint_directory)(**INPUTS).pooler_output, atol=1e-3, rtol=1e-3
    )


def test_batched_output_matches_single_rows_and_a_single_row_trains(checkpoint_directory):
    model = AutoModel.from_pretrained(checkpoint_directory)
    rows = [ids[mask.bool()][None] for ids, mask in zip(*INPUTS.values(), strict=True)]
    assert_close(model(**INPUTS).pooler_output, torch.cat([model(ids).pooler_output for ids in rows]))
    assert model.train()(rows[0]).loss.isfinite()


@pytest.mark.parametrize("checkpoint_directory", ["dcetm default", "fetlm default"], indirect=True)
@torch.no_grad()
def test_compilation_does_not_change_the_output(checkpoint_directory):
    model = AutoModel.from_pretrained(checkpoint_directory)
    assert_close(torch.compile(model, backend="eager")(**INPUTS).pooler_output, model(**INPUTS).pooler_output)


@pytest.mark.parametrize("size", [12, 25])
def test_resizing_embeddings_preserves_the_logits_of_existing_tokens(any_fetlm, size, tmp_path):
    before = any_fetlm(**INPUTS).logits
    assert any_fetlm.resize_token_embeddings(size).num_embeddings == size
    any_fetlm.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    after = loaded(**INPUTS).logits
    head_size = loaded.config.common_tokens or min(size, 20)
    assert_close(after[..., :head_size], before[..., :head_size])
    # The tail tokens divide the probability of their cluster, so only their ratios are preserved.
    for level in get_level_slices(loaded.config.common_tokens):
        assert_close(*(logits[..., : min(size, 20)][..., level].softmax(-1) for logits in (after, before)))
    assert loaded.train()(torch.tensor([[1, size - 1]])).loss.isfinite()


def test_resizing_embeddings_rejects_a_size_without_tail_tokens(make_fetlm):
    with pytest.raises(ValueError, match="Keep more"):
        make_fetlm().resize_token_embeddings(8)


@pytest.mark.parametrize("corruption", ["missing", "reshaped", "extra"])
def test_mismatched_weights_raise_instead_of_being_initialized(checkpoint_directory, corruption):
    weights = {name: value.clone() for name, value in load_file(checkpoint_directory / "model.safetensors").items()}
    name = "unexpected.weight" if corruption == "extra" else min(weights)
    if corruption == "missing":
        del weights[name]
    else:
        weights[name] = torch.zeros(3, 3)
    save_file(weights, checkpoint_directory / "model.safetensors")
    with pytest.raises(ValueError, match=f"does not match config.json at {name}"):
        AutoModel.from_pretrained(checkpoint_directory)


def test_pickled_weights_are_not_loaded(checkpoint_directory):
    torch.save(load_file(checkpoint_directory / "model.safetensors"), checkpoint_directory / "pytorch_model.bin")
    (checkpoint_directory / "model.safetensors").unlink()
    with pytest.raises(OSError, match=r"model\.safetensors"):
        AutoModel.from_pretrained(checkpoint_directory)


@pytest.mark.parametrize(
    ("estimator_class", "directory_fixture"), [(TopicModel, "model_directory"), (TopicGenerator, "generator_directory")]
)
def test_trainer_fine_tunes_and_the_estimator_loads_the_result(request, estimator_class, directory_fixture, tmp_path):
    shutil.copytree(request.getfixturevalue(directory_fixture), tmp_path / "start")
    model = AutoModel.from_pretrained(tmp_path / "start")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "start")
    data = Dataset.from_dict(tokenizer(["comet fine0w1 soup fine9w2 near near", "fine0w1 my soup fine9w2"] * 8 + [""]))
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 36}
    arguments = TrainingArguments(tmp_path / "run", learning_rate=3e-3, save_strategy="no", **options)
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = Trainer(model, arguments, collator, data, data, tokenizer)
    initial_loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < initial_loss - 0.3
    trainer.save_model(tmp_path / "tuned")
    tuned = estimator_class.from_pretrained(tmp_path / "tuned")
    assert_close(tuned.model_.state_dict(), model.state_dict())
    tuned.save_pretrained(tmp_path / "tuned")
    assert "| preset |" not in (tmp_path / "tuned" / "README.md").read_text()
