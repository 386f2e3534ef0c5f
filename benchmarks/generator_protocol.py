"""This module defines the evaluation protocol of conditional generation.

A classifier of the corpus's labels, which the generator is not trained on, labels the generated texts.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.pipeline import Pipeline
from transformers import AutoModelForCausalLM, AutoTokenizer

from topicvae import TopicGenerator
from topicvae.estimators.topic_generator.steering import Steering
from topicvae.metrics.generated_texts import (
    compute_bigram_statistics,
    extract_ngrams,
    split_words,
    train_text_classifier,
)

from .corpora import Split

# The experiments on AG News, as pairs of (training texts, topics).
TRAINING_SIZES = [(11_599, 50), (1500, 10)]
EVALUATION_TEXT_COUNT = 400
TEXTS_PER_TOPIC = 10
MIN_TOPIC_SIZE = 20
COPIED_NGRAM_ORDER = 8
MAX_CONTENT_WORD_WEIGHT = 2.0  # a word with a larger classifier weight expresses the label, not the content
FLUENCY_TEXT_COUNT = 100
FLUENCY_MAX_TOKENS = 128


def format_row_name(variant: str, seed: int) -> str:
    """Return the name under which a run of `variant` is saved. It omits the default seed."""
    return f"{variant}, seed {seed}" if seed else variant


def train_classifier(train: Split) -> Pipeline:
    """Fit a logistic regression on tf-idf features."""
    return train_text_classifier(train.texts, train.labels)


def compute_topic_labels(top_topics: NDArray[np.integer], train: Split) -> dict[int, str]:
    """Return the majority label of each active topic, which is the top topic of at least 20 texts of `train`."""
    label_counts = defaultdict(Counter)
    for topic, label in zip(top_topics.tolist(), train.labels, strict=True):
        label_counts[topic][label] += 1
    return {
        topic: counts.most_common(1)[0][0]
        for topic, counts in sorted(label_counts.items())
        if counts.total() >= MIN_TOPIC_SIZE
    }


def sample_texts(generator: TopicGenerator, steerings: Sequence[Steering], strength: float = 1.0) -> list[str]:
    """Sample one text per steering, as `generate` does with `keep_copies=True`, but in shared batches."""
    torch.manual_seed(0)
    return generator.build_sampler(strength).sample(steerings, advance_progress=lambda _: None)


def score_transfer(classifier: Pipeline, source: Split, transferred_texts: Sequence[str]) -> dict[str, float]:
    """Return the fractions of texts whose label is flipped, that retain half of their content words, and that do both.

    The last two count only the texts of `source` that have a content word.
    """
    is_flipped = classifier.predict(transferred_texts) != source.labels
    is_neutral = abs(classifier[1].coef_[0]) < MAX_CONTENT_WORD_WEIGHT
    content_words = set(classifier[0].get_feature_names_out()[is_neutral]) - ENGLISH_STOP_WORDS
    is_retained, is_flipped_and_retained = [], []
    for text, transferred_text, flipped in zip(source.texts, transferred_texts, is_flipped, strict=True):
        if source_words := content_words.intersection(split_words(text)):
            retained = 2 * len(source_words.intersection(split_words(transferred_text))) >= len(source_words)
            is_retained.append(retained)
            is_flipped_and_retained.append(retained and flipped)
    return {
        "flipped": is_flipped.mean(),
        "retained": fmean(is_retained),
        "flipped_and_retained": fmean(is_flipped_and_retained),
    }


def compute_text_statistics(
    texts: Sequence[str], training_texts: Sequence[str], fluency_model: str | None = None
) -> dict[str, float]:
    """Measure the degenerate outputs that a classifier can reward: truncation, repetition and copying.

    Args:
        texts: The texts to measure.
        training_texts: The texts that may have been copied.
        fluency_model: A causal language model. If given, the result includes "fluency_perplexity".
    """
    long_ngrams = [ngram for text in texts for ngram in extract_ngrams(text, COPIED_NGRAM_ORDER)]
    training_ngrams = {ngram for text in training_texts for ngram in extract_ngrams(text, COPIED_NGRAM_ORDER)}
    statistics = {
        "mean_word_count": fmean(len(split_words(text)) for text in texts),
        **compute_bigram_statistics(texts),
        "copied_8grams": sum(ngram in training_ngrams for ngram in long_ngrams) / max(1, len(long_ngrams)),
    }
    if fluency_model is not None:
        statistics["fluency_perplexity"] = compute_fluency_perplexity(texts[:FLUENCY_TEXT_COUNT], fluency_model)
    return statistics


@torch.inference_mode()
def compute_fluency_perplexity(texts: Sequence[str], model_name: str) -> float:
    """Compute the token perplexity of `texts` under a pretrained causal language model."""
    model = AutoModelForCausalLM.from_pretrained(model_name)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    max_length = min(FLUENCY_MAX_TOKENS, model.config.max_position_embeddings)
    total_nll, token_count = 0.0, 0
    for text in texts:
        token_ids = [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]
        input_ids = torch.tensor(token_ids[:max_length])
        logits = model(input_ids[None]).logits[0]
        total_nll += torch.nn.functional.cross_entropy(logits[:-1], input_ids[1:], reduction="sum").item()
        token_count += len(input_ids) - 1
    return math.exp(total_nll / token_count)


def evaluate_steering(
    generator: TopicGenerator, train: Split, test: Split, fluency_model: str | None = None
) -> dict[str, float]:
    """Return "reference_accuracy", as docs/results.md defines it, and the result of `evaluate_topics`."""
    references = test.take(EVALUATION_TEXT_COUNT)
    texts = sample_texts(generator, [generator.build_steering(None, like=text) for text in references.texts])
    reference_accuracy = train_classifier(train).score(texts, references.labels)
    return {"reference_accuracy": reference_accuracy} | evaluate_topics(generator, train, fluency_model)


def evaluate_topics(
    generator: TopicGenerator, train: Split, fluency_model: str | None = None, strength: float = 1.0
) -> dict[str, float]:
    """Score the texts for each topic of a generator that was fitted on `train.texts`.

    Returns:
        "topic_accuracy" and "active_topic_count", as docs/results.md defines them, and `compute_text_statistics`.
    """
    topic_labels = compute_topic_labels(generator.transform(train.texts).argmax(axis=1), train)
    steerings = [generator.build_steering(topic) for topic in topic_labels]
    by_topic = Split(
        sample_texts(generator, [steering for steering in steerings for _ in range(TEXTS_PER_TOPIC)], strength),
        [label for label in topic_labels.values() for _ in range(TEXTS_PER_TOPIC)],
    )
    return {
        "topic_accuracy": train_classifier(train).score(by_topic.texts, by_topic.labels),
        "active_topic_count": len(topic_labels),
        **compute_text_statistics(by_topic.sample(EVALUATION_TEXT_COUNT).texts, train.texts, fluency_model),
    }


def evaluate_real_texts(train: Split, test: Split, fluency_model: str | None = None) -> dict[str, float]:
    """Score the reference texts themselves, which gives the ceiling of `evaluate_steering`."""
    references = test.take(EVALUATION_TEXT_COUNT)
    return {
        "reference_accuracy": train_classifier(train).score(references.texts, references.labels),
        **compute_text_statistics(references.texts, train.texts, fluency_model),
    }
