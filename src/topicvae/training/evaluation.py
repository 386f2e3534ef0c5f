"""Evaluation on validation rows during training, and retention of the best weights."""

from __future__ import annotations

__lazy_modules__ = ["accelerate"]
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import accelerate
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .runtime import fork_seeded_rng

type Metrics = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class ValidationTask:
    """The model-specific inputs of an evaluation.

    Attributes:
        batches: The row indices of each batch. Together they contain each validation row once.
        compute_metrics: Maps the model and a batch to scalar means over its rows. The lowest `loss` is the best.
        derive_metrics: Maps the means over all rows to further metrics, which are not means.
        fingerprint_inputs: The validation data. Losses on other data would not be comparable with a checkpoint's.
    """

    batches: Sequence[NDArray[np.intp]]
    compute_metrics: Callable[[Any, NDArray[np.intp]], Mapping[str, Tensor]]
    derive_metrics: Callable[[Metrics], Metrics] = lambda means: {}
    fingerprint_inputs: Sequence[object] = ()


def get_trainable_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of `model` without its frozen parameters."""
    return {
        name: tensor.detach()
        for name, tensor in model.state_dict(keep_vars=True).items()
        if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
    }


class Evaluator:
    """Evaluates a model that is being trained, and keeps a copy of its best weights. Every process must call it.

    Args:
        model: The model, without a DDP wrapper.
        seed: Determines the noise of each batch, which is the same in every evaluation.
        accelerator: Provides the communication between processes.

    Attributes:
        history: The `step` and the metrics of each evaluation.
        best_state: The result of `get_trainable_state` at `best_step`, on the CPU.
    """

    def __init__(self, model: nn.Module, seed: int, accelerator: accelerate.Accelerator) -> None:
        self.model, self.seed, self.accelerator = model, seed, accelerator
        self.history: list[Metrics] = []
        self.best_state: dict[str, Tensor] = {}

    @property
    def best_step(self) -> int | None:
        """The first `step` with the lowest finite loss, if there is one."""
        candidates = [(record["loss"], record["step"]) for record in self.history if math.isfinite(record["loss"])]
        return int(min(candidates)[1]) if candidates else None

    @torch.no_grad()
    def evaluate(self, task: ValidationTask, step: int) -> Metrics:
        """Record and return the metrics after `step` steps. The random state and the buffers are left unchanged."""
        accelerator, device = self.accelerator, next(self.model.parameters()).device
        local_results = []
        self.model.eval()
        for index in range(accelerator.process_index, len(task.batches), accelerator.num_processes):
            with fork_seeded_rng(self.seed + index, device):
                values = task.compute_metrics(self.model, task.batches[index])
            local_results.append((len(task.batches[index]), {name: float(value) for name, value in values.items()}))
        self.model.train()

        row_counts, batch_means = zip(*accelerate.utils.gather_object(local_results), strict=True)
        metrics = {
            name: float(np.average([means[name] for means in batch_means], weights=row_counts))
            for name in batch_means[0]
        }
        metrics |= task.derive_metrics(metrics)
        self.history.append({"step": step} | metrics)
        if self.best_step == step:
            state = get_trainable_state(self.model)
            self.best_state = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
        return metrics

    def load_best_state(self) -> None:
        """Restore the weights and the buffers that the model had at `best_step`."""
        self.model.load_state_dict(self.model.state_dict() | self.best_state)
