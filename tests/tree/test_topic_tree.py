"""`TopicTree`, its default names and its rendering."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest

from topicvae import InputError, TopicTree
from topicvae.tree.formatting import render_topic_list, render_tree, render_tree_html
from topicvae.tree.naming import generate_tree_names
from topicvae.tree.topic_tree import TopicLayer

TREE = TopicTree(
    [
        TopicLayer(
            [0.1, 0.2, 0.3, 0.4],
            [["soup", "bread"], ["comet", "orbit"], ["tea", "milk"], ["moon", "sun"]],
            [0, 1, 2, 1],
        ),
        TopicLayer([0.1, 0.6, 0.3], [["food", "meal"], ["sky", "star"], ["cup", "pot"]], [1, 0, 1]),
        TopicLayer([0.6, 0.4], [["space", "void"], ["home", "dish"]]),
    ]
)


def test_ancestors_compose_parents():
    assert [TREE.get_ancestors(layer).tolist() for layer in range(3)] == [[0, 1, 2, 3], [0, 1, 2, 1], [1, 0, 1, 0]]
    np.testing.assert_array_equal(TREE.get_ancestors(-1), TREE.get_ancestors(2))


def test_json_round_trip():
    tree = TREE.rename_topic(0, 1, "Comets")
    assert TopicTree.from_dict(json.loads(json.dumps(asdict(tree)))) == tree


def test_rename_returns_a_copy_and_an_empty_name_restores_the_default():
    renamed = TREE.rename_topic(-1, 1, "  At \n home ")
    assert (renamed.get_names(2), TREE.get_names(2)) == (["space, void", "At home"], ["space, void", "home, dish"])
    assert renamed.rename_topic(2, 1, "At home") == renamed
    assert renamed.rename_topic(2, 1, "") == renamed.rename_topic(2, 1, None) == TREE


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tree: tree.get_prevalence(3), "no layer 3"),
        (lambda tree: tree.get_top_words(0, 0), "top_n"),
        (lambda tree: tree.get_parents(-1), "broadest"),
        (lambda tree: tree.rename_topic(0, 4, "Name"), "topic"),
        (lambda tree: tree.rename_topic(0, 0, 5), "must be a string"),
        (lambda tree: tree.rename_topic(0, 0, "x" * 201), "at most 200"),
        (lambda tree: tree.rename_topic(0, 0, "Name").rename_topic(0, 1, "Name"), "0.0 is already called"),
        (lambda tree: render_tree(tree, depth=0), "depth"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call(TREE)


def test_default_names_skip_repeated_stems_and_are_unique():
    words = ["taco", "tacos", "x", "policy", "policies", "salsa", "lime"]
    [names] = generate_tree_names([[words] * 5], {}, {}, {"0.1": "Custom"})
    assert names[:4] == ["taco, policy, salsa", "Custom", "taco, policy, lime", "taco, policy, x"]
    assert len(set(generate_tree_names([[words] * 9], {}, {}, {})[0])) == 9


def test_tree_is_rendered_with_children_below_parents_by_prevalence():
    assert render_tree(TREE.rename_topic(1, 2, "[bold]Drinks :tea:"), top_n=1).splitlines() == [
        "2.0 (60.0%) [space, void] space",
        "└─ 1.1 (60.0%) [sky, star] sky",
        "   ├─ 0.3 (40.0%) [moon, sun] moon",
        "   └─ 0.1 (20.0%) [comet, orbit] comet",
        "2.1 (40.0%) [home, dish] home",
        "├─ 1.2 (30.0%) [[bold]Drinks :tea:] cup",
        "│  └─ 0.2 (30.0%) [tea, milk] tea",
        "└─ 1.0 (10.0%) [food, meal] food",
        "   └─ 0.0 (10.0%) [soup, bread] soup",
    ]
    assert render_tree(TREE, depth=1) == "2.0 (60.0%) [space, void] space, void\n2.1 (40.0%) [home, dish] home, dish"


def test_rendering_omits_the_words_that_exceed_the_width():
    tree = replace(TREE, phrases={"2.0": ["宇宙"], "1.1": ["night sky"], "0.3": ["phases of the moon"]})
    assert render_tree(tree, width=30).splitlines()[:3] == [
        "2.0 (60.0%) [宇宙] space, void",
        "└─ 1.1 (60.0%) [night sky] sky",
        "   ├─ 0.3 (40.0%) [phases of the moon]",
    ]


def test_names_follow_their_precedence_and_are_distinct_in_the_whole_tree():
    phrases = {
        "0.0": ["hot soup"],
        "0.1": ["the Comets", "comet tail"],
        "0.2": ["teas & green"],
        "0.3": ["comet tails", "full moon"],
        "1.0": ["food"],
        "1.1": ["night sky"],
        "1.2": ["green tea", "tea & milk"],
        "2.0": ["skies of night"],
    }
    titles = {"0.0": "Soups", "1.0": "Meals", "2.1": "meal"}
    tree = replace(TREE, phrases=phrases, titles=titles, custom_names={"0.0": "Comet"})
    assert [tree.get_names(layer) for layer in range(3)] == [
        ["Comet", "comet, orbit", "teas & green", "comet tails"],
        ["Meals", "night sky", "tea & milk"],
        ["space, void", "home, dish"],
    ]


def test_rendering_ignores_the_terminal(monkeypatch):
    tree = TREE.rename_topic(0, 0, "long " * 39)
    expected = render_tree(tree)
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
        assert render_tree(tree) == expected


def test_html_escapes_names():
    html = render_tree_html(TREE.rename_topic(0, 0, "<b>$x$</b>"))
    assert "[&lt;b&gt;<span>$</span>x<span>$</span>&lt;/b&gt;]" in html
    assert html.count("<details>") == 5


def test_topic_list_prints_samples_below_their_topic():
    tree = TopicTree([TopicLayer([0.25, 0.75], [["soup"], ["comet"]])])
    assert render_topic_list(tree, samples={1: ["A comet."]}) == "1 (75.0%) comet\n    A comet.\n0 (25.0%) soup"
    assert render_topic_list(TopicTree([TopicLayer([], [])])) == "This model has no topics."
