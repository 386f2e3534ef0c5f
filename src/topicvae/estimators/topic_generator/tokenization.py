"""Wrap a generator's tokenizer for transformers, and convert texts to passages with it."""

from collections.abc import Iterable

from tokenizers import Tokenizer
from transformers import TokenizersBackend

from ...io.identifiers import mask_identifiers
from ...models.tokenization_fetlm import MASKING_KEY, FetLmTokenizer
from ...text.passages import Passages
from ...text.subword_tokenizer import BOS_TOKEN, EOS_TOKEN, PAD_TOKEN, adapt_tokenizer


def wrap_tokenizer(
    tokenizer: Tokenizer, pad_token: str = PAD_TOKEN, bos_token: str = BOS_TOKEN, eos_token: str = EOS_TOKEN
) -> FetLmTokenizer:
    """Wrap `tokenizer` in a `FetLmTokenizer` that pads on the left and treats special tokens in a text as text."""
    return FetLmTokenizer(
        tokenizer_object=tokenizer,
        pad_token=pad_token,
        bos_token=bos_token,
        eos_token=eos_token,
        padding_side="left",
        split_special_tokens=True,
        model_input_names=["input_ids", "attention_mask"],
    )


def wrap_base_tokenizer(base_tokenizer: TokenizersBackend) -> FetLmTokenizer:
    """Adapt and wrap the tokenizer of a base model. Its EOS token replaces a missing BOS or padding token."""
    eos_token = str(base_tokenizer.eos_token)
    bos_token = str(base_tokenizer.bos_token or eos_token)
    pad_token = str(base_tokenizer.pad_token or eos_token)
    backend = adapt_tokenizer(base_tokenizer.backend_tokenizer, bos_token)
    tokenizer = wrap_tokenizer(backend, pad_token, bos_token, eos_token)
    tokenizer.model_max_length = base_tokenizer.model_max_length
    return tokenizer


def decode_vocabulary(tokenizer: TokenizersBackend) -> list[str]:
    """Return the text of each token, in the order of the IDs.

    It differs from the vocabulary entry in a pretrained tokenizer, which represents a space as `Ġ` or `▁`.
    """
    # Each token is decoded after the BOS token, so that a decoder does not strip its leading space.
    sequences = [[tokenizer.bos_token_id, token_id] for token_id in range(len(tokenizer))]
    decoded = tokenizer.backend_tokenizer.decode_batch(sequences, skip_special_tokens=False)
    bos_token = str(tokenizer.bos_token)
    return [text.removeprefix(bos_token) for text in decoded]


def replace_line_breaks(text: str) -> str:
    """Replace each CR and LF with a space, so that the tokens of `text` do not depend on how its lines are wrapped."""
    return text.replace("\r", " ").replace("\n", " ")


def keeps_line_breaks(tokenizer: TokenizersBackend) -> bool:
    """Return whether `tokenizer` encodes line breaks, as that of a pretrained decoder does since format version 5."""
    normalizer = tokenizer.backend_tokenizer.normalizer
    return normalizer is None or "\n" in normalizer.normalize_str("a\nb")


def prepare_texts(tokenizer: TokenizersBackend, texts: Iterable[str]) -> Iterable[str]:
    """Mask the identifiers in `texts` if they were masked in the training texts of `tokenizer`."""
    return map(mask_identifiers, texts) if tokenizer.init_kwargs.get(MASKING_KEY) else texts


def encode_passages(tokenizer: TokenizersBackend, texts: Iterable[str]) -> Passages:
    """Apply `prepare_texts`, and encode each text as one passage, without truncation."""
    return Passages.from_texts(tokenizer.backend_tokenizer, prepare_texts(tokenizer, texts))


def encode_unwrapped_passages(tokenizer: TokenizersBackend, texts: Iterable[str]) -> Passages:
    """Apply `encode_passages` with spaces for line breaks, so that a copy with other line breaks is detected."""
    return Passages.from_texts(tokenizer.backend_tokenizer, map(replace_line_breaks, prepare_texts(tokenizer, texts)))


def split_passages(tokenizer: TokenizersBackend, passages: Passages, max_length: int) -> Passages:
    """Apply `Passages.split`. The vocabulary is decoded only if a passage has more than `max_length` tokens."""
    if not (passages.lengths > max_length).any():
        return passages
    return passages.split(decode_vocabulary(tokenizer), max_length)
