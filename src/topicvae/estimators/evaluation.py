"""Evaluation of a fitted estimator with every metric that applies to it."""

import warnings
from collections.abc import Hashable, Iterable
from itertools import compress
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import metrics
from ..errors import InputError
from ..metrics.generated_texts import compute_bigram_statistics, train_text_classifier
from ..metrics.perplexity import MIN_SPLIT_LENGTH
from ..metrics.representations import is_valid_label
from ..metrics.validation import validate_equal_sizes, validate_list
from ..text.deduplication import find_near_copies
from ..text.vectorizer import find_nonempty_rows
from ..validation import MAX_SEED, validate_integer, validate_texts
from .topic_generator.estimator import TopicGenerator
from .topic_generator.synthesis import synthetic_rows
from .topic_generator.tokenization import encode_unwrapped_passages
from .topic_model.encoding import validate_embeddings
from .topic_model.estimator import TopicModel

MIN_TEXT_COUNT = 4
MAX_BLEU_TEXT_COUNT = 1000
MAX_SYNTHETIC_ROW_COUNT = 1000
DIVERSITY_TOP_N = 25

type Scores = dict[str, Any]


def score(
    model: TopicModel | TopicGenerator,
    texts: Iterable[str],
    labels: Iterable[Hashable | None] | None = None,
    *,
    samples: int = 50,
    seed: int = 0,
    embeddings: ArrayLike | None = None,
) -> Scores:
    """Compute the metrics that `topicvae evaluate` prints.

    Args:
        model: A fitted estimator.
        texts: Texts that the model was not trained on. Empty texts are counted and skipped.
        labels: The class of each text, as a string or a number, or None or NaN for an unlabeled text.
        samples: The number of samples for a generator's importance-weighted perplexity.
        seed: The seed of the held-out words, the generated texts and the classifier's train-test split.
        embeddings: Precomputed embeddings of `texts`, for a topic model that was fitted on such.

    Returns:
        A JSON-serializable dict with `texts`, `empty_texts`, `npmi`, `topic_diversity` and `missing_words`.
        A `TopicModel` adds `perplexity`, `path_agreement` and the metrics of each layer under `layers`, and with labels
        `purity` and `nmi`. A `TopicGenerator` adds the results of its `perplexity` method, and scores of generated
        and of real texts under `bleu` and `variety`. With labels, it adds `accuracy`, `majority`, `synthetic_rows`,
        `synthetic_training_accuracy` and `real_training_accuracy`. A metric that is undefined for the model or the
        texts is omitted.

    Raises:
        InputError: If fewer than 4 texts are non-empty, if `labels` is given and fewer than 4 texts have one, or if
            no text has a word of a topic model's vocabulary.
    """
    texts, seed = validate_texts(texts), validate_integer("seed", seed, 0, MAX_SEED)
    rows = [row for row, text in enumerate(texts) if text.strip()]
    if len(rows) < MIN_TEXT_COUNT:
        raise InputError(f"Scoring requires at least {MIN_TEXT_COUNT} texts that are not empty, got {len(rows)}.")
    label_array = None
    if labels is not None:
        labels = validate_list("labels", labels, "a list with one label per text")
        validate_equal_sizes("rows", texts=len(texts), labels=len(labels))
        label_array = np.fromiter(labels, object)[rows]

    if (embeddings := validate_embeddings(embeddings)) is not None:
        validate_equal_sizes("rows", texts=len(texts), embeddings=len(embeddings))
        embeddings = embeddings[rows]

    text_counts = {"texts": len(texts), "empty_texts": len(texts) - len(rows)}
    texts = [texts[row] for row in rows]
    if isinstance(model, TopicModel):
        return text_counts | _score_topic_model(model, texts, label_array, embeddings, seed)
    if isinstance(model, TopicGenerator):
        return text_counts | _score_generator(model, texts, label_array, samples, seed)
    raise InputError(f"`model` must be a fitted TopicModel or TopicGenerator, got {type(model).__name__}.")


