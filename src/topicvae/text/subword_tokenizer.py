"""Build the tokenizer of a generator, which has one token per frequent word and subwords for the other words."""

__lazy_modules__ = ["scipy"]
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress, count, islice
from typing import NamedTuple

import numpy as np
from scipy import sparse
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from ..io.identifiers import PLACEHOLDERS
from .recurrence import find_recurring_words
from .vectorizer import split_into_segments
from .word_tokenizer import WORD_PATTERN, get_tokens

PAD_TOKEN, BOS_TOKEN, EOS_TOKEN = "<pad>", "<s>", "</s>"
UNKNOWN_TOKEN = " <unk>"  # an ordinary token, because corpora such as the Penn Treebank contain it as text
MAX_MERGE_COUNT = 600
MIN_MERGE_FREQUENCY = 5
MAX_ALPHABET_SIZE = 1000
MAX_WORD_LENGTH = 40

# A pre-token is <unk>, a placeholder, an English clitic, a word, or up to 4 repeats of a symbol. It includes the
# preceding space.
_PRETOKEN_PATTERN = (
    rf" ?(?:<unk>|{'|'.join(map(re.escape, PLACEHOLDERS))})|['’](?i:s|t|re|ve|m|ll|d)\b| ?(?:{WORD_PATTERN})"
    r"| ?(\S)\1{0,3}"
)
_LINE_REPLACEMENTS = {r"\r\n?": "\n", r"[^\S\n]+": " ", r" ?\n ?": "\n"}  # applied in this order


class PretokenStatistics(NamedTuple):
    """The words and symbols of a corpus. A pre-token with a leading space is distinct from one without.

    Attributes:
        counts: The frequency of each pre-token.
        recurring: The pre-tokens that occur in distinct texts, as defined by `find_recurring_words`.
        distinct_texts: The texts without their duplicates.
    """

    counts: Counter[str]
    recurring: set[str]
    distinct_texts: list[str]


def count_pretokens(texts: Sequence[str], lowercase: bool, keep_line_breaks: bool = False) -> PretokenStatistics:
    """Count the pre-tokens of `texts`, and find those that recur.

    With `keep_line_breaks`, the first word of a later line has no leading space, as for `adapt_tokenizer`.
    """
    if keep_line_breaks:  # a symbol stands in for each line break, which the normalizer would convert to a space
        texts = ["|".join(map(str.strip, re.split(r"[\r\n]", text.strip()))) for text in texts]
    tokenizer = _create_tokenizer(models.BPE(), lowercase)
    segments, occurrences = split_into_segments(texts)
    pretoken_ids: dict[str, int] = defaultdict(count().__next__)
    indices, offsets = [], [0]
    for segment in segments:
        pretokens = tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(segment))
        indices += [pretoken_ids[pretoken] for pretoken, _ in pretokens]
        offsets.append(len(indices))
    shape = (len(segments), len(pretoken_ids))
    counts = occurrences @ sparse.csr_array((np.ones(len(indices), np.float32), indices, offsets), shape)
    is_recurring, distinct_rows = find_recurring_words(list(pretoken_ids), counts)
    frequencies = np.bincount(counts.indices, counts.data, len(pretoken_ids)).astype(int).tolist()
    return PretokenStatistics(
        counts=Counter(dict(zip(pretoken_ids, frequencies, strict=True))),
        recurring=set(compress(pretoken_ids, is_recurring)),
        distinct_texts=[texts[row] for row in distinct_rows],
    )


def train_tokenizer(
    pretokens: PretokenStatistics, max_words: int, lowercase: bool, subword_fallback: bool
) -> Tokenizer:
    """Train a tokenizer on the pre-tokens of a corpus. It stores no word or subword of only one text.

    Args:
        pretokens: The result of `count_pretokens`.
        max_words: The maximum number of pre-tokens that are encoded as a single token.
        lowercase: Whether to lowercase the input.
        subword_fallback: Whether to encode the other pre-tokens as subwords or bytes, instead of `UNKNOWN_TOKEN`.

    Returns:
        A tokenizer that prepends `BOS_TOKEN`. The special tokens have the default IDs of `FetLmConfig`, and the
        single-token words follow in descending order of frequency.
    """
    frequent_words = [
        word
        for word, _ in pretokens.counts.most_common()
        if (word in pretokens.recurring or word.strip() in PLACEHOLDERS) and len(word) <= MAX_WORD_LENGTH
    ][:max_words]
    tokens = [PAD_TOKEN, BOS_TOKEN, EOS_TOKEN, UNKNOWN_TOKEN, *frequent_words]
    if subword_fallback:
        subwords, merges = _train_bpe(sorted(pretokens.counts.keys() - set(frequent_words)))
        subwords = _select_recurring_subwords(subwords, pretokens.distinct_texts, lowercase)
        known_subwords = set(subwords)  # it contains both parts of each of its merges
        merges = [(left, right) for left, right in merges if left + right in known_subwords]
        byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
        vocabulary = _assign_token_ids([*tokens, *subwords, " ", *byte_tokens])
        model: models.Model = models.BPE(vocabulary, merges, byte_fallback=True, ignore_merges=True)
    else:
        model = models.WordLevel(_assign_token_ids(tokens), unk_token=UNKNOWN_TOKEN)
    tokenizer = _create_tokenizer(model, lowercase)
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    _set_bos_template(tokenizer, BOS_TOKEN)
    return tokenizer


