"""The training loop, its callbacks and its batches."""

import math
from itertools import islice, repeat

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from topicvae import Checkpoint, InputError, TopicGenerator, TopicModel, TrainingCallback, TrainingError
from topicvae.training.data import count_batches_per_epoch, iter_shuffled_batches, shard_batch
from topicvae.training.schedule import LoopSettings, Schedule
from topicvae.training.trainer import TrainingContext, TrainingTask, train_model

DEFAULT_SETTINGS = {"max_steps": 1000, "batch_size": 2, "learning_rate": 0.1, "window": 10}


def minimize(objective, context=None, **settings):
    """Minimize `objective` over one weight that starts at 0, and return the model and the losses."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)

    def compute_loss(model, row_indices, step):
        loss = objective(model.weight.sum())
        return loss, {"loss": loss}

    task = TrainingTask(
        parameter_groups=[(model.parameters(), 1.0)],
        batches=repeat(np.arange(2)),
        compute_loss=compute_loss,
        row_lengths=np.ones(2, np.int64),
    )
    loop_settings = LoopSettings(**DEFAULT_SETTINGS | settings)
    return model, train_model(model, task, loop_settings, context or TrainingContext(progress=False)).losses


class EventRecorder(TrainingCallback):
    """Records each call's name, its state, and the model's first weight at that time."""

    def __init__(self):
        self.events = []

    def record_event(self, name, state):
        self.events.append((name, state, next(state.model.parameters()).flatten()[0].item()))

    def on_step_begin(self, state):
        self.record_event("begin", state)

    def on_step_end(self, state):
        self.record_event("end", state)


def test_training_stops_early_at_the_minimum():
    model, losses = minimize(lambda x: (x - 3) ** 2 + 1, cooldown=0.5)
    assert model.weight.item() == pytest.approx(3, abs=0.01)
    assert len(losses) < 500
    assert not model.training


def test_training_runs_max_steps_without_early_stopping():
    assert len(minimize(lambda x: 0 * x + 1, max_steps=60, patience=None)[1]) == 60


def test_training_runs_max_steps_while_the_loss_decreases(capsys):
    _, losses = minimize(lambda x: 100 - x, TrainingContext(progress=True), max_steps=60)
    assert len(losses) == 60
    assert "60/60" in capsys.readouterr().err


def test_moments_of_a_weight_without_gradient_never_become_subnormal():
    gradients, moments = iter([1.0]), []

    def record_moments(optimizer, *_):
        moments.extend(state["exp_avg"].abs().item() for state in optimizer.state.values())

    with register_optimizer_step_post_hook(record_moments):
        minimize(lambda x: next(gradients, 0.0) * x, window=10_000)
    assert moments[-1] == 0 < moments[500]
    assert min(moment for moment in moments if moment) > torch.finfo(torch.float32).tiny


def test_gradient_clipping_matches_a_plain_torch_loop():
    def objective(x):
        return (8 * (x - 0.5)) ** 4 + 1

    expected = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.Adam([expected], betas=LoopSettings.betas)
    schedule = Schedule(LoopSettings(**DEFAULT_SETTINGS | {"max_steps": 9}))
    for step in range(9):
        optimizer.param_groups[0]["lr"] = schedule.get_learning_rate(step)
        optimizer.zero_grad()
        objective(expected).backward()
        torch.nn.utils.clip_grad_norm_([expected], 30.0)
        optimizer.step()

    clipped, _ = minimize(objective, max_steps=9, max_grad_norm=30.0)
    unclipped, _ = minimize(objective, max_steps=9)
    assert clipped.weight.item() == pytest.approx(expected.item(), abs=1e-5)
    assert unclipped.weight.item() != pytest.approx(expected.item(), abs=0.01)


def test_non_finite_loss_raises():
    with pytest.raises(TrainingError, match=r"loss is nan at step \d+.*learning_rate"):
        minimize(lambda x: (1 - x).log())


def test_non_finite_weights_after_the_last_step_raise():
    with pytest.raises(TrainingError, match="weights that are not finite"):
        minimize(lambda x: x.sqrt(), max_steps=1)


@pytest.mark.parametrize(("name", "value"), [("batch_size", 1), ("learning_rate", float("nan")), ("cooldown", 1)])
def test_setting_out_of_range_is_rejected(name, value):
    with pytest.raises(InputError, match=f"`{name}` must be .*, got {value}"):
        LoopSettings(**DEFAULT_SETTINGS | {name: value})


def test_callbacks_run_before_and_after_each_update():
    recorder = EventRecorder()
    model, _ = minimize(lambda x: -x, TrainingContext(callbacks=iter([TrainingCallback(), recorder])), max_steps=2)
    names, states, weights = zip(*recorder.events, strict=True)
    assert names == ("begin", "end", "begin", "end")
    assert [state.step for state in states] == [0, 0, 1, 1]
    assert all(state.model is model for state in states)
    assert 0 == weights[0] < weights[1] == weights[2] < weights[3] == model.weight.item()


def test_callbacks_of_a_resumed_run_continue_from_the_saved_step(tmp_path):
    class CrashingCallback(TrainingCallback):
        def on_step_begin(self, state):
            if state.step == 6:
                raise MemoryError

    checkpoint, recorder = Checkpoint(tmp_path, seconds=0), EventRecorder()
    with pytest.raises(MemoryError):
        minimize(lambda x: -x, TrainingContext(checkpoint=checkpoint, callbacks=[CrashingCallback()]), max_steps=8)
    minimize(lambda x: -x, TrainingContext(checkpoint=checkpoint, callbacks=[recorder]), max_steps=8)
    assert [state.step for name, state, _ in recorder.events if name == "begin"] == [5, 6, 7]


@pytest.mark.parametrize("estimator_class", [TopicModel, TopicGenerator])
@pytest.mark.filterwarnings("ignore::topicvae.CollapsedLatentWarning")
def test_fit_reports_rows_and_token_counts_without_changing_the_result(estimator_class):
    words = ["soup", "bread", "comet", "orbit", "cheese", "planet"]
    texts = [" ".join((words * 2)[index % 6 :][: 1 + index % 3]) for index in range(24)]
    estimator = estimator_class(2, device="cpu", settings={"max_steps": 3, "batch_size": 8})
    expected_losses = estimator.fit(["", *texts]).losses_
    recorder = EventRecorder()
    assert estimator.fit(["", *texts], callbacks=[recorder]).losses_ == expected_losses

    states = [state for name, state, _ in recorder.events if name == "end"]
    assert sorted(np.concatenate([state.row_indices for state in states])) == list(range(len(texts)))
    for state in states:
        assert state.model is estimator.model_
        assert state.row_lengths.tolist() == [len(texts[index].split()) for index in state.row_indices]


@pytest.mark.parametrize("estimator_class", [TopicModel, TopicGenerator])
@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (TrainingCallback(), "`callbacks` must be a list"),
        ("progress", "`callbacks` must be a list"),
        ([TrainingCallback], r"`callbacks\[0\]` must be a TrainingCallback instance"),
        ([TrainingCallback(), print], r"`callbacks\[1\]` must be a TrainingCallback instance"),
    ],
)
def test_invalid_callbacks_are_rejected(estimator_class, callbacks, message, texts):
    with pytest.raises(InputError, match=message):
        estimator_class(2).fit(texts, callbacks=callbacks)


@pytest.mark.parametrize(("row_count", "batch_size"), [(2, 200), (3, 2), (201, 200), (401, 200), (1025, 1024)])
def test_epoch_contains_each_row_once_and_no_batch_of_one(row_count, batch_size):
    batch_count = count_batches_per_epoch(row_count, batch_size)
    batches = list(islice(iter_shuffled_batches(row_count, batch_size, seed=0), batch_count))
    assert sorted(np.concatenate(batches)) == list(range(row_count))
    assert min(map(len, batches)) >= 2


@pytest.mark.parametrize(("batch_size", "num_processes"), [(20, 2), (21, 2), (2, 8), (10, 3)])
def test_shards_have_equal_sizes_and_cover_the_batch(batch_size, num_processes):
    shards = [shard_batch(np.arange(batch_size), index, num_processes) for index in range(num_processes)]
    assert set(np.concatenate(shards)) == set(range(batch_size))
    assert {len(shard) for shard in shards} == {math.ceil(batch_size / num_processes)}
