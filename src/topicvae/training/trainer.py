"""The training loop that both models share, and its callbacks."""

from __future__ import annotations

__lazy_modules__ = ["accelerate"]
import logging
import math
import os
import reprlib
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from statistics import fmean
from typing import Any

import accelerate
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..errors import InputError, TrainingError
from ..models.layers_topicvae import synchronize_batch_statistics
from ..progress import should_show_progress
from .accelerator import open_accelerator, read_accelerate_settings
from .checkpointing import Checkpoint, CheckpointManager, compute_fingerprint, synchronize_fingerprint
from .data import count_batches_per_epoch, shard_batch
from .evaluation import Evaluator, Metrics, ValidationTask
from .runtime import autocast_bfloat16, reserve_heap, seed_rng, select_mixed_precision
from .schedule import LoopSettings, Schedule
from .tracking import ReportTo, get_tracker_options, open_trackers, validate_trackers

logger = logging.getLogger(__name__)

MOMENT_FLUSH_INTERVAL = 100  # steps
MOMENT_FLUSH_THRESHOLD = 1e-30  # negligible compared with Adam's epsilon of 1e-8
RESERVED_BYTES_PER_PARAMETER_BYTE = 64  # a generous bound on the size of a step's temporary tensors

type LossFunction = Callable[[Any, NDArray[np.intp], int], tuple[Tensor, dict[str, Tensor]]]


def is_main_process(device: str | torch.device | None = None) -> bool:
    """Return whether this is the process that should write files and print.

    Under `torchrun` or `accelerate launch`, the first call initializes the process group, so every process must
    make it.

    Args:
        device: The `device` of the estimator that will be fitted. It selects the backend of the process group.

    Returns:
        True in the process of rank 0, and in a program that has only one process.

    Raises:
        InputError: Accelerate has a setting that `fit` does not support.
    """
    with open_accelerator(device) as accelerator:
        return accelerator.is_main_process


@dataclass(frozen=True)
class TrainingState:
    """The current step, as it is passed to a `TrainingCallback`.

    Attributes:
        model: The `DcEtmModel` or `FetLmModel` that is being trained, in training mode.
        step: The 0-based index of the optimizer step. A resumed run continues from the saved step.
        row_indices: This process's rows of the batch, of shape `(batch_size,)`. They index the training documents
            that have a vocabulary word (`TopicModel`) or the training passages (`TopicGenerator`), in input order.
        row_lengths: The number of tokens in each of those rows, of shape `(batch_size,)`.
    """

    model: nn.Module
    step: int
    row_indices: NDArray[np.intp]
    row_lengths: NDArray[np.int64]


class TrainingCallback:
    """Base class of the objects that observe the steps of `fit`. Override any of the methods.

    Callbacks run in list order, in every process. An exception from a callback stops training and propagates from
    `fit`. A callback that modifies the model or draws from torch's global generator changes the result.

    Example:
        >>> class TokenCounter(TrainingCallback):
        ...     token_count = 0
        ...
        ...     def on_step_end(self, state):
        ...         self.token_count += state.row_lengths.sum()
        >>> counter = TokenCounter()
        >>> model = TopicModel().fit(texts, callbacks=[counter])
    """

    def on_step_begin(self, state: TrainingState) -> None:
        """Run before the forward pass of a step."""

    def on_step_end(self, state: TrainingState) -> None:
        """Run after the optimizer has updated the weights and cleared the gradients."""

    def on_log(self, state: TrainingState, metrics: Mapping[str, float]) -> None:
        """Run every `logging_steps` steps, with the mean training metrics since the previous call."""

    def on_evaluate(self, state: TrainingState, metrics: Mapping[str, float]) -> None:
        """Run every `eval_steps` steps if there are validation texts, with their metrics."""