def adapt_tokenizer(base_tokenizer: Tokenizer, bos_token: str) -> Tokenizer:
    """Copy a pretrained tokenizer so that it normalizes whitespace, and prepends `bos_token` and a space to a text.

    Each line break inside a text becomes a line feed without adjacent spaces. Other whitespace becomes one space.
    """
    serialized = json.loads(base_tokenizer.to_str())
    for added_token in serialized["added_tokens"]:
        added_token["normalized"] = False  # otherwise the normalizer would prepend the space to it too
    # A continuation that is decoded separately must keep its leading space.
    # `FetLmTokenizer` strips the leading space when it decodes a full text.
    decoder = serialized["decoder"]
    decoder_steps = decoder.get("decoders", [decoder]) if decoder else []
    for step in decoder_steps:
        if step["type"] == "Metaspace":
            step["prepend_scheme"] = "never"
    decoder_steps = [step for step in decoder_steps if step["type"] != "Strip"]
    serialized["decoder"] = {"type": "Sequence", "decoders": decoder_steps}
    tokenizer = Tokenizer.from_str(json.dumps(serialized))

    probe_ids = [tokenizer.get_vocab()[bos_token], *tokenizer.encode("a", add_special_tokens=False).ids]
    prepends_space = tokenizer.decode(probe_ids, skip_special_tokens=False) == f"{bos_token} a"
    normalizer_steps = _create_whitespace_normalizers(_LINE_REPLACEMENTS, prepend_space=not prepends_space)
    if tokenizer.normalizer:
        normalizer_steps.append(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(normalizer_steps)
    _set_bos_template(tokenizer, bos_token)
    return tokenizer


def _assign_token_ids(tokens: list[str]) -> dict[str, int]:
    """Number the distinct tokens in order of first occurrence."""
    return {token: token_id for token_id, token in enumerate(dict.fromkeys(tokens))}


def _create_whitespace_normalizers(replacements: dict[str, str], prepend_space: bool) -> list[normalizers.Normalizer]:
    steps = [normalizers.Replace(Regex(pattern), text) for pattern, text in replacements.items()]
    return [*steps, normalizers.Strip(), *([normalizers.Prepend(" ")] if prepend_space else [])]


def _create_tokenizer(model: models.Model, lowercase: bool) -> Tokenizer:
    steps = [normalizers.NFC(), normalizers.Lowercase()] if lowercase else [normalizers.NFC()]
    tokenizer = Tokenizer(model)
    whitespace_steps = _create_whitespace_normalizers({r"\s+": " "}, prepend_space=True)
    tokenizer.normalizer = normalizers.Sequence([*steps, *whitespace_steps])
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_PRETOKEN_PATTERN), "isolated")
    return tokenizer


def _set_bos_template(tokenizer: Tokenizer, bos_token: str) -> None:
    special_tokens = [(bos_token, tokenizer.token_to_id(bos_token))]
    tokenizer.post_processor = processors.TemplateProcessing([bos_token, "$A"], special_tokens=special_tokens)


def _select_recurring_subwords(subwords: list[str], texts: list[str], lowercase: bool) -> list[str]:
    """Return the `subwords` that occur in at least two of `texts`."""
    texts = [unicodedata.normalize("NFC", text.lower() if lowercase else text) for text in texts]

    def is_recurring(subword: str) -> bool:
        return len(list(islice((text for text in texts if subword in text), 2))) == 2

    return [subword for subword in subwords if subword == " " or is_recurring(subword.strip())]


def _train_bpe(words: list[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the byte-pair subwords of `words` in the order of their IDs, and the merges."""
    # The trainer's `limit_alphabet` breaks ties at random, so the alphabet is selected here.
    character_counts = Counter("".join(words)).most_common(MAX_ALPHABET_SIZE)
    alphabet = {character for character, count in character_counts if count > 1}
    eligible_words = (word for word in words if len(word) <= MAX_WORD_LENGTH and alphabet.issuperset(word))
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + MAX_MERGE_COUNT, min_frequency=MIN_MERGE_FREQUENCY, show_progress=False
    )
    tokenizer = Tokenizer(models.BPE())
    tokenizer.train_from_iterator(eligible_words, trainer)
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    return get_tokens(tokenizer), [(left, right) for left, right in merges]
