"""How the names, phrases, titles and descriptions of a tree follow its edits, and how undoing restores them."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any, TypedDict

from .naming import PAIR_SEPARATOR, compute_name_stems
from .topic_tree import LABEL_FIELDS, TopicTree

MAX_PREVALENCE_CHANGE = 0.25  # relative; an ancestor that gains or loses more no longer matches its title
LEADING_WORD_COUNT = 10
MAX_PHRASE_COUNT = 10


class UndoStep(TypedDict):
    """What `undo_edit` reverts.

    Attributes:
        edit_count: The number of merges, splits, moves and deletions in the step.
        labels: For each field in `LABEL_FIELDS`, the earlier value of each key that changed, or None if it had none.
    """

    edit_count: int
    labels: dict[str, dict[str, Any]]


def create_undo_step(old_tree: TopicTree, tree: TopicTree, edit_count: int = 0) -> UndoStep:
    """Record how to restore the labels of `old_tree` in `tree`."""
    labels = {}
    for name in LABEL_FIELDS:
        old_values, values = getattr(old_tree, name), getattr(tree, name)
        if keys := [key for key in {**old_values, **values} if old_values.get(key) != values.get(key)]:
            labels[name] = {key: old_values.get(key) for key in keys}
    return UndoStep(edit_count=edit_count, labels=labels)


def update_labels(tree: TopicTree, changes: Mapping[str, Mapping[str, Any]]) -> TopicTree:
    """Return a copy of `tree` with `changes` to its label fields, without empty values and removed topics."""
    topic_keys = set(tree.list_topic_keys())
    fields: dict[str, Any] = {}
    for name in LABEL_FIELDS:
        values = {**getattr(tree, name), **changes.get(name, {})}
        fields[name] = {key: value for key, value in values.items() if value and key in topic_keys}
    return replace(tree, **fields)


def adapt_labels(old_tree: TopicTree, tree: TopicTree, edit: Mapping[str, Any]) -> TopicTree:
    """Return `tree` with labels that suit it after `edit`, which led from `old_tree` to it.

    A merged topic takes a custom name and the phrases of its parts. Any other changed topic keeps the phrases that its
    top words still support, followed by those of its children.
    """
    custom_names: dict[str, str | None] = {}
    phrases: dict[str, list[str]] = {}
    merged_topic = (edit["layer"], edit["topics"][0]) if edit["type"] == "merge" else None
    for layer, topic in sorted({*_find_changed_topics(old_tree, tree), *filter(None, [merged_topic])}):
        key, parts = f"{layer}.{topic}", edit["topics"] if (layer, topic) == merged_topic else [topic]
        parts = [part for part in old_tree.rank_topics(layer) if part in parts]
        names, words = old_tree.get_custom_names(layer), tree.layers[layer].top_words[topic]
        custom_names[key] = next((names[part] for part in [topic, *parts] if part in names), None)
        phrases[key] = _merge_phrases([_find_supported_phrases(old_tree, layer, part, words) for part in parts])
        if layer > 0:
            children = sorted(
                tree.list_children(layer, topic), key=lambda child: -tree.get_prevalence(layer - 1)[child]
            )
            phrases[key] += _merge_phrases([tree.phrases.get(f"{layer - 1}.{child}", ()) for child in children])
    changes: dict[str, Any] = {
        "custom_names": custom_names,
        "phrases": exclude_used_names(old_tree, phrases, set(tree.list_topic_keys())),
    }
    return drop_stale_labels(old_tree, update_labels(tree, changes), [edit])


def exclude_used_names(
    tree: TopicTree, phrases: Mapping[str, Sequence[str]], keys: Container[str]
) -> dict[str, list[str]]:
    """Remove from each topic's new `phrases` the names of the other topics among `keys`, so that those keep theirs."""
    owners = {
        compute_name_stems(name): key
        for layer in range(len(tree.layers))
        for topic, name in enumerate(tree.get_names(layer))
        if (key := f"{layer}.{topic}") in keys
    }
    return {
        key: [name for name in dict.fromkeys(names) if owners.get(compute_name_stems(name), key) == key][
            :MAX_PHRASE_COUNT
        ]
        for key, names in phrases.items()
    }


def drop_stale_labels(old_tree: TopicTree, tree: TopicTree, edits: Sequence[Mapping[str, Any]]) -> TopicTree:
    """Return `tree` without the titles and descriptions that applying or reverting `edits` has outdated."""
    keys = [
        f"{edit['layer']}.{topic}" for edit in edits if edit["type"] in ("merge", "split") for topic in edit["topics"]
    ]
    totals = [1.0, 1.0]
    if any(edit["type"] == "delete" for edit in edits):  # it rescales the prevalence of the remaining topics
        leaves = sorted({*old_tree.list_topics(0)} & {*tree.list_topics(0)})
        totals = [float(version.get_prevalence(0)[leaves].sum()) for version in (tree, old_tree)]
    for layer, topic in _find_changed_topics(old_tree, tree):
        if topic < old_tree.layer_sizes[layer]:
            versions = zip((old_tree, tree), totals, strict=True)
            smaller, larger = sorted(version.layers[layer].prevalence[topic] * total for version, total in versions)
            if smaller < (1 - MAX_PREVALENCE_CHANGE) * larger:
                keys.append(f"{layer}.{topic}")
    return update_labels(tree, dict.fromkeys(["titles", "descriptions"], dict.fromkeys(keys)))


def _find_changed_topics(old_tree: TopicTree, tree: TopicTree) -> list[tuple[int, int]]:
    """Return the layer and the index of each topic of `tree` whose top words differ in `old_tree`, finest first."""
    return [
        (layer, topic)
        for layer, (old_layer, new_layer) in enumerate(zip(old_tree.layers, tree.layers, strict=True))
        for topic, (old_words, words) in enumerate(zip_longest(old_layer.top_words, new_layer.top_words))
        if words and words != old_words
    ]


def _find_supported_phrases(old_tree: TopicTree, layer: int, topic: int, top_words: Sequence[str]) -> list[str]:
    """Return the topic's phrases, except those with one of its leading words that `top_words` lacks."""
    leading_words = old_tree.layers[layer].top_words[topic][:LEADING_WORD_COUNT]
    lost_stems = compute_name_stems(" ".join(leading_words)) - compute_name_stems(" ".join(top_words))
    phrases = old_tree.phrases.get(f"{layer}.{topic}", ())
    return [phrase for phrase in phrases if lost_stems.isdisjoint(compute_name_stems(phrase))]


def _merge_phrases(rankings: Sequence[Sequence[str]]) -> list[str]:
    """Combine the phrases of several topics, largest first: the shared ones, a pair of the best, and then the rest."""
    rankings = [ranking for ranking in rankings if ranking]
    counts = Counter(filter(None, chain.from_iterable(zip_longest(*rankings))))
    phrases = [phrase for phrase, count in counts.most_common() if count > 1]
    if len(rankings) > 1 and PAIR_SEPARATOR not in rankings[0][0]:
        first, second = rankings[0][0], rankings[1][0].split(PAIR_SEPARATOR)[0]
        if compute_name_stems(first).isdisjoint(compute_name_stems(second)):
            phrases.append(first + PAIR_SEPARATOR + second)
    return [*phrases, *counts]
