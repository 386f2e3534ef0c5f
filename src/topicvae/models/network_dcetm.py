"""dc-ETM, the deep-coupling hierarchical embedding topic model.

Yewen Li, Chaojie Wang, Zhibin Duan, Dongsheng Wang, Bo Chen, Bo An and Mingyuan Zhou. 'Alleviating "Posterior
Collapse" in Deep Topic Models via Policy Gradient.' NeurIPS 2022.

The file starts with the paper's equations, in the paper's order. The decoder, the encoder, the EM refinement and the
network follow. Layers are numbered from 0 and listed finest first, where the paper numbers them from 1.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .configuration_dcetm import DcEtmConfig
from .configuration_utils_topicvae import create_mismatch_error
from .editing_dcetm import TopicSplitter, edit_proportions
from .layers_topicvae import BatchNorm, WeightCache
from .ops_dcetm import (
    EPSILON,
    EULER_GAMMA,
    SparseCounts,
    SparsePoissonLikelihood,
    TopicWordSoftmax,
    WeibullSampleAndKl,
    find_nonzero_rows,
    is_kernel_enabled,
    normalize_rows,
    upcast,
)
from .preprocessing_dcetm import DcEtmPreprocessor, Documents
from .tree_dcetm import EditedTree, edit_prevalence, edit_topic_word_matrices

MIN_WEIBULL_SHAPE = 0.1
MAX_WEIBULL_SHAPE = 1e6
MIN_PRIOR_SHAPE = 1e-6
MIN_UNIFORM_NOISE = 1e-7
FEATURE_SCALE = 10.0  # Scales the coordinates of a unit feature vector to about 1.
PATH_SCORE_SMOOTHING = 1e-6


def compute_topic_matrix(child_embeddings: Tensor, parent_embeddings: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute Phi = softmax(beta_child^T beta_parent) over the children (Li et al., 2022, Eq. 1).

    Args:
        child_embeddings: The words or topics of the layer below, of shape `(num_children, embedding_size)`.
        parent_embeddings: Shape `(num_parents, embedding_size)`.
        bias: Added to the logits. It broadcasts to `(num_children, num_parents)`. The paper has none.

    Returns:
        Shape `(num_children, num_parents)`. Columns sum to 1.
    """
    logits = upcast(parent_embeddings @ child_embeddings.T)  # Transposed, since softmax is fastest on the last axis.
    if bias is not None:
        logits = logits + bias.T
    return logits.softmax(dim=1).T


def compute_prior_shape(parent_theta: Tensor, transition_matrix: Tensor) -> Tensor:
    """Compute the shape Phi theta of a layer's Gamma prior from the layer above (Li et al., 2022, Eq. 1).

    Args:
        parent_theta: Shape `(batch_size, num_parents)`.
        transition_matrix: Phi, of shape `(num_topics, num_parents)`.

    Returns:
        Shape `(batch_size, num_topics)`.
    """
    return upcast(parent_theta @ transition_matrix.T)


def normalize_layer_logits(layer_logits: Tensor) -> Tensor:
    """Compute alpha = softmax(xi), the weight of each layer's Poisson rates (Li et al., 2022, Eq. 1)."""
    return upcast(layer_logits).softmax(dim=0)


def sample_lower_layers(top_theta: Tensor, transition_matrices: Sequence[Tensor]) -> list[Tensor]:
    """Sample theta_l ~ Gamma(Phi_(l+1) theta_(l+1), 1) from the top down (Li et al., 2022, Eq. 1).

    Returns:
        Each layer's theta, of shape `(batch_size, num_topics)`. The last one is `top_theta`.
    """
    thetas = [top_theta]
    for transition_matrix in reversed(transition_matrices):
        thetas.insert(0, sample_gamma(compute_prior_shape(thetas[0], transition_matrix)))
    return thetas


def project_topics_by_product(finest_matrix: Tensor, transition_matrices: Sequence[Tensor]) -> list[Tensor]:
    """Compute PhiHat_l = Phi_0 Phi_1 ... Phi_l, the variant "alpha" (Li et al., 2022, Eq. 2).

    Returns:
        Each layer's topic-word matrix, of shape `(vocab_size, num_topics)`. The first one is `finest_matrix`.
    """
    return list(accumulate(transition_matrices, lambda product, phi: upcast(product @ phi), initial=finest_matrix))


def project_topics_by_embedding(
    word_embeddings: Tensor, topic_embeddings: Sequence[Tensor], bias: Tensor | None = None, floor: float = 0.0
) -> list[Tensor]:
    """Compute PhiHat_l = softmax(beta_words^T beta_l), the variant "beta" (Li et al., 2022, Eq. 3).

    Args:
        word_embeddings: Shape `(vocab_size, embedding_size)`.
        topic_embeddings: For each layer, shape `(num_topics, embedding_size)`.
        bias: Added to the logits, of shape `(vocab_size, 1)`. The paper has none.
        floor: The weight of a uniform distribution that is mixed into every topic. The paper has none.

    Returns:
        Each layer's topic-word matrix, of shape `(vocab_size, num_topics)`. Columns sum to 1.
    """
    if is_kernel_enabled("topic_word_softmax"):
        sizes = [len(layer) for layer in topic_embeddings]
        return list(TopicWordSoftmax.apply(word_embeddings, torch.cat(tuple(topic_embeddings)), bias, floor, sizes))
    matrices = [compute_topic_matrix(word_embeddings, layer, bias).contiguous() for layer in topic_embeddings]
    return [(1 - floor) * matrix + floor / len(word_embeddings) for matrix in matrices]


