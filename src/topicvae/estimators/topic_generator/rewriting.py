"""Rewrite texts toward a target, by editing single words and copying all other characters."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from transformers import TokenizersBackend

from ...models.decoder_fetlm import CausalDecoder, get_max_positions
from ...models.modeling_fetlm import FetLmModel
from ...progress import track_progress
from ...text.passages import Passages
from .batching import compute_posterior_means
from .edit_search import NO_INSERTION, EditScores, SourceBatch, search_edits
from .rewriting_targets import Target, compute_token_embeddings
from .tokenization import decode_vocabulary, replace_line_breaks

# The terms of the objective, in nats. Lower costs let the search insert the target's words where they do not fit.
TARGET_WEIGHT = 4.0
OPPOSING_WORD_WEIGHT = 5.0
INSERTION_COST, DELETION_COST, REPLACEMENT_BONUS = 9.0, 8.0, 9.0
CONTENT_DELETION_COST = 4.0  # added for a topic word that does not oppose the target
SIMILARITY_WEIGHT = 12.0  # of the cosine between a word and its replacement
INSERTION_SURPRISAL_WEIGHT = 0.2  # without this unigram term, mainly frequent words would be inserted

CHUNK_SIZE = 256  # texts
MAX_BATCH_SIZE = 32  # passages
LSTM_BATCH_TOKENS, CAUSAL_BATCH_TOKENS = 4096, 256
_WORD = re.compile(r"\S*[^\s.,:;!?]|\S+")  # separates only trailing punctuation, so that an address is one word
_DELETABLE_WORD = re.compile(r"[^\W\d_]+(?:['’-][^\W\d_]+)*")


class Source(NamedTuple):
    """A text. Each array has one element per token.

    Attributes:
        spans: The start and the end of the token's word in `text`.
        starts_word: Whether the token is the first of its word.
    """

    text: str
    token_ids: NDArray[np.int32]
    spans: NDArray[np.intp]
    starts_word: NDArray[np.bool]
    is_deletable: NDArray[np.bool]


@torch.inference_mode()
def rewrite_texts(
    model: FetLmModel,
    tokenizer: TokenizersBackend,
    texts: Sequence[str],
    target: Target,
    strength: float,
    progress: bool | None,
) -> list[str]:
    """Return the result of `TopicGenerator.rewrite` for validated arguments."""
    tokens, rewritten_texts = decode_vocabulary(tokenizer), []
    scores = _build_scores(model, tokens, target, strength)
    with track_progress("Rewriting", len(texts), progress=progress) as advance_progress:
        for chunk in batched(texts, CHUNK_SIZE):
            sources = list(iter_sources(tokenizer, chunk))
            offsets = np.cumsum([0, *(len(source.token_ids) for source in sources)])
            inserted_ids, is_deleted = _find_edits(model, tokens, sources, offsets, target, scores)
            for source, (start, end) in zip(sources, pairwise(offsets), strict=True):
                rewritten_texts.append(apply_edits(source, tokens, inserted_ids[start:end], is_deleted[start:end]))
            advance_progress(len(chunk))
    return rewritten_texts


def _build_scores(model: FetLmModel, tokens: list[str], target: Target, strength: float) -> EditScores:
    weights = target.token_weights
    opposition = strength * OPPOSING_WORD_WEIGHT * (-weights).relu()
    surprisals = -model.decoder.get_unigram_logits().float().log_softmax(0)
    is_insertable = torch.zeros_like(weights, dtype=torch.bool)
    is_insertable[: len(tokens)] = torch.tensor([token[:1] == " " and token[1:].isalpha() for token in tokens])
    is_insertable[model.generation_config.suppress_tokens or []] = False
    insertion = (INSERTION_SURPRISAL_WEIGHT * surprisals - INSERTION_COST - opposition).where(is_insertable, -math.inf)
    # Deletion removes the log-probability of a token, which would favor rare words. Their surprisal offsets that.
    deletion = opposition - surprisals - DELETION_COST
    embeddings = SIMILARITY_WEIGHT**0.5 * compute_token_embeddings(model)
    embeddings = F.pad(embeddings, (0, 1), value=REPLACEMENT_BONUS**0.5)
    return EditScores(weights, target.bias, strength * TARGET_WEIGHT, insertion, deletion, embeddings)


def _score_source(model: FetLmModel, token_ids: Tensor, is_token: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    """Return the `weights` and the `content_costs` of a `SourceBatch`."""
    weights = target.token_weights[token_ids]
    if model.topics is None:
        return weights, torch.zeros_like(weights)
    words = model.topics.find_words(token_ids, is_token)
    if target.word_weights is not None:
        weights = target.word_weights[words]
    return weights, CONTENT_DELETION_COST * (words < model.topics.bag_size) * weights.clamp(max=0).exp()


def iter_sources(tokenizer: TokenizersBackend, texts: Sequence[str]) -> Iterator[Source]:
    """Tokenize each of `texts`, and align its tokens with its words.

    Line breaks are encoded as spaces, so that the first word of a line can be edited like any other.
    """
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    encodings = backend.encode_batch(list(map(replace_line_breaks, texts)), add_special_tokens=False)
    for text, encoding in zip(texts, encodings, strict=True):
        spans = np.array([match.span() for match in _WORD.finditer(text)], np.intp).reshape(-1, 2)
        is_deletable = np.array([bool(_DELETABLE_WORD.fullmatch(text, *span)) for span in spans], bool)
        token_ends = [end for _, end in encoding.offsets] if len(spans) else []
        words = np.searchsorted(spans[:-1, 1], token_ends)
        token_ids = np.array(encoding.ids[: len(words)], np.int32)
        yield Source(text, token_ids, spans[words], np.diff(words, prepend=-1) > 0, is_deletable[words])


def _find_edits(
    model: FetLmModel,
    tokens: list[str],
    sources: list[Source],
    offsets: NDArray[np.int64],
    target: Target,
    scores: EditScores,
) -> tuple[NDArray[np.int64], NDArray[np.bool]]:
    """Return the result of `search_edits` for the concatenated tokens of `sources`, which start at `offsets`."""
    token_ids = np.concatenate([source.token_ids for source in sources])
    starts_word = np.concatenate([source.starts_word for source in sources])
    is_deletable = np.concatenate([source.is_deletable for source in sources])
    max_length, batch_tokens = model.config.passage_tokens, LSTM_BATCH_TOKENS
    if isinstance(model.decoder, CausalDecoder):  # a token takes two positions, and so does the EOS token
        max_length = int(min(max_length, (get_max_positions(model.decoder.base) - 3) / 2))
        batch_tokens = CAUSAL_BATCH_TOKENS
    passages = Passages(token_ids, offsets).drop_empty().split(tokens, max_length)
    z = torch.from_numpy(compute_posterior_means(model, passages)).to(model.device) * target.z_scale + target.z_offset
    inserted_ids, is_deleted = np.full(len(token_ids), NO_INSERTION), np.zeros(len(token_ids), bool)
    for rows in passages.iter_sorted_batches(batch_tokens, MAX_BATCH_SIZE):
        lengths, positions = passages.lengths[rows, None], np.arange(passages.lengths[rows].max() + 1)
        is_source = positions < lengths
        indices = np.where(is_source, passages.offsets[rows, None] + positions, 0)
        fields = (
            np.where(is_source, token_ids[indices], model.config.eos_token_id).astype(np.int64),
            positions <= lengths,
            is_source & starts_word[indices],
            is_source & is_deletable[indices],
        )
        batch_ids, is_token, *masks = (torch.as_tensor(field, device=model.device) for field in fields)
        weights, content_costs = _score_source(model, batch_ids, is_token, target)
        batch = SourceBatch._make([batch_ids, is_token, *masks, weights, content_costs])
        batch_insertions, batch_deletions = search_edits(model.decoder, batch, z[rows], scores)
        inserted_ids[indices[is_source]] = batch_insertions.cpu().numpy()[is_source]
        is_deleted[indices[is_source]] = batch_deletions.cpu().numpy()[is_source]
    return inserted_ids, is_deleted


def apply_edits(
    source: Source, tokens: list[str], inserted_ids: NDArray[np.int64], is_deleted: NDArray[np.bool]
) -> str:
    """Edit the words of a text. Everything else keeps its characters, including line breaks and unknown words."""
    text, pieces, copied_end = source.text, [], 0
    for position in np.flatnonzero(source.starts_word & (is_deleted | (inserted_ids != NO_INSERTION))):
        start, end = source.spans[position]
        word = "" if inserted_ids[position] == NO_INSERTION else tokens[inserted_ids[position]].strip()
        if not is_deleted[position]:
            end, word = start, f" {word}" if text[start - 1 : start].strip() else f"{word} "
        elif not word and text[end : end + 1] == " ":  # one adjacent space is deleted too
            end += 1
        elif not word and text[start - 1 : start] == " ":
            start -= 1
        pieces += [text[copied_end:start], word]
        copied_end = end
    return "".join([*pieces, text[copied_end:]])
