"""Generation on the nodes of a topic tree, and synthetic data sets."""

import copy
from collections import Counter

import numpy as np
import pytest
from commands import run_cli
from synthetic_corpora import LAYER_SIZES, compute_topic_fractions

from topicvae import InputError, TopicGenerator, TopicModel, assign, read_table, synthetic_dataset, synthetic_rows

pytestmark = pytest.mark.filterwarnings("ignore::topicvae.CollapsedLatentWarning")


@pytest.fixture(scope="module")
def tree_generator(texts):
    """A generator trained on the texts of `topic_model`. Its 7 topics match no layer of that model."""
    settings = {"embedding_size": 32, "hidden_size": 32, "encoder_size": 8, "max_steps": 60, "discriminator_weight": 0}
    return TopicGenerator(7, device="cpu", settings=settings).fit(texts)


@pytest.mark.parametrize(("layer", "min_accuracy"), [(1, 0.95), (0, 0.7)])
def test_texts_generated_for_a_node_are_assigned_to_it(tree_generator, topic_model, layer, min_accuracy):
    def compute_accuracy(strength):
        matches = []
        for topic in range(LAYER_SIZES[layer]):
            texts = tree_generator.generate(
                100, tree=topic_model, layer=layer, topic=topic, strength=strength, seed=topic
            )
            matches.append(np.equal(assign(topic_model, texts)[f"topic_{layer}"], topic))
        return np.mean(matches)

    chance_accuracy = 1 / LAYER_SIZES[layer]
    assert compute_accuracy(strength=1) >= min_accuracy
    assert compute_accuracy(strength=-1) < 0.15 * chance_accuracy


def test_invalid_node_arguments_are_rejected(generator, tree_generator, topic_model):
    with pytest.raises(InputError, match="same texts"):
        generator.generate(tree=topic_model, topic=0)
    for options, message in [
        ({"tree": topic_model, "topic": 4}, "`topic` must be at most 3"),
        ({"tree": topic_model}, "`topic` must be an integer"),
        ({"tree": topic_model, "like": "soup"}, "mutually exclusive"),
        ({"tree": "my-tree", "topic": 0}, "TopicModel"),
        ({"layer": 0, "topic": 0}, "requires `tree`"),
    ]:
        with pytest.raises(InputError, match=message):
            tree_generator.generate(**options)


def test_rows_follow_their_shares_and_topics_and_contain_no_copies(generator, sentences):
    rows = synthetic_rows(generator, 201, shares={0: 1, 1: 3}, seed=0)
    assert Counter(rows["topic"]) == {0: 50, 1: 151}
    assert len(set(rows["text"]) - set(sentences)) == 201
    assert rows["topic_name"] == [generator.tree_.get_names(0)[topic] for topic in rows["topic"]]
    for topic, top_words in enumerate(generator.topics(4)):
        topic_texts = [text for text, label in zip(rows["text"], rows["topic"], strict=True) if label == topic]
        true_topic = compute_topic_fractions(top_words).argmax()
        assert compute_topic_fractions(topic_texts)[true_topic] > 0.9
    assert synthetic_dataset(generator, 201, shares={0: 1, 1: 3}, seed=0).to_dict() == rows


def test_keep_copies_keeps_duplicates_and_training_texts(generator, sentences):
    rows = synthetic_rows(generator, 201, seed=0, keep_copies=True)
    assert set(rows["text"]) & set(sentences)
    assert len(set(rows["text"])) < 201
    assert sorted(Counter(rows["topic"]).values()) == [100, 101]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0, "max_new_tokens": 2}, "raise the temperature"),
        ({"shares": {2: 1}}, "must be at most 1"),
        ({"shares": {0: -1}}, r"`shares\[0\]` must be at least 0"),
        ({"shares": "even"}, "balanced"),
        ({"strength": -1}, "greater than 0"),
        ({"like": "soup"}, "do not support"),
    ],
)
def test_invalid_row_arguments_are_rejected(generator, options, message):
    with pytest.raises(InputError, match=message):
        synthetic_rows(generator, 60, **options)


def test_avoid_replaces_missing_fingerprints(generator, sentences):
    generator_without_fingerprints = copy.copy(generator)
    generator_without_fingerprints.fingerprints_ = None
    with pytest.raises(InputError, match="`avoid`") as caught:
        synthetic_rows(generator_without_fingerprints, 5)
    assert caught.value.parameters.keys() == {"avoid", "keep_copies"}
    expected = synthetic_rows(generator, 50, seed=0)
    assert synthetic_rows(generator_without_fingerprints, 50, avoid=sentences, seed=0) == expected


def test_the_generate_command_writes_rows_and_generates_for_nodes(generator_directory, sentences, tmp_path, capsys):
    def run_generate(*arguments):
        return run_cli("generate", generator_directory, *arguments)

    tree_directory = tmp_path / "tree"
    topic_model = TopicModel(2).fit(sentences)
    topic_model.save_pretrained(tree_directory)
    assert run_generate("-n", 40, "--tree", tree_directory, "--seed", 0, "--out", tmp_path / "rows.csv") == 0
    rows = read_table(tmp_path / "rows.csv").columns
    assert not set(rows["text"]) & set(sentences)
    # No training text repeats a word, so a generated text that does can be an outlier on the right topic.
    names = assign(topic_model, rows["text"], assign_outliers=True)["topic_0_name"]
    assert np.mean(np.equal(names, rows["topic_name"])) > 0.9

    assert run_generate("-n", 10, "--shares", "0:0.3,1:0.7", "--out", tmp_path / "rows.parquet") == 0
    assert Counter(read_table(tmp_path / "rows.parquet").columns["topic"]) == {0: 3, 1: 7}

    capsys.readouterr()
    assert run_generate("-n", 20, "--tree", tree_directory, "--node", "0.1", "--seed", 0) == 0
    assert np.mean(assign(topic_model, capsys.readouterr().out.splitlines(), assign_outliers=True)["topic_0"]) > 0.9

    for invalid_arguments in (
        ["--node", "0.1"],
        ["--tree", tree_directory],
        ["--shares", "corpus"],
        ["--out", tmp_path / "rows.txt"],
    ):
        assert run_generate(*invalid_arguments) == 1


def test_a_tree_of_precomputed_embeddings_labels_rows_by_their_words(generator, sentences):
    embeddings = np.array([compute_topic_fractions([text]) for text in sentences])
    tree = TopicModel(2).fit(sentences, embeddings=embeddings)
    rows = synthetic_rows(generator, 40, tree=tree, seed=0)
    assignments = assign(
        tree, rows["text"], embeddings=[compute_topic_fractions([text]) for text in rows["text"]], assign_outliers=True
    )
    assert np.mean(np.equal(assignments["topic_0"], rows["topic"])) > 0.9
