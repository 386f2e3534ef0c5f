"""Loading of pretrained embedding models: static ones with model2vec, and the others with sentence-transformers."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ...errors import EmbeddingFallbackWarning, ModelFolderError
from ...hub.model_directory import TOKENIZER_FILE, WEIGHTS_FILE, read_model_type
from ...hub.repository import resolve_model_directory
from ...text.languages import sample_text_prefixes
from ...text.word_tokenizer import CONTINUATION_PREFIX

ENGLISH_MODEL = "minishlab/potion-base-8M"
MULTILINGUAL_MODEL = "minishlab/potion-multilingual-128M"
MAX_NON_ASCII_FRACTION = 0.05  # of the letters, for the English model to suit a corpus
MAX_SUBWORD_COUNT = 60_000
NORM_EXPONENT = 0.8  # a vector's norm is its token's weight, which is too low for words such as "off" and "not"
SENTENCE_BATCH_SIZE = 64
_FILE_PATTERNS = ("*.json", "*.txt", "*.model", "*.safetensors")  # no code and no pickle
_REQUIRED_FILES = (WEIGHTS_FILE, TOKENIZER_FILE)  # a cached download by another library can lack other files
_WORD_START_MARKERS = "▁Ġ"  # of SentencePiece and of byte-level BPE
_SUBWORD = re.compile(r"[^\s!-/:-@\[-`{-~]+")  # no ASCII punctuation


class StaticEmbeddings:
    """A model2vec model, whose embedding of a text is a sum of token vectors.

    Attributes:
        name: The Hub id, or the name of the directory.
    """

    def __init__(self, name: str, directory: Path) -> None:
        from model2vec import StaticModel

        self.name = name
        self._model = StaticModel.from_pretrained(directory)

    def embed_words(self, words: Sequence[str]) -> NDArray[np.float32]:
        """Return the sum of each word's token vectors, of shape `(len(words), pretrained_size)`."""
        sequences = self._model.tokenize(words)  # without the unknown token
        used_ids, columns = np.unique(np.fromiter(chain.from_iterable(sequences), np.int64), return_inverse=True)
        offsets = np.cumsum([0, *map(len, sequences)])
        counts = csr_array((np.ones(len(columns), np.float32), columns, offsets), (len(words), len(used_ids)))
        return counts @ self.get_vectors(used_ids)

    def get_vectors(self, token_ids: NDArray[Any]) -> NDArray[np.float32]:
        """Return the weighted vectors of the model's own tokens."""
        model = self._model
        vectors = model.embedding[token_ids if model.token_mapping is None else model.token_mapping[token_ids]]
        vectors = vectors.astype(np.float32) * (1 if model.weights is None else model.weights[token_ids, None])
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        return (vectors * np.maximum(norms, 1e-12) ** (NORM_EXPONENT - 1)).astype(np.float32)

    def select_subwords(self, alphabet: set[str]) -> tuple[list[str], dict[str, int]]:
        """Select the first lowercase tokens that consist of `alphabet`, from which unknown words are composed.

        Returns:
            The subwords that can start a word, and the token id of each that can continue one, keyed by the subword
            with `CONTINUATION_PREFIX`.
        """
        tokens = self._model.tokens
        has_prefixes = any(token.startswith(CONTINUATION_PREFIX) for token in tokens)
        initial_subwords, continuations = [], {}
        for token_id, token in enumerate(tokens):
            subword = token.removeprefix(CONTINUATION_PREFIX) if has_prefixes else token.lstrip(_WORD_START_MARKERS)
            if not (alphabet.issuperset(subword) and subword == subword.lower() and _SUBWORD.fullmatch(subword)):
                continue
            is_initial = (subword == token) == has_prefixes
            if not is_initial:
                continuations[CONTINUATION_PREFIX + subword] = token_id
            if is_initial or len(subword) == 1:
                initial_subwords.append(subword)
            if len(initial_subwords) + len(continuations) >= MAX_SUBWORD_COUNT:
                break
        return initial_subwords, continuations


class SentenceEmbeddings:
    """A sentence-transformers model. A saved topic model refers to it by `name`, and does not contain it.

    Attributes:
        name: The Hub id, or the absolute path of the directory.
    """

    def __init__(self, name: str, directory: Path) -> None:
        from sentence_transformers import SentenceTransformer

        self.name = name
        self._model = SentenceTransformer(str(directory), device="cpu", model_kwargs={"use_safetensors": True})

    def embed_texts(self, texts: list[str], device: torch.device) -> NDArray[np.float32]:
        """Return embeddings of shape `(len(texts), pretrained_size)`."""
        return self._model.encode(texts, batch_size=SENTENCE_BATCH_SIZE, device=str(device), show_progress_bar=False)


type EmbeddingModel = StaticEmbeddings | SentenceEmbeddings


def load_default_embedding_model(texts: Sequence[str], languages: Sequence[str]) -> EmbeddingModel | None:
    """Load the static model that suits `texts` and their `languages`, or warn and return None if it is unavailable."""
    letters = "".join(filter(str.isalpha, "".join(sample_text_prefixes(texts))))
    is_ascii = len(letters) - len(letters.encode("ascii", "ignore")) <= MAX_NON_ASCII_FRACTION * len(letters)
    name = ENGLISH_MODEL if is_ascii and set(languages) <= {"en"} else MULTILINGUAL_MODEL
    try:
        return load_embedding_model(name)
    except ModelFolderError as error:
        warnings.warn(
            f"The embedding model {name} is unavailable, so the topics use corpus statistics only, which is less "
            f"accurate on short texts. {error}",
            EmbeddingFallbackWarning,
            stacklevel=5,
        )
        return None


def load_embedding_model(source: str | os.PathLike[str]) -> EmbeddingModel:
    """Load a model2vec or sentence-transformers model from a directory, the cache or the Hub, in that order.

    Raises:
        ModelFolderError: If the model is missing, or is of neither kind.
    """
    directory = None
    with suppress(ModelFolderError):
        directory = resolve_model_directory(source, _REQUIRED_FILES, local_files_only=True)
    if directory is None or not all((directory / name).is_file() for name in _REQUIRED_FILES):
        directory = resolve_model_directory(source, _FILE_PATTERNS)
    is_local = directory == Path(source).expanduser()
    modules = directory / "modules.json"
    try:
        if read_model_type(directory) == "model2vec" or (modules.is_file() and b"Static" in modules.read_bytes()):
            return StaticEmbeddings(directory.resolve().name if is_local else str(source), directory)
        return _load_sentence_embeddings(str(directory.resolve() if is_local else source), directory.resolve())
    except Exception as error:  # both libraries raise many types for an invalid directory
        raise ModelFolderError(
            f"Cannot load {source} as an embedding model: {str(error).rstrip('.')}.",
            "Pass a model2vec or sentence-transformers model with safetensors weights.",
        ) from error


@lru_cache(maxsize=1)
def _load_sentence_embeddings(name: str, directory: Path) -> SentenceEmbeddings:
    """Cache the last model, because every inference call of a topic model needs it."""
    return SentenceEmbeddings(name, directory)
