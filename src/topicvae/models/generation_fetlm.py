"""FET-LM's `generate`, which adds conditioning on topics and latents to that of transformers."""

import math
from collections.abc import Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, distributed
from torch.nn import functional as F
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
    MaxLengthCriteria,
    MinPLogitsWarper,
    StoppingCriteriaList,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
)

from .configuration_fetlm import FetLmConfig
from .decoder_fetlm import Decoder, FetLmCache
from .quantization_fetlm import select_decoder
from .sampling_fetlm import SamplingOptions, add_frequency_penalties_, sample_tokens

MAX_STRENGTH = 10

# Options of `generate` that need the loop of transformers, but that add no logits processor or stopping criterion
# by which `_sample_fast` could detect them.
STANDARD_LOOP_OPTIONS = (
    "custom_generate",
    "prefill_chunk_size",
    "return_dict_in_generate",
    "stop_strings",
    "streamer",
    "synced_gpus",
    "token_healing",
)
# Options of `generate` that roll the cache back or replace it, which `FetLmCache` does not support.
UNSUPPORTED_OPTIONS = (
    "assistant_early_exit",
    "assistant_model",
    "cache_implementation",
    "is_assistant",
    "prompt_lookup_num_tokens",
)
# The arguments of `forward` among those of a decoding step. `generate` also passes on others, such as `tokenizer`.
STEP_ARGUMENTS = (
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "cache",
    "past_key_values",
    "use_cache",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
)

type Topic = int | Mapping[int, float]


class TopicPrior(Protocol):
    """The members of `TopicComponent` that generation uses."""

    bag_size: int
    mixtures: Tensor
    shares: Tensor

    def get_token_words(self) -> Tensor:
        """Return the word that each token is or starts, or `bag_size`."""

    def sample_prior(self, z_sequence: Tensor) -> Tensor:
        """Sample z_t from p(z_t | z_s)."""


class ExpandedLatent(NamedTuple):
    """A latent that already has a row for each beam or returned sequence.

    `GenerationMixin.generate` repeats the rows of each argument that is a bare tensor.
    """

    values: Tensor


class FrequencyPenaltyLogitsProcessor(LogitsProcessor):
    """Add `penalties[token]` to a token's score for each time that it occurs after the prompt."""

    def __init__(self, penalties: Tensor, prompt_length: int) -> None:
        self.penalties, self.prompt_length = penalties, prompt_length

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        """Return the penalized scores."""
        return add_frequency_penalties_(scores.clone(), input_ids[:, self.prompt_length :], self.penalties)


def validate_strength(strength: float, error_class: type[ValueError] = ValueError) -> None:
    """Raise `error_class` unless `strength` is a number in [-MAX_STRENGTH, MAX_STRENGTH]."""
    if not (isinstance(strength, Real) and abs(strength) <= MAX_STRENGTH):
        raise error_class(f"`strength` must be a number in [-{MAX_STRENGTH}, {MAX_STRENGTH}], got {strength!r}.")


def expand_latent(name: str, latent: Tensor, batch_size: int, latent_size: int) -> Tensor:
    """Expand `latent` to `(batch_size, latent_size)`. Raise `ValueError` unless it has that shape or a single row."""
    if latent.shape not in ((1, latent_size), (batch_size, latent_size)):
        raise ValueError(
            f"`{name}` must have the shape (1, {latent_size}), or ({batch_size}, {latent_size}) with a row for "
            f"each input, got {tuple(latent.shape)}."
        )
    return latent.expand(batch_size, latent_size)


