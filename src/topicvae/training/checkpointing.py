"""Training checkpoints, from which an interrupted run resumes to the weights of an uninterrupted one."""

from __future__ import annotations

__lazy_modules__ = ["accelerate"]
import hashlib
import inspect
import json
import logging
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path

import accelerate
import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from ..errors import CheckpointError, InputError
from ..io.atomic import atomic_file, remove_temporary_files
from .accelerator import broadcast_object
from .evaluation import Evaluator, get_trainable_state
from .schedule import HOST_SYNC_INTERVAL, Schedule

logger = logging.getLogger(__name__)

CHECKPOINT_FILE = "checkpoint.safetensors"
ROW_SUM_TOLERANCE = 0.01  # for embeddings of unit length


@dataclass(frozen=True)
class Checkpoint:
    """Specifies where and how often `fit` saves its training state. `fit` resumes from a state that it finds there.

    Args:
        directory: The directory of `checkpoint.safetensors`. It is created if necessary.
        seconds: The minimum time between two saves.

    Raises:
        InputError: `seconds` is negative or not a number.

    Example:
        >>> checkpoint = Checkpoint("run", seconds=300)
        >>> model = TopicModel().fit(texts, checkpoint=checkpoint)
        >>> model.save_pretrained("run")
        >>> checkpoint.remove()
    """

    directory: str | os.PathLike[str]
    seconds: float = 60.0

    def __post_init__(self) -> None:
        if not (isinstance(self.seconds, Real) and self.seconds >= 0):
            raise InputError(f"`seconds` between checkpoints must be a number of at least 0, got {self.seconds!r}.")

    @property
    def path(self) -> Path:
        """The path of the checkpoint file."""
        return Path(self.directory).expanduser() / CHECKPOINT_FILE

    def remove(self) -> None:
        """Delete the checkpoint file, if it exists. Call this after the fitted model has been saved."""
        remove_temporary_files(self.path)
        self.path.unlink(missing_ok=True)


def get_config_fields(config: object) -> dict[str, object]:
    """Return the fields that the class of `config` declares. Inherited ones vary with the transformers version."""
    return {name: getattr(config, name) for name in inspect.get_annotations(type(config))}


