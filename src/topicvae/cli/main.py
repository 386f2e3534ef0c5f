"""The argument parser, and the conversion of errors to messages and exit statuses."""

import io
import logging
import os
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Sequence

from ..errors import TopicVaeError
from ..version import __version__
from . import assign, edit, evaluate, generate, name, push, report, rewrite, search, topics, train
from .arguments import INTERRUPTED_STATUS, format_option
from .launcher import run_on_this_rank


def build_parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """Return the main parser and each command's parser, which sets `run` to the function that executes it."""
    parser = ArgumentParser(
        prog="topicvae", description="Find a hierarchy of topics in texts, and generate text on a chosen topic."
    )
    parser.set_defaults(verbose=False)
    parser.add_argument("--version", action="version", version=f"topicvae {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")
    for module in (train, topics, edit, name, search, assign, report, generate, rewrite, evaluate, push):
        module.add_parsers(commands)
    return parser, dict(commands.choices)


def run_command(argv: Sequence[str] | None = None) -> int:
    """Parse `argv`, run the command, and return its exit status."""
    parser, _ = build_parsers()
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a pipe's default encoding may not cover the words or the guides
    warnings.formatwarning = lambda message, *_, **__: f"topicvae: {message}\n"
    if args.verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("topicvae").setLevel(logging.INFO)
    try:
        run_on_this_rank(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `topicvae topics MODEL | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (TopicVaeError, OSError) as error:
        message = error.format_message(format_option) if isinstance(error, TopicVaeError) else error
        print(f"topicvae: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print("topicvae: interrupted.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
        return INTERRUPTED_STATUS
    return 0
