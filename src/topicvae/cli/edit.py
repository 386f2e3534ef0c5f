"""The `edit` and `rename` commands. Without --data, they import no torch if the directory permits that."""

from __future__ import annotations

__lazy_modules__ = [
    "topicvae.estimators.topic_model.estimator",
    "topicvae.estimators.topic_model.saved_model",
    "topicvae.estimators.topic_model.tree_editor",
    "topicvae.hub.model_directory",
    "topicvae.io.atomic",
    "topicvae.io.spooling",
    "topicvae.tree.edit_table",
    "topicvae.tree.labels",
    "topicvae.tree.topic_tree",
]

import sys
from argparse import SUPPRESS, Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError, ModelFolderError
from ..estimators.topic_model.estimator import TopicModel
from ..estimators.topic_model.saved_model import SavedTopicModel
from ..estimators.topic_model.tree_editor import TreeEditor
from ..hub.model_directory import DCETM, read_model_type, read_topic_tree, save_topic_names
from ..io.atomic import lock_directory
from ..io.spooling import spool_texts
from ..tree.edit_table import get_merge_targets
from ..tree.labels import create_undo_step
from ..tree.topic_tree import TopicTree
from .arguments import Subparsers, add_command, add_data_arguments, parse_positive_integer, parse_topic_id
from .loading import load_topic_model, open_data


