"""A training step must not synchronize the host with a GPU."""

import pytest
import torch
from synthetic_corpora import LAYER_SIZES
from torch.utils._python_dispatch import TorchDispatchMode

from topicvae import TopicGenerator, TopicModel, TrainingCallback
from topicvae.models.layers_topicvae import static_shapes
from topicvae.training.schedule import HOST_SYNC_INTERVAL

pytestmark = pytest.mark.filterwarnings("ignore::topicvae.CollapsedLatentWarning")

SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "is_nonzero",
    "masked_select",
    "nonzero",
}


def create_estimator(model_type, preset, device, **settings):
    settings["window"] = 1000  # the host also reads the losses at the end of a window
    if model_type == "dcetm":
        return TopicModel(LAYER_SIZES, seed_words=[["fine0w1"]], preset=preset, device=device, settings=settings)
    if preset == "default":
        settings["common_tokens"] = 16  # the two-level softmax, which the preset uses for large vocabularies
    return TopicGenerator(4, preset=preset, device=device, settings=settings)


class AsynchronousRegionCallback(TrainingCallback):
    """Calls `set_enabled(True)` after the first step of each sync interval, and `set_enabled(False)` after the last."""

    def __init__(self, set_enabled):
        self.set_enabled = set_enabled

    def on_step_end(self, state):
        self.set_enabled((state.step + 1) % HOST_SYNC_INTERVAL != 0)


class OperatorRecorder(TorchDispatchMode):
    """Records the names of the ATen operators that run while it is enabled."""

    def __init__(self):
        super().__init__()
        self.names = set()
        self.is_enabled = False

    def set_enabled(self, is_enabled):
        self.is_enabled = is_enabled

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if self.is_enabled:
            name = operator.overloadpacket.__name__
            indices = args[1] if name.startswith("index") and isinstance(args[1], list | tuple) else []
            has_boolean_index = any(getattr(index, "dtype", None) == torch.bool for index in indices)
            self.names.add("nonzero" if has_boolean_index else name)  # indexing with a mask calls `nonzero`
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("model_type", ["dcetm", "fetlm"])
def test_step_calls_no_synchronizing_operator(model_type, preset, texts):
    estimator = create_estimator(model_type, preset, "cpu", max_steps=2 * HOST_SYNC_INTERVAL, batch_size=4)
    with static_shapes(), OperatorRecorder() as recorder:
        estimator.fit(texts[:30], callbacks=[AsynchronousRegionCallback(recorder.set_enabled)])
    assert recorder.names & {"_fused_adam_", "_fused_adamw_"}
    assert not recorder.names & SYNCHRONIZING_OPERATORS


def test_static_shapes_give_the_same_loss_and_gradients(any_fetlm):
    input_ids = torch.tensor([[1, 5, 6, 7, 8], [1, 9, 0, 0, 0], [1, 4, 4, 0, 0]])

    def compute_loss_and_gradients():
        loss = any_fetlm(input_ids, input_ids > 0, labels=input_ids).loss
        return loss, torch.autograd.grad(loss, list(any_fetlm.parameters()), materialize_grads=True)

    expected = compute_loss_and_gradients()
    with static_shapes():
        torch.testing.assert_close(compute_loss_and_gradients(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("model_type", ["dcetm", "fetlm"])
def test_cuda_detects_no_synchronization_in_a_step(model_type, preset, texts):
    def forbid_synchronization(is_forbidden):
        torch.cuda.set_sync_debug_mode("error" if is_forbidden else "default")

    estimator = create_estimator(model_type, preset, "cuda", max_steps=4 * HOST_SYNC_INTERVAL)
    try:
        estimator.fit(texts, callbacks=[AsynchronousRegionCallback(forbid_synchronization)])
    finally:
        forbid_synchronization(False)
    assert len(estimator.losses_) == 4 * HOST_SYNC_INTERVAL