def split_counts(counts: Tensor, rates: Tensor) -> Tensor:
    """Compute the expected augmented counts x_l, which sum over the layers to x (Li et al., 2022, Eq. 4).

    They are constants in the backward pass, which gives Eq. 11 the gradient of the joint likelihood of Eq. 1.

    Args:
        counts: x, of shape `(batch_size, vocab_size)`.
        rates: Each layer's Poisson rates, of shape `(num_layers, batch_size, vocab_size)`.
    """
    return (counts * rates / rates.sum(dim=0)).detach()


def compute_kl_divergence(shape: Tensor, log_mean: Tensor, prior_shape: Tensor) -> Tensor:
    """Compute KL(Weibull || Gamma(prior_shape, 1)), one layer's term of the sum (Li et al., 2022, Eq. 9).

    Args:
        shape: The shape k of the Weibull posterior, of shape `(batch_size, num_topics)`.
        log_mean: The logarithm of its mean, of shape `(batch_size, num_topics)`.
        prior_shape: It broadcasts to `(batch_size, num_topics)`.

    Returns:
        The sum over the topics, of shape `(batch_size,)`.
    """
    expected_log_theta = _compute_weibull_log_scale(shape, log_mean) - EULER_GAMMA / shape
    divergence = shape.log() - prior_shape * expected_log_theta + log_mean.exp() + prior_shape.lgamma()
    return (divergence - EULER_GAMMA - 1).sum(dim=1)


def compute_log_likelihoods(
    counts: SparseCounts, thetas: Sequence[Tensor], topic_word_matrices: Sequence[Tensor], split: bool = False
) -> Tensor:
    """Compute ln Poisson(x_l | PhiHat_l theta_l), the first term of the ELBO (Li et al., 2022, Eq. 11).

    Args:
        counts: x.
        thetas: For each layer, shape `(batch_size, num_topics)`. With `split`, already multiplied by alpha_l.
        topic_word_matrices: For each layer, shape `(vocab_size, num_topics)`. Columns must sum to 1.
        split: Whether x_l follows Eq. 4. Otherwise x_l = x, as in the authors' code.

    Returns:
        Shape `(num_layers, batch_size)`.
    """
    if is_kernel_enabled("poisson"):
        return SparsePoissonLikelihood.apply(counts, split, *thetas, *topic_word_matrices)
    rates = torch.stack([compute_rates(*layer) for layer in zip(thetas, topic_word_matrices, strict=True)]) + EPSILON
    targets = split_counts(counts.to_dense(), rates) if split else counts.to_dense()
    return (targets * rates.log() - rates - torch.lgamma(targets + 1)).sum(dim=2)


def compute_elbo(rewards: Tensor) -> Tensor:
    """Sum the layers' `rewards` of shape `(num_layers, batch_size)` to the ELBO (Li et al., 2022, Eq. 11)."""
    return rewards.sum(dim=0)


