"""Initialization of dc-ETM from clusters of documents, or as a random tree."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from ...models.modeling_dcetm import DcEtmModel
from ...models.network_dcetm import FEATURE_SCALE, DcEtmDecoder, DcEtmEncoder, LsaProjection
from ...models.ops_dcetm import SparseCounts
from ...models.preprocessing_dcetm import Documents
from ...training.lsa import compute_principal_axes, fit_lsa

MEMBERSHIP_SHARPNESS = 1.6  # relative to the encoder's; gives the soft memberships from which topics are estimated
WORD_PSEUDOCOUNT = 0.01
TRANSITION_PSEUDOCOUNT = 0.01
INITIAL_SHAPE_BIAS = 2.0
# A topic's transition logit is about 12 under its parent, 4 under its parent's siblings, and 0 in other trees.
TREE_EMBEDDING_NORM = 4.5
TREE_NOISE_NORM = 1.4  # relative to the parent's embedding


@torch.no_grad()
def fit_input_layers(encoder: DcEtmEncoder, documents: Documents) -> None:
    """Set the LSA projection and the mean embedding of `encoder`, if it has them, from `documents`."""
    if isinstance(lsa := encoder.reader, LsaProjection):
        lsa.idf, lsa.projection = fit_lsa(documents.counts, lsa.projection.shape[1])
    if encoder.embedding_projection is not None and documents.embeddings is not None:
        encoder.embedding_projection.mean = documents.embeddings.mean(0)


@torch.no_grad()
def initialize_random_tree(decoder: DcEtmDecoder, documents: SparseCounts) -> None:
    """Make each topic's embedding a random perturbation of its parent's, and each topic resemble the word frequencies.

    Small independent embeddings give nearly uniform transition matrices. Their product in Eq. 2 then makes the upper
    topics identical, which is a saddle point of the objective.

    Args:
        decoder: A decoder with small random word embeddings. It is modified in place.
        documents: A sample of the training documents.
    """
    embeddings = decoder.topic_embeddings.normal_()
    embeddings.copy_(F.normalize(embeddings, dim=1))
    for parents, children in pairwise(reversed(embeddings.split(decoder.layer_sizes))):
        parent_ids = torch.arange(len(children)) % len(parents)
        children.copy_(F.normalize(parents[parent_ids] + TREE_NOISE_NORM * children, dim=1))
    embeddings *= TREE_EMBEDDING_NORM
    # The first coordinate acts as a word bias, so that the topics need not move together to learn the frequencies.
    word_counts = torch.ones(documents.vocab_size).index_add_(0, documents.word_ids, documents.counts)
    embeddings[:, 0] = 1
    decoder.word_embeddings[:, 0] = word_counts.log() - word_counts.log().mean()
    if decoder.upper_embeddings is not None:
        decoder.upper_embeddings.words.copy_(decoder.word_embeddings)
        decoder.upper_embeddings.topics.copy_(embeddings[decoder.layer_sizes[0] :])


@torch.no_grad()
def initialize_topics(
    model: DcEtmModel, documents: Documents, centroids: list[Tensor], labels: list[Tensor], sharpness: float
) -> None:
    """Initialize each topic to the word distribution of a document cluster, and the encoder to predict the clusters.

    Args:
        model: A model on the CPU whose input layers are fitted. It is modified in place.
        documents: A sample of the training documents.
        centroids: For each layer, the unit centroids of the clusters in the encoder's feature space.
        labels: For each layer, the clusters of a sample of documents, from which the layer transitions are counted.
        sharpness: The inverse temperature on the similarities to `centroids`.
    """
    features = model.encoder.eval().compute_features(documents)
    memberships = [(MEMBERSHIP_SHARPNESS * sharpness * features @ layer.T).softmax(1) for layer in centroids]
    _initialize_encoder(model.encoder, sharpness * torch.cat(centroids))
    _initialize_decoder(model.decoder, documents.counts, memberships, labels)
    model.topic_shares.copy_(torch.cat([layer_memberships.mean(0) for layer_memberships in memberships]))


def _initialize_encoder(encoder: DcEtmEncoder, centroids: Tensor) -> None:
    """Make the topic logits depend on the shortcut alone, which compares the features with `centroids`."""
    assert encoder.shortcut is not None
    encoder.shortcut.weight.copy_(centroids / FEATURE_SCALE)
    for parameter in encoder.mean_heads.parameters():
        parameter.zero_()
    for head in encoder.shape_heads:
        head.get_parameter("weight").zero_()
        head.get_parameter("bias").fill_(INITIAL_SHAPE_BIAS)


def _initialize_decoder(
    decoder: DcEtmDecoder, documents: SparseCounts, memberships: list[Tensor], labels: list[Tensor]
) -> None:
    """Estimate the topics from the soft `memberships`, and the layer transitions from the hard `labels`."""
    word_counts = torch.cat([documents.transposed_matmul(layer, documents.counts) for layer in memberships], dim=1)
    word_counts += WORD_PSEUDOCOUNT
    set_topic_word_logits(decoder, word_counts.div_(word_counts.sum(0)).log_())
    # Without `config.biases`, the decoder has no transition biases and this loop is empty.
    for bias, (child_labels, parent_labels) in zip(decoder.link_biases, pairwise(labels), strict=False):
        pair_counts = torch.zeros_like(bias)
        pair_counts.index_put_((child_labels, parent_labels), torch.tensor(1.0), accumulate=True)
        bias.copy_((pair_counts + TRANSITION_PSEUDOCOUNT).log())


@torch.no_grad()
def set_topic_word_logits(decoder: DcEtmDecoder, logits: Tensor) -> None:
    """Set the embeddings and the word bias of `decoder` so that it computes `logits`, up to a constant.

    If `embedding_size` is less than the number of topics, the result is the best low-rank approximation.

    Args:
        decoder: The decoder to modify.
        logits: The logits of the topics in all layers, of shape `(vocab_size, total_topics)`. They are overwritten.
    """
    # The bias represents the overall frequency of each word. Without one, the embeddings must retain it.
    if decoder.word_bias is None:
        logits -= logits.mean()
    else:
        decoder.word_bias.copy_(logits.mean(1, keepdim=True))
        logits -= decoder.word_bias
    topic_count, embedding_size = decoder.topic_embeddings.shape
    if embedding_size >= topic_count:
        decoder.topic_embeddings.copy_(torch.eye(topic_count, embedding_size))
        decoder.word_embeddings[:, :topic_count] = logits
        decoder.word_embeddings[:, topic_count:] = 0
    else:
        decoder.topic_embeddings.copy_(compute_principal_axes(logits, embedding_size))
        decoder.word_embeddings.copy_(logits @ decoder.topic_embeddings)
