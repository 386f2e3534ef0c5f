"""Hierarchical topic modeling (dc-ETM) and topic-conditioned text generation (FET-LM).

Importing the package registers both models with the Auto classes of transformers, and the "topic-classification"
pipeline. All other modules are imported on first use.
"""

__lazy_modules__ = [
    "topicvae.estimators.base",
    "topicvae.estimators.evaluation",
    "topicvae.estimators.settings",
    "topicvae.estimators.topic_generator.estimator",
    "topicvae.estimators.topic_generator.synthesis",
    "topicvae.estimators.topic_model.assignment",
    "topicvae.estimators.topic_model.estimator",
    "topicvae.hub.model_card",
    "topicvae.hub.publishing",
    "topicvae.io.datasets",
    "topicvae.io.identifiers",
    "topicvae.io.readers",
    "topicvae.metrics",
    "topicvae.models.configuration_dcetm",
    "topicvae.models.configuration_fetlm",
    "topicvae.models.modeling_dcetm",
    "topicvae.models.modeling_fetlm",
    "topicvae.models.tokenization_fetlm",
    "topicvae.pipeline",
    "topicvae.report.dataframes",
    "topicvae.report.html",
    "topicvae.report.plots",
    "topicvae.report.search",
    "topicvae.report.topic_sheet",
    "topicvae.report.titles",
    "topicvae.report.trends",
    "topicvae.sharding",
    "topicvae.training.checkpointing",
    "topicvae.training.trainer",
    "topicvae.tree.topic_tree",
]

import os

from .errors import (
    CheckpointError,
    CollapsedLatentWarning,
    EmbeddingFallbackWarning,
    HubError,
    InputError,
    LanguageModelError,
    ModelFolderError,
    NoKnownWordsWarning,
    ReadingNote,
    ScratchError,
    TopicVaeError,
    TrainingError,
)
from .estimators.base import NotFittedError
from .estimators.evaluation import score
from .estimators.settings import parse_settings
from .estimators.topic_generator.estimator import TopicGenerator, format_topics
from .estimators.topic_generator.synthesis import synthetic_dataset, synthetic_rows
from .estimators.topic_model.assignment import assign
from .estimators.topic_model.estimator import TopicModel, format_tree
from .hub.model_card import CardInfo
from .hub.publishing import prepare_repo
from .io.datasets import load_demo_texts, load_recent_demo_texts
from .io.identifiers import mask_identifiers
from .io.readers import read_table
from .metrics import metric_path
from .models.configuration_dcetm import DcEtmConfig
from .models.configuration_fetlm import FetLmConfig
from .models.modeling_dcetm import DcEtmModel
from .models.modeling_fetlm import FetLmModel
from .models.tokenization_fetlm import FetLmTokenizer
from .pipeline import TopicPipeline, register_with_transformers
from .report.dataframes import (
    pyldavis_data,
    topic_table,
    topics_by_group,
    topics_over_time,
    typical_texts,
)
from .report.html import write_report
from .report.plots import plot_topics
from .report.search import search_texts, search_topics
from .report.titles import generate_names
from .report.topic_sheet import topic_sheet
from .report.trends import topic_trends
from .sharding import assign_dataset
from .training.checkpointing import Checkpoint
from .training.trainer import TrainingCallback, TrainingState, is_main_process
from .tree.topic_tree import TopicTree
from .version import __version__

__all__ = [
    "CardInfo",
    "Checkpoint",
    "CheckpointError",
    "CollapsedLatentWarning",
    "DcEtmConfig",
    "DcEtmModel",
    "EmbeddingFallbackWarning",
    "FetLmConfig",
    "FetLmModel",
    "FetLmTokenizer",
    "HubError",
    "InputError",
    "LanguageModelError",
    "ModelFolderError",
    "NoKnownWordsWarning",
    "NotFittedError",
    "ReadingNote",
    "ScratchError",
    "TopicGenerator",
    "TopicModel",
    "TopicPipeline",
    "TopicTree",
    "TopicVaeError",
    "TrainingCallback",
    "TrainingError",
    "TrainingState",
    "__version__",
    "assign",
    "assign_dataset",
    "format_topics",
    "format_tree",
    "generate_names",
    "is_main_process",
    "load_demo_texts",
    "load_recent_demo_texts",
    "metric_path",
    "parse_settings",
    "plot_topics",
    "prepare_repo",
    "pyldavis_data",
    "read_table",
    "score",
    "search_texts",
    "search_topics",
    "synthetic_dataset",
    "synthetic_rows",
    "topic_sheet",
    "topic_table",
    "topic_trends",
    "topics_by_group",
    "topics_over_time",
    "typical_texts",
    "write_report",
]

# Registration imports torch. The command-line launcher skips it, because no command uses the Auto classes.
if "TOPICVAE_DEFER_REGISTRATION" not in os.environ:
    register_with_transformers()
    FetLmTokenizer.identifier_masker = lambda text: mask_identifiers(text)  # the lambda keeps the import lazy
