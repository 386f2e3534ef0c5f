"""Saving and loading a model with its tokenizer, estimator state, topic tree and card."""

__lazy_modules__ = [
    "topicvae.hub.base_model",
    "topicvae.models.modeling_dcetm",
    "topicvae.models.modeling_fetlm",
    "topicvae.models.tokenization_fetlm",
    "transformers",
]

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import safetensors.numpy
import safetensors.torch
import torch
from transformers import GenerationConfig, PreTrainedModel, TokenizersBackend

from ..errors import ModelFolderError, TrainingError
from ..models.checksum_topicvae import verify_checksum
from ..models.configuration_dcetm import DcEtmConfig
from ..models.configuration_fetlm import FetLmConfig
from ..models.modeling_dcetm import DcEtmModel
from ..models.modeling_fetlm import FetLmModel
from ..models.network_dcetm import DcEtmNetwork
from ..models.tokenization_fetlm import FetLmTokenizer
from ..text.word_tokenizer import compute_vocabulary_digest, get_tokens, get_vocabulary
from ..training.checkpointing import CHECKPOINT_FILE
from ..training.runtime import validate_device
from ..training.trainer import has_finite_weights
from ..tree.topic_tree import TopicTree
from .adapters import BASE_PREFIX, omit_base_weights, read_adapters, write_adapters
from .base_model import get_base_source, load_adapted_weights
from .estimator_files import read_estimator_files, write_estimator_files
from .integrity import validate_generation_fields, validate_weights_without_checksum
from .model_card import CardInfo
from .model_directory import (
    ADAPTERS_FILE,
    BASE_LICENSE_FILE,
    CONFIG_FILE,
    DCETM,
    FETLM,
    FINGERPRINTS_FILE,
    GENERATION_CONFIG_FILE,
    MODEL_FILES,
    MODEL_SPECS,
    WEIGHTS_FILE,
    ModelSpec,
    fetch_model_directory,
    is_adapter_only,
    list_weights_files,
    read_model_type,
    read_weights_digest,
    select_model_files,
    stage_model_files,
    validate_output_directory,
    write_topic_tree,
)
from .repository import HubOptions
from .user_edits import get_edits

logger = logging.getLogger(__name__)

FINGERPRINTS = "fingerprints_"  # the key in the estimator state, and the tensor's name in its file
ADAPTERS, BASE_DIRECTORY = "adapters_", "base_directory_"  # keys in the estimator state
_CORRUPTION_REMEDY = "Copy the whole directory again, or train the model again."


@dataclass(frozen=True)
class ModelComponents:
    """The parts of a fitted estimator.

    Attributes:
        model: The `DcEtmModel` or `FetLmModel`.
        tokenizer: The tokenizer of `model`.
        state: The estimator's parameters and fitted attributes. It has only `edits` if transformers saved the model.
    """

    model: Any
    tokenizer: TokenizersBackend
    state: dict[str, Any]


@dataclass(frozen=True)
class SavedCard:
    """The inputs of a saved model card.

    Attributes:
        info: What the user supplied.
        weights_digest: Identifies the weights that the card describes.
        actual_weights_digest: Identifies the weights beside it, which differ if the `Trainer` has overwritten them.
    """

    info: CardInfo
    weights_digest: str | None
    actual_weights_digest: str | None


def save_components(
    spec: ModelSpec,
    directory: Path,
    components: ModelComponents,
    tree: TopicTree,
    build_card: Callable[[str], tuple[CardInfo, str]],
    overwrite: bool,
    adapter_only: bool = False,
) -> SavedCard:
    """Write a model directory atomically.

    Args:
        spec: The architecture.
        directory: The output directory. Files in it that do not belong to the model are kept.
        components: The model, its tokenizer and the estimator state.
        tree: The topics of the model.
        build_card: Maps the digest of the saved weights to the card's inputs and its text.
        overwrite: Whether to replace another type of model.
        adapter_only: Whether to omit the base model's weights. The model must have passed `validate_adapters`.

    Raises:
        ModelFolderError: If the directory cannot be written. It is then unchanged.
    """
    validate_output_directory(directory, spec, overwrite=overwrite)
    model, state = components.model, dict(components.state)
    obsolete_names = MODEL_FILES | select_model_files(path.name for path in directory.glob("*"))
    with stage_model_files(directory, obsolete_names) as staging:
        if adapter_only:
            _save_without_base_weights(model, staging)
        else:
            model.save_pretrained(staging, state_dict=_downcast_losslessly(model.state_dict()))
            state.pop(BASE_DIRECTORY, None)
        components.tokenizer.save_pretrained(staging)
        write_topic_tree(tree, staging, staging)
        if license_text := getattr(model.config, "base_license_text", None):
            (staging / BASE_LICENSE_FILE).write_text(license_text, encoding="utf-8")
        if (fingerprints := state.pop(FINGERPRINTS, None)) is not None:
            (staging / FINGERPRINTS_FILE).write_bytes(safetensors.numpy.save({FINGERPRINTS: fingerprints}))
        if adapters := state.pop(ADAPTERS, None):
            write_adapters(adapters, staging / ADAPTERS_FILE)
        weights_digest = state["card_weights"] = str(read_weights_digest(staging))
        card_info, card_text = build_card(weights_digest)
        write_estimator_files(spec, staging, directory, state, card_info, card_text)
    logger.info("Saved a %s model to %s.", spec.architecture, directory)
    return SavedCard(card_info, weights_digest, weights_digest)


