"""The commands that train a model: `demo`, `train` and `update`."""

from __future__ import annotations

__lazy_modules__ = [
    "topicvae.estimators.evaluation",
    "topicvae.estimators.topic_generator.estimator",
    "topicvae.estimators.topic_model.estimator",
    "topicvae.hub.model_card",
    "topicvae.hub.model_directory",
    "topicvae.hub.publishing",
    "topicvae.hub.user_edits",
    "topicvae.io.atomic",
    "topicvae.io.datasets",
    "topicvae.io.outputs",
    "topicvae.io.readers",
    "topicvae.io.spooling",
    "topicvae.io.table",
    "topicvae.io.writers",
    "topicvae.training.checkpointing",
    "topicvae.training.trainer",
    "topicvae.tree.formatting",
]

import sys
import time
import warnings
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, InputError, ModelFolderError
from ..estimators.evaluation import score
from ..estimators.topic_generator.estimator import TopicGenerator, format_topics, format_training_summary
from ..estimators.topic_model.estimator import TopicModel
from ..hub.model_card import CardInfo
from ..hub.model_directory import DCETM, FETLM, ModelSpec, fetch_model_directory, read_json_object
from ..hub.publishing import prepare_repo
from ..hub.user_edits import validate_replacement
from ..io.atomic import lock_directory
from ..io.datasets import DEMO_TITLE, load_demo_columns, load_demo_texts, load_recent_demo_texts
from ..io.outputs import OutputFile
from ..io.readers import is_hub_dataset, read_table
from ..io.spooling import spool_texts
from ..io.table import Table
from ..io.writers import validate_table_path, write_table
from ..progress import show_phase
from ..training.checkpointing import Checkpoint
from ..training.trainer import is_main_process
from ..tree.formatting import get_terminal_width, render_tree
from .arguments import (
    INTERRUPTED_STATUS,
    Subparsers,
    add_command,
    add_data_arguments,
    add_device_argument,
    add_model_argument,
    add_output_argument,
    format_option,
    get_options,
    parse_positive_integer,
)
from .loading import configure_process, load_topic_model, open_data, select_rows
from .push import CARD_OPTIONS, add_publishing_arguments, push_saved_model
from .training_options import add_loop_arguments, create_callbacks, read_settings

DEMO_GENERATOR_TOPIC_COUNT = 16
CARD_IMPORTANCE_SAMPLE_COUNT = 5  # with the default of 50, scoring a generator can take longer than training it
_COMMON_OPTIONS = ("num_topics", "preset", "language", "seed", "device")
_DCETM_OPTIONS = ("embedding_model", "stop_words", "seed_words")
_FETLM_OPTIONS = ("decoder", "word_vectors", "mask_identifiers")

_MODEL_HELP = {
    "dcetm": (
        "find a tree of topics, from broad themes down to specific ones, with which to label and explore texts",
        "reviews.csv --out my-tree\ntickets.xlsx --text-column Subject --text-column Body --out ticket-tree",
    ),
    "fetlm": (
        "train a text generator, which writes new texts on a topic that you choose",
        "reviews.csv --out my-writer",
    ),
}

type _Corpus = tuple[Iterable[str], Iterable[Any] | None]  # the texts and their known topics


