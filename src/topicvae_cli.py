"""Launcher of the `topicvae` command.

`import topicvae` registers the models with transformers, which imports torch and takes seconds. This module is outside
the package so that it can skip the registration, which no command needs.
"""

import gc
import os
import sys
from collections.abc import Sequence

_DEFER_VARIABLE = "TOPICVAE_DEFER_REGISTRATION"
_GC_THRESHOLD = 200_000  # with the default, repeated collections take a fifth of the time of importing torch


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default `sys.argv[1:]`, and return its exit status."""
    is_own_process = argv is None
    if is_own_process:
        gc.set_threshold(_GC_THRESHOLD)
    os.environ[_DEFER_VARIABLE] = "1"
    try:
        from topicvae.cli.main import run_command
    finally:
        del os.environ[_DEFER_VARIABLE]
    status = run_command(argv)
    if is_own_process and "triton" not in sys.modules:  # Triton would report its uncollected objects as leaks.
        gc.freeze()  # Collecting the objects of torch's modules at exit takes a second.
    return status


if __name__ == "__main__":
    sys.exit(main())
