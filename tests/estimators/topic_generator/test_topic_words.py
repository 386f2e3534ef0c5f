"""Topic words of several tokens, and line breaks, with a pretrained decoder."""

import random
import re
from collections import Counter

import numpy as np
import pytest
import torch
from base_models import save_base_model

from topicvae import TopicGenerator
from topicvae.estimators.topic_generator import generation, topic_words
from topicvae.estimators.topic_generator.batching import PassageCollator
from topicvae.estimators.topic_generator.rejection import CopyFilter
from topicvae.estimators.topic_generator.rewriting import _score_source
from topicvae.estimators.topic_generator.rewriting_targets import build_topic_target
from topicvae.estimators.topic_generator.tokenization import encode_passages
from topicvae.text.passages import Passages

pytestmark = pytest.mark.filterwarnings("ignore::topicvae.CollapsedLatentWarning")

# The base tokenizer has a token for each of these words. It spells the others with them, and with bytes.
BASE_WORDS = ["star", "moon", "fish", "soup", "pot", "the", "zebra"]
TOPIC_WORDS = (
    ["star", "moon", "starfish", "moonstar", "Zebrapot", "moon_pot"],
    ["soup", "fish", "potsoup", "café", "щи"],
)


@pytest.fixture(scope="module")
def corpus():
    rng = random.Random(0)
    template = "the {} {}\nthe {} “{}” {}’s."
    return [template.format(*rng.choices(TOPIC_WORDS[index % 2], k=5)) for index in range(200)]


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    return save_base_model(tmp_path_factory.mktemp("base"), "gpt2", [*BASE_WORDS, "|".join(BASE_WORDS)])


@pytest.fixture(scope="module")
def word_generator(base_directory, corpus):
    return TopicGenerator(2, decoder=base_directory, device="cpu", settings={"max_steps": 2}).fit(corpus)


def count_words(generator, texts):
    model, words = generator.model_, generator.vocabulary_
    collator = PassageCollator(encode_passages(generator.tokenizer_, texts), model.config.bos_token_id, model.device)
    rows = model.encode(*collator(np.arange(len(texts)))).word_counts.tolist()
    return [Counter({word: count for word, count in zip(words, row, strict=True) if count}) for row in rows]


def test_words_of_several_tokens_are_topic_words(word_generator):
    assert len(word_generator.tokenizer_.tokenize("starfish")) > 1
    expected = [{word.lower() for word in words} for words in TOPIC_WORDS]
    assert set(word_generator.vocabulary_) == expected[0] | expected[1]
    assert {frozenset(words) for words in word_generator.topics(5)} >= {frozenset(expected[1])}
    assert word_generator.transform(["starfish", "potsoup"]).argmax(1).tolist() in ([0, 1], [1, 0])


def test_the_bag_of_words_equals_that_of_a_regular_expression(word_generator, monkeypatch):
    rng, vocabulary = random.Random(0), set(word_generator.vocabulary_)
    words = [*TOPIC_WORDS[0], *TOPIC_WORDS[1], "zebrapot", "pot", "s", "7", "é"]
    separators = ["", "", " ", "\n", "\r\n", ", ", "-", " (", "’", " “"]
    texts = [
        "".join(rng.choice(separators) + word for word in rng.choices(words, k=rng.randint(1, 5))) for _ in range(300)
    ]
    texts = [text for text in texts if "_" not in text] + ["moon_pot", "star moon_pot, moon"]
    expected = [Counter(word for word in re.findall(r"\w+", text.lower()) if word in vocabulary) for text in texts]
    assert count_words(word_generator, texts) == expected
    monkeypatch.setattr(topic_words, "MATCHING_CHUNK_SIZE", 7)
    assert word_generator.has_known_words([*texts, ""]).tolist() == [*map(bool, expected), False]


def test_padding_neither_completes_nor_extends_a_word(word_generator):
    token_ids = torch.tensor([word_generator.tokenizer_.encode("starfish", add_special_tokens=False)] * 2)
    weights = torch.ones(token_ids.shape)
    weights[1, 1:] = 0
    counts = word_generator.model_.topics.count_words(token_ids, weights)
    assert [word_generator.vocabulary_[index] for index in counts.nonzero()[:, 1]] == ["starfish", "star"]


