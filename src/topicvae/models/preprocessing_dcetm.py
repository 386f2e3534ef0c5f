"""The conversion of token ids to the inputs of dc-ETM: term counts and static document embeddings.

It is part of the model, so that a checkpoint needs only a standard tokenizer. Under `torch.export`, no branch depends
on the input. `index_select` is several times faster than indexing with a tensor.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .configuration_dcetm import DcEtmConfig
from .ops_dcetm import SparseCounts, compute_offsets, find_nonzero_rows, normalize_rows, upcast

# The values of `token_lemmas` that are not token ids.
DELIMITER = -1  # ends a clause
CONTINUATION = -2  # a subword that does not start its word
MAX_PHRASE_LENGTH = 3
WORD_HASH_SALT = 1  # distinguishes a masked word from a masked clause of that one word


class Documents(NamedTuple):
    """A batch of inputs of `DcEtmModel`.

    Attributes:
        counts: The term counts.
        embeddings: Pretrained document embeddings of shape `(batch_size, pretrained_size)`, if the model uses any.
            Each has norm 1, or is 0 for a document without a known word.
        coverage: The fraction of each document's words that the tokenizer knows, of shape `(batch_size,)`.
    """

    counts: SparseCounts
    embeddings: Tensor | None = None
    coverage: Tensor | None = None

    @property
    def has_content(self) -> Tensor:
        """Whether each document has a term or an embedding, of shape `(batch_size,)`."""
        has_terms = self.counts.offsets.diff() > 0
        return has_terms if self.embeddings is None else has_terms | find_nonzero_rows(self.embeddings)


def compute_phrase_keys(lemma_ids: list[Tensor], token_count: int) -> Tensor:
    """Combine the first, second and optional third lemma of each phrase into one integer."""
    keys = lemma_ids[0]
    for position in range(1, MAX_PHRASE_LENGTH):
        keys = keys * (token_count + 1) + (lemma_ids[position] if position < len(lemma_ids) else token_count)
    return keys


class DcEtmPreprocessor(nn.Module):
    """Removes boilerplate, merges inflections and phrases, and pools static embeddings. It has no trained weights.

    Token ids below `vocab_size` are the terms, and `vocab_size` is the unknown token. With `token_count=0`, the module
    has no buffers, and only counts the terms.

    Attributes:
        token_lemmas: For each token, the id of the token that represents its inflections, `DELIMITER` or
            `CONTINUATION`.
        token_hashes: For each token, a value whose sum over a word or a clause is the hash of that span.
        masked_hashes: The hashes of the boilerplate clauses and of the user's stop words.
        phrase_keys: The sorted results of `compute_phrase_keys`, followed by the largest integer.
        phrase_terms: The term of each key.
        token_vectors: The static embedding of each token as 8-bit integers, if the model has static embeddings.
        token_scales: The factor on each of those embeddings.
    """

    token_lemmas: Tensor
    token_hashes: Tensor
    masked_hashes: Tensor
    phrase_keys: Tensor
    phrase_terms: Tensor
    token_vectors: Tensor
    token_scales: Tensor

    def __init__(self, config: DcEtmConfig) -> None:
        super().__init__()
        self.vocab_size, self.token_count = config.vocab_size, config.token_count
        self.has_masks, self.has_phrases = config.mask_count > 0, config.phrase_count > 0
        self.has_token_vectors = config.static_embeddings
        if self.token_count:
            self.register_buffer("token_lemmas", torch.zeros(self.token_count, dtype=torch.int32))
        if self.has_masks:
            self.register_buffer("token_hashes", torch.zeros(self.token_count, dtype=torch.int64))
            self.register_buffer("masked_hashes", torch.zeros(config.mask_count, dtype=torch.int64))
        if self.has_phrases:
            self.register_buffer("phrase_keys", torch.zeros(config.phrase_count + 1, dtype=torch.int64))
            self.register_buffer("phrase_terms", torch.zeros(config.phrase_count + 1, dtype=torch.int64))
        if self.has_token_vectors:
            self.register_buffer(
                "token_vectors", torch.zeros(self.token_count, config.pretrained_size, dtype=torch.int8)
            )
            self.register_buffer("token_scales", torch.zeros(self.token_count))

    def forward(self, token_ids: Tensor, offsets: Tensor) -> Documents:
        """Convert concatenated `token_ids`, in which document `d` spans `offsets[d]` to `offsets[d + 1]`."""
        batch_size, unknown_id = offsets.shape[0] - 1, self.vocab_size
        row_ids = torch.repeat_interleave(offsets.diff(), output_size=token_ids.shape[0])
        if not self.token_count:
            return Documents(SparseCounts.from_occurrences(row_ids, token_ids, batch_size, self.vocab_size))

        lemma_ids = self.token_lemmas.index_select(0, token_ids).long()
        is_continuation = lemma_ids == CONTINUATION
        is_kept = (lemma_ids != DELIMITER) & ~self.find_masked_tokens(token_ids, row_ids)
        # The first subword of an unknown word is not a term, even if it is spelled like one.
        lemma_ids.masked_fill_(~is_kept | is_continuation | _shift_left(is_continuation, 1, False), unknown_id)
        known_word_counts = _sum_by_span((lemma_ids != unknown_id).float(), row_ids, batch_size)
        word_counts = _sum_by_span((is_kept & ~is_continuation).float(), row_ids, batch_size)

        embeddings = None
        if self.has_token_vectors:
            embeddings = self.pool_token_vectors(
                token_ids, is_kept * (known_word_counts > 0).index_select(0, row_ids), offsets
            )
        term_ids = self._merge_phrases(lemma_ids, row_ids) if self.has_phrases else lemma_ids
        counts = SparseCounts.from_occurrences(row_ids, term_ids, batch_size, self.vocab_size)
        return Documents(counts, embeddings, known_word_counts / word_counts.clamp(min=1))

    def convert_padded_ids(self, input_ids: Tensor, attention_mask: Tensor | None) -> Documents:
        """Convert `input_ids` of shape `(batch_size, sequence_length)`. An id out of range is an unknown word."""
        is_token = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        token_ids = input_ids[is_token].long()
        is_valid = (token_ids >= 0) & (token_ids < (self.token_count or self.vocab_size))
        offsets = compute_offsets(is_token.nonzero()[:, 0], input_ids.shape[0])
        return self(token_ids.where(is_valid, self.vocab_size), offsets)

    def find_masked_tokens(self, token_ids: Tensor, row_ids: Tensor) -> Tensor:
        """Return a mask of the user's stop words, and of the boilerplate in the documents that have other content."""
        if not self.has_masks:
            return torch.zeros_like(token_ids, dtype=torch.bool)
        lemma_ids, hashes = self.token_lemmas[token_ids], self.token_hashes[token_ids]
        is_delimiter = lemma_ids == DELIMITER

        def match_spans(is_start: Tensor, salt: int) -> Tensor:
            span_hashes, span_ids = _sum_from_starts(hashes, is_start)
            return torch.isin(span_hashes + salt, self.masked_hashes)[span_ids]

        is_first = row_ids.diff(prepend=row_ids.new_full((1,), -1)) > 0
        is_boilerplate = match_spans(is_delimiter | is_first, salt=0)
        content_counts, span_ids = _sum_from_starts((~is_boilerplate & ~is_delimiter).long(), is_first)
        is_stop_word = match_spans(lemma_ids != CONTINUATION, WORD_HASH_SALT)
        return (is_boilerplate & (content_counts > 0)[span_ids]) | is_stop_word

    def pool_token_vectors(self, token_ids: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        """Return the normalized, weighted sum of each document's static embeddings."""
        is_used = token_ids.new_zeros(self.token_count, dtype=torch.bool).index_fill_(0, token_ids, True)
        used_ids = is_used.nonzero()[:, 0]
        indices = token_ids.new_empty(self.token_count).index_copy_(
            0, used_ids, torch.ones_like(used_ids).cumsum(0) - 1
        )
        scales = upcast(self.token_scales.index_select(0, token_ids))
        sums = F.embedding_bag(
            indices.index_select(0, token_ids),
            self.token_vectors.index_select(0, used_ids).to(scales),
            offsets,
            mode="sum",
            per_sample_weights=scales * weights.to(scales),
            include_last_offset=True,
        )
        return normalize_rows(sums)

    def _merge_phrases(self, lemma_ids: Tensor, row_ids: Tensor) -> Tensor:
        """Replace each phrase by its term and unknown tokens. Longer phrases take precedence, then earlier ones."""
        first_lemmas = self.phrase_keys[:-1] // (self.token_count + 1) ** (MAX_PHRASE_LENGTH - 1)
        is_first_lemma = lemma_ids.new_zeros(self.token_count, dtype=torch.bool).index_fill_(0, first_lemmas, True)
        candidates = is_first_lemma.index_select(0, lemma_ids).nonzero()[:, 0]
        term_ids = F.pad(lemma_ids, (0, MAX_PHRASE_LENGTH), value=self.vocab_size)
        row_ids, matches = F.pad(row_ids, (0, MAX_PHRASE_LENGTH), value=-1), []
        for length in range(MAX_PHRASE_LENGTH, 1, -1):
            windows = [term_ids[offset:].index_select(0, candidates) for offset in range(length)]
            keys = compute_phrase_keys(windows, self.token_count)
            indices = torch.searchsorted(self.phrase_keys, keys)
            is_in_row = row_ids.index_select(0, candidates) == row_ids[length - 1 :].index_select(0, candidates)
            is_phrase = (self.phrase_keys.index_select(0, indices) == keys) & is_in_row
            if not (torch.compiler.is_exporting() or is_phrase.any()):
                continue
            starts, indices = candidates[is_phrase], indices[is_phrase]
            is_disjoint = starts.diff(prepend=starts.new_full((1,), -length)) >= length
            starts = starts[is_disjoint]
            term_ids[starts[:, None] + torch.arange(length, device=starts.device)] = self.vocab_size
            matches.append((starts, self.phrase_terms[indices[is_disjoint]]))
        for starts, phrase_ids in matches:
            term_ids[starts] = phrase_ids
        return term_ids[:-MAX_PHRASE_LENGTH]


def _shift_left(values: Tensor, offset: int, fill_value: int) -> Tensor:
    return F.pad(values, (0, offset), value=fill_value)[offset:]


def _sum_by_span(values: Tensor, span_ids: Tensor, span_count: int) -> Tensor:
    return values.new_zeros(span_count).index_add_(0, span_ids, values)


def _sum_from_starts(values: Tensor, is_start: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum of `values` over each span that `is_start` begins, and the span of each value."""
    span_ids, start_count = is_start.cumsum(dim=0), cast(int, is_start.sum().item())  # `int` cannot be traced.
    return _sum_by_span(values, span_ids, start_count + 1), span_ids