def compute_latent_features(generator: TopicGenerator, texts: Iterable[str]) -> NDArray[np.float32]:
    """Return classifier features of shape `(num_texts, num_topics + sequence_size)`: sqrt(z_t), then z_s."""
    z_topic, z_sequence = generator.latents(texts)
    return np.hstack([np.sqrt(z_topic), z_sequence])


def _score_topic_model(
    model: TopicModel, texts: list[str], labels: NDArray[Any] | None, embeddings: NDArray[Any] | None, seed: int
) -> Scores:
    counts, tree = model.counts(texts), model.tree_
    has_known_words = find_nonempty_rows(counts)
    if not has_known_words.any():
        raise InputError("No text has a word of the model's vocabulary.", "Check that the texts suit the model.")
    all_counts, counts, num_layers = counts, counts[has_known_words], len(tree.layers)

    topic_ids = [tree.list_topics(layer) for layer in range(num_layers)]
    layer_scores: list[Scores] = [{"topics": len(topics)} for topics in topic_ids]
    if counts.sum(axis=1).max() >= MIN_SPLIT_LENGTH:
        observed, held_out = metrics.split_for_completion(counts, seed)
        for layer, layer_proportions in enumerate(_split_layers(model, model.transform_counts(observed, None))):
            topics = topic_ids[layer]
            topic_word = model.topic_word(layer)[topics]
            layer_scores[layer] |= metrics.completion_perplexity(layer_proportions[:, topics], topic_word, held_out)
    top_words = [list(filter(None, tree.get_top_words(layer, DIVERSITY_TOP_N))) for layer in range(num_layers)]
    vocabulary = np.array(model.vocabulary_, object)
    term_lists = [terms.tolist() for terms in np.split(vocabulary[all_counts.indices], all_counts.indptr[1:-1])]
    top_word_scores, missing_words = _score_top_words(top_words, term_lists)
    for layer in range(num_layers):
        layer_scores[layer] |= top_word_scores[layer]

    scores: Scores = {"texts_without_known_words": int((~has_known_words).sum())}
    scores |= {name: fmean(values[name] for values in layer_scores) for name in layer_scores[0] if name != "topics"}
    all_proportions = model.transform_with_mask(
        compress(texts, has_known_words), None, None if embeddings is None else embeddings[has_known_words]
    )[0]
    proportions = _split_layers(model, all_proportions)
    if num_layers > 1:
        scores |= metrics.path_agreement(proportions, [tree.get_parents(layer) for layer in range(num_layers - 1)])
    if labels is not None:
        labels = labels[has_known_words]
        labeled_rows = _find_labeled_rows(labels)
        scores["labelled_texts"] = len(labeled_rows)
        scores |= metrics.clustering(np.sqrt(all_proportions[labeled_rows]), labels[labeled_rows])
    return scores | {"missing_words": missing_words, "layers": layer_scores}


