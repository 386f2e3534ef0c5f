"""The settings, validation texts, callbacks and trackers of the command line and the example scripts."""

import importlib.util
import json
import os
import runpy
import sys
from pathlib import Path

import pytest
from commands import run_cli
from fault_injection import SMALL_GENERATOR_SIZES
from forked_processes import run_forked_python

from topicvae import TopicGenerator, TopicModel, parse_settings

pytestmark = pytest.mark.filterwarnings(
    "ignore::topicvae.CollapsedLatentWarning", "error::DeprecationWarning:topicvae", "error::FutureWarning:topicvae"
)

EXAMPLES = Path(__file__).parents[2] / "examples"
ESTIMATOR_CLASSES = {"dcetm": TopicModel, "fetlm": TopicGenerator}
MODEL_SETTINGS = {"dcetm": {}, "fetlm": SMALL_GENERATOR_SIZES | {"passage_tokens": 16}}
CRASHING_CALLBACK = """
from topicvae import TrainingCallback

class Crash(TrainingCallback):
    def on_step_begin(self, state):
        if state.step == 6:
            raise MemoryError
"""
TRACKIO_SCRIPT = """
import json, sys
from topicvae_cli import main

assert main(sys.argv[2:]) == 0
from trackio.sqlite_storage import SQLiteStorage

[run] = SQLiteStorage.get_runs("topicvae")
with open(sys.argv[1], "w") as file:
    json.dump([SQLiteStorage.get_logs("topicvae", run), SQLiteStorage.get_run_config("topicvae", run)], file)
"""


@pytest.fixture
def workspace(texts, tmp_path, monkeypatch):
    (tmp_path / "train.txt").write_text("\n".join(texts[:40]))
    (tmp_path / "validation.txt").write_text("\n".join(texts[40:50]))
    (tmp_path / "crashing_callback.py").write_text(CRASHING_CALLBACK)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def build_arguments(model_type):
    arguments = "train.txt --out run --num-topics 2 --validation-data validation.txt --max-steps 7 --learning-rate 0.02"
    arguments += " --batch-size 8 --eval-steps 3 --logging-steps 5 --set betas=0.8,0.9 --set decoupled=false"
    arguments += "".join(f" --set {name}={value}" for name, value in MODEL_SETTINGS[model_type].items())
    return (arguments + (" --embedding-model none" if model_type == "dcetm" else "")).split()


def read_tensorboard_scalars(directory):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = event_accumulator.EventAccumulator(str(directory / "topicvae")).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def get_validation_losses(estimator):
    return {record["step"]: record["loss"] for record in estimator.validation_history_}


@pytest.mark.parametrize("model_type", ESTIMATOR_CLASSES)
@pytest.mark.parametrize("entry_point", ["cli", "example"])
def test_interrupted_run_resumes_with_its_settings_and_logs_to_tensorboard(
    entry_point, model_type, workspace, monkeypatch, caplog
):
    def train(*options):
        arguments = [*build_arguments(model_type), "--report-to", "tensorboard", "--checkpoint-seconds", "0", *options]
        if entry_point == "cli":
            assert run_cli("train", model_type, *arguments) == 0
        else:
            monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
            runpy.run_path(str(EXAMPLES / f"train_{model_type}.py"), run_name="__main__")

    pytest.importorskip("tensorboard")
    caplog.set_level("INFO", "topicvae")  # also restores the level that an example sets
    with pytest.raises(MemoryError):
        train("--callback", "crashing_callback:Crash")
    train("--resume")

    estimator = ESTIMATOR_CLASSES[model_type].from_pretrained("run")
    expected_settings = {"max_steps": 7, "learning_rate": 0.02, "batch_size": 8, "eval_steps": 3, "logging_steps": 5}
    expected_settings |= {"betas": [0.8, 0.9], "decoupled": False} | MODEL_SETTINGS[model_type]
    assert estimator.settings == expected_settings
    assert not Path("run/checkpoint.safetensors").exists()
    assert "Step 7/7 eval: loss=" in caplog.text

    interrupted, resumed = map(read_tensorboard_scalars, sorted(Path("run/runs").iterdir()))
    assert (list(interrupted["eval/loss"]), list(resumed["eval/loss"])) == ([3, 6], [6, 7])
    assert interrupted["eval/loss"] | resumed["eval/loss"] == pytest.approx(get_validation_losses(estimator))
    assert interrupted["train/loss"] == pytest.approx({5: sum(estimator.losses_[:5]) / 5})
    assert 0 < resumed["train/learning_rate"][7] < 0.02
    if entry_point == "example":
        assert json.loads(Path("run/all_results.json").read_text())["test_perplexity"] > 1


