"""`partial_fit`: adding words and topics to a fitted model in closed form, without further training."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ...errors import InputError, NoVocabularyError
from ...io.spooling import Spool, sample_texts
from ...models.configuration_dcetm import FORMAT_VERSION
from ...models.modeling_dcetm import DcEtmModel
from ...models.network_dcetm import FEATURE_SCALE, DcEtmDecoder, DcEtmEncoder, LsaProjection
from ...models.ops_dcetm import SparseCounts
from ...models.preprocessing_dcetm import Documents
from ...progress import show_phase
from ...text.languages import detect_languages
from ...text.terms import find_inflections, select_terms
from ...text.vocabulary import MAX_VOCABULARY_SIZE
from ...training.clustering import BRANCHING_FACTOR, merge_clusters
from ...training.lsa import compute_document_frequencies, compute_idf_weights
from ...training.runtime import fork_seeded_rng
from ...validation import MAX_TOPICS
from .encoding import EncodedTexts, TextEncoder
from .fitting import SAMPLE_SIZE, FitResult, count_assignments, set_prevalence
from .initialization import set_topic_word_logits
from .novelty import NovelClusters, find_novel_clusters
from .outliers import Prototypes, fit_prototypes, join_prototypes, set_prototypes
from .stop_word_digests import compute_stop_word_digests, find_excluded_words
from .tokenization import Preprocessing, extend_preprocessing
from .training import round_word_matrices

logger = logging.getLogger(__name__)

OLD_TOPIC_PSEUDOCOUNT = 2000.0  # the tokens that an old topic is assumed to have observed, none of them a new word
OBSERVED_FREQUENCY_WEIGHT = 0.1  # lets a new topic retain the words of its cluster that old topics also explain
MIN_CENTROID_FREQUENCY = 3  # the document frequency that a word needs to enter the encoder feature of a cluster
# The logit of a new topic relative to the sum of all old topics, for a typical document inside and outside its cluster.
MEMBER_LOGIT = 2.0
NON_MEMBER_LOGIT = -6.0
MIN_MEMBER_SCORE = 0.1  # bounds the weights of a topic whose documents barely have its feature


def update_topic_model(
    previous: FitResult,
    encoder: TextEncoder,
    texts: Spool[str],
    embeddings: NDArray[Any] | None,
    *,
    stop_words: Sequence[str],
    detect_language: bool,
    fixed_vocabulary: bool,
    seed: int,
) -> FitResult:
    """Return a fit that extends `previous` with the new words and the novel document clusters of `texts`.

    Args:
        previous: The fit to extend. It is not modified.
        encoder: Its text encoder.
        texts: The new texts.
        embeddings: Their precomputed embeddings, if any.
        stop_words: Stop words besides those whose digests the config has.
        detect_language: Whether to detect the stop lists of `texts` even if `previous` records no language.
        fixed_vocabulary: Whether to keep the vocabulary as it is.
        seed: The random seed.

    Raises:
        InputError: If the model lacks the architecture of the default preset, no text contains a known word, or
            the result would have more than `MAX_TOPICS` topics.
    """
    config = previous.model.config
    if not (config.encoder == "lsa" and config.biases and config.variant == "beta" and config.skip_connections):
        raise InputError("Only a model of the default preset can be updated.", "Fit a new model on all the texts.")
    if embeddings is None and encoder.sentence_model is not None:
        embeddings = encoder.encode_texts(texts).embeddings  # for both tokenizers
    with show_phase("Selecting the terms", encoder.progress):
        new_terms, new_lemmas = (
            ([], {}) if fixed_vocabulary else _find_new_terms(previous, encoder, texts, stop_words, detect_language)
        )
        preprocessing = extend_preprocessing(encoder.tokenizer, encoder.preprocessor, new_terms, new_lemmas)
    vocabulary = [*previous.vocabulary, *new_terms]
    new_encoder = TextEncoder(
        preprocessing.tokenizer.backend_tokenizer,
        preprocessing.preprocessor,
        torch.device("cpu"),
        progress=encoder.progress,
    )
    new_texts = new_encoder.encode_texts(texts, embeddings)
    rows = np.flatnonzero(new_texts.has_content)
    if not new_texts.counts.nnz:
        raise InputError(
            f"None of the {len(texts):,} texts contains a vocabulary word.", "Check that they are the intended texts."
        )

    sample_rows = np.sort(np.random.default_rng(seed).permutation(rows)[:SAMPLE_SIZE])
    old_text_count = previous.text_count or len(rows)
    old_document_count = max(1, round(old_text_count * len(sample_rows) / len(rows)))
    sample = list(compress(texts, np.isin(np.arange(len(texts)), sample_rows)))
    old_sample = encoder.encode_texts(sample, None if embeddings is None else embeddings[sample_rows])
    new_sample = new_texts.select_rows(sample_rows)
    with show_phase("Adding topics", encoder.progress), fork_seeded_rng(seed, torch.device("cpu")):
        model = expand_model(previous.model, preprocessing, old_sample, new_sample, old_document_count)
    new_word_count = len(vocabulary) - config.vocab_size
    logger.info("Added %d words. The layers now have %s topics.", new_word_count, model.config.num_topics)
    return replace(
        previous,
        model=model.to(previous.model.device),
        tokenizer=preprocessing.tokenizer,
        vocabulary=vocabulary,
        text_count=old_text_count + len(rows),
        skipped_text_count=(previous.skipped_text_count or 0) + len(texts) - len(rows),
    )


def _find_new_terms(
    previous: FitResult, encoder: TextEncoder, texts: Spool[str], stop_words: Sequence[str], detect_language: bool
) -> tuple[list[str], dict[str, str]]:
    """Return the new terms that occur in at least two of `texts`, and the term of each inflection."""
    sample, tokenizer = sample_texts(texts), encoder.tokenizer
    detected_languages = detect_languages(sample) if previous.language or detect_language else []
    languages = list(dict.fromkeys(filter(None, [previous.language, *detected_languages])))
    language = next(iter(languages), None)
    try:
        # A word that occurs in most new texts names their subject, unless it was too common in the old texts as well.
        selected = select_terms(
            sample,
            tokenizer.normalizer,
            languages,
            infer_stop_words=detect_language and not languages and previous.common_words is None,
            extra_stop_words=[*stop_words, *(previous.common_words or ())],
            known_words=[token.content for token in tokenizer.get_added_tokens_decoder().values()],
            keep_common_words=previous.common_words is not None,
            is_update=True,
        )
    except NoVocabularyError:
        return [], {}  # the texts may still contain words of the old vocabulary
    old_terms = set(previous.vocabulary)
    digests = compute_stop_word_digests(stop_words, tokenizer.normalizer, language)
    digests.update(previous.model.config.stop_word_digests or ())
    excluded_words = find_excluded_words([*selected.terms, *selected.lemmas], digests, language)
    terms = [term for term in selected.terms if term not in excluded_words]
    replacements = find_inflections(terms, previous.vocabulary, language)
    new_terms = [term for term in terms if term not in replacements and term not in old_terms]
    new_terms = new_terms[: MAX_VOCABULARY_SIZE - len(old_terms)]
    replacements |= {term: term for term in [*old_terms, *new_terms]}
    lemmas = {word: replacements[lemma] for word, lemma in selected.lemmas.items() if lemma in replacements}
    return new_terms, {
        word: term for word, term in lemmas.items() if word not in old_terms and word not in excluded_words
    }


@torch.no_grad()
def expand_model(
    old_model: DcEtmModel,
    preprocessing: Preprocessing,
    old_texts: EncodedTexts,
    texts: EncodedTexts,
    old_document_count: int,
) -> DcEtmModel:
    """Build a model on the CPU that has the terms and topics of `old_model`, followed by new ones.

    Args:
        old_model: The fitted model.
        preprocessing: Its tokenizer and preprocessor, extended with the new terms.
        old_texts: The new texts as `old_model` encodes them.
        texts: The new texts as `preprocessing` encodes them.
        old_document_count: The weight of the old corpus relative to `texts`, in documents.

    Raises:
        InputError: If the result would have more than `MAX_TOPICS` topics.
    """
    inputs, old_inputs = texts.to_documents(), old_texts.to_documents(old_model.device)
    documents = inputs.counts
    old_vocab_size, vocab_size = old_model.config.vocab_size, documents.vocab_size
    new_word_count, word_floor = vocab_size - old_vocab_size, old_model.config.word_floor
    old_matrices = old_model.eval().get_topic_matrices()
    proportions = [layer.cpu() for layer in old_model.infer_proportions(old_inputs, old_matrices)]
    is_outlier = None if old_model.outlier_detector is None else old_model.find_network_outliers(old_inputs).cpu()
    # The old topics without their uniform smoothing, which the new model applies again.
    old_topics = [
        F.pad((matrix.cpu() - word_floor / old_vocab_size).clamp(min=0), (0, 0, 0, new_word_count))
        for matrix in old_matrices.topic_word_matrices
    ]

    document_fractions = F.pad(
        compute_document_frequencies(old_model.encoder.get_buffer("reader.idf").cpu()), (0, new_word_count)
    )
    clusters = find_novel_clusters(
        documents, proportions[0], old_topics[0] + word_floor / vocab_size, document_fractions, is_outlier
    )
    assignments = _assign_clusters_to_topics(clusters, len(old_topics))
    new_topic_counts = [assignment.shape[1] for assignment in assignments]
    if sum(old_model.config.num_topics) + sum(new_topic_counts) > MAX_TOPICS:
        raise InputError(
            f"The updated model would have more than {MAX_TOPICS:,} topics.", "Fit a new model on all the texts."
        )

    is_unclustered = 1 - clusters.memberships.sum(1, keepdim=True)
    excess_frequencies = (clusters.observed_frequencies - clusters.expected_frequencies).clamp(min=0)
    cluster_word_weights = excess_frequencies + OBSERVED_FREQUENCY_WEIGHT * clusters.observed_frequencies
    document_count = old_document_count + len(documents)
    topic_word_matrices = []
    for topic_word, layer_proportions, assignment in zip(old_topics, proportions, assignments, strict=True):
        # Old topics learn the new words from the documents that belong to no novel cluster.
        word_counts = documents.transposed_matmul(layer_proportions * is_unclustered, documents.counts)
        topic_word[old_vocab_size:] = word_counts[old_vocab_size:] / (word_counts.sum(0) + OLD_TOPIC_PSEUDOCOUNT)
        word_weights = torch.cat([topic_word, cluster_word_weights @ assignment], dim=1)
        topic_word_matrices.append(F.normalize(word_weights, p=1, dim=0))

    config = copy.deepcopy(old_model.config)
    config.update(preprocessing.config_fields | {"prototype_count": 0, "format_version": FORMAT_VERSION})
    config.num_topics = [matrix.shape[1] for matrix in topic_word_matrices]
    config.parents = _extend_parents(old_model, assignments)
    config.embedding_size = sum(config.num_topics)
    config.feature_size += new_topic_counts[0]
    config.topic_ids = _extend_topic_ids(old_model, new_topic_counts)
    model = DcEtmModel(config).eval()
    model.preprocessor = preprocessing.preprocessor
    _copy_splitter(old_model, model)
    _set_decoder_weights(model.decoder, topic_word_matrices, old_matrices.layer_transition_matrices, assignments)
    _copy_encoder_weights(old_model.encoder, model.encoder)
    _set_new_idf_weights(model.encoder.get_buffer("reader.idf"), old_vocab_size, documents, document_count)
    if new_topic_counts[0] > 0:
        _add_cluster_features(model, inputs, clusters, assignments)
    round_word_matrices(model)

    if (detector := old_model.outlier_detector) is not None:
        prototypes = Prototypes(detector.prototypes, detector.threshold)
        if new_topic_counts[0] > 0:
            features = model.compute_outlier_features(inputs)[clusters.memberships.any(1)]
            no_prototypes = Prototypes(features[:0], detector.threshold.cpu())
            prototypes = join_prototypes(
                prototypes, fit_prototypes(features, new_topic_counts[0], config) or no_prototypes
            )
        set_prototypes(model, prototypes)
    old_counts = F.pad(old_document_count * old_model.get_prevalence()[0].cpu(), (0, new_topic_counts[0]))
    set_prevalence(model, old_counts + count_assignments(model, texts))
    return model


def _extend_parents(old_model: DcEtmModel, assignments: Sequence[Tensor]) -> list[list[int]]:
    """Return the parents of the old topics, followed by those of the new topics."""
    old_parents = old_model.compute_parents(old_model.get_topic_matrices().layer_transition_matrices)
    return [
        [*layer_parents.tolist(), *((children.T @ parents).nonzero()[:, 1] + old_parent_count).tolist()]
        for layer_parents, old_parent_count, (children, parents) in zip(
            old_parents, old_model.config.num_topics[1:], pairwise(assignments), strict=True
        )
    ]


def _extend_topic_ids(old_model: DcEtmModel, new_topic_counts: Sequence[int]) -> list[list[int]] | None:
    """Return `config.topic_ids`, in which the new topics follow those that splits have added."""
    tree = old_model.get_edited_tree()
    if tree is None or tree.layer_sizes == old_model.config.num_topics:
        return None
    layers = zip(tree.topic_ids, tree.layer_sizes, new_topic_counts, strict=True)
    return [[*ids, *range(size, size + count)] for ids, size, count in layers]


def _copy_splitter(old_model: DcEtmModel, model: DcEtmModel) -> None:
    """Copy the splits' parameters. They ignore the new features, and divide the new words as they do the texts."""
    old_splitter, splitter, tree = old_model.splitter, model.splitter, model.get_edited_tree()
    if old_splitter is None or splitter is None or tree is None:
        return
    fractions = [fraction for edit in tree.leaf_edits for fraction in edit.get("fractions", ())]
    splitter.word_fractions[:] = torch.tensor(fractions)[:, None]
    for source, target in zip(old_splitter.buffers(), splitter.buffers(), strict=True):
        target[..., : source.shape[-1]] = source.cpu()


