"""The `push` command, and the upload that `train --push-to-hub` shares with it."""

from __future__ import annotations

__lazy_modules__ = ["topicvae.estimators.base", "topicvae.hub.model_directory"]

import shutil
import sys
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import replace

from ..errors import HubError, InputError
from ..estimators.base import BaseTopicEstimator
from ..hub.model_directory import fetch_model_directory, is_adapter_only
from .arguments import Subparsers, add_command, add_model_argument, get_options
from .loading import add_base_model_argument, load_estimator

CARD_OPTIONS = ("dataset", "license", "samples")


def add_parsers(commands: Subparsers) -> None:
    """Add `push`."""
    parser = add_command(
        commands, "push", run_push, "upload a model to the Hugging Face Hub", "my-tree my-name/my-tree"
    )
    add_model_argument(parser)
    parser.add_argument("repo", metavar="REPO", help="org/name; a new repository is private unless --public is given")
    parser.add_argument(
        "--adapter-only",
        action=BooleanOptionalAction,
        default=SUPPRESS,
        help="whether to omit the base model of a pretrained decoder (default: as in MODEL)",
    )
    add_base_model_argument(parser)
    add_publishing_arguments(parser)


def add_publishing_arguments(parser: ArgumentParser, has_samples: bool = True) -> None:
    """Add the options of the Hub repository and the model card, which for a generator `has_samples`."""
    group = parser.add_argument_group("publishing", argument_default=SUPPRESS)
    visibility = group.add_mutually_exclusive_group()
    visibility.add_argument(
        "--public", dest="private", action="store_false", default=SUPPRESS, help="make a new repository public"
    )
    visibility.add_argument(
        "--private", action="store_true", default=SUPPRESS, help="refuse an existing repository that is public"
    )
    group.add_argument("--revision", metavar="BRANCH", help="the branch to push to")
    group.add_argument("--create-pr", action="store_true", help="open a pull request instead of committing")
    group.add_argument("--message", dest="commit_message", metavar="TEXT", help="the commit message")
    group.add_argument("--dataset", metavar="TITLE", help="the name of the training data on the model card")
    group.add_argument("--license", metavar="ID", help="the license on the model card, such as apache-2.0")
    if has_samples:
        group.add_argument(
            "--card-samples",
            dest="samples",
            type=int,
            metavar="N",
            help="the number of generated texts on the model card",
        )


def run_push(args: Namespace) -> None:
    """Update the card's inputs and upload the model."""
    model, card_options = load_estimator(args.model, "cpu", args.base_model), get_options(args, *CARD_OPTIONS)
    vars(args).setdefault("adapter_only", is_adapter_only(fetch_model_directory(args.model)))
    if card_options and model.card_.text is not None:
        raise InputError(
            f"The card of {args.model} has been edited, so it is not generated again.",
            "Omit the card options, and edit its README.md instead.",
        )
    model.card_ = replace(model.card_, **card_options)
    push_saved_model(model, args.model, args)


def push_saved_model(model: BaseTopicEstimator, source: str, args: Namespace) -> None:
    """Upload a model that is already saved as `source`, so that a failure needs no second copy."""
    try:
        commit_url = model.push_to_hub(
            args.repo, **get_options(args, "private", "revision", "commit_message", "create_pr", "adapter_only")
        )
    except HubError as error:
        if error.saved_copy:
            shutil.rmtree(error.saved_copy)
        raise HubError(error.cause, f"The model is still in {source}. To try again, use topicvae push.") from error
    print(f"Pushed: {commit_url}", file=sys.stderr)
