"""The training of dc-ETM on encoded texts: batches, the loss with its additional terms, and post-processing."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ...models.configuration_dcetm import DcEtmConfig
from ...models.layers_topicvae import move_to_device
from ...models.modeling_dcetm import DcEtmModel, DcEtmOutput
from ...models.network_dcetm import (
    compute_action_values,
    compute_layer_reward_weights,
    compute_objective,
    compute_rewards,
)
from ...models.ops_dcetm import EPSILON, SparseCounts
from ...models.preprocessing_dcetm import Documents
from ...training.checkpointing import get_config_fields
from ...training.data import RaggedDeviceArray, count_batches_per_epoch, iter_shuffled_batches
from ...training.evaluation import ValidationTask
from ...training.trainer import (
    TrainingContext,
    TrainingResult,
    TrainingTask,
    WeightUpdate,
    build_parameter_groups,
    train_model,
)
from .encoding import INFERENCE_BATCH_SIZE, EncodedTexts
from .presets import DcEtmTraining
from .regularization import TopWordPenalty, compute_seed_word_loss, deduplicate_topics


class Targets(NamedTuple):
    """The topics that a cross-entropy term trains the encoder to predict.

    Attributes:
        topics: The topic of each text in the first layers, of shape `(num_texts, num_layers)`.
        weights: The weight of each text's term per token of a mean text, of shape `(num_texts,)`.
    """

    topics: NDArray[np.int64]
    weights: NDArray[np.float32]


class DocumentLoader:
    """Loads rows of encoded texts onto a device.

    Args:
        texts: The encoded texts.
        max_length: The length to which the counts of a longer document are scaled down, if any.
        device: The device of the batches.
    """

    def __init__(self, texts: EncodedTexts, max_length: float | None, device: torch.device) -> None:
        counts = texts.counts
        self.texts, self.max_length, self.device, self.lengths = texts, max_length, device, counts.sum(1)
        self._counts = RaggedDeviceArray(counts.indptr, [counts.indices, counts.data], device)
        self._scales = None if max_length is None else (max_length / np.maximum(self.lengths, max_length)).astype("f")

    def load_batch(self, rows: NDArray[np.intp]) -> Documents:
        """Return the documents in `rows`."""
        offsets, (word_ids, values) = self._counts.take(rows)
        counts = SparseCounts(offsets, word_ids.long(), values, self.texts.counts.shape[1])
        if self._scales is not None:
            counts.counts *= self.load_values(self._scales, rows)[counts.row_ids]
        embeddings = self.texts.embeddings
        return Documents(counts, None if embeddings is None else self.load_values(embeddings, rows))

    def load_values(self, values: NDArray[np.generic], rows: NDArray[np.intp]) -> Tensor:
        """Return `values[rows]` on the device."""
        return move_to_device(torch.from_numpy(values[rows]), self.device)


def train_dcetm(
    model: DcEtmModel,
    loader: DocumentLoader,
    rows: NDArray[np.intp],
    sample: SparseCounts,
    targets: Targets | None,
    seed_term_ids: Sequence[Sequence[int]],
    settings: DcEtmTraining,
    context: TrainingContext,
    validation_texts: EncodedTexts | None = None,
) -> TrainingResult:
    """Train and post-process an initialized model in place, on the device of `context`.

    Args:
        model: The model, on the CPU.
        loader: The texts.
        rows: The texts to train on.
        sample: A sample of them on the CPU, for word co-occurrence statistics.
        targets: The topics that the encoder should predict, if any.
        seed_term_ids: The seed words of each of the first topics in the finest layer.
        settings: The training settings.
        context: The seed, device, checkpoint, callbacks and trackers.
        validation_texts: The texts on which the model is evaluated during training, if any.

    Returns:
        The training and validation losses, which exclude the additional terms.
    """
    uses_penalty = settings.overlap or settings.coherence
    penalty = TopWordPenalty(sample, settings.overlap, settings.coherence) if uses_penalty else None
    config = model.config
    layer_weights, mean_length = compute_layer_reward_weights(config), float(sample.lengths.mean())

    def compute_loss(
        model: DcEtmModel, indices: NDArray[np.intp], step: int, action_layer: int | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        batch_rows = rows[indices]
        counts, embeddings, _ = loader.load_batch(batch_rows)
        output = model(counts=counts, embeddings=embeddings, return_dict=True)
        kl_factor = min(1.0, (step + 1) / max(1.0, settings.kl_warmup * settings.max_steps))
        loss = _compute_variational_loss(output, config, kl_factor, action_layer)
        if penalty is not None or seed_term_ids:
            # Weighting each topic by its expected token count keeps these terms proportional to its likelihood.
            topic_weights = [
                layer_weight * (proportions.detach() * counts.lengths).mean(0)
                for layer_weight, proportions in zip(layer_weights, output.proportions, strict=True)
            ]
            if penalty is not None:
                loss = loss + penalty(output.tables, topic_weights, step)
            if seed_term_ids:
                loss = loss + compute_seed_word_loss(seed_term_ids, output.tables[0], topic_weights[0])
        if targets is not None:
            topics, weights = (loader.load_values(values, batch_rows) for values in targets)
            for layer_weight, proportions, layer_topics in zip(
                layer_weights, output.proportions, topics.T, strict=False
            ):
                cross_entropies = -(proportions.gather(1, layer_topics[:, None])[:, 0] + EPSILON).log()
                loss = loss + layer_weight * mean_length * (weights * cross_entropies).mean()
        return loss, _average_terms(output, config)

    learning_rate_factors = {
        "encoder": settings.encoder_rate,
        "decoder.topic_embeddings": settings.topic_rate,
        "decoder.upper_embeddings.topics": settings.topic_rate,
        "decoder.link_biases": settings.bias_rate,
        "decoder.word_bias": settings.bias_rate,
    }
    topic_embeddings = model.decoder.topic_embeddings
    if settings.freeze_identity and topic_embeddings.equal(torch.eye(len(topic_embeddings))):
        topic_embeddings.requires_grad_(False)
    validation = None
    if validation_texts is not None:
        validation = _build_validation_task(DocumentLoader(validation_texts, loader.max_length, context.device))
    model.to(context.device)
    stepwise_updates = _list_stepwise_updates(model) if settings.stepwise_updates else []
    task = TrainingTask(
        parameter_groups=build_parameter_groups(model, learning_rate_factors),
        batches=iter_shuffled_batches(len(rows), settings.batch_size, context.seed),
        compute_loss=compute_loss,
        row_lengths=loader.lengths[rows].astype(np.int64),
        fingerprint_inputs=[
            *_list_arrays(loader.texts),
            *(targets or ()),
            get_config_fields(model.config),
            seed_term_ids,
        ],
        config=get_config_fields(model.config),
        validation=validation,
        updates=[WeightUpdate(partial(compute_loss, action_layer=layer), frozen) for layer, frozen in stepwise_updates],
    )
    result = train_model(model, task, settings, context)
    model.requires_grad_()
    if settings.half_tables:
        round_word_matrices(model)  # before deduplication, because rounding can reorder top words
    if settings.separate_twins:
        deduplicate_topics(model)
        if settings.half_tables:
            round_word_matrices(model)
    return result


def _compute_variational_loss(
    output: DcEtmOutput, config: DcEtmConfig, kl_factor: float, action_layer: int | None
) -> Tensor:
    """Return `output.loss`, or minus the action value of `action_layer`, with the KL weight times `kl_factor`."""
    loss, kl, reconstruction = output.loss, output.kl, output.reconstruction
    assert loss is not None and kl is not None and reconstruction is not None
    if action_layer is None:
        if kl_factor == 1:
            return loss
        return loss - (1 - kl_factor) * config.kl_weight * compute_objective(kl, config).mean()
    log_likelihoods = F.pad(reconstruction, (0, 0, 0, len(kl) - len(reconstruction)))
    rewards = compute_rewards(log_likelihoods, kl, kl_factor * config.kl_weight)
    # DistributedDataParallel requires a gradient for every parameter, including the layer weights.
    return 0 * loss - compute_action_values(rewards, config.discount)[action_layer].mean()


def _list_stepwise_updates(model: DcEtmModel) -> list[tuple[int | None, list[torch.nn.Parameter]]]:
    """Return the action layer and the frozen parameters of each update on a batch, in the order of the authors' code.

    From the top layer down, each action value updates the encoder and then the decoder. Layer weights come last.
    """
    encoder = list(model.encoder.parameters())
    layer_logits = [] if model.decoder.layer_logits is None else [model.decoder.layer_logits]
    decoder = [parameter for parameter in model.decoder.parameters() if parameter is not model.decoder.layer_logits]
    updates: list[tuple[int | None, list[torch.nn.Parameter]]] = [
        (layer, frozen + layer_logits)
        for layer in reversed(range(len(model.config.num_topics)))
        for frozen in (decoder, encoder)
    ]
    return [*updates, (None, encoder + decoder)] if layer_logits else updates


def list_trained_rows(rows: NDArray[np.intp], settings: DcEtmTraining, seed: int) -> NDArray[np.intp]:
    """Return those of `rows` that `train_dcetm` can read in `settings.max_steps` steps."""
    step_count = min(settings.max_steps, count_batches_per_epoch(len(rows), settings.batch_size))
    is_trained = np.zeros(len(rows), bool)
    for batch in islice(iter_shuffled_batches(len(rows), settings.batch_size, seed), step_count):
        is_trained[batch] = True
    return rows[is_trained]


def _build_validation_task(loader: DocumentLoader) -> ValidationTask:
    """Compute the loss of the texts of `loader` at the posterior means."""

    def compute_metrics(model: DcEtmModel, rows: NDArray[np.intp]) -> dict[str, Tensor]:
        counts, embeddings, _ = loader.load_batch(rows)
        return _average_terms(model(counts=counts, embeddings=embeddings, return_loss=True), model.config)

    row_count = len(loader.texts)
    return ValidationTask(
        batches=np.array_split(np.arange(row_count), math.ceil(row_count / INFERENCE_BATCH_SIZE)),
        compute_metrics=compute_metrics,
        fingerprint_inputs=_list_arrays(loader.texts),
    )


def _list_arrays(texts: EncodedTexts) -> list[NDArray[np.generic] | None]:
    return [texts.counts.indptr, texts.counts.indices, texts.counts.data, texts.embeddings]


@torch.no_grad()
def _average_terms(output: DcEtmOutput, config: DcEtmConfig) -> dict[str, Tensor]:
    """Return means per text such that `loss` = `reconstruction` + `config.kl_weight` * `kl`."""
    assert output.loss is not None and output.kl is not None
    kl = compute_objective(output.kl, config).mean()  # with the weight that each layer has in the loss
    return {"loss": output.loss, "reconstruction": output.loss - config.kl_weight * kl, "kl": kl}


@torch.no_grad()
def round_word_matrices(model: DcEtmModel) -> None:
    """Round the matrices that have one row per word to float16 precision, in place and without changing their dtype."""
    for tensor in model.state_dict().values():
        if tensor.dim() == 2 and tensor.shape[0] == model.config.vocab_size and tensor.shape[1] > 1:
            tensor.copy_(tensor.half())