class FetLmGenerationMixin(GenerationMixin):
    """Text generation and topic steering for `FetLmModel`."""

    config: FetLmConfig
    decoder: Decoder
    topics: TopicPrior | None
    device: torch.device

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: LogitsProcessorList | None = None,
        stopping_criteria: StoppingCriteriaList | None = None,
        *,
        topic: Any = None,
        z_topic: Tensor | None = None,
        z_sequence: Tensor | None = None,
        strength: float = 1,
        quantize: bool = True,
        **kwargs: Any,
    ) -> Any:
        """Generate token sequences, optionally conditioned on a topic or on latents.

        `topic`, `z_topic` and `z_sequence` each hold one value for all prompts, or one value per prompt. A latent
        that is not given is sampled from the prior for each returned sequence. The beams of a prompt share theirs.
        With a `cache` from an earlier call, the sequences keep the latents that are not given.

        Args:
            inputs: The prompts, of shape `(batch_size, prompt_length)`. By default, each is the start token alone.
            generation_config: As in `GenerationMixin.generate`.
            logits_processor: As in `GenerationMixin.generate`.
            stopping_criteria: As in `GenerationMixin.generate`.
            topic: A topic index or `{index: weight}`, or a list or tensor of them.
            z_topic: The topic latent, of shape `(1, num_topics)` or `(batch_size, num_topics)`, instead of `topic`.
            z_sequence: The sequence latent, of shape `(1, sequence_size)` or `(batch_size, sequence_size)`.
            strength: The steering strength. See `apply_steering_strength`.
            quantize: Whether plain sampling may run an LSTM decoder with int8 matrix products. See `select_decoder`.
            **kwargs: The other arguments of `GenerationMixin.generate`.

        Returns:
            The prompts followed by the new tokens, or a `ModelOutput` if `return_dict_in_generate` is set.

        Raises:
            ValueError: If a topic, a latent or `strength` is invalid, if both `topic` and `z_topic` are given, or
                for assisted generation or another `cache_implementation`.
        """

        def get_option(name: str) -> Any:
            values = kwargs.get(name), getattr(generation_config, name, None)
            return next((value for value in values if value is not None), getattr(self.generation_config, name, None))

        for name in UNSUPPORTED_OPTIONS:
            if get_option(name) and get_option(name) != "dynamic":
                raise ValueError(f"FET-LM does not support `{name}`, because it has its own cache. Remove that option.")
        if topic is not None:
            if z_topic is not None:
                raise ValueError("`topic` and `z_topic` are mutually exclusive. Give one of them.")
            z_topic = self._stack_topic_mixtures(topic)
        if inputs is None:
            inputs = kwargs.pop("input_ids", None)
        if inputs is None and kwargs.get("inputs_embeds") is not None:
            inputs = kwargs["inputs_embeds"].new_empty(len(kwargs["inputs_embeds"]), 0, dtype=torch.long)
        if inputs is None:
            batch_size = max((len(latent) for latent in (z_topic, z_sequence) if latent is not None), default=1)
            inputs = torch.full((batch_size, 1), get_option("bos_token_id"), device=self.device)

        num_beams = get_option("num_beams") or 1
        draws_per_prompt = 1 if num_beams > 1 else get_option("num_return_sequences") or 1
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        cached_z_topic = None
        if isinstance(cache, FetLmCache):
            z_sequence = cache.z[:, self.config.num_topics :] if z_sequence is None else z_sequence
            cached_z_topic = cache.z[:, : self.config.num_topics] if z_topic is None else None
        z_topic, z_sequence = self.sample_latents(len(inputs), z_topic, z_sequence, draws_per_prompt)
        z_topic = self.apply_steering_strength(z_topic, strength) if cached_z_topic is None else cached_z_topic
        kwargs["z_topic"] = ExpandedLatent(z_topic.repeat_interleave(num_beams, dim=0))
        kwargs["z_sequence"] = ExpandedLatent(z_sequence.repeat_interleave(num_beams, dim=0))

        processors = LogitsProcessorList(logits_processor or [])
        penalties = self.get_frequency_penalties()
        if penalties is not None:
            processors.insert(0, FrequencyPenaltyLogitsProcessor(penalties, prompt_length=inputs.shape[1]))

        generate: Any = super().generate
        arguments = inputs, generation_config, processors, stopping_criteria
        # The processes of a sharded model must make the same number of calls, which only the standard loop ensures.
        is_distributed = distributed.is_available() and distributed.is_initialized()
        if get_option("do_sample") and not is_distributed and not any(map(get_option, STANDARD_LOOP_OPTIONS)):
            output_ids = generate(*arguments, **kwargs | {"custom_generate": partial(_sample_fast, quantize=quantize)})
            if output_ids is not None:
                return output_ids
        return generate(*arguments, **kwargs)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        z_topic: ExpandedLatent,
        z_sequence: ExpandedLatent,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Return the arguments of `forward` for one step."""
        prepare_inputs: Any = super().prepare_inputs_for_generation
        model_inputs = prepare_inputs(input_ids, inputs_embeds=inputs_embeds, **kwargs)
        model_inputs = {name: model_inputs[name] for name in STEP_ARGUMENTS if name in model_inputs}
        return model_inputs | {"z_topic": z_topic.values, "z_sequence": z_sequence.values}

    @torch.no_grad()
    def sample_latents(
        self, batch_size: int, z_topic: Tensor | None = None, z_sequence: Tensor | None = None, num_draws: int = 1
    ) -> tuple[Tensor, Tensor]:
        """Sample the latents that are not given from the prior, and repeat those that are.

        Args:
            batch_size: The number of inputs.
            z_topic: The topic latent, of shape `(1, num_topics)` or `(batch_size, num_topics)`.
            z_sequence: The sequence latent, of shape `(1, sequence_size)` or `(batch_size, sequence_size)`.
            num_draws: The number of consecutive rows to return for each input.

        Returns:
            z_t and z_s, each with `batch_size * num_draws` rows.

        Raises:
            ValueError: If a latent has the wrong shape or is not finite, or if `z_topic` has a negative entry.
        """
        config = self.config
        if z_sequence is None:
            z_sequence = torch.randn(batch_size * num_draws, config.sequence_size, device=self.device)
        else:
            z_sequence = self._validate_latent("z_sequence", z_sequence, batch_size, config.sequence_size)
            z_sequence = z_sequence.repeat_interleave(num_draws, dim=0)
        if z_topic is None:
            return z_sequence[:, :0] if self.topics is None else self.topics.sample_prior(z_sequence), z_sequence
        z_topic = self._validate_latent("z_topic", z_topic, batch_size, config.num_topics)
        if (z_topic < 0).any():
            raise ValueError(f"`z_topic` must be non-negative, got an entry of {float(z_topic.min()):g}.")
        return z_topic.repeat_interleave(num_draws, dim=0), z_sequence

    def get_topic_mixture(self, topic: Topic) -> Tensor:
        """Return the z_t that generates text on `topic`, of shape `(num_topics,)`.

        Args:
            topic: A topic index, or `{index: weight}` for a mixture of topics.

        Raises:
            ValueError: If the model has no topics, or if an index or a weight is invalid.
        """
        if self.topics is None:
            raise ValueError("This model has no topics. Train one with `num_topics` of 2 or more.")
        num_topics = self.config.num_topics
        weights = torch.zeros(num_topics, dtype=torch.float64)
        for index, weight in topic.items() if isinstance(topic, Mapping) else [(topic, 1)]:
            if not isinstance(index, Integral) or isinstance(index, bool) or not 0 <= int(index) < num_topics:
                raise ValueError(f"There is no topic {index!r}. Use an index from 0 to {num_topics - 1}.")
            if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
                raise ValueError(f"The weight of topic {index} must be a finite, non-negative number, got {weight!r}.")
            weights[int(index)] = float(weight)
        if not weights.any():
            raise ValueError(f"`topic` must have at least one weight above zero, got {topic!r}.")
        mixtures = self.sharpen_topic_mixture(self.topics.mixtures.float())
        return (weights / weights.sum()).to(mixtures) @ mixtures

    def sharpen_topic_mixture(self, z_topic: Tensor) -> Tensor:
        """Raise each row of `z_topic` to `config.steering_power`, and scale it to sum to `config.steering_gain`.

        A posterior mean gives the other topics so much weight that text generated from it drifts off topic.
        """
        return self.config.steering_gain * F.normalize(z_topic**self.config.steering_power, p=1, dim=1)

    def apply_steering_strength(self, z_topic: Tensor, strength: float) -> Tensor:
        """Interpolate linearly between the corpus's mean z_t (`strength=0`) and each row of `z_topic` (`strength=1`).

        A `strength` above 1 exaggerates the topic, and a negative one steers away from it.
        """
        validate_strength(strength)
        if strength == 1 or self.topics is None:
            return z_topic
        corpus_mean = self.topics.shares.to(z_topic) * z_topic.sum(1, keepdim=True)
        return corpus_mean.lerp(z_topic, float(strength))

    def get_frequency_penalties(self) -> Tensor | None:
        """Return what each occurrence of a token adds to its logit, of shape `(vocab_size,)`, or None if it is off.

        z_t favors a topic's words equally after they have been generated, so texts would otherwise repeat them.
        """
        if self.topics is None or not self.config.reuse_penalty:
            return None
        is_topic_word = self.topics.get_token_words() < self.topics.bag_size
        return -float(self.config.reuse_penalty) * is_topic_word

    def _stack_topic_mixtures(self, topic: Any) -> Tensor:
        """Convert the `topic` argument of `generate` to z_t, with one row per topic."""
        topic = topic.tolist() if hasattr(topic, "tolist") else topic
        topics = topic if isinstance(topic, list | tuple) and topic else [topic]
        return torch.stack([self.get_topic_mixture(item) for item in topics])

    def _validate_latent(self, name: str, latent: Tensor, batch_size: int, latent_size: int) -> Tensor:
        """Return `latent` as a float32 tensor of shape `(batch_size, latent_size)` on the model's device."""
        latent = torch.as_tensor(latent, dtype=torch.float32, device=self.device)
        latent = expand_latent(name, latent, batch_size, latent_size)
        if not latent.isfinite().all():
            raise ValueError(f"`{name}` must be finite, got NaN or infinity.")
        return latent


