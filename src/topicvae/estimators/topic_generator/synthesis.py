"""Generate a labeled synthetic data set that contains no duplicates and no near-copies of the training texts."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from itertools import chain
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from ...validation import MAX_SEED, iter_validated_texts, validate_integer, validate_number, validate_texts
from ..topic_model.estimator import TopicModel
from .estimator import TopicGenerator
from .generation import MAX_GENERATED_TEXTS
from .rejection import NO_FINGERPRINTS_CAUSE, CopyFilter, sample_new_texts
from .row_classes import RowClasses, build_label_classes, build_topic_classes

if TYPE_CHECKING:
    from datasets import Dataset

type Shares = str | Mapping[Any, float]

_GENERATION_OPTIONS = ("prompt", "strength", "temperature", "max_new_tokens")


def synthetic_dataset(generator: TopicGenerator, n: int, **options: Any) -> Dataset:
    """Generate labeled texts as a `datasets.Dataset`, with the arguments, columns and errors of `synthetic_rows`."""
    from datasets import Dataset

    return Dataset.from_dict(synthetic_rows(generator, n, **options))


def synthetic_rows(
    generator: TopicGenerator,
    n: int,
    *,
    shares: Shares = "balanced",
    tree: TopicModel | None = None,
    layer: int | None = None,
    texts: Iterable[str] | None = None,
    labels: Iterable[Hashable | None] | None = None,
    avoid: Iterable[str] | None = None,
    keep_copies: bool = False,
    seed: int | None = None,
    **options: Any,
) -> dict[str, list[Any]]:
    """Generate texts that are labeled with a topic, or with one of the given labels.

    Each text is steered toward a topic or label, and then gets the one that it is classified as. If too few texts are
    classified as one, its remaining rows are only steered toward it, and a warning counts them.

    Args:
        generator: A fitted generator.
        n: The number of rows.
        shares: The distribution of the rows over the topics or labels: `"balanced"`, `"corpus"` for their prevalence,
            or `{topic_or_label: weight}`.
        tree: A fitted `TopicModel` whose topics are used instead of the generator's.
        layer: The layer of `tree`. The default is the broadest.
        texts: Example texts, whose `labels` are used instead of topics. They are not copied either.
        labels: The label of each of `texts`, as a string or a number. A text whose label is None, NaN or blank is
            labeled by a classifier, which makes a few labels go further.
        avoid: Texts that must not be copied, in addition to the training texts.
        keep_copies: Whether to keep duplicates and near-copies instead of replacing them.
        seed: The random seed. By default, each call returns different rows.
        **options: `prompt`, `strength`, `temperature` and `max_new_tokens`, as for `TopicGenerator.generate`.

    Returns:
        The columns `text`, `topic` and `topic_name`, or with `labels` the columns `text` and `label`. Each has `n`
        values, and the rows are in random order.

    Raises:
        InputError: If an argument is invalid, if a topic or label yields too few distinct texts, or if copies cannot
            be detected because the generator has no fingerprints and `avoid` is None.
    """
    unknown_options = sorted(options.keys() - _GENERATION_OPTIONS)
    if unknown_options:
        raise InputError(
            f"Synthetic rows do not support {unknown_options}.", "Select their topics with {shares}.", shares="`shares`"
        )
    strength = options.get("strength", 1)
    if isinstance(strength, Real) and strength <= 0:
        raise InputError(f"`strength` must be greater than 0 for the texts to match their labels, got {strength}.")
    n, sampler = validate_integer("n", n, 1, MAX_GENERATED_TEXTS), generator.build_sampler(**options)
    rng = np.random.default_rng(None if seed is None else validate_integer("seed", seed, 0, MAX_SEED))
    if not keep_copies and generator.fingerprints_ is None and avoid is None:
        raise InputError(
            NO_FINGERPRINTS_CAUSE,
            "Pass those texts as {avoid}, or use {keep_copies}.",
            avoid="`avoid`",
            keep_copies="`keep_copies=True`",
        )
    if texts is None and labels is None:
        classes = build_topic_classes(generator, tree, layer)
    elif texts is None or labels is None or tree is not None or layer is not None:
        raise InputError("`texts` and `labels` must be given together, and without `tree` and `layer`.")
    else:
        texts = validate_texts(texts)
        classes = build_label_classes(generator, texts, labels, rng)
        avoid = texts if avoid is None else chain(texts, iter_validated_texts(avoid))

    all_quotas = _compute_quotas(n, shares, classes)
    indices = np.flatnonzero(all_quotas)
    positions = np.full(len(all_quotas) + 1, -1)  # of each class in `indices`, with a last entry for no class
    positions[indices] = np.arange(len(indices))
    texts_by_class = sample_new_texts(
        sampler,
        classes.build_steerings(indices.tolist()),
        all_quotas[indices].tolist(),
        int(rng.integers(MAX_SEED)),
        None
        if keep_copies
        else CopyFilter(generator.tokenizer_, generator.fingerprints_, avoid, reject_duplicates=True),
        generator.progress,
        [classes.subjects[index] for index in indices],
        lambda samples: positions[classes.predict_classes(samples)],
    )
    order = rng.permutation(n)
    row_texts, row_classes = list(chain.from_iterable(texts_by_class)), indices.repeat(all_quotas[indices])[order]
    columns = {name: [values[index] for index in row_classes] for name, values in classes.columns.items()}
    return {"text": [row_texts[row] for row in order]} | columns


def _compute_quotas(row_count: int, shares: Shares, classes: RowClasses) -> NDArray[np.intp]:
    """Apportion `row_count` rows to the classes by the largest remainder method."""
    weights = np.zeros(len(classes.prevalence))
    if isinstance(shares, Mapping):
        for key, weight in shares.items():
            weights[classes.find_index(key)] = validate_number(f"shares[{key!r}]", weight, 0)
    elif isinstance(shares, str) and shares in ("balanced", "corpus"):
        weights[classes.indices] = 1 if shares == "balanced" else classes.prevalence[classes.indices]
    if not weights.any():
        raise InputError(
            f'`shares` must be "balanced", "corpus", or weights such as {{3: 0.7, 12: 0.3}}, got {shares!r}.'
        )
    exact_quotas = row_count * weights / weights.sum()
    quotas = np.floor(exact_quotas).astype(np.intp)
    indices_by_remainder = np.argsort(quotas - exact_quotas, kind="stable")
    quotas[indices_by_remainder[: row_count - quotas.sum()]] += 1
    return quotas
