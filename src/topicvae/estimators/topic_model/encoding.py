"""Conversion of texts to the inputs of dc-ETM, in chunks that bound the memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import length_hint
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array
from tokenizers import Tokenizer

from ...errors import InputError
from ...io.spooling import ArraySpool, iter_text_chunks
from ...models.ops_dcetm import SparseCounts
from ...models.preprocessing_dcetm import DcEtmPreprocessor, Documents
from ...progress import track_progress
from ...text.vectorizer import CachingTokenizer, concatenate_counts, find_nonempty_rows
from ...training.threads import map_in_threads
from .embedding_models import SentenceEmbeddings

CHARACTER_CHUNK_SIZE = 1_000_000  # the texts that one thread tokenizes at once
SENTENCE_CHUNK_SIZE = 200_000  # a sentence-transformers model is slow, so its progress is shown more often
INFERENCE_BATCH_SIZE = 2048
MAX_EMBEDDING_SIZE = 16_384
MAX_SENTENCE_CHARACTERS = 50_000  # far more than a sentence-transformers model reads
_ADDRESS = re.compile(r"(?:https?://|www\.)\S+|(?<![\w.+-])[\w.+-]*@[\w.-]+")  # links, e-mail addresses and handles

type Rows = slice | NDArray[np.intp]


@dataclass(frozen=True)
class EncodedTexts:
    """The fields of `Documents` as arrays on the host, with one row per text."""

    counts: csr_array
    embeddings: NDArray[np.float32] | None
    coverage: NDArray[np.float32]

    @classmethod
    def from_documents(cls, documents: Documents) -> EncodedTexts:
        """Copy `documents` to the host."""
        counts, embeddings, coverage = documents
        arrays = tuple(tensor.cpu().numpy() for tensor in (counts.counts, counts.word_ids, counts.offsets))
        return cls(
            csr_array(arrays, (len(counts), counts.vocab_size)),
            None if embeddings is None else embeddings.cpu().numpy(),
            np.ones(len(counts), np.float32) if coverage is None else coverage.cpu().numpy(),
        )

    def __len__(self) -> int:
        return len(self.coverage)

    @cached_property
    def has_content(self) -> NDArray[np.bool]:
        """Whether each text has a term or an embedding."""
        has_terms = find_nonempty_rows(self.counts)
        return has_terms if self.embeddings is None else has_terms | self.embeddings.any(1)

    def select_rows(self, rows: Rows) -> EncodedTexts:
        """Return the given rows."""
        return EncodedTexts(
            self.counts[rows], None if self.embeddings is None else self.embeddings[rows], self.coverage[rows]
        )

    def select_distinct_rows(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the first of each set of `rows` that have the same random projections."""
        rng = np.random.default_rng(0)
        keys = (self.counts @ rng.random((self.counts.shape[1], 2), np.float32)).view(np.int64)[:, 0]
        if self.embeddings is not None:  # half precision ignores the rounding errors that depend on a text's batch
            projections = np.einsum(
                "ij,j->i", self.embeddings, rng.standard_normal(self.embeddings.shape[1], np.float32)
            )
            keys = keys + projections.astype(np.float16).view(np.uint16).astype(np.int64) * 2**47
        return np.sort(rows[np.unique(keys[rows], return_index=True)[1]])

    def to_documents(self, device: torch.device | str = "cpu") -> Documents:
        """Copy all rows to `device`."""
        embeddings = None if self.embeddings is None else torch.as_tensor(self.embeddings, device=device)
        coverage = torch.as_tensor(self.coverage, device=device)
        return Documents(SparseCounts.from_scipy(self.counts, device), embeddings, coverage)

    def iter_batches(self, device: torch.device | str = "cpu") -> Iterator[Documents]:
        """Yield consecutive batches of rows on `device`."""
        for start in range(0, len(self), INFERENCE_BATCH_SIZE):
            yield self.select_rows(slice(start, start + INFERENCE_BATCH_SIZE)).to_documents(device)


