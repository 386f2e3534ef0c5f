"""Evaluate a `TopicGenerator` with a pretrained decoder on AG News.

The rows measure steering, fluency, a prompting baseline, generation for the topics of a `TopicModel`, throughput and
synthetic training data. They reuse the generators in --model-directory, so run them with one worker.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from topicvae import TopicGenerator, TopicModel, assign, synthetic_rows

from .corpora import CorpusLoader, Split
from .generator_protocol import (
    TRAINING_SIZES,
    compute_text_statistics,
    compute_topic_labels,
    evaluate_real_texts,
    evaluate_steering,
    train_classifier,
)
from .measurement import measure_throughput, profile_call, time_call
from .runner import Experiment, Result, create_parser, run_experiments

PROMPT_TEMPLATE = "Keywords: {}.\nNews:"
STRENGTHS = (-1.0, 0.4, 1.0, 1.5)
BASE_MODEL_TOKEN_COUNT = 48  # about the length of a news item
BASE_MODEL_OPTIONS = {
    "min_new_tokens": BASE_MODEL_TOKEN_COUNT,
    "max_new_tokens": BASE_MODEL_TOKEN_COUNT,
    "do_sample": True,
    "top_k": 0,
}
TEXTS_PER_TOPIC = 8
TEXTS_PER_TOP_LAYER_TOPIC = 20
TOPICS_PER_LOWER_LAYER = 10
BATCH_COUNT = 5
SAMPLED_TOPIC_COUNT = 3
THROUGHPUT_SECONDS = 3
SYNTHETIC_TEXT_COUNT = 2000


@dataclass(frozen=True)
class DecoderBenchmark:
    """The measurements on one generator, which is trained on the first `text_count` texts of AG News."""

    loader: CorpusLoader
    model_directory: Path
    text_count: int
    num_topics: int
    base_model: str
    fluency_model: str
    options: dict[str, Any]

    def measure_training(self) -> Result:
        """Train and save the generator, and return the cost of training and its latent statistics."""
        generator = TopicGenerator(**{"num_topics": self.num_topics, "decoder": self.base_model, **self.options})
        _, fit_profile = profile_call(generator.fit, self._load_train().texts)
        generator.save_pretrained(self.model_directory)
        return generator.latent_use_ | {"fit": fit_profile}

    def measure_steering(self) -> Result:
        """Return the metrics of the evaluation protocol."""
        return evaluate_steering(self._load_generator(), self._load_train(), self._load_test(), self.fluency_model)

    def measure_real_text(self) -> Result:
        """Return the metrics of the evaluation protocol for the reference texts."""
        return evaluate_real_texts(self._load_train(), self._load_test(), self.fluency_model)

    def measure_strength(self, strength: float) -> Result:
        """Score the texts that transformers' `generate` method produces with `topic` and `strength`."""
        generator = self._load_generator()
        topic_labels = compute_topic_labels(generator, self._load_train())
        texts = []
        torch.manual_seed(0)
        for topics in _split_into_batches(topic_labels):
            prompts = [""] * len(topics)
            texts += _complete_prompts(generator.model_, generator.tokenizer_, prompts, topic=topics, strength=strength)
        return self._evaluate_texts(generator, topic_labels, texts)

    def measure_prompting(self) -> Result:
        """Score the texts that the base model produces when it is prompted with each topic's top words."""
        generator = self._load_generator()
        topic_labels, top_words = compute_topic_labels(generator, self._load_train()), generator.topics()
        model = AutoModelForCausalLM.from_pretrained(self.base_model).to(generator.model_.device)
        tokenizer = AutoTokenizer.from_pretrained(self.base_model, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        # Without these constraints, the base model ends the text at once or generates blank lines.
        newline_ids = [token_id for token_id in range(len(tokenizer)) if "\n" in tokenizer.decode([token_id])]
        temperature = generator.model_.generation_config.temperature
        options = BASE_MODEL_OPTIONS | {"suppress_tokens": newline_ids, "temperature": temperature}
        texts = []
        torch.manual_seed(0)
        for topics in _split_into_batches(topic_labels):
            prompts = [PROMPT_TEMPLATE.format(", ".join(top_words[topic])) for topic in topics]
            texts += _complete_prompts(model, tokenizer, prompts, **options)
        return self._evaluate_texts(generator, topic_labels, texts)

    def measure_tree_topics(self) -> Result:
        """Return by layer size how often a `TopicModel` assigns a text to the topic that it was generated for."""
        generator, topic_model = self._load_generator(), TopicModel().fit(self._load_train().texts)
        accuracies = {}
        for layer, size in enumerate(topic_model.num_topics_):
            if layer == len(topic_model.num_topics_) - 1:
                topics, text_count = range(size), TEXTS_PER_TOP_LAYER_TOPIC
            else:
                topics, text_count = np.linspace(0, size - 1, TOPICS_PER_LOWER_LAYER, dtype=int), TEXTS_PER_TOPIC
            is_correct = []
            for topic in map(int, topics):
                texts = generator.generate(
                    text_count, tree=topic_model, layer=layer, topic=topic, seed=topic, keep_copies=True
                )
                is_correct += [assigned == topic for assigned in assign(topic_model, texts)[f"topic_{layer}"]]
            accuracies[str(size)] = np.mean(is_correct)
        return {"accuracy_by_layer_size": accuracies}

    def measure_generation_speed(self) -> Result:
        """Return the tokens per second of the generator and of its base model, by batch size."""
        generator = self._load_generator()
        base_model = AutoModelForCausalLM.from_pretrained(self.base_model).to(generator.model_.device)

        def run_generator(batch_size: int) -> int:
            texts = generator.generate(batch_size, topic=0, keep_copies=True)
            return sum(len(token_ids) for token_ids in generator.tokenizer_(texts).input_ids)

        def run_base_model(batch_size: int) -> int:
            return base_model.generate(num_return_sequences=batch_size, **BASE_MODEL_OPTIONS)[:, 1:].numel()

        tokens_per_second = {
            str(batch_size): {
                "generator": measure_throughput(partial(run_generator, batch_size), THROUGHPUT_SECONDS),
                "base_model": measure_throughput(partial(run_base_model, batch_size), THROUGHPUT_SECONDS),
            }
            for batch_size in (1, 32)
        }
        return {"tokens_per_second": tokens_per_second}

    def measure_synthetic_data(self) -> Result:
        """Return the test accuracy of classifiers that are trained on synthetic texts and on real texts."""
        generator, train, test = self._load_generator(), self._load_train(), self._load_test()
        topic_labels = compute_topic_labels(generator, train)
        shares = {topic: float(generator.shares()[topic]) for topic in topic_labels}
        text_count = min(SYNTHETIC_TEXT_COUNT, len(train))
        rows, seconds = time_call(synthetic_rows, generator, text_count, shares=shares, seed=0)
        training_sets = {
            f"{text_count:,} synthetic": Split(rows["text"], [topic_labels[topic] for topic in rows["topic"]]),
            f"{text_count:,} real": train.take(text_count),
            "all real": train,
        }
        accuracies = {
            name: train_classifier(split).score(test.texts, test.labels) for name, split in training_sets.items()
        }
        return {"accuracy_by_training_set": accuracies, "generation_seconds": seconds}

    def _load_train(self) -> Split:
        return self.loader.load_split("ag_news").take(self.text_count)

    def _load_test(self) -> Split:
        return self.loader.load_split("ag_news", "test")

    def _load_generator(self) -> TopicGenerator:
        if not self.model_directory.exists():
            self.measure_training()
        return TopicGenerator.from_pretrained(self.model_directory)

    def _evaluate_texts(self, generator: TopicGenerator, topic_labels: dict[int, str], texts: list[str]) -> Result:
        """Score `texts`, which has `TEXTS_PER_TOPIC` consecutive texts for each key of `topic_labels`."""
        train = self._load_train()
        generated = Split(texts, [label for label in topic_labels.values() for _ in range(TEXTS_PER_TOPIC)])
        first_texts = dict(zip(topic_labels, texts[::TEXTS_PER_TOPIC], strict=True))
        prevalence, top_words = generator.shares(), generator.topics(5)
        largest_topics = sorted(topic_labels, key=lambda topic: -prevalence[topic])[:SAMPLED_TOPIC_COUNT]
        return {
            "topic_accuracy": train_classifier(train).score(generated.texts, generated.labels),
            **compute_text_statistics(generated.sample(len(generated)).texts, train.texts, self.fluency_model),
            "samples": {" ".join(top_words[topic]): first_texts[topic] for topic in largest_topics},
        }


def _split_into_batches(topic_labels: dict[int, str]) -> list[np.ndarray]:
    return np.array_split(np.repeat(list(topic_labels), TEXTS_PER_TOPIC), BATCH_COUNT)


def _complete_prompts(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: list[str], **options: Any
) -> list[str]:
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
    new_ids = model.generate(**inputs, **options)[:, inputs.input_ids.shape[1] :]
    return [text.strip() for text in tokenizer.batch_decode(new_ids, skip_special_tokens=True)]


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    parser = create_parser(__doc__)
    parser.add_argument(
        "--model-directory", type=Path, required=True, metavar="DIRECTORY", help="where to cache the trained generators"
    )
    parser.add_argument("--base-model", default="distilbert/distilgpt2", metavar="MODEL", help="default: %(default)s")
    parser.add_argument(
        "--fluency-model", default="openai-community/gpt2", metavar="MODEL", help="default: %(default)s"
    )
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="arguments of TopicGenerator")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    args = build_parser().parse_args(argv)
    loader = CorpusLoader.from_arguments(args)
    settings = {"base_model": args.base_model, "fluency_model": args.fluency_model, "options": args.options}
    benchmarks = [
        DecoderBenchmark(loader, args.model_directory / str(text_count), text_count, num_topics, **settings)
        for text_count, num_topics in TRAINING_SIZES
    ]
    rows = {}
    for benchmark in benchmarks:
        rows[f"training, {benchmark.text_count:,} texts"] = benchmark.measure_training
        rows[f"{benchmark.text_count:,} texts"] = benchmark.measure_steering
    largest = benchmarks[0]
    rows |= {
        "real text": largest.measure_real_text,
        "prompting": largest.measure_prompting,
        **{f"strength {strength:g}": partial(largest.measure_strength, strength) for strength in STRENGTHS},
        "tree topics": largest.measure_tree_topics,
        "generation speed": largest.measure_generation_speed,
        "synthetic data": largest.measure_synthetic_data,
    }
    run_experiments([Experiment("pretrained-decoder", rows, settings)], args)


if __name__ == "__main__":
    main()
