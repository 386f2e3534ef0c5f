"""FET-LM's tokenizer class. It has its own module because the `auto_map` of saved models names that module."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any, ClassVar

from transformers import TokenizersBackend
from transformers.utils.generic import to_py_obj

MASKING_KEY = "mask_identifiers"  # in tokenizer_config.json: whether the training texts were masked


class FetLmTokenizer(TokenizersBackend):
    """A tokenizer whose word tokens include the preceding space.

    Decoding removes the leading space only after a start token, because pipelines and streamers decode the new
    tokens separately and append the result to the prompt.

    Attributes:
        identifier_masker: The function that masks each input if the training texts were masked, so that fine-tuning
            learns no identifier. `import topicvae` sets it, because this module cannot import the package.
    """

    identifier_masker: ClassVar[Callable[[str], str] | None] = None

    def __call__(
        self,
        text: Any = None,
        text_pair: Any = None,
        text_target: Any = None,
        text_pair_target: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Mask the texts, and encode them as `TokenizersBackend.__call__` does."""
        texts = map(self._mask_identifiers, (text, text_pair, text_target, text_pair_target))
        return super().__call__(*texts, *args, **kwargs)

    def encode(self, text: Any, text_pair: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Mask the texts, and return their token IDs."""
        return super().encode(self._mask_identifiers(text), self._mask_identifiers(text_pair), *args, **kwargs)

    def tokenize(self, text: str, pair: str | None = None, *args: Any, **kwargs: Any) -> list[str]:
        """Mask the texts, and return their tokens."""
        return super().tokenize(self._mask_identifiers(text), self._mask_identifiers(pair), *args, **kwargs)

    def decode(self, token_ids: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the text of a sequence of token IDs, or a list with the text of each sequence in a batch."""
        token_ids = to_py_obj(token_ids)
        decoded: Any = super().decode(token_ids, *args, **kwargs)
        if isinstance(decoded, list):
            return list(map(self._strip_leading_space, decoded, token_ids))
        return self._strip_leading_space(decoded, token_ids) if isinstance(token_ids, list) else decoded

    def _mask_identifiers(self, texts: Any) -> Any:
        """Mask a text or nested lists of texts, if the training texts were masked."""
        mask = FetLmTokenizer.identifier_masker
        if not (mask and self.init_kwargs.get(MASKING_KEY)):
            return texts
        if isinstance(texts, list | tuple):
            return type(texts)(map(self._mask_identifiers, texts))
        return mask(texts) if isinstance(texts, str) else texts

    def _strip_leading_space(self, text: str, token_ids: list[int]) -> str:
        # A pretrained model's start token may also be its end token, so only leading special tokens count.
        special_ids = set(self.all_special_ids)
        leading_special_ids = takewhile(lambda token_id: token_id in special_ids, token_ids)
        return text.removeprefix(" ") if self.bos_token_id in leading_special_ids else text


FetLmTokenizer.register_for_auto_class("AutoTokenizer")
