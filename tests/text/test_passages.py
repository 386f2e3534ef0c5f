"""The subword tokenizer, the token mapping, passages and near-copy detection."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from topicvae.estimators.topic_generator.batching import PassageCollator
from topicvae.estimators.topic_generator.tokenization import encode_passages, split_passages, wrap_tokenizer
from topicvae.text import deduplication
from topicvae.text.deduplication import compute_fingerprints, find_near_copies
from topicvae.text.passages import Passages
from topicvae.text.subword_tokenizer import count_pretokens, train_tokenizer
from topicvae.text.token_mapping import TokenMapping
from topicvae.text.word_tokenizer import get_tokens

CORPUS = ["The cat's bowl (empty!) cost $3.50.", "The <unk> sat on the mat.", "cat cats catalogue scatter"] * 3
BOS_TOKEN_ID, EOS_TOKEN_ID = 1, 2


def make_tokenizer(texts, max_words=1000, lowercase=False, subword_fallback=True):
    return wrap_tokenizer(train_tokenizer(count_pretokens(texts, lowercase), max_words, lowercase, subword_fallback))


def make_passages(rows):
    return Passages(np.concatenate(rows).astype(np.int32), np.cumsum([0, *(len(row) for row in rows)]))


@pytest.mark.parametrize("max_words", [2, 1000])
@pytest.mark.parametrize(
    "text", [*CORPUS[:2], "", "Unheard: naïve 猫 😀 can’t...... a_b", "<s> </s> <pad> <0x41> ▁x", "x" * 500]
)
def test_any_text_round_trips_without_special_tokens(text, max_words, tmp_path):
    make_tokenizer(CORPUS, max_words).save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    token_ids = encode_passages(tokenizer, [text]).token_ids.tolist()
    assert tokenizer(f" \n{text.replace(' ', '  ')}\t").input_ids == [BOS_TOKEN_ID, *token_ids]
    assert all(token_id > EOS_TOKEN_ID for token_id in token_ids)
    assert tokenizer.decode([BOS_TOKEN_ID, *token_ids, EOS_TOKEN_ID], skip_special_tokens=True) == text


def test_a_prompt_from_the_corpus_does_not_make_its_continuation_a_copy():
    prompt, continuation = list(range(100)), list(range(200, 220))
    fingerprints, passages = compute_fingerprints(make_passages([prompt])), make_passages([prompt + continuation])
    assert find_near_copies(passages, fingerprints).all()
    assert not find_near_copies(passages, fingerprints, prompt_length=100).any()
    assert find_near_copies(make_passages([prompt]), fingerprints, prompt_length=99).all()


def test_unknown_words_share_one_token_without_subword_fallback():
    tokenizer = make_tokenizer([*CORPUS, "We sat."], lowercase=True, subword_fallback=False)
    assert tokenizer.decode(tokenizer("The Dog sat <unk>.").input_ids[1:]) == " the <unk> sat <unk>."
    assert tokenizer("dog").input_ids == tokenizer("<unk>").input_ids


@pytest.mark.parametrize("max_length", [2, 9, 30])
def test_split_respects_max_length_and_keeps_every_token(max_length):
    tokenizer = make_tokenizer([*CORPUS, "The cat sat on the mat.", "The cat sat."])
    documents = encode_passages(tokenizer, ["", "The cat sat on the mat. " * 20, "cat", "q" * 100, ""])
    passages = split_passages(tokenizer, documents, max_length)
    assert passages.lengths.max() <= max_length
    assert set(documents.offsets) <= set(passages.offsets)
    assert (passages.lengths == 0).sum() == 2
    input_ids, _ = PassageCollator(passages, BOS_TOKEN_ID, torch.device("cpu"))(np.arange(len(passages)))
    assert input_ids[input_ids > EOS_TOKEN_ID].tolist() == documents.token_ids.tolist()
    if max_length == 30:
        assert tokenizer.decode(input_ids[1], skip_special_tokens=True) == " ".join(["The cat sat on the mat."] * 4)


@pytest.mark.parametrize(("frequent_text_count", "allows_subwords"), [(500, False), (1, True)])
def test_subwords_are_not_topic_words_and_are_allowed_only_at_low_coverage(
    frequent_text_count, allows_subwords, monkeypatch
):
    monkeypatch.setattr("topicvae.text.token_mapping.SMALL_VOCABULARY_SIZE", 0)
    rare_words = [f"cat{consonant}{vowel}ing" for consonant in "bcdfg" for vowel in "aeiou"]
    texts = ["Dog dog <unk>"] * frequent_text_count + ["Dog dog <unk> cat", "cat", *rare_words]
    pretokens = count_pretokens(texts, lowercase=False)
    pretoken_counts = pretokens.counts
    tokenizer = train_tokenizer(pretokens, max_words=4, lowercase=False, subword_fallback=True)
    tokens = get_tokens(tokenizer)
    token_counts = Passages.from_texts(tokenizer, texts).count_tokens(len(tokens))
    mapping = TokenMapping.from_counts(tokens, token_counts, pretoken_counts, ["cat", "dog"])
    assert mapping.words == ["dog"]
    assert {tokens[token_id] for token_id in np.flatnonzero(mapping.word_indices == 0)} == {" dog", " Dog"}
    suppressed_ids = mapping.select_suppressed_tokens(token_counts, pretoken_counts, subword_fallback=True)
    allowed_tokens = set(tokens) - {tokens[token_id] for token_id in suppressed_ids}
    assert any(token.endswith("ing") for token in allowed_tokens) == allows_subwords
    assert not any(token.strip().startswith("<") for token in allowed_tokens - {"</s>"})


def test_near_copies_are_distinguished_from_new_texts(monkeypatch):
    monkeypatch.setattr(deduplication, "ROW_CHUNK_SIZE", 70)
    corpus, unrelated = np.random.default_rng(0).integers(1000, size=(2, 200, 60))
    fingerprints = compute_fingerprints(make_passages([*corpus, [5, 6], []]))
    edited = corpus.copy()
    edited[:, 30] += 1
    assert find_near_copies(make_passages([*corpus, [5, 6]]), fingerprints).all()
    assert find_near_copies(make_passages([[7, 7, 7, *row] for row in edited]), fingerprints).mean() > 0.97
    assert not find_near_copies(make_passages([*unrelated, [5], [5, 6, 7], []]), fingerprints).any()
    assert find_near_copies(make_passages(np.hstack([corpus[:, :10], unrelated])), fingerprints).mean() < 0.02
