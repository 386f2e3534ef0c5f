"""`BaseTopicEstimator`: the scikit-learn, saving and Hub interface of both estimators."""

import os
import shlex
import shutil
import tempfile
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self, Unpack

import numpy as np
import sklearn.exceptions
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from transformers import TokenizersBackend

from ..errors import HubError, InputError, NoKnownWordsWarning, TopicVaeError
from ..hub.adapters import compute_non_base_digest, has_fitted_base_weights, validate_adapters
from ..hub.card_content import build_card_content
from ..hub.card_merging import compute_card_digests, merge_cards
from ..hub.model_card import CardContent, CardInfo, render_card
from ..hub.model_directory import ModelSpec
from ..hub.publishing import prepare_repo, upload_model
from ..hub.repository import HubOptions
from ..hub.serialization import (
    ADAPTERS,
    BASE_DIRECTORY,
    FINGERPRINTS,
    ModelComponents,
    load_components,
    save_components,
    validate_weights,
)
from ..hub.user_edits import validate_replacement
from ..training.checkpointing import Checkpoint
from ..training.evaluation import Metrics
from ..training.runtime import validate_device
from ..training.tracking import ReportTo
from ..training.trainer import TrainingCallback, TrainingContext
from ..tree.topic_tree import TOP_WORD_COUNT, TopicTree
from ..validation import MAX_SEED, validate_integer

type CheckpointLike = Checkpoint | str | os.PathLike[str] | None


class NotFittedError(TopicVaeError, sklearn.exceptions.NotFittedError):  # type: ignore[misc]
    """An estimator was used before `fit`. It is a subclass of scikit-learn's exception of the same name."""


