"""In-process invocation of the command line."""

from topicvae_cli import main


def run_cli(*arguments):
    return main(list(map(str, arguments)))