def _assign_clusters_to_topics(clusters: NovelClusters, layer_count: int) -> list[Tensor]:
    """Return the new topic of each cluster in each layer, as one-hot matrices `(num_clusters, num_new_topics)`."""
    assignments = [torch.eye(clusters.memberships.shape[1])]
    for _ in range(1, layer_count):
        assignment = assignments[-1]
        child_count = assignment.shape[1]
        if child_count > 1:
            word_profiles = (clusters.observed_frequencies @ assignment).sqrt().T
            parents = merge_clusters(word_profiles, max(1, round(child_count / BRANCHING_FACTOR)))
            assignment = assignment @ F.one_hot(parents).float()
        assignments.append(assignment)
    return assignments


def _set_decoder_weights(
    decoder: DcEtmDecoder,
    topic_word_matrices: Sequence[Tensor],
    old_transitions: Sequence[Tensor],
    assignments: Sequence[Tensor],
) -> None:
    """Make `decoder` reproduce `topic_word_matrices`, and connect new topics only to new parents."""
    set_topic_word_logits(decoder, (torch.cat(list(topic_word_matrices), dim=1) + 1e-9).log())
    for bias, old_transition, (children, parents) in zip(
        decoder.link_biases, old_transitions, pairwise(assignments), strict=True
    ):
        bias.copy_((torch.block_diag(old_transition.cpu(), children.T @ parents) + 1e-12).log())


