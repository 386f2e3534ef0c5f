"""FET-LM, a variational autoencoder for topic-guided language modeling.

Haoqin Tu, Zhongliang Yang, Jinshuai Yang, Linna Zhou and Yongfeng Huang. "FET-LM: Flow-Enhanced Variational
Autoencoder for Topic-Guided Language Modeling." IEEE TNNLS, 2023. doi:10.1109/TNNLS.2023.3249253

A text has a Gaussian sequence latent z_s and a Dirichlet topic latent z_t. This file holds, in order, the paper's
equations, the latent distributions, the encoders, the model and its diagnostics. The decoders are in decoder_fetlm.py.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.distributions import Dirichlet, Gamma, kl_divergence
from torch.func import functional_call
from torch.nn import functional as F
from transformers import initialization as init
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils.generic import ModelOutput

from .configuration_fetlm import FetLmConfig
from .decoder_fetlm import (
    CausalDecoder,
    Decoder,
    FetLmCache,
    LstmDecoder,
    compute_right_padding_permutation,
    resize_rows,
    run_lstm,
)
from .generation_fetlm import FetLmGenerationMixin, expand_latent
from .layers_topicvae import BatchNorm, all_gather
from .modeling_utils_topicvae import TopicVaePreTrainedModel, reject_unused_arguments
from .sampling_fetlm import SamplingOptions, sample_tokens
from .softmax_fetlm import PackedPositions, round_up
from .words_fetlm import WordTrie

IGNORE_INDEX = -100  # The label of a position that has no loss.
EMBEDDING_STD = 0.1
INITIAL_LOG_VARIANCE = -3.0
MAX_LOG_VARIANCE = 12.0
MIN_CONCENTRATION = 1e-4
MAX_LOG_CONCENTRATION = 8.0
MAX_EVIDENCE_WORDS = 100  # More distinct words than this do not make the "lsa" posterior more concentrated.
LEXICAL_RANK = 64  # The number of LSA dimensions from which the lexical dimensions of z_s are computed.
INITIAL_TERM_PRECISION = 1 / 60  # 60 distinct terms halve the variance of a lexical dimension.
MAX_DISCRIMINATOR_TOKENS = 40  # Enough to identify a text's topic.
MUTUAL_INFORMATION_CHUNK_SIZE = 128
ACTIVE_UNIT_VARIANCE = 0.01  # The threshold of Burda et al. (2016).


# The paper's equations. As in the paper, objectives are maximized. Each expectation is a mean over the batch, with one
# sample of the latents per text.


def compute_concentration(normalized_logits: Tensor) -> Tensor:
    """Return the Dirichlet parameters exp(BatchNorm(.)) from BatchNorm's output (Tu et al., 2023, Section III-A).

    The paper writes BatchNorm(exp(.)), which can be negative.
    """
    return normalized_logits.float().clamp(-MAX_LOG_CONCENTRATION, MAX_LOG_CONCENTRATION).exp()


def compute_bow_log_likelihood(word_log_probs: Tensor, word_counts: Tensor) -> Tensor:
    """Return log p(X_hat | z_t) = sum_i log p(x_hat_i | z_t), the likelihood in Eq. 5 of Tu et al. (2023).

    Args:
        word_log_probs: log p(word | z_t), of shape `(batch_size, bag_size)`.
        word_counts: The bag of words X_hat, of shape `(batch_size, bag_size)`.

    Returns:
        The log-likelihoods, of shape `(batch_size,)`.
    """
    return (word_log_probs * word_counts).sum(dim=-1)


def compute_dirichlet_kl(posterior_concentration: Tensor, prior_concentration: Tensor) -> Tensor:
    """Return KL(q(z_t | X, z_s) || p(z_t | z_s)) for each text, the regularizer in Eq. 6 of Tu et al. (2023)."""
    posterior = Dirichlet(posterior_concentration, validate_args=False)
    return kl_divergence(posterior, Dirichlet(prior_concentration, validate_args=False))


def compute_topic_elbo(
    bow_log_likelihood: Tensor, kl_topic: Tensor, kl_weight: float = 1.0, bag_weight: float = 1.0
) -> Tensor:
    """Return L_T = E[log p(X_hat | z_t)] - E[KL(q(z_t | X, z_s) || p(z_t | z_s))] (Tu et al., 2023, Eq. 6).

    `bag_weight` scales the first term and `kl_weight` the second.
    """
    return bag_weight * bow_log_likelihood.mean() - kl_weight * kl_topic.mean()


def compute_text_log_likelihood(token_log_probs: Tensor) -> Tensor:
    """Return log p(Y | z) = sum_i log p(y_i | h_i, z) (Tu et al., 2023, Eq. 7).

    Args:
        token_log_probs: log p(y_i | h_i, z), with 0 at padding, of shape `(batch_size, sequence_length)`.

    Returns:
        The log-likelihoods, of shape `(batch_size,)`.
    """
    return token_log_probs.sum(dim=-1)


def compute_sequence_elbo(
    text_log_likelihood: Tensor, kl_sequence: Tensor, kl_weight: float = 1.0, free_nats: float = 0.0
) -> Tensor:
    """Return L_S = E[log p(Y | z_t, z_s)] - KL(q(z_s | X) || p(z_s)) (Tu et al., 2023, Eq. 8).

    It is Eq. 10 if z_s has passed through the flow. `kl_weight` scales the KL, which has no gradient below `free_nats`.
    """
    return text_log_likelihood.mean() - kl_weight * kl_sequence.mean().clamp(min=free_nats)


def compute_gumbel_softmax(logits: Tensor, gumbel_noise: Tensor, temperature: float) -> Tensor:
    """Return the relaxed one-hot sample b = softmax((log beta + g) / tau) (Tu et al., 2023, Eq. 9).

    Args:
        logits: log beta, up to a constant per row, of shape `(num_positions, num_tokens)`.
        gumbel_noise: Gumbel(0, 1) samples g, with the shape of `logits`.
        temperature: tau.
    """
    return ((logits + gumbel_noise) / temperature).softmax(dim=-1)


def apply_householder_flow(latent: Tensor, householder_vectors: Tensor) -> Tensor:
    """Apply z_k = (I - 2 v_k v_k^T) z_(k-1) for k = 1..K (Tu et al., 2023, Section III-D).

    Args:
        latent: z_0, of shape `(..., latent_size)`.
        householder_vectors: Unit vectors, of shape `(..., K, latent_size)`.

    Returns:
        z_K, with the shape of `latent`. The log-determinant is zero.
    """
    for vector in householder_vectors.unbind(dim=-2):
        projection = (vector * latent).sum(dim=-1, keepdim=True)
        latent = latent - 2 * projection * vector
    return latent


def compute_gaussian_kl(loc: Tensor, log_variance: Tensor) -> Tensor:
    """Return KL(q(z_s(0) | X) || N(0, I)) for each text, the regularizer in Eq. 10 of Tu et al. (2023).

    Reflections leave N(0, I) unchanged, so this is also the exact KL after the flow.
    """
    return (loc.square() + log_variance.expm1() - log_variance).sum(dim=-1) / 2


def compute_vae_objective(
    text_log_likelihood: Tensor,
    bow_log_likelihood: Tensor,
    kl_sequence: Tensor,
    kl_topic: Tensor,
    kl_weight: float = 1.0,
    bag_weight: float = 1.0,
    free_nats: float = 0.0,
) -> Tensor:
    """Return L_VAE = L_S + L_T (Tu et al., 2023, Eq. 11) from terms of shape `(batch_size,)`.

    The default weights give the equation as printed.
    """
    sequence_elbo = compute_sequence_elbo(text_log_likelihood, kl_sequence, kl_weight, free_nats)
    return sequence_elbo + compute_topic_elbo(bow_log_likelihood, kl_topic, kl_weight, bag_weight)


def compute_discriminator_objective(log_z_topic: Tensor, posterior_concentration: Tensor) -> Tensor:
    """Return L_D = E[log q(z_t | Y)] (Tu et al., 2023, Eq. 12).

    Args:
        log_z_topic: The logarithm of prior samples of z_t, of shape `(batch_size, num_topics)`.
        posterior_concentration: The parameters of q(z_t | Y) for the texts Y that were generated from those samples.
    """
    return compute_dirichlet_log_prob(log_z_topic, posterior_concentration).mean()


def compute_total_objective(vae_objective: Tensor, discriminator_objective: Tensor, weight: float) -> Tensor:
    """Return L = L_VAE + lambda_D L_D, where lambda_D is `weight` (Tu et al., 2023, after Eq. 12)."""
    return vae_objective + weight * discriminator_objective


def compute_squared_mmd(samples: Tensor, other_samples: Tensor) -> Tensor:
    """Estimate the squared maximum mean discrepancy (MMD) of two sets of samples, each of shape `(num_samples, size)`.

    The paper has no equation for this term. As in the authors' code, the estimate is the biased one, and the kernel is
    exp(-|x - y|^2 / size^2).
    """

    def compute_mean_kernel(left: Tensor, right: Tensor) -> Tensor:
        # The kernel is close to 1, so its difference from 1 is more precise. The constant cancels.
        return (-(left[:, None] - right).square().sum(dim=-1) / left.shape[1] ** 2).expm1().mean()

    within = compute_mean_kernel(samples, samples) + compute_mean_kernel(other_samples, other_samples)
    return within - 2 * compute_mean_kernel(samples, other_samples)


# The latent distributions.


def sample_log_dirichlet(concentration: Tensor) -> Tensor:
    """Return the logarithm of a reparameterized Dirichlet sample, which would underflow at small concentrations."""
    # Gamma(a) has the distribution of Gamma(a + 1) * Uniform(0, 1) ** (1 / a).
    log_gamma = Gamma(concentration + 1, 1.0, validate_args=False).rsample().log()
    log_uniform = (-torch.rand_like(concentration)).log1p()
    return (log_gamma + log_uniform / concentration).log_softmax(dim=-1)


def compute_dirichlet_log_prob(log_sample: Tensor, concentration: Tensor) -> Tensor:
    """Return the Dirichlet log density at `exp(log_sample)`."""
    log_normalizer = concentration.lgamma().sum(dim=-1) - concentration.sum(dim=-1).lgamma()
    return ((concentration - 1) * log_sample).sum(dim=-1) - log_normalizer


def compute_dirichlet_mean(concentration: Tensor) -> Tensor:
    """Return the mean of a Dirichlet distribution."""
    return concentration / concentration.sum(dim=-1, keepdim=True)


def compute_standard_normal_log_prob(sample: Tensor) -> Tensor:
    """Return the log density of N(0, I) over the last dimension."""
    return -0.5 * (sample.square() + math.log(2 * math.pi)).sum(dim=-1)


@torch.no_grad()
def sample_conditional_gumbel_noise(logits: Tensor, argmax_indices: Tensor) -> Tensor:
    """Sample Gumbel(0, 1) noise, given that `logits + noise` has its maximum at `argmax_indices`.

    If `argmax_indices` is a sample from `softmax(logits)`, the noise has its unconditional distribution. A text can
    therefore be sampled without gradients first, and then be relaxed at all positions in parallel.
    """
    # exp(-(log p + noise)) is exponential with rate p. Given the minimum, each other value exceeds it by a new
    # exponential sample, because the distribution is memoryless.
    exponentials = torch.rand_like(logits).clamp_(min=1e-20).log_().neg_()
    minimum = exponentials.gather(1, argmax_indices[:, None])
    excess = exponentials.div_(logits.softmax(dim=1).clamp_(min=1e-30)).scatter_(1, argmax_indices[:, None], 0)
    return excess.add_(minimum).log_().neg_().sub_(logits).nan_to_num_(posinf=0)


def estimate_mutual_information(pairwise_log_probs: Tensor) -> Tensor:
    """Estimate E[log q(z | x) - log q(z)] from log q(z_i | x_j) in row i and column j. It is at most log(num_texts)."""
    return pairwise_log_probs.log_softmax(dim=1).diagonal().mean() + math.log(len(pairwise_log_probs))


class HouseholderFlowPosterior(NamedTuple):
    """The posterior q(z_s | X): a diagonal Gaussian, followed by Householder reflections.

    Attributes:
        loc: The mean of the Gaussian, of shape `(batch_size, sequence_size)`.
        log_variance: Its log variance, of shape `(batch_size, sequence_size)`.
        householder_vectors: Unit vectors, of shape `(batch_size, flow_layers, sequence_size)`.
    """

    loc: Tensor
    log_variance: Tensor
    householder_vectors: Tensor

    @property
    def mean(self) -> Tensor:
        """The mean of z_s."""
        return apply_householder_flow(self.loc, self.householder_vectors)

    @property
    def kl(self) -> Tensor:
        """The KL divergence from the prior N(0, I), of shape `(batch_size,)`."""
        return compute_gaussian_kl(self.loc, self.log_variance)

    def prepend_gaussian(self, loc: Tensor, log_variance: Tensor) -> Self:
        """Return this posterior with independent leading dimensions, which the reflections leave unchanged."""
        return self._replace(
            loc=torch.cat([loc, self.loc], dim=1),
            log_variance=torch.cat([log_variance, self.log_variance], dim=1),
            householder_vectors=F.pad(self.householder_vectors, (loc.shape[1], 0)),
        )

    def rsample(self) -> Tensor:
        """Return a reparameterized sample of z_s."""
        gaussian_sample = self.loc + (self.log_variance / 2).exp() * torch.randn_like(self.loc)
        return apply_householder_flow(gaussian_sample, self.householder_vectors)

    def log_prob(self, z_sequence: Tensor) -> Tensor:
        """Return the log density at `z_sequence`, which is broadcast against the batch."""
        # Each reflection is its own inverse and preserves volume.
        gaussian_sample = apply_householder_flow(z_sequence, self.householder_vectors.flip(-2))
        noise = (gaussian_sample - self.loc) * (-self.log_variance / 2).exp()
        return compute_standard_normal_log_prob(noise) - self.log_variance.sum(dim=-1) / 2

    def estimate_mutual_information(self, z_sequence: Tensor) -> Tensor:
        """Estimate the mutual information between text and z_s from one sample per text."""
        chunks = z_sequence.split(MUTUAL_INFORMATION_CHUNK_SIZE)
        return estimate_mutual_information(torch.cat([self.log_prob(chunk[:, None]) for chunk in chunks]))


class Latents(NamedTuple):
    """One value of each latent per text. In a model without topics, the last three fields have no columns.

    Attributes:
        z_sequence: z_s, of shape `(batch_size, sequence_size)`.
        log_z_topic: log z_t, of shape `(batch_size, num_topics)`.
        posterior_concentration: The parameters of q(z_t | X, z_s), of shape `(batch_size, num_topics)`.
        prior_concentration: The parameters of p(z_t | z_s), of shape `(batch_size, num_topics)`.
    """

    z_sequence: Tensor
    log_z_topic: Tensor
    posterior_concentration: Tensor
    prior_concentration: Tensor

    @property
    def z_topic(self) -> Tensor:
        """The topic latent z_t."""
        return self.log_z_topic.exp()

    @property
    def z(self) -> Tensor:
        """The decoder's input [z_t, z_s]."""
        return torch.cat([self.z_topic, self.z_sequence], dim=1)

    @property
    def kl_topic(self) -> Tensor:
        """The KL divergence of z_t's posterior from its prior, of shape `(batch_size,)`."""
        if not self.prior_concentration.numel():
            return self.z_sequence.new_zeros(len(self.z_sequence))
        return compute_dirichlet_kl(self.posterior_concentration, self.prior_concentration)


