"""Runs Python code in a child of the fork server, which takes milliseconds to start. A new interpreter takes seconds.

The child has imported `preloaded_modules`, and has neither imported topicvae nor run any of its code. Those modules
have already read the environment variables that they read on import, such as `HF_HOME`.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

FORKSERVER = multiprocessing.get_context("forkserver")


def run_forked_python(*arguments, cwd=None, environment=None):
    """Emulate `python -c CODE ...`, `python -m MODULE ...` or `python SCRIPT ...`, and assert that it exits with 0.

    Returns:
        A `subprocess.CompletedProcess` with the text of stdout and stderr.
    """
    command = list(map(str, arguments))
    environment = dict(os.environ) if environment is None else environment
    with tempfile.TemporaryDirectory() as directory:
        output_paths = [Path(directory, name) for name in ("stdout", "stderr")]
        process = FORKSERVER.Process(target=_run_command, args=(command, cwd or Path.cwd(), environment, output_paths))
        process.start()
        process.join(timeout=400)
        process.terminate()
        stdout, stderr = (path.read_text(encoding="utf-8") for path in output_paths)
    assert process.exitcode == 0, stderr
    return subprocess.CompletedProcess(command, process.exitcode, stdout, stderr)


def _run_command(command, cwd, environment, output_paths):
    for descriptor, path in enumerate(output_paths, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    match command:
        case ["-c", code, *arguments]:
            sys.argv = ["-c", *arguments]
            exec(code, {"__name__": "__main__"})
        case ["-m", *arguments]:
            sys.argv = arguments
            runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        case _:
            sys.argv = command
            runpy.run_path(command[0], run_name="__main__")
