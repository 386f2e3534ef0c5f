"""Measure the fraction of a training step that each kernel of dc-ETM saves, on a synthetic corpus.

Run it from the repository root:

    python -m benchmarks.kernels

Within one `TopicModel.fit`, the steps take turns: one with all kernels, then one without each kernel.
"""

import argparse
import statistics
import string
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import islice, product

import numpy as np

from topicvae import TopicModel
from topicvae.models.ops_dcetm import KERNEL_NAMES, disable_kernels
from topicvae.training.trainer import TrainingCallback, TrainingState

LAYER_SIZES = [256, 128, 64, 32, 16]
DOCUMENT_COUNT = 2048
DOCUMENT_LENGTH = 100
# The preset, the vocabulary size, and the number of timed steps for each variant.
CASES = [("default", 19_000, 8), ("paper", 19_000, 16), ("paper", 2_000, 48)]
VARIANTS = [None, *KERNEL_NAMES]  # The kernel that a step disables.


class KernelTimer(TrainingCallback):
    """Disable a different kernel in each step, and record the durations of the steps by disabled kernel."""

    def __init__(self) -> None:
        self.durations: dict[str | None, list[float]] = defaultdict(list)
        self.exit_stack = ExitStack()

    def on_step_begin(self, state: TrainingState) -> None:
        """Disable this step's kernel and start the timer."""
        round_index, position = divmod(state.step, len(VARIANTS))
        # A random order keeps one variant from always inheriting the memory state of another.
        self.disabled_kernel = VARIANTS[np.random.default_rng(round_index).permutation(len(VARIANTS))[position]]
        if self.disabled_kernel is not None:
            self.exit_stack.enter_context(disable_kernels(self.disabled_kernel))
        self.start_time = time.perf_counter()

    def on_step_end(self, state: TrainingState) -> None:
        """Record the duration, except in the first round, and enable the kernel again."""
        if state.step >= len(VARIANTS):
            self.durations[self.disabled_kernel].append(time.perf_counter() - self.start_time)
        self.exit_stack.close()


def make_corpus(vocab_size: int) -> tuple[list[str], list[str]]:
    """Return a vocabulary, and texts whose words follow Zipf's law."""
    vocabulary = ["".join(letters) for letters in islice(product(string.ascii_lowercase, repeat=4), vocab_size)]
    weights = 1 / np.arange(10, vocab_size + 10)
    documents = np.random.default_rng(0).choice(
        vocabulary, (DOCUMENT_COUNT, DOCUMENT_LENGTH), p=weights / weights.sum()
    )
    return vocabulary, [" ".join(words) for words in documents]


def measure_step_durations(preset: str, vocab_size: int, round_count: int) -> dict[str | None, float]:
    """Return the median duration of a step in seconds, by disabled kernel."""
    vocabulary, texts = make_corpus(vocab_size)
    step_count = (round_count + 1) * len(VARIANTS)
    settings = {"max_steps": step_count, "window": step_count}  # One window, so that training cannot stop early.
    model = TopicModel(
        LAYER_SIZES, preset=preset, vocabulary=vocabulary, device="cpu", progress=False, settings=settings
    )
    timer = KernelTimer()
    model.fit(texts, callbacks=[timer])
    return {kernel: statistics.median(durations) for kernel, durations in timer.durations.items()}


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=1, help="multiply the number of timed steps by this factor")
    return parser


def main() -> None:
    """Print a Markdown table. A saving is relative to the duration of a step without that kernel."""
    arguments = build_parser().parse_args()
    print("| preset | words | step (ms) |", " | ".join(f"`{name}`" for name in KERNEL_NAMES), "|")
    print("| --- " * (3 + len(KERNEL_NAMES)) + "|")
    for preset, vocab_size, round_count in CASES:
        durations = measure_step_durations(preset, vocab_size, round_count * arguments.repeats)
        savings = " | ".join(f"{1 - durations[None] / durations[name]:.0%}" for name in KERNEL_NAMES)
        print(f"| {preset} | {vocab_size:,} | {1000 * durations[None]:.0f} | {savings} |", flush=True)


if __name__ == "__main__":
    main()
