"""The topics and the training settings that a model card lists."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from ..errors import InputError
from ..metrics import topic_diversity
from ..models.configuration_utils_topicvae import strip_local_path
from ..tree.topic_tree import TopicTree
from .model_card import CardContent, CardInfo
from .model_directory import DCETM, ModelSpec

CARD_TOPIC_COUNT = 50
CARD_WORD_COUNT = 8


def build_card_content(
    spec: ModelSpec, info: CardInfo, tree: TopicTree, config: Any, parameter_count: int, state: Mapping[str, Any]
) -> CardContent:
    """Describe the topics and the training of a model.

    Args:
        spec: The architecture.
        info: What the user supplied.
        tree: The topics.
        config: An object with the fields of the model's config.
        parameter_count: The number of trainable weights.
        state: The estimator's parameters and fitted attributes.

    Raises:
        InputError: If `info` requests samples of a dc-ETM.
    """
    is_hierarchical = spec is DCETM
    if is_hierarchical and info.samples:
        raise InputError("dc-ETM generates no sentences, so its card has no samples.", "Omit `samples`.")
    word_lists = [[words for words in layer.top_words if words] for layer in tree.layers]
    diversities = [topic_diversity(top_words)["topic_diversity"] for top_words in word_lists if top_words]
    settings: dict[str, Any] = {
        "topics, finest layer first" if is_hierarchical else "topics": ", ".join(str(len(item)) for item in word_lists),
        "vocabulary": f"{config.vocab_size:,}",
        "parameters": f"{parameter_count:,}",
    }
    if embedding_model := getattr(config, "embedding_model", None):
        settings["pretrained embeddings"] = strip_local_path(embedding_model)
    if edits := getattr(config, "edits", None):
        settings["merges, splits, moves and deletions"] = len(edits)
    if state.get("losses_") is not None:  # a directory that transformers saved does not record the training
        settings |= {"preset": state["preset"], "seed": state["seed"], "steps": f"{len(state['losses_']):,}"}
        if state.get("best_step_") is not None:
            settings["step with the lowest validation loss"] = f"{state['best_step_']:,}"
        settings |= state.get("settings") or {}
    top_words, prevalence = tree.get_top_words(-1, CARD_WORD_COUNT), tree.get_prevalence(-1).tolist()
    return CardContent(
        architecture=spec.architecture,
        task=spec.task,
        language=state.get("language_"),
        metrics={"topic_diversity": fmean(diversities)} if diversities else {},
        settings=settings,
        topics=[(topic, prevalence[topic], top_words[topic]) for topic in tree.rank_topics(-1)[:CARD_TOPIC_COUNT]],
        embedding_size=config.pretrained_size if is_hierarchical and not config.static_embeddings else 0,
    )