def compute_fingerprint(values: Iterable[object]) -> str:
    """Return the SHA-256 digest of `values`, from the bytes of NumPy arrays and the `repr` of other objects."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(np.ascontiguousarray(value).data if isinstance(value, np.ndarray) else repr(value).encode())
    return digest.hexdigest()


def synchronize_fingerprint(values: Sequence[object]) -> str:
    """Verify that all processes have the same `values`, and return their fingerprint on the main process.

    Floating-point matrices are compared approximately, because the rounding of embeddings depends on the processor.

    Raises:
        InputError: In every process, if any has other values.
    """
    exact_values: list[object] = []
    row_sums = []
    for value in values:
        if isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype.kind == "f":
            row_sums.append(value.sum(axis=1))
            exact_values.append(value.shape)
        else:
            exact_values.append(value)
    digest = compute_fingerprint(exact_values)
    main_digest, main_row_sums, fingerprint = broadcast_object((digest, row_sums, compute_fingerprint(values)))
    is_equal = digest == main_digest and all(map(partial(np.allclose, atol=ROW_SUM_TOLERANCE), row_sums, main_row_sums))
    if ranks := [rank for rank, flag in enumerate(accelerate.utils.gather_object([is_equal])) if not flag]:
        raise InputError(
            f"The processes have different texts or settings: ranks {ranks} differ from rank 0.",
            "Pass all texts to each process, in the same order and with the same embedding model.",
        )
    return fingerprint


class CheckpointManager:
    """Saves and restores the weights, optimizer state, random states, losses and validation results of a run.

    Every process must call each method. Only the main process accesses the file, so machines need no shared disk.

    Args:
        checkpoint: The location and interval. With None, no method has an effect.
        fingerprint: Identifies the data and settings of the run. A file with another fingerprint is rejected.
        model: The model that is being trained.
        optimizer: Its optimizer.
        evaluator: Its validation history and best weights.
        accelerator: Provides the communication between processes.
    """

    def __init__(
        self,
        checkpoint: Checkpoint | None,
        fingerprint: str,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        evaluator: Evaluator,
        accelerator: accelerate.Accelerator,
    ) -> None:
        self.checkpoint, self.model, self.optimizer, self.accelerator = checkpoint, model, optimizer, accelerator
        self.evaluator = evaluator
        self._fingerprint = _encode_text(fingerprint)
        self._device = device = next(model.parameters()).device
        self._rng = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        self._rng_key = f"noise.{device.type}.{accelerator.process_index}"
        self._last_save_time, self._last_saved_step = time.monotonic(), 0
        self._signal_received = False

    def restore_state(self) -> list[float]:
        """Load the saved state, if there is one, and return the losses of the steps that it has completed.

        Raises:
            CheckpointError: The file is corrupt, or belongs to another run.
        """
        if self.checkpoint is None:
            return []
        path = self.checkpoint.path
        local_state = _read_state(path) if self.accelerator.is_main_process else None
        [state] = accelerate.utils.broadcast_object_list([local_state])
        if state is None:
            return []
        if "identity" not in state or not state["identity"].equal(self._fingerprint):
            raise CheckpointError(
                f"The checkpoint {path} belongs to a run with different texts or settings.",
                "Use the same ones, or delete it to start again.",
            )
        self.model.load_state_dict(self.model.state_dict() | _select_by_prefix(state, "model."))
        optimizer_state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in _select_by_prefix(state, "optimizer.").items():
            parameter_index, name = key.split(".")
            optimizer_state.setdefault(int(parameter_index), {})[name] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})
        if "validation_history" in state:
            self.evaluator.history = json.loads(state["validation_history"].numpy().tobytes())
            self.evaluator.best_state = _select_by_prefix(state, "best.")
        if self._rng_key in state:  # absent if the run resumes with more processes or on another type of device
            self._rng.set_state(state[self._rng_key])
        self._last_saved_step = len(state["losses"])
        logger.info("Resuming after step %d from %s.", self._last_saved_step, path)
        return state["losses"].tolist()

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Within the block, postpone the first SIGINT or SIGTERM until `save_if_due`. A second one interrupts."""
        original_handlers = {}
        if self.checkpoint is not None and threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler that was not installed from Python, and so could not be restored.
                if signal.getsignal(signal_number) not in (None, signal.SIG_IGN):
                    original_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        try:
            yield
        finally:
            for signal_number, handler in original_handlers.items():
                signal.signal(signal_number, handler)

    def _handle_signal(self, *_: object) -> None:
        if self._signal_received:
            raise KeyboardInterrupt
        self._signal_received = True

    def save_if_due(self, schedule: Schedule) -> None:
        """Save the state if, in any process, the interval has elapsed or a signal has been received.

        Raises:
            KeyboardInterrupt: A signal was received, and the state has been saved.
            CheckpointError: The file cannot be written.
        """
        step = len(schedule.losses)
        if self.checkpoint is None or (step % HOST_SYNC_INTERVAL != 0 and not schedule.is_finished):
            return
        is_interrupted = self._signal_received
        is_due = time.monotonic() - self._last_save_time >= self.checkpoint.seconds
        if self.accelerator.num_processes > 1:
            flags = torch.tensor([is_interrupted, is_due], dtype=torch.float32, device=self._device)
            is_interrupted, is_due = self.accelerator.reduce(flags, "sum").bool().tolist()
        if is_interrupted or is_due:
            self._save_state(self.checkpoint.path, schedule.losses)
        if is_interrupted:
            interrupt = KeyboardInterrupt()
            interrupt.add_note(f"Step {step:,} of {schedule.total_steps:,} is saved in {self.checkpoint.path}.")
            raise interrupt

    def _save_state(self, path: Path, losses: list[float]) -> None:
        state = dict(accelerate.utils.gather_object([(self._rng_key, self._rng.get_state())]))
        if self.accelerator.is_main_process:
            state |= {"identity": self._fingerprint, "losses": torch.tensor(losses, dtype=torch.float64)}
            state |= {f"model.{name}": tensor for name, tensor in get_trainable_state(self.model).items()}
            if self.evaluator.history:
                state["validation_history"] = _encode_text(json.dumps(self.evaluator.history))
                state |= {f"best.{name}": tensor for name, tensor in self.evaluator.best_state.items()}
            for parameter_index, parameter_state in self.optimizer.state_dict()["state"].items():
                state |= {f"optimizer.{parameter_index}.{name}": tensor for name, tensor in parameter_state.items()}
            content = safetensors.torch.save({key: tensor.cpu().contiguous() for key, tensor in state.items()})
            try:
                with atomic_file(path) as temporary_path:
                    temporary_path.write_bytes(content)
            except OSError as error:
                cause = f"Training stopped at step {len(losses):,}, because {path} cannot be written: {error.strerror}."
                if self._last_saved_step:
                    cause += f" The checkpoint of step {self._last_saved_step:,} is intact."
                raise CheckpointError(cause, "Free some disk space, then resume.") from error
        self._last_save_time, self._last_saved_step = time.monotonic(), len(losses)


def _read_state(path: Path) -> dict[str, Tensor] | None:
    remove_temporary_files(path)  # left by a process that was killed while saving
    try:
        return safetensors.torch.load(path.read_bytes()) if path.exists() else None
    except SafetensorError as error:
        raise CheckpointError(f"The checkpoint {path} is corrupt ({error}).", "Delete it to start again.") from error


def _encode_text(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def _select_by_prefix(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
