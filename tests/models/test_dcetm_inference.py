"""The shortcuts that inference takes give the results of the plain equations."""

import peft
import pytest
import torch
from torch.testing import assert_close

from topicvae.models.network_dcetm import PATH_SCORE_SMOOTHING, compute_ancestors, compute_path_scores
from topicvae.models.ops_dcetm import SparseCounts
from topicvae.models.preprocessing_dcetm import Documents


@pytest.mark.parametrize("batch_size", [3, 100])  # The heads multiply in a different order for each.
@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("refine_steps", [0, 2])
def test_inference_equals_the_forward_pass(make_dcetm, batch_size, has_adapter, refine_steps):
    torch.manual_seed(0)
    model = make_dcetm(encoder="lsa", refine_steps=refine_steps, branch_weight=0.1)
    if has_adapter:
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=r".*mean_heads\.\d"), model)
    with torch.no_grad():
        for tensor in (*model.encoder.parameters(), model.encoder.reader.projection):
            tensor.normal_(std=0.1)
    dense_counts = torch.poisson(torch.full((batch_size, 30), 0.5))
    dense_counts[1] = 0
    counts = SparseCounts.from_dense(dense_counts)
    expected = model.eval()(counts=counts).hidden_states
    with torch.inference_mode():
        proportions = model.infer_proportions(Documents(counts), model.get_topic_matrices())
    assert_close(tuple(proportions), expected, atol=1e-6, rtol=1e-4)


def test_path_scores_are_proportional_to_products_that_underflow():
    torch.manual_seed(0)
    parents = [torch.randperm(4) for _ in range(9)]
    weights = [1e-6 * torch.rand(5, 4) for _ in range(10)]
    ancestors = compute_ancestors(parents, 4, torch.device("cpu"))
    factors = [layer.double()[:, ids] + PATH_SCORE_SMOOTHING for layer, ids in zip(weights, ancestors, strict=True)]
    expected, scores = torch.stack(factors).prod(dim=0), compute_path_scores(weights, parents)
    assert_close(scores / scores.sum(1, keepdim=True), (expected / expected.sum(1, keepdim=True)).float())
