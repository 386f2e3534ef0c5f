"""Training scenarios that run in one process or under torchrun. As a script, it saves each rank's results."""

import json
import multiprocessing
import os
import random
import signal
import sys
import warnings
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from commands import run_cli
from fault_injection import SMALL_GENERATOR_SIZES
from process_state import StateRecorder
from synthetic_corpora import make_hierarchical_corpus, make_two_topic_corpus
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from topicvae import Checkpoint, InputError, TopicGenerator, TopicModel, TrainingCallback, is_main_process, sharding


class Scenario(NamedTuple):
    estimator_class: type
    num_topics: int | list[int]
    preset: str
    texts: list[str]
    settings: dict


DOCUMENTS = make_hierarchical_corpus(160)[0]
SENTENCES = [text for text in make_two_topic_corpus(600)[0] if text.startswith("We")][:160]  # all of one length
DCETM_SETTINGS = {"batch_size": 32, "window": 1 << 30, "draws": 1}  # `FixedNoiseMode` fixes single samples
FETLM_SETTINGS = {"batch_size": 16, "free_nats": 0.5, "kl_cycles": 0}
SCENARIOS = {
    "dcetm default": Scenario(TopicModel, [6, 3], "default", DOCUMENTS, DCETM_SETTINGS),
    "dcetm paper": Scenario(TopicModel, [6, 3], "paper", DOCUMENTS, DCETM_SETTINGS),
    "sawetm": Scenario(TopicModel, [6, 3], "paper", DOCUMENTS, DCETM_SETTINGS | {"skip_connections": False}),
    "fetlm default": Scenario(TopicGenerator, 2, "default", SENTENCES, FETLM_SETTINGS),
    "fetlm paper": Scenario(TopicGenerator, 2, "paper", SENTENCES, FETLM_SETTINGS | {"gumbel_temperature": 0.5}),
    "lstm vae": Scenario(TopicGenerator, 0, "default", SENTENCES, FETLM_SETTINGS | {"flow_layers": 0}),
}
OVERFITTING_SETTINGS = SMALL_GENERATOR_SIZES | {"learning_rate": 0.1, "warmup": 1, "discriminator_weight": 0}
CHUNK_SIZE = 2000  # characters, which gives each rank several shards
RESUMED_SCENARIOS = ["dcetm default", "fetlm default"]


