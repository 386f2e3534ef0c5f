"""The training of FET-LM on tokenized passages: batches, the objective and the validation metrics."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...models.modeling_fetlm import FetLmModel, compute_likelihood_bounds
from ...text.passages import Passages
from ...training.checkpointing import get_config_fields
from ...training.data import iter_bucketed_batches
from ...training.evaluation import ValidationTask
from ...training.trainer import TrainingContext, TrainingResult, TrainingTask, build_parameter_groups, train_model
from .batching import PassageCollator, create_attention_mask
from .diagnostics import MAX_LOG_PERPLEXITY
from .gradient_checkpointing import enable_gradient_checkpointing
from .presets import FetLmTraining

VALIDATION_BATCH_TOKENS = 2048


def train_fetlm(
    model: FetLmModel,
    passages: Passages,
    validation_passages: Passages | None,
    initialization_inputs: Sequence[object],
    settings: FetLmTraining,
    context: TrainingContext,
) -> TrainingResult:
    """Train an initialized model in place, on the device of `context`. The monitored loss is the negative ELBO.

    Args:
        model: The model.
        passages: The training passages.
        validation_passages: The passages on which the model is evaluated during training, if any.
        initialization_inputs: The other data from which the model was initialized, for the fingerprint of the run.
        settings: The training settings.
        context: The seed, device, checkpoint, callbacks and trackers.
    """
    model.to(context.device)
    collator = PassageCollator(passages, model.config.bos_token_id, context.device)

    def compute_loss(model: FetLmModel, row_indices: NDArray[np.intp], step: int) -> tuple[Tensor, dict[str, Tensor]]:
        input_ids, lengths = collator(row_indices)
        output = model(
            input_ids,
            create_attention_mask(input_ids, lengths),
            labels=input_ids,
            skip_logits=True,
            kl_weight=settings.compute_kl_weight(step),
            discriminate=step % settings.discriminator_interval == 0,
        )
        return output.objective_loss, _average_elbo_terms(output.reconstruction, output.kl_topic, output.kl_sequence)

    config_fields = get_config_fields(model.config)
    rate_multipliers = {"topics.": settings.topic_rate, "decoder.token_bias": settings.topic_rate}
    task = TrainingTask(
        parameter_groups=build_parameter_groups(model, rate_multipliers),
        batches=iter_bucketed_batches(passages.lengths, settings.batch_size, context.seed),
        compute_loss=compute_loss,
        row_lengths=passages.lengths,
        fingerprint_inputs=[passages.token_ids, passages.offsets, *initialization_inputs, config_fields],
        config=config_fields,
        validation=None if validation_passages is None else _build_validation_task(model, validation_passages),
    )
    with enable_gradient_checkpointing(model, settings.gradient_checkpointing):
        return train_model(model, task, settings, context)


def _build_validation_task(model: FetLmModel, passages: Passages) -> ValidationTask:
    """Estimate the negative ELBO of `passages` from one posterior sample each, and the perplexity that it bounds."""
    collator = PassageCollator(passages, model.config.bos_token_id, model.device)
    mean_length = float(passages.lengths.mean()) + 1  # with the EOS token

    def compute_metrics(model: FetLmModel, row_indices: NDArray[np.intp]) -> dict[str, Tensor]:
        terms = compute_likelihood_bounds(model, model.encode(*collator(row_indices)), 1)
        return _average_elbo_terms(terms["reconstruction"], terms["kl_topic"], terms["kl_sequence"])

    return ValidationTask(
        batches=list(passages.iter_sorted_batches(VALIDATION_BATCH_TOKENS)),
        compute_metrics=compute_metrics,
        derive_metrics=lambda means: {"perplexity": math.exp(min(means["loss"] / mean_length, MAX_LOG_PERPLEXITY))},
        fingerprint_inputs=[passages.token_ids, passages.offsets],
    )


def _average_elbo_terms(reconstruction: Tensor, kl_topic: Tensor, kl_sequence: Tensor) -> dict[str, Tensor]:
    """Return the means of terms of shape `(batch_size,)`, and that of their sum as `loss`."""
    terms = {"reconstruction": reconstruction, "kl_topic": kl_topic, "kl_sequence": kl_sequence}
    terms = {"loss": reconstruction + kl_topic + kl_sequence} | terms
    return {name: values.detach().mean() for name, values in terms.items()}
