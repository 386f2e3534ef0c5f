"""Loading of the models and the data that command-line arguments name."""

from __future__ import annotations

__lazy_modules__ = [
    "topicvae.estimators.topic_generator.estimator",
    "topicvae.estimators.topic_model.estimator",
    "topicvae.hub.model_directory",
    "topicvae.hub.serialization",
    "topicvae.io.readers",
    "topicvae.io.table",
    "topicvae.training.runtime",
    "transformers.utils.logging",
]

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from transformers.utils.logging import disable_progress_bar

from ..estimators.topic_generator.estimator import TopicGenerator
from ..estimators.topic_model.estimator import TopicModel
from ..hub.model_directory import DCETM, FETLM, fetch_model_directory, read_model_type
from ..hub.serialization import load_components
from ..io.readers import open_table, read_table
from ..io.table import Table
from ..progress import show_phase
from ..training.runtime import tune_allocator
from .arguments import READER_OPTIONS, get_options

LOADING_PHASE = "Loading the model"  # which includes the import of torch


def add_base_model_argument(parser: ArgumentParser) -> None:
    """Add --base-model, for a command whose MODEL may be an adapter-only checkpoint."""
    parser.add_argument(
        "--base-model",
        default=None,
        metavar="MODEL",
        help="the base model of an adapter-only generator (default: the recorded one)",
    )


def configure_process() -> None:
    """Apply the process-wide settings that suit running a model, which the library itself must not change."""
    disable_progress_bar()  # transformers would show one for each small file that it reads or writes
    tune_allocator()


@show_phase(LOADING_PHASE)
def load_topic_model(source: str | os.PathLike[str], device: str | None = None) -> TopicModel:
    """Load a dc-ETM from a directory or the Hub."""
    configure_process()
    return TopicModel.from_pretrained(source, device=device)


@show_phase(LOADING_PHASE)
def load_inference_model(source: str | os.PathLike[str]) -> TopicModel:
    """Load a dc-ETM that can only infer. This avoids the import of `PreTrainedModel`, which takes seconds."""
    configure_process()
    components, _ = load_components(DCETM, source, None, network_only=True)
    return TopicModel.from_components(components.model, components.tokenizer, components.state, None)


@show_phase(LOADING_PHASE)
def load_generator(
    source: str | os.PathLike[str], device: str | None = None, base_model: str | None = None
) -> TopicGenerator:
    """Load a FET-LM from a directory or the Hub. `base_model` is the value of --base-model."""
    configure_process()
    return TopicGenerator.from_pretrained(source, device=device, base_model=base_model)


def load_estimator(
    source: str | os.PathLike[str], device: str | None = None, base_model: str | None = None
) -> TopicModel | TopicGenerator:
    """Load a model of either architecture."""
    if read_model_type(fetch_model_directory(source)) == FETLM.model_type:
        return load_generator(source, device, base_model)
    return load_topic_model(source, device)


def read_data(args: Namespace) -> Table:
    """Read DATA into memory."""
    return select_rows(read_table(args.data, **get_options(args, *READER_OPTIONS)), args.where)


def open_data(args: Namespace) -> Table:
    """Open DATA for sequential reading, with large columns in a temporary file."""
    return select_rows(open_table(args.data, **get_options(args, *READER_OPTIONS)), args.where)


def open_numbered_data(args: Namespace) -> tuple[Table, Sequence[int]]:
    """Return the rows that --where selects, and the one-based number that each has in DATA."""
    table = open_table(args.data, **get_options(args, *READER_OPTIONS))
    row_numbers = range(1, len(next(iter(table.columns.values()))) + 1)
    if not args.where:
        return table, row_numbers
    key = "(row number)"
    columns = select_rows(Table(table.source, table.columns | {key: list(row_numbers)}), args.where).columns
    return Table(table.source, columns), list(columns.pop(key))


def select_rows(table: Table, pairs: list[tuple[str, str]]) -> Table:
    """Apply --where, in which the values of one column are alternatives."""
    conditions: dict[str, list[str]] = {}
    for name, value in pairs:
        conditions.setdefault(table.resolve_column(name, "where"), []).append(value)
    return table.select_rows(conditions) if conditions else table
