"""This module generates seeded random corpora, for timing on a host that has no data."""

from dataclasses import dataclass
from itertools import islice, product

import numpy as np

SPLIT_SEEDS = {"train": 0, "validation": 1, "test": 2}
FUNCTION_WORD_COUNT = 100  # the most frequent words, which are independent of the label
TOPICAL_TOKEN_FRACTION = 0.5
LENGTH_GAMMA_SHAPE = 4.0


@dataclass(frozen=True)
class CorpusShape:
    """The statistics of a corpus that determine the cost of training on it.

    Attributes:
        train_size: The number of training documents.
        test_size: The number of documents in each of the other splits.
        vocabulary_size: The number of distinct words.
        mean_length: The mean number of words in a document.
        label_count: The number of classes.
        zipf_offset: The frequency of a word is proportional to `1 / (rank + zipf_offset)`.
    """

    train_size: int
    test_size: int
    vocabulary_size: int
    mean_length: int
    label_count: int
    zipf_offset: float = 3.0


CORPUS_SHAPES = {
    # The shape of 20ng is that of the corpus after stop words are removed. Real documents repeat more words, so the
    # synthetic count matrix has about 40% more nonzero entries.
    "20ng": CorpusShape(11_314, 7532, 19_254, 112, 20, zipf_offset=100.0),
    "ptb": CorpusShape(42_068, 3761, 10_000, 21, 20),
    "imdb": CorpusShape(12_500, 2500, 50_000, 234, 20),
    "yelp": CorpusShape(48_600, 2500, 50_000, 129, 5),
    "yelp_short": CorpusShape(148_460, 10_000, 10_000, 10, 2),
    "ag_news": CorpusShape(11_599, 1000, 30_000, 38, 4),
    "banking77": CorpusShape(9999, 1000, 2500, 12, 77),
}


def generate_corpus(shape: CorpusShape, split: str = "train") -> tuple[list[str], list[str]]:
    """Generate the texts and labels of one split. Word frequencies follow Zipf's law and depend on the label."""
    rng = np.random.default_rng(SPLIT_SEEDS[split])
    text_count = shape.train_size if split == "train" else shape.test_size
    labels = rng.integers(shape.label_count, size=text_count)
    lengths = np.ceil(rng.gamma(LENGTH_GAMMA_SHAPE, shape.mean_length / LENGTH_GAMMA_SHAPE, text_count)).astype(int)

    frequencies = 1 / (np.arange(shape.vocabulary_size) + shape.zipf_offset)
    ranks = rng.choice(shape.vocabulary_size, lengths.sum(), p=frequencies / frequencies.sum())
    # A topical token moves to the nearby rank that is congruent to its label, which preserves Zipf's law.
    topical_ranks = ranks - ranks % shape.label_count + labels.repeat(lengths)
    is_topical = (rng.random(len(ranks)) < TOPICAL_TOKEN_FRACTION) & (ranks >= FUNCTION_WORD_COUNT)
    ranks = np.where(is_topical, topical_ranks, ranks).clip(max=shape.vocabulary_size - 1)

    syllables = ["".join(letters) for letters in product("bdgkptvz", "aeiou")]
    words = np.array(["".join(word) for word in islice(product(syllables, repeat=3), shape.vocabulary_size)], object)
    texts = [" ".join(tokens) for tokens in np.split(words[ranks], lengths.cumsum()[:-1])]
    return texts, [str(label) for label in labels]