def validate_weights(model: PreTrainedModel) -> None:
    """Raise `TrainingError` if a model that is about to be saved has a weight that is not finite."""
    if not has_finite_weights(model):
        raise TrainingError("The model has weights that are not finite, so nothing was saved.", "Fit it again.")


def load_components(
    spec: ModelSpec,
    source: str | os.PathLike[str],
    device: str | torch.device | None,
    *,
    network_only: bool = False,
    base_model: str | os.PathLike[str] | None = None,
    **hub_options: Unpack[HubOptions],
) -> tuple[ModelComponents, SavedCard]:
    """Load and verify a model directory or Hub repository, without running its code.

    With `network_only`, a dc-ETM is loaded as a `DcEtmNetwork`, which can infer but cannot be trained or saved.
    `base_model` replaces the recorded source of an adapter-only checkpoint's base model.

    Raises:
        ModelFolderError: If `source` is missing, incomplete, corrupt or not of the architecture `spec`, or if the
            base model that it needs is missing or different.
    """
    device = validate_device(device) or ("cuda" if torch.cuda.is_available() else "cpu")
    directory = fetch_model_directory(source, **hub_options)
    _validate_directory(spec, directory, source)
    with _translate_load_errors(CONFIG_FILE, source):
        config: Any = (FetLmConfig if spec is FETLM else DcEtmConfig).from_json_file(directory / CONFIG_FILE)
    if spec is FETLM:
        with _translate_load_errors(GENERATION_CONFIG_FILE, source):
            validate_generation_fields(json.loads((directory / GENERATION_CONFIG_FILE).read_bytes()), config.vocab_size)
            # `FetLmModel.from_pretrained` would ignore a corrupt one.
            generation_config = GenerationConfig.from_pretrained(directory)
    actual_digest = read_weights_digest(directory)
    with _translate_load_errors(spec.estimator_file, source):
        state, card_info = read_estimator_files(spec, directory)
        weights_digest = state.get("card_weights")
        state["edits"] = get_edits(config.to_dict(), state, actual_digest)
    with _translate_load_errors(ADAPTERS_FILE, source):
        state[ADAPTERS] = read_adapters(directory / ADAPTERS_FILE) if (directory / ADAPTERS_FILE).exists() else None
    base_weights = None
    if spec is FETLM and config.base_weights_omitted:
        base_weights = _load_base_weights(config, state, base_model, hub_options)
    with _translate_load_errors(WEIGHTS_FILE, source):
        if base_weights is not None:
            model = _load_with_base_weights(directory, config, generation_config, base_weights)
        elif network_only:
            model = DcEtmNetwork.from_state_dict(config, _read_state_dict(directory))
        else:
            model_class = FetLmModel if spec is FETLM else DcEtmModel
            model = model_class.from_pretrained(directory, config=config, dtype=torch.float32)
        if not has_finite_weights(model):
            raise ValueError("it has weights that are not finite")
        validate_weights_without_checksum(directory, weights_digest, actual_digest)
    with _translate_load_errors("the tokenizer", source):
        tokenizer = _load_tokenizer(spec, directory, config)
    if (directory / FINGERPRINTS_FILE).exists():
        with _translate_load_errors(FINGERPRINTS_FILE, source):
            state |= safetensors.numpy.load((directory / FINGERPRINTS_FILE).read_bytes())
    logger.info("Loaded a %s model from %s onto %s.", spec.architecture, source, device)
    return ModelComponents(model.to(device), tokenizer, state), SavedCard(card_info, weights_digest, actual_digest)


def _save_without_base_weights(model: Any, directory: Path) -> None:
    model.config.base_weights_omitted = True
    try:
        model.save_pretrained(directory, state_dict=_downcast_losslessly(omit_base_weights(model.state_dict())))
    finally:
        model.config.base_weights_omitted = False


