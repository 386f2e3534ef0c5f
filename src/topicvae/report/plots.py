"""Plotly figures of topic frequencies, and the 2-D layout of topics."""

from __future__ import annotations

__lazy_modules__ = ["pandas", "sklearn.manifold"]

from functools import partial
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.manifold import TSNE

from ..errors import InputError
from .trends import MIN_POOLED_ROW_COUNT, compute_wilson_interval, pool_periods

MIN_TSNE_TOPIC_COUNT = 4
_PERIOD_FIELDS = ["texts", "total", "first_period", "last_period"]


def compute_topic_coordinates(topic_word: ArrayLike) -> NDArray[np.float64]:
    """Embed topics in two dimensions, by t-SNE of the Hellinger distances between their word distributions.

    Args:
        topic_word: The word distribution of each topic, of shape `(num_topics, num_words)`.

    Returns:
        Coordinates of shape `(num_topics, 2)`. Fewer than 4 topics are evenly spaced on a line.
    """
    square_roots = np.sqrt(np.asarray(topic_word))
    num_topics = len(square_roots)
    if num_topics < MIN_TSNE_TOPIC_COUNT:
        return np.array([[topic, 0.0] for topic in range(num_topics)])
    distances = np.sqrt(np.maximum(0, 1 - square_roots @ square_roots.T))
    np.fill_diagonal(distances, 0)
    tsne = TSNE(perplexity=min(15, num_topics / 3), metric="precomputed", init="random", random_state=0)
    return tsne.set_output(transform="default").fit_transform(distances).astype(float)


def plot_topics(frame: pd.DataFrame, top_n: int = 8) -> Any:
    """Plot the fraction of texts in each topic, as lines over periods or as bars by group, with 95% intervals.

    Consecutive periods are pooled until they have 30 texts, and are plotted at the one with the most texts.

    Args:
        frame: The result of `topics_over_time` or `topics_by_group`.
        top_n: The number of topics to plot. Those with the most texts are selected.

    Returns:
        A `plotly.graph_objects.Figure`.

    Raises:
        InputError: If `frame` lacks the columns of those results, or has fewer than 30 texts with a period.
    """
    from plotly import express

    facet = "period" if "period" in frame else "group"
    if facet not in frame or "total" not in frame:
        raise InputError(
            "`frame` has no `period` or `group` column, or no `total`.",
            "Pass the result of `topics_over_time` or `topics_by_group`.",
        )
    largest_topics = frame.groupby("topic")["texts"].sum().nlargest(top_n).index
    frame = frame[frame["topic"].isin(largest_topics) & frame[facet].notna()]
    if facet == "period":
        frame = _pool_thin_periods(frame)
    share = frame["texts"] / frame["total"]
    low, high = compute_wilson_interval(frame["texts"].to_numpy(), frame["total"].to_numpy())
    escape_label = partial(escape, quote=False)  # Plotly interprets HTML tags in labels
    frame = frame.assign(name=frame["name"].map(escape_label), share=share, above=high - share, below=share - low)
    options = {"y": "share", "error_y": "above", "error_y_minus": "below"}
    if facet == "period":
        figure = express.line(frame, x="period", color="name", markers=True, hover_data=_PERIOD_FIELDS, **options)
    else:
        frame = frame.assign(group=frame["group"].astype(str).map(escape_label))
        figure = express.bar(frame, x="name", color="group", barmode="group", hover_data=["texts", "total"], **options)
    figure.update_traces(error_y={"thickness": 0.7, "width": 0})
    return figure.update_layout(template="plotly_white", yaxis={"tickformat": ".0%", "rangemode": "tozero"})


def _pool_thin_periods(frame: pd.DataFrame) -> pd.DataFrame:
    """Sum the `texts` and the `total` of each topic over each pool of periods."""
    totals = frame.groupby("period")["total"].first()
    pools = pd.Series(pool_periods(totals), totals.index)
    if not (pools >= 0).any():
        raise InputError(
            f"A plot over time needs at least {MIN_POOLED_ROW_COUNT} texts with a date, got {totals.sum():.0f}.",
            "Read the counts in the data frame instead.",
        )
    periods = frame["period"].map(totals.groupby(pools).transform("idxmax"))
    pooled = frame.groupby([periods, "topic", "name"]).agg(
        texts=("texts", "sum"), total=("total", "sum"), first_period=("period", "min"), last_period=("period", "max")
    )
    return pooled.reset_index()