class BaseTopicEstimator(TransformerMixin, BaseEstimator, ABC):  # type: ignore[misc]
    """Base class of `TopicModel` and `TopicGenerator`.

    Attributes:
        card_: The `CardInfo` of the last save, which later saves reuse. `fit` resets it.
    """

    _model_spec: ClassVar[ModelSpec]

    preset: str
    seed: int
    device: str | torch.device | None
    progress: bool | None
    settings: Mapping[str, Any] | None

    model_: Any
    tokenizer_: TokenizersBackend
    language_: str | None
    losses_: list[float] | None
    validation_history_: list[Metrics] | None
    best_step_: int | None
    card_: CardInfo = CardInfo()
    _card_weights_digest: str | None = None  # identifies the weights that `card_` describes
    _card_non_base_digest: str | None = None  # identifies them in a merged and an adapter-only checkpoint alike
    _saved_weights_digest: str | None = None  # identifies the weights that were last loaded or saved

    @classmethod
    @abstractmethod
    def from_components(cls, model: Any, tokenizer: TokenizersBackend, state: dict[str, Any], device: Any) -> Self:
        """Wrap a model and its tokenizer. `state` is the result of `_get_saved_state`, or empty."""

    @abstractmethod
    def build_tree(self, top_n: int) -> TopicTree:
        """Return the current topics, with at least `top_n` words each if the vocabulary has as many."""

    @abstractmethod
    def transform_with_mask(self, texts: Iterable[str], layer: int) -> tuple[NDArray[np.float32], NDArray[np.bool]]:
        """Return the results of `transform` and `has_known_words`, tokenizing the texts once."""

    @abstractmethod
    def _get_saved_state(self) -> dict[str, Any]:
        """Return the parameters and fitted attributes that are saved beside the model."""

    @property
    def tree_(self) -> TopicTree:
        """The current topics as a `TopicTree`, with 30 words each."""
        return self.build_tree(TOP_WORD_COUNT)

    @classmethod
    def from_pretrained(
        cls,
        path_or_repo: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        base_model: str | os.PathLike[str] | None = None,
        **hub_options: Unpack[HubOptions],
    ) -> Self:
        """Load a saved model. The code in its directory is never run.

        Args:
            path_or_repo: A directory, or `org/name` or `org/name@revision` on the Hub.
            device: "cpu" or a CUDA device. By default, a CUDA device if one is available.
            base_model: For an adapter-only checkpoint, the directory or the Hub name of its base model. By default,
                the one that the checkpoint records.
            **hub_options: `revision`, `subfolder`, `token`, `cache_dir` and `local_files_only`, as in transformers.

        Returns:
            A fitted estimator.

        Raises:
            ModelFolderError: If the model is missing, incomplete, corrupt or of another architecture, or if the base
                model of an adapter-only checkpoint is missing or has other weights.
        """
        components, card = load_components(cls._model_spec, path_or_repo, device, base_model=base_model, **hub_options)
        self = cls.from_components(components.model, components.tokenizer, components.state, device)
        self.card_, self._card_weights_digest = card.info, card.weights_digest
        self._saved_weights_digest = card.actual_weights_digest
        if card.weights_digest == card.actual_weights_digest:
            self._card_non_base_digest = compute_non_base_digest(components.model)
        return self

    @classmethod
    def validate_output_directory(cls, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Check, before training, that saving a new model to `path` is possible and discards none of your edits.

        Args:
            path: The output directory.
            overwrite: Whether the directory may contain an edited model, or another type of model.

        Raises:
            ModelFolderError: If `path` is not writable, or contains such a model and `overwrite` is false.
        """
        validate_replacement(Path(path).expanduser(), cls._model_spec, overwrite=overwrite)

    def save_pretrained(
        self,
        path: str | os.PathLike[str],
        *,
        card: CardInfo | None = None,
        overwrite: bool = False,
        adapter_only: bool = False,
    ) -> None:
        """Save the model, with a model card, for `from_pretrained` and the Auto classes.

        In distributed training, only the main process writes.

        Args:
            path: The output directory. A model of the same type in it is replaced, and unrelated files are kept.
            card: Inputs of the model card. By default, those of the last save.
            overwrite: Whether to replace another type of model too.
            adapter_only: Whether to omit the base model of a generator's pretrained decoder. `from_pretrained` then
                fetches it and merges the adapters. The Auto classes cannot load such a checkpoint.

        Raises:
            InputError: If `adapter_only` is true, and the model has no adapters that reproduce its decoder.
            ModelFolderError: If `path` cannot be written or contains another type of model. It is then unchanged.
            TrainingError: If a weight is not finite.
        """
        if _is_rank_zero():
            self._save(Path(path).expanduser(), card, repo_id=None, overwrite=overwrite, adapter_only=adapter_only)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        revision: str | None = None,
        commit_message: str = "Upload the model",
        create_pr: bool = False,
        token: str | None = None,
        card: CardInfo | None = None,
        adapter_only: bool = False,
    ) -> str:
        """Upload the model to the Hugging Face Hub in one commit, and print the repository's visibility to stderr.

        Edits of the card on the Hub are kept, and files of the previous model that this one lacks are deleted.

        Args:
            repo_id: `org/name`, or `name` for the token's own namespace.
            private: A new repository is private unless this is False. True also rejects an existing public repository.
                The visibility of an existing repository is never changed.
            revision: The branch, which is created if needed.
            commit_message: The message of the commit.
            create_pr: Whether to open a pull request against `revision` instead of committing to it.
            token: A Hub token. By default, the one from `hf auth login` or `HF_TOKEN`.
            card: Inputs of the model card. By default, those of the last save.
            adapter_only: As in `save_pretrained`.

        Returns:
            The URL of the commit. In distributed training, every process but the main one returns "".

        Raises:
            InputError: If a term or a topic name contains one of the user's `stop_words`, or as in `save_pretrained`.
            HubError: If the push fails or the repository contains another architecture.
                Its `saved_copy` is a directory that contains the model.
        """
        self._check_fitted()
        if not _is_rank_zero():
            return ""
        directory = Path(tempfile.mkdtemp(prefix="topicvae-"))
        try:
            # This precedes every request, so that no failure can lose the model.
            self._save(directory, card, repo_id, adapter_only=adapter_only)
        except BaseException:
            directory.rmdir()
            raise
        try:
            full_repo_id = prepare_repo(
                repo_id,
                private=private,
                token=token,
                model_type=self._model_spec.model_type,
                revision=revision,
                create_pr=create_pr,
            )
            if full_repo_id != repo_id:
                self._save(directory, card, full_repo_id, adapter_only=adapter_only)
            info, generated_card = replace(self.card_, text=None), None
            if self.card_.text is not None:
                generated_card = self._render_card(info, full_repo_id, str(self._card_weights_digest), adapter_only)
            commit_url = upload_model(
                self._model_spec,
                directory,
                generated_card,
                full_repo_id,
                revision=revision,
                commit_message=commit_message,
                token=token,
                create_pr=create_pr,
            )
        except HubError as error:
            command = ["topicvae", "push", str(directory), repo_id]
            command += [] if private is None else ["--private" if private else "--public"]
            command += ["--revision", revision] if revision else []
            command += ["--create-pr"] if create_pr else []
            base_directory = self._get_saved_state().get(BASE_DIRECTORY)
            command += ["--base-model", base_directory] if adapter_only and base_directory else []
            push_error = HubError(str(error), f"The model is saved. To try again: {shlex.join(command)}")
            push_error.saved_copy = directory
            raise push_error from error
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"The model is saved in {directory}.")
            raise
        shutil.rmtree(directory)
        return commit_url

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            name = type(self).__name__
            raise NotFittedError(
                f"This {name} is not fitted.", f"Call `fit(texts)`, or `{name}.from_pretrained(path)`."
            )

    def _save(
        self,
        directory: Path,
        card: CardInfo | None,
        repo_id: str | None,
        overwrite: bool = False,
        adapter_only: bool = False,
    ) -> None:
        self._check_fitted()
        if not isinstance(card, CardInfo | None):
            raise InputError(f"`card` must be a topicvae.CardInfo, got {type(card).__name__}.")
        validate_weights(self.model_)
        if adapter_only:
            validate_adapters(self.model_, self._get_saved_state().get(ADAPTERS))
        non_base_digest = compute_non_base_digest(self.model_)

        def build_card(weights_digest: str) -> tuple[CardInfo, str]:
            info = card or self.card_
            if card is None and weights_digest != self._card_weights_digest:
                has_same_digest = non_base_digest is not None and non_base_digest == self._card_non_base_digest
                if has_same_digest and (adapter_only or has_fitted_base_weights(self.model_)):
                    info = self._convert_card(info, weights_digest, adapter_only)
                else:  # fine-tuned since the last save
                    info = replace(info, scores=None, text=None)
            return info, self._render_card(info, repo_id, weights_digest, adapter_only)

        with self.model_.hide_local_paths() if repo_id else nullcontext():
            state = self._get_published_state() if repo_id else self._get_saved_state()
            components = ModelComponents(self.model_, self.tokenizer_, state)
            saved_card = save_components(
                self._model_spec, directory, components, self.tree_, build_card, overwrite, adapter_only
            )
        self.card_ = saved_card.info
        self._card_weights_digest = self._saved_weights_digest = saved_card.weights_digest
        self._card_non_base_digest = non_base_digest

    def _render_card(self, info: CardInfo, repo_id: str | None, weights_digest: str, adapter_only: bool) -> str:
        content = replace(self._build_card_content(info), adapter_only=adapter_only)
        return render_card(content, info, repo_id, weights_digest)

    def _convert_card(self, info: CardInfo, weights_digest: str, adapter_only: bool) -> CardInfo:
        """Carry the user's edits from the card of a merged checkpoint to that of an adapter-only one, or back."""
        if info.text is None:
            return info
        unedited_info = replace(info, text=None)
        edited_card = self._render_card(info, None, weights_digest, not adapter_only)
        old_card = self._render_card(unedited_info, None, weights_digest, not adapter_only)
        new_card = self._render_card(unedited_info, None, weights_digest, adapter_only)
        return replace(info, text=merge_cards(edited_card, new_card, compute_card_digests(old_card)))

    def _get_published_state(self) -> dict[str, Any]:
        """Return the saved state without what must stay on the user's machine."""
        state = self._get_saved_state()
        state.pop(FINGERPRINTS, None)  # they would reveal whether a given text was in the training data
        state.pop(BASE_DIRECTORY, None)
        return state

    def _build_card_content(self, info: CardInfo) -> CardContent:
        """Describe the topics and the training. A generator extends this with its latents, samples and base model."""
        config, parameter_count = self.model_.config, self.model_.num_parameters()
        return build_card_content(self._model_spec, info, self.tree_, config, parameter_count, vars(self))


def create_training_context(
    estimator: BaseTopicEstimator,
    checkpoint: CheckpointLike,
    callbacks: Sequence[TrainingCallback] = (),
    report_to: ReportTo = None,
) -> TrainingContext:
    """Validate the estimator's `seed` and `device` and the arguments of `fit`, and combine them."""
    if isinstance(checkpoint, str | os.PathLike):
        checkpoint = Checkpoint(checkpoint)
    if not isinstance(checkpoint, Checkpoint | None):
        raise InputError(f"`checkpoint` must be the path of a directory or a topicvae.Checkpoint, got {checkpoint!r}.")
    return TrainingContext(
        seed=validate_integer("seed", estimator.seed, 0, MAX_SEED),
        requested_device=validate_device(estimator.device),
        progress=estimator.progress,
        checkpoint=checkpoint,
        callbacks=callbacks,
        report_to=report_to,
    )


def warn_about_unknown_texts(has_known_words: NDArray[np.bool], consequence: str) -> None:
    """Issue a `NoKnownWordsWarning`, attributed to the user's call, that names the first rows with no known word."""
    unknown_rows = np.flatnonzero(~has_known_words)
    if len(unknown_rows):
        warnings.warn(
            f"No known word in {len(unknown_rows):,} of {len(has_known_words):,} texts, starting with rows "
            f"{unknown_rows[:5].tolist()}. {consequence} `has_known_words(texts)` identifies them.",
            NoKnownWordsWarning,
            skip_file_prefixes=(str(Path(__file__).parents[1]) + os.sep, str(Path(sklearn.__file__).parent) + os.sep),
        )


def _is_rank_zero() -> bool:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not is_distributed or torch.distributed.get_rank() == 0
