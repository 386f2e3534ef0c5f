"""The training settings of the paper preset: the random tree, the KL warmup and the stepwise updates."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

from topicvae import TopicModel, TrainingCallback
from topicvae.models.ops_dcetm import SparseCounts

SMALL_SETTINGS = {"hidden_size": 16, "draws": 2, "mixed_precision": "no"}


def fit_model(texts, layer_sizes, callbacks=(), **settings):
    model = TopicModel(layer_sizes, preset="paper", device="cpu", settings=SMALL_SETTINGS | settings)
    return model.fit(texts, callbacks=callbacks)


class GradientRecorder(TrainingCallback):
    """Gives every forward pass the same noise, and records the gradients of each update by parameter name."""

    def on_step_begin(self, state):
        def reset_seed(*_):
            torch.manual_seed(0)

        def record_gradients(*_):
            parameters = state.model.named_parameters()
            self.updates.append({name: value.grad.clone() for name, value in parameters if value.grad is not None})

        self.updates = []
        self.hooks = (
            state.model.register_forward_pre_hook(reset_seed),
            register_optimizer_step_pre_hook(record_gradients),
        )

    def on_step_end(self, state):
        for hook in self.hooks:
            hook.remove()


def test_tree_start_keeps_the_top_topics_of_alpha_distinct(texts):
    def compute_topic_spread(tree_start):
        model = fit_model(texts, [32, 16, 8, 4], variant="alpha", max_steps=0, tree_start=tree_start)
        return torch.as_tensor(model.topic_word(-1)).log().std(dim=0).mean()

    assert compute_topic_spread(tree_start=False) < 1e-5
    assert compute_topic_spread(tree_start=True) > 1e-2


def test_word_dropout_changes_the_input_of_the_count_encoder_in_training_only(make_dcetm):
    reader = make_dcetm(word_dropout=0.25).encoder.reader
    torch.nn.init.ones_(reader.weight)
    counts = SparseCounts.from_dense(3 * torch.eye(30).repeat(100, 1))
    assert (reader(counts) == 3).all()
    features = reader.train()(counts)[:, 0]
    assert features.unique().tolist() == [0, 4]
    assert features.mean().item() == pytest.approx(3, abs=0.1)


def test_kl_warmup_scales_the_objective_but_not_the_reported_loss(texts):
    factors = []

    class FactorRecorder(TrainingCallback):
        def on_log(self, state, metrics):
            assert metrics["loss"] == pytest.approx(metrics["reconstruction"] + 2 * metrics["kl"])
            factors.append((metrics["objective"] - metrics["reconstruction"]) / metrics["kl"])

    fit_model(texts, [4, 2], [FactorRecorder()], max_steps=5, logging_steps=1, kl_warmup=0.8, kl_weight=2)
    assert factors == pytest.approx([0.5, 1, 1.5, 2, 2], abs=1e-3)


def test_stepwise_updates_run_from_the_top_down_and_sum_to_the_policy_gradient(texts):
    settings = {"max_steps": 1, "learning_rate": 0, "max_grad_norm": None}
    settings |= {"untied_embeddings": True, "learn_layer_weights": True}
    joint, stepwise = GradientRecorder(), GradientRecorder()
    fit_model(texts, [6, 4, 2], [joint], **settings)
    fit_model(texts, [6, 4, 2], [stepwise], stepwise_updates=True, **settings)

    *updates, last_update = stepwise.updates
    assert [{name.split(".")[0] for name in update} for update in updates] == [{"encoder"}, {"decoder"}] * 3
    assert list(last_update) == ["decoder.layer_logits"]
    # An upper topic's own embedding has a gradient only if the action value includes the topic's layer.
    has_gradient = [update["decoder.upper_embeddings.topics"].any(dim=1).tolist() for update in updates[1::2]]
    assert has_gradient == [[True] * 6, [True] * 4 + [False] * 2, [False] * 6]
    [expected] = joint.updates
    actual = {name: sum(update[name] for update in stepwise.updates if name in update) for name in expected}
    assert_close(actual, expected, rtol=1e-3, atol=1e-3)
