"""Initialize FET-LM from corpus statistics: token frequencies, co-occurrence, passage clusters and word vectors."""

from __future__ import annotations

__lazy_modules__ = ["scipy"]
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from ...models.decoder_fetlm import CausalDecoder
from ...models.modeling_fetlm import (
    EMBEDDING_STD,
    INITIAL_TERM_PRECISION,
    LEXICAL_RANK,
    FetLmModel,
    LsaTopicComponent,
    MlpTopicComponent,
    TopicComponent,
)
from ...models.ops_dcetm import SparseCounts
from ...models.softmax_fetlm import TAIL_CLUSTER_ID
from ...text.passages import Passages
from ...text.token_mapping import TokenMapping, normalize_token
from ...training.clustering import center_points, cluster_points, sum_by_cluster
from ...training.data import RaggedDeviceArray
from ...training.lsa import compute_principal_axes, compute_right_singular_vectors, fit_lsa
from .topic_words import find_passage_words

BIAS_PSEUDOCOUNT = 0.01
LIFT_PSEUDOCOUNT = 1.0
MIN_IDF = 0.1
MAX_COOCCURRENCE_TOKENS = 3_000_000
CONTEXT_SMOOTHING_EXPONENT = 0.75  # without smoothing, rare context tokens would have the highest PMI
RANDOM_EMBEDDING_SCALE = 0.2  # the weight of the random initialization beside the co-occurrence vectors
MAX_CLUSTERED_PASSAGES = 30_000
CENTROID_LOGIT_SCALE = 20.0  # an initial topic logit is this times the cosine between a passage and a centroid
INITIAL_EVIDENCE = 2.0
CONDITIONING_SCALE = 2.0
MEMBERSHIP_CHUNK_SIZE = 1024
TOPIC_MEAN_RIDGE = 1e-2
MIN_FEATURE_STD = 1e-2  # whitening does not amplify a direction in which the passages hardly differ
LEXICAL_PSEUDOCOUNT = 10.0

type WordVectors = Mapping[str, NDArray[np.float32]]


@torch.no_grad()
def initialize_lstm_decoder(
    model: FetLmModel, passages: Passages, mapping: TokenMapping, word_vectors: WordVectors, use_cooccurrence: bool
) -> None:
    """Set the output bias of an LSTM decoder to the log unigram distribution, and initialize its embeddings.

    Args:
        model: A new model on the CPU.
        passages: The training passages.
        mapping: The tokens and topic words of `model`.
        word_vectors: Pretrained vectors by word, with at most `config.embedding_size` dimensions. It may be empty.
        use_cooccurrence: Whether to initialize the embeddings from token co-occurrence. Word vectors take precedence.
    """
    config, decoder = model.config, model.decoder
    token_counts = torch.from_numpy(passages.count_tokens(config.vocab_size)).float()
    token_counts[config.eos_token_id] = len(passages)
    total_count = token_counts.sum()
    _fill_tail_cluster_count(token_counts, config.common_tokens)
    decoder.token_bias.copy_(((token_counts + BIAS_PSEUDOCOUNT) / total_count).log())
    if use_cooccurrence:
        _initialize_from_cooccurrence(decoder.embeddings, passages)
    _copy_word_vectors(decoder.embeddings, [normalize_token(token) for token in mapping.tokens], word_vectors)


@torch.no_grad()
def initialize_topic_component(
    model: FetLmModel, passages: Passages, mapping: TokenMapping, word_vectors: WordVectors
) -> None:
    """Initialize the topic component of `model`, if it has one. The arguments are as for `initialize_lstm_decoder`."""
    topics = model.topics
    if topics is not None:
        topics.word_of_token.copy_(torch.from_numpy(mapping.word_indices))
        if topics.word_trie is not None:
            buffers = {name: torch.from_numpy(array) for name, array in mapping.trie_buffers.items()}
            topics.word_trie.load_state_dict(buffers)
    if isinstance(topics, LsaTopicComponent):
        static_vectors = [word_vectors[word] for word in mapping.words if word in word_vectors]
        _initialize_from_clusters(model, topics, passages, static_vectors)
    elif isinstance(topics, MlpTopicComponent) and topics.word_embeddings is not None:
        _copy_word_vectors(topics.word_embeddings, mapping.words, word_vectors)


