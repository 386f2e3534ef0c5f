"""The commands for FET-LM."""

from pathlib import Path

import pytest
from accelerate.commands.launch import launch_command_parser
from accelerate.utils import prepare_simple_launcher_cmd_env
from commands import run_cli
from forked_processes import run_forked_python

from topicvae import TopicGenerator, format_topics

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_fetlm.py"
pytestmark = pytest.mark.filterwarnings("ignore::topicvae.CollapsedLatentWarning")


@pytest.fixture
def data_path(sentences, tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(["", "The soup was near the comet. " * 30, *sentences[:20]]))
    return tmp_path / "data.txt"


def test_train_prints_summary_and_same_topics_as_topics_command(data_path, tmp_path, capsys, short_training):
    assert run_cli("train", "fetlm", data_path, "--out", tmp_path / "model", "--num-topics", "3") == 0
    train_output = capsys.readouterr()
    assert "over 128 tokens: 1. Empty texts, which were skipped: 1." in train_output.err
    assert run_cli("topics", tmp_path / "model") == 0
    assert capsys.readouterr().out == train_output.out
    assert train_output.out == format_topics(TopicGenerator.from_pretrained(tmp_path / "model")) + "\n"
    assert len(train_output.out.splitlines()) == 3


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (["--topic", "1"], {"topic": 1}),
        (["--topic", "0:1,1:3", "--temperature", "2"], {"topic": {0: 1, 1: 3}, "temperature": 2}),
        (
            ["--like", "soup", "--prompt", "We", "--max-new-tokens", "3"],
            {"like": "soup", "prompt": "We", "max_new_tokens": 3},
        ),
    ],
)
def test_generate_matches_estimator(generator, generator_directory, capsys, arguments, options):
    assert run_cli("generate", generator_directory, "-n", 4, "--seed", 7, "--device", "cpu", *arguments) == 0
    assert capsys.readouterr().out.splitlines() == generator.generate(4, seed=7, **options)


def test_generate_replaces_only_its_own_unedited_output(generator_directory, tmp_path, capsys):
    path = tmp_path / "train.csv"
    path.write_text("text\nsoup\n")
    assert run_cli("generate", tmp_path / "missing-model", "--out", path) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert run_cli("generate", generator_directory, "--out", path, "--avoid", path, "--overwrite") == 1
    assert path.read_text() == "text\nsoup\n"
    assert run_cli("generate", generator_directory, "--out", path, "--overwrite") == 0
    assert run_cli("generate", generator_directory, "--out", path, "-n", 2) == 0
    assert len(path.read_text().splitlines()) == 3


def test_errors_are_one_line(data_path, model_directory, generator_directory, tmp_path, capsys):
    for arguments, message in [
        (["generate", model_directory], "contains a dc-ETM"),
        (["generate", generator_directory, "--topic", "9"], "no topic 9"),
        (["generate", generator_directory, "--topic", "0:-1"], "non-negative"),
        (["assign", generator_directory, data_path, "--out", tmp_path / "rows.csv"], "contains a FET-LM"),
        (["train", "fetlm", data_path, "--out", model_directory], "would overwrite"),
        (["train", "fetlm", data_path, "--out", tmp_path / "model", "--num-topics", "8,2"], "one number"),
        (["demo", "--out", tmp_path / "model", "--word-vectors", data_path], "no word vectors"),
    ]:
        assert run_cli(*arguments) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]


def test_demo_prints_one_sample_per_topic(capsys, short_training):
    assert run_cli("demo", "--generate", "--num-topics", "8") == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.startswith("    ") for line in lines] == [False, True] * 8
    assert any({"health", "care"} <= set(line.split()) for line in lines[::2])


def test_accelerate_launches_fetlm_example(hub, data_path, tmp_path):
    launch_options = ["--cpu", "--num_processes=1", "--num_machines=1", "--mixed_precision=no", "--dynamo_backend=no"]
    arguments = [data_path, "--num-topics", "2", "--out", tmp_path / "model", "--push-to-hub", "org/model"]
    arguments += ["--set", "embedding_size=64", "--set", "hidden_size=128", "--max-steps", "3"]
    launch = launch_command_parser().parse_args([*launch_options, *map(str, [EXAMPLE, *arguments])])
    (_, *command), environment = prepare_simple_launcher_cmd_env(launch)
    run_forked_python(*command, environment=environment)  # the dc-ETM example's test lets Accelerate start the process
    generator = TopicGenerator.from_pretrained("org/model")
    assert (generator.model_.config.hidden_size, len(generator.losses_)) == (128, 3)
    assert len(generator.generate(2, keep_copies=True)) == 2
