"""The checks of transformers' `ModelTesterMixin` that apply to dc-ETM, and its use under PEFT."""

import copy
import io

import peft
import pytest
import torch
from released_models import FIXTURES
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel, Trainer, TrainingArguments

from topicvae import DcEtmConfig, DcEtmModel, TopicModel
from topicvae.models.ops_dcetm import SparseCounts

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning:topicvae", "error::FutureWarning")

INPUT_IDS = torch.tensor([[1, 5, 6, 7, 5, 9], [8, 9, 4, 2, 0, 0]])
INPUTS = {"input_ids": INPUT_IDS, "attention_mask": (INPUT_IDS > 0).long()}
COUNTS = SparseCounts.from_dense(torch.ones(2, 30))


@pytest.fixture(params=["dcetm-1-paper", "dcetm-2-static", "dcetm-3"])
def model(request):
    """Together, these models have every kind of module and buffer."""
    return AutoModel.from_pretrained(FIXTURES / request.param)


@pytest.mark.parametrize("labels", [None, INPUT_IDS])
def test_tuple_output_equals_dict_output(make_dcetm, labels):
    expected = (model := make_dcetm())(**INPUTS, labels=labels).to_tuple()
    outputs = [model(**INPUTS, labels=labels, return_dict=False)]
    model.config.return_dict = False
    outputs += [model(**INPUTS, labels=labels), model(**INPUTS, labels=labels, return_dict=True).to_tuple()]
    assert [type(output) for output in outputs] == [tuple] * 3
    assert_close(outputs, [expected] * 3, atol=0, rtol=0)


def test_estimator_trains_a_model_whose_config_returns_tuples(texts):
    estimator = TopicModel.from_pretrained(FIXTURES / "dcetm-2")
    estimator.model_.config.return_dict = False
    initial_proportions = estimator.transform(texts[:4])
    assert (estimator.partial_fit(texts[:40]).transform(texts[:4]) != initial_proportions).any()


def test_hidden_states_are_the_proportions_and_retain_their_gradient(make_dcetm):
    output = (model := make_dcetm())(**INPUTS, output_hidden_states=True, output_attentions=False)
    assert_close(output.hidden_states, output.pooler_output.split([6, 4, 2], dim=1))
    output.hidden_states[0].retain_grad()
    output[0][0, 0].backward()
    assert output.hidden_states[0].grad.any()
    assert list(model(**INPUTS, output_hidden_states=False)) == ["pooler_output"]


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (INPUTS | {"topic": 0}, "topic"),
        (INPUTS | {"label": INPUT_IDS}, "label"),
        (INPUTS | {"output_attentions": True}, "output_attentions"),
        (INPUTS | {"embeddings": torch.ones(2, 4)}, "embeddings"),
        (INPUTS | {"labels": INPUT_IDS, "return_loss": False}, "labels"),
        ({"inputs_embeds": torch.ones(2, 6, 8)}, "inputs_embeds"),
        ({"counts": COUNTS, "input_ids": INPUT_IDS}, "input_ids"),
        ({"counts": COUNTS, "attention_mask": INPUTS["attention_mask"]}, "attention_mask"),
    ],
)
def test_unknown_or_unused_argument_raises(make_dcetm, arguments, name):
    with pytest.raises(TypeError, match=rf"does not use the arguments \['{name}'\]"):
        make_dcetm()(**arguments)


@pytest.mark.parametrize(("encoder", "key"), [("counts", "weight"), ("lsa", "projection")])
def test_input_embeddings_are_the_input_matrix_of_the_encoder(make_dcetm, encoder, key):
    model = make_dcetm(encoder=encoder)
    initial_output, embeddings = model(**INPUTS).pooler_output, model.get_input_embeddings()
    assert embeddings.weight.requires_grad == (encoder == "counts")
    model.set_input_embeddings(replacement := nn.Embedding(30, embeddings.embedding_dim))
    assert_close(model.state_dict()[f"encoder.reader.{key}"], replacement.weight)
    assert_close(embeddings(INPUT_IDS), replacement(INPUT_IDS))
    assert not torch.allclose(model(**INPUTS).pooler_output, initial_output)
    assert model.get_output_embeddings() is None
    model.enable_input_require_grads()
    with pytest.raises(ValueError, match="must have shape"):
        model.set_input_embeddings(nn.Embedding(1, embeddings.embedding_dim))
    for options in [{"new_num_tokens": 40}, {"pad_to_multiple_of": 8}]:
        with pytest.raises(ValueError, match="cannot be resized"):
            model.resize_token_embeddings(**options)
    assert model.config.vocab_size == model.resize_token_embeddings().num_embeddings == 30


def test_trainer_fits_a_peft_adapter_that_reloads_and_merges(tmp_path):
    base = AutoModel.from_pretrained(FIXTURES / "dcetm-2-static")
    initial_output = base(**INPUTS).pooler_output
    config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=2, target_modules="all-linear")
    model = peft.get_peft_model(copy.deepcopy(base), config)
    rows = [{"input_ids": ids, "labels": ids} for ids in INPUT_IDS]
    arguments = TrainingArguments(tmp_path, max_steps=2, learning_rate=0.05, save_strategy="no", use_cpu=True)
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(model(INPUT_IDS, labels=INPUT_IDS).loss.item())
    expected = model(**INPUTS).pooler_output
    assert (expected - initial_output).abs().max() > 1e-3
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_close(loaded(**INPUTS).pooler_output, expected)
    assert_close(loaded.merge_and_unload()(**INPUTS).pooler_output, expected)


def test_state_dict_loads_without_a_checkpoint(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    state_dict = torch.load(io.BytesIO(file.getvalue()))
    loaded = DcEtmModel.from_pretrained(None, config=model.config, state_dict=state_dict)
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert_close(loaded(**INPUTS).to_tuple(), model(**INPUTS).to_tuple(), atol=0, rtol=0)
    assert all(parameter.is_contiguous() for parameter in model.parameters())


def test_every_tensor_is_registered_and_initialized_after_construction_on_meta(model):
    with torch.device("meta"):
        rebuilt = DcEtmModel(model.config)
    for tensor in rebuilt.to_empty(device="cpu").state_dict().values():
        tensor.fill_(77)
    rebuilt.init_weights()
    assert [name for name, tensor in rebuilt.state_dict().items() if (tensor == 77).any()] == []
    rebuilt.load_state_dict(model.state_dict())
    assert_close(rebuilt.eval()(**INPUTS).to_tuple(), model(**INPUTS).to_tuple(), atol=0, rtol=0)


def test_mismatched_weights_are_initialized_on_request(make_dcetm, tmp_path):
    (model := make_dcetm()).save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, vocab_size=40, prototype_count=2, ignore_mismatched_sizes=True)
    assert loaded.decoder.word_embeddings.shape == (40, 5)
    assert loaded.decoder.word_embeddings.std().item() == pytest.approx(0.02, rel=0.3)
    assert not loaded.outlier_detector.prototypes.any()
    assert_close(loaded.decoder.topic_embeddings, model.decoder.topic_embeddings)


def test_default_config_runs_on_the_main_input():
    model = DcEtmModel(DcEtmConfig()).eval()
    assert_close(model(**{model.main_input_name: INPUT_IDS}).pooler_output, model(INPUT_IDS)[0], atol=0, rtol=0)


def test_unsupported_options_raise(make_dcetm):
    with pytest.raises(ValueError, match="does not support"):
        make_dcetm().activation_checkpointing_enable()
    with pytest.raises(ValueError, match="does not support"):
        make_dcetm(attn_implementation="sdpa")