@torch.no_grad()
def initialize_lexical_encoder(model: FetLmModel, passages: Passages, documents: Passages, tokens: list[str]) -> None:
    """Fit the lexical encoder of `model`, if it has one, and the decoder's map of its dimensions to logits.

    Args:
        model: A model on the CPU whose topic component is initialized.
        passages: The training passages, on which the features are whitened.
        documents: Longer sections of the same texts, on which LSA is fitted.
        tokens: The text of each token.
    """
    config, encoder, topics = model.config, model.lexical_encoder, model.topics
    if encoder is None:
        return
    first_ids: dict[str, int] = {}
    term_ids = [first_ids.setdefault(normalize_token(token), token_id) for token_id, token in enumerate(tokens)]
    encoder.term_of_token.copy_(torch.tensor(term_ids))
    document_tokens = _count_tokens(_sample_passages(documents), len(tokens))
    document_terms = _merge_columns(document_tokens, encoder.term_of_token, len(tokens))
    idf, projection = fit_lsa(SparseCounts.from_scipy(document_terms), LEXICAL_RANK)
    encoder.projection.copy_(idf[:, None] * projection)

    # The features are the principal components of what a regression on the topic memberships leaves unexplained.
    sample = _sample_passages(passages)
    token_counts = _count_tokens(sample, len(tokens))
    terms = SparseCounts.from_scipy(_merge_columns(token_counts, encoder.term_of_token, len(tokens)))
    lsa_vectors = F.normalize(terms.matmul(encoder.projection, torch.ones_like(terms.counts)))
    memberships = torch.ones(len(terms), 1)
    if isinstance(topics, LsaTopicComponent):
        word_counts = _count_words(sample, topics)
        starts = range(0, len(terms), MEMBERSHIP_CHUNK_SIZE)
        chunks = (word_counts[start : start + MEMBERSHIP_CHUNK_SIZE].toarray() for start in starts)
        memberships = torch.cat([topics.compute_memberships(torch.from_numpy(chunk)) for chunk in chunks])
    gram_matrix = memberships.T @ memberships + TOPIC_MEAN_RIDGE * torch.eye(memberships.shape[1])
    topic_means = torch.linalg.solve(gram_matrix, memberships.T @ lsa_vectors)
    residuals = lsa_vectors - memberships @ topic_means
    axes = compute_principal_axes(residuals, config.lexical_size)
    axes = F.pad(axes, (0, config.lexical_size - axes.shape[1]))
    encoder.whitening.copy_(axes / (residuals @ axes).std(dim=0, correction=0).clamp(min=MIN_FEATURE_STD))
    encoder.topic_means.copy_(topic_means @ encoder.whitening)

    if model.decoder.topic_output is not None:
        # If z is standard normal and p(token | z) is proportional to exp(w . z), then w = E[z | token].
        precisions = INITIAL_TERM_PRECISION * terms.offsets.diff()[:, None]
        means = residuals @ encoder.whitening * (precisions / (1 + precisions)).sqrt()
        sums = torch.from_numpy(token_counts.T @ F.pad(means, (0, 1), value=1).numpy())  # the last column counts
        _fill_tail_cluster_count(sums, config.common_tokens)
        model.decoder.topic_output.weight[:, config.num_topics :] = sums[:, :-1] / (sums[:, -1:] + LEXICAL_PSEUDOCOUNT)


def _initialize_from_cooccurrence(embeddings: nn.Embedding, passages: Passages) -> None:
    """Initialize `embeddings` from an SVD of the positive PMI between each token and the two tokens on either side."""
    vocab_size, embedding_size = embeddings.weight.shape
    token_ids = passages.token_ids[:MAX_COOCCURRENCE_TOKENS]
    pair_counts = []
    for distance in (1, 2):
        left_ids, right_ids = token_ids[:-distance], token_ids[distance:]
        ones = np.ones(len(right_ids), np.float32)
        pair_counts.append(sparse.csr_array((ones, (left_ids, right_ids)), shape=(vocab_size, vocab_size)))
    context_counts = sparse.hstack([*pair_counts, *(counts.T for counts in pair_counts)], format="csr")
    context_counts.sum_duplicates()
    contexts = SparseCounts.from_scipy(context_counts)
    context_weights = torch.from_numpy(context_counts.sum(0)) ** CONTEXT_SMOOTHING_EXPONENT
    context_probabilities = contexts.counts / contexts.lengths[contexts.row_ids, 0]
    pmi = (context_probabilities * context_weights.sum() / context_weights[contexts.word_ids]).log().clamp(min=0)
    vectors = contexts.matmul(compute_right_singular_vectors(contexts, pmi, embedding_size), pmi)
    vectors /= vectors.norm(dim=0).sqrt().clamp(min=1e-3)  # U sqrt(S) instead of U S
    vectors = F.normalize(vectors - vectors.mean(dim=0), dim=1) * EMBEDDING_STD * embedding_size**0.5
    embeddings.weight.mul_(RANDOM_EMBEDDING_SCALE).add_(vectors)


