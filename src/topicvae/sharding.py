"""Assignment of topics in several processes: the workers of `datasets.Dataset.map`, or the ranks of `torchrun`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched, chain
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed

from .errors import InputError, TopicVaeError
from .estimators.topic_model.assignment import NO_KNOWN_WORDS_COLUMN, OUTLIER_COLUMN, TopicPaths, assign, iter_paths
from .estimators.topic_model.encoding import CHARACTER_CHUNK_SIZE
from .estimators.topic_model.estimator import TopicModel
from .io.spooling import iter_text_chunks
from .training.accelerator import broadcast_object, open_accelerator
from .training.checkpointing import compute_fingerprint, get_config_fields
from .validation import validate_integer
from .version import __version__

if TYPE_CHECKING:
    import datasets

MAP_BATCH_SIZE = 8192
CHUNKS_PER_SHARD = 4

type _Shard = list[str] | None  # None tells a worker to exit


def assign_dataset(
    model: TopicModel,
    dataset: datasets.Dataset,
    text_column: str = "text",
    *,
    assign_outliers: bool = False,
    num_proc: int | None = None,
) -> datasets.Dataset:
    """Add the columns of `assign` to a dataset, with `Dataset.map`.

    Args:
        model: A fitted `TopicModel`. With `num_proc`, it must be on the CPU.
        dataset: The rows. A missing text counts as an empty one.
        text_column: The column of the texts.
        assign_outliers: As in `assign`.
        num_proc: The number of worker processes, each with one thread. By default, this process does the work.

    Returns:
        The rows in their order, with the new columns, which replace any of the same name.

    Raises:
        InputError: If an argument or a text is invalid.
        RuntimeError: If a worker process dies.
    """
    import datasets  # GPU hosts may lack it, and the commands import this module

    if not isinstance(dataset, datasets.Dataset):
        raise InputError(
            f"`dataset` must be a datasets.Dataset, got {type(dataset).__name__}.", "Load one split, without streaming."
        )
    if text_column not in dataset.column_names:
        raise InputError(f"`text_column` must be one of {dataset.column_names}, got {text_column!r}.")
    # Explicit types are needed, because a column can be None in a whole batch.
    features = dataset.features | {name: datasets.Value(_get_column_type(name)) for name in assign(model, [])}
    thread_count = torch.get_num_threads()
    if num_proc is not None:
        num_proc = validate_integer("num_proc", num_proc, 1)
        if model.model_.device.type != "cpu":
            raise InputError(
                f"Forked workers cannot use the model's device, {model.model_.device}.",
                'Omit `num_proc`, or load the model with `device="cpu"`.',
            )
        torch.set_num_threads(1)  # OpenMP deadlocks in a forked process that uses its parent's thread pool
    try:
        return dataset.with_format(
            None
        ).map(
            partial(_assign_batch, model, assign_outliers),
            input_columns=text_column,
            batched=True,
            batch_size=MAP_BATCH_SIZE,
            features=datasets.Features(features),
            num_proc=num_proc,
            # datasets cannot hash tensors on Python 3.15, and would then never reuse its cache.
            new_fingerprint=compute_fingerprint(
                [dataset._fingerprint, text_column, assign_outliers, __version__, *_list_model_state(model)]  # noqa: SLF001
            )[:32],
            desc="Assigning topics",
        )
    finally:
        torch.set_num_threads(thread_count)


def iter_distributed_paths(model: TopicModel, texts: Iterable[str]) -> Iterator[TopicPaths]:
    """Yield the results of `iter_paths` on rank 0, while every other rank runs `run_worker`.

    Rank 0 sends the model and the texts, so the other ranks need no files. A shard consists of whole chunks of
    `iter_paths`, so with static embeddings every text is in the same batch as in a single process.

    Raises:
        TopicVaeError: If another rank has exited or is unreachable.
    """
    _communicate(broadcast_object, model)
    process_count = distributed.get_world_size()
    chunk_groups = batched(iter_text_chunks(texts, CHARACTER_CHUNK_SIZE), CHUNKS_PER_SHARD)
    for shards in batched((list(chain(*chunks)) for chunks in chunk_groups), process_count):
        local_shard = _scatter_shards([*shards, *[[]] * (process_count - len(shards))])
        results: list[Any] = [None] * process_count
        _communicate(distributed.gather_object, list(iter_paths(model, local_shard or [])), results)
        for batches in results:
            yield from batches
    _scatter_shards([None] * process_count)


def run_worker() -> None:
    """Assign the shards that `iter_distributed_paths` sends from rank 0, until there are no more.

    Raises:
        TopicVaeError: If rank 0 has exited or is unreachable.
    """
    with open_accelerator() as accelerator:
        device = accelerator.device
    model: TopicModel = _communicate(broadcast_object, None)
    model.model_.to(device)
    while (shard := _scatter_shards(None)) is not None:
        _communicate(distributed.gather_object, list(iter_paths(model, shard)))


def _scatter_shards(shards: list[_Shard] | None) -> _Shard:
    """Send one of the `shards` of rank 0 to each rank, and return this rank's."""
    received: list[_Shard] = [None]
    _communicate(distributed.scatter_object_list, received, shards)
    return received[0]


def _communicate(collective: Callable[..., Any], *arguments: object) -> Any:
    try:
        return collective(*arguments)
    except RuntimeError as error:
        raise TopicVaeError(
            f"Rank {distributed.get_rank()} lost its connection to another rank, so no output was written.",
            "Check the output of the other ranks for the cause, and run the command again.",
        ) from error


def _assign_batch(model: TopicModel, assign_outliers: bool, texts: list[str | None]) -> dict[str, list[Any]]:
    return assign(model, ["" if text is None else text for text in texts], assign_outliers=assign_outliers)


def _get_column_type(name: str) -> str:
    if name in (OUTLIER_COLUMN, NO_KNOWN_WORDS_COLUMN):
        return "bool"
    return {"name": "string", "words": "string", "weight": "float64"}.get(name.rpartition("_")[2], "int64")


def _list_model_state(model: TopicModel) -> list[object]:
    """Return everything in `model` that determines the result of `assign`."""
    weights = [tensor.cpu().flatten().view(torch.uint8).numpy() for tensor in model.model_.state_dict().values()]
    return [get_config_fields(model.model_.config), model.tokenizer_.backend_tokenizer.to_str(), *weights]
