"""The clauses of a tokenized corpus, and the detection of those that are boilerplate, such as e-mail footers."""

from __future__ import annotations

__lazy_modules__ = ["scipy"]
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

MIN_TEXT_COUNT = 5
MAX_CANDIDATE_COUNT = 300
LONG_CLAUSE_LENGTH = 10  # in tokens
MIN_FIXED_POSITION_FRACTION = 0.8
ASSOCIATION_SAMPLE_SIZE = 3000  # in texts
# For a short and for a long clause: the minimum fraction of the texts that contain it, and its maximum association.
MIN_TEXT_FRACTIONS = np.array([0.05, 0.005])
MAX_ASSOCIATIONS = np.array([0.03, 0.1])
MAX_FREQUENCY_DIFFERENCE = 0.7  # of any token, between the texts with and without a short clause


class Clauses(NamedTuple):
    """A corpus as runs of tokens between delimiters.

    Attributes:
        token_ids: The tokens of all clauses, without the delimiters.
        offsets: The boundaries of the clauses in `token_ids`, of shape `(num_clauses + 1,)`.
        text_ids: The text of each clause, in ascending order.
    """

    token_ids: NDArray[np.int32]
    offsets: NDArray[np.int64]
    text_ids: NDArray[np.int64]

    @classmethod
    def from_texts(
        cls, token_ids: NDArray[np.int32], text_offsets: NDArray[np.int64], is_delimiter: NDArray[np.bool]
    ) -> Clauses:
        """Split the result of `encode_texts` at the tokens that `is_delimiter`, of the same shape, marks."""
        is_start = np.append(True, is_delimiter)
        is_start[text_offsets] = True
        is_start = is_start[:-1] & ~is_delimiter
        text_ids = np.searchsorted(text_offsets, np.flatnonzero(is_start), side="right") - 1
        return cls(token_ids[~is_delimiter], np.flatnonzero(np.append(is_start[~is_delimiter], True)), text_ids)

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each clause."""
        return np.diff(self.offsets)

    def select(self, is_selected: NDArray[np.bool]) -> Clauses:
        """Return the clauses that a mask of shape `(num_clauses,)` selects."""
        offsets = np.append(0, self.lengths[is_selected].cumsum())
        return Clauses(self.token_ids[is_selected.repeat(self.lengths)], offsets, self.text_ids[is_selected])

    def find_duplicates(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Group the clauses by a hash that ignores word order. Return each group's first clause, and their groups."""
        token_hashes = np.random.default_rng(0).integers(2**63, size=self.token_ids.max(initial=0) + 1)
        hashes = np.add.reduceat(token_hashes[self.token_ids], self.offsets[:-1])
        _, first_indices, group_ids = np.unique(hashes, return_index=True, return_inverse=True)
        return first_indices, group_ids

    def count_tokens(self, text_count: int, token_count: int) -> sparse.csr_array:
        """Return the token counts of each text in canonical format, of shape `(text_count, token_count)`."""
        offsets = self.offsets[np.searchsorted(self.text_ids, np.arange(text_count + 1))]
        values = np.ones(len(self.token_ids), np.float32)
        counts = sparse.csr_array((values, self.token_ids.copy(), offsets), (text_count, token_count))
        counts.sum_duplicates()
        return counts


def find_boilerplate(clauses: Clauses, text_count: int, token_weights: NDArray[np.float32]) -> NDArray[np.bool]:
    """Return a mask of the boilerplate among `clauses`, of shape `(num_clauses,)`.

    Boilerplate recurs verbatim, has a fixed position unless it is in most texts, accompanies other content, and says
    little about that content. A recurring sentence that states the subject of its texts fails one of the last two.

    Args:
        clauses: The clauses of the corpus.
        text_count: The number of texts.
        token_weights: The weight of each token in the similarity of texts, of shape `(num_tokens,)`.
    """
    first_indices, group_ids = clauses.find_duplicates()
    frequencies = np.bincount(group_ids, minlength=len(first_indices))
    is_long = (clauses.lengths[first_indices] >= LONG_CLAUSE_LENGTH).astype(int)
    recurring_groups = np.flatnonzero(
        frequencies >= np.maximum(MIN_TEXT_COUNT, MIN_TEXT_FRACTIONS[is_long] * text_count)
    )
    recurring_groups = recurring_groups[np.argsort(-frequencies[recurring_groups], kind="stable")[:MAX_CANDIDATE_COUNT]]

    indices = np.arange(len(group_ids))
    distances = [abs(indices - np.searchsorted(clauses.text_ids, clauses.text_ids, side)) for side in ("left", "right")]
    candidates = []
    for group in recurring_groups:
        occurrences = np.flatnonzero(group_ids == group)
        fixed_count = max(np.bincount(side_distances[occurrences]).max() for side_distances in distances)
        if fixed_count >= MIN_FIXED_POSITION_FRACTION * len(occurrences) or len(occurrences) > text_count / 2:
            candidates.append(group)
    if not candidates:
        return np.zeros(len(group_ids), bool)

    stride = text_count // ASSOCIATION_SAMPLE_SIZE + 1
    is_sampled = clauses.text_ids % stride == 0
    sample, sample_groups = clauses.select(is_sampled), group_ids[is_sampled]
    sample = sample._replace(text_ids=sample.text_ids // stride)
    boilerplate_groups = []
    for group in candidates:
        # The other clauses of a footer are at least as frequent, and must not count as the content of its texts.
        peers = [peer for peer in candidates if frequencies[peer] > frequencies[group] / 2]
        content = sample.select(~np.isin(sample_groups, peers)).count_tokens(
            ASSOCIATION_SAMPLE_SIZE, len(token_weights)
        )
        rows = np.unique(sample.text_ids[sample_groups == group])
        occurs = content.sign()
        is_independent = _measure_association(occurs * token_weights, rows) < MAX_ASSOCIATIONS[is_long[group]]
        if is_independent and (is_long[group] or not _predicts_a_token(occurs, rows)):
            boilerplate_groups.append(group)
    return np.isin(group_ids, boilerplate_groups)


def _predicts_a_token(occurs: sparse.csr_array, rows: NDArray[np.int64]) -> bool:
    """Return whether some token is far more or far less frequent in `rows` than in the other nonempty rows."""
    inside_counts, outside_size = occurs[rows].sum(0), np.count_nonzero(np.diff(occurs.indptr)) - len(rows)
    if outside_size < MIN_TEXT_COUNT:
        return False
    differences = inside_counts / len(rows) - (occurs.sum(0) - inside_counts) / outside_size
    return bool(abs(differences).max() > MAX_FREQUENCY_DIFFERENCE)


def _measure_association(vectors: sparse.sparray, rows: NDArray[np.int64]) -> float:
    """Estimate the mean similarity of the centered unit `vectors` of two of `rows`. It is infinite if most are 0."""
    norms = np.sqrt(vectors.power(2).sum(1))
    nonzero_rows = rows[norms[rows] > 0]
    if len(nonzero_rows) < max(2, len(rows) / 2):
        return np.inf
    unit_vectors = sparse.csr_array(vectors / np.maximum(norms, 1e-9)[:, None])
    mean = unit_vectors.sum(0) / np.count_nonzero(norms)
    squared_distance = np.square(unit_vectors[nonzero_rows].mean(0) - mean).sum()
    # The mean of n random rows has a squared distance of about 1 / n. Twice that allows for sampling noise.
    return float(squared_distance / max(1 - mean @ mean, 1e-9) - 2 / len(nonzero_rows))
