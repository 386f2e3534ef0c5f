"""Each setting of Accelerate is honored, or refused by name."""

import os

import pytest
import torch
from accelerate import Accelerator
from accelerate.commands.launch import launch_command_parser
from accelerate.utils import prepare_simple_launcher_cmd_env
from distributed_worker import SENTENCES, run_scenario
from fault_injection import SMALL_GENERATOR_SIZES

from topicvae import DcEtmModel, FetLmModel, InputError, TopicGenerator, TopicModel, TrainingCallback

pytestmark = pytest.mark.filterwarnings(
    "ignore::topicvae.CollapsedLatentWarning", "error::DeprecationWarning:topicvae", "error::FutureWarning"
)

ROW_MEAN_SETTINGS = SMALL_GENERATOR_SIZES | {"free_nats": 0, "information_weight": 0, "sampled_tokens": 0}


def record_forward_calls(estimator_class=TopicModel, **settings):
    """Train for one step, and return the row count and the autocast dtype, or None, of each forward pass."""
    calls = []

    def record_call(module, arguments, keywords):
        if isinstance(module, DcEtmModel | FetLmModel):
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
            calls.append((len(arguments[0] if arguments else keywords["counts"]), dtype))

    if estimator_class is TopicModel:
        estimator = TopicModel(2, embedding_model=None)
    else:
        estimator, settings = TopicGenerator(2), SMALL_GENERATOR_SIZES | settings
    estimator.set_params(device="cpu", settings={"max_steps": 1, "batch_size": 10} | settings)

    class Hook(TrainingCallback):
        def on_step_begin(self, state):
            self.handle = state.model.register_forward_pre_hook(record_call, with_kwargs=True)

        def on_step_end(self, state):
            self.handle.remove()

    estimator.fit(SENTENCES[:20], callbacks=[Hook()])
    return calls


def set_launcher_environment(monkeypatch, mixed_precision):
    arguments = f"--cpu --num_processes 1 --num_machines 1 --dynamo_backend no --mixed_precision {mixed_precision} x.py"
    _, environment = prepare_simple_launcher_cmd_env(launch_command_parser().parse_args(arguments.split()))
    for name in environment.keys() - os.environ.keys() - {"OMP_NUM_THREADS"}:
        monkeypatch.setenv(name, environment[name])


def set_native_bfloat16(monkeypatch, is_native):
    capabilities = dict(torch.cpu.get_capabilities(), avx512_bf16=is_native)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)


def compute_gradient_error(scenario, **settings):
    """Return the relative errors of the gradient and the loss of four micro-batches against their joined batch."""
    joined, accumulated = (
        run_scenario(scenario, 1, fix_noise=True, gradient_accumulation_steps=count, **settings) for count in (1, 4)
    )
    assert accumulated["rows"] == joined["rows"]
    expected, actual = (torch.nn.utils.parameters_to_vector(run["gradients"]) for run in (joined, accumulated))
    return float((actual - expected).norm() / expected.norm()), accumulated["losses"][0] / joined["losses"][0] - 1


@pytest.mark.parametrize("estimator_class", [TopicModel, TopicGenerator])
def test_launcher_enables_bfloat16_on_any_processor(estimator_class, monkeypatch):
    set_native_bfloat16(monkeypatch, False)
    set_launcher_environment(monkeypatch, "bf16")
    assert record_forward_calls(estimator_class) == [(10, torch.bfloat16)]


@pytest.mark.parametrize("source", ["launcher", "accelerator", "setting"])
def test_mixed_precision_no_disables_native_bfloat16(source, monkeypatch):
    set_native_bfloat16(monkeypatch, True)
    assert record_forward_calls() == [(10, torch.bfloat16)]
    if source == "launcher":
        set_launcher_environment(monkeypatch, "no")
    else:
        Accelerator(cpu=True, mixed_precision="no" if source == "accelerator" else "bf16")
    assert record_forward_calls(mixed_precision="no" if source == "setting" else None) == [(10, None)]


@pytest.mark.parametrize("source", ["environment", "accelerator", "setting"])
def test_gradient_accumulation_splits_each_batch(source, monkeypatch):
    if source == "accelerator":
        Accelerator(cpu=True, gradient_accumulation_steps=4)
    else:
        monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4" if source == "environment" else "2")
    calls = record_forward_calls(gradient_accumulation_steps=4 if source == "setting" else None)
    assert [row_count for row_count, _ in calls] == [3, 3, 2, 2]


def test_generator_trains_on_micro_batches_of_one_row():
    calls = record_forward_calls(TopicGenerator, batch_size=2, gradient_accumulation_steps=4)
    assert [row_count for row_count, _ in calls] == [1, 1]


@pytest.mark.parametrize(("scenario", "settings"), [("dcetm default", {}), ("lstm vae", ROW_MEAN_SETTINGS)])
def test_four_unequal_micro_batches_match_their_joined_batch(scenario, settings):
    gradient_error, loss_error = compute_gradient_error(scenario, batch_size=10, **settings)
    assert gradient_error < 1e-5
    assert abs(loss_error) < 1e-5


@pytest.mark.parametrize(
    ("scenario", "settings"), [("dcetm paper", {}), ("lstm vae", ROW_MEAN_SETTINGS | {"information_weight": 10})]
)
def test_batch_statistics_are_computed_within_each_micro_batch(scenario, settings):
    gradient_error, _ = compute_gradient_error(scenario, batch_size=10, **settings)
    assert gradient_error > 1e-3


@pytest.mark.parametrize("estimator_class", [TopicModel, TopicGenerator])
@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("ACCELERATE_USE_FSDP", "true", "with FSDP"),
        ("ACCELERATE_USE_DEEPSPEED", "true", "with DeepSpeed"),
        ("ACCELERATE_USE_MEGATRON_LM", "true", "with Megatron-LM"),
        ("ACCELERATE_USE_PARALLELISM_CONFIG", "true", "with a parallelism config"),
        ("ACCELERATE_MIXED_PRECISION", "fp16", "`mixed_precision` is fp16"),
        ("ACCELERATE_MIXED_PRECISION", "fp8", "`mixed_precision` is fp8"),
        ("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR", "`dynamo_backend` is inductor"),
        ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "auto", "ACCUMULATION_STEPS must be a positive integer"),
    ],
)
def test_unsupported_launcher_setting_is_refused_by_name(estimator_class, variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=message):
        estimator_class(2).fit(SENTENCES)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mixed_precision": "fp16"}, "is fp16"), ({"dynamo_backend": "eager"}, "`dynamo_backend` is eager")],
)
def test_unsupported_accelerator_setting_is_refused_by_name(options, message):
    Accelerator(cpu=True, **options)
    with pytest.raises(InputError, match=message):
        TopicModel(2).fit(SENTENCES)
