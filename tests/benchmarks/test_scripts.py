import importlib
import json
import re
import shlex

import pytest

from benchmarks import update_docs
from benchmarks.runner import RESULTS_DIRECTORY

pytestmark = pytest.mark.filterwarnings(
    "ignore::topicvae.CollapsedLatentWarning", "ignore::topicvae.NoKnownWordsWarning"
)

GENERATOR_OPTIONS = """--options '{"num_topics": 2, "settings": {"max_steps": 2, "hidden_size": 16}}'"""
TINY_SETTINGS = {"max_steps": 2, "hidden_size": 16, "embedding_size": 16, "passage_tokens": 16}
TINY_GENERATOR = json.dumps({"decoder": None, "num_topics": 2, "settings": TINY_SETTINGS})
CACHE_OPTIONS = f"--model-directory generators --options '{TINY_GENERATOR}'"
SPEED_OPTIONS = "--sections hot-paths --fraction 0.002"
# Each script's arguments for one row on the tiny corpus, and the committed results that must have the same keys.
SMOKE_RUNS = [
    ("lda_comparison", "--corpora 20ng-2k --models topicvae --seeds 0 --num-topics 4 2", "lda-comparison"),
    ("ablation", "--rows 'warm start only' --num-topics 4 2", "ablation-20ng-2k"),
    ("dcetm_paper", "--rows SawETM --steps 2 --num-topics 4 2", "dcetm-paper-20ng-2k"),
    ("fetlm_paper", "--rows 'LSTM VAE' --steps 2 --samples 2 --bleu-texts 8", "fetlm-paper-ptb"),
    ("generator_quality", f"steering --rows '1,500 texts' {GENERATOR_OPTIONS}", "steering-ag_news"),
    ("prompting", f"--corpora ag_news --rows synthetic_rows {CACHE_OPTIONS}", "prompting-ag_news"),
    (
        "training_data",
        f"""--rows "2,000 synthetic, from those rows' labels" {CACHE_OPTIONS}""",
        "training-data-ag_news",
    ),
    ("latents", "--rows 'BiLSTM only, 20 free nats, no topics' --steps 2", "latents-yelp"),
    ("speed", f"{SPEED_OPTIONS} --rows 'dc-ETM, default, 20ng'", "speed-hot-paths"),
    ("speed", f"{SPEED_OPTIONS} --rows 'FET-LM, default'", "speed-hot-paths"),
]


def find_documented_commands():
    pages = [(update_docs.DOCS_DIRECTORY / name).read_text(encoding="utf-8") for name in update_docs.TABLES_BY_PAGE]
    return re.findall(r"^python -m (benchmarks\.\w+)(.*)$", "\n".join(pages), re.MULTILINE)


@pytest.mark.parametrize("page_name", update_docs.TABLES_BY_PAGE)
def test_the_committed_tables_match_the_saved_results(page_name):
    page = (update_docs.DOCS_DIRECTORY / page_name).read_text(encoding="utf-8")
    assert update_docs.render_page(page_name) == page
    assert set(update_docs.TABLE_PATTERN.findall(page)) == set(update_docs.TABLES_BY_PAGE[page_name])


@pytest.mark.parametrize(("module_name", "arguments"), find_documented_commands())
def test_a_documented_command_has_valid_options_and_rows(module_name, arguments, capsys):
    module = importlib.import_module(module_name)
    args = module.build_parser().parse_args(shlex.split(arguments))
    if "list_rows" in args:
        module.main([*shlex.split(arguments), "--list-rows"])
        row_names = capsys.readouterr().out.splitlines()
        assert row_names
        assert set(args.rows or ()) <= set(row_names)


@pytest.mark.parametrize(("script", "arguments", "experiment_name"), SMOKE_RUNS)
def test_a_script_saves_the_keys_of_the_committed_results(
    script, arguments, experiment_name, data_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # the committed results are from a CPU
    monkeypatch.setattr("benchmarks.measurement.MATMUL_SIZE", 64)
    monkeypatch.chdir(tmp_path)
    sources = [f"--source={name}={data_directory / 'tiny'}" for name in ("20ng", "ptb", "ag_news", "yelp")]
    options = [*shlex.split(arguments), *sources, "--output-directory", str(tmp_path), "--workers", "0"]

    importlib.import_module(f"benchmarks.{script}").main(options)

    [(row_name, result)] = json.loads((tmp_path / f"{experiment_name}.json").read_bytes())["rows"].items()
    committed_rows = json.loads((RESULTS_DIRECTORY / f"{experiment_name}.json").read_bytes())["rows"]
    assert committed_rows[row_name].keys() <= result.keys()
