"""The checks of transformers' `ModelTesterMixin` that do not depend on the task. docs/transformers.md has the list.

To add a model, add its factory to `MODEL_FACTORIES`. It must accept `INPUTS`, and return `pooler_output` and `loss`.
"""

import copy
import inspect
import json
import pickle
from functools import partial

import peft
import pytest
import torch
from base_models import build_fetlm
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel

MODEL_FACTORIES = {"fetlm-lstm": partial(build_fetlm, "lstm"), "fetlm-gpt2": partial(build_fetlm, "gpt2")}
INPUT_IDS = torch.tensor([[1, 5, 6, 7, 5, 9], [0, 0, 1, 8, 9, 4]])
INPUTS = {"input_ids": INPUT_IDS, "attention_mask": (INPUT_IDS > 0).long()}


@pytest.fixture(params=MODEL_FACTORIES)
def model(request):
    return MODEL_FACTORIES[request.param]()


def test_saving_and_pickling_preserve_the_weights_and_the_output(model, tmp_path):
    expected = model(**INPUTS).pooler_output
    model.save_pretrained(tmp_path)
    loaded, loading_info = AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading_info.values())
    assert all(parameter.is_contiguous() for parameter in loaded.parameters())
    in_memory = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())
    for other in (model, loaded, in_memory, pickle.loads(pickle.dumps(model))):
        assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert len(list(other.parameters())) == len(list(model.parameters()))  # Tied weights stay tied.
        assert_close(other(**INPUTS).pooler_output, expected)
    assert json.loads((tmp_path / "config.json").read_text())["auto_map"]["AutoModel"].endswith("Model")


def test_model_is_built_on_the_meta_device_and_initializes_every_missing_tensor(model):
    with torch.device("meta"):
        empty = type(model)(copy.deepcopy(model.config))
    assert all(tensor.is_meta for tensor in empty.state_dict().values())
    assert not [value for module in empty.modules() for value in vars(module).values() if torch.is_tensor(value)]

    def load_without_weights():
        torch.manual_seed(0)
        return type(model).from_pretrained(None, config=model.config, state_dict={}, ignore_mismatched_sizes=True)

    torch.use_deterministic_algorithms(True)  # Fills uninitialized memory with NaN, which equals nothing.
    try:
        assert_close(load_without_weights().state_dict(), load_without_weights().state_dict())
    finally:
        torch.use_deterministic_algorithms(False)


def test_mismatched_sizes_are_initialized_on_request(model, tmp_path):
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="does not match"):
        AutoModel.from_pretrained(tmp_path, encoder_size=5)
    loaded = AutoModel.from_pretrained(tmp_path, encoder_size=5, ignore_mismatched_sizes=True)
    assert loaded(**INPUTS).pooler_output.isfinite().all()


def test_return_dict_false_returns_the_same_values_as_a_tuple(model):
    expected = model(**INPUTS, labels=INPUT_IDS, return_dict=True).to_tuple()
    actual = model(**INPUTS, labels=INPUT_IDS, return_dict=False)
    assert type(actual) is tuple
    assert_close(actual, expected)
    model.config.return_dict = False
    assert type(model(**INPUTS)) is tuple


def test_hidden_states_follow_the_argument_and_the_config_and_have_gradients(model):
    assert model(**INPUTS).hidden_states is None
    expected = model(**INPUTS, output_hidden_states=True).hidden_states
    model.config.output_hidden_states = True
    output = model(**INPUTS, labels=INPUT_IDS)
    assert_close(output.hidden_states, expected)
    assert all(gradient.any() for gradient in torch.autograd.grad(output.loss, output.hidden_states))


def test_input_embeddings_can_be_read_replaced_and_made_to_require_gradients(model):
    assert list(inspect.signature(model.forward).parameters)[0] == model.main_input_name  # noqa: RUF015
    before, embeddings = model(**INPUTS).pooler_output, nn.Embedding(*model.get_input_embeddings().weight.shape)
    model.set_input_embeddings(embeddings)
    assert model.get_input_embeddings() is embeddings
    assert not model(**INPUTS).pooler_output.allclose(before)
    model.requires_grad_(False).enable_input_require_grads()
    assert model(**INPUTS).pooler_output.requires_grad


@pytest.mark.parametrize("name", ["topic", "atention_mask", "position_ids"])
def test_unused_argument_raises(model, name):
    with pytest.raises(TypeError, match=name):
        model(**INPUTS, **{name: INPUT_IDS})


def test_training_under_bfloat16_autocast_gives_every_parameter_a_finite_gradient(model):
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.train()(**INPUTS, labels=INPUT_IDS).loss
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_for_feature_extraction_trains_and_merges(model):
    config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=2, target_modules="all-linear", init_lora_weights=False)
    before, adapted = model(**INPUTS).pooler_output, peft.get_peft_model(model, config).eval()
    after = adapted(**INPUTS).pooler_output
    assert after.requires_grad and not after.allclose(before)
    assert_close(adapted.merge_and_unload()(**INPUTS).pooler_output, after)
