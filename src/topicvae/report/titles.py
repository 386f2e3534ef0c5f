"""Titles and descriptions of topics, written by a language model and checked against the topic model."""

from __future__ import annotations

__lazy_modules__ = ["pandas"]

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..errors import InputError, LanguageModelError
from ..estimators.topic_model.estimator import TopicModel
from ..estimators.topic_model.naming import TopicSample, sample_topic_texts
from ..estimators.topic_model.stop_word_digests import find_excluded_words
from ..text.lemmas import is_dictionary_word
from ..tree.naming import compute_name_stems
from ..tree.topic_tree import TopicTree
from ..validation import validate_integer
from .chat_models import DEFAULT_LANGUAGE_MODEL, ChatServer, LocalChatModel, Messages
from .title_prompts import build_messages, parse_reply

DEFAULT_TIMEOUT = 120.0
EXAMPLE_COUNT = 6  # texts per prompt
PROMPT_LIST_LENGTH = 10  # the number of keywords and of subtopics in a prompt
PROMPT_PHRASE_COUNT = 3
MIN_PROPORTION_RATIO = 0.05  # a title's proportion of its topic, relative to its largest proportion in the layer
MAX_CONSECUTIVE_FAILURES = 2
_WORD = re.compile(r"\w+")
_PROPER_NOUN = re.compile(r"(?<=[\w,] )[^\Wa-z]\w*")  # a word inside a sentence that does not start with a-z

ACCEPTED, CUSTOM = "accepted", "custom name"


class TitleResult(NamedTuple):
    """A row of the result of `generate_names`."""

    id: str
    name: str
    description: str | None
    status: str


def generate_names(
    model: TopicModel,
    texts: Iterable[str],
    language_model: str | os.PathLike[str] | None = None,
    *,
    base_url: str | None = None,
    depth: int | None = None,
    missing_only: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    embeddings: ArrayLike | None = None,
) -> pd.DataFrame:
    """Have a chat model write a title and a one-line description for each topic, and store them in `model`.

    A topic keeps its name if that is a custom name or if the title is rejected. No text leaves this machine unless
    `base_url` is given.

    Args:
        model: A fitted `TopicModel`.
        texts: Texts such as the training texts. A prompt quotes a few, with identifiers masked.
        language_model: The Hub id or the directory of a chat model, by default HuggingFaceTB/SmolLM2-360M-Instruct.
            With `base_url`, the server's name for its model.
        base_url: The URL of an OpenAI-compatible server. Its API key, if any, is read from `TOPICVAE_API_KEY`.
        depth: The number of layers to name, counted from the broadest. By default, all are named.
        missing_only: Whether to skip the topics that have a title or a description.
        timeout: The number of seconds to wait for each response of the server.
        embeddings: Precomputed embeddings of `texts`, from the same source as in `fit`.

    Returns:
        One row per requested topic, finest layer first, with the columns `id`, `name`, `description` and `status`. The
        status is "accepted", "custom name", or why the topic kept its name: "malformed", "private", "unrelated",
        "duplicate", "no texts" or "request failed".

    Raises:
        InputError: If an argument is invalid.
        ModelFolderError: If the local model cannot be loaded.
        LanguageModelError: If two consecutive requests fail. `model` keeps the titles that were written until then.

    Example:
        >>> results = generate_names(model, texts, depth=1)
        >>> model.names(-1)
    """
    results = iter_generated_names(model, texts, language_model, base_url, depth, missing_only, timeout, embeddings)
    return pd.DataFrame(list(results), columns=TitleResult._fields)


def iter_generated_names(
    model: TopicModel,
    texts: Iterable[str],
    language_model: str | os.PathLike[str] | None = None,
    base_url: str | None = None,
    depth: int | None = None,
    missing_only: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    embeddings: ArrayLike | None = None,
) -> Iterator[TitleResult]:
    """Do the work of `generate_names`, and yield each row as soon as `model` has stored it."""
    if not isinstance(model, TopicModel):
        raise InputError(f"`model` must be a `TopicModel`, got {type(model).__name__}.")
    if not isinstance(language_model, str | os.PathLike | None):
        raise InputError(f"`language_model` must be a name or a directory, got {type(language_model).__name__}.")
    if not (isinstance(timeout, Real) and 0 < timeout < math.inf):
        raise InputError(f"`timeout` must be a positive number of seconds, got {timeout!r}.")
    tree = model.tree_
    layers = range(len(tree.layers))[0 if depth is None else -validate_integer("depth", depth, 1) :]
    skipped_keys = {*tree.titles, *tree.descriptions} if missing_only else set()
    topics = [
        (layer, topic)
        for layer in layers
        for topic in tree.rank_topics(layer)
        if f"{layer}.{topic}" not in skipped_keys
    ]
    server = None if base_url is None else ChatServer(base_url, language_model and str(language_model), timeout)
    sample = sample_topic_texts(model, texts, embeddings)
    if not sample.texts:
        raise InputError("None of the `texts` has a word that the model knows.", "Pass the training texts.")
    if not topics:
        return
    chat_model = server or LocalChatModel(language_model or DEFAULT_LANGUAGE_MODEL, model.model_.device)
    checker, failure_count = _ReplyChecker(model, sample, can_embed=embeddings is None), 0
    with model.record_label_changes():
        for layer, topic in topics:
            key, examples = f"{layer}.{topic}", _select_examples(tree, sample, layer, topic)
            status = "no texts"
            if examples:
                try:
                    reply = chat_model.complete_chat(_build_prompt(tree, layer, topic, examples))
                except LanguageModelError:
                    status, failure_count = "request failed", failure_count + 1
                    if failure_count == min(MAX_CONSECUTIVE_FAILURES, len(topics)):
                        raise
                else:
                    title, description = parse_reply(reply)
                    status, failure_count = checker.check_title(tree, layer, topic, title, examples), 0
                    if status == ACCEPTED:
                        model.set_titles({key: title})
                    if status in (ACCEPTED, CUSTOM, "duplicate") and not checker.is_private(description, examples):
                        model.set_descriptions({key: description or tree.descriptions.get(key)})
                    tree = model.tree_
            yield TitleResult(key, tree.get_names(layer)[topic], tree.descriptions.get(key), status)