def _copy_word_vectors(embeddings: nn.Embedding, words: Sequence[str], word_vectors: WordVectors) -> None:
    """Copy the vector of `words[i]`, if any, into the first columns of row `i`, rescaled to `EMBEDDING_STD`."""
    row_indices = [index for index, word in enumerate(words) if word in word_vectors]
    if row_indices:
        vectors = torch.from_numpy(np.stack([word_vectors[words[index]] for index in row_indices]))
        root_mean_square = vectors.square().mean().sqrt().clamp(min=1e-12)
        embeddings.weight[row_indices, : vectors.shape[1]] = vectors * EMBEDDING_STD / root_mean_square


def _initialize_from_clusters(
    model: FetLmModel, topics: LsaTopicComponent, passages: Passages, static_vectors: Sequence[NDArray[np.float32]]
) -> None:
    """Initialize each topic from one cluster of passages, in the topic encoder and in both decoders.

    With a pretrained decoder, the features include `static_vectors`, one per topic word, or else its own embeddings.
    """
    config, decoder = model.config, model.decoder
    token_counts, word_counts = _sample_count_matrices(topics, passages)

    # The topic encoder is a soft nearest-centroid classifier in the LSA space.
    idf, projection = fit_lsa(word_counts, config.topic_hidden_size)
    tf_idf = word_counts.compute_normalized_weights(idf)
    if isinstance(decoder, CausalDecoder):
        if static_vectors:  # their norms already weight the words, so the division cancels the idf
            word_vectors = torch.from_numpy(np.stack(static_vectors)) / idf[:, None].clamp(min=MIN_IDF)
            word_vectors -= word_vectors.mean(dim=0)
        else:
            word_vectors = _compute_word_vectors(decoder, topics, token_counts.sum(0))
        projection = _combine_projections(projection, word_vectors, word_counts, tf_idf)
    topics.projection.copy_(idf[:, None] * projection)
    features = F.normalize(word_counts.matmul(projection, tf_idf), dim=1)
    labels = cluster_points(center_points(features), config.num_topics)
    centroids = F.normalize(sum_by_cluster(features, labels, config.num_topics), dim=1)
    topics.centres.weight.copy_(CENTROID_LOGIT_SCALE * centroids)
    topics.centres.bias.zero_()
    topics.log_evidence.fill_(np.log(INITIAL_EVIDENCE))
    memberships = topics.centres(features).softmax(dim=1)
    topics.prior_logits.weight.zero_()
    topics.prior_logits.bias.copy_(memberships.mean(dim=0).log())

    # Both decoders favor the words and tokens that are overrepresented in a topic's cluster.
    word_topic_counts = word_counts.transposed_matmul(memberships, word_counts.counts)
    topics.word_logits.weight.copy_(_compute_log_lift(word_topic_counts))
    topics.word_logits.bias.copy_((word_topic_counts.sum(dim=1) + BIAS_PSEUDOCOUNT).log())
    token_topic_counts = torch.from_numpy(token_counts.T @ memberships.numpy())
    _fill_tail_cluster_count(token_topic_counts, config.common_tokens)
    if decoder.topic_output is not None:
        decoder.topic_output.weight[:, : config.num_topics] = _compute_log_lift(token_topic_counts)
    if isinstance(decoder, CausalDecoder):
        # The conditioning vector of a topic is its mean token embedding minus that of the corpus.
        corpus_frequencies = token_topic_counts.sum(dim=1, keepdim=True) / token_topic_counts.sum()
        frequency_differences = F.normalize(token_topic_counts, p=1, dim=0) - corpus_frequencies
        embeddings = decoder.embed_tokens(torch.arange(config.vocab_size))
        decoder.conditioning.weight[:, : config.num_topics] = CONDITIONING_SCALE * embeddings.T @ frequency_differences


def _sample_count_matrices(topics: LsaTopicComponent, passages: Passages) -> tuple[sparse.csr_array, SparseCounts]:
    """Return the token counts and the word counts of a random sample of the passages that contain a topic word."""
    sample = _sample_passages(passages)
    token_counts, word_counts = _count_tokens(sample, len(topics.word_of_token)), _count_words(sample, topics)
    has_words = np.diff(word_counts.indptr) > 0
    return token_counts[has_words], SparseCounts.from_scipy(word_counts[has_words])