# The encoders.


class TopicComponent(nn.Module):
    """Base class of the topic modeling component (Section III-A): z_t's prior, posterior and bag-of-words decoder.

    `forward(word_counts, z_sequence, token_embeddings)` returns the parameters of q(z_t | X, z_s), of shape
    `(batch_size, num_topics)`. The last argument is the weight of the decoder's embeddings.

    Attributes:
        word_of_token: Each token's index in the bag-of-words vocabulary, or `bag_size` if it has none.
        word_trie: The spellings of the words, or None if each word is a single token.
        mixtures: The mean z_t of the training passages in which each topic dominates, one topic per row.
        shares: The prevalence of each topic, which is the mean z_t of the training passages.
        prior_logits: The linear map from z_s to the logits of the prior.
        word_logits: The linear map from z_t to the logits of the bag of words.
    """

    word_of_token: Tensor
    mixtures: Tensor
    shares: Tensor

    def __init__(self, config: FetLmConfig) -> None:
        super().__init__()
        self.bag_size = config.bag_size
        self.register_buffer("word_of_token", torch.empty(config.vocab_size, dtype=torch.long))
        self.word_trie = WordTrie(config) if config.base_trie_size else None
        self.register_buffer("mixtures", torch.empty(config.num_topics, config.num_topics))
        self.register_buffer("shares", torch.empty(config.num_topics))
        self.prior_logits = nn.Linear(config.sequence_size, config.num_topics)
        self.word_logits = nn.Linear(config.num_topics, config.bag_size)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights. Word counts and latents are float32 regardless."""
        return self.word_logits.weight.dtype

    def get_token_words(self) -> Tensor:
        """Return `word_of_token`, extended to the tokens that mostly start one word of several tokens.

        A bias on such a token changes the probability of its word. On a later token, it would cause misspellings.
        """
        if self.word_trie is None:
            return self.word_of_token
        return self.word_of_token.where(self.word_of_token < self.bag_size, self.word_trie.word_of_first_token)

    def find_words(self, token_ids: Tensor, is_token: Tensor) -> Tensor:
        """Return the word that starts at each position, or `bag_size`. All shapes are `(batch_size, num_tokens)`."""
        if self.word_trie is None:
            return self.word_of_token[token_ids].masked_fill(~is_token, self.bag_size)
        return self.word_trie.find_words(token_ids, is_token)

    def count_words(self, token_ids: Tensor, weights: Tensor) -> Tensor:
        """Return the bag of words of each text. A word has the weight of its first token, and padding has weight 0."""
        return self.sum_by_word(self.find_words(token_ids, weights != 0), weights)

    def sum_by_word(self, word_indices: Tensor, weights: Tensor) -> Tensor:
        """Sum the `weights` of `word_indices`, both of shape `(batch_size, count)`, into `(batch_size, bag_size)`."""
        return weights.new_zeros(len(weights), self.bag_size + 1).scatter_add(1, word_indices, weights)[:, :-1]

    def compute_prior_concentration(self, z_sequence: Tensor) -> Tensor:
        """Return the parameters of p(z_t | z_s), of shape `(batch_size, num_topics)`."""
        raise NotImplementedError

    def sample_prior(self, z_sequence: Tensor) -> Tensor:
        """Sample z_t from p(z_t | z_s)."""
        return sample_log_dirichlet(self.compute_prior_concentration(z_sequence)).exp()

    def compute_word_log_probs(self, z_topic: Tensor) -> Tensor:
        """Return log p(word | z_t), of shape `(batch_size, bag_size)`."""
        return self.word_logits(z_topic.to(self.dtype)).float().log_softmax(dim=1)


class MlpTopicComponent(TopicComponent):
    """The paper's topic component, whose encoder is an MLP on the embedded bag of words and z_s.

    Attributes:
        word_embeddings: The embeddings of the bag of words, or None if `config.shared_embeddings` is set.
    """

    def __init__(self, config: FetLmConfig) -> None:
        super().__init__(config)
        hidden_size = config.topic_hidden_size
        self.word_embeddings = (
            None if config.shared_embeddings else nn.Embedding(config.bag_size, config.embedding_size)
        )
        self.layers = nn.Sequential(
            nn.Linear(config.embedding_size + config.sequence_size, hidden_size),
            nn.Softplus(),
            nn.Linear(hidden_size, hidden_size),
            nn.Softplus(),
            nn.Linear(hidden_size, config.num_topics),
            BatchNorm(config.num_topics),
        )
        self.prior_norm = BatchNorm(config.num_topics)
        self.word_norm = BatchNorm(config.bag_size)

    def forward(self, word_counts: Tensor, z_sequence: Tensor, token_embeddings: Tensor) -> Tensor:
        """Return the parameters of q(z_t | X, z_s). A shared word embedding is the mean of those of its tokens."""
        if self.word_embeddings is not None:
            bow_embedding = word_counts.to(self.dtype) @ self.word_embeddings.weight
        elif self.word_trie is not None:
            bow_embedding = word_counts.to(self.dtype) @ self.word_trie.embed_words(token_embeddings).to(self.dtype)
        else:
            tokens_per_word = self.sum_by_word(self.word_of_token[None], word_counts.new_ones(1, len(token_embeddings)))
            token_weights = F.pad(word_counts / tokens_per_word.clamp(min=1), (0, 1))[:, self.word_of_token]
            bow_embedding = token_weights.to(self.dtype) @ token_embeddings.to(self.dtype)
        return compute_concentration(self.layers(torch.cat([bow_embedding, z_sequence.to(self.dtype)], dim=1)))

    def compute_prior_concentration(self, z_sequence: Tensor) -> Tensor:
        """Return the parameters of p(z_t | z_s)."""
        return compute_concentration(self.prior_norm(self.prior_logits(z_sequence.to(self.dtype))))

    def compute_word_log_probs(self, z_topic: Tensor) -> Tensor:
        """Return the logarithm of Dec(z_t) = softmax(BatchNorm(W z_t + b)) (Tu et al., 2023, Section III-A)."""
        return self.word_norm(self.word_logits(z_topic.to(self.dtype))).float().log_softmax(dim=1)


class LsaTopicComponent(TopicComponent):
    """A topic component with a sparse prior, whose posterior is the prior plus pseudo-counts from the words.

    Attributes:
        projection: The fixed LSA projection of the bag of words, of shape `(bag_size, topic_hidden_size)`.
        centres: The linear map from LSA features to topic logits, whose rows start as cluster centroids.
        log_evidence: The logarithm of a learned scale of the pseudo-counts.
    """

    projection: Tensor

    def __init__(self, config: FetLmConfig) -> None:
        super().__init__(config)
        self.prior_concentration = config.prior_concentration
        self.register_buffer("projection", torch.empty(config.bag_size, config.topic_hidden_size))
        self.centres = nn.Linear(config.topic_hidden_size, config.num_topics)
        self.log_evidence = nn.Parameter(torch.empty(()))

    def forward(self, word_counts: Tensor, z_sequence: Tensor, token_embeddings: Tensor | None = None) -> Tensor:
        """Return the parameters of q(z_t | X, z_s)."""
        distinct_word_counts = (word_counts > 0).sum(dim=1, keepdim=True).clamp(max=MAX_EVIDENCE_WORDS)
        evidence = self.log_evidence.exp() * distinct_word_counts.sqrt()
        return self.compute_prior_concentration(z_sequence) + evidence * self.compute_memberships(word_counts)

    def compute_memberships(self, word_counts: Tensor) -> Tensor:
        """Return the probability of each topic, of shape `(batch_size, num_topics)`. A repeated word counts once."""
        features = F.normalize((word_counts.to(self.dtype).clamp(max=1) @ self.projection).float(), dim=1)
        return self.centres(features.to(self.dtype)).float().softmax(dim=1)

    def compute_prior_concentration(self, z_sequence: Tensor) -> Tensor:
        """Return the parameters of p(z_t | z_s)."""
        # With a gradient from the prior, z_s would learn to encode the topic and then contradict a requested z_t.
        topic_probs = self.prior_logits(z_sequence.detach().to(self.dtype)).float().softmax(dim=1)
        return self.prior_concentration * topic_probs + MIN_CONCENTRATION


class LexicalEncoder(nn.Module):
    """The encoder of the lexical dimensions of z_s, which hold the word choice that a text's topic does not explain.

    The features are the text's LSA vector minus the mean for its topics, whitened. The posterior has a variance v and
    a mean of sqrt(1 - v) times the features, so its average over the corpus has about the prior's variance for any v.
    The ELBO then selects v, which is the only trained quantity and decreases with the number of distinct terms.

    Attributes:
        term_of_token: For each token, the ID of the first token that differs from it only in case and spacing.
        projection: The LSA projection of each term, of shape `(vocab_size, LEXICAL_RANK)`.
        whitening: The map from LSA vectors to the features, of shape `(LEXICAL_RANK, lexical_size)`.
        topic_means: The mean of that map's result for each topic. Without "lsa" topics, it has one row for all texts.
        log_precision: The logarithm of the precision that a term adds, relative to `INITIAL_TERM_PRECISION`.
    """

    term_of_token: Tensor
    projection: Tensor
    whitening: Tensor
    topic_means: Tensor

    def __init__(self, config: FetLmConfig) -> None:
        super().__init__()
        mean_count = max(1, config.num_topics) if config.topic_encoder == "lsa" else 1
        self.register_buffer("term_of_token", torch.empty(config.vocab_size, dtype=torch.long))
        self.register_buffer("projection", torch.empty(config.vocab_size, LEXICAL_RANK))
        self.register_buffer("whitening", torch.empty(LEXICAL_RANK, config.lexical_size))
        self.register_buffer("topic_means", torch.empty(mean_count, config.lexical_size))
        self.log_precision = nn.Parameter(torch.empty(config.lexical_size))

    def forward(self, input_ids: Tensor, is_token: Tensor, memberships: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the posterior's mean and log variance, each of shape `(batch_size, lexical_size)`.

        Args:
            input_ids: Right-padded texts that begin with the start token, of shape `(batch_size, sequence_length)`.
            is_token: False at the padding, with the shape of `input_ids`.
            memberships: The result of `LsaTopicComponent.compute_memberships`, or None without such topics.
        """
        term_ids = self.term_of_token[input_ids.where(is_token, input_ids[:, :1])].sort(dim=1).values
        is_distinct = F.pad(term_ids.diff(dim=1) != 0, (1, 0), value=True)
        lsa_vectors = F.normalize((F.embedding(term_ids, self.projection).float() * is_distinct[..., None]).sum(dim=1))
        means = self.topic_means.float() if memberships is None else memberships @ self.topic_means.float()
        features = (lsa_vectors @ self.whitening.float()).float() - means.float()
        term_counts = is_distinct.sum(dim=1, keepdim=True) - 1  # Without the start token.
        # The square root is taken first, because it has no finite gradient at a count of 0.
        signal_to_noise = (INITIAL_TERM_PRECISION * term_counts).sqrt() * (self.log_precision.float() / 2).exp()
        log_variance = -signal_to_noise.square().log1p()
        return features * signal_to_noise * (log_variance / 2).exp(), log_variance