class FixedNoiseMode(TorchFunctionMode):
    """Gives every row the same noise, so that a row's loss does not depend on the process that computes it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.nn.functional.dropout or function is torch._standard_gamma:  # noqa: SLF001
            return args[0] * 1
        if function in (torch.rand, torch.rand_like, torch.randn, torch.randn_like):
            return (0.5 + 0.4 * torch.arange(result.shape[-1]).sin()).to(result).expand_as(result).clone()
        return result


class FixedNoiseCallback(TrainingCallback):
    """Activates `FixedNoiseMode` during the steps, which leaves the initial weights random."""

    def __init__(self):
        self.exit_stack = ExitStack()

    def on_step_begin(self, state):
        self.exit_stack.enter_context(FixedNoiseMode())

    def on_step_end(self, state):
        self.exit_stack.close()


class RowRecorder(TrainingCallback):
    """Records the row indices of each step, and raises `MemoryError` at `crash_step`."""

    def __init__(self, crash_step):
        self.crash_step = crash_step
        self.row_indices = []

    def on_step_begin(self, state):
        if state.step == self.crash_step:
            raise MemoryError
        self.row_indices.append(state.row_indices.tolist())


def raise_on_deprecation():
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("error", category=category, module=r"topicvae|accelerate")


def make_validation_texts(scenario):
    """Return texts for several batches. Their words are shuffled, so their loss rises as the model fits the corpus."""
    words = " ".join(scenario.texts).split()
    rng = random.Random(0)
    return [" ".join(rng.choices(words, k=12)) for _ in range(300)]


def run_scenario(name, max_steps, *, fix_noise=False, checkpoint=None, crash_step=None, validate=False, **settings):
    """Fit in float32, and return the weights, each step's rows and loss, and the first step's gradients."""
    scenario = SCENARIOS[name]
    settings = scenario.settings | settings | {"max_steps": max_steps}
    estimator = scenario.estimator_class(scenario.num_topics, preset=scenario.preset, device="cpu", settings=settings)
    recorder = RowRecorder(crash_step)
    callbacks = [recorder, FixedNoiseCallback()] if fix_noise else [recorder]
    gradients = []

    def record_first_gradients(optimizer, *_):
        if not gradients:
            gradients.extend(weight.grad.clone() for group in optimizer.param_groups for weight in group["params"])

    capabilities = dict(torch.cpu.get_capabilities(), avx512_bf16=False)
    with (
        warnings.catch_warnings(action="ignore"),
        register_optimizer_step_pre_hook(record_first_gradients),
        patch.object(torch.cpu, "get_capabilities", return_value=capabilities),
    ):
        raise_on_deprecation()
        validation_texts = make_validation_texts(scenario) if validate else None
        estimator.fit(scenario.texts, validation_texts=validation_texts, checkpoint=checkpoint, callbacks=callbacks)
    return {
        "weights": estimator.model_.state_dict(),
        "rows": recorder.row_indices,
        "gradients": gradients,
        "losses": estimator.losses_,
        "validation history": estimator.validation_history_,
        "best step": estimator.best_step_,
    }


def fit_with_rounding_errors(rank):
    """Return the weights of a fit in which each rank has slightly different embeddings, as on another processor."""
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(len(DOCUMENTS), 8)) + 1e-5 * rank * rng.normal(size=(len(DOCUMENTS), 8))
    model = TopicModel([6, 3], device="cpu", settings={"max_steps": 2}).fit(DOCUMENTS, embeddings=embeddings)
    return model.model_.state_dict()


def run_commands(directory, rank):
    """Run commands with each rank's own output paths. Rank 1 is killed in the last one, at its second shard."""
    texts_path, model_directory = directory / "texts.txt", directory / f"output{rank}"
    assert run_cli("train", "dcetm", texts_path, "--out", model_directory, "--device=cpu", "--max-steps=3") == 0
    assert run_cli("topics", directory / "output0", "--out", directory / f"topics{rank}.csv") == 0
    with patch.object(sharding, "CHARACTER_CHUNK_SIZE", CHUNK_SIZE):
        with patch.object(sharding, "iter_paths", wraps=sharding.iter_paths) as iter_paths:
            assert run_cli("assign", model_directory, texts_path, "--out", directory / f"assigned{rank}.csv") == 0
        shard_sizes = [len(call.args[1]) for call in iter_paths.call_args_list]
        (directory / f"shard sizes {rank}.json").write_text(json.dumps(shard_sizes))

        original, shard_indices = sharding.iter_paths, count()

        def kill_at_second_shard(*arguments):
            if rank == 1 and next(shard_indices) == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments)

        with patch.object(sharding, "iter_paths", kill_at_second_shard):
            assert run_cli("assign", model_directory, texts_path, "--out", directory / "incomplete.csv") == 1


def main(directory):
    rank = int(os.environ["RANK"])
    recorder = StateRecorder()
    with recorder.watch("is_main_process"):
        results = {"is main process": is_main_process("cpu")}
    results["changed state"] = list(recorder.changes["is_main_process"])
    for name in SCENARIOS:
        results[name] = {"one step": run_scenario(name, 1, fix_noise=True), "nine steps": run_scenario(name, 9)}
    for name in RESUMED_SCENARIOS:
        checkpoint = Checkpoint(directory / f"{name} on the disk of rank {rank}", seconds=0)
        try:
            run_scenario(name, 9, checkpoint=checkpoint, crash_step=6)
        except MemoryError:
            results[name]["resumed"] = run_scenario(name, 9, checkpoint=checkpoint)
    results["accumulated"] = run_scenario("dcetm default", 1, fix_noise=True, gradient_accumulation_steps=4)
    validation = {"validate": True, "eval_steps": 2}
    results["validated"] = run_scenario("fetlm default", 9, **validation, **OVERFITTING_SETTINGS)
    validation |= {"checkpoint": Checkpoint(directory / f"validation on the disk of rank {rank}", seconds=0)}
    with suppress(MemoryError):
        run_scenario("fetlm default", 9, crash_step=6, **validation, **OVERFITTING_SETTINGS)
    results["validated and resumed"] = run_scenario("fetlm default", 9, **validation, **OVERFITTING_SETTINGS)
    try:
        TopicModel(3, device="cpu").fit(make_hierarchical_corpus(50, seed=rank)[0])
    except InputError as error:
        results["error for different texts"] = str(error)
    results["different rounding"] = fit_with_rounding_errors(rank)
    torch.save(results, directory / f"{rank}.pt")
    run_commands(directory, rank)


if __name__ == "__main__":
    # The rank runs in a child process. If torchrun saw rank 1 die, it would stop rank 0 before that reports the error.
    process = multiprocessing.get_context("fork").Process(target=main, args=[Path(sys.argv[1])])
    process.start()
    process.join()
    assert process.exitcode == (-signal.SIGKILL if os.environ["RANK"] == "1" else 0)
