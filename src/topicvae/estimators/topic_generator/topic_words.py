"""Build the `WordTrie` of a pretrained tokenizer, and find the topic words of a generator in passages."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import TokenizersBackend

from ...models.modeling_fetlm import TopicComponent
from ...models.words_fetlm import MAX_WORD_TOKENS, NO_TOKEN, ROOT
from ...text.passages import Passages
from ...text.token_mapping import TokenMapping, normalize_token, restore_words
from .tokenization import decode_vocabulary

MATCHING_CHUNK_SIZE = 4096  # passages
_INCOMPLETE_CHARACTER = "\ufffd"  # the decoded form of a part of a UTF-8 sequence

type Spelling = tuple[int, ...]


def add_word_trie(
    mapping: TokenMapping,
    tokenizer: Tokenizer,
    token_counts: NDArray[np.int64],
    pretoken_counts: Counter[str],
    candidate_words: Sequence[str],
) -> TokenMapping:
    """Extend `mapping` to the words of several tokens. The other arguments are as for `TokenMapping.from_counts`.

    A word is recognized in lowercase and in each case that the corpus has, with and without a preceding space.
    """
    counts_by_word: dict[str, Counter[str]] = defaultdict(Counter)
    for pretoken, count in pretoken_counts.items():
        counts_by_word[normalize_token(pretoken)][pretoken] = count
    forms_by_word = {
        word: sorted({word, *map(str.strip, counts_by_word[word])})
        for word in candidate_words
        if word in counts_by_word
    }
    pretokens = [space + form for forms in forms_by_word.values() for form in forms for space in (" ", "")]
    spellings = _encode_pretokens(tokenizer, list(dict.fromkeys([*pretokens, *pretoken_counts])))
    decoded = dict(zip(spellings, tokenizer.decode_batch(list(spellings.values())), strict=True))

    words: list[str] = []
    word_of_spelling: dict[Spelling, int] = {}
    frequent_spellings, first_token_counts = [], Counter[tuple[int, int]]()
    for word, forms in forms_by_word.items():
        counts = Counter({
            spellings[pretoken]: pretoken_counts[pretoken]
            for pretoken in (space + form for form in forms for space in (" ", ""))
            # A tokenizer may lack a character, or drop it.
            if len(spellings[pretoken]) <= MAX_WORD_TOKENS and normalize_token(decoded[pretoken]) == word
        })  # fmt: skip
        if counts.total():
            for spelling, count in counts.items():
                word_of_spelling[spelling] = len(words)
                first_token_counts[spelling[0], len(words)] += count
            frequent_spellings.append(counts.most_common(1)[0][0])
            words.append(word)

    word_of_first_token = np.full(len(mapping.tokens), len(words), np.int32)
    for (token_id, word_index), count in first_token_counts.items():
        if 2 * count > token_counts[token_id]:
            word_of_first_token[token_id] = word_index
    node_keys, node_of_prefix = _number_prefixes(list(word_of_spelling), len(mapping.tokens))
    starts_with_letter, ends_with_letter = _find_letter_tokens(mapping.tokens, spellings, pretoken_counts)
    buffers: dict[str, NDArray[np.generic]] = {
        "node_keys": np.array(node_keys, np.int64),
        "word_of_node": np.array([word_of_spelling.get(prefix, len(words)) for prefix in node_of_prefix], np.int32),
        "node_of_word": np.array([node_of_prefix[spelling] for spelling in frequent_spellings], np.int32),
        "word_of_first_token": word_of_first_token,
        "starts_with_letter": starts_with_letter,
        "ends_with_letter": ends_with_letter,
    }
    index_by_word = {word: index for index, word in enumerate(words)}
    new_indices = np.array([*(index_by_word.get(word, len(words)) for word in mapping.words), len(words)])
    return replace(mapping, words=words, word_indices=new_indices[mapping.word_indices], trie_buffers=buffers)


def _encode_pretokens(tokenizer: Tokenizer, pretokens: list[str]) -> dict[str, Spelling]:
    """Return the tokens of each pre-token within a text. One without a leading space follows a line break."""
    context = "a"
    texts = [context + (pretoken if pretoken.startswith(" ") else f"\n{pretoken}") for pretoken in pretokens]
    spellings = {}
    for pretoken, text in zip(pretokens, texts, strict=True):
        encoding, start = tokenizer.encode(text, add_special_tokens=False), len(text) - len(pretoken)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        spellings[pretoken] = tuple(token_id for token_id, (_, end) in spans if end > start)
    return spellings


def _number_prefixes(spellings: list[Spelling], vocab_size: int) -> tuple[list[int], dict[Spelling, int]]:
    """Return `WordTrie.node_keys`, and the node of each prefix of `spellings`. Breadth-first order sorts the keys."""
    prefixes = {spelling[: index + 1] for spelling in spellings for index in range(len(spelling))}
    ordered_prefixes = sorted(prefixes, key=lambda prefix: (len(prefix), prefix))
    node_of_prefix = {prefix: node for node, prefix in enumerate(ordered_prefixes)}
    node_keys = [node_of_prefix.get(prefix[:-1], ROOT) * vocab_size + prefix[-1] for prefix in ordered_prefixes]
    return node_keys, node_of_prefix


def _is_letter(character: str) -> bool:
    """Return whether `character` can continue a word of `WORD_PATTERN`, in which a Han character stands alone."""
    return unicodedata.category(character)[0] in "LMN" and not unicodedata.name(character, "").startswith("CJK")


def _find_letter_tokens(
    tokens: list[str], spellings: dict[str, Spelling], pretoken_counts: Counter[str]
) -> tuple[NDArray[np.bool], NDArray[np.bool]]:
    """Return whether each token starts with a letter, and whether it ends with one.

    A part of a UTF-8 sequence counts as a letter if the corpus has its token more often in words than in symbols.
    """
    votes = Counter[int]()
    for pretoken, count in pretoken_counts.items():
        if character := next((character for character in pretoken if not character.isascii()), None):
            votes.update(dict.fromkeys(spellings[pretoken], count if _is_letter(character) else -count))
    starts_with_letter, ends_with_letter = np.zeros((2, len(tokens)), bool)
    for token_id, token in enumerate(tokens):
        if token := token.replace(_INCOMPLETE_CHARACTER, "a" if votes[token_id] > 0 else "."):
            starts_with_letter[token_id], ends_with_letter[token_id] = _is_letter(token[0]), _is_letter(token[-1])
    return starts_with_letter, ends_with_letter


def find_passage_words(topics: TopicComponent, passages: Passages) -> NDArray[np.int64]:
    """Return the word that starts at each of `passages.token_ids`, or `topics.bag_size` if there is none."""
    words = np.empty(len(passages.token_ids), np.int64)
    for first_row, end_row in pairwise([*range(0, len(passages), MATCHING_CHUNK_SIZE), len(passages)]):
        offsets = passages.offsets[first_row : end_row + 1]
        # The passages form one row, with a position of padding between them.
        row = np.insert(passages.token_ids[offsets[0] : offsets[-1]], offsets - offsets[0], NO_TOKEN)
        token_ids = torch.from_numpy(row)[None].to(topics.word_of_token)
        is_token = token_ids != NO_TOKEN
        words[offsets[0] : offsets[-1]] = topics.find_words(token_ids.clamp(min=0), is_token)[is_token].cpu().numpy()
    return words


def decode_topic_words(topics: TopicComponent, tokenizer: TokenizersBackend) -> list[str]:
    """Return the text of each topic word."""
    if topics.word_trie is None:
        return restore_words(decode_vocabulary(tokenizer), topics.word_of_token.tolist(), topics.bag_size)
    spellings = [row[row.count(NO_TOKEN) :] for row in topics.word_trie.get_spellings().tolist()]
    return list(map(normalize_token, tokenizer.backend_tokenizer.decode_batch(spellings)))