def add_parsers(commands: Subparsers) -> None:
    """Add `demo`, `train` and `update`."""
    parser = add_command(
        commands, "demo", run_demo, "train on the State of the Union messages and print the topics", "--out speeches"
    )
    add_output_argument(parser, "DIR", "the directory in which to save the model", required=False)
    parser.add_argument("--generate", action="store_true", help="train a text generator instead, which takes minutes")
    parser.add_argument("--save-data", type=Path, metavar="FILE", help="write the corpus as a table, without training")
    _add_training_arguments(parser, list(_MODEL_HELP), default_depth=2)

    parser = add_command(
        commands,
        "train",
        run_train,
        "train a model on your texts",
        "dcetm reviews.csv --out my-tree\nfetlm reviews.csv --out my-writer",
    )
    model_types = parser.add_subparsers(dest="model_type", required=True, title="models")
    for model_type, (summary, example) in _MODEL_HELP.items():
        parser = add_command(model_types, model_type, run_train, summary, example)
        add_data_arguments(parser)
        add_output_argument(parser, "DIR", "the directory in which to save the model")
        group = parser.add_argument_group("held-out texts")
        group.add_argument(
            "--validation-data", metavar="DATA", help="score these texts during training, and keep the best weights"
        )
        group.add_argument("--validation-sheet", metavar="NAME", help="the sheet of --validation-data")
        group.add_argument("--validation-encoding", metavar="NAME", help="the text encoding of --validation-data")
        group.add_argument("--validation-split", metavar="NAME", help="its split on the Hub (default: validation)")
        group.add_argument("--test-data", metavar="DATA", help="score the model on these texts, for its card")
        group.add_argument("--test-sheet", metavar="NAME", help="the sheet of --test-data")
        group.add_argument("--test-encoding", metavar="NAME", help="the text encoding of --test-data")
        group.add_argument("--test-split", metavar="NAME", help="its split on the Hub (default: test)")
        group = _add_training_arguments(parser, [model_type], default_depth=1)
        if model_type == "dcetm":
            group.add_argument("--topic-column", metavar="NAME", help="a column of known topics, blank where unknown")

    parser = add_command(
        commands,
        "update",
        run_update,
        "add the new words and topics of more texts to a topic tree",
        "my-tree new-reviews.csv --out my-tree",
    )
    add_model_argument(parser)
    add_data_arguments(parser)
    add_output_argument(parser, "DIR", "the directory in which to save the updated model")


def run_demo(args: Namespace) -> None:
    """Train either model on the demo corpus, or only export that corpus."""
    vars(args).setdefault("dataset", DEMO_TITLE)
    if args.save_data:
        validate_table_path(args.save_data)
        with OutputFile(args.save_data, "demo", args.overwrite).replace() as temporary_path:
            write_table(temporary_path, load_demo_columns())
    elif args.generate:
        vars(args).setdefault("num_topics", [DEMO_GENERATOR_TOPIC_COUNT])
        _train_and_print(_create_generator(args), lambda: (load_recent_demo_texts(), None), args, samples_per_topic=1)
    else:
        _train_and_print(_create_topic_model(args), lambda: (load_demo_texts(), None), args)


def run_train(args: Namespace) -> None:
    """Train either model on DATA."""
    if is_hub_dataset(args.data):
        vars(args).setdefault("dataset", args.data)
    model = _create_topic_model(args) if args.model_type == "dcetm" else _create_generator(args)

    def read_corpus() -> _Corpus:
        table = open_data(args)
        topic_column = getattr(args, "topic_column", None)
        labels = table.columns[table.resolve_column(topic_column, "topic_column")] if topic_column else None
        return table.iter_texts(args.text_column), labels

    _train_and_print(model, read_corpus, args)


def run_update(args: Namespace) -> None:
    """Run `partial_fit` on DATA, and print the topics that it adds."""
    source_directory, output_directory = fetch_model_directory(args.model), args.out.expanduser()
    with lock_directory(output_directory):  # so that a concurrent `rename` or `update` applies to the result
        validate_replacement(output_directory, DCETM, overwrite=args.overwrite, update_source=source_directory)
        model = load_topic_model(args.model)
        old_sizes, old_word_count = model.num_topics_, len(model.vocabulary_)
        model.partial_fit(open_data(args).iter_texts(args.text_column))
        model.save_pretrained(output_directory, overwrite=args.overwrite)
    tree = model.tree_
    for layer in reversed(range(len(old_sizes))):
        names = tree.get_names(layer)
        for topic in range(old_sizes[layer], len(names)):
            print(f"{layer}.{topic} {names[topic]}")
    new_word_count, new_topic_count = len(model.vocabulary_) - old_word_count, sum(tree.layer_sizes) - sum(old_sizes)
    print(f"New words: {new_word_count:,}. New topics: {new_topic_count}. Saved to {args.out}.", file=sys.stderr)


