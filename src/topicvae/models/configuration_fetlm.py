"""The configuration of FET-LM."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from .configuration_utils_topicvae import validate_config_fields, validate_nested_counts, validate_weights_file

FORMAT_VERSION = 5  # docs/saved-format.md lists what each version added.
MAX_PASSAGE_TOKENS = 10_000
AUTO_MAP = {"AutoModel": "modeling_fetlm.FetLmModel", "AutoModelForCausalLM": "modeling_fetlm.FetLmForCausalLM"}

FIELD_CHOICES = {"topic_encoder": ("mlp", "lsa"), "discriminator_loss": ("density", "cross_entropy")}
POSITIVE_FIELDS = (
    "vocab_size",
    "bag_size",
    "sequence_size",
    "embedding_size",
    "encoder_size",
    "hidden_size",
    "topic_hidden_size",
    "prior_concentration",
    "passage_tokens",
    "discriminator_texts",
    "gumbel_temperature",
    "steering_power",
    "steering_gain",
)
NON_NEGATIVE_FIELDS = (
    "num_topics",
    "lexical_size",
    "flow_layers",
    "common_tokens",
    "sampled_tokens",
    "free_nats",
    "information_weight",
    "mmd_weight",
    "bag_weight",
    "discriminator_weight",
    "reuse_penalty",
    "base_trie_size",
)
FIELD_MAXIMA = {
    "passage_tokens": MAX_PASSAGE_TOKENS,
    "discriminator_texts": 4096,
}  # The weights do not constrain these.


@strict
class FetLmConfig(PreTrainedConfig):
    """The configuration of `FetLmModel`.

    The defaults are those of the paper (Tu et al., 2023), except for `shared_embeddings`. The default preset of
    `TopicGenerator` overrides some.

    Args:
        vocab_size: The number of tokens.
        bag_size: The number of words in the bag-of-words vocabulary, over which topics are defined.
        num_topics: The size of the topic latent z_t. 0 gives VAE+HF, or an LSTM VAE if `flow_layers` is 0 too.
        sequence_size: The size of the sequence latent z_s.
        lexical_size: The number of leading dimensions of z_s that are inferred from the set of a text's tokens. The
            BiLSTM infers the others, of which there must be at least one.
        flow_layers: The number of Householder reflections of z_s.
        embedding_size: The size of the token embeddings.
        encoder_size: The hidden size of each direction of the BiLSTM encoder.
        hidden_size: The hidden size of the LSTM decoder.
        topic_hidden_size: The hidden size of the topic encoder.
        topic_encoder: "mlp" is the paper's encoder. "lsa" adds evidence from a fixed projection of the bag of words
            to the prior.
        shared_embeddings: Whether the "mlp" encoder reads the token embeddings, instead of word embeddings of its own.
        prior_concentration: The sum of the Dirichlet prior's parameters, for "lsa". Lower values make z_t sparser.
        tied_output: Whether the output layer shares its weights with the token embeddings.
        topic_logits: Whether to add a linear map of z_t and the lexical dimensions of z_s to the decoder's logits.
        common_tokens: The number of tokens in the head of a two-level softmax. 0 gives a single softmax.
        passage_tokens: The maximum length of a training passage, and of the BiLSTM's input.
        dropout: The dropout probability of the token embeddings and the decoder's hidden states.
        sampled_tokens: The approximate number of tokens, besides the batch's targets, that the softmax normalizes
            over during training on a CPU. 0 uses all tokens.
        free_nats: Free bits, in nats: the mean KL of the BiLSTM's dimensions of z_s is not penalized below this value.
        information_weight: The weight of a reward for the mutual information between those dimensions and the texts.
        mmd_weight: The weight of a penalty on the squared maximum mean discrepancy between a batch's posterior and
            prior samples of z_t.
        bag_weight: The weight of the bag-of-words log-likelihood.
        discriminator_weight: The weight of the discriminator's objective (Eq. 12). 0 disables the discriminator.
        discriminator_loss: "density" is the paper's -log q(z_t | Y). "cross_entropy" is the cross-entropy between z_t
            and the mean of that posterior.
        discriminator_texts: The number of texts that are generated for the discriminator in one step.
        gumbel_temperature: The Gumbel-softmax temperature (tau in Eq. 9).
        steering_power: The exponent that sharpens the z_t of a requested topic.
        steering_gain: The sum of that z_t after sharpening.
        reuse_penalty: The frequency penalty of generation. Each occurrence of a token that is, or mostly starts, a
            topic word lowers that token's logit by this amount.
        pad_token_id: The padding token.
        bos_token_id: The start token.
        eos_token_id: The end-of-sequence token.
        base_config: The config of a pretrained causal language model that replaces the LSTM decoder.
        base_model: The name of that model.
        base_revision: The Hub revision of that model.
        base_license: The license of that model.
        base_license_text: Its license and notice files, which must accompany its weights.
        base_logit_scale: The factor by which that model multiplies the result of its output layer.
        base_trie_size: The number of nodes in the trie that spells the topic words in that model's tokens. With 0, each
            word is a single token.
        base_digest: A hash of that model's weights with the adapters merged, as they were at the end of `fit`.
        base_weights_omitted: Whether this is the config of an adapter-only checkpoint, which lacks those weights.
        vocabulary_digest: A hash of the tokenizer's vocabulary, which ties the weights to that tokenizer.
        format_version: The version of the saved format.

    Raises:
        ValueError: If a value is out of range, or if `format_version` is newer than this release supports.

    Example:
        >>> from topicvae import FetLmConfig, FetLmModel
        >>> model = FetLmModel(FetLmConfig(vocab_size=1000, bag_size=500, num_topics=20))
    """

    model_type = "fetlm"
    keys_to_ignore_at_inference = ["cache", "past_key_values", "logits", "objective_loss"]  # noqa: RUF012
    num_hidden_layers = 1  # Not a field. `generate` reads it to create an empty cache, which `FetLmCache` replaces.

    vocab_size: int = 10_000
    bag_size: int = 5000
    num_topics: int = 50
    sequence_size: int = 32
    lexical_size: int = 0
    flow_layers: int = 10
    embedding_size: int = 200
    encoder_size: int = 300
    hidden_size: int = 300
    topic_hidden_size: int = 200
    topic_encoder: str = "mlp"
    shared_embeddings: bool = False
    prior_concentration: float | int = 1.0
    tied_output: bool = False
    topic_logits: bool = False
    common_tokens: int = 0
    passage_tokens: int = 80
    dropout: float | int = 0.2
    sampled_tokens: int = 0
    free_nats: float | int = 0.0
    information_weight: float | int = 0.0
    mmd_weight: float | int = 0.0
    bag_weight: float | int = 1.0
    discriminator_weight: float | int = 0.5
    discriminator_loss: str = "density"
    discriminator_texts: int = 8
    gumbel_temperature: float | int = 0.02
    steering_power: float | int = 1.0
    steering_gain: float | int = 1.0
    reuse_penalty: float | int = 0.0
    pad_token_id: int = 0
    bos_token_id: int = 1
    eos_token_id: int = 2
    base_config: dict[str, Any] | None = None
    base_model: str | None = None
    base_revision: str | None = None
    base_license: str | None = None
    base_license_text: str | None = None
    base_logit_scale: float | int = 1.0
    base_trie_size: int = 0
    base_digest: str | None = None
    base_weights_omitted: bool = False
    vocabulary_digest: str | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        """Validate the fields."""
        validate_config_fields(self, FORMAT_VERSION, FIELD_CHOICES, POSITIVE_FIELDS, NON_NEGATIVE_FIELDS, FIELD_MAXIMA)
        validate_nested_counts("config", [kwargs, self.base_config])
        for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
            if not 0 <= getattr(self, name) < self.vocab_size:
                raise ValueError(f"`{name}` must be in [0, {self.vocab_size - 1}], got {getattr(self, name)}.")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"`dropout` must be in [0, 1), got {self.dropout}.")
        if self.lexical_size >= self.sequence_size:
            raise ValueError(
                f"`lexical_size` must be less than `sequence_size` ({self.sequence_size}), got {self.lexical_size}."
            )
        if self.common_tokens:
            self._check_two_level_softmax()
        kwargs["auto_map"] = (kwargs.get("auto_map") or {}) | AUTO_MAP  # `save_pretrained` adds AutoConfig.
        super().__post_init__(**kwargs)
        validate_weights_file(self)

    @property
    def logit_latent_size(self) -> int:
        """The number of leading dimensions of [z_t, z_s] that are mapped directly to the decoder's logits."""
        return self.num_topics + self.lexical_size if self.topic_logits else 0

    def _check_two_level_softmax(self) -> None:
        if self.base_config:
            raise ValueError(f"`common_tokens` must be 0 with a pretrained decoder, got {self.common_tokens}.")
        if self.pad_token_id != 0:
            raise ValueError(f"`pad_token_id` must be 0 if `common_tokens` is set, got {self.pad_token_id}.")
        if self.eos_token_id <= 0:
            raise ValueError(f"`eos_token_id` must be positive if `common_tokens` is set, got {self.eos_token_id}.")
        if not self.eos_token_id < self.common_tokens < self.vocab_size:
            raise ValueError(
                f"`common_tokens` must be 0 or in [{self.eos_token_id + 1}, {self.vocab_size - 1}], "
                f"got {self.common_tokens}."
            )


FetLmConfig.register_for_auto_class("AutoConfig")
