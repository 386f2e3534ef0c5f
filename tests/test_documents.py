"""Every code block of the README, the docs, the notebook and the model cards runs, and every link resolves."""

import csv
import doctest
import gzip
import importlib
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from base_models import save_base_model, save_chat_model
from commands import run_cli
from huggingface_hub import ModelCard
from mock_hub import Repo

import topicvae.metrics
from topicvae import TopicGenerator
from topicvae.estimators.topic_generator import presets as generator_presets
from topicvae.estimators.topic_model import presets as topic_model_presets
from topicvae.report import chat_models

ROOT = Path(__file__).parents[1]
CARDS = ROOT / "model_cards"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Commands that install packages or start processes. Each is run by the named test, with smaller inputs.
COMMANDS_TESTED_ELSEWHERE = {
    "make demo": "test_make_demo_finds_themes_and_make_test_runs_tests",
    "make test": "test_make_demo_finds_themes_and_make_test_runs_tests",
    "pip install .": "test_installed_package_runs_demo_and_loads_metrics",
    "accelerate launch examples/train_dcetm.py": "test_accelerate_launches_dcetm_example",
    "accelerate launch examples/train_fetlm.py": "test_accelerate_launches_fetlm_example",
}
GENERATOR_SETTINGS = {"max_steps": 2, "embedding_size": 32, "hidden_size": 32}
pytestmark = pytest.mark.filterwarnings(
    "ignore::topicvae.CollapsedLatentWarning", "ignore::topicvae.NoKnownWordsWarning"
)


def run_shell_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "topicvae":
        assert run_cli(*arguments) == 0, line
    elif arguments[:1] == ["-m"] and arguments[1].startswith("benchmarks."):
        # A benchmark takes minutes on the real corpora. tests/benchmarks runs the scripts on small ones.
        importlib.import_module(arguments[1]).build_parser().parse_args(arguments[2:])
    else:
        assert line.startswith(tuple(COMMANDS_TESTED_ELSEWHERE)), line


def run_code_blocks(page, **namespace):
    blocks = CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))
    assert blocks
    for language, code in blocks:
        assert language in ("python", "pycon", "sh", "text", "math")
        if language == "python":
            exec(code, namespace)
        elif language == "pycon":
            for example in doctest.DocTestParser().get_examples(code):
                exec(example.source, namespace)
        elif language == "sh":
            for line in filter(None, code.replace("\\\n", " ").splitlines()):
                run_shell_command(line)


def write_reviews(path, texts):
    rows = [(text, f"2024-{index % 12 + 1:02}-15", index % 5 + 1) for index, text in enumerate(texts)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "date", "stars"), *rows])


def publish_files(repositories, name, files):
    repositories[name] = Repo()
    repositories[name].commit({file_name: path.read_bytes() for file_name, path in files.items()})


@pytest.fixture(scope="module")
def example_files(texts, model_directory, tmp_path_factory):
    """Create the files and models that the docs refer to."""
    directory = tmp_path_factory.mktemp("docs")
    write_reviews(directory / "reviews.csv", [*texts[:200], *["Gold and silver coins"] * 3])
    write_reviews(directory / "other-reviews.csv", texts[200:300])
    write_reviews(directory / "negative.csv", texts[:20])
    write_reviews(directory / "positive.csv", texts[20:40])
    shutil.copytree(model_directory, directory / "my-tree")
    TopicGenerator(4, settings=GENERATOR_SETTINGS).fit(texts[:200]).save_pretrained(directory / "my-generator")
    save_base_model(directory / "base-model", "gpt2", texts)
    save_chat_model(directory / "chat-model")
    return directory


def override_settings(compute_settings, overrides):
    return lambda *arguments: compute_settings(*arguments) | overrides


@pytest.fixture
def short_presets(monkeypatch):
    """Shorten every preset of both models. The code blocks must run, but their results are not compared."""
    compute_settings = override_settings(generator_presets.compute_adaptive_settings, GENERATOR_SETTINGS)
    monkeypatch.setattr(generator_presets, "compute_adaptive_settings", compute_settings)
    for name, compute_settings in topic_model_presets.PRESETS.items():
        monkeypatch.setitem(topic_model_presets.PRESETS, name, override_settings(compute_settings, {"max_steps": 10}))