def _score_generator(
    generator: TopicGenerator, texts: list[str], labels: NDArray[Any] | None, samples: int, seed: int
) -> Scores:
    rng = np.random.default_rng(seed)
    label_scores: Scores = {}
    if labels is not None:  # before the slow perplexity estimate, so that invalid labels fail early
        rows = rng.permutation(_find_labeled_rows(labels))
        labeled_texts = [texts[row] for row in rows]
        features, labels = compute_latent_features(generator, labeled_texts), labels[rows]
        test, train = slice(len(rows) // 2), slice(len(rows) // 2, None)
        label_scores["labelled_texts"] = len(rows)
        label_scores |= metrics.latent_accuracy(features[train], labels[train], features[test], labels[test])
        label_scores |= _score_synthetic_rows(generator, labeled_texts, labels, train, test, seed)

    scores: Scores = {}
    for name, value in generator.perplexity(texts, samples, seed).items():
        scores[f"{name}_perplexity" if name in ("importance_weighted", "elbo", "reconstruction") else name] = value
    if generator.model_.config.num_topics:
        top_word_scores, missing_words = _score_top_words([generator.topics(top_n=DIVERSITY_TOP_N)], texts)
        scores |= top_word_scores[0] | {"missing_words": missing_words}

    # As a baseline, as many real texts as generated ones are scored against the same references.
    normalize = generator.tokenizer_.backend_tokenizer.normalizer.normalize_str
    real_texts = [normalize(texts[row]) for row in rng.permutation(len(texts))]
    sample_size = min(MAX_BLEU_TEXT_COUNT, len(texts) // 2)
    references = real_texts[sample_size:]
    text_samples = {
        "generated": generator.generate(sample_size, seed=seed, keep_copies=True),
        "real": real_texts[:sample_size],
    }
    bleu_scores = {name: metrics.bleu_f1(sample, references) for name, sample in text_samples.items()}
    variety_scores = {name: _score_variety(generator, sample) for name, sample in text_samples.items()}
    temperature = generator.model_.generation_config.temperature
    scores |= label_scores | {"bleu_texts": sample_size, "temperature": temperature}
    return scores | {"bleu": bleu_scores, "variety": variety_scores}


def _score_synthetic_rows(
    generator: TopicGenerator, texts: list[str], labels: NDArray[Any], train: slice, test: slice, seed: int
) -> Scores:
    """Compare classifiers that are trained on real texts, and on as many rows that were generated from those."""
    class_ids: dict[Hashable, int] = {}
    classes = [class_ids.setdefault(label, len(class_ids)) for label in labels]
    train_texts, train_classes = texts[train][:MAX_SYNTHETIC_ROW_COUNT], classes[train][:MAX_SYNTHETIC_ROW_COUNT]
    try:
        rows = synthetic_rows(
            generator,
            len(train_texts),
            shares="corpus",
            texts=train_texts,
            labels=train_classes,
            avoid=texts[test],
            seed=seed,
        )
        training_sets = {"synthetic": (rows["text"], rows["label"]), "real": (train_texts, train_classes)}
        classifiers = {name: train_text_classifier(*training_set) for name, training_set in training_sets.items()}
    except ValueError as error:  # too few new texts, words or classes
        warnings.warn(f"The accuracy of training on synthetic rows is omitted. {error}", stacklevel=4)
        return {}
    return {"synthetic_rows": len(train_texts)} | {
        f"{name}_training_accuracy": float(classifier.score(texts[test], classes[test]))
        for name, classifier in classifiers.items()
    }


def _score_variety(generator: TopicGenerator, texts: list[str]) -> Scores:
    """Return the bigram statistics of `texts`, and the fraction that are near-copies of the training texts."""
    scores = compute_bigram_statistics(texts)
    if generator.fingerprints_ is not None:
        passages = encode_unwrapped_passages(generator.tokenizer_, texts)
        scores["near_copies"] = float(find_near_copies(passages, generator.fingerprints_).mean())
    return scores


def _split_layers(model: TopicModel, proportions: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    """Split concatenated proportions into one array of shape `(num_texts, num_topics)` per layer."""
    return np.hsplit(proportions, np.cumsum(model.num_topics_)[:-1])


def _score_top_words(
    layers: list[list[list[str]]], texts: list[str] | list[list[str]]
) -> tuple[list[Scores], list[str]]:
    """Return the diversity and NPMI of each layer's top words, and the top words that occur in no text."""
    scores: list[Scores] = [metrics.topic_diversity(topics, DIVERSITY_TOP_N) for topics in layers]
    if len(layers[0][0]) < 2:  # a vocabulary of one word has no word pairs
        return scores, []
    # One call for all layers tokenizes the texts only once.
    coherence = metrics.npmi([words for topics in layers for words in topics], texts)
    npmi_by_layer = np.split(coherence["npmi_by_topic"], np.cumsum([len(topics) for topics in layers])[:-1])
    for layer_scores, npmi_by_topic in zip(scores, npmi_by_layer, strict=True):
        layer_scores["npmi"] = fmean(npmi_by_topic)
    return scores, coherence["missing_words"]


def _find_labeled_rows(labels: NDArray[Any]) -> NDArray[np.intp]:
    rows = np.flatnonzero([is_valid_label(label) for label in labels])
    if len(rows) < MIN_TEXT_COUNT:
        raise InputError(f"At least {MIN_TEXT_COUNT} of the scored texts must have a label, got {len(rows)}.")
    return rows