def _sample_passages(passages: Passages) -> Passages:
    """Return a random sample of at most `MAX_CLUSTERED_PASSAGES` passages."""
    row_indices = torch.randperm(len(passages))[:MAX_CLUSTERED_PASSAGES].numpy()
    ragged_array = RaggedDeviceArray(passages.offsets, [passages.token_ids], torch.device("cpu"))
    offsets, [token_ids] = ragged_array.take(row_indices)
    return Passages(token_ids.numpy(), offsets.numpy())


def _count_tokens(passages: Passages, vocab_size: int) -> sparse.csr_array:
    """Return the token counts, with one row per passage."""
    ones = np.ones(len(passages.token_ids), np.float32)
    return sparse.csr_array((ones, passages.token_ids, passages.offsets), (len(passages), vocab_size), copy=True)


def _count_words(passages: Passages, topics: TopicComponent) -> sparse.csr_array:
    """Return the bags of words, with one row per passage."""
    word_indices = find_passage_words(topics, passages).astype(np.int32)
    word_counts = _count_tokens(Passages(word_indices, passages.offsets), topics.bag_size + 1)[:, :-1]
    word_counts.sum_duplicates()
    return word_counts


def _merge_columns(counts: sparse.csr_array, target_columns: Tensor, column_count: int) -> sparse.csr_array:
    """Add column `i` of `counts` to column `target_columns[i]` of a new matrix. A target of `column_count` drops it."""
    assignment = sparse.eye_array(column_count + 1, column_count, dtype=np.float32, format="csr")
    merged_counts = counts @ assignment[target_columns.numpy()]
    merged_counts.sum_duplicates()
    return merged_counts


def _compute_word_vectors(
    decoder: CausalDecoder, topics: LsaTopicComponent, token_counts: NDArray[np.float32]
) -> Tensor:
    """Return a centered unit vector for each topic word, from the frequency-weighted embeddings of its tokens.

    A word without a token of its own gets the mean of its subwords. Such words are centered separately, because the
    embeddings of subwords have a different mean from those of whole words.
    """
    embeddings = decoder.embeddings.weight
    weighted_embeddings = embeddings * torch.from_numpy(token_counts)[:, None]
    vectors = sum_by_cluster(weighted_embeddings, topics.word_of_token, topics.bag_size + 1)[:-1]
    has_token = vectors.any(dim=1)
    if topics.word_trie is not None:
        vectors = vectors.where(has_token[:, None], topics.word_trie.embed_words(embeddings))
    vectors = F.normalize(vectors, dim=1)
    for is_member in (has_token, ~has_token):
        vectors[is_member] -= vectors[is_member].mean(dim=0)
    return F.normalize(vectors, dim=1)


def _combine_projections(projection: Tensor, word_vectors: Tensor, word_counts: SparseCounts, tf_idf: Tensor) -> Tensor:
    """Replace the last half of the LSA `projection` with the principal components of `word_vectors`.

    Pretrained vectors relate words that never co-occur in the corpus. Both halves give features of the same norm.
    """
    vector_size = projection.shape[1] // 2
    lsa_half = projection[:, : projection.shape[1] - vector_size].contiguous()
    axes = compute_principal_axes(word_counts.matmul(word_vectors, tf_idf), vector_size)
    vector_half = F.pad(word_vectors @ axes, (0, vector_size - axes.shape[1]))
    lsa_norm = word_counts.matmul(lsa_half, tf_idf).norm().clamp(min=1e-9)
    vector_norm = word_counts.matmul(vector_half, tf_idf).norm().clamp(min=1e-9)
    return torch.cat([lsa_half, vector_half * lsa_norm / vector_norm], dim=1)


def _compute_log_lift(counts: Tensor) -> Tensor:
    """Return the smoothed log ratio of `counts`, of shape `(num_items, num_topics)`, to those under independence."""
    expected_counts = counts.sum(dim=1, keepdim=True) * counts.sum(dim=0) / counts.sum()
    return ((counts + LIFT_PSEUDOCOUNT) / (expected_counts + LIFT_PSEUDOCOUNT)).log()


def _fill_tail_cluster_count(token_counts: Tensor, common_tokens: int) -> None:
    """In a two-level softmax, set row `TAIL_CLUSTER_ID` of `token_counts` to the total of the tail tokens."""
    if common_tokens:
        token_counts[TAIL_CLUSTER_ID] = token_counts[common_tokens:].sum(dim=0)