@dataclass(frozen=True)
class TextEncoder:
    """Applies a tokenizer, its preprocessor and, if the embeddings are not static, a sentence-transformers model."""

    tokenizer: Tokenizer
    preprocessor: DcEtmPreprocessor
    device: torch.device
    sentence_model: SentenceEmbeddings | None = None
    progress: bool | None = None

    def map_batches[Result](
        self,
        function: Callable[[Documents], Result],
        texts: Iterable[str],
        embeddings: NDArray[Any] | None = None,
        description: str = "Encoding",
    ) -> Iterator[Result]:
        """Encode consecutive batches of validated `texts`, and yield the result of `function` for each.

        Args:
            function: It runs in inference mode, and possibly on several threads at once.
            texts: The texts.
            embeddings: The result of `validate_embeddings`, to use instead of the model's own embeddings.
            description: The label of the progress bar.

        Raises:
            InputError: If `embeddings` does not have one finite row per text.
        """
        tokenizer = CachingTokenizer(self.tokenizer)

        def process_chunk(chunk: tuple[list[str], NDArray[Any] | None]) -> tuple[int, list[Result]]:
            with torch.inference_mode():
                return len(chunk[0]), list(map(function, self._iter_documents(tokenizer, *chunk)))

        # A sentence-transformers model and a GPU do most of the work in large operators, which are parallel already.
        is_threaded = self.device.type == "cpu" and self.sentence_model is None
        chunks = _iter_chunks(texts, embeddings, SENTENCE_CHUNK_SIZE if self.sentence_model else CHARACTER_CHUNK_SIZE)
        results = (map_in_threads if is_threaded else map)(process_chunk, chunks)
        with track_progress(description, length_hint(texts) or None, progress=self.progress) as advance:
            for text_count, batch_results in results:
                advance(text_count)
                yield from batch_results

    def iter_chunks(self, texts: Iterable[str], embeddings: NDArray[Any] | None = None) -> Iterator[EncodedTexts]:
        """Yield the batches of `map_batches` as arrays on the host."""
        return self.map_batches(EncodedTexts.from_documents, texts, embeddings)

    def encode_texts(self, texts: Iterable[str], embeddings: NDArray[Any] | None = None) -> EncodedTexts:
        """Concatenate the results of `iter_chunks`. The arrays of a large corpus are memory-mapped."""
        return self._concatenate_chunks(self.iter_chunks(texts, embeddings))

    def count_terms(self, texts: Iterable[str]) -> csr_array:
        """Return only the counts of `encode_texts`."""
        return self._concatenate_chunks(replace(chunk, embeddings=None) for chunk in self.iter_chunks(texts)).counts

    def _concatenate_chunks(self, chunks: Iterable[EncodedTexts]) -> EncodedTexts:
        values, coverage = ArraySpool(np.float32), ArraySpool(np.float32)

        def extract_counts(chunk: EncodedTexts) -> csr_array:
            coverage.extend(chunk.coverage)
            if chunk.embeddings is not None:
                values.extend(chunk.embeddings.ravel())
            return chunk.counts

        counts = concatenate_counts(map(extract_counts, chunks), self.preprocessor.vocab_size)
        flat_embeddings = values.to_array()
        embeddings = flat_embeddings.reshape(counts.shape[0], -1) if len(flat_embeddings) else None
        return EncodedTexts(counts, embeddings, coverage.to_array())

    def _iter_documents(
        self, tokenizer: CachingTokenizer, texts: list[str], embeddings: NDArray[Any] | None
    ) -> Iterator[Documents]:
        token_ids, offsets = (torch.as_tensor(array, device=self.device).long() for array in tokenizer.tokenize(texts))
        if embeddings is None and self.sentence_model is not None:
            texts = self._remove_masked_text(texts)
            embeddings = self.sentence_model.embed_texts(texts, self.device)
        for start in range(0, len(texts), INFERENCE_BATCH_SIZE):
            rows = slice(start, start + INFERENCE_BATCH_SIZE)
            batch_offsets = offsets[start : rows.stop + 1]
            first, last = batch_offsets[[0, -1]].tolist()
            documents = self.preprocessor(token_ids[first:last], batch_offsets - first)
            if embeddings is not None:
                batch_embeddings = _normalize_embeddings(embeddings[rows], texts[rows])
                documents = documents._replace(embeddings=torch.as_tensor(batch_embeddings, device=self.device))
            yield documents

    def _remove_masked_text(self, texts: list[str]) -> list[str]:
        """Remove boilerplate and addresses, which a static model does not embed either."""
        cleaned_texts = []
        for text in texts:
            text = text[:MAX_SENTENCE_CHARACTERS]
            if self.preprocessor.has_masks:
                encoding, characters = self.tokenizer.encode(text), list(text)
                token_ids = torch.tensor(encoding.ids, dtype=torch.long, device=self.device)
                is_masked = self.preprocessor.find_masked_tokens(token_ids, torch.zeros_like(token_ids))
                spans = encoding.offsets
                for index in is_masked.nonzero()[:, 0].tolist():
                    start, end = spans[index]
                    characters[start:end] = " " * (end - start)
                text = "".join(characters)
            cleaned_texts.append(_ADDRESS.sub(" ", text))
        return cleaned_texts


