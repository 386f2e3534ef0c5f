"""Lemmatization of isolated words: Kiwi for Korean, and simplemma for the other languages that it covers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

HANGUL = re.compile("[\uac00-\ud7a3]")
SHARED_PREFIX_LENGTH = 2
_ENGLISH_PLURAL = re.compile("[a-z]{2,}[^su]s")
_SIMPLEMMA_CODES = {"no": "nb", "hr": "hbs"}  # where they differ from the ISO 639-1 codes of the stop lists
_PREFIXING_LANGUAGES = {"ar", "he", "id", "ms", "sw", "tl"}
# Tags of the Sejong tag set, which Kiwi uses.
_KOREAN_NOUN_TAGS = ("NN", "NR", "NP", "XR", "XPN", "SL", "SN")
_KOREAN_PREDICATE_TAGS = ("VV", "VA", "VX", "VC")
_KOREAN_GRAMMATICAL_PREDICATES = {"하", "되", "있", "없", "않", "같", "이", "아니", "주", "보", "오", "가"}


def lemmatize_words(words: Sequence[str], language: str | None) -> list[str]:
    """Return for each normalized word a key that its inflections and spelling variants share.

    The key of a Korean word is its stem, which is empty for an auxiliary verb. Other keys only identify a group.
    """
    lemmas = {} if language is None else _lemmatize_by_dictionary(words, language)
    if language == "ko" and (korean_words := [word for word in words if HANGUL.search(word)]):
        from kiwipiepy import Kiwi

        analyses = Kiwi(load_multi_dict=False, load_typo_dict=False).tokenize(korean_words)
        lemmas |= {word: _get_korean_stem(word, tokens) for word, tokens in zip(korean_words, analyses, strict=True)}
    return [lemmas.get(word, word).casefold().replace("-", "").replace("’", "'") for word in words]


def is_dictionary_word(word: str, languages: Sequence[str]) -> bool:
    """Return whether `word` consists of letters, and is in simplemma's dictionary for one of `languages`."""
    import simplemma

    for language in languages:
        with suppress(ValueError):  # simplemma has no dictionary for `language`
            if word.isalpha() and simplemma.is_known(word, _SIMPLEMMA_CODES.get(language, language)):
                return True
    return False


def _lemmatize_by_dictionary(words: Sequence[str], language: str) -> dict[str, str]:
    import simplemma

    lemmatizer, code, lemmas = simplemma.Lemmatizer(cache_max_size=0), _SIMPLEMMA_CODES.get(language, language), {}
    with suppress(ValueError):  # simplemma has no dictionary for `language`
        for word in words:
            modifiers, _, head = word.rpartition("-")
            if not head.isalpha():
                continue
            lemma = lemmatizer.lemmatize(head, code)
            if language == "en" and lemma != head:
                lemma = lemmatizer.lemmatize(lemma, code)  # "pairings" must match "pairing", whose lemma is "pair"
            # Without context, an irregular form is often another word: "us" is not always "we".
            if language in _PREFIXING_LANGUAGES or lemma.lower().startswith(head[:SHARED_PREFIX_LENGTH]):
                lemmas[word] = modifiers + lemma
            if language == "en" and _ENGLISH_PLURAL.fullmatch(lemma) and not simplemma.is_known(lemma, "en"):
                lemmas[word] = modifiers + lemma[:-1]  # such as "atms"
    return lemmas


def _get_korean_stem(word: str, morphemes: Sequence[Any]) -> str:
    nouns = list(takewhile(lambda morpheme: morpheme.tag.startswith(_KOREAN_NOUN_TAGS), morphemes))
    if nouns:
        return "".join(morpheme.form for morpheme in nouns)
    if morphemes and morphemes[0].tag.startswith(_KOREAN_PREDICATE_TAGS):
        return "" if morphemes[0].form in _KOREAN_GRAMMATICAL_PREDICATES else f"{morphemes[0].form}다"
    return word
