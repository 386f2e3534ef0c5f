"""The dependencies that the fork server imports once, instead of each of its child processes.

topicvae is not among them, so a child process can import another copy of it, or run without it.
"""

# ruff: noqa: F401
import gc
import os

# torchrun sets this for its ranks, which is too late if they inherit torch. Idle OpenMP threads would spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import accelerate
import chardet
import pandas
import pyarrow.compute
import rich.console
import scipy.sparse
import sklearn.base
import torch._dynamo
import transformers.pipelines
from transformers import PreTrainedModel, TokenizersBackend

gc.freeze()  # otherwise a child's first full collection would copy every page that holds an object
