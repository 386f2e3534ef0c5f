"""Load a pretrained causal language model, and adapt it as the decoder of FET-LM."""

__lazy_modules__ = ["peft"]
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from torch.nn import functional as F
from transformers import AutoTokenizer

from ...errors import ModelFolderError
from ...hub.adapters import Adapters, build_adapters, compute_tensors_digest, merge_adapters
from ...hub.base_model import fetch_base_directory, load_causal_lm, summarize_error
from ...hub.licenses import read_license_name, read_license_text
from ...models.configuration_fetlm import FetLmConfig
from ...models.decoder_fetlm import CausalDecoder, get_max_positions, sanitize_base_config
from ...text.passages import Passages
from .batching import PassageCollator, create_attention_mask

# The token frequencies of the base model are estimated on the first tokens of evenly spaced passages.
CALIBRATION_PASSAGE_COUNT = 48
CALIBRATION_LENGTH = 64
LOGIT_CHUNK_SIZE = 128
FREQUENCY_CORRECTION_WEIGHT = 0.5  # of the log ratio between the corpus's and the base model's token frequencies
FREQUENCY_SMOOTHING = 1e-5  # lower frequencies are too uncertain to correct

_REMEDY = "Use a causal language model with safetensors weights, such as distilbert/distilgpt2."


@dataclass(frozen=True)
class BaseModel:
    """A pretrained causal language model.

    Attributes:
        model: The model, in float32.
        tokenizer: Its original tokenizer.
        config_fields: The `base_*` fields of `FetLmConfig`.
        local_directory: Its absolute path, unless it came from the Hub.
    """

    model: Any
    tokenizer: Any
    config_fields: dict[str, Any]
    local_directory: str | None


def load_base_model(source: str | os.PathLike[str]) -> BaseModel:
    """Load a base model without running its code or reading a pickle.

    Args:
        source: A directory, or a Hub name such as `org/name` or `gpt2`, with an optional `@revision`.

    Raises:
        ModelFolderError: If the model does not exist or is not supported as a decoder.
    """
    is_local = Path(source).expanduser().is_dir()
    directory = _resolve_base_directory(source)
    try:
        model = load_causal_lm(directory)
        tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        if tokenizer.eos_token is None:
            raise ValueError("its tokenizer has no EOS token")
        token_count, logit_count = len(tokenizer.backend_tokenizer.get_vocab()), get_output_size(model)
        if not 2 < token_count <= logit_count:
            raise ValueError(f"its tokenizer must have 3 to {logit_count:,} tokens, but has {token_count:,}")
        tokenizer.model_max_length = int(min(tokenizer.model_max_length, get_max_positions(model)))
        config_fields = {
            "base_model": directory.resolve().name if is_local else str(source).partition("@")[0],
            "base_revision": None if is_local else directory.name,
            "base_license": read_license_name(directory),
            "base_license_text": read_license_text(directory),
            "base_config": sanitize_base_config(model.config.to_dict()),
            "base_logit_scale": _measure_logit_scale(model),
        }
        _validate_cached_decoding(model, config_fields)
    except Exception as error:  # the exception types depend on the architecture
        raise ModelFolderError(f"{source} cannot be used as a decoder: {summarize_error(error)}.", _REMEDY) from error
    return BaseModel(model, tokenizer, config_fields, str(directory.resolve()) if is_local else None)


def get_output_size(model: Any) -> int:
    """Return the number of logits of a base model, which may exceed the size of its tokenizer."""
    return len(model.get_output_embeddings().weight)


def _resolve_base_directory(source: str | os.PathLike[str]) -> Path:
    """Return the directory `source`, or download the repository of that name."""
    try:
        return fetch_base_directory(source)
    except ModelFolderError as error:
        # The remedy for a Hub failure still applies, but that for a missing directory refers to saved topic models.
        remedy = _REMEDY if error.__cause__ is None else error.remedy
        raise ModelFolderError(f"The base model is missing. {error.cause}", remedy) from error


@torch.no_grad()
def _measure_logit_scale(model: Any) -> float:
    """Return the ratio of the model's logits to the output of its last linear layer.

    The sampled softmax evaluates only some rows of that layer, so the ratio must be constant.

    Raises:
        ValueError: If the ratio is not constant, or if the model is not causal.
    """
    input_ids = torch.tensor([[3, 4, 5], [3, 4, 6]]) % get_output_size(model)
    logits = model(input_ids).logits
    hidden_states = model.base_model(inputs_embeds=model.get_input_embeddings()(input_ids)).last_hidden_state
    linear_output = model.get_output_embeddings()(hidden_states)
    least_squares_scale = float((logits * linear_output).sum() / linear_output.square().sum())
    scale = float(f"{least_squares_scale:.5g}")
    tolerance = 1e-3 * float(logits.abs().max())
    if not logits[0, :2].allclose(logits[1, :2], rtol=0, atol=tolerance / 100):
        raise ValueError("its logits depend on later tokens, so it is not causal")
    if not logits.allclose(scale * linear_output, rtol=0, atol=tolerance):
        raise ValueError("its logits are not linear in its last hidden state")
    return scale