@pytest.mark.parametrize("model_type", ESTIMATOR_CLASSES)
def test_example_holds_out_every_copy_of_its_validation_and_test_texts(model_type, texts, workspace, monkeypatch):
    Path("train.txt").write_text("\n".join(texts[:40] * 2))
    monkeypatch.setattr(sys, "argv", ["train.py", "train.txt", "--held-out-fraction", "0.1"])
    example = runpy.run_path(str(EXAMPLES / f"train_{model_type}.py"))
    splits = example["load_splits"](example["parse_arguments"]())
    assert {name: len(split) for name, split in splits.items()} == {"train": 64, "validation": 4, "test": 4}
    assert sorted(text for split in splits.values() for text in set(split)) == sorted(texts[:40])


def test_trackio_stores_the_metrics_and_the_settings(workspace, tmp_path):
    if not importlib.util.find_spec("trackio"):
        pytest.skip("needs trackio")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRACKIO")}
    environment |= {"TRACKIO_DIR": str(tmp_path / "trackio"), "HF_HUB_OFFLINE": "1"}
    arguments = ["train", "dcetm", *build_arguments("dcetm"), "--report-to", "trackio"]
    process = run_forked_python("-c", TRACKIO_SCRIPT, "stored.json", *arguments, environment=environment)
    logs, config = json.loads(Path("stored.json").read_text())
    stored_losses = {record["step"]: record["eval/loss"] for record in logs if "eval/loss" in record}
    assert stored_losses == pytest.approx(get_validation_losses(TopicModel.from_pretrained("run")))
    assert (config["learning_rate"], config["hidden_size"]) == (0.02, 128)
    assert "trackio" not in process.stdout.lower()
    assert "Validation loss: lowest at step" in process.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--set learning_rte=1", "Did you mean learning_rate?"),
        ("--set max_steps", "'max_steps' is not of the form NAME=VALUE"),
        ("--set max_steps=1.5", "`max_steps` must be an integer, got 1.5"),
        ("--set decoupled=maybe", "`decoupled` must be true or false"),
        ("--set betas=0.9", "`betas` must be a pair of numbers"),
        ("--set max_grad_norm=off", "`max_grad_norm` must be a number or None"),
        ("--set max_steps=2 --max-steps 3", "--max-steps 3 contradicts --set max_steps"),
        ("--report-to tensorbord", "There is no tracker 'tensorbord'"),
        ("--report-to trackio", "pip install trackio"),
        ("--callback crashing_callback:Missing", "Cannot import --callback"),
        ("--callback json:loads", "is not a subclass"),
        ("--validation-data validation.txt --validation-split dev", "--validation-split"),
    ],
)
@pytest.mark.parametrize("model_type", ESTIMATOR_CLASSES)
def test_invalid_option_is_reported(model_type, options, message, workspace, monkeypatch, capsys):
    monkeypatch.setattr("accelerate.tracking.get_available_trackers", list)
    assert run_cli("train", model_type, "train.txt", "--out", "run", *options.split()) == 1
    assert message in capsys.readouterr().err


def test_settings_are_parsed_to_their_types():
    assignments = ["a=3", "b=1e-3", "c=True", "d=false", "e=none", "f=no", "g=0.9,0.99", "max-steps = 2", "h=x=y"]
    expected = {"a": 3, "b": 0.001, "c": True, "d": False, "e": None, "f": "no", "g": (0.9, 0.99), "max_steps": 2}
    assert repr(parse_settings(assignments)) == repr(expected | {"h": "x=y"})
