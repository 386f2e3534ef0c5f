"""Metrics of generated texts: their variety, and their use as the training data of a classifier."""

from __future__ import annotations

__lazy_modules__ = ["sklearn.feature_extraction.text", "sklearn.linear_model", "sklearn.pipeline"]

import re
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline

from ..text.word_tokenizer import UNSPACED_RUN


def split_words(text: str) -> list[str]:
    """Return the lowercase alphanumeric words of `text`. In a script without spaces, each character is a word."""
    return re.findall(r"\w+", UNSPACED_RUN.sub(lambda run: f" {' '.join(run[0])} ", text.lower()))


def extract_ngrams(text: str, order: int) -> list[tuple[str, ...]]:
    """Return the n-grams of `split_words(text)`, where n is `order`."""
    words = split_words(text)
    return [tuple(words[start : start + order]) for start in range(len(words) - order + 1)]


def compute_bigram_statistics(texts: Iterable[str]) -> dict[str, float]:
    """Return `distinct_bigrams` among all texts, and the mean of `repeated_bigrams` within a text, as fractions.

    The result is empty if no text has two words.
    """
    bigrams_by_text = [bigrams for text in texts if (bigrams := extract_ngrams(text, 2))]
    if not bigrams_by_text:
        return {}
    return {
        "repeated_bigrams": 1 - fmean(len(set(bigrams)) / len(bigrams) for bigrams in bigrams_by_text),
        "distinct_bigrams": len(set().union(*bigrams_by_text)) / sum(map(len, bigrams_by_text)),
    }


def train_text_classifier(texts: Sequence[str], labels: Sequence[Hashable]) -> Pipeline:
    """Fit a logistic regression on tf-idf features."""
    vectorizer = TfidfVectorizer(analyzer=_select_terms, sublinear_tf=True)
    return make_pipeline(vectorizer, LogisticRegression(alpha=0.1, max_iter=500)).fit(texts, labels)


def _select_terms(text: str) -> list[str]:
    """Return the words of `text` other than single ASCII characters."""
    return [word for word in split_words(text) if len(word) > 1 or not word.isascii()]
