"""Fitting dc-ETM to texts: vocabulary selection, choice of settings, training and post-processing."""

import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import TokenizersBackend

from ...errors import InputError
from ...io.spooling import Spool, sample_texts
from ...models.modeling_dcetm import DcEtmModel
from ...models.network_dcetm import DcEtmEncoder, LsaProjection, accumulate_prevalence
from ...models.ops_dcetm import EPSILON, SparseCounts
from ...progress import show_phase
from ...text.languages import detect_languages, has_dotless_i
from ...text.terms import TermSet, select_terms
from ...text.word_tokenizer import build_term_normalizer
from ...training.accelerator import broadcast_object
from ...training.clustering import POINT_CHUNK_SIZE, compute_centroids, find_nearest_centroids
from ...training.evaluation import Metrics
from ...training.runtime import fork_seeded_rng
from ...training.trainer import TrainingContext, TrainingResult
from .embedding_models import (
    EmbeddingModel,
    SentenceEmbeddings,
    StaticEmbeddings,
    load_default_embedding_model,
    load_embedding_model,
)
from .encoding import EncodedTexts, TextEncoder
from .hierarchy import (
    UNLABELED,
    Hierarchy,
    apply_given_labels,
    assign_parents,
    build_hierarchy,
    choose_layer_sizes,
    cluster_leaves,
    compute_merge_costs,
    smooth_over_neighbors,
)
from .initialization import fit_input_layers, initialize_random_tree, initialize_topics
from .outliers import fit_prototypes, set_prototypes
from .presets import CorpusStatistics, DcEtmTraining, choose_leaf_count, get_preset_encoder, resolve_preset
from .stop_word_digests import compute_stop_word_digests, find_containing_entries
from .supervision import Supervision, build_supervision
from .tokenization import Preprocessing, build_preprocessing
from .training import DocumentLoader, Targets, list_trained_rows, train_dcetm
from .validation import ValidationData, encode_validation_data

logger = logging.getLogger(__name__)

