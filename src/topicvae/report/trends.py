"""The statistics of trends. trends.js implements the same method for the HTML report, and docs/trends.md explains it.

A *stratum* is a combination of one value of each group column, in which a missing value is a value of its own.
"""

from __future__ import annotations

__lazy_modules__ = ["pandas", "scipy.sparse", "statistics"]

from collections.abc import Iterable, Mapping
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array

from ..errors import InputError
from ..estimators.topic_model.assignment import TopicPaths, assign_paths
from ..estimators.topic_model.estimator import TopicModel
from ..io.dates import compute_period_starts, parse_dates
from ..io.table import normalize_group_labels
from ..tree.topic_tree import TopicTree
from ..validation import validate_column_length, validate_texts

ERROR_RATE = 0.05
MIN_POOLED_ROW_COUNT = 30
NO_COMPARISON = "There are no trends, because no group has rows in two periods."

type Counts = NDArray[np.int64]
type Floats = NDArray[np.float64]


def topic_trends(
    tree: TopicModel,
    texts: Iterable[str],
    dates: Iterable[Any],
    groups: Mapping[str, Iterable[Any]] | None = None,
    *,
    period: str = "auto",
    date_order: str | None = None,
    embeddings: ArrayLike | None = None,
) -> pd.DataFrame:
    """Find the topics of all layers whose share of the texts rises or falls, comparing only texts of the same groups.

    Args:
        tree: A fitted topic model.
        texts: The texts to assign. Outliers and texts without a date are not counted.
        dates: One date per text, as a date object, a string or a number.
        groups: Categorical columns by name, each with one value per text. A change in their mix is no trend.
        period: `"day"`, `"week"`, `"month"`, `"quarter"`, `"year"`, `"decade"`, or `"auto"` to suit the dates. The
            texts are split into earlier and later ones at the start of a period.
        date_order: `"dmy"` or `"mdy"`, for ambiguous dates such as 01/02/2024.
        embeddings: Precomputed embeddings of `texts`, for a model that was fitted on such.

    Returns:
        One row per topic, from the clearest rise to the clearest fall, with the columns `layer`, `topic`, `name`,
        `trend` (`"rising"`, `"falling"`, `"group mix"` or `"no clear change"`), `change` (in share, within groups),
        `change_low` and `change_high` (its interval, at a level of 95% for all topics jointly), and `earlier_share`
        and `later_share` (regardless of groups). `attrs["comparison"]` states what was compared with what.

    Raises:
        InputError: If the lengths differ, a date is invalid or ambiguous, or no group has texts in two periods.

    Example:
        >>> table = read_table("reviews.csv")
        >>> trends = topic_trends(model, table.texts(), table.columns["date"], {"stars": table.columns["stars"]})
        >>> trends[trends["trend"] == "rising"]
    """
    paths = assign_paths(tree, validate_texts(texts), embeddings)
    frame = build_trend_frame(tree.tree_, paths, dates, groups, period, date_order)
    if frame is None:
        raise InputError(NO_COMPARISON, "Use a shorter `period` or fewer `groups`.")
    return frame


