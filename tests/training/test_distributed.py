"""Training and assignment in two CPU processes, under torchrun and in `Dataset.map`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import distributed_worker
import pytest
import torch
from accelerate.commands.launch import launch_command_parser
from accelerate.utils import prepare_simple_launcher_cmd_env
from commands import run_cli
from datasets import Dataset, load_from_disk
from distributed_worker import RESUMED_SCENARIOS, SCENARIOS, run_scenario
from forked_processes import run_forked_python
from synthetic_corpora import make_hierarchical_corpus

from topicvae import TopicModel, assign, sharding


class Launch(NamedTuple):
    directory: Path
    process: subprocess.CompletedProcess
    results_by_rank: list[dict]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Run the worker in two processes, without the environment variables that tell Accelerate to use the CPU."""
    directory = tmp_path_factory.mktemp("launch")
    (directory / "texts.txt").write_text("\n".join(make_hierarchical_corpus(100)[0]))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    options += ["--start-method=fork", "--run-path"]  # the ranks inherit the imported modules
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE")}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    process = run_forked_python(
        "-m", "torch.distributed.run", *options, distributed_worker.__file__, directory, environment=environment
    )
    return Launch(directory, process, [torch.load(directory / f"{rank}.pt") for rank in range(2)])


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_ranks_train_on_disjoint_rows_and_keep_equal_weights(launch, scenario):
    first, second = (results[scenario]["nine steps"] for results in launch.results_by_rank)
    assert len(first["rows"]) == 9
    for first_rows, second_rows in zip(first["rows"], second["rows"], strict=True):
        assert first_rows
        assert set(first_rows).isdisjoint(second_rows)
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert first["losses"] == second["losses"]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_distributed_step_equals_single_process_step_on_the_whole_batch(launch, scenario):
    expected = run_scenario(scenario, 1, fix_noise=True)
    first, second = (results[scenario]["one step"] for results in launch.results_by_rank)
    assert sorted(first["rows"][0] + second["rows"][0]) == sorted(expected["rows"][0])
    assert first["losses"] == pytest.approx(expected["losses"], rel=1e-5)

    # In the paper's FET-LM, a BatchNorm over nearly identical inputs amplifies rounding errors.
    tolerance = 1e-3 if scenario == "fetlm paper" else 1e-5
    max_gradient = max(float(gradient.abs().max()) for gradient in expected["gradients"] if gradient.numel())
    torch.testing.assert_close(first["gradients"], expected["gradients"], rtol=1e-3, atol=tolerance * max_gradient)

    # Adam's first update is the sign of the gradient, which rounding decides where the gradient is zero.
    is_close = [
        first["weights"][key].isclose(weight, atol=1e-5).flatten() for key, weight in expected["weights"].items()
    ]
    assert torch.cat(is_close).float().mean() > 0.98


@pytest.mark.parametrize("scenario", RESUMED_SCENARIOS)
def test_all_ranks_resume_from_the_disk_of_rank_zero(launch, scenario):
    for results in launch.results_by_rank:
        resumed, uninterrupted = results[scenario]["resumed"], results[scenario]["nine steps"]
        assert len(resumed["rows"]) == 4
        torch.testing.assert_close(resumed["weights"], uninterrupted["weights"], rtol=0, atol=0)
    assert not list(launch.directory.glob("*rank 1"))


def test_accumulated_distributed_step_equals_the_step_without_accumulation(launch):
    for results in launch.results_by_rank:
        expected = results["dcetm default"]["one step"]["gradients"]
        max_gradient = max(float(gradient.abs().max()) for gradient in expected if gradient.numel())
        torch.testing.assert_close(results["accumulated"]["gradients"], expected, rtol=1e-3, atol=1e-5 * max_gradient)


def test_all_ranks_keep_the_same_best_weights_across_a_resume(launch):
    expected = launch.results_by_rank[0]["validated"]
    assert expected["best step"] < 5  # precedes the checkpoint
    for results in launch.results_by_rank:
        assert len(results["validated and resumed"]["rows"]) == 4
        for actual in (results["validated"], results["validated and resumed"]):
            assert actual["validation history"] == expected["validation history"]
            torch.testing.assert_close(actual["weights"], expected["weights"], rtol=0, atol=0)


