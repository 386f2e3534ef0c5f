"""The setting `gradient_checkpointing` of a pretrained decoder."""

import pytest
import torch
from base_models import save_base_model
from torch.testing import assert_close

from topicvae import InputError, TopicGenerator, TrainingCallback
from topicvae.estimators.topic_generator import gradient_checkpointing

pytestmark = pytest.mark.filterwarnings("ignore::topicvae.CollapsedLatentWarning")


class ForwardPassRecorder(TrainingCallback):
    """Records the output dtype of each pass with gradients through one MLP, and counts those through its layer."""

    def __init__(self):
        self.mlp_dtypes, self.layer_pass_count = [], 0

    def on_step_begin(self, state):
        layers = next(module for module in state.model.decoder.base.modules() if type(module) is torch.nn.ModuleList)
        self.handles = [
            next(layers[0].mlp.children()).register_forward_hook(self.record_mlp),
            layers[0].register_forward_pre_hook(self.record_layer),
        ]

    def on_step_end(self, state):
        for handle in self.handles:
            handle.remove()

    def record_mlp(self, module, inputs, output):
        self.mlp_dtypes += [output.dtype] * torch.is_grad_enabled()

    def record_layer(self, module, inputs):
        self.layer_pass_count += torch.is_grad_enabled()


@pytest.fixture(scope="module")
def base_directories(tmp_path_factory):
    return {name: save_base_model(tmp_path_factory.mktemp(name), name) for name in ("gpt2", "llama")}


def fit_generator(decoder, texts, **settings):
    recorder = ForwardPassRecorder()
    generator = TopicGenerator(2, decoder=decoder, device="cpu", settings={"max_steps": 3, "warmup": 1} | settings)
    return generator.fit(texts[:60], callbacks=[recorder]), recorder


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize(("mixed_precision", "dtype"), [("no", torch.float32), ("bf16", torch.bfloat16)])
def test_recomputation_changes_no_loss_or_weight(base_directories, sentences, architecture, mixed_precision, dtype):
    (expected, plain), (actual, recomputing) = (
        fit_generator(
            base_directories[architecture], sentences, gradient_checkpointing=value, mixed_precision=mixed_precision
        )
        for value in (False, True)
    )
    assert plain.layer_pass_count == recomputing.layer_pass_count == 4  # 3 steps, and the discriminator of the first
    assert (plain.mlp_dtypes, recomputing.mlp_dtypes) == ([dtype] * 4, [dtype] * 8)
    assert actual.losses_ == expected.losses_
    assert all(factor.any() for factor in actual.adapters_.values())
    assert_close(actual.model_.state_dict(), expected.model_.state_dict(), rtol=0, atol=0)
    assert not any("forward" in vars(module) for module in actual.model_.modules())


def test_the_default_recomputes_only_if_memory_is_short(base_directories, sentences, monkeypatch):
    generator, recorder = fit_generator(base_directories["gpt2"], sentences)
    assert len(recorder.mlp_dtypes) == recorder.layer_pass_count
    weight_bytes = sum(parameter.nbytes for parameter in generator.model_.parameters())
    monkeypatch.setattr(gradient_checkpointing, "get_total_memory", lambda _: int(1.5 * weight_bytes))
    _, recorder = fit_generator(base_directories["gpt2"], sentences)
    assert len(recorder.mlp_dtypes) == 2 * recorder.layer_pass_count


def test_the_lstm_decoder_rejects_it(sentences):
    with pytest.raises(InputError, match="requires a pretrained decoder"):
        fit_generator(None, sentences, gradient_checkpointing=True)
