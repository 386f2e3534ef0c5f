"""The settings of `TopicGenerator`, and the presets that supply their values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from ...models.configuration_fetlm import FetLmConfig
from ...text.passages import Passages
from ...training.data import count_batches_per_epoch
from ...training.schedule import LoopSettings
from ...validation import validate_integer, validate_number
from ..settings import build_configs, get_setting_types, validate_preset

MIN_STEPS = 200
MAX_PAPER_STEPS = 160_000  # 80 epochs of 2,000 steps, each about one pass over the paper's corpora
COMMON_TOKENS = 2048
LEXICAL_FRACTION = 0.75


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    """The settings of tokenization and sampling. The defaults are those of the paper.

    Args:
        max_words: The maximum number of frequent words that are encoded as a single token.
        lowercase: Whether to lowercase the texts.
        spell: Whether to encode the other words as subwords, and never generate `<unk>`. Otherwise they become `<unk>`.
        passage_tokens: The maximum number of tokens in a passage. Longer texts are split.
        temperature: The default sampling temperature.
        min_p: Sampling excludes the tokens whose probability is below this fraction of the most probable token's.
    """

    max_words: int = 40_000
    lowercase: bool = True
    spell: bool = False
    passage_tokens: int = FetLmConfig.passage_tokens
    temperature: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        validate_integer("max_words", self.max_words, 1)
        validate_integer("passage_tokens", self.passage_tokens, 2)
        validate_number("temperature", self.temperature, 0, include_minimum=False)
        validate_number("min_p", self.min_p, 0, 1, include_maximum=False)


@dataclass(frozen=True, kw_only=True)
class FetLmTraining(LoopSettings):
    """The training settings of FET-LM, in addition to those of `LoopSettings`. The defaults are those of the paper.

    Args:
        window: The number of steps whose losses are averaged for early stopping. The default disables early stopping,
            because losses are not comparable under a cyclical KL weight.
        kl_cycles: The number of times that the KL weight rises from 0 to 1. With 0, the weight is always 1.
        kl_ramp: The fraction of a cycle during which the KL weight rises.
        discriminator_interval: The number of steps between evaluations of the discriminator loss.
        topic_rate: The learning rate multiplier of the topic component and the token bias.
        neighbour_start: Whether to initialize the token embeddings from token co-occurrence in the corpus.
        adapter_rank: The rank of the LoRA adapters of a pretrained decoder.
        gradient_checkpointing: Whether a pretrained decoder recomputes its activations in the backward pass, which
            saves memory and costs time. None does so for a batch whose activations would take over half of the
            device's memory that the weights leave.
    """

    window: int = 1 << 62
    kl_cycles: float = 4
    kl_ramp: float = 0.5
    discriminator_interval: int = 1
    topic_rate: float = 1.0
    neighbour_start: bool = False
    adapter_rank: int = 16
    gradient_checkpointing: bool | None = field(default=None, repr=False)  # it may change when a run resumes

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_number("kl_cycles", self.kl_cycles, 0)
        validate_number("kl_ramp", self.kl_ramp, 0, 1, include_minimum=False)
        validate_integer("discriminator_interval", self.discriminator_interval, 1)
        validate_number("topic_rate", self.topic_rate, 0)
        validate_integer("adapter_rank", self.adapter_rank, 1)

    def compute_kl_weight(self, step: int) -> float:
        """Return the weight of both KL terms at `step`, which counts from 0."""
        if not self.kl_cycles:
            return 1.0
        cycle_progress = (step * self.kl_cycles / self.max_steps) % 1
        return min(1.0, cycle_progress / self.kl_ramp)


# The values that differ from the defaults of `TextSettings`, `FetLmConfig` and `FetLmTraining`. "pretrained" is not a
# preset: it overrides "default" when the decoder is pretrained.
CONSTANT_SETTINGS: dict[str, dict[str, Any]] = {
    "default": {
        "max_words": 16_000,
        "lowercase": False,
        "spell": True,
        "passage_tokens": 128,
        "temperature": 0.9,
        "embedding_size": 256,
        "encoder_size": 64,
        "hidden_size": 384,
        "topic_hidden_size": 128,
        "topic_encoder": "lsa",
        "prior_concentration": 2.0,
        "tied_output": True,
        "topic_logits": True,
        "dropout": 0.25,
        "sampled_tokens": 1500,
        "free_nats": 3.0,
        "information_weight": 0.2,
        "bag_weight": 0.3,
        "discriminator_loss": "cross_entropy",
        "discriminator_weight": 10.0,
        "discriminator_interval": 8,
        "discriminator_texts": 16,
        "gumbel_temperature": 0.5,
        "steering_power": 2.0,
        "steering_gain": 1.25,
        "learning_rate": 4e-3,
        "topic_rate": 0.1,
        "neighbour_start": True,
        "betas": (0.9, 0.99),
        "weight_decay": 0.1,
        "decoupled": True,
        "max_grad_norm": 25.0,
        "warmup": 30,
        "cooldown": 0.6,
        "kl_cycles": 0,
    },
    "pretrained": {
        "temperature": 0.85,
        "topic_hidden_size": 64,
        "steering_power": 1.0,
        "steering_gain": 2.5,
        "reuse_penalty": 2.5,
        "dropout": 0.0,
        "information_weight": 1.0,
        "sampled_tokens": 4000,
        "discriminator_interval": 16,
        "discriminator_texts": 8,
        "learning_rate": 2e-3,
        "topic_rate": 0.2,
        "neighbour_start": False,
        "weight_decay": 0.0,
        "warmup": 10,
    },
    "paper": {
        "shared_embeddings": True,
        "sampled_tokens": 1500,
        "batch_size": 32,
        "learning_rate": 1e-4,
        "weight_decay": 1e-5,
        "max_grad_norm": 5.0,
    },
}

# A description of each value that depends on the corpus, for the settings reference. `resolve_preset` sets
# `common_tokens` and `lexical_size`, and `compute_adaptive_settings` returns the others.
ADAPTIVE_SETTINGS = {
    "default": {
        "batch_size": "About 1,280 tokens, but at most the larger of 8 passages and 1% of the corpus.",
        "max_steps": "10 epochs or 12 million tokens, whichever is less, but at least 1 epoch and 200 steps.",
        "common_tokens": "2,048 for an LSTM decoder with more than 4,096 tokens, otherwise 0.",
        "lexical_size": "Three quarters of `sequence_size` for an LSTM decoder, otherwise 0.",
    },
    "pretrained": {
        "batch_size": "About 640 tokens, but at most the larger of 8 passages and 1% of the corpus.",
        "max_steps": "2 epochs or 500,000 tokens, whichever is less, but at least 200 steps.",
    },
    "paper": {"max_steps": "80 epochs, but at least 200 and at most 160,000 steps."},
}


def compute_adaptive_settings(name: str, passages: Passages) -> dict[str, Any]:
    """Return the settings that depend on the size of the corpus, for the entry `name` of `ADAPTIVE_SETTINGS`."""
    if name == "paper":
        steps_per_epoch = count_batches_per_epoch(len(passages), CONSTANT_SETTINGS["paper"]["batch_size"])
        return {"max_steps": min(max(80 * steps_per_epoch, MIN_STEPS), MAX_PAPER_STEPS)}
    if name == "pretrained":  # such a decoder needs far fewer tokens, and each costs far more
        return _compute_budget(passages, batch_tokens=640, max_tokens=500_000, min_epochs=0, max_epochs=2)
    return _compute_budget(passages, batch_tokens=1280, max_tokens=12_000_000, min_epochs=1, max_epochs=10)


def _compute_budget(
    passages: Passages, batch_tokens: int, max_tokens: int, min_epochs: int, max_epochs: int
) -> dict[str, int]:
    """Return `batch_size` and `max_steps`. `min_epochs` takes precedence over `max_tokens`."""
    token_count = len(passages.token_ids) + len(passages)  # with one EOS token per passage
    max_batch_size = max(8, len(passages) / 100)
    batch_size = max(2, round(min(batch_tokens * len(passages) / token_count, max_batch_size)))
    epochs = max(min_epochs, min(max_epochs, max_tokens / token_count))
    step_count = round(epochs * count_batches_per_epoch(len(passages), batch_size))
    return {"batch_size": batch_size, "max_steps": max(step_count, MIN_STEPS)}


def _compute_preset_settings(name: str, passages: Passages) -> dict[str, Any]:
    return CONSTANT_SETTINGS[name] | compute_adaptive_settings(name, passages)


PRESETS: dict[str, Callable[[Passages], dict[str, Any]]] = {
    name: partial(_compute_preset_settings, name) for name in ("default", "paper")
}
_TEXT_SETTING_NAMES = {setting.name for setting in fields(TextSettings)}


def resolve_text_settings(preset: str, overrides: Mapping[str, Any], is_pretrained: bool) -> TextSettings:
    """Return the settings that are required before the corpus is tokenized.

    Raises:
        InputError: If `preset` or a key of `overrides` is unknown, or if a text setting is invalid.
    """
    validate_preset(preset, PRESETS, overrides, get_setting_types(FetLmConfig, FetLmTraining, TextSettings))
    settings = dict(CONSTANT_SETTINGS[preset])
    if preset == "default" and is_pretrained:
        settings |= CONSTANT_SETTINGS["pretrained"]
    settings.update(overrides)
    return TextSettings(**{name: value for name, value in settings.items() if name in _TEXT_SETTING_NAMES})


def resolve_preset(
    preset: str, overrides: Mapping[str, Any], passages: Passages, **config_fields: Any
) -> tuple[FetLmConfig, FetLmTraining]:
    """Return the model configuration and the training settings for a tokenized corpus.

    Args:
        preset: A key of `PRESETS`.
        overrides: Settings that replace those of the preset. Text settings are ignored.
        passages: The training passages.
        **config_fields: The fields of `FetLmConfig` that the corpus, the tokenizer and the base model determine.

    Raises:
        InputError: If a setting is invalid.
    """
    settings = PRESETS[preset](passages)
    if preset == "default" and "base_config" in config_fields:
        settings |= _compute_preset_settings("pretrained", passages)
    elif preset == "default":
        settings["lexical_size"] = int(LEXICAL_FRACTION * overrides.get("sequence_size", FetLmConfig.sequence_size))
        if config_fields["vocab_size"] > 2 * COMMON_TOKENS:  # otherwise, a two-level softmax saves no time
            settings["common_tokens"] = COMMON_TOKENS
    settings.update(overrides)
    settings = {name: value for name, value in settings.items() if name not in _TEXT_SETTING_NAMES}
    return build_configs(FetLmConfig, FetLmTraining, settings, **config_fields)
