"""The cached topic matrices of dc-ETM always match its current weights and config."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from topicvae.models.layers_topicvae import MIN_SKETCHED_ELEMENTS, WeightCache

INPUT_IDS = torch.tensor([[1, 5, 6, 7, 5, 9], [0, 0, 1, 8, 9, 4]])


@pytest.fixture
def model(make_dcetm):
    return make_dcetm(encoder="lsa", biases=True, refine_steps=3, branch_weight=0.1, rarity_power=0.3)


def edit_one_element(model):
    model.decoder.word_embeddings.data[17, 3] += 1


def edit_through_numpy(model):
    model.decoder.link_biases[1].detach().numpy()[2, 1] += 1


def swap_two_rows(model):
    model.decoder.word_embeddings.data[[3, 11]] = model.decoder.word_embeddings.data[[11, 3]]


def edit_prevalence(model):
    model.topic_shares.data[-1] = 0


def run_fused_optimizer_step(model):
    model.decoder.word_bias.grad = torch.randn_like(model.decoder.word_bias)
    torch.optim.Adam([model.decoder.word_bias], 1.0, fused=True).step()


def load_other_weights(model):
    model.load_state_dict({name: value.flip(0) if value.dim() else value for name, value in model.state_dict().items()})


def convert_to_bfloat16(model):
    model.bfloat16()


def convert_to_float64(model):
    model.double()


def change_word_floor(model):
    model.config.word_floor = 0.2


def change_variant(model):
    model.config.variant = "alpha"


def disable_skip_connections(model):
    model.config.skip_connections = False


def overwrite_cached_matrix(model):
    model.get_topic_matrices().topic_word_matrices[1].T[0].zero_()


@pytest.mark.parametrize("gradient_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "modify",
    [
        edit_one_element,
        edit_through_numpy,
        swap_two_rows,
        edit_prevalence,
        run_fused_optimizer_step,
        load_other_weights,
        convert_to_bfloat16,
        convert_to_float64,
        change_word_floor,
        change_variant,
        disable_skip_connections,
        overwrite_cached_matrix,
    ],
)
def test_modification_invalidates_the_cache(model, modify, gradient_mode):
    with gradient_mode():
        original = model.get_topic_matrices()
        assert model.get_topic_matrices() is original
    with torch.no_grad():
        modify(model)
    with gradient_mode():
        updated = model.get_topic_matrices()
        assert updated is not original
        assert model.get_topic_matrices() is updated
        proportions = model(INPUT_IDS).pooler_output
    assert_close(vars(updated), vars(model.get_topic_matrices()))  # With gradients enabled, nothing is cached.
    assert_close(proportions, model(INPUT_IDS, return_loss=True).pooler_output)


@torch.no_grad()
def test_editing_output_tables_does_not_affect_the_cache(model):
    expected = model(INPUT_IDS).pooler_output
    model(INPUT_IDS, return_loss=True).tables[0].data.zero_()
    assert model(INPUT_IDS).pooler_output.equal(expected)


@torch.inference_mode()
def test_model_created_in_inference_mode_is_cached(make_dcetm):
    model = make_dcetm(biases=True)
    original = model.get_topic_matrices()
    assert model.get_topic_matrices() is original
    edit_one_element(model)
    assert not model.get_topic_matrices().topic_word_matrices[0].equal(original.topic_word_matrices[0])


def test_cache_filled_in_inference_mode_supports_a_later_backward_pass(model):
    with torch.inference_mode():
        model(INPUT_IDS)
    with torch.no_grad():
        matrix = model.get_topic_matrices().topic_word_matrices[0]
    (torch.ones(2, 30, requires_grad=True) @ matrix).sum().backward()


@pytest.mark.gpu
@torch.no_grad()
def test_moving_to_another_device_invalidates_the_cache(model):
    model.get_topic_matrices()
    assert model.cuda().get_topic_matrices().topic_word_matrices[0].is_cuda


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_duplicated_cache_is_empty(duplicate):
    cache, weights = WeightCache(), [torch.ones(3)]
    cache.get_or_compute(weights, lambda: "original")
    assert duplicate(cache).get_or_compute(weights, lambda: "recomputed") == "recomputed"
    assert cache.get_or_compute(weights, lambda: "recomputed") == "original"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.uint8])
@pytest.mark.parametrize("index", [slice(0, 8), slice(0, 7), slice(1, 9), slice(0, 9, 2)])
def test_weight_cache_detects_an_edit_in_any_memory_layout(dtype, index):
    cache, weight = WeightCache(), torch.ones(9, dtype=dtype)[index]
    original = cache.get_or_compute([weight], object)
    assert cache.get_or_compute([weight], object) is original
    weight.data[-1] = 2
    assert cache.get_or_compute([weight], object) is not original


@pytest.mark.parametrize(
    "modify",
    [
        lambda data: data[0, 0].add_(1e-5),
        lambda data: data[-1, -1].add_(1e-5),
        lambda data: data.neg_(),
        lambda data: data.index_copy_(0, torch.tensor([4, 6]), data[[6, 4]]),
        lambda data: data.index_copy_(1, torch.tensor([0, 2]), data[:, [2, 0]]),
    ],
)
def test_weight_cache_detects_an_edit_of_a_sketched_matrix(modify):
    cache, weight = WeightCache(), torch.randn(1001, 100)
    assert weight.numel() >= MIN_SKETCHED_ELEMENTS
    original = cache.get_or_compute([weight], object)
    assert cache.get_or_compute([weight], object) is original
    modify(weight.data)
    assert cache.get_or_compute([weight], object) is not original


def test_nan_weight_does_not_invalidate_the_cache():
    cache, weights = WeightCache(), [torch.tensor(torch.nan)]
    assert cache.get_or_compute(weights, object) is cache.get_or_compute(weights, object)
