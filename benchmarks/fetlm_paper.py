"""Reproduce the experiments of the FET-LM paper on perplexity, BLEU, NPMI and document entropy.

Each study trains one model per row and seed. A row overrides some of the study's settings.
"""

import argparse
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

from topicvae import TopicGenerator, metrics

from .corpora import CorpusLoader
from .generator_protocol import format_row_name
from .runner import Experiment, Result, create_parser, run_experiments

FULL_MODEL = "10 reflections"
FULL_MODEL_TEMPERATURES = {"temperature 1": 1.0, "temperature 0.8": 0.8, "greedy": 0}
MAX_NEW_TOKENS = 60
NPMI_TOP_N = (5, 10, 15, 20)
NPMI_WINDOW = 10
AUTHORS_MMD_WEIGHT = 5e5 / 32  # that of their Yelp15 config, which their code divides by the batch size
SMALL_MODEL = {"embedding_size": 64, "encoder_size": 32, "hidden_size": 128, "sampled_tokens": 500, "dropout": 0.1}
SMALL_MODEL |= {"learning_rate": 0.01, "common_tokens": 2048}


@dataclass(frozen=True, kw_only=True)
class Study:
    """A comparison of models that share a corpus and a training budget.

    Attributes:
        variants: By row name, the number of topics and the settings that differ from `settings`.
        settings: The settings that differ from the preset.
        steps: The number of training steps.
        corpus: The name of the corpus.
        preset: The preset of `TopicGenerator`.
        samples: The number of importance samples.
        bleu_texts: The number of texts that BLEU scores.
        split_sentences: Whether to convert the documents to tokenized, lowercase sentences, as in the paper.
        max_train_texts: The number of training texts, or None for all.
        max_scored_texts: The number of test texts whose perplexity and entropy are computed, or None for all.
    """

    variants: Mapping[str, tuple[int, dict[str, Any]]]
    settings: dict[str, Any] = field(default_factory=dict)
    steps: int
    corpus: str = "ptb"
    preset: str = "default"
    samples: int = 10
    bleu_texts: int = 2000
    split_sentences: bool = False
    max_train_texts: int | None = None
    max_scored_texts: int | None = 500


STUDIES = {
    "paper": Study(
        variants={
            "LSTM VAE": (0, {"flow_layers": 0}),
            "VAE+HF": (0, {}),
            "0 reflections": (50, {"flow_layers": 0}),
            "5 reflections": (50, {"flow_layers": 5}),
            FULL_MODEL: (50, {}),
            "20 reflections": (50, {"flow_layers": 20}),
            "no discriminator": (50, {"discriminator_weight": 0}),
            "no KL penalty on z_s": (50, {"free_nats": 1000}),
        },
        settings={"common_tokens": 0, "lexical_size": 0},
        steps=2000,
        bleu_texts=10_000,
        max_scored_texts=None,
    ),
    "topics": Study(
        variants={"no topics": (0, {})} | {f"{count} topics": (count, {}) for count in (10, 30, 50)},
        settings=SMALL_MODEL | {"lexical_size": 0, "lowercase": True, "spell": False, "max_words": 10_000},
        steps=600,
        corpus="imdb",
        split_sentences=True,
        max_train_texts=30_000,
    ),
    "discriminator": Study(
        variants={f"weight {weight}": (50, {"discriminator_weight": weight}) for weight in (0, 0.1, 0.3, 0.5, 0.8, 1)}
        | {"weight 0.5, MMD": (50, {"mmd_weight": AUTHORS_MMD_WEIGHT})}
        | {"weight 0.5, separate embeddings": (50, {"shared_embeddings": False})},
        settings=SMALL_MODEL | {"topic_hidden_size": 64},
        steps=400,
        preset="paper",
    ),
    "preset": Study(variants={"paper preset": (50, {})}, steps=500, preset="paper"),
    "perplexity": Study(
        variants={
            "no topics": (0, {"lexical_size": 0}),
            "topics": (50, {"lexical_size": 0}),
            "topics, lexical dimensions": (50, {}),
            "topics trained for perplexity": (50, {"lexical_size": 0, "bag_weight": 0, "topic_rate": 1.0}),
        },
        settings=SMALL_MODEL,
        steps=600,
    ),
}


