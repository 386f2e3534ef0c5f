"""Find the topic words in the token IDs of a pretrained tokenizer, which may encode a word as several tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .configuration_fetlm import FetLmConfig

MAX_WORD_TOKENS = 12  # The depth of the trie. It is part of the saved format.
NO_TOKEN = -1
ROOT = -1


class WordTrie(nn.Module):
    """A trie of the token sequences that spell the topic words. A word has one spelling per case and spacing.

    Attributes:
        node_keys: `parent * vocab_size + token` for each node, in ascending order. A first token's parent is `ROOT`.
        word_of_node: The word whose spelling ends at each node, or `bag_size` if there is none.
        node_of_word: The last node of each word's most frequent spelling.
        word_of_first_token: The word that most occurrences of each token start, or `bag_size` if there is none.
        starts_with_letter: Whether the first character of each token is a letter, a mark or a digit.
        ends_with_letter: The same for its last character. There is no word boundary between two such characters.
    """

    node_keys: Tensor
    word_of_node: Tensor
    node_of_word: Tensor
    word_of_first_token: Tensor
    starts_with_letter: Tensor
    ends_with_letter: Tensor

    def __init__(self, config: FetLmConfig) -> None:
        super().__init__()
        self.bag_size, self.vocab_size = config.bag_size, config.vocab_size
        self.register_buffer("node_keys", torch.zeros(config.base_trie_size, dtype=torch.long))
        self.register_buffer("word_of_node", torch.zeros(config.base_trie_size, dtype=torch.int32))
        self.register_buffer("node_of_word", torch.zeros(config.bag_size, dtype=torch.int32))
        self.register_buffer("word_of_first_token", torch.zeros(config.vocab_size, dtype=torch.int32))
        self.register_buffer("starts_with_letter", torch.zeros(config.vocab_size, dtype=torch.bool))
        self.register_buffer("ends_with_letter", torch.zeros(config.vocab_size, dtype=torch.bool))

    def find_words(self, token_ids: Tensor, is_token: Tensor) -> Tensor:
        """Return the word that starts at each position, or `bag_size`. All shapes are `(batch_size, num_tokens)`.

        A match starts and ends at a word boundary. The longest one is taken, and none may start inside another.
        """
        length = token_ids.shape[1]
        starts_with_letter = self.starts_with_letter[token_ids] & is_token
        ends_with_letter = self.ends_with_letter[token_ids] & is_token
        is_boundary = ~(F.pad(ends_with_letter, (1, 0)) & F.pad(starts_with_letter, (0, 1)))  # Before each position.
        padding = 0, MAX_WORD_TOKENS
        padded_ids, is_token, is_boundary = (F.pad(values, padding) for values in (token_ids, is_token, is_boundary))

        nodes, is_prefix = torch.full_like(token_ids, ROOT, dtype=torch.long), is_boundary[:, :length]
        words, word_lengths = torch.full_like(nodes, self.bag_size), torch.zeros_like(nodes)
        for depth in range(min(MAX_WORD_TOKENS, length)):
            keys = nodes * self.vocab_size + padded_ids[:, depth : depth + length]
            nodes = torch.searchsorted(self.node_keys, keys.contiguous()).clamp(max=len(self.node_keys) - 1)
            is_prefix = is_prefix & is_token[:, depth : depth + length] & (self.node_keys[nodes] == keys)
            node_words = self.word_of_node[nodes]
            is_match = is_prefix & (node_words < self.bag_size) & is_boundary[:, depth + 1 : depth + 1 + length]
            words, word_lengths = node_words.where(is_match, words), word_lengths.masked_fill(is_match, depth + 1)

        positions = torch.arange(length, device=token_ids.device)
        previous_ends = F.pad(positions + word_lengths, (1, 0)).cummax(dim=1).values[:, :-1]
        return words.masked_fill(previous_ends > positions, self.bag_size)

    def get_spellings(self) -> Tensor:
        """Return each word's most frequent spelling, left-padded with `NO_TOKEN` to `(bag_size, MAX_WORD_TOKENS)`."""
        nodes, columns = self.node_of_word.long(), []
        for _ in range(MAX_WORD_TOKENS):
            keys, is_root = self.node_keys[nodes], nodes == ROOT
            columns.append((keys % self.vocab_size).masked_fill(is_root, NO_TOKEN))
            nodes = (keys // self.vocab_size).masked_fill(is_root, ROOT)
        return torch.stack(columns[::-1], dim=1)

    def embed_words(self, token_embeddings: Tensor) -> Tensor:
        """Return the mean of `token_embeddings` over each spelling of `get_spellings`, with one row per word."""
        spellings = self.get_spellings()
        weights = F.normalize((spellings != NO_TOKEN).to(token_embeddings.dtype), p=1, dim=1)
        return F.embedding_bag(spellings.clamp(min=0), token_embeddings, mode="sum", per_sample_weights=weights)
