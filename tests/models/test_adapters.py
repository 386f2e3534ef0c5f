"""Adapters and hooks on the linear layers of dc-ETM run in training mode."""

import copy

import peft
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.testing import assert_close

from topicvae.models.ops_dcetm import SparseCounts


def compute_loss(model, counts):
    torch.manual_seed(0)
    return model.train()(counts=SparseCounts.from_dense(counts)).loss


def get_linear_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}


def add_accelerate_hook(layer, callback):
    class CallbackHook(ModelHook):
        def post_forward(self, module, output):
            callback()
            return output

    add_hook_to_module(layer, CallbackHook())


@pytest.mark.parametrize("encoder", ["counts", "lsa"])
def test_lora_on_every_linear_layer_gets_a_gradient(make_dcetm, dense_counts, encoder):
    model = make_dcetm(encoder=encoder)
    layers = list(get_linear_layers(model))
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=layers), model)
    compute_loss(model, dense_counts).backward()
    gradients = [weight.grad for name, weight in model.named_parameters() if "lora_B" in name]
    assert len(gradients) == len(layers)
    assert all(gradient is not None and gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    "register_hook",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        add_accelerate_hook,
    ],
)
def test_hooks_run_and_do_not_change_the_loss(make_dcetm, dense_counts, register_hook):
    model, called_layers = make_dcetm(encoder="counts"), set()
    expected = compute_loss(copy.deepcopy(model), dense_counts)
    for name, layer in get_linear_layers(model).items():
        register_hook(layer, lambda *_, name=name: called_layers.add(name))
    loss = compute_loss(model, dense_counts)
    loss.backward()
    assert called_layers == set(get_linear_layers(model))
    assert_close(loss, expected)
