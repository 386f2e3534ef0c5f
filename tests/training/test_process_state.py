"""A library call leaves the process as it found it."""

import platform
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
from accelerate import Accelerator
from forked_processes import FORKSERVER
from process_state import FailingCallback, measure_reserved_heap, run_library_calls, snapshot_accelerate_state
from torch.utils.data import DataLoader

from topicvae import TopicModel, TrainingCallback, is_main_process
from topicvae.training.runtime import fork_seeded_rng


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, FORKSERVER) as executor:
        return executor.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def library_call_results(tmp_path_factory):
    """The calls run in a new process, since an earlier test could have made the same changes already."""
    return run_in_new_process(run_library_calls, tmp_path_factory.mktemp("calls"))


@pytest.fixture
def fit_model(texts):
    def fit(*callbacks):
        return TopicModel(3, device="cpu", settings={"max_steps": 3}).fit(texts[:60], callbacks=callbacks)

    return fit


def test_library_calls_leave_process_state_unchanged(library_call_results):
    changes, _ = library_call_results
    assert {call: changed for call, changed in changes.items() if changed} == {}


def test_library_calls_leave_malloc_settings_unchanged(library_call_results):
    _, has_default_malloc_settings = library_call_results
    assert has_default_malloc_settings


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_reserved_heap_is_reused_within_the_block_and_released_afterward():
    faults_before, faults_within, released_fraction = run_in_new_process(measure_reserved_heap)
    assert faults_within < faults_before / 10
    assert released_fraction > 0.9


def test_existing_accelerator_keeps_its_state(fit_model):
    accelerator = Accelerator(gradient_accumulation_steps=8, mixed_precision="bf16", cpu=True)
    model, dataloader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(range(4)))
    observed_step_counts = []

    class Observer(TrainingCallback):
        def on_step_end(self, state):
            observed_step_counts.append(accelerator.gradient_accumulation_steps)

    for _ in dataloader:
        with accelerator.accumulate(model):
            expected_state = snapshot_accelerate_state()
            assert is_main_process()
            fit_model(Observer())
            with pytest.raises(ZeroDivisionError):
                fit_model(FailingCallback())
            assert snapshot_accelerate_state() == expected_state
            assert (accelerator.gradient_accumulation_steps, accelerator.mixed_precision) == (8, "bf16")
            assert not accelerator.sync_gradients
            assert accelerator.gradient_state.active_dataloader is dataloader
        break
    assert observed_step_counts == [8, 8, 8]


def test_result_is_independent_of_the_position_in_an_accumulation_cycle(fit_model):
    accelerator = Accelerator(gradient_accumulation_steps=8)
    expected = fit_model().model_.state_dict()
    with accelerator.accumulate():
        actual = fit_model().model_.state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_later_accelerator_can_choose_its_settings_and_prepare_the_model(fit_model):
    assert is_main_process()
    model = fit_model().model_
    accelerator = Accelerator(mixed_precision="bf16", cpu=True, gradient_accumulation_steps=4)
    assert (accelerator.mixed_precision, accelerator.gradient_accumulation_steps) == ("bf16", 4)
    original_forward = model.forward
    assert accelerator.prepare(model).forward != original_forward  # it is wrapped in autocast


def test_overlapping_fits_in_threads_restore_accelerate(fit_model):
    expected_state = snapshot_accelerate_state()
    first_started, second_started = threading.Event(), threading.Event()

    class Rendezvous(TrainingCallback):
        def __init__(self, started, wait):
            self.started, self.wait = started, wait

        def on_step_begin(self, state):
            self.started.set()
            assert self.wait(timeout=60)

    with ThreadPoolExecutor(2) as executor:  # the first fit starts first, and ends while the second is training
        first = executor.submit(fit_model, Rendezvous(first_started, second_started.wait))
        assert first_started.wait(timeout=60)
        second = executor.submit(fit_model, Rendezvous(second_started, first.result))
        assert len(second.result().losses_) == 3
    assert snapshot_accelerate_state() == expected_state


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_seeded_block_restores_cuda_random_states(device):
    torch.rand(1, device="cuda")
    expected = torch.cuda.get_rng_state_all()
    with fork_seeded_rng(123, torch.device(device)):
        torch.rand(1, device=device)
    torch.testing.assert_close(torch.cuda.get_rng_state_all(), expected)
