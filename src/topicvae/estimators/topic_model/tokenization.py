"""Construction of a topic model's tokenizer, and of the preprocessor that maps its tokens to terms."""

import hashlib
import string
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from tokenizers import Tokenizer
from tokenizers.normalizers import Normalizer
from torch.nn.functional import normalize
from transformers import TokenizersBackend

from ...models.configuration_dcetm import DcEtmConfig
from ...models.preprocessing_dcetm import (
    CONTINUATION,
    DELIMITER,
    MAX_PHRASE_LENGTH,
    WORD_HASH_SALT,
    DcEtmPreprocessor,
    compute_phrase_keys,
)
from ...text.languages import sample_text_prefixes
from ...text.lemmas import HANGUL
from ...text.terms import TermSet, find_inflections, split_entry
from ...text.word_tokenizer import (
    CLAUSE_DELIMITERS,
    UNKNOWN_TOKEN,
    build_term_tokenizer,
    compute_vocabulary_digest,
    encode_texts,
    get_tokens,
)
from .embedding_models import StaticEmbeddings

HASH_BYTES = 5  # the sum over a text of the maximum length must fit in 64 bits
MAX_INT8 = 127
NEGATION_WEIGHT = 0.85  # the norm of a negation's vector, relative to that of the median term


@dataclass(frozen=True)
class Preprocessing:
    """A tokenizer with its preprocessor.

    Attributes:
        tokenizer: The tokenizer that is saved with the model.
        preprocessor: The module that becomes `DcEtmModel.preprocessor`.
        config_fields: The fields of `DcEtmConfig` that describe both.
    """

    tokenizer: TokenizersBackend
    preprocessor: DcEtmPreprocessor
    config_fields: dict[str, Any]


def build_preprocessing(
    term_set: TermSet,
    normalizer: Normalizer,
    static_model: StaticEmbeddings | None,
    texts: Sequence[str],
    language: str | None,
    stop_words: Collection[str],
) -> Preprocessing:
    """Build the tokenizer and the preprocessor for `term_set`.

    Args:
        term_set: The terms.
        normalizer: The normalizer with which they were selected.
        static_model: The source of the token vectors, and of the subwords that cover unknown words.
        texts: A sample of the corpus, whose alphabet limits the subwords.
        language: The language in which to match pretrained words to terms, or None to match only identical ones.
        stop_words: The user's stop words, which are removed before the token vectors are pooled.
    """
    words = dict.fromkeys([*term_set.terms, UNKNOWN_TOKEN, *CLAUSE_DELIMITERS, *term_set.lemmas])
    lemmas = term_set.lemmas
    subwords: list[str] = []
    continuations: dict[str, int] = {}
    masked_words = [word for entry in stop_words for word in split_entry(entry, normalizer)] if static_model else []
    if static_model is not None:
        alphabet = set(normalizer.normalize_str("".join(set("".join(sample_text_prefixes(texts))))))
        subwords, continuations = static_model.select_subwords(alphabet.union(string.printable))
        subwords = [subword for subword in dict.fromkeys(subwords) if subword not in words]
        if language is not None:
            inflections = find_inflections(subwords, [*term_set.terms, *masked_words], language)
            masked_words += [word for word, term in inflections.items() if term in masked_words]
            lemmas = {word: term for word, term in inflections.items() if term in words} | lemmas
    tokenizer = build_term_tokenizer(list(words), normalizer, [*subwords, *continuations])
    tokens = get_tokens(tokenizer)
    token_ids = {token: token_id for token_id, token in enumerate(tokens)}

    def get_lemma_id(token: str) -> int:
        if token in continuations:
            # A Korean particle follows a whole word, which therefore remains a term.
            return token_ids[UNKNOWN_TOKEN] if language == "ko" and HANGUL.search(token) else CONTINUATION
        return DELIMITER if token in CLAUSE_DELIMITERS else token_ids[lemmas.get(token, token)]

    buffers = {"token_lemmas": np.array([get_lemma_id(token) for token in tokens])}
    if static_model is not None:
        vectors = static_model.embed_words(tokens[: len(tokens) - len(continuations)])
        vectors[token_ids[UNKNOWN_TOKEN]] = 0
        # Static models give a negation almost no weight, so a complaint would resemble praise in the same words.
        negation_vectors = normalize(
            torch.from_numpy(static_model.embed_words(list(term_set.negations.values()))), dim=1
        )
        term_norm = np.median(np.linalg.norm(vectors[: len(term_set.terms)], axis=1))
        vectors[[token_ids[word] for word in term_set.negations]] = (
            NEGATION_WEIGHT * term_norm * negation_vectors.numpy()
        )
        vectors = np.vstack([vectors, static_model.get_vectors(np.array(list(continuations.values()), int))])
        buffers |= _quantize_vectors(vectors)
    if term_set.boilerplate or masked_words:
        buffers["token_hashes"] = hashes = _hash_tokens(tokens)
        clause_hashes = _sum_token_values(tokenizer, term_set.boilerplate, hashes)
        word_hashes = _sum_token_values(tokenizer, masked_words, hashes) + WORD_HASH_SALT
        buffers["masked_hashes"] = np.union1d(clause_hashes, word_hashes)
    phrases = {tuple(token_ids[word] for word in key): token_ids[term] for key, term in term_set.phrases.items()}
    return _assemble_preprocessing(tokenizer, buffers, phrases)


