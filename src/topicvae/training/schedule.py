"""The settings of the training loop, its learning rate schedule and early stopping."""

import math
from dataclasses import dataclass, field

from ..errors import InputError
from ..validation import validate_integer, validate_number
from .accelerator import MIXED_PRECISIONS

HOST_SYNC_INTERVAL = 5  # the number of steps that are queued on a GPU before the host reads their losses
DEFAULT_EVALUATION_COUNT = 10
DEFAULT_LOG_COUNT = 50
MAX_DEFAULT_LOGGING_STEPS = 100
_MINIMUM_VALUES = {
    "max_steps": 0,
    "learning_rate": 0,
    "weight_decay": 0,
    "batch_size": 2,
    "window": 1,
    "warmup": 1,
}


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    """The training settings that both models share.

    Args:
        max_steps: The maximum number of optimizer steps.
        batch_size: The number of documents or passages in a step, summed over all processes and micro-batches.
        learning_rate: Adam's peak learning rate. A parameter group may have a multiplier.
        window: The number of steps whose losses are averaged for early stopping.
        betas: The decay rates of Adam's first and second moments.
        max_grad_norm: The norm to which the gradient is clipped, or None for no clipping.
        weight_decay: Adam's weight decay coefficient.
        decoupled: Whether weight decay is decoupled from the gradient, as in AdamW, instead of being an L2 penalty.
        warmup: The number of steps over which the learning rate rises linearly to its peak.
        cooldown: The final fraction of the steps, over which the learning rate falls linearly to zero.
        tolerance: The minimum relative decrease of a window's mean loss that counts as an improvement.
        patience: The number of consecutive windows without an improvement after which the cooldown starts early.
            None disables early stopping.
        gradient_accumulation_steps: The number of micro-batches into which each process splits its rows of a step.
            None uses Accelerate's setting, which is 1 by default.
        mixed_precision: `"bf16"` or `"no"`. None uses Accelerate's setting or, without one, bfloat16 on a device that
            supports it natively.
        logging_steps: The number of steps between two logs of the training metrics. None uses about 2% of
            `max_steps`, but from 5 to 100.
        eval_steps: The number of steps between two evaluations on the validation texts. None uses about 10% of
            `max_steps`, but at least 5. The last step is always evaluated.
        load_best_model_at_end: Whether training returns the weights with the lowest validation loss instead of the
            last ones. It has no effect without validation texts.

    Raises:
        InputError: A setting is out of range.
    """

    max_steps: int
    batch_size: int
    learning_rate: float
    window: int
    betas: tuple[float, float] = (0.9, 0.999)
    max_grad_norm: float | None = None
    weight_decay: float = 0.0
    decoupled: bool = False
    warmup: int = 2
    cooldown: float = 0.0
    tolerance: float = 1e-3
    patience: int | None = 3
    # A checkpoint's fingerprint includes the `repr` of this class. These fields may change when a run resumes.
    gradient_accumulation_steps: int | None = field(default=None, repr=False)
    mixed_precision: str | None = field(default=None, repr=False)
    logging_steps: int | None = field(default=None, repr=False)
    eval_steps: int | None = field(default=None, repr=False)
    load_best_model_at_end: bool = field(default=True, repr=False)

    def __post_init__(self) -> None:
        for name, minimum in _MINIMUM_VALUES.items():
            value = getattr(self, name)
            if not value >= minimum:  # also rejects NaN
                raise InputError(f"`{name}` must be at least {minimum}, got {value}.")
        validate_number("cooldown", self.cooldown, 0, 1, include_maximum=False)
        for beta in self.betas:
            validate_number("betas", beta, 0, 1, include_maximum=False)
        if self.max_grad_norm is not None:
            validate_number("max_grad_norm", self.max_grad_norm, 0, include_minimum=False)
        for name in ("patience", "gradient_accumulation_steps", "logging_steps", "eval_steps"):
            if (value := getattr(self, name)) is not None:
                validate_integer(name, value, 1)
        if self.mixed_precision not in (None, *MIXED_PRECISIONS):
            raise InputError(f"`mixed_precision` must be one of {MIXED_PRECISIONS}, got {self.mixed_precision!r}.")


class Schedule:
    """A warmup-stable-decay learning rate schedule whose decay starts early once the loss stops improving.

    Its state is a function of the recorded losses, so replaying them resumes it.

    Attributes:
        total_steps: The number of steps after which training ends. Early stopping lowers it.
        losses: The monitored loss of each completed step.
        logging_steps: The number of steps between two logs.
        eval_steps: The number of steps between two evaluations.
    """

    def __init__(self, settings: LoopSettings) -> None:
        self.settings = settings
        self.total_steps = settings.max_steps
        self.losses: list[float] = []
        default_logging_steps = min(_compute_interval(settings.max_steps, DEFAULT_LOG_COUNT), MAX_DEFAULT_LOGGING_STEPS)
        self.logging_steps = settings.logging_steps or default_logging_steps
        self.eval_steps = settings.eval_steps or _compute_interval(settings.max_steps, DEFAULT_EVALUATION_COUNT)
        self._best_mean_loss = math.inf
        self._stalled_window_count = 0

    @property
    def is_finished(self) -> bool:
        """Whether the last step has been recorded."""
        return len(self.losses) >= self.total_steps

    def is_due(self, interval: int) -> bool:
        """Return whether the last recorded step ends training or a multiple of `interval` steps."""
        return self.is_finished or len(self.losses) % interval == 0

    def get_next_steps(self) -> range:
        """Return the steps that can run before the host must read their losses."""
        start = len(self.losses)
        intervals = (HOST_SYNC_INTERVAL, self.settings.window, self.logging_steps, self.eval_steps)
        return range(start, min(self.total_steps, *((start // interval + 1) * interval for interval in intervals)))

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate of the 0-based `step`."""
        warmup_factor = (step + 1) / self.settings.warmup
        cooldown_factor = (self.total_steps - step) / max(1, self.settings.cooldown * self.total_steps)
        return self.settings.learning_rate * min(1, warmup_factor, cooldown_factor)

    def record_loss(self, loss: float) -> None:
        """Append the loss of the next step, and apply the early stopping rule at the end of a window."""
        settings = self.settings
        self.losses.append(loss)
        if len(self.losses) % settings.window != 0:
            return
        mean_loss = sum(self.losses[-settings.window :]) / settings.window
        if mean_loss + settings.tolerance * abs(mean_loss) < self._best_mean_loss:
            self._best_mean_loss, self._stalled_window_count = mean_loss, 0
        else:
            self._stalled_window_count += 1
        if self._stalled_window_count == settings.patience:
            self.total_steps = min(self.total_steps, round(len(self.losses) / (1 - settings.cooldown)))


def _compute_interval(step_count: int, event_count: int) -> int:
    """Return the smallest multiple of `HOST_SYNC_INTERVAL` that fits at most `event_count` times in `step_count`."""
    return HOST_SYNC_INTERVAL * max(1, math.ceil(step_count / (event_count * HOST_SYNC_INTERVAL)))