@torch.no_grad()
def _validate_cached_decoding(model: Any, config_fields: dict[str, Any]) -> None:
    """Raise `ValueError` unless decoding a padded batch with a cache reproduces the hidden states of a single pass."""
    embedding_size = model.get_input_embeddings().weight.shape[1]
    config = FetLmConfig(vocab_size=3, num_topics=0, sequence_size=1, embedding_size=embedding_size, **config_fields)
    with torch.random.fork_rng(devices=[]):
        decoder = CausalDecoder(config, model)
    decoder.conditioning.bias.zero_()
    input_ids, z = torch.tensor([[3, 4, 5, 6], [3, 3, 4, 5]]) % get_output_size(model), torch.zeros(2, 1)
    expected = decoder(decoder.embed_tokens(input_ids[:1]), z[:1])[0, [3, 2]]
    message = "it cannot decode a padded batch with a key-value cache"
    try:
        state = decoder.prefill(input_ids[:, :3], z, attention_mask=torch.tensor([[1, 1, 1], [0, 1, 1]]))
        actual = decoder.decode_step(input_ids[:, 3], z, state).hidden
    except Exception as error:  # the exception types depend on the architecture
        raise ValueError(message) from error
    if not actual.allclose(expected, rtol=0, atol=1e-2 * float(expected.abs().max())):
        raise ValueError(message)


@torch.no_grad()
def initialize_causal_decoder(decoder: CausalDecoder, passages: Passages) -> None:
    """Zero the conditioning on the latents, and bias the base model toward the token frequencies of `passages`."""
    config, device = decoder.config, decoder.token_bias.device
    decoder.conditioning.weight.zero_()
    decoder.conditioning.bias.zero_()
    base_bias = decoder.base.get_output_embeddings().bias
    if base_bias is not None:
        decoder.token_bias.copy_(base_bias * config.base_logit_scale)

    row_indices = np.linspace(0, len(passages) - 1, CALIBRATION_PASSAGE_COUNT).astype(np.intp)
    input_ids, lengths = PassageCollator(passages, config.bos_token_id, device)(row_indices)
    input_ids = input_ids[:, :CALIBRATION_LENGTH]
    z = torch.zeros(len(input_ids), decoder.conditioning.in_features, device=device)
    hidden_states = decoder(decoder.embed_tokens(input_ids), z)[create_attention_mask(input_ids, lengths)]
    predicted_counts = [
        decoder.compute_logits(chunk, z[:1].expand(len(chunk), -1)).softmax(dim=1).sum(dim=0)
        for chunk in hidden_states.split(LOGIT_CHUNK_SIZE)
    ]
    model_frequencies = F.normalize(torch.stack(predicted_counts).sum(dim=0), p=1, dim=0)

    token_counts = torch.from_numpy(passages.count_tokens(config.vocab_size)).to(model_frequencies)
    token_counts[config.eos_token_id] += len(passages)
    corpus_frequencies = F.normalize(token_counts, p=1, dim=0)
    log_ratio = ((corpus_frequencies + FREQUENCY_SMOOTHING) / (model_frequencies + FREQUENCY_SMOOTHING)).log()
    decoder.token_bias.add_(log_ratio, alpha=FREQUENCY_CORRECTION_WEIGHT)
    decoder.log_frequencies.copy_(((corpus_frequencies + model_frequencies) / 2 + 1e-12).log())


@contextmanager
def attach_lora_adapters(decoder: CausalDecoder, rank: int) -> Iterator[Adapters]:
    """Freeze the base model and add LoRA adapters. When the block completes, merge them so that they cost nothing.

    Yields:
        A dictionary that receives the adapters when they are merged. It stays empty if one is not on a linear layer,
        as in a mixture of experts.
    """
    base = decoder.base
    adapters: Adapters = {}
    lora_config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")  # the scale alpha / r is 1
    # peft warns when it sets `fan_in_fan_out` for the transposed layers of GPT-2.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        peft_model = peft.get_peft_model(base, lora_config)
    yield adapters
    layers = {name: layer for name, layer in base.named_modules() if isinstance(layer, peft.tuners.lora.LoraLayer)}
    if all(isinstance(layer, peft.tuners.lora.Linear) for layer in layers.values()):
        adapters |= build_adapters({f"{name}.weight": _get_lora_factors(layer) for name, layer in layers.items()})
        merge_adapters(peft_model.unload(), adapters)
        decoder.config.base_digest = compute_tensors_digest(base.state_dict())
    else:
        peft_model.merge_and_unload()
    base.requires_grad_()


def _get_lora_factors(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the two matrices whose product is the update of the layer's weight, which GPT-2 stores transposed."""
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return (down.T, up.T) if layer.fan_in_fan_out else (up, down)
