"""The code that is copied into checkpoints uses only extension points that later releases of transformers will keep."""

import ast
from pathlib import Path

from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel, TokenizersBackend

import topicvae.models

# The names that transformers tells model authors to define or read, and a documented method of named tuples.
DOCUMENTED_NAMES = {
    "_attn_implementation",
    "_init_weights",
    "_no_split_modules",
    "_replace",
    "_supports_flash_attn",
    "_supports_flex_attn",
    "_supports_sdpa",
    "_tied_weights_keys",
}
LIBRARY_CLASSES = (GenerationMixin, PreTrainedConfig, PreTrainedModel, TokenizersBackend)


def find_private_library_names(sources):
    """Return the private names that `sources` override in a library class, or use without defining them."""
    defined_names, used_names = set(), set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.FunctionDef):
            defined_names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined_names.add(node.id)
        elif isinstance(node, ast.Attribute):
            (defined_names if isinstance(node.ctx, ast.Store) else used_names).add(node.attr)
    library_names = {name for library_class in LIBRARY_CLASSES for name in dir(library_class)}
    names = (defined_names & library_names) | (used_names - defined_names)
    return {name for name in names if name.startswith("_") and not name.endswith("__")} - DOCUMENTED_NAMES


def test_checkpoint_code_uses_no_private_name_of_transformers():
    sources = [path.read_text(encoding="utf-8") for path in Path(topicvae.models.__file__).parent.glob("*.py")]
    # The cache of dc-ETM's topics reads a tensor's version counter, for which torch has no public accessor.
    assert find_private_library_names(sources) == {"_version"}


def test_private_overrides_and_calls_are_detected():
    source = "class Model:\n  def _sample(self): return self._prefill(self._own_method)\n  def _own_method(self): ..."
    assert find_private_library_names([source]) == {"_sample", "_prefill"}
