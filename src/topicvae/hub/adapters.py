"""The LoRA adapters of a pretrained decoder, from which its weights can be rebuilt bit for bit."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..models.checksum_topicvae import add_checksum, verify_checksum

# For each adapted parameter NAME of the base model, the float16 matrices `NAME.left` and `NAME.right`, whose product
# is the update of that parameter.
type Adapters = dict[str, Tensor]

BASE_PREFIX = "decoder.base."  # of the base model's keys in the state dict of a `FetLmModel`


def build_adapters(factors: Mapping[str, tuple[Tensor, Tensor]]) -> Adapters:
    """Convert the two low-rank factors of each parameter's update to `Adapters`, on the CPU."""
    return {
        f"{name}.{side}": factor.detach().half().cpu().contiguous()
        for name, pair in factors.items()
        for side, factor in zip(("left", "right"), pair, strict=True)
    }


@torch.no_grad()
def merge_adapters(base: nn.Module, adapters: Adapters) -> None:
    """Add each update to its parameter of `base`, with the same result on every device.

    A product of two float16 values is a multiple of 2^-48, so float64 sums such products exactly, in any order, while
    their magnitudes total less than 32. A float32 matrix product would depend on the processor and the thread count.

    Raises:
        ValueError: If `base` has no parameter with the name and the shape of an update.
    """
    parameters = dict(base.named_parameters())
    for name in sorted({key.rpartition(".")[0] for key in adapters}):
        weight, left, right = parameters.get(name), adapters[f"{name}.left"], adapters[f"{name}.right"]
        if weight is None or weight.shape != (len(left), right.shape[1]):
            raise ValueError(f"it has no {name} of shape {(len(left), right.shape[1])}")
        weight.add_((left.to(weight.device, torch.float64) @ right.to(weight.device, torch.float64)).to(weight.dtype))


def compute_tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 digest of the names, shapes and values of `tensors`, in hexadecimal."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def omit_base_weights(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors of a `FetLmModel` that an adapter-only checkpoint stores beside the adapters."""
    return {name: tensor for name, tensor in state_dict.items() if not name.startswith(BASE_PREFIX)}


def compute_non_base_digest(model: Any) -> str | None:
    """Return a digest that a model's merged and adapter-only checkpoints share, or None if it has no adapters."""
    base_digest = getattr(model.config, "base_digest", None)
    return base_digest and base_digest + compute_tensors_digest(omit_base_weights(model.state_dict()))


def has_fitted_base_weights(model: Any) -> bool:
    """Return whether the weights of a pretrained decoder are still those of the end of `fit`."""
    return compute_tensors_digest(model.decoder.base.state_dict()) == model.config.base_digest


def validate_adapters(model: Any, adapters: Adapters | None) -> None:
    """Raise `InputError` unless the base model and `adapters` reproduce the pretrained decoder of `model`."""
    if not getattr(model.config, "base_config", None):
        cause = "Only a generator with a pretrained decoder has adapters."
    elif not (adapters and model.config.base_digest):
        cause = (
            "This generator has no adapters. They are not kept by releases before format 5, by the `save_pretrained` "
            "of a `FetLmModel` or the `Trainer`, or for a mixture of experts."
        )
    elif not has_fitted_base_weights(model):
        cause = (
            "The weights of the pretrained decoder have changed since `fit`, as by fine-tuning or a cast, so the "
            "adapters no longer reproduce them."
        )
    else:
        return
    raise InputError(cause, "Omit {adapter_only} to save all the weights.", adapter_only="`adapter_only`")


def write_adapters(adapters: Adapters, path: Path) -> None:
    """Write `adapters` as a safetensors file with a checksum."""
    path.write_bytes(safetensors.torch.save(adapters, metadata={"format": "pt"}))
    add_checksum(path)


def read_adapters(path: Path) -> Adapters:
    """Read the file of `write_adapters`, and raise `ValueError` if it does not match its checksum."""
    verify_checksum(path)
    return safetensors.torch.load(path.read_bytes())
