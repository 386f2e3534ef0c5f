"""FET-LM's text decoders: the paper's LSTM, and a pretrained causal language model.

Throughout, `z` is the concatenation of z_t and z_s, of shape `(batch_size, num_topics + sequence_size)`.
"""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GradientCheckpointingLayer,
)

from .configuration_fetlm import FetLmConfig
from .layers_topicvae import WeightCache, supports_dynamic_shapes
from .softmax_fetlm import Candidates, OutputLayer, get_level_slices, merge_levels, sample_candidates

TIED_EMBEDDING_RMS = 0.6
Z_SEQUENCE_SCALE = 0.1  # z_s starts as noise, which at full scale would dominate a pretrained model's embeddings.
CODE_FIELD_SUFFIXES = ("auto_map", "implementation", "quantization_config", "transformers_version")


@dataclass
class LstmState:
    """The recurrent state of an LSTM. Each field has one row per sequence."""

    hidden: Tensor
    cell: Tensor

    def reorder_cache(self, row_indices: Tensor) -> None:
        """Keep the rows `row_indices`, in that order."""
        vars(self).update({name: values.index_select(0, row_indices) for name, values in vars(self).items()})

    def copy_rows(self, row_indices: Tensor, source: LstmState, source_indices: Tensor) -> None:
        """Overwrite the rows `row_indices` with the rows `source_indices` of `source`."""
        for name, values in vars(self).items():
            values[row_indices] = getattr(source, name)[source_indices].to(values)

    def restore_padded_rows(self, previous: LstmState, attention_mask: Tensor) -> None:
        """Take the state from `previous` in the rows where `attention_mask`, of shape `(batch_size,)`, is 0."""
        is_token = attention_mask[:, None].bool()
        self.hidden, self.cell = self.hidden.where(is_token, previous.hidden), self.cell.where(is_token, previous.cell)


@dataclass
class CausalState:
    """The state of a pretrained decoder. Decoding updates `cache` in place, so a state can be used only once.

    Attributes:
        hidden: The last token's hidden state, of shape `(batch_size, hidden_size)`.
        cache: The base model's key-value cache.
        attention_mask: The mask of all tokens so far, or None if none of them is padding.
    """

    hidden: Tensor
    cache: Any
    attention_mask: Tensor | None

    def reorder_cache(self, row_indices: Tensor) -> None:
        """Keep the rows `row_indices`, in that order."""
        self.hidden = self.hidden[row_indices]
        self.cache.reorder_cache(row_indices)
        if self.attention_mask is not None:
            self.attention_mask = self.attention_mask[row_indices]


