"""Gradient checkpointing of a pretrained decoder, for every batch or only for those that would not fit in memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from ...errors import InputError

# What a layer with LoRA adapters keeps for the backward pass, for each element of its input, in float32. That is 65
# bytes in distilgpt2 and 70 in SmolLM2-135M.
ACTIVATION_BYTES_PER_ELEMENT = 70
MAX_ACTIVATION_FRACTION = 0.5  # of the device's memory that the weights leave


@contextmanager
def enable_gradient_checkpointing(model: nn.Module, setting: bool | None) -> Iterator[None]:
    """Within the block, recompute the activations of a pretrained decoder's layers in the backward pass.

    transformers' own switch applies to every batch, and its name and its treatment of hooks depend on the release.
    Here, the hooks of a layer always run once, outside the recomputed function.

    Args:
        model: The model, on its training device.
        setting: Whether to recompute. None does so for a batch whose activations exceed `MAX_ACTIVATION_FRACTION`.

    Raises:
        InputError: If `setting` is true and the model has no such layers.
    """
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if setting and not layers:
        raise InputError("`gradient_checkpointing` requires a pretrained decoder that supports it.", "Remove it.")
    if not layers or not (setting or setting is None):
        yield
        return
    parameters = list(model.parameters())
    free_bytes = get_total_memory(parameters[0].device) - sum(parameter.nbytes for parameter in parameters)
    max_elements = 0 if setting else MAX_ACTIVATION_FRACTION * free_bytes / (ACTIVATION_BYTES_PER_ELEMENT * len(layers))
    for layer in layers:
        vars(layer)["forward"] = partial(_run_layer, layer.forward, max_elements)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def get_total_memory(device: torch.device) -> int:
    """Return the size of the memory of `device`, in bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def _run_layer(
    forward: Callable[..., Any], max_elements: float, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    # Training uses a key-value cache only without gradients, so no recomputation appends to one twice.
    if torch.is_grad_enabled() and hidden_states.numel() > max_elements:
        return checkpoint(partial(forward, **kwargs), hidden_states, *args, use_reentrant=False)
    return forward(hidden_states, *args, **kwargs)
