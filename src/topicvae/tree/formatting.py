"""Rendering of a `TopicTree` as plain text and as HTML."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from html import escape
from io import StringIO
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from ..validation import validate_integer
from .naming import join_terms
from .topic_tree import TopicTree

DEFAULT_TOP_N = 7
GUIDE_WIDTH = 3


class _Node(Tree):
    """A rich tree with three-character guides, whose label is never parsed as markup."""

    TREE_GUIDES = [("   ", "│  ", "├─ ", "└─ ")] * 3

    def __init__(self, label: str, children: list[Tree]) -> None:
        super().__init__(Text(label))
        self.children = children


def render_plain_text(*renderables: Any) -> str:
    """Render rich objects without color, wrapping or trailing spaces, whatever the terminal supports."""
    output = StringIO()
    console = Console(
        file=output,
        width=sys.maxsize,
        force_terminal=False,
        color_system=None,
        force_jupyter=False,
        legacy_windows=False,
    )
    for renderable in renderables:
        console.print(renderable)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def get_terminal_width() -> int | None:
    """Return the number of columns of standard output, or None if it is not a terminal."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def render_tree(tree: TopicTree, top_n: int = DEFAULT_TOP_N, depth: int | None = None, width: int | None = None) -> str:
    """Render one line per topic, as `layer.topic (prevalence) [name] top words`, children below their parent.

    Args:
        tree: The topics.
        top_n: The number of words per topic.
        depth: The number of layers to include, counted from the broadest. None includes all.
        width: The number of columns. The top words that would exceed it are omitted.
    """
    return render_plain_text(*_build_nodes(tree, top_n, depth, width))


def render_tree_html(tree: TopicTree) -> str:
    """Render the lines of `render_tree` as nested, collapsible HTML elements."""
    return "".join(map(_render_node_html, _build_nodes(tree, DEFAULT_TOP_N, None)))


def render_topic_list(
    tree: TopicTree, top_n: int = DEFAULT_TOP_N, samples: Mapping[int, Sequence[str]] | None = None
) -> str:
    """Render one line per topic of a one-layer tree, as `topic (prevalence) top words`.

    Args:
        tree: The topics.
        top_n: The number of words per topic.
        samples: Texts to print below each topic, keyed by topic index.
    """
    top_words, prevalence = tree.get_top_words(0, top_n), tree.get_prevalence(0)
    lines = []
    for topic in tree.rank_topics(0):
        lines.append(f"{topic} ({prevalence[topic]:.1%}) {' '.join(top_words[topic])}")
        lines += [f"    {' '.join(text.split())}" for text in (samples or {}).get(topic, ())]
    return "\n".join(lines) or "This model has no topics."


def _build_nodes(tree: TopicTree, top_n: int, depth: int | None, width: int | None = None) -> list[Tree]:
    """Return the nodes of the broadest layer. Siblings are in descending order of prevalence."""
    layer_count = len(tree.layers)
    first_layer = 0 if depth is None else max(0, layer_count - validate_integer("depth", depth, 1))
    nodes: dict[int, Tree] = {}
    for layer in range(first_layer, layer_count):
        children: dict[int, list[Tree]] = {topic: [] for topic in tree.rank_topics(layer)}
        if layer > first_layer:
            parents = tree.get_parents(layer - 1).tolist()
            for child, node in nodes.items():
                children[parents[child]].append(node)
        top_words, prevalence = tree.get_top_words(layer, top_n), tree.get_prevalence(layer)
        names, nodes = tree.get_names(layer), {}
        label_width = (width or sys.maxsize) - GUIDE_WIDTH * (layer_count - 1 - layer)
        for topic, child_nodes in children.items():
            prefix, words = f"{layer}.{topic} ({prevalence[topic]:.1%}) [{names[topic]}] ", top_words[topic]
            while words and cell_len(prefix + join_terms(words)) > label_width:
                words.pop()
            nodes[topic] = _Node(prefix + join_terms(words), child_nodes)
    return list(nodes.values())


def _render_node_html(node: Tree) -> str:
    label = escape(str(node.label)).replace("$", "<span>$</span>")  # notebooks typeset text between two $ as math
    if not node.children:
        return f"<div>{label}</div>"
    children = "".join(map(_render_node_html, node.children))
    return f'<details><summary>{label}</summary><div style="margin-left:2em">{children}</div></details>'