@dataclass(kw_only=True)
class TrainingContext:
    """The options of a training run that do not depend on the model.

    Attributes:
        seed: The random seed. With several processes, each adds its rank.
        requested_device: The device that the user requested, or None for the launcher's.
        progress: Whether to show a progress bar. None shows it only on a terminal, and if steps are not logged.
        checkpoint: Where to save the training state and resume from, if anywhere.
        callbacks: The observers of each step.
        report_to: The trackers that receive the metrics.
        device: The device on which this process trains.
        is_distributed: Whether several processes train together.

    Raises:
        InputError: `callbacks` is not an iterable of `TrainingCallback` instances, a tracker is unavailable, or
            Accelerate has an unsupported setting.
    """

    seed: int = 0
    requested_device: torch.device | None = None
    progress: bool | None = None
    checkpoint: Checkpoint | None = None
    callbacks: Sequence[TrainingCallback] = ()
    report_to: ReportTo = None
    device: torch.device = field(init=False)
    is_distributed: bool = field(init=False)

    def __post_init__(self) -> None:
        self.callbacks = _validate_callbacks(self.callbacks)
        self.report_to = validate_trackers(self.report_to)
        with open_accelerator(self.requested_device) as accelerator:
            launcher_device, num_processes = accelerator.device, accelerator.num_processes
        self.is_distributed = num_processes > 1
        if launcher_device.type != "cuda":
            self.device = self.requested_device or torch.device("cpu")
        elif num_processes == 1:
            self.device = self.requested_device or launcher_device
        else:
            self.device = launcher_device  # each process has a different GPU

        # `accelerate launch --cpu` sets MASTER_PORT only if several processes were requested.
        if num_processes == 1 and "ACCELERATE_USE_CPU" in os.environ and "MASTER_PORT" in os.environ:
            warnings.warn(
                "Only one process is running, because `accelerate launch` ignores --num_processes on CPUs. "
                "Use `torchrun --nproc-per-node N` to start several.",
                stacklevel=3,
            )


def _validate_callbacks(callbacks: Any) -> tuple[TrainingCallback, ...]:
    if isinstance(callbacks, str) or not isinstance(callbacks, Iterable):
        raise InputError(f"`callbacks` must be a list of TrainingCallback instances, got {reprlib.repr(callbacks)}.")
    callbacks = tuple(callbacks)
    for index, callback in enumerate(callbacks):
        if not isinstance(callback, TrainingCallback):
            raise InputError(
                f"`callbacks[{index}]` must be a TrainingCallback instance, got {callback!r}.",
                "Subclass topicvae.TrainingCallback, and pass an instance of the subclass.",
            )
    return callbacks


@dataclass(frozen=True)
class WeightUpdate:
    """One forward pass and one optimizer update.

    Attributes:
        compute_loss: As in `TrainingTask`.
        frozen_parameters: The parameters that this update leaves unchanged, together with their Adam moments.
    """

    compute_loss: LossFunction
    frozen_parameters: Sequence[nn.Parameter] = ()


@dataclass(frozen=True, kw_only=True)
class TrainingTask:
    """The model-specific inputs of the training loop.

    Attributes:
        parameter_groups: Pairs of parameters and their learning rate multiplier.
        batches: An infinite iterator over the row indices of each step, for all processes together.
        compute_loss: Maps the model, the row indices of a micro-batch and the step to the objective to minimize and
            the metrics to log, all of them means over the rows. Early stopping monitors the metric `loss`.
        row_lengths: The number of tokens in each training row, of shape `(row_count,)`.
        fingerprint_inputs: The data, and everything else besides `LoopSettings` and the seed that determines the
            result. It is hashed to verify that a checkpoint or another process belongs to the same run.
        config: The fields of the model's config, for trackers.
        validation: The validation rows, if any.
        updates: The updates that each step makes on its batch, in order. The first one gives the step's metrics. If
            there are none, a step makes one update of all parameters with `compute_loss`.
    """

    parameter_groups: Sequence[tuple[Iterable[nn.Parameter], float]]
    batches: Iterator[NDArray[np.intp]]
    compute_loss: LossFunction
    row_lengths: NDArray[np.int64]
    fingerprint_inputs: Sequence[object] = ()
    config: Mapping[str, object] = field(default_factory=dict)
    validation: ValidationTask | None = None
    updates: Sequence[WeightUpdate] = ()


@dataclass(frozen=True)
class TrainingResult:
    """The record of a finished run.

    Attributes:
        losses: The monitored loss of each step, averaged over the processes.
        validation_history: The `step` and the metrics of each evaluation, or None without validation rows.
        best_step: The number of completed steps at the lowest validation loss, if there is one.
    """

    losses: list[float]
    validation_history: list[Metrics] | None
    best_step: int | None


