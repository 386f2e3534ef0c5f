"""The role of each rank when `torchrun` starts a command."""

__lazy_modules__ = ["topicvae.sharding", "topicvae.training.trainer"]

import os
from argparse import Namespace

from ..sharding import run_worker
from ..training.trainer import is_main_process
from .loading import configure_process

DISTRIBUTED_COMMANDS = ("train", "demo", "assign")


def is_distributed_launch() -> bool:
    """Return whether this is one of several processes that torchrun has started."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def run_on_this_rank(args: Namespace) -> None:
    """Run this rank's part of a command. Only rank 0 runs a command that cannot divide its work."""
    if not is_distributed_launch():
        args.run(args)
    elif args.command not in DISTRIBUTED_COMMANDS or getattr(args, "save_data", None):
        if os.environ["RANK"] == "0":
            args.run(args)
    # This joins the process group before anything can fail. The others would wait for a rank that never joined.
    elif is_main_process(getattr(args, "device", None)) or args.command != "assign":
        args.run(args)
    else:
        configure_process()
        run_worker()
