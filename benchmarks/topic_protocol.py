"""This module defines the evaluation protocol of topic models: the vocabulary, the splits and the metrics."""

from __future__ import annotations

import argparse
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

from topicvae import TopicModel, metrics

from .baselines import LdaBaseline
from .corpora import CorpusLoader, Split

WORD_PATTERN = r"\b[^\W\d_]{3,}\b"  # three or more letters
MIN_DOCUMENT_COUNT = 5
MAX_DOCUMENT_FRACTION = 0.5
LAYER_SIZES = [256, 128, 64, 32, 16]
DIVERSITY_TOP_N = 25

SMALL_VOCABULARY_SUFFIX = "-2k"
SMALL_VOCABULARY_SIZE = 2000

SMALL_CORPUS_SUFFIX = "-1k"
SMALL_CORPUS_SIZE = 1000
SMALL_CORPUS_MIN_DOCUMENT_COUNT = 3
SMALL_CORPUS_LAYER_SIZES = [64, 16, 8]


@dataclass(frozen=True)
class BagOfWordsCorpus:
    """A corpus whose texts contain only vocabulary words, so that every model gets the same counts."""

    vocabulary: list[str]
    train: Split
    test: Split

    @classmethod
    def from_splits(cls, vocabulary: list[str], train: Split, test: Split) -> BagOfWordsCorpus:
        """Remove the words that are not in `vocabulary`, and then the empty texts."""
        return cls(vocabulary, _filter_words(train, vocabulary), _filter_words(test, vocabulary))

    def count_words(self, texts: Sequence[str]) -> sparse.csr_array:
        """Return the word counts of filtered `texts`, of shape `(num_texts, vocabulary_size)`."""
        return sparse.csr_array(CountVectorizer(analyzer=str.split, vocabulary=self.vocabulary).transform(texts))

    def split_for_completion(self, texts: Sequence[str]) -> tuple[list[str], sparse.csr_array]:
        """Return a random 80% of the tokens of each text as a string, and the counts of the other 20%."""
        observed_counts, held_out_counts = metrics.split_for_completion(self.count_words(texts))
        return convert_counts_to_texts(observed_counts, self.vocabulary), held_out_counts


def add_layer_option(parser: argparse.ArgumentParser) -> None:
    """Add `--num-topics`, which overrides `get_layer_sizes`."""
    parser.add_argument("--num-topics", type=int, nargs="+", help="layer sizes, finest first (default: the protocol's)")


def get_layer_sizes(name: str) -> list[int]:
    """Return the protocol's number of topics in each layer for the corpus `name`."""
    return SMALL_CORPUS_LAYER_SIZES if name.endswith(SMALL_CORPUS_SUFFIX) else LAYER_SIZES


def build_vocabulary(
    texts: Sequence[str], min_document_count: int = MIN_DOCUMENT_COUNT, max_size: int | None = None
) -> list[str]:
    """Select the lowercase words of three or more letters that are not in scikit-learn's English stop list.

    Args:
        texts: The training documents. A word that is in more than half of them is dropped.
        min_document_count: A word that is in fewer documents is dropped.
        max_size: Keep only this many words, by descending document frequency and then alphabetically.

    Returns:
        The words, in alphabetical order.
    """
    vectorizer = CountVectorizer(
        token_pattern=WORD_PATTERN,
        stop_words="english",
        min_df=min_document_count,
        max_df=MAX_DOCUMENT_FRACTION,
        binary=True,
    )
    document_counts = sparse.csr_array(vectorizer.fit_transform(texts)).sum(axis=0)
    selected = np.argsort(-document_counts, kind="stable")[:max_size]
    return sorted(vectorizer.get_feature_names_out()[selected])


def load_bag_of_words(loader: CorpusLoader, name: str) -> BagOfWordsCorpus:
    """Load the training and test splits of a corpus.

    Args:
        loader: The source of the corpus.
        name: The corpus. The suffix "-2k" limits the vocabulary to 2,000 words, and "-1k" limits the training split
            to 1,000 documents.
    """
    source_name = name.removesuffix(SMALL_VOCABULARY_SUFFIX).removesuffix(SMALL_CORPUS_SUFFIX)
    train = loader.load_split(source_name)
    min_document_count = MIN_DOCUMENT_COUNT
    if name.endswith(SMALL_CORPUS_SUFFIX):
        train = train.sample(SMALL_CORPUS_SIZE, seed=1)
        min_document_count = SMALL_CORPUS_MIN_DOCUMENT_COUNT
    vocabulary = _load_vocabulary(loader, name, train, min_document_count)
    return BagOfWordsCorpus.from_splits(vocabulary, train, loader.load_split(source_name, "test"))