def _add_training_arguments(parser: ArgumentParser, model_types: list[str], default_depth: int) -> Any:
    """Add the options that apply to any of `model_types`, and return the group of the training options."""
    group = parser.add_argument_group("training", argument_default=SUPPRESS)  # so that the estimator's defaults apply
    is_hierarchical = "dcetm" in model_types
    group.add_argument(
        "--num-topics",
        type=_parse_layer_sizes,
        metavar="N,..." if is_hierarchical else "N",
        help=f"the number of topics{' in each layer, finest first' if is_hierarchical else ''}, or auto",
    )
    group.add_argument("--preset", help="default, or paper for the paper's model and settings")
    group.add_argument("--language", metavar="CODE", help="the stop word list: auto, none, or a code such as de")
    if is_hierarchical:
        group.add_argument(
            "--embedding-model",
            type=lambda value: None if value.lower() == "none" else value,
            metavar="MODEL",
            help="a model2vec or sentence-transformers model, auto or none",
        )
        group.add_argument(
            "--stop-words", type=_parse_words, action="extend", metavar="WORDS", help="words to leave out of the topics"
        )
        group.add_argument(
            "--seed-words",
            type=_parse_seed_words,
            action="append",
            metavar="'NAME: WORDS'",
            help="the name and seed words of an expected topic; commas separate phrases; repeatable",
        )
        group.add_argument(
            "--depth",
            type=parse_positive_integer,
            default=default_depth,
            metavar="N",
            help="the number of layers to print (default: %(default)s)",
        )
    if "fetlm" in model_types:
        group.add_argument("--decoder", metavar="MODEL", help="a pretrained causal language model to generate with")
        group.add_argument(
            "--adapter-only",
            action="store_true",
            help="save the adapters of --decoder without its weights, which loading then fetches",
        )
        group.add_argument("--word-vectors", type=Path, metavar="FILE", help="a generator's initial GloVe embeddings")
        group.add_argument(
            "--keep-identifiers",
            dest="mask_identifiers",
            action="store_false",
            default=SUPPRESS,
            help="let a generator learn e-mail addresses, phone numbers and card numbers, which it may then repeat",
        )
    group.add_argument("--seed", type=int, metavar="N", help="the random seed")
    add_device_argument(group)
    group.add_argument(
        "--checkpoint-seconds",
        dest="seconds",
        type=float,
        metavar="N",
        help="the interval between checkpoints in --out",
    )
    group.add_argument(
        "--resume", action="store_true", default=False, help="resume from the checkpoint in --out, if any"
    )
    add_loop_arguments(parser)
    parser.add_argument("--push-to-hub", dest="repo", metavar="REPO", help="also upload the model as org/name")
    add_publishing_arguments(parser, has_samples="fetlm" in model_types)
    return group


@show_phase("Importing libraries")
def _create_topic_model(args: Namespace) -> TopicModel:
    if get_options(args, *_FETLM_OPTIONS):
        raise InputError(
            "dc-ETM takes no word vectors and no decoder, and learns no identifiers.",
            "Omit --word-vectors, --decoder and --keep-identifiers.",
        )
    if getattr(args, "samples", 0):
        raise InputError("dc-ETM generates no sentences, so its card has no samples.", "Omit --card-samples.")
    options = get_options(args, *_COMMON_OPTIONS, *_DCETM_OPTIONS)
    options["settings"] = read_settings(args)
    if "seed_words" in options:
        name_counts = Counter(name for name, _ in options["seed_words"])
        if repeated_names := [name for name, count in name_counts.items() if count > 1]:
            raise InputError(f"--seed-words repeats the names {repeated_names}.", "Merge those lists, or rename one.")
        options["seed_words"] = dict(options["seed_words"])
    return TopicModel(**options)


