"""This module runs the rows of an experiment and saves their results as JSON."""

import argparse
import json
import logging
import multiprocessing
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from .corpora import add_corpus_options
from .measurement import describe_hardware

logger = logging.getLogger(__name__)

RESULTS_DIRECTORY = Path(__file__).parent / "results"
SIGNIFICANT_DIGITS = 6

type Result = dict[str, Any]
type Measurement = Callable[[], Result]


@dataclass(frozen=True)
class Experiment:
    """A group of measurements that are saved in one file.

    Attributes:
        name: The stem of the file name.
        rows: By row name, a picklable function that returns the row's result.
        settings: The options that all rows depend on. One file never mixes different settings.
    """

    name: str
    rows: Mapping[str, Measurement]
    settings: Result = field(default_factory=dict)

    def get_path(self, directory: Path) -> Path:
        """Return the path of the result file in `directory`."""
        # The name can include a corpus that was given as a Hub ID or as a path.
        return directory / (re.sub(r"[^\w.-]+", "-", self.name) + ".json")


def create_parser(description: str) -> argparse.ArgumentParser:
    """Create a parser with the options that every benchmark script accepts."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_corpus_options(parser)
    group = parser.add_argument_group("execution")
    group.add_argument(
        "--output-directory",
        type=Path,
        default=RESULTS_DIRECTORY,
        metavar="DIRECTORY",
        help="where to save the JSON results (default: benchmarks/results)",
    )
    group.add_argument("--rows", nargs="+", metavar="NAME", help="run only these rows")
    group.add_argument("--list-rows", action="store_true", help="print the names of the rows and exit")
    group.add_argument("--resume", action="store_true", help="skip the rows that are already saved")
    group.add_argument(
        "--workers",
        type=int,
        default=1,
        metavar="N",
        help="rows to run in parallel, each in a new process; 0 runs them in this process (default: %(default)s)",
    )
    return parser


def run_experiments(experiments: Sequence[Experiment], args: argparse.Namespace, repeats: int = 1) -> None:
    """Run the selected rows, and save and print each result as soon as it is available.

    A result replaces the saved row of the same name. The other rows of the file are kept.

    Args:
        experiments: The experiments to run, in order.
        args: The options of `create_parser`.
        repeats: The number of runs of each row. The median of each value is saved.

    Raises:
        SystemExit: If `args.rows` has an unknown name, a result file has other settings, or a row fails.
    """
    row_names = list(dict.fromkeys(name for experiment in experiments for name in experiment.rows))
    if args.list_rows:
        print(*row_names, sep="\n")
        return
    unknown_names = sorted(set(args.rows or ()) - set(row_names))
    if unknown_names:
        sys.exit(f"--rows has the unknown names {unknown_names}. Choose from {row_names}.")

    # Every file is validated before the first measurement starts.
    records = [_load_record(experiment, args.output_directory) for experiment in experiments]
    failed_rows = []
    for experiment, record in zip(experiments, records, strict=True):
        names = [name for name in experiment.rows if args.rows is None or name in args.rows]
        if args.resume:
            names = [name for name in names if name not in record["rows"]]
        runs = defaultdict(list)
        # The repetitions are interleaved, so that a drift in the machine's speed affects all rows equally.
        for name, get_result in _submit_rows(experiment, names * repeats, args.workers):
            try:
                runs[name].append(get_result())
            except Exception:
                logger.exception("Row %r of %s failed.", name, experiment.name)
                failed_rows.append(name)
                continue
            record["rows"][name] = compute_medians(runs[name]) | {"run_count": len(runs[name])}
            _save_record(record, experiment.get_path(args.output_directory))
            print(f"{experiment.name} | {name} | {json.dumps(record['rows'][name])}", flush=True)
    if failed_rows:
        sys.exit(f"The rows {failed_rows} failed, and the others are saved. Repeat them with --rows.")


def compute_medians(runs: Sequence[Any]) -> Any:
    """Combine nested dictionaries: each number becomes its median, and any other value is that of the last run."""
    last_run = runs[-1]
    if isinstance(last_run, dict):
        return {key: compute_medians([run[key] for run in runs]) for key in last_run}
    if isinstance(last_run, int | float):
        return median(runs)
    return last_run


def _submit_rows(experiment: Experiment, names: list[str], worker_count: int) -> Iterator[tuple[str, Measurement]]:
    """Yield each name with a function that blocks until the row's result is available."""
    if worker_count == 0:
        for name in names:
            yield name, partial(_run_row, experiment.rows[name])
        return
    # A new process for each row isolates its peak memory and its caches.
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    try:
        futures = [pool.submit(_run_row, experiment.rows[name]) for name in names]
        for name, future in zip(names, futures, strict=True):
            yield name, future.result
    finally:
        pool.shutdown(cancel_futures=True)


def _run_row(measure: Measurement) -> Result:
    start = time.perf_counter()
    result = measure() | {"hardware": describe_hardware()}
    result["total_seconds"] = round(time.perf_counter() - start)
    # The round trip converts NumPy scalars and rounds every float.
    serialized = json.dumps(result, default=lambda scalar: scalar.item())
    return json.loads(serialized, parse_float=lambda text: float(f"{float(text):.{SIGNIFICANT_DIGITS}g}"))


def _load_record(experiment: Experiment, directory: Path) -> Result:
    path = experiment.get_path(directory)
    if not path.exists():
        return {"settings": experiment.settings, "rows": {}}
    record = json.loads(path.read_bytes())
    if record["settings"] != experiment.settings:
        sys.exit(
            f"{path} has the settings {record['settings']}, but this run has {experiment.settings}. "
            "Delete the file, or pass another --output-directory."
        )
    return record


def _save_record(record: Result, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(record, ensure_ascii=False) + "\n", encoding="utf-8")
    temporary_path.replace(path)
