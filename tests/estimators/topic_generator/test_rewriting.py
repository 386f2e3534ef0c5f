"""`TopicGenerator.rewrite`, its search and its command."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from base_models import save_base_model
from commands import run_cli
from synthetic_corpora import TOPIC_WORDS, compute_topic_fractions, make_two_topic_corpus
from torch.nn import functional as F

from topicvae import InputError, TopicGenerator, read_table
from topicvae.estimators.topic_generator import edit_search, rewriting
from topicvae.estimators.topic_generator.edit_search import NO_INSERTION, EditScores, SourceBatch, search_edits
from topicvae.io.writers import write_table

pytestmark = pytest.mark.filterwarnings("ignore::topicvae.CollapsedLatentWarning")


@pytest.fixture(scope="module")
def direction():
    texts, labels = make_two_topic_corpus()
    return tuple([text for text, label in zip(texts, labels, strict=True) if label == side] for side in (0, 1))


@pytest.fixture(scope="module", params=["lstm", "gpt2"])
def any_generator(request, generator, sentences, tmp_path_factory):
    if request.param == "lstm":
        return generator
    directory = save_base_model(tmp_path_factory.mktemp("base") / "tiny", request.param)
    return TopicGenerator(2, decoder=directory, device="cpu", settings={"max_steps": 1}).fit(sentences[:60])


@torch.no_grad()
def compute_objective(decoder, z, scores, words, edits):
    """Score the edits of `words` from the definition, with one teacher-forced pass."""
    token_ids, inserted_ids, total = [], [], 0.0
    for word, (inserted_id, is_deleted) in zip(words, edits, strict=True):
        if inserted_id != NO_INSERTION:
            total += scores.insertion[inserted_id] - edit_search.REPETITION_COST * inserted_ids.count(inserted_id)
            total += scores.embeddings[inserted_id] @ scores.embeddings[word[0]] if is_deleted else 0
            token_ids.append(inserted_id)
            inserted_ids.append(inserted_id)
        if is_deleted:
            total += scores.deletion[word].sum()
        else:
            token_ids += word
    ids = torch.tensor([decoder.config.bos_token_id, *token_ids, decoder.config.eos_token_id])
    hidden = decoder(decoder.embed_tokens(ids[None, :-1]), z[None])[0]
    total -= F.cross_entropy(decoder.compute_logits(hidden, z.expand(len(hidden), -1)), ids[1:], reduction="sum")
    return float(total + scores.target_weight * F.logsigmoid(scores.token_weights[ids[1:]].sum() + scores.bias))


def test_wide_beam_finds_the_optimum_of_exhaustive_search(any_generator, monkeypatch):
    monkeypatch.setattr(edit_search, "BEAM_SIZE", 216)
    torch.manual_seed(0)
    decoder, config = any_generator.model_.decoder, any_generator.model_.config
    insertion = torch.full((config.vocab_size,), -math.inf).index_fill_(0, torch.tensor([8, 9]), 14.0)
    weights, deletion = torch.randn(2, config.vocab_size)
    scores = EditScores(weights, -1.0, 3.0, insertion, 4 * deletion - 5, torch.randn(config.vocab_size, 3))
    passages, eos = [[[10], [11, 12], [13]], [[14], [15]]], config.eos_token_id
    token_ids, content_costs = (
        torch.tensor([[10, 11, 12, 13, eos], [14, 15, eos, eos, eos]]),
        torch.arange(config.vocab_size) % 3.0,
    )
    source = SourceBatch(
        token_ids=token_ids,
        weights=weights[token_ids],
        content_costs=content_costs[token_ids],
        is_token=torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]).bool(),
        starts_word=torch.tensor([[1, 1, 0, 1, 0], [1, 1, 0, 0, 0]]).bool(),
        is_deletable=torch.tensor([[1, 1, 1, 1, 0], [1, 1, 0, 0, 0]]).bool(),
    )
    z = torch.rand(2, config.num_topics + config.sequence_size)
    inserted_ids, is_deleted = search_edits(
        decoder, source, z, scores._replace(deletion=scores.deletion + content_costs)
    )
    assert is_deleted.any()
    assert (inserted_ids != NO_INSERTION).any()
    for row, words in enumerate(passages):
        candidates = product(product([NO_INSERTION, 8, 9], [False, True]), repeat=len(words))
        expected = max(candidates, key=lambda edits: compute_objective(decoder, z[row], scores, words, edits))
        starts = source.starts_word[row]
        assert tuple(zip(inserted_ids[row, starts].tolist(), is_deleted[row, starts].tolist(), strict=True)) == expected


def test_direction_replaces_the_words_of_the_source_examples(generator, direction):
    texts = direction[0][:20]
    rewritten_texts = generator.rewrite(texts, direction=direction, strength=2)
    assert compute_topic_fractions(rewritten_texts)[1] > 0.8
    for text, rewritten_text in zip(texts, rewritten_texts, strict=True):
        assert text.split()[0] == rewritten_text.split()[0]
    assert generator.rewrite(direction[1][:20], direction=direction) == direction[1][:20]
    assert generator.rewrite(texts[7:8], direction=direction, strength=2) == rewritten_texts[7:8]


def test_topic_adds_its_words(generator, direction):
    topic = int(generator.transform(direction[1][:20]).mean(0).argmax())
    assert compute_topic_fractions(generator.rewrite(direction[0][:20], topic, strength=10))[1] > 0.25


def test_rows_numbers_and_line_breaks_are_kept(any_generator, direction, monkeypatch):
    monkeypatch.setattr(rewriting, "CHUNK_SIZE", 2)
    fixed_parts = ["kim@example.com", "\r\n\n", "4,711", "🙂", "<pad>"]
    texts = ["", " \n", f" {TOPIC_WORDS[0][0]} ".join(fixed_parts), " ".join(direction[0][:16]), ""]
    results = any_generator.rewrite(texts, direction=direction, strength=10)
    assert [results[row] for row in (0, 1, 4)] == ["", " \n", ""]
    assert all(part in results[2] for part in fixed_parts)
    assert results[3] != texts[3]
    assert results[3].count(".") == texts[3].count(".")


@pytest.mark.parametrize(
    ("insertions", "deletions", "expected"),
    [
        ({}, [0], "é\ntwo three."),
        ({}, [1], "One\ntwo three."),
        ({}, [2, 3], "One é\n."),
        ({0: 0}, [], "new One é\ntwo three."),
        ({2: 0}, [2], "One é\nnew three."),
        ({4: 0}, [], "One é\ntwo three new."),
    ],
)
def test_edits_keep_the_spacing(any_generator, insertions, deletions, expected):
    [source] = rewriting.iter_sources(any_generator.tokenizer_, ["One é\ntwo three."])
    words = source.starts_word.cumsum() - 1
    inserted_ids = np.array([insertions.get(word, NO_INSERTION) for word in words])
    assert rewriting.apply_edits(source, [" new"], inserted_ids, np.isin(words, deletions)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"topic": 0, "direction": (["a"], ["b"])}, "exactly one"),
        ({"topic": 2}, "no topic 2"),
        ({"topic": 0, "strength": -1}, "strength"),
        ({"direction": ("bad", "good")}, "pair of lists"),
        ({"direction": ([""], ["good"])}, "not empty"),
        ({"direction": (["soup"], ["soup", "soup"])}, "same words"),
    ],
)
def test_invalid_argument_is_named(generator, arguments, message):
    with pytest.raises(InputError, match=message):
        generator.rewrite(["text"], **arguments)


def test_command_appends_the_result_of_rewrite(generator, generator_directory, direction, tmp_path):
    texts, paths = ["", *direction[0][:5]], [tmp_path / f"{name}.csv" for name in ("data", "source", "target", "out")]
    write_table(paths[0], {"rewritten_text": list("abcdef"), "text": texts})
    for path, examples in zip(paths[1:3], direction, strict=True):
        write_table(path, {"text": examples})
    command = "rewrite", generator_directory, paths[0], "--direction", *paths[1:3], "--strength", 2, "--out"
    assert run_cli(*command, paths[3]) == 0
    table = read_table(paths[3])
    assert table.columns["rewritten_text"] == list("abcdef")
    assert table.texts("rewritten_text_new") == generator.rewrite(texts, direction=direction, strength=2)
    assert run_cli(*command, paths[1], "--overwrite") == 1
