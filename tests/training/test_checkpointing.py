"""Interrupted runs resume to the weights of uninterrupted ones."""

import shutil
import signal
import sys
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from commands import run_cli
from fault_injection import SMALL_GENERATOR_SIZES, STEP_COUNT, Fault, run_training
from safetensors.torch import load_file
from synthetic_corpora import LAYER_SIZES, make_hierarchical_corpus, make_two_topic_corpus

from topicvae import Checkpoint, CheckpointError, InputError, TopicGenerator, TopicModel, TrainingCallback
from topicvae.training.trainer import build_parameter_groups

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

SAVE_CONTINUOUSLY = ("--checkpoint-seconds", "0")
CORPORA = {"dcetm": make_hierarchical_corpus(100)[0], "fetlm": make_two_topic_corpus(100)[0]}


class Job(NamedTuple):
    """A `topicvae train` command, and the weights file that it writes when it is not interrupted."""

    model_type: str
    data_path: Path
    expected_weights: bytes

    def run(self, output_directory, *options, **fault):
        return run_training(self.model_type, self.data_path, output_directory, *options, fault=Fault(**fault))

    def assert_killed(self, output_directory, *options, **fault):
        exit_code, output = self.run(output_directory, *options, **fault)
        assert exit_code == -signal.SIGKILL, output

    def assert_resumes(self, output_directory):
        exit_code, output = self.run(output_directory, "--resume")
        assert exit_code == 0, output
        assert (output_directory / "model.safetensors").read_bytes() == self.expected_weights
        assert not (output_directory / "checkpoint.safetensors").exists()