def _sample_fast(
    model: Any,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    quantize: bool,
    **model_kwargs: Any,
) -> Tensor | None:
    """Run `sample_tokens` as a `custom_generate` function. Return None if it does not implement the request."""
    config = model.config
    # The processors that `sample_tokens` implements, in the order in which transformers applies them.
    supported_types = [
        SuppressTokensLogitsProcessor,
        FrequencyPenaltyLogitsProcessor,
        TemperatureLogitsWarper,
        MinPLogitsWarper,
    ]
    processor_by_type = {type(processor): processor for processor in logits_processor}
    supported_processors = [processor_by_type.get(processor_type) for processor_type in supported_types]
    max_new_tokens = (stopping_criteria.max_length or 0) - input_ids.shape[1]
    if not (
        generation_config.get_generation_mode() == "sample"
        and list(logits_processor) == [processor for processor in supported_processors if processor is not None]
        and [type(criterion) for criterion in stopping_criteria] == [MaxLengthCriteria, EosTokenCriteria]
        and stopping_criteria[1].eos_token_id.tolist() == [config.eos_token_id]
        and generation_config.pad_token_id == config.pad_token_id
        and generation_config.use_cache
        and max_new_tokens > 0
        and not any(isinstance(value, FetLmCache) for value in model_kwargs.values())
    ):
        return None

    suppress_processor, penalty_processor, temperature_warper, min_p_warper = supported_processors
    vocab_size = config.vocab_size
    suppress_tokens = suppress_processor.suppress_tokens.tolist() if suppress_processor else []
    options = SamplingOptions(
        max_new_tokens,
        temperature=temperature_warper.temperature if temperature_warper else 1.0,
        min_p=min_p_warper.min_p if min_p_warper else 0.0,
        suppress_tokens=[token_id for token_id in suppress_tokens if 0 <= token_id < vocab_size],
        frequency_penalties=penalty_processor.penalties if penalty_processor else None,
    )
    decoder = model.decoder
    if quantize and model_kwargs.get("inputs_embeds") is None:
        decoder = select_decoder(decoder, options.temperature)
    if decoder is model.decoder:
        model_inputs = model.prepare_inputs_for_generation(input_ids, is_first_iteration=True, **model_kwargs)
        cache = model(**model_inputs, skip_logits=True, return_dict=True).cache
        z, state = cache.z, cache.state
    else:
        z = torch.cat([model_kwargs["z_topic"].values, model_kwargs["z_sequence"].values], dim=1)
        state = decoder.prefill(input_ids, z, model_kwargs.get("attention_mask"))
    new_ids, _ = sample_tokens(decoder, z, state, options)
    return torch.cat([input_ids, new_ids], dim=1)
