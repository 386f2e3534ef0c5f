"""The choice of a distinct name for each topic, from its custom name, title, phrases and top words."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

PAIR_SEPARATOR = " & "  # between the two phrases of a name
NAME_WORD_COUNT = 3
NAME_CANDIDATE_COUNT = 15  # top words from which a name is chosen
MIN_STEM_LENGTH = 3
MAX_SUFFIX_LENGTH = 3
_NAME_WORD = re.compile(r"[^\s,&/-]+")
_ENGLISH_SUFFIX = re.compile(r"(?<=\w{2})(?:ies|ied|ing|es|ed|e|y|(?<!s)s)$")
_IGNORED_WORDS = {"a", "an", "and", "my", "of", "the"}


def join_terms(terms: Sequence[str]) -> str:
    """Join terms with commas, since a phrase contains spaces."""
    return ", ".join(terms)


def generate_tree_names(
    top_words: Sequence[Sequence[Sequence[str]]],
    phrases: Mapping[str, Sequence[str]],
    titles: Mapping[str, str],
    custom_names: Mapping[str, str],
) -> list[list[str]]:
    """Give each topic its custom name, or else its first title, phrase or word list that no other topic has.

    Args:
        top_words: For each layer, finest first, the ranked words of each topic. A removed topic has none.
        phrases: The ranked candidate names of each topic, keyed by `"layer.topic"`.
        titles: The names that a language model wrote, with the same keys.
        custom_names: The names that the user assigned, with the same keys.

    Returns:
        For each layer, one name per topic. That of a removed topic is empty.
    """
    words_by_topic = {
        f"{layer}.{topic}": words
        for layer, layer_words in enumerate(top_words)
        for topic, words in enumerate(layer_words)
        if words
    }
    names = {key: name for key, name in custom_names.items() if key in words_by_topic}
    used_stems = set(map(compute_name_stems, names.values()))
    # No topic's later choice displaces another topic's earlier one, so an edit leaves the other names unchanged.
    choices = [(-1, key, title) for key, title in titles.items()]
    choices += [(rank, key, phrase) for key, ranking in phrases.items() for rank, phrase in enumerate(ranking)]
    for _, key, name in sorted(choices):
        if key in words_by_topic and key not in names and (stems := compute_name_stems(name)) not in used_stems:
            names[key] = name
            used_stems.add(stems)

    def get_word_set(name: str) -> frozenset[str]:
        return compute_name_stems(name) if phrases else frozenset(name.split(", "))

    used_word_sets = set(map(get_word_set, names.values()))
    for layer, layer_words in enumerate(top_words):
        keys = [f"{layer}.{topic}" for topic in range(len(layer_words))]
        if not phrases:  # the word lists of such a model are unique only within their layer
            used_word_sets = {get_word_set(names[key]) for key in keys if key in names}
        for topic, (key, words) in enumerate(zip(keys, layer_words, strict=True)):
            if words and key not in names:
                for candidate in _iter_name_candidates(words[:NAME_CANDIDATE_COUNT], key if phrases else str(topic)):
                    if get_word_set(join_terms(candidate)) not in used_word_sets:
                        break
                names[key] = join_terms(candidate)
                used_word_sets.add(get_word_set(names[key]))
    return [
        [names.get(f"{layer}.{topic}", "") for topic in range(len(layer_words))]
        for layer, layer_words in enumerate(top_words)
    ]


def compute_name_stems(name: str) -> frozenset[str]:
    """Return a value that names share if they differ only in case, word order, articles or English inflection."""
    words = _NAME_WORD.findall(name.casefold())
    return frozenset(_ENGLISH_SUFFIX.sub("", word) for word in words if word not in _IGNORED_WORDS)


def _iter_name_candidates(words: Sequence[str], topic_id: str) -> Iterator[list[str]]:
    """Yield lists of three words with distinct stems, best first. The last ends in `topic_id`, so it is unique."""
    distinct_words = _iter_distinct_stems(words)
    prefix, later_words = list(islice(distinct_words, NAME_WORD_COUNT - 1)), []
    for word in distinct_words:
        later_words.append(word)
        yield [*prefix, word]
    yield [*prefix, *later_words]
    yield [*prefix, topic_id]


def _iter_distinct_stems(words: Sequence[str]) -> Iterator[str]:
    """Yield the terms that add a stem. Single characters come last, because they are the least informative."""
    selected_words: list[str] = []
    for word in sorted(words, key=lambda word: len(word) == 1):
        if not all(any(_has_same_stem(part, other_word) for other_word in selected_words) for part in word.split()):
            selected_words += word.split()
            yield word


def _has_same_stem(word: str, other_word: str) -> bool:
    """Detect pairs such as "taco" and "tacos", or "policy" and "policies"."""
    shorter, longer = sorted((word, other_word), key=len)
    if not shorter.isalpha() or len(shorter) < MIN_STEM_LENGTH:
        return shorter == longer
    stem = shorter[:-1] if len(shorter) > MIN_STEM_LENGTH + 1 else shorter
    return longer.startswith(stem) and len(longer) - len(stem) <= MAX_SUFFIX_LENGTH
