"""Evaluation on validation texts during training, and the choice of the best weights."""

import math

import numpy as np
import pytest
import torch
from accelerate.tracking import GeneralTracker
from distributed_worker import OVERFITTING_SETTINGS, SCENARIOS, run_scenario
from fault_injection import SMALL_GENERATOR_SIZES

from topicvae import Checkpoint, CheckpointError, InputError, TopicGenerator, TopicModel, TrainingCallback

pytestmark = pytest.mark.filterwarnings(
    "ignore::topicvae.CollapsedLatentWarning", "error::DeprecationWarning:topicvae", "error::FutureWarning"
)

DOCUMENTS = SCENARIOS["dcetm default"].texts
OVERFITTING_SCENARIOS = {
    "dcetm paper": {"learning_rate": 0.6, "hidden_size": 8, "embedding_size": 8, "cooldown": 0, "kl_warmup": 0},
    "fetlm default": OVERFITTING_SETTINGS,
}


class MetricsRecorder(TrainingCallback):
    def __init__(self):
        self.logs, self.evaluations = {}, {}

    def on_log(self, state, metrics):
        self.logs[state.step + 1] = metrics

    def on_evaluate(self, state, metrics):
        assert state.model.training
        self.evaluations[state.step + 1] = metrics


class MemoryTracker(GeneralTracker):
    name, requires_logging_directory, tracker = "memory", False, None

    def __init__(self):
        self.events = []

    def log(self, values, step=None):
        self.events.append((step, next(iter(values))))

    def finish(self):
        self.events.append("finish")


def create_estimator(estimator_class, **settings):
    if estimator_class is TopicModel:
        return TopicModel(4, embedding_model=None, device="cpu", settings={"max_steps": 5} | settings)
    return TopicGenerator(2, device="cpu", settings=SMALL_GENERATOR_SIZES | {"max_steps": 5} | settings)


@pytest.fixture(scope="module", params=OVERFITTING_SCENARIOS)
def run(request):
    """Return a function that trains for 9 steps, with a validation loss that is lowest before step 5."""
    settings = OVERFITTING_SCENARIOS[request.param] | {"max_steps": 9, "eval_steps": 2}
    return lambda **options: run_scenario(request.param, **settings | options)


@pytest.fixture(scope="module")
def validated_result(run):
    return run(validate=True)


def test_evaluation_changes_neither_the_random_state_nor_the_weights(run):
    expected, actual = run(), run(validate=True, load_best_model_at_end=False)
    assert actual["losses"] == expected["losses"]
    torch.testing.assert_close(actual["weights"], expected["weights"], rtol=0, atol=0)
    assert [record["step"] for record in actual["validation history"]] == [2, 4, 6, 8, 9]
    assert (expected["validation history"], expected["best step"]) == (None, None)


def test_training_ends_with_the_weights_of_the_lowest_validation_loss(run, validated_result):
    best_step = min(validated_result["validation history"], key=lambda record: record["loss"])["step"]
    assert validated_result["best step"] == best_step < 5
    # Without a cooldown, a shorter run has the same learning rates.
    shorter, longer = run(max_steps=best_step, cooldown=0), run(validate=True, cooldown=0)
    assert longer["best step"] == best_step
    torch.testing.assert_close(longer["weights"], shorter["weights"], rtol=0, atol=0)


def test_resumed_run_keeps_the_best_weights_from_before_the_interruption(run, validated_result, tmp_path):
    checkpoint = Checkpoint(tmp_path, seconds=0)
    with pytest.raises(MemoryError):
        run(validate=True, checkpoint=checkpoint, crash_step=6)
    with pytest.raises(CheckpointError, match="different texts"):
        run(checkpoint=checkpoint)
    resumed = run(validate=True, checkpoint=checkpoint, logging_steps=3)
    assert len(resumed["rows"]) == 4
    assert resumed["validation history"] == validated_result["validation history"]
    torch.testing.assert_close(resumed["weights"], validated_result["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("estimator_class", [TopicModel, TopicGenerator])
def test_callbacks_receive_the_metrics_and_the_history_is_saved(estimator_class, tmp_path):
    estimator, recorder = create_estimator(estimator_class, logging_steps=2, eval_steps=3), MetricsRecorder()
    estimator.fit(DOCUMENTS[:40], validation_texts=iter(["", *DOCUMENTS[40:50]]), callbacks=[recorder])
    assert list(recorder.logs) == [2, 4, 5]
    assert recorder.logs[4]["loss"] == pytest.approx(np.mean(estimator.losses_[2:4]))
    assert estimator.validation_history_ == [{"step": step} | recorder.evaluations[step] for step in (3, 5)]
    estimator.save_pretrained(tmp_path)
    loaded = estimator_class.from_pretrained(tmp_path)
    assert (loaded.validation_history_, loaded.best_step_) == (estimator.validation_history_, estimator.best_step_)


@pytest.mark.parametrize("estimator_class", [TopicModel, TopicGenerator])
def test_fit_reports_to_a_tracker_instance(estimator_class):
    tracker, estimator = MemoryTracker(), create_estimator(estimator_class, max_steps=1)
    estimator.fit(DOCUMENTS[:20], validation_texts=DOCUMENTS[20:24], report_to=tracker)
    assert tracker.events == [(1, "train/loss"), (1, "eval/loss"), "finish"]


def test_topic_model_validation_loss_equals_the_loss_of_the_fitted_model():
    model = create_estimator(TopicModel, half_tables=False, separate_twins=False, mixed_precision="no")
    [metrics] = model.fit(DOCUMENTS[:40], validation_texts=DOCUMENTS[40:50]).validation_history_
    output = model.model_(**model.tokenizer_(DOCUMENTS[40:50], padding=True, return_tensors="pt"), return_loss=True)
    assert metrics["loss"] == pytest.approx(output.loss.item(), rel=1e-5)


def test_generator_validation_perplexity_estimates_the_elbo_of_the_fitted_model():
    texts, generator = DOCUMENTS[40:100], create_estimator(TopicGenerator)
    [metrics] = generator.fit(DOCUMENTS[:40], validation_texts=texts).validation_history_
    scores = generator.perplexity(texts, samples=2)
    token_count = sum(map(len, generator.tokenizer_(texts).input_ids))  # BOS tokens in place of EOS tokens
    expected_nats = math.log(scores["elbo"]) * scores["words"]
    assert math.log(metrics["perplexity"]) * token_count == pytest.approx(expected_nats, rel=0.01)


def test_precomputed_embeddings_require_validation_embeddings():
    embeddings, model = np.random.default_rng(0).normal(size=(50, 6)), create_estimator(TopicModel)
    options = {"embeddings": embeddings[:40], "validation_texts": DOCUMENTS[40:50]}
    assert model.fit(DOCUMENTS[:40], validation_embeddings=embeddings[40:], **options).best_step_ == 5
    for validation_embeddings in (None, embeddings[41:], embeddings[40:, :3]):
        with pytest.raises(InputError, match="`validation_embeddings`"):
            model.fit(DOCUMENTS[:40], validation_embeddings=validation_embeddings, **options)


@pytest.mark.parametrize("estimator_class", [TopicModel, TopicGenerator])
@pytest.mark.parametrize(
    ("validation_texts", "message"),
    [
        ("a text", "`validation_texts` must be"),
        ([None], r"`validation_texts\[0\]`"),
        ([], "validation text"),
        ([""], "validation text"),
    ],
)
def test_invalid_validation_texts_are_rejected(estimator_class, validation_texts, message):
    with pytest.raises(InputError, match=message):
        create_estimator(estimator_class).fit(DOCUMENTS[:20], validation_texts=validation_texts)