def build_parameter_groups(
    model: nn.Module, multipliers: Mapping[str, float]
) -> list[tuple[list[nn.Parameter], float]]:
    """Group the trainable parameters of `model` by their learning rate multiplier.

    Args:
        model: The model to train.
        multipliers: Maps prefixes of parameter names to multipliers. The first match applies, and the default is 1.
    """
    groups: dict[float, list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            multiplier = next((value for prefix, value in multipliers.items() if name.startswith(prefix)), 1.0)
            groups.setdefault(multiplier, []).append(parameter)
    return [(parameters, multiplier) for multiplier, parameters in groups.items()]


def has_finite_weights(model: nn.Module) -> bool:
    """Return whether no tensor in the state dict of `model` contains NaN or infinity."""
    return all(tensor.isfinite().all() for tensor in model.state_dict().values())


@torch.enable_grad()
def train_model(
    model: nn.Module, task: TrainingTask, settings: LoopSettings, context: TrainingContext
) -> TrainingResult:
    """Train `model` in place with Adam, on its current device, and leave it in evaluation mode.

    Raises:
        TrainingError: A loss or a weight is not finite.
        CheckpointError: The checkpoint cannot be resumed or written.
        InputError: The processes have different data or settings.
    """
    cpu_parameter_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.is_cpu)
    tracker_options = get_tracker_options(context.report_to, context.checkpoint)
    with (
        open_accelerator(context.requested_device, **tracker_options) as accelerator,
        reserve_heap(RESERVED_BYTES_PER_PARAMETER_BYTE * cpu_parameter_bytes),
    ):
        return _Trainer(model, task, settings, context, accelerator).train()