@pytest.fixture(scope="module", params=CORPORA)
def job(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    data_path = directory / "texts.txt"
    data_path.write_text("\n".join(CORPORA[request.param]))
    exit_code, output = run_training(request.param, data_path, directory / "uninterrupted")
    assert exit_code == 0, output
    return Job(request.param, data_path, (directory / "uninterrupted" / "model.safetensors").read_bytes())


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


def read_saved_step(directory):
    return len(load_file(directory / "checkpoint.safetensors")["losses"])


def test_repeatedly_killed_run_reaches_the_same_weights(job, output_directory):
    for step_count, expected_saved_step in [(7, 5), (3, 5), (13, 15)]:
        job.assert_killed(output_directory, "--resume", *SAVE_CONTINUOUSLY, after_steps=step_count)
        assert read_saved_step(output_directory) == expected_saved_step
    # Kill it before each file operation in turn, until one save has been written, flushed and renamed.
    for operation_number in range(2, 20):
        job.assert_killed(output_directory, "--resume", *SAVE_CONTINUOUSLY, at_file_operation=operation_number)
        if read_saved_step(output_directory) != 15:
            break
    assert read_saved_step(output_directory) > 15
    job.assert_resumes(output_directory)
    assert not list(output_directory.glob(".topicvae*"))


def test_run_killed_while_saving_the_model_resumes(job, tmp_path):
    initial_directory = tmp_path / "initial"
    job.assert_killed(initial_directory, *SAVE_CONTINUOUSLY, after_steps=STEP_COUNT - 1)
    for kill_count in count():
        output_directory = shutil.copytree(initial_directory, tmp_path / f"output{kill_count}")
        exit_code, _ = job.run(output_directory, "--resume", at_file_operation=2 + 37 * kill_count)
        if exit_code == 0:
            break
        job.assert_resumes(output_directory)
    assert kill_count > 1


def test_signal_saves_a_checkpoint(job, output_directory, capsys):
    signal_number = {"dcetm": signal.SIGINT, "fetlm": signal.SIGTERM}[job.model_type]
    exit_code, output = job.run(output_directory, after_steps=12, signal_number=signal_number)
    assert (exit_code, read_saved_step(output_directory)) == (130, 15)
    assert "Step 15 of" in output
    assert "--resume" in output
    assert run_cli("topics", output_directory) == 1
    assert run_cli("train", job.model_type, job.data_path, "--out", output_directory) == 1
    assert capsys.readouterr().err.count("--resume") == 2
    job.assert_resumes(output_directory)


def test_full_disk_leaves_the_previous_checkpoint_intact(job, output_directory):
    exit_code, output = job.run(output_directory, *SAVE_CONTINUOUSLY, after_steps=12, is_disk_full=True)
    assert (exit_code, read_saved_step(output_directory)) == (1, 10)
    assert "step 10 is intact. Free some disk space" in output
    assert "Traceback" not in output
    assert [path.name for path in output_directory.iterdir()] == ["checkpoint.safetensors"]
    job.assert_resumes(output_directory)


@pytest.mark.parametrize("change", [{"seed": 1}, {"settings": {"max_steps": 6}}, {"num_topics": 5}, "texts", "file"])
def test_mismatched_or_corrupt_checkpoint_is_rejected_and_kept(tmp_path, change):
    texts = CORPORA["dcetm"]
    parameters = {"num_topics": LAYER_SIZES, "settings": {"max_steps": 5}}
    checkpoint = Checkpoint(tmp_path, seconds=0)
    TopicModel(**parameters).fit(texts, checkpoint=checkpoint)
    if change == "file":
        checkpoint.path.write_bytes(checkpoint.path.read_bytes()[:-9])
    elif change == "texts":
        texts = texts[::-1]
    else:
        parameters |= change
    expected_content = checkpoint.path.read_bytes()
    with pytest.raises(CheckpointError, match=r"[Dd]elete it to start again"):
        TopicModel(**parameters).fit(texts, checkpoint=tmp_path)
    assert checkpoint.path.read_bytes() == expected_content


def test_checkpoint_with_other_trainable_parameters_is_rejected(tmp_path, monkeypatch):
    texts, model = CORPORA["dcetm"], TopicModel(LAYER_SIZES, settings={"max_steps": 5})
    model.fit(texts, checkpoint=Checkpoint(tmp_path, seconds=0))
    monkeypatch.setattr(
        "topicvae.estimators.topic_model.training.build_parameter_groups",
        lambda *arguments: build_parameter_groups(*arguments)[:-1],
    )
    with pytest.raises(CheckpointError, match=r"[Dd]elete it to start again"):
        model.fit(texts, checkpoint=tmp_path)


@pytest.mark.parametrize("seconds", [-1, float("nan"), "60"])
def test_invalid_interval_is_rejected(seconds):
    with pytest.raises(InputError, match="`seconds`"):
        Checkpoint("run", seconds=seconds)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("estimator_class", [TopicModel, TopicGenerator])
@pytest.mark.filterwarnings("ignore::topicvae.CollapsedLatentWarning")
def test_paper_preset_resumes_with_its_batch_norm_statistics(estimator_class, device, texts, tmp_path):
    checkpoint = Checkpoint(tmp_path, seconds=0)

    class CrashAfterFirstSave(TrainingCallback):
        def on_step_end(self, state):
            if checkpoint.path.exists():
                raise MemoryError

    settings = {"max_steps": 9} | (SMALL_GENERATOR_SIZES if estimator_class is TopicGenerator else {})

    def fit_estimator(**options):
        return estimator_class(4, preset="paper", device=device, settings=settings).fit(texts[:40], **options)

    with pytest.raises(MemoryError):
        fit_estimator(checkpoint=checkpoint, callbacks=[CrashAfterFirstSave()])
    uninterrupted, resumed = fit_estimator(), fit_estimator(checkpoint=tmp_path)
    assert resumed.losses_ == pytest.approx(uninterrupted.losses_, rel=0 if device == "cpu" else 0.01)
    if device == "cpu":
        torch.testing.assert_close(resumed.model_.state_dict(), uninterrupted.model_.state_dict(), rtol=0, atol=0)
