"""Steer each text by its own keywords, which are sampled from a topic or from an example of a class."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ...errors import InputError
from ...models.modeling_fetlm import FetLmModel, compute_dirichlet_mean
from ...models.sampling_fetlm import Keywords
from ...text.passages import Passages
from ..topic_model.estimator import TopicModel
from .batching import compute_posterior_means

KEYWORD_COUNT = 30  # per text, including repetitions
KEYWORD_PROBABILITY = 0.03  # what a boost adds to the probability of a token in an average context
FLUENT_KEYWORD_PROBABILITY = 0.003  # which keeps a pretrained decoder fluent, but steers an LSTM too weakly
MIN_TOKEN_FREQUENCY = 1e-5  # which limits the boost
MIN_SHARED_PROBABILITY = 0.05  # of a node's word distribution must be on the generator's topic words
MIN_CLASS_LIFT = 1.5  # a token other than a topic word is a keyword if it is this much more frequent in its class


class Conditions(NamedTuple):
    """What texts are generated from, at a strength of 1.

    Attributes:
        z_topic: Their z_t, of shape `(num_texts, num_topics)` or `(1, num_topics)`, or None to sample the prior.
        keywords: Their keywords, if any.
    """

    z_topic: Tensor | None
    keywords: Keywords | None = None


type Steering = Callable[[int], Conditions]  # from a number of texts


@torch.no_grad()
def build_node_steerings(
    model: FetLmModel,
    words: Sequence[str],
    topic_model: TopicModel,
    layer: int,
    node_indices: Sequence[object],
    keyword_probability: float,
) -> list[Steering]:
    """Build the steering for each of several nodes of a topic tree, which shares only words with the generator.

    The keywords of each text are sampled from one of the node's finest descendants.

    Args:
        model: A generator with topics.
        words: The topic vocabulary of `model`.
        topic_model: The fitted model whose tree contains the nodes.
        layer: The layer of the nodes.
        node_indices: The index of each node in `layer`.
        keyword_probability: What the boost of a keyword adds to its probability.

    Raises:
        InputError: If a node does not exist, or if too few of its words are in `words`.
    """
    if not isinstance(topic_model, TopicModel):
        raise InputError(f"`tree` must be a fitted TopicModel, got {type(topic_model).__name__}.")
    tree = topic_model.tree_
    layer, nodes = tree.validate_layer(layer), [tree.validate_topic(layer, index) for index in node_indices]
    # Inflections of one term share its probability equally.
    word_terms = topic_model.counts(words)
    word_terms = word_terms / np.maximum(word_terms.sum(0), 1)

    def align_columns(topic_word_matrix: NDArray[np.float32]) -> Tensor:
        """Convert the columns to `words`. A word that the topic model lacks gets a column of zeros."""
        return torch.from_numpy(topic_word_matrix @ word_terms.T).float().to(model.device)

    layer_probabilities = align_columns(topic_model.topic_word(layer))
    all_leaf_probabilities = align_columns(topic_model.topic_word(0))
    keyword_sampler, steerings = KeywordSampler(model, keyword_probability), list[Steering]()
    for node in nodes:
        node_probabilities = layer_probabilities[node]
        if node_probabilities.sum() < MIN_SHARED_PROBABILITY:
            raise InputError(
                f"The generator's vocabulary covers less than {MIN_SHARED_PROBABILITY:.0%} of topic {layer}.{node}.",
                "Train both models on the same texts.",
            )
        # A removed topic has no words, and so no weight.
        is_descendant = torch.from_numpy(tree.get_ancestors(layer) == node).to(model.device)
        leaf_probabilities = all_leaf_probabilities[is_descendant]
        leaf_prevalence = torch.from_numpy(tree.get_prevalence(0)).to(node_probabilities)[is_descendant]
        leaf_weights = leaf_prevalence * leaf_probabilities.sum(dim=1)
        if not leaf_weights.any():  # no training text is assigned to the node
            leaf_probabilities, leaf_weights = node_probabilities[None], node_probabilities.new_ones(1)
        steerings.append(partial(keyword_sampler.sample_from_topics, leaf_probabilities, leaf_weights))
    return steerings


def build_topic_steerings(model: FetLmModel, word_probabilities: NDArray[np.float32]) -> list[Steering]:
    """Build a steering for each row of `word_probabilities`, whose columns are the topic words of `model`."""
    keyword_sampler, weights = KeywordSampler(model, KEYWORD_PROBABILITY), torch.ones(1, device=model.device)
    rows = torch.from_numpy(word_probabilities).to(model.device).split(1)
    return [partial(keyword_sampler.sample_from_topics, row, weights) for row in rows]


@torch.no_grad()
def build_class_steerings(model: FetLmModel, examples: Passages, classes: NDArray[np.intp]) -> list[Steering]:
    """Build the steering for each class of `examples`. The `classes` count from 0, and each must occur.

    Each text gets the z_t of a random example of its class. Its keywords are a sample of that example's topic words
    and of its other tokens that are typical of the class, such as "not" in complaints.
    """
    config, token_classes = model.config, classes.repeat(examples.lengths)
    counts = np.zeros((classes.max() + 1, config.vocab_size), np.float32)
    np.add.at(counts, (token_classes, examples.token_ids), 1)
    expected_counts = counts.sum(1, keepdims=True) * counts.sum(0) / counts.sum()
    is_keyword = (counts >= MIN_CLASS_LIFT * expected_counts + 2)[token_classes, examples.token_ids]
    if model.topics is not None:
        is_keyword |= (model.topics.get_token_words() < model.topics.bag_size).cpu().numpy()[examples.token_ids]
    keywords_by_example = [
        np.unique(token_ids[mask])
        for token_ids, mask in zip(
            *(np.split(array, examples.offsets[1:-1]) for array in (examples.token_ids, is_keyword)), strict=True
        )
    ]
    z_topic = torch.from_numpy(compute_posterior_means(model, examples)[:, : config.num_topics]).to(model.device)
    keyword_sampler = KeywordSampler(model, KEYWORD_PROBABILITY)

    def sample_conditions(class_rows: Tensor, text_count: int) -> Conditions:
        rows = class_rows[torch.randperm(max(text_count, len(class_rows)))[:text_count] % len(class_rows)].tolist()
        token_ids = torch.full((text_count, KEYWORD_COUNT), config.eos_token_id)
        for index, row in enumerate(rows):
            candidates = torch.from_numpy(keywords_by_example[row])
            token_ids[index, : len(candidates)] = candidates[torch.randperm(len(candidates))[:KEYWORD_COUNT]]
        return keyword_sampler.build_conditions(z_topic[rows], token_ids.to(model.device))

    return [
        partial(sample_conditions, torch.from_numpy(np.flatnonzero(classes == index))) for index in range(len(counts))
    ]


class KeywordSampler:
    """Converts words to the `Conditions` of a model. The end-of-sequence token stands for no keyword."""

    @torch.no_grad()
    def __init__(self, model: FetLmModel, keyword_probability: float) -> None:
        self.model = model
        frequencies = model.decoder.get_unigram_logits().float().softmax(dim=0)
        self.boosts = (keyword_probability / frequencies.clamp(min=MIN_TOKEN_FREQUENCY)).log1p()
        self.boosts[model.config.eos_token_id] = 0
        if (topics := model.topics) is not None:
            # Each word is represented by its most frequent token.
            token_ids = frequencies.argsort(descending=True, stable=True)
            words, first_indices = np.unique(topics.get_token_words()[token_ids].cpu().numpy(), return_index=True)
            self.token_of_word = token_ids.new_full((topics.bag_size + 1,), model.config.eos_token_id)
            self.token_of_word[words.tolist()] = token_ids[first_indices.tolist()]

    def sample_from_topics(self, word_probabilities: Tensor, topic_weights: Tensor, text_count: int) -> Conditions:
        """For each text, sample a row of `word_probabilities` and then its keywords, from which z_t is inferred."""
        model, topics = self.model, self.model.topics
        assert topics is not None
        topic_indices = topic_weights.multinomial(text_count, replacement=True)
        word_indices = word_probabilities[topic_indices].multinomial(KEYWORD_COUNT, replacement=True)
        word_counts = topic_weights.new_zeros(text_count, topics.bag_size).scatter_(1, word_indices, 1)
        z_sequence = topic_weights.new_zeros(text_count, model.config.sequence_size)
        z_topic = compute_dirichlet_mean(topics(word_counts, z_sequence, model.decoder.embeddings.weight))
        return self.build_conditions(z_topic, self.token_of_word[word_indices])

    def build_conditions(self, z_topic: Tensor, token_ids: Tensor) -> Conditions:
        """Return the conditions for posterior means of z_t and keywords. A repeated keyword is boosted once."""
        token_ids = token_ids.sort(dim=1).values
        is_first = F.pad(token_ids.diff(dim=1) != 0, (1, 0), value=True)
        # The keywords carry the topic, so the gain of z_t is canceled. It would only lower the variety.
        model = self.model
        z_topic = model.apply_steering_strength(model.sharpen_topic_mixture(z_topic), 1 / model.config.steering_gain)
        return Conditions(z_topic, Keywords(token_ids, self.boosts[token_ids] * is_first))