def validate_embeddings(embeddings: ArrayLike | None, expected_size: int | None = None) -> NDArray[Any] | None:
    """Return an `embeddings` argument as a two-dimensional array, without copying one.

    Raises:
        InputError: If it is not a numeric matrix, or does not have `expected_size` columns.
    """
    if embeddings is None:
        return None
    try:
        array = np.asarray(embeddings.detach().float().cpu() if isinstance(embeddings, torch.Tensor) else embeddings)
    except ValueError as error:
        raise InputError(f"`embeddings` must have the shape (num_texts, size): {error}") from error
    if array.ndim != 2 or array.dtype.kind not in "fiu" or not 0 < array.shape[1] <= MAX_EMBEDDING_SIZE:
        raise InputError(
            f"`embeddings` must be numbers of shape (num_texts, size), with a size of at most {MAX_EMBEDDING_SIZE:,}, "
            f"got {array.dtype} of shape {array.shape}."
        )
    if expected_size not in (None, array.shape[1]):
        raise InputError(
            f"`embeddings` must have {expected_size} columns, as in training, got {array.shape[1]}.",
            "Compute them with the same model.",
        )
    return array


def _iter_chunks(
    texts: Iterable[str], embeddings: NDArray[Any] | None, chunk_size: int
) -> Iterator[tuple[list[str], NDArray[Any] | None]]:
    """Yield consecutive chunks of `texts` with their rows of `embeddings`."""
    text_count = 0
    for chunk in iter_text_chunks(texts, chunk_size):
        text_count += len(chunk)
        if embeddings is None:
            yield chunk, None
        elif text_count <= len(embeddings):
            yield chunk, embeddings[text_count - len(chunk) : text_count]
    if embeddings is not None and len(embeddings) != text_count:
        raise InputError(f"`embeddings` must have one row per text, got {len(embeddings):,} for {text_count:,} texts.")


def _normalize_embeddings(embeddings: NDArray[Any], texts: list[str]) -> NDArray[np.float32]:
    """Scale each row to unit length, or to 0 if its text is blank."""
    embeddings = embeddings.astype(np.float32)
    if not np.isfinite(embeddings).all():
        raise InputError(
            "`embeddings` contains NaN or infinity.", "Use a row of zeros for a text without an embedding."
        )
    has_text = np.array([bool(text.strip()) for text in texts])
    return embeddings * (has_text / np.maximum(np.linalg.norm(embeddings, axis=1), 1e-12)).astype(np.float32)[:, None]
