"""`TopicModel`, the scikit-learn estimator that fits a hierarchy of topics with dc-ETM."""

__lazy_modules__ = [
    "topicvae.estimators.topic_model.fitting",
    "topicvae.estimators.topic_model.incremental",
    "topicvae.metrics",
    "topicvae.models.modeling_dcetm",
    "topicvae.tree.formatting",
]

import math
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from tokenizers import Tokenizer
from transformers import TokenizersBackend

from ...errors import InputError
from ...hub.model_card import CardInfo
from ...hub.model_directory import DCETM
from ...hub.user_edits import UPDATE, Edit, get_fitted_names
from ...io.spooling import spool_texts
from ...metrics import completion_perplexity, split_for_completion
from ...models.modeling_dcetm import DcEtmModel
from ...models.network_dcetm import TopicMatrices
from ...models.tree_dcetm import EditedTree
from ...text.stop_words import validate_language
from ...text.vocabulary import validate_vocabulary, validate_word_list
from ...text.word_tokenizer import get_vocabulary
from ...training.tracking import ReportTo
from ...training.trainer import TrainingCallback
from ...tree.edited_layers import build_edited_layers
from ...tree.formatting import render_tree, render_tree_html
from ...tree.topic_tree import TOP_WORD_COUNT, TopicLayer, TopicTree, validate_layer_index
from ...validation import MAX_SEED, validate_integer
from ..base import CheckpointLike, create_training_context, warn_about_unknown_texts
from ..output import OutputContainerMixin
from ..settings import validate_preset
from .editing import EditableTopicEstimator
from .encoding import validate_embeddings
from .fitting import FitOptions, FitResult, fit_topic_model
from .incremental import update_topic_model
from .inference import InferenceMixin
from .presets import PRESETS, SETTING_TYPES, validate_layer_sizes
from .stop_word_digests import compute_stop_word_digests, find_containing_entries
from .supervision import validate_labels
from .validation import validate_validation_data

_SAVED_PARAMETERS = ("num_topics", "preset", "language", "stop_words", "seed_words", "seed", "settings")
_SAVED_ATTRIBUTES = (
    "language_",
    "common_words_",
    "num_texts_",
    "num_skipped_",
    "losses_",
    "validation_history_",
    "best_step_",
)
_UNKNOWN_TEXT_NOTE = "They get the prevalence of the topics as their proportions."
_PUNCTUATION = re.compile(r"""[,;:!?()\[\]{}<>/|"“”*@]""")  # separates words, and is no part of a compound


class _CachedLayers(NamedTuple):
    """The layers of a topic tree, with the matrices, edits and number of top words from which they were built."""

    matrices: TopicMatrices
    edited_tree: EditedTree | None
    top_n: int
    layers: list[TopicLayer]