class SequenceEncoder(nn.Module):
    """The BiLSTM encoder of z_s (Section III-B). It uses two LSTMs, as packed sequences have no fast CPU kernel.

    Attributes:
        forwards: The left-to-right LSTM.
        backwards: The right-to-left LSTM.
        head: The linear map from both final states to the mean, the log variance and the Householder vectors.
        log_variance_bias: A scalar that is added to the log variance, so that the posterior starts narrow.
    """

    def __init__(self, config: FetLmConfig) -> None:
        super().__init__()
        self.latent_size = config.sequence_size - config.lexical_size
        self.forwards = nn.LSTM(config.embedding_size, config.encoder_size, batch_first=True)
        self.backwards = nn.LSTM(config.embedding_size, config.encoder_size, batch_first=True)
        self.head = nn.Linear(2 * config.encoder_size, (2 + config.flow_layers) * self.latent_size)
        self.log_variance_bias = nn.Parameter(torch.empty(()))

    def forward(self, inputs_embeds: Tensor, lengths: Tensor) -> HouseholderFlowPosterior:
        """Return q(z_s | X) for right-padded embeddings of shape `(batch_size, sequence_length, embedding_size)`."""
        rows = torch.arange(len(lengths), device=lengths.device)
        positions = torch.arange(inputs_embeds.shape[1], device=lengths.device)
        last_positions = (lengths - 1).clamp(min=0)
        reversed_positions = (last_positions[:, None] - positions).clamp(min=0)
        reversed_embeds = inputs_embeds.take_along_dim(reversed_positions[..., None], dim=1)
        forward_state = run_lstm(self.forwards, inputs_embeds)[rows, last_positions]
        backward_state = run_lstm(self.backwards, reversed_embeds)[rows, last_positions]
        # Each Householder vector is linear in the previous one, and thus in the state, so one product gives them all.
        outputs = self.head(torch.cat([forward_state, backward_state], dim=1)).float()
        outputs = outputs.unflatten(1, (-1, self.latent_size))
        log_variance = (outputs[:, 1] + self.log_variance_bias).clamp(-MAX_LOG_VARIANCE, MAX_LOG_VARIANCE)
        return HouseholderFlowPosterior(outputs[:, 0], log_variance, F.normalize(outputs[:, 2:], dim=2))