@show_phase("Importing libraries")
def _create_generator(args: Namespace) -> TopicGenerator:
    if get_options(args, *_DCETM_OPTIONS):
        raise InputError(
            "FET-LM takes no stop words, seed words or embedding model.",
            "Omit --stop-words, --seed-words and --embedding-model.",
        )
    options = get_options(args, *_COMMON_OPTIONS, *_FETLM_OPTIONS)
    options["settings"] = read_settings(args)
    match options.pop("num_topics", "auto"):
        case "auto":
            return TopicGenerator(**options)
        case [topic_count]:
            return TopicGenerator(topic_count, **options)
    raise InputError("FET-LM has one layer of topics.", "Pass one number to --num-topics.")


def _train_and_print(
    model: TopicModel | TopicGenerator,
    read_corpus: Callable[[], _Corpus],
    args: Namespace,
    samples_per_topic: int = 0,
) -> None:
    """Fit, save, score, upload and print a model. Every check that can precede training does."""
    card = CardInfo(**get_options(args, *CARD_OPTIONS))
    spec = FETLM if isinstance(model, TopicGenerator) else DCETM
    if get_options(args, "adapter_only") and not getattr(args, "decoder", None):
        raise InputError("--adapter-only needs a generator with a pretrained decoder.", "Add --decoder, or omit it.")
    if args.out:
        _validate_output(spec, args)
    elif args.repo:
        raise InputError("--push-to-hub needs a directory that keeps the model if the push fails.", "Add --out DIR.")
    checkpoint, is_main = _create_checkpoint(args), is_main_process(model.device)
    if not is_main:
        warnings.simplefilter("ignore")  # the main process issues the same warnings
    fit_options: dict[str, Any] = {"callbacks": create_callbacks(args), "report_to": args.report_to}
    texts, labels = read_corpus()
    texts, test_data = spool_texts(texts), None
    if labels is not None:
        fit_options["labels"] = labels
    if (table := _read_held_out_table(args, "validation")) is not None:
        fit_options["validation_texts"] = table.texts(args.text_column)
    if (table := _read_held_out_table(args, "test")) is not None:
        test_data = table.texts(args.text_column), table.get_labels()
    if args.repo and is_main:
        prepare_repo(args.repo, model_type=spec.model_type, **get_options(args, "private", "revision"))

    configure_process()
    start_time = time.perf_counter()
    try:
        with redirect_stdout(sys.stderr):  # stdout is for the topics, and some trackers print messages
            model.fit(texts, checkpoint=checkpoint, **fit_options)
    except (KeyboardInterrupt, CheckpointError) as error:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        if not is_main:
            sys.exit(INTERRUPTED_STATUS if is_interrupt else 1)
        if is_interrupt and checkpoint and checkpoint.path.exists():
            error.add_note("To continue, run the same command with --resume.")
        raise
    summary = f"Fitted {len(texts):,} texts in {time.perf_counter() - start_time:.0f} s."
    if not is_main:
        return

    if isinstance(model, TopicGenerator) and not model.adapters_ and vars(args).pop("adapter_only", False):
        warnings.warn("A mixture of experts has no adapter-only checkpoint, so all weights are saved.", stacklevel=1)
    if args.out and checkpoint:
        save_options = get_options(args, "adapter_only")
        with lock_directory(args.out.expanduser()):
            _validate_output(spec, args)  # the user may have edited the previous model during training
            model.save_pretrained(args.out, card=card, overwrite=args.overwrite, **save_options)
            checkpoint.remove()
            if test_data:
                scores = score(model, *test_data, samples=CARD_IMPORTANCE_SAMPLE_COUNT)
                model.save_pretrained(args.out, card=replace(card, scores=scores), **save_options)
    if args.repo:
        push_saved_model(model, str(args.out), args)
    _print_result(model, summary, args, samples_per_topic)