def build_trend_frame(
    tree: TopicTree,
    paths: TopicPaths,
    dates: Iterable[Any],
    groups: Mapping[str, Iterable[Any]] | None,
    period: str,
    date_order: str | None,
) -> pd.DataFrame | None:
    """Return the result of `topic_trends` for assigned texts, or None if no stratum has rows in two periods."""
    if not isinstance(groups, Mapping | None):
        raise InputError(f'`groups` must map names to columns, as in {{"stars": stars}}, got {type(groups).__name__}.')
    rows: Any = range(len(paths.is_outlier))
    days = parse_dates(validate_column_length(rows, "dates", dates), date_order)
    strata, stratum_columns, ignored_columns = np.zeros(len(rows), int), [], []
    for name, values in (groups or {}).items():
        labels = normalize_group_labels(validate_column_length(rows, str(name), values))
        value_indices, distinct_labels = pd.factorize(np.array(labels, object))
        if is_determined_by_date(days, value_indices):
            ignored_columns.append(str(name))
        else:
            stratum_columns.append(str(name))
            strata = pd.factorize(strata * (len(distinct_labels) + 1) + value_indices + 1)[0]

    is_counted = ~paths.is_outlier & ~np.isnat(days)
    starts, periods = np.unique(compute_period_starts(days, period)[0][is_counted], return_inverse=True)
    offsets = np.cumsum([0, *tree.layer_sizes])
    frame = compute_trends(paths.topics[:, is_counted] + offsets[:-1, None], offsets[-1], periods, strata[is_counted])
    if frame is None:
        return None

    comparison = f"Rows from {starts[frame.attrs['split_period']]} on are compared with earlier rows"
    comparison += f" that have the same {' and '.join(stratum_columns)}." if stratum_columns else "."
    if omitted_count := len(periods) - frame.attrs["compared_row_count"]:
        comparison += f" Omitted for lack of such a counterpart: {omitted_count:,} of {len(periods):,} rows."
    if ignored_columns:
        comparison += f" Not held constant, because the date determines it: {', '.join(ignored_columns)}."
    names = pd.DataFrame(
        [(layer, *item) for layer in range(len(tree.layers)) for item in enumerate(tree.get_names(layer))],
        columns=["layer", "topic", "name"],
    )
    existing = [offsets[layer] + topic for layer in range(len(tree.layers)) for topic in tree.list_topics(layer)]
    frame = names.loc[frame.index[frame.index.isin(existing)]].join(frame).reset_index(drop=True)
    frame.attrs = {"comparison": comparison}
    return frame


def is_determined_by_date(days: NDArray[np.datetime64], value_indices: Counts) -> bool:
    """Return whether a group column's values succeed one another in time, like years, so that it cannot be a stratum.

    Args:
        days: The result of `parse_dates`.
        value_indices: The index of each row's value, or -1 for a missing value.
    """
    is_known = ~np.isnat(days) & (value_indices >= 0)
    order = np.argsort(days[is_known])
    sorted_days, values = days[is_known][order], value_indices[is_known][order]
    is_change = values[1:] != values[:-1]
    # Each value forms one run, and no day has two values.
    is_one_run_each = is_change.sum() == len(np.unique(values)) - 1
    return bool(is_change.any() and is_one_run_each and (sorted_days[1:] > sorted_days[:-1])[is_change].all())


def compute_trends(topics: Counts, topic_count: int, periods: Counts, strata: Counts) -> pd.DataFrame | None:
    """Compare each topic's share of the later rows with its share of the earlier rows of the same stratum.

    Args:
        topics: The topic of each row in each layer, as indices below `topic_count`, of shape `(num_layers, num_rows)`.
        topic_count: The number of topics in all layers.
        periods: The index of each row's period.
        strata: The index of each row's stratum.

    Returns:
        The statistical columns of `topic_trends`, in its order and indexed by topic, with the `attrs` `split_period`
        and `compared_row_count`. None if no stratum has rows in two periods.
    """
    split_period = _select_split_period(periods, strata)
    if not split_period:
        return None
    is_later = periods >= split_period
    z_score = -NormalDist().inv_cdf(ERROR_RATE / 2 / len(np.unique(topics)))  # Bonferroni's correction
    change, low, high = _estimate_changes(topics, topic_count, is_later, strata, z_score)
    _, overall_low, overall_high = _estimate_changes(topics, topic_count, is_later, np.zeros_like(strata), z_score)
    conditions = {"rising": low > 0, "falling": high < 0, "group mix": (overall_low > 0) | (overall_high < 0)}
    trend = np.select(list(conditions.values()), list(conditions), "no clear change")
    frame = pd.DataFrame({"trend": trend, "change": change, "change_low": low, "change_high": high})
    for name, is_in_half in (("earlier_share", ~is_later), ("later_share", is_later)):
        frame[name] = np.bincount(topics[:, is_in_half].ravel(), minlength=topic_count) / is_in_half.sum()
    is_compared = np.isin(strata, strata[is_later]) & np.isin(strata, strata[~is_later])
    frame.attrs = {"split_period": split_period, "compared_row_count": int(is_compared.sum())}
    return frame.iloc[np.lexsort([-change, -np.clip(0, low, high)])]


