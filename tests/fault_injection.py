"""Runs `topicvae train` in a child process, and injects a signal or a full disk at a chosen point."""

import os
import resource
import signal
import sys
from dataclasses import dataclass
from itertools import count

from commands import run_cli
from forked_processes import FORKSERVER
from torch.optim.optimizer import register_optimizer_step_post_hook

from topicvae.estimators.topic_generator.presets import PRESETS

STEP_COUNT = 23
SMALL_GENERATOR_SIZES = {"embedding_size": 16, "hidden_size": 16, "encoder_size": 8, "topic_hidden_size": 8}


@dataclass(frozen=True, kw_only=True)
class Fault:
    """What goes wrong in the child process, and when.

    Attributes:
        after_steps: The number of steps that the process runs before the fault.
        at_file_operation: The 1-based number of the operation on the output directory that the signal precedes.
        signal_number: The signal that the process sends to itself.
        is_disk_full: Whether writes fail from `after_steps` on, instead of a signal being sent.
    """

    after_steps: int | None = None
    at_file_operation: int | None = None
    signal_number: int = signal.SIGKILL
    is_disk_full: bool = False


def run_training(model_type, data_path, output_directory, *options, fault=None):
    """Run `topicvae train` in a child process, and return its exit code and its output."""
    log_path = output_directory.with_suffix(".log")
    arguments = ["train", model_type, data_path, "--out", output_directory, "--device", "cpu", "--num-topics", "4"]
    arguments += ["--max-steps", STEP_COUNT, *options]
    process = FORKSERVER.Process(
        target=_run_with_fault, args=(arguments, str(output_directory), log_path, fault or Fault())
    )
    process.start()
    process.join()
    return process.exitcode, log_path.read_text()


def _run_with_fault(arguments, output_directory, log_path, fault):
    sys.stderr = sys.stdout = log_path.open("w", buffering=1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    # Patching the preset leaves the topic model's settings, and so one command line serves both models.
    default_preset = PRESETS["default"]
    PRESETS["default"] = lambda passages: default_preset(passages) | SMALL_GENERATOR_SIZES
    step_counter, file_operation_counter = count(1), count(1)

    def inject_after_step(*_):
        if next(step_counter) != fault.after_steps:
            return
        if fault.is_disk_full:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        else:
            os.kill(os.getpid(), fault.signal_number)

    def inject_before_file_operation(event, event_arguments):
        is_file_operation = event in ("open", "os.rename", "os.remove") and output_directory in str(event_arguments[0])
        if is_file_operation and next(file_operation_counter) == fault.at_file_operation:
            os.kill(os.getpid(), fault.signal_number)

    register_optimizer_step_post_hook(inject_after_step)
    sys.addaudithook(inject_before_file_operation)
    sys.exit(run_cli(*arguments))