# The model.


class EncoderOutput(NamedTuple):
    """The result of `FetLmModel.encode` for right-padded texts.

    Attributes:
        inputs_embeds: The decoder's input, of shape `(batch_size, sequence_length, embedding_size)`.
        target_ids: The next token at each position, then the end-of-sequence token, then `IGNORE_INDEX`.
        sequence_posterior: q(z_s | X).
        word_counts: The bag of words, of shape `(batch_size, bag_size)`, or None if the model has no topics.
    """

    inputs_embeds: Tensor
    target_ids: Tensor
    sequence_posterior: HouseholderFlowPosterior
    word_counts: Tensor | None


@dataclass
class FetLmOutput(ModelOutput):
    """The output of `FetLmModel.forward`.

    The fields from the encoders are None if `forward` is given a latent, `inputs_embeds`, `cache` or `use_cache`.

    Attributes:
        loss: In nats per token. If the encoders run in training mode, it is the negated objective, summed over the
            texts and divided by the number of labels. Otherwise, it is the cross-entropy of `logits` and the shifted
            `labels`, whose exponential is a perplexity.
        pooler_output: The concatenation of `z_topic` and `z_sequence`.
        logits: The next-token logits, of shape `(batch_size, sequence_length, vocab_size)`. They are causal unless
            `use_posterior` is set.
        z_topic: A sample of z_t in training mode, and otherwise its posterior mean.
        z_sequence: A sample of z_s in training mode, and otherwise its posterior mean.
        reconstruction: -log p(text | z_t, z_s), including the end-of-sequence token, of shape `(batch_size,)`. It is
            returned with `loss`.
        kl_topic: The KL divergence of z_t, of shape `(batch_size,)`.
        kl_sequence: The KL divergence of z_s, of shape `(batch_size,)`.
        objective_loss: The negated objective, averaged over the texts. It is returned with `loss`, and
            `TopicGenerator.fit` minimizes it.
        hidden_states: The decoder's input embeddings and the output of each of its layers.
        attentions: The attention weights of each layer of a pretrained decoder.
        cache: The `FetLmCache`, with `use_cache`.
        past_key_values: The same object as `cache`. `generate` reads this name in transformers 5.17.
    """

    loss: Any = None
    pooler_output: Tensor | None = None
    logits: Any = None
    z_topic: Tensor | None = None
    z_sequence: Tensor | None = None
    reconstruction: Tensor | None = None
    kl_topic: Tensor | None = None
    kl_sequence: Tensor | None = None
    objective_loss: Tensor | None = None
    hidden_states: Any = None
    attentions: Any = None
    cache: FetLmCache | None = None
    past_key_values: FetLmCache | None = None