def _load_base_weights(
    config: Any, state: dict[str, Any], base_model: str | os.PathLike[str] | None, hub_options: HubOptions
) -> dict[str, torch.Tensor]:
    """Return the weights that an adapter-only checkpoint omits, and record a local base model's path in `state`."""
    base_source = base_model or get_base_source(config, state.get(BASE_DIRECTORY))
    options: Any = {name: value for name, value in hub_options.items() if name not in ("revision", "subfolder")}
    weights = load_adapted_weights(config, state[ADAPTERS], base_source, **options)
    base_directory = Path(base_source).expanduser()
    is_local = not config.base_revision and base_directory.is_dir()
    state[BASE_DIRECTORY] = str(base_directory.resolve()) if is_local else None
    return {BASE_PREFIX + name: tensor for name, tensor in weights.items()}


def _load_with_base_weights(
    directory: Path, config: Any, generation_config: Any, base_weights: dict[str, torch.Tensor]
) -> Any:
    config.base_weights_omitted = False
    state_dict = _read_state_dict(directory) | base_weights
    return FetLmModel.from_pretrained(
        None, config=config, state_dict=state_dict, generation_config=generation_config, dtype=torch.float32
    )


def _read_state_dict(directory: Path) -> dict[str, torch.Tensor]:
    state_dict: dict[str, torch.Tensor] = {}
    for name in list_weights_files(directory):
        verify_checksum(directory / name)
        state_dict |= safetensors.torch.load_file(directory / name)
    return state_dict


def _validate_directory(spec: ModelSpec, directory: Path, source: str | os.PathLike[str]) -> None:
    """Check the model type and the presence of the required files."""
    model_type = read_model_type(directory)
    if model_type not in (spec.model_type, None):
        if found := MODEL_SPECS.get(model_type):
            raise ModelFolderError(
                f"{source} contains a {found.architecture}, not a {spec.architecture}.",
                f"Use it with {found.entry_points}.",
            )
        raise ModelFolderError(
            f"{source} contains a {model_type!r} model, not a {spec.architecture}.", "Pass a model saved by topicvae."
        )
    required_files = [*(name for name in spec.required_files if name != WEIGHTS_FILE), *list_weights_files(directory)]
    required_files += [ADAPTERS_FILE] if is_adapter_only(directory) else []
    if missing_files := [name for name in required_files if not (directory / name).is_file()]:
        cause = f"{source} is not a complete model directory: it lacks {', '.join(missing_files)}."
        if (directory / CHECKPOINT_FILE).exists():
            remedy = "Its training was interrupted. Repeat that run with {resume}."
            raise ModelFolderError(cause, remedy, resume="the same `checkpoint`")
        raise ModelFolderError(cause, _CORRUPTION_REMEDY)


def _load_tokenizer(spec: ModelSpec, directory: Path, config: Any) -> TokenizersBackend:
    """Load the tokenizer, and check that its vocabulary is the one that the weights were trained with."""
    if spec is DCETM:
        tokenizer = TokenizersBackend.from_pretrained(directory)
        vocabulary = (get_tokens if config.token_count else get_vocabulary)(tokenizer.backend_tokenizer)
        expected_size = config.token_count or config.vocab_size
    else:
        tokenizer = FetLmTokenizer.from_pretrained(directory)
        vocabulary, expected_size = get_tokens(tokenizer.backend_tokenizer), config.vocab_size
    # The embedding matrix of a pretrained decoder may have more rows than there are tokens.
    is_padded = len(vocabulary) < expected_size and getattr(config, "base_config", None)
    has_expected_size = len(vocabulary) == expected_size or is_padded
    if not has_expected_size or config.vocabulary_digest not in (None, compute_vocabulary_digest(vocabulary)):
        raise ValueError("its vocabulary is not the one that the model was trained on")
    return tokenizer


@contextmanager
def _translate_load_errors(component: str, source: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tokenizers raises a bare Exception
        remedy = "" if isinstance(error, ImportError) else _CORRUPTION_REMEDY
        raise ModelFolderError(f"Cannot load {component} of {source}: {str(error).rstrip('.')}.", remedy) from error


def _downcast_losslessly(state_dict: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Convert to float16 each float32 tensor that it represents exactly. Tied tensors stay tied."""
    half_tensors = {}
    for tensor in state_dict.values():
        if tensor.dtype == torch.float32 and (half_tensor := tensor.half()).float().equal(tensor):
            half_tensors[tensor.data_ptr(), tensor.shape] = half_tensor
    return {name: half_tensors.get((tensor.data_ptr(), tensor.shape), tensor) for name, tensor in state_dict.items()}