def load_development_corpus(loader: CorpusLoader, name: str) -> BagOfWordsCorpus:
    """Hold out a quarter of the training split, to compare settings without using the test split.

    Texts with the same first line stay together, so that a newsgroup thread is not in both parts.
    """
    split = loader.load_split(name.removesuffix(SMALL_VOCABULARY_SUFFIX))
    subject_lines = [re.sub(r"^(\s*re:)+", "", text.partition("\n")[0].lower()).strip() for text in split.texts]
    is_held_out = np.array([zlib.crc32(line.encode()) % 4 == 0 for line in subject_lines])
    train, test = split.select(np.flatnonzero(~is_held_out)), split.select(np.flatnonzero(is_held_out))
    corpus = BagOfWordsCorpus.from_splits(_load_vocabulary(loader, name, split, MIN_DOCUMENT_COUNT), train, test)
    document_counts = (corpus.count_words(corpus.train.texts) > 0).sum(axis=0)
    vocabulary = [word for word, count in zip(corpus.vocabulary, document_counts, strict=True) if count >= 2]
    return BagOfWordsCorpus.from_splits(vocabulary, train, test)


def convert_counts_to_texts(counts: sparse.csr_array, vocabulary: Sequence[str]) -> list[str]:
    """Return one string for each row of `counts`, which repeats each word as often as it is counted."""
    tokens = np.array(vocabulary, object)[counts.indices].repeat(counts.data.astype(int))
    row_ends = counts.sum(axis=1).astype(int).cumsum()
    return [" ".join(row) for row in np.split(tokens, row_ends[:-1])]


def infer_layer_proportions(model: TopicModel | LdaBaseline, texts: Sequence[str]) -> list[np.ndarray]:
    """Return the topic proportions in each layer, each of shape `(num_texts, num_topics)`."""
    return np.hsplit(model.transform(texts), np.cumsum(model.num_topics_)[:-1])


def get_top_words(model: TopicModel | LdaBaseline) -> list[list[list[str]]]:
    """Return the 25 most probable words of each topic in each layer."""
    return [model.topics(layer, top_n=DIVERSITY_TOP_N) for layer in range(len(model.num_topics_))]


def compute_layer_perplexities(
    model: TopicModel | LdaBaseline, observed_texts: Sequence[str], held_out_counts: sparse.csr_array
) -> list[float]:
    """Compute each layer's document completion perplexity from the result of `split_for_completion`."""
    return [
        metrics.completion_perplexity(proportions, model.topic_word(layer), held_out_counts)["perplexity"]
        for layer, proportions in enumerate(infer_layer_proportions(model, observed_texts))
    ]


def compute_layer_diversities(model: TopicModel | LdaBaseline) -> list[float]:
    """Compute the fraction of distinct words among the top words of each layer."""
    return [metrics.topic_diversity(topics, DIVERSITY_TOP_N)["topic_diversity"] for topics in get_top_words(model)]


def compute_mean_npmi(model: TopicModel | LdaBaseline, texts: Sequence[str]) -> float:
    """Compute the NPMI of the top 10 words by co-occurrence in `texts`, averaged over topics and then layers."""
    tokenized_texts = [text.split() for text in texts]
    return fmean(metrics.npmi(topics, tokenized_texts)["npmi"] for topics in get_top_words(model))


def evaluate_topic_model(model: TopicModel | LdaBaseline, corpus: BagOfWordsCorpus) -> dict[str, float]:
    """Score a model of two or more layers that was fitted on `corpus.train` with `corpus.vocabulary`.

    Returns:
        The "perplexity", "diversity", "npmi", "purity", "nmi" and "path_agreement", as docs/results.md defines them.
    """
    proportions = infer_layer_proportions(model, corpus.test.texts)
    parents = [model.parents(layer) for layer in range(len(proportions) - 1)]
    return {
        "perplexity": fmean(compute_layer_perplexities(model, *corpus.split_for_completion(corpus.test.texts))),
        "diversity": fmean(compute_layer_diversities(model)),
        "npmi": compute_mean_npmi(model, corpus.train.texts),
        **metrics.clustering(np.sqrt(np.hstack(proportions)), corpus.test.labels),
        **metrics.path_agreement(proportions, parents),
    }


def _load_vocabulary(loader: CorpusLoader, name: str, train: Split, min_document_count: int) -> list[str]:
    if name in loader.vocabulary_files:
        return Path(loader.vocabulary_files[name]).read_text(encoding="utf-8").split()
    max_size = SMALL_VOCABULARY_SIZE if name.endswith(SMALL_VOCABULARY_SUFFIX) else None
    return build_vocabulary(train.texts, min_document_count, max_size)


def _filter_words(split: Split, vocabulary: list[str]) -> Split:
    tokenize = CountVectorizer(token_pattern=WORD_PATTERN).build_analyzer()
    known_words = set(vocabulary)
    texts = [" ".join(filter(known_words.__contains__, tokenize(text))) for text in split.texts]
    return Split(texts, split.labels).select(index for index, text in enumerate(texts) if text)
