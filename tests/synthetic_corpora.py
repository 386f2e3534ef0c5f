"""Corpora with known topics: a hierarchy of 4 broad and 12 fine topics, sentences on 2 topics, and tickets."""

import re

import numpy as np

BROAD_TOPIC_COUNT, CHILDREN_PER_TOPIC, WORDS_PER_TOPIC = 4, 3, 12
LAYER_SIZES = [BROAD_TOPIC_COUNT * CHILDREN_PER_TOPIC, BROAD_TOPIC_COUNT]


def get_broad_topic_words(topic):
    return [f"broad{topic}w{i}" for i in range(WORDS_PER_TOPIC)]


def get_fine_topic_words(topic):
    return [f"fine{topic}w{i}" for i in range(WORDS_PER_TOPIC)]


def make_hierarchical_corpus(text_count=600, seed=0, length=40):
    """Return texts and their fine topics. Topic k has the parent k // 3, and a fifth of the words are noise."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(LAYER_SIZES[0], size=text_count)
    noise = [f"noise{i}" for i in range(100)]
    texts = []
    for label in labels:
        pools = get_fine_topic_words(label), get_broad_topic_words(label // CHILDREN_PER_TOPIC), noise
        sizes = rng.multinomial(length, [0.45, 0.35, 0.2])
        texts.append(" ".join(word for pool, n in zip(pools, sizes, strict=True) for word in rng.choice(pool, n)))
    return texts, labels


TOPIC_WORDS = [
    ["soup", "bread", "cheese", "onion", "pepper", "butter", "garlic", "noodle"],
    ["planet", "comet", "rocket", "orbit", "galaxy", "meteor", "nebula", "crater"],
]
_TEMPLATES = ["The {} was near the {}.", "We saw a {}, a {} and a {}!", "Is this {} like that {}, or like my {}?"]


def make_two_topic_corpus(text_count=400, seed=0):
    """Return sentences from three templates, each filled with the words of one of two topics, and those topics."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=text_count)
    return [_TEMPLATES[rng.integers(3)].format(*rng.choice(TOPIC_WORDS[label], 3, False)) for label in labels], labels


def compute_topic_fractions(texts):
    """Return the fraction of the topic words in `texts` that belongs to each of the two topics."""
    words = re.findall(r"\w+", " ".join(texts))
    counts = np.array([sum(word in topic for word in words) for topic in TOPIC_WORDS])
    return counts / counts.sum()


# The last word of each subject occurs in no ticket.
TICKET_WORDS = {
    "delivery": ["parcel", "courier", "depot", "driver", "box", "address", "shipment"],
    "billing": ["invoice", "refund", "payment", "fee", "card", "bank", "reimbursement"],
    "login": ["password", "account", "code", "username", "link", "screen", "credentials"],
    "sizing": ["shirt", "jacket", "sleeve", "collar", "waist", "fabric", "garment"],
}
FOOTER = "\n\nThanks, Kim Placeholder. This message is confidential and forms no contract and may be monitored."
_TICKET_TEMPLATES = [
    "The {} and the {} are with the {}.",
    "My {}s are there as is the {} or the {}",
    "Customer service has the {} and a {} for my {}!",
    "Where is my {} with its {} and {}?",
]


def make_tickets(text_count=240, seed=0, subjects=tuple(TICKET_WORDS)):
    """Return short support tickets and their subjects."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(subjects, text_count)
    texts = [rng.choice(_TICKET_TEMPLATES).format(*rng.choice(TICKET_WORDS[label][:-1], 3, False)) for label in labels]
    return texts, labels
