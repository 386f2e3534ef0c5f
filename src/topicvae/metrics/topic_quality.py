"""Metrics of topics' top words: coherence (NPMI) and diversity."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..validation import validate_integer
from .cooccurrence import WindowIndex
from .tokenization import tokenize_for_words
from .validation import Text, validate_corpus, validate_topics

MAX_TOP_N = 1000
GENSIM_EPSILON = 1e-12  # added to the joint probability when counting in sliding windows


class NpmiResult(TypedDict):
    """The result of `npmi`."""

    npmi: float
    npmi_by_topic: list[float]
    missing_words: list[str]


def npmi(
    topics: Iterable[Sequence[str]],
    texts: Iterable[Text],
    top_n: int | Sequence[int] = 10,
    window: int | None = None,
    exact_windows: bool = False,
) -> NpmiResult:
    """Compute topic coherence: the mean normalized pointwise mutual information of each topic's pairs of top words.

    NPMI(a, b) = log(p(a, b) / (p(a) p(b))) / -log p(a, b), which is in [-1, 1].

    Args:
        topics: The words of each topic, in descending order of probability.
        texts: The reference corpus. Strings are lowercased and split like those of a `TopicModel`, and lists of
            tokens are matched exactly.
        top_n: The maximum number of words per topic, from 2 to 1,000. A list gives the mean score over its values,
            and requires every topic to have as many words as its largest value.
        window: The size of the sliding window in tokens, as in gensim's `c_npmi`. With None, count in whole texts.
        exact_windows: Whether to count every window that contains a word. gensim omits some if the word repeats.

    Returns:
        `npmi`, the mean over topics; `npmi_by_topic`; and `missing_words`, the top words that occur in no text. A
        pair with a missing word scores -1.

    Raises:
        InputError: If an argument is empty, malformed or out of range, or if a topic repeats a word.

    Example:
        >>> npmi([["soup", "bread"]], ["Soup and bread.", "A comet"])
        {'npmi': 1.0, 'npmi_by_topic': [1.0], 'missing_words': []}
    """
    # `or [top_n]` passes an empty list to `validate_integer`, which rejects it.
    cutoffs = [validate_integer("top_n", cutoff, 2, MAX_TOP_N) for cutoff in np.ravel(top_n).tolist() or [top_n]]
    topics = _select_top_words(topics, max(cutoffs), min_word_count=max(cutoffs) if len(cutoffs) > 1 else 2)
    if window is not None:
        window = validate_integer("window", window, 2)
    corpus, word_ids = tokenize_for_words(validate_corpus("texts", texts), list(dict.fromkeys(chain(*topics))))

    pairs, second_word_ranks = [], []
    for topic, words in enumerate(topics):
        ids = [word_ids[word] for word in words]
        if len(set(ids)) < len(ids):
            duplicate = next(word for word in words if ids.count(word_ids[word]) > 1)
            raise InputError(
                f"`topics[{topic}]` contains {duplicate!r} twice, which would inflate its score.",
                "Remove one or, if they differ in letter case, pass `texts` as lists of tokens.",
            )
        rank_pairs = np.stack(np.triu_indices(len(ids), k=1), axis=1)
        pairs.append(np.array(ids)[rank_pairs])
        second_word_ranks.append(rank_pairs[:, 1])

    index = WindowIndex(corpus, max(word_ids.values()) + 1, window, exact_windows)
    pair_scores = _compute_pair_npmi(index, np.concatenate(pairs), GENSIM_EPSILON if window else 0.0)
    pair_topics = np.repeat(np.arange(len(topics)), [len(topic_pairs) for topic_pairs in pairs])
    # A pair is within a cutoff if its second, less probable word is.
    cutoff_masks = [np.concatenate(second_word_ranks) < cutoff for cutoff in cutoffs]
    topic_scores = np.mean(
        [np.bincount(pair_topics, pair_scores * mask) / np.bincount(pair_topics, mask) for mask in cutoff_masks], axis=0
    )
    return {
        "npmi": float(topic_scores.mean()),
        "npmi_by_topic": topic_scores.tolist(),
        "missing_words": [str(word) for word, word_id in word_ids.items() if not index.word_counts[word_id]],
    }


def topic_diversity(topics: Iterable[Sequence[str]], top_n: int = 25) -> dict[str, float]:
    """Compute the fraction of distinct words among the top words of all topics.

    Args:
        topics: The words of each topic, in descending order of probability.
        top_n: The maximum number of words per topic, from 1 to 1,000.

    Returns:
        `topic_diversity`, which is 1 if no two topics share a word.

    Raises:
        InputError: If an argument is empty, malformed or out of range.
    """
    top_n = validate_integer("top_n", top_n, 1, MAX_TOP_N)
    words = list(chain(*_select_top_words(topics, top_n, min_word_count=1)))
    return {"topic_diversity": len(set(words)) / len(words)}


def _select_top_words(topics: Iterable[Sequence[str]], top_n: int, min_word_count: int) -> list[list[str]]:
    word_lists = validate_topics("topics", topics)
    if not word_lists:
        raise InputError("`topics` is empty.", "Pass at least one topic, as a list of words.")
    for topic, words in enumerate(word_lists):
        if len(words) < min_word_count:
            raise InputError(f"`topics[{topic}]` must have {min_word_count} or more words, got {len(words)}.")
    return [words[:top_n] for words in word_lists]


def _compute_pair_npmi(index: WindowIndex, pairs: NDArray[np.int64], epsilon: float) -> NDArray[np.float64]:
    joint = index.count_cooccurrences(pairs) / index.num_windows
    independent = (index.word_counts / index.num_windows)[pairs].prod(axis=1)
    smoothed = joint + epsilon
    # Where the formula is undefined, use its limits: 1 for a pair in every window, and -1 for a pair in none.
    scores = np.where(joint == 1, 1.0, -1.0)
    is_defined = (smoothed > 0) & (independent > 0) & (joint < 1)
    scores[is_defined] = np.log(smoothed[is_defined] / independent[is_defined]) / -np.log(smoothed[is_defined])
    return scores