class _Trainer:
    """The state of one call to `train_model`."""

    def __init__(
        self,
        model: nn.Module,
        task: TrainingTask,
        settings: LoopSettings,
        context: TrainingContext,
        accelerator: accelerate.Accelerator,
    ) -> None:
        self.model, self.task, self.context, self.accelerator = model, task, context, accelerator
        self.device = next(model.parameters()).device
        self.micro_batch_count = (
            settings.gradient_accumulation_steps or read_accelerate_settings().gradient_accumulation_steps
        )
        self.settings = replace(
            settings,
            gradient_accumulation_steps=self.micro_batch_count,
            mixed_precision=settings.mixed_precision or select_mixed_precision(self.device),
        )
        self.optimizer = torch.optim.Adam(
            [
                {"params": list(parameters), "lr_multiplier": multiplier}
                for parameters, multiplier in task.parameter_groups
            ],
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            decoupled_weight_decay=settings.decoupled,
            fused=True,
        )
        self.parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

        fingerprint = ""
        if context.checkpoint is not None or accelerator.num_processes > 1:
            # A checkpoint stores Adam's moments by parameter index, so the parameter list must match too.
            shapes = [parameter.shape for parameter in self.parameters]
            validation_inputs = task.validation.fingerprint_inputs if task.validation else ()
            inputs = [*task.fingerprint_inputs, *validation_inputs, shapes, settings, context.seed]
            fingerprint = self._synchronize_processes(inputs) if context.is_distributed else compute_fingerprint(inputs)

        self.evaluator = Evaluator(model, context.seed, accelerator)
        self.checkpoint_manager = CheckpointManager(
            context.checkpoint, fingerprint, model, self.optimizer, self.evaluator, accelerator
        )
        self.schedule = Schedule(settings)
        for loss in self.checkpoint_manager.restore_state():
            self.schedule.record_loss(loss)
        self.batches = islice(task.batches, len(self.schedule.losses), None)

        self.prepared_model = accelerator.prepare(model.train())
        if self.prepared_model is not model:
            # DDP has broadcast the buffers, and they stay equal. Accelerate cannot pass this option to its constructor.
            self.prepared_model.forward_sync_buffers = False
        self.unlogged_metrics: list[Metrics] = []
        self.last_log_time = time.perf_counter()

    def _synchronize_processes(self, inputs: Sequence[object]) -> str:
        """Verify that all processes have the same run, seed each process differently, and return the fingerprint."""
        fingerprint = synchronize_fingerprint(inputs)
        defaults = accelerate.utils.gather_object([(self.settings.mixed_precision, self.micro_batch_count)])
        if len(set(defaults)) > 1:  # they depend on the host
            raise InputError(
                f"The ranks have different values of (`mixed_precision`, `gradient_accumulation_steps`): {defaults}.",
                "Set both explicitly.",
            )
        seed_rng(self.context.seed + self.accelerator.process_index, self.device)
        return fingerprint

    def train(self) -> TrainingResult:
        schedule, accelerator, evaluator = self.schedule, self.accelerator, self.evaluator
        self._log_run()
        hyperparameters = {**self.task.config, **asdict(self.settings), "seed": self.context.seed}
        try:
            with (
                open_trackers(accelerator, hyperparameters),
                self._create_progress_bar() as progress_bar,
                self.checkpoint_manager.defer_signals(),
            ):
                self.last_log_time = time.perf_counter()
                while not schedule.is_finished:
                    state = self._run_steps(schedule.get_next_steps())
                    if schedule.is_due(schedule.logging_steps):
                        self._report_training_metrics(state)
                    if self.task.validation and schedule.is_due(schedule.eval_steps):
                        self._report_validation_metrics(state, self.task.validation)
                    self._update_progress_bar(progress_bar)
                    self.checkpoint_manager.save_if_due(schedule)
        finally:
            self.model.eval()
            # This flag would make the caller's `Accelerator.prepare` skip the model.
            vars(self.model).pop("_is_accelerate_prepared", None)
        self._log("Finished training after %d steps.", len(schedule.losses))
        if self.settings.load_best_model_at_end and evaluator.best_step is not None:
            evaluator.load_best_state()
            self._log("Loaded the weights of step %d, which has the lowest validation loss.", evaluator.best_step)
        if not has_finite_weights(self.model):
            raise self._build_divergence_error("the last step produced weights that are not finite")
        return TrainingResult(schedule.losses, evaluator.history if self.task.validation else None, evaluator.best_step)

    def _run_steps(self, steps: range) -> TrainingState:
        """Run `steps`, record their metrics with one host synchronization, and return the state of the last one."""
        accelerator, step_values = self.accelerator, []
        with synchronize_batch_statistics(accelerator.num_processes > 1):
            for step in steps:
                row_indices = shard_batch(next(self.batches), accelerator.process_index, accelerator.num_processes)
                state = TrainingState(self.model, step, row_indices, self.task.row_lengths[row_indices])
                step_metrics = self._run_step(state)
                step_values.append(torch.stack(list(step_metrics.values())))
        # Averaging over the processes makes them all stop at the same step.
        for step, values in zip(steps, accelerator.reduce(torch.stack(step_values), "mean").tolist(), strict=True):
            metrics = dict(zip(step_metrics, values, strict=True))
            if not math.isfinite(metrics["objective"]):
                raise self._build_divergence_error(f"the loss is {metrics['objective']} at step {step + 1}")
            self.schedule.record_loss(metrics["loss"])
            self.unlogged_metrics.append(metrics)
        return state

    def _run_step(self, state: TrainingState) -> dict[str, Tensor]:
        """Train on one batch, and return this process's scalar metrics."""
        for callback in self.context.callbacks:
            callback.on_step_begin(state)

        self.learning_rate = self.schedule.get_learning_rate(state.step)
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate * group["lr_multiplier"]
        updates = self.task.updates or [WeightUpdate(self.task.compute_loss)]
        metrics, *_ = [self._update_weights(update, state) for update in updates]
        if (state.step + 1) % MOMENT_FLUSH_INTERVAL == 0:
            self._flush_small_moments()

        for callback in self.context.callbacks:
            callback.on_step_end(state)
        return metrics

    def _update_weights(self, update: WeightUpdate, state: TrainingState) -> dict[str, Tensor]:
        metrics = self._accumulate_gradients(update.compute_loss, state.row_indices, state.step)
        for parameter in update.frozen_parameters:
            parameter.grad = None
        if self.settings.max_grad_norm is not None:
            metrics["grad_norm"] = self.accelerator.clip_grad_norm_(self.parameters, self.settings.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return metrics

    def _accumulate_gradients(
        self, compute_loss: LossFunction, row_indices: NDArray[np.intp], step: int
    ) -> dict[str, Tensor]:
        """Backpropagate each micro-batch, weighted by its number of rows, and return the mean metrics of all rows."""
        micro_batches = np.array_split(row_indices, min(self.micro_batch_count, len(row_indices)))
        metrics: dict[str, Tensor] = {}
        for micro_batch in micro_batches:
            weight = len(micro_batch) / len(row_indices)
            with nullcontext() if micro_batch is micro_batches[-1] else self.accelerator.no_sync(self.prepared_model):
                with autocast_bfloat16(self.device, self.settings.mixed_precision):
                    objective, values = compute_loss(self.prepared_model, micro_batch, step)
                self.accelerator.backward(weight * objective)
            for name, value in (values | {"objective": objective}).items():
                metrics[name] = metrics.get(name, 0) + weight * value.detach()
        return metrics

    def _report_training_metrics(self, state: TrainingState) -> None:
        records, self.unlogged_metrics = self.unlogged_metrics, []
        start_time, self.last_log_time = self.last_log_time, time.perf_counter()
        metrics = {name: fmean(record[name] for record in records) for name in records[0]} | {
            "learning_rate": self.learning_rate,
            "epoch": (state.step + 1) / count_batches_per_epoch(len(self.task.row_lengths), self.settings.batch_size),
            "steps_per_second": len(records) / (self.last_log_time - start_time),
        }
        self._log_metrics("train", metrics)
        for callback in self.context.callbacks:
            callback.on_log(state, metrics)

    def _report_validation_metrics(self, state: TrainingState, validation: ValidationTask) -> None:
        start_time = time.perf_counter()
        with autocast_bfloat16(self.device, self.settings.mixed_precision):
            metrics = self.evaluator.evaluate(validation, state.step + 1)
        self.last_log_time += time.perf_counter() - start_time  # `steps_per_second` excludes evaluation
        self._log_metrics("eval", metrics)
        for callback in self.context.callbacks:
            callback.on_evaluate(state, metrics)

    def _log_metrics(self, split: str, metrics: Metrics) -> None:
        step_count = len(self.schedule.losses)
        self.accelerator.log({f"{split}/{name}": value for name, value in metrics.items()}, step=step_count)
        listing = " ".join(f"{name}={value:.5g}" for name, value in metrics.items())
        self._log("Step %d/%d %s: %s", step_count, self.schedule.total_steps, split, listing)

    def _log_run(self) -> None:
        settings, validation = self.settings, self.task.validation
        self._log(
            "Training on %s for at most %d steps: rows=%d validation_rows=%d trainable_parameters=%d batch_size=%d "
            "num_processes=%d gradient_accumulation_steps=%d mixed_precision=%s",
            self.device,
            self.schedule.total_steps,
            len(self.task.row_lengths),
            sum(map(len, validation.batches)) if validation else 0,
            sum(parameter.numel() for parameter in self.parameters),
            settings.batch_size,
            self.accelerator.num_processes,
            self.micro_batch_count,
            settings.mixed_precision,
        )

    def _log(self, message: str, *arguments: object) -> None:
        if self.accelerator.is_main_process:
            logger.info(message, *arguments)

    def _flush_small_moments(self) -> None:
        """Zero Adam's tiny moments. Without gradients they decay to subnormal floats, which are slow on CPUs."""
        for state in self.optimizer.state.values():
            for moment in (state["exp_avg"], state["exp_avg_sq"]):
                torch.hardshrink(moment, MOMENT_FLUSH_THRESHOLD, out=moment)

    def _create_progress_bar(self) -> tqdm:
        return tqdm(
            desc="Training",
            unit="step",
            initial=len(self.schedule.losses),
            total=self.schedule.total_steps,
            disable=not (self.accelerator.is_main_process and should_show_progress(self.context.progress)),
        )

    def _update_progress_bar(self, progress_bar: tqdm) -> None:
        losses = {"loss": f"{self.schedule.losses[-1]:.1f}"}
        if self.evaluator.history:
            losses["eval_loss"] = f"{self.evaluator.history[-1]['loss']:.1f}"
        progress_bar.total = self.schedule.total_steps
        progress_bar.set_postfix(losses, refresh=False)
        progress_bar.update(len(self.schedule.losses) - progress_bar.n)

    def _build_divergence_error(self, reason: str) -> TrainingError:
        return TrainingError(
            f"Training diverged: {reason}. The weights were discarded.",
            f"Set `learning_rate` below {self.settings.learning_rate:g}.",
        )