@dataclass
class FetLmCausalLmOutput(FetLmOutput, CausalLMOutput):
    """The fields of `FetLmOutput`, ordered so that `loss` and `logits` come first."""


def shift_labels_left(labels: Tensor, is_token: Tensor) -> Tensor:
    """Return the label of the next position, or `IGNORE_INDEX` if either position is padding."""
    next_labels = F.pad(labels.masked_fill(~is_token, IGNORE_INDEX)[:, 1:], (0, 1), value=IGNORE_INDEX)
    return next_labels.masked_fill(~is_token, IGNORE_INDEX)


class FetLmModel(FetLmGenerationMixin, TopicVaePreTrainedModel):
    """FET-LM as a transformers model, which encodes texts to latents and generates texts from latents.

    Its input is its tokenizer's output: texts that begin with the start token, have no end-of-sequence token and are
    padded on either side.

    Args:
        config: The model's configuration.
        base: A pretrained causal language model to use as the decoder. By default, the decoder is built from `config`.

    Example:
        >>> import torch
        >>> from topicvae import FetLmConfig, FetLmModel
        >>> model = FetLmModel(FetLmConfig(vocab_size=1000, bag_size=500, num_topics=20)).eval()
        >>> model(torch.tensor([[1, 5, 6, 7]])).z_topic.shape
        torch.Size([1, 20])
        >>> output_ids = model.generate(topic=3, do_sample=True, max_new_tokens=10)
    """

    config: FetLmConfig
    topics: TopicComponent | None
    base_model_prefix = "fetlm"
    output_class: ClassVar[type[FetLmOutput]] = FetLmOutput
    accepts_loss_kwargs = True  # Makes `Trainer` pass `num_items_in_batch`.
    _no_split_modules = ["FetLmModel", "FetLmForCausalLM"]  # noqa: RUF012

    def __init__(self, config: FetLmConfig, base: Any = None) -> None:
        # The base model validates these options itself. The LSTM has none of them.
        is_pretrained = config.base_config is not None
        self._supports_sdpa = self._supports_flash_attn = self._supports_flex_attn = is_pretrained
        self.supports_gradient_checkpointing = is_pretrained
        attn_implementation = config._attn_implementation  # noqa: SLF001 (the documented name)
        super().__init__(config)
        self.loss_type = "ForCausalLM"  # Makes `Trainer` count the shifted labels.
        topic_component_class = MlpTopicComponent if config.topic_encoder == "mlp" else LsaTopicComponent
        self.sequence_encoder = SequenceEncoder(config)
        self.lexical_encoder = LexicalEncoder(config) if config.lexical_size else None
        self.topics = topic_component_class(config) if config.num_topics else None
        self.decoder = CausalDecoder(config, base, attn_implementation) if is_pretrained else LstmDecoder(config)
        if isinstance(self.decoder, CausalDecoder):
            config._attn_implementation = self.decoder.base.config._attn_implementation  # noqa: SLF001
        self.post_init()
        # transformers looks for tied weights only in direct children.
        self.all_tied_weights_keys = self.get_expanded_tied_weights_keys(all_submodels=True)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        config = self.config
        if isinstance(module, nn.Embedding):
            init.normal_(module.weight, std=EMBEDDING_STD)
        elif isinstance(module, nn.Linear | nn.LSTM):
            bound = (module.in_features if isinstance(module, nn.Linear) else module.hidden_size) ** -0.5
            for parameter in module.parameters():
                init.uniform_(parameter, -bound, bound)
        elif isinstance(module, SequenceEncoder):
            init.constant_(module.log_variance_bias, INITIAL_LOG_VARIANCE)
        elif isinstance(module, LexicalEncoder):
            init.copy_(module.term_of_token, torch.arange(config.vocab_size))
            init.normal_(module.projection)
            init.normal_(module.whitening)
            init.zeros_(module.topic_means)
            init.zeros_(module.log_precision)
        elif isinstance(module, Decoder):
            init.zeros_(module.token_bias)
            if isinstance(module, CausalDecoder):
                init.zeros_(module.log_frequencies)
        elif isinstance(module, TopicComponent):
            init.copy_(module.word_of_token, torch.arange(config.vocab_size).clamp(max=config.bag_size))
            init.copy_(module.mixtures, torch.eye(config.num_topics))
            init.constant_(module.shares, 1 / config.num_topics)
            if isinstance(module, LsaTopicComponent):
                init.normal_(module.projection)
                init.zeros_(module.log_evidence)
        else:
            super()._init_weights(module)

    def get_input_embeddings(self) -> nn.Embedding:
        """Return the token embeddings, which the sequence encoder and the decoder share."""
        return self.decoder.embeddings

    def set_input_embeddings(self, value: Any) -> None:
        """Replace the token embeddings."""
        if isinstance(self.decoder, CausalDecoder):
            self.decoder.base.set_input_embeddings(value)
        else:
            self.decoder.embeddings = value

    def get_output_embeddings(self) -> nn.Linear | None:
        """Return the output layer of a pretrained decoder, which PEFT then does not adapt. The LSTM's is no module."""
        return self.decoder.base.get_output_embeddings() if isinstance(self.decoder, CausalDecoder) else None

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Embedding:
        """Truncate or extend the vocabulary, and return the token embeddings.

        New tokens get the mean embeddings whatever `mean_resizing` is, and are not in the bag-of-words vocabulary.

        Raises:
            ValueError: If the decoder is pretrained, or if no token would remain in the tail of a two-level softmax.
        """
        config, topics = self.config, self.topics
        vocab_size = round_up(new_num_tokens or config.vocab_size, pad_to_multiple_of or 1)
        if vocab_size == config.vocab_size:
            return self.decoder.embeddings
        if not isinstance(self.decoder, LstmDecoder):
            raise ValueError("A pretrained decoder cannot be resized. Resize the base model before training.")
        if vocab_size <= config.common_tokens:
            raise ValueError(
                f"The softmax's head has {config.common_tokens} tokens (`common_tokens`), but `new_num_tokens` is "
                f"{vocab_size}. Keep more tokens than the head has."
            )
        self.decoder.resize_vocabulary(vocab_size)
        if topics is not None:
            no_word_index = topics.word_of_token.new_tensor(topics.bag_size)
            topics.word_of_token = resize_rows(topics.word_of_token, vocab_size, no_word_index)
        if (lexical := self.lexical_encoder) is not None:
            token_ids = torch.arange(vocab_size, device=self.device)
            lexical.term_of_token = torch.cat([lexical.term_of_token[:vocab_size], token_ids[config.vocab_size :]])
            lexical.projection = resize_rows(lexical.projection, vocab_size, lexical.projection.new_zeros(()))
        config.vocab_size, config.vocabulary_digest = vocab_size, None
        return self.decoder.embeddings

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        z_topic: Tensor | None = None,
        z_sequence: Tensor | None = None,
        cache: FetLmCache | None = None,
        use_cache: bool | None = False,
        kl_weight: float = 1.0,
        discriminate: bool = True,
        *,
        inputs_embeds: Tensor | None = None,
        use_posterior: bool = False,
        skip_logits: bool = False,
        logits_to_keep: int = 0,
        past_key_values: FetLmCache | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Encode the texts, and compute their next-token logits.

        By default, the logits are conditioned on constant latents, so they are causal: z_t is the corpus's mean, and
        z_s is 0. The encoders do not run if a latent, `inputs_embeds`, `cache` or `use_cache` is given.

        Args:
            input_ids: The tokens, of shape `(batch_size, sequence_length)`.
            attention_mask: 1 at tokens and 0 at padding. It may also cover the positions in `cache`.
            labels: Usually a copy of `input_ids`, with -100 at the tokens that the loss should ignore. They are
                shifted here. In training mode, they default to `input_ids` if the encoders run.
            z_topic: The topic latent to decode with, of shape `(1, num_topics)` or `(batch_size, num_topics)`.
            z_sequence: The sequence latent to decode with, of shape `(1, sequence_size)` or
                `(batch_size, sequence_size)`.
            cache: The `cache` of the previous call. Its latents are the defaults.
            use_cache: Whether to return `cache`.
            kl_weight: The weight of both KL terms in the objective.
            discriminate: Whether the objective includes the discriminator's term in training mode.
            inputs_embeds: Rows of `get_input_embeddings()`, instead of `input_ids`.
            use_posterior: Whether to condition the logits on the latents that the encoders infer from the whole text.
                They then depend on later tokens, and their cross-entropy is not that of a language model.
            skip_logits: Whether to omit `logits`, which saves a pass through the decoder. If the encoders run, `loss`
                is then the objective per label in evaluation mode too.
            logits_to_keep: The number of final positions that `logits` covers, or 0 for all.
            past_key_values: The name of `cache` in transformers 5.17.
            output_hidden_states: Whether to return `hidden_states`. The default is that of the config.
            output_attentions: Whether to return `attentions`, which needs `attn_implementation="eager"`.
            return_dict: False converts the output to a tuple. The default is that of the config.
            **kwargs: `shift_labels`, which replaces `labels` and is aligned with the logits, and `num_items_in_batch`,
                the number of labels in all accumulated batches.

        Returns:
            The latents, the logits, the loss and its terms.

        Raises:
            TypeError: If `kwargs` has another argument.
            ValueError: If a latent has the wrong shape, or if the arguments contradict each other.
        """
        config = self.config
        # `Trainer` would require every parameter with "label" in its name to be in each batch.
        next_labels, num_items_in_batch = kwargs.pop("shift_labels", None), kwargs.pop("num_items_in_batch", None)
        reject_unused_arguments(kwargs)
        inputs = input_ids if inputs_embeds is None else inputs_embeds
        if inputs is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("Give exactly one of `input_ids` and `inputs_embeds`.")
        batch_size, length = inputs.shape[:2]
        cache = _validate_cache(past_key_values if cache is None else cache)
        use_cache = bool(use_cache) or cache is not None
        should_encode = not use_cache and all(value is None for value in (z_topic, z_sequence, inputs_embeds))
        if use_posterior and not should_encode:
            raise ValueError("`use_posterior` cannot be combined with a latent, `inputs_embeds` or a cache.")
        if attention_mask is not None:
            attention_mask = attention_mask[:, -length:]
        is_token = inputs.new_ones(batch_size, length).bool() if attention_mask is None else attention_mask.bool()
        if labels is None and should_encode and self.training:
            labels = input_ids
        counted_labels = next_labels  # The labels that `num_items_in_batch` counts.
        if next_labels is None and labels is not None:
            counted_labels, next_labels = labels[:, 1:], shift_labels_left(labels, is_token)

        fields = self._run_autoencoder(inputs, is_token, next_labels, kl_weight, discriminate) if should_encode else {}
        if not skip_logits or not should_encode:
            z = fields["pooler_output"] if use_posterior else self._join_latents(batch_size, z_topic, z_sequence, cache)
            decoded = self.decoder.decode(
                self.decoder.embed_tokens(inputs) if inputs_embeds is None else self.decoder.scale_embeddings(inputs),
                z,
                attention_mask,
                None if cache is None else cache.state,
                use_cache,
                bool(config.output_hidden_states if output_hidden_states is None else output_hidden_states),
                config.output_attentions if output_attentions is None else output_attentions,
            )
            fields |= {"hidden_states": decoded.hidden_states, "attentions": decoded.attentions}
            if use_cache:
                cache = FetLmCache(z) if cache is None else cache
                cache.z, cache.state, cache.length = z, decoded.state, cache.length + length
                fields |= {"cache": cache, "past_key_values": cache}
            if not skip_logits or next_labels is not None:
                hidden = decoded.hidden if next_labels is not None else decoded.hidden[:, -logits_to_keep:]
                logits = self._compute_logits(hidden, z)
                fields["logits"] = None if skip_logits else logits[:, -logits_to_keep:]

        if next_labels is not None:
            if should_encode and (self.training or skip_logits):
                total_loss = batch_size * fields["objective_loss"]
            else:
                total_loss = F.cross_entropy(logits.flatten(0, 1).float(), next_labels.flatten(), reduction="sum")
            fields["loss"] = self._normalize_loss(total_loss, next_labels, counted_labels, num_items_in_batch)
        output = self.output_class(**fields)
        return output if (config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def encode(self, input_ids: Tensor, lengths: Tensor, truncate: bool = False) -> EncoderOutput:
        """Encode right-padded `input_ids`, of shape `(batch_size, sequence_length)`, whose rows have `lengths`.

        The BiLSTM reads the first `config.passage_tokens` tokens, and the other encoders read all. With `truncate`,
        `inputs_embeds` and `target_ids` cover only those first tokens, which saves memory and changes no latent.
        """
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        is_token, is_last_token = positions < lengths[:, None], positions == lengths[:, None] - 1
        target_ids = input_ids.roll(-1, dims=1).masked_fill(is_last_token, self.config.eos_token_id)
        max_length = self.config.passage_tokens + 1  # With the start token.
        decoded_columns = slice(max_length if truncate else None)
        inputs_embeds = self._apply_dropout(self.decoder.embed_tokens(input_ids[:, decoded_columns]))
        encoder_inputs = self.decoder.prepare_encoder_inputs(inputs_embeds[:, :max_length])
        posterior = self.sequence_encoder(encoder_inputs, lengths.clamp(max=max_length))
        word_counts = memberships = None
        if self.topics is not None:
            word_counts = self.topics.count_words(input_ids, is_token.float())
            if self.lexical_encoder is not None and isinstance(self.topics, LsaTopicComponent):
                memberships = self.topics.compute_memberships(word_counts).detach()
        if self.lexical_encoder is not None:
            posterior = posterior.prepend_gaussian(*self.lexical_encoder(input_ids, is_token, memberships))
        target_ids = target_ids.masked_fill(~is_token, IGNORE_INDEX)[:, decoded_columns]
        return EncoderOutput(inputs_embeds, target_ids, posterior, word_counts)

    def infer_latents(self, encoded: EncoderOutput, sample: bool) -> Latents:
        """Return samples of the posteriors if `sample` is true, and otherwise their means."""
        z_sequence = encoded.sequence_posterior.rsample() if sample else encoded.sequence_posterior.mean
        if self.topics is None:
            empty = z_sequence[:, :0]
            return Latents(z_sequence, empty, empty, empty)
        concentration = self.topics(encoded.word_counts, z_sequence, self.decoder.embeddings.weight)
        log_z_topic = sample_log_dirichlet(concentration) if sample else compute_dirichlet_mean(concentration).log()
        return Latents(z_sequence, log_z_topic, concentration, self.topics.compute_prior_concentration(z_sequence))

    def compute_reconstruction_loss(self, encoded: EncoderOutput, z: Tensor) -> Tensor:
        """Return -log p(text | z), of shape `(batch_size,)`."""
        positions = PackedPositions.from_mask(encoded.target_ids != IGNORE_INDEX)
        hidden = positions.pack(self._apply_dropout(self.decoder(encoded.inputs_embeds, z)))
        target_ids = positions.pack(encoded.target_ids).clamp(min=0)
        output_layer = self.decoder.build_output_layer(hidden, z.index_select(0, positions.row_indices), target_ids)
        return -compute_text_log_likelihood(positions.unpack(-output_layer.compute_token_nll()))

    def run_discriminator(self, max_new_tokens: int) -> Tensor:
        """Generate texts from prior samples, and return how well the topic encoder recovers z_t (Section III-C).

        Only the decoder receives a gradient. Otherwise, it and the encoder could agree on an arbitrary code for z_t.

        Returns:
            The discriminator's objective, a scalar to maximize.
        """
        config, topics = self.config, self.topics
        assert topics is not None
        z_sequence = torch.randn(config.discriminator_texts, config.sequence_size, device=self.device)
        was_training = topics.training
        topics.eval()  # Generated texts must not update BatchNorm's statistics.
        try:
            with torch.no_grad():
                log_z_topic = sample_log_dirichlet(topics.compute_prior_concentration(z_sequence))
            z = torch.cat([log_z_topic.exp(), z_sequence], dim=1)
            word_counts = self._sample_word_counts(topics, z, max_new_tokens)
            frozen_parameters = {name: parameter.detach() for name, parameter in topics.named_parameters()}
            inputs = word_counts, z_sequence, self.decoder.embeddings.weight.detach()
            concentration = functional_call(topics, frozen_parameters, inputs)
        finally:
            topics.train(was_training)
        if config.discriminator_loss == "cross_entropy":
            return (log_z_topic.exp() * compute_dirichlet_mean(concentration).log()).sum(dim=1).mean()
        return compute_discriminator_objective(log_z_topic, concentration)

    def _run_autoencoder(
        self, input_ids: Tensor, is_token: Tensor, next_labels: Tensor | None, kl_weight: float, discriminate: bool
    ) -> dict[str, Any]:
        """Return the output fields that depend on the posteriors. Those of the objective need `next_labels`."""
        permutation = compute_right_padding_permutation(is_token)
        lengths = is_token.sum(dim=1)
        encoded = self.encode(input_ids.gather(1, permutation), lengths)
        latents = self.infer_latents(encoded, sample=self.training)
        fields = {
            "pooler_output": latents.z,
            "z_topic": latents.z_topic,
            "z_sequence": latents.z_sequence,
            "kl_sequence": encoded.sequence_posterior.kl,
        }
        if next_labels is not None:
            # The end-of-sequence token stays a target. Collators mask it if it is also the padding token.
            target_ids = next_labels.gather(1, permutation)
            is_eos = (target_ids == IGNORE_INDEX) & (encoded.target_ids == self.config.eos_token_id)
            encoded = encoded._replace(target_ids=encoded.target_ids.where(is_eos, target_ids))
            reconstruction = self.compute_reconstruction_loss(encoded, latents.z)
            objective = self._compute_objective(encoded, latents, -reconstruction, kl_weight, discriminate)
            fields |= {"reconstruction": reconstruction, "objective_loss": -objective}
        return fields | {"kl_topic": latents.kl_topic}

    def _join_latents(
        self, batch_size: int, z_topic: Tensor | None, z_sequence: Tensor | None, cache: FetLmCache | None
    ) -> Tensor:
        """Return z. A missing latent is that of `cache`, or else the corpus's mean z_t or the prior's mean z_s."""
        num_topics, sequence_size = self.config.num_topics, self.config.sequence_size
        if cache is not None:
            default_z = cache.z
        elif self.topics is not None:
            default_z = F.pad(self.topics.shares.float(), (0, sequence_size))[None]
        else:
            default_z = torch.zeros(1, sequence_size, device=self.device)
        z_topic = default_z[:, :num_topics] if z_topic is None else z_topic
        z_sequence = default_z[:, num_topics:] if z_sequence is None else z_sequence
        z_topic = expand_latent("z_topic", z_topic, batch_size, num_topics)
        return torch.cat([z_topic, expand_latent("z_sequence", z_sequence, batch_size, sequence_size)], dim=1)

    def _normalize_loss(
        self, total_loss: Tensor, next_labels: Tensor, counted_labels: Any, num_items_in_batch: Tensor | int | None
    ) -> Tensor:
        """Divide `total_loss` by the number of labels in this batch, or in all accumulated batches."""
        mean_loss = total_loss / (next_labels != IGNORE_INDEX).sum().clamp(min=1)
        if num_items_in_batch is None:
            return mean_loss
        if not self.training:
            # `Trainer` also counts each start token that follows left padding, which would lower the perplexity.
            total_loss = mean_loss * (counted_labels != IGNORE_INDEX).sum()
        return total_loss / torch.as_tensor(num_items_in_batch, device=total_loss.device).clamp(min=1)

    def _compute_objective(
        self,
        encoded: EncoderOutput,
        latents: Latents,
        text_log_likelihood: Tensor,
        kl_weight: float,
        discriminate: bool,
    ) -> Tensor:
        """Return the paper's objective L, plus the optional terms for mutual information and MMD."""
        config = self.config
        bow_log_likelihood = torch.zeros_like(text_log_likelihood)
        if self.topics is not None and encoded.word_counts is not None:
            word_log_probs = self.topics.compute_word_log_probs(latents.z_topic)
            bow_log_likelihood = compute_bow_log_likelihood(word_log_probs, encoded.word_counts)
        # Free bits, mutual information and MMD are statistics of the whole batch, across all processes. The first two
        # cover only the BiLSTM's dimensions of z_s, which would collapse if the lexical ones could satisfy them.
        lexical, bilstm = slice(config.lexical_size), slice(config.lexical_size, None)
        loc, log_variance, _ = encoded.sequence_posterior
        posterior = HouseholderFlowPosterior(*(all_gather(field[..., bilstm]) for field in encoded.sequence_posterior))
        objective = compute_vae_objective(
            text_log_likelihood,
            bow_log_likelihood,
            posterior.kl,
            latents.kl_topic,
            kl_weight=kl_weight,
            bag_weight=config.bag_weight,
            free_nats=config.free_nats,
        )
        objective = objective - kl_weight * compute_gaussian_kl(loc[:, lexical], log_variance[:, lexical]).mean()
        if self.training and config.information_weight:
            mutual_information = posterior.estimate_mutual_information(all_gather(latents.z_sequence[:, bilstm]))
            objective = objective + config.information_weight * mutual_information
        if self.training and config.mmd_weight and self.topics is not None:
            samples = latents.z_topic, sample_log_dirichlet(latents.prior_concentration).exp()
            objective = objective - config.mmd_weight * compute_squared_mmd(*map(all_gather, samples))
        if self.training and discriminate and config.discriminator_weight and self.topics is not None:
            discriminator_objective = self.run_discriminator(min(encoded.target_ids.shape[1], MAX_DISCRIMINATOR_TOKENS))
            objective = compute_total_objective(objective, discriminator_objective, config.discriminator_weight)
        return objective

    def _sample_word_counts(self, topics: TopicComponent, z: Tensor, max_new_tokens: int) -> Tensor:
        """Sample texts and return their bags of words, with the straight-through gradient of Eq. 9."""
        decoder = self.decoder
        start_ids = torch.full((len(z), 1), self.config.bos_token_id, device=z.device)
        with torch.no_grad():
            state = decoder.prefill(start_ids, z)
        token_ids, lengths = sample_tokens(decoder, z, state, SamplingOptions(max_new_tokens), allow_sync=False)
        is_token = torch.arange(token_ids.shape[1], device=z.device) < lengths[:, None]

        positions = PackedPositions.from_mask(is_token)
        hidden = decoder(decoder.embed_tokens(torch.cat([start_ids, token_ids[:, :-1]], dim=1)), z)
        output_layer = decoder.build_output_layer(
            positions.pack(hidden), z.index_select(0, positions.row_indices), positions.pack(token_ids)
        )
        logits, candidates = output_layer.compute_logits(), output_layer.candidates
        gumbel_noise = sample_conditional_gumbel_noise(logits, candidates.target_indices)
        relaxed_tokens = compute_gumbel_softmax(logits, gumbel_noise, self.config.gumbel_temperature)
        candidate_counts = positions.unpack(relaxed_tokens).sum(dim=1)
        candidate_words = topics.get_token_words()[candidates.token_ids]
        relaxed_counts = topics.sum_by_word(candidate_words.expand_as(candidate_counts), candidate_counts)
        return topics.count_words(token_ids, is_token.float()) + (relaxed_counts - relaxed_counts.detach())

    def _apply_dropout(self, values: Tensor) -> Tensor:
        """Apply one dropout mask to all positions of a text. A mask per position would take 5% of a CPU step."""
        if not self.training:
            return values
        return values * F.dropout(torch.ones_like(values[:, :1]), self.config.dropout)

    def _compute_logits(self, hidden: Tensor, z: Tensor) -> Tensor:
        """Return the logits for hidden states of shape `(batch_size, sequence_length, hidden_size)`."""
        logits = self.decoder.compute_logits(hidden.flatten(0, 1), z.repeat_interleave(hidden.shape[1], dim=0))
        return logits.unflatten(0, hidden.shape[:2])


