"""Generate texts from the latents of FET-LM, by sampling or by greedy decoding."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import batched, groupby

import torch
from torch import Tensor
from transformers import TokenizersBackend

from ...errors import InputError
from ...models.decoder_fetlm import CausalDecoder, get_max_positions
from ...models.generation_fetlm import MAX_STRENGTH
from ...models.modeling_fetlm import FetLmModel
from ...models.quantization_fetlm import select_decoder
from ...models.sampling_fetlm import MAX_ACTIVE_SEQUENCES, Keywords, SamplingOptions, sample_tokens
from ...training.runtime import fork_seeded_rng
from ...validation import MAX_SEED, validate_integer, validate_number
from .steering import Steering
from .tokenization import encode_passages, keeps_line_breaks

MAX_GENERATED_TEXTS = 1_000_000
MAX_NEW_TOKENS = 10_000
MAX_PROMPT_TOKENS = 10_000
LSTM_BATCH_SIZE = 4096
MAX_CAUSAL_BATCH_SIZE = 128
MAX_CACHED_TOKENS = 16_384  # in the key-value cache of a pretrained decoder, over all texts of a batch


class TextSampler:
    """Samples texts for one prompt and set of options, which `TopicGenerator.generate` describes.

    Raises:
        InputError: If `strength`, `temperature` or `max_new_tokens` is invalid, or if `prompt` is too long.
    """

    def __init__(
        self,
        model: FetLmModel,
        tokenizer: TokenizersBackend,
        strength: float,
        prompt: str,
        temperature: float | None,
        max_new_tokens: int | None,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.strength = validate_number("strength", strength, -MAX_STRENGTH, MAX_STRENGTH)
        self.prompt = prompt.rstrip()
        self.prompt_ids: list[int] = encode_passages(tokenizer, [self.prompt]).token_ids.tolist()
        defaults = model.generation_config
        self.options = SamplingOptions(
            max_new_tokens=_resolve_max_new_tokens(model, len(self.prompt_ids), max_new_tokens),
            temperature=defaults.temperature if temperature is None else validate_number("temperature", temperature, 0),
            min_p=defaults.min_p or 0.0,
            suppress_tokens=defaults.suppress_tokens or (),
            allow_empty=False,
            frequency_penalties=model.get_frequency_penalties(),
        )

    @torch.inference_mode()
    def sample(self, steerings: Sequence[Steering], advance_progress: Callable[[int], object]) -> list[str]:
        """Sample one text for each of `steerings`, in shared batches."""
        model = self.model
        decoder = select_decoder(model.decoder, self.options.temperature)
        input_ids = torch.tensor([[model.config.bos_token_id, *self.prompt_ids]], device=model.device)
        max_batch_size = _compute_batch_size(model, len(self.prompt_ids) + self.options.max_new_tokens)
        texts: list[str] = []
        for batch in batched(steerings, max_batch_size):
            z, keywords = self._sample_conditions(batch)
            options = self.options._replace(keywords=keywords)
            state = decoder.prefill(input_ids.expand(len(z), -1), z)
            texts += self._decode(*sample_tokens(decoder, z, state, options, advance_progress=advance_progress))
        return texts

    def _sample_conditions(self, steerings: Sequence[Steering]) -> tuple[Tensor, Keywords | None]:
        """Return z and the keywords of one text per steering. Either all of `steerings` have keywords, or none."""
        latents, keywords = [], []
        for steering, items in groupby(steerings):
            conditions = steering(text_count := len(list(items)))
            z_topic, z_sequence = self.model.sample_latents(text_count, conditions.z_topic)
            latents.append(torch.cat([self.model.apply_steering_strength(z_topic, self.strength), z_sequence], dim=1))
            keywords += [conditions.keywords] if conditions.keywords else []
        if not keywords:
            return torch.cat(latents), None
        token_ids, boosts = map(torch.cat, zip(*keywords, strict=True))
        return torch.cat(latents), Keywords(token_ids, self.strength * boosts)

    def _decode(self, token_ids: Tensor, lengths: Tensor) -> list[str]:
        backend = self.tokenizer.backend_tokenizer
        rows = zip(token_ids.tolist(), lengths.tolist(), strict=True)
        texts = backend.decode_batch([self.prompt_ids + row[:length] for row, length in rows])
        if not self.prompt:
            return _strip_texts(self.tokenizer, texts)
        # The decoded prompt may be lowercased or contain <unk>, so the original replaces it.
        decoded_prompt_length = len(backend.decode(self.prompt_ids))
        texts = [self.prompt + text[decoded_prompt_length:] for text in texts]
        return [text.rstrip() for text in texts] if keeps_line_breaks(self.tokenizer) else texts


def generate_greedily(model: FetLmModel, tokenizer: TokenizersBackend, z: Tensor) -> list[str]:
    """Generate one text for each row of `z`, the concatenation of z_t and z_s, by greedy decoding."""
    batch_size = min(MAX_ACTIVE_SEQUENCES, _compute_batch_size(model, model.config.passage_tokens))
    texts = []
    for batch in z.to(model.device).split(batch_size):
        z_topic, z_sequence = batch.tensor_split([model.config.num_topics], dim=1)
        # Greedy decoding would loop if trigrams could repeat.
        token_ids = model.generate(
            z_sequence=z_sequence, z_topic=z_topic, do_sample=False, no_repeat_ngram_size=3, min_new_tokens=1
        )
        texts += _strip_texts(tokenizer, tokenizer.backend_tokenizer.decode_batch(token_ids.tolist()))
    return texts


def _strip_texts(tokenizer: TokenizersBackend, texts: list[str]) -> list[str]:
    """Remove the space that `tokenizer` prepends. If it keeps line breaks, remove all surrounding whitespace."""
    return [text.strip() for text in texts] if keeps_line_breaks(tokenizer) else [text.lstrip(" ") for text in texts]


def fork_rng_if_seeded(seed: int | None, device: torch.device) -> AbstractContextManager[None]:
    """Validate `seed` and return `fork_seeded_rng(seed, device)`, or a null context if `seed` is None."""
    return nullcontext() if seed is None else fork_seeded_rng(validate_integer("seed", seed, 0, MAX_SEED), device)


def _resolve_max_new_tokens(model: FetLmModel, prompt_length: int, max_new_tokens: int | None) -> int:
    """Validate `max_new_tokens`. Its default is the passage length, limited to the positions after the prompt."""
    if max_new_tokens is not None:
        max_new_tokens = validate_integer("max_new_tokens", max_new_tokens, 1, MAX_NEW_TOKENS)
    if prompt_length > MAX_PROMPT_TOKENS:
        raise InputError(f"`prompt` must have at most {MAX_PROMPT_TOKENS:,} tokens, got {prompt_length:,}.")
    max_positions = get_max_positions(model.decoder.base) if isinstance(model.decoder, CausalDecoder) else math.inf
    if prompt_length + (max_new_tokens or 1) > max_positions:
        raise InputError(
            f"The base model has {max_positions:,} positions, but the prompt has {prompt_length:,} tokens and "
            f"{max_new_tokens or 1:,} more are required.",
            "Shorten {prompt}, or lower {max_new_tokens}.",
            prompt="`prompt`",
            max_new_tokens="`max_new_tokens`",
        )
    return max_new_tokens or int(min(model.config.passage_tokens, max_positions - prompt_length))


def _compute_batch_size(model: FetLmModel, sequence_length: int) -> int:
    if isinstance(model.decoder, CausalDecoder):
        return min(max(1, MAX_CACHED_TOKENS // sequence_length), MAX_CAUSAL_BATCH_SIZE)
    return LSTM_BATCH_SIZE
