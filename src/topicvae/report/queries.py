"""Interpretation of a search query: its words, their terms in a model's vocabulary, and its embedding."""

from __future__ import annotations

__lazy_modules__ = ["difflib", "topicvae.estimators.topic_model.estimator"]

import difflib
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import EmbeddingFallbackWarning, InputError, ModelFolderError, NoKnownWordsWarning
from ..estimators.topic_model.estimator import TopicModel
from ..estimators.topic_model.saved_model import SavedTopicModel
from ..text.lemmas import is_dictionary_word, lemmatize_words
from ..text.stop_words import get_stop_words, validate_language
from ..text.word_tokenizer import UNKNOWN_TOKEN, UNSPACED_RUN, encode_texts
from .exact_search import validate_query

MAX_REPORTED_WORDS = 5
MIN_SUGGESTION_SIMILARITY = 0.75

type SearchableModel = TopicModel | SavedTopicModel
type Lemmatizer = Callable[[Sequence[str]], list[str]]


@dataclass(frozen=True)
class Query:
    """A query as one model understands it.

    Attributes:
        text: The query as given.
        term_ids: For each word other than a stop word, the terms that contain one of its inflections, if any.
        unknown_words: The words that have neither a term nor an embedding.
        embedding: The pretrained embedding, of shape `(pretrained_size,)`, or None if the model cannot embed texts.
        lemmatize: Maps words to keys that their inflections share.
    """

    text: str
    term_ids: dict[str, list[int]]
    unknown_words: list[str]
    embedding: NDArray[np.float32] | None
    lemmatize: Lemmatizer

    @property
    def has_meaning(self) -> bool:
        """Whether the model knows a word of the query."""
        return len(self.unknown_words) < len(self.term_ids)


def get_query_language(model: SearchableModel) -> str:
    """Return the language of a query's inflections. A model with a fixed vocabulary has not detected one."""
    language = model.language_ or validate_language(model.language)
    return language if language and language != "auto" else "en"


def parse_query(model: SearchableModel, text: str) -> Query:
    """Match the words of `text` to the vocabulary of `model`, and embed it if the model can."""
    text, vocabulary, language = validate_query(text), model.vocabulary_, get_query_language(model)
    words, stop_words = _split_words(model, text), get_stop_words(language)
    token_lemmas = model.read_weight("preprocessor.token_lemmas") if model.get_config().token_count else None
    lemmatize = _choose_lemmatizer(model, token_lemmas, [word for word in words if word not in stop_words])
    terms_by_lemma = _index_terms(vocabulary, lemmatize)
    term_ids = {}
    for word, lemma in zip(words, lemmatize(words), strict=True):
        # The tokenizer also knows the inflections of the model's other languages.
        own_ids = _find_own_terms(model, token_lemmas, word)
        if own_ids or not (word in stop_words or not lemma or (len(word) == 1 and word.isascii())):
            term_ids[word] = sorted({*own_ids, *terms_by_lemma.get(lemma, ())})

    embedding = _embed_query(model, text)
    unknown_words = [
        word for word, ids in term_ids.items() if not ids and (embedding is None or not _is_embeddable(model, word))
    ]
    return Query(text, term_ids, unknown_words, embedding, lemmatize)


def report_unknown_words(model: SearchableModel, query: Query, found_words: Collection[str] = ()) -> None:
    """Warn about the unknown words of `query` other than `found_words`, and suggest terms with a similar spelling.

    Raises:
        InputError: If no word is known or found.
    """
    words = [word for word in query.unknown_words if word not in found_words][:MAX_REPORTED_WORDS]
    candidates = {word for term in model.vocabulary_ for word in term.split()} if words else set()
    suggestions = [
        match for word in words for match in difflib.get_close_matches(word, candidates, 1, MIN_SUGGESTION_SIMILARITY)
    ]
    remedy = f"Did you mean {' and '.join(map(repr, suggestions))}?" if suggestions else "Try other words."
    if not query.has_meaning and not found_words:
        raise InputError(f"The model's vocabulary has no word of {query.text[:200]!r}.", remedy)
    if words:
        warnings.warn(f"The model does not know {', '.join(map(repr, words))}. {remedy}", NoKnownWordsWarning, 3)


def needs_sentence_model(config: Any) -> bool:
    """Return whether a sentence-transformers model embeds the queries, which takes a `TopicModel`."""
    return bool(config.pretrained_size and config.embedding_model and not config.static_embeddings)


