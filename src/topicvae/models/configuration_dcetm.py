"""The configuration of dc-ETM."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from .configuration_utils_topicvae import (
    MAX_SIZE,
    validate_config_fields,
    validate_nested_counts,
    validate_weights_file,
)
from .tree_dcetm import EditedTree

FORMAT_VERSION = 3
MAX_FORMAT_VERSION = 4  # Written only for a model that needs it, so that older releases can load the others.
MAX_LAYER_COUNT = 32

_FIELD_CHOICES = {
    "variant": ("alpha", "beta"),
    "likelihood": ("whole", "split"),
    "objective": ("policy", "elbo"),
    "encoder": ("counts", "lsa"),
    "shape_head": ("direct", "reciprocal"),
}
_POSITIVE_FIELDS = (
    "vocab_size",
    "embedding_size",
    "hidden_size",
    "feature_size",
    "prior_shape",
    "draws",
    "refine_prior",
    "refine_power",
    "embedding_weight",
)
_NON_NEGATIVE_FIELDS = (
    "kl_weight",
    "refine_steps",
    "branch_weight",
    "feature_noise",
    "rarity_power",
    "pretrained_size",
    "token_count",
    "phrase_count",
    "mask_count",
    "prototype_count",
)
_FIELD_MAXIMA = {"refine_steps": 1000, "draws": 1000}  # The weights do not constrain these.


@strict
class DcEtmConfig(PreTrainedConfig):
    """The architecture and the objective of a `DcEtmModel`.

    The defaults are dc-ETM-beta with policy gradient (Li et al., 2022). docs/dcetm.md has the equations, and lists
    the fields that the presets of `TopicModel` change.

    Args:
        vocab_size: The number of terms. They are the first tokens of the tokenizer, and the unknown token follows them.
        num_topics: The number of topics in each layer, finest first.
        embedding_size: The dimension of the word and topic embeddings.
        hidden_size: The dimension of the encoder's hidden states.
        variant: How an upper topic is projected to the vocabulary: "alpha" multiplies the topic matrices of the layers
            below it (Eq. 2), and "beta" uses its embedding (Eq. 3).
        skip_connections: Whether every layer generates words. With False, which is SawETM, only layer 0 does, and
            `variant` has no effect.
        likelihood: With "whole", every layer reconstructs the whole document. With "split", the counts are divided
            among the layers (Eq. 4).
        objective: "policy" for the policy gradient objective (Eq. 16), or "elbo" (Eq. 11).
        discount: The discount factor of the policy gradient objective (Eq. 15), in [0, 1].
        prior_shape: The shape r of the top layer's Gamma prior.
        kl_weight: The weight of the KL divergences in the objective.
        draws: The number of samples that are averaged to give theta in training. Above 1, the objective is not a
            bound on the likelihood.
        untied_embeddings: Whether the variant "beta" has a second set of word and topic embeddings for the topic-word
            matrices above layer 0, as in the authors' code. Requires `encoder="counts"`.
        learn_layer_weights: Whether the layer weights alpha are also learned with `likelihood="whole"`. They are then
            fitted to the likelihood of Eq. 1, and affect only `generate`.
        shape_head: With "direct", the encoder predicts the Weibull shape k. With "reciprocal", it predicts 1 / k, as in
            the authors' code.
        post_norm: Whether each block of the encoder has two layers and normalizes its residual sum, as in the authors'
            code. Otherwise, it has one layer and normalizes that layer's output. Requires `encoder="counts"`.
        encoder: With "counts", the encoder's input is the raw counts. With "lsa", it is a fixed low-rank projection
            of the document's distinct words, and the encoder predicts proportions of the document's length.
        feature_size: The dimension of the "lsa" features.
        feature_noise: The root mean square norm of the noise that training adds to the "lsa" features, whose norm is 1.
        word_dropout: The probability that training drops a word from the encoder's input, in [0, 1).
        embedding_weight: The norm of the pretrained document embedding in the encoder's input, relative to that of the
            "lsa" features.
        biases: Whether the decoder has a bias for each word and for each pair of a child and a parent topic.
        word_floor: The weight of a uniform distribution over the words that is mixed into every topic, in [0, 1).
        refine_steps: The number of EM steps that fit the encoder's proportions to a document at inference.
        refine_prior: The weight of the encoder's proportions as a prior in the EM steps, as a number of words.
        refine_power: The exponent that is applied to the encoder's proportions before the EM steps. Values below 1
            flatten them.
        rarity_power: With the "lsa" encoder, the EM steps weight each word by its idf to this power.
        branch_weight: The pseudo-counts that each EM step adds to a document's most probable paths through the
            tree, as a fraction of the document's length.
        pretrained_size: The dimension of the pretrained document embeddings, or 0 if the encoder reads none.
        embedding_model: The name of the model that those embeddings come from, or None if they were precomputed.
        static_embeddings: Whether the model stores a vector for each token, and pools the embeddings from them.
        token_count: The number of tokens that `DcEtmPreprocessor` maps to terms, or 0 if each token is its own term.
        phrase_count: The number of word sequences that it merges into terms.
        mask_count: The number of boilerplate clauses and stop words that it removes.
        prototype_count: The number of centroids that outlier detection compares a document with, or 0 for none.
        parents: For each layer except the top, the parent of each topic. With None, they follow from the weights.
        edits: The merges, splits, moves and deletions that are applied to the network's outputs, oldest first.
        topic_ids: For each layer, the index of each of the network's topics in the edited tree. With None, its own.
        topic_names: The names that the user assigned, with keys of the form "layer.topic".
        topic_phrases: The candidates for each topic's default name, best first, with the same keys.
        topic_titles: The names that a language model wrote, with the same keys.
        topic_descriptions: The one-line descriptions that a language model wrote, with the same keys.
        stop_word_digests: Hashes of the user's stop words, with which `partial_fit` keeps excluding them.
        vocabulary_digest: A hash of the training vocabulary, which detects a mismatched tokenizer.
        format_version: The version of the saved format.

    Raises:
        ValueError: If a field is out of range, or `format_version` is newer than this release supports.

    Example:
        >>> config = DcEtmConfig(vocab_size=5000, num_topics=[64, 16], variant="alpha")
    """

    model_type = "dcetm"
    keys_to_ignore_at_inference = ["hidden_states", "reconstruction", "kl", "tables", "is_deleted"]  # noqa: RUF012

    vocab_size: int = 2000
    num_topics: list[int] | tuple[int, ...] = (256, 128, 64, 32, 16)
    embedding_size: int = 100
    hidden_size: int = 256
    variant: str = "beta"
    skip_connections: bool = True
    likelihood: str = "whole"
    objective: str = "policy"
    discount: float | int = 0.98
    prior_shape: float | int = 0.1
    kl_weight: float | int = 1.0
    draws: int = 1
    untied_embeddings: bool = False
    learn_layer_weights: bool = False
    shape_head: str = "direct"
    post_norm: bool = False
    encoder: str = "counts"
    feature_size: int = 128
    feature_noise: float | int = 0.0
    word_dropout: float | int = 0.0
    embedding_weight: float | int = 1.0
    biases: bool = False
    word_floor: float | int = 0.0
    refine_steps: int = 0
    refine_prior: float | int = 10.0
    refine_power: float | int = 1.0
    rarity_power: float | int = 0.0
    branch_weight: float | int = 0.0
    pretrained_size: int = 0
    embedding_model: str | None = None
    static_embeddings: bool = False
    token_count: int = 0
    phrase_count: int = 0
    mask_count: int = 0
    prototype_count: int = 0
    parents: list[list[int]] | None = None
    edits: list[dict[str, Any]] | None = None
    topic_ids: list[list[int]] | None = None
    topic_names: dict[str, str] | None = None
    topic_phrases: dict[str, list[str]] | None = None
    topic_titles: dict[str, str] | None = None
    topic_descriptions: dict[str, str] | None = None
    stop_word_digests: list[str] | None = None
    vocabulary_digest: str | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        validate_config_fields(
            self, MAX_FORMAT_VERSION, _FIELD_CHOICES, _POSITIVE_FIELDS, _NON_NEGATIVE_FIELDS, _FIELD_MAXIMA
        )
        validate_nested_counts("config", kwargs)
        self.num_topics = list(self.num_topics)
        if len(self.num_topics) > MAX_LAYER_COUNT:
            raise ValueError(f"`num_topics` must have at most {MAX_LAYER_COUNT} layers, got {len(self.num_topics):,}.")
        if sum(self.num_topics) > MAX_SIZE:
            raise ValueError(f"`num_topics` must sum to at most {MAX_SIZE:,}, got {sum(self.num_topics):,}.")
        if not self.num_topics or min(self.num_topics) < 1:
            raise ValueError(f"`num_topics` must have one or more positive layer sizes, got {self.num_topics}.")
        for name in ("word_floor", "word_dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"`{name}` must be in [0, 1), got {getattr(self, name)}.")
        if not 0 <= self.discount <= 1:
            raise ValueError(f"`discount` must be in [0, 1], got {self.discount}.")
        if self.pretrained_size and self.encoder != "lsa":
            raise ValueError(f'Pretrained embeddings require `encoder="lsa"`, got {self.encoder!r}.')
        for name in ("untied_embeddings", "post_norm"):
            if getattr(self, name) and self.encoder != "counts":
                raise ValueError(f'`{name}` requires `encoder="counts"`, got {self.encoder!r}.')
        if self.token_count and self.token_count <= self.vocab_size:
            raise ValueError(
                f"`vocab_size` must be below `token_count`, {self.token_count:,}, got {self.vocab_size:,}."
            )
        if self.parents is not None and not _has_valid_parents(self.parents, self.num_topics):
            raise ValueError(f"`parents` must give each topic of {self.num_topics} one parent in the next layer.")
        self.build_edited_tree()
        super().__post_init__(**kwargs)
        validate_weights_file(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields to save, with format version 4 if a release that reads version 3 would misread them."""
        fields = super().to_dict()
        if self.untied_embeddings or self.learn_layer_weights or self.post_norm or self.shape_head != "direct":
            fields["format_version"] = MAX_FORMAT_VERSION
        return fields

    @property
    def has_upper_embeddings(self) -> bool:
        """Whether `untied_embeddings` is set and applies."""
        return self.untied_embeddings and self.variant == "beta" and self.skip_connections and len(self.num_topics) > 1

    def build_edited_tree(self) -> EditedTree | None:
        """Replay `edits`, or return None if the topics are the network's. An invalid edit raises `ValueError`."""
        if not (self.edits or self.topic_ids):
            return None
        if self.parents is None:
            raise ValueError("`edits` and `topic_ids` require `parents`.")
        return EditedTree(self.num_topics, self.parents, self.topic_ids, self.edits or ())


def _has_valid_parents(parents: list[list[int]], layer_sizes: list[int]) -> bool:
    return [len(layer) for layer in parents] == layer_sizes[:-1] and all(
        min(layer) >= 0 and max(layer) < parent_count
        for layer, parent_count in zip(parents, layer_sizes[1:], strict=True)
    )


DcEtmConfig.register_for_auto_class("AutoConfig")
