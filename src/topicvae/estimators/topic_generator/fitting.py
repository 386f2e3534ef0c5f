"""Fit FET-LM to texts: tokenize them, then build, initialize and train the model."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F
from transformers import TokenizersBackend

from ...errors import InputError
from ...hub.adapters import Adapters
from ...io import identifiers
from ...io.readers import read_word_vectors
from ...io.spooling import Spool, sample_texts
from ...models.decoder_fetlm import CausalDecoder, get_max_positions
from ...models.modeling_fetlm import FetLmModel
from ...models.tokenization_fetlm import MASKING_KEY
from ...text.deduplication import Fingerprints, compute_fingerprints
from ...text.passages import Passages
from ...text.subword_tokenizer import count_pretokens, train_tokenizer
from ...text.token_mapping import TokenMapping, normalize_token
from ...text.vocabulary import select_vocabulary
from ...text.word_tokenizer import compute_vocabulary_digest, get_tokens
from ...training.accelerator import broadcast_weights
from ...training.evaluation import Metrics
from ...training.runtime import fork_seeded_rng
from ...training.trainer import TrainingContext
from ..topic_model.embedding_models import StaticEmbeddings, load_default_embedding_model
from .batching import iter_latents
from .diagnostics import compute_latent_metrics
from .initialization import WordVectors, initialize_lexical_encoder, initialize_lstm_decoder, initialize_topic_component
from .presets import TextSettings, resolve_preset, resolve_text_settings
from .pretrained import BaseModel, attach_lora_adapters, get_output_size, initialize_causal_decoder, load_base_model
from .tokenization import (
    decode_vocabulary,
    encode_passages,
    encode_unwrapped_passages,
    split_passages,
    wrap_base_tokenizer,
    wrap_tokenizer,
)
from .topic_words import add_word_trie
from .training import train_fetlm

logger = logging.getLogger(__name__)

MAX_LSA_DOCUMENT_TOKENS = 1024  # a longer text is split, so that a corpus of a few books still has many documents

_LSTM_SETTING_NAMES = {
    "max_words",
    "lowercase",
    "spell",
    "embedding_size",
    "hidden_size",
    "tied_output",
    "common_tokens",
    "neighbour_start",
}


@dataclass(frozen=True)
class FitResult:
    """The result of `fit_generator`. Each field is the `TopicGenerator` attribute with a trailing underscore."""

    model: FetLmModel
    tokenizer: TokenizersBackend
    language: str | None
    num_skipped: int
    num_split: int
    num_passages: int
    latent_use: dict[str, float]
    losses: list[float]
    validation_history: list[Metrics] | None
    best_step: int | None
    fingerprints: Fingerprints
    adapters: Adapters | None
    base_directory: str | None


@dataclass(frozen=True)
class _TokenizedCorpus:
    tokenizer: TokenizersBackend
    documents: Passages  # one per text, including the empty texts
    passages: Passages  # the non-empty documents, split to the maximum length
    mapping: TokenMapping
    suppressed_token_ids: list[int]
    language: str | None


def fit_generator(
    texts: Spool[str],
    num_topics: int,
    *,
    preset: str,
    overrides: Mapping[str, Any],
    language: str | None,
    word_vectors_path: Path | None,
    decoder: str | os.PathLike[str] | None,
    mask_identifiers: bool,
    context: TrainingContext,
    validation_texts: Spool[str] | None = None,
) -> FitResult:
    """Train a tokenizer and a FET-LM.

    Args:
        texts: The validated training texts.
        num_topics: The number of topics, or 0 for a model without z_t.
        preset: The name of the preset.
        overrides: Settings that replace those of the preset.
        language: The language of the stop words, as returned by `validate_language`.
        word_vectors_path: A file of word vectors from which to initialize the embeddings.
        decoder: The directory or Hub name of a base model, or None for an LSTM decoder.
        mask_identifiers: Whether to mask the identifiers in `texts`, and in every text that is encoded later.
        context: The seed, device, checkpoint, callbacks and trackers.
        validation_texts: The validated texts on which the model is evaluated during training, if any.

    Raises:
        InputError: If a setting is invalid, or the corpus is too small.
        ModelFolderError: If `decoder` cannot be loaded.
    """
    text_settings = resolve_text_settings(preset, overrides, is_pretrained=decoder is not None)
    base = None
    if decoder is not None:
        _validate_decoder(decoder, overrides, word_vectors_path)
        base = load_base_model(decoder)
        max_length = min(text_settings.passage_tokens, get_max_positions(base.model) - 1)  # 1 for the BOS token
        text_settings = replace(text_settings, passage_tokens=int(max_length))
    if mask_identifiers:
        texts = Spool(map(identifiers.mask_identifiers, texts))
    corpus = _tokenize_corpus(texts, text_settings, base, language, has_topics=num_topics > 0)
    tokenizer, passages, mapping = corpus.tokenizer, corpus.passages, corpus.mapping
    tokenizer.init_kwargs[MASKING_KEY] = mask_identifiers
    logger.info(
        "Tokenized %d texts into %d passages, with %d distinct tokens and %d topic words.",
        len(texts),
        len(passages),
        len(mapping.tokens),
        len(mapping.words),
    )

    validation_passages = None
    if validation_texts is not None:
        validation_documents = encode_passages(tokenizer, validation_texts).drop_empty()
        validation_passages = split_passages(tokenizer, validation_documents, text_settings.passage_tokens)
        if not len(validation_passages):
            raise InputError("There is no validation text that is not empty.", "Add validation texts, or omit them.")

    config, settings = resolve_preset(
        preset,
        overrides,
        passages,
        vocab_size=len(mapping.tokens),
        bag_size=max(1, len(mapping.words)),
        base_trie_size=len(mapping.trie_buffers.get("node_keys", ())),
        num_topics=num_topics,
        passage_tokens=text_settings.passage_tokens,
        vocabulary_digest=compute_vocabulary_digest(get_tokens(tokenizer.backend_tokenizer)),
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        **(base.config_fields if base else {}),
    )
    word_vectors: WordVectors = {}
    if base:
        config.embedding_size = base.model.get_input_embeddings().weight.shape[1]
        if num_topics and config.topic_encoder == "lsa":
            word_vectors = _embed_topic_words(mapping.words, texts, corpus.language)
    elif word_vectors_path:
        word_vectors = read_word_vectors(word_vectors_path, {normalize_token(token) for token in mapping.tokens})
        config.embedding_size = max(config.embedding_size, *(len(vector) for vector in word_vectors.values()))

    adapters = None
    with fork_seeded_rng(context.seed, context.device), ExitStack() as stack:
        model = FetLmModel(config, base.model if base else None)
        if isinstance(model.decoder, CausalDecoder):
            initialize_causal_decoder(model.decoder, passages)
            adapters = stack.enter_context(attach_lora_adapters(model.decoder, settings.adapter_rank))
        else:
            initialize_lstm_decoder(model, passages, mapping, word_vectors, settings.neighbour_start)
        initialize_topic_component(model, passages, mapping, word_vectors)
        if config.lexical_size:
            documents = split_passages(tokenizer, corpus.documents.drop_empty(), MAX_LSA_DOCUMENT_TOKENS)
            initialize_lexical_encoder(model, passages, documents, mapping.tokens)
        initialization_inputs = [mapping.word_indices, *word_vectors.values()]
        training = train_fetlm(model, passages, validation_passages, initialization_inputs, settings, context)
    model.generation_config.update(
        do_sample=True,
        temperature=float(text_settings.temperature),
        min_p=text_settings.min_p or None,
        top_k=0,
        max_new_tokens=text_settings.passage_tokens,
        suppress_tokens=corpus.suppressed_token_ids or None,
    )
    _update_topic_statistics(model, passages)
    if context.is_distributed:  # rounding depends on the processor
        broadcast_weights(model)
    with fork_seeded_rng(context.seed, model.device):
        latent_metrics = compute_latent_metrics(model, passages)
    return FitResult(
        model=model,
        tokenizer=tokenizer,
        language=corpus.language,
        num_skipped=int((corpus.documents.lengths == 0).sum()),
        num_split=int((corpus.documents.lengths > text_settings.passage_tokens).sum()),
        num_passages=len(passages),
        latent_use=latent_metrics,
        losses=training.losses,
        validation_history=training.validation_history,
        best_step=training.best_step,
        fingerprints=compute_fingerprints(encode_unwrapped_passages(tokenizer, texts) if base else corpus.documents),
        adapters=adapters or None,
        base_directory=base.local_directory if base else None,
    )


def _embed_topic_words(words: list[str], texts: Spool[str], language: str | None) -> WordVectors:
    """Return the vectors of the default embedding model, which cluster texts better than those of most decoders."""
    embedding_model = load_default_embedding_model(sample_texts(texts), [language] if language else [])
    if not isinstance(embedding_model, StaticEmbeddings):
        return {}
    return dict(zip(words, embedding_model.embed_words(words), strict=True))


def _validate_decoder(decoder: object, overrides: Mapping[str, Any], word_vectors_path: Path | None) -> None:
    if not isinstance(decoder, str | os.PathLike):
        raise InputError(f"`decoder` must be a Hub name or a directory, got {type(decoder).__name__}.")
    inapplicable_names = sorted(_LSTM_SETTING_NAMES.intersection(overrides))
    if word_vectors_path:
        inapplicable_names.append("word_vectors")
    if inapplicable_names:
        raise InputError(
            f"{inapplicable_names} do not apply to a pretrained decoder, whose tokenizer and sizes are fixed.",
            "Remove them.",
        )


def _tokenize_corpus(
    texts: Spool[str], settings: TextSettings, base: BaseModel | None, language: str | None, has_topics: bool
) -> _TokenizedCorpus:
    """Build the tokenizer and the topic vocabulary from a sample of `texts`, and encode all of them."""
    sample = sample_texts(texts)
    pretokens = count_pretokens(sample, lowercase=settings.lowercase and not base, keep_line_breaks=base is not None)
    if base:
        tokenizer = wrap_base_tokenizer(base.tokenizer)
    else:
        backend = train_tokenizer(pretokens, settings.max_words, settings.lowercase, settings.spell)
        tokenizer = wrap_tokenizer(backend)
    documents = encode_passages(tokenizer, texts)
    passages = split_passages(tokenizer, documents.drop_empty(), settings.passage_tokens)
    if len(passages) < 2:
        raise InputError(f"A generator requires at least 2 texts that are not empty, got {len(passages)}.")

    words, language = select_vocabulary(sample, language) if has_topics else ([], None)
    sample_documents = documents if len(sample) == len(texts) else encode_passages(tokenizer, sample)
    mapping, suppressed_token_ids = _map_tokens(tokenizer, sample_documents, pretokens.counts, words, settings, base)
    if has_topics and not mapping.words:
        raise InputError(
            "The topic vocabulary is empty: no word both recurs in the texts and is encoded as a single token.",
            "Add texts, or separate the words with spaces.",
        )
    if len(suppressed_token_ids) == len(mapping.tokens) - 1:  # only the EOS token is left
        raise InputError("The vocabulary is empty: no word occurs in two distinct texts.", "Add texts.")
    return _TokenizedCorpus(tokenizer, documents, passages, mapping, suppressed_token_ids, language)


def _map_tokens(
    tokenizer: TokenizersBackend,
    documents: Passages,
    pretoken_counts: Counter[str],
    candidate_words: Sequence[str],
    settings: TextSettings,
    base: BaseModel | None,
) -> tuple[TokenMapping, list[int]]:
    """Return the mapping from tokens to topic words, and the IDs of the tokens to suppress in generation."""
    if base is None:
        token_counts = documents.count_tokens(len(tokenizer))
        tokens = get_tokens(tokenizer.backend_tokenizer)
        mapping = TokenMapping.from_counts(tokens, token_counts, pretoken_counts, candidate_words)
        return mapping, mapping.select_suppressed_tokens(token_counts, pretoken_counts, settings.spell)
    # A base model forms valid words from subwords, so only special tokens and logits without a token are suppressed.
    tokens = decode_vocabulary(tokenizer)
    unused_ids = range(len(tokens), get_output_size(base.model))
    tokens += [""] * len(unused_ids)
    token_counts = documents.count_tokens(len(tokens))
    mapping = TokenMapping.from_counts(tokens, token_counts, pretoken_counts, candidate_words)
    if candidate_words:
        mapping = add_word_trie(mapping, tokenizer.backend_tokenizer, token_counts, pretoken_counts, candidate_words)
    special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    return mapping, [*sorted(special_ids - {tokenizer.eos_token_id}), *unused_ids]


@torch.no_grad()
def _update_topic_statistics(model: FetLmModel, passages: Passages) -> None:
    """Store the prevalence of each topic, and the z_t on which generation for that topic is conditioned.

    That z_t is the mean over the passages in which the topic is dominant. Unlike a one-hot vector, it is within the
    range on which the decoder was trained.
    """
    topics = model.topics
    if topics is None:
        return
    z_topic_sums = torch.zeros_like(topics.mixtures)
    for _, latents in iter_latents(model, passages):
        z_topic = latents.z_topic
        z_topic_sums += F.one_hot(z_topic.argmax(dim=1), len(z_topic_sums)).float().T @ z_topic
    topics.shares.copy_(z_topic_sums.sum(dim=0) / len(passages))
    has_passages = z_topic_sums.sum(dim=1) > 0
    topics.mixtures[has_passages] = F.normalize(z_topic_sums[has_passages], p=1, dim=1)
