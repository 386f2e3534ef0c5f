"""This module trains generators once, for the experiments that share them."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from topicvae import TopicGenerator

from .corpora import CorpusLoader, Split
from .measurement import profile_call
from .runner import Result, create_parser

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
# By corpus, the number of training texts, and the decoder. None is the default LSTM.
DEFAULT_TRAINING = {"ag_news": (11_599, DISTILGPT2), "banking77": (8000, None)}


@dataclass(frozen=True)
class CachedGenerator:
    """A generator that is trained without labels on the first `text_count` texts of a corpus, and saved for reuse."""

    loader: CorpusLoader
    cache_directory: Path
    corpus: str
    text_count: int
    options: dict[str, Any]

    @classmethod
    def from_arguments(
        cls, args: argparse.Namespace, corpus: str, text_count: int | None = None, **options: Any
    ) -> Self:
        """Describe a generator from the options of `create_generator_parser`, which override `options`."""
        default_text_count, decoder = DEFAULT_TRAINING[corpus]
        text_count, options = text_count or default_text_count, {"decoder": decoder} | options | args.options
        return cls(CorpusLoader.from_arguments(args), args.model_directory, corpus, text_count, options)

    @property
    def directory(self) -> Path:
        """The directory of the saved generator."""
        return self.cache_directory / f"{self.corpus}-{self.text_count}-{Path(self.options['decoder'] or 'lstm').name}"

    def load_train(self) -> Split:
        """Return the training rows."""
        return self.loader.load_split(self.corpus).take(self.text_count)

    def load_test(self) -> Split:
        """Return the test split or, for banking77, the rows after the training rows."""
        if self.corpus != "banking77":
            return self.loader.load_split(self.corpus, "test")
        split = self.loader.load_split(self.corpus)
        return split.select(range(self.text_count, len(split)))

    def measure_training(self) -> Result:
        """Train and save the generator, and return the cost of training and its latent statistics."""
        generator, fit_profile = profile_call(TopicGenerator(**self.options).fit, self.load_train().texts)
        generator.save_pretrained(self.directory)
        return generator.latent_use_ | {"fit": fit_profile}

    def load_generator(self) -> TopicGenerator:
        """Load the generator, and train it first if it is not saved."""
        if not self.directory.exists():
            self.measure_training()
        return TopicGenerator.from_pretrained(self.directory)


def create_generator_parser(description: str) -> argparse.ArgumentParser:
    """Create a parser with the options of `create_parser` and of `CachedGenerator`."""
    parser = create_parser(f"{description}\nThe rows share the generators in --model-directory, so use one worker.")
    parser.add_argument(
        "--model-directory", type=Path, required=True, metavar="DIRECTORY", help="where to cache the trained generators"
    )
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="arguments of TopicGenerator")
    return parser