def _copy_encoder_weights(old_encoder: DcEtmEncoder, encoder: DcEtmEncoder) -> None:
    """Copy each old tensor into the leading indices of the new one, and zero the remainder."""
    old_state, state = old_encoder.state_dict(), encoder.state_dict()
    # The shortcut stacks the rows of all layers, so each layer's block is copied separately.
    old_shortcuts = old_state.pop("shortcut.weight").split(list(old_encoder.config.num_topics))
    shortcuts = state["shortcut.weight"].split(list(encoder.config.num_topics))
    pairs = [(old_tensor, state[name]) for name, old_tensor in old_state.items()]
    for source, target in [*pairs, *zip(old_shortcuts, shortcuts, strict=True)]:
        target.zero_()
        target[tuple(slice(size) for size in source.shape)] = source.cpu()


def _set_new_idf_weights(idf: Tensor, old_vocab_size: int, documents: SparseCounts, document_count: int) -> None:
    """Fill in the idf weights of the new words, limited to the largest old weight."""
    frequencies = torch.bincount(documents.word_ids, minlength=documents.vocab_size)[old_vocab_size:]
    idf[old_vocab_size:] = compute_idf_weights(frequencies, document_count).clamp(max=float(idf[:old_vocab_size].max()))


def _add_cluster_features(
    model: DcEtmModel, inputs: Documents, clusters: NovelClusters, assignments: Sequence[Tensor]
) -> None:
    """Give each cluster an LSA feature, and connect it to the cluster's topics through the encoder's shortcut.

    The new features are orthogonal to the old ones, so they are close to zero for old documents.
    """
    encoder, cluster_count = model.encoder, clusters.memberships.shape[1]
    documents, lsa, shortcut = inputs.counts, encoder.reader, encoder.shortcut
    assert isinstance(lsa, LsaProjection) and shortcut is not None
    centroids = documents.transposed_matmul(clusters.memberships, documents.compute_normalized_weights(lsa.idf))
    centroids *= clusters.observed_frequencies >= MIN_CENTROID_FREQUENCY
    residuals = centroids - lsa.projection @ (lsa.projection.T @ centroids)
    lsa.projection[:, -cluster_count:] = torch.linalg.qr(residuals).Q

    features = encoder.compute_features(inputs)[:, -cluster_count:]
    posteriors = encoder(inputs, model.decoder.compute_transition_matrices())
    layer_shortcuts = shortcut.weight.split(model.decoder.layer_sizes)
    for assignment, posterior, weight, head in zip(
        assignments, posteriors, layer_shortcuts, encoder.mean_heads, strict=True
    ):
        # The logit of a new topic is still 0, so its negative log-proportion is the log-sum-exp of the layer's logits.
        log_normalizers = documents.lengths[:, 0].clamp(min=1).log() - posterior.log_mean[:, -1]
        topic_memberships = (clusters.memberships @ assignment).T > 0
        for topic, is_member in enumerate(topic_memberships, start=len(weight) - len(topic_memberships)):
            direction = F.normalize(features[is_member].mean(0), dim=0)
            median_score = (features[is_member] @ direction).median().clamp(min=MIN_MEMBER_SCORE)
            logit_range = MEMBER_LOGIT - NON_MEMBER_LOGIT
            weight[topic, -cluster_count:] = direction * logit_range / (median_score * FEATURE_SCALE)
            head.get_parameter("bias")[topic] = log_normalizers[is_member].median() + NON_MEMBER_LOGIT
