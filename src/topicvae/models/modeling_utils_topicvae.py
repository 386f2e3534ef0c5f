"""The base class of both models, which saves, loads and pushes them."""

import copy
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from torch import distributed
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from .checksum_topicvae import add_checksum, verify_checksum
from .configuration_utils_topicvae import create_mismatch_error, strip_local_path

# The elements that a model may have beyond twice those of its weights file, for buffers that are not saved.
MAX_UNSAVED_ELEMENTS = 50_000_000


def reject_unused_arguments(kwargs: Mapping[str, Any]) -> None:
    """Raise `TypeError` for the extra arguments of `forward`, unless they are None, as PEFT passes some."""
    if names := sorted(name for name, value in kwargs.items() if value is not None):
        raise TypeError(f"`forward` does not use the arguments {names}. Correct their names, or remove them.")


class TopicVaePreTrainedModel(PreTrainedModel):
    """Base class of both models, which loads checkpoints strictly."""

    accepts_loss_kwargs = False  # Makes `Trainer` divide the loss by the number of accumulation steps.

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> Any:
        """Load a model as `PreTrainedModel.from_pretrained` does, but only from safetensors.

        The checksum and the sizes of a local directory, and the sizes of a `state_dict`, are verified before any
        weight is allocated.

        Raises:
            ValueError: If the weights are corrupt, or one is missing, unexpected or has the wrong shape.
                `ignore_mismatched_sizes=True` accepts the latter and initializes the affected weights randomly.
        """
        is_strict = not kwargs.get("ignore_mismatched_sizes")
        directory = Path(pretrained_model_name_or_path or "", kwargs.get("subfolder") or "")
        if pretrained_model_name_or_path and not kwargs.get("variant") and (directory / SAFE_WEIGHTS_NAME).is_file():
            verify_checksum(directory / SAFE_WEIGHTS_NAME)
            if is_strict:
                meta_weights = load_state_dict(str(directory / SAFE_WEIGHTS_NAME), map_location="meta")
                cls._validate_sizes(meta_weights, kwargs.get("config") or directory)
        elif is_strict and kwargs.get("state_dict") and kwargs.get("config"):
            cls._validate_sizes(kwargs["state_dict"], kwargs["config"])
        kwargs |= {"use_safetensors": True, "ignore_mismatched_sizes": True, "output_loading_info": True}
        model_and_info: Any = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model, info = model_and_info
        invalid_keys = [*info["missing_keys"], *info["unexpected_keys"], *(key for key, *_ in info["mismatched_keys"])]
        if invalid_keys and is_strict:
            raise create_mismatch_error(min(invalid_keys))
        return model_and_info if output_loading_info else model

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save as `PreTrainedModel.save_pretrained` does, and add a checksum to the weights file.

        With `push_to_hub=True`, the upload is that of the method `push_to_hub`.
        """
        push_names = ("repo_id", "private", "token", "commit_message", "create_pr")
        should_push = kwargs.pop("push_to_hub", False)
        push_options = {name: kwargs.pop(name) for name in push_names if name in kwargs}
        super().save_pretrained(save_directory, *args, **kwargs)
        is_main_process = args[0] if args else kwargs.get("is_main_process", True)
        if not is_main_process or (
            distributed.is_available() and distributed.is_initialized() and distributed.get_rank()
        ):
            return
        if (weights_path := Path(save_directory, SAFE_WEIGHTS_NAME)).is_file():
            add_checksum(weights_path)
        if should_push:
            self.push_to_hub(push_options.pop("repo_id", Path(save_directory).name), **push_options)

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, **kwargs: Any) -> Any:
        """Upload as `PreTrainedModel.push_to_hub` does, without local paths, and print the repository's visibility.

        Args:
            repo_id: The repository.
            private: A new repository is private unless this is False. True also rejects an existing public one.
            **kwargs: The other arguments of `PreTrainedModel.push_to_hub`.

        Raises:
            ValueError: If the repository contains another architecture, or is public although `private` is true.
        """
        api = HfApi(token=kwargs.get("token"))
        repo_id = api.create_repo(repo_id, private=private is not False, exist_ok=True).repo_id
        info = api.model_info(repo_id)
        if private and not info.private:
            raise ValueError(f"{repo_id} exists and is public. Make it private on the Hub, or choose another name.")
        if any(sibling.rfilename == CONFIG_NAME for sibling in info.siblings or ()):
            model_type = self.config.get_config_dict(repo_id, token=kwargs.get("token"))[0].get("model_type")
            if model_type != self.config.model_type:
                raise ValueError(f"{repo_id} contains a {model_type!r} model. Choose another repository.")
        with self.hide_local_paths():
            commit_url = super().push_to_hub(repo_id, private=private is not False, **kwargs)
        print(f"{repo_id} is {'private' if info.private else 'public'}.", file=sys.stderr)
        return commit_url

    @contextmanager
    def hide_local_paths(self) -> Iterator[None]:
        """Reduce the path of a local embedding model in the config to its last component, within the block."""
        embedding_model = getattr(self.config, "embedding_model", None)
        if embedding_model:
            self.config.embedding_model = strip_local_path(embedding_model)
        try:
            yield
        finally:
            if embedding_model:
                self.config.embedding_model = embedding_model

    @classmethod
    def _validate_sizes(cls, weights: Mapping[str, torch.Tensor], config: Any) -> None:
        """Compare the shapes of `weights` with a model of `config`, which may be a path, on the meta device."""
        config_class: Any = cls.config_class
        if isinstance(config, str | os.PathLike):
            config = config_class.from_pretrained(config)
        with torch.device("meta"):
            model = cls(copy.deepcopy(config))
        shapes = {name: tensor.shape for name, tensor in weights.items()}
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        invalid_keys = [name for name, tensor in tensors.items() if shapes.get(name, tensor.shape) != tensor.shape]
        max_element_count = 2 * sum(shape.numel() for shape in shapes.values()) + MAX_UNSAVED_ELEMENTS
        if sum(tensor.numel() for tensor in tensors.values()) > max_element_count:
            invalid_keys += tensors.keys() - shapes.keys()
        if invalid_keys:
            raise create_mismatch_error(min(invalid_keys))


TopicVaePreTrainedModel.register_for_auto_class("AutoModel")  # `save_pretrained` then copies the model's code.