def split_into_sentences(texts: Sequence[str]) -> list[str]:
    """Return the lowercase sentences of `texts`, with spaces around the punctuation."""
    sentences = (sentence for text in texts for sentence in re.split(r"(?<=[.!?])\s+|(?:<br />)+", text.lower()))
    return [" ".join(tokens) for sentence in sentences if (tokens := re.findall(r"\w+(?:'\w+)*|[^\w\s]", sentence))]


def load_texts(loader: CorpusLoader, study: Study) -> tuple[list[str], list[str]]:
    """Return the training texts and the test texts of `study`."""
    train_texts, test_texts = (loader.load_split(study.corpus, split).texts for split in ("train", "test"))
    if study.split_sentences:
        train_texts, test_texts = split_into_sentences(train_texts), split_into_sentences(test_texts)
    return train_texts[: study.max_train_texts], test_texts


def measure_real_text(loader: CorpusLoader, study: Study) -> Result:
    """Return the BLEU scores of training texts against the test split."""
    train_texts, test_texts = load_texts(loader, study)
    return {"bleu": {"default": metrics.bleu_f1(train_texts[: study.bleu_texts], test_texts)}}


def measure_variant(loader: CorpusLoader, study: Study, variant: str, seed: int) -> Result:
    """Train one model, and return its test perplexities, its BLEU scores by decoding method, and its topic metrics."""
    train_texts, test_texts = load_texts(loader, study)
    scored_texts = test_texts[: study.max_scored_texts]
    num_topics, settings = study.variants[variant]
    settings = study.settings | settings | {"max_steps": study.steps}
    start = time.process_time()
    generator = TopicGenerator(num_topics, preset=study.preset, seed=seed, settings=settings).fit(train_texts)

    result: Result = {"fit_cpu_seconds": round(time.process_time() - start), "bleu": {}}
    result |= generator.perplexity(scored_texts, study.samples)
    temperatures = {"default": None} | (FULL_MODEL_TEMPERATURES if variant == FULL_MODEL else {})
    for decoding, temperature in temperatures.items():
        texts = generator.generate(
            study.bleu_texts, temperature=temperature, seed=0, max_new_tokens=MAX_NEW_TOKENS, keep_copies=True
        )
        result["bleu"][decoding] = metrics.bleu_f1(texts, test_texts)
    if num_topics:
        topics = generator.topics(max(NPMI_TOP_N))
        result["npmi"] = metrics.npmi(topics, train_texts, NPMI_TOP_N)["npmi"]
        result["npmi_window"] = metrics.npmi(topics, train_texts, NPMI_TOP_N, NPMI_WINDOW)["npmi"]
        result |= metrics.document_entropy(generator.transform_with_mask(scored_texts)[0])
    return result


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    parser = create_parser(__doc__)
    parser.add_argument("--study", choices=STUDIES, default="paper", help="default: %(default)s")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], metavar="N", help="default: 0")
    group = parser.add_argument_group("settings", "An omitted option has the value of the study.")
    group.add_argument("--corpus", metavar="NAME")
    group.add_argument("--steps", type=int, help="training steps")
    group.add_argument("--preset", choices=["default", "paper"])
    group.add_argument("--samples", type=int, help="importance samples")
    group.add_argument("--bleu-texts", type=int, help="texts to generate")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    args = build_parser().parse_args(argv)
    loader, setting_names = CorpusLoader.from_arguments(args), ("steps", "preset", "samples", "bleu_texts")
    overrides = {name: getattr(args, name) for name in ("corpus", *setting_names)}
    study = replace(STUDIES[args.study], **{name: value for name, value in overrides.items() if value is not None})
    rows = {"real text": partial(measure_real_text, loader, study)}
    for seed, variant in product(args.seeds, study.variants):
        rows[format_row_name(variant, seed)] = partial(measure_variant, loader, study, variant, seed)
    settings = {name: getattr(study, name) for name in setting_names}
    run_experiments([Experiment(f"fetlm-{args.study}-{study.corpus}", rows, settings)], args)


if __name__ == "__main__":
    main()
