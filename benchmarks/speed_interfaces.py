"""This module measures the time and memory of large reports, saved models and the demos."""

import shutil
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from transformers import pipeline

from topicvae import TopicModel

from .measurement import profile_python, time_call
from .runner import Result, compute_medians
from .workload import CURRENT, Workload

LATENCY_TEXT_COUNT = 300
STARTUP_REPEATS = 3
IMPORT_OVERHEAD_SCRIPT = """
from time import perf_counter
start = perf_counter()
from transformers import PreTrainedModel
middle = perf_counter()
import topicvae
print((perf_counter() - middle) / (middle - start))
"""
REPORT_QUERY = 'service "ice cream"'
# Records when the page first paints its topics, when it has loaded its texts, and when it has painted a search result.
PAGE_OBSERVER_SCRIPT = """
const conditions = {
  listed: () => document.querySelector(".topic"),
  loaded: () => document.body?.ariaBusy === "false",
  searched: () => /matching row/.test(document.getElementById("texts-note")?.textContent),
};
window.times = {};
addEventListener("input", () => { times.typed = performance.now() });
new MutationObserver(() => {
  for (const [name, isMet] of Object.entries(conditions)) {
    if (isMet()) requestAnimationFrame(() => setTimeout(() => { times[name] ??= performance.now() }));
  }
}).observe(document, { childList: true, subtree: true, attributeFilter: ["aria-busy"] });
"""
PAGE_RESULT_EXPRESSION = """({
  interactive_seconds: times.listed / 1000,
  rendered_seconds: times.loaded / 1000,
  search_seconds: (times.searched - times.typed) / 1000,
  searchable_row_count: records.length,
})"""


def measure_report(workload: Workload, row_count: int) -> Result:
    """Profile the commands from a workbook of Yelp reviews to a report, and load the report in Chromium."""
    split = workload.loader.load_split("yelp")
    indices = np.arange(workload.scale_text_count(row_count))
    split = split.select(indices % len(split))
    # The corpus has no dates, so the rows are spread evenly over 1,400 days.
    dates = pd.Timestamp("2021-01-01") + pd.to_timedelta(indices * 7919 % 1400, unit="D")
    with tempfile.TemporaryDirectory() as directory:
        data_path, report_path = Path(directory, "reviews.xlsx"), Path(directory, "report.html")
        pd.DataFrame({"date": dates.date, "stars": split.labels, "review": split.texts}).to_excel(
            data_path,
            index=False,
            engine="xlsxwriter",
            engine_kwargs={"options": {"strings_to_formulas": False, "strings_to_urls": False}},
        )
        commands = workload.profile_commands(
            CURRENT,
            train=["train", "dcetm", data_path, "--out", "model"],
            assign=["assign", "model", data_path, "--out", "topics.xlsx"],
            report=["report", "model", data_path, "--out", report_path],
        )
        return commands | {"page": _measure_page_load(report_path)}


def measure_saved_model(workload: Workload) -> Result:
    """Return the size of the default model of 20 Newsgroups, the speed of its interfaces, and the import overhead."""
    test_texts = workload.load_texts("20ng", "test")
    latency_texts = test_texts[: workload.scale_count(LATENCY_TEXT_COUNT)]
    with tempfile.TemporaryDirectory() as directory:
        TopicModel().fit(workload.load_texts("20ng")).save_pretrained(directory)
        result = {"megabytes": sum(path.stat().st_size for path in Path(directory).iterdir()) / 1e6}
        interfaces = {
            "transform": TopicModel.from_pretrained(directory).transform,
            "topic-classification": pipeline("topic-classification", directory),
            "feature-extraction": pipeline("feature-extraction", directory, batch_size=64),
        }
        for name, predict in interfaces.items():
            result[name] = {
                "latency_seconds": median(time_call(predict, [text])[1] for text in latency_texts),
                "texts_per_second": len(test_texts) / time_call(predict, test_texts)[1],
            }
    repeats = range(workload.scale_count(STARTUP_REPEATS))
    result["import_overhead"] = median(float(profile_python(["-c", IMPORT_OVERHEAD_SCRIPT])[0]) for _ in repeats)
    return result


def measure_demo(workload: Workload, *options: str) -> Result:
    """Profile `topicvae demo` with `options`."""
    return workload.profile_commands(CURRENT, demo=["demo", *options])["demo"]


def _measure_page_load(path: Path) -> Result:
    """Return the page's size, its searchable rows, and the median seconds of its loading and of a search."""
    from playwright.sync_api import sync_playwright  # a development dependency that GPU hosts lack

    runs = []
    with sync_playwright() as playwright:
        for _ in range(STARTUP_REPEATS):
            with playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser:
                page = browser.new_page()
                page.add_init_script(PAGE_OBSERVER_SCRIPT)
                page.goto(path.as_uri())
                page.wait_for_function("() => times.loaded")
                page.get_by_role("searchbox").fill(REPORT_QUERY)
                page.wait_for_function("() => times.searched")
                runs.append(page.evaluate(PAGE_RESULT_EXPRESSION))
    return compute_medians(runs) | {"megabytes": path.stat().st_size / 1e6}