class TopicModel(OutputContainerMixin, InferenceMixin, EditableTopicEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A hierarchical topic model that is trained with dc-ETM.

    Layer 0 is the finest and layer -1 the broadest. Methods that need a fitted model raise `NotFittedError` without
    one, and an invalid argument raises `InputError`.

    Args:
        num_topics: The number of topics in each layer, finest first. An integer gives a single layer, and `"auto"`
            chooses the layers from the size of the corpus.
        preset: `"default"`, or `"paper"` for the model and the settings of the paper.
        embedding_model: The pretrained embeddings that the encoder reads besides corpus statistics: the Hub id or the
            directory of a model2vec or sentence-transformers model, or None for none. `"auto"` selects a static model
            by language. If that is neither cached nor reachable, it issues an `EmbeddingFallbackWarning` and uses none.
        vocabulary: A fixed list of lowercase words, which are matched exactly. No stop words are removed from it and
            no frequency limits apply. By default, words and phrases are selected from the texts.
        language: The language of the stop words and inflections: an ISO 639-1 code, `"auto"` to detect all languages
            of the texts, or `"none"`.
        stop_words: Additional words to exclude from the vocabulary, with their inflections and the compounds
            that contain them. A push includes only their hashes.
        seed_words: One list of words or phrases for each expected topic, or a mapping from topic names to such
            lists. They become the first topics of the finest layer.
        seed: The random seed. On the CPU, the same seed, texts and machine give the same model.
        device: `"cpu"` or a CUDA device. By default, CUDA is used if it is available.
        progress: Whether to show a progress bar. By default, it is shown only on a terminal.
        settings: Fields of `DcEtmConfig` or `DcEtmTraining` that replace the values of the preset, such as
            `{"max_steps": 200}`.

    Attributes:
        model_: The trained `DcEtmModel`.
        tokenizer_: The tokenizer of `model_`.
        vocabulary_: The terms, in the order of the columns of `topic_word` and `counts`.
        language_: The main language whose stop words were removed, if any.
        common_words_: The other words that were removed because they are too frequent.
        num_texts_: The number of training texts that contain a known word.
        num_skipped_: The number of training texts that contain none, and were skipped.
        losses_: The loss of each training step.
        validation_history_: The `step` and the metrics of each evaluation on `validation_texts`, or None.
        best_step_: The step with the lowest validation loss, or None.

    Example:
        >>> model = TopicModel(num_topics=[12, 4], seed=0).fit(texts)
        >>> model.transform(texts[:5], layer=0).shape
        (5, 12)
        >>> model.rename(1, 0, "Delivery").names(1)[0]
        'Delivery'
        >>> model.save_pretrained("my-tree")
    """

    _model_spec = DCETM
    _cached_layers: _CachedLayers | None = None
    _edits: Sequence[Edit] = ()  # the operations that have changed the weights since `fit`
    _fitted_names: Mapping[str, str] | None = None  # the topic names that `fit` took from labels and seed words
    model_: DcEtmModel

    def __init__(
        self,
        num_topics: Sequence[int] | int | str = "auto",
        *,
        preset: str = "default",
        embedding_model: str | os.PathLike[str] | None = "auto",
        vocabulary: Iterable[str] | None = None,
        language: str | None = "auto",
        stop_words: Iterable[str] | None = None,
        seed_words: Iterable[Iterable[str]] | Mapping[str, Iterable[str]] | None = None,
        seed: int = 0,
        device: str | torch.device | None = None,
        progress: bool | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.num_topics = num_topics
        self.preset = preset
        self.embedding_model = embedding_model
        self.vocabulary = vocabulary
        self.language = language
        self.stop_words = stop_words
        self.seed_words = seed_words
        self.seed = seed
        self.device = device
        self.progress = progress
        self.settings = settings

    def fit(
        self,
        texts: Iterable[str],
        y: object = None,
        *,
        labels: Iterable[Hashable | None] | None = None,
        embeddings: ArrayLike | None = None,
        validation_texts: Iterable[str] | None = None,
        validation_embeddings: ArrayLike | None = None,
        checkpoint: CheckpointLike = None,
        callbacks: Sequence[TrainingCallback] = (),
        report_to: ReportTo = None,
    ) -> Self:
        """Select a vocabulary and learn the topics. If this fails, the estimator keeps its previous fit.

        Args:
            texts: The training texts. They are read once, and need not fit in memory.
            y: Ignored.
            labels: The known topic of each text, or None. Each distinct label becomes a named topic of the finest
                layer, in order of first appearance and after the seeded topics. The other topics are discovered.
            embeddings: Precomputed embeddings of shape `(num_texts, size)`. Unless `embedding_model` names their
                source, every later call that reads texts needs embeddings too.
            validation_texts: Held-out texts that are scored every `eval_steps` steps. The fitted model has the weights
                with the lowest loss on them.
            validation_embeddings: Precomputed embeddings of `validation_texts`, from the source of `embeddings`.
            checkpoint: A directory or a `Checkpoint`. Training is saved there periodically, and resumes from it.
            callbacks: Observers of the training steps.
            report_to: One or more of Accelerate's trackers, such as `"tensorboard"` or `"trackio"`.

        Returns:
            The estimator.

        Raises:
            InputError: If a parameter or a text is invalid, or fewer than two texts contain a known word.
            ModelFolderError: If the model that `embedding_model` names cannot be loaded.
            TrainingError: If training diverges.
            CheckpointError: If the checkpoint cannot be written, or belongs to another run.
        """
        options = self._validate_options()
        context = create_training_context(self, checkpoint, callbacks, report_to)
        embeddings, spooled_texts = validate_embeddings(embeddings), spool_texts(texts)
        label_names = validate_labels(spooled_texts, labels)
        validation = validate_validation_data(validation_texts, validation_embeddings)
        result = fit_topic_model(spooled_texts, options, context, embeddings, label_names, validation)
        embeddings = result.sentence_embeddings if embeddings is None else embeddings
        self._adopt_fit_result(result, options.stop_words, spooled_texts, embeddings, ())
        self._edits, self._fitted_names = (), dict(self.model_.config.topic_names or {})
        self.card_, self._saved_weights_digest, self._undo_steps = CardInfo(), None, ()
        return self

    def partial_fit(self, texts: Iterable[str], y: object = None, *, embeddings: ArrayLike | None = None) -> Self:
        """Add the new words of `texts` to the vocabulary, and add topics for subjects that the model lacks.

        Existing topics keep their indices, names and edits. On an unfitted estimator, this calls `fit`. If it fails,
        the estimator keeps its previous fit.

        Args:
            texts: The new texts.
            y: Ignored.
            embeddings: Precomputed embeddings of `texts`, from the same source as in `fit`.

        Returns:
            The estimator.

        Raises:
            InputError: If the model was not fitted with the default preset, no text contains a vocabulary word, or the
                limit on the number of topics would be exceeded.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(texts, embeddings=embeddings)
        encoder, embeddings = self._get_text_encoder(embeddings)
        stop_words, spooled_texts = self._validate_stop_words(), spool_texts(texts)
        result = update_topic_model(
            self._get_fit_result(),
            encoder,
            spooled_texts,
            embeddings,
            stop_words=stop_words,
            detect_language=validate_language(self.language) == "auto",
            fixed_vocabulary=self.vocabulary is not None,
            seed=validate_integer("seed", self.seed, 0, MAX_SEED),
        )
        self._adopt_fit_result(result, stop_words, spooled_texts, embeddings, self.tree_.list_topic_keys())
        self._record_edit(UPDATE)
        return self

    def transform(
        self, texts: Iterable[str], layer: int | None = None, *, embeddings: ArrayLike | None = None
    ) -> NDArray[np.float32]:
        """Infer the topic proportions of each text.

        A text with no known word gets the proportions of `shares`, and a `NoKnownWordsWarning` names its row.

        Args:
            texts: The texts. The result for one text does not depend on the others.
            layer: The layer whose proportions to return. By default, all layers are concatenated, finest first.
            embeddings: Precomputed embeddings of `texts`, from the same source as in `fit`.

        Returns:
            An array of shape `(num_texts, num_topics)`, or a data frame after `set_output`. The proportions of each
            layer sum to 1.
        """
        proportions, has_known_words = self.transform_with_mask(texts, layer, embeddings)
        warn_about_unknown_texts(has_known_words, _UNKNOWN_TEXT_NOTE)
        return self._format_output(proportions, texts, self._iter_column_names(layer))

    def fit_transform(
        self,
        texts: Iterable[str],
        y: object = None,
        layer: int | None = None,
        *,
        labels: Iterable[Hashable | None] | None = None,
        embeddings: ArrayLike | None = None,
    ) -> NDArray[np.float32]:
        """Fit the model to `texts` and return their topic proportions, iterating over `texts` only once.

        Args:
            texts: The training texts.
            y: Ignored.
            layer: The layer whose proportions to return. By default, all layers are concatenated, finest first.
            labels: As in `fit`.
            embeddings: As in `fit`.

        Returns:
            The result of `transform(texts, layer)`.
        """
        spooled_texts = spool_texts(texts)
        self.fit(spooled_texts, labels=labels, embeddings=embeddings)
        proportions, has_known_words = self.transform_with_mask(spooled_texts, layer, embeddings)
        warn_about_unknown_texts(has_known_words, _UNKNOWN_TEXT_NOTE)
        return self._format_output(proportions, texts, self._iter_column_names(layer))

    def score(self, texts: Iterable[str], y: object = None) -> float:
        """Return the mean log-likelihood of held-out tokens in the finest layer. Higher is better.

        The proportions of each text are inferred from some of its tokens, and the others are held out. Scores are
        comparable only between models that have the same vocabulary.

        Args:
            texts: The evaluation texts.
            y: Ignored.
        """
        observed_counts, held_out_counts = split_for_completion(self.counts(texts))
        proportions, topics = self.transform_counts(observed_counts, 0), self.tree_.list_topics(0)
        scores = completion_perplexity(proportions[:, topics], self.topic_word(0)[topics], held_out_counts)
        return -math.log(scores["perplexity"])

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        """Return the name `"layer.topic"` of each column of `transform(texts)`. `input_features` is ignored."""
        return np.array(list(self._iter_column_names(None)), object)

    def topic_word(self, layer: int = 0) -> NDArray[np.float32]:
        """Return the word probabilities of the topics in `layer`, of shape `(num_topics, vocab_size)`."""
        layer = validate_layer_index(layer, len(self.num_topics_))
        matrices = self.model_.apply_edits_to_topics(self._get_topic_matrices().topic_word_matrices)
        return matrices[layer].T.cpu().numpy().copy()

    def topics(self, layer: int = 0, top_n: int = 10) -> list[list[str]]:
        """Return the `top_n` most probable words of each topic in `layer`, in descending order of probability."""
        return self.build_tree(top_n).get_top_words(layer, top_n)

    def names(self, layer: int = 0) -> list[str]:
        """Return a name for each topic that is unique in `layer`: its custom name, title or default name."""
        return self.tree_.get_names(layer)

    def parents(self, layer: int = 0) -> NDArray[np.int64]:
        """Return the index in the next broader layer of each topic's parent, of shape `(num_topics,)`.

        Raises:
            InputError: If `layer` is the broadest.
        """
        return self.tree_.get_parents(layer)

    def shares(self, layer: int = 0) -> NDArray[np.float32]:
        """Return the prevalence of each topic in `layer`, of shape `(num_topics,)`.

        It is the topic's fraction of the training texts that `assign` gives a topic, so a parent's is the sum of its
        children's. Above 50,000 texts, it is estimated from a sample.
        """
        return self.tree_.get_prevalence(layer)

    def build_tree(self, top_n: int) -> TopicTree:
        """Return the topic tree of the current weights, with at least `top_n` words per topic if there are as many."""
        # Requests for fewer words than `tree_` has share one cache entry, and order tied words identically.
        top_n = max(validate_integer("top_n", top_n, 1), TOP_WORD_COUNT)
        matrices, edited_tree, cached = self._get_topic_matrices(), self.model_.get_edited_tree(), self._cached_layers
        # The model returns the same objects until a weight or an edit changes.
        if (
            cached is None
            or cached.matrices is not matrices
            or (cached.edited_tree, cached.top_n) != (edited_tree, top_n)
        ):
            layers = self._build_layers(matrices, edited_tree, top_n)
            cached = self._cached_layers = _CachedLayers(matrices, edited_tree, top_n, layers)
        return self._attach_labels(cached.layers)

    def get_tokenizer(self) -> Tokenizer:
        """Return the backend of `tokenizer_`."""
        return self.tokenizer_.backend_tokenizer

    def read_weight(self, name: str) -> NDArray[Any]:
        """Return a tensor of `model_` as an array, which may share its memory. A floating-point one is float32."""
        return _to_array(attrgetter(name)(self.model_))

    @classmethod
    def from_components(
        cls, model: DcEtmModel, tokenizer: TokenizersBackend, state: dict[str, Any], device: Any
    ) -> Self:
        """Wrap a trained model in a fitted estimator.

        Args:
            model: The trained model.
            tokenizer: The tokenizer of `model`.
            state: The saved parameters and fitted attributes. Missing attributes become None.
            device: The value of the estimator's `device` parameter. `model` is not moved.
        """
        estimator = cls(device=device, **{name: state[name] for name in _SAVED_PARAMETERS if name in state})
        estimator.embedding_model = state.get("embedding_model", model.config.embedding_model)
        estimator.model_, estimator.tokenizer_ = model, tokenizer
        estimator.vocabulary_ = get_vocabulary(tokenizer.backend_tokenizer)
        estimator.__dict__.update({name: state.get(name) for name in _SAVED_ATTRIBUTES})
        estimator._record_stop_words(estimator._validate_stop_words())  # earlier releases saved no digests
        estimator._edits, estimator._fitted_names = state.get("edits", ()), get_fitted_names(state)
        estimator._undo_steps = state.get("undo_steps") or ()
        if state.get("fixed_vocabulary"):
            estimator.vocabulary = estimator.vocabulary_
        return estimator

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_cached_layers"}

    def _repr_html_(self) -> str | None:
        """Show a fitted model in a notebook as a collapsible tree, instead of scikit-learn's diagram."""
        return render_tree_html(self.tree_) if self.__sklearn_is_fitted__() else None

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        html = self._repr_html_()
        return {"text/plain": repr(self)} if html is None else {"text/plain": repr(self), "text/html": html}

    def _validate_options(self) -> FitOptions:
        settings = self.settings or {}
        validate_preset(self.preset, PRESETS, settings, SETTING_TYPES)
        stop_words = self._validate_stop_words()
        if self.vocabulary is not None and stop_words:
            raise InputError(
                "`stop_words` cannot be combined with `vocabulary`, which is used exactly as given.",
                "Remove those words from `vocabulary` instead.",
            )
        if not isinstance(self.embedding_model, str | os.PathLike | None):
            raise InputError(
                f"`embedding_model` must be a Hub id, a directory or None, got {type(self.embedding_model).__name__}.",
                "For a model that is already loaded, pass its output as `embeddings`.",
            )
        seed_words, seed_topic_names = self.seed_words, []
        if isinstance(seed_words, Mapping):
            seed_words, seed_topic_names = seed_words.values(), [str(name) for name in seed_words]
        elif seed_words is None:
            seed_words = []
        return FitOptions(
            layer_sizes=validate_layer_sizes(self.num_topics),
            preset=self.preset,
            settings=settings,
            embedding_model=self.embedding_model,
            vocabulary=None if self.vocabulary is None else validate_vocabulary(self.vocabulary),
            language=validate_language(self.language),
            stop_words=stop_words,
            seed_words=[validate_word_list("Each entry of `seed_words`", words) for words in seed_words],
            seed_topic_names=seed_topic_names,
        )

    def _validate_stop_words(self) -> list[str]:
        return [] if self.stop_words is None else validate_word_list("`stop_words`", self.stop_words)

    def _record_stop_words(self, stop_words: Sequence[str]) -> None:
        """Add the digests of `stop_words` to the config, which accompanies the weights wherever they are saved."""
        if stop_words:
            config, normalizer = self.model_.config, self.tokenizer_.backend_tokenizer.normalizer
            digests = compute_stop_word_digests(stop_words, normalizer, self.language_)
            config.stop_word_digests = sorted(digests.union(config.stop_word_digests or ()))

    def _record_edit(self, edit_type: str) -> None:
        """Record an operation that changed the weights, so that no command replaces its result by accident."""
        self._edits = [*self._edits, {"type": edit_type, "source_weights": self._saved_weights_digest}]
        self._saved_weights_digest = None

    def _get_fit_result(self) -> FitResult:
        return FitResult(
            model=self.model_,
            tokenizer=self.tokenizer_,
            vocabulary=self.vocabulary_,
            language=self.language_,
            common_words=self.common_words_,
            text_count=self.num_texts_,
            skipped_text_count=self.num_skipped_,
            losses=self.losses_,
            validation_history=self.validation_history_,
            best_step=self.best_step_,
        )

    def _adopt_fit_result(
        self,
        result: FitResult,
        stop_words: Sequence[str],
        texts: Iterable[str],
        embeddings: ArrayLike | None,
        old_keys: Sequence[str],
    ) -> None:
        """Replace the fit, and name the topics that are not in `old_keys`. If that fails, restore the previous fit."""
        attributes = vars(self).copy()
        try:
            self._set_fit_result(result)
            self._record_stop_words(stop_words)
            new_keys = [key for key in self.tree_.list_topic_keys() if key not in old_keys]
            self._store_new_phrases(texts, embeddings, new_keys)
        except BaseException:
            self.__dict__ = attributes
            raise

    def _set_fit_result(self, result: FitResult) -> None:
        self.model_ = result.model
        self.tokenizer_ = result.tokenizer
        self.vocabulary_ = result.vocabulary
        self.language_ = result.language
        self.common_words_ = result.common_words
        self.num_texts_ = result.text_count
        self.num_skipped_ = result.skipped_text_count
        self.losses_ = result.losses
        self.validation_history_, self.best_step_ = result.validation_history, result.best_step
        self._cached_layers = None  # releases the matrices of the previous model

    def _get_saved_state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in (*_SAVED_PARAMETERS, *_SAVED_ATTRIBUTES)}
        state["num_topics"] = validate_layer_sizes(self.num_topics) or "auto"
        # The config's name omits the local path of a static model.
        state["embedding_model"] = "auto" if self.embedding_model == "auto" else self.model_.config.embedding_model
        state["fixed_vocabulary"] = self.vocabulary is not None
        state["edits"], state["fitted_names"] = list(self._edits), dict(self._fitted_names or {})
        state["undo_steps"] = list(self._undo_steps)
        return state

    def _get_published_state(self) -> dict[str, Any]:
        """Omit the stop words, and raise `InputError` if a term or a topic name would reveal one."""
        state, config, tokenizer = super()._get_published_state(), self.model_.config, self.tokenizer_.backend_tokenizer
        digests, normalize = set(config.stop_word_digests or ()), tokenizer.normalizer.normalize_str

        def find_revealing_texts(texts: Iterable[str]) -> list[str]:
            return [
                text for text in texts if find_containing_entries([_PUNCTUATION.sub(" ", normalize(text))], digests)
            ]

        words = [*self.vocabulary_, *(token.content for token in tokenizer.get_added_tokens_decoder().values())]
        if terms := find_containing_entries(dict.fromkeys(words), digests):
            raise InputError(
                f"The terms {terms[:5]} contain one of the `stop_words`, so the model is not pushed.",
                "Fit it again, without such seed words.",
            )
        if names := find_revealing_texts((config.topic_names or {}).values()):
            raise InputError(
                f"The topic names {names[:5]} contain one of the `stop_words`, so the model is not pushed.",
                "Rename those topics.",
            )
        generated_labels = [config.topic_phrases, config.topic_titles, config.topic_descriptions]
        if labels := find_revealing_texts(_iter_strings([list((item or {}).values()) for item in generated_labels])):
            raise InputError(
                f"The phrases, titles or descriptions {labels[:5]} contain one of the `stop_words`, so the model is "
                "not pushed.",
                "Replace them with `set_phrases`, `set_titles` or `set_descriptions`.",
            )
        state["stop_words"], state["undo_steps"] = None, []  # the steps contain names that the user has replaced
        for name in ("seed_words", "fitted_names"):
            if find_revealing_texts(_iter_strings(state[name])):
                state[name] = None
        return state

    def _build_layers(self, matrices: TopicMatrices, edited_tree: EditedTree | None, top_n: int) -> list[TopicLayer]:
        model, layers = self.model_, []
        parents = [indices.tolist() for indices in model.compute_parents(matrices.layer_transition_matrices)]
        for topic_word, prevalence, layer_parents in zip(
            matrices.topic_word_matrices, model.get_prevalence(), [*parents, None], strict=True
        ):
            top_word_ids = topic_word.T.cpu().contiguous().topk(min(top_n, len(topic_word))).indices.tolist()
            top_words = [[self.vocabulary_[word_id] for word_id in word_ids] for word_ids in top_word_ids]
            layers.append(TopicLayer(prevalence.tolist(), top_words, layer_parents))
        if edited_tree is None:
            return layers
        leaf_matrix = _to_array(matrices.topic_word_matrices[0])
        word_fractions = None if model.splitter is None else _to_array(model.splitter.word_fractions)
        return build_edited_layers(edited_tree, layers, self.vocabulary_, leaf_matrix, word_fractions)


def _to_array(tensor: torch.Tensor) -> NDArray[Any]:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def _iter_strings(value: Any) -> Iterator[str]:
    """Yield the strings in nested mappings and collections, including the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Iterable):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _iter_strings(item)


def format_tree(model: TopicModel, top_n: int = 7, depth: int | None = None) -> str:
    """Format the topic tree as text, with one line per topic and the most prevalent topics first.

    Args:
        model: A fitted `TopicModel`.
        top_n: The number of top words per topic.
        depth: The number of layers to show, counted from the broadest. By default, all are shown.

    Returns:
        Lines of the form `layer.topic (prevalence) [name] top words`, with children indented.

    Raises:
        InputError: If `top_n` or `depth` is less than 1.
    """
    return render_tree(model.build_tree(top_n), top_n, depth)
