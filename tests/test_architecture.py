"""Rules for the import graph. pyproject.toml has the order of the layers, which import-linter checks."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]
REGISTRATION_SCRIPT = """
import sys
from transformers import GenerationMixin, PreTrainedModel

initial_modules = set(sys.modules)
import topicvae

added_packages = {name.split(".")[0] for name in sys.modules.keys() - initial_modules}
assert not added_packages & {"evaluate", "datasets", "sklearn", "pyarrow"}, added_packages

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.pipelines import get_supported_tasks
from topicvae.models.modeling_fetlm import FetLmForCausalLM

assert "topicvae.estimators.base" not in sys.modules
assert "topic-classification" in get_supported_tasks()
assert type(AutoModel.from_config(AutoConfig.for_model("dcetm"))) is topicvae.DcEtmModel
assert type(AutoModelForCausalLM.from_config(AutoConfig.for_model("fetlm"))) is FetLmForCausalLM
assert topicvae.metrics.npmi
from topicvae import *
"""


def iter_syntax_nodes(*directories):
    for directory in directories:
        for path in (ROOT / directory).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                yield path, node


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_modules_have_no_import_cycle():
    graph = grimp.build_graph("topicvae", exclude_type_checking_imports=False, cache_dir=None)
    dependencies = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "topicvae.errors" in dependencies["topicvae.validation"]
    TopologicalSorter(dependencies).prepare()  # raises CycleError


def test_no_private_name_is_imported():
    """Attribute access to private names is checked by ruff's SLF001."""
    violations = [
        f"{path}: {alias.name}"
        for path, node in iter_syntax_nodes("src", "benchmarks", "examples", "docs")
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if any(map(is_private, f"{getattr(node, 'module', '')}.{alias.name}".split(".")))
    ]
    assert not violations


def test_examples_import_only_public_names():
    import topicvae

    imports = [
        (node.module, alias.name)
        for _, node in iter_syntax_nodes("examples")
        if isinstance(node, ast.ImportFrom) and node.module.startswith("topicvae")
        for alias in node.names
    ]
    assert imports
    assert set(imports) <= {("topicvae", name) for name in topicvae.__all__}


def test_import_registers_auto_classes_and_defers_the_estimators_and_their_dependencies():
    subprocess.run([sys.executable, "-c", REGISTRATION_SCRIPT], check=True)