class FetLmForCausalLM(FetLmModel):
    """The class that `AutoModelForCausalLM` loads. It differs from `FetLmModel` only in the order of its outputs."""

    output_class = FetLmCausalLmOutput


FetLmForCausalLM.register_for_auto_class("AutoModelForCausalLM")
# With label smoothing, `Trainer` shifts the labels only for the classes in this table. Others learn to copy the input.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.update(fetlm=FetLmForCausalLM.__name__, fetlm_base=FetLmModel.__name__)


def _validate_cache(cache: Any) -> FetLmCache | None:
    """Return `cache` if it is a `FetLmCache`, or None for the empty cache that `generate` creates."""
    if cache is None or isinstance(cache, FetLmCache):
        return cache
    if cache.get_seq_length():
        raise ValueError(f"`cache` must be the cache that this model returned, got a {type(cache).__name__}.")
    return None


# Diagnostics.


@torch.no_grad()
def compute_likelihood_bounds(model: FetLmModel, encoded: EncoderOutput, num_samples: int) -> dict[str, Tensor]:
    """Estimate upper bounds on each text's negative log-likelihood, and their terms.

    All estimates use the same `num_samples` posterior samples, so "importance_weighted" never exceeds "elbo".

    Returns:
        "importance_weighted", "elbo", "reconstruction", "kl_topic" and "kl_sequence", in nats, each of shape
        `(batch_size,)`.
    """
    posterior, terms = encoded.sequence_posterior, []
    for _ in range(num_samples):
        latents = model.infer_latents(encoded, sample=True)
        reconstruction = model.compute_reconstruction_loss(encoded, latents.z)
        log_ratio = posterior.log_prob(latents.z_sequence) - compute_standard_normal_log_prob(latents.z_sequence)
        if model.topics is not None:
            log_z_topic = latents.log_z_topic.double()
            log_ratio = log_ratio + compute_dirichlet_log_prob(log_z_topic, latents.posterior_concentration.double())
            log_ratio = log_ratio - compute_dirichlet_log_prob(log_z_topic, latents.prior_concentration.double())
        terms.append(torch.stack([reconstruction, -reconstruction - log_ratio, latents.kl_topic]).double())
    reconstructions, log_importance_weights, topic_kls = torch.stack(terms, dim=1)
    return {
        "importance_weighted": math.log(num_samples) - log_importance_weights.logsumexp(dim=0),
        "elbo": -log_importance_weights.mean(dim=0),
        "reconstruction": reconstructions.mean(dim=0),
        "kl_topic": topic_kls.mean(dim=0),
        "kl_sequence": posterior.kl.double(),
    }


@torch.no_grad()
def compute_latent_information(sequence_posterior: HouseholderFlowPosterior, latents: Latents) -> dict[str, float]:
    """Measure how much the latents encode about a set of texts, from their posteriors and one sample of each.

    Returns:
        "mutual_information" of z_s and "mutual_information_topic" of z_t with the text, in nats, and "active_units",
        the number of dimensions of z_s whose posterior mean varies between texts.
    """
    topic_information = 0.0
    concentration = latents.posterior_concentration.double()
    if concentration.numel():
        # The log density is linear in log z_t, so one matrix product evaluates all pairs.
        intercepts = compute_dirichlet_log_prob(torch.zeros_like(concentration), concentration)
        pairwise_log_probs = intercepts + latents.log_z_topic.double() @ (concentration - 1).T
        topic_information = float(estimate_mutual_information(pairwise_log_probs))
    return {
        "mutual_information": float(sequence_posterior.estimate_mutual_information(latents.z_sequence)),
        "mutual_information_topic": topic_information,
        "active_units": int((sequence_posterior.mean.var(dim=0, correction=0) > ACTIVE_UNIT_VARIANCE).sum()),
    }
