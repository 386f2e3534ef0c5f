"""The validation texts of `TopicModel.fit`: argument checks and encoding."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...errors import InputError
from ...io.spooling import Spool, spool_validation_texts
from .encoding import EncodedTexts, TextEncoder, validate_embeddings


class ValidationData(NamedTuple):
    """The validated arguments `validation_texts` and `validation_embeddings`."""

    texts: Spool[str]
    embeddings: NDArray[Any] | None


def validate_validation_data(texts: Iterable[str] | None, embeddings: ArrayLike | None) -> ValidationData | None:
    """Combine the arguments `validation_texts` and `validation_embeddings`, or return None if neither is given.

    Raises:
        InputError: If either is invalid, or `embeddings` does not have one row per text.
    """
    spooled_texts, array = spool_validation_texts(texts), validate_embeddings(embeddings)
    if array is not None and len(array) != len(spooled_texts or ()):
        raise InputError(
            "`validation_embeddings` must have one row for each of `validation_texts`, "
            f"got {len(array):,} rows for {len(spooled_texts or ()):,} texts."
        )
    return None if spooled_texts is None else ValidationData(spooled_texts, array)


def encode_validation_data(data: ValidationData, encoder: TextEncoder, training_texts: EncodedTexts) -> EncodedTexts:
    """Encode the validation texts that contain a known word. Training skips the other texts too.

    Raises:
        InputError: If no text contains a vocabulary word, or the embeddings differ in size from those in training.
    """
    texts = encoder.encode_texts(data.texts, data.embeddings)
    if not texts.counts.nnz:
        raise InputError(
            f"None of the {len(texts):,} validation texts contains a word of the vocabulary.",
            "Use validation texts that resemble the training texts.",
        )
    size, expected_size = (
        0 if part.embeddings is None else part.embeddings.shape[1] for part in (texts, training_texts)
    )
    if size != expected_size:
        raise InputError(
            f"The validation texts have embeddings of size {size}, and the training texts of size {expected_size}.",
            "Pass `embeddings` and `validation_embeddings` from the same source, or neither.",
        )
    return texts.select_rows(np.flatnonzero(texts.has_content))