def extend_preprocessing(
    old_tokenizer: Tokenizer, old: DcEtmPreprocessor, new_terms: Sequence[str], new_lemmas: dict[str, str]
) -> Preprocessing:
    """Append terms to a vocabulary. A new token gets the vector and the hash of the subwords that it replaces.

    Args:
        old_tokenizer: The tokenizer to extend.
        old: Its preprocessor.
        new_terms: The terms to append.
        new_lemmas: Further words, each with the old or new word that represents it.
    """
    old_tokens, old_buffers = (
        get_tokens(old_tokenizer),
        {name: value.cpu().numpy() for name, value in old.named_buffers()},
    )
    old_ids = {token: token_id for token_id, token in enumerate(old_tokens)}
    matched_tokens = [token.content for token in old_tokenizer.get_added_tokens_decoder().values()]
    words = [*old_tokens[: old.vocab_size], *new_terms, UNKNOWN_TOKEN, *CLAUSE_DELIMITERS, *matched_tokens]
    words = list(dict.fromkeys([*words, *new_lemmas, *new_lemmas.values()]))
    subwords = list(dict.fromkeys([*words, *old_tokens]))[len(words) :]
    tokenizer = build_term_tokenizer(words, old_tokenizer.normalizer, subwords)
    tokens = get_tokens(tokenizer)
    token_ids = {token: token_id for token_id, token in enumerate(tokens)}
    new_ids = np.array([token_ids[token] for token in old_tokens])

    lemma_ids = np.arange(len(tokens))
    old_lemma_ids = old_buffers.get("token_lemmas", np.arange(len(old_tokens)))
    lemma_ids[new_ids] = np.where(old_lemma_ids < 0, old_lemma_ids, new_ids[old_lemma_ids])
    lemma_ids[[token_ids[delimiter] for delimiter in CLAUSE_DELIMITERS]] = DELIMITER
    for word, lemma in (new_lemmas | {term: term for term in new_terms}).items():
        lemma_ids[token_ids[word]] = token_ids[lemma]
    lemma_ids = np.where(lemma_ids < 0, lemma_ids, lemma_ids[lemma_ids])  # an old representative may have a new one
    added_tokens = [token for token in tokens if token not in old_ids]

    def extend_values(old_values: NDArray[Any]) -> NDArray[Any]:
        values = np.empty((len(tokens), *old_values.shape[1:]), old_values.dtype)
        values[new_ids] = old_values
        values[[token_ids[token] for token in added_tokens]] = _sum_token_values(
            old_tokenizer, added_tokens, old_values
        )
        return values

    buffers, phrases = {"token_lemmas": lemma_ids}, {}
    if old.has_token_vectors:
        buffers |= _quantize_vectors(extend_values(old_buffers["token_vectors"] * old_buffers["token_scales"][:, None]))
    if old.has_masks:
        buffers["token_hashes"] = extend_values(old_buffers["token_hashes"])
        buffers["masked_hashes"] = old_buffers["masked_hashes"]
    if old.has_phrases:
        patterns = np.unravel_index(old_buffers["phrase_keys"][:-1], (len(old_tokens) + 1,) * MAX_PHRASE_LENGTH)
        for pattern, term_id in zip(np.transpose(patterns), old_buffers["phrase_terms"], strict=False):
            phrases[tuple(lemma_ids[new_ids[pattern[pattern < len(old_tokens)]]].tolist())] = int(term_id)
    return _assemble_preprocessing(tokenizer, buffers, phrases)


def _assemble_preprocessing(
    tokenizer: Tokenizer, buffers: dict[str, NDArray[Any]], phrases: dict[tuple[int, ...], int]
) -> Preprocessing:
    tokens = get_tokens(tokenizer)
    if phrases:
        keys = [int(compute_phrase_keys(list(torch.tensor(pattern)), len(tokens))) for pattern in phrases]
        entries = [*sorted(zip(keys, phrases.values(), strict=True)), (np.iinfo(np.int64).max, 0)]
        buffers["phrase_keys"], buffers["phrase_terms"] = np.array(entries).T
    config_fields: dict[str, Any] = {
        "vocab_size": tokens.index(UNKNOWN_TOKEN),
        "token_count": len(tokens),
        "phrase_count": len(phrases),
        "mask_count": len(buffers.get("masked_hashes", ())),
        "vocabulary_digest": compute_vocabulary_digest(tokens),
    }
    if "token_vectors" in buffers:
        config_fields |= {"static_embeddings": True, "pretrained_size": buffers["token_vectors"].shape[1]}
    preprocessor = DcEtmPreprocessor(DcEtmConfig(encoder="lsa", **config_fields))
    preprocessor.load_state_dict({name: torch.from_numpy(np.array(values)) for name, values in buffers.items()})
    pretrained_tokenizer = TokenizersBackend(
        tokenizer_object=tokenizer,
        unk_token=UNKNOWN_TOKEN,
        pad_token=UNKNOWN_TOKEN,
        split_special_tokens=True,
        model_input_names=["input_ids", "attention_mask"],
    )
    return Preprocessing(pretrained_tokenizer, preprocessor, config_fields)


def _quantize_vectors(vectors: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
    scales = np.maximum(np.abs(vectors).max(1), 1e-12) / MAX_INT8
    return {"token_vectors": np.rint(vectors / scales[:, None]).astype(np.int8), "token_scales": scales}


def _hash_tokens(tokens: Iterable[str]) -> NDArray[np.int64]:
    """Hash each token. Delimiters get 0, so that they do not contribute to the hash of a clause."""
    digests = (b"" if token in CLAUSE_DELIMITERS else hashlib.sha256(token.encode()).digest() for token in tokens)
    return np.array([int.from_bytes(digest[:HASH_BYTES], signed=True) for digest in digests])


def _sum_token_values(tokenizer: Tokenizer, texts: Sequence[str], values: NDArray[Any]) -> NDArray[Any]:
    """Sum the rows of `values` over the tokens of each text."""
    token_ids, offsets = encode_texts(tokenizer, texts)
    return csr_array((np.ones(len(token_ids), values.dtype), token_ids, offsets), (len(texts), len(values))) @ values
