"""The statistics of trends, against planted truths and SciPy, and their JavaScript implementation against Python."""

import shutil
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from scipy import stats
from synthetic_corpora import make_hierarchical_corpus

from topicvae import InputError, assign
from topicvae.report.trends import compute_trends, compute_wilson_interval, pool_periods, topic_trends

TEXTS, LABELS = make_hierarchical_corpus()
LEAF_COUNT, TOPIC_COUNT, PERIOD_COUNT = 12, 16, 10


def sample_rows(seed, growth=0.0, row_count=4000):
    """Sample the arguments of `compute_trends`. The strata differ in their topics, and their mix changes.

    Stratum 1 grows from 10% to 90% of the rows of strata 0 and 1, and stratum 2 starts late. In each stratum, a
    fraction `growth` of the rows of the last five periods is moved to topic 5.
    """
    generator = np.random.default_rng(seed)
    periods = generator.integers(PERIOD_COUNT, size=row_count)
    strata = (generator.random(row_count) < np.linspace(0.1, 0.9, PERIOD_COUNT)[periods]).astype(int)
    strata[(periods >= 8) & (generator.random(row_count) < 0.5)] = 2
    candidates = [generator.choice(LEAF_COUNT, row_count, p=p) for p in generator.dirichlet([2] * LEAF_COUNT, 3)]
    leaves = np.where((periods >= 5) & (generator.random(row_count) < growth), 5, np.choose(strata, candidates))
    return np.stack([leaves, LEAF_COUNT + leaves // 3]), TOPIC_COUNT, periods, strata


def has_trend(frame):
    return frame["trend"].isin(["rising", "falling"]).any()


def test_a_changing_mix_of_groups_marks_topics_no_more_often_than_the_error_rate():
    samples = [sample_rows(seed) for seed in range(60)]
    assert sum(has_trend(compute_trends(*sample)) for sample in samples) <= 3
    assert all(has_trend(compute_trends(*sample[:3], 0 * sample[3])) for sample in samples[:10])


@pytest.mark.parametrize("seed", range(5))
def test_a_topic_that_grows_within_each_group_ranks_first(seed):
    frame = compute_trends(*sample_rows(seed, growth=0.12))
    assert (frame.index[0], frame["trend"].iloc[0]) == (5, "rising")


def test_sparse_strata_mark_no_topic():
    for seed in range(10):
        topics, topic_count, periods, strata = sample_rows(seed, row_count=1500)
        assert not has_trend(compute_trends(topics, topic_count, periods, strata * 200 + np.arange(1500) % 200))


def test_change_and_interval_match_a_regression_and_the_hypergeometric_variance():
    topics, _, periods, strata = sample = sample_rows(0, growth=0.1)
    frame = compute_trends(*sample)
    is_later, is_in_topic = periods >= frame.attrs["split_period"], topics[0] == 5
    # The Mantel-Haenszel difference is the least-squares coefficient in a model with one intercept per stratum.
    design = np.column_stack([is_later, np.eye(3)[strata]])
    assert frame["change"][5] == pytest.approx(np.linalg.lstsq(design, is_in_topic)[0][0])
    masks = [strata == 0, strata == 1]
    variance = sum(stats.hypergeom(m.sum(), is_in_topic[m].sum(), is_later[m].sum()).var() for m in masks)
    weight = sum(is_later[mask].var() * mask.sum() for mask in masks)
    margin = (stats.norm.isf(0.025 / TOPIC_COUNT) * variance**0.5 + 0.5) / weight
    assert margin * (1 - 1e-9) <= frame["change"][5] - frame["change_low"][5] < margin * 1.1
    assert frame.attrs["compared_row_count"] == (strata < 2).sum()


def test_wilson_interval_matches_scipy():
    for count, total in [(0, 4), (1, 4), (30, 30), (17, 900)]:
        expected = stats.binomtest(count, total).proportion_ci(method="wilson")
        assert compute_wilson_interval(np.array(count), np.array(total)) == pytest.approx(tuple(expected))


def test_topic_trends_attributes_a_late_group_to_the_mix_and_ignores_a_year_column(topic_model):
    late_texts = [text for text, label in zip(TEXTS, LABELS, strict=True) if label == 0] * 3
    texts, years = [*TEXTS, *TEXTS, *late_texts], [2023] * 600 + [2024] * (600 + len(late_texts))
    dates, channels = [f"{year}-06-15" for year in years], [None] * 1200 + ["chat"] * len(late_texts)
    expected_topic = assign(topic_model, late_texts[:1])["topic_0"][0]

    frame = topic_trends(topic_model, texts, dates, {"channel": channels, "year": years}, period="year")
    assert not has_trend(frame)
    assert frame.set_index(["layer", "topic"])["trend"][0, expected_topic] == "group mix"
    assert frame.attrs["comparison"] == (
        "Rows from 2024-01-01 on are compared with earlier rows that have the same channel. Omitted for lack of such a"
        f" counterpart: {len(late_texts)} of {len(texts):,} rows. Not held constant, because the date determines it:"
        " year."
    )
    first = topic_trends(topic_model, texts, dates, {"year": years}).iloc[0]
    assert first[["layer", "topic", "trend"]].tolist() == [0, expected_topic, "rising"]


@pytest.mark.parametrize("date", ["2024-01-01", None])
def test_topic_trends_needs_two_periods(topic_model, date):
    with pytest.raises(InputError, match="rows in two periods"):
        topic_trends(topic_model, TEXTS[:9], [date] * 9, {"stars": range(9)})


def test_javascript_matches_python():
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.add_script_tag(content=files("topicvae.report").joinpath("trends.js").read_text())
        for seed, (row_count, stratum_factor) in enumerate([(3000, 1), (3000, 40), (12, 1), (1, 1)]):
            topics, _, periods, strata = sample_rows(seed, 0.2, row_count)
            strata = strata * stratum_factor + np.arange(row_count) % stratum_factor
            expected = compute_trends(topics, TOPIC_COUNT, periods, strata)
            rows = pd.DataFrame({"topics": topics.T.tolist(), "period": periods, "stratum": strata, "rowCount": 1})
            actual = page.evaluate(f"computeTrends({rows.to_json(orient='records')}, {TOPIC_COUNT}, {PERIOD_COUNT})")
            if expected is None:
                assert actual is None
                continue
            assert [actual["splitPeriod"], actual["comparedRowCount"]] == list(expected.attrs.values())
            assert actual["rising"] == expected.query("trend == 'rising'").index.tolist()
            assert actual["falling"] == expected.query("trend == 'falling'").index.tolist()[::-1]
            frame = pd.DataFrame(actual["topics"])[["trend", "change", "low", "high", "earlierShare", "laterShare"]]
            pd.testing.assert_frame_equal(
                frame.set_axis(expected.columns, axis=1), expected.sort_index(), check_dtype=False, atol=1e-9
            )

        counts, totals = [1, 0, 20, 3, 0, 9, 2], [4, 0, 200, 16, 15, 90, 3]
        points = pd.DataFrame(page.evaluate(f"computeShareSeries({counts}, {totals})"))
        assert page.evaluate("computeShareSeries([1], [4])") == []
    pools = pd.DataFrame({"count": counts, "total": totals}).groupby(pool_periods(totals)).sum()
    assert points["total"].tolist() == pools["total"].tolist() == [204, 31, 93]
    assert points["period"].tolist() == [2, 3, 5]
    np.testing.assert_allclose(points[["low", "high"]].T, compute_wilson_interval(pools["count"], pools["total"]))