def sample_weibull_noise(size: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Sample ln(-ln u) for a uniform u, the noise that `sample_theta` transforms.

    With several samples, the documents read overlapping windows of one random sequence for each sample. The values of
    one document are still independent, so the expectation of the objective is that of independent noise.

    Args:
        size: `(num_samples, batch_size, num_topics)`.
        device: The device of the result.
        dtype: The dtype of the result.
    """
    sample_count, batch_size, topic_count = size
    random_size = size if sample_count == 1 else (sample_count, batch_size + topic_count - 1)
    uniform = torch.rand(random_size, device=device, dtype=dtype).clamp_(MIN_UNIFORM_NOISE, 1 - MIN_UNIFORM_NOISE)
    noise = uniform.log_().neg_().log_()
    return noise if sample_count == 1 else noise.unfold(1, topic_count, 1)


def sample_theta(shape: Tensor, log_mean: Tensor, noise: Tensor) -> Tensor:
    """Sample theta = lambda (-ln u)^(1 / k) from the Weibull posterior (Li et al., 2022, Eq. 12).

    The product is computed in log space, because at k = 0.1 its factors exceed the range of float32.

    Args:
        shape: k, of shape `(batch_size, num_topics)`.
        log_mean: The logarithm of the mean, of shape `(batch_size, num_topics)`.
        noise: ln(-ln u), of shape `(num_samples, batch_size, num_topics)`.

    Returns:
        The mean of the samples, of shape `(batch_size, num_topics)`.
    """
    log_samples = _compute_weibull_log_scale(shape, log_mean) + noise / shape
    return log_samples.clamp(min=math.log(EPSILON)).exp().mean(dim=0)


def sample_theta_with_kl(shape: Tensor, log_mean: Tensor, prior_shape: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the results of `sample_theta` and `compute_kl_divergence`, which share one kernel."""
    if is_kernel_enabled("weibull"):
        return WeibullSampleAndKl.apply(shape, log_mean, prior_shape, noise)
    return sample_theta(shape, log_mean, noise), compute_kl_divergence(shape, log_mean, prior_shape)


def compute_rates(weighted_theta: Tensor, topic_word_matrix: Tensor) -> Tensor:
    """Compute a layer's action, the Poisson rates alpha_l PhiHat_l theta_l (Li et al., 2022, Eq. 13).

    Args:
        weighted_theta: alpha_l theta_l, of shape `(batch_size, num_topics)`.
        topic_word_matrix: PhiHat_l, of shape `(vocab_size, num_topics)`.

    Returns:
        Shape `(batch_size, vocab_size)`.
    """
    return upcast(weighted_theta @ topic_word_matrix.T)


def compute_rewards(log_likelihoods: Tensor, kl_divergences: Tensor, kl_weight: float = 1.0) -> Tensor:
    """Compute each layer's reward r_l, of shape `(num_layers, batch_size)` (Li et al., 2022, Eq. 14)."""
    return log_likelihoods - kl_weight * kl_divergences


def compute_action_values(rewards: Tensor, discount: float) -> Tensor:
    """Compute Q_l = r_l + discount * Q_(l-1), of shape `(num_layers, batch_size)` (Li et al., 2022, Eq. 15).

    An episode runs from the top layer down, so the future rewards of a layer are those of the layers below it.
    """
    return torch.stack(list(accumulate(rewards, lambda future_value, reward: reward + discount * future_value)))


def compute_policy_objective(action_values: Tensor) -> Tensor:
    """Sum `action_values` of shape `(num_layers, batch_size)` to the objective J (Li et al., 2022, Eq. 16).

    The samples are reparameterized, so one episode gives the gradient of every action value.
    """
    return action_values.sum(dim=0)


def compute_objective(rewards: Tensor, config: DcEtmConfig) -> Tensor:
    """Reduce `rewards` of shape `(num_layers, batch_size)` to each document's value of `config.objective`."""
    if config.objective == "elbo":
        return compute_elbo(rewards)
    return compute_policy_objective(compute_action_values(rewards, config.discount))


def compute_layer_reward_weights(config: DcEtmConfig) -> list[float]:
    """Compute the coefficient of each layer's reward in the objective, which is linear in the rewards."""
    return compute_objective(torch.eye(len(config.num_topics), dtype=torch.float64, device="cpu"), config).tolist()


def compute_weibull_shape(logits: Tensor, is_reciprocal: bool) -> Tensor:
    """Map the output of a shape head to k. The softplus of `logits` is 1 / k, or else k minus its minimum."""
    if is_reciprocal:
        return F.softplus(logits).clamp(1 / MAX_WEIBULL_SHAPE, 1 / MIN_WEIBULL_SHAPE).reciprocal()
    return F.softplus(logits) + MIN_WEIBULL_SHAPE


def _compute_weibull_log_scale(shape: Tensor, log_mean: Tensor) -> Tensor:
    """Compute ln lambda, where lambda = mean / Gamma(1 + 1 / k)."""
    return log_mean - torch.lgamma(1 + 1 / shape)


def sample_gamma(shape: Tensor) -> Tensor:
    """Sample positive values from Gamma(shape, 1)."""
    return torch.distributions.Gamma(shape + EPSILON, 1.0).sample() + EPSILON


class UpperEmbeddings(nn.Module):
    """A second set of embeddings, used only for the topic-word matrices above layer 0, as in the authors' code."""

    def __init__(self, config: DcEtmConfig) -> None:
        super().__init__()
        self.layer_sizes, self.word_floor = list(config.num_topics[1:]), config.word_floor
        self.words = nn.Parameter(torch.empty(config.vocab_size, config.embedding_size))
        self.topics = nn.Parameter(torch.empty(sum(self.layer_sizes), config.embedding_size))

    def forward(self, word_bias: Tensor | None) -> list[Tensor]:
        """Compute PhiHat, of shape `(vocab_size, num_topics)`, for each layer above layer 0."""
        return project_topics_by_embedding(self.words, self.topics.split(self.layer_sizes), word_bias, self.word_floor)


class DcEtmDecoder(nn.Module):
    """The parameters of the generative model: word embeddings, topic embeddings and their optional biases."""

    def __init__(self, config: DcEtmConfig) -> None:
        super().__init__()
        self.config = config
        self.layer_sizes = list(config.num_topics)
        self.word_embeddings = nn.Parameter(torch.empty(config.vocab_size, config.embedding_size))
        self.topic_embeddings = nn.Parameter(torch.empty(sum(self.layer_sizes), config.embedding_size))
        self.word_bias = nn.Parameter(torch.empty(config.vocab_size, 1)) if config.biases else None
        self.link_biases = nn.ParameterList(torch.empty(pair) for pair in pairwise(self.layer_sizes) if config.biases)
        has_layer_logits = config.likelihood == "split" or config.learn_layer_weights
        self.layer_logits = nn.Parameter(torch.empty(len(self.layer_sizes))) if has_layer_logits else None
        self.upper_embeddings = UpperEmbeddings(config) if config.has_upper_embeddings else None

    def compute_transition_matrices(self) -> list[Tensor]:
        """Compute Phi, of shape `(num_children, num_parents)`, for each pair of adjacent layers."""
        return [
            compute_topic_matrix(children, parents, self.link_biases[layer] if self.link_biases else None)
            for layer, (children, parents) in enumerate(pairwise(self.topic_embeddings.split(self.layer_sizes)))
        ]

    def compute_topic_word_matrices(self, transition_matrices: Sequence[Tensor]) -> list[Tensor]:
        """Compute PhiHat, of shape `(vocab_size, num_topics)`, for the finest `len(transition_matrices) + 1` layers."""
        layers = self.topic_embeddings.split(self.layer_sizes)[: len(transition_matrices) + 1]
        if self.config.variant == "beta" and self.config.skip_connections and self.upper_embeddings is None:
            return project_topics_by_embedding(self.word_embeddings, layers, self.word_bias, self.config.word_floor)
        [finest] = project_topics_by_embedding(self.word_embeddings, layers[:1], self.word_bias, self.config.word_floor)
        if self.upper_embeddings is None:
            return project_topics_by_product(finest, transition_matrices)
        return [finest, *self.upper_embeddings(self.word_bias)[: len(transition_matrices)]]

    def compute_layer_weights(self) -> Tensor:
        """Compute alpha, of shape `(num_layers,)`. It is uniform unless the config makes it a parameter."""
        layer_count, device = len(self.layer_sizes), self.topic_embeddings.device
        if not self.config.skip_connections:
            return torch.eye(layer_count, device=device)[0]
        if self.layer_logits is None:
            return torch.full((layer_count,), 1 / layer_count, device=device)
        return normalize_layer_logits(self.layer_logits)


class CountProjection(nn.Module):
    """The paper's input layer, a linear map of the raw counts."""

    def __init__(self, config: DcEtmConfig) -> None:
        super().__init__()
        self.dropout = config.word_dropout
        self.weight = nn.Parameter(torch.empty(config.vocab_size, config.hidden_size))

    def forward(self, counts: SparseCounts) -> Tensor:
        """Return features of shape `(batch_size, hidden_size)`."""
        return counts.matmul(self.weight, F.dropout(counts.counts, self.dropout, self.training))


class LsaProjection(nn.Module):
    """A fixed input layer that projects the idf weights of a document's distinct words onto a low-rank basis."""

    idf: Tensor
    projection: Tensor

    def __init__(self, config: DcEtmConfig) -> None:
        super().__init__()
        self.dropout = config.word_dropout
        self.noise_std = config.feature_noise / config.feature_size**0.5
        self.register_buffer("idf", torch.empty(config.vocab_size))
        self.register_buffer("projection", torch.empty(config.vocab_size, config.feature_size))

    def forward(self, counts: SparseCounts) -> Tensor:
        """Return unit vectors of shape `(batch_size, feature_size)`, with added noise in training mode."""
        # Dropout and noise make the encoder assign similar topics to similar documents.
        weights = F.dropout(counts.compute_normalized_weights(self.idf), self.dropout, self.training)
        features = normalize_rows(counts.matmul(self.projection, weights))
        return features + self.noise_std * torch.randn_like(features) if self.training else features


class EmbeddingProjection(nn.Module):
    """A fixed input layer that centers pretrained document embeddings on the training corpus."""

    mean: Tensor

    def __init__(self, config: DcEtmConfig) -> None:
        super().__init__()
        self.noise_std = config.feature_noise / config.pretrained_size**0.5
        self.register_buffer("mean", torch.empty(config.pretrained_size))

    def forward(self, embeddings: Tensor, norm: float = 1.0) -> Tensor:
        """Return vectors of length `norm` in the shape of `embeddings`, with noise in training mode. 0 stays 0."""
        features = normalize_rows(embeddings - self.mean, norm * find_nonzero_rows(embeddings)[:, None])
        return features + norm * self.noise_std * torch.randn_like(features) if self.training else features


class PostNormBlock(nn.Module):
    """A two-layer residual MLP whose sum is normalized, as in the authors' code."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        # Batch normalization would cancel a bias in the second layer.
        self.mlp = nn.Sequential(
            nn.Linear(hidden_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, hidden_size, bias=False)
        )
        self.norm = BatchNorm(hidden_size)

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Transform `hidden_states` of shape `(batch_size, hidden_size)`."""
        return self.norm(hidden_states + self.mlp(hidden_states)).relu()


class LayerPosterior(NamedTuple):
    """The encoder's output for one layer.

    Attributes:
        log_mean: The logarithm of the posterior mean, of shape `(batch_size, num_topics)`.
        theta: A sample in training mode, and the mean otherwise.
        shape: The shape parameter of the Weibull posterior. Computed only together with `kl`.
        kl: The KL divergence from the prior, of shape `(batch_size,)`. Computed in training mode or on request.
    """

    log_mean: Tensor
    theta: Tensor
    shape: Tensor | None = None
    kl: Tensor | None = None


class DcEtmEncoder(nn.Module):
    """The inference network: a residual MLP that runs upward, then a Weibull head for each layer from the top down."""

    def __init__(self, config: DcEtmConfig) -> None:
        super().__init__()
        self.config = config
        sizes, hidden_size = list(config.num_topics), config.hidden_size
        self.has_reciprocal_shape = config.shape_head == "reciprocal"
        is_lsa = config.encoder == "lsa"
        norm_class = nn.LayerNorm if is_lsa else BatchNorm
        self.reader = LsaProjection(config) if is_lsa else CountProjection(config)
        self.embedding_projection = EmbeddingProjection(config) if config.pretrained_size else None
        input_size = config.pretrained_size + config.feature_size
        self.stem: nn.Module
        if is_lsa:
            self.stem = nn.Linear(input_size, hidden_size)
        else:
            self.stem = nn.Identity() if config.post_norm else nn.Sequential(norm_class(hidden_size), nn.ReLU())
        self.blocks = nn.ModuleList(
            PostNormBlock(hidden_size)
            if config.post_norm
            else nn.Sequential(nn.Linear(hidden_size, hidden_size), norm_class(hidden_size), nn.ReLU())
            for _ in sizes
        )
        # Below the top layer, a head also reads the shape of its layer's prior.
        head_sizes = [*((hidden_size + size, size) for size in sizes[:-1]), (hidden_size, sizes[-1])]
        self.mean_heads = nn.ModuleList(nn.Linear(*size) for size in head_sizes)
        self.shape_heads = nn.ModuleList(nn.Linear(*size) for size in head_sizes)
        # A direct path from the features to the topic logits, which a warm start sets to the cluster centroids.
        self.shortcut = nn.Linear(input_size, sum(sizes), bias=False) if is_lsa else None

    def compute_features(self, documents: Documents, scale: float = 1.0) -> Tensor:
        """Apply the input layers. With the "lsa" encoder, rows have a norm of about `scale`, and end with LSA."""
        features = self.reader(documents.counts)
        if self.embedding_projection is None:
            return scale * features
        weight = self.config.embedding_weight
        scale /= math.hypot(1, weight)
        embedding_features = self.embedding_projection(documents.embeddings, scale * weight)
        return torch.cat([embedding_features.to(features), scale * features], dim=1)

    def forward(
        self, documents: Documents, transition_matrices: Sequence[Tensor], return_kl: bool = False
    ) -> list[LayerPosterior]:
        """Infer each layer's posterior.

        Args:
            documents: The documents.
            transition_matrices: The output of `DcEtmDecoder.compute_transition_matrices`.
            return_kl: Whether to compute the KL divergences outside training mode too.
        """
        sizes, lengths = list(self.config.num_topics), documents.counts.lengths.clamp(min=1)
        log_lengths = lengths.log()
        features = self.compute_features(documents, 1.0 if self.shortcut is None else FEATURE_SCALE)
        shortcut_logits = None if self.shortcut is None else self.shortcut(features).split(sizes, dim=1)
        hidden_states = self._compute_hidden_states(features)

        if self.training:
            noise_size = (self.config.draws, lengths.shape[0], sum(sizes))
            noise = sample_weibull_noise(noise_size, lengths.device, lengths.dtype).split(sizes, dim=2)
        posteriors: list[LayerPosterior] = []
        for layer in reversed(range(len(sizes))):
            head_input = hidden_states[layer + 1]
            if layer == len(sizes) - 1:
                prior_shape = lengths.new_full((), self.config.prior_shape)
            else:
                prior_shape = compute_prior_shape(posteriors[0].theta, transition_matrices[layer])
                prior_shape = F.threshold(prior_shape, MIN_PRIOR_SHAPE, MIN_PRIOR_SHAPE)  # Faster than `clamp`.
                prior_features = prior_shape if shortcut_logits is None else prior_shape / lengths
                head_input = torch.cat([head_input, prior_features.to(head_input.dtype)], dim=1)

            mean_logits = upcast(self.mean_heads[layer](head_input))
            if shortcut_logits is None:
                log_mean = (F.softplus(mean_logits) + EPSILON).log()
            else:  # The "lsa" encoder predicts proportions of the document's length.
                log_mean = (mean_logits + shortcut_logits[layer]).log_softmax(dim=1) + log_lengths

            if not (self.training or return_kl):
                posteriors.insert(0, LayerPosterior(log_mean, log_mean.exp()))
                continue
            shape = compute_weibull_shape(upcast(self.shape_heads[layer](head_input)), self.has_reciprocal_shape)
            if self.training:
                theta, kl = sample_theta_with_kl(shape, log_mean, prior_shape, noise[layer])
            else:
                theta, kl = log_mean.exp(), compute_kl_divergence(shape, log_mean, prior_shape)
            posteriors.insert(0, LayerPosterior(log_mean, theta, shape, kl))
        return posteriors

    def infer_logits(self, documents: Documents, transition_matrices: Sequence[Tensor]) -> list[Tensor]:
        """Return each layer's `log_mean` from `forward`, up to a constant for each document, without a gradient.

        With the "lsa" encoder, a head reads the parent layer's proportions, in which the document's length cancels.
        """
        if self.training or self.shortcut is None:
            return [posterior.log_mean for posterior in self(documents, transition_matrices)]
        features = self.compute_features(documents, FEATURE_SCALE)
        hidden_states = self._compute_hidden_states(features)[1:]
        logits = list(upcast(self.shortcut(features)).split(list(self.config.num_topics), dim=1))
        heads = list(self.mean_heads)
        logits[-1] = logits[-1] + heads[-1](hidden_states[-1])
        for layer in reversed(range(len(transition_matrices))):
            parent_proportions = logits[layer + 1].softmax(dim=1)
            head_logits = _apply_head(
                heads[layer], hidden_states[layer], parent_proportions, transition_matrices[layer]
            )
            logits[layer] = upcast(head_logits).add_(logits[layer])
        return logits

    def _compute_hidden_states(self, features: Tensor) -> list[Tensor]:
        hidden_states = [self.stem(features)]
        for block in self.blocks:
            output = block(hidden_states[-1])
            hidden_states.append(output if isinstance(block, PostNormBlock) else hidden_states[-1] + output)
        return hidden_states


def _apply_head(
    head: nn.Module, hidden_states: Tensor, parent_proportions: Tensor, transition_matrix: Tensor
) -> Tensor:
    """Apply the affine `head` to `hidden_states` and the prior's shape, with the products in the cheaper order."""
    batch_size, hidden_size = hidden_states.shape
    if torch.compiler.is_exporting() or batch_size <= 2 * (hidden_size + transition_matrix.shape[1]):
        prior_shape = compute_prior_shape(parent_proportions, transition_matrix)
        return head(torch.cat([hidden_states, prior_shape.to(hidden_states.dtype)], dim=1))
    # Multiply Phi into the head first. Calling it on a basis, instead of reading its weight, includes any adapter.
    basis = torch.block_diag(torch.eye(hidden_size).to(transition_matrix), transition_matrix.T)
    outputs = upcast(head(F.pad(basis, (0, 0, 0, 1)).to(hidden_states.dtype)))
    weight, bias = outputs[:-1] - outputs[-1], outputs[-1]
    return torch.addmm(bias, torch.cat([upcast(hidden_states), parent_proportions], dim=1), weight)


@dataclass(frozen=True)
class TopicMatrices:
    """The decoder's output, which does not depend on the batch. Treat the tensors as read-only.

    Attributes:
        layer_transition_matrices: Phi for each pair of adjacent layers, of shape `(num_children, num_parents)`.
        topic_word_matrices: PhiHat for each layer, of shape `(vocab_size, num_topics)`.
        parents: For each layer except the top, the parent of each topic. Empty where `ancestors` is.
        ancestors: The output of `compute_ancestors`. Empty in training mode, unless the config has `parents`.
    """

    layer_transition_matrices: tuple[Tensor, ...]
    topic_word_matrices: tuple[Tensor, ...]
    parents: tuple[Tensor, ...]
    ancestors: tuple[Tensor, ...]

    def get_version_counters(self) -> list[int]:
        """Return each tensor's count of in-place modifications, for which torch has no public accessor."""
        tensors = *self.layer_transition_matrices, *self.topic_word_matrices, *self.parents, *self.ancestors
        return [tensor._version for tensor in tensors]  # noqa: SLF001


def compute_ancestors(parents: Sequence[Tensor], leaf_count: int, device: torch.device) -> list[Tensor]:
    """Compute the ancestor of each finest topic in every layer.

    Args:
        parents: For each layer except the top, the parent of each topic.
        leaf_count: The number of topics in the finest layer.
        device: The device of `parents`.

    Returns:
        For each layer, topic indices of shape `(leaf_count,)`. In layer 0, each topic is its own ancestor.
    """
    ancestors = [torch.arange(leaf_count, device=device)]
    for layer_parents in parents:
        ancestors.append(layer_parents[ancestors[-1]])
    return ancestors


def accumulate_prevalence(leaf_prevalence: Tensor, ancestors: Sequence[Tensor], layer_sizes: Sequence[int]) -> Tensor:
    """Sum the prevalence of the finest topics over the descendants of every topic.

    Args:
        leaf_prevalence: Shape `(leaf_count,)`.
        ancestors: The output of `compute_ancestors`.
        layer_sizes: The number of topics in each layer.

    Returns:
        The prevalence of all layers, of shape `(sum(layer_sizes),)`.
    """
    layers = zip(ancestors, layer_sizes, strict=True)
    return torch.cat([leaf_prevalence.new_zeros(size).index_add_(0, ids, leaf_prevalence) for ids, size in layers])


def compute_path_scores(topic_weights: Sequence[Tensor], parents: Sequence[Tensor]) -> Tensor:
    """Multiply a document's topic weights along each path from a finest topic to the top layer.

    The result is correct up to a factor for each document, which keeps it from underflowing.

    Args:
        topic_weights: For each layer, shape `(batch_size, num_topics)`.
        parents: For each layer except the top, the parent of each topic.

    Returns:
        Shape `(batch_size, leaf_count)`.
    """
    scores = topic_weights[-1] + PATH_SCORE_SMOOTHING
    for weights, layer_parents in zip(topic_weights[-2::-1], reversed(parents), strict=True):
        scores /= scores.amax(dim=1, keepdim=True)
        scores = scores.index_select(1, layer_parents).mul_(weights + PATH_SCORE_SMOOTHING)
    return scores


@torch.no_grad()
def refine_proportions(
    counts: SparseCounts, logits: Sequence[Tensor], topics: TopicMatrices, config: DcEtmConfig
) -> list[Tensor]:
    """Fit each layer's proportions to the counts by `config.refine_steps` steps of EM. The paper has no such step.

    Args:
        counts: The documents.
        logits: For each layer, the encoder's logits of shape `(batch_size, num_topics)`. They give the initial
            proportions and the mode of the Dirichlet prior.
        topics: The topic matrices, which stay fixed.
        config: The source of `refine_steps`, `refine_prior`, `refine_power` and `branch_weight`.

    Returns:
        For each layer, proportions of shape `(batch_size, num_topics)`.
    """
    prior_weight, branch_weight = config.refine_prior, config.branch_weight  # Reading a config attribute is slow.
    # An EM step does not depend on the scale of theta, so only the last result is normalized.
    thetas = priors = [
        (config.refine_power * layer_logits).softmax(dim=1).mul_(prior_weight) for layer_logits in logits
    ]
    for _ in range(config.refine_steps):
        # The expected number of words from topic k is theta_k * sum_w x_w phi_wk / rate_w.
        thetas = [
            prior.addcmul(theta, counts.matmul(matrix, counts.counts / counts.compute_rates(theta, matrix)))
            for theta, matrix, prior in zip(thetas, topics.topic_word_matrices, priors, strict=True)
        ]
        if branch_weight and len(thetas) > 1:
            # EM fits the layers independently. Pseudo-counts on the most probable paths make them consistent.
            path_counts = compute_path_scores(thetas, topics.parents).square_()
            thetas[0] += path_counts.mul_(branch_weight * counts.lengths / path_counts.sum(dim=1, keepdim=True))
            for theta, parents in zip(thetas[1:], topics.parents, strict=True):
                path_counts = torch.zeros_like(theta).scatter_add_(1, parents.expand_as(path_counts), path_counts)
                theta += path_counts
    return [theta.div_(theta.sum(dim=1, keepdim=True)) for theta in thetas]


def _fill_empty_documents(
    documents: Documents, proportions: Sequence[Tensor], prevalence: Sequence[Tensor]
) -> list[Tensor]:
    """Replace each layer's proportions with its prevalence in the documents that have no known word."""
    layers = zip(proportions, prevalence, strict=True)
    if torch.is_inference_mode_enabled() and proportions[0].is_cpu:  # Overwrite the few rows, if any, in place.
        empty_rows = (~documents.has_content).nonzero()[:, 0]
        return [layer.index_put_((empty_rows,), row.to(layer)) if len(empty_rows) else layer for layer, row in layers]
    has_content = documents.has_content[:, None]
    return [torch.where(has_content, *layer) for layer in layers]


class OutlierDetector(nn.Module):
    """Finds the documents that resemble no group of training documents. The paper has no such step.

    Attributes:
        prototypes: The centroids of those groups, of shape `(prototype_count, num_features)`.
        threshold: The similarity to the nearest prototype below which a document is an outlier.
    """

    prototypes: Tensor
    threshold: Tensor

    def __init__(self, config: DcEtmConfig) -> None:
        super().__init__()
        feature_size = config.pretrained_size or config.feature_size
        self.register_buffer("prototypes", torch.zeros(config.prototype_count, feature_size))
        self.register_buffer("threshold", torch.zeros(()))

    def forward(self, features: Tensor) -> Tensor:
        """Return a mask of shape `(batch_size,)` for the output of `DcEtmModel.compute_outlier_features`."""
        return (features @ self.prototypes.to(features).T).amax(dim=1) < self.threshold


class _SkipInitialization(TorchFunctionMode):
    """Disables `torch.nn.init`, whose random functions import SymPy on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if getattr(func, "__module__", None) == nn.init.__name__ else func(*args, **(kwargs or {}))


class DcEtmNetwork(nn.Module):
    """The modules of `DcEtmModel`, and inference with them.

    The commands that only infer use it without `PreTrainedModel`, whose import takes longer than that of torch.
    """

    config: DcEtmConfig
    topic_shares: Tensor

    @classmethod
    def from_state_dict(cls, config: DcEtmConfig, state_dict: Mapping[str, Tensor]) -> Self:
        """Build a network in evaluation mode. A missing, unexpected or misshapen weight raises `ValueError`."""
        network = cls()
        with (
            torch.device("meta"),
            _SkipInitialization(),
        ):  # No storage is allocated for sizes that only the config claims.
            network.build_modules(config)
        expected = network.state_dict()
        invalid_keys = expected.keys() ^ state_dict.keys() or {
            key for key, tensor in expected.items() if tensor.shape != state_dict[key].shape
        }
        if invalid_keys:
            raise create_mismatch_error(min(invalid_keys))
        network.load_state_dict(
            {key: state_dict[key].to(tensor.dtype) for key, tensor in expected.items()}, assign=True
        )
        return network.eval()

    def build_modules(self, config: DcEtmConfig) -> None:
        """Create the modules and the buffers, without initializing their values."""
        self.config = config
        self.preprocessor = DcEtmPreprocessor(config)
        self.encoder = DcEtmEncoder(config)
        self.decoder = DcEtmDecoder(config)
        self.outlier_detector = OutlierDetector(config) if config.prototype_count else None
        self.register_buffer("topic_shares", torch.empty(sum(config.num_topics)))
        self._topic_cache: WeightCache[tuple[TopicMatrices, list[int]]] = WeightCache()
        self._edit_cache: WeightCache[EditedTree | None] = WeightCache()
        self.splitter: TopicSplitter | None = None
        if (edited_tree := config.build_edited_tree()) and (part_count := edited_tree.part_count):
            feature_size = (
                config.pretrained_size + config.feature_size if config.encoder == "lsa" else config.hidden_size
            )
            shapes = (part_count, feature_size), (part_count,), (part_count, config.vocab_size)
            self.splitter = TopicSplitter(*map(torch.zeros, shapes))

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.topic_shares.device

    def get_prevalence(self) -> tuple[Tensor, ...]:
        """Return each layer's topic prevalence, of shape `(num_topics,)`. Training updates it as a moving average.

        With `config.parents`, it is the fraction of the documents whose strongest finest topic is the topic or one of
        its descendants. Otherwise, it is the topic's mean proportion.
        """
        return self.topic_shares.split(list(self.config.num_topics))

    def compute_parents(self, transition_matrices: Sequence[Tensor]) -> list[Tensor]:
        """Return `config.parents`, or else the maximum of Phi times the parent's prevalence for each child."""
        if self.config.parents is not None:
            return [torch.tensor(layer_parents, device=self.device) for layer_parents in self.config.parents]
        return [
            (matrix * parent_prevalence).argmax(dim=1)
            for matrix, parent_prevalence in zip(transition_matrices, self.get_prevalence()[1:], strict=True)
        ]

    def get_topic_matrices(self) -> TopicMatrices:
        """Return the decoder's matrices for the current weights and config.

        Computing them costs as much as inference on thousands of documents. In evaluation mode, without gradients or
        autocast, this method therefore returns the same object until a decoder weight, the prevalence, the config or
        one of the returned tensors changes. Every call compares all of those weights with a snapshot.
        """
        if not self._can_cache_topic_matrices():
            self._topic_cache.clear()
            return self._compute_topic_matrices()

        def compute_entry() -> tuple[TopicMatrices, list[int]]:
            topics = self._compute_topic_matrices()
            return topics, topics.get_version_counters()

        config = self.decoder.config
        settings = config.variant, config.skip_connections, config.word_floor, str(config.parents)
        weights = [*self.decoder.parameters(), self.topic_shares]
        topics, versions = self._topic_cache.get_or_compute(weights, compute_entry, settings)
        if topics.get_version_counters() != versions:  # A caller modified a cached tensor in place.
            self._topic_cache.clear()
            topics, _ = self._topic_cache.get_or_compute(weights, compute_entry, settings)
        return topics

    def _can_cache_topic_matrices(self) -> bool:
        is_autocast_enabled = torch.is_autocast_enabled(self.topic_shares.device.type)
        return not (self.training or torch.is_grad_enabled() or is_autocast_enabled or torch.compiler.is_compiling())

    def _compute_topic_matrices(self) -> TopicMatrices:
        transition_matrices = self.decoder.compute_transition_matrices()
        topic_word_matrices = self.decoder.compute_topic_word_matrices(transition_matrices)
        parents, ancestors = [], []
        if not self.training or self.config.parents is not None:
            parents = self.compute_parents(transition_matrices)
            ancestors = compute_ancestors(parents, self.config.num_topics[0], self.device)
        return TopicMatrices(tuple(transition_matrices), tuple(topic_word_matrices), tuple(parents), tuple(ancestors))

    @torch.no_grad()
    def infer_proportions(self, documents: Documents, topics: TopicMatrices) -> list[Tensor]:
        """Infer each layer's proportions, of shape `(batch_size, num_topics)`, with `topics` that batches can share."""
        logits = self.encoder.infer_logits(documents, topics.layer_transition_matrices)
        return self._compute_proportions(documents, logits, topics)

    def get_edited_tree(self) -> EditedTree | None:
        """Return the result of `config.build_edited_tree`, which is the same object until the config changes."""
        config = self.config
        if not (config.edits or config.topic_ids):
            return None
        settings = str((config.num_topics, config.parents, config.topic_ids, config.edits))
        return self._edit_cache.get_or_compute((), config.build_edited_tree, settings)

    def get_edited_prevalence(self) -> Sequence[Tensor]:
        """Return the result of `get_prevalence` after the edits."""
        tree, prevalence = self.get_edited_tree(), self.get_prevalence()
        if tree is None:
            return prevalence
        return [layer.to(prevalence[0]) for layer in edit_prevalence(tree, prevalence[0].double())]

    def apply_edits_to_topics(self, topic_word_matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the network's `topic_word_matrices` after the edits."""
        if (tree := self.get_edited_tree()) is None:
            return topic_word_matrices
        word_fractions = None if self.splitter is None else upcast(self.splitter.word_fractions)
        return edit_topic_word_matrices(tree, topic_word_matrices, upcast(self.get_prevalence()[0]), word_fractions)

    @torch.no_grad()
    def infer_edited_proportions(self, documents: Documents, topics: TopicMatrices) -> tuple[list[Tensor], Tensor]:
        """Return the result of `infer_proportions` after the edits, and whether each document's topic was deleted."""
        proportions, is_deleted = self._apply_edits(documents, self.infer_proportions(documents, topics), topics)
        return proportions, torch.zeros_like(
            proportions[0][:, 0], dtype=torch.bool
        ) if is_deleted is None else is_deleted

    def _apply_edits(
        self, documents: Documents, proportions: list[Tensor], topics: TopicMatrices
    ) -> tuple[list[Tensor], Tensor | None]:
        if (tree := self.get_edited_tree()) is None:
            return proportions, None
        part_logits = None if self.splitter is None else self.splitter(upcast(self.encoder.compute_features(documents)))
        proportions, is_deleted = edit_proportions(tree, proportions, topics.ancestors, part_logits)
        proportions = _fill_empty_documents(documents, proportions, self.get_edited_prevalence())
        return proportions, is_deleted & documents.has_content

    @torch.no_grad()
    def find_outliers(self, documents: Documents) -> Tensor:
        """Return the result of `find_network_outliers`, and also mark the documents whose topic was deleted."""
        is_outlier, tree = self.find_network_outliers(documents), self.get_edited_tree()
        if tree is None or all(edit["type"] != "delete" for edit in tree.leaf_edits):
            return is_outlier
        return is_outlier | self.infer_edited_proportions(documents, self.get_topic_matrices())[1]

    @torch.no_grad()
    def find_network_outliers(self, documents: Documents) -> Tensor:
        """Return whether each document fits no topic, of shape `(batch_size,)`. One without a known word fits none."""
        if self.outlier_detector is None:
            return ~documents.has_content
        return ~documents.has_content | self.outlier_detector(self.compute_outlier_features(documents))

    def compute_outlier_features(self, documents: Documents) -> Tensor:
        """Return the embeddings, or else the LSA features scaled down by the unknown words that they omit."""
        if documents.embeddings is not None:
            return documents.embeddings
        features = upcast(self.encoder.reader(documents.counts))
        return features if documents.coverage is None else features * documents.coverage.sqrt()[:, None]

    def build_documents(self, counts: SparseCounts) -> Documents:
        """Build inputs from term counts alone. The embeddings are pooled from the terms if static, and otherwise 0."""
        if self.config.static_embeddings:
            return Documents(
                counts, self.preprocessor.pool_token_vectors(counts.word_ids, counts.counts, counts.offsets)
            )
        size = self.config.pretrained_size
        return Documents(counts, counts.counts.new_zeros(len(counts), size) if size else None)

    def _compute_proportions(
        self, documents: Documents, logits: Sequence[Tensor], topics: TopicMatrices
    ) -> list[Tensor]:
        counts = documents.counts
        if self.training or not self.config.refine_steps:
            proportions = [layer_logits.softmax(dim=1) for layer_logits in logits]
        else:
            if isinstance(self.encoder.reader, LsaProjection):
                counts = counts.reweight(self.encoder.reader.idf, self.config.rarity_power)
            proportions = refine_proportions(counts, logits, topics, self.config)
        return _fill_empty_documents(documents, proportions, self.get_prevalence())
