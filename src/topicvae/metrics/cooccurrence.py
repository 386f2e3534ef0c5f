"""Counts of the documents, or sliding windows, that contain a word or a pair of words."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .tokenization import TokenizedCorpus


class WindowIndex:
    """An inverted index from each word to the sliding windows that contain it.

    The windows of all texts are numbered consecutively, and a word's windows are stored as intervals of these numbers.
    The cost is therefore proportional to the words' occurrences and independent of the window size.

    Args:
        corpus: The texts to count in.
        num_words: Token IDs below this number are indexed.
        window_size: The number of tokens in a window. A shorter text is one window. With None, every text is.
        exact: Whether to count every window that contains a word. If False, omit the windows that gensim omits.

    Attributes:
        num_windows: The number of windows in the corpus.
        word_counts: The number of windows that contain each word, of shape `(num_words,)`.
        intervals: For each word, sorted and disjoint intervals `[start, end)`, of shape `(num_intervals, 2)`.
    """

    def __init__(self, corpus: TokenizedCorpus, num_words: int, window_size: int | None, exact: bool) -> None:
        num_tokens = len(corpus.token_ids)
        window_size = min(window_size or num_tokens, num_tokens)
        windows_per_text = np.maximum(1, corpus.lengths - window_size + 1)
        self.num_windows = int(windows_per_text.sum())

        # Sort the occurrences by word and then by position, with one integer key for both.
        positions = np.flatnonzero(corpus.token_ids < num_words)
        keys = np.sort(corpus.token_ids[positions].astype(np.int64) * num_tokens + positions)
        words, positions = np.divmod(keys, num_tokens)
        text_indices = corpus.compute_text_indices()[positions]

        # Window i of a text starts at its token i, so token i is in the windows from i - window_size + 1 to i.
        last_windows = positions - (corpus.lengths.cumsum() - corpus.lengths)[text_indices]
        first_windows = np.maximum(0, last_windows - window_size + 1)
        if not exact and self.num_windows > len(windows_per_text):
            # gensim drops a word when any occurrence leaves the window, even if another is still inside. So an
            # occurrence counts only until the earliest occurrence of the same word in its first window leaves.
            earliest_keys = keys[keys.searchsorted(keys - (last_windows - first_windows))]
            last_windows -= keys - earliest_keys

        # Convert to corpus-wide window numbers, and start each interval after the previous one of the same word.
        window_offsets = (windows_per_text.cumsum() - windows_per_text)[text_indices]
        starts = window_offsets + first_windows
        ends = window_offsets + np.minimum(last_windows + 1, windows_per_text[text_indices])
        previous_ends = np.where(words[1:] == words[:-1], ends[:-1], 0)
        starts[1:] = np.maximum(starts[1:], previous_ends)
        is_nonempty = starts < ends
        words, starts, ends = words[is_nonempty], starts[is_nonempty], ends[is_nonempty]

        self.word_counts = np.bincount(words, weights=ends - starts, minlength=num_words)
        intervals = np.stack([starts, ends], axis=1).astype(np.float64)
        self.intervals = np.split(intervals, words.searchsorted(np.arange(1, num_words)))

    def count_cooccurrences(self, pairs: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the number of windows that contain both words of each of `pairs`, of shape `(num_pairs, 2)`."""
        num_words = len(self.intervals)
        interval_counts = np.array([len(intervals) for intervals in self.intervals])
        # Look up the intervals of the rarer word in those of the more frequent one. Sorting the distinct pairs by
        # their frequent word allows one lookup for all pairs that share it.
        rare_words, frequent_words = np.take_along_axis(pairs, interval_counts[pairs].argsort(axis=1), axis=1).T
        keys, key_indices = np.unique(frequent_words * num_words + rare_words, return_inverse=True)
        frequent_words, rare_words = np.divmod(keys, num_words)

        counts = np.zeros(len(keys))
        for word, (start, end) in enumerate(pairwise(frequent_words.searchsorted(np.arange(num_words + 1)))):
            if start < end and interval_counts[word]:
                paired_words = rare_words[start:end]
                queries = np.concatenate([self.intervals[paired_word] for paired_word in paired_words])
                overlaps = _compute_overlaps(self.intervals[word], queries)
                # Sum the overlaps of each paired word, as differences of a cumulative sum.
                query_offsets = np.append(0, interval_counts[paired_words].cumsum())
                counts[start:end] = np.diff(np.append(0, overlaps.cumsum())[query_offsets])
        return counts[key_indices]


def _compute_overlaps(intervals: NDArray[np.float64], queries: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the length of each query interval's intersection with the sorted, disjoint `intervals`."""
    # The length that `intervals` cover to the left of a point is piecewise linear in the point.
    lengths = intervals[:, 1] - intervals[:, 0]
    covered_at_bounds = np.stack([lengths.cumsum() - lengths, lengths.cumsum()], axis=1)
    covered = np.interp(queries, intervals.ravel(), covered_at_bounds.ravel())
    return covered[:, 1] - covered[:, 0]