def _validate_output(spec: ModelSpec, args: Namespace) -> None:
    """Check that --out has no edited model and, for `demo`, no model of another corpus."""
    directory = args.out.expanduser()
    validate_replacement(directory, spec, overwrite=args.overwrite)
    state = read_json_object(directory / spec.estimator_file)
    is_other_corpus = state and (state.get("card") or {}).get("dataset") != getattr(args, "dataset", None)
    if args.command == "demo" and is_other_corpus and not args.overwrite:
        raise ModelFolderError(
            f"Saving to {directory} would discard a model that `demo` did not train.",
            "Choose another directory, or replace it with --overwrite.",
        )


def _print_result(model: TopicModel | TopicGenerator, summary: str, args: Namespace, samples_per_topic: int) -> None:
    """Print the topics to stdout, and the training summary to stderr."""
    if isinstance(model, TopicGenerator):
        print(format_topics(model, samples=samples_per_topic))
        lines = [summary, *format_training_summary(model)]
        next_command = f"To generate text: topicvae generate {args.out}"
    else:
        print(render_tree(model.tree_, depth=args.depth, width=get_terminal_width()))
        lines = [
            f"{summary} Vocabulary: {len(model.vocabulary_):,} terms (stop word list: {model.language_ or 'none'}). "
            f"Embeddings: {model.model_.config.embedding_model or 'none'}. Layer sizes: {model.num_topics_}."
        ]
        if model.num_skipped_:
            lines.append(f"Texts with no known word, which were skipped: {model.num_skipped_:,}.")
        next_command = f"To print every layer: topicvae topics {args.out}"
    if model.validation_history_ and model.best_step_:
        losses = {record["step"]: record["loss"] for record in model.validation_history_}
        lines.append(
            f"Validation loss: lowest at step {model.best_step_:,} ({losses[model.best_step_]:.2f}), "
            f"{losses[max(losses)]:.2f} at the last step, {max(losses):,}."
        )
    if args.out:
        lines.append(f"Saved to {args.out}. {next_command}")
    print(*lines, sep="\n", file=sys.stderr)


def _create_checkpoint(args: Namespace) -> Checkpoint | None:
    if not args.out:
        if args.resume:
            raise InputError("--resume needs the directory of the interrupted run.", "Add --out DIR.")
        return None
    checkpoint = Checkpoint(args.out, **get_options(args, "seconds"))
    if checkpoint.path.exists() and not args.resume:
        raise InputError(
            f"{args.out} contains an interrupted run.", f"Add --resume, or delete {checkpoint.path} to start again."
        )
    return checkpoint


def _read_held_out_table(args: Namespace, role: str) -> Table | None:
    """Read --validation-data or --test-data, if it is given. `role` is the prefix of its options."""
    source = getattr(args, f"{role}_data", None)
    if source is None:
        return None
    options = {name: getattr(args, f"{role}_{name}") for name in ("sheet", "encoding", "split")}
    if is_hub_dataset(source):
        options |= get_options(args, "config") | {"split": options["split"] or role}
    try:
        table = read_table(source, **options)
    except InputError as error:
        message = error.format_message(lambda name: format_option(name if name == "config" else f"{role}_{name}"))
        raise InputError(message) from error
    return select_rows(table, args.where)


def _parse_layer_sizes(value: str) -> list[int] | str:
    try:
        return value if value == "auto" else [int(size) for size in value.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{value!r} is neither auto nor layer sizes such as 64,16,4") from None


def _parse_words(value: str) -> list[str]:
    return value.replace(",", " ").split()


def _parse_seed_words(value: str) -> tuple[str, list[str]]:
    """Parse "NAME: WORDS". Without a name, the first three words serve as one."""
    name, _, word_list = value.rpartition(":")
    words = [entry.strip() for entry in word_list.split("," if "," in word_list else None) if entry.strip()]
    return name.strip() or ", ".join(words[:3]), words
