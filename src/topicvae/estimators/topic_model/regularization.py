"""Loss terms that act on the top words of topics, and the deduplication of topics after training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...models.layers_topicvae import move_to_device
from ...models.modeling_dcetm import DcEtmModel
from ...models.ops_dcetm import SparseCounts
from ...training.schedule import HOST_SYNC_INTERVAL

SEED_WORD_WEIGHT = 0.2  # the pseudocount of a topic's seed words, as a fraction of its token count
PENALIZED_WORD_COUNT = 25  # the top words per topic on which `TopWordPenalty` acts
NPMI_TOPIC_CHUNK_SIZE = 32  # keeps the bitsets of the word pairs in the CPU cache

DISTINCT_LIST_LENGTHS = range(5, 11)  # the values of `top_n` at which the topics of a layer must differ
PROMOTION_MARGIN = 0.02  # in logits; keeps a promoted word ahead after rounding to float16
MAX_DEDUPLICATION_ROUNDS = 20


def compute_seed_word_loss(seed_word_ids: Sequence[Sequence[int]], topic_word: Tensor, topic_weights: Tensor) -> Tensor:
    """Return the weighted negative log-likelihood of the seed words under their topics.

    Args:
        seed_word_ids: The seed words of each of the first topics.
        topic_word: The word probabilities of the finest layer, of shape `(vocab_size, num_topics)`.
        topic_weights: The weight of each topic in the likelihood, of shape `(num_topics,)`.
    """
    # All topics share one indexing operation, because each one allocates a gradient of the size of `topic_word`.
    entries = [(word_id, topic) for topic, word_ids in enumerate(seed_word_ids) for word_id in word_ids]
    rows, columns = move_to_device(torch.tensor(entries), topic_word.device).T
    log_probabilities = topic_word[rows, columns].log().split([len(word_ids) for word_ids in seed_word_ids])
    log_likelihoods = torch.stack([topic_values.mean() for topic_values in log_probabilities])
    return -SEED_WORD_WEIGHT * (topic_weights[: len(seed_word_ids)] * log_likelihoods).sum()


class CooccurrenceIndex:
    """Stores the documents that contain each word as a bitset, to count co-occurrences quickly."""

    def __init__(self, documents: SparseCounts) -> None:
        self.document_count = len(documents)
        block_indices, bit_indices = np.divmod(documents.row_ids.numpy(), 64)
        self.bitsets = np.zeros((documents.vocab_size, -(-self.document_count // 64)), np.uint64)
        bits = np.uint64(1) << bit_indices.astype(np.uint64)
        np.bitwise_or.at(self.bitsets, (documents.word_ids.numpy(), block_indices), bits)

    def compute_npmi(self, word_ids: Tensor) -> Tensor:
        """Compute the normalized pointwise mutual information of every pair of words within each topic.

        Args:
            word_ids: The words of each topic, of shape `(num_topics, num_words)`.

        Returns:
            A tensor of shape `(num_topics, num_words, num_words)`. It is -1 for words that never co-occur, and 0 on
            the diagonal.
        """
        pair_counts = [self._count_pairs(chunk.numpy()) for chunk in word_ids.cpu().split(NPMI_TOPIC_CHUNK_SIZE)]
        joint = torch.from_numpy(np.concatenate(pair_counts)) / self.document_count
        marginal = joint.diagonal(dim1=1, dim2=2)
        npmi = (joint / (marginal[:, :, None] * marginal[:, None])).log() / (-joint.log()).clamp(min=1e-6)
        npmi = torch.where(joint > 0, npmi, -1)
        npmi.diagonal(dim1=1, dim2=2).zero_()
        return npmi.to(word_ids.device)

    def _count_pairs(self, word_ids: NDArray[np.int64]) -> NDArray[np.int32]:
        """Count the documents that contain each pair of a topic's words. The result is symmetric."""
        topic_count, word_count = word_ids.shape
        bitsets = self.bitsets[word_ids.T]  # (num_words, num_topics, num_blocks)
        pair_counts = np.empty((topic_count, word_count, word_count), np.int32)
        for rank in range(word_count):
            row = np.bitwise_count(bitsets[rank] & bitsets[rank:]).sum(-1, dtype=np.int32).T
            pair_counts[:, rank, rank:] = pair_counts[:, rank:, rank] = row
        return pair_counts


class TopWords(NamedTuple):
    """The penalized words of one layer.

    Attributes:
        word_ids: The union of the top words of all topics, of shape `(num_distinct_words,)`.
        indices: The top words of each topic as indices into `word_ids`, of shape `(top_n, num_topics)`.
        npmi: The NPMI of each pair of a topic's top words, of shape `(num_topics, top_n, top_n)`.
    """

    word_ids: Tensor
    indices: Tensor
    npmi: Tensor


