import json
from functools import partial

import pytest

from benchmarks.runner import Experiment, create_parser, run_experiments


@pytest.fixture
def run_rows(tmp_path):
    """Return a function that runs an experiment in this process and returns its saved rows."""

    def run(rows, *options, settings=None, repeats=1):
        args = create_parser("").parse_args(["--output-directory", str(tmp_path), "--workers", "0", *options])
        run_experiments([Experiment("org/corpus", rows, settings or {})], args, repeats)
        return json.loads((tmp_path / "org-corpus.json").read_bytes())["rows"]

    return run


def test_repeats_save_the_median_of_each_value(run_rows):
    durations = iter([9.0, 1.0, 2.0])
    row = run_rows({"row": lambda: {"fit": {"seconds": next(durations)}, "name": "text"}}, repeats=3)["row"]
    assert (row["fit"], row["name"], row["run_count"]) == ({"seconds": 2.0}, "text", 3)


def test_a_new_result_replaces_only_its_row_unless_the_run_is_resumed(run_rows):
    run_rows({name: partial(dict, value=1) for name in "ab"})
    rows = {name: partial(dict, value=2) for name in "abc"}

    assert {name: row["value"] for name, row in run_rows(rows, "--rows", "a").items()} == {"a": 2, "b": 1}
    assert {name: row["value"] for name, row in run_rows(rows, "--resume").items()} == {"a": 2, "b": 1, "c": 2}


def test_a_failed_row_does_not_stop_the_others(run_rows):
    with pytest.raises(SystemExit, match=r"\['invalid'\] failed"):
        run_rows({"invalid": partial(int, "x"), "valid": dict})
    assert list(run_rows({})) == ["valid"]


def test_unknown_rows_and_changed_settings_are_rejected(run_rows):
    run_rows({"row": dict}, settings={"steps": 1})
    with pytest.raises(SystemExit, match=r"unknown names \['absent'\]"):
        run_rows({"row": dict}, "--rows", "absent", settings={"steps": 1})
    with pytest.raises(SystemExit, match="has the settings"):
        run_rows({"row": dict}, settings={"steps": 2})
