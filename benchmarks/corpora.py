"""This module loads a corpus from the Hugging Face Hub or from a directory."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from topicvae import InputError, read_table

from .synthetic import CORPUS_SHAPES, generate_corpus

HUB_DATASETS = {
    "20ng": "SetFit/20_newsgroups",
    "ag_news": "fancyzhx/ag_news",
    "imdb": "stanfordnlp/imdb",
}


@dataclass(frozen=True)
class Split:
    """One split of a corpus.

    Attributes:
        texts: The documents.
        labels: One label for each document, or None for each if the corpus is unlabeled.
    """

    texts: list[str]
    labels: list[str | None]

    def __len__(self) -> int:
        return len(self.texts)

    def select(self, indices: Iterable[int]) -> Split:
        """Return the rows at `indices`."""
        indices = list(indices)
        return Split([self.texts[index] for index in indices], [self.labels[index] for index in indices])

    def take(self, count: int) -> Split:
        """Return the first `count` rows."""
        return Split(self.texts[:count], self.labels[:count])

    def sample(self, count: int, seed: int = 0) -> Split:
        """Return at most `count` rows, drawn without replacement."""
        return self.select(np.random.default_rng(seed).permutation(len(self))[:count])


@dataclass(frozen=True)
class CorpusLoader:
    """Resolves the name of a corpus to its source, and loads its splits.

    Attributes:
        data_directory: A directory with one subdirectory for each corpus name.
        sources: By corpus name, a Hub dataset, a directory, or a file that holds the training split.
        vocabulary_files: By corpus name, a file with one word per line that replaces the derived vocabulary.
        synthetic: Whether to generate a random corpus of the same shape instead of loading one.
    """

    data_directory: Path | None = None
    sources: Mapping[str, str] = field(default_factory=dict)
    vocabulary_files: Mapping[str, str] = field(default_factory=dict)
    synthetic: bool = False

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> CorpusLoader:
        """Create a loader from the options of `add_corpus_options`."""
        return cls(args.data_directory, dict(args.source), dict(args.vocabulary))

    def resolve_source(self, name: str) -> str:
        """Return the path or Hub dataset of the corpus `name`.

        The first match is used: `sources`, `data_directory`, `HUB_DATASETS`, then `name` itself.

        Raises:
            InputError: If `name` has no source.
        """
        if name in self.sources:
            return self.sources[name]
        if self.data_directory is not None:
            # No fallback to the Hub: its version of a corpus would silently give other results.
            if not (self.data_directory / name).is_dir():
                raise InputError(
                    f"--data-directory {self.data_directory} has no subdirectory {name!r}.",
                    f"Add it, or pass --source {name}=SOURCE.",
                )
            return str(self.data_directory / name)
        if name in HUB_DATASETS:
            return HUB_DATASETS[name]
        if "/" in name or Path(name).exists():
            return name
        raise InputError(
            f"The corpus {name!r} has no default Hub dataset.", f"Pass --data-directory or --source {name}=SOURCE."
        )

    def load_split(self, name: str, split: str = "train") -> Split:
        """Load the "train", "validation" or "test" split of the corpus `name`.

        Raises:
            InputError: If the corpus or the split does not exist, or cannot be read.
        """
        if self.synthetic:
            return Split(*generate_corpus(CORPUS_SHAPES[name], split))
        source = self.resolve_source(name)
        if Path(source).exists():
            table = read_table(_find_split_file(Path(source), split))
        else:
            table = read_table(source, split=split)
        texts = table.texts()
        # Some Hub datasets store class indices in "label" and class names in "label_text".
        labels = table.get_labels("label_text" if "label_text" in table.columns else None)
        return Split(texts, labels or [None] * len(texts))


def add_corpus_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `CorpusLoader.from_arguments` reads."""
    group = parser.add_argument_group("corpora")
    group.add_argument(
        "--data-directory",
        type=Path,
        metavar="DIRECTORY",
        help="load the corpus NAME from DIRECTORY/NAME/{train,validation,test}.* instead of the Hub",
    )
    group.add_argument(
        "--source",
        type=_parse_assignment,
        action="append",
        default=[],
        metavar="NAME=SOURCE",
        help="load the corpus NAME from this Hub dataset, directory or file",
    )
    group.add_argument(
        "--vocabulary",
        type=_parse_assignment,
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="replace the derived vocabulary of the corpus NAME with this file of one word per line",
    )


def _parse_assignment(argument: str) -> tuple[str, str]:
    name, _, value = argument.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {argument!r}")
    return name, value


def _find_split_file(source: Path, split: str) -> Path:
    if source.is_file() and split == "train":
        return source
    paths = list(source.glob(f"{split}.*"))
    if len(paths) != 1:
        raise InputError(
            f"Expected one file named {split}.* in {source}, found {len(paths)}.",
            "Use a directory with one file for each split.",
        )
    return paths[0]
