"""Snapshots of process-wide state, and a sequence of library calls that must leave it unchanged."""

import csv
import ctypes
import logging
import os
import platform
import random
import resource
import signal
import warnings
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from synthetic_corpora import make_two_topic_corpus

from topicvae import Checkpoint, TopicGenerator, TopicModel, TrainingCallback, is_main_process, read_table, score
from topicvae.training.runtime import reserve_heap

MIB = 1 << 20


class FailingCallback(TrainingCallback):
    def on_step_end(self, state):
        raise ZeroDivisionError


def snapshot_accelerate_state():
    """Return copies of the dictionaries behind Accelerate's singletons, which have no public accessor."""
    singletons = (PartialState, AcceleratorState, GradientState)
    return {singleton.__name__: repr(singleton._shared_state) for singleton in singletons}  # noqa: SLF001


def snapshot_process_state():
    loggers = [logging.root, *map(logging.getLogger, ("topicvae", "transformers", "accelerate", "huggingface_hub"))]
    return snapshot_accelerate_state() | {
        "torch random state": torch.get_rng_state().tolist(),
        "CUDA random states": [state.tolist() for state in torch.cuda.get_rng_state_all()],
        "NumPy random state": repr(np.random.get_state()),
        "Python random state": random.getstate(),
        "thread counts": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "autograd mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "precision": (
            torch.get_default_dtype(),
            torch.is_autocast_enabled("cpu"),
            torch.backends.cuda.matmul.fp32_precision,
        ),
        "warnings filters": list(warnings.filters),
        "signal handlers": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "environment": dict(os.environ),
        "csv field size limit": csv.field_size_limit(),
        "logging": [(logger.level, logger.propagate, logger.disabled, list(logger.handlers)) for logger in loggers],
    }


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


def count_mapped_allocations(size, allocation_count):
    """Make simultaneous allocations of `size` bytes, and return how many of them glibc served with mmap."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes, libc.mallinfo2.restype = ctypes.c_void_p, [ctypes.c_void_p], MallocInfo
    initial_count = libc.mallinfo2().hblks
    addresses = [libc.malloc(size) for _ in range(allocation_count)]
    mapped_count = libc.mallinfo2().hblks - initial_count
    for address in addresses:
        libc.free(address)
    return mapped_count


def has_default_malloc_settings():
    """Return whether glibc still maps large blocks and adapts its mmap threshold, which any `mallopt` call ends."""
    if platform.libc_ver()[0] != "glibc":
        return True
    count_mapped_allocations(30 * MIB, 32)  # freeing a mapped block raises an adaptive threshold to its size
    return count_mapped_allocations(29 * MIB, 32) == 0 and count_mapped_allocations(1024 * MIB, 1) == 1


def measure_reserved_heap(size=200 * MIB):
    """Allocate temporary tensors of `size` bytes before and within `reserve_heap`.

    Returns:
        The page faults of one tensor before and within the block, and the fraction of its size that stops being
        resident when the block ends. Page faults would not show the release: an unrelated allocation above the region
        keeps it in the heap as a gap, whose pages are returned to the kernel but can be reused later.
    """

    def count_page_faults():
        for _ in range(3):
            torch.ones(size, dtype=torch.uint8)
        initial_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(size, dtype=torch.uint8)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_count

    def get_resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    faults_before = count_page_faults()
    with reserve_heap(5 * size):
        faults_within = count_page_faults()
        resident_bytes = get_resident_bytes()
    return faults_before, faults_within, (resident_bytes - get_resident_bytes()) / size


class StateRecorder:
    """Records which parts of the process-wide state each call changes."""

    def __init__(self):
        self.changes = {}

    @contextmanager
    def watch(self, name):
        before = snapshot_process_state()
        yield
        after = snapshot_process_state()
        self.changes[name] = {key: (before[key], after[key]) for key in before if before[key] != after[key]}


def run_library_calls(directory):
    """Call the library in a process that has not used it yet, and return a description of each call's changes."""
    texts, labels = make_two_topic_corpus(60)
    (directory / "texts.csv").write_text("text\n" + "\n".join(f'"{text}"' for text in texts))
    csv.field_size_limit(54_321)
    warnings.simplefilter("ignore")
    recorder = StateRecorder()
    watch = recorder.watch

    with watch("is_main_process"):
        is_main_process()
    with watch("read_table"):
        read_table(directory / "texts.csv").texts()
    for estimator_class in (TopicModel, TopicGenerator):
        name = estimator_class.__name__
        create_estimator = partial(estimator_class, 2, settings={"max_steps": 2})
        with watch(f"{name}.fit that fails"), suppress(ZeroDivisionError):
            create_estimator().fit(texts, checkpoint=directory / name, callbacks=[FailingCallback()])
        with watch(f"{name}.fit"):
            estimator = create_estimator().fit(texts, checkpoint=Checkpoint(directory / name, seconds=0))
        with watch(f"{name}.transform"):
            estimator.transform(texts)
        with watch(f"{name}.save_pretrained"):
            estimator.save_pretrained(directory / name)
        with watch(f"{name}.from_pretrained"):
            estimator = estimator_class.from_pretrained(directory / name)
        with watch(f"score({name})"):
            score(estimator, texts, labels, samples=2)
        if estimator_class is TopicModel:
            with watch("TopicModel.partial_fit"):
                estimator.partial_fit(texts)
        else:
            with watch("TopicGenerator.generate"):
                estimator.generate(n=20, seed=0)
            with watch("TopicGenerator.perplexity"):
                estimator.perplexity(texts[:4])

    changes = {
        name: {key: _describe_change(*values) for key, values in changed.items()}
        for name, changed in recorder.changes.items()
    }
    return changes, has_default_malloc_settings()


def _describe_change(before, after):
    if isinstance(before, dict):
        return repr([key for key in before | after if before.get(key) != after.get(key)])
    if isinstance(before, list):
        return repr([item for item in after if item not in before])[:500]
    return f"{before!r:.200} -> {after!r:.200}"
