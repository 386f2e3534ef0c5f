"""Downloading the base model of a pretrained decoder, and loading it without running its code or reading a pickle."""

import os
from pathlib import Path
from typing import Any, Unpack

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from ..errors import ModelFolderError
from ..models.configuration_fetlm import FetLmConfig
from ..models.decoder_fetlm import build_base_config
from .adapters import Adapters, compute_tensors_digest, merge_adapters
from .licenses import LICENSE_PATTERNS
from .model_directory import CARD_FILE, CONFIG_FILE
from .repository import HubOptions, resolve_model_directory

_WEIGHTS_PATTERNS = (CONFIG_FILE, "model*.safetensors*")
_OTHER_PATTERNS = (CARD_FILE, "tokenizer*", "vocab.*", "merges.txt", "*tokens*.json", *LICENSE_PATTERNS)
_BASE_MODEL_REMEDY = "Pass the directory or the Hub name of the model that was adapted as {base_model}."


def fetch_base_directory(source: str | os.PathLike[str]) -> Path:
    """Return the directory `source`, or download the weights, tokenizer and license of the repository of that name."""
    return resolve_model_directory(source, (*_WEIGHTS_PATTERNS, *_OTHER_PATTERNS), allow_legacy_name=True)


def load_causal_lm(directory: Path) -> Any:
    """Load a causal language model in float32. The exception types depend on its architecture."""
    if not (directory / CONFIG_FILE).is_file():
        raise ValueError(f"it has no {CONFIG_FILE}")
    config = build_base_config(PreTrainedConfig.get_config_dict(directory)[0])
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # the same function, as one operator instead of eight
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        directory, config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True
    )
    model, loading_info = loaded
    if loading_info["missing_keys"]:
        raise ValueError(f"it has no weights for {min(loading_info['missing_keys'])}")
    return model


def get_base_source(config: FetLmConfig, saved_directory: str | None) -> str | Path:
    """Return the recorded revision of a base model on the Hub, or else its directory, which is never a Hub name.

    A pushed checkpoint has no `saved_directory`, so the name of its base model is a path in the working directory.
    """
    if config.base_revision:
        return f"{config.base_model}@{config.base_revision}"
    return Path(saved_directory if saved_directory and Path(saved_directory).is_dir() else str(config.base_model))


def load_adapted_weights(
    config: FetLmConfig, adapters: Adapters, source: str | os.PathLike[str], **hub_options: Unpack[HubOptions]
) -> dict[str, torch.Tensor]:
    """Return the state dict of the base model `source` with `adapters` merged, which must match `config.base_digest`.

    Raises:
        ModelFolderError: If `source` is missing, or its weights are not those that were adapted.
    """
    try:
        directory = resolve_model_directory(source, _WEIGHTS_PATTERNS, allow_legacy_name=True, **hub_options)
    except ModelFolderError as error:
        cause = f"The base model of this adapter-only checkpoint, {config.base_model}, is missing. {error.cause}"
        hub_remedy = f"{error.remedy} " if error.__cause__ else ""
        # Only a remedy is a template, so the Hub's, which can contain the repository's name, joins the cause.
        raise ModelFolderError(
            f"{cause} {hub_remedy}".rstrip(), _BASE_MODEL_REMEDY, base_model="`base_model`"
        ) from error
    try:
        base = load_causal_lm(directory)
        merge_adapters(base, adapters)
        if compute_tensors_digest(state_dict := base.state_dict()) != config.base_digest:
            raise ValueError("its weights differ from those that were adapted")
    except Exception as error:  # the exception types depend on the architecture
        raise ModelFolderError(
            f"{source} is not the base model of this adapter-only checkpoint, {config.base_model}: "
            f"{summarize_error(error)}.",
            _BASE_MODEL_REMEDY,
            base_model="`base_model`",
        ) from error
    return state_dict


def summarize_error(error: Exception) -> str:
    """Return the first line of an error about a base model, as a clause that follows the model's name."""
    return str(error).strip().split("\n")[0].rstrip(".").replace("The base model's", "its")
