"""`TopicGenerator`, the scikit-learn estimator that trains FET-LM and generates text on a chosen topic."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import TokenizersBackend

from ...errors import CollapsedLatentWarning, InputError
from ...hub.adapters import Adapters
from ...hub.model_card import CardContent, CardInfo
from ...hub.model_directory import FETLM
from ...io.spooling import spool_texts, spool_validation_texts
from ...models.generation_fetlm import MAX_STRENGTH, Topic
from ...models.layers_topicvae import WeightCache
from ...models.modeling_fetlm import FetLmModel, TopicComponent, compute_dirichlet_mean
from ...models.tokenization_fetlm import MASKING_KEY
from ...text.deduplication import Fingerprints
from ...text.passages import Passages
from ...text.stop_words import validate_language
from ...text.subword_tokenizer import UNKNOWN_TOKEN
from ...training.tracking import ReportTo
from ...training.trainer import TrainingCallback
from ...tree.formatting import render_topic_list
from ...tree.topic_tree import TopicLayer, TopicTree
from ...validation import MAX_TOPICS, validate_integer, validate_number, validate_texts
from ..base import BaseTopicEstimator, CheckpointLike, create_training_context, warn_about_unknown_texts
from ..output import OutputContainerMixin
from ..topic_model.estimator import TopicModel
from .batching import compute_posterior_means
from .diagnostics import compute_latent_metrics, compute_perplexities, describe_collapsed_latents
from .fitting import fit_generator
from .generation import MAX_GENERATED_TEXTS, TextSampler, fork_rng_if_seeded, generate_greedily
from .rejection import NO_FINGERPRINTS_CAUSE, CopyFilter, NoNewTextsError, sample_new_texts
from .rewriting import rewrite_texts
from .rewriting_targets import Direction, build_direction_target, build_topic_target
from .steering import FLUENT_KEYWORD_PROBABILITY, KEYWORD_PROBABILITY, Conditions, Steering, build_node_steerings
from .tokenization import encode_passages, prepare_texts, split_passages
from .topic_words import decode_topic_words, find_passage_words

RELEVANCE_EXPONENT = 0.4  # 0 ranks the words of a topic by probability, and 1 by lift
MAX_LATENT_VALUE = 1e30  # leaves a margin to the float32 maximum
_SAVED_PARAMETERS = ("preset", "language", "seed", "settings")
_SAVED_ATTRIBUTES = (
    "language_",
    "num_skipped_",
    "num_split_",
    "num_passages_",
    "latent_use_",
    "losses_",
    "validation_history_",
    "best_step_",
    "fingerprints_",
    "adapters_",
    "base_directory_",
)


class TopicGenerator(OutputContainerMixin, BaseTopicEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A topic model and a language model conditioned on its topics, trained jointly with FET-LM.

    Each text has two latents: z_t is its topic mixture, and z_s encodes the rest, such as its wording. Methods that
    require a fitted model raise `NotFittedError` without one, and an invalid argument raises `InputError`.

    Args:
        num_topics: The number of topics, which is at least 2, or 0 for a VAE without z_t.
        preset: `"default"`, or `"paper"` for the model and the settings of the paper.
        decoder: The Hub name or the directory of a causal language model to adapt. By default, an LSTM is trained.
        language: The language whose stop words are excluded from the topics: an ISO 639-1 code, `"auto"` to detect
            it, or `"none"`. Stop words are still generated.
        word_vectors: A file in GloVe's text format from which to initialize the embeddings.
        mask_identifiers: Whether to replace e-mail addresses, phone numbers, card numbers and IBANs with `[email]`,
            `[phone]`, `[card]` and `[iban]`, in the training texts and in every text that the fitted model reads.
        seed: The random seed. The same seed gives the same model on the same machine.
        device: `"cpu"` or a CUDA device. By default, a CUDA device if one is available.
        progress: Whether to show a progress bar. By default, it is shown only on a terminal.
        settings: Fields of `FetLmConfig`, `FetLmTraining` or `TextSettings` that override those of the preset.

    Attributes:
        model_: The `FetLmModel`.
        tokenizer_: Its tokenizer.
        language_: The language whose stop words were excluded from the topics, if any.
        num_skipped_: The number of empty training texts.
        num_split_: The number of training texts that were split into passages.
        num_passages_: The number of training passages.
        latent_use_: The KL and mutual information of both latents, and the active units, on the training passages.
        losses_: The negative ELBO of each training step, in nats per passage.
        validation_history_: The `step` and the metrics of each evaluation on `validation_texts`, or None.
        best_step_: The step with the lowest validation loss, or None.
        fingerprints_: N-gram hashes that identify near-copies of the training texts. They are saved, but never pushed.
        adapters_: The LoRA matrices that were merged into a pretrained decoder, or None.
        base_directory_: The path of a local base model, or None. Only a local adapter-only checkpoint records it.

    Example:
        >>> generator = TopicGenerator(num_topics=20).fit(texts)
        >>> print(format_topics(generator))
        >>> generator.generate(5, topic=3, seed=0)
    """

    _model_spec = FETLM
    model_: FetLmModel
    num_skipped_: int
    num_split_: int
    num_passages_: int
    latent_use_: dict[str, float]
    fingerprints_: Fingerprints | None = None
    adapters_: Adapters | None = None
    base_directory_: str | None = None

    def __init__(
        self,
        num_topics: int = 50,
        *,
        preset: str = "default",
        decoder: str | os.PathLike[str] | None = None,
        language: str | None = "auto",
        word_vectors: str | os.PathLike[str] | None = None,
        mask_identifiers: bool = True,
        seed: int = 0,
        device: str | torch.device | None = None,
        progress: bool | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.num_topics = num_topics
        self.preset = preset
        self.decoder = decoder
        self.language = language
        self.word_vectors = word_vectors
        self.mask_identifiers = mask_identifiers
        self.seed = seed
        self.device = device
        self.progress = progress
        self.settings = settings

    def fit(
        self,
        texts: Iterable[str],
        y: object = None,
        *,
        validation_texts: Iterable[str] | None = None,
        checkpoint: CheckpointLike = None,
        callbacks: Sequence[TrainingCallback] = (),
        report_to: ReportTo = None,
    ) -> Self:
        """Train the tokenizer and the model. If training fails, an earlier fit is unchanged.

        A `CollapsedLatentWarning` is issued for each latent that carries almost no information about the texts.

        Args:
            texts: The training texts. Empty texts are skipped, and long texts are split into passages.
            y: Ignored.
            validation_texts: Held-out texts that are scored every `eval_steps` steps. The fitted model has the weights
                with the lowest loss on them.
            checkpoint: A directory or a `Checkpoint` in which the training state is saved, and from which it resumes.
            callbacks: Objects that observe each training step.
            report_to: One or more of Accelerate's trackers, such as `"tensorboard"` or `"trackio"`.

        Returns:
            The estimator.

        Raises:
            InputError: If a parameter is invalid, or if fewer than 2 texts are not empty.
            ModelFolderError: If `decoder` is missing or unsupported.
            CheckpointError: If the checkpoint cannot be written or resumed.
            TrainingError: If the loss or a weight is not finite.
        """
        num_topics = validate_integer("num_topics", self.num_topics, 0, MAX_TOPICS)
        if num_topics == 1:
            raise InputError("`num_topics` must be at least 2, or 0 for a model without topics, got 1.")
        if not isinstance(self.mask_identifiers, bool | np.bool):
            raise InputError(f"`mask_identifiers` must be True or False, got {self.mask_identifiers!r}.")
        result = fit_generator(
            spool_texts(texts),
            num_topics,
            preset=self.preset,
            overrides=self.settings or {},
            language=validate_language(self.language),
            word_vectors_path=None if self.word_vectors is None else Path(self.word_vectors).expanduser(),
            decoder=self.decoder,
            mask_identifiers=bool(self.mask_identifiers),
            context=create_training_context(self, checkpoint, callbacks, report_to),
            validation_texts=spool_validation_texts(validation_texts),
        )
        self.model_ = result.model
        self.tokenizer_ = result.tokenizer
        self.language_ = result.language
        self.num_skipped_ = result.num_skipped
        self.num_split_ = result.num_split
        self.num_passages_ = result.num_passages
        self.latent_use_ = result.latent_use
        self.losses_ = result.losses
        self.validation_history_ = result.validation_history
        self.best_step_ = result.best_step
        self.fingerprints_ = result.fingerprints
        self.adapters_ = result.adapters
        self.base_directory_ = result.base_directory
        self.card_ = CardInfo()
        for message in describe_collapsed_latents(self.latent_use_, has_topics=num_topics > 0):
            warnings.warn(message, CollapsedLatentWarning, stacklevel=2)
        return self

    def generate(
        self,
        n: int = 1,
        *,
        topic: Topic | None = None,
        like: str | None = None,
        tree: TopicModel | None = None,
        layer: int | None = None,
        strength: float = 1.0,
        prompt: str = "",
        seed: int | None = None,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
        avoid: Iterable[str] | None = None,
        keep_copies: bool = False,
    ) -> list[str]:
        """Sample texts. z_s is sampled from the prior, and so is z_t unless `topic` or `like` is given.

        Copies and near-copies of the training texts are replaced with new samples. A model from the Hub has no
        fingerprints with which to detect them, so it issues a warning unless `avoid` or `keep_copies` is given.

        Args:
            n: The number of texts.
            topic: The index of a topic, or a mixture `{index: weight}`.
            like: A reference text whose topic mixture is used instead of `topic`.
            tree: A fitted `TopicModel`. `topic` is then the index of one of its topics in `layer`.
            layer: The layer of `tree`. The default is the broadest.
            strength: The steering strength, in [-10, 10]. 0 ignores the topic, and a negative value steers away from
                it. Above 1, texts tend to repeat themselves.
            prompt: The start of every text.
            seed: The random seed. By default, each call returns different texts.
            temperature: The sampling temperature, or 0 for greedy decoding. The default is that of the preset.
            max_new_tokens: The maximum number of tokens after the prompt. The default is the maximum passage length.
            avoid: Texts that must not be copied, in addition to the training texts.
            keep_copies: Whether to keep copies and near-copies instead of replacing them.

        Returns:
            The `n` texts, including the prompt.

        Raises:
            InputError: If an argument is invalid, or if almost all samples are copies.
        """
        sampler = self.build_sampler(strength, prompt, temperature, max_new_tokens)
        if strength != 1 and topic is None and like is None:
            raise InputError(f"A `strength` of {sampler.strength} requires `topic` or `like`.")
        steering = self.build_steering(topic, like, tree, layer)
        n = validate_integer("n", n, 1, MAX_GENERATED_TEXTS)
        if not keep_copies and self.fingerprints_ is None and avoid is None:
            warnings.warn(f"{NO_FINGERPRINTS_CAUSE} The output may contain them.", stacklevel=2)
            keep_copies = True
        copy_filter = None if keep_copies else CopyFilter(self.tokenizer_, self.fingerprints_, avoid)
        return sample_new_texts(sampler, [steering], [n], seed, copy_filter, self.progress)[0]

    def build_sampler(
        self,
        strength: float = 1.0,
        prompt: str = "",
        temperature: float | None = None,
        max_new_tokens: int | None = None,
    ) -> TextSampler:
        """Validate the sampling options of `generate`, and return a sampler with them."""
        model, prompt = self._get_eval_model(), _validate_text("prompt", prompt)
        return TextSampler(model, self.tokenizer_, strength, prompt, temperature, max_new_tokens)

    def build_steering(
        self, topic: Topic | None, like: str | None = None, tree: TopicModel | None = None, layer: int | None = None
    ) -> Steering:
        """Validate the arguments of `generate` that select the topic, and return their steering."""
        if layer is not None and tree is None:
            raise InputError(f"A `layer` of {layer!r} requires `tree`.")
        if tree is not None and like is not None:
            raise InputError("`tree` and `like` are mutually exclusive.", "Pass only one.")
        if topic is not None and like is not None:
            raise InputError("`topic` and `like` are mutually exclusive.", "Pass only one.")
        if tree is not None:
            model, layer = self._get_eval_model(), -1 if layer is None else layer
            probability = FLUENT_KEYWORD_PROBABILITY if model.config.base_config else KEYWORD_PROBABILITY
            return build_node_steerings(model, self.vocabulary_, tree, layer, [topic], probability)[0]
        z_topic = self._compute_z_topic(topic, like)
        return lambda _: Conditions(z_topic)

    def rewrite(
        self,
        texts: Iterable[str],
        topic: Topic | None = None,
        direction: Direction | None = None,
        *,
        strength: float = 1.0,
    ) -> list[str]:
        """Move each text toward a topic or along a direction, by replacing, inserting and deleting single words.

        All other characters are copied. The result is deterministic. A text is unchanged if no edit is worth its cost.

        Args:
            texts: The texts to rewrite.
            topic: The index of a topic, or a mixture `{index: weight}`.
            direction: Instead of `topic`, the pair `(source_examples, target_examples)` of lists of texts, such as
                negative and positive reviews. It takes about 1,000 of each.
            strength: The weight of the target, in [0, 10]. A higher value edits more words, less fluently.

        Returns:
            One text for each of `texts`, in the same order.
        """
        model, strength = self._get_eval_model(), validate_number("strength", strength, 0, MAX_STRENGTH)
        if direction is None and (z_topic := self._compute_z_topic(topic, like=None)) is not None:
            target = build_topic_target(model, z_topic[0])
        elif topic is None and direction is not None:
            target = build_direction_target(model, self.tokenizer_, direction)
        else:
            raise InputError("`rewrite` requires exactly one of `topic` and `direction`.")
        return rewrite_texts(model, self.tokenizer_, validate_texts(texts), target, strength, self.progress)

    def interpolate(self, a: str, b: str, steps: int = 6) -> list[str]:
        """Decode evenly spaced points on the line between the latents of two texts, greedily.

        Args:
            a: The text at the start of the line.
            b: The text at the end of the line.
            steps: The number of points, including both ends.

        Returns:
            One text per point.
        """
        passages = self._encode_texts([_validate_text("a", a), _validate_text("b", b)])
        start, end = torch.from_numpy(self._compute_posterior_means(passages))
        weights = torch.linspace(0, 1, validate_integer("steps", steps, 2, MAX_GENERATED_TEXTS))
        return generate_greedily(self.model_, self.tokenizer_, start.lerp(end, weights[:, None]))

    @torch.no_grad()
    def traverse(
        self, dimension: int, values: Iterable[float], *, like: str | None = None, topic: Topic | None = None
    ) -> list[str]:
        """Decode one text, greedily, for each value of one dimension of z_s.

        Args:
            dimension: The index of the dimension.
            values: The values of that dimension. Its prior has a standard deviation of 1.
            like: A reference text that supplies z_t and the other dimensions of z_s, which are otherwise 0.
            topic: The topic or mixture that supplies z_t. Without `topic` or `like`, z_t is the mean of its prior.

        Returns:
            One text per value.
        """
        model = self._get_eval_model()
        num_topics, sequence_size = model.config.num_topics, model.config.sequence_size
        dimension = validate_integer("dimension", dimension, 0, sequence_size - 1)
        value_list = list(values) if isinstance(values, Iterable) else []
        if not value_list:
            raise InputError(f"`values` must be one or more finite numbers, such as [-3, 0, 3], got {values!r}.")
        value_list = [validate_number("values", value, -MAX_LATENT_VALUE, MAX_LATENT_VALUE) for value in value_list]
        z = torch.zeros(len(value_list), num_topics + sequence_size, device=model.device)
        if like is not None:
            z[:] = torch.from_numpy(self._compute_posterior_means(self._encode_texts([_validate_text("like", like)])))
        z[:, num_topics + dimension] = torch.tensor(value_list)
        z_topic = self._compute_z_topic(topic, like=None)
        if z_topic is not None:
            z[:, :num_topics] = z_topic
        elif like is None and model.topics is not None:
            z[:, :num_topics] = compute_dirichlet_mean(model.topics.compute_prior_concentration(z[:, num_topics:]))
        return generate_greedily(model, self.tokenizer_, z)

    def transform(self, texts: Iterable[str]) -> NDArray[np.float32]:
        """Return the topic proportions of `texts`, which are the posterior means of z_t.

        A `NoKnownWordsWarning` is issued if a text contains no topic word.

        Returns:
            An array of shape `(num_texts, num_topics)` whose rows sum to 1, or a data frame after `set_output`.
        """
        return self._format_output(self._infer_proportions(texts), texts, self.get_feature_names_out().tolist())

    def fit_transform(self, texts: Iterable[str], y: object = None) -> NDArray[np.float32]:
        """Fit the model to `texts` and return `transform(texts)`, iterating over `texts` only once. `y` is ignored."""
        text_list = validate_texts(texts)
        self.fit(text_list)
        return self._format_output(self._infer_proportions(text_list), texts, self.get_feature_names_out().tolist())

    def transform_with_mask(self, texts: Iterable[str], layer: int = 0) -> tuple[NDArray[np.float32], NDArray[np.bool]]:
        """Return the arrays of `transform` and `has_known_words`, tokenizing the texts once. `layer` is ignored."""
        passages = self._encode_texts(texts)
        has_known_words = self._find_passages_with_words(passages)
        return self._compute_posterior_means(passages)[:, : self.model_.config.num_topics].copy(), has_known_words

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        """Return the name `"0.topic"` of each column of `transform(texts)`. `input_features` is ignored."""
        self._check_fitted()
        return np.array([f"0.{topic}" for topic in range(self.model_.config.num_topics)], object)

    def latents(self, texts: Iterable[str]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the posterior means of both latents.

        Returns:
            z_t, of shape `(num_texts, num_topics)`, and z_s, of shape `(num_texts, sequence_size)`.
        """
        means = self._compute_posterior_means(self._encode_texts(texts))
        z_topic, z_sequence = np.hsplit(means, [self.model_.config.num_topics])
        return z_topic.copy(), z_sequence.copy()

    def has_known_words(self, texts: Iterable[str]) -> NDArray[np.bool]:
        """Return whether each text contains a word of `vocabulary_`, as an array of shape `(num_texts,)`."""
        return self._find_passages_with_words(self._encode_texts(texts))

    def perplexity(self, texts: Iterable[str], samples: int = 50, seed: int = 0) -> dict[str, float]:
        """Compute the perplexity per word, counting the whitespace-separated words and the end of each text.

        Args:
            texts: The texts to score. At least one must not be empty.
            samples: The number of posterior samples per passage. More samples tighten `importance_weighted`.
            seed: The random seed.

        Returns:
            A dictionary with these keys.

            - `importance_weighted`: An upper bound on the perplexity, which is comparable with other language models.
            - `elbo`: The looser upper bound from the ELBO.
            - `reconstruction`: The perplexity given latents that were inferred from the text. It is not a bound.
            - `kl_topic`, `kl_sequence`: The KL of z_t and of z_s, in nats per passage.
            - `mutual_information`, `mutual_information_topic`: The mutual information of the text with z_s and with
              z_t, in nats.
            - `active_units`: The number of dimensions of z_s whose posterior mean varies between texts.
            - `words`, `unknown_words`: The number of words that were counted, and the number of `<unk>` tokens.
        """
        model = self._get_eval_model()
        texts = validate_texts(texts)
        samples = validate_integer("samples", samples, 1)
        passages = split_passages(self.tokenizer_, encode_passages(self.tokenizer_, texts), model.config.passage_tokens)
        if not len(passages.token_ids):
            raise InputError("`texts` must contain at least one text that is not empty.")
        word_count = sum(len(text.split()) + 1 for text in prepare_texts(self.tokenizer_, texts))
        unknown_count = int((passages.token_ids == self.tokenizer_.get_vocab().get(UNKNOWN_TOKEN, -1)).sum())
        with fork_rng_if_seeded(seed, model.device):
            metrics = compute_perplexities(model, passages, word_count, samples)
            for name, value in compute_latent_metrics(model, passages).items():
                metrics.setdefault(name, value)  # the KL terms of all passages take precedence over the sample's
        return metrics | {"words": word_count, "unknown_words": unknown_count}

    @property
    def vocabulary_(self) -> list[str]:
        """The topic words, in the order of the columns of `topic_word()`."""
        topics = self._get_topic_component()
        return decode_topic_words(topics, self.tokenizer_)

    @torch.no_grad()
    def topic_word(self) -> NDArray[np.float32]:
        """Return the word probabilities of each topic, of shape `(num_topics, num_words)`. The rows sum to 1."""
        topics = self._get_topic_component()
        one_hot_mixtures = torch.eye(self.model_.config.num_topics, device=self.model_.device)
        return topics.compute_word_log_probs(one_hot_mixtures).exp().cpu().numpy()

    def topics(self, top_n: int = 10) -> list[list[str]]:
        """Return the `top_n` most relevant words of each topic. Words that are frequent in all topics rank lower."""
        probabilities, words = self.topic_word(), self.vocabulary_
        marginal_probabilities = self.shares() @ probabilities + 1e-30
        relevance = torch.from_numpy(probabilities / marginal_probabilities**RELEVANCE_EXPONENT)
        top_indices = relevance.topk(min(validate_integer("top_n", top_n, 1), len(words))).indices
        return [[words[index] for index in row] for row in top_indices.tolist()]

    def shares(self) -> NDArray[np.float32]:
        """Return the mean proportion of each topic in the training passages, of shape `(num_topics,)`."""
        return self._get_topic_component().shares.float().cpu().numpy().copy()

    def build_tree(self, top_n: int) -> TopicTree:
        """Return the topics as a tree of one layer, with `top_n` words each. It is empty if `num_topics` is 0."""
        topics = self._get_eval_model().topics
        if topics is None:
            return TopicTree([TopicLayer([], [])])
        return self._tree_cache.get_or_compute(
            topics.state_dict().values(),
            lambda: TopicTree([TopicLayer(self.shares().tolist(), self.topics(top_n))]),
            settings=(validate_integer("top_n", top_n, 1), self.tokenizer_),
        )

    @classmethod
    def from_components(
        cls, model: FetLmModel, tokenizer: TokenizersBackend, state: dict[str, Any], device: Any
    ) -> Self:
        """Wrap a model and its tokenizer. A fitted attribute that is missing from the saved `state` becomes None."""
        parameters = {name: state[name] for name in _SAVED_PARAMETERS if name in state}
        parameters["mask_identifiers"] = tokenizer.init_kwargs.get(MASKING_KEY, True)  # the default, if it is older
        generator = cls(model.config.num_topics, decoder=model.config.base_model, device=device, **parameters)
        generator.model_ = model
        generator.tokenizer_ = tokenizer
        for name in _SAVED_ATTRIBUTES:
            setattr(generator, name, state.get(name))
        return generator

    @cached_property
    def _tree_cache(self) -> WeightCache[TopicTree]:
        """A pipeline reads `tree_` on every call, and building it decodes the whole vocabulary."""
        return WeightCache()

    def _get_saved_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_SAVED_PARAMETERS, *_SAVED_ATTRIBUTES)}

    def _build_card_content(self, info: CardInfo) -> CardContent:
        content, config = super()._build_card_content(info), self.model_.config
        return replace(
            content,
            metrics={**(self.latent_use_ or {}), **content.metrics},
            samples=self._generate_card_samples(info.samples) if info.samples else (),
            base_model=(config.base_model, config.base_revision, config.base_license) if config.base_model else None,
        )

    def _generate_card_samples(self, sample_count: int) -> list[str]:
        """Return texts that are known not to be copies, or none. A lack of them must not prevent saving."""
        cause = NO_FINGERPRINTS_CAUSE
        if self.fingerprints_ is not None:
            try:
                return self.generate(sample_count, seed=0)
            except NoNewTextsError as error:
                cause = error.cause
        warnings.warn(f"{cause} The model card has no samples.", stacklevel=1)
        return []

    def _get_eval_model(self) -> FetLmModel:
        """Return `model_` in evaluation mode. Fine-tuning may have left it in training mode."""
        self._check_fitted()
        return self.model_.eval() if self.model_.training else self.model_

    def _get_topic_component(self) -> TopicComponent:
        topics = self._get_eval_model().topics
        if topics is None:
            raise InputError("This model has no topics.", "Train one with `num_topics` of at least 2.")
        return topics

    def _encode_texts(self, texts: Iterable[str]) -> Passages:
        self._check_fitted()
        return encode_passages(self.tokenizer_, validate_texts(texts))

    def _find_passages_with_words(self, passages: Passages) -> NDArray[np.bool]:
        topics = self._get_topic_component()
        cumulative_word_counts = np.append(0, (find_passage_words(topics, passages) < topics.bag_size).cumsum())
        return np.diff(cumulative_word_counts[passages.offsets]) > 0

    def _compute_posterior_means(self, passages: Passages) -> NDArray[np.float32]:
        return compute_posterior_means(self._get_eval_model(), passages)

    def _infer_proportions(self, texts: Iterable[str]) -> NDArray[np.float32]:
        """Return the result of `transform` as an array, regardless of `set_output`."""
        proportions, has_known_words = self.transform_with_mask(texts)
        warn_about_unknown_texts(has_known_words, "Their topic proportions are uninformative.")
        return proportions

    def _compute_z_topic(self, topic: Topic | None, like: str | None) -> Tensor | None:
        """Return the z_t of `like` or `topic`, of shape `(1, num_topics)`, or None if neither is given."""
        if like is not None:
            proportions = self._infer_proportions([_validate_text("like", like)])
            return self.model_.sharpen_topic_mixture(torch.from_numpy(proportions))
        try:
            return None if topic is None else self.model_.get_topic_mixture(topic)[None]
        except ValueError as error:
            raise InputError(str(error)) from None


def format_topics(generator: TopicGenerator, top_n: int = 7, samples: int = 0) -> str:
    """Format the topics of a generator, in descending order of prevalence.

    Args:
        generator: A fitted generator.
        top_n: The number of words per topic.
        samples: The number of generated texts to list below each topic.

    Returns:
        One line per topic with its index, prevalence and top words, each followed by its indented samples.
    """
    tree = generator.build_tree(top_n)
    sampled_topics = range(tree.layer_sizes[0]) if samples else ()
    texts_by_topic = {}
    for topic in sampled_topics:
        try:
            texts_by_topic[topic] = generator.generate(samples, topic=topic, seed=topic)
        except NoNewTextsError:
            texts_by_topic[topic] = ["(no samples: they were copies of training texts)"]
    return render_topic_list(tree, top_n, texts_by_topic)


def format_training_summary(generator: TopicGenerator) -> list[str]:
    """Return two lines about a fit: the passage counts, and the KL and mutual information of both latents."""
    metrics, max_length = generator.latent_use_, generator.model_.config.passage_tokens
    return [
        f"Passages: {generator.num_passages_:,}. Texts split for having over {max_length} tokens: "
        f"{generator.num_split_:,}. Empty texts, which were skipped: {generator.num_skipped_:,}.",
        f"KL in nats: z_t {metrics['kl_topic']:.1f}, z_s {metrics['kl_sequence']:.1f}. "
        f"Mutual information: z_t {metrics['mutual_information_topic']:.1f}, z_s {metrics['mutual_information']:.1f}.",
    ]


def _validate_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"`{name}` must be a single string, got {type(text).__name__}.")
    return validate_texts([text])[0]
