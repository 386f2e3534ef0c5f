"""Exporting dc-ETM's inference with `torch.export`, and pickling the pipelines."""

import pickle

import pytest
import torch
from released_models import FIXTURES, TEXTS
from synthetic_corpora import FOOTER, make_hierarchical_corpus
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer, pipeline

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning:topicvae", "error::FutureWarning")

BATCHES = [
    ["The"],
    ["", "???"],
    [*TEXTS, "", FOOTER, f"Customer service lost my parcels.{FOOTER}", "The reimbursement", "customer", "service"],
    make_hierarchical_corpus(40)[0],
]


# One has static embeddings, masks and phrases, and the other edits. docs/serving.md checks a model with neither.
@pytest.mark.parametrize("name", ["dcetm-2-static", "dcetm-3"])
@torch.no_grad()
def test_exported_program_equals_the_model_on_other_shapes(name):
    model = AutoModel.from_pretrained(FIXTURES / name, refine_steps=1)  # Tracing time grows with the EM steps.
    tokenizer = AutoTokenizer.from_pretrained(FIXTURES / name)
    example, *batches = [dict(tokenizer(texts, padding=True, return_tensors="pt")) for texts in [TEXTS, *BATCHES]]
    dimensions = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    program = torch.export.export(model, (), example, dynamic_shapes=dict.fromkeys(example, dimensions)).module()
    for inputs in batches:
        assert_close(dict(program(**inputs)), dict(model(**inputs)))


@pytest.mark.parametrize("task", ["topic-classification", "feature-extraction"])
@pytest.mark.parametrize("name", ["dcetm-2-static", "dcetm-3", "fetlm-3"])
def test_unpickled_pipeline_gives_the_same_results(task, name):
    options = {"top_k": 2} if task == "topic-classification" else {"batch_size": 2}
    original = pipeline(task, str(FIXTURES / name), device="cpu", **options)
    expected = original(TEXTS)  # This fills the caches.
    assert pickle.loads(pickle.dumps(original))(TEXTS) == expected