def test_the_frequency_penalty_applies_to_a_first_token_that_identifies_its_word(word_generator):
    model, tokenizer = word_generator.model_, word_generator.tokenizer_
    penalties = model.get_frequency_penalties()
    first_id, *other_ids = tokenizer.encode("potsoup", add_special_tokens=False)
    assert model.topics.word_of_token[first_id] == model.topics.bag_size
    assert penalties[first_id] == -model.config.reuse_penalty
    assert not penalties[other_ids].any()
    assert not penalties[tokenizer.encode("the café", add_special_tokens=False)].any()  # a space starts many words


def test_rewriting_scores_a_whole_word_once(word_generator):
    model = word_generator.model_
    target = build_topic_target(model, torch.from_numpy(word_generator.transform(["starfish"])[0]))
    token_ids = torch.tensor([word_generator.tokenizer_.encode("starfish starpot", add_special_tokens=False)])
    weights, content_costs = _score_source(model, token_ids, torch.ones_like(token_ids).bool(), target)
    assert weights.sum() == target.word_weights[word_generator.vocabulary_.index("starfish")] > 0
    assert content_costs.nonzero().tolist() == [[0, 0]]


def test_rewriting_edits_lines_like_one_line_and_copies_the_line_breaks(word_generator):
    topic = int(word_generator.transform(["star"]).argmax())
    lines, one_line = word_generator.rewrite(
        ["the soup\r\nfish\n\nthe pot", "the soup fish the pot"], topic, strength=10
    )
    assert one_line != "the soup fish the pot"
    assert lines.split() == one_line.split()
    assert re.findall(r"[\r\n]+", lines) == ["\r\n", "\n\n"]


def test_a_saved_generator_keeps_its_words_and_line_breaks(word_generator, corpus, tmp_path):
    word_generator.save_pretrained(tmp_path)
    loaded = TopicGenerator.from_pretrained(tmp_path, device="cpu")
    assert count_words(loaded, corpus[:9]) == count_words(word_generator, corpus[:9])
    token_ids = loaded.tokenizer_.encode("\n a \r\n b\rc\n\n\td \t e\n")
    assert loaded.tokenizer_.decode(token_ids, skip_special_tokens=True) == "a\nb\nc\n\nd e"


def test_the_paper_encoder_embeds_a_word_as_the_mean_of_its_tokens(base_directory, corpus):
    generator = TopicGenerator(2, preset="paper", decoder=base_directory, device="cpu", settings={"max_steps": 1})
    model = generator.fit(corpus).model_
    embeddings = model.decoder.embeddings.weight
    expected = embeddings[generator.tokenizer_.encode("starfish", add_special_tokens=False)].mean(0)
    actual = model.topics.word_trie.embed_words(embeddings)[generator.vocabulary_.index("starfish")]
    torch.testing.assert_close(actual, expected)
    assert not np.allclose(*generator.transform(["starfish", "potsoup"]))


@pytest.mark.parametrize(("prompt", "expected"), [("", "star\nmoon"), ("the", "the\n star\nmoon")])
def test_generated_texts_keep_only_inner_line_breaks(word_generator, monkeypatch, prompt, expected):
    token_ids = word_generator.tokenizer_.convert_tokens_to_ids(["Ċ", "Ġstar", "Ċ", "moon", "Ġ", "Ċ"])
    monkeypatch.setattr(generation, "sample_tokens", lambda *_, **__: (torch.tensor([token_ids]), torch.tensor([6])))
    assert word_generator.generate(1, prompt=prompt, keep_copies=True) == [expected]


def test_a_copy_is_detected_whatever_its_line_breaks_are(word_generator, corpus):
    texts = [corpus[0].replace(" ", "\n"), corpus[1].replace("\n", " \r\n"), "soup\nand a new pot"]
    copy_filter = CopyFilter(word_generator.tokenizer_, word_generator.fingerprints_, avoid=None)
    assert copy_filter.find_new_texts(texts, prompt_length=0).tolist() == [False, False, True]


def test_a_passage_is_split_after_a_line_break():
    passages = Passages(np.array([0, 0, 0, 1, 2, 0, 0, 0], np.int32), np.array([0, 8]))
    assert passages.split([" a", "\n", "b"], max_length=6).offsets.tolist() == [0, 4, 8]
