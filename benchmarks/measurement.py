"""This module measures time and memory. It reads /proc, so it requires Linux."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch

from topicvae import TrainingCallback, TrainingState

MATMUL_SIZE = 2048
MATMUL_REPEATS = 10
MEMORY_POLL_SECONDS = 0.05


class ThroughputCallback(TrainingCallback):
    """Measures the duration and the size of the training steps after a warm-up.

    Args:
        warmup_steps: The number of initial steps to exclude, at least 1.
        max_steps: The length of the run. A GPU is synchronized only after the warm-up and after the last step.

    Attributes:
        seconds: The total duration of the measured steps.
        step_count: The number of measured steps.
        row_count: The number of documents or passages in those steps.
        token_count: The number of tokens in those steps.
    """

    def __init__(self, warmup_steps: int, max_steps: int) -> None:
        self.warmup_steps = warmup_steps
        self.max_steps = max_steps
        self.seconds = 0.0
        self.step_count = self.row_count = self.token_count = 0
        self._start_time = 0.0

    def on_step_end(self, state: TrainingState) -> None:
        """Start the timer at the end of the warm-up, and accumulate each later step."""
        completed_steps = state.step + 1
        if completed_steps in (self.warmup_steps, self.max_steps):
            synchronize_device()
        if completed_steps == self.warmup_steps:
            self._start_time = time.perf_counter()
        elif completed_steps > self.warmup_steps:
            self.seconds = time.perf_counter() - self._start_time
            self.step_count += 1
            self.row_count += len(state.row_indices)
            self.token_count += int(state.row_lengths.sum())


def synchronize_device() -> None:
    """Wait for the queued CUDA kernels, if CUDA is in use."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def time_call[T](function: Callable[..., T], *args: object, **kwargs: object) -> tuple[T, float]:
    """Call `function`, and return its result and its duration in seconds."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    synchronize_device()
    return result, time.perf_counter() - start


def profile_call[T](function: Callable[..., T], *args: object, **kwargs: object) -> tuple[T, dict[str, float]]:
    """Call `function`, and return its result with its "seconds" and the process's "peak_gb" during the call."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident set size
    result, seconds = time_call(function, *args, **kwargs)
    return result, {"seconds": seconds, "peak_gb": read_memory_gb()}


def profile_python(
    arguments: Sequence[object],
    directory: str | Path | None = None,
    *,
    input_text: str = "",
    source: Path | None = None,
    python: str | Path = sys.executable,
) -> tuple[str, dict[str, float]]:
    """Run an interpreter in a new process.

    Args:
        arguments: The interpreter's arguments.
        directory: The working directory.
        input_text: The content of standard input.
        source: A directory from which to import topicvae instead of the installed version.
        python: The interpreter.

    Returns:
        The standard output, and the "seconds", "peak_gb" and "anonymous_gb", which excludes memory-mapped files.

    Raises:
        subprocess.CalledProcessError: If the process fails.
    """
    command = [str(python), "-P", *map(str, arguments)]
    environment = None if source is None else os.environ | {"PYTHONPATH": str(source)}
    peak_gb = anonymous_gb = 0.0
    with TemporaryFile("w+", encoding="utf-8") as stdin, TemporaryFile("w+", encoding="utf-8") as stdout:
        stdin.write(input_text)
        stdin.seek(0)
        start = time.perf_counter()
        with subprocess.Popen(command, cwd=directory, env=environment, stdin=stdin, stdout=stdout) as process:
            while process.returncode is None:
                peak_gb = max(peak_gb, read_memory_gb("VmHWM", process.pid))
                anonymous_gb = max(anonymous_gb, read_memory_gb("RssAnon", process.pid))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(MEMORY_POLL_SECONDS)
        seconds = time.perf_counter() - start
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        stdout.seek(0)
        return stdout.read(), {"seconds": seconds, "peak_gb": peak_gb, "anonymous_gb": anonymous_gb}


def run_script(file_name: str, request: Mapping[str, Any], **options: Any) -> Any:
    """Send a JSON `request` to a script in this directory, and return its response. See `profile_python`."""
    input_text = json.dumps(request, default=os.fspath)
    return json.loads(profile_python([Path(__file__).with_name(file_name)], input_text=input_text, **options)[0])


def measure_throughput(process_batch: Callable[[], int], min_seconds: float) -> float:
    """Return items per second, where `process_batch` returns its item count. The first call is a warm-up."""
    process_batch()
    item_count, seconds = 0, 0.0
    while seconds < min_seconds:
        batch_item_count, batch_seconds = time_call(process_batch)
        item_count += batch_item_count
        seconds += batch_seconds
    return item_count / seconds


def measure_cpu_gflops() -> float:
    """Measure the GFLOPS of a 2048 x 2048 float32 matrix product on the CPU."""
    matrix = torch.randn(MATMUL_SIZE, MATMUL_SIZE)
    torch.mm(matrix, matrix)  # warm-up
    seconds = sum(time_call(torch.mm, matrix, matrix)[1] for _ in range(MATMUL_REPEATS))
    return MATMUL_REPEATS * 2 * MATMUL_SIZE**3 / seconds / 1e9


def read_memory_gb(field: str = "VmHWM", process_id: int | str = "self") -> float:
    """Read a field of a process's status in GiB, by default its peak resident set size. An exited process has 0."""
    match = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{process_id}/status").read_text())
    return int(match[1]) / 2**20 if match else 0.0


def describe_hardware() -> str:
    """Name the GPU if this process has used one, and otherwise the processor."""
    if torch.cuda.is_initialized():
        return torch.cuda.get_device_name()
    cpu_info = Path("/proc/cpuinfo").read_text()
    model_name = re.search(r"model name\s*: (.+)", cpu_info)
    instruction_set = "AVX-512 BF16" if "avx512_bf16" in cpu_info else torch.backends.cpu.get_cpu_capability()
    core_count = len(os.sched_getaffinity(0))
    cores = "1 core" if core_count == 1 else f"{core_count} cores"
    return f"{model_name[1] if model_name else 'CPU'} ({cores}, {instruction_set})"