def normalize_vector(vector: NDArray[Any]) -> NDArray[np.float32]:
    """Scale `vector` to the norm 1, unless it is 0."""
    return (vector / max(np.linalg.norm(vector), 1e-12)).astype(np.float32)


def _split_words(model: SearchableModel, text: str) -> list[str]:
    """Return the distinct normalized words of `text`. An unknown word is also split at its underscores."""
    tokenizer = model.get_tokenizer()
    words: list[str] = []
    encoding = tokenizer.encode(text, add_special_tokens=False)
    for _, group in groupby(zip(encoding.word_ids, encoding.offsets, strict=True), lambda item: item[0]):
        spans = [span for _, span in group]
        word = tokenizer.normalizer.normalize_str(text[spans[0][0] : spans[-1][1]])
        words += [word] if tokenizer.token_to_id(word) is not None or not word.isidentifier() else word.split("_")
    return [word for word in dict.fromkeys(words) if any(map(str.isalnum, word))]


def _choose_lemmatizer(model: SearchableModel, token_lemmas: NDArray[Any] | None, words: Sequence[str]) -> Lemmatizer:
    """Use the model's table of inflections if it covers `words`, since a dictionary can take seconds to load."""
    tokenizer = model.get_tokenizer()
    has_inflections = token_lemmas is not None and model.language_ is not None and model.vocabulary is None
    if not has_inflections or None in map(tokenizer.token_to_id, words):
        return partial(lemmatize_words, language=get_query_language(model))
    assert token_lemmas is not None
    lemma_ids = token_lemmas.tolist()

    def get_key(word: str) -> str:
        token_id = tokenizer.token_to_id(word)
        return word if token_id is None or lemma_ids[token_id] < 0 else str(tokenizer.id_to_token(lemma_ids[token_id]))

    return lambda words: list(map(get_key, words))


def _index_terms(vocabulary: Sequence[str], lemmatize: Lemmatizer) -> dict[str, list[int]]:
    """Map each lemma to the terms, including phrases, that have a word with that lemma."""
    entries = [(word, term_id) for term_id, term in enumerate(vocabulary) for word in term.split()]
    terms_by_lemma = defaultdict(list)
    for lemma, (_, term_id) in zip(lemmatize([word for word, _ in entries]), entries, strict=True):
        terms_by_lemma[lemma].append(term_id)
    return terms_by_lemma


def _find_own_terms(model: SearchableModel, token_lemmas: NDArray[Any] | None, word: str) -> list[int]:
    """Return the terms of the tokens of `word`. The subwords of an unknown word are no terms."""
    ids = model.get_tokenizer().encode(word, add_special_tokens=False).ids
    if token_lemmas is not None:
        ids = token_lemmas[ids].tolist()
    return [index for index in ids if index < len(model.vocabulary_)] if min(ids, default=0) >= 0 else []


def _embed_query(model: SearchableModel, text: str) -> NDArray[np.float32] | None:
    """Return the normalized pretrained embedding, or None if the model cannot compute one."""
    config = model.get_config()
    if config.static_embeddings:
        # Unlike the preprocessor, this also embeds a text whose only word consists of subwords.
        token_ids, _ = encode_texts(model.get_tokenizer(), [text])
        scales, vectors = (model.read_weight(f"preprocessor.token_{name}")[token_ids] for name in ("scales", "vectors"))
        return normalize_vector(scales @ vectors)
    if not needs_sentence_model(config):
        return None
    assert isinstance(model, TopicModel)
    try:
        embeddings = next(model.iter_documents([text])).embeddings
    except (ModelFolderError, InputError) as error:
        message = f"The embedding model {config.embedding_model} is unavailable, so the search uses words only."
        warnings.warn(f"{message} {error}", EmbeddingFallbackWarning, 4)
        return None
    return None if embeddings is None else embeddings[0].float().numpy(force=True)


def _is_embeddable(model: SearchableModel, word: str) -> bool:
    """Return whether the embedding model can be expected to know `word`, which excludes most misspellings."""
    tokenizer = model.get_tokenizer()
    is_spelled = tokenizer.token_to_id(UNKNOWN_TOKEN) not in tokenizer.encode(word, add_special_tokens=False).ids
    if model.get_config().static_embeddings and not is_spelled:
        return False
    is_token = tokenizer.token_to_id(word) is not None
    return is_token or bool(UNSPACED_RUN.match(2 * word)) or is_dictionary_word(word, [get_query_language(model)])
