"""Rejection sampling of generated texts, which replaces copies of the training texts and wrongly labeled texts."""

import logging
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from transformers import TokenizersBackend

from ...errors import InputError
from ...progress import track_progress
from ...text.deduplication import Fingerprints, compute_fingerprints, find_near_copies
from ...validation import iter_validated_texts
from .generation import TextSampler, fork_rng_if_seeded
from .steering import Steering
from .tokenization import encode_unwrapped_passages

logger = logging.getLogger(__name__)

# Sampling stops after `MIN_ATTEMPTS`, plus `ATTEMPTS_PER_TEXT` for each text that is not a copy.
MIN_ATTEMPTS = 200
ATTEMPTS_PER_TEXT = 50
# A class that few texts reach is classified in at most `MIN_CLASSIFIED_ATTEMPTS` plus this many per requested text.
MIN_CLASSIFIED_ATTEMPTS, CLASSIFIED_ATTEMPTS_PER_TEXT = 30, 8
FILTER_BATCH_SIZE = 10_000
NO_FINGERPRINTS_CAUSE = "This generator has no fingerprints of its training texts, so copies cannot be detected."


class NoNewTextsError(InputError):
    """Almost all sampled texts were rejected."""


class CopyFilter:
    """Rejects copies and near-copies.

    Args:
        tokenizer: The tokenizer of the generator.
        fingerprints: Those of its training texts, if it has them.
        avoid: Further texts that must not be copied.
        reject_duplicates: Whether to reject a text that equals an accepted one apart from case and punctuation.
    """

    def __init__(
        self,
        tokenizer: TokenizersBackend,
        fingerprints: Fingerprints | None,
        avoid: Iterable[str] | None,
        *,
        reject_duplicates: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.fingerprints = np.empty(0, np.int32) if fingerprints is None else fingerprints
        if avoid is not None:
            avoided_passages = encode_unwrapped_passages(tokenizer, iter_validated_texts(avoid))
            self.fingerprints = np.union1d(self.fingerprints, compute_fingerprints(avoided_passages))
        self.reject_duplicates = reject_duplicates
        self._accepted_keys = {""}  # a text without words is rejected with the duplicates

    def find_new_texts(self, texts: Sequence[str], prompt_length: int) -> NDArray[np.bool]:
        """Return which of `texts` are accepted. Each starts with a prompt of `prompt_length` tokens."""
        is_new = ~find_near_copies(encode_unwrapped_passages(self.tokenizer, texts), self.fingerprints, prompt_length)
        if self.reject_duplicates:
            is_new[is_new] = [self._accept_once(text) for text in compress(texts, is_new)]
        return is_new

    def _accept_once(self, text: str) -> bool:
        key = " ".join(re.findall(r"\w+", text.casefold()))
        is_new = key not in self._accepted_keys
        self._accepted_keys.add(key)
        return is_new


def sample_new_texts(
    sampler: TextSampler,
    steerings: Sequence[Steering],
    quotas: Sequence[int],
    seed: int | None,
    copy_filter: CopyFilter | None,
    progress: bool | None,
    subjects: Sequence[str] = ("The generator",),
    predict_classes: Callable[[Sequence[str]], NDArray[np.intp]] | None = None,
) -> list[list[str]]:
    """Sample until each class has its quota of texts that have passed `copy_filter`, and return them by class.

    Args:
        sampler: The source of the texts.
        steerings: The steering of each class.
        quotas: The number of texts of each class.
        seed: The random seed, or None for the global random state of torch.
        copy_filter: Rejects copies, if it is given.
        progress: Whether to show a progress bar.
        subjects: The name of each class in messages.
        predict_classes: Returns the class that each text counts for, or -1 for none. Without it, and with a warning
            for a class that it predicts too rarely, a text counts for the class whose steering it was sampled with.

    Raises:
        NoNewTextsError: If too few texts of a class pass `copy_filter`.
    """
    texts_by_class: list[list[str]] = [[] for _ in quotas]
    all_quotas, missing_counts = np.array(quotas), np.array(quotas)
    attempt_counts, new_counts, hit_counts, unchecked_counts = np.zeros((4, len(quotas)), int)
    max_classified_attempts = MIN_CLASSIFIED_ATTEMPTS + CLASSIFIED_ATTEMPTS_PER_TEXT * all_quotas
    with fork_rng_if_seeded(seed, sampler.model.device):
        while missing_counts.any():
            is_exhausted = (attempt_counts >= MIN_ATTEMPTS + ATTEMPTS_PER_TEXT * new_counts) & (missing_counts > 0)
            if is_exhausted.any():
                index = int(is_exhausted.argmax())
                raise NoNewTextsError(
                    f"{subjects[index]} cannot write enough new texts: {attempt_counts[index]:,} attempts yielded "
                    f"{new_counts[index]:,} of {quotas[index]:,}. The others were "
                    f"{'duplicates or ' if copy_filter and copy_filter.reject_duplicates else ''}"
                    "copies of training texts.",
                    "Train on more varied texts, raise the temperature, or allow copies with {keep_copies}.",
                    keep_copies="`keep_copies=True`",
                )
            is_classified = (new_counts < max_classified_attempts) & (predict_classes is not None)
            # The number of samples compensates for the rejection rate so far.
            success_counts = np.where(is_classified, hit_counts, new_counts)
            required_attempts = np.ceil(missing_counts * (attempt_counts + 1) / (success_counts + 1)).astype(int)
            sample_counts = required_attempts.clip(max=all_quotas.clip(min=MIN_ATTEMPTS // 2 // len(quotas)))
            steered_classes = np.arange(len(quotas)).repeat(sample_counts)
            with track_progress("Generating", len(steered_classes), progress=progress) as advance_progress:
                samples = sampler.sample([steerings[index] for index in steered_classes.tolist()], advance_progress)
            attempt_counts += sample_counts
            for texts, steered in _iter_new_texts(samples, steered_classes, sampler, copy_filter, progress):
                predicted = steered if predict_classes is None else predict_classes(texts)
                np.add.at(new_counts, steered, 1)
                np.add.at(hit_counts, steered, predicted == steered)
                classes = np.where(is_classified[steered], predicted, steered)
                for text, index, is_checked in zip(texts, classes.tolist(), classes == predicted, strict=True):
                    if index >= 0 and missing_counts[index]:
                        texts_by_class[index].append(text)
                        missing_counts[index] -= 1
                        unchecked_counts[index] += not is_checked
    logger.debug("Generated %d texts in %d attempts.", sum(quotas), attempt_counts.sum())
    if unchecked_counts.any():
        details = ", ".join(
            f"{name}: {count:,}" for name, count in zip(subjects, unchecked_counts, strict=True) if count
        )
        warnings.warn(
            f"{unchecked_counts.sum():,} of {sum(quotas):,} rows may be wrongly labeled, because the generator rarely "
            f"writes texts that fit their label ({details}). Set those shares to 0, or train the generator on more "
            "such texts.",
            stacklevel=3,
        )
    return texts_by_class


def _iter_new_texts(
    texts: list[str],
    classes: NDArray[np.intp],
    sampler: TextSampler,
    copy_filter: CopyFilter | None,
    progress: bool | None,
) -> Iterator[tuple[list[str], NDArray[np.intp]]]:
    """Yield nonempty batches of the `texts` that pass `copy_filter`, with their `classes`."""
    with track_progress("Checking texts", len(texts), progress=progress) as advance_progress:
        for start in range(0, len(texts), FILTER_BATCH_SIZE):
            batch, batch_classes = texts[start : start + FILTER_BATCH_SIZE], classes[start : start + FILTER_BATCH_SIZE]
            is_new = np.ones(len(batch), bool)
            if copy_filter is not None:
                is_new = copy_filter.find_new_texts(batch, len(sampler.prompt_ids))
            if is_new.any():
                yield list(compress(batch, is_new)), batch_classes[is_new]
            advance_progress(len(batch))