@dataclass
class FetLmCache:
    """What `FetLmModel.forward` needs to continue a batch of sequences. Each call updates it in place.

    Attributes:
        z: The latents that the sequences were decoded with.
        state: The decoder's state.
        length: The number of positions so far, including padding.
    """

    z: Tensor
    state: Any = None
    length: int = 0
    is_compileable = is_croppable = False  # `generate` reads these attributes.

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Return `length`. `generate` calls this method by name."""
        return self.length

    def reorder_cache(self, row_indices: Tensor) -> None:
        """Keep the rows `row_indices`, in that order. Beam search calls this method by name."""
        self.z = self.z[row_indices]
        self.state.reorder_cache(row_indices)


class DecoderOutput(NamedTuple):
    """The result of `Decoder.decode`.

    Attributes:
        hidden: The last layer's hidden states, of shape `(batch_size, sequence_length, hidden_size)`.
        state: The state after the last token, with `use_cache`.
        hidden_states: The input embeddings and each layer's output, with `output_hidden_states`.
        attentions: Each layer's attention weights, with `output_attentions`.
    """

    hidden: Tensor
    state: Any
    hidden_states: tuple[Tensor, ...] | None
    attentions: tuple[Tensor, ...] | None


def run_lstm(lstm: nn.LSTM, inputs: Tensor) -> Tensor:
    """Return the hidden states of `lstm`. Under autocast, oneDNN's LSTM fails on a CPU without native bfloat16."""
    if inputs.is_cpu and torch.is_autocast_enabled("cpu"):
        is_bfloat16 = torch.get_autocast_dtype("cpu") == torch.bfloat16
        if not (is_bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16")):
            with torch.autocast("cpu", enabled=False):
                return lstm(inputs.to(lstm.all_weights[0][0].dtype))[0]
    return lstm(inputs)[0]


def compute_right_padding_permutation(is_token: Tensor) -> Tensor:
    """Return the column indices that move the padding of each row to the right, with the shape of `is_token`."""
    return (~is_token).argsort(dim=1, stable=True)


class IncrementalDecoder(Protocol):
    """The methods of `Decoder` that sampling needs. A quantized decoder implements only these."""

    config: FetLmConfig

    def prefill(self, input_ids: Tensor, z: Tensor, attention_mask: Tensor | None = None) -> Any:
        """Return the state after the prompts `input_ids`."""

    def decode_step(self, token_ids: Tensor, z: Tensor, state: Any) -> Any:
        """Return the state after one more token per sequence."""

    def compute_output_features(self, hidden: Tensor, z: Tensor) -> Tensor:
        """Return the input of the output layer."""

    def compute_level_logits(self, features: Tensor, level: int) -> Tensor:
        """Return the logits of one level of the softmax."""


def compute_merged_logits(decoder: IncrementalDecoder, features: Tensor) -> Tensor:
    """Evaluate every level of the softmax on `features`, and return the logits of an equivalent single softmax."""
    num_levels = len(get_level_slices(decoder.config.common_tokens))
    return merge_levels(*(decoder.compute_level_logits(features, level) for level in range(num_levels)))


class Decoder(nn.Module, ABC):
    """Base class of the decoders, which implements the output layer.

    `forward(inputs_embeds, z)` maps right-padded embeddings to hidden states of shape
    `(batch_size, sequence_length, hidden_size)`.

    Attributes:
        embeddings: The input embeddings.
        topic_output: The map from z_t and the lexical dimensions of z_s to logits, if `config.topic_logits` is set.
        token_bias: The bias of the output layer.
    """

    embeddings: nn.Embedding
    topic_output: nn.Embedding | None
    token_bias: nn.Parameter

    def __init__(self, config: FetLmConfig) -> None:
        super().__init__()
        self.config = config

    @abstractmethod
    def decode(
        self,
        inputs_embeds: Tensor,
        z: Tensor,
        attention_mask: Tensor | None = None,
        state: Any = None,
        use_cache: bool = True,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> DecoderOutput:
        """Decode the result of `embed_tokens`, which may be padded on either side, continuing from `state`."""

    @abstractmethod
    def decode_step(self, token_ids: Tensor, z: Tensor, state: Any) -> Any:
        """Return the state after `token_ids`, of shape `(batch_size,)`."""

    @abstractmethod
    def project_hidden(self, hidden: Tensor) -> Tensor:
        """Map hidden states to the space of the output embeddings."""

    @abstractmethod
    def get_output_embedding_weight(self) -> Tensor:
        """Return the output embeddings, of shape `(vocab_size, output_size)`."""

    @abstractmethod
    def get_unigram_logits(self) -> Tensor:
        """Return each token's approximate log frequency, from which the sampled softmax draws its candidates."""

    def prefill(self, input_ids: Tensor, z: Tensor, attention_mask: Tensor | None = None) -> Any:
        """Return the state after the prompts `input_ids`, of shape `(batch_size, sequence_length)`."""
        return self.decode(self.embed_tokens(input_ids), z, attention_mask).state

    def embed_tokens(self, input_ids: Tensor) -> Tensor:
        """Return the decoder's input for `input_ids`."""
        return self.scale_embeddings(self.embeddings(input_ids))

    def scale_embeddings(self, inputs_embeds: Tensor) -> Tensor:
        """Convert rows of `embeddings` to the decoder's input."""
        return inputs_embeds

    def prepare_encoder_inputs(self, inputs_embeds: Tensor) -> Tensor:
        """Convert the decoder's input embeddings to the input of the sequence encoder."""
        return inputs_embeds

    def apply_linear(self, features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute a matrix product of the output layer."""
        return F.linear(features, weight, bias)

    def get_output_weights(self) -> list[Tensor]:
        """Return the column blocks of the output layer's weight: the output embeddings, then any topic weights."""
        if self.topic_output is None:
            return [self.get_output_embedding_weight()]
        return [self.get_output_embedding_weight(), self.topic_output.weight]

    def compute_output_features(self, hidden: Tensor, z: Tensor) -> Tensor:
        """Return the input of the output layer, whose columns match those of `get_output_weights`."""
        features = self.project_hidden(hidden)
        if self.topic_output is None:
            return features
        return torch.cat([features, z[:, : self.config.logit_latent_size].to(features.dtype)], dim=1)

    def compute_level_logits(self, features: Tensor, level: int) -> Tensor:
        """Return the logits of one level of the softmax, of shape `(num_positions, level_size)`."""
        # One product per block, because concatenating the blocks would copy them at every decoding step.
        rows, weight = get_level_slices(self.config.common_tokens)[level], self.get_output_embedding_weight()
        logits = self.apply_linear(features[:, : weight.shape[1]], weight[rows], self.token_bias[rows])
        if self.topic_output is not None:
            logits += self.apply_linear(features[:, weight.shape[1] :], self.topic_output.weight[rows])
        return logits

    def compute_logits(self, hidden: Tensor, z: Tensor) -> Tensor:
        """Return the next-token logits, of shape `(num_positions, vocab_size)`."""
        return compute_merged_logits(self, self.compute_output_features(hidden, z))

    def build_output_layer(self, hidden: Tensor, z: Tensor, target_ids: Tensor) -> OutputLayer:
        """Build the output layer for positions with known targets. Training on a CPU samples its candidates."""
        config, weights = self.config, self.get_output_weights()
        if self.training and config.sampled_tokens and supports_dynamic_shapes(z.device):
            proposal = (self.get_unigram_logits().detach().float() / 2).softmax(0)  # Square root of the frequency.
            inclusion_probs = config.sampled_tokens * proposal
            candidates, log_inclusion_probs = sample_candidates(inclusion_probs, target_ids, config.common_tokens)
            weights = [F.embedding(candidates.token_ids, weight) for weight in weights]
            bias = self.token_bias[candidates.token_ids] - log_inclusion_probs.to(self.token_bias)
        else:
            candidates = Candidates(torch.arange(config.vocab_size, device=z.device), target_ids, config.common_tokens)
            bias = self.token_bias
        features = self.compute_output_features(hidden, z)
        return OutputLayer(self.apply_linear, features, torch.cat(weights, dim=1).to(features.dtype), bias, candidates)


class LstmDecoder(Decoder):
    """The paper's decoder: an LSTM whose input at each step is the token's embedding, z_t and z_s.

    Attributes:
        narrow: The projection from `hidden_size` to `embedding_size`, if the output layer is tied.
        output: The output embeddings, unless they are tied to `embeddings`.
        quantization_cache: Holds the int8 copy of this decoder that `select_decoder` returns.
    """

    def __init__(self, config: FetLmConfig) -> None:
        super().__init__(config)
        input_size = config.embedding_size + config.num_topics + config.sequence_size
        self.embeddings = nn.Embedding(config.vocab_size, config.embedding_size)
        self.lstm = nn.LSTM(input_size, config.hidden_size, batch_first=True)
        self.narrow = nn.Linear(config.hidden_size, config.embedding_size) if config.tied_output else nn.Identity()
        self.output = None if config.tied_output else nn.Embedding(config.vocab_size, config.hidden_size)
        self.topic_output = nn.Embedding(config.vocab_size, config.logit_latent_size) if config.topic_logits else None
        self.token_bias = nn.Parameter(torch.empty(config.vocab_size))
        self.quantization_cache: WeightCache[IncrementalDecoder] = WeightCache()

    def scale_embeddings(self, inputs_embeds: Tensor) -> Tensor:
        """Rescale tied embeddings, because the noise of z_s would dominate them."""
        if self.output is not None:
            return inputs_embeds
        return TIED_EMBEDDING_RMS * F.rms_norm(inputs_embeds, inputs_embeds.shape[-1:])

    def forward(self, inputs_embeds: Tensor, z: Tensor) -> Tensor:
        """Return the hidden states h_i = Decoder(h_(i-1), x_(i-1), z) of right-padded sequences."""
        z = z[:, None].to(inputs_embeds).expand(-1, inputs_embeds.shape[1], -1)
        return run_lstm(self.lstm, torch.cat([inputs_embeds, z], dim=2))

    def decode(
        self,
        inputs_embeds: Tensor,
        z: Tensor,
        attention_mask: Tensor | None = None,
        state: LstmState | None = None,
        use_cache: bool = True,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> DecoderOutput:
        """Decode the embeddings. Padding leaves the state unchanged."""
        if output_attentions:
            raise ValueError("`output_attentions` requires a pretrained decoder, because the LSTM has no attention.")
        if use_cache:
            hidden, state = self._decode_stepwise(inputs_embeds, z, attention_mask, state)
        elif attention_mask is None:
            hidden = self(inputs_embeds, z)
        else:
            permutation = compute_right_padding_permutation(attention_mask.bool())[..., None]
            hidden = self(inputs_embeds.take_along_dim(permutation, dim=1), z)
            hidden = hidden.take_along_dim(permutation.argsort(dim=1), dim=1)
        return DecoderOutput(hidden, state, (inputs_embeds, hidden) if output_hidden_states else None, None)

    def decode_step(self, token_ids: Tensor, z: Tensor, state: LstmState) -> LstmState:
        """Return the state after `token_ids`."""
        return self._apply_cell(self.embed_tokens(token_ids), z, state)

    def _decode_stepwise(
        self, inputs_embeds: Tensor, z: Tensor, attention_mask: Tensor | None, state: LstmState | None
    ) -> tuple[Tensor, LstmState]:
        """Return the hidden states and the final state, which `nn.LSTM` cannot return for padded rows."""
        if state is None:
            state = LstmState(*self.token_bias.new_zeros(2, len(z), self.config.hidden_size))
        hidden_states = []
        for position, embeddings in enumerate(inputs_embeds.unbind(1)):
            previous, state = state, self._apply_cell(embeddings, z, state)
            if attention_mask is not None:
                state.restore_padded_rows(previous, attention_mask[:, position])
            hidden_states.append(state.hidden)
        return torch.stack(hidden_states, dim=1), state

    def _apply_cell(self, embeddings: Tensor, z: Tensor, state: LstmState) -> LstmState:
        inputs = torch.cat([embeddings, z.to(self.token_bias)], dim=1)
        # Calling `self.lstm` would repack its weights for each token.
        return LstmState(*torch.lstm_cell(inputs, (state.hidden, state.cell), *self.lstm.all_weights[0]))

    def project_hidden(self, hidden: Tensor) -> Tensor:
        """Map hidden states to the space of the output embeddings."""
        return self.narrow(hidden)

    def get_output_embedding_weight(self) -> Tensor:
        """Return the output embeddings."""
        return self.embeddings.weight if self.output is None else self.output.weight

    def get_unigram_logits(self) -> Tensor:
        """Return the output bias, which is initialized to the log frequencies."""
        return self.token_bias

    @torch.no_grad()
    def resize_vocabulary(self, vocab_size: int) -> None:
        """Truncate or extend the vocabulary. New tokens get the mean embeddings and the lowest bias."""
        for embedding in (self.embeddings, self.output, self.topic_output):
            if embedding is not None:
                weight = resize_rows(embedding.weight, vocab_size, embedding.weight.mean(0))
                embedding.weight = nn.Parameter(weight, embedding.weight.requires_grad)
                embedding.num_embeddings = vocab_size
        bias = resize_rows(self.token_bias, vocab_size, self.token_bias.min())
        self.token_bias = nn.Parameter(bias, self.token_bias.requires_grad)


def resize_rows(values: Tensor, row_count: int, fill_row: Tensor) -> Tensor:
    """Truncate `values` to `row_count` rows, or extend it with copies of `fill_row`."""
    return torch.cat([values[:row_count], fill_row.expand(max(0, row_count - len(values)), *values.shape[1:])])


def get_max_positions(base_model: Any) -> float:
    """Return the context length of a pretrained model, or infinity if it has no limit."""
    return getattr(base_model.config, "max_position_embeddings", None) or math.inf


def sanitize_base_config(config_dict: dict[str, Any]) -> dict[str, Any]:
    """Return a pretrained model's config without its local path and the fields that can name code to download."""
    return {
        name: sanitize_base_config(value) if isinstance(value, dict) else value
        for name, value in config_dict.items()
        if not (str(name).startswith("_") or str(name).endswith(CODE_FIELD_SUFFIXES))
    }


def build_base_config(config_dict: dict[str, Any]) -> Any:
    """Return the config of a pretrained decoder from its sanitized fields.

    Raises:
        ValueError: If transformers implements no decoder-only causal language model of that `model_type`.
    """
    model_type = config_dict.get("model_type")
    if model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"The base model's architecture {model_type!r} is not part of the installed transformers, and code from a "
            "base model's repository is never run."
        )
    config = AutoConfig.for_model(**sanitize_base_config(config_dict))
    if config.is_encoder_decoder or isinstance(config, FetLmConfig) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"The base model's architecture {model_type!r} is not a decoder-only causal language model.")
    return config


class CausalDecoder(Decoder):
    """A pretrained causal language model, conditioned by adding a linear map of `z` to each input embedding.

    Args:
        config: The configuration of the FET-LM.
        base: The pretrained model. By default, a randomly initialized one is built from `config.base_config`.
        attn_implementation: The attention implementation of that new model, or None for its default.

    Attributes:
        conditioning: The linear map of `z`.
        log_frequencies: Each token's log frequency, averaged over the corpus and the base model's predictions.
    """

    log_frequencies: Tensor

    def __init__(self, config: FetLmConfig, base: Any = None, attn_implementation: str | None = None) -> None:
        super().__init__(config)
        if base is None and config.base_weights_omitted:
            raise ValueError(
                f"This adapter-only checkpoint lacks the weights of its base model, {config.base_model}. Load it with "
                "`topicvae.TopicGenerator.from_pretrained`, whose `save_pretrained` then writes a merged checkpoint "
                "for the Auto classes and pipelines."
            )
        if base is None:
            base = AutoModelForCausalLM.from_config(
                build_base_config(config.base_config or {}),
                dtype=torch.get_default_dtype(),
                attn_implementation=attn_implementation,
            )
        self.base = base.eval()
        self.conditioning = nn.Linear(config.num_topics + config.sequence_size, config.embedding_size)
        self.topic_output = nn.Embedding(config.vocab_size, config.logit_latent_size) if config.topic_logits else None
        self.token_bias = nn.Parameter(torch.empty(config.vocab_size))
        self.register_buffer("log_frequencies", torch.empty(config.vocab_size))
        # A base model silently ignores a cache that is passed under a name that it does not declare.
        parameters = inspect.signature(base.base_model.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. The base model's dropout stays off: adapters do not need it, and it is slow."""
        super().train(mode)
        self.base.eval()
        return self

    @property
    def embeddings(self) -> nn.Embedding:  # type: ignore[override]
        """The base model's input embeddings."""
        return self.base.get_input_embeddings()

    def prepare_encoder_inputs(self, inputs_embeds: Tensor) -> Tensor:
        """Normalize the pretrained embeddings, which are too small for a new LSTM to distinguish texts by."""
        return F.rms_norm(inputs_embeds, inputs_embeds.shape[-1:])

    def forward(self, inputs_embeds: Tensor, z: Tensor) -> Tensor:
        """Return the last layer's hidden states of right-padded sequences."""
        return self._run_base(inputs_embeds, z, use_cache=False).last_hidden_state

    def decode(
        self,
        inputs_embeds: Tensor,
        z: Tensor,
        attention_mask: Tensor | None = None,
        state: CausalState | None = None,
        use_cache: bool = True,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> DecoderOutput:
        """Decode the embeddings. Padding is masked, and does not count toward the positions."""
        batch_size, length, _ = inputs_embeds.shape
        cache, full_mask = (None, None) if state is None else (state.cache, state.attention_mask)
        inputs = {
            self._cache_name: cache,
            "output_hidden_states": output_hidden_states,
            "output_attentions": output_attentions,
        }
        last_token_positions: Tensor | int = -1
        if full_mask is not None or (attention_mask is not None and not attention_mask.all()):
            new_mask = z.new_ones(batch_size, length).long() if attention_mask is None else attention_mask.long()
            if full_mask is None:
                full_mask = new_mask.new_ones(batch_size, 0 if cache is None else cache.get_seq_length())
            full_mask = torch.cat([full_mask, new_mask], dim=1)
            inputs |= {"attention_mask": full_mask, "position_ids": (full_mask.cumsum(1) - 1).clamp(min=0)[:, -length:]}
            last_token_positions = new_mask.cumsum(1).argmax(1)
        output = self._run_base(inputs_embeds, z, use_cache, **inputs)
        hidden = output.last_hidden_state
        if use_cache:
            rows = torch.arange(batch_size, device=hidden.device)
            state = CausalState(hidden[rows, last_token_positions], output[self._cache_name], full_mask)
        return DecoderOutput(hidden, state, output.get("hidden_states"), output.get("attentions"))

    def decode_step(self, token_ids: Tensor, z: Tensor, state: CausalState) -> CausalState:
        """Return the state after `token_ids`."""
        return self.decode(self.embed_tokens(token_ids[:, None]), z, state=state).state

    def project_hidden(self, hidden: Tensor) -> Tensor:
        """Apply the base model's logit scale."""
        return (hidden * self.config.base_logit_scale).to(self.token_bias)

    def get_output_embedding_weight(self) -> Tensor:
        """Return the base model's output embeddings."""
        return self.base.get_output_embeddings().weight

    def get_unigram_logits(self) -> Tensor:
        """Return `log_frequencies`."""
        return self.log_frequencies

    def apply_linear(self, features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute the product without autocast. GPT-2's logits are near -100, where bfloat16 has a spacing of 0.5."""
        with torch.autocast(features.device.type, enabled=False):
            return F.linear(features, weight, bias)

    def _run_base(self, inputs_embeds: Tensor, z: Tensor, use_cache: bool, **inputs: Any) -> Any:
        """Run the base model without its output layer."""
        if self.training:
            # A layer checkpoints its activations only in training mode, and then discards the cache.
            for module in self.base.modules():
                if isinstance(module, GradientCheckpointingLayer):
                    module.training = module.gradient_checkpointing and not use_cache
        inputs_embeds = self._add_conditioning(inputs_embeds, z)
        return self.base.base_model(inputs_embeds=inputs_embeds, use_cache=use_cache, **inputs)

    def _add_conditioning(self, inputs_embeds: Tensor, z: Tensor) -> Tensor:
        z_topic, z_sequence = z.to(self.token_bias).tensor_split([self.config.num_topics], dim=1)
        offset = self.conditioning(torch.cat([z_topic, Z_SEQUENCE_SCALE * z_sequence], dim=1))
        return inputs_embeds + offset[:, None].to(inputs_embeds)