class _AppendEdit(Action):
    """Collects the edits of all types in command-line order, as pairs of a type and its parsed arguments."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: Any, option: str | None = None) -> None:
        id_count = {"rename": 1, "from": 0}.get(self.const, len(values))
        try:
            arguments = [*map(parse_topic_id, values[:id_count]), *values[id_count:]]
        except ArgumentTypeError as error:
            raise ArgumentError(self, str(error)) from None
        namespace.edits = [*namespace.edits, (self.const, arguments)]


def add_parsers(commands: Subparsers) -> None:
    """Add `edit` and `rename`."""
    parser = add_command(
        commands,
        "edit",
        run_edit,
        "merge, split, move, delete or rename topics, or undo that",
        'my-tree --merge 0.3 0.5 --rename 0.3 "Lost luggage"\nmy-tree --split 0.7 --data reviews.csv\n'
        "my-tree --from topics.xlsx\nmy-tree --undo",
        conflict_handler="resolve",  # --split selects a topic here
    )
    parser.add_argument("model", type=Path, metavar="DIR", help="the directory of a dc-ETM model")
    group = parser.add_argument_group(
        "edits", "They apply in the given order, all or none. TOPIC is an id such as 0.3."
    )
    add_data_arguments(parser, required=False)
    for name, count, metavar, description in [
        ("merge", "+", "TOPIC", "merge topics of one layer into the first of them"),
        ("split", 1, "TOPIC", "divide a topic by the texts of --data"),
        ("move", 2, ("TOPIC", "PARENT"), "give a topic another parent"),
        ("delete", "+", "TOPIC", "remove topics, whose rows become outliers"),
        ("rename", 2, ("TOPIC", "NAME"), "name a topic; an empty name restores the default"),
        ("from", 1, "FILE", "apply the changes in a table from `topics --out` or from the report"),
        ("undo", 0, None, "revert the last edit command; repeat it to go further back"),
    ]:
        options: dict[str, Any] = {"dest": "edits", "default": [], "const": name, "nargs": count, "metavar": metavar}
        group.add_argument(f"--{name}", action=_AppendEdit, help=description, **options)
    group.add_argument(
        "--parts", type=parse_positive_integer, default=2, metavar="N", help="the parts of each split (default: 2)"
    )
    parser.add_argument(
        "--data-split",
        dest="split",
        default=SUPPRESS,
        metavar="NAME",
        help="the split of a Hub dataset (default: train)",
    )

    parser = add_command(
        commands, "rename", run_rename, "assign a custom name to a topic", 'my-tree 0.3 "Late delivery"'
    )
    parser.add_argument("model", type=Path, metavar="DIR", help="the directory of a dc-ETM model")
    parser.add_argument("topic", type=parse_topic_id, metavar="LAYER.TOPIC", help="the topic, as `topics` prints it")
    parser.add_argument("name", metavar="NAME", help="the new name; an empty one restores the default name")


def run_edit(args: Namespace) -> None:
    """Apply the edits as one undo step, save the model, and print what has changed."""
    directory, edit_types = args.model.expanduser(), [edit_type for edit_type, _ in args.edits]
    undo_count = edit_types.count("undo")
    if not edit_types:
        raise InputError("No edit is given.", "Use --merge, --split, --move, --delete, --rename, --from or --undo.")
    if "undo" in edit_types[undo_count:]:
        raise InputError("--undo follows another edit.", "Put it first.")
    if ("split" in edit_types) != (args.data is not None):
        raise InputError("--split and --data require each other.", "Pass both, or --from for a table of topics.")
    _validate_local_directory(directory)
    texts = spool_texts(open_data(args).iter_texts(args.text_column)) if args.data else None
    with lock_directory(directory):
        model: SavedTopicModel | TopicModel | None = None if args.data else SavedTopicModel.open_directory(directory)
        if model is not None:
            changes = _apply_edits(model, args, undo_count, texts)
        if model is None or (isinstance(model, SavedTopicModel) and not model.can_save):
            model = load_topic_model(directory)
            changes = _apply_edits(model, args, undo_count, texts)
        if not (changes or undo_count):
            print("Nothing has changed.", file=sys.stderr)
            return
        if isinstance(model, SavedTopicModel):
            model.save()
        else:
            model.save_pretrained(directory)
    print(*changes, sep="\n")
    print(f"Saved to {args.model}." + ("" if undo_count else " --undo reverts this."), file=sys.stderr)


def run_rename(args: Namespace) -> None:
    """Store the name in the saved tree, or save the whole model again if that tree is unusable."""
    directory, (layer, topic) = args.model.expanduser(), args.topic
    _validate_local_directory(directory)
    with lock_directory(directory):
        tree = read_topic_tree(directory) if read_model_type(directory) == DCETM.model_type else None
        if tree is None:
            load_topic_model(directory).rename(layer, topic, args.name).save_pretrained(directory)
        else:
            renamed_tree = tree.rename_topic(layer, topic, args.name)
            save_topic_names(renamed_tree, directory, create_undo_step(tree, renamed_tree))


def _validate_local_directory(directory: Path) -> None:
    if not directory.is_dir():
        raise ModelFolderError(
            f"There is no directory {directory}.",
            "Check the path. To edit a model from the Hub, first run `hf download REPO --local-dir DIR`.",
        )


def _apply_edits(model: TreeEditor, args: Namespace, undo_count: int, texts: Any) -> list[str]:
    """Undo `undo_count` steps, apply the other edits as one step, and return the lines that describe the changes."""
    old_tree, old_edits = model.tree_, model.get_config().edits or []
    for _ in range(undo_count):
        model.undo_edit()
    with model.group_edits():
        for edit_type, arguments in args.edits[undo_count:]:
            _apply_edit(model, edit_type, arguments, texts, args.parts)
    return list(_describe_changes(old_tree, model.tree_, (model.get_config().edits or [])[len(old_edits) :]))


def _apply_edit(model: TreeEditor, edit_type: str, arguments: list[Any], texts: Any, part_count: int) -> None:
    if edit_type == "from":
        model.apply_edit_table(arguments[0])
        return
    layer, topic = arguments[0]
    if edit_type == "merge":
        if any(other_layer != layer for other_layer, _ in arguments):
            raise InputError(
                "The topics of --merge must be in one layer.", "Use --move to give a topic another parent."
            )
        model.merge_topics(layer, [index for _, index in arguments])
    elif edit_type == "move":
        model.tree_.get_parents(layer)
        if arguments[1][0] != layer + 1:
            raise InputError(
                f"The parent of {layer}.{topic} must be in layer {layer + 1}, got layer {arguments[1][0]}."
            )
        model.move_topic(layer, topic, arguments[1][1])
    elif edit_type == "split":
        assert isinstance(model, TopicModel)
        model.split_topic(layer, topic, texts, part_count)
    elif edit_type == "rename":
        model.rename(layer, topic, arguments[1])
    else:
        for layer, topic in sorted(set(arguments)):  # finest first, since a deletion removes the descendants
            model.delete_topic(layer, topic)


def _describe_changes(old_tree: TopicTree, tree: TopicTree, edits: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield one line for each topic that is new, removed, moved or renamed, or whose top words have changed."""
    targets = get_merge_targets(edits)
    for layer in reversed(range(len(tree.layers))):
        old_layer, new_layer = old_tree.layers[layer], tree.layers[layer]
        old_topics, topics = set(old_tree.list_topics(layer)), set(tree.list_topics(layer))
        old_names, names = old_tree.get_names(layer), tree.get_names(layer)
        for topic in sorted(old_topics | topics):
            key, changes = f"{layer}.{topic}", []
            if topic not in topics:
                change = f"merged into {layer}.{targets[layer, topic]}" if (layer, topic) in targets else "removed"
                yield f"{key} {old_names[topic]}: {change}"
                continue
            share = f"{new_layer.prevalence[topic]:.1%}"
            if topic not in old_topics:
                yield f"{key} {names[topic]}: added, share {share}"
                continue
            if old_layer.parents and new_layer.parents and old_layer.parents[topic] != new_layer.parents[topic]:
                changes.append(
                    f"parent {layer + 1}.{old_layer.parents[topic]} → {layer + 1}.{new_layer.parents[topic]}"
                )
            if old_layer.top_words[topic] != new_layer.top_words[topic]:
                changes.append(f"share {old_layer.prevalence[topic]:.1%} → {share}")
            if old_names[topic] != names[topic] or old_tree.custom_names.get(key) != tree.custom_names.get(key):
                changes.append(f'formerly "{old_names[topic]}"')
            if changes:
                yield f"{key} {names[topic]}: {', '.join(changes)}"
