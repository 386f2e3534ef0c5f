"""Rendering of model cards, and detection of cards that a user has edited."""

__lazy_modules__ = ["importlib.metadata", "jinja2", "yaml"]

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version as metadata_version
from pathlib import Path
from typing import Any

import jinja2
import yaml  # type: ignore[import-untyped]

from ..validation import validate_integer
from ..version import __version__

TEMPLATE_PATH = Path(__file__).with_name("template.md")
MAX_SAMPLES = 100
METRIC_LABELS = {
    "perplexity": "Perplexity by document completion",
    "importance_weighted_perplexity": "Perplexity, importance-weighted",
    "elbo_perplexity": "Perplexity bound from the ELBO",
    "kl_topic": "KL of the topic latent, nats",
    "kl_sequence": "KL of the sequence latent, nats",
    "npmi": "NPMI of the top 10 words",
    "topic_diversity": "Diversity of the top 25 words",
    "path_agreement": "Path agreement",
    "purity": "Clustering purity",
    "nmi": "Clustering NMI",
    "accuracy": "Accuracy of a classifier on the latents",
    "majority": "Accuracy of the majority class",
    "synthetic_training_accuracy": "Accuracy of a classifier trained on synthetic rows",
    "real_training_accuracy": "Accuracy of a classifier trained on as many real rows",
}
# Markdown's special characters. A colon, an at sign or a period inside a word could form an emoji or a link.
_MARKDOWN_SYNTAX_PATTERN = re.compile(r"[\\`*_{}\[\]<>#|~&$:@]|\.(?=\w)")
CHECKSUM_PATTERN = re.compile(r"<!-- topicvae card: weights (?P<weights>\w+), text (?P<text>\w+) -->\n?")
_NAME_LINE_PATTERN = re.compile(r'^name = ".*$', re.MULTILINE)  # in the card's code example
# Earlier releases listed the absolute path of a local embedding model. This matches all but its last component.
_LOCAL_PATH_PATTERN = re.compile(r"(?<=^\| pretrained embeddings \| )(?:/|\w\\:|\\\\)(?:.*(?:/|\\\\))?", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class CardInfo:
    """The inputs of a model card that cannot be derived from the model.

    Args:
        dataset: The title of the training data, or its id on the Hub.
        license: One of the Hub's license identifiers, such as "apache-2.0".
        scores: The result of `topicvae.score` on held-out texts.
        samples: The number of generated texts to show, from 0 to 100. They can repeat training text.
        text: The complete text of a card, to use instead of a generated one.

    Raises:
        InputError: If `samples` is out of range.
    """

    dataset: str | None = None
    license: str | None = None
    scores: Mapping[str, Any] | None = None
    samples: int = 0
    text: str | None = None

    def __post_init__(self) -> None:
        validate_integer("samples", self.samples, 0, MAX_SAMPLES)


@dataclass(frozen=True, kw_only=True)
class CardContent:
    """The inputs of a model card that are derived from the model.

    Attributes:
        architecture: "dc-ETM" or "FET-LM".
        task: The Hub's pipeline tag.
        language: The ISO 639-1 code of the training texts, if it is known.
        metrics: Metrics from training, shown if there are no held-out scores.
        settings: The rows of the training table.
        topics: The index, prevalence and top words of each listed topic.
        samples: Generated texts.
        base_model: The name, revision and license of a pretrained decoder.
        adapter_only: Whether the checkpoint omits the weights of that decoder's base model.
        embedding_size: The dimension of the document embeddings that a caller of the model must supply, if any.
    """

    architecture: str
    task: str
    language: str | None
    metrics: Mapping[str, float]
    settings: Mapping[str, Any]
    topics: Sequence[tuple[int, float, Sequence[str]]]
    samples: Sequence[str] = ()
    base_model: tuple[str, str | None, str | None] | None = None
    adapter_only: bool = False
    embedding_size: int = 0


def render_card(content: CardContent, info: CardInfo, repo_id: str | None, weights_digest: str) -> str:
    """Render a model card as Markdown.

    Args:
        content: What is derived from the model.
        info: What the user supplied.
        repo_id: The repository that the card's code example loads. With None, it loads the current directory.
        weights_digest: Identifies the weights in the checksum comment on the card's last line.
    """
    name_line = f"name = {json.dumps(repo_id)}" if repo_id else 'name = "."  # the directory of this card'
    if info.text is not None:
        text = strip_card_paths(info.text) if repo_id else info.text
        return _NAME_LINE_PATTERN.sub(lambda _: name_line, text)
    dataset = " ".join((info.dataset or "").split())
    hub_dataset = re.fullmatch(r"(?P<id>[\w.-]+/[\w.-]+)(@(?P<revision>\S+))?", dataset, re.ASCII)
    scores = info.scores or content.metrics
    metrics = {name: float(f"{scores[name]:.4g}") for name in METRIC_LABELS if name in scores}
    base_name, base_revision, base_license = content.base_model or (None, None, None)
    # `huggingface_hub.ModelCardData` would give the same metadata, but importing it takes as long as a whole edit.
    dataset_fields = {
        "name": dataset or "unnamed corpus",
        "type": hub_dataset["id"] if hub_dataset else "custom",
        "split": "test" if info.scores else "train",
        "revision": hub_dataset["revision"] if hub_dataset else None,
    }
    result = {
        "task": {"type": content.task},
        "dataset": _omit_missing_values(dataset_fields),
        "metrics": [{"type": name, "value": value, "name": METRIC_LABELS[name]} for name, value in metrics.items()],
    }
    model_name = repo_id.split("/")[-1] if repo_id else content.architecture
    metadata = {
        "base_model": base_name if base_revision else None,  # a base model from a local directory has no revision
        "base_model_relation": "adapter" if base_revision and content.adapter_only else None,
        "datasets": [hub_dataset["id"]] if hub_dataset else None,
        "language": content.language,
        "library_name": "topicvae" if content.adapter_only else "transformers",
        "license": info.license,
        "pipeline_tag": content.task,
        "tags": ["topicvae", "topic-modeling", content.architecture.lower()],
        "model-index": [{"name": model_name, "results": [result]}] if metrics else None,
    }
    card = jinja2.Template(TEMPLATE_PATH.read_text(encoding="utf-8")).render(
        card_data=yaml.safe_dump(_omit_missing_values(metadata), sort_keys=False, allow_unicode=True).strip(),
        architecture=content.architecture,
        base_name=_escape_markdown(base_name or ""),
        base_revision=_escape_markdown(base_revision or ""),
        base_license=_escape_markdown(base_license or ""),
        adapter_only=content.adapter_only,
        dataset=_escape_markdown(dataset),
        name_line=name_line,
        version=__version__,
        transformers_version=metadata_version("transformers"),
        embedding_size=content.embedding_size,
        is_held_out=bool(info.scores),
        metric_rows=[(METRIC_LABELS[name], f"{value:,g}") for name, value in metrics.items()],
        settings=[(_escape_markdown(name), _escape_markdown(value)) for name, value in content.settings.items()],
        topics=[
            (topic, f"{prevalence:.1%}", _escape_markdown(", ".join(words)))
            for topic, prevalence, words in content.topics
        ],
        samples=[_escape_markdown(text) for text in content.samples],
    )
    text = f"{card.rstrip()}\n\n"
    return f"{text}<!-- topicvae card: weights {weights_digest}, text {compute_text_digest(text)} -->\n"


def strip_card_paths(text: str) -> str:
    """Reduce the local path that a card of an earlier release may list to its last component."""
    return _LOCAL_PATH_PATTERN.sub("", text)


def can_overwrite_card(existing_text: str, new_text: str) -> bool:
    """Return whether replacing the card `existing_text` with `new_text` loses nothing that a user wrote."""
    is_same_card = _NAME_LINE_PATTERN.sub("", existing_text) == _NAME_LINE_PATTERN.sub("", new_text)
    return is_same_card or has_valid_checksum(existing_text)


def is_edited_card(weights_digest: str, text: str) -> bool:
    """Return whether `text` is a card that was generated for these weights and then edited."""
    match = CHECKSUM_PATTERN.search(text)
    return match is not None and match["weights"] == weights_digest and not has_valid_checksum(text)


def has_valid_checksum(text: str) -> bool:
    """Return whether `text` is a generated card without edits."""
    match = CHECKSUM_PATTERN.search(text)
    return match is not None and match["text"] == compute_text_digest(CHECKSUM_PATTERN.sub("", text))


def compute_text_digest(text: str) -> str:
    """Return a short digest of a card or a part of one."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _omit_missing_values(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _escape_markdown(value: Any) -> str:
    """Return a single line that Markdown displays literally, also inside a table cell."""
    return _MARKDOWN_SYNTAX_PATTERN.sub(r"\\\g<0>", " ".join(str(value).split()))