def compute_wilson_interval(counts: Counts, totals: Counts) -> tuple[Floats, Floats]:
    """Return the bounds of the 95% Wilson score interval of `counts / totals`."""
    z_squared = NormalDist().inv_cdf(ERROR_RATE / 2) ** 2
    center = (counts + z_squared / 2) / (totals + z_squared)
    margin = np.sqrt(z_squared * (counts * (totals - counts) / totals + z_squared / 4)) / (totals + z_squared)
    return np.clip(center - margin, 0, counts / totals), np.clip(center + margin, counts / totals, 1)


def pool_periods(totals: Iterable[int]) -> Counts:
    """Pool consecutive periods until they have `MIN_POOLED_ROW_COUNT` rows, and return the pool index of each.

    The remaining periods join the last pool. Their index is -1 if there is no pool.
    """
    pools, pool_count, pending_row_count = [], 0, 0
    for total in totals:
        pools.append(pool_count)
        pending_row_count += total
        if pending_row_count >= MIN_POOLED_ROW_COUNT:
            pool_count, pending_row_count = pool_count + 1, 0
    return np.minimum(np.array(pools, int), pool_count - 1)


def _select_split_period(periods: Counts, strata: Counts) -> int:
    """Return the first later period of the split with the largest Mantel-Haenszel weight, or 0 if none has any."""
    counts = pd.DataFrame({"stratum": strata, "period": periods}).groupby(["stratum", "period"]).size()
    by_stratum = counts.groupby(level="stratum")
    totals, after = by_stratum.transform("sum"), by_stratum.cumsum()
    before = after - counts
    # The increase of a stratum's weight when the split moves past one of its periods.
    increments = (after * (totals - after) - before * (totals - before)) / totals
    weights = np.bincount(counts.index.get_level_values("period") + 1, increments, minlength=1).cumsum()
    if weights.max() < 0.25:  # A stratum with rows in two periods has a weight of at least 0.5.
        return 0
    return int(np.flatnonzero(weights >= weights.max() * (1 - 1e-9))[-1])


def _estimate_changes(
    topics: Counts, topic_count: int, is_later: NDArray[np.bool], strata: Counts, z_score: float
) -> tuple[Floats, Floats, Floats]:
    """Return each topic's Mantel-Haenszel difference of shares, and the bounds of its interval."""
    shape = (strata.max() + 1, topic_count)
    earlier_totals, later_totals = (np.bincount(strata[mask], minlength=shape[0]) for mask in (~is_later, is_later))
    totals = earlier_totals + later_totals
    weights = earlier_totals * later_totals / np.maximum(totals, 1)

    def compute_shares(mask: NDArray[np.bool], denominators: Counts) -> csr_array:
        indices = np.tile(strata[mask], len(topics)), topics[:, mask].ravel()
        counts = csr_array((np.ones(len(indices[0])), indices), shape)
        counts.data /= np.repeat(denominators, np.diff(counts.indptr))
        return counts

    def sum_variances(shares: csr_array, denominators: Counts, factors: Floats) -> Floats:
        return (factors / np.maximum(denominators, 1)) @ (shares - shares * shares)

    earlier, later = compute_shares(~is_later, earlier_totals), compute_shares(is_later, later_totals)
    null_variance = sum_variances(compute_shares(np.ones_like(is_later), totals), totals - 1, weights * totals)
    sample_variance = sum_variances(earlier, earlier_totals, weights**2) + sum_variances(
        later, later_totals, weights**2
    )
    change = weights @ (later - earlier) / weights.sum()
    margin = (z_score * np.sqrt(np.maximum(null_variance, sample_variance)) + 0.5) / weights.sum()
    return change, np.maximum(change - margin, -1), np.minimum(change + margin, 1)
