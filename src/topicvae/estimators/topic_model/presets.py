"""The training settings of dc-ETM, its two presets, and the choice of layer sizes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ...errors import InputError
from ...models.configuration_dcetm import DcEtmConfig
from ...training.data import count_batches_per_epoch
from ...training.schedule import LoopSettings
from ...validation import MAX_TOPICS, validate_number
from ..settings import build_configs, get_setting_types

MAX_AUTO_FINEST_TOPICS = 256
MIN_TEXTS_PER_CLUSTER = 30
# From these sizes, products of the word and topic embeddings would take much of a training step.
MIN_FROZEN_TOPIC_COUNT, MIN_FROZEN_VOCAB_SIZE = 200, 10_000
BATCH_SIZE = 1024
# On a large corpus, fewer and larger batches reach the same loss with fewer passes over the topic-word matrices.
LARGE_CORPUS_SIZE, LARGE_CORPUS_BATCH_SIZE, LARGE_CORPUS_STEP_COUNT = 40_000, 2048, 70
SHORT_TEXT_LENGTH = 30  # a corpus has short texts if the median text has fewer terms than this


@dataclass(frozen=True, kw_only=True)
class DcEtmTraining(LoopSettings):
    """The settings of the training loop, and those that are specific to dc-ETM.

    The defaults disable all of them.

    Args:
        warm_start: Whether to initialize the topics from clusters of documents. Requires `encoder="lsa"`.
        tree_start: Whether to initialize the topic embeddings as a random tree, and every topic near the word
            frequencies of the corpus. `warm_start` takes precedence.
        kl_warmup: The fraction of `max_steps` over which the weight of the KL divergences rises linearly from 0 to
            `kl_weight`.
        stepwise_updates: Whether a step updates the encoder and then the decoder on each layer's action value in turn,
            as in the authors' code. It then takes two forward passes per layer. Requires `objective="policy"`.
        smoothing_steps: How often the warm start averages each document's features with those of its nearest
            neighbors before it clusters them.
        sharpness: The inverse temperature on the similarity of a document to a cluster, which gives the initial
            logits of the encoder.
        cluster_weight: The weight, per token of a mean text, of a cross-entropy term that trains the encoder to
            predict the clusters of the warm start.
        label_weight: The weight of that term for a text that has a label or seed words.
        encoder_rate: The factor on `learning_rate` for the encoder.
        topic_rate: The factor on `learning_rate` for the topic embeddings.
        freeze_identity: Whether the topic embeddings stay fixed if the warm start sets them to the identity matrix. The
            word embeddings are then the logits of the topics.
        bias_rate: The factor on `learning_rate` for the biases of the decoder.
        overlap: The weight of the penalty on top words that are shared by topics in one layer.
        coherence: The weight of the reward for top words that co-occur in documents.
        length_cap: The maximum document length, as a multiple of the median. The counts of a longer document are
            scaled down to it. None sets no maximum.
        separate_twins: Whether to deduplicate topics after training, so that no two in a layer have the same top words.
        half_tables: Whether to round the matrices that have one row per word to float16 after training. This halves
            the size of the saved weights.
    """

    warm_start: bool = False
    tree_start: bool = False
    kl_warmup: float = 0.0
    stepwise_updates: bool = False
    smoothing_steps: int = 0
    sharpness: float = 5.0
    cluster_weight: float = 0.0
    label_weight: float = 50.0
    encoder_rate: float = 1.0
    topic_rate: float = 1.0
    freeze_identity: bool = False
    bias_rate: float = 1.0
    overlap: float = 0.0
    coherence: float = 0.0
    length_cap: float | None = None
    separate_twins: bool = False
    half_tables: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_number("kl_warmup", self.kl_warmup, 0, 1)


SETTING_TYPES = get_setting_types(DcEtmConfig, DcEtmTraining)

# For each preset, the values that replace the defaults of `DcEtmConfig` and `DcEtmTraining` on every corpus.
CONSTANT_SETTINGS: dict[str, dict[str, Any]] = {
    "default": {
        "encoder": "lsa",
        "feature_noise": 0.6,
        "word_dropout": 0.4,
        "biases": True,
        "word_floor": 0.03,
        "branch_weight": 0.1,
        "kl_weight": 0.015,
        "warm_start": True,
        "coherence": 1.0,
        "length_cap": 20.0,
        "separate_twins": True,
        "half_tables": True,
        "learning_rate": 0.25,
        "encoder_rate": 0.012,
        "topic_rate": 0.02,
        "bias_rate": 0.04,
        "betas": (0.8, 0.99),
        "cooldown": 0.5,
        "window": 10,
    },
    # The paper's model. The settings from `tree_start` on differ from the authors' code.
    "paper": {
        "draws": 50,
        "batch_size": 200,
        "max_grad_norm": 100.0,
        "patience": None,
        "tree_start": True,
        "kl_warmup": 0.8,
        "kl_weight": 0.4,
        "word_dropout": 0.2,
        "length_cap": 15.0,
        "learning_rate": 0.03,
        "encoder_rate": 0.1,
        "topic_rate": 0.1,
        "betas": (0.9, 0.99),
        "cooldown": 0.5,
    },
}

# The settings for four regimes:
# 0. Short texts. Their words are weak evidence, so their topics must follow from their meaning and their neighbors.
# 1. Longer texts.
# 2. Longer texts with more than √n topics, which are fitted mainly as mixtures.
# 3. The same with so few texts per topic that their clusters are unreliable.
_REGIME_SETTINGS = {
    "embedding_weight": (2.2, 0.6, 0.4, 0.3),
    "smoothing_steps": (4, 3, 2, 0),
    "sharpness": (12.0, 9.0, 6.0, 5.0),
    "cluster_weight": (3.0, 1.0, 0.08, 0.0),
    "refine_power": (0.4, 0.7, 0.7, 0.7),
}

_SHORT_TEXTS = f"a median text of fewer than {SHORT_TEXT_LENGTH} terms"
# For each preset, a description of the values that its function in `PRESETS` computes from the corpus.
ADAPTIVE_SETTINGS: dict[str, dict[str, str]] = {
    "default": {
        "embedding_size": "The number of topics in all layers.",
        "hidden_size": f"128, or 32 for {_SHORT_TEXTS} with static embeddings, unless there are labels or seed words.",
        "refine_steps": "4, or 1 where the default `hidden_size` is 32.",
        "feature_size": f"128. For {_SHORT_TEXTS}, 48 with pretrained embeddings and 64 without.",
        **{
            name: f"{short:g} for {_SHORT_TEXTS}. Otherwise {long:g}, or {mixture:g} with more than √n finest topics "
            f"for n texts, and then {sparse:g} below {MIN_TEXTS_PER_CLUSTER} texts per topic."
            for name, (short, long, mixture, sparse) in _REGIME_SETTINGS.items()
        },
        "rarity_power": "0.3, or 0 below 5,000 documents.",
        "overlap": "0.68, or 1.0 below 2,000 documents.",
        "freeze_identity": f"Whether there are at least {MIN_FROZEN_TOPIC_COUNT} topics in all layers, and at least "
        f"{MIN_FROZEN_VOCAB_SIZE:,} terms.",
        "batch_size": f"{BATCH_SIZE:,}, or {LARGE_CORPUS_BATCH_SIZE:,} from {LARGE_CORPUS_SIZE:,} documents.",
        "max_steps": f"3 epochs, but at least 70 steps, or 45 for {_SHORT_TEXTS}. {LARGE_CORPUS_STEP_COUNT} steps from "
        f"{LARGE_CORPUS_SIZE:,} documents.",
    },
    "paper": {
        "max_steps": "16 epochs, but at least 1,500 steps.",
        "window": "1 epoch, but at least 50 steps.",
    },
}


@dataclass(frozen=True, kw_only=True)
class CorpusStatistics:
    """The properties of a training corpus on which the presets depend.

    Attributes:
        document_count: The number of texts that contain a known word.
        median_length: The median number of terms in those texts, counting repeats.
        vocab_size: The number of terms.
        has_embeddings: Whether the texts have pretrained embeddings.
        leaf_count: The number of finest topics, before labels change it.
        has_static_embeddings: Whether the model computes those embeddings from token vectors.
        is_supervised: Whether labels or seed words define topics, which need not follow the embeddings.
    """

    document_count: int
    median_length: float
    vocab_size: int
    has_embeddings: bool
    leaf_count: int
    has_static_embeddings: bool = False
    is_supervised: bool = False


def _compute_default_settings(corpus: CorpusStatistics, layer_sizes: Sequence[int]) -> dict[str, Any]:
    is_short = corpus.median_length < SHORT_TEXT_LENGTH
    if corpus.document_count >= LARGE_CORPUS_SIZE:
        batch_size, step_count = LARGE_CORPUS_BATCH_SIZE, LARGE_CORPUS_STEP_COUNT
    else:
        batch_size = BATCH_SIZE
        step_count = max(45 if is_short else 70, 3 * count_batches_per_epoch(corpus.document_count, batch_size))
    # The embedding of a short text nearly determines its topic. A static one leaves inference as the main cost.
    has_light_encoder = is_short and corpus.has_static_embeddings and not corpus.is_supervised
    if is_short:
        regime = 0
    elif corpus.leaf_count**2 <= corpus.document_count:
        regime = 1
    else:
        regime = 2 if corpus.document_count >= MIN_TEXTS_PER_CLUSTER * corpus.leaf_count else 3
    return {
        "embedding_size": sum(layer_sizes),
        "hidden_size": 32 if has_light_encoder else 128,
        "refine_steps": 1 if has_light_encoder else 4,
        "feature_size": (48 if corpus.has_embeddings else 64) if is_short else 128,
        **{name: values[regime] for name, values in _REGIME_SETTINGS.items()},
        # A small corpus estimates the topics of rare words poorly.
        "rarity_power": 0.3 if corpus.document_count >= 5000 else 0.0,
        # On a small corpus, a stronger penalty costs little perplexity.
        "overlap": 0.68 if corpus.document_count >= 2000 else 1.0,
        "freeze_identity": sum(layer_sizes) >= MIN_FROZEN_TOPIC_COUNT and corpus.vocab_size >= MIN_FROZEN_VOCAB_SIZE,
        "batch_size": batch_size,
        "max_steps": step_count,
    }


def _compute_paper_settings(corpus: CorpusStatistics, layer_sizes: Sequence[int]) -> dict[str, Any]:
    steps_per_epoch = count_batches_per_epoch(corpus.document_count, CONSTANT_SETTINGS["paper"]["batch_size"])
    return {"max_steps": max(16 * steps_per_epoch, 1500), "window": max(steps_per_epoch, 50)}


PRESETS = {"default": _compute_default_settings, "paper": _compute_paper_settings}


def get_preset_encoder(preset: str, overrides: Mapping[str, Any]) -> object:
    """Return the `encoder` setting, which does not depend on the corpus."""
    return (CONSTANT_SETTINGS[preset] | dict(overrides)).get("encoder", DcEtmConfig.encoder)


def resolve_preset(
    preset: str,
    overrides: Mapping[str, Any],
    corpus: CorpusStatistics,
    layer_sizes: list[int],
    derived_fields: Mapping[str, Any],
) -> tuple[DcEtmConfig, DcEtmTraining]:
    """Build the model config and the training settings of a preset for one corpus.

    Args:
        preset: A key of `PRESETS`.
        overrides: Settings that replace the values of the preset.
        corpus: The statistics of the training corpus.
        layer_sizes: The number of topics in each layer, finest first.
        derived_fields: The fields of the config that describe the tokenizer and the embeddings.

    Raises:
        InputError: If a setting has an invalid value.
    """
    settings = CONSTANT_SETTINGS[preset] | PRESETS[preset](corpus, layer_sizes) | dict(overrides)
    return build_configs(DcEtmConfig, DcEtmTraining, settings, num_topics=layer_sizes, **derived_fields)


def choose_leaf_count(distinct_text_count: int, vocab_size: int, median_length: float) -> int:
    """Return the size of the finest layer for `num_topics="auto"`.

    It grows with the square root of the corpus size, up to one topic per five terms. A small corpus gets one
    topic per five texts, up to 8. Long texts get half as many topics: they mix subjects, so finer clusters of them
    differ mainly in style.
    """
    factor = 0.7 if median_length < SHORT_TEXT_LENGTH else 0.35
    size = max(round(factor * math.sqrt(distinct_text_count)), min(distinct_text_count // 5, 8))
    return max(2, min(size, vocab_size // 5, MAX_AUTO_FINEST_TOPICS))


def validate_layer_sizes(num_topics: Any) -> list[int] | None:
    """Return the `num_topics` parameter as a list of layer sizes, or None for `"auto"`.

    Raises:
        InputError: If the sizes are not positive integers in descending order, or their sum exceeds `MAX_TOPICS`.
    """
    if isinstance(num_topics, str) and num_topics == "auto":
        return None
    sizes = list(num_topics) if isinstance(num_topics, Iterable) else [num_topics]
    if not sizes or not all(isinstance(size, Integral) and int(size) >= 1 for size in sizes):
        raise InputError(
            f'`num_topics` must be "auto", a positive integer or a list such as [64, 16], got {num_topics!r}.'
        )
    sizes = [int(size) for size in sizes]
    descending_sizes = sorted(sizes, reverse=True)
    if sizes != descending_sizes:
        raise InputError(f"`num_topics` must list the layers finest first, got {sizes}.", f"Use {descending_sizes}.")
    if sum(sizes) > MAX_TOPICS:
        raise InputError(f"`num_topics` must sum to at most {MAX_TOPICS:,}, got {sum(sizes):,}.")
    return sizes
