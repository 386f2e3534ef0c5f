"""The default names of a model's topics: keyphrases of each topic's texts, alone or in pairs."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...errors import InputError
from ...io.spooling import spool_texts
from ...progress import show_phase
from ...text.keyphrases import Role, assign_roles, compute_noun_scores, find_keyphrases
from ...text.languages import detect_languages
from ...text.spelling import WrittenCorpus
from ...tree.naming import PAIR_SEPARATOR
from .encoding import validate_embeddings
from .name_scoring import Name, NameScorer, WordFeatures
from .stop_word_digests import find_excluded_words

SAMPLE_TEXTS_PER_TOPIC = 100
MIN_SAMPLE_TEXTS = 3000
MAX_SAMPLE_CHARACTERS = 3_000_000
MAX_TEXT_CHARACTERS = 2000
LANGUAGE_SAMPLE_SIZE = 1000
PHRASE_COUNT = 5  # per topic

type FittedModel = Any  # a `TopicModel`, whose module imports this one


class TopicSample(NamedTuple):
    """Texts, with their finest topics and their proportions of those topics, of shape `(num_texts,)`."""

    texts: list[str]
    topics: NDArray[np.int64]
    weights: NDArray[np.float32]


def compute_phrases(
    model: FittedModel, texts: Iterable[str], embeddings: ArrayLike | None = None
) -> dict[str, list[str]]:
    """Rank candidate names for the topics of all layers.

    Args:
        model: A fitted `TopicModel`.
        texts: The texts from which the phrases are taken. A large corpus is sampled.
        embeddings: Precomputed embeddings of `texts`, as in `transform`.

    Returns:
        Up to `PHRASE_COUNT` names per `"layer.topic"`, best first. The first names of all topics are distinct, also
        up to inflection and word order. A topic is omitted if its texts have no keyphrase.
    """
    with show_phase("Naming the topics", model.progress):
        sample = sample_topic_texts(model, texts, embeddings)
        return _rank_phrases(model, sample) if sample.texts else {}


def _rank_phrases(model: FittedModel, sample: TopicSample) -> dict[str, list[str]]:
    corpus = WrittenCorpus.from_texts(model.tokenizer_.backend_tokenizer, sample.texts)
    language_sample = sample.texts[:: len(sample.texts) // LANGUAGE_SAMPLE_SIZE + 1]
    words = _analyze_words(model, corpus, detect_languages(language_sample) if model.language == "auto" else [])
    keyphrases = find_keyphrases(corpus, words.roles)
    scorer, tree = NameScorer(corpus, sample.topics, words, keyphrases), model.tree_
    leaves, rankings = np.unique(sample.topics), {}
    for layer in range(len(tree.layers)):
        ancestors = tree.get_ancestors(layer)[leaves]
        for topic in np.unique(ancestors).tolist():
            rankings[layer, topic] = scorer.rank_names(leaves[ancestors == topic])

    def spell_keyphrase(index: int) -> str:
        starts = keyphrases.starts.indices[slice(*keyphrases.starts.indptr[index : index + 2])]
        return corpus.spell_phrase(starts, int(scorer.lengths[index]))

    return {
        f"{layer}.{topic}": [PAIR_SEPARATOR.join(map(spell_keyphrase, name)) for name in names[:PHRASE_COUNT]]
        for (layer, topic), names in _remove_shared_names(rankings, scorer).items()
        if names
    }


def sample_topic_texts(model: FittedModel, texts: Iterable[str], embeddings: ArrayLike | None = None) -> TopicSample:
    """Assign the beginnings of a fixed random sample of `texts` to topics. Those without a known word are omitted."""
    spooled_texts, embeddings = spool_texts(texts), validate_embeddings(embeddings)
    if embeddings is not None and len(embeddings) != len(spooled_texts):
        raise InputError(
            f"`embeddings` must have one row per text, got {len(embeddings):,} for {len(spooled_texts):,} texts."
        )
    lengths = np.fromiter(map(len, spooled_texts), np.int64).clip(max=MAX_TEXT_CHARACTERS)
    sample_size = min(len(lengths), max(MIN_SAMPLE_TEXTS, SAMPLE_TEXTS_PER_TOPIC * model.num_topics_[0]))
    rows = np.random.default_rng(0).choice(len(lengths), sample_size, replace=False)
    is_sampled = np.zeros(len(lengths), bool)
    is_sampled[rows[lengths[rows].cumsum() <= MAX_SAMPLE_CHARACTERS]] = True
    sample = [text[:MAX_TEXT_CHARACTERS] for text in compress(spooled_texts, is_sampled)]
    proportions, has_content, is_deleted = model.transform_with_flags(
        sample, 0, None if embeddings is None else embeddings[is_sampled]
    )
    has_content &= ~is_deleted
    proportions = proportions[has_content]
    return TopicSample(list(compress(sample, has_content)), proportions.argmax(1), proportions.max(1))


def _analyze_words(model: FittedModel, corpus: WrittenCorpus, detected_languages: Sequence[str]) -> WordFeatures:
    """Look up the words of `corpus` in the model. Only its terms and listed stop words can be in a keyphrase."""
    languages = list(dict.fromkeys(filter(None, [model.language_, *detected_languages])))
    tokenizer, preprocessor = model.tokenizer_.backend_tokenizer, model.model_.preprocessor
    token_lemmas = (
        preprocessor.token_lemmas.cpu().numpy() if preprocessor.token_count else np.arange(tokenizer.get_vocab_size())
    )
    terms = [*model.vocabulary_, *(model.common_words_ or ())]
    term_tokens = {tokenizer.token_to_id(word) for term in terms for word in term.split()} - {None}
    is_token, lemmas = corpus.word_tokens >= 0, token_lemmas[corpus.word_tokens]
    roles = assign_roles(corpus.words, is_token & np.isin(lemmas, token_lemmas[list(term_tokens)]), languages)
    digests = set(model.model_.config.stop_word_digests or ())
    excluded_words = find_excluded_words(list(compress(corpus.words, roles)), digests, model.language_)
    roles[[word in excluded_words for word in corpus.words]] = Role.NONE

    lemma_ids = np.unique(np.where(roles == Role.NEGATION, -1, lemmas), return_inverse=True)[1] + 1
    vectors = None
    if preprocessor.has_token_vectors:
        scales = preprocessor.token_scales.float().cpu().numpy()[corpus.word_tokens] * is_token
        vectors = preprocessor.token_vectors.cpu().numpy()[corpus.word_tokens] * scales[:, None]
    return WordFeatures(
        roles, lemma_ids * (roles >= Role.NEGATION), compute_noun_scores(corpus, roles, languages), vectors
    )


def _remove_shared_names(
    rankings: Mapping[tuple[int, int], Mapping[Name, float]], scorer: NameScorer
) -> dict[tuple[int, int], list[Name]]:
    """Reserve one name for each topic, and remove it from the rankings of the others.

    A name goes to the topic that ranks it highest. A tie goes to the larger F-score, and then to the finer topic.
    """
    choices = []
    for key, names in rankings.items():
        for rank, (name, f_score) in enumerate(names.items()):
            choices.append((rank, -f_score, key, scorer.get_lemmas(name)))
    owners: dict[frozenset[int], tuple[int, int]] = {}
    named_topics = set()
    for _, _, key, lemmas in sorted(choices):
        if key not in named_topics and owners.setdefault(lemmas, key) == key:
            named_topics.add(key)
    return {
        key: [name for name in names if owners.get(scorer.get_lemmas(name), key) == key]
        for key, names in rankings.items()
    }