def test_ranks_with_different_texts_are_rejected(launch):
    assert all("different texts" in results["error for different texts"] for results in launch.results_by_rank)


def test_ranks_with_different_rounding_errors_keep_equal_weights(launch):
    torch.testing.assert_close(*(results["different rounding"] for results in launch.results_by_rank), rtol=0, atol=0)


def test_is_main_process_identifies_rank_zero_without_side_effects(launch):
    assert [results["is main process"] for results in launch.results_by_rank] == [True, False]
    assert [results["changed state"] for results in launch.results_by_rank] == [[], []]


def test_only_rank_zero_writes_and_prints(launch):
    assert [path.name for path in launch.directory.glob("output*")] == ["output0"]
    assert sorted(path.name for path in launch.directory.glob("*[01].csv")) == ["assigned0.csv", "topics0.csv"]
    assert launch.process.stderr.count("Fitted 100 texts") == 1
    assert len(re.findall(r"^1\.0 \(", launch.process.stdout, re.MULTILINE)) == 1


def test_ranks_divide_the_rows_and_write_the_single_process_file(launch, tmp_path):
    directory = launch.directory
    first, second = (json.loads((directory / f"shard sizes {rank}.json").read_text()) for rank in range(2))
    assert sum(first + second) == 100
    assert min(first[:2] + second[:2]) > 0
    assert run_cli("assign", directory / "output0", directory / "texts.txt", "--out", tmp_path / "expected.csv") == 0
    assert (directory / "assigned0.csv").read_bytes() == (tmp_path / "expected.csv").read_bytes()


def test_a_killed_rank_gives_an_error_and_no_file(launch):
    assert "topicvae: Rank 0 lost its connection to another rank" in launch.process.stderr
    assert not list(launch.directory.glob("*incomplete*"))


@pytest.fixture
def dataset(texts, tmp_path, monkeypatch):
    """A dataset with a cache directory. Its first batch has no text, so every topic column of that batch is None."""
    monkeypatch.setattr(sharding, "MAP_BATCH_SIZE", 20)
    monkeypatch.setattr(os, "environ", os.environ)  # `Dataset.map` replaces it with a copy
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # which `Dataset.map` sets and does not restore
    Dataset.from_dict({"id": range(100), "review": [None] * 20 + texts[:80]}).save_to_disk(tmp_path)
    return load_from_disk(tmp_path)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_map_workers_give_the_single_process_columns_and_cache_them_by_model(topic_model, dataset, texts):
    model = deepcopy(topic_model)
    actual = sharding.assign_dataset(model, dataset, "review", num_proc=2)
    assert actual.to_dict() == dataset.to_dict() | assign(model, [""] * 20 + texts[:80])
    assert sharding.assign_dataset(model, dataset, "review", num_proc=2).cache_files == actual.cache_files
    model.rename(0, actual[20]["topic_0"], "Renamed")
    assert sharding.assign_dataset(model, dataset, "review", num_proc=2)[20]["topic_0_name"] == "Renamed"


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_killed_map_worker_gives_an_error_and_no_short_cache(topic_model, dataset, texts, monkeypatch):
    def kill_at_last_batch(model, batch, **options):
        if batch[-1:] == [texts[79]]:
            os.kill(os.getpid(), signal.SIGKILL)
        return assign(model, batch, **options)

    with monkeypatch.context() as patch:
        patch.setattr(sharding, "assign", kill_at_last_batch)
        with pytest.raises(RuntimeError, match="abruptly died"):
            sharding.assign_dataset(topic_model, dataset, "review", num_proc=2)
    assert sharding.assign_dataset(topic_model, dataset, "review", num_proc=2).to_dict()["id"] == list(range(100))


def test_fit_warns_if_accelerate_launch_started_only_one_cpu_process(texts, monkeypatch):
    arguments = "--cpu --num_processes 2 --num_machines 1 --mixed_precision no --dynamo_backend no script.py"
    _, environment = prepare_simple_launcher_cmd_env(launch_command_parser().parse_args(arguments.split()))
    for name in environment.keys() - os.environ.keys() - {"OMP_NUM_THREADS"}:
        monkeypatch.setenv(name, environment[name])
    with pytest.warns(UserWarning, match="torchrun"):
        TopicModel(3, settings={"max_steps": 1}).fit(texts)
