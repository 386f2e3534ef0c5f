"""Accelerate: the settings that a launcher or the caller has chosen, and an `Accelerator` that leaves no state."""

from __future__ import annotations

__lazy_modules__ = ["accelerate"]
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import accelerate
import torch
from torch import distributed

from ..errors import InputError

MIXED_PRECISIONS = ("no", "bf16")
_DATA_PARALLEL_TYPES = ("NO", "MULTI_CPU", "MULTI_GPU")
# The name, the environment variable and the `accelerate launch` option of each way to partition a model.
_SHARDING_BACKENDS = (
    ("FSDP", "ACCELERATE_USE_FSDP", "--use_fsdp"),
    ("DeepSpeed", "ACCELERATE_USE_DEEPSPEED", "--use_deepspeed"),
    ("Megatron-LM", "ACCELERATE_USE_MEGATRON_LM", "--use_megatron_lm"),
    ("a parallelism config", "ACCELERATE_USE_PARALLELISM_CONFIG", "--use_parallelism_config"),
)


@dataclass(frozen=True, kw_only=True)
class AccelerateSettings:
    """The settings of the caller's `Accelerator` or, without one, of the environment.

    Attributes:
        mixed_precision: Accelerate's name of the precision, or None if neither sets it. `accelerate launch` and
            `Accelerator` represent their default in the same way as an explicit "no".
        gradient_accumulation_steps: The number of micro-batches in a step.
        dynamo_backend: The backend of `torch.compile` in lowercase, or "no".
        distributed_type: The name of the `Accelerator`'s `DistributedType`.
        has_parallelism_config: Whether the `Accelerator` has a `ParallelismConfig`.
    """

    mixed_precision: str | None
    gradient_accumulation_steps: int
    dynamo_backend: str
    distributed_type: str = "NO"
    has_parallelism_config: bool = False


