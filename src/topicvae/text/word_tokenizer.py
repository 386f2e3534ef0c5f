"""Word-level tokenizers, and the lexicon that segments scripts without spaces for them."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from ..io.spooling import ArraySpool, iter_text_chunks

UNKNOWN_TOKEN = "[UNK]"
CHARACTER_CHUNK_SIZE = 2_000_000  # an `Encoding` takes about 100 bytes per token
MAX_LEXICON_SIZE = 30_000
LEXICON_SAMPLE_CHARACTERS = 5_000_000

# The patterns that are plain strings are in Oniguruma syntax, for the tokenizers library.
_LETTERS_PATTERN = r"[[\p{L}\p{M}\p{N}]&&\P{Han}]+"
# A Han character, or letters, marks and digits that underscores and zero-width joiners may connect.
WORD_PATTERN = rf"\p{{Han}}|{_LETTERS_PATTERN}(?:[_\x{{200C}}\x{{200D}}]{_LETTERS_PATTERN})*"
# Hiragana are split off, because Japanese particles follow a Latin word without a space.
_WORD_OR_HIRAGANA_PATTERN = r"\p{Hiragana}|" + WORD_PATTERN.replace(r"&&\P{Han}", r"&&\P{Han}&&\P{Hiragana}")
_ADDRESS_LETTERS = r"0-9\p{Latin}\p{Greek}\p{Cyrillic}"
# A URL, an email address, a handle, an HTML tag or an entity. Each is one token, which no vocabulary contains.
_MARKUP_PATTERN = (
    r"(?:https?://|www\.)[!#-;=?-~]+"
    rf"|[{_ADDRESS_LETTERS}][{_ADDRESS_LETTERS}._+-]{{0,63}}@[{_ADDRESS_LETTERS}-]+\.[{_ADDRESS_LETTERS}.-]+|@[a-z0-9_]+"
    r"|</?[a-z][a-z0-9]{0,15}(?:\s*/?|\s+[a-z-]+=[^<>]{0,500})>"
    r"|&lt;/?[a-z]{1,10}[^<>&]{0,300}&gt;|&#?[a-z0-9]{1,8};|quot;"
)
# Matches a superset of the HTML tags in text that is not normalized yet. A tag is the only token that contains spaces.
TAG_CANDIDATE = re.compile(r"[<＜﹤&＆﹠](?:(?<=[<＜﹤])|\S\S[;；﹔︔])[^<>]*")
# Two or more characters of a script without spaces: Chinese, Japanese, Thai, Lao, Khmer or Burmese.
UNSPACED_RUN = re.compile(
    r"[\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u309f\u30a1-\u30fa\u30fc\u3400-\u9fff]{2,}"
)
# A word that contains punctuation, in normalized text: wi-fi, c++, c#, node.js, .net, u.s, r&d or isn't.
COMPOUND = re.compile(
    r"(?<![\w'’])(?:[a-z]+n['’]t|[a-z]+(?:\+\+|#)|[a-z]*\.(?:net|js)|[a-z](?:\.[a-z])+|[a-z]{1,2}&[a-z]{1,2}(?!;)"
    r"|[^\W\d_][^\W_]*(?:-[^\W_]+){1,3})(?!\w)"
)
CLAUSE_DELIMITERS = tuple(".,;:!?()|\n。、،؛؟।")
CONTINUATION_PREFIX = "##"  # marks a subword that does not start a word
_HAN_RUN = re.compile(r"[\u3400-\u9fff]+")
_KATAKANA_RUN = re.compile(r"([\u30a1-\u30fc]{2,})")


def build_word_tokenizer(vocabulary: Sequence[str], *, match_markup: bool = True) -> Tokenizer:
    """Build a tokenizer that applies NFKC normalization, lowercases, and maps words to their indices.

    Args:
        vocabulary: The words. Word i gets id i, and every other token gets an id of at least `len(vocabulary)`.
        match_markup: Whether a URL or an HTML tag is a single token. Otherwise it is split into words.
    """
    token_ids = {word: index for index, word in enumerate([*vocabulary, UNKNOWN_TOKEN])}
    pattern = f"{_MARKUP_PATTERN}|{_WORD_OR_HIRAGANA_PATTERN}" if match_markup else WORD_PATTERN
    tokenizer = Tokenizer(models.WordLevel(token_ids, unk_token=UNKNOWN_TOKEN))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    # Added tokens match at any position, longest first, so a saved tokenizer needs no segmentation library.
    tokenizer.add_tokens([word for word in vocabulary if UNSPACED_RUN.fullmatch(word)])
    return tokenizer


def build_term_normalizer(has_dotless_i: bool = False) -> normalizers.Normalizer:
    """Build a normalizer that applies NFKC and lowercases. With `has_dotless_i`, I folds as in Turkish."""
    dotless_i = [normalizers.Replace("I", "ı")] if has_dotless_i else []
    # The default lowercase of İ is i followed by a combining dot.
    return normalizers.Sequence(
        [normalizers.NFKC(), normalizers.Replace("İ", "i"), *dotless_i, normalizers.Lowercase()]
    )


def build_term_tokenizer(
    tokens: Sequence[str], normalizer: normalizers.Normalizer, subwords: Sequence[str] = ()
) -> Tokenizer:
    """Build the tokenizer of a topic model, which emits words, clause delimiters and the subwords of other words.

    Args:
        tokens: The tokens in the order of their ids, including `UNKNOWN_TOKEN`. Compounds and words of scripts
            without spaces are matched in the text before it is split.
        normalizer: The result of `build_term_normalizer`.
        subwords: Further tokens, which are matched only within the words that splitting produces.
    """
    token_ids = {token: index for index, token in enumerate([*tokens, *subwords])}
    pattern = f"{_MARKUP_PATTERN}|{_WORD_OR_HIRAGANA_PATTERN}|[{''.join(CLAUSE_DELIMITERS)}]"
    tokenizer = Tokenizer(models.WordPiece(token_ids, unk_token=UNKNOWN_TOKEN))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    tokenizer.add_tokens([token for token in tokens if UNSPACED_RUN.fullmatch(token)])
    tokenizer.add_tokens([AddedToken(token, single_word=True) for token in tokens if COMPOUND.fullmatch(token)])
    return tokenizer


def build_lexicon(texts: Sequence[str]) -> list[str]:
    """Segment the scripts without spaces in a sample of `texts`, and return their most frequent words.

    Returns:
        At most `MAX_LEXICON_SIZE` words of two or more characters, most frequent first.
    """
    non_ascii_texts = [text for text in texts if not text.isascii()]
    stride = sum(map(len, non_ascii_texts)) // LEXICON_SAMPLE_CHARACTERS + 1
    runs = [
        run for text in non_ascii_texts[::stride] for run in UNSPACED_RUN.findall(unicodedata.normalize("NFKC", text))
    ]
    if not runs:
        return []
    import rjieba
    from icu4py.breakers import WordBreaker

    # ICU supports all these scripts, but splits Chinese names into single characters.
    is_chinese = sum(1 for run in runs if _HAN_RUN.fullmatch(run)) > 0.9 * len(runs)
    word_counts: Counter[str] = Counter()
    for run in runs:
        for segment in filter(None, _KATAKANA_RUN.split(run)):  # ICU would attach a particle to a katakana loanword
            words = rjieba.cut(segment) if is_chinese else WordBreaker(segment, "und")
            word_counts.update(word for word in words if len(word) > 1)
    return [word for word, _ in word_counts.most_common(MAX_LEXICON_SIZE)]


def is_in_segmenter_dictionary(word: str) -> bool:
    """Return whether a word of a script without spaces is in a segmenter's dictionary, and is not a name."""
    import rjieba
    from icu4py.breakers import WordBreaker

    if _KATAKANA_RUN.fullmatch(word):  # ICU joins any run of katakana, such as a foreign name
        return False
    if rjieba.cut(word, hmm=False) == [word]:
        return not rjieba.tag(word)[0][1].startswith("nr")  # the part-of-speech tags of personal names
    return list(WordBreaker(word, "und")) == [word]