def _select_examples(tree: TopicTree, sample: TopicSample, layer: int, topic: int) -> list[str]:
    """Return distinct texts from the more typical half of each finest topic below `topic`, largest topics first."""
    rows = np.flatnonzero(tree.get_ancestors(layer)[sample.topics] == topic)
    priorities = np.empty(len(rows))
    for leaf in np.unique(sample.topics[rows]):
        is_member = sample.topics[rows] == leaf
        weights = sample.weights[rows[is_member]]
        ranks = np.argsort(np.argsort(weights < np.median(weights), kind="stable"))
        priorities[is_member] = (ranks + 0.5) / len(ranks)
    texts = (sample.texts[row] for row in rows[np.argsort(priorities, kind="stable")])
    return list(dict.fromkeys(texts))[:EXAMPLE_COUNT]


def _build_prompt(tree: TopicTree, layer: int, topic: int, examples: Sequence[str]) -> Messages:
    subtopics = []
    if layer > 0:
        names, parents = tree.get_names(layer - 1), tree.get_parents(layer - 1)
        subtopics = [names[child] for child in tree.rank_topics(layer - 1) if parents[child] == topic]
    keywords = tree.layers[layer].top_words[topic][:PROMPT_LIST_LENGTH]
    phrases = tree.phrases.get(f"{layer}.{topic}", ())[:PROMPT_PHRASE_COUNT]
    return build_messages(examples, subtopics[:PROMPT_LIST_LENGTH], keywords, phrases)


class _ReplyChecker:
    """Decides whether a title or a description may be stored with `model`."""

    def __init__(self, model: TopicModel, sample: TopicSample, can_embed: bool) -> None:
        self.model = model
        self.text_counts = Counter(word for text in set(sample.texts) for word in set(_WORD.findall(text.lower())))
        config = model.model_.config
        # A title has no precomputed embedding, so only its terms count.
        self.embeddings = None if can_embed or config.static_embeddings else np.zeros((1, config.pretrained_size))

    def check_title(self, tree: TopicTree, layer: int, topic: int, title: str, examples: Sequence[str]) -> str:
        """Return the status of a topic whose reply has `title`."""
        if not title:
            return "malformed"
        if self.is_private(title, examples):
            return "private"
        if not self._fits_topic(tree, layer, topic, title):
            return "unrelated"
        if f"{layer}.{topic}" in tree.custom_names:
            return CUSTOM
        other_stems = {
            compute_name_stems(name)
            for other_layer in range(len(tree.layers))
            for other_topic, name in enumerate(tree.get_names(other_layer))
            if (other_layer, other_topic) != (layer, topic)
        }
        return "duplicate" if compute_name_stems(title) in other_stems else ACCEPTED

    def is_private(self, line: str, examples: Sequence[str]) -> bool:
        """Return whether `line` has a stop word of the user's, or a name or a code that only one text has."""
        model, language = self.model, self.model.language_
        normalized_words = _WORD.findall(model.tokenizer_.backend_tokenizer.normalizer.normalize_str(line))
        if find_excluded_words(normalized_words, set(model.model_.config.stop_word_digests or ()), language):
            return True
        proper_nouns = {word.lower() for text in examples for word in _PROPER_NOUN.findall(text) if not word.islower()}
        return any(
            self.text_counts[word] == 1 and (word in proper_nouns or not is_dictionary_word(word, [language or "en"]))
            for word in _WORD.findall(line.lower())
        )

    def _fits_topic(self, tree: TopicTree, layer: int, topic: int, title: str) -> bool:
        """Return whether the model, reading `title` as a text, finds the topic in it."""
        model = self.model
        [(document, proportions)] = model.iter_proportions(model.iter_documents([title], self.embeddings))
        layer_proportions = proportions[layer][0]
        if layer_proportions[topic] < MIN_PROPORTION_RATIO * layer_proportions.max():
            return False
        # A text on no topic has some of every topic.
        terms = {model.vocabulary_[term_id] for term_id in document.counts.word_ids.tolist()}
        has_top_word = not terms.isdisjoint(tree.layers[layer].top_words[topic])
        return has_top_word or not model.model_.find_outliers(document)[0]