class TopWordPenalty:
    """A loss term that makes the top words of topics diverse and coherent.

    The term is a weighted sum of the probabilities that topics give to top words. The weight of a word in a topic
    increases with the word's probability in the other topics of the layer, and decreases with its mean NPMI with the
    topic's other top words. No gradient flows through the weights.

    Args:
        documents: The documents from which word frequencies and co-occurrences are counted.
        overlap: The weight of the penalty on shared top words.
        coherence: The weight of the reward for co-occurring top words.
    """

    def __init__(self, documents: SparseCounts, overlap: float, coherence: float) -> None:
        frequencies = torch.bincount(documents.word_ids, documents.counts) / documents.counts.sum()
        # Dividing by the probability that two random tokens are equal lets one value of `overlap` suit every corpus.
        self.overlap = overlap / float(frequencies.square().sum())
        self.coherence = coherence
        self.cooccurrence = CooccurrenceIndex(documents)
        self.top_words: list[TopWords] = []

    def __call__(self, topic_word_matrices: Sequence[Tensor], topic_weights: Sequence[Tensor], step: int) -> Tensor:
        """Return the penalty, summed over the layers.

        Args:
            topic_word_matrices: For each layer, the word probabilities, of shape `(vocab_size, num_topics)`.
            topic_weights: For each layer, the weight of each topic in the likelihood, of shape `(num_topics,)`.
            step: The index of the training step.
        """
        # The host may synchronize with a GPU only at these steps. Training also resumes at one of them, so a
        # checkpoint need not store the selection.
        if step % HOST_SYNC_INTERVAL == 0:
            self.top_words = [self.select_top_words(matrix.detach()) for matrix in topic_word_matrices]
        penalty = topic_word_matrices[0].new_zeros(())
        for matrix, weights, top_words in zip(topic_word_matrices, topic_weights, self.top_words, strict=True):
            probabilities = matrix.index_select(0, top_words.word_ids)
            penalty_weights = self.compute_penalty_weights(probabilities.detach(), top_words)
            penalty = penalty + (probabilities * penalty_weights * weights).sum()
        return penalty

    def select_top_words(self, topic_word: Tensor) -> TopWords:
        """Select the words to penalize from probabilities of shape `(vocab_size, num_topics)`."""
        top_word_ids = topic_word.T.contiguous().topk(min(PENALIZED_WORD_COUNT, len(topic_word))).indices
        word_ids, indices = top_word_ids.unique(return_inverse=True)
        return TopWords(word_ids, indices.T, self.cooccurrence.compute_npmi(top_word_ids))

    def compute_penalty_weights(self, probabilities: Tensor, top_words: TopWords) -> Tensor:
        """Return the penalty weight of each entry of `probabilities`, of shape `(num_distinct_words, num_topics)`."""
        topic_count = probabilities.shape[1]
        weights = (probabilities.sum(1, keepdim=True) - probabilities) * (self.overlap / topic_count)
        top_probabilities = probabilities.gather(0, top_words.indices).T  # (num_topics, top_n)
        top_mass = top_probabilities.sum(1, keepdim=True)
        mean_npmi = (top_words.npmi * top_probabilities[:, None]).sum(2) / (top_mass - top_probabilities).clamp(
            min=1e-9
        )
        # Centering makes the reward redistribute probability among the top words, instead of adding to their total.
        mean_npmi -= (mean_npmi * top_probabilities).sum(1, keepdim=True) / top_mass
        return weights.scatter_add_(0, top_words.indices, -self.coherence * mean_npmi.T)


class _Promotion(NamedTuple):
    topic: int
    word_id: int
    logit_increase: float


@torch.no_grad()
def deduplicate_topics(model: DcEtmModel) -> None:
    """Make the top words of the topics in each layer distinct, in place.

    Duplicates arise when a corpus has formulaic texts and the model has more topics than it needs. They differ in
    their lower-ranked words, so promoting one such word in the less prevalent topic is enough, and barely changes the
    likelihood.
    """
    decoder = model.decoder
    # Adding row k of the pseudoinverse to a word's embedding increases the word's logit by 1 in topic k alone.
    layer_directions = torch.linalg.pinv(decoder.topic_embeddings.T).split(decoder.layer_sizes)
    layer_embeddings = decoder.topic_embeddings.split(decoder.layer_sizes)
    for embeddings, directions, prevalence in zip(
        layer_embeddings, layer_directions, model.get_prevalence(), strict=True
    ):
        logits = embeddings @ decoder.word_embeddings.T  # (num_topics, vocab_size)
        if decoder.word_bias is not None:
            logits += decoder.word_bias.T
        for _ in range(MAX_DEDUPLICATION_ROUNDS):
            promotions = _find_promotions(logits, prevalence)
            if not promotions:
                break
            for topic, word_id, logit_increase in promotions:
                logits[topic, word_id] += logit_increase
                decoder.word_embeddings[word_id] += logit_increase * directions[topic]


def _find_promotions(logits: Tensor, prevalence: Tensor) -> list[_Promotion]:
    """At the shortest list length that has duplicates, find the best word that makes each duplicate unique."""
    topic_count, vocab_size = logits.shape
    ranking = logits.topk(min(vocab_size, max(DISTINCT_LIST_LENGTHS) + topic_count))
    ranked_logits, ranked_word_ids = ranking.values.tolist(), ranking.indices.tolist()
    topics_by_prevalence = prevalence.argsort(descending=True, stable=True).tolist()
    for length in DISTINCT_LIST_LENGTHS:
        reserved_sets = {frozenset(word_ids[:length]) for word_ids in ranked_word_ids}
        visited_sets, promotions = set(), []
        for topic in topics_by_prevalence:
            word_ids = ranked_word_ids[topic]
            top_set = frozenset(word_ids[:length])
            if top_set not in visited_sets:
                visited_sets.add(top_set)
                continue
            for rank in range(length, len(word_ids)):
                candidate_set = frozenset([*word_ids[: length - 1], word_ids[rank]])
                if candidate_set not in reserved_sets:
                    reserved_sets.add(candidate_set)
                    gap = ranked_logits[topic][length - 1] - ranked_logits[topic][rank]
                    promotions.append(_Promotion(topic, word_ids[rank], gap + PROMOTION_MARGIN))
                    break
        if promotions:
            return promotions
    return []
