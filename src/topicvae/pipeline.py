"""The "topic-classification" task, and the registration of it and of both models with transformers."""

__lazy_modules__ = [
    "topicvae.estimators.topic_generator.estimator",
    "topicvae.estimators.topic_model.estimator",
]

from typing import Any

import numpy as np
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from .errors import InputError
from .estimators.topic_generator.estimator import TopicGenerator
from .estimators.topic_model.estimator import TopicModel
from .models.configuration_dcetm import DcEtmConfig
from .models.configuration_fetlm import FetLmConfig
from .models.modeling_dcetm import DcEtmModel
from .models.modeling_fetlm import FetLmForCausalLM, FetLmModel
from .models.tokenization_fetlm import FetLmTokenizer
from .validation import validate_integer

DEFAULT_BATCH_SIZE = 4096


class TopicPipeline(Pipeline):
    """Label texts with their largest topics, using either model.

    A call returns a list of `{"label": name, "score": proportion, "topic": index}` for each text, in descending order
    of score. The list is empty for a text with no vocabulary word, or whose topic an edit has deleted.

    Args:
        model: A `DcEtmModel` or a `FetLmModel`.
        tokenizer: The tokenizer of `model`.
        **kwargs: Arguments of `transformers.Pipeline`, and defaults for the two arguments of a call: `top_k`, the
            number of topics (5; None for all), and `layer` (0, the finest).

    Raises:
        InputError: If `model` has another type, or an argument is unknown or out of range.

    Example:
        >>> from transformers import pipeline
        >>> classifier = pipeline("topic-classification", "my-tree")
        >>> classifier("Gold and silver coins", top_k=3, layer=-1)
    """

    _load_tokenizer: Any = True
    _load_processor = _load_image_processor = _load_feature_extractor = _load_video_processor = False  # type: ignore[assignment]

    def __init__(self, model: Any, tokenizer: Any, **kwargs: Any) -> None:
        if not isinstance(model, DcEtmModel | FetLmModel):
            raise InputError(f"`model` must be a DcEtmModel or a FetLmModel, got {type(model).__name__}.")
        kwargs.setdefault("batch_size", DEFAULT_BATCH_SIZE)
        super().__init__(model, tokenizer, **kwargs)
        estimator_class: Any = TopicModel if isinstance(model, DcEtmModel) else TopicGenerator
        self.estimator = estimator_class.from_components(model, tokenizer, {}, None)

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        kwargs.pop("local_files_only", None)  # `transformers.pipeline` forwards this loading argument
        if unknown_names := sorted(kwargs.keys() - {"top_k", "layer"}):
            raise InputError(f"Unknown arguments {unknown_names}.", "Use `top_k` and `layer`.")
        if kwargs.get("top_k") is not None:
            validate_integer("top_k", kwargs["top_k"], 1)
        return {}, kwargs, {}

    def preprocess(self, input_: Any, **kwargs: Any) -> dict[str, Any]:
        """Pass the text through, because the estimator tokenizes a whole batch faster."""
        return {"text": input_}

    def _forward(self, input_tensors: dict[str, Any], top_k: Any = 5, layer: Any = 0, **kwargs: Any) -> Any:
        is_batch = isinstance(input_tensors["text"], list)
        texts = input_tensors["text"] if is_batch else [input_tensors["text"]]
        tree = self.estimator.tree_
        names, topic_ids = tree.get_names(layer), np.array(tree.list_topics(layer), int)
        if isinstance(self.estimator, TopicModel):
            proportions, has_known_words, is_deleted = self.estimator.transform_with_flags(texts, layer)
            has_known_words &= ~is_deleted
        else:
            proportions, has_known_words = self.estimator.transform_with_mask(texts, layer)
        top_topics = topic_ids[np.argsort(-proportions[:, topic_ids], axis=1, kind="stable")[:, :top_k]].tolist()
        results = [
            [{"label": names[topic], "score": float(row[topic]), "topic": topic} for topic in topics if is_known]
            for row, topics, is_known in zip(proportions, top_topics, has_known_words, strict=True)
        ]
        return {"topics": results if is_batch else results[0]}

    def postprocess(self, model_outputs: Any, **kwargs: Any) -> list[dict[str, Any]]:
        """Return the topics of one text."""
        return model_outputs["topics"]


def register_with_transformers() -> None:
    """Add both models to the Auto classes, and the "topic-classification" task to `transformers.pipeline`."""
    AutoConfig.register(DcEtmConfig.model_type, DcEtmConfig)
    AutoModel.register(DcEtmConfig, DcEtmModel)
    AutoConfig.register(FetLmConfig.model_type, FetLmConfig)
    AutoModel.register(FetLmConfig, FetLmModel)
    AutoModelForCausalLM.register(FetLmConfig, FetLmForCausalLM)
    AutoTokenizer.register(FetLmConfig, FetLmTokenizer)
    # `PIPELINE_REGISTRY.register_pipeline` would mark the class as custom code. Saving a pipeline would then write
    # `custom_pipelines` into the config, and loading that model would require `trust_remote_code=True`.
    task = {"impl": TopicPipeline, "pt": (AutoModel,), "type": "text"}
    PIPELINE_REGISTRY.supported_tasks["topic-classification"] = task