def get_tokens(tokenizer: Tokenizer) -> list[str]:
    """Return all tokens of `tokenizer`, ordered by id."""
    token_ids = tokenizer.get_vocab()
    return sorted(token_ids, key=token_ids.__getitem__)


def get_vocabulary(tokenizer: Tokenizer) -> list[str]:
    """Return the vocabulary of a word or term tokenizer, which is the tokens that precede `UNKNOWN_TOKEN`."""
    return get_tokens(tokenizer)[: tokenizer.token_to_id(UNKNOWN_TOKEN)]


def compute_vocabulary_digest(vocabulary: Sequence[str]) -> str:
    """Return a short hash of `vocabulary`, which a config stores to detect a tokenizer from another model."""
    return hashlib.sha256("\n".join(vocabulary).encode()).hexdigest()[:16]


def split_words(tokenizer: Tokenizer, text: str) -> list[str]:
    """Normalize and pre-tokenize `text`, without applying the tokenizer's vocabulary or lexicon."""
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(text))]


def encode_texts(tokenizer: Tokenizer, texts: Iterable[str]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Encode `texts` without special tokens, padding or truncation.

    Returns:
        The concatenated `token_ids`, which are memory-mapped for a large corpus, and `offsets` of shape
        `(num_texts + 1,)`. Text i is `token_ids[offsets[i]:offsets[i + 1]]`.
    """
    # A call through transformers leaves its padding and truncation enabled on the backend tokenizer.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    token_ids, lengths = ArraySpool(np.int32), [np.zeros(1, np.int64)]
    for chunk in iter_text_chunks(texts, CHARACTER_CHUNK_SIZE):
        encodings = tokenizer.encode_batch_fast(chunk, add_special_tokens=False)
        # Keeping all lists of ids at once would trigger full garbage collections.
        token_ids.extend(np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int32))
        lengths.append(np.fromiter(map(len, encodings), np.int64))
    return token_ids.to_array(), np.concatenate(lengths).cumsum()