@pytest.fixture
def workspace(hub, example_files, short_presets, tmp_path, monkeypatch):
    """Change into a copy of the example files, and publish its models and its data on the mock Hub."""
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "workspace"))
    models = {"org/my-tree": "my-tree", "org/my-generator": "my-generator", "distilbert/distilgpt2": "base-model"}
    models[chat_models.DEFAULT_LANGUAGE_MODEL] = "chat-model"
    monkeypatch.setattr(chat_models, "MAX_LOCAL_TOKENS", 3)
    for repo_id, directory in models.items():
        publish_files(hub.models, repo_id, {path.name: path for path in Path(directory).iterdir()})
    publish_files(hub.datasets, "org/corpus", {"train.csv": Path("reviews.csv"), "test.csv": Path("other-reviews.csv")})
    monkeypatch.setattr("datasets.config.USE_PARQUET_EXPORT", False)  # that service is on another host


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text(encoding="utf-8")], ids=lambda page: page.name
)
def test_code_blocks_run(page, workspace, texts, small_demo_corpus):
    # Docstring examples may omit the import of the package's own names.
    modules = [topicvae, topicvae.metrics] if page.name == "api.md" else []
    exports = {name: getattr(module, name) for module in modules for name in module.__all__}
    run_code_blocks(page, texts=texts[:200], **exports)


def test_commands_tested_elsewhere_have_their_tests():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert not [name for name in COMMANDS_TESTED_ELSEWHERE.values() if f"def {name}(" not in sources]


def test_notebook_has_outputs_and_runs(small_demo_corpus):
    notebook = json.loads((ROOT / "docs" / "tutorial.ipynb").read_text(encoding="utf-8"))
    namespace = {}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            assert cell["outputs"]
            assert "error" not in [output["output_type"] for output in cell["outputs"]]
            exec("".join(cell["source"]), namespace)
    assert "Health care" in namespace["model"].names(0)


def test_reference_pages_are_current():
    for name, expected in runpy.run_path(str(ROOT / "docs" / "generate_references.py"))["render_pages"]().items():
        assert (ROOT / "docs" / "reference" / name).read_text(encoding="utf-8") == expected, "Run `make docs`."


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text(encoding="utf-8"))


def test_relative_links_resolve():
    broken_links = []
    for page in [*PAGES, CARDS / "README.md"]:
        for target, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", read_prose(page)):
            path = page.parent / target if target else page
            headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE) if anchor and path.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not path.exists() or (anchor and anchor not in anchors):
                broken_links.append(f"{page.name}: {target}#{anchor}")
    assert not broken_links


def test_changelog_and_citation_have_the_current_version():
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == topicvae.__version__
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == topicvae.__version__


def test_make_demo_finds_themes_and_make_test_runs_tests():
    def run_make(target, **variables):
        skip_installation = ["INSTALLED=", f"BIN={Path(sys.executable).parent}"]
        command = ["make", target, *skip_installation]
        return subprocess.check_output(command, cwd=ROOT, env=os.environ | variables, encoding="utf-8")

    demo_output = run_make("demo")
    topics = [set(re.findall(r"\w+", line)) for line in demo_output.splitlines()]
    for theme in [{"treaty", "spain", "minister"}, {"army", "navy", "naval"}, {"gold", "silver", "banks", "currency"}]:
        assert any(len(theme & words) >= 2 for words in topics), theme
    # These tests need no torch, which conftest.py and the registration of the models would import.
    pytest_options = "tests/tree/test_topic_tree.py --noconftest -p no:cacheprovider --maxprocesses 1"
    test_output = run_make("test", PYTEST_ADDOPTS=pytest_options, TOPICVAE_DEFER_REGISTRATION="1")
    assert re.search(r"^\d+ passed", test_output, re.MULTILINE)


def test_card_commands_publish_models_on_which_the_card_code_runs(
    hub, texts, example_files, tmp_path, short_presets, monkeypatch
):
    base_name = "HuggingFaceTB/SmolLM2-135M"
    publish_files(hub.models, base_name, {path.name: path for path in (example_files / "base-model").iterdir()})
    monkeypatch.setattr("topicvae.cli.train.load_demo_texts", lambda: texts)
    for corpus in ("20ng", "yelp"):
        (directory := tmp_path / "data" / corpus).mkdir(parents=True)
        for split, split_texts in (("train", texts[:200]), ("test", texts[200:210]), ("test-sample", texts[200:204])):
            lines = "\n".join(json.dumps({"text": text}) for text in split_texts)
            (directory / f"{split}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    monkeypatch.chdir(tmp_path)
    run_code_blocks(CARDS / "README.md")
    cards = list(CARDS.glob("*-*.md"))
    assert {f"ORG/{card.stem}" for card in cards} == hub.models.keys() - {base_name}
    for card in cards:
        assert ModelCard.load(card).data.eval_results
        monkeypatch.chdir(tmp_path / "runs" / card.stem)
        run_code_blocks(card)
        (pushed_card := tmp_path / "pushed.md").write_bytes(hub.models[f"ORG/{card.stem}"].get_files()["README.md"])
        run_code_blocks(pushed_card)