# The maximum numbers of documents for three purposes.
SAMPLE_SIZE = 30_000  # LSA, the initial topics and word co-occurrence statistics
CLUSTERING_SAMPLE_SIZE = 20_000
PREVALENCE_SAMPLE_SIZE = 50_000
MIN_SAMPLED_ROWS_PER_LABEL = 10


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The validated parameters of a `TopicModel`.

    Attributes:
        layer_sizes: The number of topics in each layer, finest first, or None to choose them from the corpus.
        preset: The name of the preset.
        settings: The settings that replace the values of the preset.
        embedding_model: `"auto"`, the name or the directory of a model, or None.
        vocabulary: The fixed vocabulary, or None to select one from the texts.
        language: The language of the stop word list, `"auto"`, or None for no list.
        stop_words: Additional stop words.
        seed_words: The seed words and phrases of each of the first topics in the finest layer.
        seed_topic_names: The names of those topics, or an empty list.
    """

    layer_sizes: list[int] | None
    preset: str
    settings: Mapping[str, Any]
    embedding_model: str | os.PathLike[str] | None
    vocabulary: list[str] | None
    language: str | None
    stop_words: list[str]
    seed_words: list[list[str]]
    seed_topic_names: list[str]


@dataclass(frozen=True, kw_only=True)
class FitResult:
    """The fitted state of a `TopicModel`. A field is None if a loaded model does not record it.

    Attributes:
        model: The trained model.
        tokenizer: The tokenizer of the model.
        vocabulary: The terms, in the order of their ids.
        language: The main language whose stop words were removed, if any.
        common_words: The other words that were removed because they are too frequent.
        text_count: The number of training texts that contain a known word.
        skipped_text_count: The number of training texts that contain none.
        losses: The loss of each training step.
        validation_history: The step and the metrics of each evaluation on validation texts.
        best_step: The step with the lowest validation loss.
        sentence_embeddings: Those of the training texts, if a sentence-transformers model computed them.
    """

    model: DcEtmModel
    tokenizer: TokenizersBackend
    vocabulary: list[str]
    language: str | None
    common_words: list[str] | None
    text_count: int | None
    skipped_text_count: int | None
    losses: list[float] | None
    validation_history: list[Metrics] | None
    best_step: int | None
    sentence_embeddings: NDArray[np.float32] | None = None


@dataclass(frozen=True, kw_only=True)
class _Corpus:
    """The encoded training texts.

    Attributes:
        texts: All texts.
        rows: Those that contain a known word.
        distinct_rows: One of each set of `rows` that have the same encoding, in random order.
        supervision: The topics that the user specified.
        preprocessing: The tokenizer and the preprocessor.
        config_fields: The fields of the config that describe those and the embeddings.
        validation_texts: The validation texts that contain a known word, if any were given.
    """

    texts: EncodedTexts
    rows: NDArray[np.intp]
    distinct_rows: NDArray[np.intp]
    supervision: Supervision
    preprocessing: Preprocessing
    config_fields: dict[str, Any]
    validation_texts: EncodedTexts | None


class _Initialization(NamedTuple):
    """An initialized model, with the arguments of `train_dcetm` and `DocumentLoader` that were derived with it."""

    model: DcEtmModel
    settings: DcEtmTraining
    targets: Targets | None
    max_length: float | None
    sample: SparseCounts


def fit_topic_model(
    texts: Spool[str],
    options: FitOptions,
    context: TrainingContext,
    embeddings: NDArray[Any] | None = None,
    label_names: Sequence[str | None] | None = None,
    validation: ValidationData | None = None,
) -> FitResult:
    """Select the terms of `texts`, and train dc-ETM on them.

    Args:
        texts: The training texts.
        options: The parameters of the estimator.
        context: The seed, device, checkpoint, callbacks and trackers.
        embeddings: The result of `validate_embeddings`.
        label_names: The result of `validate_labels`.
        validation: The texts on which the model is evaluated during training, if any.

    Raises:
        InputError: If fewer than two texts contain a known word, or the seed words or settings are unusable.
        ModelFolderError: If a named embedding model cannot be loaded.
        TrainingError: If training diverges.
    """
    if len(texts) < 2:
        raise InputError(f"Fitting needs at least 2 texts, got {len(texts)}.", "Split a long text into paragraphs.")
    with show_phase("Selecting the terms", context.progress):
        sample = sample_texts(texts)
        get_languages = cache(partial(detect_languages, sample))
        embedding_model = _select_embedding_model(sample, get_languages, options, embeddings is not None)
        term_set, language, preprocessing = _build_vocabulary(sample, get_languages, options, embedding_model)
        del sample, get_languages
    sentence_model = embedding_model if isinstance(embedding_model, SentenceEmbeddings) else None
    tokenizer, preprocessor = preprocessing.tokenizer, preprocessing.preprocessor.to(context.device)
    encoder = TextEncoder(tokenizer.backend_tokenizer, preprocessor, context.device, sentence_model, context.progress)
    config_fields = preprocessing.config_fields | {"embedding_model": embedding_model and embedding_model.name}
    del embedding_model  # a multilingual model takes 1 GB

    encoded = encoder.encode_texts(texts, embeddings)
    rows = np.flatnonzero(encoded.has_content)
    if len(rows) < 2 or not encoded.counts.nnz:
        raise InputError(
            f"{np.count_nonzero(encoded.counts.sum(1))} of the {len(texts):,} texts contain a vocabulary word, and "
            "fitting needs at least 2.",
            "Add texts, or check that the vocabulary matches them.",
        )
    if encoded.embeddings is not None:
        size = encoded.embeddings.shape[1]
        if config_fields.setdefault("pretrained_size", size) != size:
            raise InputError(
                f"`embeddings` has {size} columns, but `embedding_model` has {config_fields['pretrained_size']}.",
                "Pass only one of them.",
            )
    corpus = _Corpus(
        texts=encoded,
        rows=rows,
        distinct_rows=np.random.default_rng(context.seed).permutation(encoded.select_distinct_rows(rows)),
        supervision=build_supervision(
            encoder, encoded.counts, options.seed_words, options.seed_topic_names, label_names
        ),
        preprocessing=preprocessing,
        config_fields=config_fields,
        validation_texts=encode_validation_data(validation, encoder, encoded) if validation else None,
    )
    with fork_seeded_rng(context.seed, context.device):
        model, training = _train_model(corpus, options, context)
    return FitResult(
        model=model,
        tokenizer=tokenizer,
        vocabulary=term_set.terms,
        language=language,
        common_words=term_set.common_words,
        text_count=len(rows),
        skipped_text_count=len(texts) - len(rows),
        losses=training.losses,
        validation_history=training.validation_history,
        best_step=training.best_step,
        sentence_embeddings=encoded.embeddings if sentence_model else None,
    )


def _select_embedding_model(
    sample: list[str], get_languages: Callable[[], list[str]], options: FitOptions, has_embeddings: bool
) -> EmbeddingModel | None:
    is_supported = get_preset_encoder(options.preset, options.settings) == "lsa"
    if not is_supported and (has_embeddings or options.embedding_model not in ("auto", None)):
        raise InputError('Pretrained embeddings require the setting `encoder="lsa"`.', "Use the default preset.")
    if options.embedding_model == "auto":
        return load_default_embedding_model(sample, get_languages()) if is_supported and not has_embeddings else None
    return None if options.embedding_model is None else load_embedding_model(options.embedding_model)


def _build_vocabulary(
    sample: list[str],
    get_languages: Callable[[], list[str]],
    options: FitOptions,
    embedding_model: EmbeddingModel | None,
) -> tuple[TermSet, str | None, Preprocessing]:
    """Return the terms, the main language of their stop lists, and the tokenizer that matches them."""
    normalizer = build_term_normalizer(options.language == "tr" or has_dotless_i(sample))
    if options.vocabulary is not None:
        term_set, language = TermSet(terms=options.vocabulary), None
    else:
        is_auto = options.language == "auto"
        languages = get_languages() if is_auto else list(filter(None, [options.language]))
        language = next(iter(languages), None)
        select_terms_except = partial(
            select_terms,
            sample,
            normalizer,
            languages,
            infer_stop_words=is_auto and not languages,
            required_terms=[entry for entries in options.seed_words for entry in entries],
        )
        excluded_words = set(options.stop_words)
        digests = compute_stop_word_digests(options.stop_words, normalizer, language)
        term_set = select_terms_except(extra_stop_words=options.stop_words)
        # A compound such as "smith-jones" would reveal the stop word "smith".
        while compounds := set(find_containing_entries(term_set.lemmas, digests)) - excluded_words:
            excluded_words |= compounds
            term_set = select_terms_except(extra_stop_words=sorted(excluded_words))
    static_model = embedding_model if isinstance(embedding_model, StaticEmbeddings) else None
    return (
        term_set,
        language,
        build_preprocessing(term_set, normalizer, static_model, sample, language, options.stop_words),
    )


def _train_model(corpus: _Corpus, options: FitOptions, context: TrainingContext) -> tuple[DcEtmModel, TrainingResult]:
    """Initialize a model, train it, and store its tree, its outlier detector and the prevalence of its topics."""
    texts, shuffled_rows = corpus.texts, np.random.default_rng(context.seed).permutation(corpus.rows)
    clustered_rows = _sample_rows_with_labels(corpus)
    with show_phase("Initializing the topics", context.progress):
        model, settings, targets, max_length, sample = _initialize_model(
            corpus, options, np.sort(shuffled_rows[:SAMPLE_SIZE]), clustered_rows, context.seed
        )
    if context.is_distributed:  # rounding depends on the processor, and can change the clusters
        model, settings, targets = broadcast_object((model, settings, targets))
    config = model.config
    logger.info(
        "Fitting layers of %s topics to %d texts and %d terms.", config.num_topics, len(corpus.rows), config.vocab_size
    )
    training = train_dcetm(
        model,
        DocumentLoader(texts, max_length, context.device),
        corpus.rows,
        sample,
        targets,
        corpus.supervision.seed_term_ids,
        settings,
        context,
        corpus.validation_texts,
    )
    _store_parents(model)
    with show_phase("Measuring the topics", context.progress):
        if config.encoder == "lsa":
            features = model.compute_outlier_features(texts.select_rows(clustered_rows).to_documents(model.device))
            if prototypes := fit_prototypes(features.cpu(), config.num_topics[0], config):
                set_prototypes(model, prototypes)
        counted_texts = texts.select_rows(np.sort(shuffled_rows[:PREVALENCE_SAMPLE_SIZE]))
        set_prevalence(model, count_assignments(model, counted_texts))
    if context.is_distributed:
        model = broadcast_object(model).to(context.device)
    return model, training


def _initialize_model(
    corpus: _Corpus, options: FitOptions, sampled_rows: NDArray[np.intp], clustered_rows: NDArray[np.intp], seed: int
) -> _Initialization:
    """Choose the settings, and initialize a model from the terms of `sampled_rows` and clusters of `clustered_rows`."""
    texts, supervision = corpus.texts, corpus.supervision
    median_length = max(1.0, np.median(texts.counts.sum(1)[corpus.rows]))
    layer_sizes = _limit_layer_sizes(corpus, options, median_length)
    statistics = CorpusStatistics(
        document_count=len(corpus.rows),
        median_length=median_length,
        vocab_size=texts.counts.shape[1],
        has_embeddings=texts.embeddings is not None,
        leaf_count=layer_sizes[0],
        has_static_embeddings=corpus.preprocessing.preprocessor.has_token_vectors,
        is_supervised=bool(supervision.names),
    )
    resolve_settings = partial(
        resolve_preset, options.preset, options.settings, statistics, derived_fields=corpus.config_fields
    )
    config, settings = resolve_settings(layer_sizes)
    if settings.warm_start and config.encoder != "lsa":
        raise InputError(
            f'`warm_start` requires `encoder="lsa"`, got {config.encoder!r}.',
            "Use that encoder, or set `warm_start=False`.",
        )
    if settings.separate_twins and config.has_upper_embeddings:
        raise InputError("`separate_twins` cannot be combined with `untied_embeddings`.", "Set one of them to False.")
    if settings.stepwise_updates and config.objective != "policy":
        raise InputError(f'`stepwise_updates` requires `objective="policy"`, got {config.objective!r}.')
    # Capping the lengths prevents one very long document from dominating every topic.
    max_length = None if settings.length_cap is None else settings.length_cap * median_length
    sample = DocumentLoader(texts, max_length, torch.device("cpu")).load_batch(sampled_rows)
    input_layers = DcEtmEncoder(config).eval()
    fit_input_layers(input_layers, sample)

    if settings.warm_start:
        features = input_layers.compute_features(texts.select_rows(clustered_rows).to_documents())
        hierarchy = _cluster_documents(features, clustered_rows, corpus, layer_sizes, options, settings)
        config, settings = resolve_settings(hierarchy.layer_sizes)
    config.topic_names = {f"0.{topic}": name for topic, name in enumerate(supervision.names) if name} or None
    model = DcEtmModel(config)
    model.preprocessor = corpus.preprocessing.preprocessor
    topics, cluster_weight = supervision.labels.clip(min=0)[:, None], 0.0
    if isinstance(input_layers.reader, LsaProjection):
        model.encoder.reader, model.encoder.embedding_projection = (
            input_layers.reader,
            input_layers.embedding_projection,
        )
    elif not config.post_norm:
        # Batch normalization cancels these biases, so their gradients would consist of rounding error.
        for block in model.encoder.blocks:
            block.get_parameter("0.bias").requires_grad_(False)
    if settings.warm_start:
        centroids = [
            compute_centroids(features, *layer) for layer in zip(hierarchy.labels, config.num_topics, strict=True)
        ]
        initialize_topics(model, sample, centroids, hierarchy.labels, settings.sharpness)
        if cluster_weight := settings.cluster_weight:
            rows = np.setdiff1d(list_trained_rows(corpus.rows, settings, seed), clustered_rows, assume_unique=True)
            leaves = np.zeros(len(texts), np.int64)  # training does not read the other rows
            leaves[rows] = _find_nearest_clusters(model.encoder, texts, rows, centroids[0])
            leaves[clustered_rows] = hierarchy.labels[0]
            topics = hierarchy.get_paths()[np.where(supervision.labels == UNLABELED, leaves, supervision.labels)]
    elif settings.tree_start:
        initialize_random_tree(model.decoder, sample.counts)
    weights = np.where(supervision.labels == UNLABELED, cluster_weight, settings.label_weight).astype(np.float32)
    targets = Targets(topics, weights) if weights.any() else None
    return _Initialization(model, settings, targets, max_length, sample.counts)


def _limit_layer_sizes(corpus: _Corpus, options: FitOptions, median_length: float) -> list[int]:
    """Return the requested or default layer sizes, with room for the specified topics and no more than the texts."""
    supervision, distinct_count = corpus.supervision, len(corpus.distinct_rows)
    specified_count = len(supervision.names)
    max_size = max(distinct_count, specified_count)
    if options.layer_sizes is None:
        leaf_count = choose_leaf_count(distinct_count, corpus.texts.counts.shape[1], median_length)
        leaf_count = max(leaf_count, specified_count + len(supervision.seed_term_ids))
        return choose_layer_sizes(min(leaf_count, max_size))
    leaf_count = options.layer_sizes[0]
    if specified_count > leaf_count:
        raise InputError(
            f"There are {specified_count} seeded or labeled topics, but the finest layer has {leaf_count} topics.",
            "Request more topics with {num_topics}.",
            num_topics="`num_topics`",
        )
    if leaf_count > max_size:
        warnings.warn(
            f"Only {distinct_count} of the texts are distinct, so the finest layer has {max_size} topics instead of "
            f"{leaf_count}.",
            stacklevel=6,
        )
    return [min(size, max_size) for size in options.layer_sizes]


def _sample_rows_with_labels(corpus: _Corpus) -> NDArray[np.intp]:
    """Sample distinct rows for clustering, including some of every specified topic."""
    rows, labels = corpus.distinct_rows[:CLUSTERING_SAMPLE_SIZE], corpus.supervision.labels
    labeled_rows = corpus.rows[labels[corpus.rows] != UNLABELED]
    for topic in range(len(corpus.supervision.names)):
        if np.count_nonzero(labels[rows] == topic) < MIN_SAMPLED_ROWS_PER_LABEL:
            rows = np.union1d(rows, labeled_rows[labels[labeled_rows] == topic][:MIN_SAMPLED_ROWS_PER_LABEL])
    return np.sort(rows)


def _cluster_documents(
    features: Tensor,
    rows: NDArray[np.intp],
    corpus: _Corpus,
    layer_sizes: list[int],
    options: FitOptions,
    settings: DcEtmTraining,
) -> Hierarchy:
    """Cluster the `features` of `rows`. Labels and `num_topics="auto"` can change `layer_sizes`."""
    supervision, leaf_count = corpus.supervision, layer_sizes[0]
    points = smooth_over_neighbors(features, leaf_count, settings.smoothing_steps)
    leaves, given_labels = cluster_leaves(points, leaf_count), torch.from_numpy(supervision.labels[rows])
    if supervision.names:
        is_fixed = options.layer_sizes is not None or len(supervision.names) == len(supervision.seed_term_ids)
        leaves = apply_given_labels(points, leaves, given_labels, len(supervision.names), is_fixed)
        leaf_count = max(len(supervision.names), int(leaves.max()) + 1)
        if options.layer_sizes is not None and leaf_count < layer_sizes[0]:
            warnings.warn(
                f"Too few texts lack a label, so the finest layer has {leaf_count} topics instead of {layer_sizes[0]}.",
                stacklevel=6,
            )
    if options.layer_sizes is None:
        layer_sizes = choose_layer_sizes(leaf_count, compute_merge_costs(points, leaves, leaf_count))
    return build_hierarchy(points, leaves, [min(size, leaf_count) for size in layer_sizes], bool(supervision.names))


@torch.no_grad()
def _find_nearest_clusters(
    encoder: DcEtmEncoder, texts: EncodedTexts, rows: NDArray[np.intp], centroids: Tensor
) -> NDArray[np.int64]:
    """Return the index of the centroid that is nearest to the features of each of `rows`."""
    clusters = np.empty(len(rows), np.int64)
    for start in range(0, len(rows), POINT_CHUNK_SIZE):
        chunk = slice(start, start + POINT_CHUNK_SIZE)
        features = encoder.compute_features(texts.select_rows(rows[chunk]).to_documents())
        clusters[chunk] = find_nearest_centroids(features, centroids)
    return clusters


@torch.no_grad()
def _store_parents(model: DcEtmModel) -> None:
    """Store in the config the most probable parents that leave no topic childless."""
    transitions = zip(model.decoder.compute_transition_matrices(), model.get_prevalence()[1:], strict=True)
    model.config.parents = [
        assign_parents((matrix * prevalence + EPSILON).log().cpu()).tolist() for matrix, prevalence in transitions
    ]


@torch.no_grad()
def count_assignments(model: DcEtmModel, texts: EncodedTexts) -> Tensor:
    """Count the texts, except outliers, whose strongest topic is each topic of the finest layer."""
    topics, leaf_count = model.get_topic_matrices(), model.config.num_topics[0]
    leaves = [
        model.infer_proportions(batch, topics)[0].argmax(1)[~model.find_network_outliers(batch)]
        for batch in texts.iter_batches(model.device)
    ]
    return torch.bincount(torch.cat(leaves), minlength=leaf_count).cpu()


@torch.no_grad()
def set_prevalence(model: DcEtmModel, leaf_weights: Tensor) -> None:
    """Make the prevalence of the finest topics proportional to `leaf_weights`, and that of each parent their sum."""
    leaf_prevalence = (leaf_weights.double() / leaf_weights.sum()).to(model.device)
    ancestors = model.get_topic_matrices().ancestors
    model.topic_shares.copy_(accumulate_prevalence(leaf_prevalence, ancestors, model.config.num_topics))
