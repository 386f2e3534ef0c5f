"""The methods of `TopicModel` that encode texts and infer their topic proportions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import length_hint
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array

from ...errors import InputError
from ...models.network_dcetm import TopicMatrices
from ...models.ops_dcetm import SparseCounts
from ...models.preprocessing_dcetm import Documents
from ...tree.topic_tree import validate_layer_index
from ...validation import MAX_IN_MEMORY_TEXTS, iter_validated_texts
from ..base import BaseTopicEstimator
from .embedding_models import SentenceEmbeddings, load_embedding_model
from .encoding import INFERENCE_BATCH_SIZE, TextEncoder, validate_embeddings

# For each text: its proportions, whether it has a known word, and whether an edit has deleted its topic.
type Inference = tuple[NDArray[np.float32], NDArray[np.bool], NDArray[np.bool]]


class InferenceMixin(BaseTopicEstimator):
    """The inference methods of `TopicModel`. They need only the methods that `model_` has as a `DcEtmNetwork`."""

    @property
    def num_topics_(self) -> list[int]:
        """The number of topic indices in each layer, finest first, including those that an edit has removed."""
        self._check_fitted()
        edited_tree = self.model_.get_edited_tree()
        return list(edited_tree.layer_sizes if edited_tree else self.model_.config.num_topics)

    def transform_with_mask(
        self, texts: Iterable[str], layer: int | None, embeddings: ArrayLike | None = None
    ) -> tuple[NDArray[np.float32], NDArray[np.bool]]:
        """Return the results of `transform` and `has_known_words` as arrays, from one pass and without a warning."""
        return self.transform_with_flags(texts, layer, embeddings)[:2]

    def transform_with_flags(
        self, texts: Iterable[str], layer: int | None, embeddings: ArrayLike | None = None
    ) -> Inference:
        """Return the results of `transform_with_mask`, and whether an edit has deleted each text's topic."""
        layers = self._select_layers(layer)
        validated_texts = iter_validated_texts(texts, MAX_IN_MEMORY_TEXTS)
        batches = self.map_proportions(partial(_select_proportions, layers), validated_texts, embeddings)
        return self._concatenate_batches(batches, layers, length_hint(validated_texts))

    def transform_counts(self, counts: csr_array, layer: int | None) -> NDArray[np.float32]:
        """Infer proportions from term counts of shape `(num_texts, vocab_size)` alone."""
        batches = (
            self.model_.build_documents(
                SparseCounts.from_scipy(counts[start : start + INFERENCE_BATCH_SIZE], self.model_.device)
            )
            for start in range(0, counts.shape[0], INFERENCE_BATCH_SIZE)
        )
        layers, topics = self._select_layers(layer), self._get_topic_matrices()
        results = (
            _select_proportions(layers, batch, *self.model_.infer_edited_proportions(batch, topics))
            for batch in batches
        )
        return self._concatenate_batches(results, layers, counts.shape[0])[0]

    def map_documents[Result](
        self, function: Callable[[Documents], Result], texts: Iterable[str], embeddings: ArrayLike | None = None
    ) -> Iterator[Result]:
        """Yield the result of a thread-safe `function` for each batch of `iter_documents`."""
        encoder, embeddings = self._get_text_encoder(embeddings)
        return encoder.map_batches(function, texts, embeddings, "Inferring topics")

    def map_proportions[Result](
        self,
        function: Callable[[Documents, list[torch.Tensor], torch.Tensor], Result],
        texts: Iterable[str],
        embeddings: ArrayLike | None = None,
    ) -> Iterator[Result]:
        """Yield the result of a thread-safe `function` for each batch and its `infer_edited_proportions`."""
        infer = partial(self.model_.infer_edited_proportions, topics=self._get_topic_matrices())
        return self.map_documents(lambda batch: function(batch, *infer(batch)), texts, embeddings)

    def iter_documents(self, texts: Iterable[str], embeddings: ArrayLike | None = None) -> Iterator[Documents]:
        """Convert validated texts, and their precomputed embeddings if any, to batches of inputs of `model_`."""
        return self.map_documents(lambda batch: batch, texts, embeddings)

    def iter_proportions(self, batches: Iterable[Documents]) -> Iterator[tuple[Documents, list[torch.Tensor]]]:
        """Yield each of `batches` with its proportions in each layer, of shape `(batch_size, num_topics)`."""
        matrices = self._get_topic_matrices()
        for batch in batches:
            yield batch, self.model_.infer_edited_proportions(batch, matrices)[0]

    def counts(self, texts: Iterable[str]) -> csr_array:
        """Return the sparse term counts of `texts`, of shape `(num_texts, vocab_size)`."""
        self._check_fitted()
        encoder = TextEncoder(
            self.tokenizer_.backend_tokenizer, self.model_.preprocessor, self.model_.device, progress=self.progress
        )
        return encoder.count_terms(iter_validated_texts(texts, MAX_IN_MEMORY_TEXTS))

    def has_known_words(self, texts: Iterable[str]) -> NDArray[np.bool]:
        """Return whether each text has a term or a word that the model embeds, with shape `(num_texts,)`."""
        self._check_fitted()
        validated_texts = iter_validated_texts(texts, MAX_IN_MEMORY_TEXTS)
        if self._has_external_embeddings():
            return np.array([bool(text.strip()) for text in validated_texts], bool)
        masks = self.map_documents(lambda batch: batch.has_content.cpu().numpy(), validated_texts)
        return np.concatenate([np.empty(0, bool), *masks])

    def _has_external_embeddings(self) -> bool:
        return self.model_.config.pretrained_size > 0 and not self.model_.config.static_embeddings

    def _get_text_encoder(self, embeddings: ArrayLike | None) -> tuple[TextEncoder, NDArray[Any] | None]:
        """Return the encoder of `model_`, and validate the `embeddings` argument of a call."""
        self._check_fitted()
        config, sentence_model = self.model_.config, None
        if embeddings is not None and not config.pretrained_size:
            raise InputError("This model was fitted without embeddings.", "Omit `embeddings`.")
        if embeddings is None and self._has_external_embeddings():
            source = load_embedding_model(config.embedding_model) if config.embedding_model else None
            if not isinstance(source, SentenceEmbeddings):
                raise InputError(
                    "This model was fitted on precomputed embeddings, so it cannot embed texts.",
                    "Pass `embeddings` from the same source, or name that source as `embedding_model` when you fit.",
                )
            sentence_model = source
        encoder = TextEncoder(
            self.tokenizer_.backend_tokenizer,
            self.model_.preprocessor,
            self.model_.device,
            sentence_model,
            self.progress,
        )
        return encoder, validate_embeddings(embeddings, config.pretrained_size)

    def _concatenate_batches(self, batches: Iterable[Inference], layers: Sequence[int], row_count: int) -> Inference:
        """Copy each batch into the result as it arrives, which halves the memory. `row_count` is an estimate."""
        column_count, end = sum(map(self.num_topics_.__getitem__, layers)), 0
        arrays = np.empty((row_count, column_count), np.float32), np.empty(row_count, bool), np.empty(row_count, bool)
        for batch in batches:
            start, end = end, end + len(batch[0])
            for array, values in zip(arrays, batch, strict=True):
                if end > len(array):
                    array.resize((end, *array.shape[1:]), refcheck=False)
                array[start:end] = values
        return arrays[0][:end], arrays[1][:end], arrays[2][:end]

    def _select_layers(self, layer: int | None) -> Sequence[int]:
        """Return the indices of the layers that the `layer` argument of `transform` selects."""
        layer_count = len(self.num_topics_)
        return range(layer_count) if layer is None else [validate_layer_index(layer, layer_count)]

    def _iter_column_names(self, layer: int | None) -> Iterator[str]:
        layer_sizes = self.num_topics_
        for index in self._select_layers(layer):
            yield from (f"{index}.{topic}" for topic in range(layer_sizes[index]))

    @torch.no_grad()
    def _get_topic_matrices(self) -> TopicMatrices:
        """Put the model in evaluation mode and return its cached matrices. Each call compares all decoder weights."""
        self._check_fitted()
        if self.model_.training:
            self.model_.eval()
        return self.model_.get_topic_matrices()


def _select_proportions(
    layers: Sequence[int], batch: Documents, proportions: list[torch.Tensor], is_deleted: torch.Tensor
) -> Inference:
    selected = torch.cat([proportions[index] for index in layers], dim=1).float()
    return selected.cpu().numpy(), batch.has_content.cpu().numpy(), is_deleted.cpu().numpy()