class _AccelerateStateSandbox:
    """A context manager that points Accelerate's three singletons at temporary dictionaries.

    Each `Accelerator` writes its settings to class-level dictionaries. That overwrites the gradient accumulation of
    an existing `Accelerator`, and fixes the precision and the device of every later one. Accelerate has no public
    way to prevent or undo it. Existing instances keep their references to the original dictionaries.

    Nested and concurrent blocks share one sandbox, which the last of them closes.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open_count = 0
        self._original_states: dict[Any, dict[str, Any]] = {}

    def __enter__(self) -> bool:
        """Open the sandbox, and return whether the processes and their devices are already configured."""
        state = accelerate.state
        with self._lock:
            if self._open_count == 0:
                for singleton in (state.PartialState, state.AcceleratorState, state.GradientState):
                    original = self._original_states[singleton] = singleton._shared_state  # noqa: SLF001
                    # Only the caller's processes are inherited. The training loop applies its other settings.
                    singleton._shared_state = dict(original) if singleton is state.PartialState else {}  # noqa: SLF001
            self._open_count += 1
            return bool(state.PartialState._shared_state)  # noqa: SLF001

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._open_count -= 1
            if self._open_count == 0:
                for singleton, original in self._original_states.items():
                    singleton._shared_state = original  # noqa: SLF001

    def get_caller_state(self, singleton: Any) -> Mapping[str, Any]:
        """Return the attributes that `singleton` has outside the sandbox. They are empty without an `Accelerator`."""
        with self:
            return self._original_states[singleton]


_accelerate_sandbox = _AccelerateStateSandbox()


def read_accelerate_settings() -> AccelerateSettings:
    """Return the settings of the caller's `Accelerator` or, without one, of the environment.

    Raises:
        InputError: ACCELERATE_GRADIENT_ACCUMULATION_STEPS is not a positive integer.
    """
    if state := _accelerate_sandbox.get_caller_state(accelerate.state.AcceleratorState):
        gradient_state = _accelerate_sandbox.get_caller_state(accelerate.state.GradientState)
        return AccelerateSettings(
            mixed_precision=state["_mixed_precision"],
            gradient_accumulation_steps=gradient_state.get("plugin_kwargs", {}).get("num_steps", 1),
            dynamo_backend=state["dynamo_plugin"].backend.value.lower(),
            distributed_type=state["distributed_type"].value,
            has_parallelism_config=state["parallelism_config"] is not None,
        )
    step_count = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")
    if not step_count.isdecimal() or int(step_count) < 1:
        raise InputError(f"ACCELERATE_GRADIENT_ACCUMULATION_STEPS must be a positive integer, got {step_count!r}.")
    return AccelerateSettings(
        mixed_precision=os.environ.get("ACCELERATE_MIXED_PRECISION", "").lower() or None,
        gradient_accumulation_steps=int(step_count),
        dynamo_backend=os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower(),
    )


def _validate_accelerate_settings(settings: AccelerateSettings) -> None:
    """Raise an `InputError` that names the first setting that the training loop cannot honor."""
    for name, variable, option in _SHARDING_BACKENDS:
        is_configured = option == "--use_parallelism_config" and settings.has_parallelism_config
        if is_configured or accelerate.utils.parse_flag_from_env(variable):
            raise InputError(
                f"Accelerate is configured with {name} ({option}, {variable}), which topicvae does not support: "
                "each process needs the whole model.",
                "Remove that setting. For several GPUs, use `accelerate launch --multi_gpu`.",
            )
    if settings.distributed_type not in _DATA_PARALLEL_TYPES:
        raise InputError(
            f"Accelerate's `distributed_type` is {settings.distributed_type}, which topicvae does not support.",
            "Train on CPUs or CUDA devices.",
        )
    if settings.mixed_precision not in (None, *MIXED_PRECISIONS):
        raise InputError(
            f"Accelerate's `mixed_precision` is {settings.mixed_precision}, which topicvae does not support: "
            "word probabilities need the exponent range of float32.",
            "Set it to bf16 or no.",
        )
    if settings.dynamo_backend != "no":
        raise InputError(
            f"Accelerate's `dynamo_backend` is {settings.dynamo_backend}, but topicvae does not compile its training "
            "step, whose tensor shapes depend on the batch.",
            "Set it to no.",
        )


@contextmanager
def open_accelerator(device: str | torch.device | None = None, **options: Any) -> Iterator[accelerate.Accelerator]:
    """Yield an `Accelerator` that joins the launcher's processes, and restore the process-wide state afterward.

    It has no mixed precision and no gradient accumulation, which the training loop applies itself. Only the
    `torch.distributed` process group and this rank's current CUDA device outlive the block. Saving needs the group to
    identify the main process.

    Args:
        device: The device that the user requested. "cpu" selects CPU processes on a machine that has GPUs.
        **options: Further arguments of `Accelerator`.

    Raises:
        InputError: Accelerate has a setting that the training loop cannot honor.
    """
    _validate_accelerate_settings(read_accelerate_settings())
    thread_count = torch.get_num_threads()
    with _accelerate_sandbox as is_configured:
        use_cpu = accelerate.PartialState().device.type == "cpu" if is_configured else _should_use_cpu(device)
        try:
            with _restore_environment():  # Accelerate exports the rank and the port of a distributed run
                accelerator = accelerate.Accelerator(
                    cpu=use_cpu,
                    device_placement=False,
                    mixed_precision="no",
                    dynamo_backend="no",
                    # Unlike `gradient_accumulation_steps=1`, a plugin is not overridden by an environment variable.
                    gradient_accumulation_plugin=accelerate.utils.GradientAccumulationPlugin(num_steps=1),
                    **options,
                )
            yield accelerator
        finally:
            if torch.get_num_threads() != thread_count:  # Accelerate divides the cores among CPU processes
                torch.set_num_threads(thread_count)


def broadcast_object[T](value: T) -> T:
    """Return the `value` of rank 0, on every rank of the process group."""
    values = [value]
    distributed.broadcast_object_list(values, src=0)
    return values[0]


def broadcast_weights(model: torch.nn.Module) -> None:
    """Overwrite the state dict of `model` with that of rank 0, on every rank of the process group."""
    for tensor in model.state_dict().values():
        buffer = tensor.contiguous()
        distributed.broadcast(buffer, src=0)
        tensor.copy_(buffer)


def _should_use_cpu(device: str | torch.device | None) -> bool:
    """Return Accelerate's `cpu` flag, without which CPU processes would train unsynchronized copies."""
    if not torch.cuda.is_available():
        return True
    if distributed.is_available() and distributed.is_initialized() and distributed.get_backend() == "nccl":
        return False  # this process group cannot reduce CPU tensors
    return str(device) == "cpu" and "LOCAL_RANK" in os.environ


@contextmanager
def _restore_environment() -> Iterator[None]:
    original = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original.items() - os.environ.items())
