"""Tests of each command's `--help`."""

import shlex

import pytest

from topicvae.cli.main import build_parsers

PARSER, COMMAND_PARSERS = build_parsers()


def get_help(capsys, command):
    with pytest.raises(SystemExit):
        PARSER.parse_args([*command.split(), "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", [*COMMAND_PARSERS, "train dcetm", "train fetlm"])
def test_help_ends_with_valid_examples(capsys, command):
    examples = get_help(capsys, command).partition("\nexample:\n")[2].splitlines()
    assert examples
    for example in examples:
        assert example.strip().startswith(f"topicvae {command}")
        assert PARSER.parse_args(shlex.split(example)[1:]).command == command.split()[0]


def test_each_model_has_a_plain_description_and_only_its_options(capsys):
    overview, tree_help, generator_help = (get_help(capsys, f"train {name}") for name in ("", "dcetm", "fetlm"))
    assert "tree of topics" in overview
    assert "text generator" in overview
    for option in ("--seed-words", "--topic-column", "--embedding-model", "--depth"):
        assert option in tree_help
        assert option not in generator_help
    for option in ("--decoder", "--word-vectors", "--card-samples"):
        assert option in generator_help
        assert option not in tree_help
